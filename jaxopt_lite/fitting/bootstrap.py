"""Intervals from the fits of many simulated repeats of an experiment."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.batch import batch
from jaxopt_lite.compiler.program import Program
from jaxopt_lite.compiler.tracing import Partial, is_eager
from jaxopt_lite.controls import run_quietly
from jaxopt_lite.fitting.curve import Curve
from jaxopt_lite.inputs.options import Controls, as_count
from jaxopt_lite.methods import LevenbergMarquardt

_SAMPLES = range(20, 10**6 + 1)


def bootstrap(problem: Curve, quantities: Program, dof: Any, tail: Any, samples: int, seed: Any) -> jax.Array:
    """Percentiles of the quantities, for a problem that starts at its solution.

    A fit that fails counts with the point that it reached, since one that runs off belongs to a tail.
    """
    if (samples := as_count(samples, "samples", 1)) not in _SAMPLES:
        raise ValueError(f"samples is {samples:,}. Give from {_SAMPLES[0]} to {_SAMPLES[-1]:,}.")

    repeat = Partial(_repeat, (problem, quantities, dof))
    keys = jax.random.split(jax.random.key(seed), samples)
    values = batch(repeat, keys) if is_eager() else jax.vmap(repeat)(keys)
    xp: Any = np if is_eager() else jnp
    return jnp.asarray(xp.nanquantile(xp.asarray(values), xp.stack([tail, 1 - tail]), axis=0).T, values.dtype)


def _repeat(problem: Curve, quantities: Program, dof: Any, key: jax.Array) -> jax.Array:
    again = replace(problem, observations=problem.observations._replace(values=_simulated(problem, dof, key)))
    return quantities(run_quietly(again, LevenbergMarquardt(), Controls(None, None, False, False, None)).x)


def _simulated(problem: Curve, dof: Any, key: jax.Array) -> jax.Array:
    """New measurements. Noise of a known kind is drawn afresh, and any other is made of the residuals."""
    (y, sigma, cholesky, keep), (first, second, third) = problem.observations, jax.random.split(key, 3)
    mean = jnp.broadcast_to(problem.function(problem.x0), y.shape)
    keep = np.ones(y.shape, bool) if keep is None else keep
    if problem.poisson:
        return jnp.where(keep, jax.random.poisson(key, jnp.maximum(mean, 0)), y).astype(y.dtype)
    residuals, count, parts = problem.observations.whiten(y - mean), jnp.sum(keep), 1 + jnp.iscomplexobj(y)
    if problem.known_scale:
        noise = jax.random.normal(key, y.shape, residuals.dtype) * parts**0.5
    else:
        if problem.loss is None:  # in a robust fit, each point keeps the size of its own noise
            residuals = residuals.ravel()[jnp.argsort(~keep.ravel())[jax.random.randint(first, y.shape, 0, count)]]
        noise = residuals * jax.random.rademacher(third, y.shape, int)  # percentiles would mirror any skew
        # The size of the noise is uncertain too. For a linear model and normal noise, this gives Student's interval.
        noise *= jnp.sqrt(parts * count / jax.random.chisquare(second, jnp.maximum(dof, 1)))
    noise = noise * (1 if sigma is None else sigma) if cholesky is None else cholesky @ noise
    return jnp.where(keep, mean + noise, y).astype(y.dtype)
