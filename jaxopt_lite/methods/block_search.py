"""A line search for each block of a Schur complement. Once the shared parameters have moved, blocks are independent.

Without it, one block of thousands would hold back the step of all, or be flung away while the others' gain hides that.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lite.problems.residuals import Residuals

_MOST_CUTS = 12


def shortened(problem: Residuals, x: jax.Array, trial: jax.Array) -> jax.Array:
    """The trial point, with each block's step cut by thirds until the block does no worse than without one."""
    blocks = problem.sparsity.blocks

    def point(shares: jax.Array) -> jax.Array:
        shares = blocks.by_column(shares.at[-1].set(1))
        return jnp.where(shares == 1, trial, x + shares * (trial - x))

    def cut(carry: Any) -> Any:
        rounds, shares, limits, _ = carry
        costs = blocks.costs(problem, point(shares))
        limits = jnp.where(rounds == 0, jnp.where(costs < jnp.inf, costs * (1 + problem.eps**0.5), jnp.inf), limits)
        is_worse = (~(costs <= limits) & (limits < jnp.inf)).at[-1].set(False)
        shares = jnp.where(rounds == 0, 1, jnp.where(is_worse, shares / 3, shares))
        return rounds + 1, shares, limits, (rounds == 0) | jnp.any(is_worse)

    zeros = jnp.zeros(blocks.none + 1, x.dtype)
    start = jnp.int32(0), zeros, zeros, jnp.ones((), bool)
    return point(lax.while_loop(lambda carry: carry[3] & (carry[0] <= _MOST_CUTS), cut, start)[1])
