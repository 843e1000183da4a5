"""What the loop asks of a problem and of a method."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax


class Report(NamedTuple):
    """What a method tells the loop about its start or a step."""

    evaluations: Any
    status: Any


class Answer(NamedTuple):
    """What a method tells the loop at the end. It may have left a better point behind than its last."""

    x: jax.Array
    cost: jax.Array
    status: jax.Array
    blame: jax.Array | None = None  # a mask of the parameters that are at fault for the status
    model: Any = None  # of the problem near x, for `describe`


class Problem(Protocol):
    """A pytree whose leaves are its data. See `problems/`."""

    is_hasty: bool  # its quick form takes shortcuts, so that any failure may be their fault
    is_unrolled: bool  # it is being traced for the unrolled form

    @property
    def sparsity(self) -> Any: ...
    @property
    def may_unroll(self) -> bool: ...
    @property
    def size(self) -> int: ...
    @property
    def least_seconds(self) -> float: ...
    @property
    def start(self) -> jax.Array: ...
    @property
    def work(self) -> int: ...
    def unravel(self, x: jax.Array) -> Any: ...
    def cost(self, x: jax.Array) -> jax.Array: ...
    def quick(self) -> Self: ...
    def careful(self) -> Self: ...
    def restart(self) -> tuple[Any, jax.Array]: ...
    def is_sound(self, details: Any) -> Any: ...
    def summarised(self) -> Self: ...
    def describe(self, x: jax.Array, model: Any, failed: jax.Array) -> Any: ...


class Method(ABC):
    """A pytree of pure functions over a state that has the fields `x` and `cost`."""

    default_maxiter: ClassVar[int]

    def prepare(self, problem: Any) -> "Method":
        """The form of this method that suits the problem, with any function that it holds traced."""
        return self

    def unrolled(self) -> "Method | None":
        """This method for the unrolled form, which needs a step that reads the data only in `evaluate`."""
        return None

    def careful(self) -> "Method | None":
        """The method that takes over, on the careful form of the problem, if this one reports `RETRY`."""
        return None

    def legacy(self, state: Any) -> Any:
        """What that method needs of the last state, besides its point."""
        return None

    @abstractmethod
    def init(self, problem: Any, x: jax.Array, earlier: Any) -> tuple[Any, Report]:
        """The first state; `earlier` is the `legacy` of an attempt that reported `RETRY`, or None.

        A method that reports no evaluation here spends its first step on evaluating `x`.
        """

    def evaluate(self, problem: Any, state: Any) -> Any:
        """The part of the next step that reads the data, if the rest is arithmetic on a few numbers; or None."""
        return None

    @abstractmethod
    def step(self, problem: Any, state: Any, evaluation: Any, tol: jax.Array, last: jax.Array) -> tuple[Any, Report]:
        """One iteration. `last` is true if no other will follow."""

    # `review(problem, state, tol)` gives the state and status after a step that reported `REVIEW`. It runs outside
    # the innermost loop, which XLA can then compile as one kernel.
    review: ClassVar[Any] = None

    def answer(self, problem: Any, state: Any, status: jax.Array, tol: jax.Array) -> Answer:
        return Answer(state.x, state.cost, status)
