"""The matrix exponential, by products alone."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxctrl.base.batching import when
from jaxctrl.base.errors import nan_unless
from jaxctrl.base.shortcuts import shortcut
from jaxctrl.linalg.dense import Square, diagonal, product

# Twenty terms of the series reach float64's rounding for a norm of up to 1.4.
_STRIDE, _TERMS, _REACH = 4, 20, 1.4
_MOST_SQUARINGS = 48


# The matrix `diag(ones) + rest`. A state that has barely moved keeps the digits of its change by
# having a one, and a state that has nearly died out keeps those of what is left by having none.
Split = tuple[Float[Array, " n"], Square]


def expm(A: Square) -> Square:
    """`exp(A)`, by scaling and squaring."""
    size = jnp.max(jnp.sum(jnp.abs(jax.lax.stop_gradient(A)), axis=0))
    count = jnp.maximum(jnp.frexp(size / _REACH)[1], 0)
    powers = [A * jnp.ldexp(jnp.ones((), A.dtype), -count)]
    while len(powers) < _STRIDE:
        powers.append(product(powers[-1], powers[0]))

    def terms(first: int) -> Square:
        own, *rest = (X * (1 / math.factorial(k)) for k, X in enumerate(powers, first + 1))
        return sum(rest, own)

    series = terms(_TERMS - _STRIDE)
    for first in reversed(range(0, _TERMS - _STRIDE, _STRIDE)):
        series = terms(first) + product(powers[-1], series)
    ones, rest = _squared((jnp.ones_like(size, shape=len(A)), series), count)
    return nan_unless(count <= _MOST_SQUARINGS, jnp.diag(ones) + rest)


def _square(split: Split) -> Split:
    ones, rest = split
    kept = (ones + diagonal(rest) > 0.5).astype(rest.dtype)
    rest += jnp.diag(ones - kept)
    return kept, (kept[:, None] + kept[None]) * rest + product(rest, rest)


def _squared_in_a_scan(split: Split, count: Int[Array, ""]) -> Split:
    """The form that has derivatives in reverse."""
    return jax.lax.fori_loop(
        0, _MOST_SQUARINGS, lambda k, X: when(k < count, lambda: _square(X), X), split
    )


def _squared_in_a_loop(split: Split, count: Int[Array, ""]) -> Split:
    return jax.lax.fori_loop(0, jnp.minimum(count, _MOST_SQUARINGS), lambda _, X: _square(X), split)


_squared = shortcut(_squared_in_a_loop, _squared_in_a_scan)
