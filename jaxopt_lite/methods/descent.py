"""The iteration that all methods of `minimize` share: move, and when the moves get small, judge the point."""

from abc import abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lite.checks import plain
from jaxopt_lite.checks.set_length import has_blown_up
from jaxopt_lite.checks.verdict import MOST_CORRECTED, MOST_DENSE, Verdict, examine
from jaxopt_lite.compiler.control_flow import select, when
from jaxopt_lite.linalg.dense import nonzero, norm
from jaxopt_lite.methods.line_search import Move
from jaxopt_lite.problems.curvature import dense_curvature, factored_curvature, sampled_curvature
from jaxopt_lite.problems.objective import Objective, Point
from jaxopt_lite.runtime.method import Answer, Method, Report
from jaxopt_lite.status import RETRY, REVIEW, Status, has_failed

_MOST_UNSAMPLED = 32  # parameters; sampling the Hessian takes about as many products as this


class Watch(NamedTuple):
    """What decides when to judge, which costs second derivatives."""

    first_cost: jax.Array
    restart_cost: jax.Array  # the cost at the last restart
    left: jax.Array  # the secant estimate of the distance that is left, relative to x
    strictness: jax.Array  # at most 1; falls each time that the judge finds the point wanting
    idle: jax.Array  # iterations in a row that achieved nothing
    stalled: jax.Array
    tried_zero: jax.Array
    rounds: jax.Array  # of `examine`
    unexamined: jax.Array  # iterations since the last


class State(NamedTuple):
    point: Point
    memory: Any
    watch: Watch
    lowest: tuple[jax.Array, jax.Array] | None  # the best point and cost so far, for a method that may go uphill
    blame: jax.Array | None  # in the careful form: the parameters that `examine` last found at fault

    @property
    def x(self) -> jax.Array:
        return self.point.x

    @property
    def cost(self) -> jax.Array:
        return self.point.cost


