"""`uncertainty`: errors for a problem that `least_squares` or `minimize` has solved."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxopt_lite.compiler.program import Program
from jaxopt_lite.compiler.settings import standard_modes
from jaxopt_lite.compiler.tracing import call_given, stage
from jaxopt_lite.fitting.block import block_errors, restricted
from jaxopt_lite.fitting.covariance import MOST_PARAMETERS, Errors, Factor, least_squares_errors, require_room
from jaxopt_lite.fitting.fit import Fit, Noise
from jaxopt_lite.fitting.model import Model
from jaxopt_lite.fitting.nonlinearity import Evidence
from jaxopt_lite.fitting.scipy_options import apart
from jaxopt_lite.fitting.statistics import Statistics
from jaxopt_lite.inputs.arrays import is_traced
from jaxopt_lite.inputs.options import as_loss, as_mode
from jaxopt_lite.inputs.pytrees import as_args
from jaxopt_lite.inputs.variables import Variables, as_real, jac_through, through
from jaxopt_lite.linalg.dense import cholesky_solve, identity, nonzero
from jaxopt_lite.problems.box import Box
from jaxopt_lite.problems.objective import Objective
from jaxopt_lite.problems.residuals import Residuals
from jaxopt_lite.problems.sparsity import with_sparsity
from jaxopt_lite.result import Result, names_of
from jaxopt_lite.runtime.implicit import differentiated_as
from jaxopt_lite.solve import as_call, call_cost, call_residuals, guided
from jaxopt_lite.status import Status, has_failed

_MOST_GRADIENTS = 2**26  # entries, for `of`: about 3 GB of work space


@standard_modes
def uncertainty(
    fun: Callable[..., Any],
    result: Result,
    args: Any = (),
    *,
    of: Callable[[Any], Any] | None = None,
    kind: str = "residuals",
    absolute_sigma: bool = False,
    loss: str = "linear",
    f_scale: float = 1.0,
    loss_axis: int | None = None,
    has_aux: bool = False,
    jac: str | bool | Callable[..., Any] | None = "auto",
) -> Fit:
    """The errors of a solution, as a `Fit` whose parameters are named after their places in `result.x`.

    Args:
        fun: The function that was solved, with the same `args`.
        result: What the solver returned. It holds the bounds, and a parameter with equal bounds counts as fixed.
        of: A function of `x`, such as `lambda x: x["poses"][-1]`. The fit is then of its values alone, and the whole
            covariance, which is limited to 5,000 parameters, is not needed. Complex parameters need it, to say which
            real quantities are meant.
        kind: `"residuals"` after `least_squares`, or `"nll"` after minimising a negative log-likelihood, summed over
            the observations. The covariance is then the inverse Hessian.
        absolute_sigma: Whether the residuals are already divided by their true standard deviations. If not, their
            common size is estimated.
        loss: The loss that `least_squares` was given, with its `f_scale` and `loss_axis`.
        has_aux: Whether `fun` returns a pair, as for the solver.
        jac: How to differentiate, as for the solver.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxopt_lite as jl
        >>> nll = lambda rate, waits: jnp.sum(rate * waits - jnp.log(rate))
        >>> waits = [0.2, 0.9, 0.4, 0.5]
        >>> fit = jl.uncertainty(nll, jl.minimize(nll, 1, (waits,)), (waits,), kind="nll")
        >>> print(fit.params.round(6), fit.stderr.round(6))
        [2.] [1.]
    """
    if kind not in ("residuals", "nll"):
        raise ValueError(f'kind={kind!r} is not one of "residuals" and "nll".')
    if not isinstance(result, Result):
        raise TypeError(f"result is a {type(result).__name__}. Give what least_squares or minimize returned.")
    _require_regular(result)
    fun, jac = apart(fun, jac)
    x, mode, box = result._solved(result.x), as_mode(jac), Box(*result._bounds or ())
    x, variables = jax.tree.map(as_real, x), Variables.of(result.x, x)
    if of is None and variables is not None and any(variables.are_complex):
        raise ValueError("result.x is complex. Choose real quantities, as with of=lambda z: (z.real, z.imag).")
    chosen = None if of is None else _chosen(of, x, variables)
    shown = x if chosen is None else chosen.output
    require_room(_count(shown), "uncertainty", "Choose some with of=lambda x: ...")
    function = stage(
        call_cost if kind == "nll" else call_residuals, x, *as_call(variables, has_aux, fun, as_args(args))
    )
    robust, note = (
        as_loss(loss, f_scale, loss_axis, function.output),
        guided(function, box, jac_through(variables, jac)),
    )
    if kind == "nll":
        problem = Objective(function, x, box, mode)
    else:
        problem = Residuals(function, x, box, mode, robust, is_careful=True)
    problem = problem if chosen is None else with_sparsity(problem)
    known_scale = kind == "nll" or (bool(absolute_sigma) and robust is None)
    params, cov, statistics, status, met, mismatch = _assess(problem, chosen, result.status, result.cost, known_scale)
    if not is_traced(mismatch) and mismatch:
        raise ValueError(
            "result.cost is not the cost of fun at result.x. Give the same fun, args, has_aux and loss options as the "
            'solver had, and kind="nll" after minimize.'
        )
    noise = "likelihood" if kind == "nll" else "robust" if robust else "gaussian"
    names, shapes = tuple(names_of(shown)), tuple(leaf.shape for leaf in jax.tree.leaves(shown))
    model = _TreeModel(names, tuple(range(len(names))), jax.tree.structure(shown), shapes, note=note)
    fields = (
        params,
        cov,
        status,
        result.nit,
        result.nfev,
        None,
        met,
        statistics,
        model,
        Noise(noise, False, known_scale),
    )
    if chosen is not None:
        return Fit(*fields)
    like = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), x)
    return Fit(*fields, _evidence=Evidence(function, like, box, mode, (), noise), _blame=result._blame)


def _require_regular(result: Result) -> None:
    if result._is_penalised:
        raise ValueError(
            "result has an l1 penalty, which biases it, so the curvature does not give its errors. Use a bootstrap, or "
            "solve again without l1 and with the zeros fixed, for errors that take that choice as given."
        )
    if jax.tree.leaves(result.multipliers):
        raise ValueError(
            "result has constraints, which these errors would ignore. Solve again without those that are not active, "
            "and write the others as bounds, or use them to eliminate parameters."
        )


def _count(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _chosen(of: Any, x: Any, variables: Variables | None) -> Program:
    if not callable(of):
        raise TypeError(f"of is a {type(of).__name__}. Give a function of x, such as lambda x: x[:3].")
    chosen = stage(call_given, x, *through(variables, of))
    if not _count(chosen.output) or any(leaf.dtype.kind != "f" for leaf in jax.tree.leaves(chosen.output)):
        raise ValueError("of must return real floating-point values, and at least one.")
    if (size := _count(chosen.output) * _count(x)) > _MOST_GRADIENTS:
        raise ValueError(
            f"of returns {_count(chosen.output):,} values, whose gradients have {size:,} entries. The limit is "
            f"{_MOST_GRADIENTS:,}, so ask for at most {_MOST_GRADIENTS // _count(x):,} at a time."
        )
    return chosen


@partial(jax.jit, static_argnums=4)
def _assess(problem: Objective, chosen: Program | None, status: Any, cost: Any, known_scale: bool) -> tuple[Any, ...]:
    def errors(inputs: Any, differentiable: bool) -> tuple[jax.Array, Statistics, jax.Array, jax.Array]:
        problem, chosen, status = inputs
        convex: Any = True
        x, count = ravel_pytree(problem.x0)[0], problem.size * isinstance(problem, Residuals)
        gradients = chosen and jax.jacrev(lambda x: ravel_pytree(chosen(problem.unravel(x)))[0].astype(x.dtype))(x)
        if problem.sparsity or x.size > MOST_PARAMETERS:
            found, convex = block_errors(problem, x, gradients, known_scale)
        else:
            if isinstance(problem, Residuals):
                found = least_squares_errors(problem, x, None, count, known_scale, differentiable)
            else:
                found, convex = _likelihood_errors(problem, x, differentiable)
            found = found if chosen is None else restricted(found, gradients)
        outcome, met = jnp.where(convex | has_failed(status), status, Status.SADDLE), problem.box.met(x)
        if chosen is not None:  # a quantity is on a bound if all that it depends on is
            met = jnp.min(jnp.where(gradients != 0, met, 2), axis=1)
        if not isinstance(problem, Residuals):
            found = found._replace(rss=2 * problem.cost(x).astype(x.dtype))
        return *Statistics.of(found, jnp.nan, count, has_failed(outcome)), outcome, met

    constant, inputs = jax.lax.stop_gradient(problem), (problem, chosen, status)
    cov, statistics, status, met = differentiated_as(
        partial(errors, differentiable=True), errors(jax.lax.stop_gradient(inputs), False), inputs
    )
    x = constant.start
    # Near an exact fit the cost is all rounding, which is measured by how far rounding x moves it.
    nearby = constant.box.clip(x * (1 + 64 * problem.eps * jnp.array([[0], [1], [-1]], x.dtype)))
    costs = jax.lax.map(constant.cost, nearby)
    mismatch = jnp.abs(costs[0] - cost) > problem.eps**0.25 * jnp.abs(cost) + jnp.ptp(costs)
    return ravel_pytree(chosen(problem.x0) if chosen else problem.x0)[0], cov, statistics, status, met, mismatch


def _likelihood_errors(problem: Objective, x: jax.Array, differentiable: bool) -> tuple[Errors, jax.Array]:
    """From the observed information, and whether that is positive semidefinite where the bounds leave room."""
    hessian, eye = problem.hessian(x, mend=not differentiable), identity(x.size, x.dtype)
    scale = jnp.sqrt(jnp.abs(jax.lax.stop_gradient(jnp.diag(hessian))))
    scale = jnp.where(jnp.isfinite(scale), nonzero(scale), 1)
    hessian, slack = hessian / scale / scale[:, None], 64 * problem.eps**0.5

    def among(chosen: jax.Array) -> jax.Array:
        return jnp.where(chosen & chosen[:, None], hessian, eye)

    # Beyond a bound the cost need not have a minimum. The parameter then has no error, and the others take it as held.
    free = problem.box.movable(x)
    convex = jnp.all(jnp.isfinite(jnp.linalg.cholesky(jax.lax.stop_gradient(among(free)) + slack * eye)))
    pinned = (problem.box.met(x) == 1) & (~convex | (jnp.diag(hessian) == 0))
    moving = free & ~pinned
    hessian = among(moving)
    values, vectors = (part[..., ::-1] for part in jnp.linalg.eigh(jax.lax.stop_gradient(hessian)))
    flat = (values < 4096 * problem.eps)[:, None]
    root = cholesky_solve(hessian, eye) if differentiable else vectors.T / jnp.sqrt(values)[:, None]
    root = jnp.where(flat, 0, root * moving)
    factor = Factor.with_null_space(root, jnp.where(flat, vectors.T, 0), scale)
    factor = factor._replace(rows=jnp.where(pinned & ~flat, jnp.nan, factor.rows))
    one = jnp.ones((), x.dtype)
    return Errors(factor, one, one * jnp.nan, 0 * one, free), values[-1] > -slack


@dataclass(frozen=True)
class _TreeModel(Model):
    """The structure of a solution."""

    tree: Any
    leaf_shapes: tuple[tuple[int, ...], ...]

    def unravel(self, params: jax.Array) -> Any:
        return ravel_pytree(self.tree.unflatten(np.zeros(shape, params.dtype) for shape in self.leaf_shapes))[1](params)
