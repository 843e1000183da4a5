"""The values and errors of tied parameters, which follow from those of the free ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.interpreter import interpreted
from jaxopt_lite.compiler.program import Program
from jaxopt_lite.fitting.fit import for_each
from jaxopt_lite.fitting.model import expand
from jaxopt_lite.fitting.statistics import Statistics
from jaxopt_lite.linalg.dense import gram, identity, matmul
from jaxopt_lite.problems.box import Box
from jaxopt_lite.problems.derivatives import jacobian_of
from jaxopt_lite.status import Count, Status, has_failed


def with_ties(fit: Any, limits: Box) -> Any:
    """Fills in a new fit. A tie that ends within its bounds has solved the bounded problem; any other fails."""
    model = fit._model
    ties, is_tied = fit._trace(model.complete, read=fit._read), np.isin(range(len(fit.names)), model.tied)
    is_counted = type(fit.__dict__["status"]) is Count
    read = [array[(0,) * (fit.params.ndim - 1)] for array in fit._read]  # the groups of a global fit all read the same
    inputs = read, fit.params, fit.cov, fit._statistics
    fit.params, fit.cov, status = _tie(ties, fit._free, is_tied, limits, fit.status, *inputs)
    fit.status = Count(status) if is_counted else status
    if fit.history is not None:
        fit.history = fit.history._replace(x=_along(ties, fit.history.x, read))
    return fit


@interpreted
def _along(ties: Program, path: jax.Array, read: Any) -> jax.Array:
    return for_each(path.ndim - 1, lambda params: ties(params, read), path)


@interpreted
def _tie(ties: Program, free: Any, is_tied: Any, limits: Box, status: jax.Array, read: Any, *inputs: Any) -> Any:
    def one(params: jax.Array, cov: jax.Array, statistics: Statistics) -> Any:
        params, slopes = jacobian_of(lambda varied: ties(expand(varied, free, params), read), params[free])
        variances = statistics.stderr_of(slopes.T) ** 2
        whole = statistics.deviation**2 * gram(matmul(slopes.T, statistics.rows()[0].T))
        is_known = jnp.isfinite(variances)
        whole = jnp.where(is_known & is_known[:, None], whole, jnp.nan)
        whole = jnp.where(identity(len(params), bool), variances, whole)
        return params, jnp.where(is_tied | is_tied[:, None], whole, cov)

    params, cov = for_each(inputs[0].ndim - 1, one, *inputs)
    is_outside = jnp.any(is_tied & (limits.clip(params) != params)) & ~has_failed(status)
    return params, jnp.where(is_outside, jnp.nan, cov), jnp.where(is_outside, jnp.int32(Status.INFEASIBLE), status)
