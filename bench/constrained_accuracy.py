"""How often ours, SLSQP and IPOPT solve CUTEst's constrained problems, and how often they wrongly say so."""

import argparse
import json
import statistics
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import scipy.optimize

from bench import cutest
from bench.constrained_peers import Derivatives, Outcome, ipopt, slsqp
from bench.timing import OURS

SOLVERS = OURS, "SLSQP", "IPOPT"
SETS = {"hs": cutest.hock_schittkowski, "held-out": lambda: cutest.HELD_OUT}
FEASIBLE = 1e-6  # in the problem's own units
STATIONARY = 1e-3  # a cost within 1e-8 of the least leaves a slope of 2e-4 on HS70
SAME_COST = 1e-5  # relative, or absolute for a cost below 1
NEARBY = 0.03  # likewise, for each parameter. At 0.01 the saddle of HS33 passes


class Record(NamedTuple):
    success: bool
    steps: int
    cost: float
    violation: float
    objection: str  # why a success is false
    x: list[float]

    @property
    def is_solved(self) -> bool:
        return self.success and self.violation <= FEASIBLE


class Referee:
    """Judges a point with the peers' derivatives and solvers, and none of our checks."""

    def __init__(self, problem: cutest.Problem) -> None:
        self.problem, self.derivatives = problem, Derivatives(problem, hastily=True)
        self.peers = {"SLSQP": slsqp(self.derivatives), "IPOPT": ipopt(self.derivatives)}

    def record(self, outcome: Outcome) -> Record:
        x, violation, objection = outcome.x, self.problem.violation(outcome.x), ""
        if outcome.success:
            objection = self._objection(x) if violation <= FEASIBLE else f"infeasible by {violation:.0e}"
        return Record(outcome.success, outcome.steps, self._cost(x), violation, objection, x.tolist())

    def _cost(self, x: np.ndarray) -> float:
        return float(self.derivatives.values(x)[0])

    def _objection(self, x: np.ndarray) -> str:
        if (error := self._first_order(x)[0]) > STATIONARY:
            return f"not stationary, by {error:.0e}"
        reach, cost = NEARBY * np.maximum(abs(x), 1), self._cost(x)
        near = np.maximum(self.problem.bounds[0], x - reach), np.minimum(self.problem.bounds[1], x + reach)
        start = np.random.default_rng(0).uniform(*np.clip([x - reach / 3, x + reach / 3], *near))
        for solve in self.peers.values():
            other = solve(start, near).x
            if self.problem.violation(other) <= FEASIBLE:
                # What a violation buys is no gain. At a cusp that is several times the estimate of first order.
                gain = cost - self._cost(other) - 10 * self._first_order(other)[1]
                if gain > _margin(cost):
                    return f"{gain:.0e} above a point nearby"
        return ""

    def _first_order(self, x: np.ndarray) -> tuple[float, float]:
        """The relative error in the first-order conditions, and the cost that x saves by its violations.

        The multipliers also minimise their products with the slacks, so no threshold has to say what is active.
        """
        values, (gradient, jacobian) = self.derivatives.values(x)[1:], self.derivatives.dense_slopes(x)
        (low, high), size, unit = self.problem.bounds, np.maximum(abs(x), 1), np.eye(x.size)
        slacks = np.concatenate([values, self.problem.upper - values, x - low, high - x])
        normals, force = np.vstack([jacobian, -jacobian, unit, -unit]) * size, gradient * size
        if not np.isfinite(force).all():
            return 0, 0  # at a kink or an infinite slope, only the restart can tell
        kept = np.isfinite(slacks) & np.isfinite(normals).all(axis=1) & normals.any(axis=1)
        if not kept.any():
            kept[0], normals[0], slacks[0] = True, 0, 1  # nnls needs a column
        matrix = np.vstack([normals[kept].T, np.diag(slacks[kept].clip(0))])
        norms, target = np.linalg.norm(matrix, axis=0), np.append(force, np.zeros(kept.sum()))
        multipliers, error = scipy.optimize.nnls(matrix / norms, target, maxiter=100 * len(norms))
        saved = multipliers / norms @ (-slacks[kept]).clip(0)
        return error / max(1, abs(self._cost(x)), np.linalg.norm(force)), saved


def _margin(cost: float) -> float:
    return SAME_COST * max(1, abs(cost))


def _ours(problem: cutest.Problem) -> Outcome:
    try:
        result = problem.solve()
    except ValueError:  # too many operations
        return Outcome(problem.start, False, 0)
    return Outcome(np.asarray(result.x), bool(result.success), int(result.nit))


def run(name: str, solvers: list[str]) -> dict[str, Record]:
    with warnings.catch_warnings(action="ignore"):
        referee = Referee(problem := cutest.load(name))
        calls: dict[str, Callable[[], Outcome]] = {OURS: lambda: _ours(problem), **referee.peers}
        return {solver: referee.record(calls[solver]()) for solver in solvers}


def table(records: dict[str, dict[str, Record]]) -> str:
    """From the records by problem and solver."""
    best = {
        name: min((record.cost for record in row.values() if record.is_solved), default=np.nan)
        for name, row in records.items()
    }
    lines = ["| Solver | Problems | Solved | False successes | Failures | Best cost | Median steps |", "|---" * 7 + "|"]
    for solver in SOLVERS:
        if not (own := {name: row[solver] for name, row in records.items() if solver in row}):
            continue
        solved = {name: record for name, record in own.items() if record.is_solved}
        false = [f"{name} ({record.objection})" for name, record in own.items() if record.objection]
        failures = [name for name, record in own.items() if not record.success]
        at_best = sum(record.cost <= best[name] + _margin(best[name]) for name, record in solved.items())
        steps = statistics.median([record.steps for record in solved.values()] or [np.nan])
        cells = solver, len(own), len(solved), _listed(false), _listed(failures), at_best, f"{steps:g}"
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def _listed(names: list[str]) -> str:
    return f"{len(names)}: {', '.join(names)}" if names else "0"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", nargs="?", choices=SETS, default="hs")
    parser.add_argument("--solvers", nargs="*", choices=SOLVERS, default=SOLVERS, help="those to run")
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps all results. A peer in it is not run again")
    options = parser.parse_args()
    saved = json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    records = {}
    for name in SETS[options.set]():
        records[name] = {solver: Record(**fields) for solver, fields in saved.get(name, {}).items()}
        if solvers := [solver for solver in options.solvers if solver == OURS or solver not in records[name]]:
            print(name, end=" ", file=sys.stderr, flush=True)
            records[name] |= run(name, solvers)
            jax.clear_caches()
            saved[name] = {solver: record._asdict() for solver, record in records[name].items()}
            if options.cache:
                options.cache.write_text(json.dumps(saved))
    print(f"\n{table(records)}")


if __name__ == "__main__":
    main()
