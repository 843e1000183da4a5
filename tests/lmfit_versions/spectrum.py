"""`examples/spectrum.py`, with lmfit. It has no Poisson likelihood, so the residuals are those of the deviance."""

import matplotlib.pyplot as plt
import numpy as np
from lmfit import fit_report, minimize
from lmfit.models import ConstantModel, VoigtModel

model = VoigtModel(prefix="a_") + VoigtModel(prefix="b_") + ConstantModel()
params = model.make_params(a_amplitude=900, a_center=99.4, a_sigma=0.15, c=40)
params["a_gamma"].set(0.05, vary=True)
for name, tie in {"amplitude": "/ 2", "center": "+ 0.6", "sigma": "", "gamma": ""}.items():
    params[f"b_{name}"].set(expr=f"a_{name} {tie}")
params.add("total", expr="a_amplitude + b_amplitude")

energy = np.linspace(97, 103, 240)
counts = np.random.default_rng(0).poisson(model.eval(params, x=energy))


def residuals(params):
    mean = model.eval(params, x=energy)
    return np.sign(mean - counts) * np.sqrt(2 * (mean - counts + counts * np.log(counts / mean)))


fit = minimize(residuals, params, scale_covar=False)
print(fit_report(fit))
plt.plot(energy, counts, ".", energy, model.eval(fit.params, x=energy))
plt.savefig("spectrum.png")
