"""A call sees what an un-jitted call would, and compiles only when the computation changes."""

import functools
import gc
import math
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxopt_lite as jl
from tests.cases import LINE_COV, LINE_PARAMS, LINE_X, LINE_Y, line

k = 1
settings = types.ModuleType("settings")

LINE_SCRIPT = """
import jax, jaxopt_lite as jl
popt, pcov = jl.curve_fit(lambda x, a, b: a + b * x, [0, 1, 2, 3], [1, 3, 2, 6])
print(jax.config.jax_enable_x64, popt.dtype, *popt.tolist(), *pcov.ravel().tolist())
"""


@pytest.mark.parametrize(
    ("environment", "mode", "rtol"),
    [({}, ["True", "float64"], 1e-12), ({"JAX_ENABLE_X64": "0"}, ["False", "float32"], 1e-5)],
)
def test_lists_in_a_new_process(python, environment, mode, rtol):
    words = python("-W", "error", "-c", LINE_SCRIPT, **environment).split()
    assert words[:2] == mode
    assert_allclose(np.array(words[2:], float), [*LINE_PARAMS, *LINE_COV.ravel()], rtol=rtol)


def test_a_jitted_loss_works_before_during_and_after_a_solve():
    loss = jax.jit(lambda p: jnp.sum((line(LINE_X, *p) - LINE_Y) ** 2))
    assert loss(jnp.zeros(2)) == 50
    result = jl.minimize(loss, [0, 0])
    assert_allclose(result.x, LINE_PARAMS)
    assert_allclose(loss(result.x), 4.2)


def test_a_global_that_changes(monkeypatch):
    def power(x, a):
        return a * x**k

    assert_allclose(jl.curve_fit(power, [1, 2, 3], [1, 4, 9]).params, 18 / 7)
    monkeypatch.setitem(globals(), "k", 2)
    assert_allclose(jl.curve_fit(power, [1, 2, 3], [1, 4, 9]).params, 1)


def _hiding_places():
    """Functions that return a number which a second function changes from 1 to 2."""
    array, items, table, box = np.ones(1), [1.0], {"k": 1.0}, types.SimpleNamespace(k=1.0)
    cell = 1.0
    settings.k = settings.passed = 1.0

    def rebind():
        nonlocal cell
        cell = 2.0

    def with_default(value=1.0):
        return value

    def with_attribute():
        return with_attribute.k

    def read(module):
        return module.passed

    with_attribute.k = 1.0
    partial = functools.partial(with_default, value=1.0)
    return {
        "array": (lambda: array[0], lambda: array.fill(2)),
        "traced array": (lambda: jnp.sum(array), lambda: array.fill(2)),
        "list": (lambda: items[0], lambda: items.insert(0, 2.0)),
        "dict": (lambda: table["k"], lambda: table.update(k=2.0)),
        "object": (lambda: box.k, lambda: setattr(box, "k", 2.0)),
        "cell": (lambda: cell, rebind),
        "module": (lambda: settings.k, lambda: setattr(settings, "k", 2.0)),
        "passed module": (lambda: read(settings), lambda: setattr(settings, "passed", 2.0)),
        "default": (with_default, lambda: setattr(with_default, "__defaults__", (2.0,))),
        "attribute": (with_attribute, lambda: setattr(with_attribute, "k", 2.0)),
        "partial": (partial, lambda: partial.keywords.update(value=2.0)),
        "inner function": (lambda: (lambda: cell)(), rebind),
        "loop body": (lambda: jax.lax.fori_loop(0, 1, lambda i, total: total + cell, 0.0), rebind),
    }


@pytest.mark.parametrize("place", _hiding_places())
def test_no_value_goes_stale(place):
    value, change = _hiding_places()[place]

    def residual(x):
        return x - value()

    assert_allclose(jl.least_squares(residual, 5.0).x, 1)
    change()
    assert_allclose(jl.least_squares(residual, 5.0).x, 2)


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_value_that_only_a_derivative_rule_reads(kind):
    slope = 1.0
    identity = getattr(jax, f"custom_{kind}")(lambda x: x)
    if kind == "jvp":
        identity.defjvps(lambda tangent, value, x: slope * tangent)
    else:
        identity.defvjp(lambda x: (x, None), lambda _, cotangent: (slope * cotangent,))

    def step():
        return jl.minimize(identity, 0.0, method=jl.GradientDescent(1.0), maxiter=1, tol=0).x

    assert step() == -1
    slope = 3.0
    assert step() == -3


