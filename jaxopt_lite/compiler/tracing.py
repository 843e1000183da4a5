"""Turns a function into a `Program`, and skips that where nothing that the function reads has changed.

`jit` keyed on the function itself would go stale when a global changes, and compile again for each new lambda.
"""

import contextlib
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.compiler.fingerprint import fingerprint, outline
from jaxopt_lite.compiler.graph import lift
from jaxopt_lite.compiler.host_function import is_array
from jaxopt_lite.compiler.keys import graph_key
from jaxopt_lite.compiler.passes.integers import without_wrapping
from jaxopt_lite.compiler.program import Program, Structure
from jaxopt_lite.compiler.settings import cache, settings_key
from jaxopt_lite.compiler.untraceable import TRACER_ERRORS, advice, explain
from jaxopt_lite.compiler.user import Rehearsed, Script, call_user, stand_in, ticket_for
from jaxopt_lite.status import Outcome

with jax.core.eval_context():
    _NO_TRANSFORMATION = core.get_opaque_trace_state()


def is_eager() -> bool:
    """Whether we are outside `jit`, `vmap`, `grad` and every other transformation."""
    return core.get_opaque_trace_state() == _NO_TRANSFORMATION


def call(x: Any, function: Callable[..., Any], *args: Any) -> Any:
    """The plainest caller for `stage`."""
    return function(x, *args)


@jax.tree_util.register_dataclass
@dataclass
class Partial:
    """One of our module-level functions, with its first arguments. `stage` sees those, as it cannot in a closure."""

    function: Callable[..., Any] = field(metadata=STATIC)
    args: tuple[Any, ...]

    def __call__(self, *rest: Any) -> Any:
        return self.function(*self.args, *rest)


def call_given(x: Any, function: Callable[..., Any], *args: Any) -> Any:
    """The same for a user's function."""
    return call_user(function, x, *args)


def stage(caller: Callable[..., Any], arguments: Any, *bound: Any) -> Program:
    """Trace `caller(arguments, *bound)` as a function of `arguments` alone.

    Args:
        caller: A module-level function of ours that calls the user's, through `call_user` if the host may run it.
        arguments: A pytree of arrays like those that the program will be called with.
        bound: Pytrees that hold the user's function and its data. Leaves other than arrays reach it as they are.
    """
    return _stage(caller, arguments, bound, flat=False)[0]


def stage_flat(caller: Callable[..., Any], arguments: Any, *bound: Any) -> tuple[Program, Any]:
    """Like `stage`, for a program that returns a list of leaves, and the tree that they belong in.

    That tree may hold a user's function, as a `Fit` does. A new lambda there then means no new compilation.
    """
    return _stage(caller, arguments, bound, flat=True)


class _Trace(NamedTuple):
    structure: Structure
    constants: list[Any]
    tree: Any  # of the result
    functions: list[tuple[Any, Hashable]]  # those that a flat program was traced from, with their fingerprints


def _stage(caller: Callable[..., Any], arguments: Any, bound: Any, flat: bool) -> tuple[Program, Any]:
    leaves, tree = jax.tree.flatten((arguments, bound))
    data = []
    described: list[Hashable] = []
    for leaf in leaves:
        if type(leaf) is not FunctionType and is_array(leaf):
            data.append(leaf)
            described.append((leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)))
        else:
            described.append(fingerprint(leaf))
    count = 1 if type(arguments) is np.ndarray else len(jax.tree.leaves(arguments))
    provable = None not in described and _is_plain(tree)
    known = _memo(caller, tree, settings_key(), *described) if provable else []
    if not known or (flat and any(fingerprint(function) != then for function, then in known[0].functions)):
        keys = (key if is_array(leaf) else outline(leaf) for leaf, key in zip(leaves, described, strict=True))
        script = Script(_refusals(caller, tree, *keys))
        run = _Run(caller, tree, leaves, flat, script)
        if not script.refused and (found := _traced(run, count)):
            trace, has_data = found
            if not has_data:
                return Program([], trace.constants, trace.structure), trace.tree
            if provable and not trace.structure.is_on_host:  # whose tickets are for the functions of this call
                trace = _kept(trace)
                trace.functions.extend(
                    pair for pair in zip(leaves, described, strict=True) if flat and callable(pair[0])
                )
                known[:] = [trace]
        else:
            trace, tickets = _hosted(run, described)
            data += tickets
    else:
        trace = known[0]
    return Program(data[count:], trace.constants, trace.structure), trace.tree


class _Run(NamedTuple):
    """A caller, with what it is to be called with."""

    caller: Callable[..., Any]
    tree: Any
    leaves: Sequence[Any]
    flat: bool
    script: Script

    def __call__(self, leaves: Iterable[Any], tickets: dict[int, Any] | None) -> Any:
        arguments, bound = self.tree.unflatten(leaves)
        with self.script.followed(tickets):
            return self.caller(arguments, *bound)

    def refuses(self, error: Exception) -> bool:
        """Whether this error came from a user's function, which is then left to the host."""
        index, raised = self.script.failure or (0, None)
        if raised is error:
            self.script.refused[index], self.script.cause = advice(error), error
        return raised is error


