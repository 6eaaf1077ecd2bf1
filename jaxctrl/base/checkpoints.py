"""A scan whose reverse pass keeps about sqrt(T) of its T steps in memory."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxctrl.base.kernels import apart
from jaxctrl.base.shortcuts import shortcut

Body = Callable[[Any, Any], tuple[Any, Any]]

# A scan of no more steps than this, whose carries hold no more numbers in all, is one segment.
# Beyond that, recomputing a step is quicker than storing it outside the cache.
_SHORT, _LIGHT = 1024, 2**22


def checkpointed_scan(body: Body, start: PyTree, rows: PyTree, steps: int) -> tuple[Any, Any]:
    """`lax.scan`. Only its derivative is split into segments, so a plain run pays nothing."""
    stored = steps * sum(map(jnp.size, jax.tree.leaves(start)))
    if steps <= 1 or (steps <= _SHORT and stored <= _LIGHT):
        return jax.lax.scan(body, start, rows, length=steps)
    body, row = jax.jit(body), jax.tree.map(lambda x: x[0], rows)  # so that it is traced once
    # As in `lax.scan`, a Python number in the carry takes the dtype that the body gives it.
    shapes = jax.eval_shape(body, start, row)[0]
    start = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), start, shapes)
    # A derivative rule sees only arguments, and the body may have captured what is differentiated.
    body = eqx.filter_closure_convert(body, start, row)
    return shortcut(_whole, _in_segments)(body, start, rows, steps)


def _whole(body: Body, start: PyTree, rows: PyTree, steps: int) -> tuple[Any, Any]:
    return jax.lax.scan(lambda carry, row: body(carry, row), start, rows, length=steps)


def _in_segments(body: Body, start: PyTree, rows: PyTree, steps: int) -> tuple[Any, Any]:
    length = _segment_length(steps)
    count, rest = divmod(steps, length)

    def scan(carry: PyTree, rows: PyTree, length: int = length) -> tuple[Any, Any]:
        return apart(lambda: jax.lax.scan(lambda *now: body(*now), carry, rows, length=length))

    whole = jax.tree.map(lambda x: x[: steps - rest].reshape(count, length, *x.shape[1:]), rows)
    carry, series = jax.lax.scan(jax.checkpoint(scan, prevent_cse=False), start, whole, count)
    series = jax.tree.map(lambda x: x.reshape(steps - rest, *x.shape[2:]), series)
    if rest == 0:
        return carry, series
    carry, tail = scan(carry, jax.tree.map(lambda x: x[-rest:], rows), rest)
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), series, tail)


def _segment_length(steps: int) -> int:
    """About sqrt(steps), and a divisor if one is near, since a remainder is compiled apart."""
    root = math.isqrt(steps)
    return next((length for length in range(root, root // 4, -1) if steps % length == 0), root)
