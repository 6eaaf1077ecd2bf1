"""Run a function over a named grid."""

import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax

from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import InputError
from jaxctrl.experiments.storage.archive import as_path
from jaxctrl.experiments.sweeps import hosts
from jaxctrl.experiments.sweeps.blocks import Block, Failure, Function, blocks_of, describe
from jaxctrl.experiments.sweeps.chunks import Chunk, Outputs, Workers
from jaxctrl.experiments.sweeps.folder import Folder, identity
from jaxctrl.experiments.sweeps.grid import Axis, make_axis, read_grid
from jaxctrl.experiments.sweeps.results import Results, bytes_of, check_room

if TYPE_CHECKING:
    import xarray


def sweep(
    fn: Function,
    grid: Mapping[str, Any],
    *,
    folder: str | os.PathLike[str] | None = None,
    chunk_size: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool = True,
) -> "xarray.Dataset":
    """Run `fn` at every point of a grid, in compiled chunks, on all devices and processes.

    Numbers, arrays and keys are traced and batched, inside pytrees too. An axis that `fn` needs
    to know, such as a `memory`, is found by trying, and compiles once for each value.

    Args:
        fn: takes one value of each axis by name, and returns a dict of arrays.
        grid: each axis's values: a list, a range, an array's rows, or a dict that labels them.
        folder: where to keep each finished chunk. The same call resumes from there.
        chunk_size: how many runs a device takes at once; by default, what suits its memory.
        devices: by default, all of this process's.
        progress: whether to show a bar.

    Returns:
        A variable for each result, with a dimension for each axis. One more, `ok`, is False where
        a result is not finite or `fn` returned `"ok": False`. Every process gets the whole.

    Raises:
        InputError: the results would not fit in memory, or the folder holds a different sweep.
    """
    if not callable(fn):
        raise InputError(f"fn must be a function, but is a {type(fn).__name__}.")
    path = None if folder is None else as_path(folder, "folder")
    width = None if chunk_size is None else as_count(chunk_size, "chunk_size", least=1)
    workers = Workers(_read_devices(devices), width)
    axes, blocks, failures = _plan(fn, read_grid(grid))
    results = Results(axes, [block.program for block in blocks])
    for failure in failures:
        results.fail(failure.groups)

    store = None
    if path is not None or jax.process_count() > 1:
        known_by = identity(axes, blocks)
        hosts.check_agreed(known_by, "Give each the same function, data and grid.")
        store = None if path is None else Folder(path, axes, known_by)
    gaps = _resume(blocks, results, store)
    hosts.check_agreed(gaps, "Give them one folder, on a file system that they share.")

    _compute(blocks, gaps, workers, results, store, progress and jax.process_index() == 0)
    for array in results.arrays.values():
        hosts.pool(array)
    if store is not None:
        store.tidy()
    return results.dataset()


def _read_devices(devices: Any) -> list[Any]:
    local = jax.local_devices()
    devices = local if devices is None else devices
    if not isinstance(devices, Sequence) or not devices or not all(map(_is_local, devices)):
        raise InputError(f"devices must be a list of this process's devices, such as {local}.")
    return list(dict.fromkeys(devices))


def _is_local(device: Any) -> bool:
    return getattr(device, "process_index", None) == jax.process_index()


def _plan(fn: Function, grid: dict[str, Any]) -> tuple[list[Axis], list[Block], list[Failure]]:
    """Trace everything before anything runs, so that a mistake shows at once."""
    sizes = {name: len(values) for name, values in grid.items()}
    check_room(sizes, run_bytes=1)
    axes, blocks, failures = [make_axis(name, values) for name, values in grid.items()], [], []
    for block in blocks_of(fn, axes):
        if isinstance(block, Failure):
            failures.append(block)
        else:
            check_room(sizes, bytes_of(block.program.outputs))
            blocks.append(block)
    if not blocks:
        raise failures[0].cause
    if failures:
        groups, cause = failures[0]
        warnings.warn(f"Some runs failed, first at {describe(axes, groups)}: {cause}", stacklevel=3)
    return axes, blocks, failures


def _resume(blocks: list[Block], results: Results, store: Folder | None) -> list[list[range]]:
    """Fill in what is known already, and return the runs of each block that are not."""
    known: list[list[range]] = [[] for _ in blocks]
    for chunk, outputs in store.finished(blocks) if store else ():
        results.put(blocks[chunk.block], chunk.runs, outputs)
        known[chunk.block].append(chunk.runs)
    if any(done and block.program.is_opaque for block, done in zip(blocks, known, strict=True)):
        warnings.warn(
            "fn takes values from a Python callback, whose changes a folder cannot notice. If it "
            "has changed since these results were stored, delete the folder and run again.",
            stacklevel=3,
        )
    return [_gaps(done, block.size) for block, done in zip(blocks, known, strict=True)]


def _gaps(done: list[range], size: int) -> list[range]:
    gaps, reached = [], 0
    for runs in sorted([*done, range(size, size)], key=lambda runs: runs.start):
        gaps.append(range(reached, runs.start))
        reached = max(reached, runs.stop)
    return [gap for gap in gaps if gap]


def _compute(
    blocks: list[Block],
    gaps: list[list[range]],
    workers: Workers,
    results: Results,
    store: Folder | None,
    progress: bool,
) -> None:
    from tqdm import tqdm

    shares = {index: hosts.own_share(missing, index) for index, missing in enumerate(gaps)}
    shares = {index: own for index, own in shares.items() if own}
    total = sum(block.size for block in blocks)
    left = sum(len(gap) for missing in gaps for gap in missing)
    # Processes go at about the same pace, so the bar takes this one's runs to stand for all.
    weight = left / max(sum(len(runs) for own in shares.values() for runs in own), 1)
    bar = tqdm(total=total, initial=total - left, unit="run", disable=not progress, mininterval=0.5)
    counting, counted = threading.Lock(), 0

    def deliver(chunk: Chunk, outputs: Outputs) -> None:
        nonlocal counted
        if store is not None:
            store.write(chunk, outputs)
        results.put(blocks[chunk.block], chunk.runs, outputs)
        with counting:
            counted += len(chunk.runs)
            bar.update(total - left + round(weight * counted) - bar.n)

    with bar:
        workers.run(blocks, shares, deliver)
