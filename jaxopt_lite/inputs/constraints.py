"""Constraints as users write them, turned into functions and one `Box` for all their values."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.user import call_user
from jaxopt_lite.inputs.arrays import as_floats
from jaxopt_lite.inputs.bounds import Bounds, as_box
from jaxopt_lite.inputs.pytrees import as_args, is_table
from jaxopt_lite.linalg.dense import matmul
from jaxopt_lite.problems.box import Box


class Constraint(NamedTuple):
    """`lower <= fun(x, *args) <= upper`. Equal sides make an equation.

    Attributes:
        fun: Returns a number, an array or any pytree.
        lower: None for no limit, one number for all, or the structure of that result.
        upper: Likewise.
        args: Further arguments of `fun`. It does not get those of the cost.
    """

    fun: Callable[..., Any]
    lower: Any = None
    upper: Any = None
    args: Any = ()


def as_constraints(constraints: Any) -> Any:
    """A `Constraint` in place of each of SciPy's kinds: one alone, or a list or a dict of them."""

    def convert(path: Any, given: Any) -> Constraint:
        name = "constraints" + jax.tree_util.keystr(path)
        if isinstance(given, Mapping):
            if (kind := str(given.get("type")).lower()) not in ("eq", "ineq"):
                raise ValueError(f'{name} has the type {given.get("type")!r}. Give "eq", or "ineq" for fun >= 0.')
            given = Constraint(given.get("fun"), 0, 0 if kind == "eq" else None, given.get("args", ()))  # type: ignore[arg-type]
        elif hasattr(given, "lb") and hasattr(given, "fun"):
            given = Constraint(given.fun, given.lb, given.ub)
        elif hasattr(given, "lb") and hasattr(given, "A"):
            given = _linear(given.A, given.lb, given.ub)
        if not (isinstance(given, Constraint) and callable(given.fun)):
            raise TypeError(f"{name} is not a constraint. Give jl.Constraint(fun, lower, upper), or one of SciPy's.")
        if given.lower is None and given.upper is None:
            raise ValueError(f"{name} has no limit. Give lower, upper or, for an equation, both.")
        return given._replace(args=as_args(given.args))

    return jax.tree.map_with_path(convert, constraints, is_leaf=_is_one)


def _is_one(node: Any) -> bool:
    is_scipys = isinstance(node, Mapping) and (isinstance(node.get("type"), str) or callable(node.get("fun")))
    return is_scipys or isinstance(node, Constraint)


def _linear(matrix: Any, lower: Any, upper: Any) -> Constraint:
    if not hasattr(matrix, "tocoo"):
        return Constraint(_product, lower, upper, (as_floats(matrix, "A"),))
    entries = matrix.tocoo()
    return Constraint(_sparse_product, lower, upper, (entries.data.astype(float), *entries.coords, *entries.shape))


def _product(x: Any, matrix: Any) -> jax.Array:
    return matmul(matrix, _as_vector(x, matrix.shape[1]))


def _sparse_product(x: Any, values: Any, rows: Any, columns: Any, height: int, width: int) -> jax.Array:
    return jnp.zeros(height).at[rows].add(values * _as_vector(x, width)[columns])


def _as_vector(x: Any, size: int) -> jax.Array:
    if getattr(x, "size", None) != size:
        raise ValueError(f"A LinearConstraint has {size} columns, so x0 must be one array of as many values.")
    return x.ravel()


def calls_of(constraints: Any) -> tuple[list[tuple[Any, ...]], Any]:
    """For each constraint its function and arguments, and the structure that they came in."""
    found, structure = jax.tree.flatten(constraints, is_leaf=_is_one)
    return [(each.fun, *each.args) for each in found], structure


def call_constraint(x: Any, fun: Callable[..., Any], *args: Any) -> Any:
    if (values := call_user(fun, x, *args)) is None:
        raise TypeError("A constraint's function returned None. Add a return statement.")
    values = jax.tree.map(jnp.asarray, values, is_leaf=is_table)
    if any(leaf.dtype.kind in "bc" for leaf in jax.tree.leaves(values)):
        raise TypeError(
            "A constraint's function returned booleans or complex numbers. Return a real quantity, and give its limits "
            "as lower and upper."
        )
    return values


def as_sides(constraints: Any, outputs: list[Any], dtype: Any) -> Box:
    """For all their values in a row. `outputs` are the shapes of those."""
    sides = [Box(np.zeros(0, dtype), np.zeros(0, dtype))]
    for (path, each), output in zip(jax.tree.leaves_with_path(constraints, _is_one), outputs, strict=True):
        like = jax.tree.map(lambda leaf: np.zeros(leaf.shape, dtype), output)
        try:
            box = as_box(Bounds(each.lower, each.upper), like, pairs=False)
        except ValueError as error:
            raise ValueError(
                f"The limits of constraints{jax.tree_util.keystr(path)} hold NaN, are in the wrong order, or do not "
                f"have the shape of its values, which is {jax.tree.map(np.shape, like)}."
            ) from error
        endless = np.full(sum(leaf.size for leaf in jax.tree.leaves(like)), np.inf, dtype)
        sides.append(box if box.bounded else Box(-endless, endless))
    return jax.tree.map(
        lambda *parts: (np if all(type(p) is np.ndarray for p in parts) else jnp).concatenate(parts), *sides
    )
