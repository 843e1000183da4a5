"""Derivatives of a function of a flat vector, by whichever mode suits it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxopt_lite.compiler.graph import try_trace
from jaxopt_lite.compiler.passes.scalars import of_elements
from jaxopt_lite.compiler.tracing import call, stage
from jaxopt_lite.linalg.dense import identity, nonzero
from jaxopt_lite.problems.box import Box
from jaxopt_lite.problems.problem import Problem

MODES = ("auto", "forward", "reverse", "finite")
_AT_ONCE = 256  # directions evaluated together; more would hold that many copies of every intermediate
_ONE_BY_ONE = 32  # parameters; each is a kernel to compile

# Returns a list of arrays.
Function = Callable[[jax.Array], list[jax.Array]]


def choose_mode(problem: Problem, function: Function, x: jax.Array, outputs: int) -> str:
    """The cheapest mode that the function supports, unless the user chose one.

    That choice is for first derivatives. It yields where it works for them, but not for a derivative of them.
    """

    def works(mode: str, function: Function = function) -> bool:
        certain = mode == "finite" or problem.function.has_every_derivative
        return certain or try_trace(lambda x: linearize(problem, function, x, mode), x) is not None

    if problem.jac != "auto" and (works(problem.jac) or not works(problem.jac, lambda x: [problem.cost(x)])):
        return problem.jac
    # A forward pass costs about half a reverse pass.
    modes = ["forward", "reverse"] if x.size <= 2 * outputs else ["reverse", "forward"]
    return next(filter(works, modes), "finite")


def linearize(problem: Problem, function: Function, x: jax.Array, mode: str) -> tuple[list[jax.Array], list[jax.Array]]:
    """The function's values and its derivatives, each with a new first axis for the components of `x`."""
    if mode == "forward":
        if x.size <= _AT_ONCE:
            basis = identity(x.size, x.dtype)
            return jax.vmap(lambda tangent: jax.jvp(function, (x,), (tangent,)), out_axes=(None, 0))(basis)
        return function(x), _over_basis(lambda tangent: jax.jvp(function, (x,), (tangent,))[1], x)
    if mode == "reverse":
        values, pullback = jax.vjp(function, x)
        if len(values) == 1 and values[0].size == 1:
            return values, [pullback([jnp.ones_like(values[0])])[0].reshape(-1, *values[0].shape)]
        flat, unravel = ravel_pytree(values)
        rows = _over_basis(lambda cotangent: pullback(unravel(cotangent))[0], flat)
        return values, jax.vmap(unravel)(rows.T)
    return function(x), central_differences(problem, function, x)


def central_differences(problem: Problem, function: Function, x: jax.Array) -> list[jax.Array]:
    """Derivatives like those of `linearize`, one-sided at a bound."""
    spacing = problem.eps ** (1 / 3) * problem.typical(x)

    def difference(unit: jax.Array) -> list[jax.Array]:
        ends = problem.box.clip(x + jnp.array([[-1], [1]], x.dtype) * unit * spacing)
        width = jnp.sum(ends[1] - ends[0])
        width = jnp.where(width > 0, width, 1)
        return [((pair[1] - pair[0]) / width).astype(pair.dtype) for pair in jax.vmap(function)(ends)]

    return _over_basis(difference, x)


def _over_basis(function: Callable[[jax.Array], Any], like: jax.Array) -> Any:
    """`function` of each unit vector, stacked."""
    indices = jnp.arange(like.size)

    def of_unit(index: jax.Array) -> Any:
        return function((indices == index).astype(like.dtype))

    if like.size <= _AT_ONCE:
        return jax.vmap(of_unit)(indices)
    # The `batch_size` of `lax.map` fails on an empty array.
    groups = jnp.pad(indices, (0, -like.size % (_AT_ONCE // 4))).reshape(-1, _AT_ONCE // 4)
    return jax.tree.map(lambda a: a.reshape(groups.size, *a.shape[2:])[: like.size], lax.map(jax.vmap(of_unit), groups))


def linearize_sparsely(function: Function, x: jax.Array) -> tuple[list[jax.Array], list[list[jax.Array]]] | None:
    """Forward mode one parameter at a time, if the function reads them so. The derivatives come as a list."""
    separated = of_elements(function, x) if x.size <= _ONE_BY_ONE else None
    if separated is None:
        return None
    elements = list(x)

    def column(k: int) -> list[jax.Array]:
        def along(element: jax.Array) -> list[jax.Array]:
            return separated(*elements[:k], element, *elements[k + 1 :])

        return jax.jvp(along, (elements[k],), (jnp.ones((), x.dtype),))[1]

    return separated(*elements), [column(k) for k in range(x.size)]


def jacobian_products(
    problem: Problem, function: Function, x: jax.Array
) -> tuple[list[jax.Array], Function, Callable[[list[jax.Array]], jax.Array]]:
    """The function's values, v ↦ J·v and w ↦ Jᵀ·w, without J. Each product is traced only if it is used."""

    def backward(cotangents: list[jax.Array]) -> jax.Array:
        def weighted(x: jax.Array) -> list[jax.Array]:
            return [jnp.stack([jnp.sum(w * value) for w, value in zip(cotangents, function(x), strict=True)]).sum()]

        return linearize(problem, weighted, x, choose_mode(problem, weighted, x, outputs=1))[1][0]

    if choose_mode(problem, function, x, outputs=x.size) == "forward":
        return *jax.linearize(function, x), backward

    def by_difference(v: jax.Array) -> list[jax.Array]:
        spacing = problem.eps ** (1 / 3) / nonzero(jnp.max(jnp.abs(v) / problem.typical(x)))
        ahead, behind = (function(problem.box.clip(x + sign * spacing * v)) for sign in (1, -1))
        return [(a - b) / (2 * spacing) for a, b in zip(ahead, behind, strict=True)]

    return function(x), by_difference, backward


def jacobian_of(function: Callable[[jax.Array], Any], x: jax.Array) -> tuple[Any, Any]:
    """The value of any function of a vector and its derivatives, as `jac="auto"` finds them."""
    problem = Problem(stage(call, x, function), x, Box(), "auto")

    def leaves(x: jax.Array) -> list[jax.Array]:
        return [leaf.astype(jnp.result_type(leaf, x)) for leaf in jax.tree.leaves(problem.function(x))]

    values, slopes = linearize(problem, leaves, x, choose_mode(problem, leaves, x, outputs=x.size))
    tree = jax.tree.structure(problem.function.output)
    return jax.tree.unflatten(tree, values), jax.tree.unflatten(tree, mended(problem, leaves, x, slopes))


def mended(problem: Problem, function: Function, x: jax.Array, slopes: list[jax.Array]) -> list[jax.Array]:
    """Derivatives, with central differences in place of those that are not finite."""
    pairs = zip(slopes, central_differences(problem, function, x), strict=True)
    return [jnp.where(jnp.isfinite(exact), exact, rough.astype(exact.dtype)) for exact, rough in pairs]
