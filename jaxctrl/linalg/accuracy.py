"""How far rounding can move the solution of a matrix equation, and what to do about it.

An error E in `P = F' P F + Q` moves P by the Lyapunov solution for E. If E lies between
`-diag(e)` and `diag(e)`, the solution for `diag(e)` bounds the move.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxctrl.base.errors import PrecisionError, StabilityError, is_traced, nan_unless
from jaxctrl.base.numerics import inverse_root, ratio
from jaxctrl.linalg.dense import Square, diagonal

Tree = TypeVar("Tree")
Error = Float[Array, ""]  # relative; NaN if there is no solution

TOLERANCE = 2e-3
NO_DIGITS = 0.3
ENABLE_FLOAT64 = (
    "Enable float64 with jax.config.update('jax_enable_x64', True), and pass float64 arrays."
)


def rounding_forcing(
    P: Square, Q: Square, squared_loop: Square, residual: Square
) -> tuple[Float[Array, " n"], Error]:
    """The `e` that covers the residual and the rounding of the data, and the residual's size."""
    eps, entries = jnp.finfo(P.dtype).eps, jnp.abs(diagonal(P))
    terms = jnp.sum(squared_loop * entries[:, None], axis=0) + _sizes(P, Q, eps)
    unit = inverse_root(terms)
    misfit = jnp.sqrt(jnp.sum((unit[:, None] * residual * unit[None]) ** 2, axis=1))
    return terms * (misfit + eps / 2), jnp.max(misfit)


def share_of(bound: Square, P: Square, Q: Square) -> Error:
    """The largest ratio of a bound on a state's entry of P to that entry's size."""
    moves = jnp.abs(diagonal(bound))
    return jnp.max(ratio(moves, _sizes(P, Q, jnp.finfo(P.dtype).eps ** 0.5), otherwise=moves))


def _sizes(P: Square, Q: Square, floor: Any) -> Float[Array, " n"]:
    """P's diagonal, in effect, even where it is zero because P is indefinite or Q cancelled."""
    largest, in_row = jnp.max(jnp.abs(P)), jnp.max(jnp.abs(P), axis=1)
    entries = jnp.maximum(jnp.abs(diagonal(P)), jnp.abs(diagonal(Q)))
    return jnp.maximum(entries, in_row * ratio(in_row, largest)) + floor * largest


def accurate(
    result: Tree, error: Error, explain: Callable[[], str], tolerance: float = TOLERANCE
) -> Tree:
    """Return a result whose error is tolerable; else raise, or give NaN under a transformation.

    `explain` says why there is no solution, and is called only then.
    """
    if is_traced((result, error)):
        return nan_unless(error <= tolerance, result)
    estimate, single = float(np.asarray(error)), error.dtype == np.float32
    if estimate <= tolerance:
        return result
    if not estimate < NO_DIGITS:
        hint = f" If that is not so, float32 is too coarse for this problem. {ENABLE_FLOAT64}"
        raise StabilityError(explain() + hint * single)
    remedy = ENABLE_FLOAT64 if single else "Remove that mode, or change the basis."
    raise PrecisionError(
        f"{error.dtype} cannot solve this problem: rounding may leave a relative error of "
        f"{estimate:.0e} or more. A mode is very near the unit circle or barely controllable, or "
        f"the state's basis is ill-conditioned, as a companion form's is. {remedy}"
    )
