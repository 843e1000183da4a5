import functools

import jax
import mpmath as mp
import numpy as np
import pandas as pd
import pytest
import scipy.special
from numpy.testing import assert_allclose

import jaxopt_lite as jl
from jaxopt_lite import shapes
from jaxopt_lite.compiler.fingerprint import fingerprint
from jaxopt_lite.compiler.graph import lift
from jaxopt_lite.compiler.interpreter import interpreter
from jaxopt_lite.compiler.passes.dependence import linear_inputs

TINY = mp.mpf("1e-20")  # for a width of 0, and the gap between equal rates


def faddeeva(x, area, centre, sigma, gamma):
    z = mp.mpc(x - centre, gamma) / (width := mp.hypot(sigma, TINY) * mp.sqrt(2))
    return area * (mp.exp(-z * z) * mp.erfc(-1j * z)).real / (width * mp.sqrt(mp.pi))


def convolution(t, height, rate, start, sigma):
    sigma = mp.hypot(sigma, TINY)
    return height * mp.exp((rate * sigma) ** 2 / 2 - rate * (t - start)) * mp.ncdf((t - start) / sigma - rate * sigma)


def black_body(wavelength, scale, temperature):
    h, c, k = mp.mpf("6.62607015e-34"), 299792458, mp.mpf("1.380649e-23")
    return scale * 2 * h * c**2 / wavelength**5 / mp.expm1(h * c / (wavelength * k * temperature))


def pixel(x, flux, x0, y0, sigma):
    """At y = 1."""
    return flux * mp.fprod(mp.ncdf((0.5 - d) / sigma) - mp.ncdf((-0.5 - d) / sigma) for d in (x - x0, 1 - y0))


def cauchy(x, area, centre, gamma):
    return area * gamma / mp.pi / ((x - centre) ** 2 + gamma**2)


# The textbook's formula, and hard points: x and then the parameters.
EXACT = {
    "gaussian": (
        lambda x, a, c, s: a * mp.npdf(x, c, s),
        [(1, 2, 1, 0.5), (5.5, 2, 1, 0.5), (1e30, 2, 1, 0.5), (2, 2, 1, 1e-30)],
    ),
    "lorentzian": (cauchy, [(1, 2, 1, 0.5), (-1e6, 2, 1, 0.5), (3, 2, 1, 0), (3e-10, 1e-9, 1e-10, 1e-10)]),
    "voigt": (
        faddeeva,
        [
            *((x, 2, 0, 1, gamma) for x in (0, 0.7, 8) for gamma in (0, 0.3)),
            *((3, 2, 0, sigma, 1) for sigma in (0, 1e-6, 0.12, 0.2)),
            (-7, 2, 0, 1, 1e-9),
            (1, 2, 0, 1, -0.2),
            (1e5, 2, 0, 1, 0.5),
            (3e-10, 1e-9, 1e-10, 1e-10, 2e-10),
        ],
    ),
    "pseudo_voigt": (
        lambda x, a, c, w, f: f * cauchy(x, a, c, w / 2) + (1 - f) * a * mp.npdf(x, c, w / mp.sqrt(8 * mp.ln2)),
        [(1.25, 2, 1, 1, 0.3), (4, 2, 1, 1, 0), (1e4, 2, 1, 1, 1)],
    ),
    "pearson7": (
        lambda x, h, c, w, m: h * (1 + (2 ** (1 / m) - 1) * (2 * (x - c) / w) ** 2) ** -m,
        [(1, 2, 1, 1, 1.5), (1e5, 2, 1, 1, 0.75), (1.5, 2, 1, 1, 1e6)],
    ),
    "fano": (
        lambda x, b, c, g, q: b * (q + (x - c) / g) ** 2 / (1 + ((x - c) / g) ** 2),
        [(1, 2, 1, 0.5, 3), (-0.5, 2, 1, 0.5, 3), (300, 2, 1, 0.5, -3), (2, 2, 1, 0.5, 0)],
    ),
    "lognormal": (
        lambda x, a, m, s: a * mp.npdf(mp.log(x / m), 0, s) / x if x > 0 else 0,
        [(-1, 2, 3, 0.5), (0, 2, 3, 0.5), (0.1, 2, 3, 0.5), (4, 2, 3, 0.5)],
    ),
    "smooth_step": (
        lambda x, h, c, s: h * mp.ncdf(x, c, mp.hypot(s, TINY)),
        [(-3, 2, 1, 0.5), (1, 2, 1, 0.5), (5, 2, 1, 0.5), (2, 2, 1, 0)],
    ),
    "logistic4": (
        lambda d, b, t, e, h: b + (t - b) / (1 + (e / d) ** h) if d else (b if h > 0 else t),
        [
            *((0, 1, 5, 1e-8, hill) for hill in (0.5, -2)),
            *((dose, 0, 5, 1e-8, 1.5) for dose in (1e-15, 1e-8, 1e-2)),
            (1e-2, 5, 0, 1e-8, 1.5),
            (1e3, 1, 5, 1e-8, 40),
        ],
    ),
    "convolved_decay": (
        convolution,
        [
            *((t, 2, rate, 1, 0.5) for t in (-3, 1, 1.5, 20) for rate in (1e-6, 2, 1e4)),
            *((t, 2, 2, 1, sigma) for t in (0, 3) for sigma in (0, 1e-9)),
            (3, 2, -1, 1, 0.5),
        ],
    ),
    "stretched_decay": (
        lambda t, h, tau, b: h * mp.exp(-((t / tau) ** b)),
        [(0, 2, 3, 0.5), (1e-9, 2, 3, 0.5), (3000, 2, 3, 0.5), (1e9, 2, 3, 8)],
    ),
    "bateman": (
        lambda t, n, e, a: n * a * (mp.exp(-e * t) - mp.exp(-(a + TINY) * t)) / (a + TINY - e) if t > 0 else 0,
        [(-1, 2, 1, 3), *((3, 2, 1, rate) for rate in (1, 1 + 1e-6, 0.84, 1.17, 0, 1e4)), (40, 2, 30, 1)],
    ),
    "planck": (black_body, [(5e-7, 2, 5800), (1e-6, 2, 300), (10, 2, 1e4), (1e-9, 2, 3)]),
    "pixel_gaussian": (pixel, [(1, 9, 1, 1, 1.25), (-9, 9, 1, 1.25, 1.25), (11, 9, 1, 0, 1.25), (1, 9, 1.25, 1, 0.05)]),
}
NAMES = list(EXACT)


