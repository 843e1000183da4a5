"""`examples/plate.py`, with lmfit."""

import lmfit
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

rng, ec50 = np.random.default_rng(0), {"C01": 2e-8, "C02": 1e-7, "C03": 6e-7, "C04": 3e-6}
plate = pd.DataFrame([(c, dose) for c in ec50 for dose in np.geomspace(1e-9, 1e-4, 12)], columns=["compound", "dose"])
plate["signal"] = rng.normal(100 - 95 / (1 + plate.compound.map(ec50) / plate.dose), 3)
plate = plate.drop([5, 30])  # spoilt wells

model, found = lmfit.Model(lambda x, bottom, top, log, hill: bottom + (top - bottom) / (1 + (10**log / x) ** hill)), {}
for compound, rows in plate.groupby("compound"):
    fit = model.fit(rows.signal, x=rows.dose, bottom=100, top=0, log=-7, hill=1)
    found[compound] = [10**value for _, value in fit.conf_interval(p_names=["log"], sigmas=[0.95])["log"]]
    fit.plot_fit(numpoints=10_000)
print(pd.DataFrame(found, ["lower", "value", "upper"]).T)

plt.gca().set(xscale="log", xlabel="dose", ylabel="signal")
plt.savefig("plate.png")
