"""Small computations run by NumPy, which is slower than XLA's code but needs no wait for the compiler."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxopt_lite.compiler import host_call
from jaxopt_lite.compiler.cpu import outermost_jit
from jaxopt_lite.compiler.graph import Graph, Node, lift, scan_layout
from jaxopt_lite.compiler.numpy_operations import Operation, in_numpy
from jaxopt_lite.compiler.platform import on_cpu
from jaxopt_lite.compiler.primitives import CUSTOM_DERIVATIVES, TRANSCENDENTAL
from jaxopt_lite.compiler.program import HOST_CALL
from jaxopt_lite.compiler.settings import Function, cache, settings_key
from jaxopt_lite.compiler.tracing import is_eager

# Work is counted in values, each about a nanosecond.
_OVERHEAD = 2000  # of one operation
_MOST_WORK = 2**23  # a hundredth of the time that compiling takes, since a solver may evaluate that many times


class _Routine(NamedTuple):
    run: Operation
    work: float


def interpreter(function: Callable[..., Any], *arguments: Any, most: int = _MOST_WORK) -> Callable[..., Any] | None:
    """`function` in NumPy, for pytrees of arrays like these. None if it is too large, or has an unknown operation.

    It is traced once for each shape of the arguments, so it may read nothing else.
    """
    leaves, tree = jax.tree.flatten(arguments)
    return _interpreter(function, tree, tuple(map(jax.typeof, leaves)), most, settings_key())


def interpreted(function: Function, prefers_xla: Callable[..., bool] | None = None) -> Function:
    """Like `jax.jit`, but outside a transformation it compiles only what `interpreter` cannot run.

    If a caller says with `prefers_xla(*arguments)` when compiling repays, NumPy takes on as much as that would cost.
    """
    inner, outer = jax.jit(function), functools.cache(lambda cpu: outermost_jit(function))
    most = _MOST_WORK * (1 if prefers_xla is None else 256)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if not is_eager():
            return inner(*arguments)
        may = on_cpu() and jax.device_count() == 1 and not (prefers_xla and prefers_xla(*arguments))
        run = interpreter(function, *arguments, most=most) if may else None
        # Compiled code would go on reading the caller's arrays after this returns.
        return jax.device_put(run(*arguments)) if run else jax.block_until_ready(outer(on_cpu())(*arguments))

    return cast(Function, call)


@cache(128)
def _interpreter(function: Any, tree: Any, types: Any, most: int, settings: Any) -> Callable[..., Any] | None:
    specs = [jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type) for kind in types]
    jaxpr, output = jax.make_jaxpr(lambda *leaves: function(*tree.unflatten(leaves)), return_shape=True)(*specs)
    try:
        routine, output_tree = _routine(jaxpr), jax.tree.structure(output)
    except NotImplementedError:
        return None

    @np.errstate(all="ignore")
    def run(*arguments: Any) -> Any:
        inputs = [np.asarray(leaf, spec.dtype) for leaf, spec in zip(jax.tree.leaves(arguments), specs, strict=True)]
        return jax.tree.unflatten(output_tree, [np.array(output) for output in routine.run(inputs)])

    return run if routine.work <= most else None


def _routine(jaxpr: Any) -> _Routine:
    graph, constants = lift(jaxpr, inline=("jit", *CUSTOM_DERIVATIVES))
    if jaxpr.effects or not all(getattr(dtype, "char", " ") in "?bBhHiIlLqQfdFD" for dtype in graph.dtypes):
        raise NotImplementedError("a side effect, or a type that NumPy lacks")
    graph.prune()
    routines = {node.outputs: _of_node(graph, node) for node in graph.nodes}
    constants = list(map(np.asarray, constants))

    def run(inputs: list[Any]) -> list[Any]:
        values = graph.walk(graph.sources(inputs, constants), lambda node, args: routines[node.outputs].run(args))
        return [values[slot] for slot in graph.outputs]

    return _Routine(run, sum(routine.work for routine in routines.values()))


def _of_node(graph: Graph, node: Node) -> _Routine:
    if node.name == "cond":
        branches = list(map(_routine, node.params["branches"]))
        return _Routine(lambda args: branches[int(args[0])].run(args[1:]), max(branch.work for branch in branches))
    if node.name in ("scan", "while"):
        return _scan(graph, node) if node.name == "scan" else _when(node)
    sizes = [math.prod(graph.shapes[slot]) for slot in node.inputs + node.outputs]
    work = math.prod(sizes) ** 0.5 if node.name == "dot_general" else max(sizes, default=0)
    if node.name == HOST_CALL:  # which compiling would make no faster
        return _Routine(lambda args: [host_call.in_numpy(*map(np.asarray, args), **node.params)], _OVERHEAD)
    return _Routine(in_numpy(graph, node), _OVERHEAD + work * (10 if node.name in TRANSCENDENTAL else 1))


def _when(node: Node) -> _Routine:
    """Of all `while` loops only `control_flow.when`, since the work of no other is known."""
    test, body = (lift(node.params[name])[0] for name in ("cond_jaxpr", "body_jaxpr"))
    if test.outputs != test.inputs[:1] or node.params["cond_nconsts"] or body.literals.get(body.outputs[0], True):
        raise NotImplementedError("a loop of unknown length")
    update, first = _routine(node.params["body_jaxpr"]), node.params["body_nconsts"]
    return _Routine(lambda args: update.run(args) if args[first] else args[first:], update.work)


def _scan(graph: Graph, node: Node) -> _Routine:
    jaxpr, length = node.params["jaxpr"], node.params["length"]
    body, order = _routine(jaxpr), range(length)[:: -1 if node.params["reverse"] else 1]
    first, carried = scan_layout(graph, node)

    def run(args: list[Any]) -> list[Any]:
        constants, carry, stacks = args[:first], args[first : first + carried], args[first + carried :]
        results = [np.empty(spec.shape, spec.dtype) for spec in graph.specs(node.outputs[carried:])]
        for i in order:
            outputs = body.run([*constants, *carry, *(stack[i] for stack in stacks)])
            carry = outputs[:carried]
            for stack, row in zip(results, outputs[carried:], strict=True):
                stack[i] = row
        return [*carry, *results]

    return _Routine(run, length * body.work)
