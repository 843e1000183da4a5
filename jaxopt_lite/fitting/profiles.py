"""The ends of a profile-likelihood interval: how far a quantity can go before the least cost has risen too much.

A stiff spring pulls the quantity towards a target while all the parameters follow. Wherever it comes to rest is
a point of its profile, so parameters and functions of them need no different treatment. Costs are in units of χ² / 2.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lite.compiler.control_flow import in_batches, select
from jaxopt_lite.compiler.program import Program
from jaxopt_lite.linalg.dense import cholesky_solve, gram, identity, inner, matvec, nonzero, vecmat
from jaxopt_lite.problems.derivatives import choose_mode, linearize
from jaxopt_lite.problems.objective import Objective
from jaxopt_lite.problems.residuals import Residuals, joined

_STIFFNESS = 900.0  # at an ordinary end of a 95 % interval, the spring then gives by 0.4 %
_GROWTH = 4
_ROUNDS, _STEPS = 60, 300
_QUADRATIC = 0.1  # ends that lie this share too low or too high make a 95 % interval cover 94.5 %


class Thresholds(NamedTuple):
    """The root of the rise in χ² at which an interval ends, by the distance from a bound in standard errors."""

    distances: jax.Array
    roots: jax.Array


class Study(NamedTuple):
    """A solved problem, whose start is the solution, and quantities as a function of its flat parameters."""

    problem: Objective
    quantities: Program
    deviation: jax.Array  # of one weighted residual
    stderr: jax.Array  # of each quantity
    thresholds: Thresholds

    def rise(self, cost: jax.Array, least: jax.Array) -> jax.Array:
        """The signed root of the rise in χ²."""
        return jnp.sign(cost - least) * jnp.sqrt(2 * jnp.abs(cost - least)) / self.deviation

    def quantity(self, index: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Its value and its gradient."""

        def function(x: jax.Array) -> list[jax.Array]:
            return [self.quantities(x)[index]]

        problem = Objective(self.quantities, x, self.problem.box, "auto")
        (value,), (gradient,) = linearize(problem, function, x, choose_mode(problem, function, x, 1))
        return value.astype(x.dtype), _finite(gradient).astype(x.dtype)

    def local(self, x: jax.Array) -> "_Local":
        problem, n = self.problem, x.size
        if isinstance(problem, Residuals):
            table = joined(problem.tables(x, mend=False))
            total = gram(jnp.concatenate([_finite(table[:n]), table[n:]]))
            return _Local(x, total[-1, -1] / 2, total[n, :n], total[:n, :n])
        _, cost, gradient = problem.evaluate(x)
        return _Local(x, cost.astype(x.dtype), _finite(gradient), _finite(problem.hessian(x)))

    def trace(self, best: "_Local", gradient: jax.Array) -> jax.Array:
        """How the parameters follow a unit change of the quantity with this gradient, to first order."""
        pulled = best._replace(gradient=-gradient).step(self.problem.box.movable(best.x), 64 * self.problem.eps, best)[
            0
        ]
        return _finite(pulled / inner(gradient, pulled))


class _Local(NamedTuple):
    x: jax.Array
    cost: jax.Array
    gradient: jax.Array
    hessian: jax.Array

    def step(self, free: jax.Array, damping: Any, solution: "_Local") -> tuple[jax.Array, jax.Array]:
        """Marquardt's step, and the damping that would halve it. A parameter that has faded keeps its first scale."""
        scale = jnp.sqrt(jnp.maximum(*(jnp.abs(jnp.diagonal(local.hessian)) for local in (self, solution))))
        shrink, eye = jnp.where(free & (scale > 0), 1 / scale, 0), identity(self.x.size, self.x.dtype)
        root = cholesky_solve(self.hessian * shrink * shrink[:, None] + eye * (damping + (shrink == 0)), eye)
        whitened = matvec(root, shrink * self.gradient)
        z = -vecmat(whitened, root)
        return shrink * z, inner(whitened, whitened) / inner(z, z)

    def gain(self, step: jax.Array) -> jax.Array:
        return -inner(step, self.gradient + matvec(self.hessian, step) / 2)


