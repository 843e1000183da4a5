"""Tied and array parameters, and an earlier fit as the start."""

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxopt_lite as jl

X = np.linspace(0, 10, 80)


def pair(x, a, b, m, n, s):
    return a * jnp.exp(-(((x - m) / s) ** 2)) + b * jnp.exp(-(((x - n) / s) ** 2))


def peaks(x, area, centre, s):
    return jnp.sum(area * jnp.exp(-(((x[:, None] - centre) / s) ** 2)), axis=1)


Y = np.random.default_rng(0).normal(pair(X, 4, 2, 3, 6, 1), 0.05)
START, TIES = [3, 3, 2.8, 6.5, 1.2], {"b": lambda a: a / 2, "n": lambda m, b: m + 1.5 * b}


def test_ties_and_their_errors_match_lmfit():
    params = lmfit.create_params(a=3, b={"expr": "a / 2"}, m=2.8, n={"expr": "m + 1.5 * b"}, s=1.2)
    theirs = lmfit.minimize(lambda p: np.asarray(pair(X, **p.valuesdict())) - Y, params, xtol=1e-13, ftol=1e-13)
    fit = jl.curve_fit(pair, X, Y, START, fixed=dict(reversed(TIES.items())))
    assert_allclose(fit.params, [theirs.params[name].value for name in fit.names], rtol=1e-7)
    assert_allclose(fit.stderr, [theirs.params[name].stderr for name in fit.names], rtol=1e-4)
    assert fit.dof == theirs.nfree and fit.tied.tolist() == [False, True, False, True, False] and not fit.fixed.any()
    assert_allclose(fit.cov[0, 1], fit.cov[0, 0] / 2)
    assert_allclose(fit.derived(lambda a, b: a - 2 * b), 0, atol=1e-12)
    assert_allclose(fit.predict(X), pair(X, *fit.params))
    assert "tied" in str(fit).splitlines()[2]


def test_a_tie_is_kept_as_it_was_fitted():
    fits = {}
    for ratio in (2, 3):
        fits[ratio] = jl.curve_fit(pair, X, Y, START, fixed={"b": lambda a: a / ratio})  # noqa: B023
    assert_allclose([fit["a"] / fit["b"] for fit in fits.values()], [2, 3])
    assert_allclose(fits[2].predict(X), pair(X, *fits[2].params))


def test_a_tie_may_use_numpy():
    on_host, traced = (jl.curve_fit(pair, X, Y, START, fixed={"b": lambda a, xp=xp: xp.sqrt(a)}) for xp in (np, jnp))
    assert_allclose([on_host.params, on_host.stderr], [traced.params, traced.stderr], rtol=1e-6)


def test_a_tie_that_leaves_its_bounds_fails():
    assert jl.curve_fit(pair, X, Y, START, fixed=TIES, bounds=(0, np.inf)).success
    with pytest.warns(jl.ConvergenceWarning, match="tied parameter"):
        fit = jl.curve_fit(pair, X, Y, START, fixed=TIES, bounds={"b": (2.5, None)})
    assert fit.status == jl.Status.INFEASIBLE and np.isnan(fit.stderr).all()


@pytest.mark.parametrize("p0", [{"area": [3, 3], "centre": np.array([2.8, 6.5])}, [[3, 3], [2.8, 6.5], 1.2]])
def test_an_array_is_one_parameter(p0):
    fit, flat = jl.curve_fit(peaks, X, Y, p0, bounds={"area": (0, [10, 20])}), jl.curve_fit(pair, X, Y, START)
    assert fit.names == ("area[0]", "area[1]", "centre[0]", "centre[1]", "s")
    assert_allclose([fit.params, fit.stderr], [flat.params, flat.stderr], rtol=1e-6)
    assert_allclose(fit["area"], flat.params[:2], rtol=1e-6)
    assert_allclose(fit.derived(lambda area: area.sum()), flat.derived(lambda a, b: a + b), rtol=1e-6)


def test_elements_can_be_fixed_and_tied():
    fixed = {"area[1]": lambda area: area[0] / 2, "centre[0]": 3}
    fit = jl.curve_fit(peaks, X, Y, {"area": [3, 3], "centre": [2.8, 6.5], "s": 1}, fixed=fixed)
    flat = jl.curve_fit(pair, X, Y, START, fixed={"b": TIES["b"], "m": 3})
    assert_allclose(fit.cov, flat.cov, rtol=1e-5, atol=1e-15)
    assert_allclose(jl.curve_fit(peaks, X, Y, {"area": [3, 3]}, fixed={"centre": [3, 6]})["area"], [4, 2], atol=0.05)


def test_an_earlier_fit_gives_the_starts_that_it_has():
    first = jl.curve_fit(pair, X, Y, START)
    assert jl.curve_fit(pair, X, Y, first).nit <= 4 < first.nit
    wider = jl.curve_fit(lambda x, c, s, n, m, b, a: pair(x, a, b, m, n, s) + c, X, Y, first)
    assert_allclose(wider.params[:0:-1], first.params, atol=0.03)


@pytest.mark.slow
def test_ties_follow_vmap_and_grad():
    def tied(ratio):
        return jl.curve_fit(pair, X, Y, START, fixed={"b": lambda a: a * ratio})["b"]

    ends = jax.vmap(tied)(jnp.array([0.5 - 1e-4, 0.5 + 1e-4]))
    assert_allclose(jax.grad(tied)(0.5), (ends[1] - ends[0]) / 2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": {"a": lambda b: b, "b": lambda a: a}}, "circle"),
        ({"fixed": {"a": lambda height: height}}, "takes height"),
        ({"fixed": {"z": lambda a: a}}, "'z'"),
        ({"fixed": {"a": lambda b: jnp.ones(2) * b}}, "shape"),
        ({"p0": {"a": [1, 2]}, "bounds": {"a": ([0, 0, 0], None)}}, r"shape \(3,\) for a"),
        ({"p0": {"a": []}}, "empty"),
    ],
)
def test_bad_ties_and_arrays_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jl.curve_fit(pair, X, Y, **{"p0": START} | options)
