"""Errors in the predictors: each residual is the distance from a point to the nearest place on the model.

That place is found for each point by itself, so the solver sees only the parameters, and time is linear in the points.
The minimum and the covariance are those of orthogonal distance regression (Boggs, Byrd and Schnabel, 1987).
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lite.compiler.control_flow import select
from jaxopt_lite.compiler.program import Program
from jaxopt_lite.compiler.tracing import stage
from jaxopt_lite.fitting.missing import with_gaps
from jaxopt_lite.fitting.observations import Fitted
from jaxopt_lite.fitting.signature import call_model
from jaxopt_lite.fitting.snapshot import frozen
from jaxopt_lite.inputs.arrays import is_traced
from jaxopt_lite.inputs.faults import require_none
from jaxopt_lite.inputs.labels import has_columns, named_columns
from jaxopt_lite.linalg.dense import nonzero
from jaxopt_lite.problems.box import Box
from jaxopt_lite.runtime.implicit import jvp_of_varied, with_tangent
from jaxopt_lite.runtime.pacing import tiered

_MOST_STEPS = 60


def as_sigma_x(sigma_x: Any, xdata: Any, omit: bool, x_gaps: list[Any]) -> Any:
    """In the structure and the shapes of `xdata`. Its gaps are added to the list."""

    def read(sigma: Any, x: Any, name: str) -> Any:
        if not hasattr(x, "shape"):
            raise TypeError("sigma_x needs an xdata of numbers: an array, a tuple of arrays or a table.")
        sigma, gaps = with_gaps(sigma, name, omit)
        if sigma.shape not in ((), x.shape) or sigma.dtype.kind == "c":
            raise ValueError(
                f"{name} has shape {sigma.shape}, but its predictor has {x.shape}. Give one real number, or one for "
                "each value. For several predictors, give xdata and sigma_x as tuples."
            )
        x_gaps.extend([] if gaps is None else [gaps | np.zeros(x.shape, bool)])
        sigma = require_none(sigma, sigma < 0, f"{name} is negative", "Give standard deviations, and 0 for none.")
        return frozen(sigma + np.zeros(x.shape, sigma.dtype))

    if isinstance(xdata, Mapping):
        if has_columns(sigma_x) and set(named_columns(sigma_x, None)).isdisjoint(xdata):
            raise ValueError(f"sigma_x names none of the columns that f reads, which are {list(xdata)}.")
        given = named_columns(sigma_x, None) if has_columns(sigma_x) else dict.fromkeys(xdata, sigma_x)
        return type(xdata)((k, read(given.get(k, 0), x, f"sigma_x[{k!r}]")) for k, x in xdata.items())  # type: ignore[call-arg]
    if type(xdata) is not tuple:
        return read(sigma_x, xdata, "sigma_x")
    sigmas = (
        sigma_x if hasattr(sigma_x, "__len__") and getattr(sigma_x, "shape", None) != () else [sigma_x] * len(xdata)
    )
    if len(sigmas) != len(xdata):
        raise ValueError(f"sigma_x has {len(sigmas)} items. Give one for each of the {len(xdata)} predictors.")
    return tuple(read(sigma, x, f"sigma_x[{i}]") for i, (sigma, x) in enumerate(zip(sigmas, xdata, strict=True)))


def orthogonal(problem: Any, f: Any, data: Fitted) -> Any:
    """A `Curve` whose function lies as far above `ydata` as the model is from each point, in units of `sigma`."""
    y, _, cholesky, _ = data.observations
    if problem.poisson or cholesky is not None or jnp.iscomplexobj(y):
        raise ValueError("sigma_x needs real ydata with independent Gaussian errors: no counts, and no covariance.")
    if strays := [x.shape for x in jax.tree.leaves(data.x) if y.shape not in (x.shape, x.shape[1:], x.shape[:-1])]:
        raise ValueError(f"With sigma_x, each predictor must have the shape {y.shape} of ydata, and not {strays[0]}.")
    inputs = f, data._replace(box=Box(), loss=None), problem.values, problem.free
    mixes = _evaluate(stage(_mixes_points, problem.x0, *inputs), problem.x0)
    if not is_traced(mixes) and mixes:
        raise ValueError(
            "With sigma_x, each value of f may depend only on its own point of xdata. This model mixes them, as a "
            "mean, a sum or a convolution does. Compute that part beforehand, or leave out sigma_x."
        )
    x0 = jnp.where(mixes, jnp.nan, problem.x0) if is_traced(mixes) else problem.x0
    return replace(problem, function=stage(call_orthogonally, x0, *inputs), x0=x0)


class _Points(NamedTuple):
    """A shift moves each predictor by so many of its `sigma_x`. It has the predictors along its first axis."""

    model: Program
    params: jax.Array
    x: Any
    sigma_x: Any
    y: jax.Array
    sigma: jax.Array

    @classmethod
    def of(cls, params: jax.Array, f: Any, data: Fitted, values: Any, free: Any) -> "_Points":
        y, sigma, *_ = data.observations
        arrays = data.x, data.sigma_x, y, np.ones((), y.dtype) if sigma is None else sigma
        x, *rest = jax.tree.map(lambda array: array.astype(jnp.result_type(array, params)), arrays)
        return cls(stage(_call_at, (params, x), f, (values, free, False)), params, x, *rest)

    def stacked(self, tree: Any) -> jax.Array:
        """Arrays like the predictors, laid out like a shift."""
        return jnp.concatenate(
            [jnp.moveaxis(a, self._axis(a), 0) if self._has_several(a) else a[None] for a in jax.tree.leaves(tree)]
        )

    def misfit(self, shift: jax.Array) -> jax.Array:
        moves = iter(shift)

        def moved(x: jax.Array, sigma: jax.Array) -> jax.Array:
            several = range(x.shape[self._axis(x)]) if self._has_several(x) else None
            move = next(moves) if several is None else jnp.stack([next(moves) for _ in several], self._axis(x))
            # Any finite value serves for a point that is dropped.
            return (jnp.where(jnp.isnan(x), jnp.nanmax(x), x) + jnp.nan_to_num(sigma) * move).astype(x.dtype)

        return (self.model((self.params, jax.tree.map(moved, self.x, self.sigma_x))) - self.y) / self.sigma

    def slopes(self, shift: jax.Array) -> tuple[jax.Array, jax.Array]:
        misfit, slopes = _by_predictor(self.misfit, shift)
        return misfit, jnp.where(self.stacked(self.sigma_x) == 0, 0, slopes)  # even where the model is infinitely steep

    def _has_several(self, array: jax.Array) -> bool:
        return array.ndim > self.y.ndim

    def _axis(self, array: jax.Array) -> int:
        return 0 if array.shape[1:] == self.y.shape else -1


def _call_at(arguments: tuple[jax.Array, Any], f: Any, extras: Any) -> jax.Array:
    return call_model(arguments[0], f, arguments[1], extras)


def _by_predictor(function: Any, shift: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The value and the derivatives of a function that treats each point by itself."""
    units = np.eye(len(shift), dtype=shift.dtype).reshape(len(shift), -1, *[1] * (shift.ndim - 1))
    pairs = [jax.jvp(function, (shift,), (jnp.broadcast_to(unit, shift.shape),)) for unit in units]
    return pairs[0][0], jnp.stack([slope for _, slope in pairs])


