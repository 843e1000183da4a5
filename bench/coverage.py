"""How often the 95 % intervals of robust fits hold the truth: `python -m bench.coverage [seed]`.

The constants in `fitting/sandwich.py` were tuned on other designs and seeds than these.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lite as jl

LOSSES = "huber", "soft_l1", "cauchy", "arctan"
EXPERIMENTS = 3000


def line(x: Any, a: Any, b: Any) -> Any:
    return a + b * x


def saturation(x: Any, top: Any, half: Any) -> Any:
    return top * x / (half + x)


def peak(x: Any, height: Any, centre: Any, width: Any) -> Any:
    return height * jnp.exp(-(((x - centre) / width) ** 2) / 2)


@functools.partial(jax.jit, static_argnums=(0, 1))
def experiments(f: Callable[..., Any], loss: str, x: Any, curves: Any, start: Any, f_scale: Any) -> jl.Fit:
    return jax.vmap(lambda y: jl.curve_fit(f, x, y, start, loss=loss, f_scale=f_scale))(curves)


def main(seed: int) -> None:
    rng = np.random.default_rng(seed)
    even, skewed = np.linspace(-1, 1, 40), -np.log(np.linspace(1, 0, 41)[:-1] - 1 / 80)
    doses, grid = np.geomspace(0.1, 20, 10), np.linspace(-4, 4, 120)
    # The model, its points and truth, the deviation of the noise, the share of outliers, and f_scale.
    designs: dict[str, Any] = {
        "Line, 40 points, noise 0.02 + 0.5x⁴": (line, even, [1, 2], 0.02 + 0.5 * even**4, 0, 1),
        "The same with `f_scale=0.1`": (line, even, [1, 2], 0.02 + 0.5 * even**4, 0, 0.1),
        "15 % outliers, 8 times as wide": (line, even, [1, 2], 1, 0.15, 1.5),
        "Noise 3 times `f_scale`": (line, even, [1, 2], 1, 0, 1 / 3),
        "Skewed x, noise growing with it to 3 times `f_scale`": (line, skewed, [1, 2], 0.3 + skewed, 0, 1.5),
        "Saturation, 10 points": (saturation, doses, [10, 2], 0.2, 0, 0.3),
        "The same with noise of 3 %": (saturation, doses, [10, 2], 0.03 * saturation(doses, 10, 2), 0, 0.3),
        "Peak, 120 points, noise as for counts": (peak, grid, [50, 0, 1], (0.2 + peak(grid, 50, 0, 1)) ** 0.5, 0, 5),
    }
    print("| Data |", " | ".join(LOSSES), "| New measurements |\n|" + "---|" * 6)
    for name, (f, x, truth, deviation, outliers, f_scale) in designs.items():
        shape, cells, predicted = (2, EXPERIMENTS, len(x)), [], []
        curves, again = rng.normal(f(x, *truth), deviation * np.where(rng.uniform(size=shape) < outliers, 8, 1))
        for loss in LOSSES:
            fits = experiments(f, loss, x, curves, np.array(truth, float), float(f_scale))
            lower, upper = np.moveaxis(np.asarray(fits.conf_int()), -1, 0)
            shares = 100 * np.mean((lower <= truth) & (truth <= upper), axis=0)  # a failed fit counts as a miss
            cells.append(f"{shares.min():.0f}–{shares.max():.0f}")
            _, lower, upper = fits.predict(x, "prediction")
            predicted.append(100 * np.mean((lower <= again) & (again <= upper)))
        print(f"| {name} |", " | ".join(cells), f"| {min(predicted):.0f}–{max(predicted):.0f} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 0)
