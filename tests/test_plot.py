import io
import pickle
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse

import jaxopt_lite as jl
from tests.cases import bowl, line

pytestmark = pytest.mark.usefixtures("scratch")

X, Y = np.array([0.0, 1, 2, 3]), np.array([1.0, 3, 2, 6])
STEPS = np.array([[4.0, 4], [5, 3], [4, 2]])
AWKWARD = ["$a_1$", "_x", "<b>", r"\$ and $\frac{$"]


def run(x=STEPS, cost=(0, -7, -8), nit=2):
    """A result made by hand, which compiles nothing."""
    last = jax.tree.map(lambda rows: rows[nit], x)
    return jl.Result(last, 0, 0, np.int32(0), np.int32(nit), 0, jl.History(x, np.array(cost, float)))


@pytest.fixture(scope="module")
def fit():
    return jl.curve_fit(line, X, Y, history=True)


def texts(ax):
    """What the picture shows as plain text. A formula would come out in pieces."""
    with plt.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.StringIO(), format="svg")
    return {node.text for node in ElementTree.fromstring(svg.getvalue()).findall(".//{*}text")}


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_a_path_lies_over_the_contours_of_the_cost():
    ax = plt.subplot()
    assert jl.plot.path(lambda p, k: k * bowl(p), run(), args=(2,), ax=ax) is ax
    assert_array_equal(ax.lines[0].get_xydata(), STEPS)
    contours = ax.collections[0]
    assert_allclose(2 * bowl(contours.get_paths()[8].vertices.T), contours.levels[8], atol=0.01)


def test_residuals_of_a_pytree_give_half_their_sum_of_squares():
    ax = jl.plot.path(lambda p: (p["a"] - 4, 2 * p["b"] - 4), run({"a": STEPS[:, 0], "b": STEPS[:, 1]}))
    contours = ax.collections[0]
    a, b = contours.get_paths()[8].vertices.T
    assert_allclose(((a - 4) ** 2 + (2 * b - 4) ** 2) / 2, contours.levels[8], atol=0.01)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("a", "b")


def test_the_path_of_a_fit_names_its_parameters(fit):
    ax = jl.plot.path(lambda p: line(X, *p) - Y, fit)
    assert_allclose(ax.lines[0].get_xydata()[[0, -1]], [[1, 1], [0.9, 1.4]])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("a", "b")


def drawn(ax, kind):
    return [each.get_paths()[0] for each in ax.collections if each.get_gid() == kind]


def assert_shaded(ax, is_infeasible):
    """At points that are over a cell of the grid away from each border in these tests."""
    points = np.array([(a, b) for a in (3.8, 4.1, 4.6, 5.1) for b in (1.7, 2.3, 3.1, 4.3)])
    shaded = np.any([shade.contains_points(points) for shade in drawn(ax, "infeasible")], axis=0)
    assert_array_equal(shaded, is_infeasible(*points.T))


@pytest.mark.parametrize(
    "constraints",
    [
        jl.Constraint(lambda p, k: k * p.sum(), 12.4, 16, args=(2,)),
        {"low": {"type": "ineq", "fun": lambda p: p.sum() - 6.2}, "high": jl.Constraint(jnp.sum, upper=8)},
        [optimize.LinearConstraint(sparse.csr_array([[1, 1], [1, 0]]), [6.2, 0], [8, np.inf])],
        optimize.NonlinearConstraint(lambda p: float(p[0]) + float(p[1]), 6.2, 8),
    ],
)
def test_a_path_shades_what_is_infeasible(constraints):
    ax = jl.plot.path(bowl, run(), constraints=constraints)
    assert_shaded(ax, lambda a, b: (a + b < 6.2) | (a + b > 8))
    assert not drawn(ax, "equation")


def test_an_equation_is_a_line_and_nan_is_infeasible():
    def values(p):
        return {"circle": p["a"] ** 2 + p["b"] ** 2, "far": p["a"], "root": jnp.sqrt(p["b"] - 2)}

    constraint = jl.Constraint(values, {"circle": 30, "far": 9, "root": 0}, {"circle": 30, "far": 9, "root": np.inf})
    ax = jl.plot.path(lambda p: p["a"], run({"a": STEPS[:, 0], "b": STEPS[:, 1]}), constraints=constraint)
    (circle,) = drawn(ax, "equation")
    assert_allclose(np.sum(circle.vertices**2, axis=1), 30, atol=0.01)
    assert_shaded(ax, lambda a, b: b < 2)


