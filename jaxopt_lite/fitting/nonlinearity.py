"""Which parameters the data barely determines.

An error is to first order, so it means little if the model is far from linear across the interval. A parameter is
named if, within its 95 % interval, the model's slope in it falls to a tenth, grows tenfold or takes another shape;
unless that only comes from moving it without the others. Neither units nor offsets enter, and a parameter in which
the model is linear is never named.

Nothing here runs during a fit. A fit only keeps the evidence.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lite.compiler.callback import pass_on_interrupt
from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.compiler.interpreter import interpreted
from jaxopt_lite.compiler.passes.assertions import NO_ASSERTIONS
from jaxopt_lite.compiler.settings import standard_modes
from jaxopt_lite.fitting.observations import Observations
from jaxopt_lite.fitting.snapshot import MOST_TRACED
from jaxopt_lite.linalg.dense import inner, matmul, nonzero, norm
from jaxopt_lite.problems.derivatives import jacobian_products
from jaxopt_lite.problems.problem import Problem
from jaxopt_lite.problems.residuals import real_parts

_FACTOR = 10
_BLOCK = 2**18  # values to evaluate at a time


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Response(Problem):
    """How a fit's weighted residuals, or its likelihood, respond to the parameters. `x0` is None if they are flat."""

    weights: tuple[Any, ...]  # as in `Observations`, after the values
    noise: str = field(metadata=STATIC)

    def at(self, x: jax.Array) -> "Response":
        """Ready for use near the solution `x`."""
        function = self.probing().function
        near = replace(self, function=function.taking(NO_ASSERTIONS), x0=x if self.x0 is None else self.unravel(x))
        if self.noise != "poisson":
            return near
        mean, keep = function(x), self.weights[-1]
        return replace(near, weights=(jnp.sqrt(jnp.fmax(mean, jnp.nanmean(mean) / 100)), None, keep))

    def values(self, x: jax.Array) -> list[jax.Array]:
        leaves = map(Observations(None, *self.weights).whiten, jax.tree.leaves(self.function(self.unravel(x))))
        return [jnp.concatenate([part.ravel() for part in real_parts(list(leaves), x.dtype)])]

    def slope(self, x: jax.Array, direction: jax.Array) -> jax.Array:
        """The change of the residuals in this direction or, for a likelihood, the root of its curvature."""

        def change(x: jax.Array) -> list[jax.Array]:
            return jacobian_products(self, self.values, x)[1](direction)

        if self.noise != "likelihood":
            return change(x)[0]
        return jnp.sqrt(jnp.abs(jacobian_products(self, change, x)[1](direction)[0]))

    def bends(self, x: jax.Array, step: jax.Array) -> jax.Array:
        """Whether the slope along `step` is quite another somewhere within that step, either way."""
        points = self.box.clip(x + jnp.array([[0], [1], [-1], [0.45], [-0.45]], x.dtype) * step)
        slopes = lax.map(lambda point: self.slope(point, step), points)
        slopes = jnp.where(jnp.isfinite(slopes[0]), slopes, 0)
        squares = jnp.sum(slopes**2, axis=1)
        alike = _FACTOR * jnp.sum(slopes * slopes[0], axis=1) >= jnp.maximum(squares, squares[0])
        return ~jnp.all(alike & jnp.isfinite(squares))


def _is_suspect(response: Response, x: jax.Array, root: jax.Array, reach: jax.Array) -> jax.Array:
    """Whether the model bends within each parameter's interval, with the others held."""
    response, steps = response.at(x), reach * jnp.linalg.norm(root, axis=0)
    bends = lax.map(lambda i: response.bends(x, steps * (jnp.arange(x.size) == i)), jnp.arange(x.size))
    return bends & (steps > 0) & jnp.isfinite(steps)


def _is_confirmed(response: Response, x: jax.Array, root: jax.Array, reach: jax.Array) -> jax.Array:
    """Whether the others cannot make up for that, as a does for b in a·exp(b·t) where t is far from zero."""
    response, spreads = response.at(x), jnp.linalg.norm(root, axis=0)

    def finite(array: jax.Array) -> jax.Array:
        return jnp.where(jnp.isfinite(array), array, 0)

    columns = finite(lax.map(lambda step: response.slope(x, step), jnp.diag(spreads)))
    lengths = jnp.linalg.norm(columns, axis=1)
    own, values, span = jnp.linalg.svd(columns / nonzero(lengths)[:, None], full_matrices=False)
    kept = values > 16 * response.eps * values[0]
    # Each row is the direction in which only that parameter can move the residuals.
    own, span = own * jnp.where(kept, 1 / values, 0), span * kept[:, None]

    def confirm(i: jax.Array) -> jax.Array:
        trace = matmul(root[:, i], root) / nonzero(spreads[i])  # the others follow, as their correlations say
        size = norm(finite(response.slope(x, trace)))
        # Bates and Watts's curvature (1980), less the part that the others can take up.
        curve = finite(jacobian_products(response, lambda x: [response.slope(x, trace)], x)[1](trace)[0])
        within = matmul(span, curve)
        left = jnp.hypot(norm(curve - matmul(within, span)), inner(own[i], within) / nonzero(norm(own[i])))
        is_curved = reach * left / size > math.log(_FACTOR)
        # That misses a bend that is the same on both sides. It then shows within the error with the others held.
        alone = reach * size * spreads / nonzero(lengths) * (jnp.arange(x.size) == i)
        # `size` is near 1, unless the evidence is of another fit, as it is in all but one of a stack of fits.
        return (is_curved | response.bends(x, alone)) & (size < _FACTOR) & (_FACTOR * size > 1)

    return lax.map(confirm, jnp.arange(x.size))


