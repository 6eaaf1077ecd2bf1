"""A and B from a run with random probing, under any disturbance that cannot see the probes.

Least squares is biased when the disturbance is correlated in time, as the state then predicts it.
This regresses on the part of the state and the action that recent probes explain, after filtering
out what is predictable in the disturbance: the method of refined instrumental variables.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.base.numerics import inverse_root, ratio
from jaxctrl.linalg.dense import Square, diagonal, solve
from jaxctrl.linalg.lyapunov import is_stable, stabilised

WHITENING = 8  # the order of the filter
_ROUNDS = 3
_SLOWEST = 0.99  # a slower pole is suspected of being the disturbance's
# Where the probes explain under this multiple of what chance would, least squares takes over.
_CHANCE = 3
_ACCURACY = 0.5  # the relative standard error of an action's effect that is good enough


class InstrumentedFit(NamedTuple):
    """Sums over records, for the regression of the state's change on the state and the action."""

    moments: Float[Array, "n+m n+m+n"]
    squares: Float[Array, " n"]  # of the residuals
    steps: Float[Array, ""]

    @classmethod
    def empty(cls, n: int, m: int, dtype: jnp.dtype) -> "InstrumentedFit":
        return cls(*(jnp.zeros(shape, dtype) for shape in [(n + m, 2 * n + m), (n,), ()]))

    def extended(
        self, rows: Float[Array, "T n+m+n"], probes: Float[Array, "T m"]
    ) -> "InstrumentedFit":
        """Add a record of rows (x, u, next x - x), whose probes are white and of unit variance."""
        k, n, count = len(self.moments), len(self.squares), len(rows) - WHITENING
        lags = WHITENING + max(10, 2 * n)
        instruments = _delays(probes, lags)[WHITENING:].reshape(count, -1)
        windows = _delays(rows, WHITENING + 1)[WHITENING:]

        def refine(_: int, carry: tuple[Array, InstrumentedFit]) -> tuple[Array, InstrumentedFit]:
            filtered = jnp.einsum("l,tlc->tc", carry[0], windows)
            cross = instruments.T @ filtered
            chance = _CHANCE * len(cross) * filtered[:, :k].T @ filtered
            moments = self.moments + (cross[:, :k].T @ cross + chance) / count
            residuals = windows[..., k:] - windows[..., :k] @ _solved(moments)
            squares = self.squares + jnp.sum(jnp.einsum("l,tlc->tc", carry[0], residuals) ** 2, 0)
            return _whitening(residuals), InstrumentedFit(moments, squares, self.steps + count)

        starts = jnp.eye(WHITENING + 1, dtype=rows.dtype)[0], _whitening(windows[..., :n])
        fits = jax.vmap(lambda start: jax.lax.fori_loop(0, _ROUNDS, refine, (start, self))[1])(
            jnp.stack(starts)
        )
        # Unfiltered, a periodic disturbance can pass for poles of the plant, on the unit circle.
        A = _solved(fits.moments[0])[:n].T + jnp.eye(n, dtype=rows.dtype)
        return jax.tree.map(lambda both: jnp.where(is_stable(A / _SLOWEST), *both), fits)

    def solved(self) -> tuple[Square, Float[Array, "n m"], Bool[Array, ""]]:
        """A, which is taken to be stable, B, and whether the probes stood out of the noise."""
        k, n = len(self.moments), len(self.squares)
        change = _solved(self.moments).T
        identity = jnp.eye(k, dtype=change.dtype)
        A, B = (
            stabilised(change[:, :n] + identity[:n, :n], jnp.ones(n, change.dtype)),
            change[:, n:],
        )
        # The model is least sure of a held action, which takes the state furthest.
        held = jnp.vstack([solve(identity[:n, :n] - A, B), identity[n:, n:]])
        spread = jnp.sum(held * _solved(jnp.hstack([self.moments[:, :k], held])), axis=0)
        signal = B**2 @ ratio(self.steps, spread)
        strength = jnp.where(signal > 0, ratio(signal, self.squares, otherwise=jnp.inf), 0)
        return A, B, strength.sum() * _ACCURACY**2 > B.size


def _delays(series: Float[Array, "T c"], count: int) -> Float[Array, "T count c"]:
    padded = jnp.pad(series, ((count - 1, 0), (0, 0)))
    return padded[jnp.arange(len(series))[:, None] + jnp.arange(count)[None, ::-1]]


def _solved(moments: Float[Array, "k k+c"]) -> Float[Array, "k c"]:
    """Normal equations, with their right-hand sides beside them."""
    k = len(moments)
    unit = inverse_root(diagonal(moments[:, :k]))[:, None]
    ridge = k * jnp.finfo(unit.dtype).eps * jnp.eye(k, dtype=unit.dtype)
    return unit * solve(unit * moments[:, :k] * unit.T + ridge, unit * moments[:, k:])


def _whitening(residuals: Float[Array, "T lags n"]) -> Float[Array, " lags"]:
    """The one filter that leaves least of all the channels."""
    scaled = residuals * inverse_root(jnp.sum(residuals[:, :1] ** 2, axis=0, keepdims=True))
    gram = jnp.einsum("tkc,tlc->kl", scaled, scaled)
    return jnp.concatenate([jnp.ones_like(gram[0, :1]), -_solved(jnp.roll(gram[1:], -1, 1))[:, 0]])