def test_a_surface_carries_the_path_without_the_padding_of_jit():
    padded = run(np.vstack([STEPS, [np.nan] * 2]), (0, -7, -8, np.nan))
    assert_array_equal(jl.plot.surface(bowl, padded).lines[0].get_data_3d(), [*STEPS.T, [0, -7, -8]])
    cut = jl.plot.surface(bowl, run(), limits=[(3, 4.5), (1, 5)])
    assert_array_equal(cut.lines[0].get_data_3d()[2], [0, np.nan, -8])


def test_a_run_that_never_moved_gets_a_range():
    ax = jl.plot.path(bowl, run(0 * STEPS, nit=0))
    assert ax.get_xlim() == ax.get_ylim() == (-0.25, 0.25)


def test_convergence_is_logarithmic_unless_the_cost_is_negative():
    assert jl.plot.convergence(run()).get_yscale() == "linear"
    ax = jl.plot.convergence([run(), run(nit=1)], minimum=-8)
    assert (ax.get_yscale(), legend(ax)) == ("log", ["run 1", "run 2"])
    assert [list(curve.get_ydata()) for curve in ax.lines] == [[8, 1, 0], [8, 1]]


def test_labels_and_names_stay_literal(fit):
    named = run({AWKWARD[0] + "!": STEPS[:, 0], "_y": STEPS[:, 1]})
    ax = jl.plot.path(lambda p: sum(p.values()), dict.fromkeys(AWKWARD, named))
    assert texts(ax) >= {*AWKWARD, "$a_1$!", "_y"}
    assert texts(jl.plot.fit(fit, pd.Series(X, name=AWKWARD[0]), pd.Series(Y, name=AWKWARD[3]))) >= {*AWKWARD[::3]}


@pytest.mark.parametrize("sigma", [0.5, [0.5] * 4, np.eye(4) / 4])
def test_a_fit_shows_data_bars_curve_band_and_residuals(fit, sigma):
    ax = jl.plot.fit(fit, X, Y, sigma)
    points, _, (bars,) = ax.containers[0]
    assert_array_equal(points.get_xydata().T, [X, Y])
    assert_allclose(bars.get_segments()[1], [[1, 2.5], [1, 3.5]])
    x, y = ax.lines[-1].get_data()
    assert len(x) >= 500
    assert_allclose(y, 0.9 + 1.4 * x)
    band = ax.collections[-1].get_paths()[0].vertices
    assert_allclose(np.unique(band[band[:, 0] == 0, 1]), 0.9 + np.array([-1, 1]) * 4.30265273 * 1.47**0.5)
    assert_allclose(ax.child_axes[0].containers[0][0].get_ydata(), [0.1, 0.7, -1.7, 0.9])


def test_a_second_fit_shares_the_panel_in_another_colour(fit):
    ax = jl.plot.fit(fit, X, Y + 1, ax=jl.plot.fit(fit, X, Y, ax=plt.subplot()))
    (below,) = ax.child_axes
    ax.figure.tight_layout()
    ax.figure.draw_without_rendering()
    assert 0 < below.get_position().y0 < below.get_position().y1 < ax.get_position().y0
    assert len({points.get_color() for points, *_ in below.containers}) == 2


def test_a_second_picture_adds_to_the_legend(fit):
    ax = plt.subplot()
    ax.axhline(label="limit")
    jl.plot.fit(fit, X, Y + 1, level=0.5, ax=jl.plot.fit(fit, X, Y, ax=ax))
    assert legend(ax) == ["limit", "data", "fit", "95 % confidence", "data", "fit", "50 % confidence"]
    ax = jl.plot.convergence({"b": run()}, ax=jl.plot.convergence({"_a": run()}))
    assert legend(ax) == ["_a", "b"]
    assert len({curve.get_color() for curve in ax.lines}) == 2


def test_labelled_fits_have_one_entry_and_one_colour_each(fit):
    ax = None
    for label in AWKWARD:
        ax = jl.plot.fit(fit, label=label, ax=ax)
    assert texts(ax) >= set(AWKWARD)
    colours = [handle.get_color() for handle in ax.get_legend().legend_handles]
    assert colours == [points.get_color() for points, *_ in ax.containers]
    assert len(set(colours)) == len(AWKWARD)


def grouped(fits):
    return SimpleNamespace(groups=tuple(fits), loc=fits)


