"""Input as users bring it, turned into arrays or refused with the reason."""

import cmath
import contextlib
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.engine.devices import automatically_sharded, is_sharded, on_cpu

_FLOATS = (np.dtype(np.float64), np.dtype(np.float32))


def as_array(value: Any, name: str) -> Any:
    """A NumPy or JAX array of numbers, in its own dtype. Missing values become NaN."""
    if _is_ready(value):
        return value
    if isinstance(value, jax.Array):
        return automatically_sharded(value)
    if isinstance(value, list | tuple) and is_traced(value):
        return jnp.asarray(value)
    if isinstance(value, list | tuple) and np.ma.MaskedArray in map(type, value):
        value = np.ma.stack(value)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.ma.filled(value.astype(np.result_type(value, float)), np.nan)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths. Give a rectangular array.") from None
    if array.dtype == object:
        array = np.asarray(value.to_numpy(object, na_value=np.nan)) if hasattr(value, "to_numpy") else array
        strays = [item for item in array.flat if item is not None and not isinstance(item, numbers.Number | np.bool_)]
        if strays:
            raise TypeError(f"{name} holds {strays[0]!r}, which is not a number. Convert it to numbers first.")
        return array.astype(float)
    if array.dtype.kind in "mM":
        raise TypeError(
            f"{name} holds dates or durations. Convert them to numbers in the unit that you want, for example "
            "(t - t[0]) / np.timedelta64(1, 's')."
        )
    if array.dtype.names:
        raise TypeError(f"{name} is a structured array. Give one of its fields, or a dict of them.")
    if array.dtype.kind in "US":
        raise TypeError(f"{name} holds text. Convert it to numbers first.")
    dtype = {"g": np.dtype(float), "G": np.dtype(complex)}.get(array.dtype.char, array.dtype.newbyteorder("="))
    return array.astype(dtype, copy=False)


def _is_ready(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype in _FLOATS


def as_floats(value: Any, name: str) -> Any:
    """Like `as_array`, with integers, booleans and float16 as float64."""
    if _is_ready(value):
        return value
    array = as_array(value, name)
    return array.astype(float) if array.dtype.kind in "biu" or array.dtype.char == "e" else array


def widened(array: Any, bits: int = 64) -> Any:
    """Narrow numbers in a type in which the user's `x - y` or `x**2` does not wrap around or overflow.

    Integers stay integers, since they may be indices. Booleans may be masks, and pairs of uint32 random keys.
    """
    dtype = array.dtype
    if dtype == np.uint32 and array.shape[-1:] == (2,):
        return array
    if dtype == np.float16:
        return array.astype(jax.dtypes.canonicalize_dtype(f"float{bits}"))
    if jnp.issubdtype(dtype, jnp.integer) and dtype != np.int64:
        wide = np.promote_types(dtype, f"int{bits}") if dtype != np.uint64 else np.int64
        return array.astype(jax.dtypes.canonicalize_dtype(wide))
    return array


def all_finite(array: Any) -> bool:
    """False for a traced array."""
    if type(array) is not np.ndarray:
        if is_traced(array):
            return False
        if not on_cpu():
            return bool(jnp.all(jnp.isfinite(array)))
        array = np.asarray(array)
    # A finite sum of squares settles it in a third of the time.
    return (array.flags.c_contiguous and cmath.isfinite(np.vdot(array, array))) or bool(np.isfinite(array).all())


def require_finite(array: Any, name: str, remedy: str) -> None:
    """Refuse NaN and infinity, saying where they are. A traced array has no values to check."""
    if not (all_finite(array) or is_traced(array)):
        values = np.asarray(array)
        what, bad = ("NaN", np.isnan(values)) if np.isnan(values).any() else ("infinity", np.isinf(values))
        raise ValueError(f"{name} has {what}{locate(bad)}. {remedy}")


def require_none(array: Any, bad: Any, fault: str, remedy: str) -> Any:
    """Refuse bad values or, if they are traced, turn them into NaN so that the fit fails."""
    if is_traced(bad):
        return jnp.where(bad, jnp.nan, array)
    if np.any(bad):
        raise ValueError(f"{fault}{locate(np.asarray(bad))}. {remedy}")
    return array


def locate(bad: np.ndarray, noun: str = "row") -> str:
    """Where a mask is true, as ' at rows 4 and 17'."""
    if bad.ndim == 0:
        return ""
    found = np.argwhere(bad)
    places = [str(index[0] if bad.ndim == 1 else tuple(index)) for index in found[:5].tolist()]
    places += [f"{len(found) - 5} more"] if len(found) > 5 else []
    noun = (noun if bad.ndim == 1 else "position") + ("s" if len(found) > 1 else "")
    return f" at {noun} {join(places)}"


def join(words: list[str]) -> str:
    """'a, b and c'."""
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def as_start(x0: Any, name: str = "x0") -> Any:
    """A pytree of finite float32 or float64 arrays. A list or tuple of numbers is one array."""
    if x0 is None:
        raise ValueError(f"{name} is None. Give a number, a list of numbers, an array or a pytree of them.")
    if type(x0) is np.ndarray or is_table(x0):
        start = _as_parameters(x0, name)
        size = start.size
    else:
        start = jax.tree.map_with_path(lambda path, v: _as_parameters(v, name + jax.tree_util.keystr(path)), x0)
        size = sum(leaf.size for leaf in jax.tree.leaves(start))
    if size == 0:
        raise ValueError(f"{name} is empty. Give a start for at least one parameter.")
    return start


def _as_parameters(value: Any, name: str) -> Any:
    array = value if _is_ready(value) or getattr(value, "dtype", None) == np.float16 else as_floats(value, name)
    if array.dtype not in _FLOATS:
        remedy = "Give real and imaginary parts apart." if array.dtype.kind == "c" else "Use float32 or float64."
        raise TypeError(f"{name} has dtype {array.dtype}. {remedy}")
    require_finite(array, name, "Start from finite values.")
    return array.astype(array.dtype) if getattr(array, "weak_type", False) else array


def is_table(value: Any) -> bool:
    """Whether this is a plain list or tuple of scalars, or of equally long such lists."""
    if type(value) not in (list, tuple):
        return False
    if all(isinstance(item, numbers.Number) or getattr(item, "ndim", None) == 0 for item in value):
        return True
    return all(type(item) is list and len(item) == len(value[0]) and is_table(item) for item in value)


def as_args(args: Any) -> tuple[Any, ...]:
    """The extra arguments of a function. Lists of numbers and array-likes become wide arrays; the rest stays."""
    args = args if isinstance(args, tuple) else (args,)
    if all(_is_ready(arg) or isinstance(arg, jax.Array) for arg in args):
        return tuple(arg if _is_ready(arg) else widened(as_array(arg, "args")) for arg in args)
    require_aligned(args=args)
    return jax.tree.map_with_path(_as_argument, args, is_leaf=is_list_of_numbers)


def is_list_of_numbers(value: Any) -> bool:
    return type(value) is list and len(value) > 0 and is_table(value)


def _as_argument(path: Any, value: Any) -> Any:
    name = "args" + jax.tree_util.keystr(path)
    _require_plain(value, name)
    is_series = hasattr(value, "to_numpy") and np.ndim(value) == 1
    if isinstance(value, np.ndarray | np.number | jax.Array) or is_series or is_list_of_numbers(value):
        with contextlib.suppress(TypeError):  # labels and dates are the function's own business
            return widened(as_array(value, name))
    return value


def as_rows(data: Any) -> Any:
    """A pytree of arrays with equally many rows, each in its own dtype."""

    def convert(path: Any, value: Any) -> Any:
        name = "data" + jax.tree_util.keystr(path)
        _require_plain(value, name)
        return as_array(value, name)

    require_aligned(data=data)
    data = jax.tree.map_with_path(convert, data, is_leaf=is_list_of_numbers)
    lengths = {len(leaf) if leaf.ndim else 0 for leaf in jax.tree.leaves(data)}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"data has arrays with {join([str(n) for n in sorted(lengths)] or ['no'])} rows. Give each the same "
            "number, at least one, along its first axis, and let the function close over anything else."
        )
    return data


