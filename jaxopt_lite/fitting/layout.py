"""How the vector of parameters becomes a model's arguments, some of which may be arrays, or tied to others."""

import graphlib
import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.user import call_user
from jaxopt_lite.display.table import join

# Plain tuples, since `stage` can prove only of those that they have not changed.
Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # of each argument, by name
Tie = tuple[str, Callable[..., Any], tuple[str, ...]]  # what is tied, to which function, of which arguments


def places_of(shapes: Shapes) -> dict[str, np.ndarray]:
    """Where in the vector each argument lies, and each element of an array, such as `area[0]`."""
    places, first = {}, 0
    for name, shape in shapes:
        places[name] = own = first + np.arange(math.prod(shape)).reshape(shape)
        places |= {f"{name}{list(index) or ''}": np.array(own[index]) for index in np.ndindex(shape)}
        first += own.size
    return places


def element_names(shapes: Shapes) -> tuple[str, ...]:
    return tuple(name for name, places in places_of(shapes).items() if not places.ndim)


def by_element(values: Mapping[str, Any], shapes: Shapes, argument: str) -> dict[str, Any]:
    """With an entry for each element in place of that for a whole array. An element's own entry wins."""
    places, names, spread = places_of(shapes), element_names(shapes), dict[str, Any]()
    for name in (wholes := [name for name, shape in shapes if shape and name in values]):
        value, own = values[name], places[name]
        value = value if isinstance(value, jax.Array | np.ndarray) else np.asarray(value, object)
        if value.shape not in ((), own.shape):
            raise ValueError(f"{argument} has the shape {value.shape} for {name}, which has the shape {own.shape}.")
        spread |= {names[own[index]]: value[index[: value.ndim]] for index in np.ndindex(own.shape)}
    return spread | {name: value for name, value in values.items() if name not in wholes}


def as_ties(functions: Mapping[str, Callable[..., Any]], shapes: Shapes) -> tuple[Tie, ...]:
    """In an order in which each comes after those that it reads."""
    arguments, ties = [name for name, _ in shapes], dict[str, list[Tie]]()
    for name, function in functions.items():
        given = inspect.signature(function).parameters.values()
        reads = tuple(p.name for p in given if p.default is p.empty or p.name in arguments)
        if not reads or not set(reads) <= set(arguments):
            raise ValueError(
                f"The tie of {name} takes {join(list(reads) or ['nothing'])}, but the parameters of f are "
                f"{join(arguments)}. Name those that it follows, as in lambda a: a / 2."
            )
        ties.setdefault(name.partition("[")[0], []).append((name, function, reads))
    needs = {
        whole: {read for name, _, reads in own for read in reads if read != whole or name == whole}
        for whole, own in ties.items()
    }
    try:
        order = [ties[whole] for whole in graphlib.TopologicalSorter(needs).static_order() if whole in ties]
    except graphlib.CycleError as error:
        raise ValueError(f"The ties of {join(error.args[1][1:])} go round in a circle. Free one.") from None
    # A name does not show which elements of an array a tie reads, so each of those ties gets its turn to come last.
    return tuple(tie for own in order for tie in own * len(own))


def arranged(values: list[Any], shapes: Shapes, ties: tuple[Tie, ...]) -> list[Any]:
    """The arguments, from a value for each place. Those of the tied parameters are not read."""
    places, values = places_of(shapes), list(values)

    def argument(name: str) -> Any:
        own = places[name]
        return jnp.stack([values[i] for i in own.flat]).reshape(own.shape) if own.ndim else values[own]

    for place in {place for name, *_ in ties for place in places[name].flat}:
        values[place] = jnp.full((), jnp.nan, values[place].dtype)
    for name, function, reads in ties:
        own, value = (
            places[name],
            jnp.asarray(call_user(partial(_by_keyword, function), {read: argument(read) for read in reads})),
        )
        if value.shape not in ((), own.shape):
            raise ValueError(f"The tie of {name} returns the shape {value.shape}, and must return {own.shape}.")
        for index in np.ndindex(own.shape):
            values[own[index]] = value[index[: value.ndim]].astype(values[own[index]].dtype)
    return [argument(name) for name, _ in shapes]


def _by_keyword(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    return function(**arguments)
