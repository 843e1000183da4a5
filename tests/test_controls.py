import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxopt_lite as jl
from tests.cases import POPULATION, YEARS, bowl, growth, rosenbrock

ENDLESS = """
import signal, jax.numpy as jnp, jaxopt_lite as jl
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits a handler that ignores it
def run(maxiter):
    jl.minimize(lambda x: jnp.sin(x).sum(), jnp.ones(100), method=jl.GradientDescent(1e-9), tol=0, maxiter=maxiter)
run(5)
try:
    print("running", flush=True)
    run(2_000_000_000)
except KeyboardInterrupt:
    print("interrupted", flush=True)
"""


def test_ctrl_c_stops_a_solve_that_would_take_an_hour():
    with subprocess.Popen([sys.executable, "-c", ENDLESS], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "running\n"
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30)[0] == "interrupted\n"
        finally:
            process.kill()


def test_slices_change_no_bit():
    whole = jl.minimize(rosenbrock, [-1.2, 1])
    seen = []
    sliced = jl.minimize(rosenbrock, [-1.2, 1], callback=lambda result: seen.append(int(result.nit)))
    assert_array_equal(sliced.x, whole.x)
    assert seen == list(range(1, int(whole.nit) + 1))


def test_a_callback_stops_the_solve():
    fit = jl.curve_fit(growth, YEARS, POPULATION, callback=lambda fit: fit.nit == 3)
    assert (fit.status, fit.nit, fit.success) == (jl.Status.STOPPED, 3, False)


JOBS = {
    "minimize": lambda **controls: jl.minimize(rosenbrock, [-1.2, 1], **controls),
    "curve_fit": lambda **controls: jl.curve_fit(growth, YEARS, POPULATION, **controls),
    "stochastic": lambda **controls: jl.minimize_stochastic(
        lambda x, rows: jnp.mean((rows - x) ** 2), 0, np.arange(4.0), method=optax.sgd(0.1), epochs=5, **controls
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_stop_iteration_stops_the_solve(job):
    allowance = iter([False, False])
    result = JOBS[job](callback=lambda _: next(allowance))
    assert (result.status, result.nit) == (jl.Status.STOPPED, 3)


@pytest.mark.parametrize("controls", [{}, {"callback": lambda _: True}])
@pytest.mark.parametrize("job", JOBS)
def test_donating_a_result_leaves_others_whole(job, controls):
    given, kept = JOBS[job](**controls), JOBS[job](**controls)
    before = jax.tree.map(np.array, kept)
    jax.jit(lambda result: jax.tree.map(jnp.copy, result), donate_argnums=0)(given)
    assert given.status.is_deleted()
    jax.tree.map(assert_array_equal, kept, before)


def test_the_bar_of_a_notebook_fills(monkeypatch):
    pytest.importorskip("ipywidgets")
    from tqdm import auto, notebook

    shown = []
    monkeypatch.setattr(notebook, "_display" if hasattr(notebook, "_display") else "display", shown.append)
    monkeypatch.setattr(auto, "tqdm", notebook.tqdm)
    result = jl.minimize(rosenbrock, [-1.2, 1], progress=True)
    bar = shown[0].children[1]
    assert (bar.value, bar.max, bar.bar_style) == (result.nit, result.nit, "success")


def test_progress_shows_a_bar(capsys):
    jl.minimize(bowl, [4, 4], method=jl.GradientDescent(0.001), tol=0, maxiter=500, progress=True)
    assert "500/500" in capsys.readouterr().err


def test_history_is_padded_under_jit():
    eager = jl.minimize(rosenbrock, [-1.2, 1], history=True, maxiter=99).history
    padded = jax.jit(lambda x0: jl.minimize(rosenbrock, x0, history=True, maxiter=99).history)(jnp.array([-1.2, 1]))
    assert padded.x.shape == (100, 2)
    assert_allclose(padded.x[: len(eager.x)], eager.x)
    assert np.isnan(padded.cost[len(eager.x) :]).all()


def test_a_failure_warns_once_from_the_callers_line():
    with pytest.warns(jl.ConvergenceWarning, match="Raise maxiter") as caught:
        result = jl.minimize(rosenbrock, [-1.2, 1], maxiter=2)
    assert [warning.filename for warning in caught] == [__file__]
    assert (result.status, result.nit, result.success) == (jl.Status.MAX_ITERATIONS, 2, False)
    assert result.message == jl.Status.MAX_ITERATIONS.message


def test_a_looser_tolerance_takes_fewer_iterations():
    loose, tight = (jl.curve_fit(growth, YEARS, POPULATION, tol=tol) for tol in (1e-2, 1e-12))
    assert loose.nit < tight.nit
    assert_allclose(loose.params, tight.params, rtol=1e-2)


@pytest.mark.parametrize(
    ("controls", "message"),
    [
        ({"tol": -1}, "tol is -1"),
        ({"tol": np.nan}, "tol is nan"),
        ({"maxiter": 2.5}, "maxiter is 2.5"),
        ({"jac": "exact"}, "not a function or one of"),
        ({"method": "annealing"}, "method='annealing'.*'gd', 'newton'"),
        ({"method": "lm"}, "method='lm'.*'gd', 'newton'"),
        ({"history": True, "maxiter": 10**9}, "Lower maxiter"),
        ({"method": jl.GradientDescent(-0.1)}, "learning_rate is -0.1"),
    ],
)
def test_bad_controls(controls, message):
    with pytest.raises(ValueError, match=message):
        jl.minimize(bowl, [4, 4], **controls)
