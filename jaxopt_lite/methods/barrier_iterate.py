"""The state of the interior point, and all that one of its iterations measures there."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lite.checks.optimality import Errors
from jaxopt_lite.compiler.control_flow import select
from jaxopt_lite.linalg.dense import norm
from jaxopt_lite.problems.barrier import Barrier
from jaxopt_lite.problems.constrained import Constrained, Local, Sizes

# The constants of the method were tuned on the problems of Hock and Schittkowski, and of `bench/constrained.py`.
MARGIN = 0.01  # of its size, that a start keeps from a limit
_FIRST_MU = 0.01


class State(NamedTuple):
    x: jax.Array
    cost: jax.Array
    slacks: jax.Array  # stand-ins for the values of the constraints, which do keep to their limits
    multipliers: jax.Array
    duals: jax.Array  # the multipliers of the limits, as in `Barrier`
    mu: jax.Array  # the weight of the barrier. NaN asks for a fresh start
    restart: jax.Array  # from this point
    shift: jax.Array  # that the last Hessian needed
    unit: jax.Array  # the least size of each parameter
    units: jax.Array  # of the constraints, as measured at the start of this phase
    funnel: jax.Array  # the most violation that a step may end with
    goal: jax.Array  # the violation to get below, with no regard for the cost; or infinity
    closest: jax.Array  # the least infeasibility since the fresh start
    best: jax.Array  # the least error so far
    idle: jax.Array  # iterations since
    first: jax.Array  # the cost at the start
    left: jax.Array  # and where the method last started afresh of its own accord
    is_met: jax.Array  # for each limit, once the point is stationary

    @property
    def w(self) -> jax.Array:
        return jnp.concatenate([self.x, self.slacks])

    @property
    def is_restoring(self) -> jax.Array:
        return self.goal < jnp.inf

    def violation(self, values: jax.Array, slacks: jax.Array) -> jax.Array:
        return norm((values - slacks) / self.units)

    def patient(self, **changes: Any) -> "State":
        """With no record of progress."""
        return self._replace(best=jnp.full_like(self.best, jnp.inf), idle=jnp.zeros_like(self.idle), **changes)

    def afresh(self, x: jax.Array, **changes: Any) -> "State":
        return self.patient(mu=jnp.full_like(self.mu, jnp.nan), restart=x, **changes)


class Iterate(NamedTuple):
    """While it restores feasibility, the cost is half the squared violation, and the multipliers are its slopes."""

    problem: Constrained
    barrier: Barrier
    state: State
    local: Local
    sizes: Sizes
    is_fresh: jax.Array
    gradient: jax.Array  # of the Lagrangian without its limits, by the parameters and the slacks
    errors: Errors

    @classmethod
    def at(cls, problem: Constrained, state: State) -> "Iterate":
        is_fresh, is_restoring = jnp.isnan(state.mu), state.is_restoring
        x = jnp.where(is_fresh, state.restart, state.x)
        barrier, local, weight = Barrier.of(problem, x), problem.local(x), 1 - is_restoring.astype(x.dtype)
        y = jnp.where(is_restoring, (local.values - state.slacks) / state.units**2, state.multipliers)
        state = state._replace(x=x, cost=local.cost, multipliers=(y := jnp.where(is_fresh, 0, y)))
        sizes = problem.sizes(local, weight, y, state.unit)
        of_violation = jnp.max((sizes.values / state.units) ** 2, initial=1)
        sizes = sizes._replace(cost=jnp.where(is_restoring, of_violation, sizes.cost))
        state = select(is_fresh, _centred(barrier, state, local, sizes), state)
        gradient = jnp.append(weight * local.gradient + local.backward(y), -y) * ~barrier.is_held
        force, products = gradient + barrier.force(state.duals), state.duals * barrier.distances(state.w)
        errors = Errors.of(sizes, force, local.values - state.slacks, products)
        state = state._replace(closest=jnp.minimum(jnp.where(is_fresh, 1, state.closest), errors.feasibility))
        return cls(problem, barrier, state, local, sizes, is_fresh, gradient, errors)

    @property
    def size(self) -> jax.Array:
        return jnp.append(self.sizes.x, self.sizes.values)

    @property
    def distances(self) -> jax.Array:
        return self.barrier.distances(self.state.w)

    @property
    def miss(self) -> jax.Array:
        return self.local.values - self.state.slacks

    @property
    def violation(self) -> jax.Array:
        return self.state.violation(self.local.values, self.state.slacks)

    @property
    def loose(self) -> float:
        """The tolerance that is enough once no step helps."""
        return 100 * self.problem.default_tol

    @property
    def is_near(self) -> jax.Array:
        return self.errors.worst <= self.loose

    @property
    def least_mu(self) -> jax.Array:
        sizes = self.sizes
        return self.problem.default_tol * jnp.minimum(1e-4 * sizes.cost, sizes.gain / 4 / self.state.duals.size)


def _centred(barrier: Barrier, state: State, local: Local, sizes: Sizes) -> State:
    """With slacks clear of their limits, and multipliers on the central path."""
    w, size, n = jnp.append(state.x, local.values), jnp.append(sizes.x, sizes.values), state.x.size
    is_clear = jnp.all(~barrier.exists | (barrier.distances(w) > MARGIN / 1000 * size), axis=0)
    slacks = barrier.inside(w, MARGIN * size * ~is_clear)[n:]
    slope = jnp.max(jnp.abs(local.gradient) * sizes.x * ~barrier.is_held[:n])
    state = state._replace(slacks=slacks, units=sizes.values, mu=_FIRST_MU * jnp.maximum(slope, 1e-3 * sizes.cost))
    funnel = jnp.minimum(state.funnel, jnp.maximum(10, 2 * state.violation(local.values, slacks)))
    return state._replace(duals=barrier.central(state.w, state.mu), funnel=funnel)
