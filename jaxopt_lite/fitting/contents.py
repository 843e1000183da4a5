"""What a Python value holds that a call of a model may read, and how to make a like value with other contents."""

import copy
import dis
import functools
import sys
from collections.abc import Callable, Hashable
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

Contents = dict[Hashable, Any]

_MOST_ITEMS = 256
_JITTED = type(jax.jit(abs))
# Values that are made from some of their attributes.
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    _JITTED: ("__wrapped__",),
}


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that some code reads, and every word in it that could name an attribute."""
    outer = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    words = {*code.co_names, *(constant for constant in code.co_consts if type(constant) is str)}
    for inner in (names_in(constant) for constant in code.co_consts if type(constant) is CodeType):
        outer, words = outer | inner[0], words | inner[1]
    return frozenset(outer), frozenset(words)


@functools.lru_cache(maxsize=1024)
def is_library(module: str) -> bool:
    """Whether a module is installed, so that its globals and classes are not the user's to change."""
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in (*sys.stdlib_module_names, "jaxopt_lite") or "-packages" in path


def contents(value: Any, words: set[str]) -> Contents:
    """What the value holds now. Of its attributes, those count that are among the `words` or are functions."""
    kind = type(value)
    if kind is FunctionType:
        return _of_function(value) | _attributes(vars(value), words)
    if kind in _WRAPPERS:
        return {name: getattr(value, name, None) for name in _WRAPPERS[kind]}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, dict | list | tuple | set):
        return {} if len(value) > _MOST_ITEMS else dict(value if isinstance(value, dict) else enumerate(value))
    if isinstance(value, ModuleType):
        return {} if is_library(value.__name__) else _attributes(vars(value), words)
    if isinstance(value, type):
        own = [vars(base) for base in value.__mro__[::-1] if not is_library(base.__module__)]
        members = {name: member for space in own for name, member in space.items() if name in words}
        return {name: member for name, member in members.items() if type(member) is not MemberDescriptorType}
    slots = [name for name in sorted(words) if type(getattr(kind, name, None)) is MemberDescriptorType]
    found: Contents = {name: getattr(value, name, None) for name in slots} if hasattr(kind, "__slots__") else {}
    found |= _attributes(getattr(value, "__dict__", {}), words, is_library(kind.__module__))
    return found if is_library(kind.__module__) else {**found, "__class__": kind}


def _attributes(space: Any, words: set[str], functions: bool = False) -> Contents:
    """A library calls the `functions` in its objects, as `custom_jvp` does, by names that the user never writes."""
    return {name: item for name, item in space.items() if name in words or (functions and type(item) is FunctionType)}


def _of_function(function: Any) -> Contents:
    code, space = function.__code__, function.__globals__
    found: Contents = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    if not is_library(space.get("__name__", "")):
        found |= {("global", name): space[name] for name in sorted(names_in(code)[0]) if name in space}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if name != "__class__" and cell != CellType():  # `super()` needs the real class
            found["cell", name] = cell.cell_contents
    return found


def remade(value: Any, now: Contents, then: Contents, restore: Callable[[Any], Any], made: dict[int, Any]) -> Any:
    """A new value like one that holds `now`, which holds what `restore` makes of `then`.

    A function or an object may hold itself, so it enters `made` before it is filled.
    """

    def wanted() -> Contents:
        return {name: restore(item) for name, item in then.items()}

    kind: Any = type(value)
    if kind is _JITTED:
        function = restore(then["__wrapped__"])
        return functools.wraps(function)(functools.partial(_call_jitted, function))
    if kind in _WRAPPERS:
        return kind(*wanted().values())
    if isinstance(value, functools.partial):
        return kind(restore(then["func"]), *restore(then["args"]), **restore(then["keywords"]))
    if isinstance(value, list | tuple | set):
        return getattr(kind, "_make", kind)(wanted().values())
    if isinstance(value, dict):
        table = copy.copy(value)
        table.clear()
        table.update(wanted())
        return table
    if isinstance(value, type):
        return kind(value.__name__, (value,), {"__module__": value.__module__, "__slots__": (), **wanted()})

    new: Any
    if kind is FunctionType:
        names, closure = value.__code__.co_freevars, value.__closure__ or ()
        cells = {
            name: CellType() if ("cell", name) in then else cell for name, cell in zip(names, closure, strict=True)
        }
        new = FunctionType(value.__code__, dict(value.__globals__), value.__name__, None, tuple(cells.values()))
    else:
        new = kind.__new__(restore(then.get("__class__", kind)))
    made[id(value)] = new
    getattr(new, "__dict__", {}).update((k, v) for k, v in getattr(value, "__dict__", {}).items() if k not in now)
    for key, item in wanted().items():
        match key:
            case "global", name:
                new.__globals__[name] = item
            case "cell", name:
                cells[name].cell_contents = item
            case str() if key != "__class__":
                object.__setattr__(new, key, item)
    return new


def _call_jitted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A jitted function does not tell which arguments are static. All but floats and arrays are taken to be."""
    leaves, tree = jax.tree.flatten((args, kwargs))

    def call(traced: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [traced.get(i, leaf) for i, leaf in enumerate(leaves)])
        return function(*args, **kwargs)

    return jax.jit(call)({i: a for i, a in enumerate(leaves) if isinstance(a, float | np.ndarray | jax.Array)})
