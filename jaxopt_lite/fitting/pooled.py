"""The groups of a table as one problem, in which they share some parameters, and the errors of that.

Its vector has the shared parameters first, and then those of each group in turn.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.compiler.program import Program
from jaxopt_lite.compiler.tracing import call, stage
from jaxopt_lite.fitting.covariance import Errors, Factor
from jaxopt_lite.fitting.curve import Curve
from jaxopt_lite.fitting.grouping import Grouping, filled
from jaxopt_lite.fitting.model import guided_host
from jaxopt_lite.fitting.observations import Fitted, Observations
from jaxopt_lite.fitting.orthogonal import call_orthogonally
from jaxopt_lite.fitting.signature import call_model
from jaxopt_lite.fitting.statistics import Statistics
from jaxopt_lite.inputs.arrays import is_traced
from jaxopt_lite.inputs.fixed import holding
from jaxopt_lite.linalg.dense import matmul, nonzero, safe_norms
from jaxopt_lite.linalg.qr import QR
from jaxopt_lite.linalg.quadratic import rank_tolerance
from jaxopt_lite.problems.residuals import Residuals


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class PooledCurve(Curve):
    """It leaves the errors to `Pool`, which needs no dense covariance."""

    is_matrix_free = Residuals.is_matrix_free
    has_covariance = False

    def is_sound(self, details: Any) -> Any:
        return True

    def summarised(self) -> Self:
        return self

    def describe(self, x: jax.Array, model: Any, failed: jax.Array) -> Any:
        return None


class _Part(NamedTuple):
    """A bucket."""

    function: Program  # of one group's free parameters and arrays
    groups: Any
    arrays: list[Any]
    observations: Observations


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Pool:
    parts: list[_Part]
    options: Any  # the box of one group, and the loss
    values: Any  # as in `Curve`, like the next
    free: tuple[int, ...] = field(metadata=STATIC)
    is_shared: tuple[bool, ...] = field(metadata=STATIC)  # for each free parameter
    jac: str = field(metadata=STATIC)
    noise: Any = field(metadata=STATIC)

    @classmethod
    def of(cls, f: Any, grouping: Grouping, params: Any, free: tuple[int, ...], is_shared: Any, noise: Any) -> Self:
        """`params` has a value for every parameter of one group, of which the fixed ones are read."""
        start, values, data = params[np.array(free)], None if len(free) == len(params) else params, grouping.data
        parts, form = [], grouping.form
        for bucket in grouping.buckets:
            arrays = grouping.arrays(bucket, may_be_empty=True)
            program = stage(_call_group, (start, [array[0] for array in arrays]), f, form, values, free)
            guided_host(program, f, None, data.box, free)
            parts.append(_Part(program, bucket.groups, arrays, filled(form, arrays).observations))
        return cls(parts, (data.box, data.loss), values, free, is_shared, data.jac, noise)

    @property
    def _count(self) -> int:
        return sum(len(part.groups) for part in self.parts)

    def table(self, x: jax.Array) -> jax.Array:
        """The free parameters of each group."""
        count, shared = self._count, sum(self.is_shared)
        common, own = iter(x[:shared]), iter(x[shared:].reshape(count, len(self.free) - shared).T)
        return jnp.stack([jnp.broadcast_to(next(common if flag else own), count) for flag in self.is_shared], axis=1)

    def vector(self, table: Any) -> Any:
        xp: Any = jnp if is_traced(table) else np
        is_shared = np.array(self.is_shared)
        table = xp.broadcast_to(xp.asarray(table), (self._count, len(is_shared)))
        return xp.concatenate([table[0, is_shared], table[:, ~is_shared].ravel()])

    def problem(self, table: Any) -> PooledCurve:
        """From a start for each group."""
        x0, (box, loss) = self.vector(table), self.options
        xp: Any = jnp if is_traced(self) else np
        observations = [part.observations for part in self.parts]
        observations = [
            o._replace(keep=np.ones(o.values.shape, bool) if o.keep is None else o.keep) for o in observations
        ]
        joined = jax.tree.map(lambda *arrays: xp.concatenate([a.ravel() for a in arrays]), *observations)
        box = jax.tree.map(self.vector, box)
        if not is_traced(joined.keep):  # a group with no data left is held, or the solver would find it a plateau
            empty = [
                p.groups[~o.keep.reshape(len(p.groups), -1).any(axis=1)]
                for p, o in zip(self.parts, observations, strict=True)
            ]
            is_idle = np.isin(np.arange(self._count), np.concatenate(empty))[:, None] & ~np.array(self.is_shared)
            box = holding(box, x0, self.vector(is_idle)) if is_idle.any() else box
        data = Fitted(None, joined, box=box, loss=loss, jac=self.jac)
        return PooledCurve.of(stage(_call_all, x0, self), x0, None, (), data, self.noise)

    def _rows(self, table: jax.Array, part: _Part) -> jax.Array:
        return table if len(self.parts) == 1 else table[part.groups]

    def _curve(self, function: Program, x: jax.Array, arrays: list[Any], observations: Observations) -> Curve:
        data = Fitted(None, observations, box=self.options[0], loss=self.options[1], jac=self.jac)
        own = stage(call, x, lambda x: function((x, arrays)))
        return Curve.of(own, x, self.values, self.free, data, self.noise)


def _call_group(inputs: tuple[jax.Array, list[Any]], f: Any, form: Fitted, values: Any, free: Any) -> jax.Array:
    x, data = inputs[0], filled(form, inputs[1])
    if data.sigma_x is not None:
        return call_orthogonally(x, f, data, values, free)
    return jnp.broadcast_to(call_model(x, f, data.x, (values, free, data.has_gaps)), data.observations.values.shape)


def _call_all(x: jax.Array, pool: Pool) -> jax.Array:
    table = pool.table(x)
    return jnp.concatenate([jax.vmap(p.function)((pool._rows(table, p), p.arrays)).ravel() for p in pool.parts])


class _Sums(NamedTuple):
    """Over the points of one group."""

    triangle: jax.Array  # the QR factor of its Jacobian
    rss: jax.Array
    tss: jax.Array
    nobs: jax.Array
    pulls: Any  # with a robust loss: of its squared slopes, and of its curvatures


def _sums(curve: Curve) -> _Sums:
    x, (tss, count, excess) = curve.x0, curve._totals()
    total = replace(curve, is_careful=True, for_errors=curve.poisson, loss=None).reduce(x, whole=True)
    pulls = None
    if curve.loss is not None:
        slopes, bends = curve.loss.derivatives(jnp.concatenate([part.ravel() for part in curve.residuals(x)]))
        pulls = jnp.sum(slopes**2), jnp.sum(bends) - (curve.size - count)  # a dropped point has a curvature of 1
    return _Sums(
        total[: x.size, : x.size],
        jnp.sum(total[:, -1] ** 2) - (excess if curve.poisson else 0),
        tss,
        jnp.asarray(count),
        pulls,
    )


@jax.jit
def pooled_errors(pool: Pool, x: jax.Array, failed: jax.Array) -> tuple[Any, ...]:
    """What `Curve.describe` gives, for each group. Each covariance allows for the errors of the shared parameters."""
    table, is_shared = pool.table(x), np.array(pool.is_shared)
    found = [
        jax.vmap(lambda *row, p=p: _sums(pool._curve(p.function, *row)))(pool._rows(table, p), p.arrays, p.observations)
        for p in pool.parts
    ]
    back = jnp.argsort(jnp.concatenate([part.groups for part in pool.parts]))
    sums = jax.tree.map(lambda *arrays: jnp.concatenate(arrays)[back], *found)
    triangles = jnp.where(jnp.isfinite(sums.triangle), sums.triangle, 0)  # LAPACK may never return from infinity
    least = rank_tolerance(float(jnp.finfo(x.dtype).eps))

    def absorbed(triangle: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The part of the columns that the group's own parameters can make up for, and the rank of those."""
        left, values, _ = jnp.linalg.svd(triangle * ~is_shared / nonzero(safe_norms(triangle)), full_matrices=False)
        left *= values > least
        return jnp.where(is_shared, matmul(left, matmul(left.T, triangle)), triangle), jnp.sum(values > least)

    own, ranks = jax.vmap(absorbed)(triangles)
    common = QR.merge(triangles - own)  # the root of the Schur complement
    rank = jnp.sum(
        jnp.linalg.svd(common / nonzero(safe_norms(triangles.reshape(-1, len(common)))), compute_uv=False) > least
    )
    count = jnp.sum(sums.nobs)
    dof = (count - jnp.sum(ranks) - rank).astype(x.dtype)
    deviation = jnp.ones_like(dof) if pool.noise.is_known else jnp.sqrt(jnp.sum(sums.rss) / dof)
    if sums.pulls is not None:  # Huber's estimate, for noise that is alike at all points
        # Each parameter draws one residual into the loss's core, so that curvature does not count.
        bend = jnp.maximum(jnp.sum(sums.pulls[1]) - (count - dof), 0) / dof
        deviation = jnp.sqrt(jnp.sum(sums.pulls[0]) / dof) / bend
    first = pool.parts[0]
    curve = pool._curve(first.function, table[0], *jax.tree.map(lambda a: a[0], (first.arrays, first.observations)))

    def describe(x: jax.Array, own: jax.Array, sums: _Sums) -> tuple[Any, ...]:
        total, free = QR.merge(jnp.pad(jnp.stack([own, common]), ((0, 0), (0, 0), (0, 1)))), curve.box.movable(x)
        errors = Errors(Factor.of(QR.of(total, x.size), free), deviation.astype(x.dtype), sums.rss, dof, free)
        params, *rest = curve.in_full(x, *Statistics.of(errors, sums.tss, sums.nobs, failed))
        return x if params is None else params, *rest

    return jax.vmap(describe)(table, own, sums)
