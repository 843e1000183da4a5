"""The operation that calls a `HostFunction`, with its rules for `jit`, `vmap` and derivatives.

Its operands are a ticket and the arrays among the arguments. For a derivative, the function's value follows, and a
matrix of directions for each order. All have the same number of leading axes from `vmap`, on which they broadcast.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxopt_lite.compiler.callback import call_host
from jaxopt_lite.compiler.host_function import HostFunction
from jaxopt_lite.compiler.program import HOST_CALL, Shortcut
from jaxopt_lite.compiler.settings import standard_modes

_host_call = core.Primitive(HOST_CALL)


class _Request(NamedTuple):
    size: int  # of the function's values
    dtype: Any
    orders: tuple[tuple[int, ...], ...] = ()  # the arrays that each derivative is by, from the innermost
    depth: int = 0  # leading axes
    is_probe: bool = False

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The operands that give the point, and the directions. A matrix without columns stands for the identity."""
        first = len(operands) - len(self.orders)
        return operands[:first], operands[first:]

    def shape(self, operands: Sequence[Any]) -> tuple[int, ...]:
        leading = np.broadcast_shapes(*(operand.shape[: self.depth] for operand in operands)) if self.depth else ()
        return *leading, *[directions.shape[-2] for directions in self.split(operands)[1][::-1]], self.size


# Our own looks at a function, in a search or a check, may go where it raises an error. That counts as NaN there.
PROBING = Shortcut(
    lambda graph, node: node.name == HOST_CALL,
    lambda node, operands: (node.apply(operands, callback=node.params["callback"]._replace(is_probe=True)), None),
)


def call_on_host(function: HostFunction, ticket: Any, arrays: Sequence[Any]) -> Any:
    """The result of the function, for these arrays among its arguments."""
    parts = function.witness.parts
    dtypes = [jax.dtypes.canonicalize_dtype(part.dtype) for part in parts]
    request = _Request(function.size, np.result_type(np.float32, *(np.finfo(dtype).dtype for dtype in dtypes)))
    vector, results, end = _host_call.bind(ticket, *arrays, callback=request), [], 0
    for part, dtype in zip(parts, dtypes, strict=True):
        values = vector[end : (end := end + part.size)]
        if dtype.kind == "c":
            values = lax.complex(values, vector[end : (end := end + part.size)])
        results.append(values.reshape(part.shape).astype(dtype))
    return function.output.unflatten(results)


@np.errstate(all="ignore")
def in_numpy(*operands: np.ndarray, callback: _Request) -> np.ndarray:
    if not callback.depth:
        return _answer(operands, callback).reshape(callback.shape(operands))
    found = np.empty(callback.shape(operands), callback.dtype)
    leading = found.shape[: callback.depth]
    whole = [np.broadcast_to(operand, leading + operand.shape[callback.depth :]) for operand in operands]
    for index in np.ndindex(leading):
        found[index] = _answer([operand[*index, ...] for operand in whole], callback).reshape(found[index].shape)
    return found


def _answer(operands: Sequence[np.ndarray], request: _Request) -> np.ndarray:
    function = HostFunction.numbered(operands[0].item())
    if not request.orders:
        return function.values(operands[1:], request.is_probe).astype(request.dtype, copy=False)
    (_, *arrays, value), directions = request.split(operands)
    orders = [
        (varied, rows if rows.shape[1] else None) for varied, rows in zip(request.orders, directions, strict=True)
    ]
    return function.derivative(arrays, value, orders, request.is_probe).astype(request.dtype, copy=False)


def _compiled(*operands: jax.Array, callback: _Request) -> jax.Array:
    like = jax.ShapeDtypeStruct(callback.shape(operands), callback.dtype)
    return call_host(partial(in_numpy, callback=callback), like, *operands)


