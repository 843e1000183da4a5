"""A `Linearization` by the triangular QR factor of [J, r]: slower, but as accurate as J, and it shows the rank."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxopt_lite.linalg.dense import matmul, matvec, nonzero, safe_norms, vecmat
from jaxopt_lite.linalg.linearization import Inverse, columns_and_norm
from jaxopt_lite.linalg.quadratic import Quadratic, rank_tolerance


class QR(NamedTuple):
    matrix: jax.Array
    lengths: jax.Array

    @staticmethod
    def add_rows(total: jax.Array, block: jax.Array) -> jax.Array:
        return jnp.linalg.qr(jnp.concatenate([total.T, block], axis=1).T, mode="r")

    @staticmethod
    def merge(totals: jax.Array) -> jax.Array:
        return jnp.linalg.qr(totals.reshape(-1, totals.shape[-1]), mode="r")

    @classmethod
    def of(cls, total: jax.Array, n: int) -> Self:
        lengths = columns_and_norm(safe_norms(total), n)
        return cls(total[: n + 1, : n + 1] / nonzero(lengths), lengths)

    def truncated(self, accuracy: float) -> Self:
        """With exact dependence among the columns where there is any within this relative `accuracy` of J."""
        columns = self.matrix[:, :-1]
        _, values, right = jnp.linalg.svd(jnp.where(jnp.isfinite(columns), columns, 0), full_matrices=False)
        null = right * (values < accuracy * values[0])[:, None]
        columns -= matmul(matmul(columns, null.T), null) * (self.lengths[:-1] > 0)
        return self._replace(matrix=jnp.concatenate([columns, self.matrix[:, -1:]], axis=1))

    @property
    def cosines(self) -> jax.Array:
        return vecmat(self.matrix[:, -1], self.matrix[:, :-1])

    def curvature(self, z: jax.Array) -> jax.Array:
        return jnp.sum(matvec(self.matrix[:, :-1], z) ** 2)

    def at(self, x: jax.Array, eps: float) -> Quadratic:
        """The cost near the point at which this was made."""
        columns, length, rows = self.lengths[:-1], self.lengths[-1], self.matrix[:, :-1].T
        gradient, least = self.cosines * columns * length, rank_tolerance(eps) ** 2
        return Quadratic(x, length**2 / 2, gradient, columns, rows, rows, self.matrix[:, -1] * length, least)

    def invert(self, free: Any, damping: jax.Array) -> Inverse:
        """Pseudo-invert C + diag(damping) over the free parameters."""
        left, inverse_values, right = self._decompose(free, damping)
        whitened = jnp.where(inverse_values > 0, matmul(self.matrix[:, -1], left[: len(self.matrix)]), 0)
        return Inverse(inverse_values[:, None] * right * free / jnp.sqrt(1 + damping), whitened)

    def blank_inverse(self, like: jax.Array) -> Inverse:
        return Inverse.blank(like)

    def resolves(self, floor: jax.Array) -> bool:
        return True

    def null_space(self, free: Any) -> jax.Array:
        _, inverse_values, right = self._decompose(free, jnp.zeros(free.shape, self.matrix.dtype))
        return jnp.where(inverse_values[:, None] > 0, 0, right)

    def _decompose(self, free: Any, damping: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        diagonal = jnp.diag(jnp.where(free, jnp.sqrt(damping), jnp.sqrt(1 + damping)))
        stacked = jnp.concatenate([self.matrix[:, :-1] * free, diagonal]) / jnp.sqrt(1 + damping)
        # LAPACK may never return from a matrix that holds infinity.
        left, values, right = jnp.linalg.svd(jnp.where(jnp.isfinite(stacked), stacked, 0), full_matrices=False)
        kept = values > rank_tolerance(float(jnp.finfo(values.dtype).eps)) * values[0]
        return left, jnp.where(kept, 1 / values, 0), right
