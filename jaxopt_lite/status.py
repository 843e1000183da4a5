"""How a solve ended, and what to do about it."""

import enum
from typing import Any

import jax
import numpy as np

from jaxopt_lite.engine.settings import standard_methods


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
        "The iterates run off to infinity. The problem may have no finite solution: add bounds, or try "
        "another start. With a fixed learning rate, lower it."
    ),
    Status.SADDLE: "The gradient vanishes, but at a saddle point or a maximum. Try another start.",
    Status.PLATEAU: (
        "The function does not respond to some parameter here, so this point cannot be shown to be a "
        "solution. Start closer, where every parameter has an effect."
    ),
    Status.NO_ROOT: (
        "The search ended where the function is not zero: at a local minimum of its size, or at a pole. There may "
        "be no root. Try another start or, for one unknown, a bracket."
    ),
    Status.NO_SIGN_CHANGE: "The function has the same sign at both ends of the bracket. Move or widen the bracket.",
    Status.STOPPED: "Stopped by the callback before converging.",
    Status.SKIPPED: "Left out by `where`.",
    Status.RUNNING: "Still running.",
}


def has_failed(status: Any) -> Any:
    return (status > Status.COMPLETED) & (status != Status.RUNNING)


def tally(status: Any, xp: Any = np) -> Any:
    """How many elements have each status."""
    status = xp.asarray(status)
    return xp.stack([xp.sum(status == int(code)) for code in Status])


class ConvergenceWarning(RuntimeWarning):
    """A solve outside a JAX transformation ended without success."""


@standard_methods
class Outcome:
    """`success` and `message`, for every kind of result."""

    status: jax.Array

    @property
    def success(self) -> jax.Array:
        """Whether this is a local solution, or the finite end of a run of set length."""
        return self.status <= Status.COMPLETED

    @property
    def message(self) -> Any:
        """What `status` means and what to try: a string, or an array of them for a batch."""
        return np.array([status.message for status in Status], object)[np.asarray(self.status)]
