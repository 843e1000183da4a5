"""A function's tall outputs, a chunk of rows at a time, so that they never exist whole.

The request for a chunk is pushed back through each operation that treats rows alike. Whatever mixes rows
(`cumsum`, `x.max()`, an operation that is not listed here) is computed whole, once, and cut up afterwards.
So every function gets its own answer, and a pointwise one gets it in constant memory.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lite.compiler.cpu import isolated, sine
from jaxopt_lite.compiler.graph import Graph, Node, lift, try_trace
from jaxopt_lite.compiler.passes.repeats import merge_repeats
from jaxopt_lite.compiler.platform import on_cpu
from jaxopt_lite.compiler.primitives import CUSTOM_DERIVATIVES, ELEMENTWISE, REDUCTIONS, TRANSCENDENTAL

Combine = Callable[[jax.Array, jax.Array], jax.Array]
Shape = tuple[int, ...]
Parts = dict[tuple[int, int], jax.Array]  # a chunk of rows, by slot and axis

_SHORT = 512  # rows
_ODD = 10007  # rows, a length that no other axis is likely to have


class _Step(NamedTuple):
    """A node that yields rows along `axis`, from its inputs cut along `sources` (None for the whole input)."""

    node: Node
    axis: int
    sources: list[int | None]
    params: dict[str, Any]  # those that change with the number of rows


def fold_rows(
    function: Callable[[jax.Array], list[list[jax.Array]]],
    x: jax.Array,
    combine: Combine,
    merge: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """Fold `combine(total, block)` over the tables that `function(x)` returns, from a square matrix of zeros.

    A table is a list of arrays whose shapes differ only in the first axis, along which they are to be joined. It
    arrives as blocks of shape `(joined, rows)`, of a few thousand rows. Rows come in any order, and a block may be
    padded with rows of zeros. Where there are several devices, each may fold rows of its own; `merge` makes one
    total from a stack of them.
    """
    jaxpr, tables = jax.make_jaxpr(function, return_shape=True)(x)
    graph, constants = lift(jaxpr, inline=("jit", *CUSTOM_DERIVATIVES))
    merge_repeats(graph, constants)
    whole = graph.walk(graph.sources([x], constants))  # XLA drops the parts that no chunk reads
    zeros = jnp.zeros((sum(part.shape[0] for part in tables[0]),) * 2, x.dtype)
    totals = [
        _fold_table(graph, whole, slots, combine, zeros)
        for slots in jax.tree.unflatten(jax.tree.structure(tables), graph.outputs)
    ]
    stacked = jnp.concatenate([total.reshape(-1, *zeros.shape) for total in totals])
    return stacked[0] if len(stacked) == 1 else merge(stacked)


def take_rows(function: Callable[[jax.Array], jax.Array], x: jax.Array, rows: Any, axis: int) -> jax.Array:
    """`function(x).take(rows, axis)`, in which only what mixes rows is computed for all of them."""
    graph, constants = lift(jax.make_jaxpr(function)(x))
    whole, plan = graph.walk(graph.sources([x], constants)), _plan(graph, graph.outputs, axis, len(rows))
    return _run(plan, whole, {}, lambda array, axis: jnp.take(array, rows, axis, mode="clip"))(graph.outputs[0], axis)


def treats_rows_alike(function: Callable[[Any], Any], like: Callable[[int], Any], length: int) -> bool:
    """Whether it is plain that each row of the result depends on that row of the data alone, and not on their number.

    `like(n)` gives data of n rows, with shapes in place of the arrays that have them. `length` is one such number.
    """

    def traced(length: int) -> Any:
        leaves, tree = jax.tree.flatten(like(length))
        shapes = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}
        jaxpr = try_trace(
            lambda own: function(jax.tree.unflatten(tree, [own.get(i, a) for i, a in enumerate(leaves)])), shapes
        )
        return jaxpr and lift(jaxpr, inline=("jit", *CUSTOM_DERIVATIVES))

    if (long := traced(_ODD)) is None or (short := traced(length)) is None:
        return False
    (graph, constants), (other, others) = long, short
    graph.prune()
    other.prune()

    def keeps_rows(node: Node) -> bool:
        shapes, results = ([graph.shapes[slot] for slot in slots] for slots in (node.inputs, node.outputs))
        if not any(_ODD in shape for shape in (*shapes, *results)):
            return True
        if any(result.count(_ODD) != 1 for result in results):
            return False
        found = _rule(node, shapes, results[0], results[0].index(_ODD), 1)
        axes = [shape.index(_ODD) if _ODD in shape else None for shape in shapes]
        return node.name in ("unstack", "split") or (found is not None and found[0] == axes)

    def is_same(a: Any, b: Any) -> bool:
        return a is b or (not isinstance(a, jax.core.Tracer) and np.array_equal(a, b, equal_nan=True))

    values = [[*constants, *graph.literals.values()], [*others, *other.literals.values()]]
    operations = [[(node.name, node.params.get("y")) for node in each.nodes] for each in (graph, other)]
    is_alike = operations[0] == operations[1] and len(values[0]) == len(values[1]) and all(map(is_same, *values))
    return is_alike and all(map(keeps_rows, graph.nodes))


def _fold_table(graph: Graph, whole: dict[int, Any], slots: list[int], combine: Combine, zeros: jax.Array) -> jax.Array:
    shape = graph.shapes[slots[0]][1:]
    if not math.prod(shape):
        return zeros
    if math.prod(shape) == 1:
        return combine(zeros, _join([jnp.asarray(whole[slot]) for slot in slots]))
    axis = 1 + shape.index(max(shape))
    # A chunk takes the same rows from each of these equal parts, so sharded rows stay on their devices.
    shards = 1 if max(shape) % jax.device_count() else jax.device_count()
    length = max(shape) // shards
    # On a CPU a block should stay in cache: 2,000 to 4,000 rows were fastest for 7 parameters.
    size = math.ceil(length / math.ceil(math.prod(shape) / shards / (4096 if on_cpu() else 2**20)))
    size = min(length, size + -size % 16 if size > 64 else size)  # whole cache lines
    plan = _plan(graph, slots, axis, shards * size)

    def by_shard(array: jax.Array, axis: int) -> jax.Array:
        return array.reshape(*array.shape[:axis], shards, array.shape[axis] // shards, *array.shape[axis + 1 :])

    def add_chunk(index: int | jax.Array, total: jax.Array) -> jax.Array:
        start = jnp.minimum(index * size, length - size)  # the last chunk overlaps the one before

        def cut(array: jax.Array, axis: int) -> jax.Array:
            rows = lax.dynamic_slice_in_dim(by_shard(array, axis), start, size, axis + 1, allow_negative_indices=False)
            return rows.reshape(*array.shape[:axis], shards * size, *array.shape[axis + 1 :])

        def add_shard(total: jax.Array, parts: list[jax.Array]) -> jax.Array:
            if length % size:
                row = lax.broadcasted_iota(jnp.int32, (1, *parts[0].shape[1:]), axis)
                parts = [jnp.where(row >= jnp.int32(index * size - start), part, 0) for part in parts]
            return combine(total, _join(parts))

        def add(known: Parts) -> jax.Array:
            part = _run(plan, whole, known, cut, on_cpu())
            parts = [part(slot, axis) for slot in slots]
            if shards == 1:
                return add_shard(total, parts)
            return jax.vmap(add_shard, (0, axis))(total, [by_shard(part, axis) for part in parts])

        # On a CPU, XLA would compute each exp or cos again for every array that uses it.
        # In a short table only the slowest of them repay the longer compilation.
        slow = TRANSCENDENTAL if math.prod(shape) > _SHORT else ("sin", "cos")
        keys = [(step.node.outputs[0], step.axis) for step in plan if step.node.name in slow]
        if not keys or not on_cpu():
            return add({})
        part = _run(plan, whole, {}, cut, quick=True)
        costly = {key: part(*key) for key in keys}
        return isolated(lambda: add(costly), lambda _: total)

    total = zeros if shards == 1 else jnp.broadcast_to(zeros, (shards, *zeros.shape))
    return add_chunk(0, total) if size == length else lax.fori_loop(0, math.ceil(length / size), add_chunk, total)


def _join(parts: list[jax.Array]) -> jax.Array:
    # Not `concatenate`: JAX 0.10 fuses that with its inputs into scalar code, five times as slow.
    block = jnp.zeros((sum(map(len, parts)), math.prod(parts[0].shape[1:])), parts[0].dtype)
    start = 0
    for part in parts:
        block = lax.dynamic_update_slice(block, part.reshape(len(part), block.shape[1]), (start, 0))
        start += len(part)
    return block


def _plan(graph: Graph, slots: list[int], axis: int, size: int) -> list[_Step]:
    """The operations that yield `size` rows of some slots along `axis`, in order."""
    plan = []

    def rule(node: Node, axes: set[int]) -> Iterator[tuple[int, int]]:
        shapes = [graph.shapes[slot] for slot in node.inputs]
        for along in sorted(axes) if len(node.outputs) == 1 else ():
            if found := _rule(node, shapes, graph.shapes[node.outputs[0]], along, size):
                plan.append(_Step(node, along, *found))
                yield from ((slot, i) for slot, i in zip(node.inputs, found[0], strict=True) if i is not None)

    graph.walk_back({slot: {axis} for slot in slots}, rule)
    return plan[::-1]


def _run(
    plan: list[_Step],
    whole: dict[int, Any],
    known: Parts,
    cut: Callable[[jax.Array, int], jax.Array],
    quick: bool = False,
) -> Callable[[int, int | None], jax.Array]:
    """Follow a plan on the rows that `cut` takes. Returns the way to read a slot's rows along an axis."""
    parts = dict(known)

    def part(slot: int, axis: int | None) -> jax.Array:
        if axis is None:
            return whole[slot]
        if (slot, axis) not in parts:
            parts[slot, axis] = cut(whole[slot], axis)
        return parts[slot, axis]

    for node, axis, sources, params in plan:
        key, name = (node.outputs[0], axis), node.name
        if key in known:
            continue
        inputs = list(map(part, node.inputs, sources))
        if quick and name in ("sin", "cos") and inputs[0].dtype == jnp.float64:
            parts[key] = sine(inputs[0], cosine=name == "cos")
        else:
            (parts[key],) = node.apply(inputs, **params)
    return part


