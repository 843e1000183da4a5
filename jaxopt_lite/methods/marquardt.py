"""The quick form of Levenberg-Marquardt for sparse problems, in which each factorisation counts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lite.checks.drift import drift, gain_tolerance
from jaxopt_lite.linalg.dense import nonzero, norm
from jaxopt_lite.linalg.linearization import Linearization
from jaxopt_lite.methods.trust_region import Proposal, TrustRegion
from jaxopt_lite.methods.trust_steps import Comparison, Progress, Region, State
from jaxopt_lite.problems.residuals import Residuals
from jaxopt_lite.runtime.method import Answer, Method, Report
import os
DOWN=float(os.environ.get('DOWN',10)); UP=float(os.environ.get('UP',2)); P=float(os.environ.get('P',3))


class Record(NamedTuple):
    needs_damping: jax.Array  # the last step was taken, but fell short of its promise
    drifting: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Marquardt(TrustRegion):
    """Steers the damping itself, by Nielsen's rule (1999), so that a step takes one factor. The radius is its inverse.

    It starts with none, since any damping holds back the slow bending of a long chain.
    """

    method: TrustRegion  # for the careful form

    def init(self, problem: Residuals, x: jax.Array, earlier: jax.Array | None) -> tuple[State, Report]:
        state, report = super().init(problem, x, earlier)
        record = Record(jnp.zeros((), bool), jnp.zeros(x.shape, bool))
        return state._replace(radius=state.radius + jnp.inf, record=record), report

    def resize(self, problem: Residuals, old: State, state: State, comparison: Comparison) -> State:
        damping, (ratio, is_accepted, _), lengths = 1 / old.radius, comparison, old.model.lengths
        # The curvature along a step that failed is the damping that would have halved it (Fletcher, 1971).
        halving = (old.decrement * nonzero(lengths[-1]) / norm((old.trial - old.x) * lengths[:-1])) ** 2
        eased = damping * jnp.maximum(1 - jnp.sign(2*ratio-1)*jnp.abs(2 * ratio - 1) ** P, 1 / DOWN)
        damping = jnp.where(is_accepted, eased, UP * jnp.fmax(damping, halving))
        damping = jnp.where(old.is_start | (damping < problem.eps**2 + 1e-14), 0, damping)
        if os.environ.get('V'): jax.debug.print("{} cost {} ratio {} damping {} dec {} half {} max {}", state.steps, state.cost, ratio, damping, old.decrement, halving, jnp.max(jnp.abs(state.x)))
        return state._replace(radius=1 / damping, record=old.record._replace(needs_damping=is_accepted & (ratio < 0.9)))

    def region(self, problem: Residuals, state: State) -> Region:
        return Region(super().region(problem, state).free, jnp.ones_like(state.x), state.radius)

    def propose(self, model: Linearization, free: jax.Array, stretch: jax.Array, radius: jax.Array) -> Proposal:
        inverse = model.invert(free, stretch**2 / radius)
        return Proposal(inverse.step, inverse)

    def judge(
        self, problem: Residuals, state: State, candidate: Linearization, progress: Progress, tol: Any, last: Any
    ) -> tuple[State, jax.Array]:
        """A step may be short only for its damping. So that must be none, or be needed and within the tolerance."""
        inverse, gain = progress.undamped, gain_tolerance(problem, tol)
        found = drift(problem, state.x, state.model, inverse.is_weak, progress.unsettled, tol)

        def counts(most: jax.Array) -> jax.Array:
            return jnp.isinf(state.radius) | (state.record.needs_damping & (state.radius * most >= 1))

        inverse = inverse._replace(is_resolved=inverse.is_resolved | jnp.any(found.parameters))
        held = progress._replace(undamped=inverse, unsettled=progress.unsettled | ~counts(tol**2))
        state, status = super().judge(problem, state, candidate, held, tol, last)
        ends = found.is_spent & (state.decrement**2 <= gain) & counts(gain)
        ends &= jnp.all(found.parameters | ~progress.unsettled)
        record = state.record._replace(drifting=found.parameters)
        return state._replace(record=record), jnp.where(ends, found.status, status)

    def answer(self, problem: Residuals, state: State, status: jax.Array, tol: jax.Array) -> Answer:
        return super().answer(problem, state, status, tol)._replace(blame=state.record.drifting)

    def careful(self) -> Method:
        return self.method.careful()
