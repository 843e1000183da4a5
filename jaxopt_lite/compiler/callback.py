"""Calls from compiled code to NumPy."""

import collections
import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback

from jaxopt_lite.compiler.platform import has_accelerator

_tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
_starting = threading.Lock()
_error_numbers = itertools.count()
_raised: collections.deque[tuple[str, BaseException]] = collections.deque(maxlen=64)


def call_host(function: Callable[..., Any], like: Any, *arrays: jax.Array) -> Any:
    """`function(*arrays)`, which must be pure, and give a pytree of numbers with the shapes and dtypes of `like`.

    It may neither change its arrays nor keep them. `original` finds an error that it has raised.
    """

    def noted(*arrays: np.ndarray) -> Any:
        try:
            return function(*arrays)
        except BaseException as error:
            _raised.append((mark := f"(callback error {next(_error_numbers)})", error))
            raise RuntimeError(f"{type(error).__name__}: {error} {mark}") from error

    return (_by_copies if has_accelerator() else _in_place)(noted, like, arrays)


def original(error: Exception) -> BaseException | None:
    """The error of a callback, for which XLA has raised this one."""
    found = next((pair for pair in list(_raised) if pair[0] in str(error)), None)
    if found is not None:
        _raised.remove(found)
    return found and found[1]


def pass_on_interrupt(error: Exception) -> None:
    """Raise a Ctrl-C that arrived while a program was calling back."""
    if "KeyboardInterrupt" in str(error):
        raise original(error) or KeyboardInterrupt from None


def _in_place(function: Callable[..., Any], like: Any, arrays: Sequence[jax.Array]) -> Any:
    """On XLA's own memory, which takes 5 µs where `pure_callback` takes 60 or more."""

    def answer(context: Any, results: Any, *buffers: Any) -> None:
        for result, found in zip(results, jax.tree.leaves(function(*map(np.asarray, buffers))), strict=True):
            np.asarray(result)[...] = found

    found = buffer_callback(answer, jax.tree.leaves(like), vmap_method="sequential")(*arrays)
    return jax.tree.unflatten(jax.tree.structure(like), found)


def _by_copies(function: Callable[..., Any], like: Any, arrays: Sequence[jax.Array]) -> Any:
    """Values travel as bytes, since XLA's thread may have 64-bit mode off where the caller's has it on."""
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
