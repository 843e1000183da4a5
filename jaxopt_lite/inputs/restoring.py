"""A result in the variables of the method, turned into one in the user's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.program import Program
from jaxopt_lite.inputs.arrays import is_traced
from jaxopt_lite.inputs.l1 import Split
from jaxopt_lite.inputs.variables import Variables
from jaxopt_lite.result import History, Result, ResultWithRiders
from jaxopt_lite.status import Counts, Status


def with_aux(function: Program, result: Result) -> Result:
    """`function` returns the value and the aux. It runs once more, so that no iteration pays for the aux."""
    return _changed(result, aux=_aux(function, result.x))


@jax.jit
def _aux(function: Program, x: Any) -> Any:
    return function(x)[1]


def joined(function: Program, split: Split, result: Result) -> Result:
    """With x in place of its two halves, and `function` of it in place of the penalised one."""
    x, fun, cost = _at_halves(function, split, result.x, result.cost)
    history = result.history and _converted(
        lambda rows: History(split.joined(rows.x, 1), (rows.cost - split.excess(rows.x)).astype(rows.cost.dtype)),
        result.history,
    )
    blame = _blame(result, split.owners)
    return _changed(result, x=x, fun=fun, cost=cost, history=history, _blame=blame, _is_penalised=True)


@jax.jit
def _at_halves(function: Program, split: Split, halves: Any, cost: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
    # Its value counts but not its derivative, which a tie of p and q at zero would spoil.
    excess = jax.lax.stop_gradient(split.excess(jax.tree.map(lambda leaf: leaf[None], halves))[0])
    return (x := split.joined(halves)), function(x), (cost - excess).astype(cost.dtype)


def whole(variables: Variables, result: Result) -> Result:
    """With complex parameters put together, and the riders in their places."""
    history = result.history and result.history._replace(
        x=variables.with_riders(_converted(variables.parameters, result.history.x), result.history.cost.shape)
    )
    result = _changed(result, x=variables.whole(result.x), history=history, _blame=_blame(result, variables.owners))
    return ResultWithRiders(**vars(result), _riders=riders) if (riders := variables.riders) else result


def _changed(result: Result, **changes: Any) -> Result:
    """Counts stay as the host has read them."""
    return Result(**vars(result) | changes)


def _converted(convert: Callable[[Any], Any], rows: Any) -> Any:
    """In NumPy if it can be, since JAX would compile for each length of history."""
    found = convert(rows if is_traced(rows) else jax.tree.map(np.asarray, rows))
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf), found)


def _blame(result: Result, owners: Callable[[Any], np.ndarray]) -> Any:
    """The user's indices of the parameters at fault. Two statuses blame rows or constraints, and those stay."""
    blame, status = vars(result)["_blame"], vars(result)["status"]
    is_read = isinstance(blame, Counts)
    if is_read and blame[0] < 0:
        return blame
    xp: Any = np if is_read else jnp
    stays = (xp.asarray(blame) < 0) | (status == Status.NONFINITE) | (status == Status.INFEASIBLE)
    found = xp.where(
        stays, xp.asarray(blame), xp.take(owners(result.x).astype(np.int32), xp.asarray(blame), mode="clip")
    )
    return Counts(found.tolist()) if is_read else found
