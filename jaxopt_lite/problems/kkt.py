"""The Newton system of a constrained problem,

    (H + S)·dx + Jᵀ·dy = −force
          J·dx − E·dy  = −miss

for diagonal S and E. Eliminating dy leaves H + S + Jᵀ·J / E, which has a Cholesky factor just where the step leads
to a minimum. An equation has E = 0, so it gets a tiny one, and refinement takes that out again (Golub and Greif, 2003).
Constraints that repeat each other then need no special care.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lite.linalg.conjugate_gradients import Product
from jaxopt_lite.linalg.dense import cholesky_solver, identity
from jaxopt_lite.linalg.shifts import with_least_shift
from jaxopt_lite.problems.constrained import Constrained, Local, Sizes

_MOST_SOLVES = 12
_EXACT = 1e-8  # the miss that may be left, relative to the step


class Kkt(NamedTuple):
    local: Local
    softness: jax.Array  # E
    stiffness: jax.Array  # 1 / E, as far as rounding allows
    sizes: Sizes
    inverse: Product
    shift: jax.Array  # of the Hessian, in costs per squared size, that the factor has needed

    @classmethod
    def of(
        cls,
        problem: Constrained,
        local: Local,
        sizes: Sizes,
        pulls: Any,
        springs: Any,
        softness: Any,
        free: Any,
        first: Any,
    ) -> "Kkt":
        """`pulls` are the weight of the cost and the multipliers, and the shift is at least `first`."""
        x, shrink = local.x, free * sizes.x / jnp.sqrt(sizes.cost)
        stiffness = 1 / (softness + problem.eps**0.5 * sizes.values**2 / sizes.cost)
        springs = springs + problem.eps**0.75 * sizes.cost / sizes.x**2
        lagrangian = problem.lagrangian(pulls[0], pulls[1], (springs, x), (stiffness, local.values))
        shift, solve = (_sparse if problem.sparsity else _dense)(lagrangian, x, shrink, first)
        return cls(local, softness, stiffness, sizes, lambda right: shrink * solve(shrink * right), shift)

    def solve(self, force: jax.Array, miss: jax.Array) -> tuple[jax.Array, jax.Array]:
        local, stiffness = self.local, self.stiffness

        def refine(carry: Any) -> Any:
            dx, dy, force, miss, size, _, count = carry
            change = -self.inverse(force + local.backward(stiffness * miss))
            moved = miss + local.forward(change)
            miss = moved * (1 - self.softness * stiffness)
            size, before = jnp.max(jnp.abs(miss) / self.sizes.values, initial=0), size
            return dx + change, dy + stiffness * moved, jnp.zeros_like(force), miss, size, before, count + 1

        def is_worthwhile(carry: Any) -> jax.Array:
            dx, *_, size, before, count = carry
            enough = jnp.maximum(jnp.finfo(size.dtype).eps, _EXACT * jnp.max(jnp.abs(dx) / self.sizes.x))
            return (count == 0) | ((count < _MOST_SOLVES) & (size < 0.9 * before) & (size > enough))

        endless = jnp.full((), jnp.inf, miss.dtype)
        start = jnp.zeros_like(force), jnp.zeros_like(miss), force, miss, endless, endless, jnp.int32(0)
        return lax.while_loop(is_worthwhile, refine, start)[:2]


def _dense(
    lagrangian: Constrained, x: jax.Array, shrink: jax.Array, first: Any
) -> tuple[jax.Array, Callable[..., Any]]:
    matrix, eye = lagrangian.hessian(x, mend=False) * shrink * shrink[:, None], identity(x.size, x.dtype)
    matrix = jnp.where(jnp.isfinite(matrix), matrix, 0) + eye * (shrink == 0)
    factorise, solve = cholesky_solver(x.size)
    shift, factor = with_least_shift(lambda shift: factorise(matrix + eye * shift.astype(x.dtype)), matrix, first)
    return shift.astype(x.dtype), lambda right: solve(factor, right)


def _sparse(
    lagrangian: Constrained, x: jax.Array, shrink: jax.Array, first: Any
) -> tuple[jax.Array, Callable[..., Any]]:
    system = lagrangian.sparsity.system(lagrangian, x, shrink > 0, lambda _: jnp.where(shrink > 0, 1 / shrink, 1))
    shift, solve = system._replace(floor=first).inverse()
    return shift.astype(x.dtype), solve
