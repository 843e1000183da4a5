"""The quick form of Levenberg-Marquardt for sparse problems, in which each factorisation counts."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lite.compiler.control_flow import when
from jaxopt_lite.linalg.dense import nonzero, norm
from jaxopt_lite.linalg.linearization import Linearization
from jaxopt_lite.methods.block_search import shortened
from jaxopt_lite.methods.trust_region import Proposal, TrustRegion
from jaxopt_lite.methods.trust_steps import Comparison, Region, State
from jaxopt_lite.problems.residuals import Residuals
from jaxopt_lite.runtime.method import Method, Report
from jaxopt_lite.status import Status

_LEAST = 1e-14  # damping. Any factor has more than this of its own


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Marquardt(TrustRegion):
    """Steers the damping itself, by Nielsen's rule (1999), so that a step takes one factor. The radius is its inverse.

    It starts with none, since any damping holds back the slow bending of a long chain.
    """

    method: TrustRegion  # for the careful form

    def init(self, problem: Residuals, x: jax.Array, earlier: jax.Array | None) -> tuple[State, Report]:
        state, report = super().init(problem, x, earlier)
        return state._replace(radius=state.radius + jnp.inf, record=jnp.zeros((), bool)), report

    def step(self, problem: Residuals, old: State, total: Any, tol: jax.Array, last: jax.Array) -> tuple[State, Report]:
        state, report = super().step(problem, old, total, tol, last)
        if problem.sparsity.blocks is None:
            return state, report
        # A gain that is lost in rounding shows nothing.
        shows = state.decrement > state.noise + problem.eps**0.25
        is_due = (report.status == Status.RUNNING) & ~state.is_start & shows
        return state._replace(trial=when(is_due, partial(shortened, problem, state.x), state.trial)), report

    def resize(self, problem: Residuals, old: State, state: State, comparison: Comparison, tol: jax.Array) -> State:
        damping, (ratio, is_accepted, _), lengths = 1 / old.radius, comparison, old.model.lengths
        # The curvature along a step that failed is the damping that would have halved it (Fletcher, 1971).
        halving = (old.decrement * nonzero(lengths[-1]) / norm((old.trial - old.x) * old.scale)) ** 2
        eased = damping * jnp.maximum(1 - (2 * ratio - 1) ** 3, 0.1)
        damping = jnp.where(is_accepted, eased, 2 * jnp.fmax(damping, halving))
        # Only an undamped step can show that the solve has ended.
        may_end = (is_accepted & (old.decrement <= tol + state.noise)) | state.is_stalled
        damping = jnp.where(old.is_start | may_end | (damping < _LEAST), 0, damping)
        # Each scale is the largest that its column has been, but gives way to a parameter that grows.
        scale = jnp.where(old.is_start, 0, state.scale * jnp.fmin(jnp.abs(old.x / state.x), 1))
        return state._replace(
            scale=jnp.maximum(scale, state.model.lengths[:-1]), radius=1 / damping, record=is_accepted & (ratio < 0.9)
        )

    def region(self, problem: Residuals, state: State) -> Region:
        return super().region(problem, state)._replace(radius=state.radius)

    def propose(self, model: Linearization, free: jax.Array, stretch: jax.Array, radius: jax.Array) -> Proposal:
        inverse = model.invert(free, stretch**2 / radius)
        return Proposal(inverse.step, inverse)

    def is_undamped(self, state: State, tolerance: jax.Array) -> jax.Array:
        """A damping within the tolerance counts as none if the last step needed it, which the record says."""
        return jnp.isinf(state.radius) | (state.record & (state.radius * tolerance >= 1))

    def careful(self) -> Method:
        return self.method.careful()
