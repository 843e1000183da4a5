"""Models that are easy to get wrong, as plain functions `shape(x, parameter, ...)` whose arguments all broadcast.

They keep their digits in the tails, in float32 too, and so do their first two derivatives. A negative width gives
NaN, which keeps a fit from crossing to one.
"""

import functools
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lite.compiler.settings import Function, standard_modes

_FAR = 40  # standard deviations, at which a Gaussian has underflowed
_ROOT_2, _ROOT_2PI = math.sqrt(2), math.sqrt(2 * math.pi)
_PLANCK, _LIGHT, _BOLTZMANN = 6.62607015e-34, 299792458.0, 1.380649e-23

# Two things shape the formulas. A branch that `where` drops gets harmless operands, since 0 · ∞ would spoil the
# derivatives. And the search for a start sizes a parameter by the first sum, `exp` or `log` that it meets, so that
# comes before any comparison with a limit.


def _shape(formula: Function) -> Function:
    """Lets a formula on JAX arrays of one floating type take any numbers."""

    @jax.jit
    @standard_modes
    @functools.wraps(formula)
    def compiled(*args: jax.Array, **named: jax.Array) -> jax.Array:
        dtype = jnp.result_type(float, *args, *named.values())
        args, named = jax.tree.map(lambda array: array.astype(dtype), (args, named))
        return formula(*args, **named)

    # This reads only what has a fingerprint, so that a model made of shapes is not traced again for each fit.
    @functools.wraps(compiled, updated=())
    def shape(*args: Any, **named: Any) -> jax.Array:
        return compiled(*map(jnp.asarray, args), **{name: jnp.asarray(value) for name, value in named.items()})

    return cast(Function, shape)


@_shape
def gaussian(x: Any, area: Any, centre: Any, sigma: Any) -> jax.Array:
    """`area · exp(−z²/2) / (sigma √(2π))`, with `z = (x − centre) / sigma`. Its FWHM is 2.3548 `sigma`."""
    z, sigma = _in_widths(x - centre, sigma)
    return area * (jnp.exp(-(z**2) / 2) / (_ROOT_2PI * sigma))


@_shape
def lorentzian(x: Any, area: Any, centre: Any, gamma: Any) -> jax.Array:
    """`area · gamma / (π ((x − centre)² + gamma²))`. Its FWHM is 2 `gamma`."""
    unit, offset, gamma = _near_one(x - centre, _width(gamma))
    return area * (gamma / (offset**2 + gamma**2) / (math.pi * unit))


@_shape
def voigt(x: Any, area: Any, centre: Any, sigma: Any, gamma: Any) -> jax.Array:
    """A `gaussian` convolved with a `lorentzian`. Either width may be 0.

    It is `area · Re w(z) / (sigma √(2π))`, with Faddeeva's function `w` and `z = (x − centre + i gamma) / (sigma √2)`.
    It goes on smoothly below `gamma` = 0, and a little below `sigma` = 0, so that a pure line's fit can end there.
    """
    # JAX's `wofz` loses the Gaussian's tail, and its derivatives cancel far from the centre. The convolution by the
    # trapezoidal rule is a sum of positive Lorentzians, and exact to rounding once the pole's residue is added.
    offset = x - centre
    unit, along, across, spread = _near_one(offset, gamma, sigma)
    width = _ROOT_2 * jnp.where(spread / jnp.abs(across) < -1e-4, sigma, jnp.abs(sigma))
    (imag, _), (real, width) = _in_widths(gamma, width), _in_widths(offset, width)
    step, whole, half = _trapezoid(x.dtype)
    # Of two grids, the one with no node within a quarter of a step of the pole.
    place = jnp.floor(2 / step * lax.stop_gradient(real) + 0.5)
    is_odd = (place - 2 * jnp.floor(place / 2))[..., None]
    squares, weights = (own + is_odd * change for own, change in zip(half, whole - half, strict=True))
    shifts, distance = (2 * spread**2)[..., None] * squares, (along**2 + across**2)[..., None]
    pairs = (distance + shifts) / ((distance - shifts) ** 2 + (4 * across**2)[..., None] * shifts)
    wings = across * jnp.sum(weights * pairs, axis=-1) / (math.pi * unit)

    turn, fade = math.pi * (2 / step * real - place), jnp.exp(-2 * math.pi / step * imag)
    phase = 2 * real * imag
    wave = (jnp.cos(turn - phase) + fade * jnp.cos(phase)) / (1 + fade * (2 * jnp.cos(turn) + fade))
    return area * (wings + _residue(real, imag, step) * wave / (math.sqrt(math.pi) * width))


@_shape
def pseudo_voigt(x: Any, area: Any, centre: Any, fwhm: Any, fraction: Any) -> jax.Array:
    """A `lorentzian` with this `fraction` of the area, and a `gaussian` with the rest. Both have the same `fwhm`."""
    bell = gaussian(x, 1, centre, fwhm / math.sqrt(8 * math.log(2)))
    return area * (fraction * lorentzian(x, 1, centre, fwhm / 2) + (1 - fraction) * bell)


