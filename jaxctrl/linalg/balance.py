"""A choice of units for the state in which a problem's entries are of like size."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.linalg.dense import Square

_MOST_SWEEPS = 40
# A state whose couplings are all weaker than the root of this is left as it is.
_WEAK = 1e-4


def balanced(A: Square, B: Array, C: Array) -> tuple[Square, Array, Array]:
    """The same plant in `balanced_units`."""
    # What passes straight through a state does not depend on its unit, and so sets the scale.
    through = jnp.max(jnp.abs(B).sum(axis=1) * jnp.abs(C).sum(axis=0))
    scale = jnp.sqrt(jnp.where(through > 0, jnp.minimum(through, 1), 1))
    driven, seen = jnp.sum((B / scale) ** 2, axis=1), jnp.sum((C / scale) ** 2, axis=0)
    units = balanced_units(A, driven, seen)[None]
    return A * units / units.T, B / units.T, C * units


def balanced_units(A: Square, driven: Float[Array, " n"], seen: Float[Array, " n"]) -> Array:
    """Powers of two d such that, with `x = d * z`, as much flows into each z as out of it.

    `driven` and `seen` are the squared sizes of the rows of B and of the columns of C. This is
    Osborne's iteration, damped so that all states can move at once. Powers of two round nothing.
    """
    A, driven, seen = jax.lax.stop_gradient((A, driven, seen))
    coupling = jnp.where(jnp.eye(len(A), dtype=bool), 0, A**2)

    def unfinished(carry: tuple[Array, Array, Array]) -> Bool[Array, ""]:
        count, _, imbalance = carry
        return (count < _MOST_SWEEPS) & (imbalance > 4)

    def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, squares, _ = carry
        inflow = (jnp.sum(coupling * squares[None], axis=1) + driven) / squares
        outflow = (jnp.sum(coupling / squares[:, None], axis=0) + seen) * squares
        excess = (inflow + _WEAK) / (outflow + _WEAK)
        imbalance = jnp.max(jnp.maximum(excess, 1 / excess))
        return count + 1, squares * jnp.sqrt(jnp.sqrt(excess)), imbalance

    start = jnp.int32(0), jnp.ones_like(seen), jnp.array(jnp.inf, A.dtype)
    units = jnp.sqrt(jax.lax.while_loop(unfinished, sweep, start)[1])
    return jnp.where(jnp.isfinite(units).all(), units / jnp.frexp(units)[0] / 2, 1)
