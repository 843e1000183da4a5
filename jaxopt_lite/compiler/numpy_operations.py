"""JAX's operations, in NumPy. Each takes `op`, which has the node's parameters and its result's `shape` and `dtype`."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
from jax import lax

from jaxopt_lite.compiler.graph import Graph, Node
from jaxopt_lite.compiler.primitives import names

Operation = Callable[[list[Any]], list[Any]]

_SAME_NAME = names(
    "abs acos acosh add asin asinh atan atan2 atanh cbrt ceil conj cos cosh exp exp2 expm1 floor imag log log1p log2 "
    "nextafter pow real sign sin sinh sqrt square tan tanh"
)
_RENAMED = (
    "add_any:add and:bitwise_and eq:equal ge:greater_equal gt:greater is_finite:isfinite le:less_equal lt:less "
    "max:maximum min:minimum mul:multiply ne:not_equal neg:negative not:invert or:bitwise_or rem:fmod sub:subtract "
    "xor:bitwise_xor copy:asarray stop_gradient:asarray"
)
_SPECIAL = (
    "bessel_i0e:i0e bessel_i1e:i1e digamma:digamma erf:erf erf_inv:erfinv erfc:erfc igamma:gammainc "
    "igammac:gammaincc lgamma:gammaln polygamma:polygamma"
)
_UFUNCS = {name: name for name in _SAME_NAME} | dict(pair.split(":") for pair in _RENAMED.split())
_SPECIAL_FUNCTIONS = dict(pair.split(":") for pair in _SPECIAL.split())


def _spread(op: Any, x: Any, axes: Sequence[int]) -> np.ndarray:
    """`x` along some axes of the result, and repeated along the others."""
    result = np.empty(op.shape, op.dtype)
    result[...] = x.transpose(np.argsort(axes) if axes else ())[
        tuple(slice(None) if axis in axes else None for axis in range(result.ndim))
    ]
    return result


def _window(x: Any, starts: Sequence[Any], sizes: Sequence[int]) -> tuple[slice, ...]:
    starts = [min(max(int(start), 0), n - size) for start, n, size in zip(starts, x.shape, sizes, strict=True)]
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def _updated(op: Any, x: Any, part: Any, *starts: Any) -> np.ndarray:
    result = np.array(x)
    result[_window(x, starts, part.shape)] = part
    return result


def _pad(op: Any, x: Any, value: Any) -> np.ndarray:
    for axis, (low, _, between) in enumerate(op.padding_config):
        places = low + (between + 1) * np.arange(x.shape[axis])
        inside = (places >= 0) & (places < op.shape[axis])
        padded = np.full((*x.shape[:axis], op.shape[axis], *x.shape[axis + 1 :]), value)
        padded[(slice(None),) * axis + (places[inside],)] = x.compress(inside, axis)
        x = padded
    return x


def _dot(op: Any, a: Any, b: Any) -> np.ndarray:
    (summed_a, summed_b), (shared_a, shared_b) = op.dimension_numbers
    partners = dict(zip((*summed_b, *shared_b), (*summed_a, *shared_a), strict=True))
    left, right = list(range(a.ndim)), [partners.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    kept = [*shared_a, *(axis for axis in left + right if axis not in partners.values())]
    return np.einsum(a, left, b, right, kept, dtype=op.dtype, casting="unsafe")


def gather(op: Any, x: Any, starts: Any) -> np.ndarray:
    axes, grid = op.dimension_numbers, np.indices(op.shape, sparse=True)
    batch = [line for axis, line in enumerate(grid) if axis not in axes.offset_dims]
    kept = [axis for axis in range(x.ndim) if axis not in (*axes.collapsed_slice_dims, *axes.operand_batching_dims)]
    index = dict(zip(kept, (grid[axis] for axis in axes.offset_dims), strict=True))
    index.update(zip(axes.operand_batching_dims, (batch[i] for i in axes.start_indices_batching_dims), strict=True))
    is_inside = np.True_
    for column, axis in enumerate(axes.start_index_map):
        start = starts[(*batch, column)].astype(np.int64)
        clipped = start.clip(0, x.shape[axis] - op.slice_sizes[axis])
        index[axis], is_inside = index.get(axis, 0) + clipped, is_inside & (start == clipped)
    found = np.broadcast_to(x[tuple(index.get(axis, 0) for axis in range(x.ndim))], op.shape)
    return np.where(is_inside, found, op.fill_value) if op.mode == lax.GatherScatterMode.FILL_OR_DROP else found


def _fft(op: Any, x: Any) -> np.ndarray:
    transform = getattr(np.fft, lax.FftType(op.fft_type).name.lower() + "n")
    return transform(x, op.fft_lengths, range(-len(op.fft_lengths), 0))


def _sort(op: Any, *arrays: Any) -> list[np.ndarray]:
    order = np.lexsort(arrays[: op.num_keys][::-1], op.dimension)
    return [np.take_along_axis(array, order, op.dimension) for array in arrays]


def _svd(op: Any, x: Any) -> list[np.ndarray]:
    is_finite = np.isfinite(x).all(axis=(-2, -1), keepdims=True)  # or NumPy raises
    left, values, right = np.linalg.svd(np.where(is_finite, x, 0), op.full_matrices)
    values = np.where(is_finite[..., 0], values, np.nan)
    return [values, *(np.where(is_finite, side, np.nan) for side in (left, right) if op.compute_uv)]


def _round(op: Any, x: Any) -> np.ndarray:
    goes_away = (op.rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO) & (np.abs(x) % 1 == 0.5)
    return np.where(goes_away, x + np.copysign(0.5, x), np.rint(x))


def _ends(dtype: np.dtype) -> tuple[Any, Any]:
    return (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (dtype.kind != "b" and -np.inf, np.inf)


def _convert(op: Any, x: Any) -> np.ndarray:
    if op.dtype.kind not in "iu" or x.dtype.kind not in "fc":
        return (x if op.dtype.kind in "cb" else x.real).astype(op.dtype)
    x, (least, most) = np.nan_to_num(x.real), _ends(op.dtype)  # XLA saturates
    return np.where(x >= most, most, np.maximum(x, least).astype(op.dtype))


_OTHERS: dict[str, Callable[..., Any]] = {
    "argmax": lambda op, x: np.argmax(x, *op.axes),
    "argmin": lambda op, x: np.argmin(x, *op.axes),
    "bitcast_convert_type": lambda op, x: np.frombuffer(x.tobytes(), op.dtype).reshape(op.shape),
    "broadcast_in_dim": lambda op, x: _spread(op, x, op.broadcast_dimensions),
    "clamp": lambda op, low, x, high: np.minimum(np.maximum(x, low), high),
    "complex": lambda op, real, imag: np.stack(np.broadcast_arrays(real, imag), -1).view(op.dtype)[..., 0],
    "concatenate": lambda op, *parts: np.concatenate(parts, op.dimension),
    "convert_element_type": _convert,
    "cumsum": lambda op, x: np.flip(np.flip(x, op.axis).cumsum(op.axis), op.axis) if op.reverse else x.cumsum(op.axis),
    "div": lambda op, a, b: a / b if op.dtype.kind in "fc" else (a - np.fmod(a, b)) // b,
    "dot_general": _dot,
    "dynamic_slice": lambda op, x, *starts: x[_window(x, starts, op.shape)],
    "dynamic_update_slice": _updated,
    "fft": _fft,
    "gather": gather,
    "integer_pow": lambda op, x: x**op.y,
    "iota": lambda op: _spread(op, np.arange(op.shape[op.dimension]), [op.dimension]),
    "logistic": lambda op, x: 1 / (1 + np.exp(-x)),
    "one_minus_square": lambda op, x: (1 - x) * (1 + x),
    "optimization_barrier": lambda op, *values: values,
    "pad": _pad,
    "platform_index": lambda op: next(i for i, served in enumerate(op.platforms) if not served or "cpu" in served),
    "polynomial": lambda op, x, *terms: reduce(lambda total, term: total * x + term, terms[::-1]) + np.zeros_like(x),
    "qr": lambda op, x: np.linalg.qr(x, "complete" if op.full_matrices else "reduced"),
    "reduce_and": lambda op, x: np.bitwise_and.reduce(x, op.axes),
    "reduce_max": lambda op, x: x.max(op.axes, initial=_ends(op.dtype)[0]),
    "reduce_min": lambda op, x: x.min(op.axes, initial=_ends(op.dtype)[1]),
    "reduce_or": lambda op, x: np.bitwise_or.reduce(x, op.axes),
    "reduce_prod": lambda op, x: x.prod(op.axes),
    "reduce_sum": lambda op, x: x.sum(op.axes),
    "reshape": lambda op, x: (x.transpose(op.dimensions) if op.dimensions else x).reshape(op.shape),
    "rev": lambda op, x: np.flip(x, op.dimensions),
    "round": _round,
    "rsqrt": lambda op, x: 1 / np.sqrt(x),
    "select_n": lambda op, which, *cases: np.where(which, *cases[::-1]) if len(cases) == 2 else np.choose(which, cases),
    "shift_right_logical": lambda op, *pair: np.right_shift(*(a.astype(f"u{op.dtype.itemsize}") for a in pair)),
    "slice": lambda op, x: x[tuple(map(slice, op.start_indices, op.limit_indices, op.strides or [1] * x.ndim))],
    "sort": _sort,
    "split": lambda op, x: np.split(x, np.cumsum(op.sizes)[:-1], op.axis),
    "squeeze": lambda op, x: x.reshape(op.shape),
    "stack": lambda op, *parts: np.stack(parts, op.axis),
    "svd": _svd,
    "tile": lambda op, x: np.tile(x, op.reps),
    "transpose": lambda op, x: x.transpose(op.permutation),
    "unstack": lambda op, x: np.unstack(x, axis=op.axis),
}


def in_numpy(graph: Graph, node: Node, dtype: Any = None) -> Operation:
    """The node as a function from its operands to its results. Raises `NotImplementedError` if there is none.

    A node that only rearranges values may be given another `dtype`.
    """
    name, dtypes = node.name, [dtype or graph.dtypes[slot] for slot in node.outputs]
    if name in _UFUNCS:
        function = getattr(np, _UFUNCS[name])
    elif name in _SPECIAL_FUNCTIONS:
        function = getattr(importlib.import_module("scipy.special"), _SPECIAL_FUNCTIONS[name])
    elif name in _OTHERS and not node.params.get("pivoting") and not node.params.get("subset_by_index"):
        result = {"shape": graph.shapes[node.outputs[0]], "dtype": dtypes[0]}
        function = partial(_OTHERS[name], SimpleNamespace(**node.params | result))
    else:
        raise NotImplementedError(name)
    if node.primitive.multiple_results:
        return lambda operands: list(map(np.asarray, function(*operands), dtypes))
    return lambda operands: [np.asarray(function(*operands), dtypes[0])]
