"""Print how often a verdict is wrong on fresh random problems, by a referee that does not use the library."""

import argparse
import itertools
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxopt_lite as jl
from bench.families import FAMILIES, KINKS, NO_MINIMUM, Family

PRECISIONS = "float64", "float32"
VERDICTS = "solved", "false success", "true failure", "false failure"
# A fall below these shares of the cost, and of what the fit explains, does not refute a minimum.
MARGINS = {"float64": (1e-8, 1e-14), "float32": (1e-4, 1e-8)}


class Task(NamedTuple):
    family: str
    solver: str
    precision: str
    seed: int
    count: int


class Referee:
    """Judges points in float64, by SciPy's solvers and the exact Hessian."""

    def __init__(self, family: Family, precision: str) -> None:
        def cost(x: Any, *data: Any) -> Any:
            value = family.function(x, *data)
            return jnp.sum(value**2) / 2 if family.is_squares else value

        self.family, self.margins, self.eps = family, MARGINS[precision], float(np.finfo(precision).eps)
        functions = cost, jax.grad(cost), jax.hessian(cost), family.function, jax.jacfwd(family.function)
        self.compiled = list(map(jax.jit, functions))

    def is_minimum(self, x: np.ndarray, start: np.ndarray, data: list[np.ndarray]) -> bool:
        if self.family.kind == NO_MINIMUM:
            return False
        self.cost, self.gradient, self.hessian, self.residuals, self.jacobian = (
            lambda x, function=function: np.asarray(function(x, *data)) for function in self.compiled
        )
        first = np.where(start == 0, 1, abs(start))
        cost, hessian, size = self.cost(x), self.hessian(x), np.maximum(abs(x), 1e-3 * first)
        if not np.isfinite(cost + hessian.sum()):
            return False
        elsewhere = np.full_like(x, 1e-100), x + size * (0.2 + np.arange(x.size) % 2 / 2)
        explained = np.nanmin([abs(self.cost(point) - cost) for point in elsewhere])
        margin = self.margins[0] * abs(cost) + self.margins[1] * explained
        scale = np.sqrt(abs(np.diag(hessian)))
        margin += np.sum((self.eps * scale * x) ** 2)  # what rounding the parameters costs
        scale = np.where(scale > 0, scale, 1 / size)
        values, vectors = np.linalg.eigh(hessian / scale / scale[:, None])
        weakest = vectors[:, 0] / scale
        weakest *= 1e-4 / np.max(abs(weakest) / size)
        beside = x + 1e-5 * size * np.random.default_rng(0).normal(size=x.size)
        if min(self.polish(near, size)[0] for near in (x, beside, x + weakest, x - weakest)) < cost - margin:
            return False
        if self.family.kind == KINKS and not self.family.is_squares:  # these are convex
            return True
        # Every parameter must matter, on both sides.
        steps = np.diag(np.maximum(size, first) / 3)
        if min(abs(self.cost(x + step) - cost) for step in [*steps, *-steps]) <= 1e-6 * margin:
            return False
        if np.sum(values < 1e-6) <= self.family.redundant:
            return True
        # What has grown most must meet a rise on both sides, and what the Hessian has lost on both or on neither.
        if np.max(size / first) > 50 and min(self.rises(x, np.argmax(size / first), size)) < margin:
            return False
        profiles = [self.rises(x, k, size) for k in set(np.argmax(abs(vectors[:, values < 1e-10]), axis=0))]
        return all(min(rises) > 1e-4 * margin or max(map(abs, rises)) < margin for rises in profiles)

    def rises(self, x: np.ndarray, k: Any, size: np.ndarray) -> list[float]:
        """How the cost changes when one parameter is shrunk or grown threefold, and the others are fitted again."""
        rises = []
        for factor in 0.8, 1.25:
            point, cost = x.copy(), self.cost(x)
            for _ in range(5):
                point[k] *= factor
                found, point = self.polish(point, size, np.arange(x.size) != k)
                if np.any(point * x < 0):  # beyond where a term changes sign, the valley is another
                    break
                cost = found
            rises.append(cost - self.cost(x))
        return rises

    def polish(self, x: np.ndarray, size: np.ndarray, free: Any = None) -> tuple[float, np.ndarray]:
        free = np.ones(x.size, bool) if free is None else free

        def full(z: np.ndarray) -> np.ndarray:
            point = x.copy()
            point[free] = z * size[free]
            return point

        z, unit = (x / size)[free], size[free]
        if not np.isfinite(self.cost(x)):
            return np.inf, x
        if self.family.kind == KINKS:
            simplex = z + 1e-4 * np.vstack([0 * z, np.eye(z.size)])
            options = {"initial_simplex": simplex, "xatol": 1e-12, "fatol": 0, "maxfev": 600}
            z = scipy.optimize.minimize(lambda z: self.cost(full(z)), z, method="Nelder-Mead", options=options).x
        elif self.family.is_squares:
            z = scipy.optimize.least_squares(
                lambda z: self.residuals(full(z)),
                z,
                lambda z: self.jacobian(full(z))[:, free] * unit,
                method="lm",
                max_nfev=200,
                **dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15),
            ).x
        else:
            z = scipy.optimize.minimize(
                lambda z: self.cost(full(z)),
                z,
                method="trust-exact",
                jac=lambda z: self.gradient(full(z))[free] * unit,
                hess=lambda z: self.hessian(full(z))[np.ix_(free, free)] * unit * unit[:, None],
                options={"gtol": 1e-13, "maxiter": 50},
            ).x
        return float(np.nan_to_num(self.cost(full(z)), nan=np.inf)), full(z)


