"""The matrix exponential, by products alone."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxctrl.base.errors import nan_unless
from jaxctrl.base.tracing import differentiable, when
from jaxctrl.linalg.dense import Square, product

# Twenty terms of the series reach float64's rounding for a norm of up to 1.4.
_STRIDE, _TERMS, _REACH = 4, 20, 1.4
_MOST_SQUARINGS = 48


def expm1(A: Square) -> Square:
    """`exp(A) - I`, by scaling and squaring. Without the identity, slow modes keep their digits."""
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
    return nan_unless(count <= _MOST_SQUARINGS, _squared(series, count))


def _square(E: Square) -> Square:
    return 2 * E + product(E, E)


def _squared_in_a_scan(E: Square, count: Int[Array, ""]) -> Square:
    """The form that has derivatives in reverse."""
    return jax.lax.fori_loop(
        0, _MOST_SQUARINGS, lambda k, E: when(k < count, lambda: _square(E), E), E
    )


def _squared_in_a_loop(E: Square, count: Int[Array, ""]) -> Square:
    return jax.lax.fori_loop(0, jnp.minimum(count, _MOST_SQUARINGS), lambda _, E: _square(E), E)


_squared = differentiable(lambda _: _squared_in_a_loop, _squared_in_a_scan)