_evaluate = tiered(Program.__call__)


def _mixes_points(*inputs: Any) -> jax.Array:
    points = _Points.of(*inputs)
    is_moved = jnp.arange(points.y.size).reshape(points.y.shape) % 2 == 1
    zeros = jnp.zeros_like(points.stacked(points.x))
    before = points.misfit(zeros)
    after = jnp.where(is_moved, points.misfit(zeros + ~is_moved), points.misfit(zeros + is_moved))
    return jnp.any(jnp.abs(after - before) > 1e-6 * jnp.abs(before))


def call_orthogonally(params: jax.Array, f: Any, data: Fitted, values: Any, free: Any) -> jax.Array:
    points = _Points.of(params, f, data, values, free)
    shift, distance = _nearest(lax.stop_gradient(points))
    shift = with_tangent(_shift_change, shift, points)
    return points.y + points.sigma * with_tangent(_distance_change, distance, (points, shift))


def _distance_change(distance: jax.Array, inputs: Any, tangents: Any) -> jax.Array:
    """The nearest place slides along the model, which changes no distance to first order."""
    points, shift = inputs
    change = jvp_of_varied(lambda points: points.misfit(shift), points, tangents[0])[1]
    return change * lax.rsqrt(1 + jnp.sum(points.slopes(shift)[1] ** 2, axis=0))


