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
from jaxopt_lite.linalg.dense import inner, matvec, nonzero, vecmat
from jaxopt_lite.linalg.gram import squares_fit
from jaxopt_lite.linalg.quadratic import rank_tolerance
from jaxopt_lite.linalg.shifts import with_least_shift
from jaxopt_lite.linalg.symmetric import Symmetric, System
from jaxopt_lite.linalg.woodbury import with_rows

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
    """J is kept unscaled, in the widest type that JAX allows.

    The algebra scales each parameter by its column without the dense rows, however heavy those are.
    """

    tiles: list[jax.Array]  # of J, without its dense rows
    units: jax.Array
    slopes: jax.Array  # Jᵀr / ‖r‖ without the dense rows, in those units
    dense: jax.Array
    dense_residuals: jax.Array  # over ‖r‖
    cosines: jax.Array
    lengths: jax.Array
    layout: Layout = field(metadata=STATIC)
    is_careful: bool = field(metadata=STATIC)

    @classmethod
    def of(cls, layout: Layout, products: Any, dense: Any, residuals: Any, length: Any, is_careful: bool) -> Self:
        """From the products of J with its colours, its dense rows as [J, r], and the residuals with their `length`."""
        assembly, unit = layout.assembly, nonzero(length).astype(float)
        tiles, rows, pulls = assembly.tiles(products.astype(float)), dense[:, :-1].astype(float), dense[:, -1] / unit
        squares = assembly.column_sums([tile**2 for tile in tiles])
        slopes = assembly.backward(tiles, assembly.by_tile(residuals / unit))
        columns = jnp.sqrt(squares + jnp.sum(rows**2, axis=0))
        units, cosines = (
            jnp.where(squares > 0, jnp.sqrt(squares), columns),
            (slopes + vecmat(pulls, rows)) / nonzero(columns),
        )
        summary = cosines.astype(length.dtype), jnp.append(columns, length).astype(length.dtype)
        return cls(tiles, units, slopes / nonzero(units), rows, pulls, *summary, layout, is_careful)

    @classmethod
    def blank(cls, layout: Layout, dense_rows: int, x: jax.Array, is_careful: bool) -> Self:
        wide = jnp.zeros(x.size), jnp.zeros(x.size), jnp.zeros((dense_rows, x.size)), jnp.zeros(dense_rows)
        return cls(
            layout.assembly.blank(), *wide, jnp.zeros_like(x), jnp.zeros(x.size + 1, x.dtype), layout, is_careful
        )

    def blank_inverse(self, like: jax.Array) -> SparseInverse:
        return SparseInverse(like, like[0], jnp.zeros((), bool), *[jnp.zeros(like.shape, bool)] * 2)

    def resolves(self, floor: jax.Array) -> jax.Array:
        """A column of zeros is for the caller to judge."""
        return squares_fit(jnp.append(nonzero(self.lengths[:-1]), self.lengths[-1]), floor)

    def curvature(self, z: jax.Array) -> jax.Array:
        step = (z / nonzero(self.lengths[:-1])).astype(float)
        images = [*self.layout.assembly.forward(self.tiles, step), matvec(self.dense, step)]
        return jnp.asarray(sum(jnp.vdot(image, image, precision="highest") for image in images), z.dtype)

    def system(self, free: Any) -> System:
        (system, lost, _), companions = self._system(free), self.layout.companions
        lost = jnp.where(jnp.abs(companions.sums(lost * system.product(lost))) < system.noise, lost, 0)  # not just weak
        return system._replace(
            without_lost=partial(companions.shortest, lost=lost), count_lost=jnp.round(inner(lost, lost))
        )

    def _system(self, free: Any) -> tuple[System, jax.Array, tuple[jax.Array, jax.Array]]:
        """With the redundant directions of companions, and which companions are sliding and lost."""
        layout, shrink, eps = self.layout, free / nonzero(self.units), float(jnp.finfo(self.lengths.dtype).eps)
        noise = rank_tolerance(eps) ** 2
        floor = max(rank_tolerance(float(jnp.finfo(shrink.dtype).eps)), noise)
        values, dense = layout.assembly.gram(self.tiles, shrink), self.dense * shrink
        weakest, curvature = layout.companions.weakest(values, dense, jnp.where(free & (self.units > 0), floor, 1))
        is_level = jnp.abs(layout.companions.sums(weakest * self._downhill(free))) <= 16 * eps
        is_sliding, is_lost = (curvature < floor**0.6) & ~is_level, curvature < _LOST * floor
        lost = jnp.where(is_lost & is_level, weakest, 0)

        def factor(shift: jax.Array) -> Callable[..., jax.Array]:
            return with_rows(partial(layout.pattern.factor, values, is_gram=True), jnp.where(free, shift, 1), dense)

        def product(z: jax.Array) -> jax.Array:  # with all the digits of J
            own = layout.assembly.backward(self.tiles, layout.assembly.forward(self.tiles, shrink * z))
            return shrink * own + vecmat(matvec(dense, z), dense)

        return System(self.units, factor, product, floor, noise), lost, (is_sliding, is_lost)

    def _downhill(self, free: Any) -> jax.Array:
        return jnp.where(free, -self.slopes - vecmat(self.dense_residuals, self.dense) / nonzero(self.units), 0)

    def invert(self, free: Any, damping: jax.Array) -> SparseInverse:
        (system, lost, flags), stretch = self._system(free), nonzero(self.lengths[:-1]) / nonzero(self.units)
        shift, downhill = damping * stretch**2, self._downhill(free)

        def attempt(floor: jax.Array) -> SparseInverse:
            solve, noise = system.factor(shift + floor), system.noise / floor
            z = solve(jnp.where(free, -self.slopes, 0)[None], -self.dense_residuals)[0]

            def refined(_: Any) -> tuple[jax.Array, jax.Array]:
                product, inverse = lambda z: system.product(z) + shift * z, lambda r: solve(r[None])[0]
                enough = noise + 1e-8 * inner(downhill, z)
                found = conjugate_gradients(product, floor * z, 0, 100, inverse, enough)
                return z + found.solution, found.misfit <= enough

            is_resolved = floor * inner(z, z) <= inner(downhill, z) / 2 + noise
            better, is_resolved = when(~is_resolved, refined, (z, is_resolved)) if self.is_careful else (z, is_resolved)
            # In the units of the columns, a quaternion near an axis could change its length many times over.
            step = stretch * self.layout.companions.shortest(better, lost, nonzero(self.units) ** -2)
            decrement = jnp.sqrt(inner(downhill, better))
            return SparseInverse(step.astype(damping.dtype), decrement.astype(damping.dtype), is_resolved, *flags)

        is_sound = jnp.isfinite(jnp.sum(self.lengths) + jnp.sum(damping))
        return with_least_shift(attempt, self.blank_inverse(damping), jnp.where(is_sound, system.floor, jnp.inf))[1]
