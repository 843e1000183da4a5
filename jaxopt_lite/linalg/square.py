"""The Jacobian of as many equations as unknowns, when it is sparse."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxopt_lite.linalg.direct import LU
from jaxopt_lite.linalg.fill import ordering
from jaxopt_lite.linalg.indexing import sum_at, take

Coordinates = tuple[np.ndarray, np.ndarray]


class Square(NamedTuple):
    """The pattern, with the entries of the dense rows last."""

    rows: np.ndarray
    columns: np.ndarray
    among_dense: Coordinates
    lu: LU

    @classmethod
    def of(cls, entries: Coordinates, dense_rows: np.ndarray, among_dense: Coordinates, n: int) -> Self:
        rows, columns = np.append(entries[0], dense_rows[among_dense[0]]), np.append(entries[1], among_dense[1])
        graph = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (n, n))
        # Without a diagonal to pivot on, SuperLU orders the columns by JᵀJ, whose factor is known to fit.
        order = ordering(graph + graph.T) if np.sum(rows == columns) == n else None
        return cls(rows, columns, among_dense, LU(rows, columns, order, n))

    def matrix(self, entries: jax.Array, dense: jax.Array) -> "SparseSquare":
        return SparseSquare(jnp.append(entries, dense[self.among_dense]) if len(dense) else entries, self)


class SparseSquare(NamedTuple):
    """Has the methods of `dense.DenseSquare`."""

    values: jax.Array
    pattern: Square

    def terms(self, sizes: jax.Array) -> jax.Array:
        return sum_at(sizes.size, self.pattern.rows, jnp.abs(self.values) * take(sizes, self.pattern.columns))

    def solve(self, right: jax.Array, sizes: jax.Array, transposed: bool = False) -> jax.Array:
        solve = self.pattern.lu.factor(self.values / take(sizes, self.pattern.rows), transposed=transposed)
        return solve(right[None])[0] / sizes if transposed else solve((right / sizes)[None])[0]
