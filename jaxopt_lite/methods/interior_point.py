"""A primal-dual interior point, after Wächter and Biegler (2006), with a funnel in place of their filter."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lite.checks.optimality import Errors, way_down
from jaxopt_lite.compiler.control_flow import select, when
from jaxopt_lite.linalg.dense import inner, noise_vector, norm
from jaxopt_lite.problems.barrier import Barrier, longest
from jaxopt_lite.problems.constrained import Constrained, Local, Sizes
from jaxopt_lite.problems.kkt import Kkt
from jaxopt_lite.runtime.method import Answer, Method, Report
from jaxopt_lite.status import Status

# Tuned on the problems of Hock and Schittkowski.
_FIRST_MU = 0.01
_LAG = 0.03
_MARGIN = 0.01
_HALVINGS = 25
_PATIENCE = 15  # iterations without a better point, once the barrier is at its least


class State(NamedTuple):
    x: jax.Array
    cost: jax.Array
    slacks: jax.Array  # stand-ins for the values of the constraints, which do keep to their limits
    multipliers: jax.Array
    duals: jax.Array  # the multipliers of the limits, as in `Barrier`
    mu: jax.Array  # the weight of the barrier. NaN asks for a fresh start
    restart: jax.Array  # from this point
    units: jax.Array  # of the constraints, as measured then
    funnel: jax.Array  # the most violation that a step may end with
    goal: jax.Array  # the violation to get below, with no regard for the cost; or infinity
    shift: jax.Array
    best: jax.Array  # the least error so far, and the iterations since
    idle: jax.Array
    left: jax.Array  # the cost at the last stationary point that was left
    unit: jax.Array  # the least size of each parameter
    first: jax.Array  # the cost at the start
    is_met: jax.Array  # for each limit, once the point is stationary

    @property
    def w(self) -> jax.Array:
        return jnp.concatenate([self.x, self.slacks])

    @property
    def is_restoring(self) -> jax.Array:
        return self.goal < jnp.inf

    def violation(self, values: jax.Array, slacks: jax.Array) -> jax.Array:
        return norm((values - slacks) / self.units)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InteriorPoint(Method):
    """Newton's method on the conditions for a minimum of cost − μ·Σ log(distance to each limit), as μ falls to zero.

    The Hessian is shifted until a step leads downhill. A step must lower that barrier cost or the violation of the
    constraints. Where none does, the same iteration minimises the violation alone for a while, and a minimum of that
    above zero is `INFEASIBLE`.
    """

    default_maxiter = 1000

    def init(self, problem: Constrained, x: jax.Array, earlier: None) -> tuple[State, Report]:
        (cost, values), barrier = problem.both(x), Barrier.of(problem, x)
        zero = jnp.zeros_like(cost)
        endless, duals = zero + jnp.inf, jnp.zeros_like(barrier.limits)
        size = problem.size_of(x)
        # The irregular part takes a start off any line of symmetry.
        inside = barrier.inside(
            jnp.append(x + 1e-6 * size * noise_vector(x, 1), values), _MARGIN * jnp.append(size, values * 0)
        )
        is_finite = jnp.all(jnp.isfinite(jnp.append(*problem.both(inside[: x.size]))))
        state = State(
            x=x,
            cost=cost,
            slacks=values,
            multipliers=jnp.zeros_like(values),
            duals=duals,
            mu=zero + jnp.nan,
            restart=inside[: x.size],
            units=values,
            funnel=endless,
            goal=endless,
            shift=zero,
            best=endless,
            idle=jnp.int32(0),
            left=endless,
            unit=problem.size_of(0 * x),
            first=cost,
            is_met=jnp.zeros_like(barrier.exists),
        )
        return state, Report(1, jnp.where(is_finite, Status.RUNNING, Status.NONFINITE))

    def step(
        self, problem: Constrained, state: State, evaluation: None, tol: jax.Array, last: Any
    ) -> tuple[State, Report]:
        state = state._replace(x=jnp.where(jnp.isnan(state.mu), state.restart, state.x))
        barrier, local, n = Barrier.of(problem, state.x), problem.local(state.x), state.x.size
        is_fresh, weight = jnp.isnan(state.mu), 1 - state.is_restoring.astype(state.x.dtype)
        pull = (local.values - state.slacks) / state.units**2
        state = state._replace(
            multipliers=jnp.where(state.is_restoring, pull, jnp.where(is_fresh, 0, state.multipliers))
        )
        sizes = problem.sizes(local, weight, state.multipliers, state.unit)
        sizes = sizes._replace(
            cost=jnp.where(state.is_restoring, jnp.max((sizes.values / state.units) ** 2, initial=1), sizes.cost)
        )
        state = select(is_fresh, _afresh(barrier, state, local, sizes), state)
        w, y, size, miss = state.w, state.multipliers, jnp.append(sizes.x, sizes.values), local.values - state.slacks

        gradient = jnp.append(weight * local.gradient + local.backward(y), -y) * ~barrier.is_held
        products, tol = state.duals * barrier.distances(w), jnp.minimum(tol, problem.default_tol)
        errors = Errors.of(sizes, gradient + barrier.force(state.duals), miss, products)
        mu = _lowered(problem, barrier, state, sizes, gradient, miss, products)

        springs, push = jnp.sum(state.duals / barrier.distances(w), axis=0), mu * barrier.gradient(w, size)
        force = gradient + push
        give = ~barrier.is_held[n:] / jnp.maximum(springs[n:], problem.eps**1.5 * sizes.cost / sizes.values**2)
        softness, least = give + state.is_restoring * state.units**2, problem.eps**0.75
        is_near = errors.worst <= problem.loose(tol)
        first = jnp.where(is_fresh, 0.1, jnp.where((state.shift > 1e-4) & ~is_near, state.shift / 20, least))
        kkt = Kkt.of(problem, local, sizes, (weight, y), springs[:n], softness, ~barrier.is_held[:n], first)
        dx, dy = kkt.solve(force[:n], weight * miss + give * force[n:])
        step = jnp.append(dx, give * (dy - force[n:]))

        share = jnp.clip(1 - mu / sizes.cost, 0.99, 1 - problem.eps**0.5)
        slope = inner(force, step) - weight * (inner(y, local.forward(dx)) - inner(y, step[n:]))
        most = jnp.minimum(barrier.longest(w, step, share), 1e3 / jnp.max(jnp.abs(dx) / sizes.x))
        moved, length, evaluations = _search(problem, barrier, state._replace(mu=mu), local, sizes, step, slope, most)
        change = barrier.dual_step(w, state.duals, mu, step)
        duals, central = (
            state.duals + longest(state.duals, change, share) * change,
            barrier.exists * mu / barrier.distances(moved.w),
        )
        duals, shift = jnp.clip(duals, central / 1e10, central * 1e10), jnp.where(is_fresh, 0, kkt.shift)
        moved = moved._replace(multipliers=y + length * dy, duals=duals, shift=shift)

        is_better = (errors.worst < 0.9 * state.best) | ((length > 0.1) & (moved.cost < local.cost - 1e-6 * sizes.gain))
        is_last = (mu <= _least_mu(problem, state, sizes)) | is_near | (length < 0.01)
        moved = moved._replace(
            best=jnp.where(is_better, errors.worst, state.best), idle=jnp.where(is_better | ~is_last, 0, state.idle + 1)
        )
        unit = jnp.where(
            is_near & ~state.is_restoring,
            problem.finer(state.unit, sizes, jnp.append(local.cost, state.first)),
            state.unit,
        )
        is_coarse = jnp.any(10 * jnp.maximum(jnp.abs(state.x), unit) < sizes.x)
        moved = select(is_coarse, moved._replace(unit=unit, best=moved.best + jnp.inf, idle=0 * moved.idle), moved)
        is_stuck = ~is_coarse & ((length == 0) | (moved.idle > _PATIENCE))
        is_stationary = ~(state.is_restoring | is_fresh | is_coarse) & (
            errors.worst <= jnp.where(is_stuck, problem.loose(tol), tol)
        )
        down = when(is_stationary, lambda _: way_down(problem, barrier, local, sizes, kkt, y), jnp.zeros_like(dx))
        state, status = _judged(
            problem, barrier, state, moved, local, sizes, errors, is_stationary, is_stuck, down, kkt.shift, length
        )
        return state, Report(evaluations, status)

    def answer(self, problem: Constrained, state: State, status: jax.Array, tol: jax.Array) -> Answer:
        """A parameter that a bound holds is put on it, and a constraint that is not met gets no multiplier."""
        barrier, n = Barrier.of(problem, state.x), state.x.size
        is_met = state.is_met
        landed = jnp.where(is_met[0], barrier.limits[0], jnp.where(is_met[1], barrier.limits[1], state.w))[:n]
        cost, values = problem.both(landed)
        excess = jnp.abs(values - problem.sides.clip(values)) / state.units
        is_landed = (status == Status.CONVERGED) & jnp.isfinite(cost) & jnp.all(excess <= 100 * problem.default_tol)
        x, cost = select(is_landed, (landed, cost), (state.x, state.cost))
        multipliers = jnp.where(
            (barrier.is_held | jnp.any(is_met, axis=0))[n:] | (status != Status.CONVERGED), state.multipliers, 0
        )
        travel = jnp.abs(state.x) / problem.size_of(problem.start)
        faults = [
            jnp.pad(a > jnp.max(a, initial=0) / 10, (0, len(landed) + len(values) - len(a))) for a in (excess, travel)
        ]
        blame = jnp.where(status == Status.INFEASIBLE, faults[0], faults[1] & (status == Status.DIVERGED))
        return Answer(x, cost, status, blame, multipliers)


def _afresh(barrier: Barrier, state: State, local: Local, sizes: Sizes) -> State:
    """Slacks well inside their limits, and multipliers on the central path."""
    w, size = jnp.append(state.x, local.values), jnp.append(sizes.x, sizes.values)
    is_clear = jnp.all(~barrier.exists | (barrier.distances(w) > _MARGIN / 1000 * size), axis=0)
    slacks = barrier.inside(w, _MARGIN * size * ~is_clear)[state.x.size :]
    slope = jnp.max(jnp.abs(local.gradient) * sizes.x * ~barrier.is_held[: state.x.size])
    state = state._replace(slacks=slacks, units=sizes.values, mu=_FIRST_MU * jnp.maximum(slope, 1e-3 * sizes.cost))
    funnel = jnp.minimum(state.funnel, jnp.maximum(10, 2 * state.violation(local.values, slacks)))
    return state._replace(duals=barrier.exists * state.mu / barrier.distances(state.w), funnel=funnel, cost=local.cost)


def _least_mu(problem: Constrained, state: State, sizes: Sizes) -> jax.Array:
    return problem.default_tol * jnp.minimum(1e-4 * sizes.cost, sizes.gain / 4 / state.duals.size)


def _lowered(
    problem: Constrained,
    barrier: Barrier,
    state: State,
    sizes: Sizes,
    gradient: jax.Array,
    miss: jax.Array,
    products: jax.Array,
) -> jax.Array:
    """μ falls for as long as the point solves its barrier problem well enough, and ever faster."""
    size, mu = jnp.append(sizes.x, sizes.values), state.mu
    error = jnp.max(jnp.abs(gradient + barrier.force(state.duals)) * size)
    infeasibility = jnp.max(jnp.abs(miss / sizes.values), initial=0)
    error = jnp.maximum(error, ~state.is_restoring * sizes.cost * infeasibility / 10)
    for _ in range(3):
        is_solved = jnp.maximum(error, jnp.max(barrier.exists * jnp.abs(products - mu))) <= 30 * mu
        mu = jnp.where(is_solved, mu * jnp.minimum(0.2, jnp.sqrt(mu / sizes.cost)), mu)
    # A point that nears its limits long before it meets the constraints can take only short steps.
    lag = (
        ~state.is_restoring
        * _LAG
        * jnp.minimum(sizes.cost, sizes.gain)
        * jnp.minimum(infeasibility, 1)
        / state.duals.size**0.5
    )
    return jnp.maximum(jnp.maximum(mu, lag), _least_mu(problem, state, sizes))


def _search(
    problem: Constrained,
    barrier: Barrier,
    state: State,
    local: Local,
    sizes: Sizes,
    step: jax.Array,
    slope: jax.Array,
    most: jax.Array,
) -> tuple[State, jax.Array, jax.Array]:
    """The state after a step, its length, which is zero if none will do, and the count of evaluations."""
    n, size = state.x.size, jnp.append(sizes.x, sizes.values)

    def measure(w: jax.Array, cost: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        violation = state.violation(values, w[n:])
        return jnp.where(state.is_restoring, violation**2 / 2, cost) + state.mu * barrier.value(w, size), violation

    merit, violation = measure(state.w, local.cost, local.values)
    noise = 16 * problem.eps * (jnp.abs(merit) + jnp.where(state.is_restoring, violation, sizes.cost))

    def attempt(carry: Any) -> Any:
        length, count = carry[1] / 2, carry[2] + 1
        w = state.w + length * step
        cost, values = problem.both(problem.box.clip(w[:n]))
        new_merit, new_violation = measure(w, cost, values)
        # Near enough to the constraints, a step that promises a lower cost must bring one.
        is_for_cost = state.is_restoring | (
            (slope < 0) & (-length * slope > sizes.cost * violation**2) & (violation < 1e-4)
        )
        is_lower = new_merit <= merit + 1e-8 * length * slope + noise
        # A good step along curved constraints may raise both the cost and the violation, but not the Lagrangian.
        change = inner(state.multipliers, values - w[n:] - (local.values - state.slacks))
        is_lower |= (
            ~state.is_restoring & (jnp.maximum(violation, new_violation) < 1e-4) & (new_merit + change <= merit + noise)
        )
        is_either = (new_violation <= (1 - 1e-5) * violation) | (
            new_merit <= merit - 1e-8 * sizes.cost * violation + noise
        )
        is_good = jnp.where(is_for_cost, is_lower, is_either | (is_lower & (violation < 1e-4))) & (
            state.is_restoring | (new_violation <= state.funnel)
        )
        is_good &= jnp.isfinite(new_merit + new_violation + cost)
        funnel = jnp.where(is_for_cost | is_lower, state.funnel, jnp.maximum((state.funnel + new_violation) / 2, 1e-4))
        return is_good, length, count, state._replace(x=w[:n], slacks=w[n:], cost=cost, funnel=funnel)

    start = jnp.zeros((), bool), 2 * most, jnp.int32(0), state
    is_good, length, count, moved = lax.while_loop(lambda c: ~c[0] & (c[2] < _HALVINGS), attempt, start)
    return select(is_good, moved, state), jnp.where(is_good, length, 0), count


def _judged(
    problem: Constrained,
    barrier: Barrier,
    old: State,
    new: State,
    local: Local,
    sizes: Sizes,
    errors: Errors,
    is_stationary: Any,
    is_stuck: Any,
    down: jax.Array,
    shift: jax.Array,
    length: jax.Array,
) -> tuple[State, jax.Array]:
    """Which state goes on, in which phase, or how the solve ends."""
    violation, loose = old.violation(local.values, old.slacks), 100 * problem.default_tol
    is_feasible = jnp.max(jnp.abs(local.values - problem.sides.clip(local.values)) / sizes.values, initial=0) <= loose
    is_lower = old.cost < old.left - 1e3 * problem.eps * (sizes.cost + jnp.abs(old.cost))
    # Multipliers that are huge and cancel make every test lenient. A fresh start finds small ones, if there are any.
    gain = jnp.maximum(inner(jnp.abs(local.gradient), sizes.x), 1e-6 * sizes.cost)
    is_inflated = jnp.max(jnp.abs(old.multipliers) * sizes.values, initial=0) > 1e3 * gain
    leaves = is_stationary & (jnp.any(down != 0) | is_inflated) & is_lower
    enters = ~old.is_restoring & ~is_stationary & (is_stuck | (length < 1e-5)) & (errors.feasibility > loose)
    is_restored = old.is_restoring & (violation <= old.goal)
    is_least = (errors.balance < loose * violation + problem.eps**0.75) & (
        errors.gap < 1e3 * loose * violation**2 + problem.default_tol
    )

    afresh = {"mu": jnp.nan + old.mu, "best": jnp.inf + old.mu, "idle": jnp.zeros_like(old.idle)}
    units = sizes.values
    violation = jnp.where(enters, norm((local.values - old.slacks) / units), violation)
    mu = violation**2 / 100 / barrier.exists.shape[1]
    central = barrier.exists * mu / barrier.distances(old.w)
    new = select(enters, old._replace(**afresh | {"mu": mu}, units=units, duals=central, goal=violation / 10), new)
    new = select(is_restored, old._replace(**afresh, restart=old.x, goal=old.goal + jnp.inf), new)
    x = barrier.inside(jnp.append(old.x + down, old.slacks), 1e-4 * jnp.append(sizes.x, sizes.values))[: len(down)]
    # A limit is met if its force is far more than the way to it could change the others by.
    size = jnp.append(sizes.x, sizes.values)
    is_met = old.duals * size > 1e4 * barrier.distances(old.w) * jnp.append(sizes.forces, sizes.cost / sizes.values)
    is_met |= barrier.distances(old.w) < problem.default_tol * size
    new = select(is_stationary, old._replace(units=sizes.values, is_met=barrier.exists & is_met), new)
    new = select(leaves, old._replace(**afresh, restart=x, left=old.cost), new)

    is_idle = (
        (sizes.forces == 0) & ~barrier.is_held[: len(down)] & ~problem.unread & (local.backward(1 / sizes.values) == 0)
    )
    ended = jnp.where(
        shift > 200 * problem.eps**0.5, Status.STALLED, jnp.where(jnp.any(is_idle), Status.PLATEAU, Status.CONVERGED)
    )
    status = jnp.where(is_stuck & ~enters, Status.STALLED, Status.RUNNING)
    status = jnp.where(
        old.is_restoring & (is_least | (is_stuck & (errors.balance < 1e-4 * violation))) & ~is_feasible,
        Status.INFEASIBLE,
        status,
    )
    status = jnp.where(is_stationary, ended, status)
    status = jnp.where(leaves | is_restored, Status.RUNNING, status)
    has_left = jnp.any(jnp.abs(new.x) > problem.size_of(problem.start) / problem.eps)
    return new, jnp.where(has_left, Status.DIVERGED, status)
