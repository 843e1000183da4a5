"""Each kind of sparse algebra, against NumPy's dense one."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from jaxopt_lite.linalg import fill
from jaxopt_lite.linalg.colouring import colour
from jaxopt_lite.linalg.schur import Schur
from jaxopt_lite.linalg.symmetric import Symmetric


def graph_of(i, j):
    n = max(i.max(), j.max()) + 1
    links = sparse.csr_array((np.ones(len(i), bool), (i, j)), (n, n))
    return (links + links.T + sparse.eye_array(n, dtype=bool)).tocsr()


def grid(*shape):
    nodes = np.arange(np.prod(shape)).reshape(shape)
    return graph_of(*(np.concatenate([np.delete(nodes, k, a) for a in range(len(shape))], None) for k in (0, -1)))


def random_graph(n, edges):
    return graph_of(*np.random.default_rng(n).integers(n, size=(2, edges)))


def ragged_arrow():
    """Blocks of 1 to 3 unknowns, each on two of four groups, which have 1 to 4."""
    rng, starts = np.random.default_rng(0), np.cumsum([0, 3, 3, 4, 1])
    rows, n = [], starts[-1]
    for size in rng.integers(1, 4, 150):
        rows += [[*range(n, n + size), *range(starts[g], starts[g + 1])] for g in rng.choice(4, 2, replace=False)]
        n += size
    order = rng.permutation(n)
    return graph_of(*order[np.array([(a, b) for row in rows for a in row for b in row]).T])


@pytest.mark.parametrize("graph", [grid(9, 7), random_graph(80, 60), random_graph(70, 200), ragged_arrow()])
def test_the_size_of_a_factor_is_foreseen_exactly(graph):
    order, counts = fill.column_counts(graph)
    filled = graph[order][:, order].toarray()
    for k in range(len(filled)):
        filled[k:, k:] |= np.outer(filled[k:, k], filled[k:, k])
    assert_array_equal(counts, np.tril(filled).sum(axis=0))


def test_a_factor_that_is_too_large_or_too_slow_is_declined(monkeypatch):
    assert fill.ordering(grid(50, 50, 50)) is None
    assert fill.ordering(grid(100, 100)) is not None
    monkeypatch.setattr(fill, "MOST_ENTRIES", 100_000)
    assert fill.ordering(grid(100, 100)) is None


def test_a_graph_without_separators_is_declined_before_it_is_ordered(monkeypatch):
    """Ordering this one would take minutes. A tree is as wide, but has no fill."""
    nodes = np.arange(1, 100_000)
    assert fill.ordering(graph_of(nodes, nodes // 3)) is not None
    monkeypatch.delattr(fill, "spilu")
    assert fill.ordering(random_graph(100_000, 400_000)) is None


def test_no_row_has_a_colour_twice():
    pattern = random_graph(300, 900)
    colours = colour(pattern, None, 256)
    assert (pattern.astype(int) @ np.eye(colours.max() + 1)[colours]).max() == 1
    assert colour(pattern, None, np.diff(pattern.indptr).max() - 1) is None


@pytest.mark.parametrize(
    ("graph", "kind"),
    [
        (ragged_arrow(), "Schur"),
        (sparse.block_diag([sparse.coo_array(np.ones((k % 3 + 1,) * 2, bool)) for k in range(50)], "csr"), "Schur"),
        (grid(12, 11), "_SuperLU"),
        (grid(12, 11), "_Cholmod"),
    ],
)
def test_solves_and_refuses_an_indefinite_matrix(graph, kind, monkeypatch):
    if kind == "_Cholmod":
        pytest.importorskip("cvxopt")
    else:
        monkeypatch.setitem(sys.modules, "cvxopt", None)
    rng, pattern = np.random.default_rng(0), Symmetric.of(sparse.csr_array(graph))
    assert type(pattern.solver).__name__ == kind
    assert isinstance(pattern.solver, Schur) == (kind == "Schur")
    matrix = graph.toarray() * rng.normal(size=graph.shape)
    matrix, right = matrix + matrix.T, rng.normal(size=(2, pattern.n))
    values, lowest = np.r_[matrix[pattern.rows, pattern.columns][:-1], 0], np.linalg.eigvalsh(matrix)[0]
    solve = jax.jit(lambda values, shift: pattern.factor(values, jnp.full(pattern.n, shift))(right))
    assert_allclose(solve(values, 1 - lowest) @ (matrix + (1 - lowest) * np.eye(pattern.n)), right, atol=1e-12)
    assert np.isnan(solve(values, -1e-3 - lowest)).any()
