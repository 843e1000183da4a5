"""The order in which to eliminate a sparse symmetric matrix, and what its factor will then cost."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import spilu

from jaxopt_lite.linalg.indexing import appended, narrow

MOST_ENTRIES = 2**27  # of a Cholesky factor. SuperLU keeps two such triangles, in about 4 GB
_PRODUCTS = 20_000  # with the matrix. Conjugate gradients have given up by then, in about the same time
_TRIFLING = 1e10  # multiplications: a few seconds


def ordering(graph: sparse.csr_array) -> np.ndarray | None:
    """By minimum degree, for a symmetric pattern with a diagonal. None if the factor would be too large or too slow."""
    n, most_work = graph.shape[0], max(_PRODUCTS * graph.nnz, _TRIFLING)
    # A dense row comes last in any case, and would make the search quadratic.
    is_dense = np.diff(graph.indptr) > 10 * n**0.5
    inner = graph[~is_dense][:, ~is_dense]
    # The search is as slow on a graph without small separators, so those are turned away first.
    if not inner.nnz or (n**3 / 3 > most_work and _waist(inner) ** 3 / 3 > 10 * most_work):
        return None
    # SciPy offers SuperLU's orderings only with a factorisation. One that drops everything costs little.
    stand_in = (inner + sparse.eye_array(inner.shape[0]) * n).tocsc()
    options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    places = spilu(narrow(stand_in), drop_tol=1, fill_factor=1, permc_spec="MMD_AT_PLUS_A", **options).perm_c
    order = np.concatenate([np.flatnonzero(~is_dense)[np.argsort(places)], np.flatnonzero(is_dense)])
    postorder, counts = column_counts(graph[order][:, order])
    return (
        order[postorder] if counts.sum() <= MOST_ENTRIES and np.square(counts, dtype=float).sum() <= most_work else None
    )


def column_counts(graph: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """A postorder of the elimination tree, which has the same fill, and the entries in each column of its factor.

    Row i of the factor is the union of the paths from the entries of row i up to i (Gilbert, Ng and Peyton, 1994).
    """
    n, parents = graph.shape[0], _elimination_tree(graph)
    sizes, ends, places = [1] * (n + 1), [n] * (n + 1), [0] * n
    for k, parent in enumerate(parents):
        sizes[parent] += sizes[k]
    for k in reversed(range(n)):  # each subtree takes the last stretch that its parent has left
        ends[k] = places[k] = ends[parents[k]] - 1
        ends[parents[k]] -= sizes[k]
    order = np.argsort(places)
    above, lower = appended(np.array(places), n)[parents][order], sparse.tril(graph[order][:, order], format="csr")
    lower.sort_indices()
    # A path adds one from its start up to where it meets the next, or to just past i.
    follows = np.delete(np.arange(lower.nnz), lower.indptr[1:] - 1)
    meetings = _range_maxima(above, lower.indices[follows], lower.indices[follows + 1])
    changes = np.bincount(lower.indices, minlength=n + 1) - np.bincount(np.append(meetings, above), minlength=n + 1)
    sums = np.cumulative_sum(changes[:n], include_initial=True)
    return order, sums[1:] - sums[np.arange(1, n + 1) - np.array(sizes)[order]]


def _elimination_tree(graph: sparse.csr_array) -> list[int]:
    """Each column's parent, or n. Of all edges it needs only a spanning forest that joins the parts as early."""
    n, lower = graph.shape[0], sparse.tril(graph, -1, format="coo")
    forest = csgraph.minimum_spanning_tree(
        narrow(sparse.csr_array((lower.row + 1.0, lower.coords), graph.shape))
    ).tocoo()
    later, earlier = np.maximum(*forest.coords), np.minimum(*forest.coords)
    parents, roots, order = [n] * n, list(range(n)), np.argsort(later)
    for i, k in zip(later[order].tolist(), earlier[order].tolist(), strict=True):
        while roots[k] != k:
            roots[k], k = i, roots[k]
        parents[k] = roots[k] = i
    return parents


def _range_maxima(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The largest of each `values[start:stop]`, from two windows whose width is a power of two."""
    levels, found = np.frexp(stops - starts)[1] - 1, np.zeros_like(starts)
    for level in range(levels.max(initial=-1) + 1):
        width, (chosen,) = 2**level, np.nonzero(levels == level)
        found[chosen] = np.maximum(values[starts[chosen]], values[stops[chosen] - width])
        values = np.maximum(values[:-width], values[width:])
    return found


def _waist(graph: sparse.csr_array) -> int:
    """About how many vertices it takes to cut the largest part in two, along a front that spreads from one."""
    graph = narrow(graph)

    def largest(among: np.ndarray) -> np.ndarray:
        labels = csgraph.connected_components(graph[among][:, among], directed=False)[1]
        return among[labels == np.bincount(labels, minlength=1).argmax()]

    part = largest(np.arange(graph.shape[0]))
    outward = csgraph.breadth_first_order(graph, part[0], return_predecessors=False)
    inside, outside = outward[: len(part) // 2], largest(outward[len(part) // 2 :])
    # A matching has as many edges as it takes vertices to cover all (König).
    return int(np.sum(csgraph.maximum_bipartite_matching(narrow(graph[inside][:, outside])) >= 0))
