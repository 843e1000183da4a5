"""The parts of a start that a solver is to hold."""

from collections.abc import Collection, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.inputs.arrays import is_traced
from jaxopt_lite.inputs.faults import locate
from jaxopt_lite.inputs.parts import parts_of
from jaxopt_lite.inputs.variables import as_real
from jaxopt_lite.problems.box import Box


def holding(box: Box, x0: Any, fixed: Any) -> Box:
    """The box, with both limits of each fixed parameter at its start."""
    masks, leaves = _masks(fixed, x0, "fixed"), jax.tree.leaves(x0)
    masks = [
        a[..., None] if leaf.dtype.kind == "c" and np.ndim(a) else a for a, leaf in zip(masks, leaves, strict=True)
    ]
    leaves = list(map(as_real, leaves))
    xp: Any = jnp if is_traced((masks, leaves, box)) else np
    held = xp.concatenate([xp.broadcast_to(a, leaf.shape).ravel() for a, leaf in zip(masks, leaves, strict=True)])
    x = xp.concatenate([xp.ravel(leaf) for leaf in leaves]).astype(jnp.result_type(*leaves))
    if not is_traced(masks) and not any(map(np.any, masks)):
        return box
    lower, upper = box if box.bounded else (-np.inf, np.inf)
    if xp is np and (outside := held & ((x + np.spacing(abs(x)) < lower) | (x - np.spacing(abs(x)) > upper))).any():
        raise ValueError(f"x0 is outside the bounds{locate(outside, 'parameter')}, where it is fixed. Move either.")
    return Box(xp.where(held, x, lower), xp.where(held, x, upper))


def _masks(fixed: Any, x0: Any, name: str) -> list[Any]:
    """For each leaf of `x0`, one that broadcasts to it."""
    if fixed is None or (isinstance(fixed, Collection) and not hasattr(fixed, "shape") and not len(fixed)):
        fixed = False
    if isinstance(fixed, bool) or (getattr(fixed, "shape", None) == () and fixed.dtype == bool):
        return [fixed] * len(jax.tree.leaves(x0))
    if isinstance(x0, np.ndarray | jax.Array):
        return [_mask(fixed, x0.shape, name)]
    fixed = [fixed] if isinstance(fixed, str) else fixed
    if isinstance(fixed, list | tuple | Set) and all(isinstance(key, str) for key in fixed):
        fixed = dict.fromkeys(fixed, True)
    return [mask for part in parts_of(fixed, x0, name) for mask in _masks(*part)]


def _mask(fixed: Any, shape: tuple[int, ...], name: str) -> Any:
    """Its axes are the first of the array, as they are in `x[mask]`."""
    mask = jnp.asarray(fixed) if is_traced(fixed) else np.asarray(fixed)
    if mask.dtype != bool:
        raise TypeError(
            f"{name} holds {mask.dtype} values, and needs True or False. A fixed parameter keeps its value in x0. "
            "To hold some rows, make a mask: np.isin(np.arange(n), rows)."
        )
    if mask.ndim > len(shape) or any(size not in (1, own) for size, own in zip(mask.shape, shape, strict=False)):
        raise ValueError(f"{name} has shape {mask.shape}, which does not match the first axes of the start's {shape}.")
    return mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim))
