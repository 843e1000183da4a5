"""A cost with constraints, and the Lagrangian whose Hessian a Newton step needs."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxopt_lite.compiler.passes.scalars import unread_elements
from jaxopt_lite.linalg.conjugate_gradients import Product
from jaxopt_lite.linalg.dense import inner, noise_vector, nonzero
from jaxopt_lite.problems.box import Box
from jaxopt_lite.problems.derivatives import jacobian_products
from jaxopt_lite.problems.objective import Objective
from jaxopt_lite.problems.sparsity import with_sparsity

_MOST_DENSE = 5000  # parameters
_MOST_OPERATIONS = 5000  # about twice as many took minutes and 14 to 24 GB to compile, with their second derivatives


class Local(NamedTuple):
    """The values at a point, and products with the Jacobian J of the constraints."""

    x: jax.Array
    cost: jax.Array
    values: jax.Array
    gradient: jax.Array
    forward: Product
    backward: Product


class Sizes(NamedTuple):
    """What each quantity is compared with, so that no test depends on units. Rough figures are enough."""

    x: jax.Array
    values: jax.Array  # how much each constraint changes if the parameters do by their sizes
    forces: jax.Array  # the same for the gradient of the Lagrangian, with the sizes of its terms
    cost: jax.Array  # and for the Lagrangian itself
    gain: jax.Array  # and for the cost, by its slopes alone


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Constrained(Objective):
    """The function returns the cost and a list of the constraints' values, which `sides` limits."""

    sides: Box

    has_factor_only = True

    def planned(self) -> Self:
        """With the pattern of the matrix that `Lagrangian` gives, if that is sparse."""
        if (count := len(self.function.structure.graph.nodes)) > _MOST_OPERATIONS:
            raise ValueError(
                f"The cost and the constraints make {count:,} operations, and the limit is {_MOST_OPERATIONS:,}. JAX "
                "writes out each round of a Python loop, so use operations on whole arrays, jax.vmap or lax.scan."
            )
        ones, x = np.ones(len(self.sides.lower)), np.ones(self.count)
        plan = with_sparsity(self.lagrangian(1.0, ones, (x, x), (ones, ones))).plan
        if plan is None and self.count > _MOST_DENSE:
            raise ValueError(
                f"With constraints, {self.count:,} parameters need a sparse factor, and this problem has none: the "
                f"limit without one is {_MOST_DENSE:,}. Write a constraint on the sum of many parameters as a chain of "
                "partial sums, and close over any index arrays."
            )
        return replace(self, plan=plan)

    def quick(self) -> Self:
        return self

    @property
    def cost_dtype(self) -> Any:
        return self.start.dtype

    @property
    def unread(self) -> Any:
        return unread_elements(lambda x: jnp.append(*self.both(x)), self.start)

    @property
    def _has_cost(self) -> bool:
        graph = self.function.structure.graph
        varied = dict.fromkeys(graph.inputs[: len(jax.tree.leaves(self.x0))], True)
        return bool(graph.walk(varied, lambda node, reads: [any(reads)] * len(node.outputs)).get(graph.outputs[0]))

    def both(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        cost, values = self.function(self.unravel(x))
        return cost.reshape(()).astype(x.dtype), ravel_pytree(values)[0].astype(x.dtype)

    def cost(self, x: jax.Array) -> jax.Array:
        return self.both(x)[0]

    def local(self, x: jax.Array) -> Local:
        (values,), forward, backward = jacobian_products(self, lambda x: [self.both(x)[1]], x)
        _, cost, gradient = self._differentiate(x)
        return Local(x, cost, values, gradient, lambda v: forward(v)[0], lambda y: backward([y]))

    def lagrangian(self, weight: Any, multipliers: Any, springs: Any = None, rows: Any = None) -> "Lagrangian":
        fields = self.function, self.x0, self.box, self.jac, self.sides
        return Lagrangian(*fields, weight, multipliers, springs, rows, plan=self.plan)

    def size_of(self, x: jax.Array) -> jax.Array:
        """A start that is far from 1 shows the units, unless it is mere rounding beside the rest of its array."""
        sizes = [
            jnp.where(a > 64 * self.eps * jnp.max(a, initial=0), a, 0) for a in map(jnp.abs, jax.tree.leaves(self.x0))
        ]
        start = nonzero(ravel_pytree(sizes)[0])
        unit = jnp.where((start < 1e-3) | (start > 1), start, 1)
        if self.box.bounded:
            unit = jnp.minimum(unit, nonzero(self.box.upper - self.box.lower))
        return jnp.maximum(jnp.abs(x), unit)

    def sizes(self, local: Local, weight: Any, multipliers: jax.Array, unit: Any = None) -> Sizes:
        """From products with two irregular vectors, in which terms are unlikely to cancel twice."""
        x = self.size_of(local.x) if unit is None else jnp.maximum(jnp.abs(local.x), unit)
        y, movable = multipliers, self.box.movable(local.x)
        product = self.lagrangian(weight, y).hessian_product(local.x)

        def probe(seed: jax.Array) -> tuple[jax.Array, jax.Array]:
            change = x * movable * noise_vector(x, seed)
            return jnp.abs(local.forward(change)), jnp.abs(product(change)) + jnp.abs(
                local.backward(y * noise_vector(y, seed))
            )

        values, forces = (jnp.max(jnp.nan_to_num(a, posinf=0), axis=0) for a in jax.vmap(probe)(jnp.arange(2)))
        forces = movable * jnp.nan_to_num(forces + jnp.abs(weight * local.gradient), posinf=0)
        nearest = jnp.min(jnp.abs(jnp.stack(self.sides) - local.values), axis=0)  # for a constraint that is level here
        values = nonzero(jnp.maximum(values, jnp.nan_to_num(nearest, posinf=0)))
        # With a constant cost, all forces vanish at a solution, and no size is better than another.
        cost = nonzero(jnp.max(forces * x) * self._has_cost)
        gain = jnp.nan_to_num(inner(jnp.abs(weight * local.gradient), movable * x), posinf=0)
        return Sizes(x, values, forces, cost, jnp.maximum(gain, 1e-3 * cost))

    def finer(self, unit: jax.Array, sizes: Sizes, costs: jax.Array) -> jax.Array:
        """A start of zero hides the units. One is too large if a step of that size would dwarf these `costs`."""
        fitting = jnp.sqrt(100 * jnp.max(jnp.abs(costs)) * sizes.x / sizes.forces)
        return jnp.where(fitting > 0, jnp.clip(fitting, self.eps**0.5 * self.size_of(0 * unit), unit), unit)

    def describe(self, x: jax.Array, model: Any, failed: jax.Array) -> Any:
        """The cost and the multipliers. Without those of the method, they are found again, differentiably."""
        from jaxopt_lite.problems.active_set import multipliers_at  # which is built on this class

        cost, values = self.function(self.unravel(x))
        multipliers = model if model is not None else multipliers_at(self, x) if values else jnp.zeros(0, x.dtype)
        like = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, x.dtype), values)
        return cost, ravel_pytree(like)[1](jnp.where(failed, jnp.nan, multipliers))


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Lagrangian(Constrained):
    """weight·cost + multipliers·values, and springs on the parameters and on the values.

    At the springs' anchors they add diag(S) + Jᵀ·diag(D)·J to the Hessian, and nothing else.
    """

    weight: Any
    multipliers: Any
    springs: Any  # the stiffness S and the anchors, or None
    rows: Any  # likewise, D

    def cost(self, x: jax.Array) -> jax.Array:
        cost, values = self.both(x)
        total = self.weight * cost + inner(self.multipliers, values)
        for springs, ends in (self.springs, x), (self.rows, values):
            total += 0 if springs is None else inner(springs[0], (ends - lax.stop_gradient(springs[1])) ** 2) / 2
        return total.astype(x.dtype)
