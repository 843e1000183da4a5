"""Adding to the diagonal of a matrix until it has a Cholesky factor (Nocedal and Wright, algorithm 3.3)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def with_least_shift(attempt: Callable[[jax.Array], Any], like: Any, first: Any) -> tuple[jax.Array, Any]:
    """The first shift of a rising series for which `attempt(shift)` is finite, and that result."""

    def has_failed(carry: tuple[jax.Array, jax.Array, Any]) -> jax.Array:
        return (carry[0] < 1e20) & ~jnp.isfinite(sum(map(jnp.sum, jax.tree.leaves(carry[2]))))

    def again(carry: tuple[jax.Array, jax.Array, Any]) -> tuple[jax.Array, jax.Array, Any]:
        shift = carry[0]  # what rounding needs is passed in long strides
        return jnp.clip(1e-3, 10 * shift, 1000 * shift), shift, attempt(shift)

    first, blank = jnp.asarray(first, float), jax.tree.map(lambda leaf: (leaf * jnp.nan).astype(leaf.dtype), like)
    return lax.while_loop(has_failed, again, (first, first, blank))[1:]
