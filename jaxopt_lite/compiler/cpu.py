"""Ways around what XLA does badly on a CPU. docs/benchmarks.md gives what each of them gains."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from jaxopt_lite.compiler.control_flow import Tree
from jaxopt_lite.compiler.graph import Graph, Node
from jaxopt_lite.compiler.platform import on_cpu
from jaxopt_lite.compiler.program import Shortcut

_LARGEST = 1e6  # a bound on the norm of the arguments, which is quicker to find than their maximum
_FEW = 512  # values, which do not repay the longer compilation
_SHORT = 12  # terms
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755")
# π/2 as a sum whose first terms have 32 bits, so that their multiples are exact (Cody and Waite).
_HEAD, _NECK = (Fraction(int(_HALF_PI * 2**bits), 2**bits) for bits in (31, 63))
_PIECES = float(_HEAD), float(_NECK - _HEAD), float(_HALF_PI - _NECK)
_TAYLOR = [(-1) ** k / math.factorial(2 * k + 1) for k in range(10, 0, -1)]


def outermost_jit(function: Callable[..., Any], hastily: bool = False, **options: Any) -> Any:
    """`jax.jit`, for a function that is never traced. If `hastily`, its machine code is not optimised."""
    flags: dict[str, Any] = {"xla_backend_optimization_level": 0} if hastily else {}
    if on_cpu() and jax.__version_info__ < (0, 11):
        flags["xla_cpu_use_fusion_emitters"] = False  # the older emitter compiles twice as fast
    return jax.jit(function, compiler_options=flags or None, **options)


def isolated(function: Callable[[], Tree], otherwise: Callable[[Tree], Tree] | None = None) -> Tree:
    """`function()`, as a computation that XLA cannot merge with its surroundings.

    XLA spreads a computation over threads if any array in it exceeds 512 bytes. Waking them for a few dozen scalar
    operations makes a small fit three times as slow. `otherwise` never runs: it makes a like value from the shapes.
    """
    if not on_cpu():  # where the host would have to wait for each condition
        return function()
    traced, otherwise = jax.jit(function), otherwise or partial(jax.tree.map, jnp.zeros_like)
    return lax.cond(lax.optimization_barrier(np.True_), traced, lambda: otherwise(traced.eval_shape()))


def sine(x: jax.Array, cosine: bool) -> jax.Array:
    """sin(x) or cos(x) in float64, for which XLA calls the C library on each element.

    It agrees with that to two units in the last place, or three on a CPU without fused multiply-add. Under `vmap` it
    treats the whole batch as one array.
    """
    function = custom_vmap(lambda x: _sine(x, cosine))
    function.def_vmap(lambda size, is_batched, x: (sine(x, cosine), is_batched[0]))
    return function(x)


def _sine(x: jax.Array, cosine: bool) -> jax.Array:
    exactly = jnp.cos if cosine else jnp.sin
    if x.size <= _FEW:
        return exactly(x)

    def by_series() -> jax.Array:
        turns = lax.round(x / math.pi + cosine / 2, lax.RoundingMethod.TO_NEAREST_EVEN)
        angle = x
        for piece in _PIECES:
            angle -= (2 * turns - cosine) * piece
        series = jnp.zeros_like(x)
        for coefficient in _TAYLOR:
            series = (series + coefficient) * (angle * angle)
        return (angle + angle * series) * (1 - 2 * (turns - 2 * jnp.floor(turns / 2)))

    return lax.cond(jnp.vdot(x, x) < _LARGEST**2, by_series, lambda: exactly(x))


@jax.custom_jvp
def power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    """A power and both its slopes from one logarithm, where XLA calls the C library twice for each float64 element.

    Its second derivatives by a base of zero are not right, so only the quick form of least squares uses it.
    """
    size = jnp.exp(exponent * _log(base))
    half = exponent / 2 - jnp.floor(exponent / 2)
    sign = jnp.where(half == 0, 1, jnp.where(half == 0.5, -1, jnp.nan))
    value = jnp.where(base == 0, jnp.where(exponent < 0, jnp.inf, 0 * exponent), jnp.where(base < 0, sign * size, size))
    return jnp.where(exponent == 0, 1, value)


def _log(base: jax.Array) -> jax.Array:
    return jnp.log(jnp.where(base == 0, 1, jnp.abs(base)))


def _slopes(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (base, exponent), value = primals, power(*primals)
    at_zero = jnp.where((exponent > 1) | (exponent == 0), 0, jnp.where(exponent == 1, 1, exponent * jnp.inf))
    slopes = jnp.where(base == 0, at_zero, exponent * value / base), jnp.where(base < 0, jnp.nan, value * _log(base))
    changes = [slope * t for slope, t in zip(slopes, tangents, strict=True) if not isinstance(t, SymbolicZero)]
    return value, sum(changes[1:], changes[0])


power.defjvp(_slopes, symbolic_zeros=True)


def _is_slow_power(graph: Graph, node: Node) -> bool:
    is_power = node.name == "pow" and node.inputs[1] not in graph.literals
    return is_power and all(graph.dtypes[slot] == np.float64 for slot in node.inputs)


QUICK_POWER = Shortcut(_is_slow_power, lambda node, operands: ([power(*operands)], None))


def short_sum(array: jax.Array, axis: int) -> jax.Array:
    """A sum along an axis. If that is short it is written out, so that XLA fuses the terms and makes no slow call."""
    return reduce(jnp.add, parts(array, axis)) if 0 < array.shape[axis] <= _SHORT else jnp.sum(array, axis)


def parts(array: jax.Array, axis: int) -> list[jax.Array]:
    """`jnp.unstack`, without the transposed copy that it makes."""
    return [lax.index_in_dim(array, k, axis % array.ndim, keepdims=False) for k in range(array.shape[axis])]


def _is_short_sum(graph: Graph, node: Node) -> bool:
    if node.name not in ("dot_general", "reduce_sum") or not graph.is_inexact(node.outputs[0]):
        return False
    axes = node.params["axes"] if node.name == "reduce_sum" else node.params["dimension_numbers"][0][0]
    is_plain = len({graph.dtypes[slot] for slot in node.inputs + node.outputs}) == 1
    return is_plain and len(axes) == 1 and 0 < graph.shapes[node.inputs[0]][axes[0]] <= _SHORT


def _written_out(node: Node, operands: list[Any]) -> tuple[list[jax.Array], None]:
    if node.name == "reduce_sum":
        return [short_sum(operands[0], *node.params["axes"])], None
    (summed, shared), terms = node.params["dimension_numbers"], []
    for operand, (axis,), axes in zip(operands, summed, shared, strict=True):
        terms.append([jnp.moveaxis(a, [k - (k > axis) for k in axes], range(len(axes))) for a in parts(operand, axis)])
    first, (left, right) = len(shared[0]), (side[0].ndim for side in terms)
    products = (
        jnp.expand_dims(a, range(left, left + right - first)) * jnp.expand_dims(b, range(first, left))
        for a, b in zip(*terms, strict=True)
    )
    return [reduce(jnp.add, products)], None


SHORT_SUMS = Shortcut(_is_short_sum, _written_out)
