"""A user's function that JAX cannot trace, as NumPy calls it: its values, and its derivatives of any order."""

import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxopt_lite.compiler.differences import Local, slopes

_NUMPY, _JAX = (np.ndarray, np.generic), (jax.Array, jax.ShapeDtypeStruct)
_numbers = itertools.count(1)
_functions: "weakref.WeakValueDictionary[int, HostFunction]" = weakref.WeakValueDictionary()


def is_array(leaf: Any) -> bool:
    return leaf.dtype.kind in "biufc" if isinstance(leaf, _NUMPY) else isinstance(leaf, _JAX)


class Witness(NamedTuple):
    """One call of a function, by which to tell later whether it still computes the same."""

    tree: Any
    leaves: list[Any]
    parts: list[np.ndarray]  # of the result

    def matches(self, function: Callable[..., Any]) -> bool:
        parts = HostFunction(function, self.tree, self.leaves).witness.parts
        return [now.shape for now in parts] == [then.shape for then in self.parts] and all(
            np.allclose(now, then, 1e-6, 0, equal_nan=True) for now, then in zip(parts, self.parts, strict=True)
        )


class _Ticket(np.ndarray):
    function: "HostFunction"


class HostFunction:
    """Made by one call, which shows the layout of the result. From then on that is one real vector.

    Compiled code knows it only by the number on a `ticket`, so that one program serves all functions of a layout.
    """

    advice = ""  # on the line that JAX could not trace
    restored: Callable[[], Callable[..., Any]] | None = None  # gives the function as it was, for later probes
    _jac: Callable[..., Any] | None = None
    _bounds: np.ndarray | None = None

    @np.errstate(all="ignore")
    def __init__(self, function: Callable[..., Any], tree: Any, leaves: list[Any]) -> None:
        self.function, self._tree, self._leaves = function, tree, leaves
        self._places = [i for i, leaf in enumerate(leaves) if is_array(leaf)]
        self._parameters: dict[int, np.ndarray] = {}  # by operand: the places of its values among the parameters
        self._lock = threading.RLock()  # a batch has several threads, and the function may keep a work space
        started = time.perf_counter()
        result = function(*tree.unflatten([leaf.copy()[()] if is_array(leaf) else leaf for leaf in leaves]))
        self.seconds, (parts, self.output) = time.perf_counter() - started, _flatten(result)
        self.witness = Witness(tree, leaves, parts := [_inexact(part) for part in parts])
        self.layout = self.output, *((part.shape, part.dtype) for part in parts)
        self._is_plain = self.output.num_nodes == len(parts) == 1 and parts[0].dtype.kind == "f"
        self.size = sum(part.size * (1 + (part.dtype.kind == "c")) for part in parts)
        self._eps = max((float(np.finfo(part.dtype).eps) for part in parts), default=0.0)

    def ticket(self) -> np.ndarray:
        """The function lives as long as this array, which a program or a jaxpr holds."""
        owner = _Ticket(1, np.int32)
        owner[0], owner.function = (number := next(_numbers) % (2**31 - 1) + 1), self
        _functions[number] = self
        return owner.view(np.ndarray)

    @staticmethod
    def of(leaf: Any) -> "HostFunction | None":
        """The function whose ticket this is."""
        return leaf.base.function if type(leaf) is np.ndarray and type(leaf.base) is _Ticket else None

    def guide(self, arguments: slice, jac: Any, bounds: Any, free: Sequence[int] | None = None) -> None:
        """Say which `arguments` hold the parameters, and give the Jacobian by them if `jac` is a function.

        `bounds` is a pair of vectors or of None, over the values of those arguments or over the `free` ones.
        """
        self._jac = jac if callable(jac) else None
        is_bounded = not any(side is None or isinstance(side, jax.core.Tracer) for side in bounds)
        if self._jac is None and not is_bounded:
            return
        chosen, count = jax.tree.leaves(self._tree.unflatten(range(len(self._leaves)))[arguments]), 0
        for operand, place in enumerate(self._places):
            if place in chosen:
                self._parameters[operand] = np.arange(count, count := count + self._leaves[place].size)
        if is_bounded:  # the last column is for the other arguments
            self._bounds = np.repeat([[-np.inf], [np.inf]], count + 1, axis=1)
            self._bounds[:, slice(count) if free is None else list(free)] = bounds

    @property
    def note(self) -> str:
        """For a summary."""
        way = "finite differences" if self._jac is None else "the given jac"
        gain = "exact derivatives and speed" if self._jac is None else "speed"
        return f"JAX cannot trace the function, so it ran on the host with {way}. For {gain}, change {self.advice}"

    @staticmethod
    def numbered(number: int) -> "HostFunction":
        if (function := _functions.get(number)) is None:
            raise RuntimeError("This program calls a NumPy function that no longer exists. Compile it again.")
        return function

    def values(self, operands: Sequence[np.ndarray], is_probe: bool) -> np.ndarray:
        """At a probe, which is a point that no method has stepped to, any error counts as NaN."""
        with self._lock:
            return self._evaluator(operands, (), is_probe, [] if is_probe else None)(_NOTHING)

    def derivative(
        self,
        operands: Sequence[np.ndarray],
        value: np.ndarray | None,
        orders: Sequence[tuple[tuple[int, ...], np.ndarray | None]],
        is_probe: bool,
    ) -> np.ndarray:
        """A derivative for each of the `orders`, from the innermost, as a vector with the outermost's axis first.

        An order names the operands that vary, and has a direction in each row, or None for all their axes.
        """
        *inner, (varied, directions) = orders
        with self._lock:
            if not inner and self._jac is not None and self._parameters.keys() >= set(varied):
                columns = self._jacobian(operands, is_probe)[np.concatenate([self._parameters[k] for k in varied])]
                return (columns if directions is None else directions @ columns).ravel()
            eps = max(self._eps, *[_EPS[operands[k].itemsize] for k in varied])
            x = np.concatenate([operands[k] for k in varied], axis=None, dtype=float)
            errors: list[Exception] = []
            function: Callable[[np.ndarray], np.ndarray]
            if inner:
                function = partial(self._moved_derivative, operands, varied, inner)
                center = self.derivative(operands, value, inner, is_probe)
                eps **= (2 / 3) ** (len(inner) - (self._jac is not None))
            else:
                function = self._evaluator(operands, varied, is_probe, errors)
                center = function(x) if value is None else value
            found = slopes(Local(function, x, center, eps, self._bounds_of(operands, varied)), directions)
            if errors and np.isnan(found[:, np.isfinite(center)]).any() and not is_probe:
                raise errors[0]  # on both sides, so it marks no edge
            return found.ravel()

    def _moved_derivative(
        self, operands: Sequence[np.ndarray], varied: Sequence[int], orders: Any, point: np.ndarray
    ) -> np.ndarray:
        moved = {k: point[place].astype(operands[k].dtype) for k, place in _places(operands, varied)}
        return self.derivative([moved.get(k, operand) for k, operand in enumerate(operands)], None, orders, True)

    def _bounds_of(self, operands: Sequence[np.ndarray], varied: Sequence[int]) -> np.ndarray | None:
        if self._bounds is None:
            return None
        places = [self._parameters[k] if k in self._parameters else np.full(operands[k].size, -1) for k in varied]
        return self._bounds[:, np.concatenate(places)]

    def _arguments(self, operands: Sequence[np.ndarray]) -> list[Any]:
        leaves = self._leaves.copy()
        for place, operand in zip(self._places, operands, strict=True):
            leaves[place] = operand if operand.ndim else operand[()]
        return leaves

    def _evaluator(
        self, operands: Sequence[np.ndarray], varied: Sequence[int], is_probe: bool, errors: list[Exception] | None
    ) -> Callable[[np.ndarray], np.ndarray]:
        """The function of one vector that holds the `varied` operands. Any `errors` are collected, and count as NaN.

        Each call gets copies, which it may change, and may return the same array each time.
        """
        function = self.restored() if is_probe and self.restored else self.function
        leaves, unflatten, size, is_plain = self._arguments(operands), self._tree.unflatten, self.size, self._is_plain
        places = [(self._places[k], place) for k, place in _places(operands, varied)]
        arrays = [(self._places[k], a) for k, a in enumerate(operands) if a.ndim and k not in varied]

        def evaluate(point: np.ndarray) -> np.ndarray:
            for i, place in places:
                leaves[i] = point[place]
            for i, array in arrays:
                leaves[i] = array.copy()
            try:
                found = function(*unflatten(leaves))
                is_ready = is_plain and type(found) is np.ndarray and found.size == size and found.dtype is _FLOAT
                return found.flatten() if is_ready else self._vector(found)
            except Exception as error:
                if not _is_nan(error):
                    if errors is None:
                        raise
                    errors.append(error)
                return np.full(size, np.nan)

        return evaluate

    def _vector(self, result: Any) -> np.ndarray:
        if isinstance(result, float) and self.size == 1:
            return np.array([result])
        parts, then = _flatten(result)[0], self.witness.parts
        if [np.size(part) for part in parts] != [part.size for part in then]:
            raise ValueError(
                f"The function returned shape {_shapes(then)} at the start, and {_shapes(parts)} at another point. "
                "Return the same shape everywhere, with NaN where there is no value, as after an integrator has failed."
            )
        return np.concatenate([_real(np.ravel(now), old) for now, old in zip(parts, then, strict=True)], dtype=float)

    def _jacobian(self, operands: Sequence[np.ndarray], is_probe: bool) -> np.ndarray:
        """With a row for each parameter."""
        assert self._jac is not None
        count, parts = sum(map(len, self._parameters.values())), self.witness.parts
        rows = sum(part.size for part in parts)
        try:
            found = self._jac(*self._tree.unflatten(self._arguments([operand.copy() for operand in operands])))
        except Exception as error:
            if not (is_probe or _is_nan(error)):
                raise
            return np.full((count, self.size), np.nan)
        found = found.toarray() if hasattr(found, "toarray") else found
        matrix = np.concatenate(jax.tree.leaves(found), axis=None) if isinstance(found, dict) else np.asarray(found)
        if matrix.size != rows * count or (min(rows, count) > 1 and matrix.shape[-1] != count):
            wanted = (count,) if rows == 1 else (rows, count)
            raise ValueError(
                f"jac returned shape {matrix.shape}. Return {wanted}, with the parameters along the last axis."
            )
        columns = matrix.reshape(rows, count).T
        if self._is_plain:
            return columns
        blocks = np.split(columns, np.cumsum([part.size for part in parts])[:-1], axis=1)
        return np.hstack([_real(block, part) for block, part in zip(blocks, parts, strict=True)])


