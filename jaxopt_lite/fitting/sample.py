"""A fit cut down for the search for a start: a few hundred rows, and the parameters that are sought."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lite.compiler.passes.assertions import NO_ASSERTIONS
from jaxopt_lite.compiler.passes.loops import BOUNDED_LOOPS
from jaxopt_lite.compiler.passes.magnitudes import is_periodic
from jaxopt_lite.compiler.passes.rows import take_rows
from jaxopt_lite.compiler.passes.scalars import specialised
from jaxopt_lite.fitting.observations import Observations
from jaxopt_lite.linalg.dense import matmul

_MOST_ROWS = 512
_PEAKS = 8  # of the spectrum
_BINS = 4096


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Sample:
    problem: Any  # a `Curve`, whose start is a list of scalars
    units: jax.Array  # the sizes that the data has
    cycles: jax.Array  # the most that the rows can show, and then those that are strongest in the data
    order: jax.Array | None  # of the rows along their predictor, if there is just one

    @classmethod
    def of(cls, problem: Any, sought: Sequence[int]) -> Self:
        """The number of rows is a power of two, so that data of other lengths has the same search."""
        values, sigma, cholesky, keep = problem.observations
        model = problem.probing().function.taking(NO_ASSERTIONS).taking(BOUNDED_LOOPS)
        jac = "finite" if BOUNDED_LOOPS in model.shortcuts else problem.jac  # since it has lost its own derivatives
        shape, start, chosen = values.shape, problem.start, np.array(sought)
        predictor = model.data[0].real if model.data else jnp.ones((), start.dtype)
        sigma = sigma if cholesky is None else jnp.linalg.norm(cholesky, axis=1)
        places = predictor if predictor.shape == shape == (values.size,) else None
        arrays = jax.tree.map(lambda a: jnp.broadcast_to(a, shape), [Observations(values, sigma, None, keep), places])

        def function(x: jax.Array) -> jax.Array:
            return jnp.broadcast_to(model(x), shape)

        for axis, (rows, is_own) in _rows(shape).items():
            function = partial(take_rows, function, rows=rows, axis=axis)
            arrays = jax.tree.map(partial(jnp.take, indices=rows, axis=axis, mode="clip"), arrays)
            if not is_own.all():
                arrays[0] = arrays[0]._replace(keep=jnp.asarray(is_own) & (True if keep is None else arrays[0].keep))

        (observations, places), program = arrays, specialised(function, start, sought)
        is_kept = True if observations.keep is None else observations.keep
        order = None if places is None else jnp.argsort(jnp.where(is_kept, places, np.inf))
        size, reach = jnp.max(jnp.abs(observations.values)), jnp.nanmax(jnp.abs(predictor), initial=0)
        units = jnp.stack([1, 1, size, reach, 1 / reach, 1 / reach], dtype=start.dtype)
        box = jax.tree.map(lambda side: side[chosen], problem.box)
        problem = replace(problem, function=program, x0=list(start[chosen]), box=box, observations=observations)
        is_wavy = any(is_periodic(program.structure.graph, node) for node in program.structure.graph.nodes)
        if not is_wavy:
            cycles = jnp.full(2, _PEAKS)
        elif places is None or is_sampled(shape):
            cycles = _even_cycles(values, keep)
        else:
            cycles = _uneven_cycles(jnp.where(is_kept, places, jnp.nan), observations.values.real)
        return cls(replace(problem, values=None, free=(), jac=jac), units, cycles.astype(start.dtype), order)


def is_sampled(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) > _MOST_ROWS * max(1, len(shape)) ** 2


def _rows(shape: tuple[int, ...]) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """For each axis that needs it: the rows to take, and which of those are not mere padding."""
    sizes = [2 ** math.ceil(math.log2(n)) if len(shape) == 1 else n for n in shape]
    while sizes and is_sampled(tuple(sizes)):
        sizes[sizes.index(max(sizes))] //= 2
    chosen = {}
    for axis, (n, size) in enumerate(zip(shape, sizes, strict=True)):
        # One row from each stretch, at an irregular place so that the sample has no aliases of its own.
        spread = ((np.arange(size) + np.random.default_rng(0).random(size)) * n / size).astype(int)
        rows = spread if size < n else np.arange(size) * n // size
        if size != n:
            chosen[axis] = rows, np.diff(rows, prepend=-1) > 0 if size > n else np.ones(size, bool)
    return chosen


def _even_cycles(values: jax.Array, keep: Any) -> jax.Array:
    """The peaks count only if the rows are in order and evenly spaced. Otherwise they are guesses like any other."""
    values = values if keep is None else jnp.where(keep, values, jnp.mean(values, where=keep))
    axis = int(np.argmax(values.shape or 1))
    line = jnp.moveaxis(jnp.atleast_1d(values.real), axis, 0)
    line = line.reshape(len(line), -1)[:, 0]
    covered = np.ptp(_rows(values.shape).get(axis, [np.arange(len(line))])[0])  # by the sample
    return jnp.append(covered / 2, _peaks(jnp.abs(jnp.fft.rfft(line - jnp.mean(line)))) * covered / len(line))


def _uneven_cycles(places: jax.Array, values: jax.Array) -> jax.Array:
    """Rows can show cycles as short as twice their closer spacings. A place is NaN for a row that is dropped."""
    shares = (places - jnp.nanmin(places)) / (jnp.nanmax(places) - jnp.nanmin(places))
    gaps = jnp.diff(jnp.sort(shares))
    gaps = jnp.sort(jnp.where(gaps > 0, gaps, jnp.inf))
    most = jnp.minimum(0.5 / gaps[jnp.sum(gaps < jnp.inf) // 7], _BINS / 4) if gaps.size else 1
    in_bin = jnp.floor(shares * (_BINS - 1) + 0.5)[:, None] == jnp.arange(_BINS, dtype=shares.dtype)
    binned = matmul(values - jnp.mean(values, where=shares >= 0), in_bin.astype(values.dtype))
    power = jnp.abs(jnp.fft.rfft(binned, 2 * _BINS))[: _BINS // 2]
    return jnp.append(most, _peaks(jnp.where(jnp.arange(len(power)) <= 2 * most, power, 0)) / 2)


def _peaks(power: jax.Array) -> jax.Array:
    def strongest(power: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        peak = jnp.argmax(power)
        return jnp.where(jnp.abs(jnp.arange(len(power)) - peak) <= 1, 0, power), peak

    return lax.scan(strongest, power, length=_PEAKS)[1]
