"""The plain case, which needs no closer look: a negligible step, in a quadratic model that can be trusted.

Everything here only decides what `verdict.examine` may be spared. It never turns a point down.
"""

import jax
import jax.numpy as jnp

from jaxopt_lite.linalg.dense import inner, noise_vector, nonzero, norm
from jaxopt_lite.linalg.linearization import Linearization
from jaxopt_lite.problems.curvature import Curvature
from jaxopt_lite.problems.objective import Objective, Point
from jaxopt_lite.problems.residuals import Residuals


def excess(problem: Objective, point: Point, curvature: Curvature, drop: jax.Array, tol: jax.Array) -> jax.Array:
    """How many times too long the Newton step still is, at a point that lies `drop` below the start.

    The step must be small beside x, and its gain beside the cost. Either alone is blind to an offset.
    """
    (x, cost, gradient), (step, scale, *_), eps = point, curvature, problem.eps
    found = jnp.stack([jnp.max(jnp.abs(scale * step)), jnp.sqrt(jnp.abs(inner(gradient, step)))])
    sizes = jnp.stack([jnp.max(jnp.abs(scale * x)), jnp.sqrt(jnp.maximum(jnp.abs(cost), drop))])
    noise = 4 * eps * jnp.stack([jnp.sqrt(jnp.abs(cost)), norm(scale * x)])
    sloped = jnp.any(problem.box.free(x, gradient) & (scale == 0) & (gradient != 0))
    return jnp.where(sloped, jnp.inf, jnp.max(jnp.where(found == 0, 0, found / (tol * sizes + noise)))).astype(x.dtype)


def is_plain_minimum(problem: Objective, point: Point, curvature: Curvature) -> jax.Array:
    """Whether the Hessian is clearly positive, and still predicts the gradient far beyond the Newton step.

    That is Kantorovich's condition, by which a minimum lies near. On an asymptote, the curvature fades within a step.
    """
    (x, cost, gradient), (step, scale, weak, _), box, eps = point, curvature, problem.box, problem.eps
    free = box.free(x, gradient)
    margin = (eps**0.5 * jnp.sqrt(jnp.abs(cost)) + 1024 * eps * norm(scale * x)) / nonzero(scale)
    offset = 30 * step + jnp.where(free, margin * jnp.where(step == 0, noise_vector(x, 0), jnp.sign(step)), 0)
    there = box.clip(x + offset.astype(x.dtype))
    expected = problem.hessian_product(x)(there - x)
    miss = jnp.where(free, problem.evaluate(there).gradient - gradient - expected, 0) / nonzero(scale)
    holds = norm(miss) <= norm(jnp.where(free, expected, 0) / nonzero(scale)) / 4
    responds = jnp.where(free, (scale > 0) & (jnp.abs(offset) < problem.size_of(x) / 10), gradient != 0)
    # Rounding can make a well of its own, far down an asymptote.
    goes_on = problem.probing().cost_alone(box.clip(2 * x)) < cost - 64 * eps * jnp.abs(cost)
    return holds & ~goes_on & jnp.all(responds | ~box.movable(x)) & jnp.all(weak == 0)


def is_plain_fit(problem: Residuals, x: jax.Array, model: Linearization, noise: jax.Array) -> jax.Array:
    """Whether a change of each parameter by its own size would show. The caller sees to the conditioning.

    `noise` is the rounding error in the residuals, relative to their norm.
    """
    columns, length = model.lengths[:-1], model.lengths[-1]
    floor = noise * nonzero(length)
    shows = columns * problem.size_of(x) > problem.eps**0.5 * length + 30 * floor
    if problem.sparsity:  # a dense fit needs the careful form for the rank in any case
        shows |= problem.unread | ~problem.box.movable(x)
    return jnp.all(shows | (~problem.box.free(x, model.cosines) & (columns > 0))) & model.resolves(floor)
