"""Levenberg-Marquardt."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lite.compiler.control_flow import STATIC, select
from jaxopt_lite.linalg.dense import norm
from jaxopt_lite.linalg.linearization import Linearization
from jaxopt_lite.methods.marquardt import Marquardt
from jaxopt_lite.methods.trust_region import Proposal, TrustRegion
from jaxopt_lite.problems.residuals import Residuals
from jaxopt_lite.runtime.method import Method


class _Search(NamedTuple):
    proposal: Proposal
    damping: jax.Array
    tries: jax.Array
    too_long: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LevenbergMarquardt(TrustRegion):
    """Gauss-Newton, damped to stay where the linearization holds: (JᵀJ + λD²)·step = −Jᵀr.

    The damping λ is the least that keeps ‖D·step‖ within a trust region, and is found by Hebden's iteration. A
    step that is still too long after ten rounds of that, or three on a GPU, is shortened.
    """

    _rounds: int = field(default=10, metadata=STATIC, kw_only=True, repr=False)

    def prepare(self, problem: Residuals) -> Method:
        return Marquardt(self) if problem.sparsity else super().prepare(problem)

    def unrolled(self) -> TrustRegion:
        return replace(self, _rounds=3)

    def propose(self, model: Linearization, free: jax.Array, stretch: jax.Array, radius: jax.Array) -> Proposal:
        def refine(search: _Search) -> _Search:
            inverse = model.invert(free, search.damping * stretch**2)
            z = inverse.step
            length = norm(stretch * z)
            # Newton's method on 1/length, which is almost linear in the damping.
            rate = inverse.square(stretch**2 * z) / length**2
            damping, too_long = search.damping + (length / radius - 1) / rate, length > 1.1 * radius
            undamped = select(search.tries == 0, inverse, search.proposal.undamped)
            proposal = Proposal(z * jnp.where(too_long, radius / length, 1), undamped)
            return _Search(proposal, damping, search.tries + 1, too_long & jnp.isfinite(damping))

        search = _Search(Proposal.blank(model, stretch), jnp.zeros_like(radius), jnp.int32(0), jnp.ones((), bool))
        return lax.while_loop(lambda search: search.too_long & (search.tries <= self._rounds), refine, search).proposal
