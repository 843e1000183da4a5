"""Derivatives of a NumPy function by differences, with steps that suit its scale, its noise and its bounds."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_TOGETHER = 64  # directions
_RUNG, _RUNGS = 16, 10  # the factor between two steps that are tried, and how many are tried each way
_STRAIGHT = 16  # the second difference that passes, beside the first and as a multiple of the relative step
_FAINT = 1e-3  # the response that passes, beside that of a function which is proportional to its parameter
_ROUGH = 0.1  # a relative error at which a difference says nothing
_CENTRAL, _AHEAD, _BEHIND = (-2, -1, 0, 1, 2), (0, 1, 2, 3, 4), (0, -1, -2, -3, -4)


class Local(NamedTuple):
    """A function from vectors to vectors, near a point."""

    function: Callable[[np.ndarray], np.ndarray]  # NaN where it is not defined
    x: np.ndarray
    value: np.ndarray
    eps: float  # the relative rounding error of the values
    bounds: np.ndarray | None  # a row of lower ones and a row of upper ones


def slopes(local: Local, directions: np.ndarray | None) -> np.ndarray:
    """The derivative along each row of `directions`, or along each axis."""
    n, (function, _, value, _, bounds) = local.x.size, local
    if bounds is not None:

        def inside(x: np.ndarray) -> np.ndarray:
            return value * np.nan if ((x < bounds[0]) | (x > bounds[1])).any() else function(x)

        local = local._replace(function=inside)
    if directions is not None and len(directions) <= _TOGETHER:
        return _central(local, directions)
    starts = range(0, n if directions is None else len(directions), _TOGETHER)
    if directions is None:
        return np.concatenate([_central(local, np.eye(min(_TOGETHER, n - i), n, i)) for i in starts])
    return np.concatenate([_central(local, directions[i : i + _TOGETHER]) for i in starts])


def _central(local: Local, directions: np.ndarray) -> np.ndarray:
    """Two points for each direction are enough where the function is nearly straight, and clearly responds."""
    function, x, value, eps, _ = local
    share, changes = 2 * eps ** (1 / 3), []
    # A power of two is added to a parameter without rounding.
    steps = np.ldexp(0.5, np.frexp(share / np.abs(directions / (x + (x == 0))).max(axis=1))[1])
    shifts, found = steps[:, None] * directions, np.empty((len(steps), value.size))
    ends, pairs = zip(steps.tolist(), x + shifts, x - shifts, found, strict=True), []
    for step, forth, back, slope in ends:
        ahead, behind = function(forth), function(back)
        first = np.subtract(ahead, behind, slope)
        second = ahead + behind
        second -= value
        second -= value
        change = _length(first, value)
        changes.append(change if _length(second, value) <= _STRAIGHT * share * change < math.inf else 0)
        pairs.append({0.0: value, step: ahead, -step: behind})
        slope *= 0.5 / step
    # Residuals are small differences of large terms. The changes show how large, and so what rounding does to them.
    size = _length(value, value) + max(changes, default=0) / share
    for i, change in enumerate(changes):
        if not change > _FAINT * share * size:
            found[i] = _searched(local, directions[i], steps.item(i), pairs[i], eps * size)
    return found


def _length(row: np.ndarray, value: np.ndarray) -> float:
    """Over the places where the function has a value."""
    if 1e-250 < (square := row.dot(row)) < 1e250:
        return math.sqrt(square)
    return float(np.hypot.reduce(row[np.isfinite(value)], initial=0)) if row.any() else 0.0


class _Estimate(NamedTuple):
    slope: np.ndarray
    step: float
    error: float  # relative: of noise, rounding and truncation together
    is_good: bool = False
    is_faint: bool = False  # only rounding limits it, so that a shorter step cannot help


@functools.cache
def _weights(offsets: tuple[int, ...]) -> np.ndarray:
    """From five values to the first four derivatives."""
    return np.linalg.inv(np.vander(offsets, increasing=True))[1:] * [[1], [2], [6], [24]]


def _searched(
    local: Local, direction: np.ndarray, step: float, known: dict[float, np.ndarray], rounding: float
) -> np.ndarray:
    """Five points show the error of a step, since noise and truncation both raise the higher differences."""
    function, x, value, eps, bounds = local
    if not (direction.any() and np.isfinite(value).any() and np.isfinite(direction).all()):
        return 0 * value * direction.sum()
    ahead = behind = math.inf
    if bounds is not None:
        rooms = np.where(direction == 0, [[-np.inf], [np.inf]], np.sort((bounds - x) / direction, axis=0))
        behind, ahead = -rooms[0].max(), rooms[1].min()
        if max(ahead, behind) < 4 * step and (tight := rooms[1] < 4 * step).any() and direction[~tight].any():
            return slopes(local, np.stack([direction * tight, direction * ~tight])).sum(axis=0)  # in a corner
        if not max(ahead, behind) > 0:
            return 0 * value

    def attempt(step: float, offsets: tuple[int, ...]) -> _Estimate:
        places = [k * step for k in offsets]
        if max(places) > ahead or -min(places) > behind:
            return _Estimate(value * np.nan, step, math.inf)
        if new := [place for place in places if place not in known]:
            known.update(zip(new, map(function, x + np.multiply.outer(new, direction)), strict=True))
        derivatives = _weights(offsets) @ (np.array([known[place] for place in places]) - value)
        first, second, third, fourth = (_length(row, value) for row in derivatives)
        if not math.isfinite(error := third + fourth + rounding):
            return _Estimate(value * np.nan, step, math.inf)
        # Where the slope vanishes, a curvature that stands clear of the error shows that the step is right.
        is_straight = error < _STRAIGHT * eps ** (1 / 3) * first and _FAINT * rounding < eps ** (2 / 3) * first
        is_good = is_straight or error < 1e-2 * second
        share = min(error / (first + second), 1) if first + second > rounding else _ROUGH
        return _Estimate(derivatives[0] / step, step, share, is_good, error <= 100 * rounding)

    def estimate(step: float) -> _Estimate:
        """To one side, at a bound or at the edge of the function's domain."""
        for offsets in _CENTRAL, _AHEAD, _BEHIND:
            if (found := attempt(step, offsets)).error < math.inf:
                break
        return found

    if (best := estimate(step)).is_good:
        return best.slope
    # A parameter that is nearly zero by chance has no size of its own. It then counts as of size 1.
    reach = 1 / np.max(np.abs(direction) / np.maximum(np.abs(x), 1))
    usual = 2.0 ** round(math.log2(eps ** (1 / 3) * reach))
    if best.is_faint and best.error >= _ROUGH and step < usual:
        best, step = min(best, estimate(usual), key=lambda found: found.error), usual
    # Much shorter steps would be lost in the rounding of the parameter.
    least, most = 16 * eps / np.max(np.abs(direction) / np.abs(x), where=direction != 0, initial=0), reach / 8
    for factor in 1 / _RUNG, _RUNG:
        found = best._replace(step=step)
        for _ in range(_RUNGS):
            following = min(found.step * factor, 2.0 ** math.floor(math.log2(most)))
            if best.is_good or (found.is_faint and factor < 1) or following < least or following == found.step:
                break
            found = estimate(following)
            if factor < 1 and not found.slope.any() and best.error < math.inf:  # only too short to show anything
                break
            if found.error < best.error / 2 or (found.is_good and found.error < _ROUGH):
                best = found
            elif best.error < _ROUGH:
                break
    return best.slope
