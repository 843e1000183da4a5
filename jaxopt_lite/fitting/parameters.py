"""A model's parameters, by position or by name: their starts, their bounds, and which are fixed."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.display.table import join
from jaxopt_lite.fitting.layout import Shapes, Tie, as_ties, by_element, element_names
from jaxopt_lite.fitting.signature import default_values, has_unnamed, parameter_names
from jaxopt_lite.inputs.arrays import as_floats, is_traced
from jaxopt_lite.inputs.bounds import Bounds, as_box, require_inside
from jaxopt_lite.inputs.labels import as_pandas, has_columns, named_columns, require_same_order
from jaxopt_lite.inputs.pytrees import as_start
from jaxopt_lite.problems.box import Box
from jaxopt_lite.status import Outcome

_AT_START = object()


class Parameters(NamedTuple):
    names: tuple[str, ...]  # with one for each element of an array
    free: tuple[int, ...]
    start: Any  # of the free ones
    box: Box  # likewise
    values: Any  # of all, if some are fixed; otherwise None
    sought: tuple[int, ...] = ()  # the places, among the free ones, of those that were given no start
    shapes: Shapes = ()  # empty if there is no array and no tie
    ties: tuple[Tie, ...] = ()
    limits: Box = Box()  # of all, if some are tied


def as_parameters(f: Callable[..., Any], p0: Any, bounds: Any, fixed: Any) -> Parameters:
    guessed, given, shapes = False, dict[str, Any](), cast(Shapes, ())
    if type(p0) is not np.ndarray:
        if hasattr(p0, "_fields") and set(p0._fields) == set(names := parameter_names(f, len(p0))):
            p0 = [getattr(p0, name) for name in names]
        p0 = _from_fit(p0, f) if isinstance(p0, Outcome) else _labels_as_keys(p0, ())
        guessed = p0 is None or isinstance(p0, Mapping)
    if guessed or _holds_arrays(p0, f):
        names = parameter_names(f, None if guessed else len(p0))
        given = default_values(f) | dict(p0 or {}) if guessed else dict(zip(names, p0, strict=True))
        known = given | {k: v for k, v in fixed.items() if np.ndim(v)} if isinstance(fixed, Mapping) else given
        if any(np.ndim(known.get(name, 1)) for name in names):
            shapes = tuple((name, _shape(known.get(name, 1), name)) for name in names)
            names, given = element_names(shapes), by_element(given, shapes, "p0")
        _by_name(by_element(p0, shapes, "p0") if guessed and p0 else {}, "p0", names)
        start = _vector([given.get(name, 1) for name in names], "p0")
    else:
        start = as_floats(p0, "p0").ravel()
        names = parameter_names(f, len(start))
    start, everything = as_start(start, "p0"), tuple(range(len(names)))
    sought = tuple(i for i in everything if names[i] not in given) if guessed else ()
    if bounds is None and fixed is None:
        return Parameters(names, everything, start, Box(), None, sought, shapes)

    bounds = _as_sides(bounds, names, shapes)
    if hasattr(p0, "iloc"):
        require_same_order(p0=p0, bounds=bounds)
    box = as_box(bounds, start, pairs=False)
    if guessed and box.bounded:
        start = _vector(
            [
                value if name in given else _inside(box, i)
                for i, (name, value) in enumerate(zip(names, start, strict=True))
            ],
            "p0",
        ).astype(start.dtype)
    held, ties = _held(_labels_as_keys(fixed, names), names, shapes, start)
    if ties and not shapes:
        shapes = tuple((name, ()) for name in names)
    if box.bounded and not is_traced(box):
        held = {names[i]: box.lower[i] for i in everything if box.lower[i] == box.upper[i]} | held
    if held:
        start = as_start(
            _vector([held.get(name, start[i]) for i, name in enumerate(names)], "fixed").astype(start.dtype), "fixed"
        )
    require_inside(box, start, "p0 or fixed" if held else "p0")
    if not held:
        return Parameters(names, everything, start, box, None, sought, shapes)
    free = np.array([i for i in everything if names[i] not in held], int)
    if not free.size:
        raise ValueError("Every parameter is fixed, so there is nothing to fit. Free at least one.")
    sought = tuple(k for k, i in enumerate(free) if i in sought)
    own = tuple(free.tolist()), start[free], jax.tree.map(lambda a: a[free], box)
    return Parameters(names, *own, start, sought, shapes, as_ties(ties, shapes), box)


def _from_fit(fit: Any, f: Callable[..., Any]) -> Any:
    """The values of the parameters that an earlier fit has in common with `f`."""
    if not hasattr(fit, "names") or fit.params.ndim > 1:
        raise TypeError("p0 is not one Fit. Give the values of a Result as p0=result.x, and a group as fit.loc[label].")
    if has_unnamed(f):
        return fit.params
    if not (common := [name for name in parameter_names(f, None) if name in fit._model.places]):
        raise ValueError(f"p0 is a fit of {join(list(fit.names))}, none of which f takes. Give p0=fit.params.")
    params = fit.params if is_traced(fit.params) else np.asarray(fit.params)
    return {name: params[fit._model.places[name]] for name in common}


def _holds_arrays(p0: Any, f: Callable[..., Any]) -> bool:
    """Whether a sequence has an item for each argument, some of them arrays, and is no table of numbers to flatten."""
    if type(p0) not in (list, tuple) or set(map(type, p0)) <= {float, int, np.float64}:
        return False
    shapes = [_shape(value, f"p0[{i}]") for i, value in enumerate(p0)]
    if len(set(shapes)) > 1 or not shapes[0]:
        return any(shapes)
    return not has_unnamed(f) and len(p0) <= len(parameter_names(f, None)) < len(p0) * math.prod(shapes[0])


def _shape(value: Any, name: str) -> tuple[int, ...]:
    if 0 in (shape := as_floats(value, name).shape):
        raise ValueError(f"{name} is an empty array. Give it at least one value.")
    return shape


def in_order(starts: Any, names: tuple[str, ...]) -> Any:
    """Starts that name their parameters, as a table or row by row, with those in order."""

    def ordered(named: Any) -> list[Any]:
        given = _by_name(named, "starts", names)
        if missing := [name for name in names if name not in given]:
            raise ValueError(f"starts has no value for {join(missing)}. Give one for each parameter.")
        return [given[name] for name in names]

    starts = as_pandas(starts)
    if isinstance(starts, list | tuple):
        rows = (_labels_as_keys(row, names) for row in starts)
        return [ordered(row) if isinstance(row, Mapping) else row for row in rows]
    if hasattr(starts, "index") and getattr(starts, "ndim", 0) == 2 and set(starts.index) == set(names):
        starts = starts.T
    columns = named_columns(starts, None) if has_columns(starts) else {}
    if any(isinstance(label, str) for label in columns):
        return as_floats(ordered(columns), "starts").reshape(len(names), -1).T
    return starts


def _labels_as_keys(values: Any, names: tuple[str, ...]) -> Any:
    """One value for each name means what a dict does: a Series, a DataArray, a table's only row or column, or a named
    tuple whose fields are among `names`."""
    if values is None or type(values) in (list, tuple, dict, float, int, np.ndarray):
        return values
    if hasattr(values, "_fields"):
        return values._asdict() if set(values._fields) <= set(names) else values
    if hasattr(values, "dims") and not isinstance(values, Mapping):
        values = as_pandas(values.squeeze() if values.size > 1 else values)
    if hasattr(values, "iloc") and values.ndim == 2:
        values = values.iloc[0] if len(values) == 1 else values.squeeze("columns")
    elif hasattr(values, "columns") and len(values) == 1:
        return {name: as_floats(column, f"column {name!r}")[0] for name, column in named_columns(values, None).items()}
    is_named = hasattr(values, "iloc") and values.ndim == 1 and all(isinstance(label, str) for label in values.index)
    return dict(zip(named_columns(values, None), values.tolist(), strict=True)) if is_named else values


def _by_name(values: Mapping[str, Any], argument: str, names: tuple[str, ...]) -> dict[str, Any]:
    if unknown := [repr(name) for name in values if name not in names]:
        raise ValueError(f"{argument} names {join(unknown)}, but the parameters of f are {join(list(names))}.")
    return dict(values)


def _vector(values: list[Any], argument: str) -> Any:
    """Python numbers take the precision of any arrays among them."""
    if any(np.ndim(value) for value in values):
        raise ValueError(f"{argument} has an array for a parameter whose start is one number. Give both one shape.")
    vector = as_floats(values, argument)
    single = [value.dtype == np.float32 for value in values if hasattr(value, "dtype")]
    return vector.astype(np.float32) if single and all(single) else vector


def _as_sides(bounds: Any, names: tuple[str, ...], shapes: Shapes) -> Any:
    def listed(side: Any) -> Any:
        if type(side) in (list, tuple) and len(side) == len(shapes) > 0 and len(side) != len(names):
            side = dict(zip(dict(shapes), side, strict=True))
        if not isinstance(side := _labels_as_keys(side, names), Mapping):
            return side
        return list(map(_by_name(by_element(side, shapes, "bounds"), "bounds", names).get, names))

    bounds = bounds if isinstance(bounds, Bounds) else _labels_as_keys(bounds, names)
    if isinstance(bounds, Mapping):
        if strays := [name for name, pair in bounds.items() if not hasattr(pair, "__len__") or len(pair) != 2]:
            raise ValueError(f"bounds for {join(strays)} must be a pair (low, high), with None for no limit.")
        bounds = [{name: [*pair][side] for name, pair in bounds.items()} for side in (0, 1)]
    return Bounds(*map(listed, bounds)) if isinstance(bounds, tuple | list) and len(bounds) == 2 else bounds


def _inside(box: Box, i: int) -> Any:
    """SciPy's start: the middle of two limits, one away from a single limit, or 1."""
    xp = jnp if is_traced(box) else np
    has_low, has_high = xp.isfinite(box.lower[i]), xp.isfinite(box.upper[i])
    low, high = xp.where(has_low, box.lower[i], 0), xp.where(has_high, box.upper[i], 0)
    return xp.where(has_high, xp.where(has_low, low / 2 + high / 2, high - 1), low + 1)


def _held(fixed: Any, names: tuple[str, ...], shapes: Shapes, start: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The value of each parameter that is not free, which for a tied one is never read, and each tie."""
    if not isinstance(fixed, Mapping):
        fixed = dict.fromkeys([fixed] if isinstance(fixed, str) else () if fixed is None else fixed, _AT_START)
    ties = {name: value for name, value in fixed.items() if callable(value)}
    held = _by_name(by_element({**fixed} | dict.fromkeys(ties, _AT_START), shapes, "fixed"), "fixed", names)
    return {name: start[names.index(name)] if value is _AT_START else value for name, value in held.items()}, ties
