"""Functions that JAX cannot trace, against their `jax.numpy` twins, closed forms and SciPy."""

import gc
import math
import pickle
import signal
import threading
import time
import traceback
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp

import jaxopt_lite as jl
from jaxopt_lite.compiler import user
from jaxopt_lite.compiler.tracing import stage
from jaxopt_lite.compiler.user import call_user

X = np.linspace(0, 4, 50)
Y = 2.5 * np.exp(-1.3 * X) + 0.5 + 0.05 * np.random.default_rng(0).normal(size=50)
START = [1, 1, 1]
VALLEY = [1.3, 0.7, 0.8]


def decay(x, a, b, c):
    return a * np.exp(-b * x) + c


def twin(x, a, b, c):
    return a * jnp.exp(-b * x) + c


def slopes(x, a, b, c):
    return np.column_stack([np.exp(-b * x), -a * x * np.exp(-b * x), np.ones_like(x)])


def rosen(p):
    return scipy.optimize.rosen(np.asarray(p))


def counted(function, calls):
    def model(x, a, b, c):
        calls.append((float(a), float(b), float(c)))
        return function(x, a, b, c)

    return model


@pytest.mark.parametrize(
    "options",
    [
        {"p0": START},
        {},
        {"bounds": (0, [3, 1, 0.5]), "p0": [1, 0.5, 0.2]},
        {"p0": START, "fixed": {"c": 0.4}, "sigma": 1 + X},
        {"p0": START, "loss": "soft_l1", "f_scale": 0.05},
        {"p0": START, "noise": "poisson", "ydata": np.round(20 * Y)},
        {"p0": START, "nan_policy": "omit", "xdata": np.where(X[3] == X, np.nan, X)},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_fit_agrees_with_that_of_the_traced_model(options):
    options = {"xdata": X, "ydata": Y} | options
    fit, exact = jl.curve_fit(decay, **options), jl.curve_fit(twin, **options | {"p0": options.get("p0", START)})
    assert_allclose(fit.params, exact.params, rtol=1e-7)
    assert_allclose(fit.cov, exact.cov, rtol=1e-6)


def test_bands_derived_values_and_plots(scratch):
    fit, exact = jl.curve_fit(decay, X, Y, START), jl.curve_fit(twin, X, Y, START)
    assert_allclose(fit.predict([1.0, 7.0], "prediction"), exact.predict([1.0, 7.0], "prediction"), rtol=1e-7)
    assert_allclose(exact.derived(lambda b: math.log(b)), (np.log(exact["b"]), exact.stderr[1] / exact["b"]))
    drawn = jl.plot.fit(fit).figure.axes[0].lines
    assert any(
        len(x := line.get_xdata()) > 50 and np.allclose(line.get_ydata(), twin(x, *fit.params)) for line in drawn
    )


@pytest.mark.slow
def test_a_redundant_parameter_has_infinite_variance():
    fit, exact = (
        jl.curve_fit(lambda x, a, b, c, d: decay(x, a * d, b, c), X, Y, [1] * 4),
        jl.curve_fit(twin, X, Y, START),
    )
    assert_allclose(fit.stderr, [np.inf, *exact.stderr[1:], np.inf], rtol=1e-6)


def test_tables_and_complex_values():
    table = pd.DataFrame({"t": X, "name": "text"})
    fit = jl.curve_fit(lambda d, a, w: a * np.exp(1j * w * d.t), table, 2 * np.exp(0.7j * X), [1, 0.6])
    assert_allclose(fit.predict({"t": [9.0]}), 2 * np.exp([6.3j]))


def filled(x, a):
    values = np.zeros(len(x))
    for i in range(len(x)):
        values[i] = a * x[i]
    return values


@pytest.mark.parametrize(
    ("model", "line", "remedy"),
    [
        (lambda x, a: np.multiply(a, x), "np.multiply(a, x)", "jnp.multiply in place of np.multiply"),
        (lambda x, a: [math.fabs(a) * t for t in x], "math.fabs(a) * t", "jnp.fabs in place of math.fabs"),
        (lambda x, a: a * x if a > 0 else -x, "a * x if a > 0", "jnp.where(condition"),
        (filled, "values[i] = a * x[i]", ".at[i].set"),
    ],
)
def test_the_summary_shows_the_line_to_change(model, line, remedy):
    fit = jl.curve_fit(model, X, 2 * X, [1])
    assert_allclose(fit.params, 2)
    assert all(part in str(fit) for part in ("finite differences", line, remedy, "test_numpy_models.py"))


def test_a_traced_model_is_not_mistaken_for_the_same_code_in_numpy():
    def model(xp):
        return lambda x, a: xp.exp(-a * x)

    fits = [jl.curve_fit(model(xp), X, Y, [1]) for xp in (np, jnp, np)]
    assert ["host" in str(fit) for fit in fits] == [True, False, True]


@pytest.mark.parametrize(
    ("function", "slope", "x"),
    [
        (lambda x: np.exp(-((x - 1.7e9) ** 2)), -2 * 0.5 * np.exp(-0.25), 1.7e9 + 0.5),  # a narrow peak, far out
        (lambda x: np.exp(1e20 * x), 1e20 * np.e, 1e-20),
        (lambda x: np.exp(1e9 * x), 1e9, 0.0),
        (lambda x: np.exp(x), 1, 1e-17),  # zero by chance
        (lambda x: 1e4 + np.sin(x), np.cos(1e-4), 1e-4),
        (lambda x: 1e-200 * np.exp(x), 1e-200 * np.e, 1.0),
        (lambda x: math.sqrt(1 - x) ** 2 + x**2, 1, 1.0),  # the edge of the domain
        (lambda x: np.sin(x) + 1e-3 * (x > 1 + 1e-6), np.cos(1), 1.0),  # beside a jump
        (lambda x: np.sin(x) + 1e-9 * np.sin(1e15 * x), np.cos(1), 1.0),  # noise
    ],
)
def test_steps_suit_the_function(function, slope, x):
    assert_allclose(jax.grad(lambda x: call_user(function, x))(x), slope, rtol=1e-5)


def test_call_user_takes_any_pytree_under_any_transformation():
    def total(xp, call):
        def model(data, p, name):
            return {name: p["area"] @ xp.exp(-xp.outer(p["rates"], data))}

        def cost(p, rows):
            return jnp.sum(jax.vmap(lambda data: call(model, data, p, "y")["y"])(rows) ** 2)

        return jax.jit(lambda *args: (jax.grad(cost, (0, 1))(*args), jax.hessian(cost)(*args)))

    args = {"area": jnp.array([1.0, 2.0]), "rates": jnp.array([0.5, 1.5])}, X[1:7].reshape(2, 3)
    found, exact = total(np, call_user)(*args), total(jnp, lambda f, *args: f(*args))(*args)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), found, exact)


