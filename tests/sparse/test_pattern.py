"""The pattern that is read from a graph holds every entry of the dense Jacobian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

from jaxopt_lite.compiler.interpreter import interpreted
from jaxopt_lite.compiler.passes.sparsity import pattern

SHAPE = (6, 4)
X = np.random.default_rng(0).uniform(0.5, 1.5, SHAPE)


def found(function, *data, x=X):
    jaxpr = jax.make_jaxpr(lambda *a: jax.jvp(lambda x: function(x, *a[:-2]), a[-2:-1], a[-1:])[1])(*data, x, x)
    return pattern(jaxpr, [*(lambda value=value: value for value in data), None]).toarray()


def dense(function, *data, x=X):
    return np.asarray(interpreted(jax.jacfwd(function))(x, *data)).reshape(-1, x.size) != 0


def blocks(a):
    return a.reshape(6, 2, 2) + 3 * np.eye(2)


# Each maps an array of SHAPE to another, with rows `i` to index by. The pattern of these is exact.
EXACT = {
    "elementwise": lambda a, i: jnp.sin(a) * jnp.roll(a, 1, axis=0),
    "broadcast": lambda a, i: a / (1 + a[:, :1] ** 2) + a[2, 1],
    "transpose": lambda a, i: a.T.reshape(SHAPE)[::-1],
    "pad": lambda a, i: lax.pad(a[:3, 1:], a[5, 0], [(1, 0, 1), (-1, 2, 0)]),
    "join": lambda a, i: jnp.concatenate([jnp.stack(jnp.split(a[4], 2) * 3).reshape(3, 4), np.ones((1, 4)), a[:2]]),
    "tile": lambda a, i: jnp.tile(a[1:4, 2:], (2, 2)),
    "sum": lambda a, i: jnp.sum(a.reshape(3, 2, 4), axis=1).repeat(2, axis=0),
    "matmul": lambda a, i: a @ (1 + np.arange(16.0).reshape(4, 4)),
    "einsum": lambda a, i: jnp.einsum("ibk,bkj->bji", blocks(a).swapaxes(0, 1), blocks(a)[i]).reshape(SHAPE),
    "gather": lambda a, i: a[i] + a[(2 * i + 1) % 6, ::-1],
    "gather by pairs": lambda a, i: a[i[:, None], (i[:4] + i[:, None]) % 4],
    "gather with fill": lambda a, i: a.at[i + 3].get(mode="fill", fill_value=0),
    "take along": lambda a, i: jnp.take_along_axis(a, (i[:, None] * np.arange(4)) % 4, axis=1),
    "sorted indices": lambda a, i: a[jnp.argsort(i)],
    "segment sum": lambda a, i: jax.ops.segment_sum(a, i, 6),
    "scatter by pairs": lambda a, i: a.at[i, i % 4].add(a[:, 0] ** 2),
    "scatter in vmap": lambda a, i: jax.vmap(lambda row, k: row.at[k % 4].add(row[3]))(a, i),
    "dynamic slice": lambda a, i: jnp.tile(lax.dynamic_slice(a, (i[0], i[1]), (3, 2)), (2, 2)),
    "complex": lambda a, i: jnp.abs(a + 1j * a[::-1]),
    "custom jvp": lambda a, i: jax.nn.softplus(a[i]),
    "checkpoint": lambda a, i: jax.checkpoint(lambda a: a[i] ** 2)(a),
    "stop gradient": lambda a, i: a * lax.stop_gradient(a.sum()),
    "map": lambda a, i: lax.map(lambda pair: pair[0] * a[pair[1]], (a, i)),
    "loop": lambda a, i: lax.fori_loop(0, 5, lambda _, b: jnp.sin(b) + jnp.roll(b, 1, axis=1), a),
    "convolution": lambda a, i: jax.scipy.signal.convolve2d(a, np.arange(1.0, 7).reshape(3, 2), "same"),
}
# Of these it has entries to spare, but is not dense.
WIDER = {
    "where": lambda a, i: jnp.where(a > 1, a[i], a[::-1]),
    "set": lambda a, i: a.at[i[:2]].set(a[4:] ** 2),
    "update slice": lambda a, i: lax.dynamic_update_slice(a, a[:2, :2] ** 2, (i[0], i[1])),
    "cumsum": lambda a, i: jnp.cumsum(a, axis=1),
    "sort": lambda a, i: jnp.sort(a, axis=0),
    "max": lambda a, i: a - a.max(axis=1, keepdims=True),
    "fft": lambda a, i: jnp.fft.irfft(jnp.fft.rfft(a) ** 2),
    "index from the argument": lambda a, i: a[jnp.argmax(a[:, :1] * i, axis=0) - i],
    "cond": lambda a, i: lax.cond(a[0, 0] > 1, lambda: a[i], lambda: a[::-1]),
    "while": lambda a, i: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1][:, ::-1] * a), (0, a))[1],
    "scan": lambda a, i: lax.scan(lambda c, row: (c * row, c + row), a[0], a)[1],
    "solve": lambda a, i: jnp.linalg.solve(blocks(a), blocks(a[i]) ** 2).reshape(SHAPE),
    "cholesky": lambda a, i: jnp.linalg.cholesky(blocks(a) @ blocks(a).mT).reshape(SHAPE),
}
UNKNOWN = {
    "window": lambda a, i: lax.reduce_window(a, 0.0, lax.add, (2, 1), (1, 1), "SAME"),
    "scatter by the argument": lambda a, i: a.at[jnp.argmax(a[:, 0])].add(a[0]),
}
ROWS = np.array([3, 1, 4, 1, 5, 0])


@pytest.mark.parametrize("name", EXACT)
def test_the_pattern_is_exact(name):
    assert_array_equal(found(EXACT[name], ROWS), dense(EXACT[name], ROWS))


@pytest.mark.parametrize("name", WIDER | UNKNOWN)
def test_the_pattern_holds_the_jacobian(name):
    function = (WIDER | UNKNOWN)[name]
    entries = found(function, ROWS)
    assert (entries >= dense(function, ROWS)).all()
    assert entries.mean() < 0.5 or name in UNKNOWN


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 120))])
def test_random_programs(seed):
    rng, operations = np.random.default_rng(seed), [*(EXACT | WIDER | UNKNOWN).values()]
    steps = [(operations[rng.integers(len(operations))], *rng.integers(k + 1, size=2)) for k in range(4)]

    def program(x, rows):
        values = [x]
        for operation, first, second in steps:
            values.append(operation(1 + jnp.tanh(values[first]) / 2, rows) * values[second])
        return values[-1] + values[-2]

    rows, x = rng.integers(6, size=6), rng.uniform(0.5, 1.5, SHAPE)
    assert (found(program, rows) >= dense(program, rows, x=x)).all()


def test_a_hessian_has_the_pattern_of_its_terms():
    gradient = jax.grad(lambda a, i: jnp.sum(jnp.cosh(a[i] * a[:, ::-1])) + jnp.sum(a * a[0, 0]))
    assert_array_equal(found(gradient, ROWS), dense(gradient, ROWS))


def test_zeros_in_the_data_are_no_zeros_of_the_pattern():
    assert_array_equal(found(lambda a, w: a * w, np.zeros(SHAPE)), np.eye(X.size))


def test_indices_are_followed_through_a_search():
    def spline(values, t):
        return jnp.interp(t, np.arange(24.0), values.ravel())

    t = np.array([0.5, 7.25, 22.9])
    entries = found(spline, t)
    assert (entries >= dense(spline, t)).all()
    assert entries.sum(axis=1).max() <= 4  # with the two ends, which stand in outside the knots


def test_an_index_on_a_rounding_edge_may_go_either_way():
    """Compiled code may divide by multiplying, and 0.3 / 0.1 is below 3 where 0.3 * 10 is not."""
    entries = found(lambda a, t: a.ravel()[(t / 0.1).astype(int)], np.array([0.3, 0.55]))
    assert [np.flatnonzero(row).tolist() for row in entries] == [[2, 3], [5]]
