"""The errors of a few quantities that depend on many parameters, from one solve with the Hessian for each."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lite.fitting.covariance import Errors, Factor, negligible
from jaxopt_lite.linalg.conjugate_gradients import Product
from jaxopt_lite.linalg.dense import gram, inner, matmul, noise_vector, nonzero
from jaxopt_lite.problems.derivatives import jacobian_products
from jaxopt_lite.problems.objective import Objective
from jaxopt_lite.problems.residuals import Residuals
from jaxopt_lite.problems.sensitivity import Solver

_PROBES = 24  # fewer lost directions than these are counted exactly, and more are estimated

Covariance = Callable[[jax.Array], jax.Array]  # of the quantities that have these rows for gradients


class _NullSpace(NamedTuple):
    """The directions that the Hessian lacks, as far as a sparse factor shows them."""

    solver: Solver
    exists: Any = False
    dimensions: Any = 0

    @classmethod
    def of(cls, solver: Solver) -> "_NullSpace":
        """What the factor has lost may only be weak. The Hessian's own product tells."""
        if (system := solver.system) is None or (inverse := solver.inverse) is None:
            return cls(solver)
        is_free = solver.shrink > 0
        is_seen, every = is_free & (system.scale > 0), cls(solver, True)
        probes = jax.vmap(lambda seed: is_seen * jnp.sign(noise_vector(system.scale, seed)))(jnp.arange(_PROBES))
        images = every.part(jax.vmap(system.without_lost)(probes.astype(float)))
        exact = jnp.sum(jnp.linalg.eigvalsh(gram(images)) > 1e-3)
        rest = jnp.where(exact < _PROBES, exact, jnp.round(jnp.sum(probes * images) / _PROBES))  # Hutchinson's trace
        sample = lax.fori_loop(0, 2, lambda _, z: z - inverse(system.product(z)), images[0])
        is_true = inner(sample, system.product(sample)) < system.noise * inner(sample, sample)
        dimensions = jnp.sum(is_free & ~is_seen) + system.count_lost + rest * is_true
        return cls(solver, dimensions > 0, dimensions.astype(solver.shrink.dtype))

    def part(self, rows: jax.Array) -> jax.Array:
        """Of each row, along the directions in which only the shift gives the factor any curvature."""
        if (inverse := self.solver.inverse) is None:
            return jnp.zeros_like(rows)
        shift = self.solver.shift * self.exists
        return lax.map(lambda row: lax.fori_loop(0, 4, lambda _, row: shift * inverse(row), row), rows)

    def solve(self, product: Product, right: jax.Array) -> jax.Array:
        """For a right side with no such part. A second solve takes the shift out; NaN if that is no small change."""
        shift = self.solver.shift * self.exists
        first = self.solver.solve(product, right, shift)
        change = shift * self.solver.solve(product, first * self.exists, shift)
        return (first + change) * jnp.where(inner(right, change) <= 0.01 * inner(right, first), 1, jnp.nan)


def restricted(errors: Errors, gradients: jax.Array) -> Errors:
    """From the errors of all the parameters."""
    rows, in_root = errors.factor.rows, errors.factor.in_root
    is_unknown = jnp.any((gradients != 0) & jnp.any(jnp.isnan(rows), axis=0), axis=1)
    root, null = (jnp.where(part & ~jnp.isnan(rows), rows, 0) for part in (in_root, ~in_root))
    moves = matmul(gradients, null.T)
    moves = jnp.where(jnp.abs(moves) > negligible(rows.dtype) * matmul(jnp.abs(gradients), jnp.abs(null.T)), moves, 0)
    factor = _factor(gradients, moves, lambda gradients: gram(matmul(gradients, root.T)))
    factor = factor._replace(rows=jnp.where(is_unknown, jnp.nan, factor.rows))
    return errors._replace(factor=factor, free=jnp.any((gradients != 0) & errors.free, axis=1))


