"""What a fit returns."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.batch import batch
from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.compiler.interpreter import interpreted
from jaxopt_lite.compiler.program import Program
from jaxopt_lite.compiler.settings import standard_methods
from jaxopt_lite.compiler.tracing import is_eager, stage
from jaxopt_lite.compiler.user import call_user
from jaxopt_lite.display.extras import import_extra
from jaxopt_lite.display.report import doubts, report
from jaxopt_lite.display.table import Summary, join
from jaxopt_lite.fitting.calibration import invert
from jaxopt_lite.fitting.dataset import to_dataset
from jaxopt_lite.fitting.intervals import intervals
from jaxopt_lite.fitting.judging import likelihood_constants, log_likelihood
from jaxopt_lite.fitting.model import Model, by_names, expand
from jaxopt_lite.fitting.nonlinearity import Evidence
from jaxopt_lite.fitting.observations import Data
from jaxopt_lite.fitting.refit import solved_problem
from jaxopt_lite.fitting.statistics import Statistics, from_scipy, t_quantile, tail
from jaxopt_lite.inputs.arrays import as_floats
from jaxopt_lite.inputs.labels import Axes, require_aligned
from jaxopt_lite.problems.box import Box
from jaxopt_lite.problems.derivatives import jacobian_of
from jaxopt_lite.problems.objective import Objective
from jaxopt_lite.result import History, is_readable
from jaxopt_lite.status import Count, OnDemand, Outcome, Status


class Estimate(NamedTuple):
    value: Any
    stderr: Any


class Band(NamedTuple):
    value: jax.Array
    lower: jax.Array
    upper: jax.Array


class Noise(NamedTuple):
    kind: str  # "gaussian", "robust", "poisson" or "likelihood"
    is_weighted: bool = False
    is_known: bool = False  # whether its size was given, and not estimated


@jax.tree_util.register_dataclass
@dataclass(eq=False, repr=False)
@standard_methods
class Fit(Outcome):
    """Fitted parameters with their uncertainty, as a pytree of JAX arrays.

    `fit["tau"]` is one parameter. `popt, pcov = fit` gives `params` and `cov`; outside a JAX transformation it
    raises `RuntimeError` if the fit failed, as SciPy does. After `jax.vmap`, each array has the batch's axes first.

    Attributes:
        params: The values, in the order of `names`.
        cov: Their covariance. It is NaN after a failure, and zero for a fixed parameter. A parameter that the data
            does not determine has infinite variance.
        status: Why the solver stopped; compare it with `Status`.
        nit: Iterations made.
        nfev: Points at which the model and its Jacobian were evaluated.
        history: The path taken, if `history=True`.
    """

    params: jax.Array
    cov: jax.Array
    status: jax.Array
    nit: jax.Array
    nfev: jax.Array
    history: History | None
    _bounds_met: jax.Array | None  # by each parameter: 2 for a fixed one
    _statistics: Statistics
    _model: Model = field(metadata=STATIC)
    _noise: Noise = field(metadata=STATIC)
    _read: Sequence[Any] = field(default=(), kw_only=True)  # traced values that the model read
    _evidence: Any = field(default=None, kw_only=True)  # for `barely_determined`, or the flags themselves
    _stored: Any = field(default=None, kw_only=True)  # `loaded.Stored`, if it comes from a file
    _: KW_ONLY
    _blame: Any = OnDemand(None)
    _search: Any = OnDemand(None)  # as `search.note` gives it
    _data = cast(Any, None)  # `Fitted`. No field, since a batch's results must stay small
    _whole = cast(Any, None)  # the `GlobalFit` that this is a group of, and its place there
    _axes = cast(Any, None)  # the labels of a batch
    groups = cast(Any, None)  # as in `GroupedFit`

    @property
    def data(self) -> Data:
        """What was fitted, as `(x, y, sigma)`. A fit that has been through a JAX transformation no longer has it."""
        if self._data is None:
            raise ValueError("This fit holds no data: it comes from uncertainty, a batch, or a JAX transformation.")
        return self._data.observations.beside(self._data.x)

    @property
    def residuals(self) -> jax.Array:
        """`ydata` less the model, unweighted, with NaN where a point was dropped."""
        if self._data is None:
            raise ValueError("This fit holds no data. In a batch, let the function return fit.residuals.")
        y, *_, keep = self._data.observations
        return _residuals(y, self._fitted_values(), keep)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the parameters."""
        return self._model.names

    @property
    def stderr(self) -> jax.Array:
        """The standard error of each parameter."""
        return _stderr(self.cov)

    @property
    def identifiable(self) -> jax.Array:
        """For each parameter, false if some change of it and others leaves the fit as good."""
        return expand(self._statistics.identifiable, self._free, np.ones(len(self.names), bool))

    @functools.cached_property
    def barely_determined(self) -> np.ndarray:
        """For each parameter, whether its interval reaches far beyond where the model is linear in it.

        Its value and its error then mean little. This is worked out on first use, outside any JAX transformation.
        """
        flags = np.zeros(self.params.shape, bool)
        if not isinstance(self._evidence, Evidence):
            return flags if self._evidence is None else np.asarray(self._evidence)
        x, root = np.asarray(self.params)[..., self._free], np.nan_to_num(self._statistics.rows()[0])
        reach, wanted = self._quantile(0.95) * self._statistics.deviation, np.asarray(self.success)
        flags[..., self._free] = self._evidence.barely_determined(x, root, reach, wanted)
        return flags & np.asarray(self.identifiable)

    @property
    def fixed(self) -> jax.Array:
        """For each parameter, whether it was held, by `fixed` or by equal bounds."""
        return (self._count_bounds() == 2) & ~self.tied

    @property
    def tied(self) -> jax.Array:
        """For each parameter, whether it follows from others."""
        return jax.device_put(
            np.broadcast_to(np.isin(range(len(self.names)), getattr(self._model, "tied", ())), self.params.shape)
        )

    @property
    def at_bound(self) -> jax.Array:
        """For each parameter, whether it ended on a bound. `conf_int` allows for that, and `stderr` cannot."""
        return self._count_bounds() == 1

    @property
    def rss(self) -> jax.Array:
        """The weighted sum of squared residuals, which is χ² for true `sigma`. For counts, the deviance."""
        return self._misfit * np.nan if self._noise.kind == "likelihood" else self._misfit

    @property
    def nobs(self) -> jax.Array:
        """The number of observations that were used. A complex value counts twice."""
        return self._statistics.nobs

    @property
    def dof(self) -> jax.Array:
        """The degrees of freedom: the observations, less the parameters that they determine."""
        return self._statistics.dof

    @property
    def r2(self) -> jax.Array:
        """R²: the share of a constant's `rss` that the model removes. It is NaN if the data is constant."""
        return jnp.where(self._tss > 0, 1 - self.rss / self._tss, jnp.nan)

    @property
    def log_likelihood(self) -> jax.Array:
        """At the solution, with all its constants. It is NaN for a failure or a robust loss, as the next three are."""
        constants, noise = 0.0, self._noise
        if noise.is_weighted or noise.kind == "poisson":
            if self._data is None:
                if self._stored and (saved := self._stored.likelihood(self)) is not None:
                    return saved
                raise ValueError("This needs the weights or the counts. In a batch, let the function return it.")
            constants = self._total(likelihood_constants(self._data.observations, noise.kind == "poisson"))
        return jnp.where(self.success, log_likelihood(noise, self._misfit, self.nobs, constants), jnp.nan)

    @property
    def aic(self) -> jax.Array:
        """Akaike's criterion, 2k − 2·`log_likelihood`, for k determined parameters. The lower the better."""
        return 2 * self._count_determined - 2 * self.log_likelihood

    @property
    def aicc(self) -> jax.Array:
        """`aic`, corrected for few observations."""
        k = self._count_determined
        return self.aic + 2 * k * (k + 1) / jnp.maximum(self._sample_size - k - 1, 0)

    @property
    def bic(self) -> jax.Array:
        """The Bayesian criterion, k·ln(`nobs`) − 2·`log_likelihood`."""
        return self._count_determined * jnp.log(self._sample_size) - 2 * self.log_likelihood

    @property
    def tvalues(self) -> jax.Array:
        """Each parameter over its standard error; NaN for a fixed one."""
        return jnp.where(self.fixed, jnp.nan, self.params / self.stderr)

    @property
    def pvalues(self) -> jax.Array:
        """The two-sided p-value for each parameter being zero."""
        return from_scipy(
            lambda scipy, t, dof: 2 * scipy.special.stdtr(dof, -abs(t)), self.tvalues, self._t_dof[..., None]
        )

    @property
    def message(self) -> Any:
        """What `status` means and what to try. It names the parameters that the data leaves in doubt."""
        messages = np.array(super().message, object)
        for note, fits in doubts(self):
            messages[fits] += f" {note}"
        return messages[()]

    def conf_int(
        self, level: float = 0.95, method: str = "auto", *, of: Any = None, samples: int = 2000, seed: int = 0
    ) -> jax.Array:
        """A confidence interval for each parameter, one to a row. A side that never closes is infinite.

        Args:
            level: The probability that it holds the truth.
            method: `"wald"` for a multiple of the standard error, `"profile"` for the profile likelihood, or
                `"bootstrap"`. `"auto"` is the first, but for a profile near a bound or where counts are few.
            of: A function of the parameters, as for `derived`, to get the intervals of its values instead.
            samples: How many fits a bootstrap makes.
            seed: Of its random numbers.
        """
        if self._whole is not None:
            return self._whole[0].conf_int(level, method, of=of, samples=samples, seed=seed)[self._whole[1]]
        find = self._stored.intervals if self._stored else intervals
        return find(self, None if of is None else self._of_all(of), level, method, samples, seed)

    def predict(self, x: Any, interval: str | None = None, level: float = 0.95, sigma: Any = None) -> Any:
        """The model, as it was fitted, at `x` or, with an `interval`, the tuple `(value, lower, upper)`.

        Args:
            x: Predictors, laid out as in the fit. A DataFrame's columns are matched by name.
            interval: `"confidence"` for the curve itself, or `"prediction"` for a new measurement.
            level: The probability that the interval holds it, at each point.
            sigma: For a prediction interval after a weighted fit: the `sigma` of the new measurements, which in a
                regression is 1 / √weight.
        """
        x = self._model.convert(given := x)
        if interval not in (None, "confidence", "prediction"):
            raise ValueError(f'interval={interval!r} is not one of None, "confidence" and "prediction".')
        if interval == "prediction" and self._noise.is_weighted and sigma is None:
            raise ValueError("The fit was weighted, so a prediction interval needs the sigma of the new measurements.")
        require_aligned(x=given, sigma=sigma)
        if interval is None:
            return _evaluate(self._trace(self._model, x, read=self._read), self.params, self._read)

        value, stderr = self._propagate(self._model, x, read=self._read)
        if interval == "prediction" and self._noise.kind == "poisson":
            return Band(value, *(from_scipy(_count_quantile, p, value, stderr) for p in (tail(level), 1 - tail(level))))
        sigma = as_floats(1 if sigma is None else sigma, "sigma")
        if sigma.size != 1 and sigma.shape not in (value.shape[k:] for k in range(value.ndim)):
            raise ValueError(f"sigma has shape {sigma.shape}. Give one number, or the shape {value.shape}.")
        noise = self._statistics.noise_at(level, self._t_dof) if interval == "prediction" else None
        return _band(value, stderr, self._quantile(level), noise, sigma)

    def inverse(
        self, y: Any, level: float = 0.95, *, interval: str = "prediction", sigma: Any = None, bracket: Any = None
    ) -> Band:
        """The x at which the curve takes each value of `y`, as `(value, lower, upper)`. It is NaN if there is none.

        Args:
            y: A number or an array.
            level: The probability that the interval holds the true x. A side that never closes is infinite.
            interval: `"prediction"` if `y` is a new measurement, or `"confidence"` if it is exact.
            sigma: One number, as for `predict`. For the mean of m measurements, divide it, or 1, by √m.
            bracket: The range of x in which to look first, in place of that of the data.
        """
        if self.params.ndim > 1 or not is_readable(self):
            raise ValueError("inverse takes one fit, outside any JAX transformation. For a group, use fit.loc[label].")
        if not self.success or np.ndim(sigma):
            raise ValueError("inverse needs a fit that has succeeded, and one number for any sigma.")
        labels = getattr(self._model, "labels", None)

        def band(x: np.ndarray) -> np.ndarray:
            return np.array(self.predict(dict.fromkeys(labels, x) if labels else x, interval, level, sigma))

        if interval is None or len(labels or "x") > 1:
            raise ValueError('inverse needs a curve of one predictor, and an interval of "prediction" or "confidence".')
        return Band(*map(jax.device_put, invert(band, self._data and self._data.x, y, bracket, bool(self._model.note))))

    def derived(self, fn: Callable[..., Any]) -> Estimate:
        """A function of the parameters, with its standard error to first order: `(value, stderr)`.

        `fn` takes the parameters that it names, as in `lambda tau: 1 / tau`; or each parameter in order; or one
        argument, which is `params` or, after `uncertainty`, the solution's pytree.
        """
        return self._propagate(self._of_all(fn), read=self._read)

    def summary(self, level: float = 0.95, method: str = "auto") -> Summary:
        """A table of the parameters, with notes on anything that needs care. It is text, and HTML in a notebook."""
        return report(self, level, method)

    def to_frame(self, level: float = 0.95, method: str = "auto") -> Any:
        """A pandas DataFrame with a row for each parameter, of each fit in a batch."""
        pd = import_extra("pandas", "to_frame")
        columns = {name: np.ravel(column) for name, column in self.columns(level, method).items()}
        return pd.DataFrame(columns, index=self._index(pd))

    def to_xarray(self, level: float = 0.95, method: str = "auto") -> Any:
        """A Dataset of the columns of `to_frame`, `cov` and the figures of each fit, over its groups or its batch."""
        return to_dataset(self, level, method)

    def save(self, path: Any, *, data: bool = True) -> None:
        """Write a JSON file for `load`, with the data unless `data` is false. A failure leaves an older file whole."""
        from jaxopt_lite.fitting.storage import save  # which builds every kind of fit, and so imports this module

        save(self, path, data)

    def columns(self, level: float = 0.95, method: str = "auto") -> dict[str, np.ndarray]:
        """The columns of `to_frame`, each shaped like `params`."""
        lower, upper = np.moveaxis(np.asarray(self.conf_int(level, method)), -1, 0)
        numbers = {"value": self.params, "stderr": self.stderr, "t": self.tvalues, "p": self.pvalues}
        flags = {"fixed": self.fixed, "tied": self.tied, "at_bound": self.at_bound, "identifiable": self.identifiable}
        flags["barely_determined"] = self.barely_determined  # type: ignore[assignment]
        success = np.broadcast_to(np.asarray(self.success)[..., None], self.params.shape)
        columns = numbers | {"lower": lower, "upper": upper} | flags | {"success": success}
        return {name: np.asarray(column) for name, column in columns.items()}

    def overall(self) -> dict[str, jax.Array]:
        """The figures that `summary` gives for the whole fit, by their labels."""
        if self._noise.kind == "likelihood":
            return {}
        misfit = "deviance" if self._noise.kind == "poisson" else "residual sum of squares"
        return {"observations": self.nobs, "degrees of freedom": self.dof, misfit: self.rss, "R²": self.r2}

    def __getitem__(self, name: str | int | slice) -> Any:
        if isinstance(name, int | slice):  # as in SciPy's `curve_fit(...)[0]`
            return tuple(self)[name]
        if name not in (places := self._model.places):
            raise KeyError(f"{name!r} is not a parameter. They are {join(list(self.names))}.")
        return self.params[..., places[name] if places[name].ndim else int(places[name])]

    def __iter__(self) -> Iterator[jax.Array]:
        status = self.__dict__["status"]  # which spares a `Count` its trip to the device
        is_single = type(status) is Count or (not isinstance(status, jax.core.Tracer) and status.ndim == 0)
        if is_single and int(status) > Status.COMPLETED:
            raise RuntimeError(f"The fit failed. {self.message}")
        return iter((self.params, self.cov))

    def __getstate__(self) -> dict[str, Any]:
        # A traced function cannot be pickled, so the verdict travels in its place.
        settled = isinstance(self._evidence, Evidence) and is_readable(self)
        return vars(self) | ({"_evidence": self.barely_determined} if settled else {})

    def __repr__(self) -> str:
        if not is_readable(self):
            return f"{type(self).__name__}(names={self.names}, params={self.params!r})"
        return str(self.summary())

    def _repr_html_(self) -> str | None:
        return self.summary()._repr_html_() if is_readable(self) else None

    def _describe(self, indices: list[int]) -> list[str]:
        return [f"{self.names[i]} = {np.asarray(self.params)[i]:.8g}" for i in self._free[indices]]

    @property
    def _free(self) -> np.ndarray:
        return np.array(self._model.free)

    @property
    def _free_names(self) -> list[str]:
        return [self.names[i] for i in self._free]

    @property
    def _count_free(self) -> int:
        return len(self._model.free)

    @property
    def _count_determined(self) -> jax.Array:
        if self._whole is not None:
            raise ValueError("One group of a global fit has no count of parameters of its own. Judge the whole fit.")
        if self._noise.kind != "likelihood":
            return self.nobs - self.dof
        return self._statistics.rank - jnp.sum(self.fixed, axis=-1)

    @property
    def _sample_size(self) -> jax.Array:
        return jnp.where(self.nobs > 0, self.nobs, jnp.nan)  # a likelihood does not show it

    @property
    def _misfit(self) -> jax.Array:
        """`rss`, or twice a negative log-likelihood."""
        return self._statistics.rss

    @property
    def _tss(self) -> jax.Array:
        return self._statistics.tss

    @property
    def _response(self) -> Any:
        return self._evidence.response if isinstance(self._evidence, Evidence) else None

    @property
    def _box(self) -> Box:
        """Of the free parameters, as far as this fit knows it."""
        return getattr(self._data or self._response, "box", Box())

    @property
    def _can_refit(self) -> bool:
        return self._data is not None or self._response is not None

    def _solved(self, of: Any) -> tuple[Objective, Program]:
        """The problem of one fit, and as a function of its parameters the flat values of `of`, or of all."""
        quantities = self._quantities(of)
        return solved_problem(self), of_free(quantities, self.params, self._free, self._read)

    def _quantities(self, of: Any) -> Program:
        return self._trace(of or (self._model.complete if getattr(self._model, "tied", ()) else _same), read=self._read)

    def _map(self, function: Callable[..., Any], *arrays: Any, where: Any, is_serial: bool = False) -> Any:
        """`function(fit, *rows)` for each fit of a batch. Outside `where`, the results may be anything."""
        if self.status.ndim and is_eager():
            return batch(function, self, *arrays, ndim=self.status.ndim, where=where)
        return for_each(self.status.ndim, function, self, *arrays)

    def _total(self, values: Any) -> Any:
        """Over the observations of each fit."""
        return values.sum()

    def _fitted_values(self) -> jax.Array:
        return _evaluate(self._trace(self._model, self._data.x, read=self._read), self.params, self._read)

    def _index(self, pd: Any) -> Any:
        index = pd.Index(self.names, name="parameter")
        return (self._axes or Axes()).product(pd, self.status.shape, index) if self.status.ndim else index

    def _of_all(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """A user's function, as one of all the parameters and of what the model has read."""
        model, function = self._model, by_names(fn, self._model)
        return lambda params, *read: call_user(function, model.complete(params, *read))

    @property
    def _t_dof(self) -> jax.Array:
        return self._statistics.t_dof(self._noise.is_known)

    def _count_bounds(self) -> Any:
        return jnp.zeros(self.params.shape, np.int8) if self._bounds_met is None else self._bounds_met

    def _quantile(self, level: float) -> jax.Array:
        return t_quantile(tail(level), self._t_dof).astype(self.cov.dtype)

    def _trace(self, function: Callable[..., Any], *args: Any, read: Sequence[Any] = ()) -> Program:
        """`function(params, *args, *read)`, for one fit of a batch."""
        params: Any = jax.ShapeDtypeStruct(self.params.shape[-1:], self.params.dtype)
        read = [jax.ShapeDtypeStruct(a.shape[self.params.ndim - 1 :], a.dtype) for a in read]
        if self._model.note and is_readable(self) and self.params.size:  # the host must first call it with numbers
            params = np.asarray(self.params).reshape(-1, len(self.names))[np.argmax(np.asarray(self.success))]
        return stage(_call, (params, read), function, *args)

    def _propagate(self, function: Callable[..., Any], *args: Any, read: Sequence[Any] = ()) -> Estimate:
        return _propagate(self._trace(function, *args, read=read), self.params, self._free, read, self._statistics)


def _same(params: jax.Array, *read: Any) -> jax.Array:
    return params


def _call(varied: tuple[jax.Array, list[Any]], function: Callable[..., Any], *args: Any) -> Any:
    return function(varied[0], *args, *varied[1])


def for_each(axes: int, function: Callable[..., Any], *inputs: Any) -> Any:
    """Over the fits of a batch with this many axes."""
    return for_each(axes - 1, jax.vmap(function), *inputs) if axes else function(*inputs)


@interpreted
def _residuals(y: jax.Array, fitted: jax.Array, keep: Any) -> jax.Array:
    return y - fitted if keep is None else jnp.where(keep, y - fitted, jnp.nan)


def of_free(quantities: Program, params: jax.Array, free: Any, read: Any) -> Program:
    """A program that `Fit._trace` has made, as a flat function of the free parameters."""
    like = jax.ShapeDtypeStruct(free.shape, params.dtype)
    return stage(_call_free, like, quantities, params, free, list(read))


def _call_free(x: jax.Array, quantities: Program, params: jax.Array, free: Any, read: Any) -> jax.Array:
    return jnp.ravel(quantities(expand(x, free, params), read))


_stderr = jax.jit(lambda cov: jnp.sqrt(jnp.diagonal(cov, axis1=-2, axis2=-1)))
_evaluate = interpreted(lambda function, params, read: for_each(params.ndim - 1, function, params, read))


@interpreted
def _propagate(function: Program, params: jax.Array, free: Any, read: Any, statistics: Statistics) -> Estimate:
    def one(params: jax.Array, read: Any, statistics: Statistics) -> Estimate:
        def stderr(slopes: jax.Array) -> jax.Array:
            if jnp.iscomplexobj(slopes):
                return jax.lax.complex(stderr(slopes.real), stderr(slopes.imag))
            return statistics.stderr_of(jnp.moveaxis(slopes, 0, -1))

        value, slopes = jacobian_of(lambda varied: function(expand(varied, free, params), read), params[free])
        return Estimate(value, jax.tree.map(stderr, slopes))

    return for_each(params.ndim - 1, one, params, read, statistics)


@interpreted
def _band(value: jax.Array, stderr: jax.Array, quantile: jax.Array, noise: jax.Array | None, sigma: jax.Array) -> Band:
    new_axes = (..., *[None] * (value.ndim - quantile.ndim))
    if noise is not None:
        noise = noise.astype(quantile.dtype)[new_axes] * (sigma.reshape(()) if sigma.size == 1 else sigma)
        stderr = jnp.hypot(stderr.real, noise) + (1j * jnp.hypot(stderr.imag, noise) if jnp.iscomplexobj(value) else 0)
    return Band(value, value - quantile[new_axes] * stderr, value + quantile[new_axes] * stderr)


def _count_quantile(scipy: Any, p: np.ndarray, mean: np.ndarray, stderr: np.ndarray) -> np.ndarray:
    """A Poisson count whose mean is itself uncertain follows a negative binomial distribution."""
    with np.errstate(all="ignore"):
        size = np.minimum((mean / stderr) ** 2, 1e9 * mean)
        return np.where(mean <= 0, 0, scipy.stats.nbinom.ppf(p, size, size / (size + mean)))
