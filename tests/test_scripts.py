"""What research scripts expect of the solvers: l1, has_aux, modules and complex numbers as starts, bounds by name."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Lasso

import jaxopt_lite as jl

slow = pytest.mark.slow
TARGET = np.array([3.0, -2.0, 0.25])
T = np.linspace(0, 1, 12)
Y = 2 * T**2 - 1 + 0.01 * np.cos(40 * T)
SLOPE, OFFSET = np.polyfit(T**2, Y, 1)


def distance(x, target=TARGET):
    return jnp.sum(jnp.abs(x - target) ** 2) / 2


def shrunk(target, weight):
    return np.sign(target) * np.maximum(np.abs(target) - weight, 0)


def regression(rows, columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    return x, x[:, :4] @ [3, -2, 1, 0.5] - 5 + rng.normal(size=rows) / 2


def mean_square(p, x, y):
    return jnp.mean((x @ p["w"] + p["b"] - y) ** 2) / 2


@pytest.mark.parametrize(("shape", "units"), [((30, 80), [1.0]), pytest.param((200, 3000), [1e-6, 1e6], marks=slow)])
def test_a_wide_lasso_agrees_with_scikit_learn_in_any_units(shape, units):
    x, y = regression(*shape)
    peer = Lasso(0.1, tol=1e-13, max_iter=10**5).fit(x, y)
    for unit in units:
        result = jl.minimize(mean_square, {"w": np.zeros(shape[1]), "b": 0}, (x, unit * y), l1={"w": 0.1 * unit})
        assert result.status == jl.Status.CONVERGED
        assert_array_equal(result.x["w"] == 0, peer.coef_ == 0)
        assert_allclose(np.append(result.x["w"], result.x["b"]) / unit, [*peer.coef_, peer.intercept_], atol=1e-6)
        assert_allclose(result.fun, mean_square(result.x, x, unit * y), rtol=1e-13)
        assert_allclose(result.cost, result.fun + 0.1 * unit * np.abs(result.x["w"]).sum(), rtol=1e-13)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"l1": 1}, [2, -1, 0]),
        ({"l1": 5}, [0, 0, 0]),
        ({"l1": 1, "bounds": [(None, 1.5), (-0.5, 4), (0.5, 2)]}, [1.5, -0.5, 0.5]),
        ({"l1": 1, "bounds": jl.Bounds(upper=-1.5)}, [-1.5, -1.5, -1.5]),
        ({"l1": 1, "fixed": [True, False, False]}, [-1, -1, 0]),
        pytest.param({"l1": [1, 0, 1]}, [2, -2, 0], marks=slow),
        pytest.param({"l1": 0}, TARGET, marks=slow),
        pytest.param({"l1": 1, "method": "newton"}, [2, -1, 0], marks=slow),
        pytest.param({"l1": 1, "method": "gd"}, [2, -1, 0], marks=slow),
    ],
)
def test_l1_shrinks_to_exact_zeros_and_its_history_holds_the_true_cost(options, expected):
    result = jl.minimize(distance, [-1, 1, 1], history=True, **options)
    assert result.success
    assert_allclose(result.x, expected, rtol=1e-7)
    path = np.asarray(result.history.x)
    assert_array_equal(path[-1], result.x)
    costs = np.sum((path - TARGET) ** 2 / 2 + np.multiply(options["l1"], np.abs(path)), axis=1)
    assert_allclose(result.history.cost, costs, rtol=1e-13)


@pytest.mark.parametrize(
    ("x0", "options", "error", "words"),
    [
        ([0, 0, 0], {"l1": -1}, ValueError, "l1 is negative"),
        ([0, 0, 0], {"l1": [1, np.nan, 1]}, ValueError, "NaN or infinite at row 1"),
        ([0, 0, 0], {"l1": [1, 1]}, ValueError, "l1 has a part of shape"),
        ({"a": 0}, {"l1": {"b": 1}}, ValueError, "l1 has 'b', but the start has 'a'"),
        (1j, {"l1": 1}, ValueError, "complex parameter"),
        ({"a": 0}, {"bounds": {"b": (0, 1)}}, ValueError, "bounds has 'b', but the start has 'a'"),
        ({"a": 0}, {"bounds": {"a": 1}}, ValueError, r"bounds\['a'\] must be a pair"),
        ([0, 0, 0], {"bounds": {"a": (0, 1)}}, ValueError, "make the start a dict"),
        ([0, 0, 0], {"bounds": jl.Bounds(1j)}, TypeError, "the start is real"),
        ([0, 0, 0], {"has_aux": True}, TypeError, "returns a pair"),
        (
            eqx.nn.Sequential([eqx.nn.PReLU(), eqx.nn.Dropout()]),
            {"l1": {"layers": {1: {"p": 1}}}},
            ValueError,
            "has 'p'",
        ),
        ({"a": "1"}, {}, TypeError, "holds text"),
    ],
)
def test_refusals(x0, options, error, words):
    with pytest.raises(error, match=words):
        jl.minimize(distance, x0, **options)


@slow
def test_derivatives_by_the_weights_under_jit_and_vmap():
    def solve(weights):
        result = jl.minimize(lambda x: (distance(x), 2 * x), np.zeros(3), l1=weights, has_aux=True)
        return (result.x, result.cost, result.fun, result.aux), result.status

    weights = np.array([[1.0, 1.0, 1.0], [4.0, 0.0, 0.125], [1.0, -1.0, 1.0]])
    (x, cost, fun, aux), status = jax.jit(jax.vmap(jax.jacrev(solve, has_aux=True)))(weights)
    assert list(status) == [jl.Status.CONVERGED, jl.Status.CONVERGED, jl.Status.NONFINITE]
    for row in range(2):
        solution = shrunk(TARGET, weights[row])
        assert_allclose(x[row], np.diag(-np.sign(solution)), atol=1e-7)
        assert_allclose(aux[row], 2 * x[row])
        assert_allclose(cost[row], np.abs(solution), atol=1e-7)
        assert_allclose(fun[row], weights[row] * (solution != 0), atol=1e-7)


@slow
@pytest.mark.parametrize("shape", [(30, 80), (100, 1500)])
def test_the_derivative_of_a_wide_lasso_by_its_weight(shape):
    x, y = regression(*shape)

    def solve(weight):
        return (jl.minimize(lambda w: distance(x @ w, y + 5), np.zeros(shape[1]), l1=weight).x,) * 2

    slopes, w = jax.jacfwd(solve, has_aux=True)(5.0)
    active = x[:, w != 0]
    assert_allclose(slopes[w != 0], -np.linalg.solve(active.T @ active, np.sign(w[w != 0])), atol=1e-7)
    assert not slopes[w == 0].any()


@slow
def test_a_failure_names_the_users_parameter():
    def cost(p):
        return distance(p["a"], 1j) + distance(p["b"]) - 2 * p["c"]

    with pytest.warns(jl.ConvergenceWarning, match=r"along c = [^ ]*\. "):
        jl.minimize(cost, {"a": 0j, "b": np.ones(3), "c": 1, "label": "run"}, l1={"b": 1, "c": 1})


class Curve(eqx.Module):
    slope: jax.Array
    offset: jax.Array
    activation: object = jnp.square
    repeats: int = 1
    gain: float = 1.0
    order: np.ndarray = dataclasses.field(default_factory=lambda: np.arange(12))

    def __call__(self, t):
        return sum(self.gain * self.slope * self.activation(t[self.order]) for _ in range(self.repeats)) + self.offset


CURVE = Curve(jnp.ones(()), jnp.zeros(()))


def misfits(model, y=Y):
    return model(T) - y, {"end": model(T)[-1]}


def require_riders(model):
    assert type(model) is Curve
    assert (model.activation, model.repeats, model.gain, model.order.dtype) == (jnp.square, 1, 1.0, int)
    assert type(model.gain) is float


def test_an_equinox_module_with_aux_history_a_callback_and_errors(scratch):
    seen = []
    result = jl.least_squares(misfits, CURVE, has_aux=True, history=True, callback=seen.append)
    assert_allclose([result.x.slope, result.x.offset, result.aux["end"]], [SLOPE, OFFSET, SLOPE + OFFSET])
    for model in result.x, result.history.x, seen[0].x, jax.jit(lambda result: result)(result).x:
        require_riders(model)
    assert_allclose(seen[0].aux["end"], seen[0].x.slope + seen[0].x.offset)
    assert result.history.x.order.shape == (result.nit + 1, 12)
    assert "offset" in repr(result) and "order" not in repr(result)
    assert_allclose(jl.plot.convergence(result).lines[0].get_ydata(), result.history.cost)
    with pytest.raises(ValueError, match="real numbers alone"):
        jl.plot.path(misfits, result)

    fit = jl.uncertainty(misfits, result, has_aux=True)
    assert fit.names == ("slope", "offset")
    assert_allclose(fit.cov, np.polyfit(T**2, Y, 1, cov=True)[1])


@slow
def test_a_module_under_batch_and_grad():
    def solve(y):
        return jl.least_squares(misfits, CURVE, (y,), has_aux=True, fixed=["offset"])

    results, slope = jl.batch(solve, np.stack([Y, 2 * Y, Y]), where=np.array([True, True, False])), T**2 / np.sum(T**4)
    require_riders(results.x)
    assert_allclose(results.aux["end"][:2], [slope @ Y, 2 * slope @ Y])
    assert "2 of 2 solves succeeded" in repr(results)
    assert_allclose(jax.grad(lambda y: solve(y).x.slope)(Y), slope, atol=1e-12)


@slow
def test_a_changed_global_in_a_method_of_the_start_is_seen():
    shift = [1.0]

    class Shifted(eqx.Module):
        a: float
        label: str = "a"

        def __call__(self):
            return self.a - shift[0]

    for shift[0] in 1.0, 2.0:
        assert_allclose(jl.root(lambda model: model(), Shifted(0.5)).x.a, shift[0])


def test_integers_are_parameters_in_plain_containers_and_other_leaves_ride():
    key = jax.random.key(0)
    start = {"a": 1, "b": np.array([1, 2]), "f": jnp.negative, "name": "run", "on": True, "key": key}
    result = jl.least_squares(
        lambda p: p["f"](jnp.append(p["a"], p["b"])) + TARGET if p["on"] else None, start, bounds={"b": (0, [5, None])}
    )
    assert_allclose([result.x["a"], *result.x["b"]], [3, 0, 0.25])
    assert all(result.x[name] is start[name] for name in ("f", "name", "on", "key"))


@pytest.mark.parametrize("dtype", [np.complex128, pytest.param(np.complex64, marks=slow)])
def test_a_complex_root(dtype):
    result = jl.root(lambda z: (z**3 - 1, z.conj()), dtype(-1 + 1j), has_aux=True, history=True)
    assert result.x.dtype == result.history.x.dtype == dtype
    assert_allclose([result.x, result.aux], np.exp([2j * np.pi / 3, -2j * np.pi / 3]), rtol=1e-5)
    assert result.history.x[0] == -1 + 1j
    assert "-0.5" in repr(result)


def test_complex_parameters_with_bounds_fixed_and_l1_on_the_rest():
    def cost(p):
        return distance(p["z"], np.array([3 + 3j, 3 - 3j, 1j])) + distance(p["w"])

    start, options = {"z": np.array([0, 0, 0.5j]), "w": np.zeros(3)}, {"fixed": {"z": [False, False, True]}}
    for limits, expected in ((-1, 2), [2 + 2j, 2 - 1j, 0.5j]), ((None, 1 + 2j), [1 + 2j, 1 - 3j, 0.5j]):
        result = jl.minimize(cost, start, bounds={"z": limits}, l1={"w": 1}, **options)
        assert_allclose(np.append(result.x["z"], result.x["w"]), [*expected, 2, -1, 0])


@slow
def test_errors_of_a_complex_mean():
    data = np.exp(7j * T) + 2

    def residuals(z):
        return z - data

    result = jl.least_squares(residuals, 0j)
    with pytest.raises(ValueError, match="Choose real quantities"):
        jl.uncertainty(residuals, result)
    fit = jl.uncertainty(residuals, result, of=lambda z: (z.real, z.imag))
    assert_allclose(fit.params, [data.mean().real, data.mean().imag])
    assert_allclose(fit.stderr, np.sqrt(np.sum(np.abs(data - data.mean()) ** 2) / 22 / 12))


def test_uncertainty_refuses_a_penalty():
    with pytest.raises(ValueError, match="l1 penalty"):
        jl.uncertainty(distance, jl.minimize(distance, [-1, 1, 1], l1=1, history=True), kind="nll")


@slow
def test_everything_with_a_constraint():
    def cost(p):
        return p["f"](p["w"]) + distance(p["z"], 2j), p["w"].sum()

    limits = [jl.Constraint(lambda p: p["w"][0], upper=1), jl.Constraint(lambda p: p["z"].imag, upper=1)]
    start = {"w": np.ones(3), "z": 0j, "f": distance}
    result = jl.minimize(cost, start, constraints=limits, l1={"w": 1}, bounds={"w": (-0.5, None)}, has_aux=True)
    assert result.success and result.x["w"][2] == 0
    assert_allclose([*result.x["w"], result.x["z"], result.aux], [1, -0.5, 0, 1j, 0.5], atol=1e-7)
    assert_allclose(result.multipliers, [1, 1], rtol=1e-6)
    with pytest.raises(ValueError, match="has constraints"):
        jl.uncertainty(distance, jl.minimize(distance, TARGET, constraints=jl.Constraint(jnp.sum, 0, 0)), kind="nll")


@slow
def test_a_numpy_function_gets_the_users_structure():
    def cost(p):
        return float(abs(p["z"] - 2j) ** 2 + np.sum((p["w"] - TARGET) ** 2) / 2), np.asarray(p["w"]) * len(p["name"])

    result = jl.minimize(cost, {"w": np.ones(3), "z": 0j, "name": "ab"}, l1={"w": 1}, has_aux=True)
    assert_allclose([*result.aux, result.x["z"]], [4, -2, 0, 2j], atol=1e-6)

    calls = []

    def jac(p):
        calls.append(p["name"])
        return p["w"] - TARGET

    result = jl.minimize(lambda p: float(distance(p["w"])), {"w": np.ones(3), "name": "ab"}, jac=jac, l1=1)
    assert_allclose(result.x["w"], [2, -1, 0])
    assert set(calls) == {"ab"}


@slow
def test_flax_linen_parameters():
    linen = pytest.importorskip("flax.linen", reason="Flax is large, so it is only in the test-flax extra")
    x = T[:, None] ** 2
    layer = linen.Dense(1)
    found = jl.least_squares(lambda p: layer.apply(p, x)[:, 0] - Y, layer.init(jax.random.key(0), x)).x["params"]
    assert_allclose([found["kernel"][0, 0], found["bias"][0]], [SLOPE, OFFSET], rtol=1e-4)


@slow
def test_a_flax_nnx_module():
    reason = "Flax is only in the test-flax extra, and its NNX may not import with the newest JAX"
    nnx = pytest.importorskip("flax.nnx", reason=reason, exc_type=ImportError)

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.line, self.drop = nnx.Linear(1, 1, rngs=rngs), nnx.Dropout(0.0, rngs=rngs)
            self.scale, self.activation = nnx.BatchStat(jnp.float32(2)), jnp.square

        def __call__(self, t):
            return self.scale[...] * self.drop(self.line(self.activation(t)[:, None]))[:, 0]

    net = Net(nnx.Rngs(0))
    before = net(T)
    model = jl.least_squares(lambda net: net(T) - Y, net, bounds={"line": {"kernel": (-9, np.array([9]))}}).x
    assert type(model) is Net and model.scale[...] == 2
    assert_allclose(model(T), SLOPE * T**2 + OFFSET, atol=1e-4)
    assert_array_equal(net(T), before)
    sparse = jax.jit(lambda w: jl.minimize(lambda net: distance(net(T), Y), net, l1={"line": {"kernel": w}}))(99.0)
    assert sparse.success and sparse.x.line.kernel[0, 0] == 0

    net.twin = net.line
    with pytest.raises(ValueError, match="in two places"):
        jl.minimize(lambda net: distance(net(T), Y), net)
    graph, state = nnx.split(net)
    model = nnx.merge(graph, jl.least_squares(lambda state: nnx.merge(graph, state)(T) - Y, state).x)
    assert_allclose(model(T), SLOPE * T**2 + OFFSET, atol=1e-4)
