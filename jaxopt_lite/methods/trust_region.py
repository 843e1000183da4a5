"""The iteration that Gauss-Newton and Levenberg-Marquardt share.

It follows Moré, "The Levenberg-Marquardt algorithm: implementation and theory" (1978).
"""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lite.checks.drift import Drift, gain_tolerance
from jaxopt_lite.checks.plain import is_plain_fit
from jaxopt_lite.compiler.control_flow import select
from jaxopt_lite.linalg.dense import nonzero, norm
from jaxopt_lite.linalg.linearization import Inverse, Linearization
from jaxopt_lite.methods.truncated_gauss_newton import TruncatedGaussNewton
from jaxopt_lite.methods.trust_steps import Comparison, Progress, Region, State, aim, compare, is_finite, move, resize
from jaxopt_lite.problems.residuals import Residuals
from jaxopt_lite.runtime.method import Answer, Method, Report
from jaxopt_lite.status import RETRY, Status

SLOW = 500  # steps, after which the quick form hands over. Tuned on the problems of `bench/accuracy.py`


class Proposal(NamedTuple):
    """A step z as `Linearization` measures it, and the undamped inverse that was found on the way."""

    z: jax.Array
    undamped: Inverse

    @classmethod
    def blank(cls, model: Linearization, like: jax.Array) -> "Proposal":
        """For a loop to overwrite."""
        return cls(like, model.blank_inverse(like))


