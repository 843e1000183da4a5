"""Curve fits: small, large, the first call, and memory."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize

import jaxopt_lite as jl
from bench.timing import OURS, Row, floor, in_new_process, peak_memory, race, timed


class Case(NamedTuple):
    model: Callable[[Any], Callable[..., Any]]  # from NumPy or jax.numpy to the model
    truth: list[float]
    start: list[float]

    def data(self, points: int) -> tuple[np.ndarray, np.ndarray]:
        x, rng = np.linspace(0.05, 10, points), np.random.default_rng(0)
        y = np.empty_like(x)
        for i in range(0, points, 100_000):  # in pieces, so that making the data sets no memory peak
            piece = x[i : i + 100_000]
            y[i : i + 100_000] = self.model(np)(piece, *self.truth) + rng.normal(0, 0.05, len(piece))
        return x, y


SMALL = {
    "Gaussian peak": Case(
        lambda xp: lambda x, a, mu, s, c: a * xp.exp(-((x - mu) ** 2) / (2 * s**2)) + c,
        [3, 4, 1, 1],
        [2.5, 4.4, 1.4, 0.8],
    ),
    "damped cosine": Case(
        lambda xp: lambda x, a, k, w, phi: a * xp.exp(-k * x) * xp.cos(w * x + phi),
        [2, 0.3, 2, 0.5],
        [1.5, 0.2, 2.1, 0.3],
    ),
    "logistic": Case(
        lambda xp: lambda x, low, high, mid, k: low + (high - low) / (1 + xp.exp(-k * (x - mid))),
        [0.5, 4, 5, 1.5],
        [1, 3, 4, 1],
    ),
}
LARGE = {
    "two Gaussians": Case(
        lambda xp: (
            lambda x, a, m, s, b, n, t, c: (
                a * xp.exp(-((x - m) ** 2) / (2 * s**2)) + b * xp.exp(-((x - n) ** 2) / (2 * t**2)) + c
            )
        ),
        [3, 3, 0.5, 2, 6, 0.8, 1],
        [2.5, 3.2, 0.7, 1.8, 6.2, 1, 0.8],
    ),
    "two Lorentzians": Case(
        lambda xp: lambda x, a, m, s, b, n, t, c: a / (1 + ((x - m) / s) ** 2) + b / (1 + ((x - n) / t) ** 2) + c,
        [3, 3, 0.5, 2, 6, 0.8, 1],
        [2.5, 3.2, 0.7, 1.8, 6.2, 1, 0.8],
    ),
    "ringing on a decay": Case(
        lambda xp: lambda x, a, k, w, phi, b, q, c: a * xp.exp(-k * x) * xp.cos(w * x + phi) + b * xp.exp(-q * x) + c,
        [2, 0.3, 4, 0.5, 3, 0.6, 1],
        [1.5, 0.2, 4.1, 0.3, 2.5, 0.5, 0.8],
    ),
}


def optimistix_fit(model: Callable[..., Any]) -> Callable[..., Any]:
    def fit(p0: jax.Array, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        def residuals(p: jax.Array, _: None = None) -> jax.Array:
            return model(x, *p) - y

        p = optimistix.least_squares(residuals, optimistix.LevenbergMarquardt(1e-8, 1e-8), p0).value
        jacobian, r = jax.jacfwd(residuals)(p), residuals(p)
        return p, jnp.linalg.inv(jacobian.T @ jacobian) * (r @ r) / (len(r) - len(p))

    return fit


def contenders(case: Case, points: int) -> dict[str, Callable[[], Any]]:
    """Each takes NumPy data, and returns parameters and covariance as NumPy arrays."""
    (x, y), p0 = case.data(points), np.array(case.start, float)
    model, numpy_model = case.model(jnp), case.model(np)

    with_optimistix = jax.jit(optimistix_fit(model))
    return {
        OURS: lambda: [np.asarray(a) for a in jl.curve_fit(model, x, y, p0)],
        "SciPy": lambda: scipy.optimize.curve_fit(numpy_model, x, y, p0),
        "optimistix": lambda: [np.asarray(a) for a in with_optimistix(p0, x, y)],
    }


def race_fits(calls: dict[str, Callable[[], Any]], same_errors: bool = True) -> dict[str, float]:
    """Race fits that must agree with ours to a hundredth of a standard error, and 0.1 % of each error."""
    ours = []

    def check(name: str, answer: Any) -> None:
        stderr = np.sqrt(np.diag(answer[1]))
        ours.extend([answer[0], stderr] if name == OURS else [])
        np.testing.assert_allclose((answer[0] - ours[0]) / ours[1], 0, atol=1e-2, err_msg=name)
        if same_errors:
            np.testing.assert_allclose(stderr, ours[1], rtol=1e-3, err_msg=name)

    return race(calls, check)


def small() -> Iterator[Row]:
    for name, case in SMALL.items():
        yield Row(f"100 points, {name}", race_fits(contenders(case, 100)))


def large() -> Iterator[Row]:
    for name, case in LARGE.items():
        seconds, (x, y), model = race_fits(contenders(case, 10**6)), case.data(10**6), case.model(jnp)
        fit = jl.curve_fit(model, x, y, case.start)
        yield Row(f"A million points, {name}", seconds, floor(model, x, fit.params, int(fit.nfev), seconds[OURS]))


def _first_call(contender: str, name: str, points: int) -> float:
    call = contenders((SMALL | LARGE)[name], points)[contender]
    jax.jit(lambda x: x + 1)(1.0).block_until_ready()  # starting JAX is not the solver's doing
    return timed(call)


def first_call() -> Iterator[Row]:
    for cases, points in (SMALL, 100), (LARGE, 10**6):
        name = next(iter(cases))
        seconds = {
            who: statistics.median(in_new_process(_first_call, who, name, points) for _ in range(3))
            for who in (OURS, "optimistix")
        }
        yield Row(f"New process, {points:,} points, {name}", seconds)


def _memory(contender: str, name: str, points: int) -> tuple[float, float]:
    call = contenders(LARGE[name], points)[contender]
    contenders(LARGE[name], 10_000)[contender]()  # loads the compiler, which is the same size for any data
    before = peak_memory()
    return timed(call), (peak_memory() - before) / (16 * points)


def memory() -> Iterator[Row]:
    name = "two Gaussians"
    runs = {who: in_new_process(_memory, who, name, 10**7) for who in (OURS, "SciPy")}
    note = f"peak memory beyond the data: {runs[OURS][1]:.2f} times its size (SciPy {runs['SciPy'][1]:.1f})"
    yield Row(f"New shape, ten million points, {name}", {who: run[0] for who, run in runs.items()}, note)
