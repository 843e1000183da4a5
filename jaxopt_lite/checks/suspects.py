"""The directions along which derivatives leave a point in doubt."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lite.checks.profile import Path
from jaxopt_lite.engine.control import when
from jaxopt_lite.engine.scalars import unread_elements
from jaxopt_lite.problems.curvature import Curvature
from jaxopt_lite.problems.linear_algebra import inner, matmul, noise_vector, nonzero
from jaxopt_lite.problems.objective import Objective, Point
from jaxopt_lite.problems.quadratic import Quadratic

_MOST_DENSE = 12  # parameters that get a profile of their own, where there is a matrix
_MOST_SAMPLED = 4
_MOST_MIXED = 8  # random combinations of the weak directions, among which to look for a way down


class Suspects(NamedTuple):
    held: jax.Array  # the parameters that cannot follow in the profile of another
    doubtful: jax.Array  # those too that can, but keep to a direction that several share
    small: jax.Array  # those that could change by a tenth and leave the cost level
    faded: jax.Array  # those for which that holds of their starts too
    dependent: jax.Array  # those whose effect others undo, to rounding
    gain: jax.Array  # that a Newton step promises in the parameters that are beyond doubt
    directions: (
        jax.Array
    )  # one to a row; a row of zeros stands for none. The last three are rays, the last of all parameters
    pivots: jax.Array  # of the first rows, which belong to single parameters

    def path(self, problem: Objective, x: jax.Array, row: jax.Array) -> Path:
        direction, is_own = self.directions[row], row < len(self.pivots)
        leads = self.doubtful | ~jnp.any(self.doubtful & (direction != 0))
        largest = jnp.argmax(leads * jnp.abs(direction) / problem.size_of(x))
        k = jnp.where(is_own, self.pivots[jnp.minimum(row, len(self.pivots) - 1)], largest)
        held = jnp.where(is_own, self.held, self.doubtful | (row == len(self.directions) - 1)).at[k].set(True)
        is_ray = row >= len(self.directions) - 3
        return Path(k, direction / direction[k], held, self.small[k], self.faded[k], is_own, is_ray)


def tangled(problem: Objective, shape: Quadratic | Curvature) -> jax.Array:
    """The parameters whose effects undo each other, exactly or nearly."""
    if isinstance(shape, Curvature):
        return jnp.any(shape.weak != 0, axis=0)
    found = shape.eliminate(problem.box.free(shape.x, shape.gradient))
    weak = (found.curvatures < problem.eps**0.5) & (shape.scale > 0)
    return jnp.any(weak[:, None] & (jnp.abs(found.directions) > problem.eps**0.25), axis=0)


def find(problem: Objective, point: Point, shape: Quadratic | Curvature, level: jax.Array) -> Suspects:
    """At a point where a change of the cost below `level` means nothing."""
    x, box = point.x, problem.box
    free = box.free(x, point.gradient)
    if box.bounded:
        free |= (point.gradient == 0) & (box.lower < box.upper)
    free &= ~unread_elements(problem.cost, x)
    small, faded = (~(shape.scale * size > 10 * jnp.sqrt(level)) for size in (jnp.abs(x), problem.size_of(x)))
    if isinstance(shape, Quadratic):
        return _from_matrix(problem, shape, free, small, faded)
    held = free & (faded | _is_unsettled(x, shape.step))
    pivots, chosen = _first(held, faded, shape.step, problem.size_of(x), _MOST_SAMPLED)
    own = ((jnp.arange(x.size) == pivots[:, None]) & chosen[:, None]).astype(x.dtype)
    directions = jnp.vstack([own, shape.step, shape.weak, _rays(problem, held * x), free * x])
    gain = jnp.abs(inner(point.gradient, shape.step)) / 2
    return Suspects(held, held, small, faded, jnp.zeros_like(held), gain, directions, pivots)


def _from_matrix(problem: Objective, local: Quadratic, free: jax.Array, small: jax.Array, faded: jax.Array) -> Suspects:
    x, unit, whole = local.x, nonzero(local.scale), local.eliminate(free)
    held = free & (faded | ~whole.solved)
    weak = held | (free & (whole.curvatures < problem.eps**0.5))
    doubtful = weak | (free & _is_unsettled(x, whole.step))
    pivots, chosen = _first(doubtful, held, whole.step, problem.size_of(x), _MOST_DENSE)

    def alone(k: jax.Array) -> jax.Array:
        return local.eliminate(free & ~held & (jnp.arange(x.size) != k)).directions[k] / unit

    rest = local.eliminate(free & ~doubtful)
    bend = _most_concave(problem, local, weak[:, None] * rest.directions / unit)
    rays = matmul(_rays(problem, doubtful * x) * unit, rest.directions) / unit
    directions = jnp.vstack([lax.map(alone, pivots) * chosen[:, None], whole.step, bend, rays, free * x])
    return Suspects(held | ~free, doubtful | ~free, small, faded, held & ~faded, rest.gain, directions, pivots)


def _most_concave(problem: Objective, local: Quadratic, rows: jax.Array) -> jax.Array:
    """The combination of some directions along which the cost itself bends down most, if any. JᵀJ cannot show that."""
    x, size, count = local.x, problem.size_of(local.x), min(_MOST_MIXED, local.x.size)
    rows /= nonzero(jnp.max(jnp.abs(rows) / size, axis=1, keepdims=True))
    basis = problem.eps**0.25 * matmul(jax.vmap(lambda seed: noise_vector(x, seed))(jnp.arange(count)), rows)
    first, second = np.triu_indices(count)
    offsets = (basis[first] + basis[second]) / 2

    def bend(_: jax.Array) -> jax.Array:
        costs = lax.map(problem.cost_alone, problem.box.clip(x + jnp.concatenate([offsets, -offsets])))
        bends = jnp.sum((costs - local.cost).reshape(2, -1), axis=0).astype(x.dtype)
        upper = jnp.zeros((count, count), x.dtype).at[first, second].set(bends)
        own = jnp.diagonal(upper)
        form = 2 * (upper + jnp.triu(upper, 1).T) - (own + own[:, None]) / 2
        values, vectors = jnp.linalg.eigh(jnp.where(jnp.isfinite(form), form, 0))
        return jnp.where(values[0] < 0, matmul(vectors[:, 0], basis), 0)

    return when(jnp.sum(jnp.any(rows != 0, axis=1)) > 1, bend, jnp.zeros_like(x))


def _rays(problem: Objective, x: jax.Array) -> jax.Array:
    """Some parameters, and those alone that have grown most. On an asymptote they grow in proportion."""
    growth = jnp.abs(x) / problem.size_of(0 * x)
    rays = jnp.stack([x, jnp.where(growth > jnp.maximum(jnp.max(growth) ** 0.5, 10), x, 0)])
    return rays * (jnp.sum(rays != 0, axis=1, keepdims=True) > 1)


def _is_unsettled(x: jax.Array, step: jax.Array) -> jax.Array:
    """However little it gains, a step that is not small beside its parameter may be sliding down exp(x) or x³."""
    return ~(jnp.abs(step) <= 1e-4 * jnp.abs(x))


def _first(
    held: jax.Array, faded: jax.Array, step: jax.Array, size: jax.Array, most: int
) -> tuple[jax.Array, jax.Array]:
    """The indices of the parameters that are most in doubt, and which of those are in doubt at all."""
    doubt = jnp.where(held, 1 + jnp.fmin(jnp.abs(step) / size, 1) + (faded & (step == 0)), 0)
    doubt, indices = lax.top_k(doubt, min(most, doubt.size))
    return indices, doubt > 0
