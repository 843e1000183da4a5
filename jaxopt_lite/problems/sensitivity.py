"""How a solution moves when the problem's data does, by the implicit function theorem."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lite.linalg.conjugate_gradients import Product, conjugate_gradients, equilibrate
from jaxopt_lite.linalg.dense import inner, matvec, nonzero
from jaxopt_lite.problems.derivatives import choose_mode, linearize
from jaxopt_lite.problems.equations import MOST_DENSE_UNKNOWNS
from jaxopt_lite.problems.objective import Objective

_MOST_SOLVES = 200  # by a sparse factor, which lacks only the curvature of the residuals

# Gives the change in a function of the problem as its data changes.
Variation = Callable[[Callable[[Objective], jax.Array]], jax.Array]


def solution_change(problem: Objective, x: jax.Array, vary: Variation) -> jax.Array:
    """The change in `x` that keeps it a solution. NaN where the solution is not isolated, to working precision.

    A parameter on a bound follows the bound, and the others keep the optimality conditions at zero.
    """
    change = vary(lambda problem: problem.optimality(x))
    box, free, held = problem.box, jnp.ones(x.shape, bool), jnp.zeros_like(x)
    if box.bounded:
        gradient = lax.stop_gradient(problem.optimality(x))
        free, below = box.free(x, gradient), (x <= box.lower) & (gradient >= 0)
        held = vary(lambda problem: jnp.where(free, 0, jnp.where(below, problem.box.lower, problem.box.upper)))
    if problem.sparsity:
        solve = _solve_square if problem.seeks_zero and problem.size == x.size else _solve_by_products
    else:
        solve = _solve_dense if x.size <= MOST_DENSE_UNKNOWNS else _solve_by_products
    return held - solve(problem, x, free, change, held)


def _solve_dense(problem: Objective, x: jax.Array, free: jax.Array, change: jax.Array, held: jax.Array) -> jax.Array:
    def optimality(x: jax.Array) -> list[jax.Array]:
        return [problem.optimality(x)]

    _, (columns,) = linearize(problem, optimality, x, choose_mode(problem, optimality, x, x.size))
    if problem.box.bounded:
        change += matvec(jnp.where(free[:, None] & jnp.isfinite(columns.T), columns.T, 0), held)
    matrix = jnp.where(free & free[:, None], columns.T, 0)
    matrix += jnp.diag(jnp.all((matrix == 0) & (matrix.T == 0), axis=0))  # a parameter that is held, or unused

    rows = across = jnp.ones_like(x)
    for _ in range(6):  # Ruiz's iteration, so that the test for singularity ignores the units
        sizes = jnp.abs(lax.stop_gradient(matrix)) * rows[:, None] * across
        rows, across = rows / jnp.sqrt(sizes.max(axis=1)), across / jnp.sqrt(sizes.max(axis=0))
    inverse = jnp.linalg.inv(matrix * rows[:, None] * across)
    inverse *= jnp.where(jnp.max(jnp.abs(inverse)) < 1e-3 / problem.eps, 1, jnp.nan).astype(x.dtype)
    return across * matvec(inverse, rows * jnp.where(free, change, 0))


def _solve_square(problem: Any, x: jax.Array, free: jax.Array, change: jax.Array, held: jax.Array) -> jax.Array:
    jacobian = lax.stop_gradient(problem).jacobian(constant := lax.stop_gradient(x))[1]
    sizes, forward = (
        nonzero(jacobian.terms(lax.stop_gradient(problem.typical(constant)))),
        jax.linearize(problem.values, x)[1],
    )
    solve, transposed = (lambda _, right, t=t: jacobian.solve(right, sizes, t) for t in (False, True))
    return lax.custom_linear_solve(forward, change, solve, transposed)


def _solve_by_products(
    problem: Objective, x: jax.Array, free: jax.Array, change: jax.Array, held: jax.Array
) -> jax.Array:
    product, solver = problem.hessian_product(x), Solver.at(problem, x, free)
    if problem.box.bounded:
        change += product(held)
    return solver.shrink * solver.solve(product, solver.shrink * change)


class Solver(NamedTuple):
    """Solves with a Hessian by conjugate gradients, which a sparse factor speeds up if there is one."""

    shrink: jax.Array  # the inverse scale of each parameter, or zero if it is held
    accuracy: float
    system: Any = None
    shift: Any = 0.0  # with which that has a factor
    inverse: Callable[[jax.Array], jax.Array] | None = None

    @classmethod
    def at(cls, problem: Objective, x: jax.Array, free: jax.Array) -> "Solver":
        (problem, x), accuracy = lax.stop_gradient((problem, x)), problem.default_tol / 10
        if not problem.sparsity:
            return cls(free / nonzero(equilibrate(problem.hessian_product(x), x)), accuracy)
        shift, inverse = (system := problem.sparsity.system(problem, x, free)).inverse()
        return cls(free / nonzero(system.scale).astype(x.dtype), accuracy, system, shift.astype(x.dtype), inverse)

    @property
    def is_convex(self) -> Any:
        return self.shift < 1e3 * self.accuracy

    def solve(self, product: Product, right: jax.Array, shift: Any = 0) -> jax.Array:
        """In scaled parameters, for a `product` in plain ones. NaN if that does not converge."""
        shrink, inverse = self.shrink, self.inverse

        def solve(product: Product, right: jax.Array) -> jax.Array:
            most = _MOST_SOLVES if inverse else 10 * right.size
            solved = conjugate_gradients(product, right, self.accuracy, most, inverse)
            first = inner(right, inverse(right) if inverse else right)
            return jnp.where(solved.misfit <= self.accuracy**2 * first, solved.solution, jnp.nan)

        def scaled(v: jax.Array) -> jax.Array:
            return jnp.where(shrink > 0, shrink * product(shrink * v) + shift * v, v)

        return lax.custom_linear_solve(scaled, right, solve, symmetric=True)