def test_groups_share_the_axes_and_a_failed_one_shows_only_its_points(fit):
    with pytest.warns(jl.ConvergenceWarning):
        failed = jl.curve_fit(line, X, Y + 1, maxiter=0)
    fits = grouped({"_b": fit, 7: failed, "$a$": fit})
    ax = jl.plot.fit(fits)
    assert texts(ax) >= {"_b", "7 (failed)", "$a$"}
    assert_array_equal([points.get_ydata() for points, *_ in ax.containers], [Y, Y + 1, Y])
    assert len({points.get_color() for points, *_ in ax.containers}) == 3
    assert sum(curve.get_linestyle() == "-" for curve in ax.lines) == 2
    assert legend(jl.plot.fit(fits, groups=[7, "_b"], label="day 2")) == ["day 2, 7 (failed)", "day 2, _b"]


def test_twelve_groups_have_twelve_colours(fit):
    ax = jl.plot.fit(grouped(dict.fromkeys(range(13), fit)), groups=np.arange(12))
    assert len({handle.get_color() for handle in ax.get_legend().legend_handles}) == 12


def test_doses_on_a_logarithmic_axis_that_was_set_first():
    doses, ax = np.geomspace(1e-10, 1e-4, 7), plt.subplot(xscale="log")
    response = doses / (doses + 1e-8)
    jl.plot.fit(jl.curve_fit(lambda x, half: x / (x + 10**half), doses, response, [-7]), doses, response, ax=ax)
    between = np.geomspace(1e-10, 1e-4, 1000)
    x, y = ax.lines[-1].get_data()
    assert_allclose(np.interp(np.log(between), np.log(x), y), between / (between + 1e-8), atol=1e-4)


@pytest.mark.parametrize("first", [1e-10, 0, -1e-10], ids=["doses", "with a control", "signed"])
def test_a_curve_is_smooth_on_a_logarithmic_axis(fit, first):
    ax = jl.plot.fit(fit, [first, 1e-10, 1e-7, 1e-4], Y)
    ax.set_xscale("log")
    for x in ax.lines[-1].get_xdata(), np.unique(ax.collections[-1].get_paths()[0].vertices[:, 0]):
        assert (x[0], x[-1]) == (first, 1e-4)
        assert np.diff(np.log10(x[x > 0])).max() < 6 / 400
        assert np.diff(x).max() < 1e-4 / 400


def test_missing_points_are_left_out(fit):
    y = np.ma.array([1, 3, 2, 6], mask=[0, 1, 0, 0])
    ax = jl.plot.fit(fit, [np.nan, 1, 2, 3], y, [1, 1, np.inf, 1])
    assert_array_equal(np.isfinite(ax.lines[0].get_xydata()).all(axis=1), [0, 0, 0, 1])
    assert_array_equal(ax.lines[-1].get_xdata()[[0, -1]], [1, 3])


def test_a_failed_fit_says_so_and_has_no_band():
    with pytest.warns(jl.ConvergenceWarning):
        failed = jl.curve_fit(line, X, Y, maxiter=0)
    assert legend(jl.plot.fit(failed, X, Y)) == ["data", "fit (failed)"]


@pytest.mark.parametrize("model", [lambda x, a, b: a + b * jnp.cumsum(x), lambda x, a, b: a * Y + b * x])
def test_a_model_that_is_not_pointwise_is_drawn_at_the_data(model):
    other = jl.curve_fit(model, X, model(X, 0.9, 1.4))
    assert_allclose(jl.plot.fit(other, X, Y).lines[-1].get_data(), [X, model(X, 0.9, 1.4)], atol=1e-12)


def test_complex_data_shows_both_parts():
    z = Y + 1j * X
    ax = jl.plot.fit(jl.curve_fit(lambda x, a, b: a + 1j * b * x, X, z), X, z)
    assert_allclose([points.get_ydata() for points, *_ in ax.child_axes[0].containers], [Y - 3, 0 * X], atol=1e-9)
    assert {"fit, real", "fit, imaginary"} < set(legend(ax))


def test_several_predictors_show_measured_against_predicted():
    table = {"u": X, "v": X**2}
    ax = jl.plot.fit(jl.linear_regression(table, Y), table, Y)
    assert_allclose(ax.lines[0].get_data(), [np.polyval(np.polyfit(X, Y, 2), X), Y])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("predicted", "measured")


