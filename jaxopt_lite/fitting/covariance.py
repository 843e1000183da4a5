"""The covariance of fitted parameters, in a form that survives ill-conditioning and lost rank."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.cpu import isolated
from jaxopt_lite.fitting.sandwich import grouped_sandwich, sandwich
from jaxopt_lite.linalg.dense import gram, identity, matmul, nonzero
from jaxopt_lite.linalg.linearization import DenseLinearization
from jaxopt_lite.problems.residuals import Residuals, joined

MOST_PARAMETERS = 5000


def require_room(
    count: int, caller: str, remedy: str = "least_squares finds the values alone, for any number."
) -> None:
    if count > MOST_PARAMETERS:
        raise ValueError(
            f"{caller} would need a {count:,} by {count:,} covariance, and its limit is {MOST_PARAMETERS:,} "
            f"parameters. {remedy}"
        )


class Factor(NamedTuple):
    """The first `rank` rows are a root of the covariance; the others are directions that the data leaves open.

    A held parameter counts in the rank, and its column is zero.
    """

    rows: jax.Array
    rank: Any
    undetermined: Any  # the parameters that have a part in those directions

    @classmethod
    def of(cls, model: DenseLinearization, free: Any) -> "Factor":
        """For (JᵀJ)⁻¹ over the `free` parameters."""
        columns = jnp.where(free, model.lengths[:-1], 1)
        root, null = model.invert(free, jnp.zeros_like(columns)).root, model.null_space(free)
        if null is None:
            return cls(root / columns, len(columns), np.zeros(len(columns), bool))
        return cls.with_null_space(root, null, nonzero(columns))

    @classmethod
    def with_null_space(cls, root: jax.Array, null: jax.Array, scale: jax.Array) -> "Factor":
        """From matrices for parameters times `scale`, of which `root` fills the first rows and `null` the rest."""
        null = jnp.where(jnp.abs(null) > negligible(null.dtype), null, 0)
        return cls((root + null) / scale, jnp.sum(jnp.all(null == 0, axis=1)), jnp.any(null != 0, axis=0))

    def scaled(self, deviation: Any) -> "Factor":
        """With the covariance multiplied by `deviation` squared."""
        return self._replace(rows=self.rows * jnp.where(self.in_root, deviation, 1))

    @property
    def in_root(self) -> Any:
        return np.arange(len(self.rows))[:, None] < self.rank

    @property
    def root(self) -> jax.Array:
        return jnp.where(self.in_root, self.rows, 0)

    def covariance(self) -> jax.Array:
        """Infinite variance and NaN covariances for an undetermined parameter; the right ones for the others."""
        cov = gram(self.root.T)
        undefined = jnp.where(identity(len(cov), bool), jnp.inf, jnp.nan)
        return jnp.where(self.undetermined | self.undetermined[:, None], undefined, cov)


def negligible(dtype: Any) -> float:
    """The share of a null direction that is put down to rounding."""
    return 64 * float(jnp.finfo(dtype).eps) ** 0.5


class Errors(NamedTuple):
    factor: Factor
    deviation: jax.Array  # of one weighted residual
    rss: jax.Array
    dof: jax.Array
    free: Any  # false for a parameter that equal bounds hold
    sizes: jax.Array | None = None  # of a robust fit: as in `Sandwich`


def least_squares_errors(
    problem: Residuals, x: jax.Array, model: Any, observations: Any, absolute: bool, differentiable: bool = False
) -> Errors:
    """The errors of a solution, from the method's last `model` if there is one.

    The residuals' variance is 1 if `absolute`, and is otherwise estimated from them.
    """
    problem = replace(problem, is_careful=False) if differentiable else problem
    if problem.loss is not None:
        return _robust_errors(problem, x, observations)
    if model is None:
        model = problem.linearization(problem.reduce(x, whole=differentiable))
    return _plain_errors(model, problem.box.movable(x), observations, absolute)


def _plain_errors(model: DenseLinearization, free: jax.Array, observations: Any, absolute: bool) -> Errors:
    factor, length = Factor.of(model, free), model.lengths[-1]
    dof = jnp.asarray(observations, length.dtype) - factor.rank + jnp.sum(~free, dtype=length.dtype)
    return Errors(factor, jnp.ones_like(length) if absolute else length / jnp.sqrt(dof), length**2, dof, free)


def _robust_errors(problem: Residuals, x: jax.Array, observations: Any) -> Errors:
    assert problem.loss is not None
    table = joined(tables := problem.derivative_tables(x, mend=problem.is_careful and problem.mends))
    model = problem.linearization(problem.form.add_rows(jnp.zeros((x.size + 1, x.size + 1), x.dtype), table))
    factor, _, rss, dof, free, _ = _plain_errors(model, problem.box.movable(x), observations, False)
    basis = matmul(factor.root, jnp.where(free[:, None], table[:-1], 0))
    estimate = partial(sandwich, problem.loss, basis, table[-1], jnp.asarray(observations, x.dtype), dof)
    if problem.loss.axis is not None:
        estimate = partial(grouped_sandwich, problem.loss, basis, [parts[-1][0] for parts in tables], dof)
    mixing, deviation, sizes = isolated(estimate)
    rows = jnp.where(factor.in_root, matmul(mixing, factor.root), factor.rows)
    return Errors(factor._replace(rows=rows), deviation, rss, dof, free, sizes)