def test_a_caller_may_mix_traced_and_untraceable_functions():
    def caller(p, rows, functions):
        tied = [call_user(function, p) for function in functions[:2]]
        return jax.vmap(lambda x: call_user(functions[2], x, *tied))(rows)

    def model(x, a, b):
        assert x.min() > 1 and a > 2  # so no stand-in would do
        return a * np.sqrt(x) + b

    rows = X[-6:].reshape(2, 3)
    for k in 1.0, 2.0:
        program = stage(caller, np.float64(3), rows, (lambda p, k=k: k * math.fabs(p), jnp.square, model))
        assert_allclose(jax.jvp(program, (3.0,), (1.0,)), [3 * k * rows**0.5 + 9, k * rows**0.5 + 6])


def test_gaps_do_not_hide_the_start():
    calls = []
    jl.curve_fit(counted(decay, calls), np.where(X[3] == X, np.nan, X), Y, [2, 1.5, 0.4], nan_policy="omit")
    assert calls[0] == (2, 1.5, 0.4)


def test_the_function_stays_within_the_bounds():
    calls = []
    fit = jl.curve_fit(counted(decay, calls), X, Y - 1, [1, 0.5, 0], bounds=(0, [1.2, 9, 1]))
    assert_array_equal(fit.at_bound, [True, False, True])
    assert np.min(calls) == 0 and np.max(calls, axis=0)[0] == 1.2


