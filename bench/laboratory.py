"""Groups, global fits, intervals and errors in x, against SciPy, lmfit and odrpack."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import lmfit
import numpy as np
import odrpack
import scipy.optimize

import jaxopt_lite as jl
from bench.timing import OURS, Row, race

START = np.array([10.0, 1.5, 0.5])
NAMES = "height", "tau", "background"
LOOPED = 100  # lmfit's bootstrap runs so many fits, and its time is scaled up


def decay(xp: Any) -> Callable[..., Any]:
    return lambda t, height, tau, background: height * xp.exp(-t / tau) + background


OUR_MODEL, THEIR_MODEL = decay(jnp), decay(np)


def _table(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Groups of 20 to 60 rows, one after the other."""
    rng = np.random.default_rng(0)
    group = np.arange(count).repeat(rng.integers(20, 61, count))
    t = rng.uniform(0, 10, len(group))
    return group, t, rng.normal(THEIR_MODEL(t, rng.uniform(8, 16, count)[group], 2, 1), 0.2)


def _race(calls: dict[str, Callable[[], Any]], rtol: float) -> dict[str, float]:
    answers = []

    def check(name: str, answer: Any) -> None:
        answers.append(np.asarray(answer))
        np.testing.assert_allclose(answers[-1], answers[0], rtol, rtol, err_msg=name)

    return race(calls, check)


def _values_and_errors(*arguments: Any, **options: Any) -> np.ndarray:
    fit = jl.curve_fit(OUR_MODEL, *arguments, **options)
    return np.array([fit.params, fit.stderr])


def groups() -> Iterator[Row]:
    group, t, y = _table(2000)
    labels, cuts = np.char.add("C", group.astype(str)).astype(object), np.flatnonzero(np.diff(group)) + 1

    def loop() -> np.ndarray:
        fits = map(partial(scipy.optimize.curve_fit, THEIR_MODEL, p0=START), np.split(t, cuts), np.split(y, cuts))
        return np.swapaxes([(params, np.diag(cov) ** 0.5) for params, cov in fits], 0, 1)

    calls = {OURS: partial(_values_and_errors, t, y, START, by=labels), "a SciPy loop": loop}
    yield Row("2,000 groups of 20 to 60 points", _race(calls, 1e-3), "only ours finds the groups from their labels")


def global_fits() -> Iterator[Row]:
    for count in 10, 100:
        group, t, y = _table(count)
        own = {f"{name}{k}": START[i] for k in range(count) for i, name in ((0, "height"), (2, "background"))}

        def theirs(group: Any = group, t: Any = t, y: Any = y, own: Any = own) -> np.ndarray:
            def residuals(params: lmfit.Parameters) -> np.ndarray:
                tau, *rest = params.valuesdict().values()
                height, background = np.reshape(rest, (-1, 2))[group].T
                return THEIR_MODEL(t, height, tau, background) - y

            tau = lmfit.minimize(residuals, lmfit.create_params(tau=START[1], **own)).params["tau"]
            return np.array([tau.value, tau.stderr])

        def ours(group: Any = group, t: Any = t, y: Any = y) -> np.ndarray:
            return _values_and_errors(t, y, START, by=group, shared="tau")[:, 0, 1]

        yield Row(f"A global fit of {count} groups", _race({OURS: ours, "lmfit": theirs}, 1e-4))
    group, t, y = _table(10_000)
    fit = partial(_values_and_errors, t, y, START, by=group)
    yield Row(
        "A global fit of 10,000 groups",
        race({OURS: partial(fit, shared="tau"), "our separate fits": fit}, lambda *_: None),
    )


def intervals() -> Iterator[Row]:
    t = np.linspace(0, 10, 100)
    y, rng = np.random.default_rng(0).normal(THEIR_MODEL(t, 10, 2, 1), 0.5), np.random.default_rng(1)
    fit, start = jl.curve_fit(OUR_MODEL, t, y, START), lmfit.create_params(**dict(zip(NAMES, START, strict=True)))

    def residuals(params: lmfit.Parameters, y: np.ndarray = y) -> np.ndarray:
        return THEIR_MODEL(t, **params.valuesdict()) - y

    minimizer = lmfit.Minimizer(residuals, start)
    best = minimizer.minimize()

    def profiles() -> Any:
        found = lmfit.conf_interval(minimizer, best, sigmas=[0.95])
        return [[found[name][0][1], found[name][2][1]] for name in NAMES]

    def bootstrap() -> np.ndarray:
        repeats = y + best.residual + rng.choice(best.residual, (LOOPED, len(y)))
        fits = [lmfit.minimize(residuals, best.params, args=(row,), calc_covar=False) for row in repeats]
        return np.percentile([list(each.params.valuesdict().values()) for each in fits], [2.5, 97.5], axis=0).T

    seconds = _race({OURS: lambda: np.asarray(fit.conf_int(method="profile")), "lmfit": profiles}, 1e-3)
    yield Row("Profiles of 3 parameters, 100 points", seconds)
    seconds = _race({OURS: lambda: np.asarray(fit.conf_int(method="bootstrap")), "an lmfit loop": bootstrap}, 0.05)
    yield Row("A bootstrap of 2,000 fits", seconds | {"an lmfit loop": seconds["an lmfit loop"] * 2000 / LOOPED})


def errors_in_x() -> Iterator[Row]:
    def by_params(t: np.ndarray, p: np.ndarray) -> np.ndarray:
        return np.array([e := np.exp(-t / p[1]), p[0] * e * t / p[1] ** 2, np.ones_like(t)])

    exact = {"jac_beta": by_params, "jac_x": lambda t, p: -p[0] / p[1] * np.exp(-t / p[1])}
    for count in 30, 1000, 100_000:
        rng, truth = np.random.default_rng(0), np.linspace(0, 10, count)
        t, y = rng.normal(truth, 0.1), rng.normal(THEIR_MODEL(truth, 10, 2, 1), 0.2)

        def theirs(t: Any = t, y: Any = y, **slopes: Any) -> np.ndarray:
            fit = odrpack.odr_fit(lambda t, p: THEIR_MODEL(t, *p), t, y, START, weight_x=100.0, weight_y=25.0, **slopes)
            return np.array([fit.beta, fit.sd_beta])

        ours = partial(_values_and_errors, t, y, START, 0.2, sigma_x=0.1)
        calls = {OURS: ours, "odrpack": theirs, "with derivatives": partial(theirs, **exact)}
        yield Row(f"{count:,} points with errors in x", _race(calls, 1e-3))
