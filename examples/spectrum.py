"""A spin-orbit doublet: two Voigt peaks of one shape, whose areas and distance are tied. Draws spectrum.png."""

from typing import Any

import numpy as np

import jaxopt_lite as jl


def doublet(energy: np.ndarray, area: np.ndarray, centre: np.ndarray, sigma: float, gamma: float, base: float) -> Any:
    return jl.shapes.voigt(energy[:, None], area, centre, sigma, gamma).sum(axis=1) + base


energy = np.linspace(97, 103, 240)
counts = np.random.default_rng(0).poisson(doublet(energy, np.array([900, 450]), np.array([99.4, 100]), 0.15, 0.05, 40))

ties = {"area[1]": lambda area: area[0] / 2, "centre[1]": lambda centre: centre[0] + 0.6}
start = {"area": [800, 400], "centre": [99.3, 99.9], "sigma": 0.2, "gamma": 0.1}
fit = jl.curve_fit(doublet, energy, counts, start, fixed=ties, noise="poisson")
print(fit)
print("total area: {:.1f} ± {:.1f}".format(*fit.derived(lambda area: area.sum())))
jl.plot.fit(fit).figure.savefig("spectrum.png")
