"""A sparse Jacobian as stacks of small dense tiles, and its products from those."""

from typing import Any, NamedTuple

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
    size_classes,
    take,
)
from jaxopt_lite.linalg.symmetric import Symmetric

_MOST_ROWS = 32  # of a tile
_FEW_ROWS = 8  # whose products are quicker written out than left to a matrix product


class _Stack(NamedTuple):
    """Tiles of about one shape. Batches come first and tiles last, for XLA to use vectors. -1 and n are padding."""

    rows: np.ndarray
    columns: np.ndarray
    sources: np.ndarray  # of the entries, by row and column, among the products with the colours
    targets: np.ndarray  # of the products of two columns, among the values of JᵀJ


class Assembly:
    """The plan for one pattern. A tile holds rows that have about the same columns, such as those of one edge."""

    def __init__(self, jacobian: sparse.csr_array, colours: np.ndarray, pattern: Symmetric) -> None:
        (m, n), entries, tile = jacobian.shape, jacobian.tocoo(), _tiles(jacobian)
        sources = Numbered(entries.row, entries.col, colours[entries.col].astype(int) * m + entries.row, (m, n))
        unions, rows = (membership(tile) @ jacobian).sorted_indices(), members(tile)
        heights, widths = np.sum(rows >= 0, axis=1), np.diff(unions.indptr)
        kinds = renumbered(size_classes(heights) * 64 + size_classes(widths))
        self.pattern, self._stacks = pattern, []
        for kind in range(kinds.max(initial=-1) + 1):
            height, width = (sizes[kinds == kind].max() for sizes in (heights, widths))
            chosen = batched(np.flatnonzero(kinds == kind), width * max(width, height))[..., None]
            is_entry = (chosen >= 0) & (np.arange(width) < widths[chosen])
            columns = appended(unions.indices, n)[np.where(is_entry, unions.indptr[chosen] + np.arange(width), -1)]
            own, (first, second) = rows[chosen[..., 0], :height], (columns[..., k] for k in np.triu_indices(width))
            found = own, columns, sources(own[..., None], columns[..., None, :], -1), pattern.places(first, second)
            self._stacks.append(_Stack(*(np.moveaxis(places, 1, -1).astype(np.int32, order="C") for places in found)))

    def blank(self) -> list[jax.Array]:
        return [jnp.zeros(stack.sources.shape) for stack in self._stacks]

    def tiles(self, products: jax.Array) -> list[jax.Array]:
        """From a row of products for each colour."""
        return [_read(products.ravel(), stack.sources) for stack in self._stacks]

    def by_tile(self, vector: jax.Array) -> list[jax.Array]:
        """A value for each row, as `forward` gives them."""
        return [_read(vector, stack.rows) for stack in self._stacks]

    def gram(self, tiles: list[jax.Array], scale: jax.Array) -> jax.Array:
        """The values of JᵀJ, once each column of J is multiplied by its `scale`."""
        total, scale = jnp.zeros(self.pattern.size, scale.dtype), jnp.pad(scale, (0, 1))

        def add(total: jax.Array, batch: Any) -> tuple[jax.Array, None]:
            tile, columns, targets = batch
            tile, width = tile * take(scale, columns), len(columns)
            if len(tile) <= _FEW_ROWS:
                products = jnp.vstack([short_sum(tile[:, k, None] * tile[:, k:], 0) for k in range(width)])
            else:
                products = jnp.einsum("rit,rjt->ijt", tile, tile, precision="highest")[np.triu_indices(width)]
            return add_at(total, targets, products), None

        for tile, stack in zip(tiles, self._stacks, strict=True):
            total = lax.scan(add, total, (tile, stack.columns, stack.targets))[0]
        return total.at[-1].set(0)

    def column_sums(self, tiles: list[jax.Array]) -> jax.Array:
        total = jnp.zeros(self.pattern.n + 1)
        for tile, stack in zip(tiles, self._stacks, strict=True):
            total = add_at(total, stack.columns, short_sum(tile, 1))
        return total[:-1]

    def forward(self, tiles: list[jax.Array], vector: jax.Array) -> list[jax.Array]:
        """J·v, by tile."""
        pairs, vector = zip(tiles, self._stacks, strict=True), jnp.pad(vector, (0, 1))
        return [short_sum(tile * take(vector, stack.columns)[:, None], 2) for tile, stack in pairs]

    def backward(self, tiles: list[jax.Array], images: list[jax.Array]) -> jax.Array:
        """Jᵀ·w, for a w as `forward` gives it."""
        return self.column_sums([tile * image[:, :, None] for tile, image in zip(tiles, images, strict=True)])


def _read(vector: jax.Array, places: np.ndarray) -> jax.Array:
    """With zero for a place of -1."""
    return take(jnp.pad(vector, (1, 0)), places + 1)


def _tiles(jacobian: sparse.csr_array) -> np.ndarray:
    """A label for each row, or -1 if it is empty. Rows with the same first and last column join, if that saves work."""
    (rows,), labels = np.nonzero(widths := np.diff(jacobian.indptr)), np.full(jacobian.shape[0], -1)
    first, last = jacobian.indices[jacobian.indptr[rows]], jacobian.indices[jacobian.indptr[rows + 1] - 1]
    ends = renumbered(first.astype(int) * jacobian.shape[1] + last, _MOST_ROWS)
    unions = np.diff((membership(ends) @ jacobian[rows]).indptr)
    is_alike = unions * np.bincount(ends) <= 1.5 * np.bincount(ends, widths[rows])
    labels[rows] = renumbered(ends * _MOST_ROWS + np.where(is_alike[ends], 0, ranks(ends)))
    return labels
