"""Linear least squares, to the accuracy that the data holds."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lite.engine.rows import fold_rows
from jaxopt_lite.fitting.covariance import Errors, Factor
from jaxopt_lite.fitting.statistics import Statistics
from jaxopt_lite.problems.linear_algebra import inner, matmul, nonzero
from jaxopt_lite.problems.linearization import Gram, Triangle
from jaxopt_lite.status import Status


class Table(NamedTuple):
    """A row whose weight is zero is dropped, and may hold anything."""

    x: Any
    y: Any
    weights: Any  # or None


class Line(NamedTuple):
    params: jax.Array
    cov: jax.Array
    statistics: Statistics
    centred: jax.Array  # whether the columns span a constant
    status: jax.Array
    inflation: jax.Array  # about the condition number of XᵀX
    nit: jax.Array  # zero; making it outside the compiled call would take as long as a small regression


@partial(jax.jit, static_argnums=(1, 2))
def solve_linear(table: Table, intercept: bool, careful: bool) -> Line:
    """By the Gram matrix with one step of refinement or, if `careful`, by QR with two in doubled precision."""
    dtype = jnp.result_type(float)
    x, y, n = table.x.astype(dtype), table.y.astype(dtype), table.x.shape[1] + intercept
    weights, count = jnp.ones_like(y), jnp.asarray(len(y), dtype)
    if table.weights is not None:
        weights, used = table.weights.astype(dtype), table.weights != 0
        x, y, count = jnp.where(used[:, None], x, 0), jnp.where(used, y, 0), jnp.sum(used, dtype=dtype)

    def columns(_: jax.Array) -> list[list[jax.Array]]:
        return [[jnp.sqrt(weights) * part for part in [*[jnp.ones_like(y)[None]] * intercept, x.T, y[None]]]]

    form = Triangle if careful else Gram
    model = form.of(fold_rows(columns, jnp.zeros((), dtype), form.add_rows, form.merge), n)
    inverse = model.invert(np.ones(n, bool), jnp.zeros(n, dtype))
    root = inverse.root / nonzero(model.lengths[:-1])
    params = -model.lengths[-1] * inverse.step / nonzero(model.lengths[:-1])

    def times_design(vector: jax.Array) -> jax.Array:
        return jnp.concatenate([*[jnp.sum(vector)[None]] * intercept, matmul(vector, x)])

    for _ in range(1 + careful):
        offset, slopes = params[0] if intercept else jnp.zeros((), dtype), params[intercept:]
        if careful:
            residuals, slope = _exact_residuals_and_slope(x, y, weights, offset, slopes)
            slope = slope[1 - intercept :]
        else:
            residuals = y - offset - matmul(x, slopes)
            slope = times_design(weights * residuals)
        whitened = matmul(root, slope)
        params += matmul(whitened, root)
    rss = jnp.maximum(inner(weights * residuals, residuals) - inner(whitened, whitened), 0)

    total = jnp.sum(weights)
    centred = jnp.ones((), bool)
    if not intercept:
        centred = jnp.sum(matmul(root, times_design(weights)) ** 2) > total * (1 - 1e4 * jnp.finfo(dtype).eps)
    tss = inner(weights, (y - jnp.where(centred, inner(weights, y) / total, 0)) ** 2)
    factor = Factor.of(model, inverse.root)
    failed = ~jnp.all(jnp.isfinite(model.lengths)) | (count == 0)
    dof = count - factor.rank
    cov, statistics = Statistics.of(Errors(factor, jnp.sqrt(rss / dof), rss, dof), tss, count, failed)
    status = jnp.where(failed, Status.NONFINITE, Status.CONVERGED).astype(jnp.int32)
    inflation = jnp.where(Gram.has_room(model.lengths), inverse.inflation, jnp.inf)
    return Line(jnp.where(failed, jnp.nan, params), cov, statistics, centred, status, inflation, jnp.int32(0))


def _exact_residuals_and_slope(
    x: jax.Array, y: jax.Array, weights: jax.Array, offset: jax.Array, slopes: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """r and [1, X]ᵀWr, each rounded only once. Where r is large, rounding errors in the second limit the fit."""
    design = jnp.concatenate([jnp.ones_like(y)[None], x.T])
    head, tail = _exact_dot(jnp.concatenate([y[None], design]), jnp.hstack([1, -offset, -slopes])[:, None])
    residuals = head + tail
    lost = tail - (residuals - head)

    def slope(column: jax.Array) -> jax.Array:
        head, tail = _exact_dot(column, weights * residuals)
        return head + (tail + inner(column, weights * lost))

    return residuals, lax.map(slope, design)


def _exact_dot(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sum of a·b over the first axis, as an exact head and a small tail (Rump, Ogita and Oishi, 2008)."""
    info = jnp.finfo(a.dtype)
    a_head, b_head = (lax.reduce_precision(v, info.nexp, info.nmant // 2 - 1) for v in (a, b))
    products = a_head * b_head  # exact, since each factor has half the bits
    # Adding and removing a large power of two rounds the products to a grid on which their sum is exact.
    grid = jnp.ldexp(jnp.ones((), a.dtype), jnp.frexp(jnp.sum(jnp.abs(products), axis=0))[1] + 1)
    heads = (grid + products) - grid
    tails = (products - heads) + (a_head * (b - b_head) + (a - a_head) * b)
    return jnp.sum(heads, axis=0), jnp.sum(tails, axis=0)
