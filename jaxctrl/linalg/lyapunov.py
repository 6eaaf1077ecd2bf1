"""The discrete Lyapunov equation, and a stability test that needs no eigenvalues."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.base.errors import nan_unless
from jaxctrl.base.tracing import precise

Square = Float[Array, "n n"]


def most_doublings(dtype: jnp.dtype) -> int:
    """How often a matrix can be squared before rounding alone could make it decay."""
    return int(jnp.finfo(dtype).nmant) - 1


def _sum_powers(F: Square, Q: Square) -> tuple[Square, Bool[Array, ""]]:
    """Smith's doubling for `sum_k F'^k Q F^k`, and whether the powers died out."""
    vanished = jnp.finfo(F.dtype).eps ** 2

    def unfinished(carry: tuple[Array, Square, Square]) -> Bool[Array, ""]:
        count, power, _ = carry
        return (count < most_doublings(F.dtype)) & (jnp.max(jnp.abs(power)) > vanished)

    def double(carry: tuple[Array, Square, Square]) -> tuple[Array, Square, Square]:
        count, power, total = carry
        return count + 1, power @ power, total + power.T @ total @ power

    _, power, total = jax.lax.while_loop(unfinished, double, (jnp.int32(0), F, Q))
    return total, jnp.all(jnp.abs(power) <= vanished)


def is_stable(F: Square) -> Bool[Array, ""]:
    """Whether every eigenvalue is inside the unit circle by more than rounding."""
    F = jax.lax.stop_gradient(F)
    return _sum_powers(F, F)[1]


def lyapunov(F: Square, Q: Square) -> Square:
    """Solve `P = F' P F + Q`, with implicit derivatives. NaN if F is not stable."""

    @precise
    def solve(F: Square, Q: Square) -> Square:
        total, stable = _sum_powers(F, Q)
        return nan_unless(stable, total)

    return jax.lax.custom_linear_solve(
        precise(lambda P: P - F.T @ P @ F),
        Q,
        solve=lambda _, Q: solve(F, Q),
        transpose_solve=lambda _, Q: solve(F.T, Q),
    )
