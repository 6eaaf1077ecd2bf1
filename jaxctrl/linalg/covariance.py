"""Square roots of covariances, which may be singular."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.base.errors import nan_unless
from jaxctrl.base.numerics import inverse_root
from jaxctrl.linalg.dense import Square, cholesky, diagonal, unpooled

# The most negative eigenvalue of a correlation matrix that is put down to rounding.
_ROUNDING = 1e-4


@functools.partial(jnp.vectorize, signature="(n,n)->(n,n)")
def covariance_root(covariance: Square) -> Square:
    """A triangular L with `L L' = covariance` to rounding. NaN unless it is semidefinite."""
    correlation, deviations, consistent = _correlation(covariance)
    identity = jnp.eye(len(covariance), dtype=covariance.dtype)
    fixed = jax.lax.stop_gradient(correlation)

    def too_little(jitter: Array) -> Bool[Array, ""]:
        return (jitter < _ROUNDING) & ~jnp.isfinite(cholesky(fixed + jitter * identity)[0]).all()

    eps = jnp.finfo(fixed.dtype).eps
    jitter = jax.lax.while_loop(
        too_little, lambda jitter: jnp.maximum(8 * jitter, 2 * eps), jnp.zeros((), fixed.dtype)
    )
    root = deviations[:, None] * cholesky(correlation + jitter * identity)[0]
    return nan_unless(consistent, root)


@functools.partial(jnp.vectorize, signature="(n,n)->()")
def is_semidefinite(matrix: Square) -> Bool[Array, ""]:
    """Whether `covariance_root` finds a root, by one factorisation."""
    correlation, _, consistent = _correlation(jax.lax.stop_gradient(matrix))
    padded = correlation + _ROUNDING * jnp.eye(len(matrix), dtype=matrix.dtype)
    return consistent & jnp.isfinite(cholesky(padded)[0]).all()


def _correlation(covariance: Square) -> tuple[Square, Float[Array, " n"], Bool[Array, ""]]:
    """The correlations, the deviations, and whether rows without a positive variance are zero."""
    variances = diagonal(covariance)
    unit, own = inverse_root(variances), jnp.eye(len(variances), dtype=bool)
    consistent = jnp.all((variances > 0)[:, None] | (covariance == 0))
    return (
        jnp.where(own, 1, unit[:, None] * covariance * unit[None]),
        variances * unit,
        consistent,
    )


@unpooled
def narrowed(root: Float[Array, "n k"]) -> Square:
    """A square root of `root root'`, found without forming that product."""
    upper = jnp.linalg.qr(root.T, mode="r")
    return (jnp.where(diagonal(upper) < 0, -1, 1)[:, None] * upper).T
