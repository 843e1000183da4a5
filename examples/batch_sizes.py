"""Full-batch, mini-batch and single-sample descent all approach the least-squares solution as the step decays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_lite as jl

X = np.array([[1, 1], [2, 1], [2, 2], [3, 4]])
y = np.array([5, 6.99, 12.02, 18])
EPOCHS = 10_000


def loss(w: jax.Array, rows: tuple[jax.Array, jax.Array]) -> jax.Array:
    X, y = rows
    return jnp.mean((X @ w - y) ** 2) / 2


def train(size: int) -> jl.Result:
    method = optax.sgd(optax.exponential_decay(0.02, EPOCHS * len(y) // size, decay_rate=0.03))
    return jl.minimize_stochastic(loss, [0, 0], (X, y), method=method, batch_size=size, epochs=EPOCHS, history=True)


runs = {f"batches of {size}": train(size) for size in (4, 2, 1)}
print("least squares:", np.linalg.lstsq(X, y)[0].round(4))
for name, result in runs.items():
    print(f"{name}: ", result.x.round(4))

ax = jl.plot.path(loss, runs, args=((X, y),), limits=[(2.25, 2.5), (2.7, 2.95)])
ax.set(xlabel="w[0]", ylabel="w[1]", title="Close to the solution")
ax.figure.savefig("batch_sizes.png")
