"""Whether a doubtful point is a minimum, judged by the cost around it and not by the method that found it.

The noise of the cost is measured, and each direction in doubt is profiled to both sides. A point that is lower beyond
the noise is no failure, but the next iterate. So a solver leaves a saddle.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lite.checks import kinks, suspects
from jaxopt_lite.checks.profile import Base
from jaxopt_lite.checks.resolution import Resolution, measure
from jaxopt_lite.checks.survey import survey
from jaxopt_lite.compiler.control_flow import select, when
from jaxopt_lite.compiler.passes.dependence import Dependence
from jaxopt_lite.linalg.quadratic import Quadratic
from jaxopt_lite.problems.curvature import Curvature
from jaxopt_lite.problems.objective import Objective, Point
from jaxopt_lite.status import ON_KINK, Status

MOST_CORRECTED = 100  # parameters; with more, a Newton step for each point of a profile takes too long
MOST_DENSE = 256  # parameters for which `minimize` forms the Hessian of a point in doubt
_STRICT_ROUNDS = 3  # in which any fall above rounding counts, however far below the tolerance
_MOST_ROUNDS = 40


class Verdict(NamedTuple):
    status: jax.Array
    x: jax.Array  # the same point, a lower one to go on from or, with a success, one that is placed more exactly
    blame: jax.Array  # a mask of the parameters at fault

    @classmethod
    def of(cls, status: jax.Array | int, x: jax.Array, blame: jax.Array | None = None) -> "Verdict":
        return cls(jnp.int32(status), x, jnp.zeros(x.shape, bool) if blame is None else blame)


def examine(
    problem: Objective, point: Point, shape: Quadratic | Curvature, tol: jax.Array, rounds: jax.Array
) -> Verdict:
    """Judge a point, given the Hessian there or samples of it. `rounds` counts the earlier examinations."""
    problem, x, cost = problem.probing(), point.x, point.cost
    tangled = suspects.tangled(problem, shape)
    resolution = measure(problem, x, cost, shape.scale, tangled)
    level = resolution.noise + tol**2 * resolution.height
    fall = jnp.where(rounds < _STRICT_ROUNDS, 2 * resolution.rounding + tol**2 * jnp.abs(cost), level)
    base = Base(x, cost, point.gradient, shape.scale, resolution.rounding, resolution.height, level, fall)
    doubts = suspects.find(problem, point, shape, level)
    is_stationary = doubts.gain <= 4 * level + problem.loose(tol) ** 2 * jnp.abs(cost)
    status = jnp.where(is_stationary, Status.CONVERGED, Status.STALLED)

    corrects = isinstance(shape, Quadratic) and x.size <= MOST_CORRECTED
    if Dependence.KINKS in problem.dependence:
        if corrects:
            assert isinstance(shape, Quadratic)
            status, base, doubts = when(
                doubts.is_sloped,
                lambda found: _onto_kink(problem, shape, resolution, *found),
                (jnp.int32(status), base, doubts),
            )
        else:  # a steep slope with no lower point beyond it lies on a kink, which cannot be shown to be a minimum
            is_steep = jnp.abs(point.gradient) * problem.size_of(x) > problem.loose(tol) * resolution.height
            status = jnp.where(
                jnp.any(is_steep & problem.box.free(x, point.gradient) & doubts.held), Status.STALLED, status
            )

    finding = survey(problem, base, doubts, corrects, skip=status == Status.RUNNING)
    verdict = select(
        finding.status == Status.CONVERGED,
        Verdict.of(status, jnp.where(status == Status.CONVERGED, finding.x, base.x)),
        Verdict(*finding[:3]),
    )

    # Without the terms that cancel, the cost is either no worse or shows that this is no real fit.
    is_better = (resolution.reference_cost <= cost + resolution.noise) & (rounds < _STRICT_ROUNDS)
    without = jnp.where(resolution.reference == x, x, problem.box.clip(jnp.zeros_like(x)))
    swamped = select(is_better, Verdict.of(Status.RUNNING, without), Verdict.of(Status.STALLED, x, tangled))
    verdict = select(resolution.is_swamped & (verdict.status != Status.RUNNING), swamped, verdict)
    is_hopeless = ~jnp.isfinite(level) | ((verdict.status == Status.RUNNING) & (rounds >= _MOST_ROUNDS))
    return select(is_hopeless, Verdict.of(Status.STALLED, x), verdict)


def _onto_kink(
    problem: Objective,
    local: Quadratic,
    resolution: Resolution,
    status: jax.Array,
    base: Base,
    doubts: suspects.Suspects,
) -> tuple[jax.Array, Base, suspects.Suspects]:
    """Look for a minimum on a kink. If there is one close by, profiles start from there."""
    corner = kinks.descend(problem, local, resolution.height, resolution.rounding)
    gain = base.cost - corner.cost
    status = jnp.select(
        [
            ~corner.is_kinked & (corner.has_converged | (gain <= base.level)),
            corner.has_converged & (gain <= 1024 * base.rounding),  # which a line search would give away again
            gain > base.fall,
        ],
        [status, ON_KINK, Status.RUNNING],
        Status.STALLED,
    )
    moves = (status == Status.RUNNING) | ((status == ON_KINK) & (gain > base.fall))
    # Newton's method cannot make parameters follow across a kink.
    doubts = doubts._replace(held=doubts.held | corner.is_kinked, doubtful=doubts.doubtful | corner.is_kinked)
    return jnp.int32(status), select(moves, base._replace(x=corner.x, cost=corner.cost), base), doubts