class TrustRegion(Method):
    """A least-squares method, in its quick form. A subclass says how to keep a step within the region."""

    default_maxiter = 2000
    first_damping: ClassVar[float] = 1e-3  # for its matrix-free form

    def step(self, problem: Residuals, old: State, total: Any, tol: jax.Array, last: jax.Array) -> tuple[State, Report]:
        candidate = total if problem.sparsity else problem.linearization(total)
        comparison = compare(problem, old, candidate)
        state = move(problem, old, candidate, comparison)
        state = self.resize(problem, old, state, comparison, tol)
        region = self.region(problem, state)
        proposal = self._propose_inward(problem, state, region)
        state, progress = aim(problem, state, region, *proposal, (candidate.lengths - old.model.lengths)[:-1], tol)
        judge = self._judge_with_drift if problem.sparsity else self.judge
        state, status = judge(problem, state, candidate, progress, tol, last)
        return state, Report(1, status)

    @abstractmethod
    def propose(self, model: Linearization, free: jax.Array, stretch: jax.Array, radius: jax.Array) -> Proposal:
        """A step over the free parameters with ‖stretch·z‖ no more than about `radius`."""

    def first_radius(self, reach: jax.Array) -> jax.Array:
        """The radius to begin with, given the scaled length of the start."""
        return reach

    def resize(self, problem: Residuals, old: State, state: State, comparison: Comparison, tol: jax.Array) -> State:
        return resize(state, comparison, *self.measure(problem, old, state))

    def measure(self, problem: Residuals, old: State, state: State) -> tuple[jax.Array, jax.Array]:
        """The length of the step that was tried, and the radius if that was a start."""
        unit = nonzero(state.model.lengths[-1])
        taken = unit * norm(jnp.where(old.is_start, state.scale * state.x, old.scale * (old.trial - old.x)) / unit)
        return taken, self.first_radius(jnp.where(taken > 1e-12 * unit, taken, unit))

    def region(self, problem: Residuals, state: State) -> Region:
        columns, length = state.model.lengths[:-1], nonzero(state.model.lengths[-1])
        free = problem.box.free(state.x, state.model.cosines) & (columns > 0)
        return Region(free, jnp.where(free, state.scale / columns, 1), state.radius / length)

    def _propose_inward(self, problem: Residuals, state: State, region: Region) -> Proposal:
        """Propose again without the parameters that the step would push out through the bound that they are on.

        The unrolled form does so once, and leaves any others to be clipped.
        """
        box, most = problem.box, 2 if problem.is_unrolled else state.x.size + 1
        if not box.bounded:
            return self.propose(state.model, *region)

        def again(carry: tuple[Proposal, jax.Array, jax.Array, jax.Array]) -> tuple[Proposal, Any, Any, Any]:
            earlier, moving, _, rounds = carry
            proposal = self.propose(state.model, moving, *region[1:])
            outward = moving & box.blocks(state.x, proposal.z)
            undamped = select(rounds == 0, proposal.undamped, earlier.undamped)
            return Proposal(proposal.z, undamped), moving & ~outward, jnp.any(outward), rounds + 1

        start = Proposal.blank(state.model, state.x), region.free, jnp.ones((), bool), jnp.int32(0)
        return lax.while_loop(lambda carry: carry[2] & (carry[3] < most), again, start)[0]

    def judge(
        self, problem: Residuals, state: State, candidate: Linearization, progress: Progress, tol: Any, last: Any
    ) -> tuple[State, jax.Array]:
        """Converge where that is plain, and leave every doubt to the careful form."""
        (undamped, rate, is_short, _, is_stalled), is_settled = progress, progress.is_settled
        # A step so short, at this rate of convergence, is known to finish the job without an evaluation. Near a weak
        # saddle, only a later rate shows the nudge grow.
        finishes = (state.decrement <= 100 * problem.default_tol) & (state.decrement * rate <= tol)
        finishes &= state.steps > 3 * problem.may_have_saddles
        is_sound = undamped.is_accurate(problem.eps) & jnp.isfinite(state.decrement + state.noise)
        is_sound &= is_finite(candidate) | ~jnp.isfinite(candidate.lengths[-1])
        status = jnp.where(is_stalled | ((state.steps >= SLOW) & (tol > 0)), RETRY, Status.RUNNING)
        status = jnp.where(is_sound, jnp.where((is_short | finishes) & is_settled, Status.CONVERGED, status), RETRY)
        status = jnp.where(jnp.isnan(state.model.lengths[-1]), Status.NONFINITE, status)
        finishes &= (status == Status.CONVERGED) & (tol > 0)
        return state._replace(x=jnp.where(finishes, state.trial, state.x)), status

    def _judge_with_drift(
        self, problem: Residuals, state: State, candidate: Linearization, progress: Progress, tol: Any, last: Any
    ) -> tuple[State, jax.Array]:
        inverse, gain = progress.undamped, gain_tolerance(problem, tol)
        drift = Drift.of(problem, state, inverse, progress.unsettled, tol)
        others_have_ended = (state.decrement**2 <= gain) & self.is_undamped(state, gain)
        others_have_ended &= jnp.all(drift.parameters | ~progress.unsettled)
        progress = progress._replace(
            undamped=inverse._replace(is_resolved=inverse.is_resolved | jnp.any(drift.parameters)),
            unsettled=progress.unsettled | ~self.is_undamped(state, tol**2),
        )
        state, status = self.judge(problem, state._replace(drifting=drift.parameters), candidate, progress, tol, last)
        status = jnp.where((status == Status.CONVERGED) & ~progress.undamped.is_resolved, Status.STALLED, status)
        return state, drift.verdict(problem, status, others_have_ended)

    def is_undamped(self, state: State, tolerance: jax.Array) -> Any:
        """Whether the decrement shows what is left to gain."""
        return np.True_

    def answer(self, problem: Residuals, state: State, status: jax.Array, tol: jax.Array) -> Answer:
        x, model = state.x, state.model
        status = jnp.where((status == Status.CONVERGED) & ~is_plain_fit(problem, x, model, state.noise), RETRY, status)
        if problem.box.bounded:  # a covariance takes in the parameters on bounds too, which the steps have left out
            is_lost = ~model.invert(problem.box.movable(x), jnp.zeros_like(x)).is_accurate(problem.eps)
            status = jnp.where((status <= Status.COMPLETED) & is_lost & problem.has_covariance, RETRY, status)
        status = problem.certify(x, status, tol)
        return Answer(x, state.cost, jnp.where(status == Status.NO_ROOT, RETRY, status), state.drifting, model)

    def prepare(self, problem: Residuals) -> Method:
        return TruncatedGaussNewton(self.first_damping) if problem.is_matrix_free else self

    def init(self, problem: Residuals, x: jax.Array, earlier: jax.Array | None) -> tuple[State, Report]:
        zero, yes, none = jnp.zeros((), x.dtype), jnp.ones((), bool), jnp.int32(0)
        scale = jnp.zeros_like(x) if earlier is None else jnp.where(jnp.isfinite(earlier), earlier, 0)
        state = State(x, problem.blank(x), scale, zero, x, yes, ~yes, none, zero, zero, none)
        return state._replace(drifting=jnp.zeros(x.shape, bool) if problem.sparsity else None), Report(
            0, Status.RUNNING
        )

    def evaluate(self, problem: Residuals, state: State) -> Any:
        if problem.sparsity:
            return problem.sparsity.linearization(problem, state.trial, state.x, state.steps == 0)
        return problem.reduce(state.trial)

    def legacy(self, state: State) -> jax.Array:
        return state.scale

    def unrolled(self) -> "TrustRegion":
        return self

    def careful(self) -> Method:
        from jaxopt_lite.methods.rescue import Rescue  # a subclass

        return Rescue(self)
