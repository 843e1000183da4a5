"""A sum of waves has many local minima. One start ends in one of them; many starts find the truth."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxopt_lite as jl


def waves(x: jax.Array, a: jax.Array, b: jax.Array, c: jax.Array, d: jax.Array) -> jax.Array:
    return a * jnp.sin(b * x) + c * jnp.cos(d * x)


x = np.random.default_rng(1).uniform(-10, 10, 100)
y = waves(x, *jnp.array([5, 1, 10, 2]))

one = jl.curve_fit(waves, x, y, p0=[1, 1, 8, 1])
many = jl.curve_fit(waves, x, y, p0=[1, 1, 8, 1], bounds=(0, [20, 4, 20, 4]), starts=256)
print(f"one start:  {one.params.round(4)}, sum of squares {one.rss:.4g}")
print(f"256 starts: {many.params.round(4)}, sum of squares {many.rss:.4g}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
jl.plot.fit(one, x, y, ax=left).set(title="One start", ylim=(-17, 27))
jl.plot.fit(many, x, y, ax=right).set(title="256 starts", ylim=(-17, 27))
figure.savefig("waves.png")
