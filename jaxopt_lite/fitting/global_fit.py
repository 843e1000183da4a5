"""What a fit with `shared=` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.compiler.passes.assertions import NO_ASSERTIONS
from jaxopt_lite.compiler.program import Program
from jaxopt_lite.compiler.settings import standard_methods
from jaxopt_lite.compiler.tracing import call, stage
from jaxopt_lite.display.report import doubts, some_groups
from jaxopt_lite.fitting.fit import Fit
from jaxopt_lite.fitting.grouped_fit import GroupedFit
from jaxopt_lite.fitting.model import expand
from jaxopt_lite.fitting.pooled import Pool
from jaxopt_lite.problems.objective import Objective
from jaxopt_lite.status import Outcome


@jax.tree_util.register_dataclass
@dataclass(eq=False, repr=False)
@standard_methods
class GlobalFit(GroupedFit):
    """One fit of all the groups, with one `status`, `rss` and `dof`, and one size of noise.

    `params`, `stderr`, `cov` and the intervals have a row for each group, in which the shared values repeat.
    `fit["rate"]` is one number if that parameter is shared. R² compares with a constant for each group.

    Attributes:
        shared: The names of the parameters that the groups have in common.
    """

    shared: tuple[str, ...] = field(metadata=STATIC, kw_only=True)

    @property
    def nobs(self) -> jax.Array:
        """The number of observations in all the groups."""
        return jnp.sum(self._statistics.nobs, axis=-1)

    @property
    def dof(self) -> jax.Array:
        """The observations, less the parameters that they determine."""
        return self._statistics.dof[..., 0]

    @property
    def message(self) -> Any:
        """What `status` means and what to try. It names the parameters and the groups that are in doubt."""
        notes = (f" In {some_groups(self, mask)}: {note}" for note, mask in doubts(self, together=False))
        return cast(Any, Outcome.message).fget(self) + "".join(notes)

    def __getitem__(self, name: str | int | slice) -> Any:
        values = super().__getitem__(name)
        if not isinstance(name, str) or not self._is_shared[(places := self._model.places[name])].all():
            return values
        return values[..., 0, *[slice(None)] * places.ndim]

    @property
    def _is_shared(self) -> np.ndarray:
        return np.isin(self.names, self.shared)

    @property
    def _misfit(self) -> jax.Array:
        return jnp.sum(self._statistics.rss, axis=-1)

    @property
    def _tss(self) -> jax.Array:
        return jnp.nansum(self._statistics.tss, axis=-1)

    @property
    def _count_free(self) -> int:
        is_shared = self._is_shared[self._free]
        return int(np.sum(np.where(is_shared, 1, len(self.groups))))

    def _listed(self, table: Any, places: Any) -> list[Any]:
        """Some columns of a table, in the order of `Pool`."""
        is_shared, table = self._is_shared[places], np.asarray(table)[:, places]
        return [*table[0, is_shared], *table[:, ~is_shared].ravel()]

    def _labelled(self, places: Any) -> list[str]:
        own = [[f"{name}[{label}]" for name in self.names] for label in self.groups]
        return list(map(str, self._listed(np.where(self._is_shared, self.names, own), places)))

    @property
    def _free_names(self) -> list[str]:
        return self._labelled(self._free)

    def _describe(self, indices: list[int]) -> list[str]:
        names, values = self._free_names, self._listed(self.params, self._free)
        return [f"{names[i]} = {values[i]:.8g}" for i in indices]

    def _separate(self) -> dict[str, Any]:
        parts, count = super()._separate(), len(self.groups)
        parts |= {name: jnp.broadcast_to(parts[name], count) for name in ("status", "nit", "nfev")}
        return parts | {"history": None, "_blame": None}

    def _member(self, place: int) -> Fit:
        fit = super()._member(place)
        fit._whole = self, place
        return fit

    def _map(self, function: Callable[..., Any], *arrays: Any, where: Any, is_serial: bool = False) -> Any:
        return function(self, *arrays)

    def _total(self, values: Any) -> Any:
        return values.sum()

    def _solved(self, of: Any) -> tuple[Objective, Program]:
        f, params, free = self._model.function([array[0] for array in self._read]), self.params, self._model.free  # type: ignore[attr-defined]
        pool = Pool.of(f, self._grouping, params[0], free, tuple(self._is_shared[self._free].tolist()), self._noise)
        problem, each = pool.problem(params[:, self._free]), self._quantities(of)

        def quantities(x: jax.Array) -> jax.Array:
            return jax.vmap(each)(expand(pool.table(x), free, params), list(self._read)).ravel()

        return replace(problem, function=problem.function.taking(NO_ASSERTIONS)), stage(call, problem.x0, quantities)
