"""One global fit of all the groups of a table."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.tracing import is_eager
from jaxopt_lite.controls import run, run_quietly
from jaxopt_lite.display.table import join
from jaxopt_lite.fitting.global_fit import GlobalFit
from jaxopt_lite.fitting.grouping import Grouping
from jaxopt_lite.fitting.groups import checked_model, median_of, solve_groups
from jaxopt_lite.fitting.model import CurveModel, expand
from jaxopt_lite.fitting.parameters import Parameters
from jaxopt_lite.fitting.pooled import Pool, pooled_errors
from jaxopt_lite.fitting.recipe import Recipe
from jaxopt_lite.fitting.ties import with_ties
from jaxopt_lite.inputs.arrays import is_traced
from jaxopt_lite.inputs.options import Controls
from jaxopt_lite.problems.sparsity import with_sparsity
from jaxopt_lite.runtime.loop import Solution
from jaxopt_lite.status import Status, has_failed

_LEAST_SPARSE = 40  # parameters. A dense Jacobian costs each group the work of all the others
_PILOTS = 5  # groups


def fit_globally(recipe: Recipe, grouping: Grouping, starts: Any, shared: Any) -> GlobalFit:
    (_, free, start, _, values, sought, *_), model = recipe.parameters, checked_model(recipe, grouping)
    names = _shared_names(shared, model)
    is_shared = np.isin(model.names, names)[np.array(free)]
    pool = Pool.of(
        recipe.f, grouping, start if values is None else values, free, tuple(is_shared.tolist()), recipe.noise
    )

    read = [jnp.broadcast_to(array, (len(starts), *array.shape)) for array in model.f.tracers]

    def present(solution: Solution) -> GlobalFit:
        x, _, _, status, nit, nfev, history, blame, _ = solution
        params, cov, statistics, met = pooled_errors(pool, x, has_failed(status))
        if is_eager() and status == Status.NONFINITE:  # its rows are those of the buckets
            blame = None
        if history is not None:
            history = history._replace(x=expand(jax.vmap(pool.table)(history.x), free, params))
        arrays = {"params": params, "cov": cov, "history": history, "_bounds_met": met, "_statistics": statistics}
        counts = {"status": status, "nit": nit, "nfev": nfev, "_blame": blame}
        fit = GlobalFit.of(grouping, **arrays, **counts, _model=model, _noise=recipe.noise, _read=read, shared=names)
        return with_ties(fit, recipe.parameters.limits) if model.tied else fit

    is_searched = bool(sought) or not (recipe.starts is None or np.array_equal(recipe.starts, 0))
    problem = with_sparsity(
        pool.problem(_piloted(recipe, grouping, starts, is_shared, bool(model.note)) if is_searched else starts),
        _LEAST_SPARSE,
    )
    controls = recipe.controls
    if (
        is_eager()
        and recipe.starts is None
        and len(sought) < len(free)
        and controls == Controls(controls.tol, None, False, False, None)
    ):
        if not has_failed((given := run_quietly(problem, recipe.method, controls)).status):
            return present(given)
        everything = recipe._replace(parameters=recipe.parameters._replace(sought=tuple(range(len(free)))))
        other = replace(problem, x0=pool.vector(_piloted(everything, grouping, starts, is_shared, bool(model.note))))
        problem = (
            problem
            if float(run_quietly(other, recipe.method, controls).cost) > (1 + 1e-6) * float(given.cost)
            else other
        )
    return run(problem, recipe.method, present, controls)


def _shared_names(shared: Any, model: CurveModel) -> tuple[str, ...]:
    """With an entry for each element of an array, for the fixed parameters, and for ties to those alone."""
    shared = [shared] if isinstance(shared, str) else list(shared)
    if unknown := [repr(name) for name in shared if name not in model.places]:
        raise ValueError(f"shared names {join(unknown)}, but the parameters of f are {join(list(model.names))}.")
    places = {int(i) for name in shared for i in model.places[name].flat}
    is_shared = np.array([i in places or i not in model.free for i in range(len(model.names))])
    for name, _, reads in model.f.root[2] if model.tied else ():
        is_shared[model.places[name]] = all(is_shared[model.places[read]].all() for read in reads)
    if strays := [model.names[i] for i in places if not is_shared[i]]:
        raise ValueError(f"{join(strays)} cannot be shared, being tied to a parameter that is not. Share that too.")
    return tuple(name for name, flag in zip(model.names, is_shared, strict=True) if flag)


def _piloted(recipe: Recipe, grouping: Grouping, starts: Any, is_shared: np.ndarray, is_on_host: bool) -> Any:
    """Starts: the shared values from the fits of a few groups, and the others from each group with those held."""
    recipe = recipe._replace(controls=Controls(1e-3, None, False, False, None))
    xp: Any = np if is_eager() else jnp
    parameters, free = recipe.parameters, np.array(recipe.parameters.free)
    if recipe.starts is not None or is_shared[list(parameters.sought)].any():
        longer = np.flatnonzero(grouping.lengths >= np.median(grouping.lengths))
        chosen = np.unique(longer[np.linspace(0, len(longer) - 1, _PILOTS).astype(int)])
        pilots = [recipe.fit(grouping.alone(group), is_quiet=True) for group in chosen]
        found = median_of(*(xp.stack([getattr(fit, name) for fit in pilots]) for name in ("params", "success")))
        starts = xp.where(is_shared, found[free], starts)
    if is_shared.all():
        return starts
    held = _holding(parameters, is_shared, starts[0])
    alone = replace(grouping, data=grouping.data._replace(box=held.box))
    found = solve_groups(recipe._replace(parameters=held), alone, starts[:, ~is_shared], is_on_host)["params"]
    found = xp.asarray(found)[:, free]
    found = xp.where(xp.isfinite(found), found, starts)
    return jax.lax.stop_gradient(found) if is_traced(found) else found


def _holding(parameters: Parameters, is_held: np.ndarray, start: Any) -> Parameters:
    free, rest = np.array(parameters.free), np.flatnonzero(~is_held)
    return parameters._replace(
        free=tuple(free[rest].tolist()),
        start=start[rest],
        box=jax.tree.map(lambda side: side[rest], parameters.box),
        values=start if parameters.values is None else expand(start, free, parameters.values),
        sought=tuple(k for k, i in enumerate(rest) if i in parameters.sought),
    )
