"""Compile a program for a batch of consecutive runs."""

import contextlib
import functools
import re
import threading
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, Int

from jaxctrl.experiments.sweeps.program import Program

# Before JAX 0.12 a batched LAPACK call waits on the thread pool from inside it, so that as many
# such calls at once as there are cores wait for ever.
_BATCHED_LAPACK = re.compile(r'@lapack_.*num_batch_dims = "[1-9]')
_LAPACK_TURN = threading.Lock()


class Kernel(NamedTuple):
    """It takes a block's columns and one index, so the host does no work for each run."""

    compiled: Any
    shape: tuple[int, ...]
    bytes: int
    turn: contextlib.AbstractContextManager[Any]

    def __call__(self, columns: list[Array], start: int) -> list[np.ndarray]:
        """The results from run `start` on. Past the block's end, they start over."""
        first = np.array(np.unravel_index(start, self.shape), np.uint32)
        with self.turn:
            return jax.device_get(self.compiled(columns, first))


@functools.lru_cache(maxsize=256)
def kernel(
    program: Program, shape: tuple[int, ...], axes: tuple[int, ...], width: int, device: Any
) -> Kernel:
    """`width` runs of a block of this shape, whose columns lie along these axes."""

    def run(columns: list[Array], first: Int[Array, " axes"]) -> list[Array]:
        # Counting with a carry, as a flat index could outgrow 32 bits.
        carry, indices = jnp.arange(width, dtype=first.dtype), {}
        for axis in reversed(range(len(shape))):
            carry, indices[axis] = jnp.divmod(first[axis] + carry, np.uint32(shape[axis]))
        rows = [column[indices[axis]] for column, axis in zip(columns, axes, strict=True)]
        return jax.vmap(jaxpr_as_fun(program.jaxpr), axis_size=width)(*rows)

    first = jax.device_put(np.zeros(len(shape), np.uint32), device)
    array = functools.partial(jax.ShapeDtypeStruct, sharding=first.sharding)
    rows = zip(axes, program.jaxpr.in_avals, strict=True)
    columns = [array((shape[axis], *row.shape), row.dtype) for axis, row in rows]
    lowered = jax.jit(run, keep_unused=True).lower(columns, first)
    compiled = lowered.compile()
    memory: Any = compiled.memory_analysis()
    needed = memory.temp_size_in_bytes + memory.output_size_in_bytes
    may_hang = jax.__version_info__ < (0, 12) and _BATCHED_LAPACK.search(lowered.as_text())
    return Kernel(compiled, shape, needed, _LAPACK_TURN if may_hang else contextlib.nullcontext())
