"""Which elements of its argument each element of a result may depend on.

Each array gets a boolean matrix, with a row for each of its elements. Indices are followed where they can be worked
out from the data. No other value is looked at, so a zero in the data is not a zero in the pattern.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from scipy import sparse

from jaxopt_lite.compiler.graph import Graph, Node, lift, scan_layout, try_trace
from jaxopt_lite.compiler.numpy_operations import gather, in_numpy
from jaxopt_lite.compiler.platform import host_device
from jaxopt_lite.compiler.primitives import CUSTOM_DERIVATIVES, ELEMENTWISE, MOVES, REDUCTIONS, TRANSCENDENTAL, names

Sets: TypeAlias = sparse.csr_array

_CALLS = ("jit", "checkpoint", "remat2", "closed_call", *CUSTOM_DERIVATIVES)
_MOVES = MOVES | names("tile")
_ALONG_AN_AXIS = names("cumlogsumexp cummax cummin cumprod cumsum sort")
_ROUNDED = TRANSCENDENTAL | names("cumsum div dot_general integer_pow mul reduce_sum rsqrt")
_MOST_WIDTH = 256  # entries in any array's pattern, for each element of the argument and the result
_MOST_ENTRIES = 2**27
_MOST_TAPS = 512  # of a convolution's kernel
_MOST_ROUNDS = 64  # of a loop, in which its pattern must settle


class _TooDenseError(Exception):
    """The pattern has outgrown its limit."""


class Fact(NamedTuple):
    """What is known of an array."""

    sets: Sets | None = None  # None if it does not depend on the argument
    value: Callable[[], np.ndarray] | None = None  # works it out, if that can be done now


def pattern(jaxpr: Any, data: Sequence[Callable[[], np.ndarray] | None]) -> Sets | None:
    """Of the results of a jaxpr, flat and joined, by its last input. None if it is dense, or too large on the way.

    `data` gives the values of the other inputs, where they are known.
    """
    n, sizes = jaxpr.in_avals[-1].size, [result.size for result in jaxpr.out_avals]
    facts = [*(Fact(None, value) for value in data), Fact(sparse.eye_array(n, dtype=bool, format="csr"))]
    search = _Pass(n, most=min(_MOST_ENTRIES, _MOST_WIDTH * (n + sum(sizes))))

    def joined(search: _Pass) -> Sets:
        found = zip(search.through(jaxpr, facts), sizes, strict=True)
        return sparse.vstack([Sets((size, n), dtype=bool) if s is None else s for s, size in found], format="csr")

    try:
        found = joined(search)
        # Compiled code may round a product otherwise, and an index that is made from it may then be the next one.
        for bias in (-1, 1) if search.has_rounded else ():
            found += joined(replace(search, bias=bias))
    except (_TooDenseError, RecursionError):  # the second for an index that takes hundreds of operations
        return None
    return found.sorted_indices()


def _positions(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _union(parts: Iterable[Sets | None]) -> Sets | None:
    distinct = list({id(part): part for part in parts if part is not None}.values())
    return functools.reduce(Sets.__add__, distinct) if distinct else None


def _merge(sets: Sets, targets: np.ndarray, size: int) -> Sets:
    """The union of the rows that have each target. A target of -1 drops its row."""
    (rows,) = np.nonzero(targets.ravel() >= 0)
    return Sets((np.ones(len(rows), bool), (targets.ravel()[rows], rows)), (size, sets.shape[0])) @ sets


def _fold(sets: Sets, shape: Sequence[int], axes: Iterable[int]) -> tuple[Sets, np.ndarray]:
    """The unions along some axes, and for each element the one that it is part of."""
    axes = list(axes)
    kept = _positions([1 if axis in axes else size for axis, size in enumerate(shape)])
    targets = np.broadcast_to(kept, shape)
    return _merge(sets, targets, kept.size), targets


@dataclass
class _Pass:
    n: int
    most: int  # entries in the pattern of one array
    bias: int = 0  # the way in which floats that lead to an index are rounded
    has_rounded: bool = False

    def evaluate(self, graph: Graph, node: Node, operands: list[Any]) -> list[Any]:
        values = [np.asarray(value(), graph.dtypes[slot]) for value, slot in zip(operands, node.inputs, strict=True)]
        try:
            with np.errstate(all="ignore"):
                results = in_numpy(graph, node)(values)
        except NotImplementedError:
            with jax.core.eval_context():
                results = node.apply(values)
        if node.name in _ROUNDED and graph.is_inexact(node.outputs[0]):
            self.has_rounded = True
            return [results[0] + self.bias * 4 * np.finfo(results[0].dtype).eps * abs(results[0])]
        return results

    def through(self, jaxpr: Any, inputs: Sequence[Fact]) -> list[Sets | None]:
        graph, constants = lift(jaxpr, inline=_CALLS)
        graph.prune()
        facts = {
            slot: Fact(None, functools.partial(lambda value: value, value))
            for slot, value in graph.sources([None] * len(inputs), constants).items()
        }

        def rule(node: Node, operands: list[Fact]) -> list[Fact]:
            if any(operand.sets is not None for operand in operands):
                found = zip(self.of_node(graph, node, operands), node.outputs, strict=True)
                return [Fact(sets if graph.is_inexact(slot) else None) for sets, slot in found]
            are_numbers = not any(jnp.issubdtype(graph.dtypes[slot], jax.dtypes.extended) for slot in node.inputs)
            if node.calls_host or not (all(operand.value for operand in operands) and are_numbers):
                return [Fact()] * len(node.outputs)
            values = functools.cache(lambda: self.evaluate(graph, node, [operand.value for operand in operands]))
            return [Fact(None, functools.partial(lambda k: values()[k], k)) for k in range(len(node.outputs))]

        facts = graph.walk(facts | dict(zip(graph.inputs, inputs, strict=True)), rule)
        return [facts[slot].sets for slot in graph.outputs]

    def take(self, sets: Sets, rows: np.ndarray) -> Sets:
        """Some rows, with an empty one for -1."""
        rows, counts = rows.ravel(), np.pad(np.diff(sets.indptr), (0, 1))
        if len(rows) == sets.shape[0] and np.array_equal(rows, np.arange(len(rows))):
            return sets
        if counts[rows].sum() > self.most:
            raise _TooDenseError
        return Sets((sets.data, sets.indices, np.append(sets.indptr, sets.indptr[-1])), (len(counts), self.n))[rows]

    def spread(self, sets: Sets, shape: Sequence[int], axes: Iterable[int], result: Sequence[int]) -> Sets:
        """The unions along some axes, broadcast to the shape of a result."""
        axes = list(axes)
        kept = _positions([1 if axis in axes else size for axis, size in enumerate(shape)])
        return self.take(_fold(sets, shape, axes)[0] if axes else sets, np.broadcast_to(kept, result))

    def of_node(self, graph: Graph, node: Node, facts: list[Fact]) -> Sequence[Sets | None]:
        name, params = node.name, node.params
        shapes, results = ([graph.shapes[slot] for slot in slots] for slots in (node.inputs, node.outputs))
        live = {k: fact.sets for k, fact in enumerate(facts) if fact.sets is not None}

        def mixing(axes: Callable[[int], Iterable[int]]) -> list[Sets | None]:
            """For an operation that mixes along `axes(rank)`, and keeps the others in their places."""
            return [
                _union(self.spread(sets, shapes[k], axes(len(shapes[k])), result) for k, sets in live.items())
                for result in results
            ]

        if not all(map(math.prod, results)) and len(results) == 1:
            return [None]
        if name in ELEMENTWISE or name == "reduce_precision":
            return mixing(lambda _: ())
        if name in _ALONG_AN_AXIS:
            return mixing(lambda _: [params["dimension" if name == "sort" else "axis"]])
        if name == "fft":
            return mixing(lambda rank: range(rank - len(params["fft_lengths"]), rank))
        if name == "triangular_solve":
            return mixing(lambda rank: range(rank - 2, rank))
        if name in REDUCTIONS:
            return [_fold(live[0], shapes[0], params["axes"])[0]]
        if name == "optimization_barrier":
            return [fact.sets for fact in facts]
        if name in _MOVES or name in ("gather", "dynamic_slice"):
            return self.moved(graph, node, facts)
        if name == "dot_general":
            return [_union(self.contracted(sets, shapes[k], k, params, results[0]) for k, sets in live.items())]
        found: Sequence[Sets | None] | None
        if name.startswith("scatter") or name == "dynamic_update_slice":
            found = self.scattered(graph, node, facts)
        elif name == "conv_general_dilated" and [*live] == [0] and math.prod(shapes[1]) <= _MOST_TAPS:
            found = [_union(self.take(live[0], rows) for rows in _taps(graph, node))]
        else:
            found = self.controlled(graph, node, facts)
        if found is not None:
            return found
        everything = _union(_fold(sets, shapes[k], range(len(shapes[k])))[0] for k, sets in live.items())
        return [self.take(everything, np.zeros(result, int)) for result in results]

    def moved(self, graph: Graph, node: Node, facts: list[Fact]) -> list[Sets]:
        """The operation itself is run on the numbers of the rows."""
        shapes = [graph.shapes[slot] for slot in node.inputs]
        if node.name in _MOVES:
            tables, rows = list[Sets](), []
            for fact, shape in zip(facts, shapes, strict=True):
                first = sum(table.shape[0] for table in tables)
                rows.append(np.broadcast_to(-1, shape) if fact.sets is None else first + _positions(shape))
                tables += [] if fact.sets is None else [fact.sets]
            sets = tables[0] if len(tables) == 1 else sparse.vstack(tables, format="csr")
        else:  # an unknown index may point anywhere along its axis
            unknown = [k for k, fact in enumerate(facts[1:]) if not fact.value]
            axes = unknown and node.params["dimension_numbers"].start_index_map if node.name == "gather" else unknown
            sets, own = _fold(facts[0].sets, shapes[0], axes) if axes else (facts[0].sets, _positions(shapes[0]))
            indices = zip(facts[1:], shapes[1:], strict=True)
            rows = [own, *(np.asarray(fact.value()) if fact.value else np.zeros(shape, int) for fact, shape in indices)]
            node = node._replace(params=node.params | {"fill_value": -1})
        return [self.take(sets, part) for part in in_numpy(graph, node, int)(rows)]

    def contracted(self, sets: Sets, shape: Sequence[int], side: int, params: Any, result: Sequence[int]) -> Sets:
        summed, shared = (axes[side] for axes in params["dimension_numbers"])
        own = [axis for axis in range(len(shape)) if axis not in (*summed, *shared)]
        sets, targets = _fold(sets, shape, summed)
        rows = targets.transpose(*summed, *shared, *own)[(0,) * len(summed)]
        others = len(result) - rows.ndim
        first = len(shared) if side else rows.ndim
        return self.take(sets, np.broadcast_to(np.expand_dims(rows, tuple(range(first, first + others))), result))

    def scattered(self, graph: Graph, node: Node, facts: list[Fact]) -> list[Sets | None] | None:
        """What an update overwrites is kept in the pattern, since the order of repeated indices is not defined."""
        is_slice = node.name == "dynamic_update_slice"
        (whole, *rest), shapes = facts, [graph.shapes[slot] for slot in node.inputs]
        update, shape, indices = (rest[0], shapes[1], rest[1:]) if is_slice else (rest[1], shapes[2], rest[:1])
        if update.sets is None:
            return [whole.sets]
        if not all(index.value for index in indices):
            return None
        values, positions = [np.asarray(index.value()) for index in indices if index.value], _positions(shapes[0])
        if is_slice:
            read = node._replace(primitive=lax.dynamic_slice_p, outputs=node.inputs[1:2])
            (targets,) = in_numpy(graph, read, int)([positions, *values])
        else:
            targets = _targets(node.params, positions, values[0], shape)
        return [_union([whole.sets, _merge(update.sets, targets, positions.size)])]

    def controlled(self, graph: Graph, node: Node, facts: list[Fact]) -> Sequence[Sets | None] | None:
        """An operation that holds jaxprs."""
        name, params = node.name, node.params
        if name == "cond":
            branches = [self.through(branch, facts[1:]) for branch in params["branches"]]
            return list(map(_union, zip(*branches, strict=True)))
        if name == "custom_linear_solve":
            matvec, vecmat, solve, transposed = params["const_lengths"]
            first, right = matvec + vecmat, matvec + vecmat + solve + transposed
            is_linear = all(fact.sets is None for fact in facts[:right])
            inputs = [*facts[first : first + solve], *facts[right:]]
            return self.through(params["jaxprs"].solve, inputs) if is_linear else None
        if name == "while":
            body, first = params["body_jaxpr"], params["cond_nconsts"]
            return self.settled(body, facts[first:], params["body_nconsts"], len(node.outputs))
        return self.scanned(graph, node, facts) if name == "scan" else None

    def settled(self, body: Any, facts: list[Fact], first: int, count: int) -> list[Sets | None] | None:
        """The results of a body, for any number of rounds in which `count` of them return to it from input `first`."""
        carry = [fact.sets for fact in facts[first : first + count]]
        for _ in range(_MOST_ROUNDS):
            found = self.through(body, [*facts[:first], *map(Fact, carry), *facts[first + count :]])
            before, carry = carry, list(map(_union, zip(carry, found, strict=False)))
            if all(getattr(a, "nnz", 0) == getattr(b, "nnz", 0) for a, b in zip(before, carry, strict=True)):
                return [*carry, *found[count:]]
        return None

    def scanned(self, graph: Graph, node: Node, facts: list[Fact]) -> Sequence[Sets | None] | None:
        body, length = node.params["jaxpr"], node.params["length"]
        constants, carried = scan_layout(graph, node)
        whole = constants + carried
        if not carried:  # as in `lax.map`
            mapped = jax.vmap(core.jaxpr_as_fun(body), [None] * whole + [0] * (len(facts) - whole), axis_size=length)
            jaxpr = try_trace(lambda *inputs: mapped(*inputs), *graph.specs(node.inputs))
            return jaxpr and self.through(jaxpr, facts)
        stacks = zip(facts[whole:], node.inputs[whole:], strict=True)
        rows = [Fact(None if f.sets is None else _fold(f.sets, graph.shapes[slot], [0])[0]) for f, slot in stacks]
        if (found := self.settled(body, [*facts[:whole], *rows], constants, carried)) is None:
            return None
        return [
            sets if k < carried or sets is None else self.spread(sets, graph.shapes[slot][1:], (), graph.shapes[slot])
            for k, (sets, slot) in enumerate(zip(found, node.outputs, strict=True))
        ]


def _targets(params: Any, positions: np.ndarray, indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Where a scatter puts each element of its update: at the place that the matching gather reads."""
    axes = params["dimension_numbers"]
    window = iter(shape[axis] for axis in axes.update_window_dims)
    single = (*axes.inserted_window_dims, *axes.operand_batching_dims)
    read = SimpleNamespace(
        dimension_numbers=lax.GatherDimensionNumbers(*axes),
        slice_sizes=[1 if axis in single else next(window) for axis in range(positions.ndim)],
        mode=lax.GatherScatterMode.CLIP,  # what is dropped may count too
        shape=shape,
    )
    return gather(read, positions, indices)


def _taps(graph: Graph, node: Node) -> np.ndarray:
    """For each element of a convolution's kernel, the element of the input that it brings to each of the result."""
    image, kernel = (graph.shapes[slot] for slot in node.inputs)
    kernels = np.eye(math.prod(kernel), dtype=np.int32).reshape(-1, *kernel)

    def convolve(kernel: jax.Array) -> jax.Array:
        return node.apply([jnp.int32(_positions(image) + 1), kernel], preferred_element_type=None)[0] - 1

    with jax.core.eval_context(), jax.default_device(host_device()):
        return np.asarray(jax.jit(jax.vmap(convolve))(kernels))
