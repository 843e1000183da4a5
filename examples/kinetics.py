"""Runs at four temperatures that share one Arrhenius law, and a test of that law. Draws kinetics.png."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxopt_lite as jl


def decay(x: pd.DataFrame, height: float, rate: float, energy: float) -> Any:
    return height * jnp.exp(-x.time * rate * jnp.exp(energy / 8.314e-3 * (1 / 300 - 1 / x.kelvin)))


runs = pd.DataFrame([(k, t) for k in (290, 300, 310, 320) for t in np.linspace(0, 60, 25)], columns=["kelvin", "time"])
runs["signal"] = np.random.default_rng(0).normal(
    decay(runs.to_records(), 1 + runs.kelvin.to_numpy() / 999, 0.03, 50), 0.02
)

start = {"height": 1, "rate": 0.02, "energy": 40}
fit = jl.curve_fit(decay, runs, runs.signal, start, by=runs.kelvin, shared=["rate", "energy"])
apart = jl.curve_fit(decay, runs, runs.signal, fit, by=runs.kelvin, fixed=["energy"])
print(fit, f"p-value against a rate for each run: {jl.compare(fit, apart).pvalue:.3f}", sep="\n")
jl.plot.fit(fit).figure.savefig("kinetics.png")
