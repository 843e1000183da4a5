"""When a least-squares iteration has ended, and whether it ended at a solution."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.engine.control import when
from jaxopt_lite.methods.probe import probe
from jaxopt_lite.problems.linear_algebra import noise_vector, nonzero, norm
from jaxopt_lite.problems.linearization import Gram, Inverse, Linearization, Triangle
from jaxopt_lite.problems.residuals import Residuals
from jaxopt_lite.status import RETRY, Status

_SHORT = np.array([[1], [1e-1], [1e-2], [1e-3], [1e-4]])  # lengths of z, as `Linearization` measures it


class Evidence(NamedTuple):
    x: jax.Array
    model: Linearization
    scale: jax.Array  # the largest norm that each column of J has had; infinite for one that the step leaves out
    noise: jax.Array  # rounding error in the residuals, relative to their norm
    decrement: jax.Array  # the part of the residuals that a Gauss-Newton step would remove, likewise
    inverse: Inverse  # undamped
    least_inflation: jax.Array  # at the start, or at any later point of full rank
    stalled: jax.Array


def quick_verdict(problem: Residuals, evidence: Evidence, tol: jax.Array) -> jax.Array:
    """Certifies the plain case: a well-conditioned Jacobian and a negligible step. All doubt gets `RETRY`."""
    lengths = evidence.model.lengths
    converged = _converged(problem, evidence, tol)
    sound = evidence.inverse.is_accurate(problem.eps) & jnp.isfinite(evidence.decrement + evidence.noise)
    # An exact fit is fine, if the residuals had room to be seen.
    floor = jnp.maximum(lengths[-1], evidence.noise * nonzero(lengths[-1]))
    visible = Gram.has_room(jnp.append(lengths[:-1], floor))
    status = jnp.where(converged, jnp.where(visible, Status.CONVERGED, RETRY), Status.RUNNING)
    status = jnp.where(sound & (converged | ~evidence.stalled), status, RETRY)
    return jnp.where(jnp.isnan(lengths[-1]), Status.NONFINITE, status)


def careful_verdict(problem: Residuals, evidence: Evidence, tol: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The status, and the point to go on from, which differs from `x` if a probe found a lower one."""
    finite = jnp.all(evidence.model.lengths < 0.1 / jnp.finfo(evidence.x.dtype).tiny)  # or 1 / length underflows
    status = jnp.where(finite, Status.RUNNING, Status.NONFINITE).astype(jnp.int32)
    ended = finite & (tol > 0) & (_converged(problem, evidence, tol) | evidence.stalled)
    return when(ended, lambda _: _examine(problem, evidence, tol), (status, evidence.x))


def _loose(problem: Residuals, tol: jax.Array) -> jax.Array:
    """The tolerance that is enough once no step helps."""
    return jnp.maximum(tol, 100 * problem.default_tol)


def _converged(problem: Residuals, evidence: Evidence, tol: jax.Array) -> jax.Array:
    tol = jnp.where(evidence.stalled, _loose(problem, tol), tol)
    return evidence.decrement <= tol + evidence.noise


