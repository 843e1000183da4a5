"""Families of random problems, for `bench.verdicts`. All problems of a family have the same shapes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

ROWS = 40
GRID = np.linspace(0, 1, ROWS)
ORDINARY, SYMMETRIC, REDUNDANT, FREE = "ordinary fits", "symmetric starts", "redundant parameters", "free scales"
NO_MINIMUM, KINKS = "no minimum", "kinks"


class Family(NamedTuple):
    kind: str
    function: Callable[..., Any]  # of the parameters and the data
    draw: Callable[[Generator], tuple[Any, ...]]  # a start, then the data
    is_squares: bool = True  # whether the function gives residuals, and not a cost
    redundant: int = 0  # directions that never change the cost


def _scale(rng: Generator, decades: float) -> float:
    return 10 ** rng.uniform(-decades, decades)


def _curve(kind: str, model: Any, low: list[float], high: list[float], start: Any = None, redundant: int = 0) -> Family:
    """A fit with noise from none to a fifth of the signal, in random units, from a start that may be poor."""

    def draw(rng: Generator) -> tuple[Any, ...]:
        truth = rng.uniform(low, high)
        x = 10 * (GRID if start else np.sort(rng.uniform(0.01, 1, ROWS)))
        y = np.asarray(model(np, x, *truth))
        y = y + np.std(y) * rng.choice([0, 1e-4, 1e-2, 0.05, 0.2]) * rng.normal(size=ROWS) * (
            kind != SYMMETRIC or rng.integers(2)
        )
        guess = start(rng, truth) if start else truth * rng.choice([1.2, 2, 5]) ** rng.uniform(-1, 1, len(truth))
        units = 10 ** rng.uniform(-3, 3, len(truth)) if rng.integers(2) else np.ones(len(truth))
        return guess * units, x, y, units, _scale(rng, 3)

    def residuals(p: Any, x: Any, y: Any, units: Any, weight: Any) -> Any:
        return weight * (model(jnp, x, *(p / units)) - y)

    return Family(kind, residuals, draw, redundant=redundant)


def _bell(xp: Any, x: Any, a: Any, m: Any, s: Any) -> Any:
    return a * xp.exp(-(((x - m) / s) ** 2) / 2)


def _bells(xp: Any, x: Any, *p: Any) -> Any:
    return _bell(xp, x, *p[:3]) + _bell(xp, x, *p[3:])


def _decays(xp: Any, x: Any, a: Any, k: Any, b: Any, q: Any) -> Any:
    return a * xp.exp(-k * x) + b * xp.exp(-q * x)


def _twins(rng: Generator, truth: np.ndarray) -> np.ndarray:
    half = len(truth) // 2
    return np.tile((truth[:half] + truth[half:]) / 2 if rng.integers(2) else np.ones(half), 2)


def _between_peaks(rng: Generator) -> tuple[Any, ...]:
    x, gap = 10 * GRID - 5, rng.uniform(1.5, 3)
    noise = rng.choice([0, 0.02]) * rng.normal(size=ROWS)
    y = _bells(np, x, 1, -gap, 0.6, 1, gap, 0.6) + noise + noise[::-1]
    return np.array([rng.uniform(0.3, 2), 0]), x, y * _scale(rng, 2), rng.uniform(0.6, 1.5)


def _factors(rng: Generator) -> tuple[Any, ...]:
    table = np.outer(rng.normal(size=3), rng.normal(size=3)) + rng.choice([0, 0.1]) * rng.normal(size=(3, 3))
    return np.full(6, rng.choice([0.0, 1.0])), table * _scale(rng, 1)


def rotate(q: Any, points: Any, xp: Any) -> Any:
    q = q / xp.sqrt(xp.sum(q**2))
    twice = 2 * xp.cross(q[1:], points)
    return points + q[0] * twice + xp.cross(q[1:], twice)


def _rotation(rng: Generator) -> tuple[Any, ...]:
    points = rng.normal(size=(8, 3))
    moved = rotate(rng.normal(size=4), points, np) + rng.choice([0, 1e-3, 0.1]) * rng.normal(size=(8, 3))
    return np.array([1.0, 0, 0, 0]), points, moved


def _direction(rng: Generator) -> tuple[Any, ...]:
    return np.eye(3)[rng.integers(3)] * _scale(rng, 2), rng.normal(size=3)


def _classes(separable: bool) -> Callable[[Generator], tuple[Any, ...]]:
    def draw(rng: Generator) -> tuple[Any, ...]:
        features = np.c_[np.ones(ROWS), rng.normal(size=(ROWS, 2))]
        labels = features @ rng.normal(size=3) > 0
        if not separable:  # three points in both classes leave no line that parts them
            features[:3], labels[:3] = features[3:6], ~labels[3:6]
        elif rng.integers(2):  # a rare feature, seen in one class only
            features[:, 2], labels = np.arange(ROWS) < 5, (np.arange(ROWS) < 5) | (rng.uniform(size=ROWS) < 0.5)
        return np.zeros(3), features * 10 ** rng.uniform(-1, 1, 3), labels.astype(float)

    return draw


def _logistic(w: Any, features: Any, labels: Any) -> Any:
    return jnp.sum(jnp.logaddexp(0, features @ w) - labels * (features @ w))


def _softmax(w: Any, counts: Any) -> Any:
    return jnp.sum(counts) * jnp.log(jnp.sum(jnp.exp(w))) - counts @ w


def _no_events(rng: Generator) -> tuple[Any, ...]:
    group = np.arange(ROWS) < rng.integers(3, 20)
    return rng.normal(size=2), group.astype(float), np.where(group, 0.0, 1 + rng.poisson(3, ROWS))


def _too_straight(rng: Generator) -> tuple[Any, ...]:
    """Data that bends upward, for a model that can only bend down."""
    x = 10 * GRID + 0.1
    return 10 ** rng.uniform(-1, 1, 2), x, _scale(rng, 2) * x * (1 + rng.choice([0, 0.01, 0.1]) * x)


def _step(rng: Generator) -> tuple[Any, ...]:
    x, edge = 10 * GRID, rng.uniform(3, 7)
    return np.array([rng.uniform(0.5, 2), edge + rng.uniform(-1, 1)]), x, (x > edge).astype(float)


def _regression(rng: Generator) -> tuple[Any, ...]:
    features = rng.normal(size=(ROWS, 3)) * 10 ** rng.uniform(-1, 1, 3)
    y = features @ rng.normal(size=3) + rng.standard_t(3, ROWS)
    return rng.normal(size=3) * rng.integers(2), features, y, rng.uniform(0.1, 0.9)


def _pinball(w: Any, features: Any, y: Any, quantile: Any) -> Any:
    misses = y - features @ w
    return jnp.sum(jnp.maximum(quantile * misses, (quantile - 1) * misses))


def _slope(rng: Generator) -> tuple[Any, ...]:
    x = rng.normal(size=ROWS) * _scale(rng, 2)
    return rng.normal(size=1), x, rng.normal() * x + rng.normal(size=ROWS) * _scale(rng, 2)


def _hill(xp: Any, x: Any, a: Any, half: Any, n: Any) -> Any:
    return a / (1 + xp.exp(n * xp.log(half / x)))


def _ringing(xp: Any, x: Any, a: Any, k: Any, w: Any, phase: Any) -> Any:
    return a * xp.exp(-k * x) * xp.cos(w * x + phase)


def _hinge(xp: Any, x: Any, a: Any, b: Any, corner: Any) -> Any:
    return a + b * xp.maximum(x - corner, 0)


def _poisson(w: Any, group: Any, counts: Any) -> Any:
    return jnp.sum(jnp.exp(w[0] + w[1] * group) - counts * (w[0] + w[1] * group))


def _lasso(w: Any, features: Any, y: Any, penalty: Any) -> Any:
    return jnp.sum((features @ w - y) ** 2) + 100 * penalty * jnp.sum(jnp.abs(w))


FAMILIES = {
    "decay": _curve(ORDINARY, lambda xp, x, a, k, c: a * xp.exp(-k * x) + c, [1, 0.1, -2], [5, 2, 2]),
    "peak": _curve(ORDINARY, lambda xp, x, a, m, s, c: _bell(xp, x, a, m, s) + c, [1, 3, 0.5, 0.1], [5, 7, 2, 2]),
    "two decays": _curve(ORDINARY, _decays, [1, 1, 1, 0.05], [5, 3, 5, 0.4]),
    "Hill": _curve(ORDINARY, _hill, [1, 1, 0.7], [5, 6, 4]),
    "ringing": _curve(ORDINARY, _ringing, [1, 0.05, 0.5, 0.2], [5, 0.4, 2, 3]),
    "logistic regression": Family(ORDINARY, _logistic, _classes(False), False),
    "twin peaks": _curve(SYMMETRIC, _bells, [3, 2, 0.4, 3, 4.5, 0.4], [8, 3, 0.8, 8, 7, 0.8], _twins),
    "twin decays": _curve(SYMMETRIC, _decays, [1, 1, 1, 0.05], [5, 3, 5, 0.4], _twins),
    "between peaks": Family(SYMMETRIC, lambda p, x, y, s: _bell(jnp, x, *p, s) - y, _between_peaks),
    "factors": Family(SYMMETRIC, lambda p, table: (jnp.outer(p[:3], p[3:]) - table).ravel(), _factors, redundant=1),
    "product": _curve(REDUNDANT, lambda xp, x, a, b, k: a * b * xp.exp(-k * x), [1, 1, 0.1], [3, 3, 1], redundant=1),
    "exponent": _curve(REDUNDANT, lambda xp, x, a, k, c: a * xp.exp(c - k * x), [1, 0.1, -2], [3, 1, 2], redundant=1),
    "fraction": _curve(REDUNDANT, lambda xp, x, a, b, c: a * x / (b + c * x), [1, 1, 0.5], [5, 4, 2], redundant=1),
    "softmax": Family(REDUNDANT, _softmax, lambda rng: (rng.normal(size=4), 1.0 + rng.poisson(20, 4)), False, 1),
    "rotation": Family(FREE, lambda q, old, new: (rotate(q, old, jnp) - new).ravel(), _rotation, redundant=1),
    "direction": Family(FREE, lambda v, target: v / jnp.linalg.norm(v) - target, _direction, redundant=1),
    "separable": Family(NO_MINIMUM, _logistic, _classes(True), False),
    "no events": Family(NO_MINIMUM, _poisson, _no_events, False),
    "too straight": Family(NO_MINIMUM, lambda p, x, y: p[0] * x / (p[1] ** 2 + x) - y, _too_straight),
    "step": Family(NO_MINIMUM, lambda p, x, y: (1 + jnp.tanh(p[0] * (x - p[1]))) / 2 - y, _step),
    "one slope": Family(KINKS, lambda s, x, y: jnp.sum(jnp.abs(s * x - y)), _slope, False),
    "quantile": Family(KINKS, _pinball, _regression, False),
    "lasso": Family(KINKS, _lasso, _regression, False),
    "hinge": _curve(KINKS, _hinge, [1, 1, 3], [3, 3, 7], lambda rng, truth: truth * rng.uniform(0.7, 1.3, 3)),
}
