"""Pose graphs, bundle adjustments and a discretised equation, as plain functions that declare no structure.

The named problems are read from ../shared/data. The generated ones need no files, and come in any size.
"""

import bz2
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.transform import Rotation

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "data"
BUNDLES = {"Ladybug": "problem-49-7776-pre", "Trafalgar": "problem-21-11315-pre"}
TINY = 1e-8  # a squared angle below which two terms of a series are exact, and the closed forms divide by zero


class Case(NamedTuple):
    """`fun(x0, *args)` gives the residuals. `fixed` is None, or masks like `x0` that are True where a value is held."""

    fun: Callable[..., jax.Array]
    x0: Any
    args: tuple[Any, ...]
    fixed: Any = None

    def cost(self, x: Any) -> float:
        """Half the sum of squares."""
        return float(np.sum(np.square(jax.jit(self.fun)(x, *self.args))) / 2)


def plane_between(a: jax.Array, b: jax.Array) -> jax.Array:
    """The pose `b` as seen from `a`. A pose is x, y and a heading."""
    (dx, dy, turn), cos, sin = b - a, jnp.cos(a[2]), jnp.sin(a[2])
    return jnp.array([cos * dx + sin * dy, cos * dy - sin * dx, turn])


def plane_log(pose: jax.Array) -> jax.Array:
    """The logarithm of SE(2), by which GTSAM measures an error too."""
    x, y, turn = pose
    half = (turn - 2 * jnp.pi * jnp.round(turn / (2 * jnp.pi))) / 2
    small = half**2 < TINY
    along = jnp.where(small, 1 - half**2 / 3, half / jnp.tan(jnp.where(small, 1, half)))
    return jnp.array([along * x + half * y, along * y - half * x, 2 * half])


def plane_residuals(poses: jax.Array, i: jax.Array, j: jax.Array, measured: jax.Array, weights: jax.Array) -> jax.Array:
    def edge(a: jax.Array, b: jax.Array, measured: jax.Array, weight: jax.Array) -> jax.Array:
        return weight @ plane_log(plane_between(measured, plane_between(a, b)))

    return jax.vmap(edge)(poses[i], poses[j], measured, weights)


def space_between(a: jax.Array, b: jax.Array) -> jax.Array:
    """The pose `b` as seen from `a`. A pose is a translation and a unit quaternion, with the scalar last."""
    shift, u, s, v, w = b[:3] - a[:3], -a[3:6], a[6], b[3:6], b[6]
    turned = shift + 2 * jnp.cross(u, jnp.cross(u, shift) + s * shift)
    return jnp.hstack([turned, s * v + w * u + jnp.cross(u, v), s * w - u @ v])


def space_log(pose: jax.Array) -> jax.Array:
    """The logarithm of SE(3), with the translation first as in a g2o file."""
    shift, v, w = pose[:3], jnp.where(pose[6] < 0, -pose[3:6], pose[3:6]), jnp.abs(pose[6])
    small = v @ v < TINY
    sine = jnp.sqrt(jnp.where(small, 1, v @ v))
    half = jnp.arctan2(sine, w)
    turn = 2 * v * jnp.where(small, 1 + v @ v / 6, half / sine)
    bend = jnp.where(small, 1 / 12, (1 - half * w / sine) / (2 * half) ** 2)
    across = jnp.cross(turn, shift)
    return jnp.hstack([shift - across / 2 + bend * jnp.cross(turn, across), turn])


def space_residuals(poses: jax.Array, i: jax.Array, j: jax.Array, measured: jax.Array, weights: jax.Array) -> jax.Array:
    def edge(a: jax.Array, b: jax.Array, measured: jax.Array, weight: jax.Array) -> jax.Array:
        return weight @ space_log(space_between(measured, space_between(a, b)))

    quaternions = poses[:, 3:] / jnp.linalg.norm(poses[:, 3:], axis=1, keepdims=True)
    poses = jnp.hstack([poses[:, :3], quaternions])
    return jax.vmap(edge)(poses[i], poses[j], measured, weights)


def project(camera: jax.Array, point: jax.Array) -> jax.Array:
    """A point's pixel. A camera is a rotation vector, a translation, a focal length and two radial distortions."""
    turn, shift, (focal, k1, k2) = camera[:3], camera[3:6], camera[6:]
    angle = jnp.linalg.norm(turn)
    axis, cos, sin = turn / angle, jnp.cos(angle), jnp.sin(angle)
    seen = cos * point + sin * jnp.cross(axis, point) + (1 - cos) * (axis @ point) * axis + shift
    flat = -seen[:2] / seen[2]
    square = flat @ flat
    return focal * (1 + square * (k1 + square * k2)) * flat


def bundle_residuals(x: dict[str, jax.Array], camera: jax.Array, point: jax.Array, pixels: jax.Array) -> jax.Array:
    return jax.vmap(project)(x["cameras"][camera], x["points"][point]) - pixels


def bratu_residuals(u: jax.Array, strength: float) -> jax.Array:
    """−Δu = λ·exp(u) inside the unit square, with zero on its edge, times the square of the grid's spacing."""
    padded = jnp.pad(u, 1)
    neighbours = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    return 4 * u - neighbours - strength * jnp.exp(u) / (len(u) + 1) ** 2


