"""A sparse Jacobian as stacks of small dense tiles, and its products from those."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse

from jaxopt_lite.compiler.cpu import short_sum
from jaxopt_lite.linalg.indexing import (
    Numbered,
    add_at,
    appended,
    batched,
    members,
    membership,
    ranks,
    renumbered,
    take,
)
from jaxopt_lite.linalg.symmetric import Symmetric

_MOST_ROWS = 32  # of a tile
_FEW_ROWS = 8  # whose products are quicker written out than left to a matrix product


class _Stack(NamedTuple):
    """Tiles of about one shape, in batches. A place of -1 or n is padding."""

    rows: np.ndarray
    columns: np.ndarray
    sources: np.ndarray  # of the entries, among the products with the colours
    targets: np.ndarray  # of the products of two columns, among the values of JᵀJ


class Assembly:
    """The plan for one pattern. A tile holds rows that have about the same columns, such as those of one edge."""

    def __init__(self, jacobian: sparse.csr_array, colours: np.ndarray, pattern: Symmetric) -> None:
        (m, n), entries, tile = jacobian.shape, jacobian.tocoo(), _tiles(jacobian)
        sources = Numbered(entries.row, entries.col, colours[entries.col].astype(int) * m + entries.row, (m, n))
        unions, rows = (membership(tile) @ jacobian).sorted_indices(), members(tile)
        heights, widths = np.sum(rows >= 0, axis=1), np.diff(unions.indptr)
        kinds = renumbered(np.frexp(heights - 0.5)[1] * 64 + np.frexp(widths - 0.5)[1])
        self.pattern, self._stacks = pattern, []
        for kind in range(kinds.max(initial=-1) + 1):
            height, width = (sizes[kinds == kind].max() for sizes in (heights, widths))
            chosen, offsets = (
                batched(np.flatnonzero(kinds == kind), width * max(width, height))[..., None],
                np.arange(width),
            )
            places = np.where((chosen >= 0) & (offsets < widths[chosen]), unions.indptr[chosen] + offsets, -1)
            columns, own = appended(unions.indices, n)[places], rows[chosen[..., 0], :height]
            first, second = (columns[..., side] for side in np.triu_indices(width))
            found = own, columns, sources(own[..., None], columns[..., None, :], -1), pattern.places(first, second)
            self._stacks.append(_Stack(*(places.astype(np.int32) for places in found)))

    def blank(self) -> list[jax.Array]:
        return [jnp.zeros(stack.sources.shape) for stack in self._stacks]

    def tiles(self, products: jax.Array) -> list[jax.Array]:
        """From a row of products for each colour."""
        return [_read(products.ravel(), lax.optimization_barrier(stack.sources)) for stack in self._stacks]

    def gram(self, tiles: list[jax.Array], scale: jax.Array) -> jax.Array:
        """The values of JᵀJ, once each column of J is multiplied by its `scale`."""
        total, scale = jnp.zeros(self.pattern.size, scale.dtype), jnp.pad(scale, (0, 1))

        def add(total: jax.Array, batch: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            tile, columns, targets = batch
            tile *= take(scale, columns)[:, None]
            if tile.shape[1] <= _FEW_ROWS:
                products = sum(row[:, :, None] * row[:, None] for row in jnp.unstack(tile, axis=1))
            else:
                products = jnp.einsum("tri,trj->tij", tile, tile, precision="highest")
            return add_at(total, targets, jnp.hstack([products[:, k, k:] for k in range(tile.shape[2])])), None

        for tile, stack in zip(tiles, self._stacks, strict=True):
            total = lax.scan(add, total, (tile, stack.columns, stack.targets))[0]
        return total.at[-1].set(0)

    def column_sums(self, tiles: list[jax.Array]) -> jax.Array:
        total = jnp.zeros(self.pattern.n + 1)
        for tile, stack in zip(tiles, self._stacks, strict=True):
            total = add_at(total, stack.columns, short_sum(tile, -2))
        return total[:-1]

    def by_tile(self, vector: jax.Array) -> list[jax.Array]:
        """A value for each row, as `forward` gives them."""
        return [_read(vector, lax.optimization_barrier(stack.rows)) for stack in self._stacks]

    def forward(self, tiles: list[jax.Array], vector: jax.Array) -> list[jax.Array]:
        """J·v, by tile."""
        pairs = zip(tiles, self._stacks, strict=True)
        return [short_sum(tile * take(jnp.pad(vector, (0, 1)), s.columns)[..., None, :], -1) for tile, s in pairs]

    def backward(self, tiles: list[jax.Array], images: list[jax.Array]) -> jax.Array:
        """Jᵀ·w, for a w as `forward` gives it."""
        return self.column_sums([tile * image[..., None] for tile, image in zip(tiles, images, strict=True)])


def _read(vector: jax.Array, places: jax.Array) -> jax.Array:
    return jnp.where(places < 0, 0, take(vector, jnp.maximum(places, 0)))


def _tiles(jacobian: sparse.csr_array) -> np.ndarray:
    """A label for each row, or -1 if it is empty. Rows with the same first and last column join, if that saves work."""
    (rows,), labels = np.nonzero(widths := np.diff(jacobian.indptr)), np.full(jacobian.shape[0], -1)
    first, last = jacobian.indices[jacobian.indptr[rows]], jacobian.indices[jacobian.indptr[rows + 1] - 1]
    ends = renumbered(first.astype(int) * jacobian.shape[1] + last, _MOST_ROWS)
    unions = np.diff((membership(ends) @ jacobian[rows]).indptr)
    is_alike = unions * np.bincount(ends) <= 1.5 * np.bincount(ends, widths[rows])
    labels[rows] = renumbered(ends * _MOST_ROWS + np.where(is_alike[ends], 0, ranks(ends)))
    return labels
