"""Linear algebra on a symmetric matrix that is known only by its products with vectors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lite.linalg.dense import inner, noise_vector, nonzero

_ROUGHNESS = 16

Product = Callable[[jax.Array], jax.Array]


class Iterate(NamedTuple):
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    misfit: jax.Array  # the squared norm of the residual
    curvature: jax.Array  # along the last direction, per unit of its squared length
    products: jax.Array


def conjugate_gradients(
    product: Product, right: jax.Array, accuracy: Any, most: Any, inverse: Product | None = None, noise: Any = 0
) -> Iterate:
    """Solve A·x = right, until the residual has shrunk by `accuracy`, or its square is mere `noise`.

    The diagonal of A must be about 1, or else `inverse` about that of A. Residuals are then measured by it.

    It stops early at a direction without positive curvature, which is then left in `direction`. If that is the
    first, the solution is that direction itself, so it always makes an acute angle with `right`.
    """
    least, inverse = 0 if inverse else 64 * jnp.finfo(right.dtype).eps, inverse or (lambda residual: residual)
    first = inner(right, start := inverse(right))

    def going(state: Iterate) -> jax.Array:
        return (state.misfit > accuracy**2 * first + noise) & (state.curvature > least) & (state.products < most)

    def step(state: Iterate) -> Iterate:
        image = product(state.direction)
        bend = inner(state.direction, image)
        curvature = bend / inner(state.direction, state.direction)
        convex = curvature > least
        length = jnp.where(convex, state.misfit / bend, state.products == 0)
        residual = state.residual - length * image
        misfit = inner(residual, guess := inverse(residual))
        direction = jnp.where(convex, guess + misfit / state.misfit * state.direction, state.direction)
        return Iterate(
            state.solution + length * state.direction, residual, direction, misfit, curvature, state.products + 1
        )

    return lax.while_loop(
        going, step, Iterate(jnp.zeros_like(right), right, start, first, jnp.ones_like(first), jnp.int32(0))
    )


def equilibrate(product: Product, like: jax.Array) -> jax.Array:
    """A scale d for which the rows of A / (d·dᵀ) have about unit norm: a stand-in for √|diag A|. Zero for a zero row.

    This is Ruiz's iteration, with each row's norm estimated from two random products.
    """

    def refine(carry: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        scale, sweep, _ = carry
        unit = nonzero(scale)
        rows = lax.map(lambda k: product(noise_vector(like, 2 * sweep + k) / unit) / unit, jnp.arange(2))
        sizes = jnp.abs(rows[0]) + jnp.abs(rows[1])
        sizes = jnp.where(jnp.isfinite(sizes), sizes, 0)
        mean = jnp.sum(sizes) / like.size

        def smoothed(roughness: Any) -> tuple[jax.Array, jax.Array]:
            kept = jnp.clip(mean, sizes / roughness, sizes * roughness)
            return kept, jnp.sum(jnp.where((sizes > 0) & ((kept < mean / 2) | (kept > 2 * mean)), 1.0, 0.0))

        # The estimate is rough, and would spoil a problem that is well scaled. Keep only the large differences. Among
        # many rows a few always look odd by chance, and conjugate gradients shrug off a few that really are.
        few = smoothed(_ROUGHNESS)[1] < 0.02 * like.size
        kept, uneven = smoothed(jnp.where(few, _ROUGHNESS**2, _ROUGHNESS / 4).astype(sizes.dtype))
        return unit * jnp.sqrt(kept), sweep + 1, uneven > 0

    start = jnp.ones_like(like), jnp.int32(0), jnp.ones((), bool)
    return lax.while_loop(lambda carry: carry[2] & (carry[1] < 8), refine, start)[0]
