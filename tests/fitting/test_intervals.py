"""Profile and bootstrap intervals, and the default choice between them and first order."""

import iminuit
import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxopt_lite as jl
from bench.intervals import DESIGNS, coverage

T = np.linspace(0, 10, 30)


def decay(t, a, tau, c):
    return a * jnp.exp(-t / tau) + c


def line(x, a, b):
    return a + b * x


Y = np.random.default_rng(0).normal(decay(T, 10, 3, 1), 0.8)
COUNTS = np.random.default_rng(3).poisson(decay(T, 15, 1.5, 2))


def minos(nll, start):
    minuit = iminuit.Minuit(jax.jit(nll), np.asarray(start))
    minuit.errordef, minuit.tol = 0.5, 1e-6
    minuit.migrad().minos(cl=0.95)
    assert all(error.is_valid for error in minuit.merrors.values())
    return [[minuit.values[i] + end for end in (e.lower, e.upper)] for i, e in enumerate(minuit.merrors.values())]


def poisson_nll(p):
    return jnp.sum(decay(T, *p) - COUNTS * jnp.log(decay(T, *p)))


def test_profiles_match_lmfit():
    def residuals(p):
        return p["a"] * np.exp(-T / p["tau"]) + p["c"] - Y

    minimizer = lmfit.Minimizer(residuals, lmfit.create_params(a=10, tau=3, c=1))
    theirs = lmfit.conf_interval(minimizer, minimizer.minimize(), sigmas=[0.95])
    fit = jl.curve_fit(decay, T, Y, [10, 3, 1])
    ours = fit.conf_int(method="profile")
    assert_allclose(ours, [[theirs[name][0][1], theirs[name][2][1]] for name in fit.names], rtol=1e-3)
    assert_allclose(fit.conf_int(), fit.conf_int(method="wald"))
    assert np.max(np.abs(ours - fit.conf_int())) > 0.1
    # A profile does not depend on how the model is written.
    assert_allclose(fit.conf_int(method="profile", of=lambda tau: 1 / tau), 1 / ours[1, ::-1], rtol=1e-4)


def test_few_counts_and_a_likelihood_get_the_intervals_of_minos():
    fit = jl.curve_fit(decay, T, COUNTS, [15, 1.5, 2], noise="poisson")
    expected = minos(poisson_nll, fit.params)
    assert_allclose(fit.conf_int(), expected, rtol=2e-3, atol=2e-3)
    general = jl.uncertainty(poisson_nll, jl.minimize(poisson_nll, fit.params), kind="nll")
    assert_allclose(general.conf_int(method="profile"), fit.conf_int(method="profile"), rtol=1e-4)


def test_many_counts_keep_their_first_order_intervals():
    fit = jl.curve_fit(
        decay, T, np.random.default_rng(0).poisson(decay(T, 6e5, 2, 1e5)), [6e5, 2, 1e5], noise="poisson"
    )
    assert np.array_equal(fit.conf_int(), fit.conf_int(method="wald"))


def test_a_side_that_never_closes_is_infinite():
    # A straight line fits almost as well, and the decay tends to one as its lifetime grows.
    y = decay(T, 10, 40, 1) + 0.1 * (-1) ** np.arange(30)
    fit, straight = jl.curve_fit(decay, T, y, [10, 40, 1], bounds={"tau": (0, None)}), jl.curve_fit(line, T, y)
    assert straight.rss - fit.rss < stats.f.ppf(0.95, 1, fit.dof) * fit.rss / fit.dof
    (_, a), (low, tau), (c, _) = fit.conf_int(method="profile")
    assert (a, tau, c) == (np.inf, np.inf, -np.inf)
    held = jl.curve_fit(decay, T, y, fit, fixed={"tau": low})
    assert_allclose((held.rss / fit.rss - 1) * fit.dof, stats.f.ppf(0.95, 1, fit.dof), rtol=1e-4)


def test_a_profile_does_not_leap_into_the_mirror_image_of_its_valley():
    x = np.linspace(0.5, 5, 8)
    y = np.random.default_rng(3).normal(10 * x / (12 + x), 0.2)
    ends = jl.curve_fit(lambda x, top, half: top * x / (half + x), x, y, [10, 12]).conf_int(method="profile")
    assert_allclose(ends, [[3.450, np.inf], [2.330, np.inf]], rtol=1e-3)  # as lmfit finds them


@pytest.mark.slow
def test_the_bootstrap_leaves_open_what_the_data_does():
    fit = jl.curve_fit(lambda x, a, b, c: a * b * x + c, T, Y, [1, 1, 1])
    assert np.isinf(fit.conf_int(method="bootstrap", samples=50)).tolist() == [[True] * 2, [True] * 2, [False] * 2]


