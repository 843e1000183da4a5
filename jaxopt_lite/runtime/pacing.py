"""How much to do in one compiled call, and when a faster form of it repays its compilation."""

import itertools
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxopt_lite.compiler.callback import pass_on_interrupt
from jaxopt_lite.compiler.interpreter import interpreted
from jaxopt_lite.compiler.program import Program
from jaxopt_lite.compiler.settings import Function, cache

SLICE_SECONDS = 0.15  # Python sees Ctrl-C only between calls
_FEW_STEPS, _LONGEST = 16, 0.6  # each call maps its working memory anew, so slow steps go together for so many seconds
_IN_A_ROW, _IN_ALL = 3, 32  # calls, after which more are likely to follow

call_numbers = itertools.count()


class Series:
    """The calls of one job with different data. Counts decide and not times, so that a script repeats exactly."""

    def __init__(self, *key: Hashable) -> None:
        self.is_long, self._numbers = False, list[int]()

    def add(self, number: int) -> bool:
        """Count the call with this one of the `call_numbers`, and say whether the series is long."""
        if not self.is_long:
            is_unbroken = self._numbers[-_IN_A_ROW:] == [*range(number - _IN_A_ROW, number)]
            self._numbers.append(number)
            self.is_long = is_unbroken or len(self._numbers) > _IN_ALL
        return self.is_long


class Paced:
    """A compiled function that takes a number of steps, and how many of those filled a slice when last measured."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.steps, self.has_run = function, 1, False
        self._is_shared = jax.process_count() > 1

    def __call__(self, steps: Any, *arguments: Any) -> tuple[np.ndarray, Any]:
        """Its first result, read on the host, and all of them. `steps` is their number, or a function of the first."""
        started = time.perf_counter()
        try:
            first = np.asarray((results := self.function(*arguments))[0])
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            pass_on_interrupt(error)
            raise
        seconds = time.perf_counter() - started
        if self._is_shared and not results[0].is_fully_addressable:  # processes that work together must pause alike
            seconds = float(multihost_utils.broadcast_one_to_all(np.float32(seconds)))
        steps = max(1, steps(first) if callable(steps) else steps)
        rate = steps / seconds
        self.steps, self.has_run = int(max(1, SLICE_SECONDS * rate, min(_FEW_STEPS, _LONGEST * rate))), True
        return first, results


def tiered(function: Function) -> Function:
    """`interpreted`, and compiled once its calls with one structure of arguments are a long series."""
    series, numbers = cache(256)(Series), itertools.count()

    def prefers_xla(*arguments: Any) -> bool:
        """Not for a function on the host, which may be slow, and would keep Ctrl-C waiting."""
        parts = jax.tree.leaves(arguments, lambda part: isinstance(part, Program))
        is_on_host = any(isinstance(part, Program) and part.structure.is_on_host for part in parts)
        return not is_on_host and series(jax.tree.structure(arguments)).add(next(numbers))

    return interpreted(function, prefers_xla)
