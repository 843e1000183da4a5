"""A jaxpr as a flat list of operations, apart from the numbers in it, and the two walks that every pass takes.

Two functions that differ only in their data have the same graph, and so share one compiled solver.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# The name of our own jitted solve. JAX hands out one jaxpr for each, so inside another function that identifies it.
SOLVER = "jaxopt_lite_solve"


class Node(NamedTuple):
    """One operation. Inputs and outputs are slots: positions in the list of all the graph's values."""

    primitive: core.Primitive
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    context: Any  # the settings that it was traced under, some of which decide what it computes

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def is_plain(self) -> bool:
        """Whether this is arithmetic, and not control flow, a custom derivative or a callback."""
        return "callback" not in self.params and not any(core.jaxprs_in_params(self.params))

    @property
    def parts(self) -> Iterator[Any]:
        """This operation, and then all those inside its loops and rules."""
        return _parts(self)

    @property
    def calls_host(self) -> bool:
        return any("callback" in part.params or part.primitive.name == "debug_print" for part in self.parts)

    def apply(self, inputs: Sequence[Any], **params: Any) -> list[Any]:
        """The outputs for these inputs, with some parameters replaced."""
        mesh = jax.sharding.get_abstract_mesh()  # ours, since we may be on one shard of a batch
        with self.context.manager, jax.sharding.use_abstract_mesh(mesh):
            result = self.primitive.bind(*inputs, **self.primitive.get_bind_params(self.params | params))
        return result if self.primitive.multiple_results else [result]


def _parts(operation: Any) -> Iterator[Any]:
    yield operation
    for jaxpr in core.jaxprs_in_params(operation.params):
        for eqn in jaxpr.eqns:
            yield from _parts(eqn)


class Graph:
    """A jaxpr with its calls inlined, and its arrays and floats turned into inputs."""

    def __init__(self) -> None:
        self.shapes: list[tuple[int, ...]] = []  # by slot
        self.dtypes: list[Any] = []
        self.nodes: list[Node] = []
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.arrays: list[int] = []  # slots fed by closed-over arrays
        self.floats: list[int] = []  # slots fed by one vector that holds the float literals
        self.literals: dict[int, Any] = {}  # slots whose value is part of the graph

    def walk(self, facts: dict[int, Any], rule: Callable[[Node, list[Any]], Any] = Node.apply) -> dict[int, Any]:
        """Carry facts about slots forward. By default they are values, so that this runs the graph.

        `rule(node, facts of its inputs)` gives one for each output, or None. A slot without a fact has None.
        """
        for node in self.nodes:
            if (found := rule(node, list(map(facts.get, node.inputs)))) is not None:
                facts.update(zip(node.outputs, found, strict=True))
        return facts

    def walk_back(
        self, needs: dict[int, set[Any]], rule: Callable[[Node, set[Any]], Iterable[tuple[int, Any]]]
    ) -> dict[int, set[Any]]:
        """Carry needs back. `rule(node, needs of its outputs)` gives pairs of an input's slot and a need of it."""
        for node in reversed(self.nodes):
            for slot, need in rule(node, set().union(*(needs.get(slot, ()) for slot in node.outputs))):
                needs.setdefault(slot, set()).add(need)
        return needs

    def prune(self) -> None:
        """Drop the nodes that no output needs."""
        needs = self.walk_back(
            {slot: {True} for slot in self.outputs}, lambda node, needs: [(slot, True) for slot in node.inputs if needs]
        )
        self.nodes = [node for node in self.nodes if not needs.keys().isdisjoint(node.outputs)]

    def sources(self, inputs: Sequence[Any], constants: Sequence[Any]) -> dict[int, Any]:
        """The values of the slots that no node computes."""
        values = self.literals | dict(zip(self.inputs, inputs, strict=True))
        values.update(zip(self.arrays, constants, strict=False))
        for index, slot in enumerate(self.floats):
            values[slot] = constants[-1][index].astype(self.dtypes[slot])
        return values

    def specs(self, slots: Iterable[int]) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.shapes[slot], self.dtypes[slot]) for slot in slots]

    def is_inexact(self, slot: int) -> bool:
        return self.dtypes[slot] is not None and jnp.issubdtype(self.dtypes[slot], jnp.inexact)


def lift(closed: Any, inline: Sequence[str] = ("jit",)) -> tuple[Graph, list[Any]]:
    """Split a jaxpr into its graph and the constants that `Graph.sources` takes."""
    graph = Graph()
    arrays: list[Any] = []
    floats: list[float] = []

    def new_slot(var: Any) -> int:
        graph.shapes.append(getattr(var.aval, "shape", ()))
        graph.dtypes.append(getattr(var.aval, "dtype", None))
        return len(graph.shapes) - 1

    def slot_of(atom: Any, may_vary: bool = True) -> int:
        if isinstance(atom, int):
            return atom
        slot = new_slot(atom)
        if np.ndim(atom.val):
            graph.arrays.append(slot)
            arrays.append(atom.val)
        elif may_vary and jnp.issubdtype(atom.aval.dtype, jnp.floating):
            graph.floats.append(slot)
            floats.append(float(atom.val))
        else:
            graph.literals[slot] = np.asarray(atom.val, atom.aval.dtype)
        return slot

    def add(closed: Any, inputs: list[Any]) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        consts = getattr(closed, "consts", ())
        variables = [*jaxpr.constvars, *jaxpr.invars]
        slots = [new_slot(var) for var in variables[: len(consts)]]
        graph.arrays.extend(slots)
        arrays.extend(consts)
        if inputs is graph.inputs:
            inputs.extend(new_slot(var) for var in variables[len(consts) :])
        known = dict(zip(variables, slots + inputs, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom if isinstance(atom, core.Literal) else known[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            name, operands = eqn.primitive.name, read(eqn.invars)
            if name in inline and eqn.params.get("name") != SOLVER:
                results = add(eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"], operands)
            elif name == "convert_element_type" and isinstance(operands[0], core.Literal):
                aval = eqn.outvars[0].aval
                results = [core.Literal(np.asarray(operands[0].val).astype(aval.dtype), aval)]
            else:
                # An exponent stays: XLA turns a known power into products and roots.
                used = tuple(slot_of(atom, (name, i) != ("pow", 1)) for i, atom in enumerate(operands))
                results = [new_slot(var) for var in eqn.outvars]
                graph.nodes.append(Node(eqn.primitive, dict(eqn.params), used, tuple(results), eqn.ctx))
            known.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    graph.outputs = [slot_of(atom) for atom in add(closed, graph.inputs)]
    constants = [array if isinstance(array, jax.Array) else np.asarray(array) for array in arrays]
    return graph, [*constants, np.array(floats)] if floats else constants


def scan_layout(graph: Graph, node: Node) -> tuple[int, int]:
    """How many constants a `scan` has, and how many values it carries. Its other operands and results are stacks."""
    body = node.params["jaxpr"]
    whole, carried = (
        sum(graph.shapes[slot] == kind.shape for slot, kind in zip(slots, kinds, strict=True))
        for slots, kinds in ((node.inputs, body.in_avals), (node.outputs, body.out_avals))
    )
    return whole - carried, carried


def try_trace(function: Callable[..., Any], *inputs: Any) -> Any:
    """The jaxpr of a derivative, or None if JAX has no rule for some part of it."""
    try:
        return jax.make_jaxpr(function)(*inputs)
    except Exception:  # a library refuses a derivative with an error of its own choosing
        return None
