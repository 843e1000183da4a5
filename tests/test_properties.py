"""What must hold on any data. Shapes are fixed, so that each test compiles once."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxopt_lite as jl
from tests.referee import Referee

pytestmark = pytest.mark.filterwarnings("ignore::jaxopt_lite.ConvergenceWarning")
quick = settings(max_examples=40, derandomize=True, database=None, deadline=None)
seeds = st.integers(0, 2**32)
X = np.linspace(-4, 4, 40)


def peak(x, height, centre, width):
    return height * jnp.exp(-(((x - centre) / width) ** 2))


def sample(seed, x=X):
    """Noisy data, and a start near the truth."""
    rng = np.random.default_rng(seed)
    height, centre, width = truth = rng.uniform([1, -1, 0.8], [5, 1, 2])
    return rng.normal(height * np.exp(-(((x - centre) / width) ** 2)), 0.1), truth * rng.uniform(0.7, 1.3, 3)


def assert_same(fit, params, stderr):
    assert_allclose((np.asarray(fit.params) - params) / stderr, 0, atol=1e-5)
    assert_allclose(fit.stderr, stderr, rtol=1e-5)


@quick
@given(seeds, st.integers(-30, 30), st.integers(-30, 30), st.permutations(range(len(X))))
def test_units_and_the_order_of_rows_do_not_matter(seed, x_power, y_power, order):
    (y, p0), units = sample(seed), 10.0 ** np.array([y_power, x_power, x_power])
    fit = jl.curve_fit(peak, X, y, p0)
    other = jl.curve_fit(peak, X[order] * units[1], y[order] * units[0], p0 * units)
    assert_same(other, units * fit.params, units * fit.stderr)


@quick
@given(seeds, st.permutations(range(3)), st.lists(st.integers(-8, 8), min_size=3, max_size=3))
def test_units_and_the_order_of_parameters_do_not_matter(seed, order, powers):
    (y, p0), mixing = sample(seed), np.eye(3)[order] * 10.0 ** np.array(powers)
    fit, start = jl.curve_fit(peak, X, y, p0), np.linalg.solve(mixing, p0)
    for result in (
        jl.least_squares(lambda q: peak(X, *(mixing @ q)) - y, start),
        jl.minimize(lambda q: jnp.sum((peak(X, *(mixing @ q)) - y) ** 2), start),
    ):
        assert result.success
        assert_allclose(np.abs(mixing @ result.x), np.abs(fit.params), rtol=1e-5)  # the width's sign is arbitrary


@settings(quick, max_examples=10)
@given(seeds)
def test_a_batch_equals_its_single_fits(seed):
    ys, starts = map(np.array, zip(*(sample([seed, row]) for row in range(20)), strict=True))
    singles = [jl.curve_fit(peak, X, y, p0) for y, p0 in zip(ys, starts, strict=True)]
    fits = jl.batch(lambda y, p0: jl.curve_fit(peak, X, y, p0), ys, starts)
    assert_same(fits, np.array([fit.params for fit in singles]), np.array([fit.stderr for fit in singles]))


@settings(quick, max_examples=5)
@given(seeds)
def test_chunks_of_rows_give_the_answer_of_the_whole_jacobian(seed):
    x = np.linspace(-4, 4, 100_003)
    y, p0 = sample(seed, x)
    fit, referee = jl.curve_fit(peak, x, y, p0), Referee(lambda p: peak(x, *p) - y, 0, 0)
    jacobian, residuals = np.asarray(referee.jacobian(fit.params)), referee.residuals(fit.params)
    cov = np.linalg.inv(jacobian.T @ jacobian) * np.sum(residuals**2) / (len(x) - 3)
    assert_same(fit, fit.params - np.linalg.lstsq(jacobian, residuals)[0], np.diag(cov) ** 0.5)


def steepest(p, y, lower, upper, reach):
    """The largest cosine between the residuals and a column of J that no bound holds, from J's formula."""
    height, centre, width = p = np.asarray(p)
    u = (X - centre) / width
    columns = np.array([u**0, 2 * height * u / width, 2 * height * u**2 / width]) * np.exp(-(u**2))
    residuals = height * columns[0] - y
    cosines = columns @ residuals / np.linalg.norm(columns, axis=1) / np.linalg.norm(residuals)
    held = ((p == lower) & (cosines > 0)) | ((p == upper) & (cosines < 0))
    # A column that has vanished has no direction. Its parameter must instead lie in a well, as b does in b⁴ + 1.
    costs = np.sum((peak(X, *(p + np.stack([np.diag(reach), -np.diag(reach)])).T[..., None]) - y) ** 2, axis=2)
    well = (np.abs(columns @ residuals * p) < 1e-12) & (costs > (1 + 1e-14) * (residuals @ residuals)).all(axis=1)
    return np.max(np.abs(cosines), where=~held & ~well, initial=0)


@settings(quick, max_examples=150)
@given(seeds, st.sampled_from([0.05, 0.5, 5, 50]))
def test_bounds_hold_and_success_is_stationary_from_any_start(seed, spread):
    y, p0 = sample(seed)
    lower, start, upper = np.sort(np.random.default_rng(seed).normal(p0, spread, (3, 3)), axis=0)
    options = {"bounds": jl.Bounds(lower, upper), "history": True}
    for result in (
        jl.least_squares(lambda p: peak(X, *p) - y, start, **options),
        jl.minimize(lambda p: jnp.sum((peak(X, *p) - y) ** 2), start, **options),
    ):
        path = np.asarray(result.history.x)
        assert ((lower <= path) & (path <= upper)).all()
        assert result.success or spread > 0.5
        assert not result.success or steepest(result.x, y, lower, upper, np.abs(start) / 100) < 1e-5
