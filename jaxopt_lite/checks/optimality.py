"""Whether a point solves a constrained problem. Each condition is measured against the sizes of its own terms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lite.linalg.dense import inner, noise_vector, nonzero
from jaxopt_lite.problems.barrier import Barrier
from jaxopt_lite.problems.constrained import Constrained, Local, Sizes
from jaxopt_lite.problems.kkt import Kkt

_WEAK = 1e-3  # of the largest force: a parameter whose own are smaller is judged against this much
_PROBES = (1e-2, -1e-2, 1e-3, -1e-3)  # in sizes


class Errors(NamedTuple):
    """In the conditions of Karush, Kuhn and Tucker."""

    balance: jax.Array
    feasibility: jax.Array
    gap: jax.Array  # from the products of each distance from a limit and its multiplier

    @classmethod
    def of(cls, sizes: Sizes, force: jax.Array, miss: jax.Array, products: jax.Array) -> "Errors":
        """`force` is on the parameters and then on the slacks."""
        against = jnp.concatenate([sizes.forces + _WEAK * sizes.cost / sizes.x, sizes.cost / sizes.values])
        balance, feasibility = jnp.max(jnp.abs(force) / against), jnp.max(jnp.abs(miss) / sizes.values, initial=0)
        # A limit that is barely needed is met only to the root of its product. Their sum is the cost still to gain.
        return cls(
            balance, feasibility, jnp.maximum(1e3 * jnp.max(products) / sizes.cost, jnp.sum(products) / sizes.gain)
        )

    @property
    def worst(self) -> jax.Array:
        return jnp.maximum(jnp.maximum(self.balance, self.feasibility), self.gap)


def way_down(
    problem: Constrained, barrier: Barrier, local: Local, sizes: Sizes, kkt: Kkt, multipliers: jax.Array
) -> jax.Array:
    """A step from a stationary point that lowers its Lagrangian and keeps to the limits, or zero if none is found.

    It lies along the direction of least curvature among those that the constraints leave open. That finds the way off
    a saddle, and off an inflection, where curvature shows nothing.
    """

    def weaken(_: int, v: jax.Array) -> jax.Array:
        v = kkt.inverse(v / sizes.x**2)
        return v / nonzero(jnp.max(jnp.abs(v) / sizes.x))

    direction = lax.fori_loop(0, 8, weaken, sizes.x * noise_vector(local.x, 7))
    slope = inner(local.gradient + local.backward(multipliers), direction)
    rates, lagrangian = local.forward(direction) / sizes.values, problem.lagrangian(1.0, multipliers)
    is_equation, room = barrier.is_held[len(direction) :], barrier.distances(jnp.append(local.x, local.values))
    is_met = (
        is_equation
        | jnp.any(barrier.exists & (room < 1e-4 * jnp.append(sizes.x, sizes.values)), axis=0)[len(direction) :]
    )
    is_open = jnp.max(jnp.abs(rates) * is_met, initial=0) < 1e-3

    def drop(length: jax.Array) -> jax.Array:
        there = local.x + length * direction
        is_inside = jnp.all(jnp.abs(problem.box.clip(there) - there) < 1e-3 * jnp.abs(length) * sizes.x)
        change = lagrangian.cost(problem.box.clip(there)) - local.cost - inner(multipliers, local.values)
        return jnp.where(is_inside & is_open & jnp.isfinite(change), length * slope - change, 0)

    lengths = jnp.array(_PROBES, direction.dtype)
    drops = jax.vmap(drop)(lengths)
    noise = 1e3 * problem.eps * (sizes.cost + jnp.abs(local.cost) + inner(jnp.abs(multipliers), jnp.abs(local.values)))
    return jnp.where(jnp.max(drops) > noise, lengths[jnp.argmax(drops)] * direction, 0)
