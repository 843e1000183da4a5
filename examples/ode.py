"""Fit the rates of a differential equation: a dose passes from the gut into the blood, and is cleared from there.

It needs diffrax.
"""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lite as jl

hours = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 10, 12])
exact = 10 * 1.2 / (1.2 - 0.25) * (np.exp(-0.25 * hours) - np.exp(-1.2 * hours))
measured = np.random.default_rng(0).normal(exact, 0.2)


def blood(t: jax.Array, uptake: jax.Array, clearance: jax.Array) -> jax.Array:
    def change(time: jax.Array, amounts: jax.Array, args: None) -> jax.Array:
        absorbed = uptake * amounts[0]
        return jnp.array([-absorbed, absorbed - clearance * amounts[1]])

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(change),
        diffrax.Tsit5(),
        t0=0,
        t1=t[-1],
        dt0=None,
        y0=jnp.array([10.0, 0.0]),
        saveat=diffrax.SaveAt(ts=t),
        stepsize_controller=diffrax.PIDController(rtol=1e-9, atol=1e-9),
    )
    return solution.ys[:, 1]


fit = jl.curve_fit(blood, hours, measured, p0=[1, 0.1], sigma=0.2, absolute_sigma=True)
print(fit.summary())

ax = jl.plot.fit(fit, hours, measured, sigma=0.2)
ax.set(xlabel="hours", ylabel="amount in the blood (mg)")
ax.figure.savefig("ode.png")
