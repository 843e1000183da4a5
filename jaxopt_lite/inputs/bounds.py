"""Bounds as users write them, turned into a `Box`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.display.table import join
from jaxopt_lite.inputs.arrays import as_floats, is_traced
from jaxopt_lite.inputs.faults import locate
from jaxopt_lite.inputs.fixed import holding
from jaxopt_lite.inputs.labels import require_same_order
from jaxopt_lite.inputs.parts import spread
from jaxopt_lite.inputs.pytrees import as_args
from jaxopt_lite.inputs.variables import Variables, as_real, as_variables
from jaxopt_lite.problems.box import Box


class Bounds(NamedTuple):
    """Limits on the parameters. The function is never evaluated outside them.

    Each side is None, one number for all, or has the structure of the start, with None or a number in place of any
    part. A dict needs only the keys that it limits. A parameter whose two limits are equal is held at that value.
    """

    lower: Any = None
    upper: Any = None


def as_problem(
    x0: Any, args: Any, bounds: Any = None, fixed: Any = None, pairs: bool = False
) -> tuple[Any, tuple[Any, ...], Box, Variables | None]:
    """A solver's real start, its arguments and box, and the way back to the user's start if that differs.

    Their labels are compared first, since arrays have none.
    """
    if type(x0) not in (np.ndarray, list, float, int):
        require_same_order(x0=x0, bounds=bounds, fixed=fixed, args=args)
    start, variables = as_variables(x0)
    if pairs and isinstance(bounds, list | tuple | np.ndarray | jax.Array) and not isinstance(bounds, Bounds):
        _require_sorted_keys(x0)
    box = as_box(bounds, start, pairs)
    box = box if fixed is None else holding(box, start, fixed)
    return start if variables is None else jax.tree.map(as_real, start), as_args(args), box, variables


def _require_sorted_keys(x0: Any) -> None:
    """JAX orders a dict by its keys, and not as it was written."""
    for node in jax.tree.leaves(x0, is_leaf=lambda node: type(node) is dict):
        if type(node) is dict and list(node) != sorted(node):
            raise ValueError(
                f"x0 has the keys {join(list(map(repr, node)))}, and bounds does not say which pair belongs to "
                "which. Write bounds={name: (low, high)}, or jl.Bounds(lower, upper) with a dict for each side."
            )
        if type(node) is dict:
            _require_sorted_keys(list(node.values()))


def as_box(bounds: Any, x0: Any, pairs: bool) -> Box:
    """The box for a start. A bare sequence is `(low, high)` for each parameter if `pairs`, else `(lower, upper)`."""
    if bounds is None:
        return Box()
    given = jax.tree.leaves(x0)
    leaves = list(map(as_real, given))
    if hasattr(bounds, "lb"):  # scipy.optimize.Bounds
        bounds = Bounds(bounds.lb, bounds.ub)
    elif isinstance(bounds, Mapping):
        bounds = _from_names(bounds, "bounds")
    elif not isinstance(bounds, Bounds):
        bounds = _from_pairs(bounds, x0) if pairs else _from_sides(bounds)
    if hasattr(bounds.lower, "to_numpy"):
        require_same_order(bounds=bounds)
    lower, upper = _side(bounds.lower, x0, given, -np.inf), _side(bounds.upper, x0, given, np.inf)
    if is_traced(lower + upper):
        return Box(
            *(
                jnp.concatenate([a.astype(b.dtype) for a, b in zip(side, leaves, strict=True)])
                for side in (lower, upper)
            )
        )

    low, high = np.concatenate(lower), np.concatenate(upper)
    if not (valid := (low <= high) & (low < np.inf) & (high > -np.inf)).all():
        raise ValueError(
            f"bounds has NaN, or a lower limit above the upper one{locate(~valid, 'parameter')}. "
            "To leave no doubt about the order, write jl.Bounds(lower, upper)."
        )
    if (low == -np.inf).all() and (high == np.inf).all():
        return Box()
    low, high = _round_inward(lower, leaves, np.inf), _round_inward(upper, leaves, -np.inf)
    return Box(np.minimum(low, high), high)


def require_inside(box: Box, x0: Any, name: str) -> None:
    """Refuse a start outside the bounds, as SciPy's least squares does."""
    if not box.bounded or is_traced((box, x0)):
        return
    x = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(x0)])
    slack = np.spacing(np.abs(x))  # a bound may have been rounded inward
    if (outside := (x + slack < box.lower) | (x - slack > box.upper)).any():
        raise ValueError(f"{name} is outside the bounds{locate(outside, 'parameter')}. Start inside them, or on them.")


