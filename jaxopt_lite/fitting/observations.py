"""Measurements with their weights, ready to be compared with a model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxopt_lite.compiler.tracing import read_only
from jaxopt_lite.fitting.missing import kept, with_gaps
from jaxopt_lite.fitting.snapshot import frozen
from jaxopt_lite.inputs.arrays import is_traced
from jaxopt_lite.inputs.faults import require_none
from jaxopt_lite.inputs.labels import require_symmetric_labels
from jaxopt_lite.linalg.dense import inner, nonzero
from jaxopt_lite.problems.box import Box
from jaxopt_lite.problems.losses import Loss, Penalty


class Data(NamedTuple):
    x: Any
    y: np.ndarray  # NaN where a point was dropped
    sigma: np.ndarray | None


class Observations(NamedTuple):
    """Where `keep` is false, the other arrays hold harmless numbers."""

    values: Any
    sigma: Any = None
    cholesky: Any = None  # of the covariance of the values, in place of sigma
    keep: Any = None

    def whiten(self, residuals: jax.Array) -> jax.Array:
        """Residuals of unit variance, which are zero where there is no observation."""
        if self.keep is not None:
            residuals = jnp.where(self.keep, residuals, 0)
        if self.cholesky is not None:
            dtype = jnp.result_type(self.cholesky, residuals)
            return solve_triangular(self.cholesky.astype(dtype), residuals.astype(dtype), lower=True)
        return residuals if self.sigma is None else residuals / self.sigma

    def beside(self, x: Any) -> Data:
        """With the predictors, as a user would pass them."""
        y, sigma, cholesky, keep = jax.tree.map(np.asarray, self)
        sigma = sigma if cholesky is None else cholesky @ cholesky.T
        return Data(*jax.tree.map(read_only, (x, y if keep is None else np.where(keep, y, np.nan), sigma)))

    def totals(self, poisson: bool) -> tuple[jax.Array, Any]:
        """The `rss` of the best constant, and the number of real observations."""
        y = self.whiten(self.values.astype(jnp.result_type(self.values, float)))
        count = y.size if self.keep is None else jnp.sum(self.keep)
        if poisson:
            return 2 * jnp.sum(y * jnp.log(jnp.where(y > 0, y, 1) / nonzero(jnp.sum(y) / count))), count
        if self.sigma is None and self.cholesky is None and self.keep is None:
            centred = y - jnp.mean(y)
        else:
            ones = self.whiten(jnp.ones(y.shape, y.real.dtype))
            centred = y - ones * (inner(ones, y) / inner(ones, ones))
        return inner(centred, centred.conj()).real, count * (1 + jnp.iscomplexobj(y))

    def poisson_penalty(self, mean: jax.Array, for_errors: bool) -> Penalty:
        """Half the deviance of each count, weighted by its Fisher information."""
        counts = self.values.astype(mean.dtype)
        seen = counts > 0
        ratio = jnp.where(seen, mean / jnp.where(seen, counts, 1), 1)
        excess = jnp.clip(ratio - 1, -0.02, 0.02)
        series = jnp.zeros_like(excess)
        for k in range(9, 1, -1):  # of t − log(1 + t), which cancels for small t
            series = 1 / k - excess * series
        cost = counts * jnp.where(jnp.abs(excess) < 0.01, excess**2 * series, ratio - 1 - jnp.log(ratio))
        # The most likely mean of an empty bin may be zero. A stiff wall there, unlike NaN, lets a fit slide along it.
        wall = self._wall(mean.dtype)
        sunk = jnp.minimum(mean, 0)
        empty = mean - counts * jnp.log(jnp.maximum(mean, wall)) + (sunk**2 / wall + wall) / 2
        # At the wall the information is endless, though m empty bins only show that their mean is below about 1 / m.
        least = jnp.where(for_errors & self.at_wall(mean), 1 / counts.size, wall)
        return Penalty(
            jnp.where(seen, cost, empty),
            jnp.where(seen, 1 - 1 / ratio, 1 + sunk / wall),
            1 / jnp.where(seen, mean, jnp.maximum(mean, least)),
        )

    def at_wall(self, mean: jax.Array) -> jax.Array:
        """The empty bins whose mean is as good as zero."""
        return (self.values <= 0) & (mean < 100 * self._wall(mean.dtype))

    def wall_deviance(self, dtype: Any) -> jax.Array:
        """What `poisson_penalty` adds to the deviance, to keep each cost positive."""
        return jnp.sum(self.values == 0, dtype=dtype) * self._wall(dtype)

    def _wall(self, dtype: Any) -> float:
        return float(jnp.finfo(dtype).eps) ** 0.5


class Fitted(NamedTuple):
    """The data of a fit, and what else it takes to set the problem up again."""

    x: Any
    observations: Observations
    sigma_x: Any = None
    has_gaps: bool = False  # in `x`
    box: Box = Box()
    loss: Loss | None = None
    jac: str = "auto"


def observe(ydata: Any, sigma: Any, x_gaps: list[Any], omit: bool, poisson: bool) -> Observations:
    """Check `ydata` and `sigma`, and drop what they or the predictors lack."""
    y, y_gaps = with_gaps(ydata, "ydata", omit)
    if sigma is None and y_gaps is None and not x_gaps and not poisson:
        return Observations(frozen(y))
    gaps = [y_gaps, *(_per_observation(mask, y.shape) for mask in x_gaps)]
    if sigma is not None:
        given, (sigma, sigma_gaps) = sigma, with_gaps(sigma, "sigma", omit, may_be_infinite=True)
        if sigma.dtype.kind == "c":
            raise TypeError("sigma is complex. Give the real standard deviation that both parts of each value share.")
        is_matrix = y.ndim == 1 and sigma.shape == y.shape * 2
        if not is_matrix and sigma.shape not in (y.shape, (), (1,)):
            raise ValueError(
                f"sigma has shape {sigma.shape}, but ydata has shape {y.shape}. Give one sigma for each value, one "
                "number, or the covariance matrix of a one-dimensional ydata."
            )
        gaps.append(sigma_gaps.diagonal() if is_matrix and sigma_gaps is not None else sigma_gaps)
    keep, y, sigma = kept(gaps, y.shape), frozen(y), frozen(sigma)
    xp = jnp if is_traced((y, sigma, keep)) else np
    if keep is not None:
        # With nothing left, a traced fit must fail, so it keeps a NaN.
        y, keep = xp.where(keep, y, xp.where(keep.any(), 1, np.nan).astype(y.dtype)), keep | ~keep.any()
    if poisson:
        y = require_none(
            y, y.real < 0, "ydata is negative", 'noise="poisson" needs raw counts, with no background subtracted.'
        )
    if sigma is None:
        return Observations(y, keep=keep)
    if is_matrix:
        require_symmetric_labels(given, "sigma")
        if keep is not None:
            sigma = xp.where(keep & keep[:, None], sigma, xp.eye(len(y), dtype=sigma.dtype))
        return Observations(y, cholesky=_cholesky(sigma), keep=keep)
    sigma = sigma if keep is None else xp.where(keep, sigma, 1)
    remedy = 'Give each point a positive standard deviation. For counts, leave it out and pass noise="poisson".'
    return Observations(y, require_none(sigma, sigma <= 0, "sigma is zero or negative", remedy), keep=keep)


def _cholesky(matrix: Any) -> Any:
    if is_traced(matrix):
        return jnp.linalg.cholesky(matrix)
    matrix = np.asarray(matrix, float)
    sizes = np.sqrt(np.abs(np.diag(matrix)))
    if np.all(np.abs(matrix - matrix.T) <= 1e-6 * np.outer(sizes, sizes)):
        try:
            return np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            pass
    raise ValueError(
        "sigma is a matrix, so it is the covariance of ydata, and must be symmetric and positive definite."
    )


def _per_observation(gaps: Any, shape: tuple[int, ...]) -> Any:
    """The observations that a predictor's gaps belong to."""
    if gaps.shape == shape:
        return gaps
    first, last = gaps.shape[1:] == shape, gaps.shape[:-1] == shape
    if first != last:
        return gaps.any(axis=0 if first else -1)
    if gaps.ndim == len(shape) and all(a in (1, b) for a, b in zip(gaps.shape, shape, strict=True)):
        return gaps
    if is_traced(gaps):  # probably has none; any that it has make the fit fail
        return None
    raise ValueError(
        f"xdata has missing values, but its shape {gaps.shape} does not show which of the {shape} observations they "
        "belong to. Give the predictors as a tuple of arrays shaped like ydata."
    )
