"""What a loaded `Fit` has in place of the code, and perhaps the data, that its file does not hold."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.fitting.intervals import intervals
from jaxopt_lite.fitting.layout import Shapes
from jaxopt_lite.fitting.model import Model
from jaxopt_lite.inputs.arrays import is_traced
from jaxopt_lite.problems.box import Box

LEVEL = 0.95  # of the intervals in a file
_PASS_MODEL = "This fit was loaded without its model. Pass it: jl.load(path, model=f)."


@dataclass(frozen=True)
class AbsentModel(Model):
    """Of a curve. It reads the slopes of the ties, which are all that errors to first order need of them."""

    labels: Any
    shapes: Shapes
    tied: tuple[int, ...]

    def complete(self, params: jax.Array, *slopes: Any) -> jax.Array:
        if not self.tied:
            return params
        change = (params - jax.lax.stop_gradient(params))[np.array(self.free)]
        rows = {place: row for row, place in enumerate(self.tied)}
        shifts = jnp.append(jnp.sum(slopes[0] * change, axis=1), 0)
        return params + shifts[np.array([rows.get(i, len(rows)) for i in range(len(self.names))])]

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError(_PASS_MODEL)

    convert = function = __call__ = _refuse


@dataclass(frozen=True)
class SolutionModel(Model):
    """Of a fit from `uncertainty`."""

    structure: Any = field(compare=False)  # the solution's pytree, holding places. None if it had other classes

    def unravel(self, params: jax.Array) -> Any:
        if self.structure is None:
            raise ValueError("A file cannot hold the class of this solution. Let fn take each parameter in order.")
        return jax.tree.map(lambda places: params[places], self.structure)


@dataclass(frozen=True)
class Source:
    could_refit: bool  # before it was saved
    check: Any = field(compare=False)  # of the model, for saving again


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Stored:
    """Each array has the leading axes of `params`, so that a group or one fit of a batch gets its part."""

    interval: jax.Array
    box: Box
    log_likelihood: Any  # None if the fit could not tell it
    source: Source = field(metadata=STATIC)

    def intervals(self, fit: Any, of: Any, level: Any, method: str, *options: Any) -> jax.Array:
        """As `intervals.intervals`."""
        if of is None and method == "auto" and not is_traced(level) and level == LEVEL:
            return self.interval
        is_whole = fit._can_refit and not isinstance(fit._model, AbsentModel)
        return intervals(fit if is_whole else _AsSaved(fit), of, level, method, *options)

    def likelihood(self, fit: Any) -> jax.Array | None:
        if self.log_likelihood is None or fit._whole is not None:
            return None
        return self.log_likelihood.reshape(*fit.status.shape, -1)[..., 0]  # a global fit repeats it for each group


class _AsSaved:
    """Chooses the kind of interval as the fit did before it was saved, and raises where that means fitting again."""

    def __init__(self, fit: Any) -> None:
        self._fit, self._box, self._can_refit = fit, fit._stored.box, fit._stored.source.could_refit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fit, name)

    def _map(self, *arguments: Any, **options: Any) -> NoReturn:
        lack = "The file holds no data for that. Save the fit with its data, and load it with model=f."
        if self._data is not None:
            lack = _PASS_MODEL
        elif isinstance(self._model, SolutionModel) or (self.status.ndim and self.groups is None):
            lack = "The file of a batch, or of a fit from uncertainty, holds no data for that."
        raise ValueError(
            f"These intervals come from fitting again. {lack} You can have the default {100 * LEVEL:g} % "
            'intervals of the parameters, which were saved, or method="wald".'
        )
