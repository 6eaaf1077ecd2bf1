"""A and B from a run with random probing, unbiased by any disturbance that cannot see the probes.

Least squares is biased when the disturbance is correlated in time, as the state then predicts it.
This regresses only on the part of the state and the action that recent probes explain.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.numerics import inverse_root
from jaxctrl.linalg.dense import Square, diagonal, solve
from jaxctrl.linalg.lyapunov import stabilised

_LEAST_LAGS = 10


class InstrumentedDynamics(NamedTuple):
    """Sums over the rows `z = (x, u, next x - x)`."""

    probes: Float[Array, " lags*m"]  # newest first
    cross: Float[Array, "n+m+n lags*m"]
    gram: Float[Array, "n+m+n n+m"]
    count: Float[Array, ""]

    @classmethod
    def at_rest(cls, n: int, m: int, dtype: jnp.dtype) -> "InstrumentedDynamics":
        width = m * max(_LEAST_LAGS, 2 * n)
        shapes = (width,), (2 * n + m, width), (2 * n + m, n + m), ()
        return cls(*(jnp.zeros(shape, dtype) for shape in shapes))

    def update(self, x: Array, u: Array, next_x: Any, probe: Array) -> "InstrumentedDynamics":
        """One more transition, whose probe is white and of unit variance."""
        probes = jnp.concatenate([probe, self.probes[: -len(probe)]])
        row = jnp.concatenate([x, u, next_x - x])
        cross, gram = jnp.outer(row, probes), jnp.outer(row, row[: -len(x)])
        return InstrumentedDynamics(probes, self.cross + cross, self.gram + gram, self.count + 1)

    def solved(self) -> tuple[Square, Float[Array, "n m"]]:
        """A, which is taken to be stable, and B."""
        rows, k = self.gram.shape
        n, explained = rows - k, self.cross @ self.cross[:k].T / self.count
        # Where the probes explain no more than chance does, least squares is the better guess.
        moments = explained + len(self.probes) / self.count * self.gram
        unit = inverse_root(diagonal(moments[:k]))
        ridge = k * jnp.finfo(unit.dtype).eps * jnp.eye(k, dtype=unit.dtype)
        scaled = unit[:, None] * moments[:k] * unit[None] + ridge
        change = solve(scaled, unit[:, None] * moments[k:].T).T * unit[None]
        A = change[:, :n] + jnp.eye(n, dtype=unit.dtype)
        return stabilised(A, jnp.ones(n, unit.dtype)), change[:, n:]
