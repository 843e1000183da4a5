"""Options that follow the structure of the start: whole, or as a dict of the parts that they name."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.display.table import join
from jaxopt_lite.inputs.arrays import as_floats


def parts_of(given: Any, x0: Any, name: str) -> list[tuple[Any, Any, str]]:
    """For each child of `x0` that may hold parameters: its part of `given` or None, the child, and its name."""
    tree: Any
    children, tree = jax.tree.flatten_with_path(x0, is_leaf=lambda node: node is not x0)
    keys = [getattr(path[0], "key", getattr(path[0], "name", getattr(path[0], "idx", None))) for path, _ in children]
    if isinstance(given, Mapping):
        if unknown := [repr(key) for key in given if key not in keys]:
            known = join([repr(key) for key in keys if not isinstance(key, int)] or ["no names"])
            raise ValueError(f"{name} has {join(unknown)}, but the start has {known} there.")
        parts = [given.get(key) for key in keys]
    elif keys == ["value"] and type(given) is not type(x0) and not isinstance(x0, Mapping):  # Flax boxes its arrays
        parts = [given]
    else:
        try:
            parts = tree.flatten_up_to(type(x0)(given) if {type(x0), type(given)} == {list, tuple} else given)
        except ValueError as error:
            raise ValueError(f"{name} does not have the structure of the start: {error}") from None
    return [
        (part, child, name + jax.tree_util.keystr(path))
        for part, (path, child) in zip(parts, children, strict=True)
        if child is not None
    ]


def spread(given: Any, x0: Any, missing: float, name: str) -> list[Any]:
    """An array for each leaf of `x0`, in its shape. One number stands for a whole part, and None for `missing`."""
    if not isinstance(x0, np.ndarray | jax.Array):
        if given is None or jnp.isscalar(given):
            return [array for leaf in jax.tree.leaves(x0) for array in spread(given, leaf, missing, name)]
        _require_parameters(given, x0, name)
        return [
            array for part, child, place in parts_of(given, x0, name) for array in spread(part, child, missing, place)
        ]
    if isinstance(given, dict):
        raise ValueError(f"{name} is a dict, but the start is an array there. To use names, make the start a dict.")
    if isinstance(given, list | tuple):
        blank = complex(missing, missing) if x0.dtype.kind == "c" and complex in map(type, given) else missing
        given = [blank if item is None else item for item in given]
    array = as_floats(missing if given is None else given, name)
    if array.size != 1 and array.shape != x0.shape[x0.ndim - array.ndim :]:
        raise ValueError(f"{name} has a part of shape {array.shape}, but the start has shape {x0.shape}.")
    if array.dtype.kind == "c" and x0.dtype.kind != "c":
        raise TypeError(f"{name} is complex, but the start is real there. Give real numbers.")
    return [np.zeros(x0.shape, array.dtype) + (array.reshape(()) if array.size == 1 else array)]


def _require_parameters(given: Any, x0: Any, name: str) -> None:
    """A field of a module that is named must be solved for."""
    named = [key for key, part in given.items() if part is not None] if isinstance(given, Mapping) else []
    if riders := [repr(key) for key in named if getattr(x0, str(key), True) is None]:
        raise ValueError(
            f"{name} has {join(riders)}, which the start does not hold as a parameter. To solve for a field of a "
            "module, make it an array of floats."
        )
