"""A fitted curve read backwards: the x that gives a value, and all the x that could have."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxopt_lite.display.progress import warn
from jaxopt_lite.inputs.arrays import as_floats

_GRID = 512  # points across the data
_OUTWARD = np.geomspace(1e-3, 1e9, 241)  # distances from it, in spans
_HALVINGS = 52

Band = Callable[[np.ndarray], np.ndarray]  # from a vector of x to the rows value, lower and upper


@np.errstate(all="ignore")
def invert(given: Band, x: Any, y: Any, bracket: Any, is_on_host: bool) -> np.ndarray:
    """The rows estimate, lower and upper for each of `y`. `x` is what was fitted, or None.

    The interval is the stretch around the estimate in which the band holds y, as in Fieller's theorem.
    """
    grid, is_within = _grid(x, bracket)
    band = _anywhere(given, grid[is_within], is_on_host)
    targets, curves = as_floats(y, "y").ravel(), band(grid)
    # Beyond the data, the curve counts only until it turns back or meets a pole.
    slopes, (first, last) = np.sign(np.diff(curves[0])), np.flatnonzero(is_within)[[0, -1]]
    is_defined = np.isfinite(curves[0])
    is_defined[:first] &= np.cumprod(slopes[:first][::-1] * slopes[first] >= 0, dtype=bool)[::-1]
    is_defined[last + 1 :] &= np.cumprod(slopes[last:] * slopes[last - 1] >= 0, dtype=bool)
    found = np.full((3, len(targets), 2), np.nan)  # for each row, the two points of the grid between which it lies
    for k, target in enumerate(targets):
        is_above = curves[0] > target
        crossings = np.flatnonzero((is_above[:-1] != is_above[1:]) & is_defined[:-1] & is_defined[1:])
        if len(inner := crossings[is_within[crossings] & is_within[crossings + 1]]) > 1:
            raise ValueError(
                f"The curve reaches {target:g} more than once, near x = {grid[inner[0]]:.4g} and {grid[inner[1]]:.4g}. "
                "Choose one with bracket=(low, high)."
            )
        if not len(crossings):
            continue
        place = inner[0] if len(inner) else crossings[np.argmin(np.abs(crossings - (first + last) / 2))]
        found[0, k] = grid[place : place + 2]
        outside = np.flatnonzero(~((curves[1] <= target) & (target <= curves[2])))
        before, after = outside[outside <= place], outside[outside > place]
        found[1, k] = grid[before[-1] : before[-1] + 2] if len(before) else -np.inf
        found[2, k] = grid[after[0] - 1 : after[0] + 1] if len(after) else np.inf
    if missed := np.count_nonzero(np.isnan(found[0, :, 0]) & ~np.isnan(targets)):
        warn(f"The curve never reaches {missed:,} of the {len(targets):,} values, so their x is NaN.")

    def holds(x: np.ndarray) -> np.ndarray:
        _, lower, upper = band(x.ravel()).reshape(3, *x.shape)
        return (lower <= targets) & (targets <= upper)

    estimate = _edge(lambda x: band(x)[0] > targets, found[0, :, 0], found[0, :, 1], grid[first])
    inside = np.stack([np.fmin(found[1, :, 1], estimate), np.fmax(found[2, :, 0], estimate)])
    outside = np.stack([found[1, :, 0], found[2, :, 1]])
    return np.vstack([estimate, _edge(holds, outside, inside, grid[first])]).reshape(3, *np.shape(y))


def _anywhere(band: Band, within: np.ndarray, is_on_host: bool) -> Band:
    """The band at points in any order. A model on the host may refuse those beyond the data, where nothing is known."""
    whole, part = band(within)[0], band(within[100:400:7])[0]
    if not np.allclose(whole[100:400:7], part, 0, 1e-3 * np.ptp(np.nan_to_num(whole)), equal_nan=True):
        raise ValueError("inverse needs a model whose value at each x does not depend on the other points.")

    def anywhere(x: np.ndarray) -> np.ndarray:
        points, back = np.unique(x, return_inverse=True)
        found = np.repeat([[np.nan], [-np.inf], [np.inf]], len(points), axis=1)
        is_below, is_above = points < within[0], points > within[-1]
        for chosen in filter(np.any, (is_below, is_above, ~is_below & ~is_above)):
            with contextlib.suppress(Exception):
                found[:, chosen] = band(points[chosen])
        return found[:, back]

    return anywhere if is_on_host else band


def _grid(x: Any, bracket: Any) -> tuple[np.ndarray, np.ndarray]:
    """Points to look at, and which of them lie where the answer is to be expected."""
    if bracket is None and x is None:
        raise ValueError("This fit does not hold its xdata. Say where to look, with bracket=(low, high).")
    known: Any = jax.tree.leaves(x) if bracket is None else [as_floats(bracket, "bracket")]
    if (
        len(known) != 1
        or np.squeeze(known[0]).ndim != 1
        or len(known := np.unique(known[0][np.isfinite(known[0])])) < 2
    ):
        raise ValueError("inverse needs a curve of one predictor, and a range of x that is not empty.")
    # As dense as the data, which may be spaced by ratios.
    within = np.interp(np.linspace(0, 1, _GRID), np.linspace(0, 1, len(known)), known)
    reach = np.ptp(within) * _OUTWARD
    # A curve may end at zero, and take many decades to get there.
    small: Any = np.append(known[0] / (1 + _OUTWARD), 0) if known[0] > 0 else []
    grid = np.unique(np.concatenate([within, known[0] - reach, known[-1] + reach, small]))
    is_within = (known[0] <= grid) & (grid <= known[-1])
    return grid, is_within


def _edge(test: Callable[[np.ndarray], np.ndarray], start: np.ndarray, stop: np.ndarray, harmless: float) -> np.ndarray:
    """By bisection, where the test first differs from what it is at `start`. A start that is not finite stays."""
    is_known = np.isfinite(start)
    near, far = np.where(is_known, start, harmless), np.where(is_known, stop, harmless)
    first = test(near)
    for _ in range(_HALVINGS):
        is_same = test(middle := (near + far) / 2) == first
        near, far = np.where(is_same, middle, near), np.where(is_same, far, middle)
    return np.where(is_known, far, start)