@pytest.mark.slow
def test_a_slope_that_the_doses_cannot_resolve_has_no_upper_end():
    dose = np.r_[0, np.logspace(-9, -5, 8)]
    y = np.random.default_rng(22).normal(jl.shapes.logistic4(dose, 100, 5, 1e-7, 1), 6)
    assert jl.curve_fit(jl.shapes.logistic4, dose, y, [100, 5, 1e-7, 1]).conf_int(method="profile")[3, 1] == np.inf


@pytest.mark.slow
def test_a_profile_that_finds_a_lower_minimum_says_so():
    def well(x):
        return (x**2 - 1) ** 2 / 2 + 0.2 * x

    fit = jl.uncertainty(well, jl.minimize(well, 1.0), kind="nll")
    with pytest.warns(jl.ConvergenceWarning, match="lower minimum.* x = -"):
        fit.conf_int(method="profile")


@pytest.mark.parametrize(("measured", "expected"), [(-1.0, (0, 1.10)), (0.5, (0, 2.46)), (2.0, (0.35, 3.96))])
def test_near_a_bound_the_default_is_that_of_feldman_and_cousins(measured, expected):
    """Their table X, at 95 %."""
    fit = jl.curve_fit(lambda x, mean: mean + x, [0.0], [measured], [1.0], 1.0, True, bounds=(0, np.inf))
    assert_allclose(fit.conf_int()[0], expected, atol=0.011)
    assert fit.conf_int(method="wald")[0, 0] == pytest.approx(max(measured, 0) - 1.959964)


def test_the_bootstrap_of_a_line_gives_students_interval():
    fit = jl.curve_fit(line, T[:8], np.random.default_rng(1).normal(line(T[:8], 1, 2)))
    ends = fit.conf_int(method="bootstrap", samples=8192)
    assert_allclose(np.diff(ends), np.diff(fit.conf_int()), rtol=0.07)
    assert_allclose(ends.mean(axis=1), fit.params, atol=0.15 * fit.stderr.min())
    assert np.array_equal(ends, fit.conf_int(method="bootstrap", samples=8192))
    assert not np.array_equal(ends, fit.conf_int(method="bootstrap", samples=8192, seed=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"noise": "poisson"}, {"sigma": 30.0, "absolute_sigma": True}, {"loss": "huber", "f_scale": 40}]
)
def test_each_kind_of_bootstrap_agrees_with_first_order_where_that_holds(options):
    x = np.linspace(0, 1, 200)
    fit = jl.curve_fit(line, x, np.random.default_rng(0).poisson(line(x, 800, 200)), [800, 200], **options)
    found = fit.conf_int(method="bootstrap", of=lambda a, b: a + b)
    assert_allclose(np.diff(found), 2 * 1.96 * fit.derived(lambda a, b: a + b).stderr, rtol=0.08)


@pytest.mark.slow
def test_a_batch_gets_intervals_with_its_data_or_without():
    counts = np.random.default_rng(0).poisson(decay(T, 12, 2, 2), (3, 30))

    def solve(y):
        return jl.curve_fit(decay, T, y, [12, 2, 2], noise="poisson")

    expected = np.array([solve(y).conf_int(method="profile") for y in counts])
    assert_allclose(jl.batch(lambda y: solve(y).conf_int(method="profile"), counts), expected, rtol=1e-4)
    fits = jl.batch(solve, counts)
    errors = [np.median(np.abs(fits.conf_int(method=method) - expected)) for method in ("auto", "wald")]
    assert errors[0] < errors[1] / 5
    assert np.isnan(jax.grad(lambda y: solve(y).conf_int(method="profile")[1, 1])(1.0 * counts[0])).all()
    with pytest.raises(ValueError, match="needs the data"):
        fits.conf_int(method="bootstrap")


@pytest.mark.slow
@pytest.mark.parametrize("name", list(DESIGNS)[:3])
def test_coverage_of_the_default(name):
    assert np.all(np.abs(coverage(name, seed=1)["auto"] - 95) <= 2)


def test_bad_requests_are_refused():
    with pytest.raises(ValueError, match="'wald', 'profile' and 'bootstrap'"):
        jl.curve_fit(line, T, Y).conf_int(method="minos")
    with pytest.raises(ValueError, match="robust loss"):
        jl.curve_fit(line, T, Y, loss="huber").conf_int(method="profile")
    with pytest.raises(ValueError, match="samples is 5"):
        jl.curve_fit(line, T, Y).conf_int(method="bootstrap", samples=5)
