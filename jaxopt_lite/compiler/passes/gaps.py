"""Derivatives of a model whose data holds NaN.

In reverse mode a dropped row adds 0·NaN to every derivative. So the arithmetic runs on stand-ins for the NaN, while
each decision, such as which values `nanmean` skips, is taken from a run on the data as it is.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lite.compiler.graph import Node, lift


def across_gaps(function: Callable[[jax.Array], jax.Array], params: jax.Array) -> jax.Array:
    """`function(params)`, with derivatives that its NaN values do not spoil."""
    if not isinstance(params, jax.core.Tracer):  # a rehearsal, which must reach the function with these numbers
        return function(params)
    graph, constants = lift(jax.make_jaxpr(function)(params))
    true = graph.walk(graph.sources([params], constants))

    def fill(slot: int) -> Any:
        """With its first number in place of each NaN, since that is likely to lie in the model's domain."""
        array = true[slot]
        if not (graph.is_inexact(slot) and array.size):
            return array
        return jnp.where(gaps := jnp.isnan(array), jnp.ravel(array)[jnp.argmin(gaps)], array)

    def rule(node: Node, operands: list[Any]) -> list[Any]:
        if node.name == "sort":  # a decision too, which puts NaN last
            return list(map(fill, node.outputs))
        outputs = zip(node.outputs, node.apply(operands), strict=True)
        return [value if graph.is_inexact(slot) else true[slot] for slot, value in outputs]

    filled = graph.walk(true | {slot: fill(slot) for slot in graph.arrays}, rule)
    wanted, found = jax.lax.stop_gradient(true[graph.outputs[0]]), filled[graph.outputs[0]]
    lost = jnp.isnan(wanted)
    if not all(node.is_plain for node in graph.nodes):
        # A loop or a custom rule makes its own decisions. If a value then rests on a stand-in, the fit must fail.
        rounding = 1024 * jnp.finfo(jnp.result_type(found, params)).eps * jnp.nanmax(jnp.abs(wanted))
        lost |= jnp.abs(found - wanted) > rounding
    return jnp.where(lost, jnp.nan, found)
