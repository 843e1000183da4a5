"""The careful form of a least-squares method. It has doubtful points examined, and after a failure it starts over.

Scaling steps by the columns of J can fling a parameter with little effect onto a plateau, or pin one whose column was
once huge. A relative region, which measures each step against its parameter's size, has neither fault.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lite.checks.plain import is_plain_fit
from jaxopt_lite.checks.verdict import Verdict, examine
from jaxopt_lite.compiler.control_flow import select, when
from jaxopt_lite.linalg.dense import nonzero, norm
from jaxopt_lite.linalg.linearization import Linearization
from jaxopt_lite.methods.trust_region import SLOW, Proposal, TrustRegion
from jaxopt_lite.methods.trust_steps import Progress, Region, State, is_finite
from jaxopt_lite.problems.curvature import sampled_curvature
from jaxopt_lite.problems.objective import Point
from jaxopt_lite.problems.residuals import Residuals
from jaxopt_lite.runtime.method import Answer, Report
from jaxopt_lite.status import Status, has_failed

_SURVEY = 100  # steps, after which the point is examined in any case
_PATIENCE = 200  # steps in which a second attempt must get below the first. Tuned on `bench/accuracy.py`


class Record(NamedTuple):
    rounds: jax.Array  # of `examine`, in this attempt
    blame: jax.Array  # the parameters that it last found at fault
    status: jax.Array  # with which the first attempt ended; RUNNING until it has
    x: jax.Array  # where it ended
    model: Linearization
    first_blame: jax.Array

    @classmethod
    def blank(cls, x: jax.Array, model: Linearization) -> "Record":
        nobody = jnp.zeros(x.shape, bool)
        return cls(jnp.int32(0), nobody, jnp.int32(Status.RUNNING), x, model, nobody)

    @property
    def is_second(self) -> jax.Array:
        return self.status != Status.RUNNING


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rescue(TrustRegion):
    method: TrustRegion

    def propose(self, model: Linearization, free: jax.Array, stretch: jax.Array, radius: jax.Array) -> Proposal:
        return self.method.propose(model, free, stretch, radius)

    def init(self, problem: Residuals, x: jax.Array, earlier: jax.Array | None) -> tuple[State, Report]:
        state, report = super().init(problem, x, earlier)
        return state._replace(record=Record.blank(x, state.model)), report

    def measure(self, problem: Residuals, old: State, state: State) -> tuple[jax.Array, jax.Array]:
        share = jnp.where(old.is_start, 0.5, norm((old.trial - old.x) / nonzero(_sizes(problem, old))))
        return select(_is_relative(old), (share, share), self.method.measure(problem, old, state))

    def region(self, problem: Residuals, state: State) -> Region:
        usual = super().region(problem, state)
        effects = state.model.lengths[:-1] / nonzero(state.model.lengths[-1]) * _sizes(problem, state)
        most = jnp.max(effects)
        free = usual.free & (effects > problem.eps * most)
        region = select(
            _is_relative(state), Region(free, jnp.where(free, most / effects, 1), state.radius * most), usual
        )
        return region._replace(radius=jnp.where(_is_roaming(problem, state), jnp.inf, region.radius))

    def judge(
        self, problem: Residuals, state: State, candidate: Linearization, progress: Progress, tol: Any, last: Any
    ) -> tuple[State, jax.Array]:
        x, model, (undamped, _, is_short, _, is_stalled) = state.x, state.model, progress
        is_plain = is_plain_fit(problem, x, model, state.noise) & undamped.is_accurate(problem.eps)
        is_plain |= problem.is_affine & (state.noise < 1e-2)
        is_plain &= undamped.rank >= jnp.sum(super().region(problem, state).free)
        status = jnp.where(is_short & is_plain & progress.is_settled, Status.CONVERGED, Status.RUNNING)
        status = jnp.where(is_finite(model), status, Status.NONFINITE)
        in_doubt = ~state.is_start & (is_stalled | (is_short & ~is_plain))
        return _start_over(problem, *_examine(problem, state, status, in_doubt, tol, undamped), tol, last)

    def answer(self, problem: Residuals, state: State, status: jax.Array, tol: jax.Array) -> Answer:
        state = _best(state)
        blame = state.record.blame & has_failed(status)
        blame = blame if state.drifting is None else blame | state.drifting
        return Answer(state.x, state.cost, status, blame & (status != Status.NO_ROOT), state.model)


def _examine(
    problem: Residuals, state: State, status: Any, in_doubt: jax.Array, tol: Any, undamped: Any
) -> tuple[State, jax.Array]:
    """Have the point examined if it is in doubt, and now and then if the solve crawls. Go on from any lower one."""
    is_due = (status == Status.RUNNING) & (tol > 0) & (in_doubt | (state.steps % _SURVEY == 0))

    def look(_: Verdict) -> Verdict:
        x, model = state.x, state.model
        if not problem.sparsity:
            local = problem.quadratic_of(model, x)
            return examine(problem, Point(*local[:3]), local, tol, state.record.rounds)
        columns, length = model.lengths[:-1], model.lengths[-1]
        point, step = Point(x, state.cost, model.cosines * columns * length), undamped.step * length / nonzero(columns)
        shape = sampled_curvature(problem, point, 1, 0, 20)._replace(step=step, scale=columns)
        return examine(problem, point, shape, tol, state.record.rounds)

    status, lower, blame = when(is_due, look, Verdict.of(status, state.x))
    moves = jnp.any(lower != state.x) & (status != Status.CONVERGED)
    state = state._replace(record=state.record._replace(rounds=state.record.rounds + is_due, blame=blame))
    goes_on = moves | (~in_doubt & (status == Status.STALLED))
    return select(moves, state.resume_at(lower), state), jnp.where(goes_on, Status.RUNNING, status)


def _start_over(
    problem: Residuals, state: State, status: jax.Array, tol: jax.Array, last: jax.Array
) -> tuple[Any, Any]:
    """After a first failure, return to the start. The second attempt counts only if it gets lower."""
    status = when(status != Status.RUNNING, lambda s: jnp.int32(problem.certify(state.x, s, tol)), status)
    record, running = state.record, jnp.int32(Status.RUNNING)
    again = has_failed(status) & (status != Status.NONFINITE) & ~record.is_second & ~last
    first = Record.blank(state.x, state.model)._replace(status=status, first_blame=record.blame)
    fresh = state.resume_at(problem.start)._replace(scale=jnp.zeros_like(state.scale), steps=jnp.int32(0), record=first)
    state = select((state.steps == SLOW) & ~record.is_second, state.resume_at(state.x), state)
    state = state._replace(is_start=state.is_start | _is_roaming(problem, state))
    over = _is_behind(state) & ((status != running) | last | (state.steps >= _PATIENCE))
    return select(again, (fresh, running), select(over, (_best(state), record.status), (state, status)))


def _best(state: State) -> Any:
    """The state at the end of the first attempt, unless the second has done better."""
    record = state.record
    first = state._replace(x=record.x, model=record.model, record=record._replace(blame=record.first_blame))
    return select(_is_behind(state), first, state)


def _is_behind(state: State) -> jax.Array:
    return state.record.is_second & ~(state.model.lengths[-1] < (1 - 1e-4) * state.record.model.lengths[-1])


def _is_roaming(problem: Residuals, state: State) -> jax.Array:
    """To leave a minimum that is no root, equations take plain Newton steps, uphill too, until they are below it."""
    return problem.seeks_zero & _is_behind(state)


def _is_relative(state: State) -> jax.Array:
    return state.record.is_second | (state.steps >= SLOW)


def _sizes(problem: Residuals, state: State) -> jax.Array:
    """What a relative region measures steps against. It lets a parameter pass through zero."""
    lengths = state.model.lengths
    return jnp.maximum(jnp.abs(state.x), jnp.fmin(1e-2 * nonzero(jnp.abs(problem.start)), lengths[-1] / lengths[:-1]))
