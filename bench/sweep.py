"""Other shapes, options and methods than the headline rows have, on other models."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize
import scipy.special
import scipy.stats

import jaxopt_lite as jl
from bench.batches import curves, race_curves
from bench.curves import Case, contenders, optimistix_fit, race_fits
from bench.regression import race_regression
from bench.solvers import classification, logistic_cost, logistic_cost_and_gradient, race_lbfgs
from bench.timing import OURS, Row, race

HILL = Case(lambda xp: lambda x, low, rise, half, n: low + rise / (1 + (half / x) ** n), [1, 4, 3, 2], [0.8, 3, 4, 1.5])
SATURATION = Case(lambda xp: lambda x, k: 1 - xp.exp(-k * x), [0.7], [1])


def _spectrum(peaks: int) -> Case:
    def model(xp: Any) -> Callable[..., Any]:
        def spectrum(x: Any, *p: Any) -> Any:
            return sum(a / xp.cosh((x - m) / s) for a, m, s in zip(p[::3], p[1::3], p[2::3], strict=True))

        return spectrum

    truth = np.transpose([2 + np.sin(range(peaks)), (np.arange(peaks) + 0.5) * 10 / peaks, [1.5 / peaks] * peaks])
    return Case(model, list(truth.ravel()), list((truth * [0.8, 1, 1.2] + [0, 0.5 / peaks, 0]).ravel()))


def _agree(tolerance: float) -> Callable[[str, Any], None]:
    """A check that each answer is the first one, relative to its largest entry."""
    answers = []

    def check(name: str, answer: Any) -> None:
        answers.append(answer)
        np.testing.assert_allclose(answer, answers[0], 0, tolerance * np.max(np.abs(answers[0])), err_msg=name)

    return check


def points() -> Iterator[Row]:
    for count in 10, 1000, 100_000:
        yield Row(f"{count:,} points, Hill curve", race_fits(contenders(HILL, count)))
    for count in 1000, 10**7:
        yield Row(f"{count:,} points, 1 parameter", race_fits(contenders(SATURATION, count)))


def parameters() -> Iterator[Row]:
    for peaks in 4, 10, 33:
        yield Row(f"5,000 points, {3 * peaks} parameters", race_fits(contenders(_spectrum(peaks), 5000)))


def options() -> Iterator[Row]:
    (x, y), p0, model, plain = HILL.data(10_000), np.array(HILL.start), HILL.model(jnp), HILL.model(np)
    rng, box = np.random.default_rng(1), (np.full(4, 0.1), np.array([9, 3.9, 9, 9]))

    def ours(*arguments: Any, **options: Any) -> Callable[[], Any]:
        return lambda: [np.asarray(array) for array in jl.curve_fit(model, *arguments, **options)]

    for name, (values, given) in {
        "an active bound": (y, {"bounds": box}),
        "weights": (y, {"sigma": 1 + x}),
        "missing data": (np.where(rng.uniform(size=len(y)) < 0.1, np.nan, y), {"nan_policy": "omit"}),
        "a robust loss": (y + (rng.uniform(size=len(y)) < 0.05), {"loss": "soft_l1", "f_scale": 0.1}),
    }.items():
        robust = "loss" in given
        peer = partial(scipy.optimize.curve_fit, plain, x, values, p0, **given, method="trf" if robust else None)
        calls = {OURS: ours(x, values, p0, **given), "SciPy": peer}
        yield Row(f"10,000 points with {name}", race_fits(calls, same_errors=not robust))

    counts = rng.poisson(plain(x, *HILL.truth)).astype(float)

    def deviance_residuals(p: np.ndarray) -> np.ndarray:
        mean = plain(x, *p)
        return np.sign(mean - counts) * np.sqrt(2 * scipy.special.kl_div(counts, mean))

    calls = {
        OURS: ours(x, counts, p0, noise="poisson"),
        "SciPy": lambda: scipy.optimize.leastsq(deviance_residuals, p0, full_output=True, ftol=1e-9),
    }
    yield Row("10,000 Poisson counts", race_fits(calls, same_errors=False))

    few, starts = HILL.data(200), scipy.stats.qmc.scale(scipy.stats.qmc.Sobol(4, seed=0).random(64), *box)

    def scipy_loop() -> Any:
        fits = [scipy.optimize.curve_fit(plain, *few, start, bounds=box) for start in starts]
        return min(fits, key=lambda fit: np.sum((plain(few[0], *fit[0]) - few[1]) ** 2))

    calls = {OURS: ours(*few, p0, bounds=box, starts=64), "a SciPy loop": scipy_loop}
    yield Row("200 points, 64 starts within bounds", race_fits(calls))


def transformed() -> Iterator[Row]:
    (x, y), p0, model = HILL.data(200), np.array(HILL.start), HILL.model(jnp)
    fits = {OURS: lambda y: tuple(jl.curve_fit(model, x, y, p0)), "optimistix": partial(optimistix_fit(model), p0, x)}
    for name, (transform, data) in {
        "`jit`": (lambda fit: fit, y),
        "`jit` of `grad`": (lambda fit: lambda y: [jax.grad(lambda y: fit(y)[0][2])(y)], y),
        "`jit` of `vmap` over 1,000": (jax.vmap, curves(HILL, 1000, x)),
    }.items():
        jitted = {who: partial(jax.jit(transform(fit)), data) for who, fit in fits.items()}
        calls = {who: lambda call=call: np.asarray(jax.block_until_ready(call())[0]) for who, call in jitted.items()}
        yield Row(f"200 points, {name}", race(calls, _agree(1e-5)))


def counts() -> Iterator[Row]:
    for count, length in (10, 64), (100_000, 16), (100, 10_000):
        yield race_curves("Hill curve", HILL, count, length)


def tables() -> Iterator[Row]:
    for shape in (100, 3), (100_000, 5), (2000, 500):
        yield race_regression(*shape)


def chain_cost(x: Any, heights: Any) -> Any:
    """Smooths a signal, and keeps its edges."""
    return ((x - heights) ** 2).sum() / 2 + ((1 + (x[1:] - x[:-1]) ** 2) ** 0.5).sum()


def chain_cost_and_gradient(x: np.ndarray, heights: np.ndarray) -> tuple[float, np.ndarray]:
    gaps, rises = x - heights, np.diff(x)
    lengths = np.sqrt(1 + rises**2)
    return gaps @ gaps / 2 + lengths.sum(), gaps - np.diff(rises / lengths, prepend=0, append=0)


def methods() -> Iterator[Row]:
    data, start = classification(2000, 20), np.zeros(20)

    def hessian(w: np.ndarray, features: np.ndarray, signs: np.ndarray) -> np.ndarray:
        chance = scipy.special.expit(features @ w)
        return features.T * (chance * (1 - chance)) @ features / len(signs) + 2e-4 * np.eye(len(w))

    theirs = partial(scipy.optimize.minimize, logistic_cost_and_gradient, start, data, jac=True)
    for method, peer in {
        "gd": partial(theirs, "CG", tol=1e-7),
        "bfgs": partial(theirs, "BFGS", tol=1e-7),
        "newton": partial(theirs, "trust-exact", hess=hessian, tol=1e-7),
    }.items():
        own = partial(jl.minimize, logistic_cost, start, data, method=method, tol=1e-6)
        calls = {OURS: lambda own=own: np.asarray(own().x), f"SciPy's {peer.args[3]}": lambda peer=peer: peer().x}
        yield Row(f'`"{method}"`, logistic regression, 2,000 by 20', race(calls, _agree(1e-5)))

    heights, box = np.random.default_rng(0).normal(size=10**6), scipy.optimize.Bounds(-0.5, 0.5)
    short, zeros = (heights[:10_000],), np.zeros(10_000)
    calls = {
        OURS: lambda: np.asarray(jl.minimize(chain_cost, zeros, short, bounds=jl.Bounds(-0.5, 0.5), tol=1e-6).x),
        "SciPy": lambda: (
            scipy.optimize.minimize(
                chain_cost_and_gradient, zeros, short, "L-BFGS-B", True, bounds=box, options={"gtol": 1e-6, "ftol": 0}
            ).x
        ),
    }
    yield Row("L-BFGS, smoothing, 10,000 bounded variables", race(calls, _agree(1e-5)))
    best = np.asarray(jl.minimize(chain_cost, 0 * heights, (heights,), method="newton").x)
    outcome = race_lbfgs(chain_cost, chain_cost_and_gradient, 0 * heights, (heights,), best)
    yield Row("L-BFGS, smoothing, a million variables", *outcome)


def equations() -> Iterator[Row]:
    def bratu(xp: Any) -> Callable[[Any], Any]:
        def balance(u: Any) -> Any:
            walled = xp.concatenate([xp.zeros(1), u, xp.zeros(1)])
            return walled[2:] - 2 * u + walled[:-2] + 2 * xp.exp(u) / (len(u) + 1) ** 2

        return balance

    own, newton = bratu(jnp), optimistix.Newton(1e-8, 1e-8)
    with_optimistix = jax.jit(lambda start: optimistix.root_find(lambda u, _: own(u), newton, start).value)
    for start in np.zeros(10), np.zeros(500):
        calls = {
            OURS: lambda start=start: np.asarray(jl.root(own, start).x),
            "SciPy": lambda start=start: scipy.optimize.root(bratu(np), start).x,
            "optimistix": lambda start=start: np.asarray(with_optimistix(start)),
        }
        yield Row(f"Root of Bratu's {len(start)} equations", race(calls, _agree(1e-6)))
    calls = {
        OURS: lambda: float(jl.root(lambda x: x - 0.8 * jnp.sin(x) - 1, bracket=(0, 4)).x),
        "SciPy": lambda: scipy.optimize.brentq(lambda x: x - 0.8 * np.sin(x) - 1, 0, 4),
    }
    yield Row("Kepler's equation, in a bracket", race(calls, _agree(1e-8)))
