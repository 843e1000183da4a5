"""Derivatives of a solution, from the equations that it satisfies and not from the steps that found it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxopt_lite.compiler.graph import try_trace
from jaxopt_lite.compiler.settings import standard_modes
from jaxopt_lite.runtime.loop import Solution
from jaxopt_lite.runtime.method import Problem
from jaxopt_lite.status import ON_KINK, Status, public


def differentiable(problem: Problem, solution: Solution, solution_change: Callable[..., jax.Array]) -> Solution:
    """The same solution, with its derivatives by the problem's data. They are NaN if it failed.

    `solution_change(problem, x, vary)` is the rule for x. Nothing more is traced unless a derivative is taken.
    """
    leaves, tree = jax.tree.flatten(problem)
    cost_dtype = solution.cost.dtype  # the rules outlive this trace, so they may hold none of its arrays

    def rebuilt(leaves: list[Any]) -> Any:
        return _twice_differentiable(jax.tree.unflatten(tree, leaves))

    def move_x(x: jax.Array, inputs: Any, tangents: Any) -> jax.Array:
        status, leaves = inputs

        def vary(function: Callable[[Any], jax.Array]) -> jax.Array:
            return jvp_of_varied(lambda leaves: function(rebuilt(leaves)), leaves, tangents[1])[1]

        change = solution_change(jax.tree.unflatten(tree, leaves), x, vary)
        # NaN must reach every tangent: on a kink, the change may be a zero that depends on none.
        tangents = [t for t in jax.tree.leaves(tangents[1]) if not isinstance(t, SymbolicZero)]
        moved = sum(jnp.sum(t.real) for t in tangents if jnp.issubdtype(t.dtype, jnp.inexact))
        is_smooth = (status <= Status.COMPLETED) & (status != ON_KINK)
        return (change + jnp.where(is_smooth, 0, jnp.nan) * jnp.where(is_smooth, 0, moved)).astype(x.dtype)

    def recompute(inputs: Any) -> Any:
        x, leaves = inputs
        problem = rebuilt(leaves)
        return problem.cost(x).astype(cost_dtype), problem.describe(x, None, jnp.zeros((), bool))

    x = with_tangent(move_x, ravel_pytree(solution.x)[0], (solution.status, leaves))
    cost, details = differentiated_as(recompute, (solution.cost, solution.details), (x, leaves))
    return solution._replace(x=problem.unravel(x), cost=cost, details=details, status=public(solution.status))


def _twice_differentiable(problem: Any) -> Any:
    """The problem, with differences for its gradient if reverse mode works only once, as in diffrax by default."""

    def reverses(function: Callable[[Any, jax.Array], jax.Array]) -> bool:
        return try_trace(jax.grad(lambda x, problem: function(problem, x).sum()), problem.start, problem) is not None

    kind = type(problem)
    if problem.function.has_every_derivative or reverses(kind.optimality) or not reverses(kind.cost):
        return problem
    return replace(problem, jac="finite")


def differentiated_as(function: Callable[[Any], Any], value: Any, inputs: Any) -> Any:
    """`value`, which equals `function(inputs)` but was found some other way, with that function's derivatives."""
    return with_tangent(lambda _, inputs, tangents: jvp_of_varied(function, inputs, tangents)[1], value, inputs)


def with_tangent(rule: Callable[[Any, Any, Any], Any], value: Any, inputs: Any) -> Any:
    """`value`, whose tangent is `rule(value, inputs, their tangents)`, to every order."""

    @jax.custom_jvp
    def attached(value: Any, inputs: Any) -> Any:
        return value

    @standard_modes
    def jvp(primals: Any, tangents: Any) -> Any:
        value = attached(*primals)
        return value, rule(value, primals[1], tangents[1])

    attached.defjvp(jvp, symbolic_zeros=True)
    return attached(value, inputs)


def jvp_of_varied(function: Callable[[Any], Any], inputs: Any, tangents: Any) -> Any:
    """`jax.jvp` by the inputs that vary. The derivative by another may be NaN, and zero times that is too."""
    leaves, tree = jax.tree.flatten(inputs)
    varied = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if not isinstance(t, SymbolicZero)}

    def of_varied(changed: dict[int, Any]) -> Any:
        return function(jax.tree.unflatten(tree, [changed.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(of_varied, ({i: leaves[i] for i in varied},), (varied,))
