import runpy
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize

import jaxopt_lite as jl
from tests.cases import POPULATION, YEARS, growth

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(scratch, monkeypatch, capsys):
    """Runs a script in this process, which spares an import of JAX. Gives its variables and what it `printed`."""

    def run(name, *arguments, draws=True):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        variables = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert (scratch / f"{name}.png").is_file() == draws
        return SimpleNamespace(**variables, printed=capsys.readouterr().out)

    return run


def test_every_example_has_a_test():
    untested = {path.stem for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in globals()}
    assert untested == {"sharded"}  # it starts processes, in tests/runtime/test_devices.py


def test_bowl(example):
    bowl = example("bowl")
    fixed, newton = bowl.runs["fixed step"], bowl.runs["Newton"]
    assert_allclose(fixed.x, [4.00043, 2.00027], atol=5e-6, rtol=0)
    assert (fixed.status, fixed.nit, fixed.success) == (jl.Status.COMPLETED, 10_000, True)
    assert_allclose([*newton.x, newton.fun], [4, 2, -8], rtol=1e-14)
    assert (newton.status, newton.nit) == (jl.Status.CONVERGED, 1)
    assert "[4.00043 2.00027]" in bowl.printed


def test_ringing(example):
    circuit = example("ringing")
    assert np.all(abs(circuit.fit.params - np.array([0.3, 8e-7, 5e6, 1])) < 3 * circuit.fit.stderr)
    model = lambda t, *p: np.asarray(circuit.ringing(t, *p))  # noqa: E731
    with warnings.catch_warnings(action="ignore"):
        from_ones = optimize.curve_fit(model, circuit.t, circuit.volts, np.ones(4), maxfev=10**4)[0]
    assert np.sum((model(circuit.t, *from_ones) - circuit.volts) ** 2) > 10 * circuit.fit.rss


@pytest.mark.slow
def test_pendulum(example):
    swing = example("pendulum")
    t, (angle, speed, torque) = swing.t, (np.asarray(swing.result.x[key]) for key in ("angle", "speed", "torque"))
    assert swing.result.success

    def rates(time, state):
        return state[1], np.interp(time, t, torque) - np.sin(state[0])

    motion = integrate.solve_ivp(rates, t[[0, -1]], [0, 0], t_eval=t, rtol=1e-9, atol=1e-9).y
    assert_allclose(motion, [angle, speed], atol=1e-3)
    assert_allclose(motion[:, -1], [np.pi, 0], atol=1e-3)
    assert 0.5 - 1e-6 < abs(torque).max() <= 0.5


def test_population(example):
    assert "0.262077" in example("population").printed


def test_population_by_gauss_newton():
    result = jl.least_squares(lambda p: growth(YEARS, *p) - POPULATION, [6, 0.3], method="gauss-newton")
    assert_allclose(result.x, [7.000152, 0.26207664], rtol=1e-7)
    assert_allclose([2 * result.cost, np.sum(result.fun**2)], 6.01308116, rtol=1e-9)


@pytest.mark.parametrize("p0", [(6, 0.3), (1, 1), None])
def test_population_by_curve_fit(p0):
    fit = jl.curve_fit(growth, YEARS, POPULATION, p0)
    assert_allclose(fit.params, [7.000152, 0.26207664], rtol=1e-7)
    assert_allclose(fit.stderr, [0.33934, 0.0070659], rtol=2e-5)
    assert_allclose(fit.rss, 6.01308116, rtol=1e-9)


@pytest.mark.parametrize("method", ["newton", "lm", "gauss-newton"])
def test_two_curves_by_each_method(method):
    result = jl.root(
        lambda p: [p[0] ** 2 - 2 * p[0] - p[1] + 0.5, p[0] ** 2 + 4 * p[1] ** 2 - 4], [2, 0.5], method=method
    )
    assert_allclose(result.x, [1.900676726, 0.311218565], atol=5e-10, rtol=0)


def test_two_curves(example):
    assert "x = 1.900676726, y = 0.311218565" in example("two_curves").printed


@pytest.mark.parametrize("batch_size", [4, 2, 1])
def test_batch_sizes_with_a_plain_schedule(batch_size):
    x, y = np.array([[1, 1], [2, 1], [2, 2], [3, 4]]), np.array([5, 6.99, 12.02, 18])
    method = jl.GradientDescent(lambda step: 0.05 / (1 + step * batch_size / 1000))
    result = jl.minimize_stochastic(
        lambda w, rows: jnp.mean((rows[0] @ w - rows[1]) ** 2) / 2,
        [0, 0],
        (x, y),
        method=method,
        batch_size=batch_size,
        epochs=10_000,
    )
    assert_allclose(result.x, np.linalg.lstsq(x, y)[0], atol=5e-3)


def test_batch_sizes(example):
    script = example("batch_sizes")
    assert_allclose([run.x for run in script.runs.values()], [np.linalg.lstsq(script.X, script.y)[0]] * 3, atol=5e-3)
    assert "batches of 1" in script.printed


def test_page_views(example):
    views = example("page_views")
    with pytest.warns(jl.ConvergenceWarning, match="maxiter"):
        slow = jl.minimize(views.loss, [0, 0], (views.data,), method=views.fixed, maxiter=10_000, history=True)
    assert_allclose(slow.x, [1826.189, -39.39161], rtol=3e-7)
    assert not slow.success
    assert_allclose(views.best.x, [1840.61796, -39.820312], rtol=2e-8)
    assert "1826.189" in views.printed


