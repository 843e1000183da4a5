"""Recover a knot and the cameras round it from where its points fall in their pictures, despite some false matches.

Nothing is held, so the scene is free to move, turn and grow as a whole. The solver takes one of those equal answers.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial.transform import Rotation

import jaxopt_lite as jl

CAMERAS, POINTS, VIEWS = 12, 600, 6
FOCAL = 800  # pixels


def project(camera: jax.Array, point: jax.Array) -> jax.Array:
    """A point's pixel. A camera is a rotation vector and a translation."""
    angle = jnp.linalg.norm(camera[:3])
    axis, cos, sin = camera[:3] / angle, jnp.cos(angle), jnp.sin(angle)
    seen = cos * point + sin * jnp.cross(axis, point) + (1 - cos) * (axis @ point) * axis + camera[3:]
    return FOCAL * seen[:2] / seen[2]


def residuals(scene: dict[str, jax.Array], camera: jax.Array, point: jax.Array, pixels: jax.Array) -> jax.Array:
    return jax.vmap(project)(scene["cameras"][camera], scene["points"][point]) - pixels


rng = np.random.default_rng(0)
t = np.linspace(0, 2 * np.pi, POINTS, endpoint=False)
points = np.c_[np.sin(t) + 2 * np.sin(2 * t), np.cos(t) - 2 * np.cos(2 * t), np.sin(3 * t)]
turns = Rotation.from_euler("zx", np.c_[np.arange(CAMERAS) * 360 / CAMERAS, np.full(CAMERAS, 130)], degrees=True)
cameras = np.c_[turns.as_rotvec(), np.tile([0, 0, 7], (CAMERAS, 1))]

# Each point is in half of the pictures, to within half a pixel. One match in thirty is false.
camera, point = np.argsort(rng.random((POINTS, CAMERAS)))[:, :VIEWS].ravel(), np.repeat(np.arange(POINTS), VIEWS)
false = rng.random(len(point)) < 1 / 30
noise = np.where(false[:, None], 40, 0.5) * rng.normal(size=(len(point), 2))
observations = camera, point, jax.vmap(project)(cameras[camera], points[point]) + noise
start = {"cameras": rng.normal(cameras, [0.03] * 3 + [0.3] * 3), "points": rng.normal(points, 0.3)}

# With loss_axis, the loss sees each observation's distance in the picture, and not its two coordinates apart.
result = jl.least_squares(residuals, start, observations, loss="huber", loss_axis=-1)
print(f"{cameras.size + points.size:,} unknowns and {len(point):,} observations: {result.message}")

figure, axes = plt.subplots(1, 2, figsize=(9, 4.6), sharex=True, sharey=True, layout="constrained")
for ax, (name, scene) in zip(axes, {"the start": start, "adjusted": result.x}.items(), strict=True):
    error = np.median(np.linalg.norm(residuals(scene, *observations), axis=1))
    print(f"{name}: a median error of {error:.2f} pixels")
    poses, places = np.array(scene["cameras"]), np.array(scene["points"])
    centres = -Rotation.from_rotvec(poses[:, :3]).inv().apply(poses[:, 3:])
    ax.scatter(*places[:, :2].T, c=places[:, 2], s=5, linewidths=0)
    ax.plot(*centres[:, :2].T, "ks", markersize=5, label="cameras")
    ax.set(title=f"{name}, from above", aspect="equal", xticks=[], yticks=[])
axes[0].legend(loc="upper left")
figure.savefig("bundle_adjustment.png")
