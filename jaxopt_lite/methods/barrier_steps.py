"""The parts of one step of the interior point: the barrier's weight, the Newton direction and its length."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lite.compiler.control_flow import select
from jaxopt_lite.linalg.dense import inner
from jaxopt_lite.methods.barrier_iterate import Iterate, State
from jaxopt_lite.problems.barrier import longest
from jaxopt_lite.problems.kkt import Kkt

_LAG = 0.03
_HALVINGS = 25
_CLOSE = 1e-4  # a violation below which a step is judged by its cost


class Direction(NamedTuple):
    mu: jax.Array
    step: jax.Array  # of the parameters and the slacks
    multipliers: jax.Array  # their change
    slope: jax.Array  # of the barrier cost along the step
    kkt: Kkt


def lower_mu(at: Iterate) -> jax.Array:
    """It falls for as long as the point solves its barrier problem well enough, and ever faster."""
    (_, barrier, state, _, sizes, *_), mu = at, at.state.mu
    infeasibility = ~state.is_restoring * at.errors.feasibility
    error = jnp.max(jnp.abs(at.gradient + barrier.force(state.duals)) * at.size)
    error = jnp.maximum(error, sizes.cost * infeasibility / 10)
    for _ in range(3):
        is_solved = jnp.maximum(error, jnp.max(barrier.exists * jnp.abs(state.duals * at.distances - mu))) <= 30 * mu
        mu = jnp.where(is_solved, mu * jnp.minimum(0.2, jnp.sqrt(mu / sizes.cost)), mu)
    # A point that nears its limits long before it meets the constraints can take only short steps. Following
    # the infeasibility back up would let the method go round in circles.
    lag = _LAG * jnp.minimum(sizes.cost, sizes.gain) * state.closest * ~state.is_restoring / state.duals.size**0.5
    return jnp.maximum(jnp.maximum(mu, lag), at.least_mu)


def newton_direction(at: Iterate, mu: jax.Array) -> Direction:
    """With the slacks and the multipliers of the limits eliminated."""
    (problem, barrier, state, local, sizes, *_), n = at, at.state.x.size
    y, weight = state.multipliers, 1 - state.is_restoring.astype(state.x.dtype)
    springs, force = jnp.sum(state.duals / at.distances, axis=0), at.gradient + mu * barrier.gradient(state.w, at.size)
    give = ~barrier.is_held[n:] / jnp.maximum(springs[n:], problem.eps**1.5 * sizes.cost / sizes.values**2)
    softness = give + state.is_restoring * state.units**2
    # A fresh start has no multipliers, and so no curvature from the constraints. Near the end the shift is a test.
    shift = jnp.where((state.shift > 1e-4) & ~at.is_near, state.shift / 20, problem.eps**0.75)
    shift = jnp.where(at.is_fresh, 0.1, shift)
    kkt = Kkt.of(problem, local, sizes, (weight, y), springs[:n], softness, ~barrier.is_held[:n], shift)
    dx, dy = kkt.solve(force[:n], weight * at.miss + give * force[n:])
    step = jnp.append(dx, give * (dy - force[n:]))
    return Direction(mu, step, dy, inner(force, step) - weight * inner(y, local.forward(dx) - step[n:]), kkt)


def take_step(at: Iterate, direction: Direction) -> tuple[State, jax.Array, jax.Array]:
    """The new state, the length of the step, which is zero if none will do, and the count of evaluations."""
    (problem, barrier, state, _, sizes, *_), (mu, step, dy, _, kkt) = at, direction
    share = jnp.clip(1 - mu / sizes.cost, 0.99, 1 - problem.eps**0.5)
    most = jnp.minimum(barrier.longest(state.w, step, share), 1e3 / jnp.max(jnp.abs(step[: len(sizes.x)]) / sizes.x))
    moved, length, evaluations = _search(at, direction, most)
    change, central = barrier.dual_step(state.w, state.duals, mu, step), barrier.central(moved.w, mu)
    duals = jnp.clip(state.duals + longest(state.duals, change, share) * change, central / 1e10, central * 1e10)
    y, shift = state.multipliers + length * dy, jnp.where(at.is_fresh, 0, kkt.shift)
    return moved._replace(multipliers=y, duals=duals, mu=mu, shift=shift), length, evaluations


def _search(at: Iterate, direction: Direction, most: jax.Array) -> tuple[State, jax.Array, jax.Array]:
    """Halves a step until it lowers the cost or the violation, and stays within a funnel that narrows."""
    (problem, barrier, state, local, sizes, *_), (mu, step, _, slope, _) = at, direction
    n, violation, is_restoring = state.x.size, at.violation, state.is_restoring

    def merit_of(w: jax.Array, cost: jax.Array, violation: jax.Array) -> jax.Array:
        return jnp.where(is_restoring, violation**2 / 2, cost) + mu * barrier.value(w, at.size)

    merit, is_close = merit_of(state.w, local.cost, violation), ~is_restoring & (violation < _CLOSE)
    noise = 16 * problem.eps * (jnp.abs(merit) + jnp.where(is_restoring, violation, sizes.cost))

    def attempt(carry: Any) -> Any:
        length = carry[1] / 2
        w = state.w + length * step
        cost, values = problem.both(problem.box.clip(w[:n]))
        after = state.violation(values, w[n:])
        rise = merit_of(w, cost, after) - merit - noise
        # A good step along curved constraints may raise both the cost and the violation, but not the Lagrangian.
        is_bent = is_close & (after < _CLOSE) & (rise + inner(state.multipliers, values - w[n:] - at.miss) <= 0)
        is_lower = (rise <= 1e-8 * length * slope) | is_bent
        is_either = (after <= (1 - 1e-5) * violation) | (rise <= -1e-8 * sizes.cost * violation) | (is_lower & is_close)
        must_lower = is_restoring | (is_close & (-length * slope > sizes.cost * violation**2))
        is_good = jnp.where(must_lower, is_lower, is_either) & (is_restoring | (after <= state.funnel))
        funnel = jnp.where(must_lower | is_lower, state.funnel, jnp.maximum((state.funnel + after) / 2, _CLOSE))
        moved = state._replace(x=w[:n], slacks=w[n:], cost=cost, funnel=funnel)
        return is_good & jnp.isfinite(rise + after + cost), length, carry[2] + 1, moved

    start = jnp.zeros((), bool), 2 * most, jnp.int32(0), state
    is_good, length, count, moved = lax.while_loop(lambda c: ~c[0] & (c[2] < _HALVINGS), attempt, start)
    return select(is_good, moved, state), jnp.where(is_good, length, 0), count