def _from_names(bounds: Any, name: str) -> Bounds:
    if isinstance(bounds, Mapping):
        pairs = {key: _from_names(part, f"{name}[{key!r}]") for key, part in bounds.items() if part is not None}
        return Bounds(*({key: pair[side] for key, pair in pairs.items()} for side in (0, 1)))
    if not (isinstance(bounds, tuple | list) or np.ndim(bounds)) or len(bounds) != 2:
        raise ValueError(f"{name} must be a pair (low, high), with None for no limit.")
    return Bounds(*bounds)


def _from_sides(bounds: Any) -> Bounds:
    if not isinstance(bounds, tuple | list | np.ndarray | jax.Array) or len(bounds) != 2:
        raise ValueError("bounds must be (lower, upper) here, as in SciPy, or jl.Bounds(lower, upper).")
    return Bounds(*bounds)


def _from_pairs(bounds: Any, x0: Any) -> Bounds:
    leaves, tree = jax.tree.flatten(x0)
    sizes = [leaf.size for leaf in leaves]
    table = as_floats(bounds, "bounds") if isinstance(bounds, np.ndarray | jax.Array) else _pair_table(bounds)
    if table.shape != (sum(sizes), 2) and not (table.shape == (2,) and sizes == [1]):
        raise ValueError(
            f"bounds has shape {table.shape}, but minimize takes one (low, high) pair for each of the {sum(sizes)} "
            "parameters, as in SciPy. For two sides, write jl.Bounds(lower, upper)."
        )
    if table.dtype.kind == "c":
        raise TypeError("bounds has complex pairs. Write jl.Bounds(lower, upper), or a dict by name.")

    def side(column: Any) -> Any:
        stops = np.cumsum(sizes)
        return jax.tree.unflatten(
            tree,
            [column[stop - leaf.size : stop].reshape(leaf.shape) for stop, leaf in zip(stops, leaves, strict=True)],
        )

    table = table.reshape(-1, 2)
    return Bounds(side(table[:, 0]), side(table[:, 1]))


def _pair_table(pairs: Any) -> Any:
    if not isinstance(pairs, list | tuple):
        raise TypeError(f"bounds is a {type(pairs).__name__}. Give (low, high) pairs, or jl.Bounds(lower, upper).")

    def filled(pair: Any) -> Any:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            return pair
        return [-np.inf if pair[0] is None else pair[0], np.inf if pair[1] is None else pair[1]]

    return as_floats(filled([filled(pair) for pair in pairs]), "bounds")


def _side(limits: Any, x0: Any, leaves: list[Any], missing: float) -> list[Any]:
    """One flat array for each leaf of `x0`. A real limit on a complex parameter is for both of its parts."""
    arrays = spread(limits, x0, missing, "bounds")
    for i, array in enumerate(arrays):
        if leaves[i].dtype.kind == "c":
            array = as_real(array) if array.dtype.kind == "c" else array.repeat(2)
        arrays[i] = array.ravel()
    return arrays


def _round_inward(side: list[np.ndarray], leaves: list[Any], inward: float) -> np.ndarray:
    """Limits that float32 parameters can meet without crossing them."""
    parts = []
    for limits, leaf in zip(side, leaves, strict=True):
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        if dtype != limits.dtype:
            with np.errstate(over="ignore"):
                rounded = limits.astype(dtype)
            crossed = rounded < limits if inward > 0 else rounded > limits
            limits = np.where(crossed, np.nextafter(rounded, dtype.type(inward)), rounded)
        parts.append(limits)
    return np.concatenate(parts)
