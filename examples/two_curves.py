"""Find where a parabola crosses an ellipse."""

import jax
import numpy as np

import jaxopt_lite as jl


def curves(point: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, y = point
    return x**2 - 2 * x - y + 0.5, x**2 + 4 * y**2 - 4


result = jl.root(curves, [2, 0.5], history=True)
for step, (x, y) in enumerate(result.history.x):
    print(f"step {step}: x = {x:.9f}, y = {y:.9f}")
print(result.message)

ax = jl.plot.path(curves, {"Newton": result}, limits=[(1.5, 2.3), (-0.1, 0.8)])
x = np.linspace(1.5, 2, 200)
ax.plot(x, np.sqrt(1 - x**2 / 4), "k--", x, -np.sqrt(1 - x**2 / 4), "k--", linewidth=1)
x = np.linspace(1.5, 2.3, 200)
ax.plot(x, x**2 - 2 * x + 0.5, "k--", linewidth=1)
ax.set(xlabel="x", ylabel="y", title="The two curves, over the sum of squares")
ax.figure.savefig("two_curves.png")
