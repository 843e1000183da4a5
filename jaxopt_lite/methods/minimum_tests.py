"""Whether a point is a local minimum, judged by the curvature there and not by the method that found it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lite.methods.curvature import dense_curvature, sampled_curvature
from jaxopt_lite.methods.probe import probe
from jaxopt_lite.problems.linear_algebra import inner, nonzero, norm
from jaxopt_lite.problems.objective import Objective, Point
from jaxopt_lite.status import Status

_MOST_DENSE = 32  # parameters; sampling the Hessian takes about as many products as this


class Verdict(NamedTuple):
    status: jax.Array
    x: jax.Array  # a lower point to go on from, or the same one
    excess: jax.Array  # how many times too long the Newton step still is
    scale: jax.Array
    cancelling: jax.Array  # where the Hessian is singular, the parameters whose terms dwarf the cost


def judge(problem: Objective, point: Point, drop: jax.Array, tol: jax.Array, stalled: jax.Array) -> Verdict:
    """Judge a point that lies `drop` below the start. If no step helps, working precision is enough."""
    (x, cost, gradient), eps = point, problem.eps
    dense = x.size <= _MOST_DENSE
    step, scale, weak, lowest = (
        dense_curvature(problem, point) if dense else sampled_curvature(problem, point, 1e-3, 200, 20)
    )
    free = problem.box.free(x, gradient)
    size, decrement = norm(scale * x), jnp.sqrt(jnp.abs(inner(gradient, step)))
    noise = 8 * eps * jnp.abs(cost) + (4 * eps * size) ** 2

    # The step must be small beside x, and its gain beside the cost. Either alone is blind to an offset.
    tol = jnp.where(stalled, jnp.maximum(tol, 100 * problem.default_tol), tol)
    height = jnp.sqrt(jnp.maximum(jnp.abs(cost), drop))
    allowed = tol * jnp.max(jnp.abs(scale * x)) + 4 * eps * jnp.sqrt(jnp.abs(cost)), tol * height + 4 * eps * size
    excess = jnp.maximum(_ratio(jnp.max(jnp.abs(scale * step)), allowed[0]), _ratio(decrement, allowed[1]))
    sloped = jnp.any(free & (scale == 0) & (gradient != 0))
    stationary = ~sloped & ((excess <= 1) | (stalled & (decrement**2 <= noise)))

    # A parameter with little curvature hides in those norms, though it may be sliding down exp(x) or x³.
    unsettled = jnp.abs(step) > (jnp.minimum(1e3 * tol, 1e-3) if dense else 1e-3) * jnp.abs(x)
    suspect = (free | (gradient == 0)) & ((scale == 0) | unsettled)
    suspect &= jnp.cumsum(suspect) <= (32 if dense else 4)
    visible = 10 * (jnp.sqrt(noise) + jnp.abs(gradient) / nonzero(scale)) / nonzero(scale)
    near = 1e-2 * jnp.maximum(problem.typical(x), jnp.abs(problem.start))
    reach = jnp.maximum(jnp.maximum(near, 10 * jnp.abs(step)), jnp.where(scale > 0, visible, 0)).astype(x.dtype)
    # A probe as long as its parameter may leap a plateau and hit a wall, which the curvature does not account for.
    leaps = (reach > jnp.maximum(2 * near, 0.3 * jnp.abs(x))) & (jnp.abs(step) < 0.1 * jnp.abs(x))
    most_rise = jnp.where(leaps & (scale > 0), 1e4 * (scale * reach) ** 2, jnp.inf)
    escapes = weak * (1e-2 * nonzero(size + jnp.sqrt(jnp.abs(cost)))).astype(x.dtype)

    def offset(k: jax.Array) -> jax.Array:
        return jnp.where(k >= x.size, escapes[jnp.maximum(k - x.size, 0)], jnp.where(jnp.arange(x.size) == k, reach, 0))

    saddle = lowest < -64 * eps**0.5
    chosen = jnp.append(suspect, jnp.any(weak != 0, axis=1)) & stationary
    survey = probe(problem, x, cost, noise, offset, chosen, most_rise)

    status = jnp.select(
        [~stationary & stalled, ~stationary | survey.moved, saddle, survey.flat],
        [Status.STALLED, Status.RUNNING, Status.SADDLE, Status.PLATEAU],
        Status.CONVERGED,
    )
    # Probes settle one weak direction, along which the cost is level or clearly rises. Else a valley may bend away.
    faint = 100 * problem.default_tol * jnp.abs(cost)
    bends = (jnp.sum(jnp.any(weak != 0, axis=1)) > 1) | ((noise < survey.rise) & (survey.rise < faint))
    unseen = bends | (noise > 10 * faint)
    singular = unseen & (lowest < (256 * eps if dense else eps**0.5))
    cancelling = singular & (cost != 0) & (jnp.sqrt(jnp.abs(cost)) < min(eps**0.25, 1e-3) * scale * jnp.abs(x))
    return Verdict(status.astype(jnp.int32), survey.x, excess.astype(x.dtype), scale, cancelling)


def is_swamped(problem: Objective, point: Point, without: Point, verdict: Verdict) -> jax.Array:
    """Huge terms that cancel hide every slope. The sign is a cost that is sloped `without` them, and little higher."""
    rise, sloped = without.cost - point.cost, norm(jnp.where(verdict.cancelling, without.gradient, 0)) != 0
    grown = verdict.cancelling & (jnp.abs(point.x) > 1e3 * nonzero(jnp.abs(problem.start)))
    terms = norm(jnp.where(grown, verdict.scale * point.x, 0))
    # Bounds may put that point on another solution. Its slope is then rounding, and far too steep for its cost.
    rounding = without.finite & (norm(without.gradient * without.x) * problem.eps**0.5 > jnp.abs(without.cost))
    return sloped & ~rounding & (rise < jnp.maximum(100 * jnp.abs(point.cost), 1e-6 * terms**2))


def _ratio(found: jax.Array, allowed: jax.Array) -> jax.Array:
    return jnp.where(found == 0, 0, found / allowed)
