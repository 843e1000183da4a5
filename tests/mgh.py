"""The 35 problems of Moré, Garbow and Hillstrom, "Testing unconstrained optimization software" (1981).

Each is written from its published formula, with the published start and least sum of squares.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.numpy import cos, exp, hstack, sin


class Problem(NamedTuple):
    residuals: Callable
    start: np.ndarray
    least: float

    def starts(self):
        """1, 10 and 100 times the standard start. A start of zeros becomes tens and hundreds, as in the paper."""
        base = self.start if self.start.any() else np.ones_like(self.start)
        return [self.start, 10 * base, 100 * base]


PROBLEMS = {}


def problem(start, least=0.0):
    def register(residuals):
        PROBLEMS[residuals.__name__] = Problem(residuals, np.array(start, float), least)
        return residuals

    return register


def upto(n):
    return np.arange(1.0, n + 1)


def numbers(text):
    return np.array(text.split(), float)


@problem([-1.2, 1])
def rosenbrock(x):
    return hstack([10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]])


@problem([0.5, -2])
def freudenstein_roth(x):
    a, b = x
    return hstack([a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b])


@problem([0, 1])
def powell_badly_scaled(x):
    return hstack([1e4 * x[0] * x[1] - 1, exp(-x[0]) + exp(-x[1]) - 1.0001])


@problem([1, 1])
def brown_badly_scaled(x):
    return hstack([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


@problem([1, 1])
def beale(x):
    return np.array([1.5, 2.25, 2.625]) - x[0] * (1 - hstack([x[1], x[1] ** 2, x[1] ** 3]))


@problem([0.3, 0.4], 124.362)
def jennrich_sampson(x):
    i = upto(10)
    return 2 + 2 * i - exp(i * x[0]) - exp(i * x[1])


@problem([-1, 0, 0])
def helical_valley(x):
    turn = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + jnp.where(x[0] < 0, 0.5, 0)
    return hstack([10 * (x[2] - 10 * turn), 10 * (jnp.sqrt(x[0] ** 2 + x[1] ** 2) - 1), x[2]])


@problem([1, 1, 1], 8.21487e-3)
def bard(x):
    y, u = numbers(".14 .18 .22 .25 .29 .32 .35 .39 .37 .58 .73 .96 1.34 2.10 4.39"), upto(15)
    return y - x[0] - u / ((16 - u) * x[1] + np.minimum(u, 16 - u) * x[2])


@problem([0.4, 1, 0], 1.12793e-8)
def gaussian(x):
    half = numbers(".0009 .0044 .0175 .0540 .1295 .2420 .3521")
    return x[0] * exp(-x[1] * ((8 - upto(15)) / 2 - x[2]) ** 2 / 2) - np.r_[half, 0.3989, half[::-1]]


@problem([0.02, 4000, 250], 87.9458)
def meyer(x):
    y = numbers("34780 28610 23650 19630 16370 13720 11540 9744 8261 7030 6005 5147 4427 3820 3307 2872")
    return x[0] * exp(x[1] / (45 + 5 * upto(16) + x[2])) - y


@problem([5, 2.5, 0.15])
def gulf(x):
    t = upto(99) / 100
    return exp(-(jnp.abs(25 + (-50 * np.log(t)) ** (2 / 3) - x[1]) ** x[2]) / x[0]) - t


@problem([0, 10, 20])
def box_three_dimensional(x):
    t = upto(10) / 10
    return exp(-t * x[0]) - exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


@problem([3, -1, 0, 1])
def powell_singular(x):
    a, b, c, d = x.reshape(-1, 4).T
    return hstack([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


@problem([-3, -1, -3, -1])
def wood(x):
    a, b, c, d = x
    return hstack([10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


@problem([0.25, 0.39, 0.415, 0.39], 3.07505e-4)
def kowalik_osborne(x):
    y = numbers(".1957 .1947 .1735 .1600 .0844 .0627 .0456 .0342 .0323 .0235 .0246")
    u = numbers("4 2 1 .5 .25 .167 .125 .1 .0833 .0714 .0625")
    return y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])


@problem([25, 5, -5, -1], 85822.2)
def brown_dennis(x):
    t = upto(20) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


@problem([0.5, 1.5, -1, 0.01, 0.02], 5.46489e-5)
def osborne_1(x):
    y = numbers(
        """.844 .908 .932 .936 .925 .908 .881 .850 .818 .784 .751 .718 .685 .658 .628 .603 .580 .558 .538 .522 .506
        .490 .478 .467 .457 .448 .438 .431 .424 .420 .414 .411 .406"""
    )
    t = 10.0 * np.arange(33)
    return y - x[0] - x[1] * exp(-t * x[3]) - x[2] * exp(-t * x[4])


@problem([1, 2, 1, 1, 1, 1])
def biggs(x):
    t = upto(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return x[2] * exp(-t * x[0]) - x[3] * exp(-t * x[1]) + x[5] * exp(-t * x[4]) - y


@problem([1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], 4.01377e-2)
def osborne_2(x):
    y = numbers(
        """1.366 1.191 1.112 1.013 .991 .885 .831 .847 .786 .725 .746 .679 .608 .655 .616 .606 .602 .626 .651 .724 .649
        .649 .694 .644 .624 .661 .612 .558 .533 .495 .500 .423 .395 .375 .372 .391 .396 .405 .428 .429 .523 .562 .607
        .653 .672 .708 .633 .668 .645 .632 .591 .559 .597 .625 .739 .710 .729 .720 .636 .581 .428 .292 .162 .098 .054"""
    )
    t = np.arange(65) / 10
    return y - x[0] * exp(-t * x[4]) - sum(x[k] * exp(-((t - x[7 + k]) ** 2) * x[4 + k]) for k in (1, 2, 3))


@problem(np.zeros(9), 1.39976e-6)
def watson(x):
    powers = (upto(29)[:, None] / 29) ** np.arange(9)
    return hstack([powers[:, :-1] @ (upto(8) * x[1:]) - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1])


@problem([-1.2, 1] * 5)
def extended_rosenbrock(x):
    return rosenbrock(x)


@problem([3, -1, 0, 1] * 3)
def extended_powell_singular(x):
    return powell_singular(x)


@problem(upto(10), 7.08765e-5)
def penalty_1(x):
    return hstack([1e-5**0.5 * (x - 1), x @ x - 0.25])


@problem([0.5] * 10, 2.93660e-4)
def penalty_2(x):
    e, y = exp(x / 10), np.exp(upto(10) / 10)
    small = hstack([e[1:] + e[:-1] - y[1:] - y[:-1], e[1:] - np.exp(-0.1)])
    return hstack([x[0] - 0.2, 1e-5**0.5 * small, upto(10)[::-1] @ x**2 - 1])


@problem(1 - upto(10) / 10)
def variably_dimensioned(x):
    total = upto(10) @ (x - 1)
    return hstack([x - 1, total, total**2])


@problem([0.1] * 10)
def trigonometric(x):
    return 10 - jnp.sum(cos(x)) + upto(10) * (1 - cos(x)) - sin(x)


@problem([0.5] * 10)
def brown_almost_linear(x):
    return hstack([x[:-1] + jnp.sum(x) - 11, jnp.prod(x) - 1])


GRID = upto(10) / 11


@problem(GRID * (GRID - 1))
def boundary_value(x):
    padded = jnp.pad(x, 1)
    return 2 * x - padded[:-2] - padded[2:] + (x + GRID + 1) ** 3 / (2 * 11**2)


@problem(GRID * (GRID - 1))
def integral_equation(x):
    kernel = np.minimum.outer(GRID, GRID) * (1 - np.maximum.outer(GRID, GRID))
    return x + kernel @ (x + GRID + 1) ** 3 / (2 * 11)


@problem([-1] * 10)
def broyden_tridiagonal(x):
    padded = jnp.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


@problem([-1] * 10)
def broyden_banded(x):
    band = np.tri(10, k=1) - np.tri(10, k=-6) - np.eye(10)
    return x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x))


@problem([1] * 10, 10)
def linear_full_rank(x):
    return jnp.pad(x, (0, 10)) - jnp.sum(x) / 10 - 1


@problem([1] * 10, 20 * 19 / (2 * 41))
def linear_rank_1(x):
    return upto(20) * (upto(10) @ x) - 1


@problem([1] * 10, (20**2 + 3 * 20 - 6) / (2 * 37))
def linear_rank_1_with_zeros(x):
    return np.r_[0, upto(18), 0] * (upto(10)[1:-1] @ x[1:-1]) - 1


@problem(upto(9) / 10)
def chebyquad(x):
    polynomials = [jnp.ones_like(x), 2 * x - 1]
    for _ in range(8):
        polynomials.append(2 * polynomials[1] * polynomials[-1] - polynomials[-2])
    integrals = np.array([0 if i % 2 else -1 / (i**2 - 1) for i in range(1, 10)])
    return jnp.mean(jnp.stack(polynomials[1:]), axis=1) - integrals
