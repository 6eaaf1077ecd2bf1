"""The discrete Lyapunov equation, and a stability test that needs no eigenvalues."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxctrl.base.batching import in_any_run
from jaxctrl.base.checks import as_count, read_array
from jaxctrl.base.errors import nan_unless
from jaxctrl.base.tracing import cast, float_dtype, precise, settled
from jaxctrl.linalg.accuracy import Error, accurate, rounding_forcing, share_of
from jaxctrl.linalg.balance import balanced_units
from jaxctrl.linalg.dense import Square, diagonal, product


def read_dynamics(A: Any) -> Square:
    """Check that A is square and not empty."""
    A = read_array(A, "A", ("n", "n"))
    as_count(len(A), "The number of states, A's rows,", least=1)
    return A


def explain_divergence(A: Any) -> str:
    """Why the powers of a known matrix did not die out."""
    radius = np.abs(np.linalg.eigvals(np.asarray(A, float))).max()
    if radius < 1 - 1e-6:
        return (
            f"A is stable, with spectral radius {radius:.4g}, but rounding swamps its powers in "
            "this basis, as in a companion form. Change to a Schur basis with scipy.linalg.schur."
        )
    return (
        "A is not stable: it has an eigenvalue on or outside the unit circle, so the sum over time "
        "does not converge. If A is a continuous-time model, discretise it first."
    )


@settled
def solve_lyapunov(A: Any, Q: Any) -> Square:
    """Return the solution X of the discrete Lyapunov equation `X = A X A' + Q`, for a stable A.

    The arguments mean what they do in SciPy: X is the steady covariance of `x' = A x + w` when w
    has covariance Q. For a cost to go, pass `A.T`. Derivatives are implicit, to any order.

    Raises:
        StabilityError: A is not stable. Under a transformation X is NaN instead.
        PrecisionError: rounding in this dtype could spoil the third digit of X.
    """
    A = read_dynamics(A)
    X, error = _solve_transposed(A, read_array(Q, "Q", A.shape))
    return accurate(X, error, lambda: explain_divergence(A))


@jax.jit
@precise
def _solve_transposed(A: Square, Q: Square) -> tuple[Square, Error]:
    A, Q = cast((A, Q), float_dtype((A, Q)))
    return checked_lyapunov(A.T, Q)[:2]


class Solution(NamedTuple):
    """P, its relative error, and a matrix that the error in P lies within, either way."""

    P: Square
    error: Error
    bound: Square


@jax.custom_jvp
def checked_lyapunov(F: Square, Q: Square) -> Solution:
    """`lyapunov` in balanced units, refined once if its residual is more than rounding."""
    units, eps = _units(F, Q), jnp.finfo(F.dtype).eps
    F, Q = F * units[None] / units[:, None], Q * jnp.outer(units, units)

    def unfinished(carry: tuple) -> Bool[Array, ""]:
        return (carry[0] < 2) & in_any_run(carry[-1] > 4 * len(F) ** 0.5 * eps)

    def refine(carry: tuple) -> tuple:
        rounds, P, residual, *_ = carry
        correction, stable = _sum_powers(F, residual, eps)
        P = nan_unless(stable, P + correction)
        residual = product(F.T, P, F) + Q - P
        return rounds + 1, P, residual, *rounding_forcing(P, Q, F**2, residual)

    start = jnp.int32(0), jnp.zeros_like(Q), Q, Q[0], jnp.ones((), Q.dtype)
    _, P, _, forcing, _ = jax.lax.while_loop(unfinished, refine, start)
    bound, both = accumulated(F, forcing), jnp.outer(units, units)
    return Solution(P / both, share_of(bound, P, Q), bound / both)


@checked_lyapunov.defjvp
@precise
def _(primals: tuple[Square, Square], tangents: tuple[Square, Square]) -> tuple[Solution, Solution]:
    (F, Q), (dF, dQ) = primals, tangents
    P, error, bound = found = checked_lyapunov(F, Q)
    units = _units(F, Q)
    both, forcing = jnp.outer(units, units), dQ + product(dF.T, P, F) + product(F.T, P, dF)
    dP = lyapunov(F * units[None] / units[:, None], forcing * both) / both
    return found, Solution(dP, jnp.zeros_like(error), jnp.zeros_like(bound))


def _units(F: Square, Q: Square) -> Float[Array, " n"]:
    seen = jnp.abs(diagonal(Q))
    return balanced_units(F, jnp.zeros_like(seen), seen)


def impulse_response(F: Array, B: Array, length: int) -> Float[Array, "length n m"]:
    """`B, F B, F^2 B, ...`."""
    return jax.lax.scan(lambda G, _: (product(F, G), G), B, length=length)[1]


def most_doublings(dtype: jnp.dtype) -> int:
    """How often a matrix can be squared before rounding alone could make it decay."""
    return int(jnp.finfo(dtype).nmant) - 1


def _sum_powers(F: Square, Q: Square, negligible: Any) -> tuple[Square, Bool[Array, ""]]:
    """Smith's doubling for `sum_k F'^k Q F^k`, and whether the powers' squared norm fell."""

    def unfinished(carry: tuple[Array, Square, Square]) -> Bool[Array, ""]:
        count, power, _ = carry
        return (count < most_doublings(F.dtype)) & in_any_run(jnp.sum(power**2) > negligible)

    def double(carry: tuple[Array, Square, Square]) -> tuple[Array, Square, Square]:
        count, power, total = carry
        return count + 1, product(power, power), total + product(power, total, power.T)

    start = jnp.int32(0), F.T, Q  # a product is slower when its left factor is transposed
    _, power, total = jax.lax.while_loop(unfinished, double, start)
    return total, jnp.sum(power**2) <= negligible


def is_stable(F: Square) -> Bool[Array, ""]:
    """Whether every eigenvalue is inside the unit circle by more than rounding."""
    F = jax.lax.stop_gradient(F)
    return _sum_powers(F, jnp.zeros_like(F), 0.01)[1]


def is_safely_stable(F: Square) -> Bool[Array, ""]:
    """Whether F is stable by enough for `lyapunov` to converge."""
    return is_stable(F * (1 + max(128 * jnp.finfo(F.dtype).eps, 1e-10)))


def accumulated(F: Square, forcing: Float[Array, " n"]) -> Square:
    """`lyapunov(F, diag(forcing))` to one digit, for a balanced F."""
    total, stable = _sum_powers(F, jnp.diag(forcing), 0.1)
    return nan_unless(stable, total)


def lyapunov(F: Square, Q: Square) -> Square:
    """Solve `P = F' P F + Q`, with implicit derivatives. NaN if F is not stable."""

    @precise
    def solve(F: Square, Q: Square) -> Square:
        # Far below rounding, since a small entry may still matter in the units of its state.
        total, stable = _sum_powers(F, Q, jnp.finfo(F.dtype).eps ** 4)
        return nan_unless(stable, total)

    return jax.lax.custom_linear_solve(
        precise(lambda P: P - product(F.T, P, F)),
        Q,
        solve=lambda _, Q: solve(F, Q),
        transpose_solve=lambda _, Q: solve(F.T, Q),
    )


def stabilised(A: Square, strengths: Float[Array, " n"]) -> Square:
    """A itself if it is stable; else shrunk as by the mildest ridge that makes it so.

    The entries that join weak states, whose poles are the least sure, shrink first.
    """
    weights = jax.lax.stop_gradient(jnp.outer(strengths, strengths) / strengths.max() ** 2)

    def shrunk(log_ridge: Array) -> Square:
        return A * weights / (weights + jnp.exp(log_ridge))

    def narrow(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        stable = is_safely_stable(shrunk(middle))
        return jnp.where(stable, bounds[0], middle), jnp.where(stable, middle, bounds[1])

    stable, widest = is_safely_stable(A), (jnp.array(-40, A.dtype), jnp.array(12, A.dtype))
    _, enough = jax.lax.fori_loop(0, 8 * in_any_run(~stable), narrow, widest)
    # Twice that ridge puts a pole about as far inside the unit circle as it was outside.
    wider = shrunk(enough + np.log(2).item())
    return jnp.where(stable, A, jnp.where(is_safely_stable(wider), wider, shrunk(enough)))
