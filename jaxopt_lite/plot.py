"""Pictures of solves and fits. Each function draws on `ax`, or on a new figure, and returns the axes.

`runs` is a `Result` or `Fit` that was made with `history=True`, a list of them, or a dict of them by label.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxopt_lite.compiler.host_call import PROBING
from jaxopt_lite.compiler.settings import standard_modes
from jaxopt_lite.compiler.tracing import call_given, stage
from jaxopt_lite.display.drawing import (
    COLORS,
    add_legend,
    axes_or_new,
    draw_constraints,
    draw_curve,
    draw_points,
    draw_runs,
    literal,
    look,
    residual_axes,
)
from jaxopt_lite.fitting.fit import Fit
from jaxopt_lite.inputs.arrays import FLOATS, as_floats
from jaxopt_lite.inputs.constraints import as_constraints, as_sides, call_constraint, calls_of
from jaxopt_lite.inputs.faults import require_none
from jaxopt_lite.inputs.labels import has_columns, named_columns, require_aligned, require_symmetric_labels
from jaxopt_lite.inputs.pytrees import as_args
from jaxopt_lite.inputs.variables import as_real
from jaxopt_lite.result import History, Result, names_of
from jaxopt_lite.status import Outcome

_GRID = 80  # points along each side
_CROWD = 1000  # points, beyond which error bars would hide each other


@standard_modes
def path(
    fun: Callable[..., Any], runs: Any, args: Any = (), *, constraints: Any = None, limits: Any = None, ax: Any = None
) -> Any:
    """The steps of runs with two parameters, over the contours of the cost. A ring marks a start, and a star an end.

    Args:
        fun: The cost `fun(x, *args)`, or residuals, whose cost is half the sum of their squares.
        runs: One run, a list, or a dict by label.
        args: Further arguments of `fun`.
        constraints: As for `minimize`. What an inequality rules out is shaded, and an equation is a dashed line.
        limits: A `(low, high)` pair for each parameter. By default the picture holds every step.
        ax: The axes to draw on.
    """
    histories, names, grid, cost, like = _landscape(fun, runs, args, limits)
    equations, margins = _margins(constraints, like, grid)
    ax = axes_or_new(ax)
    # Quantiles spread the lines evenly over a narrow valley and its steep sides.
    levels = np.unique(np.quantile(cost.compressed(), np.linspace(0.04, 0.99, 15) ** 2))
    ax.contour(*grid, cost, levels=levels, colors="0.75", linewidths=0.8, linestyles="solid")
    draw_constraints(ax, grid, equations, margins)
    draw_runs(ax, {label: history.x.T for label, history in histories.items()}, ends=True)
    ax.set(xlabel=names[0], ylabel=names[1], xlim=grid[0][0, [0, -1]], ylim=grid[1][[0, -1], 0])
    return ax


@standard_modes
def surface(fun: Callable[..., Any], runs: Any, args: Any = (), *, limits: Any = None, ax: Any = None) -> Any:
    """Like `path`, on the cost as a surface. Any `ax` must have been made with `projection="3d"`."""
    if ax is not None and ax.name != "3d":
        raise ValueError('ax is flat, but a surface needs three axes. Make it with add_subplot(projection="3d").')
    histories, names, grid, cost, _ = _landscape(fun, runs, args, limits)
    ax = axes_or_new(ax, projection="3d")
    ax.computed_zorder = False  # or the surface would hide the paths on it
    ax.plot_surface(*grid, cost.filled(np.nan), cmap="cividis", alpha=0.45, linewidth=0, rcount=40, ccount=40, zorder=1)
    low, high = np.min(grid, axis=(1, 2)), np.max(grid, axis=(1, 2))
    # 3-D axes do not clip.
    inside = {label: ((low <= x) & (x <= high)).all(axis=1) for label, (x, _) in histories.items()}
    curves = {label: np.where(inside[label], [*x.T, z], np.nan) for label, (x, z) in histories.items()}
    draw_runs(ax, curves, ends=True)
    ax.set(xlabel=names[0], ylabel=names[1], zlabel="cost", xlim=grid[0][0, [0, -1]], ylim=grid[1][[0, -1], 0])
    ax.set_zlim(cost.min(), cost.max())
    ax.set_box_aspect(None, zoom=0.88)  # leaves room for the label of the cost
    ax.locator_params(nbins=5)
    return ax


@standard_modes
def convergence(runs: Any, *, minimum: float | None = None, ax: Any = None) -> Any:
    """The cost of each run against its iterations or epochs, on a logarithmic scale unless it is negative.

    Args:
        runs: One run, a list, or a dict by label.
        minimum: The lowest possible cost. Subtracting it shows the rate of convergence.
        ax: The axes to draw on.
    """
    costs = {label: _history(label, run).cost - float(minimum or 0) for label, run in _labelled(runs).items()}
    ax, values = axes_or_new(ax), np.concatenate(list(costs.values()))
    if (values > 0).any() and (minimum is not None or not (values < 0).any()):
        ax.set_yscale("log")
    if max(lengths := list(map(len, costs.values()))) > 30 * min(lengths):
        ax.set_xscale("symlog", linthresh=1, linscale=0.5)
    else:
        ax.locator_params(axis="x", integer=True)
    draw_runs(ax, {label: (np.arange(len(cost)), cost) for label, cost in costs.items()}, ends=False)
    ax.set(xlabel="iteration", ylabel="cost" if minimum is None else "cost − minimum")
    return ax


@standard_modes
def fit(
    fit: Fit,
    x: Any = None,
    y: Any = None,
    sigma: Any = None,
    *,
    level: float = 0.95,
    label: Any = None,
    groups: Any = None,
    ax: Any = None,
) -> Any:
    """The data, the fitted curve and its confidence band, with the residuals below in `ax.child_axes[0]`.

    With several predictors, it shows measured against predicted values. Complex data shows as two parts. A failed
    fit is labelled so, and has no band. Missing points are left out. Each group of a fit with `by` has its own colour,
    and one that failed shows only its points.

    Args:
        fit: From `curve_fit` or `linear_regression`.
        x: The predictors, laid out as in the fit. Without `x` and `y`, the picture shows `fit.data`.
        y: The measurements.
        sigma: For error bars: one standard deviation, one for each value, or a covariance matrix.
        level: The probability that the band holds the true curve, at each point.
        label: The fit's one entry in the legend, or what comes before the label of each group.
        groups: A list of the groups to draw, at most 12. By default, all.
        ax: The axes to draw on. They give up their lowest quarter to the residuals.
    """
    if getattr(fit, "groups", None) is None:
        if groups is not None:
            raise ValueError("groups is given, but the fit has none. Fit with by=, or leave groups out.")
        return _draw_fit(fit, x, y, sigma, level, label, ax)
    if not (x is None and y is None and sigma is None):
        raise ValueError("A grouped fit shows its own data. Leave out x, y and sigma, or draw one fit.loc[label].")
    for group, member in _members(fit, groups):
        name = str(group) if label is None else f"{label}, {group}"
        ax = _draw_fit(member, None, None, None, level, name, ax, has_curve=bool(member.success))
    return ax


def _members(fit: Any, groups: Any) -> list[tuple[Any, Fit]]:
    """The labels and the fits of the groups to draw."""
    if groups is not None and (isinstance(groups, str) or not np.iterable(groups)):
        raise TypeError(f"groups is {groups!r}. Give a list of labels: groups=[{groups!r}].")
    chosen = fit.groups if groups is None else list(groups)
    example = f"groups={list(fit.groups[:2])}"
    if not 0 < len(chosen) <= len(COLORS):
        raise ValueError(
            f"There are {len(chosen):,} groups to draw, and a picture tells 1 to {len(COLORS)} apart. "
            f"Choose some, as in {example}."
        )
    if strays := [group for group in chosen if group not in fit.groups]:
        raise ValueError(f"groups holds {strays[0]!r}, which is not in fit.groups. Give labels, as in {example}.")
    return [(group, fit.loc[group]) for group in chosen]


def _draw_fit(fit: Fit, x: Any, y: Any, sigma: Any, level: float, label: Any, ax: Any, has_curve: bool = True) -> Any:
    if not isinstance(fit, Fit):
        raise TypeError(f"fit is {type(fit).__name__}. Give what curve_fit or linear_regression returned, whole.")
    _require_single("fit", fit)
    if x is None and y is None:
        x, y, sigma = fit.data if sigma is None else (*fit.data[:2], sigma)
    require_aligned(y=y, x=x, sigma=sigma)
    predicted, measured = np.asarray(fit.predict(x)), np.asarray(as_floats(y, "y"))
    if predicted.ndim and predicted.squeeze().shape != measured.squeeze().shape:
        raise ValueError(f"y has shape {measured.shape}, but the model gives {predicted.shape}. Give the fit's data.")
    predicted, errors = np.resize(predicted, measured.size), _error_bars(sigma, measured)
    inputs = fit._model.convert(x)
    first, *others = jax.tree.leaves(inputs) or [None]
    is_curve = not others and np.isrealobj(first) and np.shape(np.squeeze(first)) == (measured.size,)
    measured = np.where(errors == np.inf, np.nan, measured.ravel())
    if is_curve and has_curve:
        grid, *band = _curve(fit, inputs, np.ravel(first), predicted, level)

    ax = axes_or_new(ax)
    below, entries, is_crowd = residual_axes(ax), [], measured.size > _CROWD
    bars = None if sigma is None else np.where(np.isfinite(errors), errors, np.nan)
    residuals, failed = measured - predicted * (1 if has_curve else np.nan), "" if fit.success else " (failed)"
    parts: dict[str, Any] = {", real": np.real, ", imaginary": np.imag} if np.iscomplexobj(measured) else {"": np.real}
    for suffix, part in parts.items():
        index, across = len(below.containers), np.ravel(first) if is_curve else part(predicted)
        handle = draw_points(ax, across, part(measured), bars, index, is_crowd)
        draw_points(below, across, part(residuals), bars, index, is_crowd)
        own = [(handle, "data" + suffix)]
        if has_curve:
            ends = np.fmin.reduce(across), np.fmax.reduce(across)
            line: tuple[Any, Any, str] = (grid, part(band[0]), "-") if is_curve else (ends, ends, "--")
            handle = draw_curve(ax, *line, index, is_crowd, has_marker=label is not None)
            own.append((handle, ("fit" if is_curve else "measured = predicted") + suffix + failed))
        if is_curve and has_curve and np.isfinite(band[1]).any():
            shade = ax.fill_between(grid, part(band[1]), part(band[2]), color=look(index)[0], alpha=0.2, linewidth=0)
            own.append((shade, f"{100 * level:g} % confidence{suffix}"))
        entries += own if label is None else [(handle, f"{label}{suffix}{failed}")]
    add_legend(ax, entries)
    across_name = _name(inputs if isinstance(inputs, Mapping) else x, "x") if is_curve else "predicted"
    ax.set(xlabel=across_name, ylabel=_name(y, "y" if is_curve else "measured"))
    return ax


def _name(data: Any, default: str) -> str:
    """The label of a Series, or of the one column of a table."""
    name = next(iter(named_columns(data, None)), None) if has_columns(data) else getattr(data, "name", None)
    return literal(default if name is None else name)


def _labelled(runs: Any) -> dict[Any, Any]:
    if isinstance(runs, list | tuple):
        runs = {f"run {index + 1}": run for index, run in enumerate(runs)}
    runs = dict(runs) if isinstance(runs, Mapping) else {None: runs}
    if not runs or not all(isinstance(run, Outcome) for run in runs.values()):
        found = next((type(run).__name__ for run in runs.values() if not isinstance(run, Outcome)), "nothing")
        raise TypeError(f"runs holds {found}. Give a Result or a Fit, a list of them, or a dict of them by label.")
    return runs


def _require_single(name: str, run: Any) -> None:
    if run.status.ndim:
        raise ValueError(
            f"{name} is a batch of shape {run.status.shape}. Pick one: jax.tree.map(lambda a: a[i], batch)."
        )


def _history(label: Any, run: Any) -> History:
    """On the host, with a flat row for each point, and without the padding that `jit` leaves."""
    name = "The run" if label is None else f"The run {label!r}"
    _require_single(name, run)
    if run.history is None:
        raise ValueError(f"{name} has no history. Solve it with history=True.")
    x = jax.tree.map(as_real, run._solved(run.history.x)) if isinstance(run, Result) else run.history.x
    x, cost = jax.tree.map(lambda leaf: np.asarray(leaf, float)[: int(run.nit) + 1], (x, run.history.cost))
    return History(np.hstack([leaf.reshape(len(cost), leaf[0].size) for leaf in jax.tree.leaves(x)]), cost)


def _landscape(fun: Callable[..., Any], runs: Any, args: Any, limits: Any) -> tuple[Any, ...]:
    """The histories, the names of the two parameters, a grid of them, the cost on it, and a point as `fun` takes it."""
    runs, args = _labelled(runs), as_args(args)
    histories = {label: _history(label, run) for label, run in runs.items()}
    if counts := {history.x.shape[1] for history in histories.values()} - {2}:
        raise ValueError(
            f"A picture of the cost needs 2 parameters, but a run has {min(counts)}. Use plot.convergence."
        )
    solutions = [run.x for run in runs.values() if isinstance(run, Result)]
    if any(getattr(leaf, "dtype", object) not in FLOATS for leaf in jax.tree.leaves(solutions)):
        raise ValueError("A picture of the cost needs a start of real numbers alone. Use plot.convergence.")
    if limits is None:
        points = np.ma.masked_invalid(np.vstack([history.x for history in histories.values()]))
        low, high = points.min(axis=0).data, points.max(axis=0).data
        # A parameter that stood still takes the range of the other.
        margin = np.where(high - low > 1e-9 * abs(high), high - low, max(*(high - low), *abs(high) / 10) or 1) / 4
        limits = np.transpose([low - margin, high + margin])
    if (limits := as_floats(limits, "limits")).shape != (2, 2) or not (np.diff(limits) > 0).all():
        raise ValueError(f"limits is {limits.tolist()}. Give a (low, high) pair for each of the 2 parameters.")
    run = next(iter(runs.values()))
    x, names = (run.params, run.names) if isinstance(run, Fit) else (run.x, names_of(run.x))
    function = stage(call_given, x, fun, *args).taking(PROBING)

    def cost(point: Any) -> jax.Array:
        values = ravel_pytree(function(point))[0]
        return values[0] if values.size == 1 else jnp.sum(abs(values) ** 2) / 2

    grid = np.meshgrid(*(np.linspace(start, stop, _GRID) for start, stop in limits))
    if not np.isfinite(costs := _on_grid(cost, x, grid)).any():
        raise ValueError(f"fun is NaN or infinite throughout {limits.tolist()}. Give limits within which it is finite.")
    return histories, list(map(literal, names)), grid, np.ma.masked_invalid(costs), x


def _on_grid(function: Callable[[Any], jax.Array], like: Any, grid: Any) -> np.ndarray:
    """The values of a function of points in the structure of `like`. The two axes of the grid come first."""
    flat, unravel = ravel_pytree(like)
    points = np.stack(grid, axis=-1, dtype=flat.dtype).reshape(-1, 2)
    values = jax.lax.map(lambda point: function(unravel(point)), points, batch_size=16)
    return np.asarray(values, float).reshape(_GRID, _GRID, *values.shape[1:])


def _margins(constraints: Any, like: Any, grid: Any) -> tuple[Any, Any]:
    """On the grid: by how much each equation is missed, and by how much each limit of an inequality is kept."""
    constraints = as_constraints(constraints)
    if not (calls := calls_of(constraints)[0]):
        return [], []
    function = stage(_call_constraints, like, calls).taking(PROBING)
    lower, upper = map(np.asarray, as_sides(constraints, function.output, np.dtype(float)))
    values = _on_grid(lambda point: ravel_pytree(function(point))[0], like, grid)
    rows = list(zip(np.moveaxis(values, -1, 0), lower, upper, strict=True))
    limits = [(value, *side) for value, low, high in rows if low < high for side in ((low, 1), (high, -1))]
    margins = [sign * (value - limit) for value, limit, sign in limits if np.isfinite(limit)]
    return [value - low for value, low, high in rows if low == high], margins


def _call_constraints(x: Any, calls: list[Any]) -> list[Any]:
    return [call_constraint(x, *call) for call in calls]


def _error_bars(sigma: Any, y: np.ndarray) -> np.ndarray:
    errors = np.asarray(as_floats(0 if sigma is None else sigma, "sigma"))
    if y.ndim == 1 and errors.shape == y.shape * 2:
        require_symmetric_labels(sigma, "sigma")
        return np.sqrt(errors.diagonal())
    if errors.shape not in (y.shape, (), (1,)):
        raise ValueError(f"sigma has shape {errors.shape}. Give one number, or one for each of y's {y.shape}.")
    require_none(errors, errors < 0, "sigma is negative", "Give standard deviations.")
    return np.broadcast_to(errors, y.shape).ravel()


def _grid(x: np.ndarray) -> np.ndarray:
    """Rising values, filled in for both a linear and a logarithmic axis: the caller may set either, at any time."""
    sides = [side for side in (x[x < 0], x[x > 0]) if side.size]
    between = np.concatenate([np.linspace(x[0], x[-1], 500), *(np.geomspace(side[0], side[-1], 500) for side in sides)])
    return np.union1d(x, between.clip(x[0], x[-1]))


def _curve(fit: Fit, inputs: Any, x: np.ndarray, predicted: np.ndarray, level: float) -> list[np.ndarray]:
    """Rising values of the one predictor, with the model and its band at each."""

    def band(inputs: Any, size: int) -> list[np.ndarray]:
        return [np.resize(np.asarray(side), size) for side in fit.predict(inputs, "confidence", level)]

    rows = np.argsort(x)
    if not len(rows := rows[np.isfinite(x[rows])]):
        raise ValueError("x has no finite value, so there is no curve to draw. Give the fit's data.")
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), 3 * _CROWD), dtype=int)]
    grid = _grid(x[rows])
    # A model that mixes rows, or that holds an array as long as the data, has a meaning only at the data.
    with contextlib.suppress(TypeError, ValueError, IndexError):
        fine = band(jax.tree.map(lambda a: grid.reshape([-1 if n > 1 else 1 for n in a.shape]), inputs), grid.size)
        gap = abs(fine[0][np.searchsorted(grid, x[rows])] - predicted[rows])
        if not (gap > 1e-5 * np.fmax.reduce(abs(predicted))).any():
            return [grid, *fine]
    return [x[rows], *(side[rows] for side in band(inputs, x.size))]
