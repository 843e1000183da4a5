"""Sparse problems through the public calls, against dense algebra in NumPy and published costs."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import jaxopt_lite as jl
from bench import sparse_problems as problems
from jaxopt_lite import solve
from jaxopt_lite.linalg import fill

slow = pytest.mark.slow
N = 300


@pytest.fixture
def plans(monkeypatch):
    """The name of the algebra that each solve has chosen."""
    chosen, run = [], solve.run

    def spy(problem, *rest):
        plan = problem.sparsity
        chosen.append(plan and type(getattr(plan, "layout", plan).pattern.solver).__name__.lstrip("_"))
        return run(problem, *rest)

    monkeypatch.setattr(solve, "run", spy)
    return chosen


def links(seed):
    """A chain with some longer links, and a measured difference along each."""
    rng = np.random.default_rng(seed)
    extra = rng.integers(N - 9, size=100)
    return np.r_[: N - 1, extra], np.r_[1:N, extra + rng.integers(2, 9, 100)], rng.normal(size=N + 99)


def differences(x, i, j, measured):
    return x[j] - x[i] - measured


def incidence(i, j):
    return np.eye(N)[j] - np.eye(N)[i]


def levels(i, j, measured):
    """With the first held at zero."""
    return np.r_[0, np.linalg.lstsq(incidence(i, j)[:, 1:], measured)[0]]


FIRST = np.arange(N) == 0


def test_new_indices_get_a_new_pattern_and_new_data_does_not(plans, compilations):
    i, j, measured = links(0)
    for seed in 0, 1:
        i[:], j[:], _ = links(seed)  # in place
        result = jl.least_squares(differences, np.zeros(N), (i, j, measured), fixed=FIRST)
        assert_allclose(result.x, levels(i, j, measured), atol=1e-8)
    before = len(compilations)
    result = jl.least_squares(differences, np.zeros(N), (i.copy(), j.copy(), measured[::-1]), fixed=FIRST)
    assert_allclose(result.x, levels(i, j, measured[::-1]), atol=1e-8)
    assert len(compilations) == before
    assert None not in plans


@slow
def test_traced_indices_meet_no_pattern_at_all():
    solved = jax.jit(lambda *data: jl.least_squares(differences, np.zeros(N), data, fixed=FIRST).x)
    for seed in 0, 1:
        assert_allclose(solved(*links(seed)), levels(*links(seed)), atol=1e-8)


def test_a_bundle_with_a_free_frame(plans):
    case = problems.generated_bundle(6, 90)
    result = jl.least_squares(case.fun, case.x0, case.args)
    assert (result.message, plans) == ("Converged to a local solution.", ["Schur"])
    assert result.nit < 12
    x, unravel = jax.flatten_util.ravel_pytree(result.x)
    jacobian = np.asarray(jax.jit(jax.jacfwd(lambda x: case.fun(unravel(x), *case.args).ravel()))(x))
    basis = np.linalg.svd(jacobian / np.linalg.norm(jacobian, axis=0), full_matrices=False)[0][:, :-7]
    assert np.linalg.norm(np.ravel(result.fun) @ basis) < 2e-8 * np.linalg.norm(result.fun)


def bratu_by_hand(side):
    line = 2 * np.eye(side) - np.eye(side, k=1) - np.eye(side, k=-1)
    laplacian, u = np.kron(line, np.eye(side)) + np.kron(np.eye(side), line), np.zeros(side**2)
    for _ in range(8):
        source = 6 * np.exp(u) / (side + 1) ** 2
        u -= np.linalg.solve(jacobian := laplacian - np.diag(source), laplacian @ u - source)
    return u, np.linalg.solve(jacobian, source / 6)


@pytest.mark.parametrize("order", [1, pytest.param(-1, marks=slow)], ids=["diagonal", "no diagonal"])
def test_a_root_and_its_derivative(order, plans):
    def total(strength):
        result = jl.root(lambda u, s: problems.bratu_residuals(u, s)[::order], np.zeros((18, 18)), (strength,))
        return jnp.sum(result.x), result

    slope, result = jax.grad(total, has_aux=True)(6.0)
    u, change = bratu_by_hand(18)
    assert result.success
    assert result.nit <= 6
    assert None not in plans
    assert_allclose(np.ravel(result.x), u, rtol=1e-11)
    assert_allclose(slope, change.sum(), rtol=1e-10)


def test_newton_with_a_parameter_in_every_term(plans):
    y = np.random.default_rng(0).normal(size=N)

    def cost(x):
        return jnp.sum(jnp.cosh(x["own"] + x["shared"] - y) + x["own"] ** 2) + 50 * jnp.sum(jnp.diff(x["own"]) ** 2)

    result = jl.minimize(cost, {"own": np.zeros(N), "shared": 3.0}, method="newton")
    assert result.success
    assert result.nit < 10
    assert None not in plans
    assert_allclose(jax.flatten_util.ravel_pytree(jax.jit(jax.grad(cost))(result.x))[0], 0, atol=1e-6)


@slow
@pytest.mark.parametrize("anchor", [0, 1e-3], ids=["pinned by a dense row", "regular"])
def test_dense_rows_and_columns(anchor, plans):
    i, j, measured = links(0)
    weights = np.random.default_rng(1).uniform(1, 2, N)

    def residuals(p):
        x, bias = p[:-1], p[-1]
        return differences(x, i, j, measured) + bias, anchor * x, jnp.sum(x) - 5, weights @ x

    matrix = np.vstack([incidence(i, j), anchor * np.eye(N), np.ones(N), weights])
    matrix = np.c_[matrix, np.arange(len(matrix)) < len(i)]
    result = jl.least_squares(residuals, np.zeros(N + 1))
    assert result.success
    assert result.nit <= 4
    assert None not in plans
    assert_allclose(result.x, np.linalg.lstsq(matrix, np.r_[measured, np.zeros(N), 5, 0])[0], atol=1e-7)


@slow
def test_a_root_with_a_dense_row(plans):
    """An eigenvector of unit length."""
    n = 2500
    grid = np.arange(1, n + 1) / (n + 1)

    def equations(x):
        v, value = x
        return -jnp.diff(jnp.pad(v, 1), 2) * (n + 1) ** 2 - value * v, jnp.mean(v**2) - 1

    result = jl.root(equations, (5 * grid * (1 - grid), 10.0))
    assert None not in plans
    assert_allclose(result.x[1], (2 * (n + 1) * np.sin(np.pi / 2 / (n + 1))) ** 2, rtol=1e-9)


@slow
@pytest.mark.parametrize("method", ["lm", "gauss-newton"])
def test_bounds(method):
    i, j, measured = links(0)
    result = jl.least_squares(differences, np.zeros(N), (i, j, measured), bounds=(-0.5, 0.7), method=method)
    best = scipy.optimize.lsq_linear(incidence(i, j), measured, (-0.5, 0.7), "bvls", tol=1e-14)
    assert result.success
    assert_allclose(result.cost, best.cost, rtol=1e-12)
    assert (np.min(result.x), np.max(result.x)) == (-0.5, 0.7)


@slow
@pytest.mark.parametrize("axis", [None, -1])
def test_a_robust_bundle(axis, plans):
    fun, x0, (camera, point, pixels), _ = problems.generated_bundle(6, 90, views=6)
    pixels[::23] += 60

    def cost(x):
        squares = fun(x, camera, point, pixels) ** 2
        return jnp.sum(jnp.sqrt(1 + (squares if axis is None else squares.sum(axis))) - 1)

    result = jl.least_squares(fun, x0, (camera, point, pixels), loss="soft_l1", loss_axis=axis)
    value, gradient = jax.value_and_grad(cost)(result.x)
    assert (result.success, plans) == (True, ["Schur"])
    assert_allclose(result.cost, value, rtol=1e-12)
    assert_allclose(gradient["points"], 0, atol=1e-4)  # from about 100


@slow
def test_under_jit_vmap_and_grad(plans):
    i, j, measured = links(0)

    def last(measured):
        return jl.least_squares(lambda x: jnp.sinh(differences(x, i, j, measured) / 9), np.zeros(N), fixed=FIRST).x[-1]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(last)))(np.stack([measured, -measured]))
    direction = np.random.default_rng(2).normal(size=len(i))
    difference = (last(measured + 1e-3 * direction) - last(measured - 1e-3 * direction)) / 2e-3
    assert None not in plans
    assert_allclose(values, np.array([1, -1]) * last(measured), rtol=1e-6)
    assert_allclose(slopes @ direction, difference, rtol=1e-4)


@slow
def test_float32():
    case = problems.generated_graph(400)
    narrow = jax.tree.map(lambda a: a.astype(np.float32) if a.dtype.kind == "f" else a, (case.x0, case.args))
    result, exact = (jl.least_squares(case.fun, *data, fixed=case.fixed) for data in (narrow, (case.x0, case.args)))
    assert result.success
    assert result.x.dtype == np.float32
    assert_allclose(result.x, exact.x, atol=1e-3)


@slow
def test_a_jacobian_too_ill_conditioned_for_its_gram_matrix():
    """Second differences of 20,000 values have a condition number of 2e8."""
    n = 20_000
    truth = np.sin(np.linspace(0, 3, n))
    bends = np.diff(np.pad(truth, 1), 2)
    result = jl.least_squares(lambda x: jnp.diff(jnp.pad(x, 1), 2) - bends, np.zeros(n))
    assert result.success
    assert result.nit < 30
    assert_allclose(result.x, truth, atol=1e-7)


@slow
def test_lines_on_timestamps():
    t, rng = 1.7e9 + np.arange(20.0) * 10, np.random.default_rng(0)
    y = rng.normal(size=(600, 1)) * (t - t[0]) + rng.normal(size=(600, 20))
    result = jl.least_squares(lambda p: p[:, :1] + p[:, 1:] * t - y, np.ones((600, 2)))
    assert result.success
    assert_allclose(result.x[:, 1], np.polyfit(t - t[0], y.T, 1)[0], atol=1e-6)


def test_a_thousand_curves_with_a_shared_level_from_ones():
    """A step that suits them all together flings some across their poles."""
    rng, dose = np.random.default_rng(0), np.geomspace(0.01, 100, 12)

    def curves(own, level):
        return own[:, :1] * dose / (own[:, 1:] + dose) + level

    truth = np.c_[rng.uniform(1, 3, 1000), 10 ** rng.uniform(-0.7, 0.7, 1000)], 0.3
    y = rng.normal(curves(*truth), 0.05)
    far, near = (jl.least_squares(lambda p: curves(*p) - y, start) for start in ((np.ones((1000, 2)), 1.0), truth))
    assert far.nit < 15
    assert_allclose(far.x[0], near.x[0], rtol=1e-6)


@slow
@pytest.mark.parametrize("weight", [1e4, 1e10])
def test_a_heavy_dense_row(weight):
    y = np.random.default_rng(0).random(1200)
    result = jl.least_squares(lambda x, w: (jnp.diff(x - y), w * (jnp.sum(x) - 1)), 0 * y, (np.array(weight),))
    assert_allclose(result.x, y - y.mean() + 1 / y.size, atol=1e-12)


@slow
def test_heavy_ties_are_left_to_qr():
    y, pairs = np.random.default_rng(0).normal(size=N), np.repeat(np.eye(N // 2), 2, axis=0)
    result = jl.least_squares(lambda x: (x - y, jnp.diff(x), 1e10 * (x[::2] - x[1::2])), 0 * y)
    best = np.linalg.lstsq(np.vstack([pairs, np.diff(pairs, axis=0)]), np.r_[y, np.zeros(N - 1)])[0]
    assert_allclose(result.x, pairs @ best, atol=1e-5)


@slow
def test_newton_does_not_wander_along_a_free_level():
    y = np.random.default_rng(0).normal(size=(N, 5))
    result = jl.minimize(lambda p: jnp.sum((p[0] + p[1:, None] - y) ** 2), np.zeros(N + 1), method="newton")
    assert result.nit <= 2
    assert_allclose(result.x[0] + result.x[1:], y.mean(axis=1), atol=1e-10)


@slow
def test_an_empty_part_keeps_the_plan(plans):
    data = links(0)
    result = jl.least_squares(lambda x: (differences(x, *data), x[np.arange(0)]), np.zeros(N), fixed=FIRST)
    assert None not in plans
    assert_allclose(result.x, levels(*data), atol=1e-8)


def test_a_plain_install_exits_cleanly_after_a_thread_that_outlives_the_main_one(python):
    script = """
