"""Fit the rates of a differential equation: a dose passes from the gut into the blood, and is cleared from there."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.ode import odeint

import jaxopt_lite as jl

hours = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 10, 12])
exact = 10 * 1.2 / (1.2 - 0.25) * (np.exp(-0.25 * hours) - np.exp(-1.2 * hours))
measured = np.random.default_rng(0).normal(exact, 0.2)


def blood(t: jax.Array, uptake: jax.Array, clearance: jax.Array) -> jax.Array:
    def change(amounts: jax.Array, _: jax.Array) -> jax.Array:
        absorbed = uptake * amounts[0]
        return jnp.array([-absorbed, absorbed - clearance * amounts[1]])

    # odeint starts at its first time, so the moment of the dose goes in front.
    return odeint(change, jnp.array([10.0, 0.0]), jnp.append(0, t))[1:, 1]


fit = jl.curve_fit(blood, hours, measured, p0=[1, 0.1], sigma=0.2, absolute_sigma=True)
print(fit.summary())

ax = jl.plot.fit(fit, hours, measured, sigma=0.2)
ax.set(xlabel="hours", ylabel="amount in the blood (mg)")
ax.figure.savefig("ode.png")
