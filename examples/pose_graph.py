"""A robot drives round a town, and its dead reckoning drifts. The places that it recognises pull the map straight.

Each measurement reads two poses of the thousand. The solver finds that out from the function.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxopt_lite as jl

POSES, BLOCK, TOWN = 1000, 4, 20  # a pose is x, y and a heading; the robot moves a metre between two
NOISE = np.array([0.02, 0.02, 0.01])


def between(a: jax.Array, b: jax.Array) -> jax.Array:
    """The poses `b` as seen from the poses `a`."""
    (dx, dy, turn), cos, sin = (b - a).T, jnp.cos(a[:, 2]), jnp.sin(a[:, 2])
    return jnp.stack([cos * dx + sin * dy, cos * dy - sin * dx, turn], axis=1)


def residuals(poses: jax.Array, i: jax.Array, j: jax.Array, measured: jax.Array) -> jax.Array:
    errors = between(poses[i], poses[j]) - measured
    return errors.at[:, 2].set((errors[:, 2] + jnp.pi) % (2 * jnp.pi) - jnp.pi) / NOISE


def drive(rng: np.random.Generator) -> np.ndarray:
    """The true poses, on a route that goes left, right or straight on at each corner."""
    route = [0j, *(1 + np.arange(BLOCK))]
    while len(route) < POSES:
        street = route[-1] + (route[-1] - route[-2]) * rng.choice([1, 1j, -1j]) * (1 + np.arange(BLOCK))
        if 0 <= street[-1].real <= TOWN and 0 <= street[-1].imag <= TOWN:
            route.extend(street)
    return np.c_[np.real(route), np.imag(route), np.angle(np.diff(route, prepend=-1))][:POSES]


rng = np.random.default_rng(0)
truth = drive(rng)

# The robot measures each step, and on coming back to a place, where it stands relative to its first visit.
_, first, place = np.unique(truth[:, :2], axis=0, return_index=True, return_inverse=True)
returns = np.setdiff1d(np.arange(POSES), first)
i, j = np.r_[np.arange(POSES - 1), first[place[returns]]], np.r_[np.arange(1, POSES), returns]
measured = np.asarray(between(truth[i], truth[j])) + rng.normal(0, NOISE, (len(i), 3))

steps = measured[: POSES - 1]
headings = np.r_[0, np.cumsum(steps[:, 2])]
track = np.r_[0, np.cumsum((steps[:, 0] + 1j * steps[:, 1]) * np.exp(1j * headings[:-1]))]
start = np.c_[track.real, track.imag, headings]

# The measurements are all relative, so one pose has to say where the map lies.
held = np.zeros(start.shape, bool)
held[0] = True
result = jl.least_squares(residuals, start, (i, j, measured), fixed=held)
print(f"{start.size:,} unknowns and {len(i):,} measurements: {result.message}")

figure, axes = plt.subplots(1, 2, figsize=(9, 4.6), sharex=True, sharey=True, layout="constrained")
for ax, (name, poses) in zip(axes, {"dead reckoning": start, "solved": np.asarray(result.x)}.items(), strict=True):
    error = np.linalg.norm(poses[:, :2] - truth[:, :2], axis=1).mean()
    print(f"{name}: {error:.2f} m from the truth, on average")
    ax.plot(*poses[:, :2].T, linewidth=0.8)
    ax.set(title=name, xlabel="metres", aspect="equal")
figure.savefig("pose_graph.png")
