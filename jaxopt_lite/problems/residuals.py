"""A sum of squares, or of robust losses, for `least_squares` and `curve_fit`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.control_flow import when
from jaxopt_lite.compiler.cpu import QUICK_POWER
from jaxopt_lite.compiler.interpreter import interpreted
from jaxopt_lite.compiler.passes.dependence import Dependence
from jaxopt_lite.compiler.passes.rows import fold_rows
from jaxopt_lite.compiler.platform import on_cpu
from jaxopt_lite.linalg.gram import Gram
from jaxopt_lite.linalg.linearization import DenseLinearization, Linearization
from jaxopt_lite.linalg.qr import QR
from jaxopt_lite.linalg.quadratic import Quadratic
from jaxopt_lite.problems.derivatives import choose_mode, jacobian_products, linearize, linearize_sparsely, mended
from jaxopt_lite.problems.losses import Loss, Penalty
from jaxopt_lite.problems.objective import Objective, Point

_MOST_DENSE = 1000  # parameters
_MOST_UNROLLED = 7  # parameters. The code grows with their cube: a batch with 8 took most of a minute to compile
_TALL = 512  # residuals; fewer do not repay the longer compilation of a Jacobian built column by column


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Residuals(Objective):
    """Residuals with their linearization: `Gram` in the quick form and `QR` in the careful one, unless sparse."""

    loss: Loss | None

    has_fixed_rank = True
    has_covariance = False  # whether the result needs the inverse over the parameters on bounds too

    @property
    def form(self) -> type[DenseLinearization]:
        return QR if self.is_careful else Gram

    @property
    def size(self) -> int:
        """A complex residual counts twice."""
        return sum(leaf.size * (1 + (leaf.dtype.kind == "c")) for leaf in jax.tree.leaves(self.function.output))

    @property
    def fits_densely(self) -> bool:
        return self.count <= _MOST_DENSE or self.function.structure.is_on_host  # where Jᵀ·w costs as much as J

    @property
    def is_matrix_free(self) -> bool:
        return not (self.fits_densely or self.sparsity)

    def quick(self) -> Self:
        """Where a dense solve is possible, any doubt about a sparse one leaves the whole job to it."""
        return replace(super().quick(), is_hasty=True) if self.sparsity and self.fits_densely else super().quick()

    @property
    def sparsity(self) -> Any:
        """QR has twice the digits of a sparse factor, and allows stronger checks."""
        return None if self.is_careful and self.fits_densely else self.plan

    @property
    def unread(self) -> Any:
        return self.plan.unread if self.plan else super().unread

    @property
    def may_unroll(self) -> bool:
        is_small = self.count <= _MOST_UNROLLED and self.function.structure.is_arithmetic
        return is_small and not (self.is_careful or self.is_hasty or self.is_unrolled)

    @property
    def is_affine(self) -> bool:
        """Whether the cost is exactly the quadratic that the linearization gives."""
        return self.loss is None and Dependence.BENDS not in self.dependence

    @property
    def may_have_saddles(self) -> Any:
        return not (self.is_affine or self.seeks_zero)

    def residuals(self, x: jax.Array) -> list[jax.Array]:
        """The residuals as real arrays, with any axis of the loss last."""
        leaves, axis = jax.tree.leaves(self.function(self.unravel(x))), getattr(self.loss, "axis", None)
        if axis is None:
            return real_parts(leaves, x.dtype)
        # Both parts of a complex residual belong to its observation.
        rows = (jnp.moveaxis(leaf, axis, -1) if leaf.ndim else leaf[None] for leaf in leaves)
        return [jnp.concatenate(real_parts([leaf], x.dtype), -1) for leaf in rows]

    def derived(self, x: jax.Array, penalties: list[Penalty] | None = None) -> list[jax.Array]:
        """The residuals, weighted by some penalties or their own. No derivative passes through the weights."""
        parts = self.residuals(x)
        found = penalties or map(self.penalty, jax.lax.stop_gradient(parts))
        return [r if penalty is None else penalty.weighted(r) for r, penalty in zip(parts, found, strict=True)]

    def penalty(self, residuals: jax.Array) -> Penalty | None:
        """None for plain squares."""
        return None if self.loss is None else self.loss.penalty(residuals)

    def costs(self, x: jax.Array) -> list[jax.Array]:
        """Of each residual."""
        return [r * r / 2 if (penalty := self.penalty(r)) is None else penalty.cost for r in self.residuals(x)]

    def cost(self, x: jax.Array) -> jax.Array:
        return sum(map(jnp.sum, self.costs(x)), jnp.zeros((), x.dtype))

    def cost_alone(self, x: jax.Array) -> jax.Array:
        return _sum_rows(lambda x: [c[None] for c in self.costs(x)], x)[0]

    def nonfinite_rows(self) -> np.ndarray:
        costs = list(map(np.ravel, _first_costs(self)))
        is_one_array = len(jax.tree.leaves(self.function.output)) == 1  # whose real and imaginary parts share rows
        bad = ~np.isfinite(np.stack(costs)).all(axis=0) if is_one_array else ~np.isfinite(np.concatenate(costs))
        return np.flatnonzero(bad) if bad.size > 1 else np.zeros(0, int)

    def slope(self, x: jax.Array) -> Point:
        return Point(*self.quadratic(x)[:3])

    def quadratic(self, x: jax.Array) -> Quadratic:
        return self.quadratic_of(self.linearization(self.reduce(x)), x)

    def quadratic_of(self, model: Any, x: jax.Array) -> Quadratic:
        """With JᵀJ for the Hessian. Only the careful form has the digits for it."""
        return QR.at(model, x, self.eps)

    def gauss_newton_product(self, x: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """v ↦ JᵀWJ·v, without J. W holds the weights of the loss."""
        values, forward, backward = jacobian_products(self, self.residuals, x)
        penalties = list(map(self.penalty, values))

        def weighted(changes: list[jax.Array]) -> list[jax.Array]:
            return [c if p is None else p.weighted(p.weighted(c)) for p, c in zip(penalties, changes, strict=True)]

        return lambda v: backward(weighted(forward(v)))

    def linearization(self, total: Any) -> DenseLinearization:
        if self.form is QR and self.function.structure.is_on_host:  # the error of differences must not pass for rank
            return QR.of(total, self.count).truncated(16 * self.eps ** (2 / 3))
        return self.form.of(total, self.count)

    def reduce(self, x: jax.Array, whole: bool = False) -> Any:
        """The tables at `x` as one small square matrix, which `linearization` takes.

        If `whole`, they are not cut into chunks. That is quicker to trace, and keeps the user's derivative rules.
        """
        if self.is_unrolled:
            tables = ([column for part in table for column in part] for table in self.tables(x, mend=False))
            return functools.reduce(jnp.add, (Gram.of_columns(columns, x.size) for columns in tables))
        is_quick = on_cpu() and not (self.is_careful or whole)
        problem, form = replace(self, function=self.function.taking(QUICK_POWER)) if is_quick else self, self.form

        def reduced(mend: bool) -> jax.Array:
            if not whole:
                return fold_rows(lambda x: problem.tables(x, mend), x, form.add_rows, form.merge)
            table = joined(self.tables(x, mend))
            return form.add_rows(jnp.zeros((len(table),) * 2, x.dtype), table)

        total = reduced(mend=False)
        if self.is_careful and self.mends:
            return when(~jnp.all(jnp.isfinite(total)), lambda _: reduced(mend=True), total)
        return total

    def blank(self, x: jax.Array) -> Linearization:
        if self.sparsity:
            return self.sparsity.blank(self, x)
        return self.form.of(jnp.zeros((x.size + 1, x.size + 1), x.dtype), x.size)

    def tables(self, x: jax.Array, mend: bool) -> list[list[jax.Array]]:
        """[J, r] for each array of residuals, with the columns along the first axis.

        With a loss, J and r are weighted, and one more column holds the root of twice the cost.
        """
        tables = self.derivative_tables(x, mend)
        for i, (*slopes, value) in enumerate(tables):
            if (penalty := self.penalty(value)) is not None:
                tables[i] = [*map(penalty.weighted, slopes), penalty.residuals, jnp.sqrt(2 * jnp.abs(penalty.cost))]
        return tables

    def derivative_tables(self, x: jax.Array, mend: bool) -> list[list[jax.Array]]:
        """Unweighted [J, r]. With `mend`, differences stand in for derivatives that are not finite."""
        mode = choose_mode(self, self.residuals, x, self.size)
        tall = (self.size > _TALL or self.is_unrolled) and mode == "forward" and not mend
        if tall and (sparse := linearize_sparsely(self.residuals, x)):
            values, columns = sparse
            return [[part[None] for part in table] for table in zip(*columns, values, strict=True)]
        values, slopes = linearize(self, self.residuals, x, mode)
        if mend:
            slopes = mended(self, self.residuals, x, slopes)
        return [[slope, value[None]] for slope, value in zip(slopes, values, strict=True)]


_first_costs = interpreted(lambda problem: problem.costs(problem.start))


def joined(tables: list[list[jax.Array]]) -> jax.Array:
    return jnp.hstack([jnp.concatenate([part.reshape(len(part), -1) for part in table]) for table in tables])


def _sum_rows(function: Callable[[jax.Array], list[jax.Array]], x: jax.Array) -> jax.Array:
    """The sum of some arrays over all their axes but the first, in constant memory."""
    return fold_rows(lambda x: [[a] for a in function(x)], x, lambda total, a: total + jnp.sum(a, 1), Gram.merge)[0]


def real_parts(arrays: list[jax.Array], dtype: jnp.dtype) -> list[jax.Array]:
    """The arrays in `dtype`, a complex one as two."""
    parts = [part for a in arrays for part in ((a.real, a.imag) if jnp.iscomplexobj(a) else (a,))]
    return [part.astype(dtype) for part in parts]
