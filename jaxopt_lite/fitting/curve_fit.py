"""`curve_fit`."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.settings import standard_modes
from jaxopt_lite.fitting.covariance import require_room
from jaxopt_lite.fitting.fit import Fit, Noise
from jaxopt_lite.fitting.grouped_fit import GroupedFit
from jaxopt_lite.fitting.grouping import Grouping
from jaxopt_lite.fitting.groups import fit_groups, starts_of_groups, typical
from jaxopt_lite.fitting.missing import omits, with_gaps
from jaxopt_lite.fitting.observations import Fitted, observe
from jaxopt_lite.fitting.orthogonal import as_sigma_x
from jaxopt_lite.fitting.parameters import as_parameters
from jaxopt_lite.fitting.recipe import Recipe
from jaxopt_lite.fitting.refit import solved_problem
from jaxopt_lite.fitting.scipy_options import in_full, translate
from jaxopt_lite.fitting.sharing import fit_globally
from jaxopt_lite.fitting.signature import call_model, labels_read, map_predictors
from jaxopt_lite.fitting.snapshot import frozen
from jaxopt_lite.inputs.arrays import as_floats
from jaxopt_lite.inputs.labels import require_aligned
from jaxopt_lite.inputs.options import Controls, as_loss, as_mode
from jaxopt_lite.methods import resolve
from jaxopt_lite.methods.trust_region import TrustRegion


@standard_modes
def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    *,
    sigma_x: Any = None,
    by: Any = None,
    shared: Any = None,
    bounds: Any = None,
    fixed: Any = None,
    noise: str = "gaussian",
    loss: str = "linear",
    f_scale: float = 1.0,
    nan_policy: str = "raise",
    starts: Any = None,
    method: Any = "lm",
    tol: float | None = None,
    maxiter: int | None = None,
    jac: str | bool | Callable[..., Any] | None = "auto",
    history: bool = False,
    progress: bool = False,
    callback: Callable[[Fit], Any] | None = None,
    full_output: bool = False,
    **scipy_options: Any,
) -> Any:
    """Fit a model to data, and estimate the covariance of its parameters.

    Args:
        f: The model `f(xdata, a, b, ...)`. One that JAX cannot trace runs on the host, with finite differences.
        xdata: The predictor. Several may be a tuple, the rows of an array, a dict or a DataFrame.
        ydata: The measurements, real or complex, in the shape that `f` returns. One number stands for all, as 0
            does where `f` returns misfits.
        p0: Starts, as a sequence, a dict by name or an earlier fit. An array makes its parameter an array. A search
            finds those that are left out and have no default in `f`, and all of them if this start fails. Its dtype
            sets the precision.
        sigma: The standard deviation of each measurement, one for all, or their covariance matrix. A point whose
            `sigma` is infinite is dropped.
        absolute_sigma: Whether `sigma` is the true error. If not, it only weights the points, and the size of the
            errors is estimated from the residuals, as it always is with a robust loss.
        sigma_x: The standard deviations of the predictors, laid out as `xdata` is, or one for all. The fit then
            minimises the orthogonal distances.
        by: The label of each row's group, or a table of several. Each group gets its own fit, in a `GroupedFit`.
        shared: With `by`, the names of the parameters that all groups have in common. This makes one `GlobalFit`.
        bounds: `(lower, upper)`, a `Bounds`, or a dict of `(low, high)` by name.
        fixed: Parameters to hold: a dict of their values, or a list of names to hold at `p0`. A function in the
            dict, such as `{"b": lambda a: a / 2}`, ties its parameter to those that it names.
        noise: `"gaussian"` for least squares, or `"poisson"` for the maximum likelihood of counts.
        nan_policy: `"raise"`, or `"omit"` to drop the points where the data is NaN. Masked points are always dropped.
        starts: Further starts, of which the best converged fit wins: `"auto"` for that of the search, an array with one
            to a row, or how many to spread. 0 allows no search after a failure. `progress` then counts starts, and
            `callback` gets the best fit so far after each.
        full_output: Whether to return SciPy's `(popt, pcov, infodict, mesg, ier)` in place of the `Fit`.

    The other arguments are those of `least_squares`.

    Examples:
        >>> import jaxopt_lite as jl
        >>> fit = jl.curve_fit(lambda x, a, b: a + b * x, [0, 1, 2, 3], [1, 3, 2, 6])
        >>> print(fit.params, fit.stderr.round(3))
        [0.9 1.4] [1.212 0.648]
    """
    method, maxiter = translate("curve_fit", method, maxiter, scipy_options)
    method = resolve(method, TrustRegion)
    robust, omit, poisson = as_loss(loss, f_scale), omits(nan_policy), _is_poisson(noise, sigma, loss)
    if by is None and shared is not None:
        raise ValueError("shared names what groups have in common. Say with by= which group each row belongs to.")
    if by is not None and full_output:
        raise ValueError("full_output is for one curve, and not for groups. Keep the Fit whole.")
    earlier = p0 if by is not None and isinstance(p0, GroupedFit) else None
    parameters = as_parameters(f, p0 if earlier is None else typical(earlier, fixed), bounds, fixed)
    names, free, start, box, values, _, shapes, ties, _ = parameters
    require_room(len(names), "curve_fit")
    if type(ydata) is not np.ndarray or type(xdata) is not np.ndarray or by is not None or sigma_x is not None:
        require_aligned(ydata=ydata, xdata=xdata, sigma=sigma, sigma_x=sigma_x, by=by)

    x_gaps: list[Any] = []

    def read(value: Any, name: str) -> Any:
        array, gaps = with_gaps(value, name, omit)
        if gaps is not None:
            x_gaps.append(gaps)
        return frozen(array)

    arranged = (f, shapes, ties) if shapes else f
    labels = labels_read(arranged, xdata, start, (values, free, False))
    xdata, has_gaps = map_predictors(read, xdata, labels), bool(x_gaps)
    if sigma_x is not None:
        sigma_x = as_sigma_x(sigma_x, xdata, omit, x_gaps)
    known_scale = poisson or (bool(absolute_sigma) and robust is None)
    errors = Noise("robust" if robust else noise, sigma is not None, known_scale)
    controls = Controls(tol, maxiter, history, progress, callback)
    recipe = Recipe(arranged, parameters, labels, errors, method, jac, starts, controls)
    options = sigma_x, has_gaps, box, robust, as_mode(jac)
    if by is not None:
        data = Fitted(xdata, observe(ydata, sigma, x_gaps, omit, poisson), *options)
        grouping = Grouping.of(by, data, lambda x: call_model(start, arranged, x, (values, free, False)), omit)
        starts = starts_of_groups(recipe.parameters, grouping.labels, earlier)
        return (
            fit_groups(recipe, grouping, starts) if shared is None else fit_globally(recipe, grouping, starts, shared)
        )

    model, function = recipe.traced(xdata, has_gaps)
    if ydata.ndim == 0 if hasattr(ydata, "ndim") else isinstance(ydata, numbers.Number):
        ydata = as_floats(ydata, "ydata") + np.zeros(function.output.shape, function.output.dtype)
    if isinstance(ydata, jax.core.Tracer) and ydata.dtype.kind in "iu":  # as float64, frames take twice the traffic
        ydata = ydata.astype(jnp.finfo(jnp.result_type(function.output.dtype, start)).dtype)
    fit = recipe.fit(Fitted(xdata, observe(ydata, sigma, x_gaps, omit, poisson), *options), (model, function))
    return in_full(fit, solved_problem(fit)) if full_output else fit


def _is_poisson(noise: str, sigma: Any, loss: str) -> bool:
    if noise not in ("gaussian", "poisson"):
        raise ValueError(f'noise={noise!r} is not one of "gaussian" and "poisson".')
    if noise == "poisson" and (sigma is not None or loss != "linear"):
        raise ValueError('noise="poisson" sets the weights and the loss itself. Leave out sigma and loss.')
    return noise == "poisson"
