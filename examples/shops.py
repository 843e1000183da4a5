"""Explain a shop's sales (营业额) by its floor area (面积) and its distance (距离) from the station.

python examples/shops.py [CSV]  # a UTF-8 file whose first line names these three columns
"""

import csv
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pandas as pd

import jaxopt_lite as jl

path = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("shops.csv")
try:
    shops = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig")
    shops = shops.rename(columns=str.strip).dropna(how="all")
    if missing := [name for name in ("面积", "距离", "营业额") if name not in shops]:
        raise ValueError(f"The first line must name the columns. It lacks {missing}, and has {list(shops)}.")
    predictors, sales = shops[["面积", "距离"]], shops["营业额"]
    fit = jl.linear_regression(predictors, sales)
except UnicodeError:
    sys.exit(f"{path} is not UTF-8. Save it as CSV UTF-8.")
except (OSError, TypeError, ValueError, csv.Error) as error:
    sys.exit(f"{path}: {error}")
print(fit.summary())
value, low, high = fit.predict({"面积": 10, "距离": 80}, interval="prediction")
print(f"\nA new shop of area 10 at distance 80: {value:.3f}, and from {low:.0f} to {high:.0f} with 95 % probability.")


def cost(p: jax.Array) -> jax.Array:
    return jnp.mean((p[0] + predictors.to_numpy() @ p[1:] - sales.to_numpy()) ** 2) / 2


# The distances are large, so the step must be tiny, and the other coefficients barely move.
descent = jl.minimize(cost, [0, 0, 0], method=jl.GradientDescent(5e-5), maxiter=10_000, tol=0)
print("10,000 fixed descent steps reach", descent.x.round(3), "and not", fit.params.round(3))

ax = jl.plot.fit(fit, predictors, sales)
ax.set(xlabel="predicted sales", ylabel="measured sales")  # matplotlib's default font has no Chinese
ax.figure.savefig("shops.png")
