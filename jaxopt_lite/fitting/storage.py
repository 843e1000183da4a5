"""`save` and `load`: the entries of a file, as docs/saving.md lists them.

Every release must open every earlier file. An entry that changes its meaning needs a new `document.VERSION`.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxopt_lite.compiler.interpreter import interpreted
from jaxopt_lite.compiler.program import Program
from jaxopt_lite.compiler.settings import standard_modes
from jaxopt_lite.compiler.tracing import is_eager
from jaxopt_lite.fitting.document import Section, is_storable, read, reading, write
from jaxopt_lite.fitting.fit import Fit, Noise, for_each
from jaxopt_lite.fitting.global_fit import GlobalFit
from jaxopt_lite.fitting.grouped_fit import GroupedFit
from jaxopt_lite.fitting.grouping import Grouping
from jaxopt_lite.fitting.layout import element_names
from jaxopt_lite.fitting.linear import Local, Origin
from jaxopt_lite.fitting.loaded import LEVEL, AbsentModel, SolutionModel, Source, Stored
from jaxopt_lite.fitting.model import CurveModel, Model
from jaxopt_lite.fitting.model_check import recognised, record
from jaxopt_lite.fitting.observations import Fitted, Observations
from jaxopt_lite.fitting.regression import LinearModel, Regression
from jaxopt_lite.fitting.sandwich import LEVELS
from jaxopt_lite.fitting.statistics import Statistics
from jaxopt_lite.inputs.labels import Axes, Coordinate
from jaxopt_lite.inputs.options import as_loss
from jaxopt_lite.problems.box import Box
from jaxopt_lite.problems.derivatives import jacobian_of
from jaxopt_lite.result import History, is_readable
from jaxopt_lite.status import Status

_TOTALS = "rss", "dof", "tss", "nobs", "deviation", "rank"  # in the order of `Statistics.packed`


def save(fit: Any, path: str | os.PathLike[str], data: bool) -> None:
    if not (is_eager() and is_readable(fit)):
        raise ValueError("save needs the numbers of a fit. Call it outside jit, vmap, grad and batch.")
    if fit._whole is not None:
        raise ValueError("One group of a global fit depends on the others. Save the whole fit, and use .loc on that.")
    model, noise, stored = fit._model, fit._noise, fit._stored
    is_curve, box = isinstance(model, CurveModel | AbsentModel), stored.box if stored else fit._box
    content = Section(
        kind="curve" if is_curve else "regression" if isinstance(fit, Regression) else "solution",
        names=list(fit.names),
        values=fit.params,
        covariance=fit.cov,
        intervals=fit.conf_int(LEVEL),
        status=np.array([status.name for status in Status], object)[np.asarray(fit.status), ...].astype(str),
        message=None if fit.status.ndim else fit.message,
        iterations=fit.nit,
        evaluations=fit.nfev,
        roles=_roles(model),
        fixed=fit.fixed,
        at_bound=fit.at_bound,
        barely_determined=fit.barely_determined,
        bounds=Section(lower=np.asarray(box.lower), upper=np.asarray(box.upper)) if box.bounded else None,
        noise=Section(kind=noise.kind, weighted=noise.is_weighted, known=noise.is_known),
        statistics=_of_statistics(fit._statistics),
        log_likelihood=_log_likelihood(fit),
        refittable=stored.source.could_refit if stored else fit._can_refit,
        blamed=fit._blame,
        search=_of_search(fit._search),
        history=fit.history and Section(values=fit.history.x, cost=fit.history.cost),
        groups=fit.groups and Section(labels=list(fit.groups), by=list(fit._by), shared=_listed(fit, "shared")),
        axes=fit._axes and _of_axes(fit._axes),
        model=_of_curve(fit) if is_curve else _of_regression(fit) if isinstance(fit, Regression) else _of_solution(fit),
        data=_of_data(fit) if data and fit._data is not None else None,
    )
    write(path, content)


@standard_modes
def load(path: str | os.PathLike[str], model: Callable[..., Any] | None = None, *, fixed: Any = None) -> Any:
    """The fit that `Fit.save` wrote, as the same class. Nothing in the file is run.

    Args:
        path: The file.
        model: The `f` of `curve_fit`, for what evaluates it: `predict`, `residuals`, `inverse`, plots, and new profile
            or bootstrap intervals. It is checked against the names and values of the function that was fitted.
        fixed: With a `model`, the `fixed` of `curve_fit`, if that had ties.

    Raises:
        ValueError: If the file is damaged or of a later version, or `model` is another function.
    """
    if not is_eager():
        raise ValueError(
            "load reads a file, so it cannot run under jit, vmap or grad. Load first, and pass the fit in."
        )
    content = read(path)
    with reading(path):
        _require_shapes(content)
        fit, dtype = _fit(content), content.values.dtype
        _give_data(fit, content, lambda x: x)
    if fit.params.dtype != dtype:
        raise ValueError(f"{path} holds {dtype}, which JAX would round. Turn on its 64-bit mode: JAX_ENABLE_X64=1.")
    if model is None:
        if fixed is not None:
            raise ValueError("fixed gives the ties of a model. Pass model= too, or leave out both.")
        return fit
    if content.kind != "curve":
        raise ValueError(f"{path} does not come from curve_fit, so it takes no model. Leave out model.")
    check = content.model.check
    fit._model, fit._read = recognised(model, fixed, fit._model, check, content.values), ()
    _give_data(fit, content, lambda x: fit._model(check.params[0], x))
    return fit


def _roles(model: Model) -> list[str]:
    roles = dict.fromkeys(model.free, "free") | dict.fromkeys(getattr(model, "tied", ()), "tied")
    return [roles.get(i, "held") for i in range(len(model.names))]


def _places(content: Section, role: str) -> tuple[int, ...]:
    return tuple(i for i, own in enumerate(content.roles) if own == role)


def _listed(owner: Any, name: str) -> list[Any] | None:
    return None if (items := getattr(owner, name, None)) is None else list(items)


def _log_likelihood(fit: Fit) -> jax.Array | None:
    with contextlib.suppress(ValueError):  # a batch has not kept the weights or the counts
        return fit.log_likelihood
    return None


def _of_statistics(statistics: Statistics) -> Section:
    packed, sizes = np.asarray(statistics.packed), statistics.sizes
    return Section(
        **{name: packed[..., i] for i, name in enumerate(_TOTALS)},
        root=packed[..., len(_TOTALS) :].reshape(statistics.rows()[0].shape),
        noise_quantiles=None if sizes is None else Section(levels=LEVELS, sizes=sizes),
    )


def _statistics(section: Section) -> Statistics:
    totals, root = np.stack([getattr(section, name) for name in _TOTALS], axis=-1), section.root
    packed = np.concatenate([totals, root.reshape(*root.shape[:-2], root.shape[-1] ** 2)], axis=-1)
    return Statistics(jax.device_put(packed), section.noise_quantiles and section.noise_quantiles.sizes)


def _of_search(note: Any) -> Section | None:
    if note is None or np.isnan(note := np.asarray(note)).all():
        return None
    return Section(start_failed=np.asarray(~np.isnan(note[..., 0])), rival=note[..., 1:])


def _search(section: Section) -> np.ndarray:
    flag = np.where(section.start_failed, 1, np.nan).astype(section.rival.dtype)
    return np.concatenate([flag[..., None], section.rival], axis=-1)


def _of_axes(axes: Axes) -> Section:
    coordinates = [Section(name=c.name, axes=list(c.axes), values=c.values, attrs=c.attrs) for c in axes.coordinates]
    return Section(names=list(axes.names), index=list(map(list, axes.levels)), coordinates=coordinates)


def _axes(section: Section) -> Axes:
    coordinates = tuple(Coordinate(c.name, tuple(c.axes), c.values, c.attrs) for c in section.coordinates)
    return Axes(tuple(section.names), tuple(map(tuple, section.index)), coordinates)


def _of_curve(fit: Any) -> Section:
    model, slopes = fit._model, None
    if model.tied:
        slopes = np.asarray(_slopes(fit._trace(model.complete, read=fit._read), fit.params, fit._read))
        slopes = np.swapaxes(slopes, -1, -2)[..., list(model.tied), :][..., fit._free]
    return Section(
        arguments=[Section(name=name, shape=list(shape)) for name, shape in model.shapes] or None,
        columns=_listed(model, "labels"),
        tie_slopes=slopes,
        check=fit._stored.source.check if fit._stored else record(fit),
    )


@interpreted
def _slopes(ties: Program, params: jax.Array, read: Any) -> jax.Array:
    return for_each(params.ndim - 1, lambda params, read: jacobian_of(lambda p: ties(p, read), params)[1], params, read)


def _of_regression(fit: Any) -> Section:
    origin, params, statistics = fit._local
    return Section(
        columns=_listed(fit._model, "labels"),
        intercept=fit._model.intercept,
        has_constant=fit._centred,
        centred=Section(
            origin=origin.x, constant=origin.constant, values=params, statistics=_of_statistics(statistics)
        ),
    )


def _of_solution(fit: Any) -> Section:
    if isinstance(fit._model, SolutionModel):
        return Section(structure=fit._model.structure)
    places = fit._model.unravel(np.arange(len(fit.names), dtype=fit.params.dtype))
    return Section(structure=jax.tree.map(lambda a: np.asarray(a, int), places) if is_storable(places) else None)


def _model(content: Section) -> tuple[Model, dict[str, Any]]:
    """With the fields of a `Fit` that belong to it."""
    section, names, free = content.model, tuple(content.names), _places(content, "free")
    if content.kind == "solution":
        return SolutionModel(names, free, section.structure), {}
    columns = None if section.columns is None else tuple(section.columns)
    if content.kind == "regression":
        near, width = section.centred, len(names) - section.intercept
        local = Local(Origin(near.origin, near.constant), near.values, _statistics(near.statistics))
        fields = {"_centred": section.has_constant, "_local": local}
        return LinearModel(names, free, columns, width, section.intercept), fields
    shapes, tied = tuple((a.name, tuple(a.shape)) for a in section.arguments or ()), _places(content, "tied")
    if shapes and element_names(shapes) != names:
        raise ValueError("the arguments of its model do not match its names")
    return AbsentModel(names, free, columns, shapes, tied), {"_read": [section.tie_slopes] if tied else ()}


def _of_data(fit: Any) -> Section:
    data, grouping = fit._data, getattr(fit, "_grouping", None)
    if not is_storable(data.x):
        raise TypeError(
            f"xdata is a {type(data.x).__name__}, which a file cannot hold. Save with data=False, or fit with an "
            "array, a tuple of arrays or a table."
        )
    y, sigma, cholesky, keep = jax.tree.map(np.asarray, data.observations)
    return Section(
        x=data.x,
        y=y if keep is None else np.where(keep, y, np.nan),
        used=keep,
        sigma=sigma,
        sigma_cholesky=cholesky,
        sigma_x=data.sigma_x,
        x_has_gaps=data.has_gaps,
        group=grouping and np.where(grouping.codes < len(grouping.labels), grouping.codes, -1),
        loss=data.loss.name if data.loss else "linear",
        f_scale=data.loss and np.asarray(data.loss.f_scale),
        jac=data.jac,
    )


def _give_data(fit: Any, content: Section, curve: Callable[[Any], Any]) -> None:
    """`curve` gives the values at some predictors, which show how groups may be laid out."""
    if (data := content.data) is None:
        return
    y = data.y if data.used is None else np.where(data.used, data.y, 1)
    observations = Observations(y, data.sigma, data.sigma_cholesky, data.used)
    box = jax.tree.map(lambda side: side.reshape(-1, side.shape[-1])[0], _box(content))
    loss = as_loss(data.loss, data.f_scale)
    fit._data = Fitted(data.x, observations, data.sigma_x, data.x_has_gaps, box, loss, data.jac)
    if fit.groups is not None:
        grouping = Grouping.of(np.ma.masked_less(data.group, 0), fit._data, curve, omit=True)
        if grouping.labels != tuple(range(len(fit.groups))):
            raise ValueError("the groups of its rows do not match its labels")
        fit._grouping = replace(grouping, labels=fit.groups, names=fit._by)


def _box(content: Section) -> Box:
    return Box() if content.bounds is None else Box(content.bounds.lower, content.bounds.upper)


def _fit(content: Section) -> Any:
    """Without its data, and for a curve without its model."""
    (model, fields), noise, groups = _model(content), content.noise, content.groups
    kind: Any = Regression if content.kind == "regression" else Fit
    if groups is not None:
        kind = GroupedFit if groups.shared is None else GlobalFit
        fields |= {"groups": tuple(groups.labels), "_by": tuple(groups.by)}
        fields |= {} if groups.shared is None else {"shared": tuple(groups.shared)}
    rows, likelihood = content.values.shape[:-1], content.log_likelihood
    stored = Stored(
        content.intervals,
        jax.tree.map(lambda side: np.broadcast_to(side, (*rows, len(model.free))), _box(content)),
        None if likelihood is None else np.broadcast_to(likelihood[(..., *[None] * (kind is GlobalFit))], rows),
        Source(content.refittable, content.model.check if content.kind == "curve" else None),
    )
    words, codes = np.unique(content.status, return_inverse=True)
    fit = kind(
        params=content.values,
        cov=content.covariance,
        status=np.array([Status[word] for word in words], np.int32)[codes].reshape(content.status.shape),
        nit=content.iterations,
        nfev=content.evaluations,
        history=content.history and History(content.history.values, content.history.cost),
        _bounds_met=np.where(content.fixed | (np.array(content.roles) == "tied"), 2, content.at_bound).astype(np.int8),
        _statistics=_statistics(content.statistics),
        _model=model,
        _noise=Noise(noise.kind, noise.weighted, noise.known),
        _evidence=content.barely_determined,
        _blame=content.blamed,
        _search=content.search and _search(content.search),
        _stored=stored,
        **fields,
    )
    fit = jax.device_put(fit)
    fit._axes = content.axes and _axes(content.axes)
    return fit


def _require_shapes(content: Section) -> None:
    """The checksum finds accidents. This finds the mistakes of another program that writes the format."""
    rows, n, free = content.values.shape[:-1], len(content.names), len(_places(content, "free"))
    groups, data = content.groups, content.data
    fits = rows[:-1] if groups and groups.shared is not None else rows
    shapes = {"roles": (n,), "covariance": (*rows, n, n), "intervals": (*rows, n, 2)}
    shapes |= dict.fromkeys(["values", "fixed", "at_bound", "barely_determined"], (*rows, n))
    shapes |= dict.fromkeys(["status", "iterations", "evaluations"], fits)
    pairs = {name: (np.shape(getattr(content, name)), shape) for name, shape in shapes.items()}
    pairs |= {name: (getattr(content.statistics, name).shape, rows) for name in _TOTALS}
    pairs["root"] = content.statistics.root.shape, (*rows, free, free)
    if groups:
        pairs["labels"] = (len(groups.labels),), rows[-1:]
    if data and data.used is not None:
        pairs["used"] = data.used.shape, data.y.shape
    for coordinate in content.axes.coordinates if content.axes else ():
        pairs[f"coordinate {coordinate.name!r}"] = coordinate.values.shape, tuple(rows[i] for i in coordinate.axes)
    for name, (found, wanted) in pairs.items():
        if found != wanted:
            raise ValueError(f"{name} has the shape {found}, and should have {wanted}")
