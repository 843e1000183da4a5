"""Fit a decay to the photon counts in each bright pixel of an image stack."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxopt_lite as jl

t = np.linspace(0, 10, 32)
rows, columns = np.mgrid[-1:1:64j, -1:1:64j]
true_tau = 2 + columns
brightness = 300 * (rows**2 + columns**2 < 0.8)
stack = np.random.default_rng(0).poisson(brightness[..., None] * np.exp(-t / true_tau[..., None]) + 2)


def decay(t: jax.Array, height: jax.Array, tau: jax.Array, background: jax.Array) -> jax.Array:
    return height * jnp.exp(-t / tau) + background


def fit_pixel(counts: jax.Array) -> jl.Fit:
    return jl.curve_fit(decay, t, counts, [counts[0], 2, 1], bounds=(0, np.inf), noise="poisson")


bright = stack.sum(axis=-1) > 300
fits = jl.batch(fit_pixel, stack, ndim=2, where=bright)
print(fits.summary())
print(f"The map has shape {fits['tau'].shape}, and a typical error of {np.std((fits['tau'] - true_tau)[bright]):.2f}.")

figure, axes = plt.subplots(1, 2, figsize=(8, 3.3), layout="constrained")
for ax, title, values in zip(axes, ["lifetime", "its standard error"], [fits["tau"], fits.stderr[..., 1]], strict=True):
    figure.colorbar(ax.imshow(np.where(fits.success, values, np.nan)))
    ax.set(title=title, xticks=[], yticks=[])
figure.savefig("lifetime_map.png")
