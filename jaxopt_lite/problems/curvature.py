"""What the Hessian says at a point: a safe Newton step, and any direction of negative curvature."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lite.compiler.control_flow import when
from jaxopt_lite.linalg.conjugate_gradients import conjugate_gradients, equilibrate
from jaxopt_lite.linalg.dense import cholesky_solve, inner, matmul, matvec, noise_vector, nonzero, norm, vecmat
from jaxopt_lite.linalg.shifts import with_least_shift
from jaxopt_lite.problems.objective import Objective, Point


class Curvature(NamedTuple):
    step: jax.Array  # leads downhill even where the Hessian is indefinite or singular
    scale: jax.Array  # √|diag H|: lengths scaled by it do not depend on the units of x
    weak: jax.Array  # rows: zero, or directions of unit scaled length whose curvature is negative or lost in rounding
    lowest: jax.Array  # the least curvature among those, relative to the diagonal


def dense_curvature(problem: Objective, point: Point) -> Curvature:
    """From the whole Hessian over the parameters that no bound holds."""
    x, eps = point.x, problem.eps
    free = problem.box.free(x, point.gradient)
    hessian = problem.hessian(x)
    hessian = jnp.where(free & free[:, None] & jnp.isfinite(hessian), hessian, 0)
    scale = jnp.sqrt(jnp.abs(jnp.diag(hessian)))
    unit = _unit(problem, point, scale)
    identity = jnp.eye(x.size, dtype=x.dtype)
    matrix = hessian / unit / unit[:, None] + identity * ((scale == 0) & jnp.all(hessian == 0, axis=0))
    gradient = jnp.where(free, point.gradient / unit, 0)

    def by_eigenvalues(_: object) -> tuple[jax.Array, jax.Array, jax.Array]:
        values, vectors = jnp.linalg.eigh(matrix)
        slopes = matmul(gradient, vectors)
        floor = 64 * eps * jnp.max(jnp.abs(values))
        noise = _slope_noise(problem, point, scale)
        slopes = jnp.where((jnp.abs(values) < eps**0.5) & (jnp.abs(slopes) < noise), 0, slopes)
        step = -matmul(vectors, slopes / jnp.maximum(jnp.abs(values), floor))
        return step, jnp.where((values < eps**0.5)[:, None], vectors.T, 0), values[0]

    root = cholesky_solve(matrix, identity)
    definite = jnp.sum(root * root) < eps**-0.5
    plain = -vecmat(matvec(root, gradient), root), jnp.zeros_like(matrix), jnp.ones((), x.dtype)
    step, weak, lowest = when(~definite, by_eigenvalues, plain)
    return Curvature(jnp.where(free, step / unit, 0), scale, jnp.where(free, weak / unit, 0), lowest)


def sampled_curvature(problem: Objective, point: Point, accuracy: float, most: int, search: int) -> Curvature:
    """From Hessian-vector products: up to `most` for the step, and `search` more to look for negative curvature."""
    x, product = point.x, problem.hessian_product(point.x)
    free = problem.box.free(x, point.gradient)
    scale = equilibrate(lambda v: jnp.where(free, product(jnp.where(free, v, 0)), 0), x)
    shrink = free / _unit(problem, point, scale)

    def scaled(v: jax.Array) -> jax.Array:
        return jnp.where(scale > 0, shrink * product(shrink * v), v)

    def explore(task: tuple[Any, ...]) -> tuple[jax.Array, ...]:
        found = conjugate_gradients(scaled, *task)
        weak = jnp.where(found.curvature < problem.eps**0.4, found.direction / norm(found.direction), 0)
        return shrink * found.solution, shrink * weak, found.curvature

    if not search:
        step, weak, lowest = explore((-shrink * point.gradient, accuracy, most))
        return Curvature(step, scale, weak[None], lowest)
    # On a line of symmetry the gradient never shows the way off a saddle. A random start does.
    # An asymptote lies along the way that the solve has come.
    way = scale * (x - problem.start)
    starts = jnp.stack(
        [-shrink * point.gradient, free * (noise_vector(x, 99) + way * x.size**0.5 / nonzero(norm(way)))]
    )
    steps, weak, lowest = lax.map(
        explore, (starts, jnp.array([accuracy, 0.1 / x.size**0.5]), jnp.array([most, search]))
    )
    return Curvature(steps[0], scale, weak, jnp.min(lowest))


def factored_curvature(problem: Objective, point: Point, search: int) -> Curvature:
    """From a sparse factor, and up to `search` solves more to find the direction that made it need a shift."""
    x, free = point.x, problem.box.free(point.x, point.gradient)
    system = problem.sparsity.system(problem, x, free, partial(_unit, problem, point))
    shrink = free / _unit(problem, point, system.scale)
    downhill = (-shrink * point.gradient).astype(float)[None]

    def attempt(shift: jax.Array) -> jax.Array:
        solve = system.factor(shift)

        def steadied(step: jax.Array) -> jax.Array:  # without what only the shift holds in check
            return lax.fori_loop(0, 4, lambda _, step: step - shift * solve(step), step)

        step = solve(downhill)
        return when(shift * norm(step[0]) < _slope_noise(problem, point, system.scale), steadied, step)

    shift, (step,) = with_least_shift(attempt, downhill, system.floor)
    weak, lowest = jnp.zeros_like(x), jnp.ones((), x.dtype)
    if search:
        solve, start = system.factor(shift), (system.scale > 0) * noise_vector(step, 99)
        found = conjugate_gradients(system.product, start, 1e-6, search, lambda r: solve(r[None])[0])
        direction = jnp.where(found.curvature > 0, found.solution, found.direction)
        direction /= nonzero(norm(direction))
        lowest = inner(direction, system.product(direction)).astype(x.dtype)
        weak = jnp.where(lowest < 100 * system.floor, direction, 0)
    return Curvature((shrink * step).astype(x.dtype), system.scale, (shrink * weak).astype(x.dtype)[None], lowest)


def _slope_noise(problem: Objective, point: Point, scale: jax.Array) -> jax.Array:
    """In a flat valley the slope along the floor is only this rounding, and must not be divided by zero."""
    return 8 * problem.eps * (norm(scale * point.x) + jnp.sqrt(jnp.abs(point.cost)).astype(scale.dtype))


def _unit(problem: Objective, point: Point, scale: jax.Array) -> jax.Array:
    """Without curvature of its own, a parameter is scaled so that its step is about its size."""
    return jnp.where(scale > 0, scale, nonzero(jnp.sqrt(jnp.abs(point.gradient) / problem.typical(point.x))))