class Descent(Method):
    """A method of `minimize`. A subclass says how to move, and what to remember between moves."""

    monotone = True
    patience = 20  # iterations in a row that may achieve nothing
    restarts = False  # whether `restart` can help
    survey: int | None = None  # iterations after which a method that should be quick is taken to be crawling
    default_maxiter = 10_000

    def remember(self, problem: Objective, point: Point) -> Any:
        """The memory for the first move."""
        return None

    def restart(self, problem: Objective, point: Point, memory: Any, scale: jax.Array) -> Any:
        """A fresh memory for a method that has lost its way, given √|diag H| as the judge measured it."""
        return memory

    @abstractmethod
    def move(self, problem: Objective, point: Point, memory: Any) -> tuple[Move, Any]:
        """One step from `point`, and the new memory."""

    def careful(self) -> Method:
        return self

    def legacy(self, state: State) -> State:
        return state

    def init(self, problem: Objective, x: jax.Array, earlier: Any) -> tuple[State, Report]:
        blame = jnp.zeros(x.shape, bool) if problem.is_careful else None
        if isinstance(earlier, State):
            return earlier._replace(blame=blame), Report(jnp.int32(1), REVIEW)
        point = problem.evaluate(x)
        one, no, none = jnp.ones((), x.dtype), jnp.zeros((), bool), jnp.int32(0)
        watch = Watch(point.cost, jnp.full_like(point.cost, jnp.inf), one, one, none, no, no, none, none)
        state = State(point, self.remember(problem, point), watch, None if self.monotone else point[:2], blame)
        return state, Report(1, jnp.where(point.finite, Status.RUNNING, Status.NONFINITE))

    def step(
        self, problem: Objective, state: State, evaluation: None, tol: jax.Array, last: jax.Array
    ) -> tuple[State, Report]:
        old, watch, lowest = state.point, state.watch, state.lowest
        move, memory = self.move(problem, old, state.memory)
        point = move.point
        if lowest is not None:
            lowest = select(point.finite & (point.cost < lowest[1]), point[:2], lowest)
        idle = jnp.where(point.cost < old.cost if self.monotone else jnp.any(point.x != old.x), 0, watch.idle + 1)
        stalled = (move.status == Status.STALLED) | (idle >= self.patience)

        slope = norm(problem.box.downhill(point.x, point.gradient))
        stride = norm(point.x - old.x) / nonzero(norm(point.x))
        left = jnp.where(slope == 0, 0, stride * slope / norm(point.gradient - old.gradient))
        vanished = ~watch.tried_zero & problem.has_vanished(point.x, tol)
        watch = watch._replace(unexamined=watch.unexamined + 1)
        due = (tol > 0) & (
            stalled | last | vanished | self._is_crawling(watch, point.x) | (left <= tol * watch.strictness)
        )
        status = jnp.where(move.status == Status.DIVERGED, Status.DIVERGED, jnp.where(due, REVIEW, Status.RUNNING))
        watch = watch._replace(left=left, idle=idle, stalled=stalled)
        return State(point, memory, watch, lowest, state.blame), Report(move.evaluations, status)

    def review(self, problem: Objective, state: State, tol: jax.Array) -> tuple[State, jax.Array]:
        point, memory, watch, lowest, blame = state
        x = point.x
        if problem.sparsity:
            curvature = factored_curvature(problem, point, search=50)
        elif x.size <= _MOST_UNSAMPLED:
            curvature = dense_curvature(problem, point)
        else:
            curvature = sampled_curvature(problem, point, 1e-3, 200, 20)
        enough = jnp.where(watch.stalled, problem.loose(tol), tol)
        excess = plain.excess(problem, point, curvature, watch.first_cost - point.cost, enough)
        is_stationary = excess <= 1
        is_plain = when(is_stationary, lambda _: plain.is_plain_minimum(problem, point, curvature), is_stationary)
        status = jnp.where(is_plain, Status.CONVERGED, jnp.where(watch.stalled, Status.STALLED, Status.RUNNING))

        premature = ~is_stationary & ~watch.stalled & (watch.left <= tol * watch.strictness)
        strictness = watch.left / tol / jnp.clip(jnp.nan_to_num(excess), 2, 1e3)
        watch = watch._replace(strictness=jnp.where(premature, strictness, watch.strictness))
        if self.restarts:
            lost = ((watch.stalled & ~is_stationary) | (premature & (excess > 1e3))) & (point.cost < watch.restart_cost)
            memory = select(lost, self.restart(problem, point, memory, curvature.scale), memory)
            watch = select(lost, watch._replace(restart_cost=point.cost, idle=jnp.int32(0)), watch)
            status = jnp.where(lost, Status.RUNNING, status)

        # A method that may go uphill may also be leaving some parameters alone on purpose.
        has_ended = is_stationary | ((status == Status.STALLED) & self.monotone)
        in_doubt = ~is_plain & (has_ended | self._is_crawling(watch, x))
        if problem.is_careful:

            def look(_: Verdict) -> Verdict:
                shape = problem.quadratic(x) if x.size <= MOST_DENSE else curvature
                return examine(problem, point, shape, tol, watch.rounds)

            status, target, blame = when(in_doubt, look, Verdict.of(status, x))
            status = jnp.where(in_doubt & ~has_ended & (status == Status.STALLED), Status.RUNNING, status)
            watch = watch._replace(rounds=watch.rounds + in_doubt, unexamined=watch.unexamined * ~in_doubt)
        else:
            status, target = jnp.where(in_doubt, RETRY, status), x

        found = jnp.any(target != x)
        try_zero = (status == Status.RUNNING) & ~found & ~watch.tried_zero & problem.has_vanished(x, tol)
        # The tolerance is for all parameters together. One that is far smaller than the rest gets a last Newton step.
        polishes = is_plain & jnp.any(jnp.abs(curvature.step) > 100 * tol * jnp.abs(x))
        target = jnp.where(found, target, problem.box.clip(jnp.where(polishes, x + curvature.step, 0)))
        there = when(found | try_zero | polishes, lambda _: problem.evaluate(target), point)
        point = select(there.finite & (found | (there.cost <= point.cost)), there, point)
        watch = watch._replace(idle=jnp.where(found, 0, watch.idle), tried_zero=watch.tried_zero | try_zero)
        return State(point, memory, watch, lowest, blame), status

    def _is_crawling(self, watch: Watch, x: jax.Array) -> Any:
        return self.survey is not None and x.size <= MOST_CORRECTED and watch.unexamined >= self.survey

    def answer(self, problem: Objective, state: State, status: jax.Array, tol: jax.Array) -> Answer:
        travel = jnp.abs(state.x - problem.start) / problem.size_of(problem.start)
        x, cost = state.point[:2]
        if state.lowest is not None:
            exploded = (status == Status.COMPLETED) & has_blown_up(problem, state.point, state.watch.first_cost)
            status = jnp.where(exploded, Status.DIVERGED, status)
            x, cost = select(has_failed(status), state.lowest, (x, cost))
        status = problem.certify(x, status, tol)
        blame = (status == Status.DIVERGED) & (travel > jnp.max(travel) / 10)
        if state.blame is not None:
            blame = jnp.where(
                jnp.any(state.blame), state.blame & has_failed(status) & (status != Status.NO_ROOT), blame
            )
        return Answer(x, cost, status, blame)
