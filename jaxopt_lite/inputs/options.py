"""The options that solvers share, and the cost that a function returns."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.inputs.arrays import as_floats
from jaxopt_lite.problems.derivatives import MODES
from jaxopt_lite.problems.losses import RHO, Loss

_HISTORY_BYTES = 2**30


class Controls(NamedTuple):
    tol: Any
    maxiter: Any
    history: bool
    progress: bool
    callback: Callable[[Any], Any] | None
    restarts: bool = False  # whether to try `problem.restart()` after a failure


def as_cost(cost: Any) -> jax.Array:
    """What a function to minimise returned, if that is one real number."""
    if cost is None or isinstance(cost, tuple | list | dict):
        raise TypeError(
            f"fun returned {type(cost).__name__}, but minimize needs a scalar. Return the cost alone, or a pair "
            "(cost, aux) with has_aux=True."
        )
    cost = jnp.asarray(cost)
    if cost.size != 1:
        raise ValueError(
            f"fun returned shape {cost.shape}, but minimize needs a scalar. Sum the values or, if they are "
            "residuals, use least_squares."
        )
    if jnp.iscomplexobj(cost):
        raise TypeError("fun returned a complex number. Return a real cost, such as its abs() or its .real.")
    return cost


def without_aux(fun: Callable[..., Any], x: Any, *args: Any) -> Any:
    both = fun(x, *args)
    if not (isinstance(both, (tuple, list)) and len(both) == 2):
        raise TypeError("has_aux=True says that fun returns a pair (value, aux). Return both, or leave out has_aux.")
    return both[0]


def as_tolerance(tol: Any) -> Any:
    if isinstance(tol, jax.core.Tracer):
        return tol
    if np.ndim(tol) != 0 or isinstance(tol, str) or not 0 <= tol < 1:
        raise ValueError(f"tol is {tol!r}. It is relative: give a number below 1, or 0 to run all of maxiter.")
    return tol and max(float(tol), 1e-30)  # it travels as a float32


def as_count(value: Any, name: str, least: int) -> Any:
    """A whole number, which may be written as a float such as 1e4."""
    if isinstance(value, jax.core.Tracer):
        return value
    if np.ndim(value) != 0 or isinstance(value, str) or not least <= value < 2**31 or value != math.floor(value):
        raise ValueError(f"{name} is {value!r}. Give a whole number from {least} to {2**31 - 1:,}.")
    return int(value)


def as_mode(jac: Any) -> str:
    """SciPy's values all ask for the best that we can find. A function serves only where JAX cannot trace."""
    if type(jac) is str and jac in MODES:
        return jac
    if jac is None or jac is False or callable(jac) or (type(jac) is str and jac in ("2-point", "3-point", "cs")):
        return "auto"
    raise ValueError(f"jac={jac!r} is not a function or one of {', '.join(map(repr, MODES))}. Leave it out.")


def as_loss(name: Any, f_scale: Any, axis: Any = None, residuals: Any = ()) -> Loss | None:
    """None for plain least squares. Each array of `residuals` must have the `axis`, unless it is one number."""
    if axis is not None and (isinstance(axis, bool) or not isinstance(axis, int | np.integer)):
        raise TypeError(f"loss_axis is {axis!r}. Give the number of one axis, such as -1.")
    for leaf in () if axis is None else jax.tree.leaves(residuals):
        if leaf.ndim and not -leaf.ndim <= axis < leaf.ndim:
            raise ValueError(f"loss_axis is {axis}, but fun returns residuals of shape {leaf.shape}.")
        if leaf.ndim == 1 and len(jax.tree.leaves(residuals)) == 1 and name != "linear":
            raise ValueError(
                f"fun returns a flat array of {leaf.size} residuals, which loss_axis would make one observation. "
                "Return one row for each observation, without ravel()."
            )
    if name == "linear":
        return None
    if not isinstance(name, str) or name not in RHO:
        raise ValueError(f"loss={name!r} is not one of {', '.join(map(repr, ['linear', *RHO]))}.")
    scale = as_floats(f_scale, "f_scale")
    if scale.ndim or not (isinstance(scale, jax.core.Tracer) or 0 < np.asarray(scale) < np.inf):
        raise ValueError(f"f_scale is {f_scale!r}. Give one positive number: the residual at which outliers begin.")
    return Loss(scale, name, None if axis is None else int(axis))


def require_history_room(x: Any, count: int, name: str, earlier: int = 0) -> None:
    if isinstance(count, jax.core.Tracer):
        raise ValueError(f"history=True needs a {name} that is known when compiling. Make it a static argument.")
    row = 8 + sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(x))
    if (size := (earlier + count + 1) * row) > _HISTORY_BYTES:
        raise ValueError(
            f"history=True with {name}={count:,} would take {size / 2**30:.1f} GiB, and the limit is 1 GiB. Lower "
            f"{name} to {max(_HISTORY_BYTES // row - earlier - 1, 0):,}, or record what you need in a callback."
        )
