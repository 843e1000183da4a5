"""The labels of pandas and xarray. Those libraries pair values by label and JAX by position, so the two must agree."""

import itertools
import numbers
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxopt_lite.display.table import join

# Arguments whose columns, or further dimensions, are separate predictors and no axis of the measurements.
_PREDICTORS = ("x", "X", "xdata", "sigma_x", "by")


class _Axis(NamedTuple):
    name: Hashable | None
    size: int
    labels: Any = None  # a pandas Index
    is_columns: bool = False


class _Labelled(NamedTuple):
    argument: str
    name: str  # as the user would write it
    axes: tuple[_Axis, ...]
    coordinates: dict[Hashable, Any] | None  # of a DataArray, besides those that index its axes
    variables: Any = None  # all the coordinates of a DataArray

    @property
    def names(self) -> list[Hashable]:
        return [axis.name for axis in self.axes]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)


class Coordinate(NamedTuple):
    name: Hashable | None
    axes: tuple[int, ...]  # along which it varies
    values: np.ndarray
    attrs: dict[Any, Any]


class Axes(NamedTuple):
    """The labels of the leading axes of a batch, in a form that needs neither library."""

    names: tuple[Hashable | None, ...] = ()
    levels: tuple[tuple[int, ...], ...] = ()  # for each axis, the places of the coordinates that index it
    coordinates: tuple[Coordinate, ...] = ()

    def followed_by(self, name: Hashable | None, levels: list[tuple[Any, Any]], attrs: Any = ()) -> "Axes":
        """With one more axis, and the name and the labels of each of its levels."""
        new = [Coordinate(key, (len(self.names),), np.array(labels), dict(attrs)) for key, labels in levels]
        places = tuple(range(len(self.coordinates), len(self.coordinates) + len(new)))
        return Axes((*self.names, name), (*self.levels, places), (*self.coordinates, *new))

    def padded(self, ndim: int) -> "Axes":
        """With further axes that have no labels."""
        return self if len(self.names) >= ndim else self.followed_by(None, []).padded(ndim)

    def product(self, pd: Any, shape: tuple[int, ...], last: Any) -> Any:
        """A MultiIndex with a row for each place in `shape` and each label of the index `last`."""
        names, index, coordinates = self.padded(len(shape))
        *places, own = np.indices((*shape, len(last))).reshape(len(shape) + 1, -1)
        columns = [(c.name, cast(Any, c.values)) for c in coordinates]
        levels = [
            pd.Index(labels, name=key, tupleize_cols=False)[rows]
            for name, size, chosen, rows in zip(names, shape, index, places, strict=True)
            for key, labels in [columns[k] for k in chosen] or [(name, range(size))]
        ]
        return pd.MultiIndex.from_arrays([*levels, last[own]])


def leading_axes(shape: tuple[int, ...], arrays: Any) -> Axes | None:
    """What the labelled arrays of a pytree, which are aligned, say about their first axes. None if nothing."""
    found = [array for array in _find(arrays, "arrays", "arrays") if array.shape[: len(shape)] == shape]
    variables = {key: array for each in reversed(found) for key, array in (each.variables or {}).items()}
    axes = Axes()
    for place in range(len(shape)):
        along = [array.axes[place] for array in found]
        name = next((axis.name for axis in along if axis.name is not None), None)
        labels: Any = next((axis.labels for axis in along if axis.labels is not None), None)
        keys = [] if labels is None else labels.names if labels.nlevels > 1 else [name]
        levels = [(key, labels.get_level_values(k)) for k, key in enumerate(keys)]
        axes = axes.followed_by(name, levels, variables[name].attrs if name in variables else ())
    known = {*axes.names, *(coordinate.name for coordinate in axes.coordinates)}
    others = [
        Coordinate(key, tuple(map(axes.names.index, array.dims)), np.array(array.values), dict(array.attrs))
        for key, array in variables.items()
        if key not in known and set(array.dims) <= set(axes.names)
    ]
    return axes._replace(coordinates=(*axes.coordinates, *others)) if found else None


