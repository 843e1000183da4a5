"""A plate of dose-response curves, with a fit and a profile interval for each compound. Draws plate.png."""

import numpy as np
import pandas as pd

import jaxopt_lite as jl

rng, ec50 = np.random.default_rng(0), {"C01": 2e-8, "C02": 1e-7, "C03": 6e-7, "C04": 3e-6}
plate = pd.DataFrame([(c, dose) for c in ec50 for dose in np.geomspace(1e-9, 1e-4, 12)], columns=["compound", "dose"])
plate["signal"] = rng.normal(100 - 95 / (1 + plate.compound.map(ec50) / plate.dose), 3)
plate = plate.drop([5, 30])  # spoilt wells

fits = jl.curve_fit(jl.shapes.logistic4, plate.dose, plate.signal, by=plate.compound)
print(fits.to_frame(method="profile").xs("ec50", level="parameter")[["value", "lower", "upper"]])

ax = jl.plot.fit(fits)
ax.set(xscale="log", xlabel="dose", ylabel="signal")
ax.figure.savefig("plate.png")