import sys, threading, jax.numpy as jnp, numpy as np, jaxopt_lite as jl
sys.modules["cvxopt"] = None
def solve():
    threading.main_thread().join()
    print(jl.least_squares(lambda x: (x - 1, jnp.diff(x)), np.zeros(300)).success)
threading.Thread(target=solve).start()
"""
    assert python("-c", script) == "True\n"


@slow
def test_parameters_that_nothing_reads_and_slopes_that_are_not_finite():
    y = np.linspace(1, 2, N)
    result = jl.least_squares(lambda x: jnp.sqrt(x[np.arange(N)]) - y, np.r_[0, np.ones(N + 4)], bounds=(0, 9))
    assert result.success
    assert_allclose(result.x, np.r_[y**2, np.ones(5)], rtol=1e-8)


@slow
@pytest.mark.parametrize("solver", ["least_squares", "newton"])
def test_a_saddle_is_left(solver):
    def residuals(x):
        return x**2 - 1, jnp.diff(x) / 100

    if solver == "newton":
        result = jl.minimize(lambda x: sum(jnp.sum(r**2) for r in residuals(x)), np.zeros(N), method="newton")
    else:
        result = jl.least_squares(residuals, np.zeros(N))
    assert result.success
    assert_allclose(abs(result.x), 1, atol=1e-3)


@slow
@pytest.mark.parametrize("solver", ["least_squares", "newton"])
def test_one_parameter_on_an_asymptote_is_a_failure(solver):
    i, j, measured = links(0)

    def residuals(x):
        return differences(x[1:], i, j, measured), x[1], 1 + jnp.exp(-x[0])

    with pytest.warns(jl.ConvergenceWarning, match=r"x\[0\]"):
        if solver == "newton":
            jl.minimize(lambda x: sum(jnp.sum(r**2) for r in residuals(x)), np.ones(N + 1), method="newton")
        else:
            jl.least_squares(residuals, np.ones(N + 1))


def triangulate(diverging):
    """Points in the plane from three bearings each. The rays of the first few do not meet."""
    rng, eyes = np.random.default_rng(0), np.array([-1.0, 0, 1])
    truth = rng.uniform([2, 4], [4, 6], (400, 2))
    seen = (truth[:, :1] - eyes) / truth[:, 1:] + rng.normal(0, 0.01, (400, 3))
    seen[:diverging] = 0.5 + 0.01 * eyes
    return jl.least_squares(lambda p: (p[:, :1] - eyes) / p[:, 1:] - seen, truth), seen


@slow
def test_a_point_at_infinity_is_named_and_many_are_a_failure():
    result, seen = triangulate(1)
    limit = np.polyfit([-1, 0, 1], seen[1:].T, 1, full=True)[1].sum() / 2 + 1e-4
    assert result.success
    assert "x[0, 0]" in result.message
    assert_allclose(result.cost, limit, rtol=2e-7)
    with pytest.warns(jl.ConvergenceWarning, match="no finite minimum"):
        triangulate(100)


@slow
def test_no_root_and_nan():
    with pytest.warns(jl.ConvergenceWarning):
        assert not jl.root(lambda x: x**2 + 1 + jnp.roll(x, 1) / 9, np.ones(N)).success
    with pytest.warns(jl.ConvergenceWarning, match="row 7"):
        jl.least_squares(lambda x: x - np.where(np.arange(N) == 7, np.nan, 1), np.zeros(N))


@slow
def test_a_factor_that_would_not_fit_leaves_the_solve_matrix_free(plans, monkeypatch):
    monkeypatch.setattr(fill, "MOST_ENTRIES", 5000)
    y = np.random.default_rng(0).normal(size=(40, 40))
    result = jl.least_squares(lambda u: (u - y, jnp.diff(u, axis=0), jnp.diff(u, axis=1)), np.zeros_like(y))
    line = np.diff(np.eye(40), axis=0)
    half = line.T @ line + np.eye(40) / 2
    assert plans == [None]
    assert_allclose(result.x, scipy.linalg.solve_sylvester(half, half, y), atol=1e-6)


@slow
@pytest.mark.parametrize(("stiffness", "is_planned"), [(1, False), (1e4, True)])
def test_a_very_large_problem_is_planned_only_if_it_is_ill_conditioned(stiffness, is_planned, plans):
    y = np.random.default_rng(0).normal(size=60_000 + is_planned)
    result = jl.least_squares(lambda x, k: (x - y, k**0.5 * jnp.diff(x)), 0 * y, (float(stiffness),))
    bands = np.outer([-1, 2], np.full(y.size, stiffness)) + np.c_[[0, 1]]
    bands[1, [0, -1]] -= stiffness
    assert (plans != [None]) == is_planned
    assert_allclose(result.x, scipy.linalg.solveh_banded(bands, y), atol=1e-7)


def test_a_dense_problem_gets_no_plan(plans):
    matrix = np.random.default_rng(0).normal(size=(400, N))
    assert_allclose(jl.least_squares(lambda x: matrix @ (x - 1), np.zeros(N)).x, 1, rtol=1e-9)
    assert plans == [None]


def test_small_problems_do_not_even_import_sparse_algebra(python):
    script = "import sys, jaxopt_lite as jl; jl.least_squares(lambda x: x - 1, [0] * 9); print(*sys.modules)"
    assert "jaxopt_lite.problems.sparse" not in python("-c", script).split()


@slow
@pytest.mark.skipif(not problems.FOLDER.is_dir(), reason="the sparse data sets are not in ../shared/data")
@pytest.mark.parametrize(
    ("load", "name", "cost", "steps"),
    [  # from GTSAM and Ceres
        (problems.plane_graph, "intel", 22.502117, 5),
        (problems.plane_graph, "manhattan", 1774.5205, 7),
        (problems.space_graph, "sphere2500", 675.70096, 9),
        (problems.bundle, "Trafalgar", 30378.636, 9),
        (problems.bundle, "Ladybug", 13344.24, 50),
    ],
)
def test_public_data_sets_with_a_plain_install(load, name, cost, steps, monkeypatch):
    monkeypatch.setitem(sys.modules, "cvxopt", None)
    case = load(name)
    result = jl.least_squares(case.fun, case.x0, case.args, fixed=case.fixed)
    assert result.success
    assert result.nit <= steps
    assert_allclose(result.cost, cost, rtol=1e-6)
    if case.fixed is not None:
        assert_array_equal(result.x[0], case.x0[0])