def _read_g2o(name: str, width: int, freedoms: int) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """The poses, of `width` numbers each, and the edges: their two ends, measurements and weights."""
    lines = [line.split() for line in (FOLDER / "g2o" / f"{name}.g2o").read_text().splitlines() if line.strip()]
    poses = np.array([line[2:] for line in lines if line[0].startswith("VERTEX")], float)
    edges = np.array([line[1:] for line in lines if line[0].startswith("EDGE")], float)
    information = np.zeros((len(edges), freedoms, freedoms))
    information[:, *np.triu_indices(freedoms)] = edges[:, 2 + width :]
    weights = np.linalg.cholesky(information + np.triu(information, 1).mT).mT.copy()
    return poses, (edges[:, 0].astype(int), edges[:, 1].astype(int), edges[:, 2 : 2 + width].copy(), weights)


def _chain(steps: np.ndarray) -> np.ndarray:
    """The poses in the plane that follow from each one's step to the next."""
    headings = np.r_[0, np.cumsum(steps[:, 2])]
    places = np.r_[0, np.cumsum((steps[:, 0] + 1j * steps[:, 1]) * np.exp(1j * headings[:-1]))]
    return np.c_[places.real, places.imag, headings]


def _first_row(poses: np.ndarray) -> np.ndarray:
    mask = np.zeros(poses.shape, bool)
    mask[0] = True
    return mask


def plane_graph(name: str) -> Case:
    """The pose graph "intel" or "manhattan"."""
    poses, edges = _read_g2o(name, 3, 3)
    if not len(poses):
        i, j, measured, _ = edges
        consecutive = np.flatnonzero(j == i + 1)
        poses = _chain(measured[consecutive[np.unique(i[consecutive], return_index=True)[1]]])
    return Case(plane_residuals, poses, edges, _first_row(poses))


def space_graph(name: str) -> Case:
    """The pose graph "sphere2500". The length of each quaternion is a free direction."""
    poses, (i, j, measured, weights) = _read_g2o(name, 7, 6)
    measured[:, 3:] /= np.linalg.norm(measured[:, 3:], axis=1, keepdims=True)  # the file has six digits
    return Case(space_residuals, poses, (i, j, measured, weights), _first_row(poses))


def bundle(name: str) -> Case:
    """The bundle adjustment "Ladybug" or "Trafalgar". Its frame and its scale are free."""
    numbers = np.array(bz2.decompress((FOLDER / "bal" / f"{BUNDLES[name]}.txt.bz2").read_bytes()).split(), float)
    cameras, _, observations = numbers[:3].astype(int)
    table, lenses, points = np.split(numbers[3:], [4 * observations, 4 * observations + 9 * cameras])
    table = table.reshape(-1, 4)
    x0 = {"cameras": lenses.reshape(-1, 9), "points": points.reshape(-1, 3)}
    return Case(bundle_residuals, x0, (table[:, 0].astype(int), table[:, 1].astype(int), table[:, 2:].copy()))


def bratu(side: int) -> Case:
    return Case(bratu_residuals, np.zeros((side, side)), (6.0,))


def generated_graph(n: int) -> Case:
    """A walk of `n` poses along the streets of a town, with an edge to the last visit whenever it meets its own track.

    The town grows with the walk and the start is near the truth, so that the size changes and the difficulty does not.
    """
    rng, side = np.random.default_rng(0), int(np.sqrt(n)) + 2
    places, ahead, headings, last, pairs = [0j], 1 + 0j, [0.0], {0j: 0}, []
    while len(places) < n:
        ahead *= rng.choice([1, 1j, -1j], p=[0.6, 0.2, 0.2])
        place, k = places[-1] + ahead, len(places)
        if 0 <= place.real < side and 0 <= place.imag < side:
            pairs += [(k - 1, k), (last[place], k)] if place in last else [(k - 1, k)]
            last[place] = k
            places.append(place)
            headings.append(np.angle(ahead))
    truth, (i, j), noise = np.c_[np.real(places), np.imag(places), headings], np.array(pairs).T, np.r_[0.05, 0.05, 0.01]
    measured = np.asarray(jax.vmap(plane_between)(truth[i], truth[j])) + rng.normal(0, noise, (len(i), 3))
    edges = i.copy(), j.copy(), measured, np.tile(np.diag(1 / noise), (len(i), 1, 1))
    held = _first_row(truth)
    return Case(plane_residuals, truth + ~held * rng.normal(0, [0.3, 0.3, 0.1], truth.shape), edges, held)


def generated_bundle(c: int, p: int, views: int = 4) -> Case:
    """`c` cameras on a ring that look in at `p` points. Each point is seen by `views` of ten neighbouring cameras."""
    rng, reach = np.random.default_rng(0), min(10, c)
    bearings = 2 * np.pi * np.arange(c) / min(c, 30)  # more cameras make more laps, and keep their baselines
    turns = Rotation.from_euler("yx", np.c_[bearings, rng.uniform(0.1, 0.6, c)]).as_rotvec()
    cameras = np.c_[turns, rng.normal([0, 0, -5], 0.3, (c, 3)), rng.normal([500, 0, 0], [20, 0.02, 0.002], (c, 3))]
    points = rng.uniform(-1.5, 1.5, (p, 3))
    offsets = np.argsort(rng.random((p, reach)))[:, :views]
    camera, point = (rng.integers(c, size=(p, 1)) + offsets).ravel() % c, np.repeat(np.arange(p), offsets.shape[1])
    pixels = np.asarray(jax.jit(jax.vmap(project))(cameras[camera], points[point])) + rng.normal(size=(len(point), 2))
    x0 = {
        "cameras": cameras + rng.normal(0, [0.01] * 3 + [0.05] * 3 + [5, 0, 0], cameras.shape),
        "points": points + rng.normal(0, 0.05, points.shape),
    }
    return Case(bundle_residuals, x0, (camera, point, pixels))
