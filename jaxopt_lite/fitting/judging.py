"""The likelihood of a fit, and the test of one fit against another."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.settings import standard_modes
from jaxopt_lite.fitting.observations import Observations
from jaxopt_lite.fitting.snapshot import same_values
from jaxopt_lite.fitting.statistics import from_scipy
from jaxopt_lite.inputs.arrays import is_traced


class Comparison(NamedTuple):
    """A small `pvalue` says that the larger model fits better than its further parameters would by chance.

    Attributes:
        statistic: F, or twice the logarithm of the likelihood ratio.
        pvalue: The chance of a larger statistic, if the smaller model is true.
        dof: How many more parameters the larger model has.
        test: `"F"` or `"likelihood ratio"`.
    """

    statistic: jax.Array
    pvalue: jax.Array
    dof: jax.Array
    test: str


jax.tree_util.register_pytree_node(
    Comparison, lambda c: (c[:3], c.test), lambda test, rest: Comparison._make([*rest, test])
)


def log_likelihood(noise: Any, rss: jax.Array, nobs: jax.Array, constants: Any) -> jax.Array:
    """At the solution. `constants` is the sum of `likelihood_constants`."""
    if noise.kind == "robust":
        return jnp.full_like(rss, jnp.nan)
    if noise.kind == "gaussian":
        return (
            constants
            - (rss + nobs * np.log(2 * np.pi) if noise.is_known else nobs * (1 + jnp.log(2 * np.pi * rss / nobs))) / 2
        )
    return constants - rss / 2


def likelihood_constants(observations: Observations, poisson: bool) -> Any:
    """What each observation adds to the logarithm of the likelihood, whatever the model."""
    y, sigma, cholesky, keep = observations
    if poisson:
        terms = from_scipy(
            lambda scipy, y: scipy.special.xlogy(y, y) - y - scipy.special.gammaln(y + 1), jax.lax.stop_gradient(y)
        )
    else:
        sigma = cholesky.diagonal() if cholesky is not None else 1.0 if sigma is None else sigma
        terms = -(jnp if is_traced(sigma) else np).log(sigma) * np.full(y.shape, 1 + np.iscomplexobj(y))
    return terms if keep is None else terms * keep


@standard_modes
def compare(small: Any, large: Any) -> Comparison:
    """Test a model against a larger one that holds it as a special case, both fitted to the same data.

    This is an F test where the size of the noise is estimated, and a likelihood-ratio test where it is known. Batches
    are compared fit by fit. Against one fit of the whole table, the fits of the groups count as one.

    Examples:
        >>> import jaxopt_lite as jl
        >>> x, y = [0, 1, 2, 3, 4], [0.1, 0.9, 4.2, 8.8, 16.1]
        >>> line = jl.curve_fit(lambda x, a, b: a + b * x, x, y)
        >>> parabola = jl.curve_fit(lambda x, a, b, c: a + b * x + c * x**2, x, y)
        >>> print(f"{jl.compare(line, parabola).pvalue:.4f}")
        0.0034
    """
    if not all(hasattr(fit, "_noise") for fit in (small, large)):
        raise TypeError("compare takes two Fits. After minimize or least_squares, uncertainty gives one.")
    if small._noise[::2] != large._noise[::2] or small._noise.kind == "robust":
        raise ValueError("compare needs two fits with the same noise and absolute_sigma, and with no robust loss.")
    _require_same_data(small, large)
    is_pooled = small.status.shape != large.status.shape

    def totals(fit: Any) -> list[jax.Array]:
        parts = jnp.where(fit.success, fit._misfit, jnp.nan), fit._count_determined, fit.dof
        return [jnp.sum(part) if is_pooled else part for part in parts]

    (before, fewer, _), (after, more, dof) = totals(small), totals(large)
    extra, gain = more - fewer, before - after
    is_worse = gain < -1e-6 * (jnp.abs(after) + large._noise.is_known)
    if not (is_traced(gain) or gain.ndim):
        if jnp.isnan(gain):
            raise ValueError("A fit has failed, so there is nothing to compare. See its message.")
        if extra <= 0:
            raise ValueError(
                f"The first fit determines {fewer} parameters and the second {more}. Give the smaller model first, or "
                "compare .aic where neither holds the other."
            )
        if is_worse:
            raise ValueError(
                "The larger model fits worse, so it is in a local minimum or does not hold the smaller. Start it with "
                "p0=small, or compare .aic."
            )
    gain = jnp.where(is_worse | (extra <= 0), jnp.nan, jnp.maximum(gain, 0))
    if large._noise.is_known:
        return Comparison(gain, from_scipy(lambda s, *a: s.special.chdtrc(*a), extra, gain), extra, "likelihood ratio")
    statistic = gain / extra / (after / dof)
    return Comparison(statistic, from_scipy(lambda s, *a: s.special.fdtrc(*a), extra, dof, statistic), extra, "F")


def _require_same_data(small: Any, large: Any) -> None:
    is_alike = small.groups == large.groups and (small.groups or small.status.shape == large.status.shape)
    if not is_alike and (small._data is None or large._data is None or (small.status.ndim and large.status.ndim)):
        raise ValueError("The fits are of different data: their groups, or the shapes of their batches, differ.")
    if is_traced((small, large)):
        return
    for name, first, second in _pairs(small, large):
        if not same_values(np.asarray(first), np.asarray(second)):
            raise ValueError(f"The fits are of different data: their {name} differ. Fit both to the same points.")


def _pairs(small: Any, large: Any) -> Iterator[tuple[str, Any, Any]]:
    """What must be equal. Nested models may read different predictors, so only those that both have count."""
    if small._data is not None and large._data is not None:
        (x, y, sigma), (other_x, other_y, other_sigma) = small.data, large.data
        yield "ydata", y, other_y
        sigma, other_sigma = np.broadcast_arrays(*(1.0 if each is None else each for each in (sigma, other_sigma)))
        yield "sigma", sigma, other_sigma
        yield "sigma_x", small._data.sigma_x is None, large._data.sigma_x is None
        if isinstance(x, Mapping) and isinstance(other_x, Mapping):
            x, other_x = [[table[key] for key in x if key in other_x] for table in (x, other_x)]
        yield from (("xdata", *pair) for pair in _alike(x, other_x))
        yield from (("sigma_x", *pair) for pair in _alike(small._data.sigma_x, large._data.sigma_x))
    elif np.isnan(small._tss).all() and small._can_refit and large._can_refit:  # from `uncertainty`
        yield "counts", small.nobs, large.nobs
        yield from (("args", *pair) for pair in _alike(small._response.function.data, large._response.function.data))
    else:  # the spread of the data about its mean tells it from any other
        yield "counts", small.nobs, large.nobs
        yield "values", np.allclose(small._tss, large._tss, rtol=1e-5, atol=0, equal_nan=True), True


def _alike(first: Any, second: Any) -> list[tuple[Any, Any]]:
    """The pairs of arrays of two pytrees, if they have the same shapes."""
    first, second = (jax.tree.leaves(tree) for tree in (first, second))
    return list(zip(first, second, strict=True)) if [*map(np.shape, first)] == [*map(np.shape, second)] else []
