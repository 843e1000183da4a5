"""Swing a pendulum upright with the least effort. The motor has half the torque to lift it, so it must rock first."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxopt_lite as jl

LIMIT = 0.5  # in units in which mass, length and gravity are 1
t, dt = np.linspace(0, 10, 101, retstep=True)
Plan = dict[str, jax.Array]  # the angle, the speed and the torque at each time


def effort(plan: Plan) -> jax.Array:
    return jnp.trapezoid(plan["torque"] ** 2, t)


def rates(state: jax.Array, torque: jax.Array) -> jax.Array:
    angle, speed = state
    return jnp.array([speed, torque - jnp.sin(angle)])


def defects(plan: Plan) -> jax.Array:
    """By how much each step breaks the law of motion, by Hermite and Simpson's rule."""
    state, torque = jnp.array([plan["angle"], plan["speed"]]), plan["torque"]
    before, after = rates(state[:, :-1], torque[:-1]), rates(state[:, 1:], torque[1:])
    halfway = (state[:, :-1] + state[:, 1:]) / 2 + dt / 8 * (before - after)
    return jnp.diff(state) - dt / 6 * (before + 4 * rates(halfway, (torque[:-1] + torque[1:]) / 2) + after)


constraints = [
    jl.Constraint(defects, 0, 0),
    jl.Constraint(lambda plan: [plan["angle"][0], plan["speed"][0]], 0, 0),
    jl.Constraint(lambda plan: [plan["angle"][-1] - np.pi, plan["speed"][-1]], 0, 0),
    jl.Constraint(lambda plan: plan["torque"], -LIMIT, LIMIT),
]
guess = {"angle": np.pi * t / t[-1], "speed": 0 * t, "torque": 0 * t}
result = jl.minimize(effort, guess, constraints=constraints)
print(f"{result.message} The effort is {result.fun:.4f}, after {result.nit} steps.")

figure, axes = plt.subplot_mosaic([["swing", "angle"], ["swing", "torque"]], figsize=(10, 4.2), layout="constrained")
for angle, color in zip(result.x["angle"], plt.cm.viridis_r(t / t[-1]), strict=True):
    axes["swing"].plot([0, np.sin(angle)], [0, -np.cos(angle)], "o-", color=color, lw=0.7, markevery=[1])
axes["swing"].set(aspect="equal", title="Time runs from yellow to purple")
axes["swing"].set_axis_off()
for name in "angle", "torque":
    axes[name].plot(t, result.x[name])
    axes[name].set(xlabel="time", ylabel=name)
axes["torque"].hlines([-LIMIT, LIMIT], t[0], t[-1], "0.5", "dashed", lw=1)
figure.savefig("pendulum.png")