def test_clearing_jaxs_caches_clears_ours(monkeypatch):
    def step(total, _):
        return total + k, None

    jitted = jax.jit(lambda x: x - k)
    residuals = [jitted, lambda x: jitted(x), lambda x: x - jax.lax.scan(step, 0.0, length=1)[0]]
    assert_allclose([jl.least_squares(residual, 5.0).x for residual in residuals], 1)
    monkeypatch.setitem(globals(), "k", 2)
    jax.clear_caches()
    assert_allclose([jl.least_squares(residual, 5.0).x for residual in residuals], 2)


def draws(seed):
    return jax.random.normal(jax.random.key(seed), (3,))


def test_random_numbers_follow_the_settings_inside_and_around_the_function():
    def older(seed):
        with jax.threefry_partitionable(False):
            return draws(seed)

    def solved(function):
        return jl.least_squares(lambda x, seed: x - function(seed), np.zeros(3), (np.int32(0),)).x

    assert (older(0) != draws(0)).all()
    assert_allclose(solved(older), older(0))
    assert_allclose(solved(draws), draws(0))
    for setting in jax.threefry_partitionable(False), jax.default_prng_impl("rbg"):
        with setting:
            assert_allclose(solved(draws), draws(0))


def test_new_lambdas_data_and_tolerances_compile_once(compilations):
    rng = np.random.default_rng(0)
    for i in range(100):
        x, slope, shift = rng.normal(size=11), rng.normal(), float(i)
        result = jl.least_squares(
            lambda p: p[0] + p[1] * x - jnp.maximum(slope * x + shift, -1e9),  # noqa: B023
            [1, 1],
            tol=10 ** rng.uniform(-10, -6),
            maxiter=100 + i,
        )
        assert_allclose(np.asarray(result.x), [shift, slope], atol=1e-7)
    assert len(compilations) == 1


def test_new_learning_rates_and_activations_compile_once(compilations):
    for rate in (0.1, 0.2, 0.3):
        method = jl.GradientDescent(rate)
        result = jl.minimize(lambda x: jax.nn.relu(x) + jax.nn.softplus(0 * x), 1.0, method=method, maxiter=1, tol=0)
        assert_allclose(np.asarray(result.x), 1 - rate)
    assert len(compilations) == 1


def test_an_unchanged_function_is_not_traced_again(monkeypatch):
    jl.curve_fit(line, LINE_X, LINE_Y)
    monkeypatch.delattr(jax, "make_jaxpr")
    assert_allclose(jl.curve_fit(line, LINE_X, 2 * LINE_Y).params, 2 * LINE_PARAMS)


def test_the_cache_keeps_no_data_alive():
    def fit(x, y):
        jl.least_squares(lambda p, y: p * x - y, 1.0, args=(y,))
        return weakref.ref(x), weakref.ref(y)

    references = fit(np.arange(1000.0), jnp.arange(1000.0))
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_an_untraceable_function_is_shown_its_line_where_the_host_cannot_run_it():
    with pytest.raises(TypeError, match=r"(?s)jax\.numpy.*test_tracing\.py.*jnp\.exp in place of math\.exp"):
        jl.batch(lambda row: math.exp(row), LINE_X)


def test_numpy_may_touch_the_data_alone_but_not_change_it():
    y = np.exp(LINE_Y)
    result = jl.least_squares(lambda p, y: (line(LINE_X, *p) - np.log(y))[y > 0], [0, 0], args=(y,))
    assert_allclose(result.x, LINE_PARAMS)
    assert "host" not in str(result)
    result = jl.least_squares(lambda p, y: p - np.log(y, out=np.asarray(y)), 0.0, args=(y,))
    assert_allclose(result.x, np.mean(LINE_Y))
    assert_allclose(y, np.exp(LINE_Y))
