"""The problem that a `Fit` has solved, set up again with its solution for a start."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lite.compiler.passes.assertions import NO_ASSERTIONS
from jaxopt_lite.compiler.tracing import stage
from jaxopt_lite.fitting.curve import Curve
from jaxopt_lite.fitting.model import guided_host
from jaxopt_lite.fitting.observations import Fitted, Observations
from jaxopt_lite.fitting.orthogonal import orthogonal
from jaxopt_lite.fitting.signature import call_model
from jaxopt_lite.inputs.arrays import is_traced
from jaxopt_lite.problems.objective import Objective
from jaxopt_lite.problems.residuals import Residuals


def curve_at(f: Any, params: Any, free: tuple[int, ...], data: Fitted, noise: Any) -> Curve:
    """From a value for every parameter."""
    params = params if is_traced(params) else jax.device_get(params)
    start, values = params[..., list(free)], None if len(free) == len(params) else params
    extras = (values, free, data.has_gaps) if values is not None or data.has_gaps else None
    guided_host(function := stage(call_model, start, f, data.x, extras), f, None, data.box, free)
    problem = Curve.of(function, start, values, free, data, noise)
    return problem if data.sigma_x is None else orthogonal(problem, f, data)


def solved_problem(fit: Any) -> Objective:
    """For one fit. Where a batch has not kept the data, the fitted values stand in for it.

    The likelihood is then the expected one. It has the same bounds, and the same bends but for those of the residuals.
    """
    problem: Objective
    if fit._data is not None:
        problem = curve_at(fit._model.function(fit._read), fit.params, fit._model.free, fit._data, fit._noise)
    elif (response := fit._evidence.response).x0 is None:
        x = fit.params[fit._free]
        observations = Observations(
            jnp.broadcast_to(
                mean := response.function(x),
                jnp.broadcast_shapes(mean.shape, *map(jnp.shape, jax.tree.leaves(response.weights[::2]))),
            ),
            *response.weights,
        )
        data = Fitted(None, observations, box=response.box, jac=response.jac)
        problem = Curve.of(response.function, x, None, (), data, fit._noise)
    else:
        fields = response.function, fit._model.unravel(fit.params), response.box, response.jac
        problem = Objective(*fields) if fit._noise.kind == "likelihood" else Residuals(*fields, None)
    return replace(problem, function=problem.function.taking(NO_ASSERTIONS))
