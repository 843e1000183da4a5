"""`examples/kinetics.py`, with lmfit."""

import lmfit
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats


def decay(x, height, rate, energy):
    return height * np.exp(-x.time * rate * np.exp(energy / 8.314e-3 * (1 / 300 - 1 / x.kelvin)))


runs = pd.DataFrame([(k, t) for k in (290, 300, 310, 320) for t in np.linspace(0, 60, 25)], columns=["kelvin", "time"])
runs["signal"] = np.random.default_rng(0).normal(decay(runs, 1 + runs.kelvin / 999, 0.03, 50), 0.02)


def residuals(p):
    height, rate = (runs.kelvin.map(lambda k, name=name: p.get(f"{name}{k}", p["rate"]).value) for name in "hr")
    return decay(runs, height, rate, p["energy"].value) - runs.signal


fit = lmfit.minimize(residuals, lmfit.create_params(rate=0.02, energy=40, **{f"h{k}": 1 for k in runs.kelvin}))
params = lmfit.create_params(rate={"value": 0, "vary": False}, energy={"value": 40, "vary": False})
params.add_many(*((f"{name}{k}", start) for k in runs.kelvin.unique() for name, start in (("h", 1), ("r", 0.03))))
apart = lmfit.minimize(residuals, params)
pvalue = stats.f.sf((fit.chisqr / apart.chisqr - 1) * apart.nfree / 2, 2, apart.nfree)
print(lmfit.fit_report(fit), f"p-value against a rate for each run: {pvalue:.3f}", sep="\n")
plt.plot(runs.time, runs.signal, ".", runs.time, runs.signal + fit.residual, "_")
plt.savefig("kinetics.png")
