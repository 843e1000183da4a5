"""Robust losses, with SciPy's names and meanings: the cost is ½·f_scale²·Σρ(z), where z = (r / f_scale)²."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.linalg.dense import nonzero

RHO: dict[str, Callable[[jax.Array], jax.Array]] = {
    "soft_l1": lambda z: 2 * z / (jnp.sqrt(1 + z) + 1),
    "huber": lambda z: jnp.where(z <= 1, z, 2 * jnp.sqrt(jnp.where(z <= 1, 1, z)) - 1),
    "cauchy": jnp.log1p,
    "arctan": jnp.arctan,
}


class Penalty(NamedTuple):
    """What each residual costs, the derivative of that, and a positive stand-in for its second derivative."""

    cost: jax.Array
    slope: jax.Array
    weight: jax.Array


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Loss:
    f_scale: Any
    name: str = field(metadata=STATIC)
    axis: int | None = field(metadata=STATIC, default=None)  # along which z is summed

    def sums(self, array: jax.Array) -> jax.Array:
        """Over each observation."""
        return array if self.axis is None else jnp.sum(array, self.axis, keepdims=True)

    def cost(self, residuals: jax.Array) -> jax.Array:
        """Of each observation."""
        scale = jnp.asarray(self.f_scale, residuals.dtype)
        return scale**2 * RHO[self.name](self.sums((residuals / scale) ** 2)) / 2

    def pull(self, residuals: jax.Array) -> jax.Array:
        """The gradient of the cost."""
        return jax.grad(lambda residuals: jnp.sum(self.cost(residuals)))(residuals)

    def derivatives(self, residuals: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first and second derivative of each residual's cost."""
        ones = jnp.ones_like(residuals)
        return jax.jvp(lambda r: jax.jvp(self.cost, (r,), (ones,))[1], (residuals,), (ones,))

    def penalty(self, residuals: jax.Array) -> Penalty:
        if self.axis is not None:  # the curvature across the residual, as in reweighted least squares
            z, cost = self.sums((residuals / jnp.asarray(self.f_scale, residuals.dtype)) ** 2), self.cost(residuals)
            weight = jnp.broadcast_to(jax.jvp(RHO[self.name], (z,), (jnp.ones_like(z),))[1], residuals.shape)
            share = jnp.broadcast_to(cost * (cost.size / max(residuals.size, 1)), residuals.shape)
            return Penalty(share, weight * residuals, weight)
        slope, bend = self.derivatives(residuals)
        # An outlier has no curvature, or a negative one. It keeps a little of its reweighted least-squares weight.
        reweighted = jnp.where(residuals == 0, 1, slope / nonzero(residuals))
        return Penalty(self.cost(residuals), slope, jnp.maximum(bend, 0.01 * reweighted))
