"""The random numbers of one step: what `jax.random` draws from `fold_in(key, t)` by default.

On a CPU, JAX runs its cipher's rounds as a loop, which takes longer than all the rest of a small
plant's step. Written out, they fuse into one operation.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32

from jaxctrl.base.batching import only_if
from jaxctrl.base.kernels import on_cpu
from jaxctrl.core.disturbance import Signal
from jaxctrl.core.system import Time

Words = tuple[UInt32[Array, "..."], UInt32[Array, "..."]]

# Of Threefry-2x32-20, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3".
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def uniform(key: PRNGKeyArray, t: Time, like: Signal) -> Signal:
    """Between -1 and 1."""
    return _kept(_uniform(key, t, like), t)


def normal(key: PRNGKeyArray, t: Time, like: Signal) -> Signal:
    inward = jnp.finfo(like.dtype).epsneg  # so that -1 gives no infinity
    return _kept(2**0.5 * jax.lax.erf_inv(_uniform(key, t, like) + inward), t)


@jax.jit
def _kept(draw: Signal, t: Time) -> Signal:
    """A CPU would draw again for each term that reads it, but for this loop that never runs.

    A barrier would do, but JAX 0.10 drops it too early.
    """
    return on_cpu(lambda x: only_if(t < 0, jnp.negative, x), lambda x: x, draw)


@jax.jit
def _uniform(key: PRNGKeyArray, t: Time, like: Signal) -> Signal:
    data, channels = jax.random.key_data(key), jnp.arange(len(like), dtype=jnp.uint32)
    zero = jnp.zeros((), jnp.uint32)
    folded = _threefry((data[0], data[1]), (zero, jnp.uint32(t)))
    high, low = _threefry(folded, (zero, channels))
    bits = high.astype(jnp.uint64) << 32 | low if like.dtype == jnp.float64 else high ^ low
    info = jnp.finfo(like.dtype)
    return (bits >> (info.bits - info.nmant)).astype(like.dtype) * (2 * info.eps) - 1


def _threefry(key: Words, counter: Words) -> Words:
    words = *key, key[0] ^ key[1] ^ _PARITY
    a, b = counter[0] + words[0], counter[1] + words[1]
    for turn in range(1, 6):
        for rotation in _ROTATIONS[1 - turn % 2]:
            a += b
            b = a ^ (b << rotation | b >> (32 - rotation))
        a, b = a + words[turn % 3], b + words[(turn + 1) % 3] + turn
    return a, b
