"""A long table, cut into groups and laid out in a few rectangles that can each be one batch."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.passes.rows import treats_rows_alike
from jaxopt_lite.fitting.observations import Fitted, Observations
from jaxopt_lite.inputs.arrays import is_traced
from jaxopt_lite.inputs.faults import locate
from jaxopt_lite.inputs.labels import has_columns, named_columns

_SPARE = 2**15  # rows of padding, which take less time than compiling for another length
_ROUND = 8  # rows, so that other data of about the same lengths compiles nothing


class Bucket(NamedTuple):
    """Groups that are padded to one length, with copies of their last rows."""

    groups: np.ndarray
    rows: np.ndarray  # of the table, for each of those groups
    is_own: np.ndarray


@dataclass(eq=False)
class Grouping:
    labels: tuple[Hashable, ...]  # as first seen
    names: tuple[Hashable, ...]  # of the columns that they come from
    codes: np.ndarray  # the group of each row. One with no label has the number of groups
    data: Fitted
    buckets: list[Bucket]

    @classmethod
    def of(cls, by: Any, data: Fitted, model: Callable[[Any], Any], omit: bool) -> "Grouping":
        """`model` gives the values at some predictors, and shows whether they may be padded."""
        labels, names, codes = _read_labels(by, omit)
        y, sigma, cholesky, keep = data.observations
        if y.shape[:1] != codes.shape:
            raise ValueError(f"by has {len(codes):,} labels, but ydata has shape {y.shape}. Give one for each row.")
        if cholesky is not None:
            raise ValueError("With by, sigma cannot be a covariance matrix. Give one sigma for each value.")
        if not (has_label := codes < len(labels)).all():
            keep = has_label.reshape(-1, *[1] * (y.ndim - 1)) & (np.ones(y.shape, bool) if keep is None else keep)
        sigma = None if sigma is None else sigma + np.zeros(y.shape, sigma.dtype)
        grouping = cls(labels, names, codes, data._replace(observations=Observations(y, sigma, None, keep)), [])
        if all(grouping._row_axis(leaf) is None for leaf in jax.tree.leaves(data.x)):
            raise ValueError(f"With by, xdata needs a value for each of the {len(codes):,} rows of ydata.")
        lengths = grouping.lengths
        may_pad = lengths.min() < lengths.max() and treats_rows_alike(model, grouping._x_like, max(lengths.min(), 2))
        grouping.buckets = [grouping._bucket(*part) for part in _partition(lengths, may_pad)]
        return grouping

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.bincount(self.codes)[: len(self.labels)]

    @functools.cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self.codes, kind="stable")

    def _bucket(self, groups: np.ndarray, length: int) -> Bucket:
        firsts, lengths = (np.cumsum(self.lengths) - self.lengths)[groups, None], self.lengths[groups, None]
        return Bucket(
            groups, self._order[firsts + np.minimum(np.arange(length), lengths - 1)], np.arange(length) < lengths
        )

    def arrays(self, bucket: Bucket, may_be_empty: bool = False) -> list[Any]:
        """What differs between the groups, with those along the first axis. `filled` takes one group's part."""
        x, sigma_x, observations = self.data.x, self.data.sigma_x, self.data.observations
        xp: Any = jnp if is_traced((x, sigma_x, observations)) else np

        def taken(array: Any, axis: int) -> Any:
            return xp.moveaxis(xp.take(array, bucket.rows, axis), axis, 0)

        axes = ((leaf, self._row_axis(leaf)) for leaf in jax.tree.leaves((x, sigma_x)))
        predictors = [taken(leaf, axis) for leaf, axis in axes if axis is not None]
        y, sigma, _, keep = jax.tree.map(lambda array: taken(array, 0), observations)
        if keep is not None or not bucket.is_own.all():
            is_own = bucket.is_own.reshape(bucket.is_own.shape + (1,) * (y.ndim - 2))
            keep = is_own & (np.ones(y.shape, bool) if keep is None else keep)
            has_any = keep.any(axis=tuple(range(1, y.ndim)), keepdims=True) | may_be_empty
            # A group with nothing left must fail, so it keeps a NaN.
            y, keep = xp.where(keep, y, xp.where(has_any, 1, np.nan).astype(y.dtype)), keep | (is_own & ~has_any)
        return [*predictors, *jax.tree.leaves((y, sigma, keep))]

    @property
    def form(self) -> Fitted:
        """What all groups have in common, with a blank in the place of each of their `arrays`."""
        data = self.data
        x, sigma_x = jax.tree.map(lambda leaf: leaf if self._row_axis(leaf) is None else ..., (data.x, data.sigma_x))
        observations = Observations(..., None if data.observations.sigma is None else ..., None, ...)
        return data._replace(x=x, sigma_x=sigma_x, observations=observations)

    def alone(self, group: int) -> Fitted:
        """The data of one group, without padding."""
        return filled(
            self.form, [array[0] for array in self.arrays(self._bucket(np.array([group]), self.lengths[group]))]
        )

    def by_group(self, parts: list[Any]) -> Any:
        """Pytrees of arrays, one for each bucket, as one with the groups in order."""
        back, xp = (
            np.argsort(np.concatenate([bucket.groups for bucket in self.buckets])),
            jnp if is_traced(parts) else np,
        )
        return parts[0] if len(parts) == 1 else jax.tree.map(lambda *arrays: xp.concatenate(arrays)[back], *parts)

    def by_row(self, parts: list[Any]) -> jax.Array:
        """Padded values, one array for each bucket, in the order of the table."""
        xp: Any = jnp if is_traced(parts) else np
        rows = np.concatenate([bucket.rows[bucket.is_own] for bucket in self.buckets])
        places = np.zeros(len(self.codes), int)
        places[rows] = np.arange(len(rows))
        return xp.concatenate([xp.asarray(part)[b.is_own] for part, b in zip(parts, self.buckets, strict=True)])[places]

    def _row_axis(self, leaf: Any) -> int | None:
        """As in SciPy, several predictors are the rows of an array, unless only its columns can be."""
        shape, count = getattr(leaf, "shape", ()), len(self.codes)
        if shape[-1:] == (count,) and shape != self.data.observations.values.shape:
            return len(shape) - 1
        return 0 if shape[:1] == (count,) else None

    def _x_like(self, length: int) -> Any:
        def like(leaf: Any) -> Any:
            if (axis := self._row_axis(leaf)) is None:
                return leaf
            return jax.ShapeDtypeStruct((*leaf.shape[:axis], length, *leaf.shape[axis + 1 :]), leaf.dtype)

        return jax.tree.map(like, self.data.x)


