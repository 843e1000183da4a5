"""Train a small network with Adam, on a warm-up and a cosine decay, then polish it with L-BFGS."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxopt_lite as jl

Arrays = dict[str, jax.Array]

rng = np.random.default_rng(0)
x = rng.uniform(-3, 3, 256)
data = {"x": x, "y": np.sin(2 * x) * np.exp(-(x**2) / 8)}
start = {"slopes": rng.normal(size=16), "biases": rng.normal(size=16), "weights": np.zeros(16)}


def loss(net: Arrays, rows: Arrays) -> jax.Array:
    hidden = jnp.tanh(rows["x"][:, None] * net["slopes"] + net["biases"])
    return jnp.mean((hidden @ net["weights"] - rows["y"]) ** 2)


# 50 epochs of 8 batches make 400 steps.
schedule = optax.warmup_cosine_decay_schedule(0, peak_value=0.05, warmup_steps=40, decay_steps=400)
trained = jl.minimize_stochastic(loss, start, data, method=optax.adam(schedule), epochs=50, history=True)
# A network has no isolated minimum to converge to, so this run has a set length.
polished = jl.minimize(loss, trained.x, (data,), tol=0, maxiter=1000, history=True)
print(f"mean squared error: {trained.cost:.1e} after Adam, and {polished.cost:.1e} after L-BFGS")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), sharey=True, layout="constrained")
jl.plot.convergence(trained, ax=left).set(title="Adam", xlabel="epoch")
jl.plot.convergence(polished, ax=right).set(title="then L-BFGS", ylabel="")
figure.savefig("network.png")
