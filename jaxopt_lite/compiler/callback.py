"""Calls from compiled code to NumPy."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from jax import lax

_tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
_starting = threading.Lock()


def call_host(function: Callable[..., Any], like: Any, *arrays: jax.Array) -> Any:
    """`function(*arrays)`, which must be pure, and give a pytree of numbers with the shapes and dtypes of `like`.

    Values travel as bytes, since XLA's thread may have 64-bit mode off where the caller's has it on.
    """
    dtypes = [array.dtype for array in arrays]  # the callback outlives the tracers

    def answer(*raw: Any) -> Any:
        found = function(*(np.asarray(bits).view(dtype)[..., 0] for bits, dtype in zip(raw, dtypes, strict=True)))
        return jax.tree.map(lambda array: np.ascontiguousarray(array[..., None]).view(np.uint8), found)

    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct((*a.shape, a.dtype.itemsize), np.uint8), like)
    raw = (lax.bitcast_convert_type(array, np.uint8) for array in arrays)
    found = jax.pure_callback(answer, shapes, *raw, vmap_method="sequential")
    return jax.tree.map(lambda bits, a: lax.bitcast_convert_type(bits, a.dtype), found, like)


def on_one_thread(task: Callable[[], Any]) -> Any:
    """`task()`, always on the same thread. An executor would refuse it once the main thread has ended."""
    with _starting:
        if _worker.ident is None:
            _worker.start()
    _tasks.put((task, future := Future[Any]()))
    return future.result()


def _serve() -> None:
    while True:
        task, future = _tasks.get()
        try:
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)


_worker = threading.Thread(target=_serve, name="jaxopt_lite", daemon=True)
