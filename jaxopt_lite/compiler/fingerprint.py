"""Proof that a function computes what it did last time, so that tracing it again can be skipped.

A fingerprint holds the function's code and every outside value that the code can read. Anything that could
change unseen (a large array, an object, a module passed around whole) has no fingerprint, and is traced each call.
"""

import builtins
import contextlib
import dis
import functools
import sys
import weakref
from collections.abc import Hashable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxopt_lite.compiler.platform import on_cpu

_DEPTH = 8  # also ends recursive functions
_ITEMS = 64
_VALUES = 4096  # in an array; comparing more would take a noticeable part of the time that tracing does
_PLAIN = frozenset({type(None), bool, int, str, bytes, range, type(...)})
_JITTED = type(jax.jit(abs))
_PURE_MODULES = ("jax.numpy", "jax.lax", "jax.nn", "jax.scipy", "math", "jaxopt_lite", "diffrax", "optimistix")
_PURE_BUILTINS = (
    "abs all any bool complex dict enumerate float int isinstance len list map max min pow range reversed "
    "round slice sorted sum tuple zip TypeError ValueError"
)
_OPAQUE_OPCODES = frozenset({"IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_BUILD_CLASS"})

# Where a name lives (the index of a closure cell, or the name of a global), and the attributes read from it.
Read = tuple[int | str, tuple[str, ...]]


class _UnprovableError(Exception):
    """A value could change without its fingerprint changing."""


def fingerprint(value: Any) -> Hashable | None:
    """A key that is equal for two values only if they behave alike, or None if that cannot be shown."""
    try:
        return (_print(value, _DEPTH),)
    except _UnprovableError:
        return None


def _print(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is float or kind is complex:
        return repr(value)  # tells 0.0 from -0.0, and NaN equals itself
    if id(value) in _pure_functions(len(sys.modules)):
        return value
    if depth:
        if kind is FunctionType:
            return _print_function(value, depth - 1)
        if (kind is tuple or kind is list) and len(value) <= _ITEMS:
            return kind, *[_print(item, depth - 1) for item in value]
        if kind is dict:
            return kind, _print(tuple(value.items()), depth)
        if kind is functools.partial:
            return kind, _print((value.func, value.args, value.keywords), depth)
    if kind is _JITTED:
        return weakref.ref(value)  # it replays its own first trace, for us as for any caller
    if isinstance(value, np.number | np.bool_):
        return kind, value.tobytes()
    if (kind is np.ndarray or _is_on_host(value)) and value.size <= _VALUES and value.dtype.kind in "biufc":
        return kind, value.dtype, value.shape, getattr(value, "weak_type", False), np.asarray(value).tobytes()
    raise _UnprovableError


def _is_on_host(value: Any) -> bool:
    concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return concrete and isinstance(value.dtype, np.dtype) and on_cpu() and jax.device_count() == 1


def outline(value: Any, depth: int = 3) -> Any:
    """A key that is equal for two values if JAX is likely to trace both or neither. It proves nothing."""
    kind = type(value)
    if kind is FunctionType and depth and not (value.__module__ or "").startswith(("numpy", "scipy")):
        with contextlib.suppress(_UnprovableError):
            return value.__code__, *[outline(read, depth - 1) for read in _values_read(value)]
    if kind is functools.partial or kind is MethodType:
        parts = (
            (value.__func__, value.__self__)
            if kind is MethodType
            else (value.func, *value.args, *value.keywords.values())
        )
        return tuple(outline(part, depth) for part in parts)
    if kind in _PLAIN or kind is np.ufunc:
        return value
    if (kind is tuple or kind is list or kind is dict) and depth and len(value) <= _ITEMS:
        return tuple(outline(item, depth - 1) for item in (value.values() if kind is dict else value))
    try:
        hash(reference := weakref.ref(value))
    except TypeError:  # a number or an array, or an object that is known by its place alone
        return (kind, id(value)) if hasattr(value, "__dict__") else kind
    return id(value), reference


def _print_function(function: Any, depth: int) -> Hashable:
    parts = [function.__code__]
    for value in _values_read(function):
        parts.append(_print(value, depth))
    if function.__defaults__ or function.__kwdefaults__ or function.__dict__:
        parts.append(_print((function.__defaults__, function.__kwdefaults__, function.__dict__), depth))
    return tuple(parts)


def _values_read(function: Any) -> list[Any]:
    reads, values = _reads(function.__code__), []
    if reads is None:
        raise _UnprovableError
    for place, attributes in reads:
        try:
            if isinstance(place, int):
                value = function.__closure__[place].cell_contents
            else:
                value = (function.__globals__ if place in function.__globals__ else function.__builtins__)[place]
            for attribute in attributes:
                if type(value) is ModuleType:
                    value = getattr(value, attribute)
        except (KeyError, ValueError, AttributeError):
            raise _UnprovableError from None
        values.append(value)
    return values


@functools.lru_cache(maxsize=1024)
def _reads(code: CodeType) -> tuple[Read, ...] | None:
    """The outside names that the code and the functions inside it read, or None if it has other ways out."""
    reads: list[Read] = []
    pending = [code]
    for block in pending:
        pending += [constant for constant in block.co_consts if isinstance(constant, CodeType)]
        if any(name.startswith("__") for name in block.co_names):
            return None
        chained = False
        for instruction in dis.get_instructions(block):
            opcode, name = instruction.opname, instruction.argval
            outside = opcode.endswith("_DEREF") and name in code.co_freevars
            if opcode in _OPAQUE_OPCODES or (outside and opcode != "LOAD_DEREF"):
                return None
            if outside or opcode == "LOAD_GLOBAL":
                reads.append((code.co_freevars.index(name) if outside else name, ()))
                chained = True
            elif chained and opcode in ("LOAD_ATTR", "LOAD_METHOD"):
                reads[-1] = reads[-1][0], (*reads[-1][1], name)
            else:
                chained = False
    return tuple(dict.fromkeys(reads))


@functools.lru_cache(maxsize=1)
def _pure_functions(_modules_loaded: int) -> dict[int, Any]:
    """Library functions whose result follows from their arguments, by identity. Rebuilt after an import."""
    found = [getattr(builtins, name) for name in _PURE_BUILTINS.split()]
    found += [jax.vmap, jax.grad, np.float32, np.float64]
    found += [value for value in vars(np).values() if isinstance(value, np.ufunc)]
    for name, module in list(sys.modules.items()):
        if ".".join(name.split(".")[:2]) in _PURE_MODULES:
            found += [
                value
                for attribute, value in list(vars(module).items())
                if callable(value) and not attribute.startswith(("_", "load", "from"))  # these read files
            ]
    return {id(value): value for value in found}
