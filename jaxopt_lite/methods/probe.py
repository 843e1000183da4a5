"""Where derivatives cannot tell a minimum from a plateau or a saddle, look at the cost on either side."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lite.engine.scalars import unread_elements
from jaxopt_lite.problems.problem import Problem


class Survey(NamedTuple):
    """The lowest point that the probes found, and whether the cost was flat along a direction that must rise."""

    x: jax.Array
    cost: jax.Array
    flat: jax.Array
    moved: jax.Array
    rise: jax.Array  # the most along any offset that is not an axis


def probe(
    problem: Problem,
    x: jax.Array,
    cost: jax.Array,
    noise: jax.Array,
    offset: Callable[[jax.Array], jax.Array],
    chosen: jax.Array,
    most_rise: jax.Array,
) -> Survey:
    """For each `chosen` k, evaluate the cost at `x ± offset(k)` and at the vertex of the parabola through those.

    Changes below `noise` do not count. Along the first `len(most_rise)` offsets the cost must rise, by at most that.
    The first `x.size` are along the axes, and are skipped for a parameter that the function never reads.
    """
    chosen = chosen.at[: x.size].min(~unread_elements(problem.cost, x))

    def look(carry: tuple[jax.Array, Survey]) -> tuple[jax.Array, Survey]:
        pending, survey = carry
        k = jnp.argmax(pending)
        step = offset(k)

        def visit(i: jax.Array, seen: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            points, costs = seen
            bend = costs[0] + costs[1] - 2 * cost
            vertex = jnp.where(bend > 0, jnp.clip((costs[0] - costs[1]) / (2 * bend), -100, 100), 0)
            point = problem.box.clip(x + jnp.where(i < 2, 2 * i - 1, jnp.nan_to_num(vertex)).astype(x.dtype) * step)
            return points.at[i].set(point), costs.at[i].set(problem.cost_alone(point).astype(cost.dtype))

        points, costs = lax.fori_loop(0, 3, visit, (jnp.stack([x] * 3), jnp.stack([cost] * 3)))
        level = (jnp.abs(costs[:2] - cost) <= noise) | (costs[:2] - cost > most_rise[k])
        flat = jnp.any(level & jnp.any(points[:2] != x, axis=1)) & (k < len(most_rise))
        best = jnp.argmin(jnp.where(jnp.isnan(costs), jnp.inf, costs))
        point, lowest = points[best], costs[best]
        lower = lowest < survey.cost - noise
        return pending.at[k].set(False), Survey(
            jnp.where(lower, point, survey.x),
            jnp.where(lower, lowest, survey.cost),
            survey.flat | flat,
            survey.moved | lower,
            jnp.maximum(survey.rise, jnp.where(k < x.size, 0, jnp.max(costs[:2]) - cost)),
        )

    no = jnp.zeros((), bool)
    return lax.while_loop(
        lambda carry: jnp.any(carry[0]), look, (chosen, Survey(x, cost, no, no, jnp.zeros_like(cost)))
    )[1]
