"""Solves with a sparse matrix plus the Gram matrix of a few dense rows, by Woodbury's identity."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxopt_lite.linalg.dense import matmul, noise_vector, nonzero
from jaxopt_lite.linalg.direct import Solve


def with_rows(factor: Callable[[jax.Array], Solve], shift: jax.Array, rows: jax.Array) -> Callable[..., jax.Array]:
    """A `Solve` for `factor(shift)` with these rows. It takes a second part of the right side, as multiples of them.

    Heavy rows would cost all digits if that part were added first. So would rows that alone pin the frame: each pins
    one of its parameters in the factor instead, and the identity takes the pins out again.
    """
    if not (count := len(rows)):
        solve = factor(shift)
        return lambda right, multiples=0: solve(right)
    weights = nonzero(jnp.linalg.norm(rows, axis=1))
    places = jax.vmap(lambda row, seed: jnp.argmax(jnp.abs(row * noise_vector(row, seed))))(rows, jnp.arange(count))
    pins = (places[:, None] == jnp.arange(shift.size)).astype(rows.dtype)
    solve, rows = factor(shift + jnp.sum(pins, axis=0)), jnp.vstack([rows / weights[:, None], pins])
    images = solve(rows)
    small = jax.scipy.linalg.lu_factor(jnp.diag(jnp.append(weights**-2, -jnp.ones(count))) + matmul(images, rows.T))

    def whole(right: jax.Array, multiples: jax.Array | float = 0) -> jax.Array:
        found = solve(right)
        misses = matmul(rows, found.T) - jnp.pad(multiples / weights, (0, count))[:, None]
        return found - matmul(jax.scipy.linalg.lu_solve(small, misses).T, images)

    return whole
