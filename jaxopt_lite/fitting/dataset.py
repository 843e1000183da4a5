"""A `Fit` as an xarray Dataset."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxopt_lite.display.extras import import_extra
from jaxopt_lite.inputs.labels import Axes

_FIGURES = "success", "status", "rss", "nobs", "dof", "r2"


def to_dataset(fit: Any, level: float, method: str) -> Any:
    xr, pd = import_extra("xarray", "to_xarray"), import_extra("pandas", "to_xarray")
    axes = (fit._axes or Axes()).padded(fit.params.ndim - 1 - (fit.groups is not None))
    if fit.groups is not None:
        columns = zip(*fit.groups, strict=True) if len(fit._by) > 1 else [fit.groups]
        levels = [pd.Index(list(column), tupleize_cols=False) for column in columns]
        axes = axes.followed_by(fit._by[0] if len(levels) == 1 else "group", list(zip(fit._by, levels, strict=True)))
    taken: set[Hashable] = set()

    def unique(name: Any) -> Hashable:
        """The user's names come first, and a later one that is the same gets an underscore."""
        while name in taken:
            name = f"{name}_"
        taken.add(name)
        return name

    dims = [unique(f"dim_{i}" if name is None else name) for i, name in enumerate(axes.names)]
    names = {index[0]: dim for dim, index in zip(dims, axes.levels, strict=True) if len(index) == 1}
    names |= {
        k: unique(f"level_{k}" if c.name is None else c.name) for k, c in enumerate(axes.coordinates) if k not in names
    }
    coords = {names[k]: ([dims[i] for i in c.axes], c.values, c.attrs) for k, c in enumerate(axes.coordinates)}
    dims += unique("parameter"), unique("other_parameter")
    coords |= {dim: ([dim], list(fit.names), {}) for dim in dims[-2:]}
    arrays = fit.columns(level, method) | {"cov": fit.cov} | {name: getattr(fit, name) for name in _FIGURES}
    variables = {unique(name): (dims[: array.ndim], np.array(array)) for name, array in arrays.items()}
    stacked = {dim: [names[k] for k in index] for dim, index in zip(dims, axes.levels, strict=False) if len(index) > 1}
    return xr.Dataset(variables, coords, {"level": level}).set_index(stacked).copy(deep=True)