@_shape
def pearson7(x: Any, height: Any, centre: Any, fwhm: Any, exponent: Any) -> jax.Array:
    """Pearson VII, or Moffat's profile: `height · (1 + (2^(1/m) − 1) z²)^−m`, with `z = 2 (x − centre) / fwhm`.

    The `exponent` m is 1 for a Lorentzian, and grows without end towards a Gaussian.
    """
    square = (2 * (x - centre) / _width(fwhm)) ** 2
    return height * jnp.exp(-exponent * jnp.log1p(jnp.expm1(math.log(2) / exponent) * square))


@_shape
def fano(x: Any, background: Any, centre: Any, gamma: Any, q: Any) -> jax.Array:
    """`background · (q + z)² / (1 + z²)`, with `z = (x − centre) / gamma`. So `gamma` is half the resonance's width."""
    _, offset, gamma = _near_one(x - centre, _width(gamma))
    return background * ((q * gamma + offset) ** 2 / (offset**2 + gamma**2))


@_shape
def lognormal(x: Any, area: Any, median: Any, sigma: Any) -> jax.Array:
    """`area · exp(−z²/2) / (x sigma √(2π))`, with `z = ln(x / median) / sigma`, and 0 for `x` ≤ 0."""
    log, is_zero = _log_ratio(jnp.maximum(x, 0), median)
    return area * jnp.where(is_zero, 0, gaussian(log, 1, 0, sigma) / jnp.where(is_zero, 1, x))


@_shape
def smooth_step(x: Any, height: Any, centre: Any, sigma: Any) -> jax.Array:
    """An edge from 0 to `height` under a Gaussian blur: `height · erfc((centre − x) / (sigma √2)) / 2`."""
    return height * _normal_tail(centre - x, sigma)


@_shape
def logistic4(dose: Any, bottom: Any, top: Any, ec50: Any, hill: Any) -> jax.Array:
    """The four-parameter logistic, `bottom + (top − bottom) / (1 + (ec50 / dose)^hill)`.

    `dose` is not a logarithm, and may be 0. The response there is `bottom` if `hill` is positive.
    """
    log, is_zero = _log_ratio(dose, ec50)
    logit = hill * jnp.where(is_zero, -1, log)
    odds = jnp.where(is_zero & (hill != 0), 0, jnp.exp(-jnp.abs(logit)))
    rest = (top - bottom) * (odds / (1 + odds))  # from the nearer plateau, which keeps its digits
    return jnp.where(logit >= 0, top - rest, bottom + rest)


@_shape
def convolved_decay(t: Any, height: Any, rate: Any, start: Any, sigma: Any) -> jax.Array:
    """`height · exp(−rate (t − start))` from `start` on, convolved with a Gaussian of unit area. `sigma` may be 0.

    It is `height · exp(s²/2 − s z) · erfc((s − z) / √2) / 2`, with `z = (t − start) / sigma` and `s = rate · sigma`.
    """
    delay = t - start
    z, blur = _in_widths(delay, sigma)[0], rate * sigma
    lead = (blur - z) / _ROOT_2
    edge, is_early = jnp.exp(-(z**2) / 2) * _erfcx(jnp.abs(lead)) / 2, lead >= 0
    decay = jnp.exp(jnp.where(is_early, 0, blur**2 / 2 - rate * delay))
    return height * jnp.where(is_early, edge, decay - edge)


@_shape
def stretched_decay(t: Any, height: Any, lifetime: Any, beta: Any) -> jax.Array:
    """Kohlrausch's stretched exponential, `height · exp(−(t / lifetime)^beta)`, for `t` ≥ 0 and `beta` > 0."""
    log, is_zero = _log_ratio(t, lifetime)
    power = jnp.exp(jnp.minimum(beta * log, 2 * math.log(_FAR)))
    return height * jnp.exp(-jnp.where(is_zero, 0, power))


@_shape
def bateman(t: Any, amount: Any, elimination: Any, absorption: Any) -> jax.Array:
    """B in A → B → C: `amount · a (exp(−e t) − exp(−a t)) / (a − e)`, and 0 for `t` < 0. The rates may be equal.

    `a` is the rate of `absorption` and `e` that of `elimination`. For a drug, `amount` is F · dose / volume.
    """
    t = jnp.where(t < 0, 0, t)
    gap = absorption - elimination
    decay = jnp.exp(-t * jnp.where(gap >= 0, elimination, absorption))
    return amount * (absorption * t * _mean_decay(t * jnp.abs(gap)) * decay)


@_shape
def planck(wavelength: Any, scale: Any, temperature: Any) -> jax.Array:
    """`scale · 2hc² / (λ⁵ (exp(hc / λkT) − 1))`: a black body's radiance in W / (m² sr m), from metres and kelvins."""
    second = _PLANCK * _LIGHT / _BOLTZMANN
    # The photon's energy over kT. The fifth power of a wavelength would underflow in float32.
    energy = _in_widths(second, wavelength * temperature, far=_FAR**2)[0]
    size = (2 * _PLANCK * _LIGHT**2 / second**5) ** 0.2 * temperature
    return scale * (size * (size * energy * jnp.exp(-energy / 4)) ** 4 / _mean_decay(energy))