class Ends(NamedTuple):
    interval: jax.Array
    drop: jax.Array  # in χ², to the lowest point that was met
    lowest: jax.Array


def is_curved(study: Study) -> jax.Array:
    """For each quantity, whether the cost at the ends of its first-order interval is not what that assumes."""
    x, root = study.problem.start, study.thresholds.roots[-1]
    best, least = study.local(x), study.problem.cost(x)

    def of_one(index: jax.Array) -> jax.Array:
        (value, gradient), stderr = study.quantity(index, x), study.stderr[index]
        ends = x + jnp.array([[-1], [1]], x.dtype) * root * stderr * study.trace(best, gradient)
        rises = study.rise(jax.vmap(study.problem.cost)(ends), least)
        moves = jnp.abs(jax.vmap(study.quantities)(ends)[:, index] - value) / stderr
        return ~jnp.all(jnp.abs(rises / moves - 1) < _QUADRATIC)

    return in_batches(of_one, np.arange(len(study.stderr)), 2 * study.problem.work)


def profile(study: Study, wanted: jax.Array) -> Ends:
    """Of the `wanted` quantities, with all their sides as one batch."""
    count, best = len(study.stderr), study.local(study.problem.start)
    sides = np.arange(count).repeat(2), np.tile([-1, 1], count).astype(best.x.dtype), jnp.repeat(wanted, 2)
    ends, costs, points = in_batches(lambda side: _end(study, best, *side), sides, study.problem.work * best.x.size)
    drop = jnp.maximum(-study.rise(jnp.min(costs), best.cost), 0) ** 2
    return Ends(ends.reshape(count, 2), drop, points[jnp.argmin(costs)])


class _Probe(NamedTuple):
    """A point of the profile."""

    x: jax.Array
    target: jax.Array  # the distance from the estimate at which the spring was anchored
    reached: jax.Array
    miss: jax.Array  # the root of the rise in χ², less its threshold


class _Search(NamedTuple):
    inside: _Probe  # the farthest so far
    last: _Probe
    outside: jax.Array  # the nearest such target
    target: jax.Array
    end: jax.Array  # NaN until it is found
    lowest: tuple[jax.Array, jax.Array]  # a cost and its point
    rounds: jax.Array


