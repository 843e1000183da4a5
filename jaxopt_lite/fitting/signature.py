"""A function in SciPy's form, `f(xdata, a, b, ...)`: the names of its parameters, and how it is called."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.passes.gaps import across_gaps
from jaxopt_lite.compiler.tracing import stage
from jaxopt_lite.compiler.user import call_user
from jaxopt_lite.display.table import join
from jaxopt_lite.fitting.layout import arranged
from jaxopt_lite.inputs.arrays import as_floats
from jaxopt_lite.inputs.labels import has_columns, named_columns


class _Signature(NamedTuple):
    names: tuple[str, ...]
    rest: str | None  # the name of *args


def parameter_names(f: Callable[..., Any], count: int | None) -> tuple[str, ...]:
    """The names of the first `count` parameters, or of all of them."""
    # `inspect.signature` takes a fifth as long as a small fit.
    names, rest = _code_signature(f.__code__) if type(f) is FunctionType and not f.__dict__ else _read_signature(f)
    if count and count == len(names):
        return names
    if count is None:
        if rest is not None or not names:
            raise ValueError(
                "f does not name its parameters, as in f(x, a, b), so they cannot be counted. Give p0 as a list."
            )
        return names
    if count > len(names) and rest is None:
        raise _wrong_count(count, names)
    return names[:count] + tuple(f"{rest}[{i}]" for i in range(count - len(names)))


def has_unnamed(f: Callable[..., Any]) -> bool:
    """Whether it takes `*args`."""
    return _read_signature(f).rest is not None


@functools.lru_cache(maxsize=256)
def _code_signature(code: CodeType) -> _Signature:
    rest = code.co_varnames[code.co_argcount + code.co_kwonlyargcount] if code.co_flags & inspect.CO_VARARGS else None
    return _Signature(code.co_varnames[1 : code.co_argcount], rest)


def _read_signature(f: Callable[..., Any]) -> _Signature:
    if not callable(f):
        raise TypeError(f"f is {type(f).__name__}, not a function. Call curve_fit(f, xdata, ydata).")
    parameters = inspect.signature(f).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return _Signature(tuple(names[1:]), next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), None))


def _wrong_count(count: int, names: tuple[str, ...]) -> ValueError:
    takes = f"the parameters {join(list(names))}" if names else "no parameters after xdata"
    return ValueError(f"p0 has {count} value{'s' * (count != 1)}, but f takes {takes}. Give one start for each.")


def default_values(f: Callable[..., Any]) -> dict[str, Any]:
    """The numbers that the signature gives as defaults."""
    return {p.name: p.default for p in inspect.signature(f).parameters.values() if isinstance(p.default, int | float)}


def map_predictors(read: Callable[[Any, str], Any], xdata: Any, labels: tuple[Hashable, ...] | None = None) -> Any:
    """Apply `read(value, name)` to each predictor. Any other object is the model's own business."""
    if type(xdata) is np.ndarray:
        return read(xdata, "xdata")
    if type(xdata) in (tuple, list) and _are_predictors(xdata):
        return tuple(read(predictor, f"xdata[{i}]") for i, predictor in enumerate(xdata))
    if has_columns(xdata):
        columns = named_columns(xdata, labels).items()
        return OrderedDict((label, read(column, f"xdata[{label!r}]")) for label, column in columns)  # JAX sorts a dict
    is_array = isinstance(xdata, list | range | int | float) or type(xdata) is tuple or hasattr(xdata, "__array__")
    return read(xdata, "xdata") if is_array or isinstance(xdata, jax.Array) else xdata


def _are_predictors(items: Any) -> bool:
    """Whether a sequence holds arrays, or is a tuple of sequences. A nested list is one array."""
    if type(items) is tuple:
        return any(np.ndim(item) for item in items)
    return 0 < len(items) <= 64 and all(getattr(item, "ndim", 0) for item in items)


class _Columns(Mapping[Hashable, Any]):
    """A table as the model sees it: `x["dose"]`, or `x.dose`. A column is fetched when it is first read."""

    def __init__(self, labels: Any, fetch: Callable[[Hashable], Any]) -> None:
        self._labels, self._fetch = list(labels), fetch

    def __getitem__(self, label: Hashable) -> Any:
        if label not in self._labels:
            raise KeyError(f"xdata has no column {label!r}. It has {join(list(map(repr, self._labels)))}.")
        return self._fetch(label)

    def __getattr__(self, label: str) -> Any:
        if label not in self.__dict__.get("_labels", ()):
            raise AttributeError(f"xdata has no column {label!r}. The model sees a table as a dict of its columns.")
        return self[label]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)


class _Table(_Columns):
    """With all its columns at hand, as a pytree, so that they can reach a model on the host."""

    @classmethod
    def of(cls, labels: Any, columns: Any) -> "_Table":
        return cls(labels, dict(zip(labels, columns, strict=True)).__getitem__)


jax.tree_util.register_pytree_node(_Table, lambda table: ([table[label] for label in table], tuple(table)), _Table.of)


def labels_read(f: Any, xdata: Any, start: Any, extras: Any) -> tuple[Hashable, ...] | None:
    """The columns that the model reads, if `xdata` is a table. Text or gaps in the others must not matter."""
    if type(xdata) is np.ndarray or not has_columns(xdata):
        return None
    columns, read = named_columns(xdata, None), set()

    def fetch(label: Hashable) -> Any:
        read.add(label)
        return as_floats(columns[label], f"xdata[{label!r}]").copy()  # the model may change it in place

    stage(call_model, start, f, _Columns(columns, fetch), extras)
    return tuple(label for label in columns if label in read)


def call_model(params: jax.Array, f: Any, xdata: Any, extras: Any) -> jax.Array:
    """`f(xdata, *params)`, with the data at least as precise as the parameters.

    Where there are arrays or ties, `f` is a tuple of the function, the `Shapes` and the ties.
    `extras` is None, or holds the values of all parameters if `params` are only the free ones, the places of those,
    and whether `xdata` has gaps.
    """
    values, free, has_gaps = extras or (None, (), False)
    if has_gaps:
        return across_gaps(lambda params: call_model(params, f, xdata, (values, free, False)), params)
    arguments = list(params if values is None else values)
    for place, value in zip(() if values is None else free, params, strict=False):
        arguments[place] = value
    if type(f) is tuple:
        f, arguments = f[0], arranged(arguments, *f[1:])
    try:
        inspect.signature(f).bind(xdata, *arguments)
    except TypeError:
        raise _wrong_count(len(arguments), _read_signature(f).names) from None

    def prepare(leaf: Any) -> Any:
        is_float = isinstance(leaf, np.ndarray | jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)
        return leaf.astype(jnp.result_type(leaf, params)) if is_float else leaf

    x = jax.tree.map(prepare, _Table.of(xdata, xdata.values()) if type(xdata) is OrderedDict else xdata)
    if type(x) is tuple and len({np.shape(predictor) for predictor in x}) == 1:
        x = (np if all(isinstance(predictor, np.ndarray) for predictor in x) else jnp).stack(x)  # as in SciPy
    predicted = call_user(f, x, *arguments)
    if predicted is None:
        raise TypeError("f returned None. Add a return statement.")
    return jnp.asarray(predicted)
