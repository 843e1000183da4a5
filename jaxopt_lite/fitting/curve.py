"""A model and its data, as a least-squares problem."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lite.compiler.control_flow import STATIC, when
from jaxopt_lite.compiler.cpu import isolated
from jaxopt_lite.compiler.program import Program
from jaxopt_lite.fitting.covariance import least_squares_errors
from jaxopt_lite.fitting.model import expand
from jaxopt_lite.fitting.observations import Fitted, Observations
from jaxopt_lite.fitting.search import note, search
from jaxopt_lite.fitting.statistics import Statistics
from jaxopt_lite.problems.losses import Penalty
from jaxopt_lite.problems.residuals import Residuals, real_parts


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Curve(Residuals):
    """The whitened residuals, model − ydata. For counts, the model's values take their place."""

    observations: Observations
    values: Any  # of all the parameters, if some are fixed
    free: tuple[int, ...] = field(metadata=STATIC)
    poisson: bool = field(metadata=STATIC)
    known_scale: bool = field(metadata=STATIC)
    for_errors: bool = field(metadata=STATIC, default=False)
    totals: Any = None  # of the observations, once they are summarised

    is_matrix_free = False  # the covariance is dense in any case
    has_covariance = True

    @classmethod
    def of(cls, function: Program, start: Any, values: Any, free: tuple[int, ...], data: Fitted, noise: Any) -> Self:
        poisson = noise.kind == "poisson"
        return cls(
            function, start, data.box, data.jac, data.loss, data.observations, values, free, poisson, noise.is_known
        )

    @property
    def size(self) -> int:
        values = self.observations.values
        return values.size * (1 + jnp.iscomplexobj(values))

    @property
    def baseline(self) -> Any:
        return super().baseline if self.loss else self.observations.totals(self.poisson)[0] / 2

    def residuals(self, x: jax.Array) -> list[jax.Array]:
        model, (values, *_, keep) = self.function(self.unravel(x)), self.observations
        if self.poisson:
            return [jnp.where(True if keep is None else keep, model, values).astype(x.dtype)]
        return real_parts([self.observations.whiten(model - values)], x.dtype)

    def penalty(self, residuals: jax.Array) -> Penalty | None:
        if self.poisson:
            return self.observations.poisson_penalty(residuals, self.for_errors)
        return super().penalty(residuals)

    def restart(self) -> tuple[jax.Array, jax.Array]:
        start, rival = search(self, tuple(range(self.count)))
        return start, note(True, start, rival)

    def is_sound(self, details: Any) -> Any:
        return details[2].is_sound

    def summarised(self) -> Self:
        """Without the function and the data, if they are no longer needed: one trace then serves every model."""
        unused: Any = {} if self.poisson or self.loss else {"function": None, "observations": None}
        # Without the barrier, a GPU would pass over the rows again for each use of a total.
        return replace(self, totals=lax.optimization_barrier(isolated(self._totals)), **unused)

    def _totals(self) -> tuple[Any, Any, Any]:
        """As `Observations` gives them, and what the cost holds beyond the deviance."""
        excess = self.observations.wall_deviance(self.start.dtype) if self.poisson else None
        return *self.observations.totals(self.poisson), excess

    def describe(self, x: jax.Array, model: Any, failed: jax.Array) -> tuple[Any, jax.Array, Statistics, Any]:
        """All parameters if some are fixed, their covariance, the statistics, and how many bounds each is on."""
        tss, count, excess = self.totals or self._totals()
        problem = replace(self, for_errors=self.poisson)
        if self.poisson and model is not None:
            is_at_wall = jnp.any(self.observations.at_wall(self.residuals(x)[0]))
            model = when(is_at_wall, lambda _: problem.linearization(problem.reduce(x)), model)
        errors = least_squares_errors(problem, x, model, count, self.known_scale, model is None)
        if self.poisson:
            errors = errors._replace(rss=errors.rss - excess)
        return self.in_full(x, *Statistics.of(errors, tss, count, failed))

    def in_full(self, x: jax.Array, cov: jax.Array, statistics: Statistics) -> tuple[Any, jax.Array, Statistics, Any]:
        """With the fixed parameters."""
        if self.values is None:
            return None, cov, statistics, self.box.met(x) if self.box.bounded else None
        zeros = jnp.zeros_like(self.values)
        cov = expand(expand(cov, self.free, zeros).T, self.free, zeros).T
        met = expand(self.box.met(x), self.free, np.full(zeros.shape, 2, np.int8))
        return expand(x, self.free, self.values), cov, statistics, met
