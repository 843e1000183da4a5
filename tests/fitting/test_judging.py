"""Information criteria, `compare` and `inverse`."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.tools import eval_measures

import jaxopt_lite as jl

X = np.linspace(0, 4, 25)
SIGMA = 0.2 + X / 10
Y = np.random.default_rng(0).normal(1 + 2 * X + 0.1 * X**2, SIGMA)
POWERS = X[:, None] ** np.arange(3)


def line(x, a, b):
    return a + b * x


def parabola(x, a, b, c):
    return a + b * x + c * x**2


@pytest.mark.parametrize("sigma", [None, SIGMA, 0.5 ** np.abs(X - X[:, None]) / 9])
def test_criteria_and_the_f_test_match_statsmodels(sigma):
    small, large = (jl.curve_fit(f, X, Y, sigma=sigma) for f in (line, parabola))
    covariance = sigma if np.ndim(sigma) != 1 else sigma**2
    fewer, more = (sm.GLS(Y, POWERS[:, :k], covariance).fit() for k in (2, 3))
    assert_allclose([large.log_likelihood, large.aic, large.bic], [more.llf, more.aic, more.bic])
    assert_allclose(large.aicc, eval_measures.aicc(more.llf, 25, 3))
    assert_allclose(large.residuals, more.resid, atol=1e-8)
    assert_allclose(jl.compare(small, large)[:3], more.compare_f_test(fewer), rtol=1e-6)


def test_regressions_are_judged_alike():
    small, large = (jl.linear_regression(POWERS[:, 1:k], Y, weights=SIGMA**-2) for k in (2, 3))
    fewer, more = (sm.WLS(Y, POWERS[:, :k], SIGMA**-2).fit() for k in (2, 3))
    assert_allclose([large.aic, *jl.compare(small, large)[:3]], [more.aic, *more.compare_f_test(fewer)], rtol=1e-6)
    assert_allclose(large.residuals, more.resid, atol=1e-8)


def test_counts_take_a_likelihood_ratio():
    counts = np.random.default_rng(0).poisson(np.exp(0.5 + X / 2))
    small = jl.curve_fit(lambda x, a, b: jnp.exp(line(x, a, b)), X, counts, [0, 0], noise="poisson")
    large = jl.curve_fit(lambda x, a, b, c: jnp.exp(parabola(x, a, b, c)), X, counts, [0, 0, 0], noise="poisson")
    fewer, more = (sm.GLM(counts, POWERS[:, :k], sm.families.Poisson()).fit(tol=1e-13) for k in (2, 3))
    assert_allclose([large.aic, large.bic], [more.aic, more.bic_llf], rtol=1e-7)
    ratio = 2 * (more.llf - fewer.llf)
    assert_allclose(jl.compare(small, large)[:2], [ratio, stats.chi2.sf(ratio, 1)], rtol=1e-5)


def test_a_known_sigma_has_its_own_likelihood():
    fit = jl.curve_fit(line, X, Y, sigma=SIGMA, absolute_sigma=True)
    assert_allclose(fit.log_likelihood, stats.norm.logpdf(fit.residuals, scale=SIGMA).sum())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ydata": Y[::-1]}, "their ydata differ"),
        ({"xdata": X[1:], "ydata": Y[1:]}, "their ydata differ"),
        ({"xdata": X**2}, "their xdata differ"),
        ({"sigma": SIGMA}, "their sigma differ"),
        ({"absolute_sigma": True}, "same noise"),
        ({"f": line}, "smaller model first"),
        ({"f": lambda x, a, b, c: a + b * (x > 1) + c * (x > 2)}, "fits worse"),
    ],
)
def test_compare_refuses_what_it_cannot_test(changes, message):
    with pytest.raises(ValueError, match=message):
        jl.compare(jl.curve_fit(line, X, Y), jl.curve_fit(**{"f": parabola, "xdata": X, "ydata": Y} | changes))


def test_the_inverse_of_a_line_has_fiellers_interval():
    fit, targets = jl.curve_fit(line, X, Y), np.array([3.0, 8.0, 30.0])
    (a, b), cov, t = fit.params, np.asarray(fit.cov), stats.t.ppf(0.975, 23)
    for y, *found in zip(targets, *fit.inverse(targets), strict=True):
        # (y − a − b·x)² = t²·(the variance of the curve at x, and of one measurement)
        squares = np.array([b * b, -2 * b * (y - a), (y - a) ** 2])
        variance = np.array([cov[1, 1], 2 * cov[0, 1], cov[0, 0] + fit.rss / 23])
        assert_allclose(found, [(y - a) / b, *np.sort(np.roots(squares - t**2 * variance))], rtol=1e-9)


def test_the_inverse_of_a_curve_that_levels_off():
    dose = np.geomspace(1e-9, 1e-4, 20)
    y = np.random.default_rng(0).normal(10 * dose / (1e-7 + dose), 0.2)
    fit = jl.curve_fit(lambda x, top, half: top * x / (half + x), dose, y, [10, 1e-7])
    assert_allclose(fit.inverse(fit["top"] / 2, interval="confidence").value, fit["half"], rtol=1e-9)
    value, lower, upper = fit.inverse(fit["top"] - 0.1)
    assert 0 < lower < value < upper == np.inf
    with pytest.warns(jl.ConvergenceWarning, match="never reaches"):
        assert np.isnan(np.array(fit.inverse(12.0))).all()


def test_inverse_refuses_a_failure_and_a_model_that_mixes_points():
    with pytest.warns(jl.ConvergenceWarning), pytest.raises(ValueError, match="succeeded"):
        jl.curve_fit(lambda x, a: jnp.exp(a * x), X, Y, [3], maxiter=1).inverse(5.0)
    with pytest.raises(ValueError, match="other points"):
        jl.curve_fit(lambda x, a, b: a + b * x / x.max(), X, Y).inverse(5.0)


def test_inverse_of_a_model_on_the_host_that_refuses_some_x():
    on_host = jl.curve_fit(
        lambda x, a, b: a + b * np.array([math.log(v) for v in x]) * math.cos(0 * a), X + 1, Y, [1, 1]
    )
    traced = jl.curve_fit(lambda x, a, b: a + b * jnp.log(x), X + 1, Y, [1, 1])
    assert_allclose(on_host.inverse(5.0), traced.inverse(5.0), rtol=1e-6)


def test_a_curve_that_turns_needs_a_bracket():
    fit = jl.curve_fit(parabola, X, (X - 2) ** 2 + 0.01 * (-1) ** np.arange(25))
    with pytest.raises(ValueError, match="more than once"):
        fit.inverse(1.0)
    assert_allclose(fit.inverse(1.0, bracket=(2, 4)).value, 3, atol=0.01)
