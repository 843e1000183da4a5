"""The pattern of a sparse symmetric matrix, with the way to factorise it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxopt_lite.linalg import direct
from jaxopt_lite.linalg.direct import Solve
from jaxopt_lite.linalg.fill import ordering
from jaxopt_lite.linalg.indexing import Numbered, sum_at, take
from jaxopt_lite.linalg.schur import Schur
from jaxopt_lite.linalg.shifts import with_least_shift


class Symmetric:
    """A matrix is a vector of values: the diagonal, the entries above it, and a zero that stands for all others."""

    solver: Schur | direct.Direct

    def __init__(self, graph: sparse.csr_array) -> None:
        self.n, upper = graph.shape[0], sparse.triu(graph, 1, format="coo")
        self.rows, self.columns = (np.r_[: self.n, axis, 0].astype(np.int32) for axis in upper.coords)
        self.size = len(self.rows)
        self._numbered = Numbered(*self._whole(), graph.shape)

    def _whole(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row, the column and the place of each entry, on both sides of the diagonal."""
        places = np.r_[: self.size - 1, self.n : self.size - 1]
        rows, columns, is_mirrored = self.rows[places], self.columns[places], np.arange(len(places)) >= self.size - 1
        return np.where(is_mirrored, columns, rows), np.where(is_mirrored, rows, columns), places

    @classmethod
    def of(cls, graph: sparse.csr_array) -> Self | None:
        """For a symmetric pattern. None if no factor of it is worth having."""
        graph = graph + sparse.eye_array(graph.shape[0], dtype=bool, format="csr")
        pattern = cls(graph)
        if (schur := Schur.of(graph, pattern.places)) is not None:
            pattern.solver = schur
        elif (order := ordering(graph)) is not None:
            pattern.solver = direct.cholesky(*pattern._whole(), order)
        else:
            return None
        return pattern

    def places(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Where some entries stand among the values. Row and column n hold only zeros."""
        return self._numbered(rows, columns, absent=self.size - 1)

    def scaled(self, values: jax.Array, scale: jax.Array) -> jax.Array:
        return values * take(scale, self.rows) * take(scale, self.columns)

    def product(self, values: jax.Array, vector: jax.Array) -> jax.Array:
        pairs = (self.rows, self.columns), (self.columns, self.rows)
        upper, lower = (sum_at(self.n, rows, values * take(vector, columns)) for rows, columns in pairs)
        return upper + lower - values[: self.n] * vector

    def factor(self, values: jax.Array, shift: jax.Array, is_gram: bool = False) -> Solve:
        """Of the matrix plus diag(shift). It fails unless that is positive definite, or a Gram matrix."""
        values = values.at[: self.n].add(shift)
        return (
            self.solver.factor(values)
            if isinstance(self.solver, Schur)
            else self.solver.factor(values, is_gram=is_gram)
        )


class System(NamedTuple):
    """A Hessian over the free parameters, each times its `scale`. It is zero for the others."""

    scale: jax.Array
    factor: Callable[[jax.Array], Callable[..., jax.Array]]  # a `Solve` for it plus a multiple of the identity
    product: Callable[[jax.Array], jax.Array]
    floor: float  # the curvature that rounding can feign in the factor
    noise: float  # and in the product
    without_lost: Callable[[jax.Array], jax.Array] = lambda z: z  # removes the directions that are known to be lost
    count_lost: Any = 0

    def inverse(self) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
        """The least shift that gives a factor, and the way to solve for one vector with it."""
        zeros = jnp.zeros((1, self.scale.size))
        shift = with_least_shift(lambda shift: self.factor(shift)(zeros), zeros, self.floor)[0]
        solve = self.factor(shift)
        return shift, lambda right: solve(right[None].astype(float))[0].astype(right.dtype)