def _traced(run: _Run, count: int) -> tuple[_Trace, bool] | None:
    """The trace and whether it takes the data as inputs, or None if JAX cannot trace the user's function."""
    try:
        return _trace(run, list(map(is_array, run.leaves))), True
    except Exception as error:
        if not (isinstance(error, TRACER_ERRORS) or run.script.failure):
            raise
    try:
        # NumPy calls and boolean masks are fine on the data alone, once that is concrete.
        concrete = run._replace(leaves=[read_only(leaf) for leaf in run.leaves])
        return _trace(concrete, [i < count for i in range(len(run.leaves))]), False
    except Exception as error:
        if run.refuses(error):
            return None
        if isinstance(error, TRACER_ERRORS):
            raise TypeError(explain(error)) from error
        raise


def _hosted(run: _Run, described: Sequence[Hashable]) -> tuple[_Trace, list[np.ndarray]]:
    """The trace around the functions that the host runs, and their tickets, which are its last inputs.

    A rehearsal calls them once, since the shape of a result may depend on anything.
    """
    script, is_traced = run.script, not is_eager()
    script.hosts.clear()
    try:
        with jax.ensure_compile_time_eval() if is_traced else contextlib.nullcontext():
            run(map(_known, run.leaves), None)
    except Rehearsed:
        pass
    except Exception as error:
        script.refused.clear()  # it may be a plain mistake, and be mended out of the outline's sight
        if any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in run.leaves):
            error.add_note(
                "To find the shape of the result, values that jit or batch traces were replaced by stand-ins."
            )
        raise
    hosts = script.hosts.values()  # of these, the trace knows nothing but the layout
    tickets = {index: ticket_for(host) if is_traced else host.ticket() for index, host in script.hosts.items()}
    keys = [
        key or any(leaf is host.function for host in hosts) for leaf, key in zip(run.leaves, described, strict=True)
    ]
    layouts = ((index, host.layout) for index, host in script.hosts.items())
    provable = all(keys) and _is_plain(run.tree)
    known = _memo(run.caller, run.tree, settings_key(), *keys, *layouts) if provable else []
    if not known:
        try:
            trace = _trace(run, list(map(is_array, run.leaves)), tickets)
        except Exception as error:
            if not run.refuses(error):
                raise
            return _hosted(run, described)
        known.append(_kept(trace) if provable else trace)
    return known[0], [*tickets.values()]


def _known(leaf: Any) -> Any:
    """In NumPy if it can be, where a caller's own operations compile nothing."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return stand_in(leaf)
    return np.asarray(leaf) if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) else leaf


def _kept(trace: _Trace) -> _Trace:
    # A device array may share the memory of the NumPy array that it is made from.
    copies = [array.copy() if isinstance(array, np.ndarray) else array for array in trace.constants]
    with jax.core.eval_context():
        return trace._replace(constants=jax.device_put(copies))


@cache(256)
def _refusals(*key: Hashable) -> dict[int, str]:
    """The place for `Script.refused`. A trace that fails takes ten times as long as a small fit."""
    return {}


def read_only(leaf: Any) -> Any:
    return np.broadcast_to(leaf, leaf.shape) if isinstance(leaf, np.ndarray) else leaf


@functools.lru_cache(maxsize=256)
def _is_plain(tree: Any) -> bool:
    """Whether a pytree is made of containers and our own parts. A user's class has methods, which may read globals,
    and a `Fit` holds the user's model."""
    if (node := tree.node_data()) is None:
        return True
    is_ours = node[0].__module__.startswith("jaxopt_lite.") and not issubclass(node[0], Outcome)
    return (is_ours or node[0] in (tuple, list, dict, OrderedDict, type(None))) and all(map(_is_plain, tree.children()))


@cache(256)
def _memo(*key: Hashable) -> list[_Trace]:
    """The place for the trace of a function that is provably unchanged: empty until it is first traced."""
    return []


_structures: weakref.WeakValueDictionary[Hashable, Structure] = weakref.WeakValueDictionary()


def _trace(run: _Run, traced: Sequence[bool], tickets: dict[int, Any] | None = None) -> _Trace:
    _, tree, leaves, flat, _ = run

    def fresh(inputs: list[Any], tickets: dict[int, Any]) -> Any:  # new each time, so JAX's own cache cannot answer
        remaining = iter(inputs)
        return run(
            (next(remaining) if abstract else leaf for leaf, abstract in zip(leaves, traced, strict=True)), tickets
        )

    inputs = [leaf for leaf, abstract in zip(leaves, traced, strict=True) if abstract]
    closed, output = jax.make_jaxpr(fresh, return_shape=True)(inputs, tickets or {})
    graph, constants = without_wrapping(*lift(closed))
    output, output_tree = jax.tree.flatten(output) if flat else (output, None)
    dtypes = [leaf.dtype for leaf in (*leaves[: tree.children()[0].num_leaves], *jax.tree.leaves(output))]
    dtypes = [jax.dtypes.canonicalize_dtype(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    eps = max((float(jnp.finfo(dtype).eps) for dtype in dtypes), default=0.0)
    # Other settings either show in the graph or act when it is compiled, and `jit` follows those.
    key = graph_key(graph), tree.children()[0], jax.tree.structure(output), jax.enable_x64.value
    is_ordered = any(type(effect).__name__.startswith("Ordered") for effect in closed.effects)
    structure = _structures.setdefault(key, Structure(graph, output, eps, is_ordered))
    return _Trace(structure, constants, output_tree, [])
