"""Companions in a sparse fit that slide off together, as the coordinates of a point do whose rays never meet.

The cost then has only a limit. If they are few, among many that have converged, that is no failure of the fit.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lite.problems.residuals import Residuals
from jaxopt_lite.status import Status

_FAR = 10  # times its start
_MOST_SHARE = 0.01  # of the parameters


class Drift(NamedTuple):
    parameters: jax.Array
    is_spent: jax.Array  # there are some, and what they can still gain is within the tolerance

    @classmethod
    def of(cls, problem: Residuals, state: Any, inverse: Any, unsettled: jax.Array, tol: jax.Array) -> "Drift":
        """They are far out, and still move down a slope that has almost no curvature, or did until it was lost."""
        x, model, sums = state.x, state.model, problem.sparsity.layout.companions.sums
        is_moving = sums(((jnp.abs(x) > _FAR * problem.size_of(0 * x)) & unsettled).astype(x.dtype)) > 0
        parameters = (inverse.is_sliding & is_moving) | (state.drifting & inverse.is_lost)
        # A cost that falls like 1/x has its slope times x left to gain.
        slopes = sums(model.cosines * model.lengths[:-1] * x) / sums(jnp.ones_like(x)) / model.lengths[-1]
        left = 2 * jnp.sum(jnp.where(parameters, jnp.abs(slopes), 0))
        return cls(parameters, jnp.any(parameters) & (left <= 10 * gain_tolerance(problem, tol)))

    def verdict(self, problem: Residuals, status: jax.Array, others_have_ended: jax.Array) -> jax.Array:
        are_few = jnp.mean(self.parameters) <= (0 if problem.seeks_zero else _MOST_SHARE)  # a root is no mere limit
        ends = (status == Status.CONVERGED) | (self.is_spent & (others_have_ended | ~are_few))
        return jnp.where(ends, jnp.where(are_few, Status.CONVERGED, Status.DIVERGED), status)


def gain_tolerance(problem: Residuals, tol: jax.Array) -> jax.Array:
    """The share of the cost within which a limit counts as reached."""
    return jnp.maximum(tol**2, problem.default_tol)
