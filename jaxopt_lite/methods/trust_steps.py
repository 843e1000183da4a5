"""The steps of `TrustRegion` that are the same for every method and in both forms."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lite.compiler.control_flow import select
from jaxopt_lite.linalg.dense import noise_vector, nonzero, norm
from jaxopt_lite.linalg.linearization import Inverse, Linearization
from jaxopt_lite.problems.residuals import Residuals


class State(NamedTuple):
    x: jax.Array
    model: Linearization  # the residuals near x
    scale: jax.Array  # Moré's D
    radius: jax.Array
    trial: jax.Array  # the next point to evaluate
    is_start: jax.Array  # accept the trial whatever it gives
    tried_zero: jax.Array
    doubts: jax.Array  # steps in a row whose gain was lost in rounding
    decrement: jax.Array  # of the undamped inverse at x
    noise: jax.Array  # rounding error in the residuals, relative to their norm
    steps: jax.Array  # of this attempt
    record: Any = None  # for a subclass
    drifting: Any = None  # in a sparse problem: as `Drift` last found them

    def resume_at(self, x: jax.Array) -> "State":
        return self._replace(trial=x, is_start=jnp.ones((), bool), doubts=jnp.int32(0))

    @property
    def is_stalled(self) -> jax.Array:
        return self.doubts >= 10

    @property
    def cost(self) -> jax.Array:
        return self.model.lengths[-1] ** 2 / 2


class Comparison(NamedTuple):
    gain_ratio: jax.Array  # Moré's ρ: the actual gain over the predicted
    is_accepted: jax.Array
    doubts: jax.Array


class Region(NamedTuple):
    """The steps z over the `free` parameters with ‖stretch·z‖ ≤ radius, as `Linearization` measures them."""

    free: jax.Array
    stretch: jax.Array
    radius: jax.Array


class Progress(NamedTuple):
    """What the step from a point shows of the way that is left."""

    undamped: Any  # an `Inverse`, or what a sparse kind has for it
    rate: jax.Array  # by which the decrement has shrunk
    is_short: jax.Array  # within the tolerance
    unsettled: jax.Array  # the parameters that have not arrived
    is_stalled: jax.Array

    @property
    def is_settled(self) -> jax.Array:
        return ~jnp.any(self.unsettled)


def compare(problem: Residuals, state: State, candidate: Linearization) -> Comparison:
    """What the trial point has gained, relative to the sum of squares, against what the model predicted."""
    old = state.model
    step, length = state.trial - state.x, nonzero(old.lengths[-1])
    slope, predicted = _promise(old, step)
    shrinkage = candidate.lengths[-1] / length
    measured = (1 - shrinkage) * (1 + shrinkage)
    # Where the two values tie, the slopes at both ends of the step still give the gain.
    integrated = -slope - shrinkage * jnp.sum(candidate.cosines * candidate.lengths[:-1] * step / length)
    tie = problem.eps**0.5 + 2 * state.noise
    is_small = jnp.abs(predicted) <= tie
    gain = jnp.where(is_small & (jnp.abs(measured) <= tie), integrated, measured)
    gain_ratio = jnp.where(predicted > 0, gain / predicted, measured > tie)
    is_accepted = (state.is_start | (gain_ratio > 0)) & is_finite(candidate)
    is_accepted |= state.is_start & jnp.all(old.lengths == 0)
    doubts = state.doubts + (is_small & ~(jnp.abs(measured - integrated) < jnp.abs(predicted) / 2))
    return Comparison(gain_ratio, is_accepted, jnp.where((is_small | ~is_accepted) & ~state.is_start, doubts, 0))


def move(problem: Residuals, state: State, candidate: Linearization, comparison: Comparison) -> State:
    """To the trial point, if it is accepted. Each scale is the largest norm that its column has had."""
    x, model = select(comparison.is_accepted, (state.trial, candidate), (state.x, state.model))
    columns, unit = model.lengths[:-1], nonzero(model.lengths[-1])
    noise = 4 * problem.eps * norm(columns / unit * x)  # from rounding the parameters
    # At a far start, a parameter with little effect would be flung many times its size, across poles. Up to a
    # hundredfold, its scale is raised until it can only double. (Michaelis-Menten from ones: 45 of 60, not 18.)
    restrained = jnp.where(x == 0, 0, jnp.fmin(noise * unit / (4 * problem.eps) / jnp.abs(x), 100 * columns))
    scale = jnp.where(state.is_start & (state.scale == 0), restrained, state.scale)
    scale = jnp.clip(scale, columns, jnp.where(columns > 0, columns / problem.eps, jnp.inf))
    return state._replace(x=x, model=model, scale=scale, noise=noise, doubts=comparison.doubts)


def resize(state: State, comparison: Comparison, taken: jax.Array, first: jax.Array) -> State:
    """Twice the length `taken` after a good step, half of it after a poor one, and `first` at a start."""
    radius = jnp.where(comparison.gain_ratio > 0.75, jnp.maximum(state.radius, 2 * taken), state.radius)
    radius = jnp.where(comparison.is_accepted & (comparison.gain_ratio >= 0.25), radius, taken / 2)
    return state._replace(radius=jnp.where(state.is_start, first, radius))


def aim(
    problem: Residuals, state: State, region: Region, z: jax.Array, undamped: Inverse, change: jax.Array, tol: jax.Array
) -> tuple[State, Progress]:
    """The next trial point, for the step z. `change` is what the last trial did to the lengths of the columns."""
    x, model, columns = state.x, state.model, state.model.lengths[:-1]
    step = jnp.where(region.free, z * nonzero(model.lengths[-1]) / columns, 0)
    nudge = _nudge(problem, state, region, tol)
    trial = problem.box.land(x, step + nudge, lambda step: _promise(model, step)[1])
    tries_zero = ~state.tried_zero & problem.has_vanished(trial, tol)

    decrement, rate, is_stalled = undamped.decrement, undamped.decrement / state.decrement, state.is_stalled
    # Steps that grow, though their gains are lost in rounding, are leaving a weak saddle.
    is_short = decrement <= jnp.where(is_stalled & ~(rate > 1), problem.loose(tol), tol) + state.noise
    # A column that changes with each step, as that of exp(x) does, belongs to a parameter that has not arrived.
    unsettled = ~(((jnp.abs(change) < columns / 10) | (jnp.abs(step) <= 1e-4 * jnp.abs(x))) & (nudge == 0))
    state = state._replace(
        trial=problem.box.clip(jnp.where(tries_zero, 0, trial)),
        is_start=jnp.any(nudge != 0) & jnp.all(jnp.abs(step) <= 10 * jnp.abs(nudge)),
        tried_zero=state.tried_zero | tries_zero,
        decrement=decrement,
        steps=state.steps + 1,
    )
    return state, Progress(undamped, jnp.where(tries_zero, jnp.nan, rate), is_short, unsettled, is_stalled)


def is_finite(model: Linearization) -> jax.Array:
    return jnp.all(model.lengths < 0.1 / jnp.finfo(model.lengths.dtype).tiny)  # or 1 / length underflows


def _nudge(problem: Residuals, state: State, region: Region, tol: jax.Array) -> jax.Array:
    """A small irregular part of the first step.

    JᵀJ cannot show a saddle. But saddles repel the iteration, which reaches one only by keeping to a line of symmetry.
    """
    x, lengths = state.x, state.model.lengths
    is_first = jnp.all(x == problem.start) & (tol > 0) & (state.noise < 1e-2) & problem.may_have_saddles
    room = jnp.where(region.free, jnp.minimum(1, region.radius / region.stretch), 0)
    reach = jnp.fmin(room * lengths[-1] / lengths[:-1], problem.size_of(x)) * (room > 0)
    nudge = jnp.where(is_first, 3 * problem.default_tol**0.5 * reach * noise_vector(x, 0), 0)
    nudge = jnp.where(problem.box.blocks(x, nudge), -nudge, nudge)
    return jnp.where(jnp.all(x + nudge == x), 0, nudge)


def _promise(model: Linearization, step: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Half the slope along a step, and the gain that the model predicts, both relative to the sum of squares."""
    z = model.lengths[:-1] * step / nonzero(model.lengths[-1])
    slope = jnp.sum(model.cosines * z)
    return slope, -2 * slope - model.curvature(z)
