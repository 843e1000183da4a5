"""Print how time and memory grow with the rows, curves and epochs, and over many fits. Linux only."""

import resource
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_lite as jl
from bench.timing import duration, in_new_process, peak_memory, timed

CAP = 2 * 2**30
FITS = 10_000
Call = Callable[[], Any]


def decay(t: Any, height: Any, rate: Any) -> Any:
    return height * jnp.exp(-rate * t)


def _decays(*shape: int) -> tuple[np.ndarray, np.ndarray]:
    t = np.linspace(0, 4, shape[-1])
    return t, np.random.default_rng(0).normal(3 * np.exp(-2 * t), 0.01, shape)


def _table(rows: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).normal(size=(rows, 10))
    return x, x @ np.arange(10.0)


def curve_fit(rows: int) -> tuple[Call, Any]:
    t, y = _decays(rows)
    return lambda: jl.curve_fit(decay, t, y).params, [3, 2]


def linear_regression(rows: int) -> tuple[Call, Any]:
    x, y = _table(rows)
    return lambda: jl.linear_regression(x, y).params, [0, *range(10)]


def batch(curves: int) -> tuple[Call, Any]:
    t, y = _decays(curves, 64)
    return lambda: jl.batch(lambda y: jl.curve_fit(decay, t, y), y).params, [3, 2]


def minimize_stochastic(epochs: int) -> tuple[Call, Any]:
    def loss(w: jax.Array, rows: Any) -> jax.Array:
        return jnp.mean((rows[0] @ w - rows[1]) ** 2)

    data, method = _table(32_000), optax.sgd(0.01)
    return lambda: jl.minimize_stochastic(loss, np.zeros(10), data, method=method, epochs=epochs).x, range(10)


JOBS = [
    (curve_fit, "rows", 300_000),
    (linear_regression, "rows", 100_000),
    (batch, "curves", 10_000),
    (minimize_stochastic, "epochs", 20),
]


def _cap_memory() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    try:
        np.empty(CAP, np.uint8)
    except MemoryError:
        return
    raise RuntimeError("This system does not enforce RLIMIT_DATA, so the jobs would run without a memory cap.")


def _measure(job: Callable[[int], tuple[Call, Any]], size: int) -> tuple[float, int]:
    _cap_memory()
    call, truth = job(size)
    np.testing.assert_allclose(call() - np.array(truth), 0, atol=0.1)
    return statistics.median(timed(lambda: jax.block_until_ready(call())) for _ in range(3)), peak_memory()


def _many_fits() -> list[int]:
    """The peak memory once the caches are full, and after `FITS` more fits with a new lambda and new data each."""
    _cap_memory()
    (t, y), rng, peaks = _decays(100), np.random.default_rng(0), []
    for count in 500, FITS:
        for shift in rng.uniform(size=count).tolist():
            fit = jl.curve_fit(lambda t, height, rate: decay(t, height, rate) + shift, t, y + shift)  # noqa: B023
            np.testing.assert_allclose(np.asarray(fit.params), [3, 2], atol=0.1)
        peaks.append(peak_memory())
    return peaks


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"


if __name__ == "__main__":
    print(f"Each size runs in a new process, capped at {_mebibytes(CAP)}. Memory includes JAX and the data.\n")
    print("| Job | Size | Warm time | At ten times the size | Ratio | Peak memory | At ten times the size |")
    print("|---" * 7 + "|")
    for job, unit, size in JOBS:
        (usual, memory), (larger, more) = (in_new_process(_measure, job, n) for n in (size, 10 * size))
        cells = duration(usual), duration(larger), f"{larger / usual:.1f}", _mebibytes(memory), _mebibytes(more)
        print(f"| `{job.__name__}` | {size:,} {unit} | {' | '.join(cells)} |", flush=True)
    before, after = map(_mebibytes, in_new_process(_many_fits))
    print(f"\nPeak memory is {before} before {FITS:,} fits with new lambdas and new data, and {after} after them.")
