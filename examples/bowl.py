"""Minimise x² + 2y² − 4x − 2xy from (4, 4): ten thousand small steps downhill, or one of Newton's."""

import jax
import matplotlib.pyplot as plt

import jaxopt_lite as jl


def bowl(point: jax.Array) -> jax.Array:
    x, y = point
    return x**2 + 2 * y**2 - 4 * x - 2 * x * y


runs = {
    "fixed step": jl.minimize(bowl, [4, 4], method=jl.GradientDescent(0.001), maxiter=10_000, tol=0, history=True),
    "Newton": jl.minimize(bowl, [4, 4], method="newton", history=True),
}
for name, result in runs.items():
    print(f"{name:12} {result.nit:6} steps to {result.x.round(5)}, where f = {result.fun:.7f}")

figure = plt.figure(figsize=(10, 4.2), layout="constrained")
limits = (2.5, 6), (1, 4.5)
jl.plot.surface(bowl, runs["fixed step"], limits=limits, ax=figure.add_subplot(1, 2, 1, projection="3d"))
jl.plot.path(bowl, runs, limits=limits, ax=figure.add_subplot(1, 2, 2))
figure.savefig("bowl.png")