def _end(study: Study, best: _Local, index: jax.Array, side: jax.Array, is_wanted: jax.Array) -> Any:
    """The end on one side, and the lowest cost that was met, with its point."""
    box, accuracy = study.problem.box, max(1e-5, study.problem.eps**0.4)
    (value, gradient), stderr, root = study.quantity(index, best.x), study.stderr[index], study.thresholds.roots[-1]

    def distance(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        there, gradient = study.quantity(index, x)
        return side * (there - value), side * gradient

    def room(x: jax.Array, gradient: jax.Array) -> jax.Array:
        """How far the bounds let a quantity with this gradient rise, to first order."""
        ahead = box.ahead(gradient) if box.bounded else jnp.copysign(np.inf, gradient)
        return jnp.sum(jnp.where(gradient == 0, 0, gradient * (ahead - x)))

    def threshold(x: jax.Array, gradient: jax.Array, steepness: jax.Array) -> jax.Array:
        """A profile that has grown steep puts the bound ahead of it farther off than the standard error would."""
        nearest = jnp.minimum(room(x, gradient) * jnp.fmax(1 / stderr, steepness), room(x, -gradient) / stderr)
        return jnp.where(nearest >= 0, jnp.interp(nearest, *study.thresholds), root).astype(x.dtype)

    def has_leapt(old: _Probe, new: _Probe) -> jax.Array:
        """Perhaps over a ridge into a mirror image of the valley, which lies where some parameter has changed sign."""
        between = old.x + jnp.array([[0.25], [0.5], [0.75]], old.x.dtype) * (new.x - old.x)
        is_low = jnp.all(study.rise(jax.vmap(study.problem.cost)(between), best.cost) < 2 * root)
        return jnp.any(old.x * new.x < 0) & ~is_low & (old.target < 0.95 * new.target)

    def pulled(target: jax.Array, x: jax.Array) -> tuple[_Local, jax.Array]:
        local, (reached, slopes), spring = study.local(x), distance(x), _STIFFNESS * study.deviation**2
        stretch, slopes = reached / target - 1, slopes / target
        parts = stretch**2 / 2, stretch * slopes, slopes * slopes[:, None]
        return _Local(x, *(own + spring * part for own, part in zip(local[1:], parts, strict=True))), local.cost

    def go_on(search: _Search) -> _Search:
        inside, last, outside, target, _, lowest, rounds = search
        start = jnp.where(last.miss < 0.01, last.x, inside.x)
        x, cost = _descend(study, partial(pulled, target), start, best, accuracy)
        reached, slopes = distance(x)
        rise = study.rise(cost, best.cost)
        new = _Probe(
            x, target, reached, rise - threshold(x, slopes, _STIFFNESS * (1 - reached / target) / target / rise)
        )
        is_inside, is_held = new.miss < 0, reached < 0.9 * target
        outside = jnp.where(is_inside, outside, target)
        # A bracket that closes on no root had its far end in another valley.
        outside = jnp.where(is_inside & (is_held | (outside - target < -0.01 * new.miss * target)), jnp.inf, outside)
        near = select(is_inside, new, inside)
        secant = target - new.miss * (target - last.target) / (new.miss - last.miss)
        middle = jnp.where(near.target > 0, jnp.sqrt(near.target * outside), outside / _GROWTH)
        farthest = jnp.where(outside < jnp.inf, outside, _GROWTH * target)
        ahead = jnp.where((near.target < secant) & (secant < farthest), secant, jnp.minimum(middle, farthest))
        ahead = jnp.where(is_inside & is_held, 2 * reached, ahead)

        is_at_limit = is_inside & is_held & (reached - inside.reached <= accuracy * reached)
        # The farther out, the less level a profile must have become to be taken never to close.
        climb = new.miss - inside.miss
        is_level = (climb < 1e-3 * rise) & (reached > far / 20)
        is_level |= (
            (climb < rise / 2 + accuracy) & (reached > far) & ((climb < -0.02 * new.miss) | (reached > 1e4 * far))
        )
        is_endless = is_inside & (outside == jnp.inf) & (reached > 2 * inside.reached) & is_level
        end = jnp.where(is_at_limit | (jnp.abs(new.miss) < accuracy), reached, jnp.nan)
        end = jnp.where(is_endless, reached + room(x, slopes), end)
        # A last round, with no spring, shows whether the way has passed a lower minimum.
        end = jnp.where(jnp.isnan(search.end), end, search.end)
        rounds = jnp.where(jnp.isnan(end), rounds + 1, jnp.where(target < jnp.inf, 0, _ROUNDS))
        ahead = jnp.where(jnp.isnan(end), ahead, jnp.inf)
        lowest = select(cost < lowest[0], (cost, x), lowest)
        shorter = search._replace(last=inside, target=(inside.target + target) / 2, rounds=search.rounds + 1)
        is_doubtful = (new.miss < accuracy) & jnp.isnan(search.end) & has_leapt(inside, new)
        return select(is_doubtful, shorter, _Search(near, new, outside, ahead, end, lowest, rounds))

    first, zero = _first_target(study, best, side * study.trace(best, gradient), value, stderr), jnp.zeros_like(value)
    far, origin = jnp.maximum(100 * jnp.abs(value), 15 * first), _Probe(best.x, zero, zero, -root.astype(zero.dtype))
    search = _Search(origin, origin, zero + jnp.inf, first, zero + jnp.nan, (best.cost, best.x), jnp.int32(0))
    search = lax.while_loop(lambda s: is_wanted & (s.rounds < _ROUNDS), go_on, search)
    # Rounding may hide the root itself. Otherwise each point that seemed outside has turned out not to be.
    last = jnp.where(search.inside.miss > -0.01, search.inside.reached, room(best.x, side * gradient))
    end = jnp.where(jnp.isnan(search.end), last, search.end)
    return value + side * end, *search.lowest


def _first_target(study: Study, best: _Local, trace: jax.Array, value: jax.Array, stderr: jax.Array) -> jax.Array:
    """The end to first order, or as much less as keeps the cost in sight."""
    root, problem = study.thresholds.roots[-1], study.problem

    def is_too_far(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        rise = study.rise(problem.cost(problem.box.clip(best.x + carry[0] * trace)), best.cost)
        return ~(rise < 10 * root) & (carry[1] < 30)

    first = jnp.where(jnp.isfinite(stderr), root * stderr, nonzero(jnp.abs(value))).astype(value.dtype)
    return lax.while_loop(is_too_far, lambda carry: (carry[0] / _GROWTH, carry[1] + 1), (first, jnp.int32(0)))[0]


class _Descent(NamedTuple):
    best: _Local
    plain: jax.Array  # its cost without the spring
    trial: jax.Array
    gain: jax.Array  # that the last step from the best point promised
    damping: jax.Array
    halving: jax.Array
    tries: jax.Array  # since that step
    steps: jax.Array


def _descend(
    study: Study,
    evaluate: Callable[[jax.Array], tuple[_Local, jax.Array]],
    x: jax.Array,
    solution: _Local,
    accuracy: float,
) -> tuple[jax.Array, jax.Array]:
    """A minimum, and its cost without the spring.

    A profile runs into valleys that bend and lose rank. The methods stop to examine those, where this only needs
    their level. A step that climbs a valley's side may take two more to come down again, before it is given up.
    """
    box, least = study.problem.box, 64 * study.problem.eps

    def step(old: _Descent) -> _Descent:
        there, plain = evaluate(old.trial)
        is_lower = there.cost < old.best.cost
        is_straying = ~is_lower & jnp.isfinite(there.cost) & (old.tries < 2)
        is_poor = ~is_straying & ~(old.best.cost - there.cost > old.gain / 4)
        damping = jnp.where(is_lower & (old.tries == 0), jnp.maximum(old.damping / 5, least), old.damping)
        damping = jnp.where(is_poor, jnp.maximum(4 * old.damping, old.halving), damping)
        best, plain = select(is_lower, (there, plain), (old.best, old.plain))
        here = select(is_straying, there, best)
        free = box.free(here.x, here.gradient)
        if box.bounded:
            free &= ~box.blocks(here.x, here.step(free, damping, solution)[0])
        change, halving = here.step(free, damping, solution)
        gain, halving = select(
            is_straying, (old.gain, old.halving), (here.gain(change), jnp.nan_to_num(halving, nan=1e-3))
        )
        is_small = gain < accuracy / 100 * study.deviation**2 + least * jnp.abs(best.cost)
        steps = jnp.where(is_small & (~is_lower | (damping < halving / 2) | (gain == 0)), _STEPS, old.steps + 1)
        trial = box.land(here.x, change, here.gain)
        return _Descent(best, plain, trial, gain, damping, halving, jnp.where(is_straying, old.tries + 1, 0), steps)

    zero, none = jnp.zeros_like(solution.cost), jnp.int32(0)
    start = _Descent(
        solution._replace(x=x, cost=zero + jnp.inf), zero + jnp.inf, x, zero, zero + least, zero, none, none
    )
    found = lax.while_loop(lambda descent: descent.steps < _STEPS, step, start)
    return found.best.x, found.plain


def _finite(array: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(array), array, 0)
