"""The energy of an impulse response, even when it is a small difference of large ones."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.base.batching import in_any_run
from jaxctrl.base.numerics import RunningSum, inverse_root, ratio
from jaxctrl.linalg.accuracy import Error
from jaxctrl.linalg.balance import balanced
from jaxctrl.linalg.dense import Square, diagonal, product
from jaxctrl.linalg.lyapunov import checked_lyapunov

_BLOCK, _MOST_BLOCKS = 32, 2**12
# The Gramian gives only the tail and the derivatives, so its error may be this many times larger.
_LEEWAY = 32


def response_norm(A: Square, B: Array, C: Array, D: Array) -> tuple[Float[Array, ""], Error]:
    """The root of `|D|^2 + sum_k |C A^k B|^2`, and its relative error. NaN unless A is stable.

    A Gramian gives the whole sum at once, but to half the digits where its terms cancel. The first
    terms are therefore added one by one, until the Gramian can be trusted with the rest.
    """
    # Squares would leave float32's range long before the result does.
    A, B, C = balanced(A, B, C)
    push, sight = (jax.lax.stop_gradient(jnp.abs(M).max(initial=0)) for M in (B, C))
    push, sight = jnp.where(push > 0, push, 1), jnp.where(sight > 0, sight, 1)
    B, C = B / push, C / sight
    W, error, bound = checked_lyapunov(A, product(C.T, C))
    quick = _form(W, B)
    A, B, C, W, bound = jax.lax.stop_gradient((A, B, C, W, bound))
    eps = jnp.finfo(A.dtype).eps
    floor = eps * jnp.sum(diagonal(W)[:, None] * B**2)

    def doubt(head: RunningSum, x: Array) -> Error:
        return ratio(_form(bound, x), head.total + jnp.abs(_form(W, x)) + floor)

    def unfinished(carry: tuple) -> Bool[Array, ""]:
        return (carry[0] < _MOST_BLOCKS) & in_any_run(carry[-1] > eps**0.6)

    def add_block(carry: tuple) -> tuple:
        blocks, head, x, _ = carry
        x, outputs = observed_response(A, x, C, _BLOCK)
        head = head.add(jnp.sum(outputs**2))
        return blocks + 1, head, x, doubt(head, x)

    none = RunningSum.zeros((), A.dtype)
    start = jnp.int32(0), none, B, doubt(none, B)
    _, head, x, left = jax.lax.while_loop(unfinished, add_block, start)
    energy = head.total + jnp.maximum(_form(W, x), 0) + (quick - jax.lax.stop_gradient(quick))
    later = energy * inverse_root(energy) * push * sight
    return norm(jnp.append(D, later)), jnp.maximum(left, error / _LEEWAY)


def observed_response(
    A: Square, B: Array, C: Array, steps: int
) -> tuple[Array, Float[Array, "steps p m"]]:
    """`A^steps B`, and `C B, C A B, ...` on the way there."""
    both, n = jnp.vstack([A, C]), len(A)

    def step(x: Array, _: None) -> tuple[Array, Array]:
        moved = product(both, x)
        return moved[:n], moved[n:]

    return jax.lax.scan(step, B, length=steps)


def norm(array: Array) -> Float[Array, ""]:
    """The root of the sum of squares, in any units, with a finite gradient at zero."""
    unit = jax.lax.stop_gradient(jnp.abs(array).max(initial=0))
    energy = jnp.sum((array / jnp.where(unit > 0, unit, 1)) ** 2)
    return unit * energy * inverse_root(energy)


def _form(W: Square, x: Array) -> Float[Array, ""]:
    return jnp.sum(product(W, x) * x)
