"""Parameters that may have a leading time axis."""

from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike


def at_step(array: Array, rank: int, t: ArrayLike) -> Array:
    """Step t's value of a parameter with `rank` axes of its own. The last value holds after it."""
    return array if array.ndim == rank else array[jnp.minimum(t, len(array) - 1)]


def scan_schedule(
    step: Callable[[Any, Any, Any], tuple[Any, Any]],
    start: Any,
    matrices: Any,
    rows: Any,
    steps: int,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Scan `step(carry, matrices, row)`, where each of the matrices may have a time axis."""
    varying, constant = eqx.partition(matrices, lambda matrix: matrix.ndim == 3)
    return jax.lax.scan(
        lambda carry, now: step(carry, eqx.combine(now[0], constant), now[1]),
        start,
        (jax.tree.map(lambda matrix: matrix[:steps], varying), rows),
        length=steps,
        reverse=reverse,
    )


def covered_steps(*parameters: tuple[Array | None, int]) -> int | None:
    """How many steps all these (array, rank) pairs cover; None if none varies in time."""
    return shortest(len(x) for x, rank in parameters if x is not None and x.ndim > rank)


def shortest(limits: Iterable[int | None]) -> int | None:
    """The least of some limits on the number of steps, where None is no limit."""
    return min((limit for limit in limits if limit is not None), default=None)
