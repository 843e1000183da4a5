"""How `load` knows a model again: by its names, and by its values at the solution and at points around it."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.interpreter import interpreted
from jaxopt_lite.compiler.passes.assertions import NO_ASSERTIONS
from jaxopt_lite.compiler.program import Program
from jaxopt_lite.compiler.tracing import stage
from jaxopt_lite.display.table import join
from jaxopt_lite.fitting.document import Section, is_storable
from jaxopt_lite.fitting.layout import as_ties, by_element
from jaxopt_lite.fitting.loaded import AbsentModel
from jaxopt_lite.fitting.model import CurveModel
from jaxopt_lite.fitting.parameters import Parameters
from jaxopt_lite.fitting.signature import parameter_names
from jaxopt_lite.fitting.snapshot import Snapshot
from jaxopt_lite.problems.box import Box

_PLACES = 64  # values to keep of each curve
_SHARE = 1e-5  # of a curve's range. It leaves room for an adaptive solver that takes other steps on another machine
_ROUNDINGS = 1024
_NOT_IT = "model is not the function that was fitted"


def record(fit: Any) -> Section | None:
    """What the model gives for one fit of a batch. None if no function of predictors in a file could match it."""
    model = fit._model
    if model.trace is None or fit._read or not fit.status.size:
        return None
    signal = np.where(fit.success, np.nan_to_num(np.asarray(fit._statistics.tss)), -1)
    index = np.unravel_index(signal.argmax(), signal.shape)
    if not is_storable(x := _predictors(fit, index)):
        return None
    points = _points(fit, index, signal[index])
    program = _staged(model, points[0], x)
    curve = np.asarray(_run(program, points[0])[1])
    places = _telling(curve.ravel())
    with contextlib.suppress(TypeError, ValueError, IndexError):  # a model may have a meaning only for all of x
        fewer = jax.tree.map(lambda leaf: _at_places(leaf, curve.shape, places), x)
        smaller = _staged(model, points[0], fewer)
        if _agree(_evaluate(smaller, points[0])[1], (wanted := curve.ravel()[places]), _slack(wanted, program)):
            x, program, places = fewer, smaller, np.arange(len(places))
    rows = [_row(program, points[0], places)]
    for point in points[1:]:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # a callback in the model may refuse a point
            rows.append(_row(program, point, places))
    params, values, tolerance = map(np.stack, zip(*rows, strict=True))
    return Section(x=x, params=params, places=places, values=values, tolerance=tolerance)


def recognised(f: Any, fixed: Any, absent: AbsentModel, check: Section | None, params: np.ndarray) -> CurveModel:
    """The model of a loaded fit, if `f` and the ties in `fixed` compute what was recorded."""
    if not callable(f):
        raise TypeError(f"model is {type(f).__name__}, not a function. Give the f of curve_fit.")
    if check is None:
        raise ValueError(
            "No model can be checked against this file: the fitted one read traced values, such as the rows of a "
            "batch, or its xdata was an object that a file cannot hold. Leave out model, and call f with fit.params."
        )
    names, free, shapes = absent.names, absent.free, absent.shapes
    _require_names(f, [name for name, _ in shapes] or list(names))
    ties, first = as_ties(_ties(fixed, absent, params), shapes), check.params[0]
    held = None if len(free) == len(names) else first
    parameters = Parameters(names, free, first[list(free)], Box(), held, (), shapes, ties)
    try:
        model = CurveModel.traced((f, shapes, ties) if shapes else f, parameters, absent.labels, check.x, False)[0]
        program = _staged(model, first, check.x)
        found = [_evaluate(program, point) for point in check.params]
        curves = [values[check.places] for _, values in found]
    except (TypeError, ValueError, LookupError, AttributeError, jax.errors.JaxRuntimeError) as error:
        raise ValueError(f"{_NOT_IT}: it fails on that one's xdata and parameters, with {error!r}.") from error
    whole = np.stack([point for point, _ in found])
    for i in absent.tied:
        if not _agree(whole[:, i], check.params[:, i], _slack(check.params[:, i], program)):
            raise ValueError(f"The tie of {names[i]} is not the one that was fitted. Give the fixed= of curve_fit.")
    for row, (curve, then, tolerance) in enumerate(zip(curves, check.values, check.tolerance, strict=True)):
        if not _agree(curve, then, tolerance):
            worst = np.argmin(np.isclose(curve, then, 0, tolerance, equal_nan=True))
            where = "it agrees at the fitted parameters, but near them" if row else "at the fitted parameters"
            raise ValueError(
                f"{_NOT_IT}: {where} it gives {curve[worst]:.8g} where that gave {then[worst]:.8g}. Give the same "
                "function, with the same constants, or leave out model to get only the numbers."
            )
    return model


def _require_names(f: Callable[..., Any], wanted: list[str]) -> None:
    found = []
    with contextlib.suppress(ValueError):  # it takes fewer
        found = list(parameter_names(f, len(wanted)))
    if found != wanted:
        takes = f"{join(found)}" if found else "fewer"
        raise ValueError(f"{_NOT_IT}: that took the parameters {join(wanted)}, in this order, and this takes {takes}.")


def _ties(fixed: Any, absent: AbsentModel, params: np.ndarray) -> dict[str, Any]:
    """`fixed` may be all that `curve_fit` was given, though the file has the numbers."""
    fixed = dict(fixed) if isinstance(fixed, Mapping) else {}
    ties = {name: value for name, value in fixed.items() if callable(value)}
    given = {int(i) for name in ties.keys() & absent.places for i in absent.places[name].flat}
    if given != set(absent.tied) or ties.keys() - absent.places:
        tied = [absent.names[i] for i in absent.tied]
        raise ValueError(
            f"The fit tied {join(tied or ['nothing'])}, but fixed ties {join(list(ties) or ['nothing'])}. A file holds "
            "no code, so give the ties of curve_fit again: jl.load(path, model, fixed={...})."
        )
    for name, value in by_element({k: v for k, v in fixed.items() if k not in ties}, absent.shapes, "fixed").items():
        place = absent.places.get(name)
        if place is None or int(place) in absent.free or not np.any(params[..., place] == params.dtype.type(value)):
            raise ValueError(f"fixed holds {name} at {value}, and the fit did not. Give the fixed= of curve_fit.")
    return ties


def _predictors(fit: Any, index: tuple[Any, ...]) -> Any:
    """Any in the right layout make a valid check, and those that were fitted make a sharp one."""
    if fit._data is not None:
        return fit._data.x if fit.groups is None else fit._grouping.alone(index[-1]).x
    if isinstance(inputs := fit._model.trace.inputs, Snapshot):
        return inputs.restored()[0]
    # A batch has them among the data of its traced function, with its own axes first if they differ between the fits.
    arrays = [] if fit._response is None else list(map(np.asarray, fit._response.function.data))
    scales = np.append(np.nan_to_num(np.asarray(fit.params)[index]), np.geomspace(1e-3, 1e3, 31))

    def filled(like: Any) -> Any:
        if not isinstance(like, jax.ShapeDtypeStruct):
            return like
        for k, array in enumerate(arrays):
            if array.shape in (like.shape, fit.status.shape + like.shape) and array.dtype == like.dtype:
                return arrays.pop(k)[index if array.ndim > like.ndim else ...]
        return np.resize(scales, like.shape).astype(like.dtype)

    return jax.tree.map(filled, inputs[0])


def _points(fit: Any, index: tuple[Any, ...], tss: float) -> np.ndarray:
    """The solution, and three moves that differ for each parameter, and keep its sign and its bounds.

    The last follows the errors that noise as large as the signal would give, so it also moves what is zero.
    """
    solution, free = np.nan_to_num(np.asarray(fit.params)[index], nan=1, posinf=1, neginf=1), fit._free
    x, spread = solution[free], np.linalg.norm(np.asarray(fit._statistics.rows()[0])[index], axis=0)
    # The limit spares a model that solves equations a rate that is huge, where the data leaves one open.
    reach = np.minimum(np.nan_to_num(spread, posinf=0) * np.sqrt(max(tss, 0)) / 10, np.maximum(np.abs(x), 1))
    moved = x + np.stack([x / 1000, x / 5, np.copysign(reach, x)]) * np.random.default_rng(0).uniform(
        0.2, 1, (3, len(free))
    )
    if (box := fit._box).bounded:
        lower, upper = (np.broadcast_to(side, fit.params.shape[:-1] + x.shape)[index] for side in box)
        moved = np.clip(np.where((moved < lower) | (moved > upper), 2 * x - moved, moved), lower, upper)
    points = np.tile(solution, (4, 1))
    points[1:, free] = moved
    return points


def _telling(curve: np.ndarray) -> np.ndarray:
    """Half are spread evenly, and half by how much the curve changes, which finds a narrow peak."""
    if curve.size <= _PLACES:
        return np.arange(curve.size)
    travelled, shares = np.cumsum(np.abs(np.diff(np.where(np.isfinite(curve), curve, 0)))), np.linspace(0, 1, 32)
    return np.union1d((shares * (curve.size - 1)).astype(int), np.searchsorted(travelled, shares * travelled[-1]))


def _at_places(leaf: Any, shape: tuple[int, ...], places: np.ndarray) -> Any:
    """One predictor, or several as the rows or the columns of an array."""
    own, index = np.shape(leaf), np.unravel_index(places, shape)
    if shape in (own, own[1:]):
        return np.asarray(leaf)[(slice(None),) * (len(own) - len(shape)) + index]
    return np.asarray(leaf)[index] if own[:-1] == shape else leaf


def _row(program: Program, point: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The parameters, the values and their tolerance, which allows for a model that magnifies rounding errors."""
    params, values = _evaluate(program, point)
    nudged = _evaluate(program, point * point.dtype.type(1 + 4 * program.structure.eps))[1]
    with np.errstate(invalid="ignore"):
        noise = np.abs(nudged - values)[places]
    return params, values[places], _slack(values[places], program) + 16 * noise[np.isfinite(noise)].max(initial=0)


def _slack(values: np.ndarray, program: Program) -> float:
    finite = values[np.isfinite(values)]
    size, extent = (np.abs(array).max(initial=0) for array in (finite, finite - finite[:1]))
    # Some processors take numbers below `tiny` for zero.
    return float(_SHARE * extent + _ROUNDINGS * (program.structure.eps * size + np.finfo(size.dtype).tiny))


def _agree(now: np.ndarray, then: np.ndarray, tolerance: float) -> bool:
    return now.shape == then.shape and np.allclose(now, then, 0, tolerance, equal_nan=True)


def _staged(model: CurveModel, params: np.ndarray, x: Any) -> Program:
    return stage(_call, params, model, x).taking(NO_ASSERTIONS)


def _call(params: jax.Array, model: CurveModel, x: Any) -> tuple[jax.Array, jax.Array]:
    values = model(params, x)
    return model.complete(params), values.astype(jnp.result_type(values, params))


_run = interpreted(lambda program, params: program(params))


def _evaluate(program: Program, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    whole, values = map(np.asarray, _run(program, params))
    return whole, values.ravel()
