"""The Kalman step: condition a Gaussian on a linear observation, and carry it through a map.

Subtracting covariances loses as many digits as an observation shrinks the variance by, and can
leave it negative. A spread that carries a square root is updated through the root, which loses
half as many and cannot. Derivatives come from `linearised`, as a singular root has none.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.base.numerics import inverse_root, symmetric, times
from jaxctrl.base.shortcuts import shortcut
from jaxctrl.base.tracing import precise
from jaxctrl.linalg.covariance import covariance_root, narrowed
from jaxctrl.linalg.dense import Square, cholesky, cholesky_turn, diagonal, product

# Up to this size a step holds no library call, so that a record's steps can be one CPU kernel.
_SMALL_STATE = 12
_product = shortcut(functools.partial(product, most_terms=_SMALL_STATE), product)


class Spread(NamedTuple):
    """A covariance, and perhaps a root with `root root' = covariance`."""

    covariance: Square
    root: Float[Array, "n k"] | None = None

    @classmethod
    def of(cls, covariance: Square, rooted: bool = True) -> "Spread":
        return cls(covariance, covariance_root(covariance) if rooted else None)

    def widened(self, variances: Float[Array, " n"]) -> "Spread":
        """Add independent noise to each channel."""
        covariance = self.covariance + jnp.diag(variances)
        if self.root is None:
            return Spread(covariance)
        return Spread(covariance, jnp.hstack([self.root, jnp.diag(jnp.sqrt(variances))]))

    def only(self, kept: Bool[Array, " n"]) -> "Spread":
        """Replace the other channels by independent noise of unit variance."""
        identity = jnp.eye(len(kept), dtype=self.covariance.dtype)
        covariance = jnp.where(kept[:, None] & kept[None], self.covariance, identity)
        if self.root is None:
            return Spread(covariance)
        own = jnp.where(kept[:, None], self.root, 0), jnp.where(kept[:, None], 0, identity)
        return Spread(covariance, jnp.hstack(own))


class Correction(NamedTuple):
    """What an observation does to a belief, whatever its value.

    Attributes:
        gain: the mean moves by this times the innovation.
        whitener: turns the innovation into independent unit normals. A channel that was known
            exactly before it was seen has a row of zeros.
        spread: what remains.
        cancellation: the factor by which subtraction magnified the covariances' rounding.
    """

    gain: Float[Array, "n p"]
    whitener: Float[Array, "p p"]
    spread: Spread
    cancellation: Float[Array, ""]


def condition(prior: Spread, C: Float[Array, "p n"], noise: Spread) -> Correction:
    """Observe `C x + v`, where x has the spread `prior` and v the spread `noise`."""
    if prior.root is not None:
        return _condition_roots(prior, C, noise)
    seen = _product(prior.covariance, C.T)
    _, W = cholesky(_product(C, seen) + noise.covariance)
    explained = _product(seen, W.T)
    remaining = prior.covariance - _product(explained, explained.T)
    variances = diagonal(prior.covariance)
    terms = times(C**2, variances) + diagonal(noise.covariance)
    shrinkage = jnp.where(variances == 0, 1, variances / jnp.maximum(diagonal(remaining), 0))
    cancellation = jnp.concatenate([terms * diagonal(W) ** 2, shrinkage]).max()
    return Correction(_product(explained, W), W, Spread(remaining), cancellation)


def _condition_roots(prior: Spread, C: Float[Array, "p n"], noise: Spread) -> Correction:
    """Gram-Schmidt on the rows that write the observations and the state in unit normals."""
    assert prior.root is not None and noise.root is not None
    p, width = len(C), prior.root.shape[1] + noise.root.shape[1]
    # The last p columns record each row as a combination of the observations.
    observed = jnp.hstack([C @ prior.root, noise.root, jnp.eye(p, dtype=C.dtype)])
    rows = jnp.vstack([observed, jnp.pad(prior.root, ((0, 0), (0, noise.root.shape[1] + p)))])
    # A channel is certain if its variance is the rounding of its noise or, with none, of the state.
    eps, noisiness = jnp.finfo(C.dtype).eps, diagonal(noise.covariance)
    rounding = (16 * eps) ** 2 * times(C**2, diagonal(prior.covariance))
    negligible = jnp.where(noisiness > 0, 64 * eps * noisiness, rounding)
    index = jnp.arange(len(rows))[:, None]

    def remove(k: Array, rows: Array) -> Array:
        variance = jnp.sum(rows[k, :width] ** 2)
        unit = rows[k][None] * inverse_root(jnp.where(variance <= negligible[k], 0, variance))
        for _ in range(2):  # the second pass removes what rounding left of the first
            rows -= jnp.where(index > k, rows[:, :width] @ unit[:, :width].T, 0) * unit
        return jnp.where(index == k, unit, rows)

    rows = jax.lax.fori_loop(0, p, remove, rows)
    root = rows[p:, :width]
    spread = Spread(root @ root.T, root)
    return Correction(-rows[p:, width:], rows[:p, width:], spread, jnp.ones((), C.dtype))


@jax.custom_jvp
def linearised(known: Correction, prior: Spread, C: Array, noise: Spread) -> Correction:
    """The `known` value of `condition(prior, C, noise)`, with its derivatives in those three."""
    return known


@linearised.defjvp
@precise
def _(primals: tuple, tangents: tuple) -> tuple[Correction, Correction]:
    (_, prior, C, _), (_, (dP, _), dC, (dR, _)) = primals, tangents
    K, W, remaining, cancellation = known = linearised(*primals)
    # In reverse, a large product that was spelled out becomes many padded copies.
    multiply = product if len(dP) <= _SMALL_STATE else functools.partial(product, most_terms=0)
    # Joseph's form, whose gain is optimal and so has no first-order effect.
    seen = multiply(C, dP)
    kept = dP - multiply(K, seen)
    leak = multiply(kept, C.T) - multiply(K, dR)
    shift = multiply(remaining.covariance, dC.T)
    d_remaining = symmetric(kept - multiply(leak + 2 * shift, K.T))
    dK = multiply(leak + shift, W.T, W) - multiply(K, multiply(dC, K))
    d_innovation = multiply(seen + 2 * multiply(dC, prior.covariance), C.T) + dR
    dW = -multiply(cholesky_turn(W, d_innovation), W)
    return known, Correction(dK, dW, Spread(d_remaining), jnp.zeros_like(cancellation))


def propagate(spread: Spread, A: Square, noise: Spread) -> Spread:
    """The spread of `A x + w`."""
    if spread.root is None or noise.root is None:
        return Spread(symmetric(_product(A, spread.covariance, A.T) + noise.covariance))
    root = narrowed(jnp.hstack([A @ spread.root, noise.root]))
    return Spread(root @ root.T, root)


def log_density(whitener: Array, innovation: Float[Array, " p"], seen: Array | None) -> Array:
    """The log-density of the innovation's `seen` channels, or of all."""
    scales = diagonal(whitener)
    informative = scales != 0 if seen is None else seen & (scales != 0)
    constants = jnp.log(jnp.where(informative, scales / (2 * jnp.pi) ** 0.5, 1))
    return jnp.sum(constants - times(whitener, innovation) ** 2 / 2)
