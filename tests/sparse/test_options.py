"""`fixed`, `loss_axis` and `uncertainty(of=...)`, on small problems and on sparse ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import jaxopt_lite as jl
from bench import sparse_problems as problems
from jaxopt_lite.fitting import uncertainty
from jaxopt_lite.inputs.bounds import as_problem
from jaxopt_lite.problems.residuals import Residuals
from tests.sparse.test_solvers import FIRST, N, differences, incidence, links

slow = pytest.mark.slow
START = {"rows": np.arange(6.0).reshape(3, 2), "pair": (1.0, np.array([2.0, 3.0]))}


@pytest.mark.parametrize(
    ("fixed", "held"),
    [
        (["rows"], "000111111"),
        ("pair", "111000000"),
        ({"rows": [True, False, True]}, "000110011"),
        ({"rows": np.array([[False, True]]), "pair": (True, None)}, "100010101"),
        ({"pair": [False, [False, True]]}, "001000000"),
        ({"pair": np.array(True), "rows": []}, "111000000"),
        ({"rows": 0}.keys(), "000111111"),
        (True, "111111111"),
    ],
)
def test_the_ways_to_say_what_is_fixed(fixed, held):
    lower, upper = as_problem(START, (), jl.Bounds(-1, 9), fixed)[2]
    mask = np.array(list(held)) == "1"
    assert_array_equal(lower, np.where(mask, [1, 2, 3, 0, 1, 2, 3, 4, 5], -1))
    assert_array_equal(upper, np.where(mask, lower, 9))


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        (["row"], "fixed has 'row', but the start has 'pair' and 'rows'"),
        ({"rows": [0]}, "needs True or False"),
        ({"rows": 2.5}, "keeps its value in x0"),
        ({"rows": [True, False]}, r"fixed\['rows'\] has shape \(2,\)"),
        ({"pair": (True,)}, "structure of the start"),
        (["rows"], "outside the bounds"),
    ],
)
def test_a_mistake_in_fixed_is_named(fixed, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jl.minimize(lambda x: 0.0, START, fixed=fixed, bounds=jl.Bounds(0, 4))


def test_a_solution_follows_a_fixed_value():
    def solved(a):
        return jl.minimize(lambda x: (x["b"] - x["a"] ** 2) ** 2 + x["a"], {"a": a, "b": 0.0}, fixed=["a"]).x

    x, slopes = jax.jvp(solved, (3.0,), (1.0,))
    assert (x["a"], slopes["a"]) == (3, 1)
    assert_allclose([x["b"], slopes["b"]], [9, 6], rtol=1e-7)


@pytest.fixture
def never_dense(monkeypatch):
    """So that problems which are small enough for a dense reference take the way of large ones."""
    monkeypatch.setattr(Residuals, "fits_densely", property(lambda problem: problem.plan is None))


POINTS = np.random.default_rng(0).standard_t(2, (40, 2))


def huber_centre(points):
    def cost(centre):
        distances = np.linalg.norm(points - centre, axis=1)
        return np.sum(np.where(distances < 1, distances**2 / 2, distances - 0.5))

    def pull(centre):
        return (centre - points).T @ (1 / np.maximum(np.linalg.norm(points - centre, axis=1), 1))

    return (centre := scipy.optimize.root(pull, [0, 0], tol=1e-13).x), cost(centre)


@pytest.mark.parametrize(
    ("residuals", "axis"),
    [
        (lambda c: c - POINTS, -1),
        (lambda c: np.array([[0.6, -0.8], [0.8, 0.6]]) @ (c - POINTS).T, 0),
        (lambda c: ((c - POINTS) @ np.array([1, 1j]))[:, None], 1),
        (lambda c: ((c - POINTS)[1:], c - POINTS[0]), -1),
    ],
    ids=["rows", "rotated columns", "complex", "pytree"],
)
def test_a_loss_on_the_norm_does_not_depend_on_the_axes(residuals, axis):
    result, (centre, cost) = jl.least_squares(residuals, [1, 1], loss="huber", loss_axis=axis), huber_centre(POINTS)
    assert_allclose(result.x, centre, atol=1e-7)
    assert_allclose(result.cost, cost, rtol=1e-12)


@pytest.mark.parametrize(
    ("fun", "axis", "message"),
    [(jnp.ravel, -1, "one observation"), (jnp.sin, 2, r"shape \(3, 2\)"), (jnp.sin, (0, 1), "one axis")],
)
def test_a_mistake_in_loss_axis_is_named(fun, axis, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jl.least_squares(fun, np.ones((3, 2)), loss="huber", loss_axis=axis)


@slow
def test_intervals_with_a_loss_axis_cover_the_truth():
    rng, t = np.random.default_rng(1), np.linspace(-1, 1, 40)[:, None]
    data = rng.normal(size=(2000, 40, 2)) * rng.choice([1, 8], (2000, 40, 1), p=[0.9, 0.1])

    def covers(y):
        fun, options = lambda p: p[0] + p[1] * t - y, {"loss": "huber", "f_scale": 2.0, "loss_axis": -1}
        limits = jl.uncertainty(fun, jl.least_squares(fun, np.ones((2, 2)), **options), **options).conf_int()
        return limits[:, 0] * limits[:, 1] < 0

    assert_allclose(np.mean(jax.vmap(covers)(data), axis=0), 0.95, atol=0.02)


def test_a_block_of_a_small_covariance():
    t, y = np.arange(8.0), np.random.default_rng(0).normal(size=8)

    def residuals(p):
        return p["a"] + p["twin"] + 1e6 * p["b"] * t + p["held"] * t**2 - y

    result = jl.least_squares(residuals, {"a": 1.0, "twin": 1.0, "b": 0.0, "held": 0.0}, fixed=["held"])
    fit = jl.uncertainty(residuals, result, of=lambda p: (p["b"], p["a"] + p["twin"], p["a"], p["twin"], p["held"]))
    (slope, level), cov = np.polyfit(t, y, 1, cov=True)
    assert_allclose(fit.params[:2], [slope / 1e6, level])
    assert_allclose(fit.cov[:2, :2], cov * np.outer([1e-6, 1], [1e-6, 1]))
    assert (fit.stderr[2:].tolist(), fit.fixed.tolist(), fit.dof) == ([np.inf, np.inf, 0], [0, 0, 0, 0, 1], 6)
    assert_allclose(fit.derived(lambda q: q[2] + q[3]).stderr, cov[1, 1] ** 0.5)


@pytest.mark.parametrize("fixed", [None, pytest.param(FIRST, marks=slow)], ids=["free level", "held"])
def test_a_block_of_a_sparse_covariance(fixed, never_dense):
    data = i, j, _ = links(0)
    result = jl.least_squares(differences, np.zeros(N), data, fixed=fixed)
    fit = jl.uncertainty(differences, result, data, of=lambda x: {"rise": x[-2:] - x[0], "top": x[-1]})
    matrix = incidence(i, j)[:, 1:]
    cov = np.linalg.inv(matrix.T @ matrix)[-2:, -2:] * 2 * result.cost / 100
    assert (fit.names, fit.dof) == (("rise[0]", "rise[1]", "top"), 100)
    assert_allclose(fit.cov[:2, :2], cov, rtol=1e-8)
    assert_allclose(fit.stderr[2], np.inf if fixed is None else cov[1, 1] ** 0.5, rtol=1e-8)


@slow
@pytest.mark.parametrize("options", [{}, {"loss": "huber", "f_scale": 3.0, "loss_axis": -1}], ids=["plain", "robust"])
def test_focal_lengths_are_determined_though_the_frame_is_free(options, never_dense):
    fun, x0, args, _ = problems.generated_bundle(6, 90, views=6)
    result = jl.least_squares(fun, x0, args, **options)
    block = jl.uncertainty(fun, result, args, of=lambda x: (x["cameras"][:, 6], x["points"][0]), **options)
    whole = jl.uncertainty(fun, result, args, **options)
    assert block.dof == whole.dof == 2 * 540 - 324 + 7
    assert_allclose(block.stderr[:6], whole.stderr[6:54:9], rtol=0.15 if options else 1e-6)
    assert np.isinf(block.stderr[6:]).all()


@slow
@pytest.mark.parametrize("jac", ["auto", "reverse"], ids=["sparse", "matrix-free"])
def test_a_block_of_an_inverse_hessian_and_its_derivative(jac, monkeypatch):
    monkeypatch.setattr(uncertainty, "MOST_PARAMETERS", 100)
    y, steps = np.random.default_rng(0).normal(size=N), np.diff(np.eye(N), axis=0)

    def nll(x, stiffness):
        return (jnp.sum((x - y) ** 2) + stiffness * jnp.sum(jnp.diff(x) ** 2)) / 2

    def variance(stiffness):
        result = jl.minimize(nll, y, (stiffness,), method="newton")
        return jl.uncertainty(nll, result, (stiffness,), kind="nll", of=lambda x: x[7], jac=jac).cov[0, 0]

    cov = np.linalg.inv(np.eye(N) + 4 * steps.T @ steps)
    assert_allclose(jax.value_and_grad(variance)(4.0), [cov[7, 7], -np.sum((steps @ cov[7]) ** 2)], rtol=1e-7)


@slow
@pytest.mark.parametrize("offset", [1e6, 1e8, 1.7e9])
def test_a_weak_direction_is_not_taken_for_a_free_one(offset, never_dense):
    """A line with errors in both variables, on timestamps."""
    t, y = np.random.default_rng(0).normal(np.outer([1, 0.5], np.linspace(0, 100, N)), 0.1)

    def residuals(p, t):
        return p[2:] - t, p[0] + p[1] * p[2:] - y

    result = jl.least_squares(residuals, np.r_[0, 0, t + offset], (t + offset,))
    fit = jl.uncertainty(residuals, result, (t + offset,), of=lambda p: p[1], absolute_sigma=True)
    assert fit.dof == N - 2
    assert_allclose(fit.stderr, np.hypot(1, result.x[1]) / np.std(result.x[2:]) / N**0.5, rtol=1e-4)