def require_aligned(leading: int = 0, /, **arguments: Any) -> None:
    """Refuse arrays whose labels say that their values belong together otherwise than by position.

    Args:
        leading: How many of the first axes count the same rows in every array, whatever they are called.
        arguments: Arrays, tables or pytrees of them, by the names that the user knows.
    """
    _compare_all(arguments, leading, strict=True)


def require_same_order(**arguments: Any) -> None:
    """Like `require_aligned`, for arrays that may be unrelated. Only a label that two of them share must line up."""
    _compare_all(arguments, 0, strict=False)


def require_symmetric_labels(matrix: Any, name: str) -> None:
    """Refuse a covariance matrix whose columns are in another order than its rows."""
    for array in _find(matrix, name, name):
        rows, columns = array.axes
        if not _agree(rows, columns, strict=False):
            raise ValueError(
                f"{name} is a covariance matrix whose rows and columns are in different orders. Sort both alike."
            )


def has_columns(data: Any) -> bool:
    """Whether this is a table: a dict, a Dataset, or a DataFrame of any library."""
    return isinstance(data, Mapping) or hasattr(data, "columns")


def named_columns(table: Any, labels: tuple[Hashable, ...] | None) -> dict[Hashable, Any]:
    """These columns, or all, of a table or a labelled row."""
    present = list(table.keys() if hasattr(table, "keys") else getattr(table, "column_names", table.columns))
    if len(set(present)) < len(present):
        raise ValueError(
            f"The table has two columns named {max(present, key=present.count)!r}. Rename one, or drop it."
        )
    if missing := [repr(label) for label in labels or () if label not in present]:
        raise ValueError(f"x lacks the column {join(missing)}. It has {join(list(map(repr, present)) or ['none'])}.")
    return {label: table[label] for label in (present if labels is None else labels)}


def as_pandas(value: Any) -> Any:
    """A DataArray whose last axis has labels, as a Series or a DataFrame. Anything else as it is."""
    is_table = _is_data_array(value) and value.ndim in (1, 2) and value.dims[-1] in value.indexes
    return value.to_pandas() if is_table else value


def _is_data_array(value: Any) -> bool:
    return hasattr(type(value), "coords") and not isinstance(value, Mapping)


def _find(value: Any, argument: str, name: str, outer: tuple[_Axis, ...] = ()) -> Iterator[_Labelled]:
    """The labelled arrays in a pytree. Each list around one is an axis in front of its own."""
    if value is None or isinstance(value, np.ndarray | jax.Array | numbers.Number):
        return
    if hasattr(type(value), "iloc"):
        indexes = value.axes[:1] if argument in _PREDICTORS else value.axes
        axes = (_Axis(index.name, len(index), index, place == 1) for place, index in enumerate(indexes))
        yield _Labelled(argument, name, (*outer, *axes), None)
    elif _is_data_array(value):
        axes = (_Axis(dim, size, value.indexes.get(dim)) for dim, size in value.sizes.items())
        others = {key: array for key, array in value.coords.variables.items() if array.ndim and key not in value.dims}
        # The items of a list may each have another value of a scalar coordinate.
        variables = {key: array for key, array in value.coords.variables.items() if array.ndim or not outer}
        yield _Labelled(argument, name, (*outer, *axes), others, variables)
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from _find(part, argument, f"{name}[{key!r}]", outer)
    elif isinstance(value, list | tuple):
        outer += (_Axis(None, len(value)),) if isinstance(value, list) else ()
        for index, part in enumerate(() if set(map(type, value)) <= {float, int, np.float64} else value):
            yield from _find(part, argument, f"{name}[{index}]", outer)
    else:
        for path, part in jax.tree.leaves_with_path(value):
            yield from _find(part, argument, name + jax.tree_util.keystr(path), outer) if path else ()