def pixel_gaussian(xy: Any, flux: Any, x0: Any, y0: Any, sigma: Any) -> jax.Array:
    """The part of a round Gaussian's `flux` that falls on each pixel, a square of side 1.

    `xy` holds the pixels' centres: a pair `(x, y)`, or an array whose first axis has those two.
    """
    x, y = xy
    return _pixel_gaussian(x, y, flux, x0, y0, sigma)


@_shape
def _pixel_gaussian(x: Any, y: Any, flux: Any, x0: Any, y0: Any, sigma: Any) -> jax.Array:
    def share(distance: jax.Array) -> jax.Array:
        return _normal_tail(distance - 0.5, sigma) - _normal_tail(distance + 0.5, sigma)

    return flux * (share(jnp.abs(x - x0)) * share(jnp.abs(y - y0)))


def _width(width: jax.Array) -> jax.Array:
    """A solver steps back from NaN. With `abs` here, up to a third of fits from rough starts end below 0."""
    return jnp.where(width < 0, jnp.nan, width)


def _in_widths(offset: Any, width: jax.Array, far: float = _FAR) -> tuple[jax.Array, jax.Array]:
    """`offset / width` clipped to ±`far`, and `width` with 1 in its place where that clips. It may be 0."""
    width = _width(width)
    is_far = (jnp.log1p(jnp.abs(offset / width)) > math.log1p(far)) | ((width == 0) & (offset == 0))
    width = jnp.where(is_far, 1, width)
    return jnp.where(is_far, jnp.where(offset < 0, -far, far), offset / width), width


def _near_one(*lengths: jax.Array) -> tuple[jax.Array, ...]:
    """A unit, and the lengths in that unit, so that their powers cannot overflow. The result must not depend on it."""
    unit = lax.stop_gradient(functools.reduce(jnp.add, map(jnp.abs, lengths)))
    return unit, *(length / unit for length in lengths)


def _log_ratio(x: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`log(x / scale)` with 0 in the place of −∞, and where that is."""
    is_zero = jnp.log(x / scale) == -jnp.inf
    top, bottom = (jnp.where(is_zero, 1, side) for side in (x, scale))
    return jnp.log(top / bottom), is_zero


def _normal_tail(offset: jax.Array, sigma: jax.Array) -> jax.Array:
    return lax.erfc(_in_widths(offset, sigma)[0] / _ROOT_2) / 2


def _mean_decay(x: jax.Array) -> jax.Array:
    """`(1 − exp(−x)) / x` for x ≥ 0. Its derivatives cancel near 0 even with `expm1`, so a series serves there."""
    is_small = x < 0.5
    small, large = jnp.where(is_small, x, 0) / 2, jnp.where(is_small, 1, x)
    square, sinhc = small**2, jnp.ones_like(x)
    for n in range(12, 0, -2):
        sinhc = 1 + sinhc * square * (1 / (n * (n + 1)))
    return jnp.where(is_small, jnp.exp(-small) * sinhc, (1 - jnp.exp(-large)) / large)


def _trapezoid(dtype: Any) -> tuple[float, np.ndarray, np.ndarray]:
    """The rule for an even function against `exp(−t²) / √π`, whose error is about `exp(−π² / step²)`.

    Gives the step, and then the squared nodes and the weights at whole steps and at half steps.
    """
    step, count = (0.5, 13) if dtype == np.float64 else (0.7, 7)
    squares = ((np.arange(count) + np.array([[0], [0.5]])) * step) ** 2
    weights = np.where(squares > 0, 2, 1) * step / math.sqrt(math.pi) * np.exp(-squares)
    whole, half = np.stack([squares, weights], axis=1).astype(dtype)
    return step, whole, half


def _residue(real: Any, imag: jax.Array, step: float) -> jax.Array:
    """The size of what that rule misses of `w(real + i imag)`, for the pole. Beyond π / step, nothing."""
    return 2 * jnp.exp(jnp.where(imag < math.pi / step, imag * (imag - 2 * math.pi / step) - real**2, -(_FAR**2)))


def _erfcx(x: jax.Array) -> jax.Array:
    """`exp(x²) erfc(x)` for x ≥ 0, which is `w(ix)`. The derivatives of JAX's own cancel for large x."""
    step, _, (squares, weights) = _trapezoid(x.dtype)
    unit, along, one = _near_one(x, jnp.ones((), x.dtype))
    wings = along / unit * jnp.sum(weights / ((along**2)[..., None] + (one**2)[..., None] * squares), axis=-1)
    return wings / math.sqrt(math.pi) + _residue(0, x, step) / (1 + jnp.exp(-2 * math.pi / step * x))
