"""Print how many hard problems each library solves at its defaults, and how often it claims a success falsely."""

import argparse
import statistics
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize

import jaxopt_lite as jl
from bench.timing import OURS
from tests import mgh, nist
from tests.referee import Referee

# From a start to the point found, whether success was claimed, and the evaluations.
Solver = Callable[[np.ndarray], tuple[Any, Any, Any]]
VERDICTS = "best", "local", "false", "failed"


class Run(NamedTuple):
    group: str
    contender: str
    case: str
    verdict: str
    evaluations: int


def _plain(solve: Callable[..., Any], function: Any, **options: Any) -> Solver:
    def run(start: np.ndarray) -> tuple[Any, Any, Any]:
        result = solve(function, start, **options)
        return result.x, result.success, result.nfev

    return run


def _optimistix(solve: Callable[..., Any], method: Any, function: Any) -> Solver:
    @jax.jit
    def run(start: jax.Array) -> tuple[Any, Any, Any]:
        found = solve(lambda x, _: function(x), method(1e-8, 1e-8), start, throw=False)  # it has no default tolerance
        return found.value, found.result == optimistix.RESULTS.successful, found.stats["num_steps"]

    return run


def _least_squares(residuals: Any, referee: Referee, **scipy_options: Any) -> dict[str, Solver]:
    return {
        OURS: _plain(jl.least_squares, residuals),
        "SciPy": _plain(scipy.optimize.least_squares, referee.residuals, jac=referee.jacobian, **scipy_options),
        "optimistix": _optimistix(optimistix.least_squares, optimistix.LevenbergMarquardt, residuals),
    }


def _race(group: str, name: str, solvers: dict[str, Solver], starts: Any, referee: Referee) -> Iterator[Run]:
    for contender, solve in solvers.items():
        for index, start in enumerate(starts):
            try:
                x, claimed, evaluations = solve(start)
            except ValueError:  # SciPy refuses a start at which the residuals overflow
                x, claimed, evaluations = start, False, 1
            verdict = "failed"
            if claimed:
                may_be_local = "root" not in group and np.isfinite(referee.rss(x))
                verdict = (
                    "best"
                    if referee.is_best(x)
                    else "local"
                    if may_be_local and referee.is_local_minimum(x)
                    else "false"
                )
            yield Run(group, contender, f"{name}, start {index}", verdict, int(evaluations))


def _mgh(name: str) -> Iterator[Run]:
    problem = mgh.PROBLEMS[name]
    residuals, starts = problem.residuals, problem.starts()
    referee = Referee(residuals, problem.least, floor=5e-9)

    def cost(x: jax.Array) -> jax.Array:
        return jnp.sum(residuals(x) ** 2)

    yield from _race("MGH, `least_squares`", name, _least_squares(residuals, referee), starts, referee)
    minimizers = {
        OURS: _plain(jl.minimize, cost),
        "SciPy": _plain(scipy.optimize.minimize, referee.rss, jac=referee.gradient),
        "optimistix": _optimistix(optimistix.minimise, optimistix.BFGS, cost),
    }
    yield from _race("MGH, `minimize`", name, minimizers, starts, referee)
    if len(referee.residuals(problem.start)) == len(problem.start):
        finders = {
            OURS: _plain(jl.root, residuals),
            "SciPy": _plain(scipy.optimize.root, referee.residuals, jac=referee.jacobian),
            "optimistix": _optimistix(optimistix.root_find, optimistix.Newton, residuals),
        }
        yield from _race("MGH, `root`", name, finders, starts, referee)


def _nist(name: str) -> Iterator[Run]:
    data = nist.nonlinear(name)

    def residuals(p: jax.Array) -> jax.Array:
        return nist.MODELS[name](data.x, *p) - data.y

    referee = Referee(residuals, float(np.sum(residuals(data.params) ** 2)), floor=1e-20)
    solvers = _least_squares(residuals, referee, method="lm")  # which is what SciPy's curve_fit runs
    yield from _race("NIST, perturbed starts", name, solvers, nist.perturbed_starts(name), referee)


def _runs(name: str) -> list[Run]:
    with warnings.catch_warnings(action="ignore"):
        runs = list(_mgh(name) if name in mgh.PROBLEMS else _nist(name))
    jax.clear_caches()
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=[*mgh.PROBLEMS, *nist.MODELS])
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        runs = [run for some in pool.map(_runs, parser.parse_args().problems) for run in some]
    rows = defaultdict(list)
    for run in runs:
        rows[run.group, run.contender].append(run)
    print("| Set | Library | Solved | At the best known minimum | False successes | Failures | Median evaluations |")
    print("|---|---|---|---|---|---|---|")
    for (group, contender), own in rows.items():
        best, local, false, failed = map(Counter(run.verdict for run in own).__getitem__, VERDICTS)
        evaluations = statistics.median(run.evaluations for run in own)
        print(
            f"| {group} | {contender} | {best + local} of {len(own)} | {best} | {false} | {failed} | {evaluations:g} |"
        )
    if wrong := [run for run in runs if run.contender == OURS and run.verdict == "false"]:
        raise SystemExit("\n".join(f"False success: {run.group}, {run.case}" for run in wrong))


if __name__ == "__main__":
    main()
