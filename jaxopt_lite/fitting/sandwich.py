"""The covariance of a robust fit: A⁻¹·B·A⁻¹, with A = Σ ψ′(r)·j·jᵀ and B = Σ ψ(r)²·j·jᵀ over the rows j of J.

ψ is the derivative of the loss. Each residual speaks for the noise of its own point, so that may be unequal.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxopt_lite.linalg.dense import cholesky_solve, gram, identity, matmul, nonzero
from jaxopt_lite.problems.losses import Loss

LEVELS = np.array([0, 0.25, 0.5, 0.68, 0.8, 0.9, 0.95, 0.975, 0.99, 0.995, 0.999])
_SAMPLE = 4096  # residuals to sort


class Sandwich(NamedTuple):
    mixing: jax.Array  # the covariance is deviation² · mixingᵀ · mixing, in the coordinates of `basis`
    deviation: jax.Array
    sizes: jax.Array | None  # the quantiles of the size of the noise at `LEVELS`, outliers included


def sandwich(loss: Loss, basis: jax.Array, residuals: jax.Array, count: jax.Array, dof: jax.Array) -> Sandwich:
    """For the transposed Jacobian `basis`, in coordinates in which its rows are orthonormal or zero.

    Of the residuals, `count` are observations and the others zero. The constants were tuned for the coverage of 95 %
    intervals, on lines, planes and decays of 8 to 200 points.
    """
    eye, tiny = identity(len(basis), basis.dtype), float(jnp.finfo(basis.dtype).tiny) ** 0.5
    unused, plain_leverage, rank = eye - _product(basis, basis.T), _column_sums(basis**2), count - dof
    shares = jnp.append(LEVELS.astype(basis.dtype), 0.5 + rank / count / 2)  # a fit pulls `rank` residuals to zero
    sizes = _quantiles(jnp.where((residuals == 0) & (plain_leverage == 0), jnp.inf, jnp.abs(residuals)), shares)
    noise, scale = 1.4826 * sizes[-1], jnp.asarray(loss.f_scale, basis.dtype)
    pull = loss.derivatives(residuals)[0]
    pooled = jnp.sum(pull**2) / jnp.maximum(dof, 1)
    least = jnp.sum(plain_leverage * jnp.where(residuals == 0, 1, pull / nonzero(residuals))) / rank / 20

    def estimate(spread: jax.Array) -> jax.Array:
        """The covariance, from a guess at the standard error of each fitted value."""
        # ψ′ at the residuals themselves is too large, since the fit has pulled some to where it peaks. It is averaged
        # over the interval of each fitted value (Brown and Wang, 2005), and more widely if the noise exceeds f_scale.
        window = jnp.maximum(2 * spread, jnp.maximum(2 * noise * count**-0.2 - scale, scale / 1000))
        bend = sum(
            (loss.derivatives(residuals + width)[0] - loss.derivatives(residuals - width)[0]) / (4 * width)
            for width in (0.6 * window, 1.4 * window)
        )
        # A loss that gives up on outliers may leave no curvature. A small share of the reweighted one then stands in.
        root = cholesky_solve(_product(basis * bend, basis.T) + least * unused, eye)
        inverse = gram(root.T)
        influence = _product(jnp.where(jnp.max(jnp.abs(inverse)) * least < 2, inverse, eye / least / 2), basis)
        # A point with leverage hides its own noise, which Cribari-Neto's HC4 (2004) makes up for by a power of
        # 1 / (1 − leverage), here from 1 to 3. One that fixes a parameter alone is given the noise of the others.
        excess = 1 / (1 - jnp.clip(bend * _column_sums(basis * influence), 0, 0.7)) - 1
        power = 0.75 * plain_leverage * count / rank
        inflation = (1 + excess) * (1 + excess * jnp.clip(power - 1, 0, 1)) * (1 + excess * jnp.clip(power - 2, 0, 1))
        return _product(influence * (pull**2 * inflation + pooled * plain_leverage**8), influence.T)

    cov = estimate(noise * jnp.sqrt(plain_leverage + tiny))
    if len(residuals) <= _SAMPLE:  # with more, the intervals are too narrow for the guess to matter
        cov = estimate(jnp.sqrt(jnp.abs(_column_sums(basis * _product(cov, basis))) + tiny))
    return Sandwich(*_as_root(cov, rank, dof), sizes[:-1] * jnp.sqrt(count / dof))


def grouped_sandwich(loss: Loss, basis: jax.Array, residuals: list[jax.Array], dof: jax.Array) -> Sandwich:
    """For a loss with an axis. Each observation's pull is raised for its mean leverage, as in HC4."""
    flat, unravel = ravel_pytree(residuals)
    pulls, bends = jax.linearize(lambda flat: ravel_pytree(list(map(loss.pull, unravel(flat))))[0], flat)

    def sums(flat: jax.Array) -> jax.Array:
        return ravel_pytree(list(map(loss.sums, unravel(flat))))[0]

    eye, bent = identity(len(basis), basis.dtype), jax.vmap(bends)(basis)
    inverse = gram(cholesky_solve(matmul(bent, basis.T) + eye - gram(basis), eye).T)
    influence = matmul(inverse, basis)
    leverage = jnp.clip(sums(jnp.sum(bent * influence, axis=0)) / sums(jnp.ones_like(flat)), 0, 0.7)
    inflation = (1 - leverage) ** -jnp.clip(leverage / jnp.mean(leverage), 1, 3)
    cov = gram(jax.vmap(sums)(influence * pulls) * jnp.sqrt(inflation))
    return Sandwich(*_as_root(cov, flat.size - dof, dof), None)


def _as_root(cov: jax.Array, rank: jax.Array, dof: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The `mixing` and the `deviation`."""
    variance = jnp.trace(cov) / rank
    shape = cov / nonzero(variance) + identity(len(cov), cov.dtype) * 64 * jnp.finfo(cov.dtype).eps * rank
    return cholesky_solve(shape, shape), jnp.where(dof > 0, jnp.sqrt(variance), jnp.inf)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`. XLA fuses a small one with its neighbours if it is written out."""
    if a.size * b.shape[1] > 8192:
        return matmul(a, b)
    return jnp.sum(a[:, None] * b.T, axis=2) if len(b) > 16 else _column_sums(a.T[:, :, None] * b[:, None])


def _column_sums(matrix: jax.Array) -> jax.Array:
    return sum(matrix[1:], matrix[0]) if len(matrix) <= 16 else jnp.sum(matrix, axis=0)


def _quantiles(values: jax.Array, shares: jax.Array) -> jax.Array:
    """Of the finite values. The k-th of m exceeds a new value with probability k / (m + 1)."""
    values = jnp.sort(values[:: 1 + len(values) // _SAMPLE])
    count = jnp.sum(values < jnp.inf, dtype=values.dtype)
    place = jnp.clip(shares * (count + 1) - 1, 0, count - 1)
    below, above = values[jnp.floor(place).astype(int)], values[jnp.ceil(place).astype(int)]
    return below + (place % 1) * (above - below)
