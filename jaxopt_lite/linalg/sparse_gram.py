"""A `Linearization` by a sparse factor of JᵀJ. The few dense rows that would fill it are kept beside it.

A least damping stands in for whatever directions J lacks, so a free frame does no harm. The careful form then takes
that damping out again, by conjugate gradients on J itself.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxopt_lite.compiler.control_flow import STATIC, when
from jaxopt_lite.linalg.assembly import Assembly
from jaxopt_lite.linalg.companions import Companions
from jaxopt_lite.linalg.conjugate_gradients import conjugate_gradients
from jaxopt_lite.linalg.dense import inner, matmul, matvec, noise_vector, nonzero, vecmat
from jaxopt_lite.linalg.direct import Solve
from jaxopt_lite.linalg.gram import squares_fit
from jaxopt_lite.linalg.quadratic import rank_tolerance
from jaxopt_lite.linalg.symmetric import Symmetric, System, with_least_shift

_LOST = 100  # times the least damping: a curvature that the factor does not resolve


class Layout:
    """All that is fixed by the pattern of J."""

    def __init__(self, jacobian: sparse.csr_array, colours: np.ndarray, pattern: Symmetric) -> None:
        self.pattern, self.assembly = pattern, Assembly(jacobian, colours, pattern)
        self.companions = Companions(jacobian, pattern)


class SparseInverse(NamedTuple):
    """What a method reads of an `Inverse`, without its root."""

    step: jax.Array
    decrement: jax.Array
    is_resolved: jax.Array  # the least damping has had little part in the step
    is_sliding: jax.Array  # the companions that have a slope in a direction with almost no curvature
    is_lost: jax.Array  # those that have a direction with none that a factor resolves

    @property
    def rank(self) -> int:
        return self.step.size

    def square(self, vector: jax.Array) -> jax.Array:
        """The part of vᵀC⁻¹v that lies along the step."""
        return (inner(vector, self.step) / self.decrement) ** 2

    def is_accurate(self, eps: float) -> jax.Array:
        return self.is_resolved


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class SparseGram:
    """J is kept unscaled, in the widest type that JAX allows."""

    tiles: list[jax.Array]  # of J, without its dense rows
    dense: jax.Array
    cosines: jax.Array
    lengths: jax.Array
    layout: Layout = field(metadata=STATIC)
    is_careful: bool = field(metadata=STATIC)

    @classmethod
    def of(cls, layout: Layout, products: Any, dense: Any, residuals: Any, length: Any, is_careful: bool) -> Self:
        """From the products of J with its colours, its dense rows as [J, r], and the residuals with their `length`."""
        assembly, dense, residuals = layout.assembly, dense.astype(float), residuals.astype(float)
        tiles, rows = assembly.tiles(products.astype(float)), dense[:, :-1]
        columns = jnp.sqrt(assembly.column_sums([tile**2 for tile in tiles]) + jnp.sum(rows**2, axis=0))
        gradient = assembly.backward(tiles, assembly.by_tile(residuals)) + jnp.sum(rows * dense[:, -1:], axis=0)
        cosines, lengths = gradient / nonzero(columns) / nonzero(length), jnp.append(columns, length)
        return cls(tiles, rows, cosines.astype(length.dtype), lengths.astype(length.dtype), layout, is_careful)

    @classmethod
    def blank(cls, layout: Layout, dense_rows: int, x: jax.Array, is_careful: bool) -> Self:
        tiles, dense = layout.assembly.blank(), jnp.zeros((dense_rows, x.size))
        return cls(tiles, dense, jnp.zeros_like(x), jnp.zeros(x.size + 1, x.dtype), layout, is_careful)

    def blank_inverse(self, like: jax.Array) -> SparseInverse:
        return SparseInverse(like, like[0], jnp.zeros((), bool), *[jnp.zeros(like.shape, bool)] * 2)

    @property
    def floor(self) -> float:
        """The least damping: the curvature that rounding can feign in JᵀJ, or in J."""
        return max(rank_tolerance(float(jnp.finfo(self.dense.dtype).eps)), self._blur**2)

    @property
    def _blur(self) -> float:
        """The cosine that rounding in J can feign."""
        return rank_tolerance(float(jnp.finfo(self.lengths.dtype).eps))

    @property
    def _shrink(self) -> jax.Array:
        return 1 / nonzero(self.lengths[:-1]).astype(float)

    def resolves(self, floor: jax.Array) -> jax.Array:
        """A column of zeros is for the caller to judge."""
        return squares_fit(jnp.append(nonzero(self.lengths[:-1]), self.lengths[-1]), floor)

    def curvature(self, z: jax.Array) -> jax.Array:
        images = [*self.layout.assembly.forward(self.tiles, z * self._shrink), matvec(self.dense, z * self._shrink)]
        return jnp.asarray(sum(jnp.vdot(image, image, precision="highest") for image in images), z.dtype)

    def product(self, z: jax.Array) -> jax.Array:
        """C·z, with all the digits of J."""
        assembly, step = self.layout.assembly, z * self._shrink
        own = assembly.backward(self.tiles, assembly.forward(self.tiles, step))
        return (own + vecmat(matvec(self.dense, step), self.dense)) * self._shrink

    def system(self, free: Any) -> System:
        return self._system(free)[0]

    def _system(self, free: Any) -> tuple[System, jax.Array, tuple[jax.Array, jax.Array]]:
        """With the redundant directions of companions, and which of those are sliding and lost."""
        companions, shrink, floor = self.layout.companions, free * self._shrink, self.floor
        values, dense = self.layout.assembly.gram(self.tiles, shrink), self.dense * shrink
        weakest, curvature = companions.weakest(values, dense, jnp.where(free & (self.lengths[:-1] > 0), floor, 1))
        is_level = jnp.abs(companions.sums(weakest * self.cosines)) <= self._blur
        is_sliding, is_lost = (curvature < floor**0.6) & ~is_level, curvature < _LOST * floor
        lost = jnp.where(is_lost & is_level, weakest, 0)

        def factor(shift: jax.Array) -> Solve:
            return _with_rows(
                partial(self.layout.pattern.factor, values, is_gram=True), jnp.where(free, shift, 1), dense
            )

        parts = lambda z: free * self.product(free * z), floor, lambda z: z - companions.shortest(z, lost)
        return System(self.lengths[:-1], factor, *parts, jnp.round(inner(lost, lost))), lost, (is_sliding, is_lost)

    def invert(self, free: Any, damping: jax.Array) -> SparseInverse:
        (system, lost, flags), downhill = self._system(free), jnp.where(free, -self.cosines, 0).astype(float)

        def attempt(floor: jax.Array) -> SparseInverse:
            solve, noise = system.factor(damping + floor), self._blur**2 / floor

            def refined(_: jax.Array) -> jax.Array:
                product, inverse = lambda z: system.product(z) + damping * z, lambda r: solve(r[None])[0]
                return conjugate_gradients(product, downhill, 1e-4, 100, inverse, noise).solution

            z = solve(downhill[None])[0]
            is_resolved = floor * inner(z, z) <= inner(downhill, z) / 2 + noise
            z = when(~is_resolved, refined, z) if self.is_careful else z
            # In the units of the columns, a quaternion near an axis could change its length many times over.
            step = self.layout.companions.shortest(z, lost, self._shrink**2).astype(damping.dtype)
            decrement = jnp.sqrt(inner(downhill, z)).astype(damping.dtype)
            return SparseInverse(step, decrement, is_resolved | self.is_careful, *flags)

        is_sound = jnp.isfinite(jnp.sum(self.lengths) + jnp.sum(damping))
        return with_least_shift(attempt, self.blank_inverse(damping), jnp.where(is_sound, self.floor, jnp.inf))[1]


def _with_rows(factor: Callable[[jax.Array], Solve], shift: jax.Array, rows: jax.Array) -> Solve:
    """Of a shifted matrix plus the Gram matrix of a few rows, by Woodbury's identity.

    That loses all digits if only those rows pin the frame. So each pins one of its parameters in the factor, and the
    identity takes the pins out again.
    """
    if not (count := len(rows)):
        return factor(shift)
    places = jax.vmap(lambda row, seed: jnp.argmax(jnp.abs(row * noise_vector(row, seed))))(rows, jnp.arange(count))
    pins = (places[:, None] == jnp.arange(shift.size)).astype(rows.dtype)
    solve, rows = factor(shift + jnp.sum(pins, axis=0)), jnp.vstack([rows, pins])
    images = solve(rows)
    small = jax.scipy.linalg.lu_factor(jnp.diag(jnp.repeat(jnp.array([1.0, -1]), count)) + matmul(images, rows.T))

    def whole(right: jax.Array) -> jax.Array:
        found = solve(right)
        return found - matmul(jax.scipy.linalg.lu_solve(small, matmul(rows, found.T)).T, images)

    return whole
