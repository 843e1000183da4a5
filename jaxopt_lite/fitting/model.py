"""What is fitted: a function, the names of its parameters, and which of those are free."""

import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.host_function import HostFunction, Witness
from jaxopt_lite.compiler.interpreter import interpreted
from jaxopt_lite.compiler.program import Program, Structure
from jaxopt_lite.compiler.settings import cache
from jaxopt_lite.compiler.tracing import stage
from jaxopt_lite.display.table import join
from jaxopt_lite.fitting.layout import Shapes, arranged, places_of
from jaxopt_lite.fitting.parameters import Parameters
from jaxopt_lite.fitting.signature import call_model, map_predictors
from jaxopt_lite.fitting.snapshot import Snapshot, frozen, same_values
from jaxopt_lite.inputs.arrays import as_floats
from jaxopt_lite.inputs.labels import require_aligned


@interpreted
def expand(part: Any, free: Any, rest: Any) -> jax.Array:
    """A value for every parameter along the last axis: from `part` for those that are `free`, and else from `rest`."""
    matches = jnp.arange(jnp.shape(rest)[-1])[:, None] == jnp.asarray(free)
    return jnp.where(matches.any(axis=1), part[..., matches.argmax(axis=1)], rest)


@dataclass(frozen=True)
class Model:
    """Parameters alone. A subclass adds the function."""

    names: tuple[str, ...]
    free: tuple[int, ...]  # the places of those that are not fixed
    note: str = field(default="", kw_only=True, compare=False)  # on a function that JAX could not trace

    @functools.cached_property
    def places(self) -> dict[str, np.ndarray]:
        """Where each parameter lies, and each whole array of them."""
        return places_of(getattr(self, "shapes", ()) or tuple((name, ()) for name in self.names))

    def complete(self, params: jax.Array, *tracers: Any) -> jax.Array:
        """With the tied parameters worked out from the others."""
        return params

    def convert(self, x: Any) -> Any:
        """Predictors as users pass them, in the form that a call takes."""
        raise ValueError("This fit has no model to predict with. Use fit.derived(fn) for a function of x.")

    def __call__(self, params: jax.Array, x: Any, *tracers: Any) -> jax.Array:
        """The prediction from all the parameters. `tracers` are the values of those that the function has read."""
        raise NotImplementedError

    def unravel(self, params: jax.Array) -> Any:
        """The parameters in the user's structure."""
        return params


def by_names(fn: Callable[..., Any], model: Model) -> Callable[[jax.Array], Any]:
    """A function of some parameters, as `Fit.derived` takes it, as one of the vector of all."""
    if not callable(fn):
        raise TypeError(f"{fn!r} is no function. Give one of the parameters, such as lambda tau: 1 / tau.")
    places, names = model.places, [name for name, _ in getattr(model, "shapes", ())] or model.names
    given = inspect.signature(fn).parameters.values()
    wanted = [p.name for p in given if p.name in names or (p.default is p.empty and p.kind != p.VAR_KEYWORD)]
    if str(getattr(fn, "__module__", None)).startswith("jax."):  # such as jnp.sum(a), whose names are not ours
        return fn

    def argument(params: jax.Array, name: str) -> jax.Array:
        return params[places[name] if places[name].ndim else int(places[name])]

    if all(name in names for name in wanted):
        return lambda params: fn(**{name: argument(params, name) for name in wanted})
    misspelt = any(w.casefold() == name.casefold() and w != name for w in wanted for name in names)
    if len(wanted) == 1 and not misspelt and not any(p.kind == p.VAR_POSITIONAL for p in given):
        return lambda params: fn(model.unravel(params))
    misplaced = any(w in names and w != name for w, name in zip(wanted, names, strict=False))
    if len(wanted) not in (1, len(names)) or misplaced or misspelt:
        raise ValueError(f"fn takes {join(wanted)}, but the parameters are {join(list(names))}. Use those names.")
    return lambda params: fn(*(argument(params, name) for name in names))


