"""A traced function: a graph that keys the compiled solver, and the data that it is run on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.compiler.graph import Graph, Node
from jaxopt_lite.compiler.host_function import HostFunction
from jaxopt_lite.compiler.primitives import COMPARISONS, MOVES, SMOOTH, names
from jaxopt_lite.compiler.settings import cache

HOST_CALL = "jaxopt_lite_host_call"  # the operation in `host_call.py`
_EVERYDAY = (MOVES | COMPARISONS | SMOOTH) | names(
    "abs add convert_element_type div dot_general integer_pow iota max min mul neg pow reduce_sum select_n sqrt "
    "square sub"
)


class Shortcut(NamedTuple):
    """A cheaper way to do some operations of a graph."""

    applies: Callable[[Graph, Node], bool]
    # From a node and its operands: its results, and a flag that is true if they are wrong, or None if they never are.
    take: Callable[[Node, list[Any]], tuple[list[Any], Any]]


@dataclass(frozen=True, eq=False)
class Structure:
    """All of a traced function but its data. Equal structures are one object, so they compare quickly."""

    graph: Graph
    output: Any  # the function's result, with shapes and dtypes in place of arrays
    eps: float  # of the coarsest float type among the arguments and the result
    is_ordered: bool  # it has side effects whose order matters

    @functools.cached_property
    def size(self) -> int:
        """The number of operations, with those inside loops and rules."""
        return sum(1 for node in self.graph.nodes for _ in node.parts)

    @functools.cached_property
    def is_arithmetic(self) -> bool:
        """Whether it has no side effect, callback or random key."""
        are_numbers = not any(jnp.issubdtype(dtype, jax.dtypes.extended) for dtype in {*self.graph.dtypes} - {None})
        return are_numbers and not (self.is_ordered or any(node.calls_host for node in self.graph.nodes))

    @functools.cached_property
    def is_on_host(self) -> bool:
        """Whether it calls a function that JAX could not trace."""
        return any(part.primitive.name == HOST_CALL for node in self.graph.nodes for part in node.parts)

    @functools.cached_property
    def run(self) -> Callable[..., tuple[list[jax.Array], list[jax.Array]]]:
        """A solver evaluates the graph in many places, and `jit` lets them share each derivative."""
        run = partial(_run, self.graph)
        return run if all(node.is_plain for node in self.graph.nodes) else jax.jit(run, static_argnums=2)


@cache(256)
def _applies(structure: Structure, shortcut: Shortcut) -> bool:
    return any(shortcut.applies(structure.graph, node) for node in structure.graph.nodes)


def _run(graph: Graph, inputs: list[Any], constants: list[Any], shortcuts: tuple[Shortcut, ...]) -> Any:
    flags = []

    def rule(node: Node, operands: list[Any]) -> list[Any]:
        take = next((take for applies, take in shortcuts if applies(graph, node)), None)
        results, flag = take(node, operands) if take else (node.apply(operands), None)
        flags.extend([] if flag is None else [jnp.any(flag)])
        return results

    values = graph.walk(graph.sources(inputs, constants), rule)
    return [jnp.asarray(values[slot]) for slot in graph.outputs], flags


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Program:
    """Its pytree leaves are its data, so JAX can batch or differentiate by them."""

    data: list[Any]
    constants: list[Any]
    structure: Structure = field(metadata=STATIC)
    shortcuts: tuple[Shortcut, ...] = field(metadata=STATIC, default=())

    def __call__(self, *arguments: Any) -> Any:
        """The result, which is NaN if a shortcut has gone wrong."""
        result, is_wrong = self.attempt(*arguments)
        if is_wrong is None:
            return result
        return jax.tree.map(lambda a: jnp.where(is_wrong, jnp.nan, a) if a.dtype.kind in "fc" else a, result)

    def attempt(self, *arguments: Any) -> tuple[Any, jax.Array | None]:
        """The result, and whether a shortcut has gone wrong: None if none can."""
        outputs, flags = self.structure.run([*jax.tree.leaves(arguments), *self.data], self.constants, self.shortcuts)
        return jax.tree.unflatten(jax.tree.structure(self.output), outputs), jnp.stack(flags).any() if flags else None

    def taking(self, shortcut: Shortcut) -> "Program":
        """The same program, unless the shortcut applies somewhere in it."""
        applies = _applies(self.structure, shortcut) and shortcut not in self.shortcuts
        return replace(self, shortcuts=(*self.shortcuts, shortcut)) if applies else self

    def host(self, function: Any = None) -> HostFunction | None:
        """How this user's function, or else the last that JAX could not trace, is run. None if it was traced."""
        if not self.structure.is_on_host:
            return None
        hosts = filter(None, map(HostFunction.of, self.data[::-1]))
        return next((host for host in hosts if function is None or host.function is function), None)

    @property
    def output(self) -> Any:
        """The shapes and dtypes of the result."""
        return self.structure.output

    @property
    def has_every_derivative(self) -> bool:
        """Whether it is plain from the graph that both modes of differentiation work."""
        return all(node.name in _EVERYDAY or node.name == HOST_CALL for node in self.structure.graph.nodes)