def test_shops(example):
    shops = example("shops")
    fit = shops.fit
    assert fit.names == ("intercept", "面积", "距离")
    assert_allclose(fit.params, [65.32391639, 41.51347826, -0.34088269], atol=5e-9, rtol=0)
    assert_allclose(fit.stderr, [55.738344, 6.256117, 0.078141], atol=5e-7, rtol=0)
    assert_allclose([fit.r2, fit.rss, fit.predict([10, 80])], [0.94523585, 4173.00612, 453.1880841], rtol=6e-9)
    assert "453.188" in shops.printed
    assert abs(shops.descent.x[0] - fit.params[0]) > 50


def test_shops_as_a_spreadsheet_saves_it(example, scratch):
    text = (EXAMPLES / "shops.csv").read_text("utf-8").replace(",", " ;") + ";;\n"
    (scratch / "saved.csv").write_text(text, "utf-8-sig", newline="\r\n")
    assert "453.188" in example("shops", "saved.csv").printed


@pytest.mark.parametrize(
    ("edit", "encoding", "cause"),
    [
        (str, "gbk", "is not UTF-8"),
        (lambda text: "Shops,,\n" + text, "utf-8", "The first line must name the columns"),
        (lambda text: text.replace("330", "#DIV/0!"), "utf-8", "column '距离' of X holds"),
    ],
)
def test_shops_names_what_is_wrong_with_a_file(example, scratch, edit, encoding, cause):
    (scratch / "saved.csv").write_text(edit((EXAMPLES / "shops.csv").read_text("utf-8")), encoding)
    with pytest.raises(SystemExit, match=cause):
        example("shops", "saved.csv")


def test_waves(example):
    waves = example("waves")
    assert waves.one.success
    assert waves.one.rss > 1000
    assert_allclose(waves.many.params, [5, 1, 10, 2])
    assert "[ 5.  1. 10.  2.]" in waves.printed


def test_lifetime_map(example):
    assert "typical error of 0.08" in example("lifetime_map").printed


def test_localisation(example):
    found = example("localisation")
    table, truth = found.table, found.truth[found.table.frame]
    assert table.frame.tolist() == list(range(3000))
    for misses in (table.x - truth.real) / table.dx, (table.y - truth.imag) / table.dy:
        assert abs(misses.mean()) < 0.08
        assert 0.94 < misses.std() < 1.06


def test_network(example):
    network = example("network")
    assert network.trained.cost < 0.02 * network.data["y"].var()
    assert network.polished.cost < network.trained.cost / 100


@pytest.mark.slow
def test_ode(example):
    ode = example("ode")

    def closed_form(t, uptake, clearance):
        return 10 * uptake / (uptake - clearance) * (np.exp(-clearance * t) - np.exp(-uptake * t))

    def residuals(p):
        return (closed_form(ode.hours, *p) - ode.measured) / 0.2

    exact = optimize.least_squares(residuals, [1, 0.1], jac="cs", xtol=1e-15, ftol=1e-15, gtol=1e-15)
    params, cov = exact.x, np.linalg.inv(exact.jac.T @ exact.jac)
    assert_allclose(ode.fit.params, params, rtol=1e-5)
    assert_allclose(ode.fit.cov, cov, rtol=1e-4)


@pytest.mark.slow
def test_pose_graph(example):
    town = example("pose_graph")
    before, after = (np.abs(poses - town.truth)[:, :2].mean() for poses in (town.start, town.result.x))
    assert town.result.success
    assert after < 0.1 < 1 < before


@pytest.mark.slow
def test_bundle_adjustment(example):
    knot = example("bundle_adjustment")
    assert knot.result.success
    assert_allclose(np.std(knot.result.fun[~knot.false]), 0.5, rtol=0.2)


def test_hyperparameter(example):
    ridge = example("hyperparameter", draws=False)
    X, y = ridge.X[ridge.train], ridge.y[ridge.train]

    def closed_form(log_penalty):
        w = np.linalg.solve(X.T @ X + np.exp(log_penalty) * np.eye(20), X.T @ y)
        return np.mean((ridge.X[ridge.held_out] @ w - ridge.y[ridge.held_out]) ** 2)

    # The slope by a complex step is exact, and its root is known far better than a flat minimum is.
    best = optimize.brentq(lambda t: closed_form(t + 1e-20j).imag, ridge.log_penalty - 1, ridge.log_penalty + 1)
    assert_allclose(ridge.log_penalty, best, rtol=1e-6)


def lmfit_version(name):
    """Its variables. It may not be shorter than the example."""
    path = Path(__file__).parent / "lmfit_versions" / f"{name}.py"
    ours, theirs = (list(filter(None, p.read_text("utf-8").splitlines()[1:])) for p in (EXAMPLES / path.name, path))
    assert len(ours) <= len(theirs) and len("".join(ours)) <= len("".join(theirs))
    return SimpleNamespace(**runpy.run_path(str(path)))


@pytest.mark.slow
def test_spectrum(example):
    fit, theirs = example("spectrum").fit, lmfit_version("spectrum").fit.params
    names = "a_amplitude", "b_amplitude", "a_center", "b_center", "a_sigma", "a_gamma", "c"
    assert_allclose(fit.params, [theirs[name].value for name in names], rtol=1e-4)
    assert_allclose(fit.derived(lambda area: area.sum()), [theirs["total"].value, theirs["total"].stderr], rtol=0.01)


@pytest.mark.slow
def test_plate(example):
    fits, theirs = example("plate").fits, lmfit_version("plate").found
    assert_allclose(fits.conf_int(method="profile")[:, 2], np.array(list(theirs.values()))[:, ::2], rtol=2e-3)


@pytest.mark.slow
def test_kinetics(example):
    ours, theirs = example("kinetics"), lmfit_version("kinetics")
    assert_allclose(ours.fit["energy"], theirs.fit.params["energy"].value, rtol=1e-5)
    assert_allclose(jl.compare(ours.fit, ours.apart).pvalue, theirs.pvalue, rtol=1e-4)
