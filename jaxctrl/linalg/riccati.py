"""The discrete algebraic Riccati equation."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.base.checks import as_array
from jaxctrl.base.errors import InputError, StabilityError, checked, is_violated, nan_unless
from jaxctrl.base.numerics import ratio, symmetric
from jaxctrl.base.tracing import cast, compiled, float_dtype, precise, settled
from jaxctrl.linalg.lyapunov import Square, is_stable, lyapunov, most_doublings

_MOST_REFINEMENTS = 5

NO_STABILISING_GAIN = (
    "No stabilising solution of the Riccati equation was found. Either (A, B) is not "
    "stabilisable, or Q ignores a mode on the unit circle, or the problem is too badly "
    "conditioned for this dtype. Check that the inputs reach every unstable mode and that Q "
    "weighs it; in float32, try jax.config.update('jax_enable_x64', True)."
)


@settled
def solve_dare(A: Any, B: Any, Q: Any, R: Any, S: Any = None) -> Square:
    """Return the stabilising solution P of the discrete algebraic Riccati equation.

        P = A'PA - (A'PB + S) (R + B'PB)^-1 (B'PA + S') + Q

    The arguments mean what they do in SciPy. Derivatives are implicit, to any order.

    Raises:
        StabilityError: there is no such solution. Under a transformation P is NaN instead.
    """
    A = as_array(A, "A", ("n", "n"))
    B = as_array(B, "B", (len(A), "m"))
    n, m = B.shape
    Q, R = as_array(Q, "Q", (n, n)), as_array(R, "R", (m, m))
    S = jnp.zeros_like(B) if S is None else as_array(S, "S", (n, m))
    P, solved, is_symmetric = _solve_and_check(A, B, Q, R, S)
    for name, ok in zip("QR", is_symmetric, strict=True):
        if is_violated(ok):
            raise InputError(f"{name} must be symmetric. Pass ({name} + {name}.T) / 2.")
    return checked(P, solved, StabilityError(NO_STABILISING_GAIN))


@compiled
def _solve_and_check(*problem: Array) -> tuple[Square, Array, list[Array]]:
    A, B, Q, R, S = cast(problem, float_dtype(problem))
    P = stabilising_solution(A, B, symmetric(Q), symmetric(R), S)
    is_symmetric = [
        jnp.max(jnp.abs(X - X.T)) <= jnp.finfo(X.dtype).eps ** 0.5 * jnp.max(jnp.abs(X))
        for X in problem[2:4]
    ]
    return P, jnp.isfinite(P).all(), is_symmetric


def riccati_step(
    P: Square, A: Square, B: Array, Q: Square, R: Array, S: Array
) -> tuple[Square, Float[Array, "m n"]]:
    """One step back in time from the cost to go P: the earlier cost to go, and its gain."""
    K = jnp.linalg.solve(R + B.T @ P @ B, B.T @ P @ A + S.T)
    return _step_under_gain(K, P, A, B, Q, R, S), K


def _step_under_gain(
    K: Array, P: Square, A: Square, B: Array, Q: Square, R: Array, S: Array
) -> Square:
    F = A - B @ K
    return symmetric(F.T @ P @ F + Q + K.T @ R @ K - 2 * S @ K)


@jax.custom_jvp
def stabilising_solution(A: Square, B: Array, Q: Square, R: Array, S: Array) -> Square:
    """`solve_dare` for checked arrays of one dtype. NaN where there is no solution."""
    eps = jnp.finfo(A.dtype).eps

    def unfinished(carry: tuple[Array, Square, Array]) -> Bool[Array, ""]:
        count, _, change = carry
        return (count < _MOST_REFINEMENTS) & (change > eps**0.5)

    def refine(carry: tuple[Array, Square, Array]) -> tuple[Array, Square, Array]:
        count, P, _ = carry
        stepped, K = riccati_step(P, A, B, Q, R, S)
        correction = _double(A - B @ K, B @ jnp.linalg.solve(R + B.T @ P @ B, B.T), stepped - P)
        size = jnp.maximum(jnp.max(jnp.abs(P + correction)), eps * nudge)
        return count + 1, P + correction, ratio(jnp.max(jnp.abs(correction)), size)

    # From a positive definite start the recursion finds the stabilising root, whatever Q's rank.
    scale = jnp.max(jnp.abs(Q))
    nudge = eps**0.5 * jnp.where(scale > 0, scale, ratio(jnp.max(jnp.abs(R)), jnp.sum(B**2)))
    guess = Q + nudge * jnp.eye(len(A), dtype=A.dtype)
    start = jnp.int32(0), guess, jnp.ones((), A.dtype)
    _, P, change = jax.lax.while_loop(unfinished, refine, start)
    _, K = riccati_step(P, A, B, Q, R, S)
    return nan_unless(is_stable(A - B @ K) & (change <= eps**0.375), P)


@stabilising_solution.defjvp
@precise
def _(problem: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Square, Square]:
    A, B, *_ = problem
    P = stabilising_solution(*problem)
    _, K = riccati_step(P, *problem)
    # The gain is optimal, so its own change has no first-order effect.
    _, forcing = jax.jvp(lambda *problem: _step_under_gain(K, P, *problem), problem, tangents)
    return P, lyapunov(A - B @ K, forcing)


def _double(F: Square, G: Square, H: Square) -> Square:
    """The structure-preserving doubling algorithm for `X = F' X (I + G X)^-1 F + H`."""
    identity = jnp.eye(len(F), dtype=F.dtype)

    def unfinished(carry: tuple[Array, ...]) -> Bool[Array, ""]:
        count, F, _, _ = carry
        return (count < most_doublings(F.dtype)) & (jnp.max(jnp.abs(F)) > jnp.finfo(F.dtype).eps)

    def double(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, F, G, H = carry
        solved_F, solved_G = jnp.hsplit(jnp.linalg.solve(identity + G @ H, jnp.hstack([F, G])), 2)
        G, H = symmetric(G + F @ solved_G @ F.T), symmetric(H + F.T @ H @ solved_F)
        return count + 1, F @ solved_F, G, H

    return jax.lax.while_loop(unfinished, double, (jnp.int32(0), F, G, H))[3]
