"""`progress` and `callback` on the jobs that are many solves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxopt_lite as jl
from tests.cases import peak

SQUARES = np.arange(1.0, 300_001).reshape(3, -1)
WHERE = SQUARES % 10 != 0
X = np.linspace(-5, 5, 21)


@pytest.fixture(autouse=True)
def _one_core(monkeypatch):
    """Many cores would finish a whole batch before the first callback."""
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)


def square_roots(callback):
    return jl.batch(
        lambda c: jl.root(lambda x: x**2 - c, bracket=(0, 600)), SQUARES, ndim=2, where=WHERE, callback=callback
    )


def assert_partial(roots, pending):
    done = np.asarray(roots.success)
    assert 0 < done.sum() < WHERE.sum()
    assert_allclose(np.asarray(roots.x)[done], np.sqrt(SQUARES[done]), rtol=1e-7)
    assert_array_equal(np.asarray(roots.status)[~done], np.where(WHERE, pending, jl.Status.SKIPPED)[~done])


def test_a_callback_stops_a_batch_and_keeps_what_is_done():
    seen = []
    roots = square_roots(lambda roots: seen.append(roots) or True)
    assert len(seen) == 1
    assert_partial(seen[0], jl.Status.RUNNING)
    assert_partial(roots, jl.Status.STOPPED)
    assert np.isnan(np.asarray(roots.x)[~np.asarray(roots.success)]).all()


def test_a_callback_follows_a_batch_to_its_end():
    counts = []
    roots = square_roots(lambda roots: counts.append(int(np.sum(roots.success))))
    assert counts == sorted(counts)
    assert counts[0] < counts[-1] == WHERE.sum()
    assert_array_equal(roots.success, WHERE)


@pytest.mark.parametrize(("enough", "calls"), [(-1, 4), (1e-9, 2)])
def test_a_callback_gets_the_best_fit_after_each_start(enough, calls, capsys):
    seen, starts = [], [[1, 0, 1], [1, 200, 1], [1, 300, 1]]

    def watch(fit):
        seen.append(bool(fit.success))
        return fit.rss < enough

    fit = jl.curve_fit(peak, X, peak(X, 2, 0.5, 1), [1, 100, 0], starts=starts, callback=watch, progress=True)
    assert seen == [False, True, True, True][:calls]
    assert fit.status == jl.Status.CONVERGED
    assert_allclose(fit.params, [2, 0.5, 1])
    assert f" {calls}/4 " in capsys.readouterr().err.splitlines()[-1]


def test_a_solve_that_converges_fills_its_bar(capsys):
    fit = jl.curve_fit(peak, X, peak(X, 2, 0.5, 1), [1, 0, 1], progress=True)
    assert f" {fit.nit}/{fit.nit} " in capsys.readouterr().err.splitlines()[-1]