def function_of(name):
    if name == "pixel_gaussian":
        return lambda x, *parameters: shapes.pixel_gaussian((x, 1), *parameters)
    return getattr(shapes, name)


@functools.cache
@mp.workdps(130)
def exact(name):
    """The points, and at each the value, the gradient and the Hessian for the parameters."""
    formula, points = EXACT[name]
    points, h = np.array(points, np.float32).astype(float), mp.mpf("1e-32")
    eye, found = np.eye(points.shape[1] - 1, dtype=int).astype(object), []
    for x, *parameters in np.vectorize(mp.mpf)(points):
        at = functools.cache(lambda *steps, x=x, p=parameters: formula(x, *(np.array(steps) * h + p)))
        slope = [(at(*u) - at(*-u)) / (2 * h) for u in eye]

        def bend(u, at=at):
            return (at(*u) - 2 * at(*0 * u) + at(*-u)) / h**2

        found.append((at(*0 * eye[0]), slope, [[(bend(u + v) - bend(u) - bend(v)) / 2 for u in eye] for v in eye]))
    return points, *(np.array(part, float) for part in zip(*found, strict=True))


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["numpy", "xla"])
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-11), (np.float32, 2e-4)])
@pytest.mark.parametrize("name", NAMES)
def test_values_and_two_derivatives_match_mpmath(name, dtype, rtol, compiles):
    def derivatives(point):
        def with_gradient(parameters):
            value, gradient = jax.value_and_grad(lambda p: function_of(name)(point[0], *p))(parameters)
            return gradient, (value, gradient)

        hessian, (value, gradient) = jax.jacfwd(with_gradient, has_aux=True)(point[1:])
        return value, gradient, hessian

    points, *wanted = exact(name)
    points, function = points.astype(dtype), jax.vmap(derivatives)
    found = (jax.jit(function) if compiles else interpreter(function, points))(points)
    # A derivative that all but vanishes is judged against the value, since terms of that size cancel in it.
    floor, units = np.abs(wanted[0]) * rtol / 10, np.maximum(np.abs(points[:, 1:]), 1).astype(float)
    floors = 0, floor[:, None] / units, floor[:, None, None] / units[:, None] / units[..., None]
    for ours, true, least in zip(found, wanted, floors, strict=True):
        assert ours.dtype == dtype
        is_right = np.abs(ours - true) <= rtol * np.abs(true) + least + 1e-35
        assert is_right.all(), (np.argwhere(~is_right), ours[~is_right], true[~is_right])


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-12), (np.float32, 2e-5)])
def test_voigt_matches_scipy_on_both_grids_and_between_them(dtype, rtol):
    x, gamma = np.arange(-12, 12, 0.013, dtype)[:, None], np.r_[0, np.geomspace(1e-12, 100, 57)].astype(dtype)
    wanted = scipy.special.voigt_profile(x.astype(float), 1, gamma.astype(float))
    assert_allclose(shapes.voigt(x, 1, 0, 1, gamma), wanted, rtol)


