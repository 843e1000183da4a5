"""What a least-squares solve tries before it gives up: hold parameters on kinks, reshape the region, start over.

Scaling steps by the columns of J can fling a parameter with little effect onto a plateau, or pin one whose column was
once huge. A relative region, which measures each step against its parameter's size, has neither fault.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lite.engine.control import select, when
from jaxopt_lite.problems.equations import Equations
from jaxopt_lite.problems.linear_algebra import nonzero, norm
from jaxopt_lite.problems.linearization import Linearization
from jaxopt_lite.problems.residuals import Residuals
from jaxopt_lite.status import Status, has_failed

# Steps. Both were tuned on the problems of `bench/accuracy.py`.
_SLOW = 500  # after which a first attempt turns to a relative region
_PATIENCE = 200  # in which a second attempt must get below the first


class Rescue(NamedTuple):
    held: jax.Array  # the parameters that sit on kinks
    released: jax.Array  # the norm of the residuals when they were last let go
    status: jax.Array  # with which the first attempt ended; RUNNING until it has
    x: jax.Array  # where it ended
    model: Linearization
    steps: jax.Array  # of this attempt

    @classmethod
    def blank(cls, x: jax.Array, model: Linearization) -> "Rescue":
        return cls(
            jnp.zeros(x.shape, bool), jnp.array(jnp.inf, x.dtype), jnp.int32(Status.RUNNING), x, model, jnp.int32(0)
        )

    @property
    def is_second(self) -> jax.Array:
        return self.status != Status.RUNNING

    @property
    def is_relative(self) -> jax.Array:
        return self.is_second | (self.steps >= _SLOW)

    def region(self, problem: Residuals, state: Any, free: jax.Array, stretch: jax.Array, radius: jax.Array) -> Any:
        """The arguments for `TrustRegion.propose`, given the usual ones."""
        effects = state.model.lengths[:-1] / nonzero(state.model.lengths[-1]) * sizes(problem, state)
        most, free = jnp.max(effects), free & ~self.held
        relative = free & (effects > problem.eps * most), most / effects, state.radius * most
        free, stretch, radius = select(self.is_relative, relative, (free, stretch, radius))
        return free, stretch, jnp.where(_is_roaming(problem, state), jnp.inf, radius)


def sizes(problem: Residuals, state: Any) -> jax.Array:
    """What a relative region measures steps against. It lets a parameter pass through zero."""
    lengths = state.model.lengths
    return jnp.maximum(jnp.abs(state.x), jnp.fmin(1e-2 * nonzero(jnp.abs(problem.start)), lengths[-1] / lengths[:-1]))


def kinked(problem: Residuals, state: Any, new: Linearization) -> jax.Array:
    """The parameter, if any, whose slope alone jumps from downhill to uphill over a tiny step to the trial."""
    old, step = state.model, state.trial - state.x
    size = nonzero(jnp.maximum(jnp.abs(state.x), jnp.abs(problem.start)))
    columns = old.lengths[:-1] / nonzero(old.lengths[-1])
    slopes = new.cosines * (new.lengths[:-1] / nonzero(old.lengths[:-1]))
    jump, share = jnp.abs(slopes - old.cosines), jnp.abs(step) / size
    # Curvature accounts for a change in proportion to the step.
    sudden = (jump > 100 * (norm(columns * step) + state.noise)) & (jump * columns * size > 1e3 * share)
    turned = (old.cosines * step < 0) & (slopes * step > 0) & (share <= 100 * problem.default_tol)
    return ~state.is_start & sudden & turned & (jnp.sum(jump) <= 1.01 * jump)


def hold(state: Any, status: jax.Array, kinks: jax.Array) -> tuple[Any, jax.Array]:
    """Go on without the parameters on kinks, as if those were bounds. Let them go again until that gains nothing."""
    rescue, length = state.rescue, state.model.lengths[-1]
    gained = length < rescue.released * (1 - 1e-9 - 4 * state.noise)
    release = (status == Status.CONVERGED) & jnp.any(rescue.held) & gained
    rescue = rescue._replace(
        held=(rescue.held | kinks) & ~release, released=jnp.where(release, length, rescue.released)
    )
    resumed = state.resume_at(state.x)._replace(rescue=rescue), jnp.int32(Status.RUNNING)
    return select(jnp.any(rescue.held != state.rescue.held), resumed, (state, status))


def start_over(problem: Residuals, state: Any, status: jax.Array, tol: jax.Array, last: jax.Array) -> tuple[Any, Any]:
    """After a first failure, return to the start. The second attempt counts only if it gets lower."""
    status = when(status != Status.RUNNING, lambda s: jnp.int32(problem.certify(state.x, state, s, tol)), status)
    rescue, running = state.rescue._replace(steps=state.rescue.steps + 1), jnp.int32(Status.RUNNING)
    again = has_failed(status) & (status != Status.NONFINITE) & ~rescue.is_second & ~last
    fresh = state.resume_at(problem.start)._replace(
        scale=jnp.zeros_like(state.scale), rescue=Rescue.blank(state.x, state.model)._replace(status=status)
    )
    state = select(rescue.is_relative & ~state.rescue.is_relative, state.resume_at(state.x), state)
    state = state._replace(rescue=rescue, is_start=state.is_start | _is_roaming(problem, state))
    over = _is_behind(state) & ((status != running) | last | (rescue.steps >= _PATIENCE))
    return select(again, (fresh, running), select(over, (best(state), rescue.status), (state, status)))


def best(state: Any) -> Any:
    """The state at the end of the first attempt, unless the second has done better."""
    return select(_is_behind(state), state._replace(x=state.rescue.x, model=state.rescue.model), state)


def _is_behind(state: Any) -> jax.Array:
    return state.rescue.is_second & ~(state.model.lengths[-1] < (1 - 1e-4) * state.rescue.model.lengths[-1])


def _is_roaming(problem: Residuals, state: Any) -> jax.Array:
    """To leave a minimum that is no root, equations take plain Newton steps, uphill too, until they are below it."""
    return isinstance(problem, Equations) & _is_behind(state)
