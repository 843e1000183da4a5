"""Newton's method for as many equations as unknowns."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lite.compiler.control_flow import select
from jaxopt_lite.linalg.dense import nonzero, norm
from jaxopt_lite.methods.levenberg_marquardt import LevenbergMarquardt
from jaxopt_lite.problems.equations import Equations
from jaxopt_lite.runtime.method import Method, Report
from jaxopt_lite.status import RETRY, Status


class State(NamedTuple):
    x: jax.Array
    values: jax.Array
    sizes: jax.Array  # of each equation's terms, so that its units do not matter
    newton: jax.Array  # the full step from x
    fraction: jax.Array  # of it, to try next; zero at the start
    tried_zero: jax.Array

    @property
    def cost(self) -> jax.Array:
        return jnp.sum(self.values**2) / 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NewtonRaphson(Method):
    """Solves J·step = −F, and halves the step until F falls. Levenberg-Marquardt takes over where J is singular."""

    default_maxiter = 1000

    def careful(self) -> Method:
        return LevenbergMarquardt().careful()

    def init(self, problem: Equations, x: jax.Array, earlier: None) -> tuple[State, Report]:
        zeros = jnp.zeros_like(x)
        return State(x, zeros, zeros, zeros, zeros[0], jnp.zeros((), bool)), Report(0, Status.RUNNING)

    def step(
        self, problem: Equations, state: State, evaluation: None, tol: jax.Array, last: jax.Array
    ) -> tuple[State, Report]:
        trial = state.x + state.fraction * state.newton
        is_start = state.fraction == 0
        at_zero = ~state.tried_zero & ~is_start & problem.has_vanished(trial, tol)
        trial = jnp.where(at_zero, 0, trial)
        values, jacobian = problem.jacobian(trial)
        terms = jacobian.terms(jnp.abs(trial))
        sizes = nonzero(jacobian.terms(problem.typical(trial)) + jnp.abs(values))
        newton = -jacobian.solve(values, sizes)

        weights = 1 / state.sizes if trial.size > 1 else 1
        size, before = norm(weights * values), norm(weights * state.values)
        accept = is_start | (size < (1 - 1e-4 * state.fraction) * before)
        # Near a simple root F collapses, and the next step is then as good as the error that is left.
        finishes = ~is_start & (size <= 1e-3 * before) & jnp.all(jnp.abs(newton) <= tol * jnp.abs(trial))
        solved = jnp.all(jnp.abs(values) <= 4 * problem.eps * terms)
        regular = jnp.all(jnp.isfinite(newton + terms))

        refused = state._replace(fraction=jnp.where(at_zero, state.fraction, state.fraction / 2))
        moved = State(jnp.where(finishes, trial + newton, trial), values, sizes, newton, jnp.ones_like(size), at_zero)
        following = select(accept, moved, refused)._replace(tried_zero=state.tried_zero | at_zero)
        stuck = jnp.where(accept, ~regular, following.fraction < 1e-3)
        status = jnp.where(stuck, RETRY, jnp.where(accept & (solved | finishes), Status.CONVERGED, Status.RUNNING))
        return following, Report(1, jnp.where(is_start & ~jnp.all(jnp.isfinite(values)), Status.NONFINITE, status))
