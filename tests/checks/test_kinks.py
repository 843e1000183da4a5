"""Minima at which the cost has no gradient, and costs that are noisy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxopt_lite as jl


def test_least_absolute_deviations_of_one_slope_is_a_weighted_median():
    for x, y in np.random.default_rng(0).normal(size=(20, 2, 30)):
        lowest = min(y / x, key=lambda s: np.sum(abs(s * x - y)))
        assert_allclose(jl.minimize(lambda s, x, y: jnp.sum(abs(s * x - y)), 1, (x, y)).x, lowest, rtol=1e-8)


def test_least_absolute_deviations_agree_with_a_linear_program():
    def cost(w, features, y):
        return jnp.sum(abs(features @ w - y))

    for table in np.random.default_rng(0).normal(size=(10, 40, 6)):
        features, y = table[:, :5], table[:, 5]
        dual = scipy.optimize.linprog(-y, A_eq=features.T, b_eq=np.zeros(5), bounds=(-1, 1))
        assert_allclose(jl.minimize(cost, np.zeros(5), (features, y)).cost, -dual.fun, rtol=1e-9)


def test_a_lasso_with_orthonormal_features_shrinks_each_coefficient():
    rng = np.random.default_rng(0)
    features, y = np.linalg.qr(rng.normal(size=(30, 6)))[0], rng.normal(size=30)
    result = jl.minimize(lambda w: jnp.sum((features @ w - y) ** 2) / 2 + 0.7 * jnp.sum(abs(w)), np.ones(6))
    plain = features.T @ y
    assert 0 < np.sum(abs(plain) < 0.7) < 6
    assert_allclose(result.x, np.sign(plain) * np.maximum(abs(plain) - 0.7, 0), atol=1e-6)


def test_an_oblique_kink_in_residuals():
    result = jl.least_squares(lambda p: (10 * jnp.abs(p[0] - p[1]) + 1, p[0] + p[1] - 2), [1.5, 2.0])
    assert_allclose(result.x, 1, atol=1e-6)


def test_a_solution_on_a_kink_has_no_derivative():
    def solve(c):
        return jl.minimize(lambda x: abs(x - c) + x**2 / 10, 0.0).x

    assert_allclose(jax.value_and_grad(solve)(1.0), [1, np.nan], rtol=1e-9)


@pytest.mark.parametrize(("points", "noise"), [(11, 0.01), (11, 1e-4), (11, 0.3)])
def test_a_phase_that_rounding_makes_a_staircase(points, noise):
    t = 1.7e9 + np.linspace(0, 10, points)
    y = 3 * np.sin(2 * t + 0.5) + np.random.default_rng(0).normal(0, noise, points)
    fit = jl.curve_fit(lambda t, a, p: a * jnp.sin(2 * t + p), t, y)
    (cos, sin), (rss,), *_ = np.linalg.lstsq(np.c_[np.sin(2 * t), np.cos(2 * t)], y)
    assert_allclose(fit.params, [np.hypot(cos, sin), np.arctan2(sin, cos)], atol=2e-6)  # four stairs
    assert_allclose(fit.stderr[0], np.sqrt(2 * rss / (points - 2) / points), rtol=0.1)


def test_a_model_that_rounds_to_float32_inside():
    t = np.linspace(0, 4, 50)
    y = np.random.default_rng(0).normal(3 * np.exp(-0.8 * t), 0.05)
    rough = jl.curve_fit(lambda t, a, k: a * jnp.exp((-k * t).astype(np.float32)).astype(float), t, y)
    exact = jl.curve_fit(lambda t, a, k: a * jnp.exp(-k * t), t, y)
    assert_allclose((rough.params - exact.params) / exact.stderr, 0, atol=0.01)
