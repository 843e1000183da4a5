"""Runs a job: in one piece under a JAX transformation, and otherwise in slices that Ctrl-C can come between.

The iteration at which a slice pauses is an argument, so slicing changes no bit and compiles nothing more.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lite.compiler.control_flow import select, when
from jaxopt_lite.compiler.cpu import isolated, outermost_jit
from jaxopt_lite.compiler.graph import SOLVER
from jaxopt_lite.compiler.interpreter import interpreted
from jaxopt_lite.compiler.platform import can_call_host, on_cpu
from jaxopt_lite.compiler.settings import cache
from jaxopt_lite.runtime import vmap
from jaxopt_lite.runtime.devices import on_device
from jaxopt_lite.runtime.handover import hand_over
from jaxopt_lite.runtime.implicit import differentiable
from jaxopt_lite.runtime.loop import Job, Limits, Loop, Solution
from jaxopt_lite.runtime.pacing import SLICE_SECONDS, Paced, Series, call_numbers
from jaxopt_lite.runtime.packing import Packing
from jaxopt_lite.status import MOST_BLAMED, RETRY, Count, Counts, Status, has_failed, public

_FIRST_SLICE = 256  # iterations at most: new data may make them slower than they were last time
_COUNTS = 3 + MOST_BLAMED
_NOBODY = Counts([-1] * MOST_BLAMED)
_RUNNING = int(Status.RUNNING)


def run_whole(job: Job, tol: Any, maxiter: Any, restarts: bool, solution_change: Callable[..., jax.Array]) -> Solution:
    """Solve a job as one traceable computation, with derivatives as `differentiable` gives them."""
    leaves, solver = _solver_of(job.quick())
    solution, legacy, limits, needs_care = solver.whole(leaves, tol, maxiter, restarts)
    if job.method.careful() is not None:
        solution = hand_over(needs_care, _resume, solution, job, limits, legacy, solution)
    leaves, solver = _solver_of(job)
    return solver.differentiable(leaves, solution, solution_change)


def _resume(job: Job, limits: Limits, legacy: Loop | None, quick: Solution) -> Solution:
    """The careful form, and after a failure the same from another start. A loop lets both use one copy of its code."""
    if quick.note is None:
        return job.careful().solve(limits, legacy)[0]

    def attempt(carry: tuple[Any, Any, Solution]) -> tuple[Any, Any, Solution]:
        _, is_second, first = carry
        x0, note = when(is_second, lambda _: job.problem.restart(), (job.problem.start, quick.note))
        again = job.starting_at(x0)
        earlier = legacy and select(is_second, again.legacy(again.begin(limits)._replace(nit=jnp.int32(0))), legacy)
        found = again.careful().solve(limits, earlier)[0]._replace(note=note)
        found = select(~is_second | _is_better(found, first), found, first)
        return ~is_second & job.wants_restart(found, limits.maxiter), np.True_, found

    return lax.while_loop(lambda carry: carry[0], attempt, (np.True_, np.False_, quick))[2]


def _is_better(second: Solution, first: Solution) -> Any:
    """A success must be as low as the failure before it, and another failure lower."""
    margin = 1e-6 * (1 - 2 * has_failed(second.status))
    return (second.cost <= (1 + margin) * first.cost) | ((first.cost != first.cost) & (second.cost == second.cost))


class Slices(NamedTuple):
    """How to solve a job outside any transformation."""

    tol: float
    maxiter: int
    find_host: Callable[[Any, Any], Any]  # gives the `Host` for a problem and a method, or None
    observer: Callable[[Solution], Any] | None = None  # sees the solution after each slice, and may stop the run
    each_iteration: bool = False

    def run(self, job: Job, restarts: bool) -> Solution:
        number = next(call_numbers)
        solution, legacy = self._attempt(job.quick(), None, number)
        solution = hand_over(
            solution.status == RETRY, lambda: self._attempt(job.careful(), legacy(), number)[0], solution
        )
        if not (solution.status > Status.COMPLETED and restarts and job.wants_restart(solution, self.maxiter)):
            return solution
        x0, note = job.problem.restart()
        second = self.run(job.starting_at(x0), restarts=False)._replace(note=note)
        is_better = _is_better(*(each._replace(cost=float(each.cost)) for each in (second, solution)))
        return second if is_better else solution

    def _attempt(self, job: Job, earlier: Loop | None, number: int) -> tuple[Solution, Callable[[], Loop | None]]:
        """The solution of one form of a job, and the way to get its legacy."""
        tol, maxiter, find_host, observer, each_iteration = self
        leaves, solver = _solver_of(job)
        host = (
            None if solver.slice.has_run or not tol or solver.series.add(number) else find_host(job.problem, job.method)
        )
        if host:
            leaves, tree = jax.tree.flatten(replace(job, problem=host.stand_in))
            solver = _shared_solver(tree, jax.enable_x64.value, hosted=True)
        leaves = list(map(on_device, leaves))
        small, large = solver.blank(leaves, earlier)
        fresh, status, steps = True, _RUNNING, min(solver.slice.steps, _FIRST_SLICE)
        if seconds := job.problem.least_seconds:
            steps = max(1, min(steps, int(SLICE_SECONDS / seconds)))
        nit = 0 if earlier is None else int(earlier.nit) - 1  # the first step repeats the last iteration
        while status == _RUNNING:
            controls = _controls(tol, maxiter, min(nit + (1 if each_iteration else steps), maxiter), fresh)
            counts, (*small, (large, x, details, cost, history)) = solver.slice(
                lambda counts, nit=nit: counts.item(1) - nit, leaves, small, large, earlier, *controls
            )
            status, nit, nfev = Count(counts.item(0)), Count(counts.item(1)), Count(counts.item(2))
            blame = _NOBODY if counts.item(3) < 0 else Counts(map(int, counts[3:_COUNTS]))
            solution = Solution(x, details, cost, status, nit, nfev, history, blame)
            if host and status != RETRY and (observer or status != _RUNNING):
                solution = host.present(solution)
            if observer is not None and status != RETRY and observer(solution) and status == _RUNNING:
                solution, status = solution._replace(status=Count(Status.STOPPED)), Status.STOPPED
            fresh, steps = False, solver.slice.steps

        def legacy() -> Loop | None:
            loop = solver.legacy(leaves, small, large)
            return host.legacy(loop) if host else loop

        return solution, legacy


@cache(64)
def _controls(tol: float, maxiter: int, pause: int, fresh: bool) -> tuple[jax.Array, ...]:
    """On the device, where passing them costs a fifth of what a NumPy scalar does."""
    return jax.device_put((np.float32(tol), np.int32(maxiter), np.int32(pause), np.bool_(fresh)))


class _Solver:
    """The compiled forms of all the jobs that differ only in their data, under one setting of the platform."""

    # Known once `blank` has seen a job. The first packs the loop, and the second the counts and that, between slices.
    packing: Packing
    boundary: Packing

    def __init__(self, tree: Any, setting: bool, hosted: bool = False) -> None:
        self.series = Series()

        def whole(leaves: list[Any], tol: Any, maxiter: Any, restarts: bool) -> Any:
            limits = lax.stop_gradient(Limits(jnp.float32(tol), jnp.int32(maxiter), jnp.int32(maxiter)))
            job = tree.unflatten(lax.stop_gradient(leaves))
            solution, legacy = vmap.solve(job, limits)
            needs_care = solution.status == RETRY
            if restarts:
                solution = solution._replace(note=jnp.full(solution.x.size + 1, jnp.nan, solution.x.dtype))
                needs_care |= job.wants_restart(solution, limits.maxiter)
            return solution, legacy, limits, needs_care

        def with_derivatives(leaves: list[Any], solution: Solution, solution_change: Any) -> Solution:
            return differentiable(tree.unflatten(leaves).problem, solution, solution_change)

        def begin(leaves: list[Any], earlier: Loop | None, limits: Limits) -> Loop:
            return tree.unflatten(leaves).begin(limits, earlier)

        def run_slice(leaves: list[Any], small: Any, large: Any, earlier: Loop | None, *controls: jax.Array) -> Any:
            job, packing, limits, fresh = tree.unflatten(leaves), self.packing, Limits(*controls[:3]), controls[3]
            carry = small + large
            carry = lax.cond(
                fresh, lambda: packing.pack(self.begin(leaves, earlier, limits)), lambda: self.boundary.unpack(carry)[1]
            )
            carry, summary = job.advance(carry, limits, packing), job.problem.summarised()

            def finish() -> Any:
                x, details, cost, status, nit, nfev, history, blame, _ = job.finish(
                    limits, packing.unpack(carry), summary
                )
                counts = jnp.hstack([public(status), nit, nfev, blame])
                return self.boundary.pack((counts, carry))[: self.boundary.small], x, details, cost, history

            # XLA hands a CPU program to another thread unless it holds a callback, and that takes 35 µs.
            small, *solution = isolated(finish, partial(jax.pure_callback, print) if can_call_host() else None)
            return *small, (carry[packing.small :], *solution)

        def legacy(leaves: list[Any], small: Any, large: Any) -> Loop | None:
            return tree.unflatten(leaves).legacy(self.packing.unpack(self.boundary.unpack(small + large)[1]))

        whole.__name__ = with_derivatives.__name__ = SOLVER
        self.whole, self.differentiable = jax.jit(whole, static_argnums=3), jax.jit(with_derivatives, static_argnums=2)
        self.begin, self.legacy = jax.jit(begin), (interpreted if hosted else jax.jit)(legacy)
        # Without the donation, each slice would copy a large state.
        self.slice = Paced(outermost_jit(run_slice, hastily=hosted, donate_argnums=2))

    def blank(self, leaves: list[Any], earlier: Loop | None) -> tuple[list[Any], list[Any]]:
        """A loop state for the first slice to overwrite."""
        if not hasattr(self, "boundary"):
            limits = Limits(*_controls(0, 0, 0, True)[:3])
            self.packing = Packing(self.begin.eval_shape(leaves, earlier, limits))
            self.boundary = Packing((np.zeros(_COUNTS, np.int32), self.packing.buffers), fused=False)
        return self.boundary.blank()


# A compiled solver takes up to 500 memory mappings, and Linux allows a process 65,530.
# A sparse one also holds its pattern, many times over.
_solver, _shared_solver, _sparse_solver = (cache(size)(_Solver) for size in (48, 16, 8))


def _solver_of(job: Job) -> tuple[list[Any], _Solver]:
    leaves, tree = jax.tree.flatten(job)
    return leaves, (_sparse_solver if job.problem.sparsity else _solver)(tree, on_cpu())
