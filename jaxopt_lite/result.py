"""What a solver returns."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.display.table import Summary
from jaxopt_lite.status import OnDemand, Outcome, Status, tally

_MOST_ROWS = 20


class History(NamedTuple):
    """The start, then the point after each iteration, along a new first axis.

    Under a JAX transformation there are always `maxiter + 1` rows, and those after the last iteration are NaN.
    """

    x: Any
    cost: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Result(Outcome):
    """The outcome of a solve, as a pytree of JAX arrays.

    Attributes:
        x: The solution, in the structure of `x0`. After a failure, the best point found.
        fun: What the function returns at `x`.
        cost: The scalar that was minimised: half the sum of squares for residuals, and with `l1`, `fun` plus the
            penalty.
        status: Why the solver stopped; compare it with `Status`.
        nit: Iterations, those whose step was refused included.
        nfev: Points at which the method evaluated the function and its derivative.
        history: The path taken, if `history=True`.
        multipliers: With constraints, one for each value, in their structure. The gradient of the cost plus each
            multiplier times the gradient of its constraint is zero. So it is positive at an upper limit, and raising a
            limit lowers the least cost at that rate.
        aux: With `has_aux=True`, the second thing that the function returns at `x`.
        state: From `minimize_stochastic` only: what `resume=` needs to go on.
    """

    x: Any
    fun: Any
    cost: jax.Array
    status: jax.Array
    nit: jax.Array
    nfev: jax.Array
    history: History | None = None
    state: Any = None
    _bounds: tuple[Any, Any] | None = None  # the lower and upper limits of the flattened `x`, for `uncertainty`
    _blame: Any = OnDemand(None)
    _note: str = field(metadata=STATIC, default="")  # on a function that JAX could not trace
    multipliers: Any = field(default=None, kw_only=True)
    aux: Any = field(default=None, kw_only=True)
    _is_penalised: bool = field(metadata=STATIC, default=False, kw_only=True)

    def _solved(self, x: Any) -> Any:
        """The parameters alone, of `x` or of its history."""
        return x

    def _describe(self, indices: list[int]) -> list[str]:
        is_conflict = self.status == Status.INFEASIBLE
        leaves, found = jax.tree.leaves_with_path(self.multipliers if is_conflict else self._solved(self.x)), []
        starts = np.cumsum([0, *(leaf.size for _, leaf in leaves)])
        for index in dict.fromkeys(indices):  # the parts of one parameter may each be at fault
            path, leaf = leaves[which := int(np.searchsorted(starts, index, "right")) - 1]
            place = tuple(map(int, np.unravel_index(index - starts[which], leaf.shape)))
            constraint = f"constraints{jax.tree_util.keystr(path)}{list(place) or ''}"
            found.append(constraint if is_conflict else f"{_name(path, place)} = {np.asarray(leaf)[place]:.8g}")
        return found

    def __repr__(self) -> str:
        return str(self._report()) if is_readable(self) else f"Result(x={self.x!r}, status={self.status!r})"

    def _repr_html_(self) -> str | None:
        return self._report()._repr_html_() if is_readable(self) else None

    def _report(self) -> Summary:
        x, notes = self._solved(self.x), self._note.splitlines()
        if self.status.ndim:
            return Summary.of(_ranges(x, np.asarray(self.success)), batch_notes(self.status, "solves") + notes)
        leaves = jax.tree.leaves(x)
        if sum(leaf.size for leaf in leaves) > _MOST_ROWS:
            table = _ranges(x, np.True_)
        else:
            values = (f"{value:.8g}" for leaf in leaves for value in np.asarray(leaf).flat)
            table = [["parameter", "value", ""], *([*row, ""] for row in zip(names_of(x), values, strict=True))]
        counts = f"iterations: {int(self.nit):,}", f"evaluations: {int(self.nfev):,}"
        status = Status(int(self.status))
        return Summary.of(
            table, [f"cost: {float(self.cost):.8g}", *counts, f"status: {status.name}", self.message, *notes]
        )


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, repr=False)
class ResultWithRiders(Result):
    """`x` has leaves that are no parameters. Those that are no arrays either count as structure, and so pass `jit`."""

    _riders: tuple[tuple[str, bool], ...] = field(kw_only=True)  # the path of each, and whether it is an array

    def _solved(self, x: Any) -> Any:
        return _at_paths(lambda _: None, {path for path, _ in self._riders}, x)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        paths = {path for path, is_array in self._riders if not is_array}
        values = _with_x(lambda x: _at_paths(_Static, paths, x), {f.name: getattr(self, f.name) for f in fields(self)})
        static = tuple((name, values.pop(name)) for name in ("_note", "_is_penalised", "_riders"))
        return [(jax.tree_util.GetAttrKey(name), value) for name, value in values.items()], (tuple(values), static)

    @classmethod
    def tree_unflatten(cls, structure: Any, children: Any) -> "ResultWithRiders":
        def shown(x: Any) -> Any:
            return jax.tree.map(lambda a: a.value if type(a) is _Static else a, x, is_leaf=lambda a: type(a) is _Static)

        names, static = structure
        return cls(**_with_x(shown, dict(zip(names, children, strict=True))), **dict(static))


@jax.tree_util.register_static
class _Static:
    def __init__(self, value: Any) -> None:
        self.value, self._key = value, (type(value), value if isinstance(value, Hashable) else id(value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _at_paths(change: Callable[[Any], Any], paths: set[str], x: Any) -> Any:
    return jax.tree.map_with_path(lambda path, leaf: change(leaf) if jax.tree_util.keystr(path) in paths else leaf, x)


def _with_x(change: Callable[[Any], Any], values: dict[str, Any]) -> dict[str, Any]:
    """The fields of a result, with `x` changed there and in its history."""
    if isinstance(history := values["history"], History):
        history = history._replace(x=change(history.x))
    return values | {"x": change(values["x"]), "history": history}


def is_readable(outcome: Any) -> bool:
    """Whether this process has the numbers. A pytree may also hold tracers, shapes, or what `tree.map` put there."""
    return (
        isinstance(outcome.status, jax.Array | np.ndarray | np.integer)
        and outcome.status.dtype.kind == "i"
        and all(
            isinstance(leaf, jax.Array | np.ndarray | np.generic)
            and not isinstance(leaf, jax.core.Tracer)
            and (getattr(leaf, "is_fully_addressable", True) or leaf.is_fully_replicated)  # type: ignore[union-attr]
            for leaf in jax.tree.leaves(outcome)
        )
    )


def names_of(x: Any) -> list[str]:
    """A name for each number of a pytree."""
    leaves = jax.tree.leaves_with_path(x)
    return [_name(path, index) for path, leaf in leaves for index in np.ndindex(leaf.shape)]


def _name(path: Any, index: tuple[int, ...]) -> str:
    return f"{_stem(path)}{list(index) or ''}"


def _stem(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "x"


def batch_notes(status: Any, noun: str) -> list[str]:
    """How many of a batch succeeded, and why the others did not."""
    counts = tally(status)
    good, tried = counts[: Status.COMPLETED + 1].sum(), counts.sum() - counts[Status.SKIPPED]
    failures = [f"{counts[code]:,}: {code.message}" for code in Status if code > Status.COMPLETED and counts[code]]
    return [f"{good:,} of {tried:,} {noun} succeeded.", *failures]


def _ranges(x: Any, good: Any) -> list[list[str]]:
    """A row for each array, over the elements of a batch that are `good`."""
    table, leaves = [["parameter", "shape", "lowest", "highest", ""]], jax.tree.leaves_with_path(x)
    for path, leaf in leaves[:_MOST_ROWS]:
        values = np.asarray(leaf)[good]
        values, stem = (np.abs(values), f"|{_stem(path)}|") if values.dtype.kind == "c" else (values, _stem(path))
        ends = [f"{values.min():.6g}", f"{values.max():.6g}"] if values.size else ["", ""]
        table.append([stem, str(leaf.shape), *ends, ""])
    return table + [[f"{len(leaves) - _MOST_ROWS:,} more", "", "", "", ""]] * (len(leaves) > _MOST_ROWS)