def _require_plain(value: Any, name: str) -> None:
    if hasattr(value, "iloc") and value.ndim == 2:
        raise TypeError(
            f"{name} is a DataFrame, which JAX cannot compute with. Pass dict(frame) to read its columns by name, or "
            "frame.to_numpy() for a matrix."
        )
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked values, and JAX would ignore the mask. Drop those rows first.")


def require_aligned(**columns: Any) -> None:
    """pandas would pair rows by label, and NumPy by position. Refuse where the two differ."""
    firsts: dict[int, tuple[str, Any]] = {}  # by length
    for name, index in (pair for key, value in columns.items() for pair in _row_labels(value, key)):
        first, expected = firsts.setdefault(len(index), (name, index))
        if not index.equals(expected):
            raise ValueError(
                f"{name} has other index labels than {first}, or another order, so it is unclear which rows belong "
                f"together. Use {name}.reindex({first}.index) to pair them by label, or .to_numpy() by position."
            )


def _row_labels(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if hasattr(value, "iloc"):
        yield name, value.index
    elif isinstance(value, Mapping | tuple) or (isinstance(value, list) and value and hasattr(value[0], "iloc")):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _row_labels(part, f"{name}[{key!r}]")


def as_cost(cost: Any) -> jax.Array:
    """What a function to minimise returned, if that is one real number."""
    if cost is None or isinstance(cost, tuple | list | dict):
        raise TypeError(f"fun returned {type(cost).__name__}, but minimize needs a scalar. Return the cost alone.")
    cost = jnp.asarray(cost)
    if cost.size != 1:
        raise ValueError(
            f"fun returned shape {cost.shape}, but minimize needs a scalar. Sum the values or, if they are "
            "residuals, use least_squares."
        )
    if jnp.iscomplexobj(cost):
        raise TypeError("fun returned a complex number. Return a real cost, such as its abs() or its .real.")
    return cost


def as_tolerance(tol: Any) -> Any:
    if isinstance(tol, jax.core.Tracer):
        return tol
    if np.ndim(tol) != 0 or isinstance(tol, str) or not 0 <= tol < 1:
        raise ValueError(f"tol is {tol!r}. It is relative: give a number below 1, or 0 to run all of maxiter.")
    return tol and max(float(tol), 1e-30)  # it travels as a float32


def as_count(value: Any, name: str, least: int) -> Any:
    """A whole number, which may be written as a float such as 1e4."""
    if isinstance(value, jax.core.Tracer):
        return value
    if np.ndim(value) != 0 or isinstance(value, str) or not least <= value < 2**31 or value != math.floor(value):
        raise ValueError(f"{name} is {value!r}. Give a whole number from {least} to {2**31 - 1:,}.")
    return int(value)


def is_traced(tree: Any) -> bool:
    """Whether a pytree holds values that the host must not read: not known yet, or spread over devices."""
    return any(isinstance(leaf, jax.core.Tracer) or is_sharded(leaf) for leaf in jax.tree.leaves(tree))
