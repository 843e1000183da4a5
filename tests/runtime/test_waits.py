"""A routine edit compiles nothing, the careful form waits until it is needed, and neither changes an answer."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import jaxopt_lite as jl
from jaxopt_lite.problems.hosted import Host
from jaxopt_lite.runtime.devices import aligned_copy

START = [2.5, 4.4, 1.4, 0.8]


def peak(x, a, m, s, c, xp=jnp):
    return a * xp.exp(-((x - m) ** 2) / (2 * s**2)) + c


def mixed(x, a, m, s, c, xp=jnp):
    shape = xp.exp(-((x - m) ** 2) / (2 * s**2))
    return a * shape / shape.mean() + c * xp.cumsum(x[::-1]) / len(x) ** 2


def data(points, model=peak):
    x = np.linspace(0, 10, points)
    return x, model(x, 3, 4, 1, 1, np) + np.random.default_rng(points).normal(0, 0.05, points)


X, Y = data(50)


@pytest.mark.parametrize("model", [peak, mixed])
def test_sixty_lengths_compile_once(model, compilations, cpu):
    for points in range(20, 320, 5):
        x, y = data(points, model)
        params, cov = jl.curve_fit(model, x, y, START)
        expected = scipy.optimize.curve_fit(lambda x, *p: model(x, *p, np), x, y, START, xtol=1e-14, ftol=1e-14)
        assert_allclose((np.asarray(params) - expected[0]) / np.sqrt(np.diag(cov)), 0, atol=1e-3)
        assert_allclose(np.diag(cov), np.diag(expected[1]), rtol=1e-4)
    assert len(compilations) <= 1


EDITS = {
    "fix one": {"fixed": ["c"]},
    "fix two": {"fixed": {"a": 3, "m": 4}, "history": True},
    "bounds": {"bounds": (0, [2.9, 9, 9, 9])},
    "sigma": {"sigma": 0.05 + Y / 50},
    "gaps": {"ydata": np.where(X > 9, np.nan, Y), "nan_policy": "omit"},
    "counts": {"ydata": np.round(20 * Y) / 20, "noise": "poisson"},
    "loss": {"loss": "huber", "f_scale": 0.05},
    "model": {"f": lambda x, a, m, s, c, b: a / (1 + ((x - m) / s) ** 2) + c + b * x, "p0": [*START, 0]},
    "line": {"f": lambda x, a, b: a + b * x, "p0": None},
}


def edited(name):
    return jl.curve_fit(**{"f": peak, "xdata": X, "ydata": Y, "p0": START} | EDITS[name])


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_compiles_nothing_and_fits_as_its_own_loop_does(name, compilations, monkeypatch, cpu):
    jl.curve_fit(peak, *data(17 + len(name)), START, history="history" in EDITS[name])
    compilations.clear()
    first = edited(name)
    assert compilations == []
    monkeypatch.setattr(Host, "of", lambda problem, method: None)
    own = edited(name)
    assert (len(compilations), first.nit) == (1, own.nit)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-9, atol=1e-12), first, own)


def test_the_careful_form_is_shared_too(compilations, cpu):
    jl.curve_fit(lambda x, a, b, c: a * b * x + c, X, Y)
    compilations.clear()
    fit = jl.curve_fit(lambda x, a, b, c: a * b * x**2 + c, X[:30], 6 * X[:30] ** 2 + 1)
    assert compilations == []
    assert_allclose([fit["a"] * fit["b"], fit["c"]], [6, 1])
    assert fit.identifiable.tolist() == [False, False, True]


def test_a_series_gets_a_loop_of_its_own(compilations, cpu):
    edited("sigma")
    counts, (x, y) = [], data(51)
    for scale in range(1, 7):
        compilations.clear()
        assert_allclose(np.asarray(jl.curve_fit(peak, x, scale * y, START).params)[0], 3 * scale, rtol=0.02)
        counts.append(len(compilations))
    assert counts == [0, 0, 0, 1, 0, 0]


def test_a_first_band_and_a_first_plot_compile_no_model(compilations, scratch, cpu):
    jl.plot.fit(edited("fix one"))
    fit = edited("model")
    compilations.clear()
    band = fit.predict(X[:7], "confidence")
    jl.plot.fit(fit)
    assert compilations == []
    slopes = jax.jacfwd(lambda p: EDITS["model"]["f"](X[:7], *p))(fit.params)
    margin = scipy.stats.t.isf(0.025, len(X) - 5) * np.sqrt(np.diag(slopes @ fit.cov @ slopes.T))
    assert_allclose(band.upper - band.value, margin)


def test_ctrl_c_while_numpy_evaluates(monkeypatch, cpu):
    def interrupt(host, x, is_probing):
        raise KeyboardInterrupt

    monkeypatch.setattr(Host, "linearization", interrupt)
    jax.clear_caches()
    with pytest.raises(KeyboardInterrupt):
        jl.curve_fit(peak, X, Y, START)
    jax.clear_caches()


def slopes(tilt):
    """Two columns that coincide where `tilt` is zero, which only the careful form can fit."""
    t = np.linspace(1, 2, 9)
    return jl.least_squares(lambda p: p[0] * t + p[1] * (t + tilt * t**2) - (3 * t + 2 * tilt * t**2), np.zeros(2))


@pytest.mark.parametrize("mapper", [jl.batch, lambda solve, rows: jax.vmap(solve)(rows)], ids=["batch", "vmap"])
def test_a_batch_compiles_the_careful_form_only_for_rows_that_need_it(mapper, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("jaxopt_lite.methods.rescue.examine")
        assert_allclose(mapper(lambda tilt: slopes(tilt).x, np.arange(1.0, 21)), np.tile([1, 2], (20, 1)))
    tilts = np.arange(20.0) % 4
    assert_allclose(mapper(lambda tilt: slopes(tilt).x, tilts), np.where(tilts[:, None] == 0, 1.5, [1, 2]))


def test_rows_that_wait_for_the_careful_form_are_blank_until_then():
    seen = []
    jl.batch(slopes, [0.0, 1.0], callback=lambda so_far: seen.append(np.array(so_far.status)) and None)
    assert_array_equal(seen[-2:], [[jl.Status.RUNNING, 0], [0, 0]])


def test_two_levels_of_vmap_hand_over_their_own_elements():
    tilts = np.array([[0.0, 1, 2], [3, 0, 0]])
    found = jax.jit(jax.vmap(jax.vmap(lambda tilt: slopes(tilt).x), 1, 1))(tilts)
    assert_allclose(found, np.where(tilts[..., None] == 0, 1.5, [1, 2]))


def test_a_solver_inside_a_function_gets_its_careful_form_where_it_needs_it(monkeypatch):
    def residuals(p, y):
        return p - jl.linear_regression(np.c_[X, X], y, intercept=False).params

    monkeypatch.setattr("jaxopt_lite.problems.objective._HEAVY", 0)
    monkeypatch.setattr("jaxopt_lite.methods.rescue._examine", lambda problem, state, status, *_: (state, status))
    result = jl.least_squares(residuals, np.zeros(2), (3 * X,), jac="finite")
    assert result.success
    assert_allclose(result.x, 1.5)


def test_ordered_printing_in_a_function_under_jit(capsys):
    def residual(x, target):
        jax.debug.print("called", ordered=True)
        return x - target

    assert_allclose(jax.jit(lambda target: jl.least_squares(residual, 0.0, (target,)).x)(2.0), 2)
    jax.effects_barrier()
    assert "called" in capsys.readouterr().out


def test_a_callback_in_a_batch_sees_finished_results_only():
    seen = []
    jl.batch(lambda tilt: jax.debug.callback(seen.append, slopes(tilt).status), [0.0, 0.0])
    jax.effects_barrier()
    assert seen == [jl.Status.CONVERGED] * 2


def test_predict_has_read_its_input_when_it_returns():
    fit, grid = jl.curve_fit(peak, X, Y, START), aligned_copy(np.zeros(10**6))
    for _ in range(3):
        grid[:] = 0
        values = fit.predict(grid)
        grid += 4
        assert np.ptp(np.asarray(values)) < 1e-12


def test_64_bits_in_a_context_alone(python):
    script = """
import jax, jax.numpy as jnp, numpy as np, jaxopt_lite as jl
with jax.enable_x64(True):
    x = np.linspace(0, 1, 20)
    print(*jl.curve_fit(lambda x, a, b: a * jnp.exp(b * x), x, 2 * np.exp(x / 3), [1, 1]).params.tolist())
"""
    assert_allclose(np.array(python("-c", script, JAX_ENABLE_X64="0").split(), float), [2, 1 / 3], rtol=1e-11)


def test_a_users_method_sees_the_users_parameters():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Weighted(jl.GaussNewton):
        def propose(self, model, free, stretch, radius):
            return super().propose(model, free, stretch * np.array([1, 2, 3, 4]), radius)

    assert_allclose(jl.curve_fit(peak, X, Y, START, method=Weighted()).params, [3, 4, 1, 1], rtol=0.05)
