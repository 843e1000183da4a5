"""How often 95 % intervals hold the truth, at low counts and near bounds: `python -m bench.intervals [seed]`.

The search for the ends was tuned on the first four designs, with other seeds.
"""

import sys
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxopt_lite as jl

EXPERIMENTS = 4000


def decay(t: Any, height: Any, tau: Any, background: Any) -> Any:
    return height * jnp.exp(-t / tau) + background


def line(x: Any, a: Any, b: Any) -> Any:
    return a + b * x


def peak(x: Any, height: Any, background: Any) -> Any:
    return height * jnp.exp(-(x**2) / 2) + background


def bell(x: Any, height: Any, centre: Any, width: Any) -> Any:
    return height * jnp.exp(-(((x - centre) / width) ** 2) / 2)


_T, _X, _GRID = np.linspace(0, 10, 50), np.linspace(0, 1, 12), np.linspace(-5, 5, 40)
# The model, its points and truth, the deviation of the noise or None for counts, and the bounds.
DESIGNS: dict[str, Any] = {
    "Decay with a peak of 2 counts": (decay, _T, [2, 2, 0.1], None, None),
    "Line whose intercept lies on its bound": (line, _X, [0, 1], 0.1, {"a": (0, None)}),
    "The same, one error inside": (line, _X, [0.055, 1], 0.1, {"a": (0, None)}),
    "The decay, with all parameters positive": (decay, _T, [2, 2, 0.1], None, (0, np.inf)),
    "Bell with a peak of 3 counts": (bell, _GRID, [3, 0.3, 1], None, None),
    "No signal on 3 counts a bin, with a height of at least 0": (peak, _GRID, [0, 3], None, (0, np.inf)),
    "Decay in noise, with a background near its bound": (decay, _T, [10, 2, 0.05], 0.5, (0, np.inf)),
}


def coverage(name: str, seed: int) -> dict[str, np.ndarray]:
    """In per cent, for each parameter. A fit that fails, or an end that is NaN, counts as a miss."""
    f, x, truth, deviation, bounds = DESIGNS[name]
    rng, mean = np.random.default_rng(seed), np.broadcast_to(f(x, *truth), (EXPERIMENTS, len(x)))
    y = rng.poisson(mean) if deviation is None else rng.normal(mean, deviation)
    options = {"bounds": bounds, "noise": "gaussian" if deviation else "poisson"}
    with warnings.catch_warnings(action="ignore", category=jl.ConvergenceWarning):
        fits = jl.curve_fit(f, np.tile(x, len(y)), y.ravel(), truth, by=np.arange(len(y)).repeat(len(x)), **options)
        ends = {method: np.asarray(fits.conf_int(method=method)) for method in ("wald", "auto")}
        ends["batch"] = np.asarray(jl.batch(lambda y: jl.curve_fit(f, x, y, truth, **options), y).conf_int())
    return {method: 100 * np.mean((e[..., 0] <= truth) & (truth <= e[..., 1]), axis=0) for method, e in ends.items()}


if __name__ == "__main__":
    print('| Data | `"wald"` | The default | The default, after `jl.batch` |\n|---|---|---|---|')
    for design in DESIGNS:
        found = coverage(design, int(sys.argv[1]) if len(sys.argv) > 1 else 0).values()
        print(f"| {design} |", " | ".join(f"{min(s):.1f}–{max(s):.1f}" for s in found), "|", flush=True)
