"""A separate fit for each group of a table."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.batch import batch
from jaxopt_lite.compiler.tracing import Partial, is_eager
from jaxopt_lite.display.progress import warn
from jaxopt_lite.display.report import failures
from jaxopt_lite.fitting.fit import Fit
from jaxopt_lite.fitting.grouped_fit import GroupedFit
from jaxopt_lite.fitting.grouping import Bucket, Grouping, filled
from jaxopt_lite.fitting.model import CurveModel
from jaxopt_lite.fitting.observations import Fitted
from jaxopt_lite.fitting.orthogonal import orthogonal
from jaxopt_lite.fitting.parameters import Parameters
from jaxopt_lite.fitting.recipe import Recipe
from jaxopt_lite.inputs.arrays import is_traced

_FEW = 32  # groups, which do not repay the compilation of a batch
_FIELDS = (
    "params",
    "cov",
    "status",
    "nit",
    "nfev",
    "history",
    "_bounds_met",
    "_statistics",
    "_read",
    "_blame",
    "_search",
)


def typical(fits: GroupedFit, fixed: Any) -> Fit:
    """A fit with the median values, for a start."""
    for name in () if fixed is None or hasattr(fixed, "keys") else [fixed] if isinstance(fixed, str) else fixed:
        is_one = name not in fits._model.places or fits[name].ndim == fits._model.places[name].ndim
        if not is_one and (is_traced(fits) or np.ptp(np.asarray(fits[name]), axis=0).any()):
            raise ValueError(
                f"fixed would hold {name} at p0, where it differs between the groups. Give it one value, or pass each "
                "group's as a column of xdata."
            )
    return replace(fits._at(0), params=median_of(fits.params, fits.success))


def median_of(params: Any, success: Any) -> Any:
    """Over the fits that succeeded, if any did."""
    xp: Any = jnp if is_traced(params) else np
    counts = xp.broadcast_to(xp.asarray(success) | ~xp.any(xp.asarray(success)), params.shape[:1])
    return xp.nanmedian(xp.where(counts[:, None], xp.asarray(params), np.nan), axis=0)


def starts_of_groups(parameters: Parameters, labels: tuple[Any, ...], earlier: GroupedFit | None) -> Any:
    """A row for each group. One that an `earlier` fit has solved starts where that ended."""
    xp: Any = jnp if is_traced((parameters.start, earlier)) else np
    starts = xp.broadcast_to(parameters.start, (len(labels), len(parameters.free)))
    if earlier is None:
        return starts
    rows = np.array([earlier._places.get(label, -1) for label in labels])
    names = [parameters.names[i] for i in parameters.free]
    columns = np.array([earlier.names.index(name) if name in earlier.names else -1 for name in names])
    is_solved = xp.broadcast_to(xp.asarray(earlier.success), earlier.params.shape[:1])[rows] & (rows >= 0)
    found = xp.asarray(earlier.params)[rows][:, columns]
    return xp.where(is_solved[:, None] & (columns >= 0), found, starts).astype(starts.dtype)


def fit_groups(recipe: Recipe, grouping: Grouping, starts: Any) -> GroupedFit:
    if recipe.controls.callback is not None:
        raise ValueError("The fits of groups run together, and cannot call back. Use progress=True or history=True.")
    model = checked_model(recipe, grouping)
    fields = solve_groups(recipe, grouping, starts, bool(model.note))
    fits = GroupedFit.of(grouping, **fields, _model=model, _noise=recipe.noise)
    if is_eager() and not np.all(fits.success):
        warn(" ".join(failures(fits)))
    return fits


def checked_model(recipe: Recipe, grouping: Grouping) -> CurveModel:
    """It is set up for one group here, where an error can be raised."""
    data = grouping.alone(int(np.argmax(grouping.lengths)))
    model, function = recipe.traced(data.x, data.has_gaps)
    problem = recipe.curve(data, function)
    if data.sigma_x is not None:
        orthogonal(problem, recipe.f, data)
    return model


def solve_groups(recipe: Recipe, grouping: Grouping, starts: Any, is_on_host: bool) -> dict[str, Any]:
    """The arrays of the fits, by the names of their fields."""
    progress, recipe = recipe.controls.progress, recipe._replace(controls=recipe.controls._replace(progress=False))

    # Starts are spread over known bounds, and a model on the host is kept within them. A closure leaves them known.
    is_closed = recipe.starts is not None or is_on_host
    solve = partial(_solve, recipe, grouping.form) if is_closed else Partial(_solve, (recipe, grouping.form))

    def solve_all(bucket: Bucket) -> dict[str, Any]:
        arrays = starts[bucket.groups], *grouping.arrays(bucket)
        if not is_eager():
            return jax.vmap(solve)(*arrays)
        if len(bucket.groups) > _FEW or progress:
            return batch(solve, *arrays, progress=progress)
        return jax.tree.map(lambda *rows: np.stack(rows), *map(solve, *arrays))

    return grouping.by_group(list(map(solve_all, grouping.buckets)))


def _solve(recipe: Recipe, form: Fitted, start: Any, *arrays: Any) -> dict[str, Any]:
    fit = recipe._replace(parameters=recipe.parameters._replace(start=start)).fit(filled(form, arrays), is_quiet=True)
    return {name: getattr(fit, name) for name in _FIELDS}
