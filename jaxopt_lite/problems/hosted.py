"""A least-squares problem whose function stays on the host, so that one compiled loop serves every model.

The loop calls back for each linearization, which NumPy computes from the graph. Nothing is compiled for a new model,
length of data or set of weights. In the quick form, nor for new bounds or another number of parameters.
"""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.callback import call_host
from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.compiler.interpreter import interpreted, interpreter
from jaxopt_lite.compiler.platform import can_call_host
from jaxopt_lite.linalg.gram import Gram
from jaxopt_lite.linalg.linearization import DenseLinearization
from jaxopt_lite.problems.box import Box
from jaxopt_lite.problems.residuals import Residuals
from jaxopt_lite.result import History
from jaxopt_lite.runtime.loop import Loop, Solution, in_users_terms

_GROUP = 8  # parameters; the quick form fills up to a multiple of this with ones that equal bounds hold

_tickets = itertools.count()
_hosts: "weakref.WeakValueDictionary[int, Host]" = weakref.WeakValueDictionary()


@jax.tree_util.register_dataclass
@dataclass(eq=False, kw_only=True)
class Hosted(Residuals):
    """Stands in for a problem inside the loop. Its fields are what the loop would otherwise read from the function."""

    ticket: Any  # of the `Host`
    may_have_saddles: Any = None
    has_covariance: Any = None
    unread: Any = None
    baseline: Any = None
    count: int = field(metadata=STATIC, default=0)
    eps: float = field(metadata=STATIC, default=0.0)
    dependence: Any = field(metadata=STATIC, default=None)  # in the careful form, like the next
    is_affine: bool = field(metadata=STATIC, default=False)
    form: Any = field(metadata=STATIC, default=None)
    is_probing: bool = field(metadata=STATIC, default=False)

    fits_densely = True

    def probing(self) -> Self:
        return replace(self, is_probing=True)

    def _ask(self, question: Callable[..., Any], like: Any, x: jax.Array) -> Any:
        is_probing = self.is_probing
        return call_host(lambda ticket, x: question(_hosts[int(ticket)], x, is_probing), like, self.ticket, x)

    def reduce(self, x: jax.Array, whole: bool = False) -> DenseLinearization:
        return self._ask(Host.linearization, jax.eval_shape(self.blank, x), x)

    def linearization(self, total: DenseLinearization) -> DenseLinearization:
        return total

    def cost_alone(self, x: jax.Array) -> jax.Array:
        return self._ask(Host.cost, jax.ShapeDtypeStruct((), x.dtype), x)

    def describe(self, x: jax.Array, model: DenseLinearization, failed: jax.Array) -> DenseLinearization:
        return model


class Host:
    """Answers for a problem while its `stand_in` is solved."""

    def __init__(self, problem: Residuals, start: np.ndarray, routines: list[Any], may_pad: bool) -> None:
        self._problem, self._routines, self._count = problem, routines, start.size
        self._spare = -start.size % _GROUP if may_pad and problem.form is Gram else 0
        ticket, box = next(_tickets) % 2**31, problem.box
        facts: dict[str, Any] = {"may_have_saddles": np.bool_(problem.may_have_saddles), "form": problem.form}
        if problem.is_careful:
            facts |= {"unread": problem.unread, "dependence": problem.dependence, "is_affine": problem.is_affine}
            facts["baseline"] = _baseline(problem)
        else:
            box = box if box.bounded else Box(np.full_like(start, -np.inf), np.full_like(start, np.inf))
            start, box = jax.tree.map(lambda a: np.append(a, np.zeros(self._spare, a.dtype)), (start, box))
            facts["has_covariance"] = np.bool_(problem.has_covariance)
        facts |= {"count": start.size, "eps": problem.eps, "is_careful": problem.is_careful}
        self.stand_in = Hosted(cast(Any, None), start, box, "auto", None, ticket=np.int32(ticket), **facts)
        _hosts[ticket] = self

    @classmethod
    def of(cls, problem: Any, method: Any) -> Self | None:
        """None if the problem is of another kind, or if its function is too much for NumPy."""
        is_fit = isinstance(problem, Residuals) and not (
            problem.seeks_zero or problem.is_matrix_free or problem.sparsity
        )
        if not (is_fit and can_call_host() and problem.size * (problem.count + 1) < 2**20) or problem.is_hasty:
            return None
        x0 = jax.tree.leaves(problem.x0)
        start = np.concatenate(x0, axis=None, dtype=jnp.result_type(*x0))
        questions: list[tuple[Any, Residuals]] = [(_linearize, problem)]
        if problem.is_careful:
            questions += [(_linearize, problem.probing()), (Residuals.cost, problem.probing())]
        routines = [
            (run := interpreter(question, asked, start)) and partial(run, asked) for question, asked in questions
        ]
        is_ours = type(method).__module__.startswith("jaxopt_lite.")  # another may count on the number of parameters
        return cls(problem, start, routines, is_ours) if all(routines) else None

    def linearization(self, x: np.ndarray, is_probing: bool) -> DenseLinearization:
        model, n = self._routines[is_probing](x[: self._count]), self._count
        if not self._spare:
            return model
        matrix, lengths, own = np.eye(x.size + 1, dtype=x.dtype), np.ones(x.size + 1, x.dtype), np.r_[:n, -1]
        matrix[own[:, None], own], lengths[own] = model
        return Gram._make([matrix, lengths])

    def cost(self, x: np.ndarray, is_probing: bool) -> np.ndarray:
        return self._routines[2](x)  # which only the checks ask for

    def trimmed(self, tree: Any, axes: tuple[int, ...] = (-1,)) -> Any:
        """Without the spare parameters, along those of these axes that each array has."""

        def trim(array: Any) -> np.ndarray:
            for axis in axes[: array.ndim]:
                array = np.delete(np.asarray(array), np.s_[self._count : self._count + self._spare], axis)
            return array

        return jax.tree.map(trim, tree)

    def present(self, solution: Solution) -> Solution:
        """The solution of the problem, from that of its stand-in."""
        x, model = self.trimmed((solution.x, solution.details), (-1, 0))
        history, status = self._trimmed_history(solution.history), np.int32(solution.status)
        x, details, history = _present(_summarised(self._problem), x, model, status, history)
        return solution._replace(x=x, details=details, history=history)

    def legacy(self, loop: Loop) -> Loop:
        """What the careful form of the problem takes over, from what that of the stand-in would."""
        return loop._replace(state=self.trimmed(loop.state), history=self._trimmed_history(loop.history))

    def _trimmed_history(self, history: History | None) -> History | None:
        return history and history._replace(x=self.trimmed(history.x))


def _linearize(problem: Residuals, x: jax.Array) -> DenseLinearization:
    return problem.linearization(problem.reduce(x, whole=True))


_summarised, _present = interpreted(lambda problem: problem.summarised()), interpreted(in_users_terms)
_baseline = interpreted(lambda problem: jnp.asarray(problem.baseline, problem.start.dtype))
