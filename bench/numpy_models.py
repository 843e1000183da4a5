"""Functions that JAX cannot trace, against SciPy on the very same function and start."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.optimize
from scipy.integrate import solve_ivp
from scipy.special import voigt_profile

import jaxopt_lite as jl
from bench.timing import OURS, Row, race


def decay(x: Any, a: Any, b: Any, c: Any) -> Any:
    return a * np.exp(-b * x) + c


def peak(x: Any, area: Any, centre: Any, sigma: Any, gamma: Any, floor: Any) -> Any:
    return area * voigt_profile(x - centre, sigma, gamma) + floor


def intermediate(t: Any, first: Any, second: Any, start: Any) -> Any:
    """B in A → B → C, at the integrator's default tolerance."""
    return solve_ivp(lambda _, y: [-first * y[0], first * y[0] - second * y[1]], (0, 10), [start, 0], t_eval=t).y[1]


def _row(job: str, ours: Callable[[], Any], theirs: Callable[[], Any], rtol: float = 1e-3) -> Row:
    expected = theirs()

    def check(name: str, found: Any) -> None:
        np.testing.assert_allclose(found, expected, rtol, err_msg=name)

    seconds = race({OURS: lambda: np.asarray(ours()), "SciPy": theirs}, check)
    return Row(job, seconds, f"{seconds[OURS] / seconds['SciPy']:.1f} times SciPy's time")


def _fit(job: str, f: Any, x: Any, truth: Any, p0: Any, noise: float, rtol: float = 1e-3, **options: Any) -> Row:
    y = f(x, *truth) + noise * np.random.default_rng(0).normal(size=x.size)
    ours, theirs = (lambda m=m: m.curve_fit(f, x, y, p0, **options)[0] for m in (jl, scipy.optimize))
    return _row(f"NumPy model: {job}, {x.size:,} points", ours, theirs, rtol)


def _solve(job: str, solver: str, fun: Any, x0: Any, **options: Any) -> Row:
    ours, theirs = (lambda m=m: getattr(m, solver)(fun, x0, **options).x for m in (jl, scipy.optimize))
    return _row(f"NumPy function: `{solver}`, {job}", ours, theirs)


def numpy_models() -> Iterator[Row]:
    x, truth, ones = np.linspace(0, 4, 50), (2.5, 1.3, 0.5), np.ones(3)
    for size in 50, 1000, 100_000:
        yield _fit("a decay", decay, np.linspace(0, 4, size), truth, ones, 0.2)
    yield _fit("a decay within bounds", decay, x, truth, ones / 4, 0.2, bounds=(0, [3, 1, 0.5]))
    yield _fit("a decay, with no start", decay, x, truth, None, 0.2)
    yield _fit("a Voigt peak", peak, np.linspace(280, 290, 500), (9, 285, 0.5, 0.3, 1), [7, 284.8, 0.7, 0.2, 0.5], 0.05)
    yield _fit("`solve_ivp`", intermediate, np.linspace(0, 10, 40), (1, 0.3, 2), [1.5, 0.2, 1.5], 0.02, rtol=1e-2)
    y = decay(x, *truth) + 0.2 * np.random.default_rng(0).normal(size=x.size)
    yield _solve("a decay", "least_squares", lambda p: decay(x, *p) - y, ones)
    rosen, start = scipy.optimize.rosen, np.array([1.3, 0.7, 0.8, 1.9, 1.2])
    yield _solve("Rosenbrock's in 5 variables", "minimize", rosen, start)
    yield _solve("the same with `jac`", "minimize", rosen, start, jac=scipy.optimize.rosen_der)
    yield _solve("3 equations", "root", lambda p: np.cos(p) + p[::-1] - [1, 2, 3], ones)
