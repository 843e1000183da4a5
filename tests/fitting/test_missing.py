import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxopt_lite as jl
from tests.cases import LINE_COV, LINE_PARAMS, LINE_X, LINE_Y, line

X, Y = np.r_[np.nan, LINE_X, 5], np.r_[7, LINE_Y, np.nan]
EXTRA = np.array([1, 0, 0, 0, 0, 1], bool)
FULL_X, FULL_Y = np.nan_to_num(X), np.nan_to_num(Y)


def check(fit):
    assert_allclose([*fit.params, *fit.cov.ravel(), fit.r2], [*LINE_PARAMS, *LINE_COV.ravel(), 0.7])
    assert (fit.dof, fit.nobs) == (2, 4)


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        (X, Y, {"sigma": np.full(6, 2), "nan_policy": "omit"}),
        (X, Y, {"sigma": np.eye(6) + 0.3 * np.eye(6, k=5) + 0.3 * np.eye(6, k=-5), "nan_policy": "omit"}),
        (np.ma.masked_invalid(X), np.ma.masked_invalid(Y), {}),
        (FULL_X, np.ma.array(FULL_Y.astype(int), mask=EXTRA), {}),
        (FULL_X, FULL_Y, {"sigma": np.where(EXTRA, np.inf, 1)}),
        (FULL_X, FULL_Y, {"sigma": np.where(EXTRA, np.nan, 1), "nan_policy": "omit"}),
    ],
)
def test_each_kind_of_gap_leaves_the_clean_fit(x, y, options):
    check(jl.curve_fit(line, x, y, **options))


def test_nan_is_an_error_by_default():
    with pytest.raises(ValueError, match=r'xdata has NaN at row 0\. Remove them, or pass nan_policy="omit"'):
        jl.curve_fit(line, X, Y, sigma=np.ones(6))


def test_under_jit_and_grad():
    def fit(x, y):
        return jl.curve_fit(line, x, y, sigma=jnp.ones(6), nan_policy="omit")

    result, slopes = jax.jit(lambda x, y: (fit(x, y), jax.grad(lambda y: fit(x, y)["b"])(y)))(X, Y)
    check(result)
    assert_allclose(slopes, [0, -0.3, -0.1, 0.1, 0.3, 0])


def test_under_vmap_each_curve_has_its_own_degrees_of_freedom():
    curves = np.array([FULL_Y, np.where(EXTRA, np.nan, Y), np.full(6, np.nan)])
    fits = jax.vmap(lambda y: jl.curve_fit(line, FULL_X, y, nan_policy="omit"))(curves)
    assert (fits.success.tolist(), fits.dof[:2].tolist()) == ([True, True, False], [4, 2])
    assert_allclose(fits.cov[1], LINE_COV)
    assert np.isnan(fits.stderr[2]).all()


def test_a_model_that_mixes_rows_sees_the_whole_grid():
    def running(x, a):
        return a * jnp.cumsum(x)

    assert_allclose(jl.curve_fit(running, [1, 2, 3, 4], [2, np.nan, 12, 20], nan_policy="omit").params, 2)
    with pytest.warns(jl.ConvergenceWarning):
        assert not jl.curve_fit(running, [1, np.nan, 3, 4], [2, 6, 12, 20], nan_policy="omit").success


def test_a_gap_in_one_of_several_predictors():
    for xdata in (X, np.ones(6)), np.stack([X, np.ones(6)]):
        check(jl.curve_fit(lambda x, a, b: a * x[1] + b * x[0], xdata, Y, nan_policy="omit"))


@pytest.mark.parametrize("options", [{"noise": "poisson"}, {"loss": "huber"}])
def test_gaps_in_counts_and_robust_fits(options):
    clean, gappy = (jl.curve_fit(line, *data, nan_policy="omit", **options) for data in [(LINE_X, LINE_Y), (X, Y)])
    assert_allclose(*([*fit.params, *fit.stderr, fit.rss, fit.r2] for fit in (gappy, clean)), rtol=1e-6)


def test_regression():
    check(jl.linear_regression(X, Y, nan_policy="omit"))
    check(jl.linear_regression(FULL_X, FULL_Y, weights=~EXTRA))
    check(jax.jit(lambda x, y: jl.linear_regression(x, y, nan_policy="omit"))(X, Y))


GAPPY = np.r_[np.arange(19.0), np.nan]


@pytest.mark.parametrize(
    ("x", "term", "expected"),
    [
        (GAPPY, lambda x, a: a * (x - jnp.nanmean(x)), [2, 1]),
        (GAPPY, lambda x, a: a * (x - np.nanmean(x)), [2, 1]),
        (np.ma.array(np.arange(20), mask=np.isnan(GAPPY)), lambda x, a: a * x - jnp.nansum(a * x) / 19, [2, 1]),
        (GAPPY, lambda x, a: a * (x - jnp.nanmedian(x)), [2, 1]),
        (GAPPY, lambda x, a: a * x / jnp.nanmax(x) + jnp.where(jnp.isnan(x), 5, 0).sum(), [36, -22]),
    ],
    ids=["nanmean", "NumPy's nanmean", "nansum of a masked x", "nanmedian", "isnan"],
)
def test_a_model_that_skips_the_gaps_itself_sees_them(x, term, expected):
    y = np.nan_to_num(2 * (GAPPY - 9) + 1)
    fit = jl.curve_fit(lambda x, a, b: term(x, a) + b, x, y, nan_policy="omit", jac="reverse")
    assert_allclose(fit.params, expected)


def test_a_loop_that_would_read_a_stand_in_makes_the_fit_fail():
    def model(x, a, b):
        return a * x + b + jax.lax.scan(lambda total, v: (total + jnp.isnan(v), None), 0.0, x)[0]

    with pytest.warns(jl.ConvergenceWarning):
        assert not jl.curve_fit(model, X, Y, nan_policy="omit").success
