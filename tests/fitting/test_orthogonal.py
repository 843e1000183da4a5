"""`sigma_x`."""

import jax
import jax.numpy as jnp
import numpy as np
import odrpack
import pytest
from numpy.testing import assert_allclose

import jaxopt_lite as jl

RNG = np.random.default_rng(0)
TRUE_X, SIGMA_X = np.linspace(-3, 3, 60), RNG.uniform(0.02, 0.1, 60)


def bell(x, a, m, s, xp=jnp):
    return a * xp.exp(-((x - m) ** 2) / (2 * s**2))


X, Y = RNG.normal(TRUE_X, SIGMA_X), RNG.normal(bell(TRUE_X, 5, 0.2, 0.8, np), 0.1)
TIGHT = {"sstol": 1e-14, "partol": 1e-14, "diff_scheme": "central", "maxit": 500}


def test_a_peak_matches_odrpack():
    fit = jl.curve_fit(lambda x, a, m, s: bell(x, a, m, s), X, Y, sigma=0.1, sigma_x=SIGMA_X)
    theirs = odrpack.odr_fit(
        lambda x, p: bell(x, *p, np), X, Y, [4.0, 0.1, 1], weight_x=SIGMA_X**-2, weight_y=100.0, **TIGHT
    )
    assert_allclose(fit.params, theirs.beta, rtol=1e-6)
    assert_allclose(fit.stderr, theirs.sd_beta, rtol=1e-4)
    assert_allclose(fit.rss, theirs.sum_square, rtol=1e-9)


def test_two_predictors_match_odrpack():
    x = RNG.uniform(1, 3, (2, 40))
    y, x = RNG.normal(2 * x[0] ** 1.5 / x[1], 0.1), RNG.normal(x, [[0.05], [0.1]])
    fit = jl.curve_fit(lambda x, a, n: a * x[0] ** n / x[1], tuple(x), y, [1, 1], 0.1, sigma_x=(0.05, 0.1))
    weights = {"weight_x": np.array([400.0, 100.0]), "weight_y": 100.0}
    theirs = odrpack.odr_fit(lambda x, p: p[0] * x[0] ** p[1] / x[1], x, y, [1.0, 1.0], **weights, **TIGHT)
    assert_allclose([fit.params, fit.stderr], [theirs.beta, theirs.sd_beta], rtol=1e-4)


def test_a_line_is_the_principal_axis_and_a_gap_drops_its_point():
    x, y = RNG.normal([TRUE_X, 1 + 2 * TRUE_X], 0.5)
    fit = jl.curve_fit(lambda x, a, b: a + b * x, np.append(x, np.nan), np.append(y, 9), sigma_x=1, nan_policy="omit")
    run, rise = np.linalg.eigh(np.cov(x, y))[1][:, -1]
    assert_allclose(fit.params, [y.mean() - rise / run * x.mean(), rise / run], rtol=1e-7)
    assert fit.dof == 58


def test_an_exact_point_may_lie_where_the_model_is_infinitely_steep():
    x = np.linspace(0, 4, 12)
    y = np.random.default_rng(0).normal(2 * x**0.5, 0.05)
    whole, rest = (
        jl.curve_fit(lambda x, a: a * jnp.sqrt(x), x[k:], y[k:], [1], 0.05, sigma_x=x[k:] / 50) for k in (0, 1)
    )
    assert_allclose(whole.params, rest.params, rtol=1e-7)


@pytest.mark.slow
def test_the_solution_has_exact_derivatives():
    def width(x):
        return jl.curve_fit(lambda x, a, m, s: bell(x, a, m, s), x, Y, [4, 0, 1], 0.1, sigma_x=SIGMA_X, tol=1e-11)["s"]

    direction = np.random.default_rng(1).normal(size=60)
    expected = (width(X + 1e-4 * direction) - width(X - 1e-4 * direction)) / 2e-4
    assert_allclose(jax.grad(width)(X) @ direction, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma_x": -1}, "negative"),
        ({"sigma_x": [1, 2]}, r"shape \(2,\)"),
        ({"sigma": np.eye(60)}, "no covariance"),
        ({"f": lambda x, a: a * (x - x.mean())}, "mixes them"),
        ({"f": lambda x, a: a * (x - x[0])}, "mixes them"),
    ],
)
def test_what_has_no_orthogonal_distance_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jl.curve_fit(**{"f": lambda x, a: a * x, "xdata": X, "ydata": Y, "sigma_x": 0.1} | options)