def test_large_data_has_no_bars_and_a_curve_of_bounded_length(fit):
    x = np.linspace(0, 3, 200_000)
    ax = jl.plot.fit(fit, x, x, sigma=1)
    assert not ax.containers[0].has_yerr
    assert len(ax.lines[0].get_xdata()) == len(x)
    assert len(ax.lines[-1].get_xdata()) < 5000


@pytest.mark.parametrize("view", [{}, {"xscale": "log", "xlim": (1e-7, 4)}, {"xlim": (0.9999, 1.0001)}])
def test_a_crowd_is_thinned_but_every_outlier_shows(fit, view, monkeypatch):
    x = np.sort(np.r_[(outliers := [1e-6, 1e-5, 1, 1.00005, 2.9]), np.linspace(0.01, 3, 200_000)])
    y = np.where(lone := np.isin(x, outliers), 20, 0.9 + 1.4 * x)
    ax = pickle.loads(pickle.dumps(jl.plot.fit(fit, x, y)))
    ax.set(**view)
    ax.get_legend().set(loc="upper right")
    ax.get_legend().get_frame().set_alpha(1)
    drawn, draw = [], plt.Line2D.draw

    def spy(line, renderer):
        drawn.append(np.size(line.get_markevery()))
        draw(line, renderer)

    monkeypatch.setattr(plt.Line2D, "draw", spy)
    (canvas := FigureCanvasAgg(ax.figure)).draw()
    assert 1 < max(drawn) < 5000
    image, (low, high) = np.asarray(canvas.buffer_rgba(), int)[::-1], ax.get_xlim()
    seen = lone & (low < x) & (x < high)
    for panel, heights in (ax, y), (ax.child_axes[0], y - 0.9 - 1.4 * x):
        columns, rows = panel.transData.transform(np.c_[x, heights][seen]).round().astype(int).T
        red, _, blue, _ = image[rows, columns].T
        assert (blue - red > 40).all()


def test_the_legend_avoids_a_crowd(fit):
    x = np.linspace(0, 3, 100_000)
    ax = jl.plot.fit(fit, x, 0.9 + 1.4 * x)
    ax.figure.draw_without_rendering()
    assert not ax.get_legend().get_window_extent().count_contains(ax.transData.transform(ax.lines[0].get_xydata()))


def test_bad_input_is_named(fit):
    many = grouped(dict.fromkeys(range(2000), fit))
    fits = jax.tree.map(lambda leaf: np.stack([leaf] * 2), fit)
    calls = {
        "The run 'a' has no history": lambda: jl.plot.convergence({"a": replace(run(), history=None)}),
        "runs holds nothing": lambda: jl.plot.convergence([]),
        "runs holds History": lambda: jl.plot.convergence({"a": run().history}),
        "The run is a batch": lambda: jl.plot.convergence(fits),
        "needs 2 parameters, but a run has 3": lambda: jl.plot.path(bowl, run(np.eye(3))),
        r"limits is \[0.0, 1.0\]": lambda: jl.plot.path(bowl, run(), limits=(0, 1)),
        "NaN or infinite throughout": lambda: jl.plot.path(lambda p: jnp.log(-p[0]), run()),
        'projection="3d"': lambda: jl.plot.surface(bowl, run(), ax=plt.subplot()),
        "fit is a batch": lambda: jl.plot.fit(fits, X, Y),
        r"2,000 groups to draw, .* 1 to 12 .* groups=\[0, 1\]": lambda: jl.plot.fit(many),
        "are 0 groups": lambda: jl.plot.fit(many, groups=[]),
        "groups holds 'a', which is not": lambda: jl.plot.fit(many, groups=[1, "a"]),
        "Give a list of labels": lambda: jl.plot.fit(many, groups="C07"),
        "shows its own data": lambda: jl.plot.fit(many, X, Y),
        "the fit has none": lambda: jl.plot.fit(fit, groups=[1]),
        "x has no finite value": lambda: jl.plot.fit(fit, X + np.inf, Y),
        "fit is Result": lambda: jl.plot.fit(run(), X, Y),
        r"y has shape \(3,\)": lambda: jl.plot.fit(fit, X, Y[:3]),
        r"sigma has shape \(2,\)": lambda: jl.plot.fit(fit, X, Y, [1, 1]),
        "sigma is negative at row 1": lambda: jl.plot.fit(fit, X, Y, [1, -1, 1, 1]),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
