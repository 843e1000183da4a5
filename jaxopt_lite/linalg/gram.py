"""A `Linearization` by the Gram matrix of [J, r]. It takes one product, but squares the condition number."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.gpu import sums_of_products
from jaxopt_lite.linalg.dense import cholesky_solve, gram, identity, nonzero
from jaxopt_lite.linalg.linearization import Inverse, columns_and_norm


class Gram(NamedTuple):
    matrix: jax.Array
    lengths: jax.Array

    @staticmethod
    def add_rows(total: jax.Array, block: jax.Array) -> jax.Array:
        return total + gram(block)

    @staticmethod
    def of_columns(columns: list[jax.Array], n: int) -> jax.Array:
        """The total for columns that are never stacked, as far as `of` reads it."""
        order, zero = range(len(columns)), np.zeros((), columns[0].dtype)
        pairs = [(i, j) for i in order for j in range(i + 1) if i <= n or i == j]
        sums = dict(zip(pairs, sums_of_products(columns, pairs), strict=True))
        return jnp.array([[sums.get((max(i, j), min(i, j)), zero) for j in order] for i in order])

    @staticmethod
    def merge(totals: jax.Array) -> jax.Array:
        return jnp.sum(totals, axis=0)

    @classmethod
    def of(cls, total: jax.Array, n: int) -> Self:
        lengths = jnp.sqrt(jnp.sum(jnp.where(identity(len(total), bool), total, 0), axis=1))
        lengths = columns_and_norm(lengths, n)
        shrink = 1 / nonzero(lengths)
        cosines = total[: n + 1, : n + 1] * (shrink * shrink[:, None])  # symmetric to the last bit
        return cls(jnp.where(identity(n + 1, bool), 1, cosines), lengths)

    @property
    def cosines(self) -> jax.Array:
        return self.matrix[-1, :-1]

    def curvature(self, z: jax.Array) -> jax.Array:
        return jnp.sum(self.matrix[:-1, :-1] * z * z[:, None])

    def invert(self, free: Any, damping: jax.Array) -> Inverse:
        eye = identity(len(free), self.matrix.dtype)
        diagonal = self.lengths[:-1] / self.lengths[:-1]  # NaN for a column that is zero or has overflowed
        matrix = jnp.where(identity(len(free), bool), diagonal, self.matrix[:-1, :-1])
        matrix = jnp.where(free & free[:, None], matrix + eye * damping, eye)
        right = jnp.where(free[:, None], jnp.concatenate([eye, self.cosines[:, None]], axis=1), 0)
        solved = cholesky_solve(matrix, right)
        return Inverse(solved[:, :-1], solved[:, -1])

    def blank_inverse(self, like: jax.Array) -> Inverse:
        return Inverse.blank(like)

    def resolves(self, floor: jax.Array) -> jax.Array:
        return squares_fit(self.lengths, floor)

    def null_space(self, free: Any) -> None:
        return None


def squares_fit(lengths: jax.Array, floor: jax.Array) -> jax.Array:
    """`Linearization.resolves`, for a kind that squares the entries of J."""
    info, lengths = jnp.finfo(floor.dtype), jnp.append(lengths[:-1], jnp.maximum(lengths[-1], floor))
    return jnp.all((lengths > float(info.tiny) ** 0.5 / float(info.eps)) & (lengths < float(info.tiny) ** -0.5))
