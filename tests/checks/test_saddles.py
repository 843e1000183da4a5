"""A solver that finds itself on a saddle leaves it."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import jaxopt_lite as jl
from tests.cases import peak

X = np.linspace(0, 10, 100)


def two_peaks(x, a, m, s, b, n, t):
    return peak(x, a, m, s) + peak(x, b, n, t)


def test_two_peaks_from_ones_do_not_stay_identical():
    clean = np.asarray(two_peaks(X, 7, 2.5, 0.5, 5, 4.5, 0.5))
    fits = [jl.curve_fit(two_peaks, X, clean + np.random.default_rng(k).normal(0, 0.05, 100)) for k in range(30)]
    assert_allclose(fits[0].rss, 0.2095, atol=5e-5)
    assert_allclose([sorted([fit["m"], fit["n"]]) for fit in fits], [[2.5, 4.5]] * 30, atol=0.02)


def test_a_peak_between_two_others_though_the_jacobian_has_full_rank():
    def fit(y, start):
        return jl.curve_fit(lambda x, a, m: peak(x, a, m, 1), X - 5, y, start)

    y = np.asarray(two_peaks(X - 5, 1, -2.5, 1, 1, 2.5, 1))
    basis = np.asarray(peak(X - 5, 1, 0, 1))
    for height in 1.0, basis @ y / (basis @ basis):  # on the line of symmetry, and on the saddle itself
        assert_allclose(abs(fit(y, [height, 0]).params), [1, 2.5], atol=0.05)
    assert_allclose(abs(jax.vmap(fit, (0, None))(np.stack([y] * 16), np.array([1.0, 0]))["m"]), 2.5, atol=0.05)


def test_a_robust_location_between_two_clusters():
    y = np.array([-5, -5.1, -4.9, 5, 5.1, 4.9])
    assert_allclose(abs(jl.least_squares(lambda m: m - y, 0, loss="cauchy").x), 4.9, atol=0.01)


def test_factors_from_zero():
    def residuals(p, table):
        return jnp.outer(p[:3], p[3:]) - table

    for table in np.random.default_rng(0).normal(size=(10, 3, 3)):
        result = jl.least_squares(residuals, np.zeros(6), (table,))
        assert_allclose(2 * result.cost, np.sum(np.linalg.svd(table)[1][1:] ** 2), rtol=1e-9)
