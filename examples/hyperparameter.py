"""Tune a ridge penalty by descending the validation error, whose gradient passes through the fit."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lite as jl

rng = np.random.default_rng(0)
X = rng.normal(size=(230, 20))
y = rng.normal(X @ rng.normal(0, 0.5, 20), 1.5)
train, held_out = slice(30), slice(30, None)


def validation_error(log_penalty: jax.Array) -> jax.Array:
    def residuals(w: jax.Array) -> tuple[jax.Array, jax.Array]:
        return X[train] @ w - y[train], jnp.exp(log_penalty / 2) * w

    w = jl.least_squares(residuals, np.zeros(20)).x
    return jnp.mean((X[held_out] @ w - y[held_out]) ** 2)


error_and_slope = jax.jit(jax.value_and_grad(validation_error))
log_penalty = 0.0
for step in range(25):
    error, slope = error_and_slope(log_penalty)
    if step % 4 == 0:
        print(f"step {step:2}: penalty {np.exp(log_penalty):7.4f}, validation error {error:.5f}")
    log_penalty -= 2 * float(slope)
