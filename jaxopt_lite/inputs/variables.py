"""The change of variables between a start as the user sees it and the real arrays that a method sees.

Leaves that are no parameters ride along, with None in their places. A complex array gets a last axis for its two parts.
"""

import numbers
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.compiler.host_function import is_array
from jaxopt_lite.inputs.arrays import FLOATS, is_key, is_ready
from jaxopt_lite.inputs.pytrees import as_start, is_table


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Variables:
    """The way back from the real arrays. Riders and their containers are its children, so that `stage` sees them."""

    template: Any  # the start, with 0 for each parameter
    roles: tuple[str, ...] = field(metadata=STATIC)  # of its leaves: "real", "complex" or "rider"

    @classmethod
    def of(cls, x: Any, parameters: Any) -> "Variables | None":
        """For a start and its parameters, as arrays. None if there is nothing to change."""
        if x is parameters and not any(leaf.dtype.kind == "c" for leaf in jax.tree.leaves(x)):
            return None
        leaves, tree = jax.tree.flatten(x)
        given = cast(Any, tree).flatten_up_to(parameters)
        roles = tuple("rider" if a is None else "complex" if a.dtype.kind == "c" else "real" for a in given)
        blanked = [leaf if role == "rider" else 0 for leaf, role in zip(leaves, roles, strict=True)]
        return cls(jax.tree.unflatten(tree, blanked), roles)

    def whole(self, real: Any) -> Any:
        """What the user sees."""
        return self.with_riders(self.parameters(real))

    def parameters(self, real: Any) -> list[Any]:
        pairs = zip(jax.tree.leaves(real), self.are_complex, strict=True)
        return [_as_complex(leaf) if is_complex else leaf for leaf, is_complex in pairs]

    def with_riders(self, parameters: list[Any], rows: tuple[int, ...] = ()) -> Any:
        """If the parameters have leading axes of the shape `rows`, the arrays that ride get them too."""
        (leaves, tree), remaining = jax.tree.flatten(self.template), iter(parameters)
        leaves = [jnp.broadcast_to(leaf, rows + leaf.shape) if rows and is_array(leaf) else leaf for leaf in leaves]
        pairs = zip(leaves, self.roles, strict=True)
        return jax.tree.unflatten(tree, [leaf if role == "rider" else next(remaining) for leaf, role in pairs])

    @property
    def riders(self) -> tuple[tuple[str, bool], ...]:
        """The path of each, and whether it is an array."""
        leaves = zip(jax.tree.leaves_with_path(self.template), self.roles, strict=True)
        return tuple((jax.tree_util.keystr(path), is_array(leaf)) for (path, leaf), role in leaves if role == "rider")

    @property
    def are_complex(self) -> list[bool]:
        """For each of the real arrays."""
        return [role == "complex" for role in self.roles if role != "rider"]

    def owners(self, real: Any) -> np.ndarray:
        """For each real number, the index of its parameter."""
        pairs = zip(jax.tree.leaves(real), self.are_complex, strict=True)
        counts = np.concatenate([np.full(leaf.size // (1 + is_complex), 1 + is_complex) for leaf, is_complex in pairs])
        return np.repeat(np.arange(counts.size), counts)


def through(variables: Variables | None, fun: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    """A function and its further arguments that take the real arrays, in JAX or on the host."""
    return (fun, *args) if variables is None else (_call_whole, variables, fun, *args)


def _call_whole(real: Any, variables: Variables, fun: Callable[..., Any], *args: Any) -> Any:
    return fun(variables.whole(real), *args)


def jac_through(variables: Variables | None, jac: Any) -> Any:
    """The `jac` for that function. Conventions for complex derivatives differ, so differences stand in there."""
    if variables is None or not callable(jac):
        return jac
    return None if "complex" in variables.roles else lambda real, own, _, *args: _call_whole(real, own, jac, *args)


def as_variables(x0: Any) -> tuple[Any, Variables | None]:
    """The parameters of a start, as arrays that may be complex, and the way back from their real parts."""
    if all(map(_is_real, x0.values() if type(x0) is dict else x0 if type(x0) is list else [x0])):
        return as_start(x0), None  # the search below would add a tenth to a small solve
    start = as_start(parameters := x0 if is_table(x0) else _parameters_of(x0), takes_complex=True)
    return start, Variables.of(start if parameters is x0 else x0, start)


def _is_real(value: Any) -> bool:
    return type(value) in (float, int) or is_ready(value) or (isinstance(value, jax.Array) and value.dtype in FLOATS)


def as_real(array: Any) -> Any:
    if array.dtype.kind != "c":
        return array
    return (jnp if isinstance(array, jax.Array) else np).stack([array.real, array.imag], axis=-1)


def _as_complex(parts: Any) -> Any:
    real, imaginary = parts[..., 0], parts[..., 1]
    return jax.lax.complex(real, imaginary) if isinstance(parts, jax.Array) else real + 1j * imaginary


def _parameters_of(x: Any) -> Any:
    """The same pytree, with None for each leaf that rides along. The very same object if none does.

    Numbers are parameters, unless the library of a module that holds them has another convention.
    """
    nodes, tree = jax.tree.flatten(x, is_leaf=_is_module)
    if not any(_is_module(node) or not _is_number(node) for node in nodes):
        return x
    # A module that was written with Python's numbers alone has nothing else to solve for.
    inside = jax.tree.leaves([node for node in nodes if _is_module(node)])
    test = next((test for test in (_is_float_array, _is_float) if any(map(test, inside))), _is_number)
    seen: set[int] = set()

    def chosen(node: Any) -> Any:
        if _is_nnx(node, "Param"):
            if id(node) in seen:
                raise ValueError(
                    "x0 holds one nnx.Param in two places, which would come apart. Start from the state that "
                    "nnx.split gives, and call nnx.merge in the function."
                )
            seen.add(id(node))
            return jax.tree.map(lambda leaf: leaf if test(leaf) else None, node)
        if _is_nnx(node, "Variable"):
            return jax.tree.map(lambda _: None, node)
        if _is_nnx(node, "Module"):
            is_variable = lambda part: _is_nnx(part, "Variable")  # noqa: E731
            return jax.tree.map(lambda part: chosen(part) if is_variable(part) else None, node, is_leaf=is_variable)
        if _is_module(node):
            return jax.tree.map(lambda leaf: leaf if test(leaf) else None, node)
        return node if _is_number(node) else None

    parameters = jax.tree.unflatten(tree, map(chosen, nodes))
    # Without any parameter, the start is refused for what it does hold.
    return parameters if 0 < len(jax.tree.leaves(parameters)) < len(jax.tree.leaves(x)) else x


def _is_module(node: Any) -> bool:
    if type(node) in (dict, list, tuple, float, int, np.ndarray):
        return False
    return isinstance(node, _kind("equinox", "Module")) or _is_nnx(node, "Module") or _is_nnx(node, "Variable")


def _is_nnx(node: Any, name: str) -> bool:
    return isinstance(node, _kind("flax.nnx", name))


def _kind(module: str, name: str) -> Any:
    """A class of a library, which can have no instances unless the user has imported it."""
    return getattr(sys.modules.get(module), name, ())


def _is_number(leaf: Any) -> bool:
    """Or an array of them. One of dates or text counts too, and is refused later."""
    if isinstance(leaf, bool | np.bool_ | str | bytes) or is_key(leaf):
        return False
    return isinstance(leaf, numbers.Number | range) or (hasattr(leaf, "__array__") and not isinstance(leaf, type))


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float | complex)


def _is_float_array(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