def filled(form: Fitted, arrays: Any) -> Fitted:
    """The data of a group. Its arrays end with a mask only if there is a gap or padding."""
    rest = iter(arrays)
    x, sigma_x, observations = jax.tree.map(
        lambda leaf: next(rest, None) if leaf is ... else leaf, (form.x, form.sigma_x, form.observations)
    )
    return form._replace(x=x, sigma_x=sigma_x, observations=observations)


def _partition(lengths: np.ndarray, may_pad: bool) -> list[tuple[np.ndarray, int]]:
    """The groups and the length of each bucket. Padding about doubles the rows at most."""
    parts, rest = [], np.argsort(-lengths, kind="stable")
    while len(rest):
        own = lengths[rest]
        length = own[0] + -own[0] % _ROUND * may_pad
        fits = np.cumsum(length - 2 * own) <= _SPARE if may_pad else own == length
        parts.append((np.sort(rest[: fits.sum()]), int(length)))
        rest = rest[fits.sum() :]
    return parts


def _read_labels(by: Any, omit: bool) -> tuple[tuple[Hashable, ...], tuple[Hashable, ...], np.ndarray]:
    if isinstance(by, jax.core.Tracer | str) or not hasattr(by, "__len__"):
        raise TypeError(
            "by needs the label of each row, such as a table's column, and not its name. Under jit or vmap, close "
            "over the labels."
        )
    if has_columns(by):
        names, columns = zip(*named_columns(by, None).items(), strict=True)
    else:
        are_columns = isinstance(by, list | tuple) and len(by) and (type(by[0]) is list or getattr(by[0], "ndim", 0))
        columns = tuple(by) if are_columns else (by,)
        names = tuple(getattr(column, "name", None) or "group" for column in columns)
    if any(getattr(column, "ndim", 1) != 1 for column in columns) or len(set(map(len, columns))) > 1:
        raise ValueError("by must have one label for each row, or be a table of several such columns.")
    lists = list(map(_as_list, columns))
    items = lists[0] if len(lists) == 1 else list(zip(*lists, strict=True))
    seen = dict.fromkeys(items)
    labels = tuple(label for label in seen if not _is_missing(label))
    seen = dict.fromkeys(seen, len(labels)) | {label: code for code, label in enumerate(labels)}
    codes = np.fromiter(map(seen.__getitem__, items), int, len(items))
    if not labels or (len(seen) > len(labels) and not (omit or any(map(np.ma.is_masked, columns)))):
        raise ValueError(f'by has no label{locate(codes == len(labels))}. Remove those, or pass nan_policy="omit".')
    return labels, names, codes


def _as_list(column: Any) -> list[Any]:
    column = column.values if hasattr(column, "dims") else column
    if isinstance(column, np.ndarray) and column.dtype.kind in "mM":  # which `tolist` would turn into integers
        return list(column)
    return column.tolist() if hasattr(column, "tolist") else list(column)


def _is_missing(label: Any) -> bool:
    """None, NaN, NaT and pandas' NA: none but the first equals itself."""
    if type(label) is tuple:
        return any(map(_is_missing, label))
    return label is None or not (isinstance(is_same := label == label, bool | np.bool_) and is_same)