@dataclass(frozen=True)
class CurveModel(Model):
    """With a snapshot of the function. That may not be whole, so each call checks it against the fitted trace."""

    f: Snapshot
    labels: tuple[Hashable, ...] | None  # of the columns that it reads
    trace: "_Trace | Witness | None" = field(compare=False)  # None if the function read traced values
    shapes: Shapes = ()
    tied: tuple[int, ...] = ()

    @classmethod
    def traced(
        cls, f: Any, parameters: Parameters, labels: Any, xdata: Any, has_gaps: bool, jac: Any = None
    ) -> tuple["CurveModel", Program]:
        """The model, and its values at `xdata` as a function of the free parameters."""
        names, free, start, box, values, _, shapes, ties, _ = parameters
        inputs = xdata, (values, free, has_gaps) if values is not None or has_gaps else None
        program = stage(call_model, start, f, *inputs)
        tied = tuple(sorted({int(i) for name, *_ in ties for i in places_of(shapes)[name].flat})) if ties else ()
        if host := guided_host(program, f, jac, box, free):
            snapshot = Snapshot(f, 2**22)
            host.restored = functools.partial(_function_of, snapshot)
            return cls(names, free, snapshot, labels, host.witness, shapes, tied, note=host.note), program
        # `stage` hands out the same constants for as long as it can prove that nothing has changed.
        known = _last_model(id(program.constants), id(getattr(f, "__code__", None)), labels)
        if known and known[0] is program.constants:
            return known[1], program
        size, trace = sum(constant.size for constant in program.constants), None
        if not any(isinstance(constant, jax.core.Tracer) for constant in program.constants):
            # The function was given the data itself only if it could not be traced by it.
            kept = jax.tree.map(_shape_of, inputs) if program.data else Snapshot(inputs, 2**62)
            trace = _Trace(_shape_of(start), kept, program.structure, list(map(frozen, program.constants)))
        # The trace holds the parts of arrays that the function uses, so a far larger array is mostly unused.
        model = cls(names, free, Snapshot(f, 2**16 + 4 * size), labels, trace, shapes, tied)
        if trace and size <= 2**16 and all(isinstance(constant, jax.Array) for constant in program.constants):
            known[:] = program.constants, model
        return model, program

    def convert(self, x: Any) -> Any:
        require_aligned(x=x)
        return map_predictors(as_floats, x, self.labels)

    def complete(self, params: jax.Array, *tracers: Any) -> jax.Array:
        if not self.tied:
            return params
        return jnp.concatenate(list(map(jnp.ravel, arranged(list(params), *self.function(tracers)[1:]))))

    def function(self, tracers: Sequence[Any] = ()) -> Any:
        """As it was fitted, in the form that `call_model` takes."""
        f = self.f.restored(tracers)
        if self.trace is not None and not tracers and not self.trace.matches(f[0] if self.note and self.shapes else f):
            raise RuntimeError(
                "The model no longer computes what was fitted: it reads something that has changed, and that a fit "
                "cannot keep, such as a DataFrame, a random generator or part of a huge array. Restore that, or let "
                "the model read a copy of it, and fit again."
            )
        return f

    def __call__(self, params: jax.Array, x: Any, *tracers: Any) -> jax.Array:
        values = call_model(params, self.function(tracers), x, None)
        is_constant = values.ndim == 0 and isinstance(x, np.ndarray | jax.Array) and x.ndim == 1
        return jnp.broadcast_to(values, x.shape) if is_constant else values


def guided_host(program: Program, f: Any, jac: Any, box: Any, free: tuple[int, ...]) -> HostFunction | None:
    """If the model runs on the host: that, told of its bounds and of any function for its Jacobian."""
    if host := program.host(f[0] if type(f) is tuple else f):
        host.guide(slice(1, None), jac, box, free)
    return host


def _function_of(snapshot: Snapshot) -> Any:
    return f[0] if type(f := snapshot.restored()) is tuple else f


@cache(256)
def _last_model(*key: Hashable) -> list[Any]:
    return []


def _shape_of(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray | jax.Array):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=getattr(leaf, "weak_type", False))


@dataclass
class _Trace:
    """What the function traced to when it was fitted."""

    start: jax.ShapeDtypeStruct
    inputs: Any
    structure: Structure | bytes  # or its digest, after pickling
    constants: list[Any]

    def matches(self, f: Callable[..., Any]) -> bool:
        inputs = self.inputs.restored() if isinstance(self.inputs, Snapshot) else self.inputs
        with jax.core.eval_context():
            program = stage(call_model, self.start, f, *inputs)
            if program.structure is not self.structure and _digest(program.structure) != _digest(self.structure):
                return False
            pairs = zip(program.constants, self.constants, strict=True)
            return all(now is then or same_values(_numbers(now), _numbers(then)) for now, then in pairs)

    def __reduce__(self) -> Any:
        return _Trace, (self.start, self.inputs, _digest(self.structure), self.constants)


def _numbers(array: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array)


def _digest(structure: Structure | bytes) -> bytes:
    """Equal for two traces of the same operations, even where those hold callbacks, or come from two processes."""
    if isinstance(structure, bytes):
        return structure
    graph = structure.graph
    nodes = [(node.name, node.inputs, node.params) for node in graph.nodes]
    text = repr((graph.shapes, graph.dtypes, graph.literals, graph.outputs, nodes))
    return hashlib.blake2b(re.sub(r"0x[0-9a-f]+", "", text).encode()).digest()
