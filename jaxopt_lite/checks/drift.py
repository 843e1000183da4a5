"""A few parameters of a sparse fit that slide off together, as a point does whose rays never meet.

The cost then has only a limit. Among thousands of parameters that have converged, that is no failure of the fit.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lite.linalg.linearization import Linearization
from jaxopt_lite.problems.residuals import Residuals
from jaxopt_lite.status import Status

_FAR = 10  # times its start
_MOST_SHARE = 0.01  # of the parameters


class Drift(NamedTuple):
    parameters: jax.Array
    is_spent: jax.Array  # there are some, and what they can still gain is within the tolerance
    status: jax.Array  # to end with then


def gain_tolerance(problem: Residuals, tol: jax.Array) -> jax.Array:
    """The share of the cost within which a limit counts as reached."""
    return jnp.maximum(tol**2, problem.default_tol)


def drift(
    problem: Residuals, x: jax.Array, model: Linearization, is_weak: jax.Array, unsettled: jax.Array, tol: jax.Array
) -> Drift:
    """Of the companions whose direction `is_weak`, those that are far out and still `unsettled`."""
    sums = problem.sparsity.layout.companions.sums
    is_far = jnp.abs(x) > _FAR * problem.size_of(0 * x)
    parameters = is_weak & (sums((is_far & unsettled).astype(x.dtype)) > 0)
    # A cost that falls like 1/x has its slope times x left to gain.
    slopes = sums(model.cosines * model.lengths[:-1] * x) / sums(jnp.ones_like(x)) / model.lengths[-1]
    left = 2 * jnp.sum(jnp.where(parameters, jnp.abs(slopes), 0))
    status = jnp.where(jnp.mean(parameters) <= _MOST_SHARE, Status.CONVERGED, Status.DIVERGED)
    return Drift(parameters, jnp.any(parameters) & (left <= 10 * gain_tolerance(problem, tol)), status)
