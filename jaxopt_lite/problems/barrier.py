"""The logarithmic barrier that keeps parameters and slacks inside their limits, and the multipliers of those."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.problems.constrained import Constrained

_SIGNS = np.array([[1], [-1]], np.int8)
_TETHER = 1e-4  # a pull towards a lone limit, or its barrier would push an idle variable away for ever


class Barrier(NamedTuple):
    """Over the parameters and then the slacks. Arrays of two rows have the lower limits first, and then the upper."""

    limits: jax.Array
    exists: jax.Array
    is_held: jax.Array  # by equal limits, as the slack of an equation is

    @classmethod
    def of(cls, problem: Constrained, x: jax.Array) -> "Barrier":
        box = problem.box if problem.box.bounded else (jnp.full_like(x, -jnp.inf), jnp.full_like(x, jnp.inf))
        limits = jnp.hstack([jnp.stack(box), jnp.stack(problem.sides)]).astype(x.dtype)
        return cls(limits, jnp.isfinite(limits) & (limits[0] < limits[1]), limits[0] >= limits[1])

    def distances(self, w: jax.Array) -> jax.Array:
        """1 where there is no limit."""
        return jnp.where(self.exists, _SIGNS * (w - self.limits), 1)

    def inside(self, w: jax.Array, margin: jax.Array) -> jax.Array:
        margin = jnp.minimum(margin, (self.limits[1] - self.limits[0]) / 100)
        return jnp.clip(w, self.limits[0] + margin, self.limits[1] - margin)

    def value(self, w: jax.Array, size: jax.Array) -> jax.Array:
        distances = self.distances(w)
        return jnp.sum(self.exists * (self._tether(size) * distances - jnp.log(distances)))

    def gradient(self, w: jax.Array, size: jax.Array) -> jax.Array:
        return self.force(self.exists * (1 / self.distances(w) - self._tether(size)))

    def force(self, duals: jax.Array) -> jax.Array:
        """What the multipliers of the limits add to the gradient of the Lagrangian."""
        return duals[1] - duals[0]

    def central(self, w: jax.Array, mu: jax.Array) -> jax.Array:
        """The multipliers that the barrier itself would give."""
        return self.exists * mu / self.distances(w)

    def dual_step(self, w: jax.Array, duals: jax.Array, mu: jax.Array, step: jax.Array) -> jax.Array:
        return self.exists * ((mu - duals * _SIGNS * step) / self.distances(w) - duals)

    def longest(self, w: jax.Array, step: jax.Array, share: Any) -> jax.Array:
        """How much of a step keeps more than the rest of each distance."""
        return longest(self.distances(w), self.exists * _SIGNS * step, share)

    def _tether(self, size: jax.Array) -> jax.Array:
        return _TETHER * ~self.exists[::-1] / size


def longest(positive: jax.Array, step: jax.Array, share: Any) -> jax.Array:
    return jnp.min(jnp.where(step < 0, -share * positive / step, 1), initial=1)
