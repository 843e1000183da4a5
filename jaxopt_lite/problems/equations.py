"""Equations F(x) = 0, for `root`."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lite.linalg.dense import DenseSquare, noise_vector, nonzero
from jaxopt_lite.problems.derivatives import choose_mode, jacobian_products, linearize
from jaxopt_lite.problems.residuals import Residuals
from jaxopt_lite.status import ON_KINK, Status

MOST_DENSE_UNKNOWNS = 2000


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Equations(Residuals):
    """Residuals that must vanish, and not merely be least."""

    seeks_zero = True

    def values(self, x: jax.Array) -> jax.Array:
        """F as one vector."""
        return jnp.concatenate([part.ravel() for part in self.residuals(x)])

    @property
    def is_factored(self) -> bool:
        """Whether the Jacobian is square, and can be factorised."""
        return self.size == self.count and (self.count <= MOST_DENSE_UNKNOWNS or self.sparsity is not None)

    def jacobian(self, x: jax.Array) -> tuple[jax.Array, Any]:
        """F, and its Jacobian as a `DenseSquare` or a `SparseSquare`."""
        if self.sparsity:
            return self.sparsity.matrix(self, x)

        def function(x: jax.Array) -> list[jax.Array]:
            return [self.values(x)]

        (values,), (columns,) = linearize(self, function, x, choose_mode(self, function, x, x.size))
        return values, DenseSquare(columns.T)

    def optimality(self, x: jax.Array) -> jax.Array:
        return self.values(x) if self.is_factored else super().optimality(x)

    def certify(self, x: jax.Array, status: jax.Array, tol: jax.Array) -> jax.Array:
        """A least-squares method ends at a root if each Fᵢ is within what a relative change of `tol` in x moves it."""
        (values,), forward, _ = jacobian_products(self, lambda x: [self.values(x)], x)
        change = jnp.maximum(tol, self.default_tol) * jnp.abs(x) + 64 * self.eps * nonzero(jnp.abs(self.start))
        moves = jax.vmap(lambda seed: forward(change * noise_vector(x, seed))[0])(jnp.arange(4))
        allowed = jnp.max(jnp.where(jnp.isfinite(moves), jnp.abs(moves), 0), axis=0)
        ended = (status == Status.CONVERGED) | (status == Status.STALLED) | (status == ON_KINK)
        return jnp.where(
            ended, jnp.where(jnp.all(jnp.abs(values) <= allowed), Status.CONVERGED, Status.NO_ROOT), status
        )