def draw(task: Task, index: int) -> list[np.ndarray]:
    """The start and the data of one problem."""
    rng = np.random.default_rng([task.seed, index, *"".join(task[:3]).encode()])
    return [np.asarray(array, task.precision) for array in FAMILIES[task.family].draw(rng)]


def solve(task: Task, start: np.ndarray, data: list[np.ndarray]) -> jl.Result:
    family = FAMILIES[task.family]
    if task.solver == "lm":
        return jl.least_squares(family.function, start, tuple(data))

    def cost(x: Any, *data: Any) -> Any:
        return jnp.sum(family.function(x, *data) ** 2) / 2

    return jl.minimize(cost if family.is_squares else family.function, start, tuple(data), method=task.solver)


def run(task: Task) -> list[tuple[str, str]]:
    """The verdict on each problem, and its status."""
    referee, outcomes = Referee(FAMILIES[task.family], task.precision), []
    with warnings.catch_warnings(action="ignore"):
        for index in range(task.count):
            start, *data = draw(task, index)
            result = solve(task, start, data)
            x, start, *data = (np.array(array, float) for array in (result.x, start, *data))
            is_minimum, success = referee.is_minimum(x, start, data), bool(result.success)
            verdict = VERDICTS[(0 if success else 2) + (is_minimum != success)]
            outcomes.append((verdict, jl.Status(int(result.status)).name))
    jax.clear_caches()
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--problems", type=int, default=10_000, help="in all, half in each precision")
    options = parser.parse_args()
    solvers = {name: ("lm" if FAMILIES[name].is_squares else "newton", "lbfgs") for name in options.families}
    runs = [(name, *rest) for name in solvers for rest in itertools.product(solvers[name], PRECISIONS)]
    shares = map(len, np.array_split(range(options.problems), len(runs)))
    tasks = [Task(*one, options.seed, share) for one, share in zip(runs, shares, strict=True)]
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    wrong = []
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for task, outcomes in zip(tasks, pool.map(run, tasks), strict=True):
            for kind in FAMILIES[task.family].kind, "all":
                counts[task.precision, kind].update(verdict for verdict, _ in outcomes)
            wrong += [
                f"{v}: {', '.join(task[:3])}, {i}, {s}" for i, (v, s) in enumerate(outcomes) if v.startswith("false")
            ]
    print(
        "| Precision | Kind | Problems | Solved | False successes | True failures | False failures |\n"
        + "|---" * 7
        + "|"
    )
    for (precision, kind), count in sorted(
        counts.items(), key=lambda row: (row[0][0] == "float32", row[0][1] == "all")
    ):
        print(f"| {precision} | {kind} | {count.total():,} | {' | '.join(f'{count[v]:,}' for v in VERDICTS)} |")
    print("", *sorted(wrong), sep="\n")


if __name__ == "__main__":
    main()
