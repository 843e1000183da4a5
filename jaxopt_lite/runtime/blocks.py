"""A program mapped over more rows than memory holds at once, on every core or local device."""

import math
import os
import queue
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.cpu import outermost_jit
from jaxopt_lite.compiler.platform import chosen_platform, on_cpu
from jaxopt_lite.compiler.program import Program
from jaxopt_lite.compiler.settings import cache, settings_key, with_these_settings
from jaxopt_lite.runtime.pacing import Paced, Series, call_numbers
from jaxopt_lite.runtime.vmap import block_size, map_slices

_MOST_RESULT_VALUES = 2**24  # in one call, which a history for each row soon fills
_FEW_ROWS = 8192
_IN_FLIGHT = 4  # blocks on an accelerator, so that it solves one while others are read, sent, fetched and stored

_series = cache(64)(Series)


def map_blocks(
    program: Program,
    count: int,
    read: Callable[[slice, Callable[[Any], Any]], list[Any]],
    write: Callable[[slice, list[jax.Array], np.ndarray], None],
    row_values: int,
    report: Callable[[], None],
    device: Any = None,
    is_rest: bool = False,
) -> None:
    """Run `program` on `count` rows, on one `device` or on all. `read(rows, pad)` gives its inputs for some, and
    `write` takes its outputs, with the padding, and a mask of the rows on which a shortcut has gone wrong.

    Each call holds a fixed number of groups of rows, and computes as many of them as fill a slice of time. On a CPU,
    rows go one by one if they are few and the job is new, since that compiles in half the time, or if they are the
    rest that a first pass has left. So they do if the host runs the function.
    """
    devices = [device] if device else jax.local_devices(backend=chosen_platform())
    workers = devices * (max(1, _cores() // len(devices)) if on_cpu() else _IN_FLIGHT)
    share = math.ceil(count / len(workers))
    is_on_host = program.structure.is_on_host
    is_serial = on_cpu() and (is_rest or not (_series(program.structure).add(next(call_numbers)) or count >= _FEW_ROWS))
    is_serial |= is_on_host
    rounded = 2**30 if is_serial else 2 ** math.ceil(math.log2(share))  # so that similar counts compile once
    result_values = max(1, sum(spec.size for spec in program.output))
    rounded = min(rounded, 2 ** (_MOST_RESULT_VALUES // result_values // 2).bit_length())
    capacity = min(rounded, block_size(row_values) * 32 if on_cpu() else block_size(2 * row_values))
    group = 1 if is_serial else min(capacity, block_size(row_values))
    capacity //= group
    mapper = _mapper(program.structure, program.shortcuts, group, capacity, settings_key())
    if is_on_host:  # the last function to use it may have been far quicker
        mapper.steps = 1
    programs = {each: jax.device_put(program, each) for each in devices if len(devices) > 1 or not on_cpu()}
    idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for device in workers:
        idle.put(device)

    @with_these_settings
    def work(start: int, stop: int) -> None:
        groups, device = math.ceil((stop - start) / group), idle.get()
        try:
            blocks = read(slice(start, stop), partial(_padded, used=groups * group, size=capacity * group))
            inputs = (programs[device], jax.device_put(blocks, device)) if programs else (program, blocks)
            is_wrong, (_, outputs) = mapper(groups, *inputs, np.int32(groups))
        finally:
            idle.put(device)
        write(slice(start, stop), outputs, is_wrong[: stop - start])

    start = 0
    if not mapper.has_run:  # the first call compiles: once, and in the thread that Ctrl-C reaches
        work(0, start := min(count, group))
        report()

    running: set[Future[None]] = set()
    with ThreadPoolExecutor(len(workers)) as pool:
        while start < count or running:
            while start < count and len(running) < len(workers):
                stop = min(count, start + min(mapper.steps, capacity, math.ceil(share / group)) * group)
                running.add(pool.submit(work, start, stop))
                start = stop
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            for future in finished:
                future.result()
            report()


def _cores() -> int:
    """Those that this process may run on, which a cluster's scheduler or `taskset` can make few."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _padded(rows: np.ndarray, used: int, size: int) -> np.ndarray:
    """Rows repeated to fill their last group, so that no solver meets invented data, and zeros after that."""
    if len(rows) == size:
        return rows
    block = np.zeros((size, *rows.shape[1:]), rows.dtype)
    block[:used] = rows if len(rows) == used else rows[np.arange(used) % len(rows)]
    return block


@cache(8)
def _mapper(structure: Any, shortcuts: Any, group: int, capacity: int, settings: Any) -> Paced:
    """The compiled map of all the programs that differ only in their data."""

    def run(program: Program, blocks: list[jax.Array], groups: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        def one(rows: list[jax.Array]) -> Any:
            return jax.tree.map(lambda result: result[None], program.attempt([row[0] for row in rows]))

        outputs, is_wrong = map_slices(one if group == 1 else jax.vmap(program.attempt), blocks, group, groups)
        return jnp.zeros(len(blocks[0]), bool) if is_wrong is None else is_wrong, outputs

    return Paced(outermost_jit(run))


@cache(8)
def sharded_map(structure: Any, mesh: Any, axes: tuple[Any, ...]) -> Callable[[Program, list[jax.Array]], Any]:
    """The map over leading axes that are sharded as `axes` says. Each device works on its own rows alone."""

    def on_device(program: Program, arrays: list[jax.Array]) -> list[jax.Array]:
        shape = arrays[0].shape[: len(axes)]
        outputs = jax.vmap(program)([array.reshape(math.prod(shape), *array.shape[len(axes) :]) for array in arrays])
        return [output.reshape(*shape, *output.shape[1:]) for output in outputs]

    rows = jax.P(*axes)
    return outermost_jit(jax.shard_map(on_device, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows, check_vma=False))