def test_solvers_and_their_errors():
    lowest = jl.minimize(rosen, VALLEY, bounds=[(None, None), (None, None), (0, 0.5)], method="L-BFGS-B")
    expected = scipy.optimize.minimize(rosen, VALLEY, bounds=[(None, None), (None, None), (0, 0.5)], tol=1e-15)
    assert_allclose(lowest.x, expected.x, rtol=1e-5)
    assert "finite differences" in str(lowest)
    assert_allclose(jl.root(lambda x: np.exp(x) - 2, 1).x, np.log(2))
    assert_allclose(jl.root(lambda x, p: scipy.special.ndtr(x) - p, bracket=(0, 5), args=(0.975,)).x, 1.959963985)

    def nll(rate, waits):
        return rate * waits.sum() - len(waits) * math.log(rate)

    fit = jl.uncertainty(nll, jl.minimize(nll, 9, (X,)), (X,), kind="nll")
    assert_allclose([fit.params[0], fit.stderr[0]], [0.5, 0.5 / 50**0.5], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bfgs", "newton", "gd"])
def test_each_method_finds_a_minimum_at_zero(method):
    result = jl.minimize(lambda p: np.sum(np.cosh(p - [0, 2])), [1, 1], method=method)
    assert result.success
    assert_allclose(result.x, [0, 2], atol=1e-7)


def test_a_picture_of_the_cost(scratch):
    result = jl.minimize(lambda p: jnp.sum(p**2), [1, 1], history=True, maxiter=0, tol=0)
    found, exact = (
        jl.plot.path(lambda p, xp: xp.cosh(p).sum(), result, (xp,)).collections[0].levels for xp in (np, jnp)
    )
    assert_allclose(found, exact)


def test_an_integrator_at_its_default_tolerance():
    def model(t, a, b, c):
        return solve_ivp(lambda _, y: -b * (y - c), (0, 4), [a + c], t_eval=t).y[0]

    fit, exact = jl.curve_fit(model, X, Y, START), jl.curve_fit(twin, X, Y, START)
    assert fit.success and "diffrax" in str(fit)
    assert np.all(np.abs(fit.params - exact.params) < 0.1 * exact.stderr)
    assert_allclose(fit.stderr, exact.stderr, rtol=0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxopt_lite.ConvergenceWarning")
@pytest.mark.parametrize("noise", [1e-10, 1e-7, 1e-4, 1e-2])
def test_noise_gives_no_false_success(noise):
    def model(x, a, b, c):
        return decay(x, a, b, c) + noise * np.random.default_rng(abs(hash((a, b, c)))).normal(size=len(x))

    fit, exact = jl.curve_fit(model, X, Y, START, starts=0), jl.curve_fit(twin, X, Y, START)
    assert fit.success or noise > 1e-7
    assert not fit.success or np.all(np.abs(fit.params - exact.params) < 0.01 * exact.stderr)


class Refusal(Exception):
    pass


@pytest.mark.parametrize("after", [0, 20])
@pytest.mark.parametrize("error", [Refusal("no"), KeyboardInterrupt()], ids=repr)
def test_an_error_comes_out_as_itself(error, after, capfd):
    def breaks(x, a, b, c):
        if len(calls) > after:
            raise error
        return decay(x, a, b, c)

    for _ in range(5):  # in the shared loop, and then in its own
        with pytest.raises(type(error)) as caught:
            jl.curve_fit(counted(breaks, calls := []), X, Y, START)
        assert caught.value is error
        assert traceback.extract_tb(error.__traceback__)[-1].name == "breaks"
        error.__traceback__ = None
    assert capfd.readouterr().err == ""


def test_a_mistake_after_the_numpy_line_is_shown():
    with pytest.raises(AttributeError, match="lenght"):
        jl.curve_fit(lambda x, a: np.exp(a * x) / x.lenght, X, Y)
    with pytest.raises(ValueError, match=r"shape \(50,\) at the start, and \(49,\)"):
        jl.curve_fit(lambda x, a: np.exp(a * x[int(a != 1) :]), X, Y, [1])


def test_ctrl_c_stops_a_slow_model_that_shares_the_loop_of_a_fast_one():
    def cost(p):
        time.sleep(delay)
        return rosen(p)

    def interrupt():
        sent.append(time.perf_counter())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    delay, sent, bounds = 0, [], [(-9, 9)] * 3
    jl.minimize(cost, VALLEY, bounds=bounds)
    delay, timer = 0.03, threading.Timer(0.3, interrupt)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        jl.minimize(cost, VALLEY, bounds=bounds)
    assert time.perf_counter() - sent[0] < 2


def test_an_error_at_a_guess_of_the_search_is_no_error():
    def model(x, a, b, c):
        if b < 0:
            raise Refusal
        return decay(x, a, b, c)

    assert_allclose(jl.curve_fit(model, X, Y).params, jl.curve_fit(twin, X, Y, START).params, rtol=1e-6)


def test_a_model_may_work_in_place_and_overflow():
    x, work = X.copy(), np.empty(50)

    def model(x, a, b, c):
        np.exp(1e3 * np.asarray(a))  # a warning would be an error here
        x *= -b
        return np.add(a * np.exp(x), c, out=work)

    assert_allclose(jl.curve_fit(model, x, Y, START).params, jl.curve_fit(twin, X, Y, START).params)
    assert_array_equal(x, X)


def test_a_fit_keeps_what_was_fitted():
    settings, frame = {"power": 1.0}, pd.DataFrame({"scale": [1.0]})
    fit = jl.curve_fit(lambda x, a, b, c: decay(x ** settings["power"], a, b, c) * frame.scale[0], X, Y, START)
    settings["power"] = 2.0
    assert_allclose(fit.predict(X), decay(X, *fit.params))
    frame.loc[0, "scale"] = 2.0
    with pytest.raises(RuntimeError, match="no longer computes"):
        fit.predict(X)
    assert_allclose(pickle.loads(pickle.dumps(jl.curve_fit(decay, X, Y, START))).predict(X), decay(X, *fit.params))


def test_new_functions_and_data_compile_nothing_and_are_not_kept(compilations):
    def fit(k):
        shift = np.full(5000, k)
        params = jl.curve_fit(lambda x, a, b, c: decay(x, a, b, c) + shift[0], X, Y + 3 * k, START).params
        return np.asarray(params)[2] - 2 * k, weakref.ref(shift)

    first = [fit(0.0) for _ in range(5)][-1][0]
    compilations.clear()
    for k in 1.0, 2.0:
        offset, reference = fit(k)
        assert_allclose(offset, first)
    assert_allclose(jl.curve_fit(lambda x, a, b, c: np.polyval([a, b, c], x), X, X**2 + X + 2, START).params, [1, 1, 2])
    assert not compilations
    gc.collect()
    assert reference() is None


def test_the_shape_of_the_residuals_may_follow_the_data():
    for y in X - 1, X - 2:
        result = jl.least_squares(lambda p, y: np.exp(p) - y[y > 0], 0.0, args=(y,))
        assert_allclose(np.exp(result.x), y[y > 0].mean())


def test_a_batch():
    rows = np.stack([Y, 2 * Y, 3 * Y])
    fits = jl.batch(lambda x, y: jl.curve_fit(decay, x, y, START), np.stack([X, X, 2 * X]), rows)
    assert_allclose(
        fits.params, jl.curve_fit(twin, X, Y, START).params * np.array([[1, 1, 1], [2, 1, 2], [3, 0.5, 3]]), 1e-6
    )
    assert "finite differences" in str(fits)


@pytest.mark.slow
def test_transformations():
    def solve(c):
        return jl.root(lambda x, c: math.exp(x) - c, 1.0, (c,)).x

    assert_allclose(jax.vmap(jax.value_and_grad(solve))(np.array([2.0, 4.0])), [np.log([2, 4]), [0.5, 0.25]])
    compiled = jax.jit(solve).lower(1.0).compile()
    user._recent.clear()
    jax.clear_caches()
    gc.collect()
    assert_allclose(compiled(2.0), np.log(2))
    found, exact = (jax.grad(lambda y, f=f: jl.curve_fit(f, X, y, START)["b"])(Y) for f in (decay, twin))
    assert_allclose(found, exact, atol=1e-6)


def test_a_traced_value_must_be_an_argument():
    with pytest.raises(TypeError, match=r"(?s)closes over a value.*Pass that value in args.*np\.exp\(x\) - c"):
        jax.vmap(lambda c: jl.root(lambda x: np.exp(x) - c, 1.0).x)(X)
    with pytest.raises(AttributeError, match="lenght"):
        jax.vmap(lambda c: jl.root(lambda x: (jnp.exp(x) - c).lenght, 1.0).x)(X)


def test_a_given_jacobian_takes_the_place_of_differences():
    calls, exact = [], jl.curve_fit(twin, X, Y, START, fixed={"a": 2.4})
    fit = jl.curve_fit(counted(decay, calls), X, Y, START, fixed={"a": 2.4}, jac=slopes)
    assert len(calls) <= fit.nfev + 1
    assert_allclose(fit.cov, exact.cov, rtol=1e-10)
    assert "the given jac" in str(fit)
    with pytest.raises(ValueError, match=r"jac returned shape \(3, 50\). Return \(50, 3\)"):
        jl.curve_fit(decay, X, Y, START, jac=lambda *args: slopes(*args).T)


def test_scipys_spellings():
    def both(p):
        return rosen(p), scipy.optimize.rosen_der(p)

    options = {"gtol": 1e-6, "disp": False, "maxiter": 500}
    assert_allclose(jl.minimize(both, VALLEY, jac=True, bounds=[(-9, 9)] * 3, options=options).x, 1, rtol=1e-6)
    result = jl.least_squares(lambda p: decay(X, *p) - Y, START, lambda p: slopes(X, *p), method="trf", xtol=1e-12)
    assert "the given jac" in str(result)
    assert_allclose(result.x, jl.curve_fit(twin, X, Y, START).params)
    assert_allclose(jl.root(lambda x: (np.exp(x) - 2, np.exp(x)), 1, jac=True, method="hybr").x, np.log(2))
    with pytest.raises(TypeError, match="Only minimize"):
        jl.least_squares(rosen, VALLEY, constraints=[{"type": "eq", "fun": rosen}])


def test_full_output():
    y = np.where(X[3] == X, np.nan, Y)
    ours, theirs = (
        m.curve_fit(decay, X, y, START, 1 + X, nan_policy="omit", full_output=True) for m in (jl, scipy.optimize)
    )
    assert len(ours) == 5 and ours[3].startswith("Converged") and ours[4] == 1
    assert ours[2].keys() == theirs[2].keys()
    assert_allclose(ours[2]["fvec"], theirs[2]["fvec"], atol=1e-5)
    _, cov, details, *_ = ours
    root = np.triu(details["fjac"].T[:3])[:, np.argsort(details["ipvt"])]
    assert_allclose(np.linalg.inv(root.T @ root) * np.sum(details["fvec"] ** 2) / 46, cov, rtol=1e-6)


def test_a_huge_dense_jacobian_is_refused():
    with pytest.raises(ValueError, match="100,000 columns"):
        jl.least_squares(lambda x: np.exp(x), np.ones(100_000))
