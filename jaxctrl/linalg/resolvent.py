"""`C (s I - A)^-1 B` at many complex s."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Complex, Float

from jaxctrl.base.batching import when
from jaxctrl.base.tracing import precise
from jaxctrl.linalg.dense import Square, inverse, product, substitute, unpooled

Inputs = Float[Array, "n m"]
Outputs = Float[Array, "p n"]
Points = Complex[Array, " k"]
Responses = Complex[Array, "k p m"]

# Finding the modes costs about as much as this many solves.
_FEW_POINTS = 24
# Solves are made in batches of about this many matrix entries.
_BATCH_ENTRIES = 2**16


def resolvent_at(A: Square, B: Inputs, C: Outputs, point: Complex[Array, ""]) -> Array:
    """At one point, by elimination."""
    shifted = point * jnp.eye(len(A), dtype=A.dtype) - A
    return product(C, substitute(shifted, B.astype(shifted.dtype)))


@jax.custom_jvp
def resolvent(A: Square, B: Inputs, C: Outputs, points: Points) -> Responses:
    """A CPU sums over A's modes, and eliminates only where that would lose half the digits."""
    batch = max(1, _BATCH_ENTRIES // A.size)

    def solved() -> Responses:
        return jax.lax.map(lambda s: resolvent_at(A, B, C, s), points, batch_size=batch)

    def mended(row: tuple[Array, Array, Array]) -> Array:
        point, response, trusted = row
        return when(~trusted, lambda: resolvent_at(A, B, C, point), response)

    def summed() -> Responses:
        return jax.lax.map(mended, (points, *_by_modes(A, B, C, points)), batch_size=batch)

    if len(points) <= _FEW_POINTS:
        return solved()
    return jax.lax.platform_dependent(cpu=summed, default=solved)


@resolvent.defjvp
@precise
def _(primals: tuple, tangents: tuple) -> tuple[Responses, Responses]:
    (A, B, C, points), (dA, dB, dC, moves) = primals, tangents
    identity = jnp.eye(len(A), dtype=A.dtype)
    right, left = resolvent(A, B, identity, points), resolvent(A, identity, C, points)
    forcing = dB[None] + jnp.einsum("ij,kjm->kim", dA, right) - moves[:, None, None] * right
    change = jax.vmap(product)(left, forcing) + jnp.einsum("pi,kim->kpm", dC, right)
    return jnp.einsum("pi,kim->kpm", C, right), change


def _by_modes(
    A: Square, B: Inputs, C: Outputs, points: Points
) -> tuple[Responses, Bool[Array, " k"]]:
    """The sums, and whether each one's entries all keep half their digits."""
    poles, V = _modes(A)
    W = inverse(V)
    seen, driven, gaps = product(C, V), product(W, B), points[:, None] - poles[None]
    closeness = 1 / _square(gaps)
    responses = jnp.einsum("pi,ki,im->kpm", seen, gaps.conj() * closeness, driven)

    # The modes are those of a matrix a rounding away, which moves the response by about this.
    left = jnp.sqrt(closeness @ (_square(seen) * _square(W).sum(axis=1)[None]).T)
    right = jnp.sqrt(closeness @ _square(driven))
    reach = jnp.sqrt(jnp.sum(A**2, axis=1).max() + _square(points))
    doubt = jnp.finfo(A.dtype).eps ** 0.5 * (reach[:, None] * left)[:, :, None] * right[:, None]
    size = jnp.abs(responses.real) + jnp.abs(responses.imag)
    return responses, jnp.all(size - doubt >= 0, axis=(1, 2))


@unpooled
def _modes(A: Square) -> tuple[Any, ...]:
    return tuple(jnp.linalg.eig(A))


def _square(z: Complex[Array, "..."]) -> Float[Array, "..."]:
    return z.real**2 + z.imag**2
