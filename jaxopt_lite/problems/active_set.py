"""How a constrained solution and its multipliers move with the data. The constraints that are met act as equations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lite.linalg.conjugate_gradients import Product
from jaxopt_lite.problems.box import Box
from jaxopt_lite.problems.constrained import Constrained
from jaxopt_lite.problems.kkt import Kkt

_LOOSE = 1e30  # the softness of a constraint that is not met, in its own units


class _Active(NamedTuple):
    """Which side, if any, holds each of some values."""

    lower: jax.Array
    upper: jax.Array

    @classmethod
    def of(cls, box: Box, values: jax.Array, margin: Any) -> "_Active":
        if not box.bounded:
            return cls(*[jnp.zeros(values.shape, bool)] * 2)
        return cls(values - box.lower <= margin, box.upper - values <= margin)

    @property
    def any(self) -> jax.Array:
        return self.lower | self.upper

    def limits(self, box: Box) -> Any:
        return jnp.where(self.lower, box.lower, jnp.where(self.upper, box.upper, 0)) if box.bounded else 0


def _active(problem: Constrained, x: jax.Array) -> tuple[_Active, _Active]:
    problem, x = lax.stop_gradient((problem, x))
    local = problem.local(x)
    costs, none = jnp.append(local.cost, problem.cost(problem.start)), jnp.zeros_like(local.values)

    def refine(_: int, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        sizes = problem.sizes(local, 1.0, none, carry[0])
        return problem.finer(carry[0], sizes, costs), 100 * problem.default_tol * sizes.values

    margin = lax.fori_loop(0, 4, refine, (problem.size_of(0 * x), none))[1]
    return _Active.of(problem.box, x, 0), _Active.of(problem.sides, local.values, margin)


def _solver(problem: Constrained, x: jax.Array, multipliers: Any) -> Callable[[jax.Array, jax.Array], Any]:
    """For the Newton system at x. Without `multipliers`, a positive diagonal stands in for its Hessian."""
    (held, met), local = _active(problem, x), problem.local(x)
    still, at, known = lax.stop_gradient((problem, x, multipliers))
    pulls = (0.0, jnp.zeros_like(local.values)) if multipliers is None else (1.0, known)
    sizes = still.sizes(fixed := still.local(at), 1.0, pulls[1])
    springs = (multipliers is None) * sizes.cost / sizes.x**2
    product: Product = (
        springs.__mul__ if multipliers is None else problem.lagrangian(1.0, multipliers).hessian_product(x)
    )
    softness = ~met.any * _LOOSE * sizes.values**2 / sizes.cost
    kkt = Kkt.of(still, fixed, sizes, pulls, springs, softness, ~held.any, problem.eps**0.75)

    def apply(step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        dx, dy = step[0] * ~held.any, step[1] * met.any
        return jnp.where(held.any, step[0], product(dx) + local.backward(dy)), jnp.where(
            met.any, local.forward(dx), step[1]
        )

    def solve(apply: Any, right: tuple[jax.Array, jax.Array]) -> Any:
        def refine(_: Any, step: Any) -> Any:
            force, miss = jax.tree.map(jnp.subtract, apply(step), right)
            dx, dy = kkt.solve(force * ~held.any, miss * met.any)
            return step[0] + jnp.where(held.any, -force, dx), step[1] + jnp.where(met.any, dy, -miss)

        rough = lax.fori_loop(0, 2, refine, jax.tree.map(jnp.zeros_like, right))
        dx, dy = refine(None, rough)
        # Where the solution is not isolated, only the shift holds a step back, and each round adds to it.
        is_unique = jnp.max(jnp.abs(dx - rough[0]) / sizes.x) <= 1e-3 * jnp.max(
            jnp.abs(dx) / sizes.x
        ) + 1e3 * problem.eps * jnp.max(jnp.abs(right[0]) * sizes.x / sizes.cost)
        return jnp.where(is_unique, dx, jnp.nan), dy

    return lambda force, miss: lax.custom_linear_solve(
        apply, (-force * ~held.any, -miss * met.any), solve, symmetric=True
    )


def multipliers_at(problem: Constrained, x: jax.Array) -> jax.Array:
    """Those that best balance the gradient."""
    local = problem.local(x)
    return _solver(problem, x, None)(local.gradient, jnp.zeros_like(local.values))[1]


def solution_change(problem: Constrained, x: jax.Array, vary: Callable[..., Any]) -> jax.Array:
    """As in `sensitivity.py`."""
    multipliers, (held, met) = multipliers_at(problem, x), _active(problem, x)

    def conditions(problem: Constrained) -> tuple[jax.Array, jax.Array, jax.Array]:
        limits = held.limits(problem.box) + jnp.zeros_like(x)
        there = x + held.any * (limits - lax.stop_gradient(limits))
        force = problem.lagrangian(1.0, multipliers).optimality(there)
        return limits, force, problem.both(there)[1] - met.limits(problem.sides)

    moved, force, miss = vary(conditions)
    return moved + _solver(problem, x, multipliers)(force, miss)[0]
