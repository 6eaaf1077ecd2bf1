"""Arithmetic that stays accurate, differentiable and quick inside a long scan."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float


class RunningSum(NamedTuple):
    """A compensated (Kahan) sum, whose error does not grow with the number of terms."""

    total: Array
    lost: Array

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: jnp.dtype) -> "RunningSum":
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def scaled(self, factor: Array | float) -> "RunningSum":
        return RunningSum(factor * self.total, factor * self.lost)

    def add(self, term: Array) -> "RunningSum":
        term = term + self.lost
        total = self.total + term
        return RunningSum(total, term - (total - self.total))


def ratio(numerator: ArrayLike, denominator: Array, otherwise: ArrayLike = 0) -> Array:
    """The quotient where the denominator is positive, with a finite gradient elsewhere."""
    undefined = denominator <= 0
    safe = jnp.where(undefined, 1, denominator)
    dtype = jnp.result_type(float, numerator, safe)
    return jnp.where(
        undefined, otherwise, _divide(jnp.asarray(numerator, dtype), safe.astype(dtype))
    )


@jax.custom_jvp
def _divide(numerator: Array, denominator: Array) -> Array:
    return numerator / denominator


@_divide.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # JAX's own rule squares the denominator, which halves the range of scales that it can take.
    quotient = _divide(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]


def inverse_root(square: Array) -> Array:
    """`1 / sqrt(square)`, or zero where `square` is zero, with a finite gradient there."""
    undefined = square <= 0
    return jnp.where(undefined, 0, 1 / jnp.sqrt(jnp.where(undefined, 1, square)))


def peak(values: Array, axis: int | None = None) -> Array:
    """A unit in which powers of the values stay within range."""
    sizes = jnp.abs(jax.lax.stop_gradient(values))
    largest = jnp.where(sizes > 0, sizes, 0).max(axis, keepdims=axis is not None)
    return jnp.where(largest > 0, largest, 1)


def normalised(values: Array, axis: int | None = None) -> Array:
    """Scaled to length one, however large or small. Zero stays zero."""
    scaled = values / peak(values, axis)
    return scaled * inverse_root(jnp.sum(scaled**2, axis, keepdims=True))


def symmetric(matrix: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    """The symmetric part."""
    return (matrix + matrix.mT) / 2


def times(matrix: Float[Array, "r c"], vector: Float[Array, " c"]) -> Float[Array, " r"]:
    """`matrix @ vector`. A tiny one is spelled out, so that it fuses with its neighbours."""
    if not 0 < matrix.size <= 16:
        return matrix @ vector
    first, *rest = (matrix[:, k] * vector[k] for k in range(len(vector)))
    return sum(rest, first)


def inner(left: Float[Array, " c"], right: Float[Array, " c"]) -> Float[Array, ""]:
    """`left @ right`, spelled out as in `times`."""
    terms = left * right
    if 0 < len(terms) <= 8:
        return sum(terms[1:], terms[0])
    # Over a batch, a CPU takes ten times as long to reduce short rows as to multiply them.
    return jnp.dot(terms, np.ones(len(terms), terms.dtype), precision="highest")


def add_up(terms: Float[Array, "d *batch"]) -> Float[Array, "*batch"]:
    """The sum along the first axis."""
    info = jnp.finfo(terms.dtype)

    # The rounding changes nothing, but XLA would hand a plain reduction to a library that is ten
    # times slower on short rows.
    def rounded(x: Array, y: Array) -> Array:
        return jax.lax.reduce_precision(x + y, info.nexp, info.nmant)

    return jax.lax.reduce(terms, np.zeros((), terms.dtype), rounded, (0,))


def squared(vector: Float[Array, " c"], weights: Float[Array, "c c"]) -> Float[Array, ""]:
    """`vector' weights vector`."""
    return inner(vector, times(weights, vector))
