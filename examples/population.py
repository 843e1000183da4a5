"""Fit exponential growth to a population, in millions, counted once a decade."""

import jax
import jax.numpy as jnp

import jaxopt_lite as jl

decade = [1, 2, 3, 4, 5, 6, 7, 8]
population = [8.3, 11.0, 14.7, 19.7, 26.7, 35.2, 44.4, 55.9]


def growth(t: jax.Array, size: jax.Array, rate: jax.Array) -> jax.Array:
    return size * jnp.exp(rate * t)


fit = jl.curve_fit(growth, decade, population)
print(fit.summary())

ax = jl.plot.fit(fit, decade, population)
ax.set(xlabel="decade", ylabel="population (millions)")
ax.figure.savefig("population.png")
