"""Many problems at once, and data spread over devices."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.compiler.passes.integers import watched
from jaxopt_lite.compiler.program import Program
from jaxopt_lite.compiler.settings import callers_modes, standard_modes
from jaxopt_lite.compiler.tracing import is_eager, stage_flat
from jaxopt_lite.display.progress import asks_to_stop, progress_bar, warn
from jaxopt_lite.inputs.arrays import as_array, is_key, require_integer_room, widened
from jaxopt_lite.inputs.labels import leading_axes, require_aligned
from jaxopt_lite.inputs.options import as_count
from jaxopt_lite.inputs.pytrees import as_rows, as_stacks
from jaxopt_lite.runtime.blocks import map_blocks, sharded_map
from jaxopt_lite.runtime.devices import is_sharded
from jaxopt_lite.runtime.handover import NO_HAND_OVER
from jaxopt_lite.runtime.rows import DeviceResults, HostResults, Index, blank, card_of, read_rows
from jaxopt_lite.status import Outcome, Status, has_failed, tally

_RESULT_BYTES = 2**33


class _Stopped(Exception):
    """The callback has asked to stop."""


@standard_modes
def batch(
    solve: Callable[..., Any],
    *arrays: Any,
    ndim: int = 1,
    where: Any = None,
    progress: bool = False,
    callback: Callable[[Any], Any] | None = None,
) -> Any:
    """Call `solve(*rows)` for each row of some arrays, like `jax.vmap`, in bounded memory and on every core.

    A row that cannot be solved gets a failed status and NaN errors, and one warning counts such rows.

    Args:
        solve: Solves one problem, and returns a `Fit`, a `Result` or any pytree of arrays.
        arrays: Arrays of any size, memory-mapped ones too, or pytrees of them. A list holds one item for each
            problem. If the arrays are sharded along their leading axes, each device solves its own rows.
        ndim: How many leading axes count problems: 2 for a stack of images with time last.
        where: A mask over those axes. Where it is false, floats are NaN, integers -1, and a result is `SKIPPED`.
        progress: Whether to show a progress bar. It needs tqdm.
        callback: Called after each block of rows with the results so far, as NumPy arrays that go on filling. Rows
            to come are NaN and `RUNNING`. A true return value stops the batch, and leaves them NaN and `STOPPED`.

    Returns:
        What `solve` returns, with the leading axes in front of each array. A `Fit` keeps their xarray or pandas
        labels, for `to_xarray` and `to_frame`.

    Examples:
        >>> import jaxopt_lite as jl
        >>> print(jl.batch(lambda c: jl.root(lambda x: x**2 - c, 1), [4, 9]).x)
        [2. 3.]
    """
    if not is_eager():
        raise ValueError(
            "batch manages memory from Python, so it cannot run under jit, vmap or grad. Use jax.vmap there."
        )
    ndim = as_count(ndim, "ndim", 1)
    require_aligned(ndim, arrays=arrays, where=where)
    given, arrays = (arrays, where), tuple(as_stacks(array, f"arrays[{index}]") for index, array in enumerate(arrays))
    shape = _leading_shape(jax.tree.leaves(arrays), ndim)
    labels, (leaves, tree) = leading_axes(shape, given), jax.tree.flatten(_keys_as_bits(arrays))
    for leaf in leaves:
        require_integer_room(leaf, "arrays")
    if where is not None and ((where := as_array(where, "where").copy()).shape != shape or where.dtype != bool):
        raise ValueError(f"where holds {where.dtype} in shape {where.shape}. Give booleans in shape {shape}.")

    rows = [jax.ShapeDtypeStruct(leaf.shape[ndim:], jax.dtypes.canonicalize_dtype(_dtype(leaf))) for leaf in leaves]
    program, output_tree = stage_flat(_call_solve, jax.tree.unflatten(tree, rows), solve)

    def present(outputs: list[Any], solved: Any, pending: Status = Status.RUNNING) -> Any:
        """`solved` masks the rows that have a result, and is None if all have."""

        def mark(node: Any) -> Any:
            if not _is_outcome(node):
                return node
            others = np.where(True if where is None else where, np.int32(pending), np.int32(Status.SKIPPED))
            axes = (..., *[None] * (node.status.ndim - ndim))
            return replace(node, status=jnp.where(solved[axes], node.status, others[axes]))

        results, wrapped = _bits_as_keys(jax.tree.unflatten(output_tree, outputs))
        if wrapped is not None and jnp.any(wrapped):
            raise ValueError(
                "solve computes an integer that is too large for its type, and wraps around. Convert the arrays to "
                "floats with .astype(float)."
            )
        results = results if solved is None else jax.tree.map(mark, results, is_leaf=_is_outcome)
        for node in jax.tree.leaves(results, _is_outcome):
            if hasattr(node, "_axes"):  # a `Fit`
                node._axes = labels
        return results

    count = math.prod(shape) if where is None else int(where.sum())
    observe = None if callback is None else lambda *so_far: asks_to_stop(callback, present(*so_far))
    if any(map(is_sharded, leaves)):
        with progress_bar(count, progress, "row") as bar:
            outputs, solved = jax.block_until_ready(_on_shards(program, leaves, ndim, where)), where
            bar(count)
        if observe:
            observe(outputs, solved)
    else:
        outputs, solved = _in_blocks(program, leaves, shape, where, progress, observe)
    results = present(outputs, solved, Status.STOPPED)
    outcomes = filter(_is_outcome, jax.tree.leaves(jax.tree.unflatten(output_tree, outputs), _is_outcome))
    _warn_of_failures(list(outcomes))
    return results


def shard(data: Any) -> Any:
    """Spread the rows of an array, or of a pytree of arrays, over all the devices of all processes.

    A solver that is given the result works on each device's rows there. Every process passes the same data, and reads
    only its own rows of a memory-mapped array.
    """
    data, count = as_rows(data), jax.device_count()
    if (rows := len(jax.tree.leaves(data)[0])) % count:
        raise ValueError(
            f"data has {rows:,} rows, which {count} devices cannot share equally. Drop {rows % count}, or add "
            f"{-rows % count} that count for nothing: with an infinite sigma in a fit, or a false `where` in a batch."
        )
    sharding = NamedSharding(Mesh(jax.devices(), "rows"), jax.P("rows"))
    # Copies, since a device may share the memory of the array that it is given.
    spread = jax.tree.map(
        lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, lambda i: leaf[i].copy()), _keys_as_bits(data)
    )
    return _bits_as_keys(spread)


@jax.tree_util.register_dataclass
@dataclass
class _Keys:
    """Typed random keys in a form that NumPy can hold."""

    bits: Any
    kind: Any = field(metadata=STATIC)


def _keys_as_bits(tree: Any) -> Any:
    return jax.tree.map(lambda a: _Keys(jax.random.key_data(a), jax.random.key_impl(a)) if is_key(a) else a, tree)


def _bits_as_keys(tree: Any) -> Any:
    return jax.tree.map(
        lambda a: jax.random.wrap_key_data(a.bits, impl=a.kind) if isinstance(a, _Keys) else a,
        tree,
        is_leaf=lambda node: isinstance(node, _Keys),
    )


def _is_outcome(node: Any) -> bool:
    return isinstance(node, Outcome)


def _call_solve(rows: tuple[Any, ...], solve: Callable[..., Any]) -> Any:
    # uint64 is widened where that is watched, since it may not fit.
    rows = jax.tree.map(lambda a: a if a.dtype == np.uint64 else widened(a), _bits_as_keys(rows))
    with callers_modes():
        return _keys_as_bits(watched(lambda rows: solve(*jax.tree.map(widened, rows)), rows))


def _leading_shape(leaves: list[Any], ndim: int) -> tuple[int, ...]:
    shapes = {leaf.shape[:ndim] for leaf in leaves}
    if len(shapes) != 1 or len(shape := shapes.pop()) < ndim:
        raise ValueError(
            f"The arrays have shapes {list(dict.fromkeys(leaf.shape for leaf in leaves))}, but must agree in their "
            f"first ndim={ndim} axes. Let solve close over whatever all problems share. Pad curves of different "
            'lengths with NaN, and fit them with nan_policy="omit".'
        )
    return shape


def _dtype(leaf: Any) -> Any:
    """Masked values become NaN."""
    dtype = as_array(np.asarray(leaf[:0]), "arrays").dtype if isinstance(leaf, np.ndarray) else leaf.dtype
    return np.dtype(float) if np.ma.is_masked(leaf) and dtype.kind in "biu" else dtype


def _in_blocks(
    program: Program,
    leaves: list[Any],
    shape: tuple[int, ...],
    where: Any,
    progress: bool,
    observe: Callable[..., Any] | None,
) -> tuple[list[Any], Any]:
    """The outputs, and a mask of the rows that were solved, or None if that must be all."""
    chosen = None if where is None else np.flatnonzero(np.asarray(where))
    count = math.prod(shape) if chosen is None else len(chosen)
    leaves = [leaf if isinstance(leaf, np.ndarray) or card_of(leaf) else np.asarray(leaf) for leaf in leaves]
    converters = [functools.partial(_converted, _dtype(leaf)) for leaf in leaves]
    device = card_of(max(leaves, key=lambda leaf: leaf.size))  # and not that of a few starts or keys
    if (size := math.prod(shape) * sum(spec.size * spec.dtype.itemsize for spec in program.output)) > _RESULT_BYTES:
        raise ValueError(
            f"The results of {math.prod(shape):,} problems would take {size / 2**30:.1f} GiB, and the limit is 8 GiB. "
            "Let solve return only what you need, such as fit.params and fit.stderr without the covariance or the "
            "history, or call batch on parts of the arrays."
        )
    solved, is_watched = np.zeros(math.prod(shape), bool), where is not None or observe is not None
    stays = device and program.output and observe is None  # a callback gets NumPy arrays
    results = DeviceResults(program.output, shape, device) if stays else HostResults(program.output, shape, is_watched)

    def run(program: Program, rows: Any, is_rest: bool = False) -> None:
        def read(part: slice, pad: Callable[[Any], Any]) -> list[Any]:
            index = part if rows is None else rows[part]
            return [read_rows(a, shape, index, convert, pad) for a, convert in zip(leaves, converters, strict=True)]

        def write(part: slice, found: list[jax.Array], is_wrong: np.ndarray) -> None:
            index: Index = part if rows is None else rows[part]
            kept: Index = slice(len(is_wrong))
            if is_wrong.any():
                index, kept = np.r_[index][~is_wrong], np.flatnonzero(~is_wrong)
            results.write(index, found, kept)
            solved[index] = True

        if size := count if rows is None else len(rows):
            values = max(1, sum(a.size for a in leaves) // solved.size)
            map_blocks(program, size, read, write, values, report, device, is_rest)

    def report() -> None:
        bar(np.count_nonzero(solved) if progress else 0)
        if observe and observe(results.so_far(), solved.reshape(shape).copy()):
            raise _Stopped

    with progress_bar(count, progress, "row") as bar, contextlib.suppress(_Stopped):
        # The careful form takes most of the time to compile, so it gets a second pass, over the rows that need it.
        run(program.taking(NO_HAND_OVER), chosen)
        run(program, np.flatnonzero(~solved) if chosen is None else chosen[~solved[chosen]], is_rest=True)
    return results.finish(device), solved.reshape(shape) if is_watched else None


def _converted(dtype: Any, rows: np.ndarray) -> np.ndarray:
    """Narrow integers stay so, and widen on the device."""
    return as_array(rows, "arrays").astype(dtype, copy=False)


def _on_shards(program: Program, leaves: list[Any], ndim: int, where: Any) -> list[jax.Array]:
    sharding = next(filter(is_sharded, leaves)).sharding
    outputs = sharded_map(program.structure, sharding.mesh, (*sharding.spec, *[None] * ndim)[:ndim])(program, leaves)
    if where is None:
        return outputs
    masks = [where.reshape(where.shape + (1,) * (output.ndim - ndim)) for output in outputs]
    return [
        jnp.where(mask, out, np.array(blank(out.dtype), out.dtype)) for mask, out in zip(masks, outputs, strict=True)
    ]


def _warn_of_failures(outcomes: list[Outcome]) -> None:
    """Rows that were not attempted are blank here, and count as no status."""
    counts = np.zeros(len(Status), int)
    for status in (outcome.status for outcome in outcomes):
        counts += np.asarray(_tally_on_devices(status) if is_sharded(status) else tally(status))
    failures = counts * has_failed(np.arange(len(Status)))
    if failures.any():
        commonest = Status(failures.argmax())
        warn(f"{failures.sum():,} of {counts.sum():,} problems failed; see .success. Most often: {commonest.message}")


_tally_on_devices = jax.jit(functools.partial(tally, xp=jnp))
