"""Share a sweep between the processes of `jax.distributed`. Alone, a process has it all."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxctrl.base.errors import InputError
from jaxctrl.experiments.sweeps.program import digest

_MESSAGE_BYTES = 2**26


def check_agreed(value: Any, remedy: str) -> None:
    """Wait for every process, and refuse to go on unless all hold the same value."""
    if jax.process_count() == 1:
        return
    own = np.frombuffer(digest(value).encode(), np.uint8)
    if (multihost_utils.process_allgather(own) != own).any():
        raise InputError(f"The processes disagree about the sweep. {remedy}")


def own_share(gaps: list[range], turn: int) -> list[range]:
    """This process's part of each range of runs. `turn` passes the odd runs round."""
    count, shares = jax.process_count(), []
    for number, gap in enumerate(gaps, start=turn):
        part = (jax.process_index() + number) % count
        shares.append(gap[len(gap) * part // count : len(gap) * (part + 1) // count])
    return [share for share in shares if share]


def pool(array: np.ndarray) -> None:
    """Fill in what other processes computed, where this one's bits are still zero."""
    if jax.process_count() == 1:
        return
    bits, length = array.reshape(-1).view(np.uint8), _MESSAGE_BYTES // jax.process_count()
    for start in range(0, len(bits), length):
        piece = bits[start : start + length]
        piece[:] = np.bitwise_or.reduce(multihost_utils.process_allgather(piece))
