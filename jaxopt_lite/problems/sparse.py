"""Sparse Jacobians and Hessians, each from one product with the function for each colour of its columns."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from scipy import sparse

from jaxopt_lite.compiler.control_flow import when
from jaxopt_lite.compiler.cpu import SHORT_SUMS, isolated
from jaxopt_lite.linalg.colouring import colour
from jaxopt_lite.linalg.dense import nonzero, norm
from jaxopt_lite.linalg.fill import MOST_ENTRIES
from jaxopt_lite.linalg.indexing import sum_at, take
from jaxopt_lite.linalg.quadratic import rank_tolerance
from jaxopt_lite.linalg.schur import Schur
from jaxopt_lite.linalg.sparse_gram import Layout, SparseGram
from jaxopt_lite.linalg.square import SparseSquare, Square
from jaxopt_lite.linalg.symmetric import Symmetric, System
from jaxopt_lite.problems.derivatives import choose_mode, linearize
from jaxopt_lite.problems.objective import Objective
from jaxopt_lite.problems.residuals import Residuals

_MOST_COLOURS = 256
_MOST_DENSE_ROWS = 64


def plan(problem: Objective, pattern: sparse.csr_array) -> "Jacobian | Hessian | None":
    """None if dense or matrix-free algebra is better."""
    most = min(_MOST_COLOURS, pattern.shape[1] // 4)  # colours; with more, the matrix is as good as dense
    if isinstance(problem, Residuals):
        return Jacobian.of(pattern, most, is_system=problem.seeks_zero and problem.size == problem.count)
    return Hessian.of(pattern, most)


def _quicker(problem: Any) -> Any:
    return replace(problem, function=problem.function.taking(SHORT_SUMS))


class _Colours(NamedTuple):
    colours: np.ndarray
    rows: np.ndarray  # of the entries that are read from the products, like the next
    columns: np.ndarray

    def products(self, problem: Objective, x: jax.Array, mend: bool, *more: Any) -> tuple[list[jax.Array], jax.Array]:
        """`problem.derived(x, *more)`, and a row for each colour with the sum of the derivatives by its columns.

        With `mend`, central differences stand in for those that are not finite.
        """

        def function(x: jax.Array) -> list[jax.Array]:
            return _quicker(problem).derived(x, *more)

        values, forward = jax.linearize(function, x)
        colours, each = lax.optimization_barrier(self.colours), jnp.arange(self.colours.max() + 1)

        def product(k: jax.Array) -> jax.Array:  # or XLA fuses it with the stacking, and leaves it to one thread
            return ravel_pytree(isolated(lambda: forward((colours == k).astype(x.dtype))))[0]

        products = lax.map(product, each)

        def mended(products: jax.Array) -> jax.Array:
            spacing = problem.eps ** (1 / 3) * problem.typical(x)
            ends = problem.box.clip(x + jnp.array([[-1], [1]], x.dtype) * spacing)

            def difference(k: jax.Array) -> jax.Array:
                low, high = lax.map(lambda end: ravel_pytree(function(jnp.where(colours == k, end, x)))[0], ends)
                return high - low

            places, widths = (self.colours[self.columns], self.rows), nonzero(ends[1] - ends[0])[self.columns]
            exact, rough = products[places], lax.map(difference, each)[places] / widths
            return products.at[places].set(jnp.where(jnp.isfinite(exact), exact, rough))

        return values, when(~jnp.isfinite(jnp.sum(products)), mended, products) if mend else products

    def entries(self, products: jax.Array) -> jax.Array:
        return take(products.ravel(), self.colours[self.columns].astype(int) * products.shape[1] + self.rows)


class Blocks(NamedTuple):
    """The block of a Schur complement that each row and column belongs to."""

    none: int  # the label for no block, which is also their number
    of_rows: np.ndarray
    of_columns: np.ndarray

    @classmethod
    def of(cls, schur: Schur, colours: _Colours, m: int) -> "Blocks":
        count, of_columns = schur.block_labels()
        of_rows = np.full(m, count)
        np.minimum.at(of_rows, colours.rows, of_columns[colours.columns])
        return cls(count, of_rows, of_columns)

    def by_column(self, values: jax.Array) -> jax.Array:
        return take(values, self.of_columns)

    def costs(self, problem: Residuals, x: jax.Array) -> jax.Array:
        return sum_at(self.none + 1, self.of_rows, ravel_pytree(_quicker(problem).costs(x))[0])


@dataclass(eq=False)
class Jacobian:
    """How to find the Jacobian of some residuals, and the algebra for it."""

    colours: _Colours
    dense_rows: np.ndarray  # found in reverse mode
    unread: np.ndarray
    layout: Layout
    square: Square | None  # for as many equations as unknowns
    blocks: Blocks | None

    @classmethod
    def of(cls, pattern: sparse.csr_array, most: int, is_system: bool) -> Self | None:
        (m, n), dense_rows = pattern.shape, _dense_rows(np.diff(pattern.indptr))
        rest = (sparse.diags_array(~np.isin(np.arange(m), dense_rows), dtype=bool).tocsr() @ pattern).sorted_indices()
        widths = np.diff(rest.indptr).astype(float)
        if not 0 < widths.max() <= most or np.sum(widths**2) > 4 * MOST_ENTRIES:
            return None
        if (colours := colour(rest, None, most)) is None or (gram := Symmetric.of(rest.T.tocsr() @ rest)) is None:
            return None
        found, extra = _Colours(colours, *rest.tocoo().coords), pattern[dense_rows].tocoo()
        square = Square.of((found.rows, found.columns), dense_rows, extra.coords, n) if is_system else None
        blocks = Blocks.of(gram.solver, found, m) if isinstance(gram.solver, Schur) and not len(dense_rows) else None
        unread = np.bincount(pattern.indices, minlength=n) == 0
        return cls(found, dense_rows, unread, Layout(rest, colours, gram), square, blocks)

    def blank(self, problem: Residuals, x: jax.Array) -> SparseGram:
        return SparseGram.blank(self.layout, len(self.dense_rows), x, problem.is_careful)

    def linearization(self, problem: Residuals, x: jax.Array, before: jax.Array, is_first: Any) -> SparseGram:
        """At a point that a step has reached from `before`."""
        penalties: Any = None
        if (loss := problem.loss) is not None:
            pairs = zip(*map(_quicker(problem).residuals, (x, before)), strict=True)
            penalties = [loss.penalty(now, jnp.where(is_first, now, now - then)) for now, then in pairs]
        elif getattr(problem, "poisson", False):
            penalties = list(map(problem.penalty, _quicker(problem).residuals(x)))
        parts, products = self.colours.products(problem, x, problem.is_careful and problem.mends, penalties)
        residuals, dense = ravel_pytree(parts)[0], self._dense(problem, x, penalties)
        length = norm(residuals)
        if penalties is not None:
            residuals = ravel_pytree([penalty.residuals for penalty in penalties])[0]
            length = jnp.sqrt(2 * sum(jnp.sum(penalty.cost) for penalty in penalties))
        table = jnp.hstack([dense, residuals[self.dense_rows, None]])
        return SparseGram.of(self.layout, products, table, residuals, length, problem.is_careful)

    def matrix(self, problem: Residuals, x: jax.Array) -> tuple[jax.Array, SparseSquare]:
        """The values and the Jacobian of a square system."""
        assert self.square is not None
        parts, products = self.colours.products(problem, x, mend=False)
        return ravel_pytree(parts)[0], self.square.matrix(self.colours.entries(products), self._dense(problem, x))

    def system(self, problem: Residuals, x: jax.Array, free: jax.Array) -> System:
        """With JᵀJ for the Hessian."""
        return self.linearization(replace(problem, is_careful=True), x, x, False).system(free)

    def _dense(self, problem: Residuals, x: jax.Array, penalties: Any = None) -> jax.Array:
        def chosen(x: jax.Array) -> list[jax.Array]:
            return [ravel_pytree(problem.derived(x, penalties))[0][self.dense_rows]]

        if not (count := len(self.dense_rows)):
            return jnp.zeros((0, x.size), x.dtype)
        return linearize(problem, chosen, x, choose_mode(problem, chosen, x, count))[1][0].T


def _dense_rows(widths: np.ndarray) -> np.ndarray:
    """A few wide rows, if a gap parts them from the others."""
    widest = np.argsort(-widths, kind="stable")[: _MOST_DENSE_ROWS + 1]
    wide = widths[widest]
    (gaps,) = np.nonzero((wide[:-1] > 2 * wide[1:]) & (wide[:-1] > 32))
    return np.sort(widest[: gaps.max(initial=-1) + 1])


@dataclass(eq=False)
class Hessian:
    """How to find the Hessian of a cost, and to factorise it."""

    colours: _Colours
    pattern: Symmetric

    @classmethod
    def of(cls, pattern: sparse.csr_array, most: int) -> Self | None:
        """Each entry is read from the emptier of its two rows, so a dense row takes only one colour."""
        graph = pattern + pattern.T + sparse.eye_array(pattern.shape[0], dtype=bool, format="csr")
        widths, (rows, columns) = np.diff(graph.indptr), graph.tocoo().coords
        rank = np.argsort(np.argsort(widths, kind="stable"))
        wanted = sparse.csr_array((rank[rows] <= rank[columns], (rows, columns)), graph.shape)
        wanted.eliminate_zeros()
        if np.diff(wanted.indptr).max() > most or (colours := colour(wanted, graph > wanted, most)) is None:
            return None
        if (symmetric := Symmetric.of(graph)) is None:
            return None
        pairs = np.stack([symmetric.rows[:-1], symmetric.columns[:-1]])
        return cls(_Colours(colours, *np.where(rank[pairs[0]] <= rank[pairs[1]], pairs, pairs[::-1])), symmetric)

    def system(self, problem: Objective, x: jax.Array, free: jax.Array, unit: Any = nonzero) -> System:
        """`unit` gives the scale of each parameter, from the root of its curvature."""
        pattern, entries = self.pattern, self.colours.entries(self.colours.products(problem, x, problem.mends)[1])
        values = jnp.pad(jnp.where(jnp.isfinite(entries), entries, 0).astype(float), (0, 1))
        scale = jnp.where(free, jnp.sqrt(jnp.abs(values[: x.size])), 0).astype(x.dtype)
        values = pattern.scaled(values, free / unit(scale))
        # A parameter with no second derivatives at all is left to go down its slope.
        is_idle = pattern.product(jnp.abs(values), jnp.ones(x.size)) == 0

        def factor(shift: jax.Array) -> Any:
            return pattern.factor(values, jnp.where(is_idle, 1, shift))

        return System(
            scale, factor, lambda z: pattern.product(values, z), rank_tolerance(problem.eps), 16 * problem.eps
        )
