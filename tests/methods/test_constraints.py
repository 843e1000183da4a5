"""`minimize(constraints=...)`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse

import jaxopt_lite as jl


def distance(x, target):
    return jnp.sum((x - target) ** 2) / 2


def square(x):
    return jnp.sum(x**2)


def nearest(target, lower=-np.inf, upper=1.0, start=(3.0, -2.0), **options):
    """The point of a disc, or of a ring, that is nearest a target."""
    constraint = jl.Constraint(square, lower, upper)
    return jl.minimize(distance, np.array(start), (jnp.asarray(target, float),), constraints=constraint, **options)


def test_problem_71_of_hock_and_schittkowski():
    result = jl.minimize(
        lambda x: x[0] * x[3] * jnp.sum(x[:3]) + x[2],
        [1, 5, 5, 1],
        bounds=[(1, 5)] * 4,
        constraints=[jl.Constraint(jnp.prod, lower=25), jl.Constraint(square, 40, 40)],
    )
    assert result.success and result.x[0] == 1
    assert_allclose(result.x, [1, 4.74299963, 3.82114998, 1.37940829], rtol=1e-7)
    assert_allclose(result.multipliers, [-0.55229366, 0.16146856], rtol=1e-6)


@pytest.mark.parametrize(
    ("target", "sides", "x", "multiplier"),
    [
        ([3, 4], (-np.inf, 1), [0.6, 0.8], 2),
        ([0.3, 0.4], (-np.inf, 1), [0.3, 0.4], 0),
        ([0.3, 0.4], (1, 4), [0.6, 0.8], -0.25),
        ([0.3, 0.4], (1, 1), [0.6, 0.8], -0.25),
    ],
)
def test_the_sign_of_a_multiplier_tells_the_side(target, sides, x, multiplier):
    result = nearest(target, *map(float, sides))
    assert result.success
    assert_allclose(result.x, x, rtol=1e-7)
    assert_allclose(result.multipliers, multiplier, rtol=1e-7)


@pytest.mark.parametrize("scales", [(1e-12, 1, 1), (1e12, 1e-9, 1), (1, 1e10, 1), (1, 1, 1e-7), (1e-5, 1, 1e8)])
def test_units_make_no_difference(scales):
    cost, row, unit = map(float, scales)
    constraint = jl.Constraint(lambda x: row * square(x / unit), upper=row)
    result = jl.minimize(
        lambda x: cost * distance(x / unit, jnp.array([3.0, 4])), unit * np.array([3, -2]), constraints=constraint
    )
    assert result.success
    assert_allclose([*result.x / unit, result.multipliers * row / cost], [0.6, 0.8, 2], rtol=1e-7)


@pytest.mark.parametrize("units", [(1e-7, 1.0), (1e-4, 1e4), (1e6, 1e6)])
def test_a_start_of_zero_hides_no_units(units):
    units = np.array(units)
    result = jl.minimize(
        lambda x: distance(x / units, jnp.array([3.0, 4])),
        np.zeros(2),
        bounds=jl.Bounds(0, None),
        constraints=jl.Constraint(lambda x: square(x / units), upper=1),
    )
    assert result.success
    assert_allclose([*result.x / units, result.multipliers], [0.6, 0.8, 2], rtol=1e-7)


def test_a_constant_cost_asks_only_for_a_feasible_point():
    result = jl.minimize(
        lambda x: 0.0, [2, 1], constraints=[jl.Constraint(square, 25, 25), jl.Constraint(jnp.prod, 9, 9)]
    )
    assert result.success
    assert_allclose([square(result.x), result.x.prod()], [25, 9], rtol=1e-8)


@pytest.mark.parametrize("start", [(0.0, 0.0), (-0.6, -0.8), (-3.0, -4.0)])
def test_it_leaves_the_centre_and_the_farthest_point_of_a_circle(start):
    result = nearest([3, 4], 1.0, 1.0, start)
    assert result.success
    assert_allclose(result.x, [0.6, 0.8], rtol=1e-7)


def test_an_inflection_is_no_minimum():
    equal = jl.Constraint(lambda x: x[0] - x[1], 0, 0)
    result = jl.minimize(lambda x: x[0] ** 3 + x[1] ** 4, [1, 1], constraints=equal)
    assert result.success
    assert_allclose(result.x, -0.75, rtol=1e-7)


def test_repeated_and_dependent_constraints_on_a_pytree():
    def sums(p):
        return {"plain": p["a"].sum() + p["b"], "others": (p["a"].sum() + p["b"]) * jnp.array([1, -2])}

    sides = {"plain": 3, "others": [3, -6]}
    constraints = {"sums": jl.Constraint(sums, sides, sides), "again": jl.Constraint(lambda p: sums(p)["plain"], 3)}
    result = jl.minimize(lambda p: square(p["a"]) + p["b"] ** 2, {"a": np.zeros(2), "b": 7}, constraints=constraints)
    assert result.success
    assert_allclose([*result.x["a"], result.x["b"]], 1, rtol=1e-7)
    found = result.multipliers
    assert_allclose(
        found["sums"]["plain"] + found["sums"]["others"] @ np.array([1, -2]) + found["again"], -2, rtol=1e-6
    )


def test_a_conflict_is_named():
    constraints = [jl.Constraint(lambda x: x, -9, 9), jl.Constraint(square, upper=1), jl.Constraint(jnp.sum, lower=3)]
    with pytest.warns(jl.ConvergenceWarning, match=r"conflict is in constraints\[1\] and constraints\[2\]\."):
        result = jl.minimize(jnp.sum, [0, 0], constraints=constraints)
    assert result.status == jl.Status.INFEASIBLE and np.isnan(result.multipliers[1])


@pytest.mark.parametrize(
    ("cost", "status"),
    [
        (lambda x: -x[0], jl.Status.DIVERGED),
        (lambda x: jnp.exp(-x[0]), None),
        (lambda x: jnp.log(x[0] - 5), jl.Status.NONFINITE),
    ],
)
def test_no_minimum_is_no_success(cost, status):
    with pytest.warns(jl.ConvergenceWarning):
        result = jl.minimize(cost, [1, 1], constraints=jl.Constraint(lambda x: x[0] - x[1], lower=0))
    assert not result.success and status in (None, result.status)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_scipys_constraints_and_a_linear_programme(form):
    rng = np.random.default_rng(0)
    matrix, gains = rng.uniform(size=(4, 6)), rng.uniform(size=6)
    expected = optimize.linprog(-gains, matrix, np.ones(4), [np.ones(6)], [1.5])
    constraints = (
        optimize.LinearConstraint(form(matrix), ub=1),
        {"type": "eq", "fun": lambda x, total: x.sum() - total, "args": (1.5,)},
        {"type": "ineq", "fun": lambda x: 9 - x[0]},
        optimize.NonlinearConstraint(square, -np.inf, 100),
    )
    result = jl.minimize(
        lambda x: -gains @ x, np.zeros(6), method="SLSQP", bounds=[(0, None)] * 6, constraints=constraints
    )
    assert_allclose(result.x, expected.x, rtol=1e-7)
    assert_allclose(result.multipliers[0], -expected.ineqlin.marginals, rtol=1e-6)


def test_numpy_functions_work_as_constraints():
    circle = {"type": "eq", "fun": lambda x: np.hypot(x[0], x[1]) - 1}
    result = jl.minimize(lambda x: -np.dot([3, 4], np.asarray(x)), [1, 0], constraints=circle)
    assert result.success
    assert_allclose(result.x, [0.6, 0.8], rtol=1e-6)


@pytest.mark.slow
def test_derivatives_of_the_solution_and_of_its_multiplier():
    def solution(inputs):
        result = nearest(inputs[:2], upper=inputs[2], bounds=jl.Bounds([-9, -9], [9, inputs[3]]))
        return jnp.hstack([result.x, result.multipliers, result.cost])

    reverse = jax.jit(jax.jacrev(solution))
    for inputs in [3, 4, 1, 9], [0.3, 0.4, 1, 9], [3, 4, 1, 0.5], [0.3, 0.4, 1, 0.2]:
        inputs = np.array(inputs, float)
        expected = [(solution(inputs + step) - solution(inputs - step)) / 2e-3 for step in 1e-3 * np.eye(4)]
        assert_allclose(reverse(inputs).T, expected, atol=2e-4)


@pytest.mark.slow
def test_a_batch_with_history_and_a_callback():
    targets = np.random.default_rng(0).normal(size=(5, 2))
    results = jl.batch(nearest, targets)
    assert_allclose(results.x, targets / np.maximum(1, np.linalg.norm(targets, axis=1, keepdims=True)), rtol=1e-7)
    seen = []
    result = nearest([3, 4], history=True, callback=lambda so_far: seen.append(so_far.nit))
    assert seen == list(range(1, result.nit + 1))
    assert_allclose(result.history.x[-1], result.x)


def test_a_loop_that_is_written_out_too_far_is_refused():
    with pytest.raises(ValueError, match="operations, and the limit is 5,000"):
        jl.minimize(lambda x: sum(jnp.cos(k * x) for k in range(2000)), 1.0, constraints=jl.Constraint(square, 1))


def test_float32():
    result = jl.minimize(
        lambda x: distance(x, jnp.float32([3, 4])), np.float32([3, -2]), constraints=jl.Constraint(square, 1, 1)
    )
    assert result.success and result.x.dtype == np.float32
    assert_allclose(result.x, [0.6, 0.8], rtol=1e-4)


@pytest.mark.slow
def test_a_long_chain_takes_a_sparse_factor():
    def length(count):
        """A hanging chain of links that are each 2 / count long, between two points 1 apart."""
        x = np.linspace(0, 1, count + 1)[1:-1]

        def links(p):
            return square_rows(jnp.diff(p, axis=0, prepend=jnp.zeros((1, 2)), append=jnp.array([[1.0, 0]])))

        constraint = jl.Constraint(links, upper=(2 / count) ** 2)
        return jl.minimize(lambda p: p[:, 1].mean(), np.c_[x, x * (x - 1)], constraints=constraint)

    def square_rows(a):
        return jnp.sum(a**2, axis=1)

    result, a = length(3000), optimize.brentq(lambda a: a * np.sinh(0.5 / a) - 1, 0.1, 1)
    assert result.success
    assert_allclose(result.x[:, 1].min(), a * (1 - np.cosh(0.5 / a)), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"constraints": [square]}, TypeError, r"constraints\[0\] is not a constraint"),
        ({"constraints": jl.Constraint(square)}, ValueError, "no limit"),
        ({"constraints": jl.Constraint(square, 2, 1)}, ValueError, "wrong order"),
        ({"constraints": [jl.Constraint(lambda x: x, [0, 0, 0])]}, ValueError, r"constraints\[0\].*\(2,\)"),
        ({"constraints": jl.Constraint(lambda x: x[0] > 1, 0)}, TypeError, "booleans"),
        ({"constraints": {"type": "le", "fun": square}}, ValueError, '"ineq"'),
        ({"constraints": jl.Constraint(square, 1), "method": "bfgs"}, ValueError, "interior-point"),
    ],
)
def test_bad_constraints_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        jl.minimize(square, [1, 2], **options)
