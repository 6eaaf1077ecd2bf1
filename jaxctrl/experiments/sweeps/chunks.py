"""Run blocks in chunks that suit the devices.

Each chunk runs whole on one device. Sharding one would make the devices wait for each other at
every step, as loops and branches under `vmap` look at the whole batch.
"""

import functools
import queue
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxctrl.base.threads import cores, in_threads
from jaxctrl.experiments.storage.archive import is_key
from jaxctrl.experiments.sweeps.blocks import Block
from jaxctrl.experiments.sweeps.grid import Column
from jaxctrl.experiments.sweeps.kernel import kernel
from jaxctrl.experiments.sweeps.ranges import traced_dtype

Outputs = dict[str, np.ndarray]
_Calls = dict[Any, Callable[[int], list[np.ndarray]]]  # for each device, a chunk from its start

_ARRAYS_AT_ONCE = 4  # a first guess at a run's memory, in units of its largest array
_CPU_CACHE_BYTES, _CPU_LEAST_WIDTH, _CPU_CHUNK_BYTES = 2**21, 256, 2**28
_MANY_ROUNDS = 16  # then padding costs less than an odd width, which vectorises badly
_ACCELERATOR_WIDTH, _ACCELERATOR_SHARE = 2**20, 0.6
_CHUNKS_PER_ACCELERATOR = 2  # one computes while the other's results are copied and stored


class Chunk(NamedTuple):
    """Consecutive runs of one block."""

    block: int
    runs: range


class Workers:
    """The threads that feed the devices."""

    def __init__(self, devices: Sequence[Any], chunk_size: int | None):
        self._devices, self._chunk_size = devices, chunk_size
        self._on_cpu = devices[0].platform == "cpu"
        self._lanes = max(len(devices), cores()) if self._on_cpu else len(devices)
        self._threads = self._lanes * (1 if self._on_cpu else _CHUNKS_PER_ACCELERATOR)
        self._placed: dict[tuple[int, Any], Array] = {}

    def run(
        self,
        blocks: list[Block],
        wanted: Mapping[int, list[range]],
        deliver: Callable[[Chunk, Outputs], None],
    ) -> None:
        """Compute the wanted runs of each block. A block compiles while the one before it runs."""
        idle, budget = queue.SimpleQueue(), self._budget()
        for thread in range(self._threads):
            idle.put(self._devices[thread % len(self._devices)])

        def tasks() -> Iterator[tuple[Chunk, _Calls]]:
            for index, gaps in wanted.items():
                width, calls = self._prepare(blocks[index], sum(map(len, gaps)), budget)
                for gap in gaps:
                    for start in range(0, len(gap), width):
                        yield Chunk(index, gap[start : start + width]), calls

        def work(task: tuple[Chunk, _Calls]) -> None:
            (chunk, calls), device = task, idle.get()
            try:
                arrays = calls[device](chunk.runs.start)
            finally:
                idle.put(device)
            named = zip(blocks[chunk.block].program.outputs, arrays, strict=True)
            deliver(chunk, {name: array[: len(chunk.runs)] for name, array in named})

        in_threads(work, tasks(), self._threads)

    def _prepare(self, block: Block, runs: int, budget: int) -> tuple[int, _Calls]:
        """Compile for a guess at the best width, and again if its true memory is far from that."""
        axes = tuple(axis for axis, group in enumerate(block.groups) for _ in group.columns)
        run_bytes = _ARRAYS_AT_ONCE * block.program.largest_array
        # An accelerator is best as full as can be, and a CPU with a chunk that fits its cache.
        cached = max(_power_of_two(_CPU_CACHE_BYTES // run_bytes), _CPU_LEAST_WIDTH)
        widest = cached if self._on_cpu else _ACCELERATOR_WIDTH
        width = self._evened(runs, min(widest, budget // run_bytes))
        width = min(self._chunk_size or width, runs)
        while True:
            build = functools.partial(kernel, block.program, block.shape, axes, width)
            kernels = in_threads(build, self._devices, cores())
            affordable = width * budget // kernels[0].bytes
            if affordable < width:
                widest = min(affordable, width // 2)
            better = self._evened(runs, min(widest, affordable))
            if self._chunk_size or width <= better < 2 * width:
                break
            width = better
        return width, {
            device: functools.partial(each, [self._place(x, device) for x in block.columns])
            for device, each in zip(self._devices, kernels, strict=True)
        }

    def _place(self, column: Column, device: Any) -> Array:
        """A column on a device, where all blocks share it."""
        rows, place = column.rows, (id(column), device)
        if place not in self._placed:
            rows = rows if is_key(rows) else rows.astype(traced_dtype(column), copy=False)
            self._placed[place] = jax.device_put(rows, device)
        return self._placed[place]

    def _budget(self) -> int:
        """The bytes that one chunk may take. It is a power of two, so that widths recur."""
        reports = [device.memory_stats() or {} for device in self._devices]
        free = [r["bytes_limit"] - r["bytes_in_use"] for r in reports if r.get("bytes_limit")]
        if self._on_cpu or not free:
            return _CPU_CHUNK_BYTES
        return _power_of_two(int(_ACCELERATOR_SHARE * min(free) / _CHUNKS_PER_ACCELERATOR))

    def _evened(self, runs: int, widest: int) -> int:
        """A width that wastes little on padding, and lets all lanes finish together."""
        widest = max(widest, 1)
        rounds = -(-runs // (widest * self._lanes))
        return widest if rounds > _MANY_ROUNDS else -(-runs // (rounds * self._lanes))


def _power_of_two(most: int) -> int:
    return 2 ** most.bit_length() // 2
