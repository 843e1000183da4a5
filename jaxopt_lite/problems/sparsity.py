"""Finds how a large problem is sparse, once for each function and each set of index arrays."""

import hashlib
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxopt_lite.compiler.graph import try_trace
from jaxopt_lite.compiler.settings import cache, settings_key
from jaxopt_lite.compiler.tracing import is_eager
from jaxopt_lite.linalg.conjugate_gradients import conjugate_gradients, equilibrate
from jaxopt_lite.linalg.dense import noise_vector, nonzero
from jaxopt_lite.problems.derivatives import choose_mode
from jaxopt_lite.problems.objective import Objective
from jaxopt_lite.problems.residuals import Residuals

LEAST_SPARSE = 257  # parameters. Dense algebra on fewer takes about a millisecond, and its checks are stronger
_LARGE = 50_000  # parameters, whose plan takes a second or more
_FEW_PRODUCTS = 60  # which take as long as a factor of that size
_KEPT = 4  # patterns of one function

Problem = TypeVar("Problem", bound=Objective)


class _Finding(NamedTuple):
    read: dict[int, np.ndarray]  # copies of the data from which indices were worked out, by place among the leaves
    sparsity: Any

    def holds_for(self, leaves: list[Any]) -> bool:
        return all(np.array_equal(leaves[k], array, equal_nan=True) for k, array in self.read.items())


_plans: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def with_sparsity(problem: Problem, least: int = LEAST_SPARSE) -> Problem:
    """The problem with a `plan`, if it is sparse enough for one to repay."""
    if problem.count < least or problem.jac in ("reverse", "finite") or problem.function.structure.is_on_host:
        return problem
    leaves, tree = jax.tree.flatten(problem.function)
    if any(_is_spread(leaf) for leaf in leaves):  # a factor would gather all rows on one device
        return problem
    axis = getattr(getattr(problem, "loss", None), "axis", None)  # along which the weights mix rows
    known = _findings(type(problem), tree, axis, problem.eps, settings_key(), *map(_is_traced, leaves))
    found = next((finding for finding in known if finding.holds_for(leaves)), None)
    if found is None:
        if problem.count > _LARGE and not problem.has_factor_only and is_eager() and _is_well_conditioned(problem):
            return problem
        known[:] = [found := _find(problem), *known[: _KEPT - 1]]
    return replace(problem, plan=found.sparsity)


@jax.jit
def _is_well_conditioned(problem: Objective) -> jax.Array:
    """At the start. Conjugate gradients are then quicker than even the planning of a large factor."""
    x = problem.start
    product = problem.gauss_newton_product(x) if isinstance(problem, Residuals) else problem.hessian_product(x)
    shrink = problem.box.movable(x) / nonzero(equilibrate(product, x))
    right = (shrink > 0) * noise_vector(x, 0)
    found = conjugate_gradients(lambda v: shrink * product(shrink * v), right, 1e-6, _FEW_PRODUCTS)
    return found.misfit < 1e-4  # a single weak direction would keep about 0.5


@cache(8)
def _findings(*key: Any) -> list[_Finding]:
    return []


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _is_spread(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not _is_traced(leaf) and len(leaf.sharding.device_set) > 1


def _find(problem: Objective) -> _Finding:
    # SciPy's sparse modules take a while to import, which small problems are spared.
    from jaxopt_lite.compiler.passes.sparsity import pattern
    from jaxopt_lite.problems.sparse import plan

    leaves, tree = jax.tree.flatten(problem.function)
    read: dict[int, np.ndarray] = {}

    def product(leaves: list[Any], x: jax.Array, tangent: jax.Array) -> list[jax.Array]:
        function = replace(problem, function=jax.tree.unflatten(tree, leaves)).derived
        if choose_mode(problem, function, x, outputs=x.size) != "forward":
            raise NotImplementedError
        return jax.jvp(function, (x,), (tangent,))[1]

    def reader(k: int) -> Callable[[], np.ndarray] | None:
        return None if _is_traced(leaves[k]) else lambda: read.setdefault(k, np.array(leaves[k]))

    x = jax.eval_shape(lambda: problem.start)
    if (jaxpr := try_trace(product, leaves, x, x)) is None:
        return _Finding({}, None)
    if (found := pattern(jaxpr, [*map(reader, range(len(leaves))), None])) is None:
        return _Finding(read, None)
    # The same plan for the same pattern, so that what was compiled for it serves again.
    key = type(problem), found.shape, *(hashlib.blake2b(a).digest() for a in (found.indptr, found.indices))
    if (sparsity := _plans.get(key)) is None and (sparsity := plan(problem, found)) is not None:
        _plans[key] = sparsity
    return _Finding(read, sparsity)
