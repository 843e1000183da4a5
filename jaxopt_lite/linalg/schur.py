"""A positive definite matrix in which many small blocks hang on a few shared unknowns, as points do on cameras.

With V for the blocks, U for the shared part and W between them, only the Schur complement U − WᵀV⁻¹W needs a dense
factorisation. The shared unknowns come in groups that touch the same blocks, and a link is a block with one group.
"""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse
from scipy.sparse import csgraph

from jaxopt_lite.compiler.cpu import parts, short_sum
from jaxopt_lite.linalg.dense import identity, inverse_roots
from jaxopt_lite.linalg.direct import Solve
from jaxopt_lite.linalg.indexing import (
    add_at,
    appended,
    batched,
    equal_rows,
    members,
    membership,
    narrow,
    ranks,
    renumbered,
    sum_at,
    take,
)

_MOST_BLOCK = 16  # unknowns in a block or a group
_MOST_WASTE = 4  # times the matrix's entries, which the padded blocks and links may hold
_WORK = 3000  # multiplications for each entry of the matrix, beyond which a sparse factor is likely to be quicker

Places = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Schur:
    """The plan for one pattern."""

    @classmethod
    def of(cls, graph: sparse.csr_array, places: Places) -> Self | None:
        """None if the pattern is of another kind. `places` finds entries among the values, as in `Symmetric`."""
        n = graph.shape[0]
        if (found := _split(graph, most=min(n / 2, (3 * _WORK * graph.nnz) ** (1 / 3)))) is None:
            return None
        local, block = found
        shared = np.setdiff1d(np.arange(n), local)
        touched = graph[shared][:, local] @ membership(block).T
        group = _groups(touched)
        blocks, groups = appended(local, n)[members(block)], appended(shared, n)[members(group)]
        if len(shared) and not touched.nnz:
            return None
        links = touched[np.unique(group, return_index=True)[1]].T.tocsr().sorted_indices()
        (_, p), (_, q), pairs = blocks.shape, groups.shape, np.sum(np.diff(links.indptr).astype(float) ** 2) / 2
        is_lean = (blocks.size + links.nnz * q) * p <= _MOST_WASTE * graph.nnz and pairs <= _MOST_WASTE * graph.nnz
        is_quick = pairs * p * q * q + groups.size**3 / 3 <= _WORK * graph.nnz
        return cls(n, blocks, groups, links, places) if is_lean and is_quick else None

    def __init__(self, n: int, blocks: np.ndarray, groups: np.ndarray, links: sparse.csr_array, places: Places) -> None:
        """`blocks` and `groups` list their unknowns, padded with n."""
        self._blocks, self._groups = blocks, groups
        self._link_block, self._link_group = links.tocoo().coords
        self._back = np.argsort(np.append(blocks, groups), kind="stable")[:n]
        self._v = places(blocks[:, :, None], blocks[:, None])
        self._u = places(groups.reshape(-1, 1), groups.ravel())
        # One more link, of zeros, pads the pairs.
        w = places(blocks[self._link_block, :, None], groups[self._link_group, None])
        self._w = np.concatenate([w, np.full((1, *w.shape[1:]), places(np.array(n), np.array(n)))])
        self._pairs = _pairs(links, blocks.shape[1] * groups.shape[1]) if links.nnz else None

    def block_labels(self) -> tuple[int, np.ndarray]:
        """The number of blocks, and that of each unknown's. A shared one has the former."""
        count, size = self._blocks.shape
        return count, np.minimum(self._back // size, count)

    def factor(self, values: jax.Array) -> Solve:
        (count, p), n = self._blocks.shape, len(self._back)
        eye = identity(p, values.dtype)
        own = take(values, self._v) + eye * (self._blocks == n)[:, None]
        roots = inverse_roots(own)
        if self._pairs is not None:
            owners = take(roots, appended(self._link_block, 0))
            rows = zip(parts(owners, 2), parts(take(values, self._w), 1), strict=True)
            links: Any = sum(column[..., None] * row[:, None] for column, row in rows)
            shared = take(values, self._u) + jnp.diag(self._groups.ravel() == n)
            lower = lax.linalg.cholesky(shared - self._products(links), symmetrize_input=False)

        def solve(right: jax.Array) -> jax.Array:
            right = jnp.append(right, 0)
            whitened, common = short_sum(roots * take(right, self._blocks)[:, None], 2), right[:0]
            if self._pairs is not None:
                pull = short_sum(links[:-1] * take(whitened, self._link_block)[..., None], 1)
                rest = add_at(take(right, self._groups), self._link_group, -pull)
                common = jax.scipy.linalg.cho_solve((lower, True), rest.ravel()).reshape(rest.shape)
                push = short_sum(links[:-1] * take(common, self._link_group)[:, None], 2)
                whitened -= sum_at(count, self._link_block, push)
            return take(jnp.append(short_sum(roots * whitened[..., None], 1), common), self._back)

        return lambda rights: solve(rights[0])[None] if len(rights) == 1 else lax.map(solve, rights)

    def _products(self, links: jax.Array) -> jax.Array:
        """The lower triangle of WᵀV⁻¹W, from the links times the root of V⁻¹."""
        count, q = self._groups.shape

        def add(total: jax.Array, runs: Any) -> tuple[jax.Array, None]:
            left, right = (take(links, side).reshape(len(side), -1, q) for side in runs[:2])
            return add_at(total, runs[2], jnp.einsum("rki,rkj->rij", left, right, precision="highest")), None

        total = lax.scan(add, jnp.zeros((count * count, q, q), links.dtype), self._pairs)[0]
        return total.reshape(count, count, q, q).transpose(0, 2, 1, 3).reshape(count * q, -1)


def _split(graph: sparse.csr_array, most: float) -> tuple[np.ndarray, np.ndarray] | None:
    """The unknowns that are not shared, and the block of each. A part that is too large gives up its busiest."""
    degrees, local = np.diff(graph.indptr), np.arange(graph.shape[0])
    while len(degrees) - len(local) <= most:
        labels = csgraph.connected_components(narrow(graph[local][:, local]), directed=False)[1]
        if not (is_crowded := np.bincount(labels)[labels] > _MOST_BLOCK).any():
            return local, labels
        local = local[~is_crowded | (2 * degrees[local] < degrees[local][is_crowded].max())]
    return None


def _groups(touched: sparse.csr_array) -> np.ndarray:
    """A label for each row. Rows share one only if they are equal, and none has more rows than is usual."""
    kinds = equal_rows(touched)
    return renumbered(kinds, min(int(np.median(np.bincount(kinds)[kinds])), _MOST_BLOCK)) if len(kinds) else kinds


def _pairs(links: sparse.csr_array, size: int) -> tuple[np.ndarray, ...]:
    """Runs of pairs of links, of `size` values each, that share a block and add to the same two groups.

    Returns the links on either side and each run's place in the complement, in batches along the first axis.
    """
    first = np.repeat(np.arange(links.nnz), ranks(links.tocoo().row) + 1)
    second = first - ranks(first)
    targets = links.indices[first].astype(int) * links.shape[1] + links.indices[second]
    length = int(np.clip(len(targets) / len(np.unique(targets)) / 2, 1, 32))  # so that padding adds about a quarter
    runs = batched(members(renumbered(targets, length)), length * size)
    found = appended(first, links.nnz)[runs], appended(second, links.nnz)[runs], appended(targets, 0)[runs[..., 0]]
    return tuple(places.astype(np.int32) for places in found)
