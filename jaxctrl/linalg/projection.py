"""Projection onto a ball of the spectral norm."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.tracing import precise
from jaxctrl.linalg.dense import svd

Matrix = Float[Array, "m n"]


@jax.custom_jvp
def clip_singular_values(X: Matrix) -> Matrix:
    """The nearest matrix of spectral norm at most one.

    Unlike an SVD's, its derivative is finite at repeated singular values, as at zero.
    """
    U, values, Vt = svd(X)
    return jnp.where(values[0] <= 1, X, (U * jnp.minimum(values, 1)[None]) @ Vt)


@clip_singular_values.defjvp
@precise
def _(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[Matrix, Matrix]:
    (X,), (dX,) = primals, tangents
    # The result is h(X X') X with h(s^2) = 1 / max(s, 1). Daleckii and Krein's formula
    # differentiates h through its divided differences.
    U, values, _ = svd(jnp.pad(X, ((0, 0), (0, max(len(X) - X.shape[1], 0)))))
    clipped = jnp.maximum(values, 1)
    s, t, a, b = values[:, None], values[None], clipped[:, None], clipped[None]
    straddles = (s > 1) != (t > 1)
    share = jnp.where(straddles, (a**2 - b**2) / jnp.where(straddles, s**2 - t**2, 1), s > 1)
    differences = -share / (a * b * (a + b))
    dh = U @ (differences * (U.T @ (dX @ X.T + X @ dX.T) @ U)) @ U.T
    return clip_singular_values(X), dh @ X + (U / b) @ U.T @ dX
