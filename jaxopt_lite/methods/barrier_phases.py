"""What the interior point does after a step: go on, restore feasibility, start afresh, or end."""

import jax
import jax.numpy as jnp

from jaxopt_lite.checks.optimality import way_down
from jaxopt_lite.compiler.control_flow import select, when
from jaxopt_lite.linalg.dense import inner
from jaxopt_lite.methods.barrier_iterate import Iterate, State
from jaxopt_lite.problems.kkt import Kkt
from jaxopt_lite.status import Status

_PATIENCE = 15  # iterations that bring no better point, and are short or at the least barrier


def judge(at: Iterate, kkt: Kkt, moved: State, length: jax.Array, tol: jax.Array) -> tuple[State, jax.Array]:
    """The verdict is on the point before the step, which is the one that was measured."""
    problem, old, errors = at.problem, at.state, at.errors
    moved, is_coarse = _with_finer_units(at, _with_progress(at, moved, length))
    is_stuck = ~is_coarse & ((length == 0) | (moved.idle > _PATIENCE))
    enough = jnp.where(is_stuck, at.loose, jnp.minimum(tol, problem.default_tol))
    is_stationary = (errors.worst <= enough) & ~(old.is_restoring | at.is_fresh | is_coarse)

    needs_restoring = ~old.is_restoring & (is_stuck | (length < 1e-5)) & (errors.feasibility > at.loose)
    is_restored = old.is_restoring & (at.violation <= old.goal)
    down = when(
        is_stationary, lambda _: way_down(problem, at.barrier, at.local, at.sizes, kkt, old.multipliers), 0 * old.x
    )
    is_in_doubt = jnp.where(is_stationary, jnp.any(down != 0) | _is_inflated(at), is_stuck & ~needs_restoring)
    has_gained = old.cost < old.left - 1e3 * problem.eps * (at.sizes.cost + jnp.abs(old.cost))
    starts_afresh = is_in_doubt & has_gained & ~old.is_restoring

    state = select(is_stationary, old._replace(units=at.sizes.values, is_met=_limits_met(at)), moved)
    state = select(needs_restoring, _restoring(at), state)
    state = select(is_restored, old.afresh(old.x, goal=jnp.full_like(old.goal, jnp.inf)), state)
    x = at.barrier.inside(jnp.append(old.x + down, old.slacks), 1e-4 * at.size)[: len(down)]
    state = select(starts_afresh, old.afresh(x, left=old.cost), state)

    status = jnp.where(is_stuck, Status.STALLED, Status.RUNNING)
    status = jnp.where(old.is_restoring & _is_infeasible(at, is_stuck), Status.INFEASIBLE, status)
    status = jnp.where(is_stationary, _status_at_rest(at, kkt.shift), status)
    status = jnp.where(needs_restoring | is_restored | starts_afresh, Status.RUNNING, status)
    has_left = jnp.any(jnp.abs(state.x) > problem.size_of(problem.start) / problem.eps)
    return state, jnp.where(has_left, Status.DIVERGED, status)


def _with_progress(at: Iterate, moved: State, length: jax.Array) -> State:
    old, error = at.state, at.errors.worst
    is_better = (error < 0.9 * old.best) | ((length > 0.1) & (moved.cost < old.cost - 1e-6 * at.sizes.gain))
    is_idle = ~is_better & ((moved.mu <= at.least_mu) | at.is_near | (length < 0.01))
    return moved._replace(best=jnp.where(is_better, error, old.best), idle=jnp.where(is_idle, old.idle + 1, 0))


def _with_finer_units(at: Iterate, moved: State) -> tuple[State, jax.Array]:
    """And whether they had been so coarse that the errors meant little."""
    old = at.state
    unit = at.problem.finer(old.unit, at.sizes, jnp.append(old.cost, old.first))
    is_coarse = at.is_near & ~old.is_restoring & jnp.any(10 * jnp.maximum(jnp.abs(old.x), unit) < at.sizes.x)
    return select(is_coarse, moved.patient(unit=unit), moved), is_coarse


def _is_inflated(at: Iterate) -> jax.Array:
    """Multipliers that are huge and cancel make every test lenient. A fresh start finds small ones if there are any."""
    gain = jnp.maximum(inner(jnp.abs(at.local.gradient), at.sizes.x), 1e-6 * at.sizes.cost)
    return jnp.max(jnp.abs(at.state.multipliers) * at.sizes.values, initial=0) > 1e3 * gain


def _limits_met(at: Iterate) -> jax.Array:
    """Those that are within the tolerance, or whose force is far more than the way to them could change the others."""
    sizes = at.sizes
    is_pressed = at.state.duals * at.size > 1e4 * at.distances * jnp.append(sizes.forces, sizes.cost / sizes.values)
    return at.barrier.exists & (is_pressed | (at.distances < at.problem.default_tol * at.size))


def _restoring(at: Iterate) -> State:
    state = at.state._replace(units=at.sizes.values)
    violation = state.violation(at.local.values, state.slacks)
    mu = violation**2 / 100 / len(at.size)
    return state.patient(mu=mu, duals=at.barrier.central(state.w, mu), goal=violation / 10)


def _is_infeasible(at: Iterate, is_stuck: jax.Array) -> jax.Array:
    """Whether the violation is at a minimum, and not zero."""
    (balance, _, gap), problem, values = at.errors, at.problem, at.local.values
    is_least = (balance < at.loose * at.violation + problem.eps**0.75) & (
        gap < 1e3 * at.loose * at.violation**2 + problem.default_tol
    )
    is_violated = jnp.any(jnp.abs(values - problem.sides.clip(values)) > at.loose * at.sizes.values)
    return is_violated & (is_least | (is_stuck & (balance < 1e-4 * at.violation)))


def _status_at_rest(at: Iterate, shift: jax.Array) -> jax.Array:
    """A shift beyond rounding shows negative curvature along the constraints."""
    is_idle = (at.sizes.forces == 0) & (at.local.backward(1 / at.sizes.values) == 0)
    is_flat = jnp.any(is_idle & ~at.barrier.is_held[: len(is_idle)] & ~at.problem.unread)
    return jnp.where(
        shift > 200 * at.problem.eps**0.5, Status.STALLED, jnp.where(is_flat, Status.PLATEAU, Status.CONVERGED)
    )