@dataclass(frozen=True)
class _Shared:
    """The part of a `Response` that is not traced. It is not compared, so that fits of other data have one tree."""

    response: Any = field(compare=False)  # None if too much was traced
    traced: tuple[int, ...] = ()  # the places of the other leaves

    def __reduce__(self) -> Any:
        return _Shared, (None,)


@jax.tree_util.register_pytree_node_class
class Evidence:
    """A `Response`, kept with a fit. Only what was traced is among its leaves, so a batch stores shared data once."""

    def __init__(self, *fields: Any) -> None:
        self._fields = fields  # taken apart only on demand, since a small fit has no microsecond to spare

    @classmethod
    def of(cls, curve: Any, noise: Any) -> "Evidence":
        return cls(curve.function, None, curve.box, curve.jac, curve.observations[1:], noise.kind)

    @property
    def response(self) -> Any:
        """None if it was too large to keep. After `vmap`, what was traced has the batch's axes first."""
        if self._fields:
            return Response(*self._fields)
        traced, shared = self._parts
        return shared.response and _merged(shared.response, shared.traced, traced)

    @functools.cached_property
    def _parts(self) -> tuple[list[Any], _Shared]:
        leaves, tree = jax.tree.flatten(Response(*self._fields))
        places = tuple(i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer))
        if sum(leaves[i].size for i in places) > MOST_TRACED:
            return [], _Shared(None)
        rest = jax.tree.unflatten(tree, [0 if i in places else leaf for i, leaf in enumerate(leaves)])
        return [leaves[i] for i in places], _Shared(rest, places)

    def tree_flatten(self) -> tuple[list[Any], _Shared]:
        return self._parts

    @classmethod
    def tree_unflatten(cls, shared: _Shared, traced: Any) -> "Evidence":
        evidence = cls()
        evidence._parts = list(traced), shared
        return evidence

    def __reduce__(self) -> Any:
        return self.tree_unflatten, self._parts[::-1]

    @standard_modes
    def barely_determined(self, x: Any, root: Any, reach: Any, wanted: np.ndarray) -> np.ndarray:
        """For the `wanted` fits of a batch. `root` is of the covariance for unit noise, and `reach` scales it."""
        (traced, shared), found = self._parts, np.zeros((wanted.size, x.shape[-1]), bool)
        if shared.response is None:
            return found.reshape(x.shape)
        inputs = jax.tree.map(
            lambda a: np.reshape(np.asarray(a), (wanted.size, *a.shape[wanted.ndim :])),
            (traced, x, root, reach),
        )
        found[wanted.ravel()] = True
        block = int(np.clip(_BLOCK // shared.response.work, 1, 256)) if wanted.ndim else 1
        for test in _is_suspect, _is_confirmed:
            rows = np.flatnonzero(found.any(axis=1))
            for chosen in (rows[start : start + block] for start in range(0, len(rows), block)):
                parts = jax.tree.map(lambda a: a[np.resize(chosen, block)], inputs)  # noqa: B023
                try:
                    found[chosen] &= np.asarray(_each(test, shared.traced)(shared.response, *parts))[: len(chosen)]
                except jax.errors.JaxRuntimeError as error:  # a callback in the model has refused a far point
                    pass_on_interrupt(error)
                    found[chosen] = False
        return found.reshape(x.shape)


def _merged(shared: Response, places: tuple[int, ...], traced: list[Any]) -> Response:
    (leaves, tree), own = jax.tree.flatten(shared), dict(zip(places, traced, strict=True))
    return jax.tree.unflatten(tree, [own.get(i, leaf) for i, leaf in enumerate(leaves)])


@functools.cache
def _each(test: Any, places: tuple[int, ...]) -> Callable[..., jax.Array]:
    def one(shared: Response, traced: list[Any], *solution: jax.Array) -> jax.Array:
        return test(_merged(shared, places, traced), *solution)

    return interpreted(jax.vmap(one, (None, 0, 0, 0, 0)))
