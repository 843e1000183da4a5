"""A scalar cost, for `minimize`."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.control_flow import STATIC, when
from jaxopt_lite.compiler.passes.scalars import unread_elements
from jaxopt_lite.linalg.conjugate_gradients import Product
from jaxopt_lite.linalg.dense import identity, nonzero
from jaxopt_lite.linalg.quadratic import Quadratic, rank_tolerance
from jaxopt_lite.problems.derivatives import choose_mode, jacobian_products, linearize, mended
from jaxopt_lite.problems.problem import Problem
from jaxopt_lite.runtime.handover import NO_HAND_OVER

_MOST_DIFFERENCES = 1000  # parameters; a gradient by differences takes two evaluations for each
_HEAVY = 500  # operations; each use of such a function takes a good part of a second to compile


class Point(NamedTuple):
    x: jax.Array
    cost: jax.Array
    gradient: jax.Array

    @property
    def finite(self) -> jax.Array:
        return jnp.isfinite(self.cost + jnp.sum(self.gradient))


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Objective(Problem):
    """A cost with its gradient and Hessian."""

    is_careful: bool = field(metadata=STATIC, default=False, kw_only=True)
    is_hasty: bool = field(metadata=STATIC, default=False, kw_only=True)
    is_unrolled: bool = field(metadata=STATIC, default=False, kw_only=True)
    plan: Any = field(metadata=STATIC, default=None, kw_only=True)  # from `sparse.py`, for `derived`

    has_fixed_rank = False  # whether a redundancy leaves `quadratic` singular at every point, and not only at minima
    has_factor_only = False  # whether it lacks a matrix-free form
    seeks_zero = False  # whether only a cost of zero will do

    def quick(self) -> Self:
        """A heavy function is compiled in fewer places, and without the careful form of any solver inside it."""
        is_heavy = self.function.structure.size > _HEAVY
        return replace(self, function=self.function.taking(NO_HAND_OVER), is_hasty=True) if is_heavy else self

    def careful(self) -> Self:
        return replace(self, is_careful=True)

    @property
    def sparsity(self) -> Any:
        """The plan, if this form of the problem follows one."""
        return self.plan

    @property
    def may_unroll(self) -> bool:
        return False

    @property
    def size(self) -> int:
        """The number of values that the cost is made of."""
        return 1

    @property
    def mends(self) -> bool:
        """Whether differences stand in for derivatives that are not finite."""
        return self.jac == "auto" and not (self.is_hasty or self.function.structure.is_on_host)

    @property
    def baseline(self) -> Any:
        """A cost that is known to be within reach without the parameters, or else minus infinity."""
        return -np.inf

    @property
    def unread(self) -> Any:
        """Which parameters the function never looks at."""
        return unread_elements(self.cost, self.start)

    @property
    def cost_dtype(self) -> Any:
        return jnp.result_type(*jax.tree.leaves(self.x0), self.function.output.dtype)

    def cost(self, x: jax.Array) -> jax.Array:
        return self.function(self.unravel(x)).reshape(()).astype(self.cost_dtype)

    def cost_alone(self, x: jax.Array) -> jax.Array:
        """The cost, where no derivative will be taken."""
        return self.cost(x)

    def nonfinite_rows(self) -> np.ndarray:
        """The indices of the residuals that are NaN or infinite at the start."""
        return np.zeros(0, int)

    def certify(self, x: jax.Array, status: jax.Array, tol: jax.Array) -> jax.Array:
        """The status of a point at which a method that minimises the cost has stopped."""
        return status

    def evaluate(self, x: jax.Array) -> Point:
        """The cost and gradient at `x`."""
        point = self._differentiate(x)
        if not self.mends or x.size > _MOST_DIFFERENCES:
            return point

        def mend(gradient: jax.Array) -> jax.Array:
            return mended(self, lambda x: [self.cost(x)], x, [gradient])[0]

        return point._replace(gradient=when(jnp.isfinite(point.cost) & ~point.finite, mend, point.gradient))

    def slope(self, x: jax.Array) -> Point:
        """The same as `evaluate`, in no more memory than `quadratic` takes."""
        return self.evaluate(x)

    def quadratic(self, x: jax.Array) -> Quadratic:
        hessian = self.hessian(x)
        hessian = jnp.where(jnp.isfinite(hessian), hessian, 0)
        scale = jnp.sqrt(jnp.abs(jnp.diagonal(hessian)))
        point, unit, eye = self.evaluate(x), nonzero(scale), identity(x.size, x.dtype)
        return Quadratic(
            *point, scale, eye, hessian / unit / unit[:, None], point.gradient / unit, rank_tolerance(self.eps)
        )

    def derived(self, x: jax.Array) -> list[jax.Array]:
        """The function whose derivative a Newton step needs."""
        return [self._differentiate(x).gradient]

    def hessian(self, x: jax.Array, mend: bool = True) -> jax.Array:
        """The symmetric matrix of second derivatives. With `mend`, differences stand in where they are not finite."""

        def gradient(x: jax.Array) -> list[jax.Array]:
            return [self._differentiate(x).gradient]

        def repair(hessian: jax.Array) -> jax.Array:
            return mended(self, lambda x: [self.evaluate(x).gradient], x, [hessian])[0]

        _, (hessian,) = linearize(self, gradient, x, choose_mode(self, gradient, x, x.size))
        if mend and self.mends:
            hessian = when(~jnp.all(jnp.isfinite(hessian)), repair, hessian)
        return (hessian + hessian.T) / 2

    def hessian_product(self, x: jax.Array) -> Product:
        """v ↦ H·v, without H."""
        _, forward, _ = jacobian_products(self, lambda x: [self._differentiate(x).gradient], x)
        return lambda v: forward(v)[0]

    def optimality(self, x: jax.Array) -> jax.Array:
        """What is zero at a solution that no bound holds."""
        return self._differentiate(x).gradient

    def _differentiate(self, x: jax.Array) -> Point:
        def cost(x: jax.Array) -> list[jax.Array]:
            return [self.cost(x)]

        (value,), (gradient,) = linearize(self, cost, x, choose_mode(self, cost, x, 1))
        return Point(x, value, gradient.astype(x.dtype))
