"""Use every core. XLA runs a loop over small arrays on one, so calls go out from threads."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")


def cores() -> int:
    """How many cores this process may run on."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def in_threads(work: Callable[[Item], Result], items: Iterable[Item], count: int) -> list[Result]:
    """`work` of each item. After an error or an interrupt, only what has begun is finished."""
    double = jax.dtypes.canonicalize_dtype(float) == np.float64
    partitionable = jax.threefry_partitionable.value

    def finish(item: Item) -> Result:
        # A thread does not inherit these.
        with jax.enable_x64(double), jax.threefry_partitionable(partitionable):
            return jax.block_until_ready(work(item))

    pool = ThreadPoolExecutor(count)
    try:
        return list(pool.map(finish, items))
    finally:
        pool.shutdown(cancel_futures=True)