def test_a_decay_with_no_blur_starts_at_its_height():
    assert_allclose(shapes.convolved_decay([-1, 0, 1], 3, 2, 0, 0), [0, 3, 3 * np.exp(-2)])


def test_arguments_may_be_any_numbers_and_broadcast():
    x = pd.Series([1, 2, 4])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        peaks = shapes.lorentzian(x.to_numpy()[:, None], [2, 3], gamma=1, centre=(1.0, 4.0))
    assert_allclose(peaks * np.pi, [[2, 0.3], [1, 0.6], [0.2, 3]])
    assert_allclose(shapes.lorentzian(x, 2, 1, 1), peaks[:, 0])


@pytest.mark.parametrize("name", NAMES)
def test_amplitudes_are_seen_as_linear_and_a_model_is_traced_once(name):
    point = np.array(EXACT[name][1][0], float)
    graph, _ = lift(jax.make_jaxpr(function_of(name))(*point))
    assert linear_inputs(graph, range(1, len(point))) == ([1, 2] if name == "logistic4" else [1])
    assert fingerprint(getattr(shapes, name)) is not None


X, T = np.linspace(280, 290, 100), np.linspace(0, 2e-8, 100)
# Predictors, parameters, and the places of those that cannot be negative.
FITS = {
    "gaussian": (X, [-5, 283, 0.6], [2]),
    "lorentzian": (X, [5, 283, 0.6], [2]),
    "voigt": (X, [5, 283, 0.6, 0.3], [2]),
    "pseudo_voigt": (X, [5, 283, 1.2, 0.3], [2]),
    "pearson7": (X, [5, 283, 1.2, 2], [2]),
    "fano": (X, [5, 283, 0.6, -2], [2]),
    "lognormal": (T, [5, 4e-9, 0.5], [1, 2]),
    "smooth_step": (X, [5, 283, 0.6], [2]),
    "logistic4": (np.r_[0, np.geomspace(1e-10, 1e-5, 15)], [100, 5, 3e-8, 1.3], [2]),
    "convolved_decay": (T, [5, 3e8, 4e-9, 5e-10], [3]),
    "stretched_decay": (T, [5, 4e-9, 0.6], [1]),
    "bateman": (T, [5, 1e8, 7e8], []),
    "planck": (np.linspace(0, 4e-6, 100), [1e-9, 3000], [1]),
    "pixel_gaussian": (np.mgrid[:9, :9], [500, 3.3, 4.6, 1.2], [3]),
}


@pytest.mark.parametrize("name", NAMES)
def test_nan_or_a_negative_width_gives_nan(name):
    (x, parameters, widths), shape = FITS[name], getattr(shapes, name)
    eye = np.eye(len(parameters))
    rows = np.vstack([np.where(eye, np.nan, 1), 1 - 2 * eye[widths]]) * parameters
    arguments = x[..., -1:], *rows.T[..., None, None]
    assert np.isnan(interpreter(shape, *arguments)(*arguments)).all()


@pytest.mark.parametrize("name", [n if n == "logistic4" else pytest.param(n, marks=pytest.mark.slow) for n in NAMES])
def test_a_fit_needs_no_start(name):
    (x, true, _), shape = FITS[name], getattr(shapes, name)
    clean = np.asarray(shape(x, *true))
    fit = jl.curve_fit(shape, x, np.random.default_rng(0).normal(clean, 0.003 * np.abs(clean).max()))
    assert fit.success
    assert_allclose(fit.params, true, rtol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("widths", [(0.5, 0.3), (0.5, 0), (0, 0.5)], ids=["mixed", "Gaussian", "Lorentzian"])
def test_a_voigt_fit_from_rough_starts_succeeds_with_no_negative_width_to_speak_of(widths):
    random, clean = np.random.default_rng(0), np.asarray(shapes.voigt(X, 5, 285, *widths))
    for _ in range(20):
        start = [5, 285 + random.normal(0, 0.5), *random.lognormal(0, 0.7, 2)]
        fit = jl.curve_fit(shapes.voigt, X, random.normal(clean, 0.03), start, starts=0)
        assert fit.success
        assert fit["sigma"] > -0.01
        assert fit["gamma"] > -4 * fit.stderr[3]
