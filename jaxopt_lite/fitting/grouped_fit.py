"""What a fit with `by=` returns."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.batch import batch
from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.compiler.settings import standard_methods, standard_modes
from jaxopt_lite.compiler.tracing import is_eager
from jaxopt_lite.display.table import join
from jaxopt_lite.fitting.fit import Fit
from jaxopt_lite.fitting.grouping import Bucket, Grouping, filled
from jaxopt_lite.fitting.nonlinearity import Evidence
from jaxopt_lite.fitting.refit import curve_at
from jaxopt_lite.inputs.arrays import is_traced
from jaxopt_lite.problems.box import Box
from jaxopt_lite.result import is_readable


@jax.tree_util.register_dataclass
@dataclass(eq=False, repr=False)
@standard_methods
class GroupedFit(Fit):
    """A `Fit` for each group, with the groups along the first axis of each array.

    `data` and `residuals` keep the order of the table.

    Attributes:
        groups: The labels, in the order in which they first appear.
    """

    groups: tuple[Hashable, ...] = field(metadata=STATIC, kw_only=True)
    _by: tuple[Hashable, ...] = field(metadata=STATIC, kw_only=True)  # the names of the labels' columns
    _limits: Box | None = field(default=None, kw_only=True)  # which outlast the data, in a transformation
    _grouping = cast(Any, None)  # no field, like `_data`

    @classmethod
    def of(cls, grouping: Grouping, **parts: Any) -> Self:
        fit = cls(**parts, groups=grouping.labels, _by=grouping.names, _limits=grouping.data.box)
        fit = fit if is_traced(fit) else jax.device_put(fit)
        fit._grouping, fit._data = grouping, grouping.data
        return fit

    @property
    def loc(self) -> Mapping[Hashable, Fit]:
        """The `Fit` of each group, by its label."""
        return _ByLabel(self)

    @functools.cached_property
    @standard_modes
    def barely_determined(self) -> np.ndarray:
        """As for one fit."""
        if self._grouping is None or self._evidence is not None:
            self._require_one()
            return super().barely_determined
        f, free = self._model.function([array[0] for array in self._read]), self._model.free  # type: ignore[attr-defined]

        def evidence(params: jax.Array, *arrays: jax.Array) -> Evidence:
            return Evidence.of(curve_at(f, params, free, filled(self._grouping.form, arrays), self._noise), self._noise)

        def flags(bucket: Bucket) -> np.ndarray:
            fits = self._at(bucket.groups)
            fits._evidence = jax.vmap(evidence)(fits.params, *self._grouping.arrays(bucket))
            return fits.barely_determined

        return self._grouping.by_group(list(map(flags, self._grouping.buckets)))

    def __repr__(self) -> str:
        return super().__repr__() if self.params.ndim == 2 else f"{type(self).__name__}(params={self.params!r})"

    @property
    def _box(self) -> Box:
        self._require_one()
        return self._limits or super()._box

    def _require_one(self) -> None:
        if self.params.ndim != 2:
            raise ValueError("This is a batch of fits of groups. Read its arrays, or pick one with jax.tree.map.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    @functools.cached_property
    def _places(self) -> dict[Hashable, int]:
        return {label: place for place, label in enumerate(self.groups)}

    def _separate(self) -> dict[str, Any]:
        """The fields of a batch of ordinary fits."""
        return {part.name: getattr(self, part.name) for part in fields(Fit)}

    def _at(self, index: Any) -> Fit:
        self._require_one()
        fits = Fit(**self._separate())
        if is_traced(fits):
            return jax.tree.map(lambda array: array[index], fits)
        return jax.device_put(jax.tree.map(lambda array: np.asarray(array)[index], fits))

    def _member(self, place: int) -> Fit:
        fit = self._at(place)
        if is_readable(self):
            fit._evidence = self.barely_determined[place]
            fit.history = fit.history and jax.tree.map(lambda rows: rows[: int(fit.nit) + 1], fit.history)
        fit._data = self._grouping and self._grouping.alone(place)
        return fit

    def _each_group(self, function: Callable[..., Any], *arrays: Any, where: Any, is_serial: bool = False) -> list[Any]:
        """For each bucket, `function(fit, *rows)` of its groups, whose fits hold their padded data."""

        def one(fit: Fit, data: Any, *rows: Any) -> Any:
            fit = replace(fit)
            fit._data = filled(self._grouping.form, data.values())
            return function(fit, *rows)

        def of_bucket(bucket: Bucket) -> Any:
            data = dict(enumerate(self._grouping.arrays(bucket)))
            inputs: Any = self._at(bucket.groups), data, *(array[bucket.groups] for array in arrays)
            if not is_eager():
                return jax.vmap(one)(*inputs)
            if not is_serial:
                return batch(one, *inputs, where=np.asarray(where)[bucket.groups])
            inputs = jax.device_get(inputs)
            return np.stack([one(*jax.tree.map(lambda a, i=i: a[i], inputs)) for i in range(len(bucket.groups))])

        return list(map(of_bucket, self._grouping.buckets))

    def _map(self, function: Callable[..., Any], *arrays: Any, where: Any, is_serial: bool = False) -> Any:
        return self._grouping.by_group(self._each_group(function, *arrays, where=where, is_serial=is_serial))

    def _total(self, values: Any) -> Any:
        count = len(self.groups)
        return jax.ops.segment_sum(values.reshape(len(values), -1).sum(axis=1), self._grouping.codes, count)

    def _fitted_values(self) -> jax.Array:
        def values(fit: Fit) -> jax.Array:
            return jnp.broadcast_to(fit._fitted_values(), fit._data.observations.values.shape)

        return self._grouping.by_row(self._each_group(values, where=np.ones(len(self.groups), bool)))

    def _index(self, pd: Any) -> Any:
        columns = zip(*self.groups, strict=True) if len(self._by) > 1 else [self.groups]
        levels = [pd.Index(list(column), tupleize_cols=False).repeat(len(self.names)) for column in columns]
        return pd.MultiIndex.from_arrays([*levels, self.names * len(self.groups)], names=[*self._by, "parameter"])


class _ByLabel(Mapping[Hashable, Fit]):
    def __init__(self, fits: GroupedFit) -> None:
        self._fits = fits

    @standard_modes
    def __getitem__(self, label: Hashable) -> Fit:
        if label not in self._fits._places:
            raise KeyError(f"{label!r} is not a group. They are {join(list(map(repr, self._fits.groups[:9])), 8)}.")
        return self._fits._member(self._fits._places[label])

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._fits.groups)

    def __len__(self) -> int:
        return len(self._fits.groups)
