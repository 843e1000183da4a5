"""Starts, arguments and data sets, as pytrees of arrays."""

import contextlib
import numbers
from typing import Any

import jax
import numpy as np

from jaxopt_lite.display.table import join
from jaxopt_lite.inputs.arrays import FLOATS, as_array, as_floats, is_ready, require_integer_room, widened
from jaxopt_lite.inputs.faults import all_finite, require_finite
from jaxopt_lite.inputs.labels import has_columns, require_aligned


def as_start(x0: Any, name: str = "x0", takes_complex: bool = False) -> Any:
    """A pytree of finite arrays in single or double precision. A list or tuple of numbers is one array."""
    if is_ready(x0) and x0.size and all_finite(x0):
        return x0
    if x0 is None:
        raise ValueError(f"{name} is None. Give a number, a list of numbers, an array or a pytree of them.")
    if type(x0) is np.ndarray or is_table(x0):
        start = _as_parameters(x0, name, takes_complex)
        size = start.size
    else:
        start = jax.tree.map_with_path(
            lambda path, v: _as_parameters(v, name + jax.tree_util.keystr(path), takes_complex), x0
        )
        size = sum(leaf.size for leaf in jax.tree.leaves(start))
    if size == 0:
        raise ValueError(f"{name} is empty. Give a start for at least one parameter.")
    return start


def _as_parameters(value: Any, name: str, takes_complex: bool) -> Any:
    array = value if is_ready(value) or getattr(value, "dtype", None) == np.float16 else as_floats(value, name)
    if array.dtype not in FLOATS and not (takes_complex and array.dtype.kind == "c"):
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
    if all(is_ready(arg) or isinstance(arg, jax.Array) for arg in args):
        return tuple(arg if is_ready(arg) else widened(as_array(arg, "args")) for arg in args)
    require_aligned(args=args)
    return jax.tree.map_with_path(_as_argument, args, is_leaf=_is_list_of_numbers)


def _is_list_of_numbers(value: Any) -> bool:
    return type(value) is list and len(value) > 0 and is_table(value)


def _as_argument(path: Any, value: Any) -> Any:
    name = "args" + jax.tree_util.keystr(path)
    _require_plain(value, name)
    is_column = hasattr(value, "to_numpy") and not has_columns(value)
    if isinstance(value, np.ndarray | np.number | jax.Array) or is_column or _is_list_of_numbers(value):
        with contextlib.suppress(TypeError):  # labels and dates are the function's own business
            require_integer_room(array := as_array(value, name), name)
            return widened(array)
    return value


def as_rows(data: Any) -> Any:
    """A pytree of arrays with equally many rows, each in its own dtype."""

    def convert(path: Any, value: Any) -> Any:
        name = "data" + jax.tree_util.keystr(path)
        _require_plain(value, name)
        if _is_list_of_rows(value):
            raise ValueError(
                f"{name} is a list of {len(value)} items of one shape, which may be the rows or the fields of the "
                f"data. Give np.stack({name}) for rows, or a tuple or a dict for fields."
            )
        require_integer_room(array := _as_leaf(value, name), name)
        return array

    def is_whole(node: Any) -> bool:
        # A pair is inputs and targets, and no data set of two rows.
        return _is_sequence_of_numbers(node) or _is_square(node) or (_is_list_of_rows(node) and len(node) != 2)

    require_aligned(1, data=data)
    data = jax.tree.map_with_path(convert, data, is_leaf=is_whole)
    lengths = {len(leaf) if leaf.ndim else 0 for leaf in jax.tree.leaves(data)}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"data has arrays with {join([str(n) for n in sorted(lengths)] or ['no'])} rows. Give each the same "
            "number, at least one, along its first axis, and let the function close over anything else."
        )
    return data


def as_stacks(arrays: Any, name: str) -> Any:
    """A pytree of arrays, in which a list of like items has become a leading axis. Arrays on disk stay there."""

    def convert(path: Any, value: Any) -> Any:
        place = name + jax.tree_util.keystr(path)
        if _is_list_of_rows(value):
            return jax.tree.map(lambda *rows: as_array(rows, place), *(as_stacks(row, place) for row in value))
        return value if isinstance(value, np.ndarray) and value.dtype != object else _as_leaf(value, place)

    return jax.tree.map_with_path(
        convert,
        arrays,
        is_leaf=lambda node: _is_sequence_of_numbers(node) or _is_square(node) or _is_list_of_rows(node),
    )


def _as_leaf(value: Any, name: str) -> Any:
    if _is_square(value):
        raise ValueError(
            f"{name} is a tuple of {len(value)} arrays of {len(value)} values, so it is unclear which way the rows "
            f"run. Give np.stack({name}) if each array is a row, or else a dict of them."
        )
    return as_array(value, name)


def _is_sequence_of_numbers(value: Any) -> bool:
    """Lists and tuples of numbers, however nested. As a pytree they would have no rows."""
    if type(value) not in (list, tuple, range) or not value:
        return False
    return all(
        isinstance(item, numbers.Number) or getattr(item, "ndim", None) == 0 or _is_sequence_of_numbers(item)
        for item in value
        if item is not None
    ) and (type(value) is list or not any(isinstance(item, list) or item is None for item in value))


def _is_list_of_rows(value: Any) -> bool:
    """Whether this is a list of arrays, or of pytrees, that are all alike."""
    if type(value) is not list or not value or _is_sequence_of_numbers(value):
        return False
    flat = (jax.tree.flatten(item, is_leaf=_is_sequence_of_numbers) for item in value)
    return len({(tree, *map(_shape, leaves)) for leaves, tree in flat}) == 1


def _is_square(value: Any) -> bool:
    """Whether this tuple is as long as each of its flat arrays, so that no shape would betray a wrong reading."""
    return type(value) is tuple and len(value) > 2 and all(_shape(item) == (len(value),) for item in value)


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value), *_shape(value[0])) if _is_sequence_of_numbers(value) else getattr(value, "shape", ())


def _require_plain(value: Any, name: str) -> None:
    if hasattr(value, "columns") and hasattr(value, "__array__"):
        raise TypeError(
            f"{name} is a DataFrame, which JAX cannot compute with. Pass dict(frame) to read its columns by name, or "
            "frame.to_numpy() for a matrix."
        )
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked values, and JAX would ignore the mask. Drop those rows first.")
