"""Calls from compiled code to NumPy."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax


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
