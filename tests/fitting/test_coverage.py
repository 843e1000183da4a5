"""In 1,000 simulated experiments, 95 % intervals hold the truth 93 to 97 % of the time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jl
from tests.cases import line

TRUTH = np.array([20, 0.7])


def decay(t, a, k):
    return a * jnp.exp(-k * t)


def gaussian(rng, mean):
    return rng.normal(mean, 0.5)


def with_outliers(rng, mean):
    return rng.normal(mean, np.where(rng.uniform(size=mean.shape) < 0.1, 5, 0.5))


@pytest.mark.parametrize(
    ("points", "measure", "options"),
    [
        (12, gaussian, {}),
        (12, gaussian, {"sigma": 0.5, "absolute_sigma": True}),
        (12, lambda rng, mean: rng.poisson(mean), {"noise": "poisson"}),
        (60, with_outliers, {"loss": "huber", "f_scale": 0.7}),
        (60, with_outliers, {"loss": "cauchy", "f_scale": 1.2}),
        (60, gaussian, {"loss": "huber", "f_scale": 0.1}),
    ],
    ids=["gaussian", "known sigma", "poisson", "huber", "cauchy", "noise wider than f_scale"],
)
def test_intervals_cover(points, measure, options):
    rng, t = np.random.default_rng(0), np.linspace(0, 4, points)
    means = np.tile(decay(t, *TRUTH), (1000, 1))
    fits = jax.vmap(lambda y: jl.curve_fit(decay, t, y, [15, 1], **options))(measure(rng, means))
    assert fits.success.all()

    def coverage(truth, lower, upper):
        return np.mean((lower <= truth) & (truth <= upper), axis=0)

    shares = [*coverage(TRUTH, *np.moveaxis(np.asarray(fits.conf_int()), -1, 0))]
    shares += [coverage(means, *fits.predict(t, "confidence")[1:]).mean()]
    assert 0.93 <= min(shares) <= max(shares) <= 0.97
    band = fits.predict(t, "prediction", sigma=options.get("sigma"))
    most = 0.99 if "noise" in options else 0.97  # whole counts cannot make exactly 95 %
    assert 0.94 <= coverage(measure(rng, means), *band[1:]).mean() <= most


@functools.partial(jax.jit, static_argnums=3)
def robust_lines(x, curves, f_scale, loss):
    return jax.vmap(lambda y: jl.curve_fit(line, x, y, loss=loss, f_scale=f_scale))(curves)


EVEN, SKEWED = np.linspace(-1, 1, 60), np.linspace(0, 1, 60) ** 4


@pytest.mark.parametrize(
    ("x", "noise", "loss", "f_scale"),
    [
        (EVEN, 0.02 + 0.5 * EVEN**4, "huber", 1.0),
        (EVEN, 0.02 + 0.5 * EVEN**4, "huber", 0.05),
        (EVEN, 1.05 - abs(EVEN), "huber", 0.5),
        (SKEWED, 0.1 + SKEWED, "huber", 0.7),
        (EVEN, 0.02 + 0.5 * EVEN**4, "cauchy", 0.5),
    ],
    ids=["noisy ends", "noisy ends and a small f_scale", "a noisy middle", "leverage", "cauchy"],
)
def test_robust_intervals_cover_under_unequal_noise(x, noise, loss, f_scale):
    fits = robust_lines(x, np.random.default_rng(12).normal(1 + 2 * x, noise, (4000, 60)), f_scale, loss)
    assert fits.success.all()
    lower, upper = np.asarray(fits.conf_int())[:, 1].T
    assert 0.93 <= np.mean((lower <= 2) & (upper >= 2)) <= 0.97
