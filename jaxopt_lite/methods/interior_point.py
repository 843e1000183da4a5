"""A primal-dual interior point, after Wächter and Biegler (2006), with a funnel in place of their filter."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lite.compiler.control_flow import select
from jaxopt_lite.linalg.dense import noise_vector
from jaxopt_lite.methods.barrier_iterate import MARGIN, Iterate, State
from jaxopt_lite.methods.barrier_phases import judge
from jaxopt_lite.methods.barrier_steps import lower_mu, newton_direction, take_step
from jaxopt_lite.problems.barrier import Barrier
from jaxopt_lite.problems.constrained import Constrained
from jaxopt_lite.runtime.method import Answer, Method, Report
from jaxopt_lite.status import Status


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InteriorPoint(Method):
    """Newton's method on the conditions for a minimum of cost − μ·Σ log(distance to each limit), as μ falls to zero.

    The Hessian is shifted until a step leads downhill. A step must lower that barrier cost or the violation of the
    constraints. Where none does, the same iteration minimises the violation alone for a while, and a minimum of that
    above zero is `INFEASIBLE`.
    """

    default_maxiter = 1000

    def step(self, problem: Constrained, state: State, evaluation: None, tol: Any, last: Any) -> tuple[State, Report]:
        at = Iterate.at(problem, state)
        direction = newton_direction(at, lower_mu(at))
        moved, length, evaluations = take_step(at, direction)
        state, status = judge(at, direction.kkt, moved, length, tol)
        return state, Report(evaluations, status)

    def init(self, problem: Constrained, x: jax.Array, earlier: None) -> tuple[State, Report]:
        (cost, values), barrier, size = problem.both(x), Barrier.of(problem, x), problem.size_of(x)
        nudged = jnp.append(x + 1e-6 * size * noise_vector(x, 1), values)  # off any line of symmetry
        inside = barrier.inside(nudged, MARGIN * jnp.append(size, jnp.zeros_like(values)))[: x.size]
        zero, duals, endless = jnp.zeros_like(cost), jnp.zeros_like(barrier.limits), jnp.full_like(cost, jnp.inf)
        point = x, cost, values, jnp.zeros_like(values), duals, zero, x, zero, problem.size_of(0 * x), values
        state = State._make(
            [*point, endless, endless, endless, endless, jnp.int32(0), cost, endless, duals > 0]
        ).afresh(inside)
        is_finite = jnp.all(jnp.isfinite(jnp.append(*problem.both(inside))))
        return state, Report(1, jnp.where(is_finite, Status.RUNNING, Status.NONFINITE))

    def answer(self, problem: Constrained, state: State, status: jax.Array, tol: jax.Array) -> Answer:
        """A parameter that a bound holds is put on it, and a constraint that is not met gets no multiplier."""
        (lower, upper), _, is_held = Barrier.of(problem, state.x)
        n, is_solved = state.x.size, status == Status.CONVERGED
        landed = jnp.where(state.is_met[0], lower, jnp.where(state.is_met[1], upper, state.w))[:n]
        cost, values = problem.both(landed)
        excess = jnp.abs(values - problem.sides.clip(values)) / state.units
        has_landed = is_solved & jnp.isfinite(cost) & jnp.all(excess <= 100 * problem.default_tol)
        x, cost = select(has_landed, (landed, cost), (state.x, state.cost))
        multipliers = jnp.where(~is_solved | (is_held | jnp.any(state.is_met, axis=0))[n:], state.multipliers, 0)
        # The blame is on constraints if they conflict, and on parameters if those run off.
        travel = jnp.abs(state.x) / problem.size_of(problem.start) * (status == Status.DIVERGED)
        faults = jnp.where(status == Status.INFEASIBLE, jnp.pad(excess, (0, n)), jnp.pad(travel, (0, len(values))))
        return Answer(x, cost, status, faults > jnp.max(faults) / 10, multipliers)
