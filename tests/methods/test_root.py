import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxopt_lite as jl

every_method = pytest.mark.parametrize("method", ["newton", "lm", "gauss-newton"])


def quietly(*args, **options):
    with warnings.catch_warnings(action="ignore", category=jl.ConvergenceWarning):
        return jl.root(*args, **options)


@every_method
def test_quadratics_with_a_flat_start_no_root_or_a_double_root(method):
    def solve(b, c, x0, shift=0.0):
        return quietly(lambda x, b, c, s: (x - s) ** 2 + b * (x - s) + c, x0, (b, c, shift), method=method)

    flat = solve(-4.0, 0.0, 2)
    assert flat.success
    assert min(abs(flat.x), abs(flat.x - 4)) < 1e-12
    for x0 in 0, 1, 0.3, 1e9:
        assert solve(0.0, 1.0, x0).status == jl.Status.NO_ROOT
    assert not solve(0.0, 1.0, 1.7e9 + 1000, 1.7e9).success
    assert (solve(0.0, 0.0, 3).x, solve(0.0, 0.0, 3).success) == (0, True)
    double = solve(-2.0, 1.0, 3)
    assert double.success
    assert_allclose(double.x, 1, rtol=1e-7)


@every_method
def test_a_full_step_that_leaves_the_domain(method):
    assert_allclose(jl.root(jnp.log, 10, method=method).x, 1, rtol=1e-14)


@pytest.mark.parametrize("fun", [lambda x: jnp.exp(-x), lambda x: 1 / x, lambda x: jnp.tanh(x) - 1 - 1e-9])
def test_an_asymptote_is_no_root(fun):
    assert not quietly(fun, 1.0).success


def test_the_units_of_equations_and_unknowns_do_not_matter():
    def equations(p):
        x, y = p["x"] * 1e9, p["y"] / 1e7
        return 1e-15 * (x**2 - 2 * x - y + 0.5), 1e12 * (x**2 + 4 * y**2 - 4)

    result = jl.root(equations, {"x": 2e-9, "y": 0.5e7})
    assert_allclose([result.x["x"] * 1e9, result.x["y"] / 1e7], [1.900676726, 0.311218565], rtol=2e-9)


def test_a_root_with_a_zero_among_its_components():
    result = jl.root(lambda p: [jnp.sin(p[0]) + p[0] * p[1], p[0] + p[1] ** 2 - 2], [0.3, 1])
    assert_allclose(result.x, [0, 2**0.5], atol=1e-15)


def test_more_equations_than_unknowns():
    assert_allclose(jl.root(lambda x: (x**2 - 4, x**3 - 8), 1, method="lm").x, 2)
    assert quietly(lambda x: (x**2 - 4, x**3 - 9), 1, method="lm").status == jl.Status.NO_ROOT
    with pytest.raises(ValueError, match=r'2 equations for 1 unknowns.*method="lm"'):
        jl.root(lambda x: (x, x), 1)


def test_vmap_keeps_each_outcome():
    results = jax.vmap(lambda c: jl.root(lambda x: x**2 - c, 1.0))(jnp.array([4.0, -1, 9]))
    assert results.success.tolist() == [True, False, True]
    assert_allclose(results.x[::2], [2, 3], rtol=1e-15)


@pytest.mark.parametrize(
    ("fun", "bracket", "expected"),
    [
        (lambda x: jnp.cos(x) - x, (0, 1), 0.7390851332151607),
        (lambda x: x - 1, (1, 3), 1),
        (lambda x: (x - 1) ** 9, (4, -3), 1),
        (lambda x: (x**3 - 2) * jnp.exp(-(x**2)), (-15, 20), 2 ** (1 / 3)),
        (jnp.cbrt, (-1, 8), 0),
        (lambda x: jnp.sign(x - 1e-200), (-1e300, 1e308), 1e-200),
        (jnp.log, (0, 1e300), 1),
        (lambda x: jnp.arctan(x - 1.7e9 - 0.25), (1e9, 2e9), 1.7e9 + 0.25),
    ],
)
def test_a_bracket_finds_any_sign_change(fun, bracket, expected):
    result = jl.root(fun, bracket=bracket)
    assert_allclose(result.x, expected, rtol=1e-8)
    assert result.nit < 150


def test_a_bracket_without_a_root_says_so():
    assert quietly(jnp.tan, bracket=(1, 2)).status == jl.Status.NO_ROOT
    assert quietly(lambda x: 1 / x, bracket=(-1, 0)).status == jl.Status.NO_ROOT
    assert quietly(jnp.tan, bracket=(0.1, 1)).status == jl.Status.NO_SIGN_CHANGE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a start"),
        ({"bracket": (0, 1, 2)}, "two numbers"),
        ({"bracket": (0, np.inf)}, "bracket has infinity"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        jl.root(jnp.sin, **options)


def test_a_set_length_does_not_excuse_a_bracket_without_a_root():
    with pytest.warns(jl.ConvergenceWarning):
        assert jl.root(lambda x: x**2 + 1, bracket=(0, 1), tol=0).status == jl.Status.NO_SIGN_CHANGE
