"""Directions that a few parameters have lost among themselves, as the four parts of a quaternion have its length."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxopt_lite.compiler.cpu import parts, short_sum
from jaxopt_lite.linalg.dense import identity, inverse_roots, nonzero
from jaxopt_lite.linalg.indexing import add_at, appended, equal_rows, members, renumbered, size_classes, sum_at, take
from jaxopt_lite.linalg.symmetric import Symmetric

_MOST = 16  # in one set


class Companions:
    """The sets of parameters that enter the same residuals."""

    def __init__(self, jacobian: sparse.csr_array, pattern: Symmetric) -> None:
        self._labels = equal_rows(jacobian.T.tocsr())
        sizes = np.bincount(self._labels)[self._labels]
        kinds = np.where((sizes > 1) & (sizes <= _MOST), size_classes(sizes), 0)
        stacks = (np.flatnonzero(kinds == kind) for kind in np.unique(kinds[kinds > 0]))
        self._sets = [appended(own, pattern.n)[members(renumbered(self._labels[own]))] for own in stacks]
        self._blocks = [pattern.places(own[:, :, None], own[:, None]) for own in self._sets]

    def sums(self, vector: jax.Array) -> jax.Array:
        """For each parameter, the sum over its set."""
        return take(sum_at(self._labels.max() + 1, self._labels, vector), self._labels)

    def weakest(self, values: jax.Array, dense: jax.Array, shift: jax.Array) -> tuple[jax.Array, jax.Array]:
        """In each set, the unit direction of least curvature in C + diag(shift), and about that curvature."""
        shift, dense = jnp.pad(shift, (0, 1), constant_values=1), jnp.pad(dense.T, ((0, 1), (0, 0)))
        found = jnp.zeros((shift.size, 2))
        for own, places in zip(self._sets, self._blocks, strict=True):
            blocks = take(values, places) + identity(own.shape[1], values.dtype) * take(shift, own)[:, None]
            blocks += sum(row[:, :, None] * row[:, None] for row in parts(take(dense, own), 2))
            found = add_at(found, own, _weakest(inverse_roots(blocks)))
        return found[:-1, 0], 1 / found[:-1, 1]

    def shortest(self, vector: jax.Array, lost: jax.Array, weights: Any = 1) -> jax.Array:
        """Of the vectors that differ from this one only along the `lost` directions, by a weighted norm."""
        return vector - lost * self.sums(weights * lost * vector) / nonzero(self.sums(weights * lost**2))


def _weakest(roots: jax.Array) -> jax.Array:
    """By two steps of inverse iteration, from the axis that has the largest part in it. The trace stands beside it."""
    variances = short_sum(roots**2, 1)
    trace = short_sum(variances, 1)[:, None]
    direction = (jnp.argmax(variances, axis=1)[:, None] == jnp.arange(roots.shape[1])).astype(roots.dtype)
    for _ in range(2):
        direction = short_sum(roots * short_sum(roots * direction[:, None], 2)[..., None], 1) / trace
    return jnp.stack(jnp.broadcast_arrays(direction / jnp.sqrt(short_sum(direction**2, 1))[:, None], trace), axis=-1)
