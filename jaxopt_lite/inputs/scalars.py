"""Single numbers: a cost, a tolerance, a count."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def as_cost(cost: Any) -> jax.Array:
    """What a function to minimise returned, if that is one real number."""
    if cost is None or isinstance(cost, tuple | list | dict):
        raise TypeError(f"fun returned {type(cost).__name__}, but minimize needs a scalar. Return the cost alone.")
    cost = jnp.asarray(cost)
    if cost.size != 1:
        raise ValueError(
            f"fun returned shape {cost.shape}, but minimize needs a scalar. Sum the values or, if they are "
            "residuals, use least_squares."
        )
    if jnp.iscomplexobj(cost):
        raise TypeError("fun returned a complex number. Return a real cost, such as its abs() or its .real.")
    return cost


def as_tolerance(tol: Any) -> Any:
    if isinstance(tol, jax.core.Tracer):
        return tol
    if np.ndim(tol) != 0 or isinstance(tol, str) or not 0 <= tol < 1:
        raise ValueError(f"tol is {tol!r}. It is relative: give a number below 1, or 0 to run all of maxiter.")
    return tol and max(float(tol), 1e-30)  # it travels as a float32


def as_count(value: Any, name: str, least: int) -> Any:
    """A whole number, which may be written as a float such as 1e4."""
    if isinstance(value, jax.core.Tracer):
        return value
    if np.ndim(value) != 0 or isinstance(value, str) or not least <= value < 2**31 or value != math.floor(value):
        raise ValueError(f"{name} is {value!r}. Give a whole number from {least} to {2**31 - 1:,}.")
    return int(value)