def _rule(
    node: Node, shapes: list[Shape], result: Shape, axis: int, size: int
) -> tuple[list[int | None], dict[str, Any]] | None:
    """How to get `size` rows of a node's result along `axis`, as in `_Step`, or None if it mixes them."""
    name, params, length = node.name, node.params, result[axis]

    def resized(shape: Shape) -> Shape:
        return (*shape[:axis], size, *shape[axis + 1 :])

    def without(ndim: int, removed: Any) -> list[int]:
        return [i for i in range(ndim) if i not in removed]

    if name in ELEMENTWISE:
        return [axis if shape and shape[axis] == length else None for shape in shapes], {}
    if name in REDUCTIONS or name == "squeeze":
        return [without(len(shapes[0]), params["dimensions" if name == "squeeze" else "axes"])[axis]], {}
    if name == "broadcast_in_dim":
        sources = enumerate(params["broadcast_dimensions"])
        source = next((i for i, target in sources if target == axis and shapes[0][i] == length), None)
        return [source], {"shape": resized(result)}
    if name == "transpose":
        return [params["permutation"][axis]], {}
    if name == "concatenate" and params["dimension"] != axis:
        return [axis] * len(shapes), {}
    if name == "stack" and params["axis"] != axis:
        return [axis - (params["axis"] < axis)] * len(shapes), {}
    if name == "slice" and shapes[0][axis] == length:
        return [axis], {"limit_indices": resized(params["limit_indices"])}
    if name == "reshape" and params["dimensions"] is None:
        for source, extent in enumerate(shapes[0]):
            if extent == length and math.prod(shapes[0][:source]) == math.prod(result[:axis]):
                return [source], {"new_sizes": resized(result)}
    if name == "dot_general":
        contracted, batch = params["dimension_numbers"]
        left, right = (without(len(shapes[i]), (*contracted[i], *batch[i])) for i in (0, 1))
        pairs = [*zip(*batch, strict=True), *((i, None) for i in left), *((None, i) for i in right)]
        return list(pairs[axis]), {}
    if name == "gather":
        numbers = params["dimension_numbers"]
        if axis not in numbers.offset_dims and not numbers.operand_batching_dims:
            return [None, without(len(result), numbers.offset_dims).index(axis)], {}
    return None
