"""The iteration that all methods of `minimize` share: move, and when the moves get small, judge the point."""

from abc import abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lite.engine.control import select, when
from jaxopt_lite.engine.loop import Method, Report
from jaxopt_lite.methods.line_search import Move
from jaxopt_lite.methods.minimum_tests import is_swamped, judge
from jaxopt_lite.problems.linear_algebra import nonzero, norm
from jaxopt_lite.problems.objective import Objective, Point
from jaxopt_lite.status import REVIEW, Status, has_failed


class Watch(NamedTuple):
    """What decides when to judge, which costs second derivatives."""

    first_cost: jax.Array
    restart_cost: jax.Array  # the cost at the last restart
    left: jax.Array  # the secant estimate of the distance that is left, relative to x
    strictness: jax.Array  # at most 1; falls each time that the judge finds the point wanting
    idle: jax.Array  # iterations in a row that achieved nothing
    stalled: jax.Array
    tried_zero: jax.Array


class State(NamedTuple):
    point: Point
    memory: Any
    watch: Watch
    lowest: tuple[jax.Array, jax.Array] | None  # the best point and cost so far, for a method that may go uphill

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

    def init(self, problem: Objective, x: jax.Array, earlier: None) -> tuple[State, Report]:
        point = problem.evaluate(x)
        one, no = jnp.ones((), x.dtype), jnp.zeros((), bool)
        watch = Watch(point.cost, jnp.full_like(point.cost, jnp.inf), one, one, jnp.int32(0), no, no)
        state = State(point, self.remember(problem, point), watch, None if self.monotone else point[:2])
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

        slope = norm(jnp.where(problem.box.free(point.x, point.gradient), point.gradient, 0))
        stride = norm(point.x - old.x) / nonzero(norm(point.x))
        left = jnp.where(slope == 0, 0, stride * slope / norm(point.gradient - old.gradient))
        vanished = ~watch.tried_zero & problem.has_vanished(point.x, tol)
        due = (tol > 0) & (stalled | last | vanished | (left <= tol * watch.strictness))
        status = jnp.where(move.status == Status.DIVERGED, Status.DIVERGED, jnp.where(due, REVIEW, Status.RUNNING))
        watch = watch._replace(left=left, idle=idle, stalled=stalled)
        return State(point, memory, watch, lowest), Report(move.evaluations, status)

    def review(self, problem: Objective, state: State, tol: jax.Array) -> tuple[State, jax.Array]:
        point, memory, watch, lowest = state
        verdict = judge(problem, point, watch.first_cost - point.cost, tol, watch.stalled)
        status, lower, excess, scale, cancelling = verdict
        premature = (status == Status.RUNNING) & (watch.left <= tol * watch.strictness)
        strictness = jnp.where(premature, watch.left / tol / jnp.clip(jnp.nan_to_num(excess), 2, 1e3), watch.strictness)
        if self.restarts:
            lost = ((status == Status.STALLED) | (premature & (excess > 1e3))) & (point.cost < watch.restart_cost)
            memory = select(lost, self.restart(problem, point, memory, scale), memory)
            watch = select(lost, watch._replace(restart_cost=point.cost, idle=jnp.int32(0)), watch)
            status = jnp.where(lost, Status.RUNNING, status)

        found = jnp.any(lower != point.x)
        try_zero = ~found & ~watch.tried_zero & problem.has_vanished(point.x, tol)

        jumps = (status == Status.RUNNING) & (found | try_zero)
        doubted = (status == Status.CONVERGED) & jnp.any(cancelling)
        target = jnp.where(found, lower, problem.box.clip(jnp.zeros_like(lower)))
        target = jnp.where(doubted, jnp.where(cancelling, problem.origin, point.x), target)
        there = when(jumps | doubted, lambda _: problem.evaluate(target), point)
        status = jnp.where(doubted & is_swamped(problem, point, there, verdict), Status.STALLED, status)
        point = select(jumps & there.finite & (there.cost <= point.cost), there, point)
        idle = jnp.where(found, 0, watch.idle)
        watch = watch._replace(strictness=strictness, idle=idle, tried_zero=watch.tried_zero | try_zero)
        return State(point, memory, watch, lowest), status

    def answer(self, problem: Objective, state: State, status: jax.Array, tol: jax.Array) -> tuple[jax.Array, ...]:
        x, cost = state.point[:2] if state.lowest is None else select(has_failed(status), state.lowest, state.point[:2])
        return x, cost, problem.certify(x, state, status, tol)