def _shift_change(shift: jax.Array, points: _Points, tangents: Any) -> jax.Array:
    """Only second derivatives of the distance need this."""

    def gradient(points: _Points, shift: jax.Array) -> jax.Array:
        misfit, slopes = points.slopes(shift)
        return shift + misfit * slopes

    hessian = jnp.moveaxis(_by_predictor(partial(gradient, points), shift)[1], (0, 1), (-2, -1))
    change = jvp_of_varied(lambda points: gradient(points, shift), points, tangents)[1]
    return -jnp.einsum("...ij,j...->i...", 1 / hessian if len(shift) == 1 else jnp.linalg.inv(hessian), change)


class _Search(NamedTuple):
    shift: jax.Array
    square: jax.Array  # of the distance to that place
    distance: jax.Array  # to the tangent there, with a sign
    step: jax.Array
    noise: jax.Array


def _nearest(points: _Points) -> tuple[jax.Array, jax.Array]:
    """By Gauss-Newton steps, whose lengths a secant corrects for the curvature of the model."""
    zeros = jnp.zeros_like(points.stacked(points.x))
    eps, offsets = (
        float(jnp.finfo(zeros.dtype).eps),
        jnp.abs(points.stacked(points.x)) / nonzero(points.stacked(points.sigma_x)),
    )

    def is_short(old: _Search, length: jax.Array, share: float) -> jax.Array:
        return ~(length**2 * jnp.sum(old.step**2, axis=0) > share**2 * old.square + old.noise**2)

    def improve(carry: tuple[_Search, jax.Array, jax.Array]) -> tuple[_Search, jax.Array, jax.Array]:
        old, length, count = carry
        shift = old.shift + length * old.step
        misfit, slopes = points.slopes(shift)
        shrink, height = lax.rsqrt(1 + jnp.sum(slopes**2, axis=0)), misfit - jnp.sum(slopes * shift, axis=0)
        noise = 8 * eps * shrink * (jnp.abs(points.y / points.sigma) + jnp.sum(jnp.abs(slopes) * offsets, axis=0))
        square = misfit**2 + jnp.sum(shift**2, axis=0)
        new = _Search(shift, square, height * shrink, -slopes * height * shrink**2 - shift, noise)
        is_nearer = (square <= old.square) | is_short(old, length, eps**0.4)
        secant = length * jnp.sum(old.step**2, axis=0) / jnp.sum(old.step * (old.step - new.step), axis=0)
        length = jnp.where(is_nearer, jnp.where(secant > 0, jnp.minimum(secant, 10), 1), length / 3)
        return select(is_nearer, new, old), length, count + 1

    def is_going(carry: tuple[_Search, jax.Array, jax.Array]) -> jax.Array:
        old, length, count = carry
        return (count == 0) | ((count < _MOST_STEPS) & ~jnp.all(is_short(old, length, eps**0.55)))

    zero = zeros[0]
    found = lax.while_loop(is_going, improve, (_Search(zeros, zero, zero, zeros, zero), zero + 1, jnp.int32(0)))[0]
    return found.shift, found.distance