def _examine(problem: Residuals, evidence: Evidence, tol: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, model, loose = evidence.x, evidence.model, _loose(problem, tol)
    assert isinstance(model, Triangle)
    columns, length = model.lengths[:-1], model.lengths[-1]
    exact = ((length == 0) | (evidence.noise >= 1)) & (not problem.distrusts_zero)

    # A column that has faded says nothing of its parameter: b² at b = 0 is a minimum, exp(-b) at b = 800 is not.
    free = problem.box.free(x, model.cosines)
    faded = (columns <= 1e-4 * evidence.scale) & (free | (columns == 0))
    level = jnp.abs(model.cosines) <= loose + evidence.noise
    stationary = _converged(problem, evidence, tol) | jnp.all(level | faded | ~free)

    # Along a null direction only the second derivatives can tell a valley from a saddle.
    movable = free & (columns > 0)
    null, newton = model.null_space(movable), model.invert(movable, jnp.zeros_like(x))
    reach = jnp.maximum(problem.typical(x), jnp.abs(problem.start))
    directions = jnp.vstack([newton.step, null]) / nonzero(columns)
    directions = 1e-2 * directions / nonzero(jnp.max(jnp.abs(directions) / reach, axis=1, keepdims=True))

    # Level slopes with a long Gauss-Newton step mean a minimum where J is singular, or a curved valley that leads on.
    # Along the step, the cost must rise on both sides; in a valley it falls, but only over a short way.
    short = _SHORT.astype(x.dtype) * newton.step / nonzero(norm(newton.step)) * length / nonzero(columns)
    doubted = norm(newton.whitened) > loose + evidence.noise
    offsets = jnp.vstack([1e-2 * jnp.diag(reach), directions, short])
    chosen = jnp.hstack([faded, doubted, jnp.any(null != 0, axis=1), jnp.repeat(doubted, len(short))]) & ~exact
    cost = length**2 / 2
    noise = cost * (64 * problem.eps + 2 * evidence.noise)
    most_rise = jnp.full(x.size + 1, jnp.inf)
    survey = probe(problem, x, cost, noise, lambda k: offsets[k], chosen, most_rise)
    singular = jnp.any(null != 0) | (evidence.inverse.inflation * problem.eps > 1)
    swamped = _is_swamped(problem, evidence, singular)

    status = jnp.select(
        [survey.moved, survey.flat, _ran_off(problem, evidence, null, loose), stationary & ~swamped],
        [Status.RUNNING, Status.PLATEAU, Status.DIVERGED, Status.CONVERGED],
        Status.STALLED,
    )
    return status.astype(jnp.int32), survey.x


def _is_swamped(problem: Residuals, evidence: Evidence, singular: jax.Array) -> jax.Array:
    """Huge terms that cancel can make rounding errors that hide every slope, and pass for an exact fit.

    Unlike an exact fit, this leaves rows far above their own rounding, or is no better than no model at all.
    """
    x, model, tol = evidence.x, evidence.model, problem.default_tol
    cost, terms = model.lengths[-1] ** 2 / 2, model.lengths[:-1] / nonzero(model.lengths[-1]) * x
    cancels = model.curvature(terms / nonzero(norm(terms))) < 1e-6

    def look(_: jax.Array) -> jax.Array:
        steady, at_origin = problem.misfit(x, 100 * tol * noise_vector(x, 0))
        drowned = (steady > 0) & (evidence.noise * jnp.sqrt(cost / steady) > 1e3 * tol)
        return drowned | ((at_origin > 0) & (at_origin < 2 * cost))

    return when(singular & cancels & (evidence.noise > 1e3 * tol) & (cost > 0), look, jnp.zeros((), bool))


def _ran_off(problem: Residuals, evidence: Evidence, null: jax.Array, loose: jax.Array) -> jax.Array:
    """Parameters that grow without end, each cancelling another, make the Jacobian lose rank on the way."""
    size, start, lengths = jnp.abs(evidence.x), jnp.abs(problem.start), evidence.model.lengths
    lost_rank, singular = jnp.any(null != 0), problem.eps ** (-3 / 4)
    tangled = (jnp.any(jnp.abs(null) > 1e-2, axis=0) | ~lost_rank) & (lost_rank | (evidence.decrement > loose))
    worsened = (lost_rank | (evidence.inverse.inflation > singular)) & (evidence.least_inflation < singular)
    grown = worsened & (size > min(1e3, problem.eps**-0.25) * start)
    # From a plateau, where the rank was never full, one step can fling them. So can 1e-30·exp(70·t) fit one point.
    flung = (size > 1e10 * nonzero(start)) | ((size < 1e-10 * start) & (lengths[:-1] * size > loose * lengths[-1]))
    inexact = (lengths[-1] > 0) & (evidence.noise < 1)
    return jnp.any((tangled & grown) | (inexact & flung & (tangled | (lengths[:-1] == 0))))
