"""Regression, and a bounded fit."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxopt_lite as jl
from bench.curves import SMALL, race_fits
from bench.timing import OURS, Row, race


def race_regression(rows: int, columns: int) -> Row:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    y = x @ rng.normal(size=columns) + 3 + rng.normal(size=rows)
    design = np.column_stack([np.ones(rows), x])
    expected = np.linalg.lstsq(design, y)[0]

    def ours() -> Any:
        return [np.asarray(array) for array in jl.linear_regression(x, y)]

    calls = {OURS: ours, "numpy.linalg.lstsq": lambda: np.linalg.lstsq(design, y)}
    seconds = race(calls, lambda name, answer: np.testing.assert_allclose(answer[0], expected, rtol=1e-10))
    return Row(f"Regression, {rows:,} rows by {columns}", seconds, "only ours includes the errors")


def regression() -> Iterator[Row]:
    yield race_regression(10**6, 20)


def bounded() -> Iterator[Row]:
    for name, case in SMALL.items():
        (x, y), p0 = case.data(100), np.array(case.start, float)
        # The first parameter's solution lies just outside, so its bound is active.
        edge = 0.8 * case.truth[0] + 0.2 * case.start[0]
        lower, upper = np.zeros(4), np.full(4, 20.0)
        (upper if edge < case.truth[0] else lower)[0] = edge
        data, box, model, numpy_model = (x, y, p0), (lower, upper), case.model(jnp), case.model(np)
        calls = {
            OURS: lambda: [np.asarray(a) for a in jl.curve_fit(model, *data, bounds=box)],  # noqa: B023
            "SciPy": lambda: scipy.optimize.curve_fit(numpy_model, *data, bounds=box),  # noqa: B023
        }
        yield Row(f"100 points with an active bound, {name}", race_fits(calls))