@standard_modes
def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, callback: _Request) -> tuple[Any, Any]:
    result, (point, directions), depth = (
        _host_call.bind(*operands, callback=callback),
        callback.split(operands),
        callback.depth,
    )
    changes = [
        _host_call.bind(*operands[:i], tangents[i], *operands[i + 1 :], callback=callback)
        for i in range(len(point), len(operands))
        if type(tangents[i]) is not ad.Zero
    ]
    point = point if callback.orders else [*point, result]
    moving = {k: t for k, t in enumerate(tangents[1 : len(point) - 1]) if type(t) is not ad.Zero and t.size}
    if any(map(jnp.iscomplexobj, moving.values())):
        raise TypeError("A function that JAX cannot trace has no derivative by a complex argument. Pass its two parts.")
    if moving:
        leading = np.broadcast_shapes(*(t.shape[:depth] for t in moving.values()))
        rows = [
            jnp.broadcast_to(t, leading + t.shape[depth:]).reshape(*leading, 1, math.prod(t.shape[depth:]))
            for t in moving.values()
        ]
        request = callback._replace(orders=(*callback.orders, tuple(moving)))
        changes.append(_host_call.bind(*point, *directions, jnp.concatenate(rows, -1), callback=request).squeeze(depth))
    return result, sum(changes[1:], changes[0]) if changes else jnp.zeros_like(result)


@standard_modes
def _transpose(cotangent: Any, *operands: Any, callback: _Request) -> list[Any]:
    """By one matrix of directions. That takes the derivative along every axis."""
    (i,) = (i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand))
    found, kind, depth = [None] * len(operands), operands[i].aval, callback.depth
    if type(cotangent) is ad.Zero:
        return found
    identity = jnp.zeros((*[1] * depth, kind.shape[-1], 0), kind.dtype)
    whole = _host_call.bind(*operands[:i], identity, *operands[i + 1 :], callback=callback)
    axis = depth + len(operands) - 1 - i
    weights, whole = jnp.moveaxis(cotangent, axis, depth), jnp.moveaxis(whole, axis, depth)
    weights, whole = jnp.expand_dims(weights, depth + 1), jnp.expand_dims(whole, depth)
    shared = [k for k in range(depth) if kind.shape[k] == 1]
    # A row that has been dropped has no weight, and may be NaN.
    total = jnp.where(weights == 0, 0, weights * whole).sum([*shared, *range(depth + 2, whole.ndim)])
    return [*found[:i], total.reshape(kind.shape).astype(kind.dtype), *found[i + 1 :]]


@standard_modes
def _batch(operands: Sequence[Any], axes: Sequence[Any], *, callback: _Request) -> tuple[Any, int]:
    """More directions at one point join their matrix, and anything else gets a leading axis."""
    (i, *others), depth = (i for i, axis in enumerate(axes) if axis is not None), callback.depth
    if others or i < len(operands) - len(callback.orders):
        operands = [
            a[None] if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(operands, axes, strict=True)
        ]
        return _host_call.bind(*operands, callback=callback._replace(depth=depth + 1)), 0
    rows, axis = jnp.moveaxis(operands[i], axes[i], depth), depth + len(operands) - 1 - i
    *leading, size, count, width = rows.shape
    found = _host_call.bind(
        *operands[:i], rows.reshape(*leading, size * count, width), *operands[i + 1 :], callback=callback
    )
    return found.reshape(*found.shape[:axis], size, count, *found.shape[axis + 1 :]), axis


_host_call.def_impl(lambda *operands, callback: jnp.asarray(in_numpy(*map(np.asarray, operands), callback=callback)))
_host_call.def_abstract_eval(lambda *kinds, callback: jax.core.ShapedArray(callback.shape(kinds), callback.dtype))
mlir.register_lowering(_host_call, mlir.lower_fun(_compiled, multiple_results=False))
ad.primitive_jvps[_host_call], ad.primitive_transposes[_host_call] = _jvp, _transpose
batching.primitive_batchers[_host_call] = _batch
