"""Preferences and items as unit vectors."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxctrl.base.checks import Shape, read_array
from jaxctrl.base.errors import InputError, is_traced, is_violated, nan_unless
from jaxctrl.base.numerics import add_up, inverse_root
from jaxctrl.base.tracing import compiled, settled

Direction = Float[Array, " d"]
Catalogue = Float[Array, "items d"]

_FUSED_SIZE = 8  # up to here, a sum that fuses with its neighbours beats a library's product


@jax.custom_jvp
@jax.jit
def inner(a: Direction, b: Direction) -> Float[Array, ""]:
    """The inner product. A population runs up to four times as fast on it as on `numerics`'s."""
    if len(a) > _FUSED_SIZE:
        return jnp.dot(a, b, precision="highest")
    return add_up(a * b)


inner.defjvps(lambda da, _, a, b: (da * b).sum(), lambda db, _, a, b: (a * db).sum())


def unit(vector: Direction) -> Direction:
    """A vector of moderate length, scaled to length one. NaN if it is zero."""
    return vector * jax.lax.rsqrt(inner(vector, vector))


def direction(vector: Direction) -> Direction:
    """`unit` for any length. It scales first, so that the squares neither overflow nor vanish."""
    sizes = jnp.abs(jax.lax.stop_gradient(vector))
    largest = sizes.max() if len(sizes) > _FUSED_SIZE else functools.reduce(jnp.maximum, sizes)
    return unit(vector / largest)


def squared_distance(a: Direction, b: Direction) -> Float[Array, ""]:
    return inner(a - b, a - b)


def angle(a: Direction, b: Direction) -> Float[Array, ""]:
    """The angle between unit vectors. Unlike an arc cosine, it keeps its digits near 0 and pi."""
    near, far = squared_distance(a, b), squared_distance(a, -b)
    less = jnp.where(near < far, near, far)
    acute = 2 * _arcsine(less / (near + far))
    return jnp.where(near < far, acute, jnp.pi - acute)


def _arcsine(square: Float[Array, ""]) -> Float[Array, ""]:
    """The angle whose sine has this square, at most a half. JAX 0.10 does not vectorise its own."""
    terms = range(jnp.finfo(square.dtype).nmant - 4)  # each gains at least a bit
    series = [math.comb(2 * k, k) / 4**k / (2 * k + 1) for k in reversed(terms)]
    return square * inverse_root(square) * functools.reduce(lambda x, c: x * square + c, series)


@settled
def as_directions(value: Any, name: str, *shapes: Shape) -> Float[Array, "*batch d"]:
    """Convert to unit vectors along the last axis."""
    vectors = read_array(value, name, *shapes, allow="both")
    if vectors.ndim == 0 or vectors.size == 0 or vectors.shape[-1] < 2:
        raise InputError(
            f"{name} has shape {vectors.shape}, but needs at least one vector, with two or more "
            "entries along the last axis."
        )
    directions, finite = _normalise(vectors)
    if is_violated(finite):
        read_array(value, name)  # which refuses what is not finite
        zero = np.isnan(np.asarray(directions)[..., 0])
        place = f" at index {np.argwhere(zero)[0].tolist()}" if zero.ndim else ""
        raise InputError(
            f"{name} has a zero vector{place}, which has no direction. Pass one that is not zero."
        )
    return directions


@compiled
def _normalise(vectors: Float[Array, "*batch d"]) -> tuple[Array, Bool[Array, ""]]:
    directions = jnp.vectorize(direction, signature="(d)->(d)")(vectors)
    return directions, jnp.isfinite(directions[..., 0].sum())


def as_catalogue(value: Any, width: int | str = "d") -> Catalogue:
    """Convert embeddings, one item a row, to unit vectors. One bad item spoils them all."""
    catalogue = as_directions(value, "catalogue", ("items", width))
    return nan_unless(jnp.isfinite(catalogue).all(), catalogue) if is_traced(value) else catalogue
