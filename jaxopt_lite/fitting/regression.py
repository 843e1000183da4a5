"""`linear_regression`."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.settings import standard_methods, standard_modes
from jaxopt_lite.compiler.tracing import is_eager
from jaxopt_lite.display.table import join
from jaxopt_lite.fitting.covariance import require_room
from jaxopt_lite.fitting.fit import Fit, Noise, for_each
from jaxopt_lite.fitting.linear import Line, Local, Table, solve_linear
from jaxopt_lite.fitting.missing import kept, numbers_with_gaps, omits
from jaxopt_lite.fitting.model import Model
from jaxopt_lite.fitting.observations import Fitted, Observations
from jaxopt_lite.fitting.snapshot import frozen
from jaxopt_lite.fitting.statistics import from_scipy
from jaxopt_lite.inputs.arrays import as_array, as_floats, is_traced, remainder
from jaxopt_lite.inputs.faults import require_none
from jaxopt_lite.inputs.labels import as_pandas, has_columns, named_columns, require_aligned
from jaxopt_lite.linalg.dense import matmul
from jaxopt_lite.runtime.devices import on_device
from jaxopt_lite.runtime.handover import hand_over
from jaxopt_lite.runtime.implicit import differentiated_as
from jaxopt_lite.status import Status

_MESSAGES = {
    Status.CONVERGED: "Solved by linear least squares.",
    Status.NONFINITE: "The data holds NaN or infinity, or no row has any weight. Check the data.",
}


@jax.tree_util.register_dataclass
@dataclass(eq=False, repr=False)
@standard_methods
class Regression(Fit):
    """A `Fit` with the rest of a regression report.

    R² and F compare with a constant if the model has one, as an intercept or among its columns, and otherwise with
    zero.
    """

    _centred: jax.Array
    _local: Local

    @property
    def message(self) -> Any:
        """What `status` means. For one fit, it also names any columns that the data does not tell apart."""
        return _reworded(super().message)

    def predict(self, x: Any, interval: str | None = None, level: float = 0.95, sigma: Any = None) -> Any:
        """As `Fit.predict`."""
        model = cast(LinearModel, self._model)
        require_aligned(x=x, sigma=sigma)
        rows, lost = model.read(x)

        def from_origin(fit: Regression) -> Any:
            origin, params, statistics = fit._local
            near = origin.measure(rows, lost, model.intercept)
            local = replace(fit, params=params, _statistics=statistics)
            return Fit.predict(local, near[..., 0] if rows.ndim == 1 == model.width else near, interval, level, sigma)

        return for_each(self.params.ndim - 1, from_origin, self)

    @property
    def adjusted_r2(self) -> jax.Array:
        """R², corrected for the number of coefficients."""
        return 1 - (1 - self.r2) * (self.nobs - self._centred) / self.dof

    @property
    def fvalue(self) -> jax.Array:
        """The F statistic for all the slopes being zero."""
        return (self._statistics.tss - self.rss) / self._model_dof / (self.rss / self.dof)

    @property
    def f_pvalue(self) -> jax.Array:
        """The p-value of `fvalue`."""
        return from_scipy(lambda scipy, *a: scipy.stats.f.sf(*a), self.fvalue, self._model_dof, self.dof)

    @property
    def _model_dof(self) -> jax.Array:
        return self.nobs - self.dof - self._centred

    def overall(self) -> dict[str, jax.Array]:
        more = {"adjusted R²": self.adjusted_r2, "residual standard error": self._statistics.deviation}
        return super().overall() | more | {"F": self.fvalue, "p of F": self.f_pvalue}


def _reworded(message: Any) -> Any:
    """A linear fit has no start, and no other solution than the best."""
    if not isinstance(message, str):
        return np.vectorize(_reworded, [object])(message)
    for status, text in _MESSAGES.items():
        message = message.replace(status.message, text)
    return message


@dataclass(frozen=True)
class LinearModel(Model):
    labels: tuple[Hashable, ...] | None
    width: int
    intercept: bool

    def convert(self, x: Any) -> Any:
        """Rows of predictors. A flat list is one row, or for a single predictor one value to a row."""
        return self.read(x)[0]

    def read(self, x: Any) -> tuple[Any, Any]:
        """Those rows, and what their integers lost in becoming floats, or None."""
        require_aligned(x=x)
        x = as_pandas(x) if self.labels is not None else x
        if self.labels is not None and (has_columns(x) or (self.width > 1 and hasattr(x, "iloc"))):
            columns = [as_array(column, f"x[{label!r}]") for label, column in named_columns(x, self.labels).items()]
            xp = jnp if is_traced(columns) else np
            return _side_by_side([column[..., None] for column in xp.broadcast_arrays(*columns)])
        x = as_array(x, "x")
        x = x[..., None] if self.width == 1 and x.ndim < 2 else x
        if x.shape[-1:] != (self.width,):
            raise ValueError(f"x has shape {x.shape}. Give rows of the {self.width} predictors, without the intercept.")
        return _side_by_side([x.copy()])  # JAX may read it after the caller has moved on

    def function(self, tracers: Any = ()) -> Any:
        return partial(_linear, intercept=self.intercept), (("params", (len(self.names),)),), ()

    def __call__(self, params: jax.Array, x: Any, *tracers: Any) -> jax.Array:
        return _linear(x, params, self.intercept)


def _linear(x: Any, params: jax.Array, intercept: bool) -> jax.Array:
    return matmul(jnp.asarray(x), params[intercept:]) + (params[0] if intercept else 0)


@standard_modes
def linear_regression(
    X: Any, y: Any, *, intercept: bool = True, weights: Any = None, nan_policy: str = "raise"
) -> Regression:
    """Fit y = intercept + X·slopes by least squares.

    Args:
        X: The predictors, one to a column: an array, a DataFrame or a dict of columns. One predictor may be flat.
        y: The response.
        intercept: Whether to fit a constant, which is then the first parameter.
        weights: One for each row, in proportion to 1 / variance. A row of weight zero is dropped.
        nan_policy: `"raise"`, or `"omit"` to drop the rows that hold NaN. Masked rows are always dropped.

    Returns:
        A `Fit` that also has `adjusted_r2`, `fvalue` and `f_pvalue`. Columns that depend on each other are named
        in its `message`, and have infinite errors.

    Examples:
        >>> import jaxopt_lite as jl
        >>> fit = jl.linear_regression({"dose": [0, 1, 2, 3]}, [1, 3, 2, 6])
        >>> print(fit.names, fit.params, f"{fit.r2:.3}")
        ('intercept', 'dose') [0.9 1.4] 0.7
    """
    omit, intercept = omits(nan_policy), bool(intercept)
    require_aligned(1, y=y, X=X, weights=weights)
    X = as_pandas(X)
    if has_columns(X):  # before each column is read
        require_room(intercept + len(named_columns(X, None)), "linear_regression")
    table, labels = _as_table(X, y, weights, omit)
    width = table.x.shape[1]
    require_room(intercept + width, "linear_regression")
    names = (*["intercept"] * intercept, *(map(str, labels) if labels else (f"x{i + 1}" for i in range(width))))
    if repeated := sorted(name for name, count in Counter(names).items() if count > 1):
        raise ValueError(f"X has a second column named {join(list(map(repr, repeated)))}. Rename it, or drop it.")

    line = _solve(table := Table(*map(frozen, table)), intercept)
    model = LinearModel(names, tuple(range(len(names))), labels, width, intercept)
    fields = line.params, line.cov, line.status, line.nit, line.nit, None, None, line.statistics, model
    fit = Regression(*fields, Noise("gaussian", weights is not None), line.centred, line.local)
    keep = None if table.weights is None else table.weights > 0
    sigma = None if weights is None else (table.weights + ~cast(Any, keep)) ** -0.5
    fit._data = Fitted(table.x, Observations(table.y, sigma, None, keep))
    return fit


def _solve(table: Table, intercept: bool) -> Line:
    # The Gram matrix loses up to six digits here in float64, which NIST's Wampler problems just exceed.
    most = float(jnp.finfo(jnp.result_type(float)).eps) ** -0.35
    if is_eager():
        table = Table(*map(on_device, table))
        line = solve_linear(table, intercept, False, table.y_remainder is not None)
        # The careful form may be reading a file that the caller has mapped, so it must end before this returns.
        return hand_over(
            np.asarray(line.inflation) > most, lambda: jax.block_until_ready(_carefully[intercept](table)), line
        )

    def reference(table: Table) -> Line:
        line = solve_linear(table, intercept, False)
        # A derivative needs the Gram matrix, and is NaN where that has lost its digits.
        lost = jnp.where(line.inflation * jnp.finfo(line.params.dtype).eps < 1e-3, 1, jnp.nan).astype(line.params.dtype)
        local = line.local._replace(params=line.local.params * lost)
        return line._replace(params=line.params * lost, cov=line.cov * lost, local=local)

    line = solve_linear(jax.lax.stop_gradient(table), intercept, False)
    line = hand_over((line.inflation > most) & (line.status == Status.CONVERGED), _carefully[intercept], line, table)
    return differentiated_as(reference, line, table)


_carefully = [partial(solve_linear, intercept=intercept, careful=True) for intercept in (False, True)]


def _side_by_side(blocks: list[Any]) -> tuple[Any, Any]:
    """Blocks of columns as one array of floats, and what their integers lost in that, or None if nothing."""
    xp = jnp if is_traced(blocks) else np
    floats, lost = [as_floats(block, "x") for block in blocks], list(map(remainder, blocks))
    x = floats[0] if len(floats) == 1 else xp.concatenate(floats, axis=-1)
    if all(part is None for part in lost):
        return x, None
    return x, xp.concatenate(
        [xp.zeros(b.shape) if a is None else a for a, b in zip(lost, blocks, strict=True)], axis=-1
    )


def _as_table(X: Any, y: Any, weights: Any, omit: bool) -> tuple[Table, tuple[Hashable, ...] | None]:
    response, y_gaps = numbers_with_gaps(y, "y", omit)
    if response.ndim != 1 and response.shape[1:] != (1,):
        raise ValueError(f"y has shape {response.shape}. Give one column; for several responses, use jax.vmap.")
    rows = len(response)
    gaps = [None if y_gaps is None else y_gaps.reshape(rows)]

    def read(value: Any, name: str) -> Any:
        array, missing = numbers_with_gaps(value, name, omit)
        if array.ndim not in (1, 2) or len(array) != rows:
            raise ValueError(
                f"{name} has shape {array.shape}, but y has {rows} rows. Give one row for each value of y, or a dict "
                "of columns."
            )
        gaps.append(None if missing is None else missing.reshape(rows, -1).any(axis=1))
        return array.reshape(rows, -1)

    labels = None
    if getattr(X, "name", None) is not None and not has_columns(X) and len(X.shape) == 1:
        X = {X.name: X}
    if isinstance(X, list | tuple) and len(X) == rows > 1 and hasattr(X[0], "to_numpy") and len(X[0]) == rows:
        raise ValueError(
            f"X holds {rows} labelled arrays of {rows} values, which may be its rows or its columns. Give a "
            "DataFrame or a dict of columns."
        )
    if has_columns(X):
        named = named_columns(X, None)
        labels, columns = tuple(named), [read(column, f"column {label!r} of X") for label, column in named.items()]
        if not columns or any(column.shape[1] != 1 for column in columns):
            raise ValueError("X must have at least one column, and each must be one-dimensional.")
    else:
        columns = [read(X, "X")]
    (x, x_lost), (response, y_lost) = _side_by_side(columns), _side_by_side([response.reshape(rows)])
    if x.dtype.kind == "c" or response.dtype.kind == "c":
        raise TypeError("X or y is complex. Use curve_fit for complex data.")

    if weights is not None:
        weights = as_floats(read(weights, "weights"), "weights")
        if weights.shape[1] != 1:
            raise ValueError(f"weights has shape {weights.shape}. Give one for each row.")
        weights = require_none(
            weights[:, 0], weights[:, 0] < 0, "weights is negative", "Each is in proportion to 1 / variance."
        )
        gaps.append(weights == 0)
    keep = kept(gaps, (rows,))
    if keep is not None:
        weights = (jnp if is_traced((keep, weights)) else np).where(keep, 1.0 if weights is None else weights, 0)
    return Table(x, response, weights, x_lost, y_lost), labels
