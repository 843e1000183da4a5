"""From a problem, a method and the user's controls to the result."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from jaxopt_lite.compiler.passes.assertions import NO_ASSERTIONS
from jaxopt_lite.compiler.passes.broadcasts import require_same_layout
from jaxopt_lite.compiler.tracing import is_eager
from jaxopt_lite.display.progress import asks_to_stop, progress_bar, warn
from jaxopt_lite.inputs.options import Controls, as_count, as_tolerance, require_history_room
from jaxopt_lite.problems import active_set, sensitivity
from jaxopt_lite.problems.constrained import Constrained
from jaxopt_lite.problems.hosted import Host
from jaxopt_lite.problems.objective import Objective
from jaxopt_lite.runtime.driver import Slices, run_whole
from jaxopt_lite.runtime.loop import Job, Solution
from jaxopt_lite.runtime.method import Method
from jaxopt_lite.status import MOST_BLAMED, Count, Counts, Outcome, Status

Presented = TypeVar("Presented", bound=Outcome)
_MOST_ON_HOST = 5000  # parameters, for residuals


def run(problem: Objective, method: Method, present: Callable[[Solution], Presented], controls: Controls) -> Presented:
    """`present` turns a solution into what the user gets."""
    callback, is_watched = controls.callback, controls.progress or controls.callback is not None
    if is_watched and not is_eager():
        raise ValueError("progress and callback cannot run under jit, vmap or grad. Use history=True there.")
    if not is_watched:
        solution = run_quietly(problem, method, controls)
    else:
        job, tol, maxiter = _job(problem, method, controls)
        with progress_bar(maxiter, controls.progress) as bar:

            def observe(solution: Solution) -> bool:
                bar(int(solution.nit), float(solution.cost))
                return callback is not None and asks_to_stop(callback, present(_trimmed(solution)))

            solution = Slices(tol, maxiter, Host.of, observe, callback is not None).run(job, controls.restarts)
    if type(status := solution.status) is not Count:
        return present(solution)
    if status == Status.NONFINITE:
        if problem.function.taking(NO_ASSERTIONS).shortcuts:
            jax.block_until_ready(problem.cost(problem.start))  # the user chose this point, so its assertions may raise
        solution = solution._replace(
            blame=Counts([*problem.nonfinite_rows()[:MOST_BLAMED], *[-1] * MOST_BLAMED][:MOST_BLAMED])
        )
    outcome = present(_trimmed(solution))
    status = outcome.__dict__["status"]  # which presenting may have changed
    if status > Status.COMPLETED and status != Status.STOPPED:
        warn(outcome.message)
    return outcome


def run_quietly(problem: Objective, method: Method, controls: Controls) -> Solution:
    """With no progress bar, callback or warning."""
    job, tol, maxiter = _job(problem, method, controls)
    if is_eager():
        return Slices(tol, maxiter, Host.of).run(job, controls.restarts)
    rules: Any = active_set if isinstance(problem, Constrained) and problem.sides.lower.size else sensitivity
    return run_whole(job, tol, maxiter, controls.restarts, rules.solution_change)


def _job(problem: Objective, method: Method, controls: Controls) -> tuple[Job, Any, Any]:
    require_same_layout(problem.function, problem.x0, problem)
    if problem.function.structure.is_on_host and problem.size > 1 and problem.count > _MOST_ON_HOST:
        raise ValueError(
            f"JAX cannot trace the function, so its Jacobian would be dense, with {problem.count:,} columns where the "
            f"limit is {_MOST_ON_HOST:,}. Write it with jax.numpy, so that its sparsity can be found."
        )
    if (function := problem.function.taking(NO_ASSERTIONS)) is not problem.function:
        problem = replace(problem, function=function)
    method = method.prepare(problem)
    tol = problem.default_tol if controls.tol is None else as_tolerance(controls.tol)
    maxiter = method.default_maxiter if controls.maxiter is None else as_count(controls.maxiter, "maxiter", 0)
    if controls.history:
        require_history_room(problem.x0, maxiter, "maxiter")
    return Job(problem, method, maxiter + 1 if controls.history else 0), tol, maxiter


def _trimmed(solution: Solution) -> Solution:
    if solution.history is None:
        return solution
    # On the host: slicing a JAX array would compile once for each length.
    rows = int(solution.nit) + 1
    history = jax.tree.map(lambda leaf: jax.device_put(np.asarray(leaf)[:rows].copy()), solution.history)
    return solution._replace(history=history)