_NOTHING, _FLOAT = np.empty(0), np.dtype(float)
_OUT_OF_DOMAIN = (
    "math domain",
    "expected a positive input",
    "expected a nonnegative input",
)  # Python 3.14 has the last
_EPS = {np.dtype(kind).itemsize: float(np.finfo(kind).eps) for kind in (np.float16, np.float32, np.float64)}


def _places(operands: Sequence[np.ndarray], varied: Sequence[int]) -> list[tuple[int, Any]]:
    """For each varied operand, the index that takes it from a vector of them all."""
    found, end = list[tuple[int, Any]](), 0
    for k in varied:
        shape = operands[k].shape
        found.append((k, np.arange(end, end + math.prod(shape)).reshape(shape) if shape else end))
        end += operands[k].size
    return found


def _flatten(result: Any) -> tuple[list[Any], Any]:
    """A list of numbers is one array, as it is for SciPy."""
    return jax.tree.flatten(result, lambda node: type(node) is list and all(np.isscalar(item) for item in node))


def _inexact(part: Any) -> np.ndarray:
    array = np.array(_unmasked(part))
    if array.dtype.kind not in "biufc":
        raise TypeError(f"The function returned {type(part).__name__}. Return numbers, or arrays of them.")
    return array if array.dtype.char in "fdFD" else array.astype(complex if array.dtype.kind == "c" else float)


def _unmasked(part: Any) -> Any:
    return np.where(part.mask, np.nan, part.data) if isinstance(part, np.ma.MaskedArray) else part


def _real(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Real parts and then imaginary ones. A real function that turns complex has left its domain."""
    values = _unmasked(values)
    if like.dtype.kind == "c":
        return np.concatenate([values.real, values.imag], axis=-1)
    return np.where(values.imag == 0, values.real, np.nan) if values.dtype.kind == "c" else values


def _shapes(parts: Sequence[Any]) -> str:
    return ", ".join(str(np.shape(part)) for part in parts)


def _is_nan(error: Exception) -> bool:
    """Whether this is how Python's own arithmetic says what NumPy says with infinity or NaN."""
    return type(error) is OverflowError or (type(error) is ValueError and str(error).startswith(_OUT_OF_DOMAIN))
