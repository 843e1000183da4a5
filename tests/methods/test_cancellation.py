"""Rounding in huge terms that cancel must not pass for a solution, nor a solution for that."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jl
from tests.referee import Referee

pytestmark = pytest.mark.filterwarnings("ignore::jaxopt_lite.ConvergenceWarning")

T = np.linspace(0.2, 10, 30)
NOISE = np.random.default_rng(0).normal(size=30)
Y = 3 * np.exp(-2 * T) + np.exp(-0.2 * T) + 0.1 * NOISE
LEFT, RIGHT = np.random.default_rng(0).integers(0, 5, (2, 30))


def by_minimize(residuals, start, **options):
    return jl.minimize(lambda p: jnp.sum(residuals(p) ** 2), start, **options)


both = pytest.mark.parametrize("solve", [jl.least_squares, by_minimize])


def decays(p, t):
    return p[0] * jnp.exp(-p[1] * t) + p[2] * jnp.exp(-p[3] * t)


@both
@pytest.mark.parametrize(
    ("residuals", "extra"),
    [
        (lambda p: decays(p, T) - Y, []),
        (lambda p: decays(p, T / 2 + 5) - Y, []),
        (lambda p: decays(p, T) + p[4] - Y - 100, [90]),
    ],
    ids=["some rows huge", "all rows huge", "on an offset"],
)
def test_no_success_in_rounding_noise(solve, residuals, extra):
    rng, referee = np.random.default_rng(1), Referee(residuals, 0, 0)
    for height, rate, gap in rng.uniform([0.3, -7, -9], [3, -2, -3], (30, 3)):
        result = solve(residuals, [-height, rate, height, rate * (1 + 10**gap), *extra])
        assert not result.success or referee.is_local_minimum(result.x)


@both
def test_no_success_in_rounding_noise_where_a_bound_excludes_zero(solve):
    def residuals(p):
        return decays(p, T / 2 + 5) - Y

    bounds, referee = jl.Bounds([-np.inf, -np.inf, 1e-3, -np.inf], np.inf), Referee(residuals, 0, 0)
    for height, rate, gap in np.random.default_rng(1).uniform([0.3, -7, -9], [3, -4, -3], (30, 3)):
        result = solve(residuals, [-height, rate, height, rate * (1 + 10**gap)], bounds=bounds)
        assert not result.success or referee.is_local_minimum(result.x)


@both
def test_terms_that_cancel_in_a_corner_of_the_bounds_are_a_success(solve):
    for start in [0.1, 0.3], [0.11, 0.3], [1.1, 2.3]:
        assert solve(lambda p: 3 * p[0] - p[1], start, bounds=jl.Bounds([0.1, 0.3], np.inf)).success, start


@both
def test_no_success_on_the_way_to_a_straight_line(solve):
    def residuals(p):
        return decays([p[0], 1 / p[1], p[2], 1 / p[3]], T - T[0]) - Y

    referee = Referee(residuals, 0, 0)
    for height, rate, gap in np.random.default_rng(1).uniform([0.3, -3, -8], [3, -1, -2], (30, 3)):
        result = solve(residuals, [-height, 1 / rate, height, (1 - 10**gap) / rate])
        assert not result.success or referee.is_local_minimum(result.x)


@both
@pytest.mark.parametrize(
    ("residuals", "start"),
    [
        (lambda p, s: p[0] * p[1] * jnp.exp(-((T - p[2]) ** 2)) - 3 * np.exp(-((T - 4) ** 2)) - s * NOISE, [1, 2, 4.2]),
        (lambda p, s: p[LEFT] - p[RIGHT] - (LEFT - RIGHT) / 7 - s * NOISE, np.full(5, 1e6)),
        (lambda p, s: jnp.stack([p[0] - 3 * p[1], p[2] - 0.1, s]), [1.1, 2.3, 1]),
    ],
    ids=["redundant peak", "differences alone", "zero is a solution too"],
)
def test_singular_fits_to_nearly_exact_data_are_successes(solve, residuals, start):
    for size in 0.0, 1e-14, 1e-12, 1e-10, 1e-7, 1e-3:
        assert solve(lambda p, size=size: residuals(p, size), start).success, size
