"""A line through daily page views. The cost is a narrow valley, and fixed steps crawl along it."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxopt_lite as jl

VIEWS = """4554 3014 2171 1891 1593 1532 1416 1326 1297 1266 1248 1052 951 936 918 797 743 665 662 652 629 609 596 590
582 547 486 471 462 435 424 403 400 386 386 384 384 383 370 365 360 358 354 347 320 319 318 311 307 290"""
data = {"day": np.arange(1, 51), "views": np.array(VIEWS.split(), float)}


def loss(line: jax.Array, rows: dict[str, jax.Array]) -> jax.Array:
    return jnp.mean((line[0] + line[1] * rows["day"] - rows["views"]) ** 2) / 2


fixed, decaying = jl.GradientDescent(0.002), optax.sgd(optax.cosine_decay_schedule(0.0005, 100_000))
runs = {
    "full batch": jl.minimize(loss, [0, 0], (data,), method=fixed, maxiter=10_000, tol=0, history=True),
    "row by row": jl.minimize_stochastic(loss, [0, 0], data, method=decaying, batch_size=1, epochs=2000, history=True),
}
best = jl.minimize(loss, [0, 0], (data,))
for name, result in (runs | {"L-BFGS": best}).items():
    print(f"{name:10} a = {result.x[0]:.3f}, b = {result.x[1]:.5f}. {result.message}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
jl.plot.path(loss, runs, (data,), ax=left).set(xlabel="a", ylabel="b")
jl.plot.convergence(runs, ax=right).set(xlabel="passes over the data")
figure.savefig("page_views.png")
