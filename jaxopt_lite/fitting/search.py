"""The search for a start: `sample.py` cuts the fit down, and `chains.py` finds the best fit to that."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from jaxopt_lite.compiler.callback import pass_on_interrupt
from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.compiler.interpreter import interpreted
from jaxopt_lite.compiler.settings import standard_modes
from jaxopt_lite.compiler.tracing import is_eager
from jaxopt_lite.fitting.chains import Finding, best_fit
from jaxopt_lite.fitting.guesses import Guesser
from jaxopt_lite.fitting.model import expand
from jaxopt_lite.fitting.sample import Sample, is_sampled
from jaxopt_lite.runtime.pacing import tiered
from jaxopt_lite.runtime.vmap import block_size, by_element


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class _Task:
    problem: Any
    sought: tuple[int, ...] = field(metadata=STATIC)


def search(problem: Any, sought: tuple[int, ...]) -> Finding:
    """For a `Curve`. The parameters that are not `sought` keep their starts."""
    try:
        found = _run(_best, problem, sought)
    except jax.errors.JaxRuntimeError as error:  # a callback in the model has refused a guess
        pass_on_interrupt(error)
        return Finding(problem.x0, None)
    # Only a search of all the data and all the parameters can tell how well another minimum fits.
    is_whole = len(sought) == problem.count and not is_sampled(problem.observations.values.shape)
    return found if is_whole else found._replace(rival=None)


@interpreted
def note(is_fallback: Any, start: jax.Array, rival: Any) -> jax.Array:
    """What a `Fit` keeps of a search."""
    flag = jnp.where(is_fallback, 1, jnp.nan).astype(start.dtype)
    return jnp.append(flag, start * jnp.nan if rival is None else rival)


def scattered(problem: Any, count: int) -> jax.Array:
    """So many starts for a `Curve`, drawn as the search draws them."""
    return _run(_drawn, problem, tuple(range(problem.count)), np.arange(count))


def _run(function: Callable[..., Any], problem: Any, sought: tuple[int, ...], *rest: Any) -> Any:
    def run(task: _Task) -> Any:
        found = function(_sample(task), *rest)
        return found if len(sought) == problem.count else Finding(*(expand(a, sought, task.problem.x0) for a in found))

    if is_eager():
        return run(_Task(problem, sought))
    mapped = custom_vmap(run)

    @mapped.def_vmap
    @standard_modes
    def in_blocks(size: int, is_batched: Any, task: _Task) -> Any:
        """A search takes far more memory than its fit."""
        varying, apply = by_element(is_batched, task)
        found = lax.map(apply(run), varying, batch_size=min(size, block_size(problem.work * problem.count)))
        return found, jax.tree.map(lambda _: True, found)

    return mapped(lax.stop_gradient(_Task(problem, sought)))


_sample, _best = tiered(lambda task: Sample.of(task.problem, task.sought)), tiered(best_fit)


@tiered
def _drawn(sample: Sample, numbers: jax.Array) -> jax.Array:
    guesser = Guesser(sample)
    points = guesser.score(guesser.draw(numbers))[0]
    return jnp.where(jnp.isfinite(points), points, sample.problem.start)
