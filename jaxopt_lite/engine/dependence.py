"""What the graph shows of how a function depends on its argument."""

import enum

from jaxopt_lite.engine.graph import Node
from jaxopt_lite.engine.settings import cache
from jaxopt_lite.engine.tracing import Structure

_LINEAR = frozenset(
    """add add_any broadcast_in_dim complex concatenate conj convert_element_type copy cumsum fft imag neg pad real
    reduce_sum reshape rev slice split squeeze stack sub transpose unstack""".split()  # noqa: SIM905
)
_BILINEAR = frozenset({"conv_general_dilated", "dot_general", "mul"})
_LINEAR_IN_FIRST = frozenset({"div", "dynamic_slice", "gather"})
_SMOOTH = frozenset(
    """asinh atan bessel_i0e bessel_i1e cos cosh digamma erf erfc exp exp2 expm1 integer_pow lgamma log log1p logistic
    sin sinh square tan tanh""".split()  # noqa: SIM905
)


class Dependence(enum.IntEnum):
    CONSTANT = 0
    AFFINE = 1
    SMOOTH = 2
    ANY = 3  # it may have kinks


@cache(256)
def dependence(structure: Structure, arguments: int) -> Dependence:
    """The simplest kind that the function provably has, in its first `arguments` inputs together."""
    graph = structure.graph
    kinds = dict.fromkeys(graph.inputs[:arguments], Dependence.AFFINE)
    for node in graph.nodes:
        inputs = [kinds.get(slot, Dependence.CONSTANT) for slot in node.inputs]
        if any(inputs):
            is_inexact = all(getattr(graph.types[slot][1], "kind", "") in ("f", "c") for slot in node.outputs)
            kind = max(_of_node(node, inputs), *inputs) if node.is_plain and is_inexact else Dependence.ANY
            kinds.update(dict.fromkeys(node.outputs, kind))
    return max((kinds.get(slot, Dependence.CONSTANT) for slot in graph.outputs), default=Dependence.CONSTANT)


def _of_node(node: Node, inputs: list[Dependence]) -> Dependence:
    name = node.primitive.name
    if name in _LINEAR or (name == "select_n" and not inputs[0]):
        return Dependence.AFFINE
    if name in _BILINEAR:
        return Dependence.SMOOTH if all(inputs) else Dependence.AFFINE
    if name in _LINEAR_IN_FIRST:
        return Dependence.SMOOTH if any(inputs[1:]) else Dependence.AFFINE
    # A power of data is smooth, but a root of the argument may be a norm, with its kink at zero.
    return Dependence.SMOOTH if name in _SMOOTH or (name == "pow" and not inputs[0]) else Dependence.ANY
