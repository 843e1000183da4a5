"""The lasso, against scikit-learn's coordinate descent."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lite as jl
from bench.timing import OURS, Row, race


def half_mean_square(w: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((x @ w - y) ** 2) / 2


def race_lasso(rows: int, columns: int, share: float, correlation: float) -> Row:
    """The weight is this `share` of the least that makes every coefficient zero."""
    from sklearn.linear_model import Lasso

    rng = np.random.default_rng(0)
    x = (1 - correlation) ** 0.5 * rng.normal(size=(rows, columns)) + correlation**0.5 * rng.normal(size=(rows, 1))
    y = x[:, :10] @ (2 * rng.normal(size=10)) + rng.normal(size=rows) / 2
    weight, by_columns, data = share * np.abs(x.T @ y).max() / rows, np.asfortranarray(x), jax.device_put((x, y))

    def peer(tol: float) -> Any:
        return Lasso(weight, fit_intercept=False, tol=tol, max_iter=10**6).fit(by_columns, y).coef_

    def check(name: str, answer: Any) -> None:
        np.testing.assert_allclose(answer, expected, atol=1e-5)
        np.testing.assert_array_equal(answer == 0, expected == 0)

    expected = peer(1e-12)
    calls = {
        OURS: lambda: np.asarray(jl.minimize(half_mean_square, np.zeros(columns), data, l1=weight).x),
        "scikit-learn": lambda: peer(1e-8),
    }
    job = f"Lasso, {rows:,} rows by {columns:,}, correlation {correlation}"
    return Row(job, race(calls, check), f"{np.count_nonzero(expected)} are not zero")


def lasso() -> Iterator[Row]:
    yield race_lasso(100, 20, 0.1, 0)
    yield race_lasso(100, 500, 0.05, 0)
    yield race_lasso(100, 500, 0.01, 0.9)
    yield race_lasso(500, 5000, 0.05, 0)
