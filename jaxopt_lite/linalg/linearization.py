"""Residuals near a point, r + J·step: all that a least-squares method knows of its linear algebra.

Each column of J, and r, is scaled to unit length. A step is then measured as z = columns·step / ‖r‖, and the
sum of squares, relative to its value at the point, is 1 + 2·cosines·z + zᵀCz, where C is the unit-diagonal JᵀJ.
Nothing here depends on the units of the parameters or the data.
"""

from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp

from jaxopt_lite.linalg.dense import identity, matvec, norm, vecmat


class Inverse(NamedTuple):
    """The inverse of a damped C, as `rootᵀ @ root`, and `root @ cosines`."""

    root: jax.Array
    whitened: jax.Array

    @classmethod
    def blank(cls, like: jax.Array) -> Self:
        return cls(identity(like.size, like.dtype), like)

    @property
    def step(self) -> jax.Array:
        """The z that minimises the damped sum of squares."""
        return vecmat(-self.whitened, self.root)

    @property
    def decrement(self) -> jax.Array:
        """The part of the residuals that this step removes, relative to their norm."""
        return norm(self.whitened)

    @property
    def rank(self) -> jax.Array:
        return jnp.sum(jnp.any(self.root != 0, axis=1))

    def square(self, vector: jax.Array) -> jax.Array:
        """vᵀC⁻¹v."""
        return jnp.sum(matvec(self.root, vector) ** 2)

    def is_accurate(self, eps: float) -> jax.Array:
        """Whether an inverse that came from a Gram matrix has kept a third of its digits."""
        return jnp.sum(self.root * self.root) < eps ** (-2 / 3)  # the trace: about the condition number


class Linearization(Protocol):
    """A pytree."""

    @property
    def lengths(self) -> jax.Array:
        """Of the columns, and last of r."""

    @property
    def cosines(self) -> jax.Array: ...

    def curvature(self, z: jax.Array) -> jax.Array:
        """zᵀCz."""

    def invert(self, free: Any, damping: jax.Array) -> Any:
        """Invert C + diag(damping) over the free parameters: an `Inverse`, or the same without its root."""

    def blank_inverse(self, like: jax.Array) -> Any:
        """For a loop to overwrite."""

    def resolves(self, floor: jax.Array) -> Any:
        """Whether the columns, and residuals as small as `floor`, are clear of underflow and overflow."""


class DenseLinearization(Linearization, Protocol):
    """A kind that is built by folding `add_rows` over blocks of [J, r]ᵀ from a square of zeros, and then `of`."""

    @staticmethod
    def add_rows(total: jax.Array, block: jax.Array) -> jax.Array: ...

    @staticmethod
    def merge(totals: jax.Array) -> jax.Array:
        """One total from a stack of them."""

    @classmethod
    def of(cls, total: jax.Array, n: int) -> Self:
        """For n parameters. With a loss, one more column holds the root of twice the cost, and stands for ‖r‖."""

    def null_space(self, free: Any) -> jax.Array | None:
        """Rows that are zero, or unit directions z in which the residuals stay. None if this kind needs full rank."""


def columns_and_norm(lengths: jax.Array, n: int) -> jax.Array:
    """`Linearization.lengths`, from those of all the columns of a table."""
    return lengths if len(lengths) == n + 1 else jnp.concatenate([lengths[:n], lengths[-1:]])
