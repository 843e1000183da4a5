import jax
import numpy as np
import pytest

import jaxopt_lite as jl
from tests.cases import LINE_X, LINE_Y, bowl, line, line_residuals


def result(x, status=jl.Status.CONVERGED):
    status = np.asarray(status, np.int32)
    return jl.Result(x, *jax.device_put((status * 1.0, status + 0.5, status, status + 1200, status + 3)))


def test_a_failure_prints_its_point_and_what_to_try():
    lines = repr(result({"a": np.array([1.5, -2]), "b": np.float32(1e-9)}, jl.Status.STALLED)).splitlines()
    assert [line.split() for line in lines[1:4]] == [["a[0]", "1.5"], ["a[1]", "-2"], ["b", "9.9999997e-10"]]
    assert lines[5:] == ["cost: 3.5", "iterations: 1,203", "evaluations: 6", "status: STALLED", jl.Status(3).message]


def test_many_parameters_print_as_ranges():
    lines = repr(result([np.arange(1e4).reshape(100, 100)] * 25)).splitlines()
    assert lines[1].split() == ["0", "(100,", "100)", "0", "9999"]
    assert lines[21] == "5 more"


def test_a_batch_prints_the_range_of_its_successes_and_counts_the_rest():
    statuses = [jl.Status.CONVERGED, jl.Status.NO_ROOT, jl.Status.COMPLETED, jl.Status.SKIPPED]
    lines = repr(result(np.array([2, 99, 3, np.nan]), statuses)).splitlines()
    assert lines[1].split() == ["x", "(4,)", "2", "3"]
    assert lines[3:5] == ["2 of 3 solves succeeded.", f"1: {jl.Status.NO_ROOT.message}"]
    assert "0 of 1 solves" in repr(result(np.ones(1), statuses[1:2]))


def test_a_notebook_gets_a_table_with_literal_names():
    html = result({"<b>": np.float64(7)})._repr_html_()
    assert "<td>&lt;b&gt;</td><td>7</td>" in html


def test_a_result_without_numbers_still_prints():
    solved, seen = result(np.ones(2)), []
    jax.eval_shape(lambda traced: seen.append(repr(traced)), solved)
    shapes = jax.eval_shape(lambda: solved)
    for text in *seen, repr(shapes), repr(jax.tree.map(lambda _: None, solved)), repr(jax.tree.map(np.shape, solved)):
        assert text.startswith("Result(x=")
    assert shapes._repr_html_() is None


@pytest.mark.parametrize("jac", ["2-point", "3-point", "cs", None, False])
def test_scipys_names_for_derivatives_give_the_exact_ones(jac):
    for solve in (
        lambda **options: jl.minimize(bowl, [4, 4], **options).x,
        lambda **options: jl.least_squares(line_residuals, [1, 1], **options).x,
        lambda **options: jl.root(lambda x: x**2 - 2, 1, **options).x,
        lambda **options: jl.curve_fit(line, LINE_X, LINE_Y, **options).cov,
    ):
        np.testing.assert_array_equal(solve(jac=jac), solve())