def _compare_all(arguments: dict[str, Any], leading: int, strict: bool) -> None:
    firsts: dict[Hashable, _Labelled] = {}  # one of each layout stands for the rest
    for argument, value in arguments.items():
        for array in _find(value, argument, argument):
            for first in firsts.values():
                _compare(first, array, leading, strict)
            layout = ((axis.name, axis.size, axis.labels is None) for axis in array.axes)
            firsts.setdefault((argument, *layout, *(array.coordinates or ())), array)


def _compare(first: _Labelled, other: _Labelled, leading: int, strict: bool) -> None:
    shared = [name for name in first.names if name is not None and name in other.names]
    places = [(first.names.index(name), other.names.index(name)) for name in shared]
    if any(j > k for (_, j), (_, k) in itertools.pairwise(places)) or any(
        i != j and min(i, j) < leading for i, j in places
    ):
        raise ValueError(
            f"{other.name} has the dimensions {tuple(filter(None, other.names))}, but {first.name} has "
            f"{tuple(filter(None, first.names))}. Use .transpose() to put those that they share in the same "
            f"order{', with the rows first' if leading else ''}."
        )
    for i, j in _pairs(first, other, places, leading):
        expected, found = first.axes[i], other.axes[j]
        if not _agree(expected, found, strict and (i < leading or not (expected.is_columns or found.is_columns))):
            what = (
                "columns"
                if found.is_columns
                else "index labels"
                if other.coordinates is None
                else f"{found.name!r} coordinates"
            )
            raise _misaligned(first, other, what)
    for key, expected in (first.coordinates or {}).items():
        found = (other.coordinates or {}).get(key, expected)
        if found.shape == expected.shape and not found.equals(expected):
            raise _misaligned(first, other, f"{key!r} coordinates")


def _pairs(first: _Labelled, other: _Labelled, named: list[tuple[int, int]], leading: int) -> list[tuple[int, int]]:
    """The places of the axes that run along each other: by name, then by position, then by length."""
    pairs = named + [(i, i) for i in range(min(leading, len(first.axes), len(other.axes))) if (i, i) not in named]
    has_predictors = first.argument in _PREDICTORS or other.argument in _PREDICTORS
    are_named = first.coordinates is not None and other.coordinates is not None
    if are_named and (first.argument == other.argument or (named and has_predictors)):
        return pairs  # their other dimensions are different ones, such as the two sides of a grid
    if first.shape == other.shape:
        rest = [(i, i) for i in range(len(first.axes))]
    else:
        labelled = ([i for i, axis in enumerate(a.axes) if axis.labels is not None] for a in (first, other))
        rest = [(i, j) for i, j in itertools.product(*labelled) if first.shape[i] == other.shape[j]]
        rest.sort(key=lambda pair: not first.axes[pair[0]].labels.equals(other.axes[pair[1]].labels))
    for i, j in rest:
        pairs += [(i, j)] if all(i != a and j != b for a, b in pairs) else []
    return pairs


def _agree(a: _Axis, b: _Axis, strict: bool) -> bool:
    """Unless `strict`, labels may differ, as the columns "a" and "error of a" do, but may not change places."""
    if a.labels is None or b.labels is None or a.size != b.size or a.labels.equals(b.labels):
        return True
    if strict:
        return False
    shared = set(a.labels) & set(b.labels)
    return all(p == q for p, q in zip(a.labels, b.labels, strict=True) if p in shared or q in shared)


def _misaligned(first: _Labelled, other: _Labelled, what: str) -> ValueError:
    method = ".reindex()" if other.coordinates is None else ".sel() or .sortby()"
    return ValueError(
        f"{other.name} has other {what} than {first.name}, or another order, so it is unclear which values belong "
        f"together. Use {method} to give them the same labels, or .to_numpy() to pair them by position."
    )
