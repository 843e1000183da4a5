"""Planning places in NumPy, and reading and adding at them in JAX with none of the checks that `jax.numpy` adds."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse

_TRUSTED = lax.GatherScatterMode.PROMISE_IN_BOUNDS
_AT_ONCE = 2**16  # values, which stay in a CPU's cache


def take(array: jax.Array, places: Any) -> jax.Array:
    """`array[places]`."""
    rest = tuple(range(places.ndim, places.ndim + array.ndim - 1))
    axes = lax.GatherDimensionNumbers(rest, (0,), (0,))
    return lax.gather(array, _as_indices(places), axes, (1, *array.shape[1:]), mode=_TRUSTED)


def add_at(total: jax.Array, places: Any, values: jax.Array) -> jax.Array:
    """`total.at[places].add(values)`, value by value: JAX 0.10 makes a slow loop of adding whole rows."""
    width = math.prod(total.shape[1:])
    indices = _as_indices(places) * width + np.arange(width, dtype=np.int32)
    axes = lax.ScatterDimensionNumbers((), (0,), (0,))
    return lax.scatter_add(total.ravel(), indices.reshape(-1, 1), values.ravel(), axes, mode=_TRUSTED).reshape(
        total.shape
    )


def sum_at(size: int, places: Any, values: jax.Array) -> jax.Array:
    return add_at(jnp.zeros((size, *values.shape[places.ndim :]), values.dtype), places, values)


def _as_indices(places: Any) -> Any:
    """The barrier keeps XLA from computing with a large constant while it compiles, which is very slow."""
    places = places.astype(np.int32)[..., None]
    return lax.optimization_barrier(places) if isinstance(places, np.ndarray) else places


def appended(array: np.ndarray, value: int) -> np.ndarray:
    """With one more value, for a place of -1 to read."""
    return np.pad(array, (0, 1), constant_values=value)


def ranks(labels: np.ndarray) -> np.ndarray:
    """How many equal labels stand before each."""
    order, counts = np.argsort(labels, kind="stable"), np.bincount(labels)
    found = np.empty_like(order)
    found[order] = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return found


def renumbered(labels: np.ndarray, most: Any = None) -> np.ndarray:
    """Labels from 0 up, in the same order. One that stands more than `most` times is split."""
    labels = np.unique(labels, return_inverse=True)[1]
    return labels if most is None else renumbered(labels * len(labels) + ranks(labels) // most)


def size_classes(sizes: np.ndarray) -> np.ndarray:
    """The power of two that each is padded towards."""
    return np.frexp(sizes - 0.5)[1]


def members(labels: np.ndarray) -> np.ndarray:
    """A row for each label but -1, with the places at which it stands, filled up with -1."""
    (places,) = np.nonzero(labels >= 0)
    table = np.full((labels.max(initial=-1) + 1, np.bincount(labels[places]).max(initial=0)), -1)
    table[labels[places], ranks(labels[places])] = places
    return table


def batched(table: np.ndarray, values: int) -> np.ndarray:
    """Rows that each stand for so many values, in equal batches along a new first axis, filled up with -1."""
    count = min(len(table), -(-len(table) * values // _AT_ONCE))
    padding = [(0, -len(table) % count)] + [(0, 0)] * (table.ndim - 1)
    return np.pad(table, padding, constant_values=-1).reshape(count, -1, *table.shape[1:])


def equal_rows(pattern: sparse.csr_array) -> np.ndarray:
    """A label for each row, which equal rows share. It is a sum of 64 random bits for each entry."""
    bits = np.random.default_rng(0).integers(2**64, size=pattern.shape[1], dtype=np.uint64)
    return renumbered(pattern.astype(np.uint64) @ bits)


def membership(labels: np.ndarray) -> sparse.csr_array:
    """A row for each label, which is true at the places where it stands. A label of -1 has none."""
    (places,) = np.nonzero(labels >= 0)
    shape = labels.max(initial=-1) + 1, len(labels)
    return sparse.csr_array((np.ones(len(places), bool), (labels[places], places)), shape)


def narrow(matrix: Any) -> Any:
    """With the 32-bit indices that SuperLU and `csgraph` need."""
    return type(matrix)((matrix.data, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)), matrix.shape)


class Numbered:
    """Finds the numbers that some entries of a matrix have been given."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, numbers: np.ndarray, shape: tuple[int, int]) -> None:
        self._table = sparse.csr_array((numbers + 1, (rows, columns)), (shape[0] + 1, shape[1] + 1))

    def __call__(self, rows: np.ndarray, columns: np.ndarray, absent: int) -> np.ndarray:
        """A row or column of -1, or just past the last, has no entries."""
        rows, columns = np.broadcast_arrays(rows, columns)
        found = self._table[rows.flatten(), columns.flatten()] if rows.size else rows
        return np.where(found, found - 1, absent).astype(np.int32).reshape(rows.shape)
