"""Robust losses, with SciPy's names and meanings: the cost is ½·f_scale²·Σρ(z), where z = (r / f_scale)²."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.compiler.cpu import short_sum
from jaxopt_lite.linalg.dense import nonzero

_SHARE = 0.01
_CAUTION = 3  # tuned on bundle adjustments, where a fixed share of 0.01 crawls at first, and one of 1 at the end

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
    # For a loss with an axis, that weight holds along each observation's residual, and another across it.
    direction: jax.Array | None = None
    across: Any = None

    def weighted(self, change: jax.Array) -> jax.Array:
        """A change of the residuals, times the root of the weights."""
        if self.direction is None:
            return jnp.sqrt(self.weight) * change
        along = self.direction * short_sum(self.direction * change, -1)[..., None]
        return jnp.sqrt(self.weight) * along + jnp.sqrt(self.across) * (change - along)

    @property
    def residuals(self) -> jax.Array:
        """Those whose squares have this slope, once they are `weighted`."""
        return self.slope / nonzero(jnp.sqrt(self.weight))


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Loss:
    f_scale: Any
    name: str = field(metadata=STATIC)
    axis: int | None = field(metadata=STATIC, default=None)  # in the user's arrays, along which z is summed

    def sums(self, array: jax.Array) -> jax.Array:
        """Over each observation."""
        return array if self.axis is None else short_sum(array, -1)[..., None]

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

    def penalty(self, residuals: jax.Array, change: jax.Array | None = None) -> Penalty:
        """An outlier has no curvature, or a negative one, so it keeps a share of its reweighted least-squares weight.

        That share is small, unless the last step has made a large `change` to the residual.
        """
        sizes = residuals if self.axis is None else self._norms(residuals)
        slope, bend = replace(self, axis=None).derivatives(sizes)
        reweighted = jnp.where(sizes == 0, 1, slope / nonzero(sizes))
        share = _SHARE if change is None else jnp.clip(_CAUTION * self._norms(change) / nonzero(abs(sizes)), _SHARE, 1)
        cost, weight = self.cost(residuals), jnp.maximum(bend, share * reweighted)
        if self.axis is None:
            return Penalty(cost, slope, weight)
        cost = jnp.broadcast_to(cost / residuals.shape[-1], residuals.shape)
        return Penalty(cost, reweighted * residuals, weight, residuals / nonzero(sizes), reweighted)

    def _norms(self, array: jax.Array) -> jax.Array:
        return jnp.abs(array) if self.axis is None else jnp.sqrt(self.sums(array**2))
