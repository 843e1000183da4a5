"""Confidence intervals of a `Fit`: which method serves, and the problem that it works on."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.interpreter import interpreted
from jaxopt_lite.compiler.tracing import is_eager
from jaxopt_lite.display.progress import warn
from jaxopt_lite.display.table import join
from jaxopt_lite.fitting.bootstrap import bootstrap
from jaxopt_lite.fitting.profiles import Ends, Study, Thresholds, is_curved, profile
from jaxopt_lite.fitting.statistics import t_quantile, tail
from jaxopt_lite.inputs.arrays import is_traced
from jaxopt_lite.runtime.implicit import with_tangent

METHODS = "auto", "wald", "profile", "bootstrap"
MOST_BY_DEFAULT, _MOST = 32, 256  # free parameters. The work grows with their third power, or faster
_LOWER = 0.01  # a drop in χ² that is no rounding
_SHARES = np.sin(np.linspace(0.002, np.pi / 2, 32)) ** 2 / 2  # of the chance of a miss, in the tail beyond a bound


def intervals(fit: Any, of: Callable[..., Any] | None, level: Any, method: str, samples: int, seed: Any) -> jax.Array:
    """`of` is a function of all the parameters, or None for those themselves."""
    if method not in METHODS:
        raise ValueError(f"method={method!r} is not one of {join(list(map(repr, METHODS)))}.")
    value, stderr = (fit.params, fit.stderr) if of is None else fit._propagate(of, read=fit._read)
    if not isinstance(value, jax.Array) or value.dtype.kind != "f":
        raise ValueError("of must return one real number, or one array of them.")
    quantile = fit._quantile(level)
    wald = _wald(value, stderr, quantile)
    if method == "wald":
        return wald
    if obstacle := _obstacle(fit, method):
        if method != "auto":
            raise ValueError(f'method="{method}" {obstacle}')
        return wald if of is not None else _clipped(fit, wald)
    axes, is_fit = fit.status.shape, fit.success
    if method == "bootstrap":
        draw = partial(_bootstrap, of=of, tail=tail(level), samples=samples, seed=seed)
        # Repeats that start at the solution never move along what the data leaves open.
        found = _in_place_of(wald, fit._map(draw, where=is_fit, is_serial=True), _known(stderr) < np.inf)
        return found if of is not None else _clipped(fit, found)

    may_be_curved = fit._noise.kind != "gaussian"
    if method == "auto" and not (may_be_curved or fit._box.bounded):
        return wald
    wanted = is_fit if method == "profile" else _is_near_bound(fit, quantile) & is_fit
    stderr, wanted = _known(stderr).reshape(*axes, -1), _spread(wanted, value).reshape(*axes, -1)
    if not (may_be_curved or _any(wanted)):
        return wald
    deviation = _once(fit, fit._statistics.deviation)
    if method == "auto" and fit._box.bounded:
        inputs = deviation, stderr, *_thresholds(tail(level), _once(fit, fit._t_dof), axes)
    else:
        inputs = deviation, stderr, *[_once(fit, quantile).repeat(2, axis=-1)] * 2
    if may_be_curved and method == "auto":
        wanted |= fit._map(partial(_is_curved, of=of), *inputs, where=is_fit) & is_fit[..., None]
    wanted = wanted & (stderr != 0) & (deviation < np.inf)
    if not _any(wanted):
        return wald
    ends = fit._map(partial(_profile, of=of), wanted, *inputs, where=wanted.any(axis=-1))
    ends = jax.tree.map(_known, ends)
    if is_eager() and np.any(ends.drop > _LOWER):
        warn(_lower_minimum(fit, ends))
    # An interval says nothing about an estimate that is itself outside the best one.
    found = (np if is_eager() else jnp).where(
        (ends.drop > inputs[-1][..., -1] ** 2)[..., None, None], jnp.nan, ends.interval
    )
    found = _in_place_of(wald, found, wanted.reshape(value.shape))
    return found if of is not None else _clipped(fit, found)


@interpreted
def _wald(value: jax.Array, stderr: jax.Array, quantile: jax.Array) -> jax.Array:
    margin = _spread(quantile, value) * stderr
    return jnp.stack([value - margin, value + margin], axis=-1)


def _spread(array: Any, like: jax.Array) -> Any:
    """One value for each fit, repeated for each quantity."""
    xp = jnp if is_traced(array) else np
    return xp.broadcast_to(_known(array).reshape(array.shape + (1,) * (like.ndim - array.ndim)), like.shape)


def _known(array: Any) -> Any:
    """In NumPy if it can be, whose small operations take a fraction of the time."""
    return array if is_traced(array) else np.asarray(array)


def _once(fit: Any, array: jax.Array) -> Any:
    """A value for each fit, in a last axis of one. A global fit repeats it for each group."""
    return _known(array).reshape(*fit.status.shape, -1)[..., :1]


def _any(mask: Any) -> bool:
    return is_traced(mask) or bool(np.any(mask))


def _obstacle(fit: Any, method: str) -> str:
    if method == "bootstrap" and fit._data is None:
        return "needs the data, which this fit does not hold. In a batch, let the function return the intervals."
    if not fit._can_refit:
        return (
            "needs the function and its inputs, which this fit does not hold. In a batch, let the function return the "
            "intervals. After uncertainty, give `of` to conf_int instead."
        )
    if method != "bootstrap" and fit._noise.kind == "robust":
        return 'needs a likelihood, which a robust loss is not. Use method="bootstrap" or "wald".'
    if fit._count_free > (MOST_BY_DEFAULT if method == "auto" else _MOST):
        return f'is limited to {_MOST} free parameters, and this fit has {fit._count_free:,}. Use method="wald".'
    return ""


def _free_part(fit: Any, array: Any) -> Any:
    return _known(array)[..., fit._free]


def _is_near_bound(fit: Any, quantile: jax.Array) -> Any:
    """Near enough to change a threshold, for each fit. That of one parameter moves the intervals of the others too."""
    if not (box := fit._box).bounded:
        return np.zeros(fit.status.shape, bool)
    x, stderr = _free_part(fit, fit.params), _free_part(fit, fit.stderr)
    reach = 2 * _spread(quantile, x) * stderr
    is_near = ~((x - box.lower >= reach) & (box.upper - x >= reach))
    return is_near.reshape(*fit.status.shape, -1).any(axis=-1)


def _clipped(fit: Any, ends: jax.Array) -> jax.Array:
    box = fit._box
    return _clip(ends, fit._free, box.lower, box.upper) if box.bounded else ends


@interpreted
def _clip(ends: jax.Array, free: Any, lower: jax.Array, upper: jax.Array) -> jax.Array:
    return ends.at[..., free, :].set(jnp.clip(ends[..., free, :], lower[..., None], upper[..., None]))


def _thresholds(tail: Any, dof: Any, axes: tuple[int, ...]) -> Thresholds:
    """Those of Feldman and Cousins (1998), for a normal mean that is known to lie beyond a bound.

    An estimate cannot stray past the bound, so a nearby truth is seldom rejected from that side. The other tail takes
    the rest of the chance, or a 95 % interval would cover 97.5 %.
    """
    xp: Any = jnp if is_traced((tail, dof)) else np
    if xp is np:  # few differ, and SciPy takes microseconds for each
        dof, rows = np.unique(np.broadcast_to(dof, (*axes, 1)), return_inverse=True)
        dof = dof[:, None]
    roots, beyond = (xp.asarray(t_quantile(2 * tail * share, dof)) for share in (1 - _SHARES, _SHARES))
    table = roots**2 / (beyond + xp.sqrt(xp.maximum(beyond**2 - roots**2, 0))), roots
    return Thresholds(
        *(a[rows.reshape(axes)] if xp is np else jnp.broadcast_to(a, (*axes, len(_SHARES))) for a in table)
    )


def _study(fit: Any, *inputs: Any, of: Any) -> Study:
    (problem, quantities), (deviation, stderr, distances, roots) = fit._solved(of), inputs
    study = Study(problem, quantities, deviation[0], stderr, Thresholds(distances, roots))
    return study if is_eager() else jax.lax.stop_gradient(study)


_test, _run = interpreted(is_curved), interpreted(profile)


def _is_curved(fit: Any, *inputs: Any, of: Any) -> jax.Array:
    return _test(_study(fit, *inputs, of=of))


def _profile(fit: Any, wanted: Any, *inputs: Any, of: Any) -> Ends:
    return _run(_study(fit, *inputs, of=of), wanted)


def _bootstrap(fit: Any, of: Any, tail: Any, samples: int, seed: Any) -> jax.Array:
    problem, quantities = fit._solved(of) if is_eager() else jax.lax.stop_gradient(fit._solved(of))
    return bootstrap(problem, quantities, fit.dof, tail, samples, seed)


def _in_place_of(wald: jax.Array, ends: Any, where: Any) -> jax.Array:
    """They have no derivative, and NaN says so where zero would not."""
    where = where[..., None]
    ends = ends.reshape(wald.shape).astype(wald.dtype)
    if is_eager():
        return jax.device_put(np.where(where, ends, wald))
    found = jnp.where(where, ends, jax.lax.stop_gradient(wald))
    return with_tangent(
        lambda _, inputs, tangents: tangents[0] * jnp.where(inputs[1], jnp.nan, 1), found, (wald, where)
    )


def _lower_minimum(fit: Any, ends: Ends) -> str:
    if fit.status.ndim:
        return f'For {np.sum(ends.drop > _LOWER):,} fits, a profile found a lower minimum. Fit with starts="auto".'
    values = join([f"{name} = {x:.6g}" for name, x in zip(fit._free_names, np.asarray(ends.lowest), strict=True)], 12)
    return f"A profile found a lower minimum, by {ends.drop:.3g} in χ², near {values}. Fit again from there."