def block_errors(problem: Objective, x: jax.Array, gradients: jax.Array, known_scale: bool) -> tuple[Errors, Any]:
    """Without the covariance of the parameters. With it comes whether the Hessian is positive semidefinite."""
    free, one = problem.box.movable(x), jnp.ones((), x.dtype)
    solver = Solver.at(problem, x, free)
    if problem.box.bounded and not isinstance(problem, Residuals):  # beyond a bound the cost need have no minimum
        solver = Solver.at(problem, x, free & (solver.is_convex | (problem.box.met(x) == 0)))
    scaled, null = gradients * solver.shrink, _NullSpace.of(solver)
    moves = null.part(lax.stop_gradient(scaled))
    sizes = jnp.linalg.norm(lax.stop_gradient(scaled), axis=1, keepdims=True)
    moves = jnp.where(jnp.linalg.norm(moves, axis=1, keepdims=True) > negligible(x.dtype) * sizes, moves, 0)

    rss, dof, deviation = one * jnp.nan, 0 * one, one
    if isinstance(problem, Residuals):
        rss = sum((jnp.sum(part**2) for part in problem.residuals(x)), 0 * one)
        dof = one * problem.size - jnp.sum(free) + null.dimensions
        deviation = one if known_scale else jnp.sqrt((rss if problem.loss is None else problem.size) / dof)

    def covariance(scaled: jax.Array) -> jax.Array:
        scaled -= null.part(lax.stop_gradient(scaled))
        if isinstance(problem, Residuals) and problem.loss is not None:
            return _sandwich(problem, x, null, scaled)
        product = problem.gauss_newton_product(x) if isinstance(problem, Residuals) else problem.hessian_product(x)
        return matmul(scaled, lax.map(partial(null.solve, product), scaled).T)

    factor, is_free = _factor(scaled, moves, covariance), jnp.any((gradients != 0) & free, axis=1)
    is_pinned = jnp.any((gradients != 0) & free & (solver.shrink == 0), axis=1)
    factor = factor._replace(rows=jnp.where(is_pinned, jnp.nan, factor.rows))
    return Errors(factor, deviation, rss, dof, is_free), solver.is_convex


def _sandwich(problem: Residuals, x: jax.Array, null: _NullSpace, scaled: jax.Array) -> jax.Array:
    """As in `sandwich.py`, without its corrections for few observations."""
    loss, (residuals, forward, backward) = problem.loss, jacobian_products(problem, problem.residuals, x)
    assert loss is not None
    pulls, bends = jax.linearize(lambda residuals: list(map(loss.pull, residuals)), residuals)

    def influence(row: jax.Array) -> jax.Array:
        image = null.solver.shrink * null.solve(lambda v: backward(bends(forward(v))), row)
        return jnp.concatenate([loss.sums(a * b).ravel() for a, b in zip(pulls, forward(image), strict=True)])

    return gram(lax.map(influence, scaled))


def _factor(gradients: jax.Array, moves: jax.Array, covariance: Covariance) -> Factor:
    """`moves` has a row for each quantity: how it changes along the directions that the data leaves open."""
    k, moves = len(gradients), lax.stop_gradient(moves)
    sizes = jnp.linalg.norm(moves, axis=1)
    # Distinct eigenvalues keep the quantities that are determined, which may have any units, from being mixed.
    apart = jnp.diag(jnp.where(sizes > 0, 0, jnp.arange(-k, 0)).astype(sizes.dtype))
    values, vectors = jnp.linalg.eigh(gram(moves / nonzero(sizes)[:, None]) + apart)
    is_open = (values > negligible(sizes.dtype) ** 2)[:, None]
    combinations = jnp.where(is_open, 0, vectors.T)
    cov = covariance(matmul(combinations / nonzero(sizes), gradients))
    scale = jnp.sqrt(nonzero(lax.stop_gradient(jnp.diagonal(cov))))
    # Quantities may repeat each other.
    lower = jnp.linalg.cholesky(
        cov / scale / scale[:, None] + 4 * k * jnp.finfo(cov.dtype).eps * jnp.eye(k, dtype=cov.dtype)
    )
    root = matmul(lower.T * scale * (jnp.diagonal(cov) != 0), combinations)
    return Factor.with_null_space(jnp.where(is_open, 0, root), jnp.where(is_open, vectors.T, 0), 1 / nonzero(sizes))
