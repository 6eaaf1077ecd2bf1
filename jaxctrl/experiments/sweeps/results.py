"""The arrays that a sweep fills in, and the Dataset that they become."""

import functools
import math
import os
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jaxctrl.base.errors import InputError
from jaxctrl.experiments.sweeps.blocks import Block, Groups
from jaxctrl.experiments.sweeps.chunks import Outputs
from jaxctrl.experiments.sweeps.grid import Axis
from jaxctrl.experiments.sweeps.program import Program

if TYPE_CHECKING:
    import xarray

_MEMORY_SHARE = 0.75
_ROOT = Path("/")
_AXIS_BYTES = 32  # for each value: its label, its position and its copies


def check_room(sizes: dict[str, int], run_bytes: int) -> None:
    """Refuse a grid whose results this machine cannot hold."""
    if not hasattr(os, "sysconf"):  # on Windows the allocation itself fails at once
        return
    memory = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_group_limits(_ROOT)])
    runs = math.prod(sizes.values())
    needed = runs * run_bytes + _AXIS_BYTES * sum(sizes.values())
    if needed > _MEMORY_SHARE * memory:
        axes = " x ".join(f"{size:,} {name}" for name, size in sizes.items())
        raise InputError(
            f"The grid has {runs:,} runs ({axes}), whose results need at least "
            f"{needed / 1e9:,.1f} GB, but this process may use {memory / 1e9:.1f} GB. Return "
            "less from each run, average inside the function, or split the grid."
        )


@functools.cache
def _group_limits(root: Path) -> list[int]:
    """The bytes that a container or a job allows, in either version of Linux's control groups."""
    listing, mount, files = root / "proc/self/cgroup", root / "sys/fs/cgroup", []
    for line in listing.read_text().splitlines() if os.path.exists(listing) else ():
        _, kind, path = line.split(":", 2)
        if kind in ("", "memory"):
            group, name = PurePosixPath(path[1:]), "memory.limit_in_bytes" if kind else "memory.max"
            files += [mount / kind / folder / name for folder in (group, *group.parents)]
    limits = (file.read_text().strip() for file in files if os.access(file, os.R_OK))
    return [int(limit) for limit in limits if limit.isdigit()]


def bytes_of(outputs: dict[str, Any]) -> int:
    return sum(math.prod(output.shape) * output.dtype.itemsize for output in outputs.values())


class Results:
    """A row for each run of the grid. Rows that have not been put are all zero bits."""

    def __init__(self, axes: list[Axis], programs: list[Program]):
        self._axes, self._shape = axes, tuple(len(axis.labels) for axis in axes)
        names = programs[0].outputs.keys()
        if others := [p.outputs.keys() for p in programs if p.outputs.keys() != names]:
            raise InputError(
                f"fn must return the same names for every run, but gave {list(names)} and "
                f"{list(others[0])}. Return NaN where a result does not apply."
            )
        rows = {name: _common_row(name, [p.outputs[name] for p in programs]) for name in names}
        sizes = {axis.name: len(axis.labels) for axis in axes}
        if clashes := sorted(sizes.keys() & names):
            raise InputError(f"{clashes[0]!r} names both an axis and a result. Rename one of them.")
        check_room(sizes, bytes_of(rows))
        runs = math.prod(self._shape)
        self.arrays = {name: np.zeros((runs, *x.shape), x.dtype) for name, x in rows.items()}

    def put(self, block: Block, runs: range, outputs: Outputs) -> None:
        rows = self._rows(block, runs)
        for name, array in self.arrays.items():
            given = outputs[name]
            if given.shape[1:] != array.shape[1:]:
                array[rows] = np.nan
            array[rows, *map(slice, given.shape[1:])] = given

    def fail(self, groups: Groups) -> None:
        places = np.ix_(*(group.positions for group in groups))
        for array in self.arrays.values():
            if jnp.issubdtype(array.dtype, jnp.inexact):
                array[np.ravel_multi_index(places, self._shape)] = np.nan

    def _rows(self, block: Block, runs: range) -> Any:
        if block.shape == self._shape:
            return slice(runs.start, runs.stop)
        indices = np.unravel_index(np.arange(runs.start, runs.stop), block.shape)
        places = [group.positions[i] for group, i in zip(block.groups, indices, strict=True)]
        return np.ravel_multi_index(places, self._shape)

    def dataset(self) -> "xarray.Dataset":
        import xarray

        variables = {}
        for name, array in self.arrays.items():
            own = [f"{name}_dim_{index}" for index in range(array.ndim - 1)]
            dims = [axis.name for axis in self._axes] + own
            variables[name] = dims, array.reshape(self._shape + array.shape[1:])
        return xarray.Dataset(variables, {axis.name: axis.labels for axis in self._axes})


def _common_row(name: str, outputs: list[Any]) -> np.ndarray:
    """A stand-in with room for each of the outputs, and for NaN if their sizes differ."""
    shapes, dtypes = {x.shape for x in outputs}, {x.dtype for x in outputs}
    if len(set(map(len, shapes))) > 1:
        raise InputError(f"The result {name!r} has shapes {sorted(shapes)}, of different ranks.")
    dtype = np.result_type(*dtypes)
    if len(shapes) > 1 and not jnp.issubdtype(dtype, jnp.inexact):
        dtype = np.float64
    return np.broadcast_to(np.zeros((), dtype), tuple(map(max, zip(*shapes, strict=True))))
