"""How a solve ended, and what to do about it."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.settings import standard_methods
from jaxopt_lite.display.table import join


class Status(enum.IntEnum):
    """Why a solver stopped. `result.status == Status.CONVERGED` works under `jit` too."""

    CONVERGED = 0
    COMPLETED = 1
    MAX_ITERATIONS = 2
    STALLED = 3
    NONFINITE = 4
    DIVERGED = 5
    SADDLE = 6
    PLATEAU = 7
    NO_ROOT = 8
    NO_SIGN_CHANGE = 9
    STOPPED = 10
    SKIPPED = 11
    RUNNING = 12
    INFEASIBLE = 13

    @property
    def message(self) -> str:
        """What happened and, after a failure, what to try."""
        return _MESSAGES[self]


# These never reach the user.
RETRY = -1  # the quick form of a problem hands over to its careful form
REVIEW = -2  # the method wants a closer look at its point
ON_KINK = -3  # converged, but to a solution that has no derivative

_MESSAGES = {
    Status.CONVERGED: "Converged to a local solution.",
    Status.COMPLETED: "Ran for the set length. Convergence was not tested.",
    Status.MAX_ITERATIONS: ("Reached maxiter before converging. Raise maxiter, start closer, or try another method."),
    Status.STALLED: (
        "No step improves on this point, yet it cannot be shown to be a solution. Look for a kink, a jump, noise or "
        "NaN in the function near it, add bounds that keep it in its domain, or try another start."
    ),
    Status.NONFINITE: (
        "The function or its derivative is NaN or infinite at the start. Check the data, and start where "
        "the function is finite."
    ),
    Status.DIVERGED: (
        "The iterates run off to infinity: no finite minimum exists along their way. Add bounds or a penalty, or try "
        "another start. With a fixed learning rate, lower it."
    ),
    Status.SADDLE: "The gradient vanishes, but at a saddle point or a maximum. Try another start.",
    Status.PLATEAU: (
        "The function does not respond to some parameter here, so this point cannot be shown to be a "
        "solution. Start closer, where every parameter has an effect."
    ),
    Status.NO_ROOT: (
        "The search ended where the function is not zero: at a local minimum of its size, a jump or a pole. There may "
        "be no root. Try another start or, for one unknown, a bracket."
    ),
    Status.NO_SIGN_CHANGE: "The function has the same sign at both ends of the bracket. Move or widen the bracket.",
    Status.STOPPED: "Stopped by the callback before converging.",
    Status.SKIPPED: "Left out by `where`.",
    Status.RUNNING: "Still running.",
    Status.INFEASIBLE: (
        "The constraints cannot all be met near here, or a tied parameter has left its bounds. Check them, or "
        "start from a point that meets them."
    ),
}


# Each names what a method has blamed for a status.
_DETAILS = {
    Status.CONVERGED: "The cost is at its limit, which is reached only far out along {}. The data do not fix those.",
    Status.STALLED: "The doubt is about {}.",
    Status.NONFINITE: "The fault is at {}.",
    Status.DIVERGED: "The cost does not rise again along {}.",
    Status.PLATEAU: "It does not respond to {}.",
    Status.INFEASIBLE: "The conflict is in {}.",
    Status.NO_ROOT: "It jumps across zero at {}.",
}
MOST_BLAMED = 6


def has_failed(status: Any) -> Any:
    return (status > Status.COMPLETED) & (status != Status.RUNNING)


def public(status: jax.Array) -> jax.Array:
    return jnp.where(status == ON_KINK, jnp.int32(Status.CONVERGED), status)


def tally(status: Any, xp: Any = np) -> Any:
    """How many elements have each status."""
    status = xp.asarray(status)
    return xp.stack([xp.sum(status == int(code)) for code in Status])


class ConvergenceWarning(RuntimeWarning):
    """A solve outside a JAX transformation ended without success."""


class Count(int):
    """An integer that the host has read, and that an `Outcome` turns into a JAX array when it is asked for."""


class Counts(tuple[int, ...]):
    """The same for several."""


class Blank(NamedTuple):
    """The same for a vector of NaN."""

    size: int
    dtype: Any


class OnDemand:
    """A field that may hold a `Count`. Returning each from the compiled call would add 4 % to a small fit."""

    def __init__(self, *default: Any) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, outcome: Any, value: Any) -> None:
        outcome.__dict__[self._name] = value

    def __get__(self, outcome: Any, owner: type) -> Any:
        if outcome is None:  # a dataclass asks for the default
            if not self._default:
                raise AttributeError(self._name)
            return self._default[0]
        value = outcome.__dict__[self._name]
        if isinstance(value, Count | Counts | Blank):
            array = np.full(value.size, np.nan, value.dtype) if isinstance(value, Blank) else np.array(value, np.int32)
            value = outcome.__dict__[self._name] = _to_device(array)
        return value


def _to_device(value: Any) -> jax.Array:
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        return jax.device_put(value)


@standard_methods
class Outcome:
    """`success` and `message`, for every kind of result."""

    status: Any = OnDemand()
    nit: Any = OnDemand()
    nfev: Any = OnDemand()
    _blame: Any  # the indices of the parameters or the rows at fault, padded with -1

    @property
    def success(self) -> jax.Array:
        """Whether this is a local solution, or the finite end of a run of set length."""
        status = self.__dict__["status"]
        return _to_device(np.bool_(status <= Status.COMPLETED)) if type(status) is Count else status <= Status.COMPLETED

    @property
    def message(self) -> Any:
        """What `status` means and what to try: a string, or an array of them for a batch."""
        message = np.array([status.message for status in Status], object)[np.asarray(self.status)]
        if self.status.ndim or self._blame is None or (status := Status(int(self.status))) not in _DETAILS:
            return message
        if not (indices := [index for index in np.asarray(self._blame).tolist() if index >= 0]):
            return message
        if status == Status.NONFINITE:
            culprits = f"row{'s' * (len(indices) > 1)} {join(list(map(str, indices)), MOST_BLAMED - 1)}"
        else:
            culprits = join(self._describe(indices), MOST_BLAMED - 1)
        what, _, advice = message.partition(". ")
        return f"{what.removesuffix('.')}. {_DETAILS[status].format(culprits)} {advice}".rstrip()

    def _describe(self, indices: list[int]) -> list[str]:
        """Some of the parameters that were solved for, as 'name = value'."""
        raise NotImplementedError
