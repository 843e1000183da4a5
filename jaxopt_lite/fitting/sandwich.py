"""The covariance of a robust fit: A⁻¹·B·A⁻¹, with A = Σ ψ′(r)·j·jᵀ and B = Σ ψ(r)²·j·jᵀ over the rows j of J.

ψ is the derivative of the loss. Each residual speaks for the noise of its own point, so that may be unequal.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lite.problems.linear_algebra import cholesky_solve, gram, identity, matmul, nonzero
from jaxopt_lite.problems.losses import Loss

LEVELS = np.array([0, 0.25, 0.5, 0.68, 0.8, 0.9, 0.95, 0.975, 0.99, 0.995, 0.999])
_SAMPLE = 4096  # residuals to sort


class Sandwich(NamedTuple):
    mixing: jax.Array  # the covariance is deviation² · mixingᵀ · mixing, in the coordinates of `basis`
    deviation: jax.Array
    sizes: jax.Array  # the quantiles of the size of the noise at `LEVELS`, outliers included


def sandwich(loss: Loss, basis: jax.Array, residuals: jax.Array, count: jax.Array, dof: jax.Array) -> Sandwich:
    """For the transposed Jacobian `basis`, in coordinates in which its rows are orthonormal or zero.

    Of the residuals, `count` are observations and the others zero. The constants were tuned for the coverage of 95 %
    intervals, on lines, planes and decays of 8 to 200 points.
    """
    eye, tiny = identity(len(basis), basis.dtype), float(jnp.finfo(basis.dtype).tiny) ** 0.5
    unused, plain_leverage, rank = eye - gram(basis), jnp.sum(basis**2, axis=0), count - dof
    shares = jnp.append(LEVELS.astype(basis.dtype), 0.5 + rank / count / 2)  # a fit pulls `rank` residuals to zero
    sizes = _quantiles(jnp.where((residuals == 0) & (plain_leverage == 0), jnp.inf, jnp.abs(residuals)), shares)
    noise, scale = 1.4826 * sizes[-1], jnp.asarray(loss.f_scale, basis.dtype)
    pull = loss.derivatives(residuals)[0]
    reweighted = jnp.where(residuals == 0, 1, pull / nonzero(residuals))

    def summed(weights: jax.Array) -> jax.Array:
        total = matmul(basis * weights, basis.T)
        return total + unused * jnp.trace(total) / len(basis)

    def refine(_: int, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # ψ′ at the residuals themselves is too large, since the fit has pulled some to where it peaks. It is averaged
        # over the interval of each fitted value (Brown and Wang, 2005), and more widely if the noise exceeds f_scale.
        window = jnp.maximum(2 * jnp.sqrt(found[1] + tiny), jnp.maximum(2 * noise * count**-0.2 - scale, scale / 1000))
        bend = sum(
            (loss.derivatives(residuals + width)[0] - loss.derivatives(residuals - width)[0]) / (4 * width)
            for width in (0.6 * window, 1.4 * window)
        )
        is_convex = jnp.all(jnp.isfinite(cholesky_solve(lax.stop_gradient(summed(bend - reweighted / 20)), eye)))
        bend = jnp.where(is_convex, bend, reweighted / 20 + jnp.maximum(bend, 0) / 5)
        influence = matmul(gram(cholesky_solve(summed(bend), eye).T), basis)
        # A point with leverage hides its own noise, which Cribari-Neto's HC4 (2004) makes up for. One that fixes a
        # parameter all alone hides it wholly, and is given the noise of the others.
        leverage = jnp.clip(bend * jnp.sum(basis * influence, axis=0), 0, 0.7)
        variance = pull**2 / (1 - leverage) ** jnp.clip(0.75 * plain_leverage * count / rank, 1, 3)
        variance += plain_leverage**8 * jnp.sum(pull**2) / jnp.maximum(dof, 1)
        cov = matmul(influence * variance, influence.T)
        return cov, jnp.abs(jnp.sum(basis * matmul(cov, basis), axis=0))

    cov, _ = lax.fori_loop(0, 2, refine, (jnp.zeros_like(unused), noise**2 * plain_leverage))
    variance = jnp.trace(cov) / rank
    shape = cov / nonzero(variance) + eye * 64 * jnp.finfo(cov.dtype).eps * rank
    deviation = jnp.where(dof > 0, jnp.sqrt(variance), jnp.inf)
    return Sandwich(cholesky_solve(shape, shape), deviation, sizes[:-1] * jnp.sqrt(count / dof))


def _quantiles(values: jax.Array, shares: jax.Array) -> jax.Array:
    """Of the finite values. The k-th of m exceeds a new value with probability k / (m + 1)."""
    values = jnp.sort(values[:: 1 + len(values) // _SAMPLE])
    count = jnp.sum(values < jnp.inf, dtype=values.dtype)
    place = jnp.clip(shares * (count + 1) - 1, 0, count - 1)
    below, above = values[jnp.floor(place).astype(int)], values[jnp.ceil(place).astype(int)]
    return below + (place % 1) * (above - below)
