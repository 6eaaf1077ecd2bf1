"""The discrete algebraic Riccati equation."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.base.batching import in_any_run
from jaxctrl.base.checks import as_count, read_array, read_symmetric
from jaxctrl.base.errors import nan_unless
from jaxctrl.base.numerics import ratio, symmetric
from jaxctrl.base.tracing import cast, compiled, float_dtype, precise, settled
from jaxctrl.linalg.accuracy import TOLERANCE, Error, accurate, rounding_forcing, share_of
from jaxctrl.linalg.balance import balanced_units
from jaxctrl.linalg.dense import (
    FEW_TERMS,
    Square,
    diagonal,
    inverse,
    product,
    solve,
    sum_of_products,
)
from jaxctrl.linalg.lyapunov import accumulated, is_stable, lyapunov, most_doublings, read_dynamics

Gain = Float[Array, "m n"]

_MOST_ROUNDS = 6


class Riccati(NamedTuple):
    """`P = A'PA - (A'PB + S) (R + B'PB)^-1 (B'PA + S') + Q`, for checked arrays of one dtype."""

    A: Square
    B: Float[Array, "n m"]
    Q: Square
    R: Float[Array, "m m"]
    S: Float[Array, "n m"]

    @property
    def most_terms(self) -> int:
        """The longest sum that its products spell out."""
        return FEW_TERMS

    def curvature(self, P: Square) -> Float[Array, "m m"]:
        """`R + B'PB`, the price of departing from the best action for one step."""
        return self.R + product(self.B.T, P, self.B, most_terms=self.most_terms)

    def coupling(self, P: Square) -> Gain:
        """`B'PA + S'`, by which the state tilts that price."""
        return product(self.B.T, P, self.A, most_terms=self.most_terms) + self.S.T

    def gain(self, P: Square) -> Gain:
        """The best `u = -K x` when the next state costs P."""
        return solve(self.curvature(P), self.coupling(P))

    def closed(self, K: Gain) -> Square:
        return self.A - product(self.B, K)

    def stage(self, K: Gain) -> Square:
        """The cost of one step under K."""
        return symmetric(self.Q + product(product(K.T, self.R) - 2 * self.S, K))

    def step(self, P: Square, K: Gain) -> Square:
        """The cost to go one step earlier, under K."""
        F, price = self.closed(K), product(K.T, self.R) - 2 * self.S
        pairs = (product(F.T, P, most_terms=self.most_terms), F), (price, K)
        return symmetric(self.Q + sum_of_products(*pairs, most_terms=self.most_terms))

    def units(self) -> Float[Array, " n"]:
        """Units for the state that balance the problem."""
        seen = jnp.abs(diagonal(self.Q))
        price = jnp.abs(diagonal(self.R)) + jnp.sum(self.B**2 * seen[:, None], axis=0)
        return balanced_units(self.A, jnp.sum(ratio(self.B**2, price[None]), axis=1), seen)

    def in_units(self, units: Float[Array, " n"]) -> "Riccati":
        """The same problem for `x / units`."""
        (A, B, Q, R, S), d = self, units[:, None]
        return Riccati(A * d.T / d, B / d, Q * (d * d.T), R, S * d)

    def explain(self) -> str:
        """Why there is no stabilising solution."""
        if not is_stabilisable(self.A, self.B):
            return (
                "(A, B) is not stabilisable: the inputs do not reach a mode that is on or outside "
                "the unit circle. Add an input that does, or remove the mode."
            )
        return (
            "The Riccati equation has no stabilising solution for these weights. Either Q ignores "
            "a mode on the unit circle, or Q or R is too indefinite, or R is singular and makes it "
            "free to leave a mode there."
        )


@settled
def solve_dare(A: Any, B: Any, Q: Any, R: Any, S: Any = None) -> Square:
    """Return the stabilising solution P of the discrete algebraic Riccati equation.

        P = A'PA - (A'PB + S) (R + B'PB)^-1 (B'PA + S') + Q

    The arguments mean what they do in SciPy. A and R may be singular, and Q and R indefinite.
    Derivatives are implicit, to any order.

    A singular R can put a pole of the optimal loop exactly on the unit circle. P is then the limit
    of the stabilising solutions, good to half the digits, and has no derivative.

    Raises:
        StabilityError: there is no such solution. Under a transformation P is NaN instead.
        PrecisionError: rounding in this dtype could spoil the third digit of P.
    """
    A, B = read_pair(A, B)
    n, m = B.shape
    Q, R = read_symmetric(Q, "Q", (n, n)), read_symmetric(R, "R", (m, m))
    given = A, B, Q, R, None if S is None else read_array(S, "S", (n, m))
    P, error = _solve(*given)
    return accurate(P, error, lambda: compiled(_problem)(*given).explain())


def read_pair(A: Any, B: Any) -> tuple[Square, Float[Array, "n m"]]:
    """Check the matrices of a plant that has states and inputs."""
    A = read_dynamics(A)
    B = read_array(B, "B", (len(A), "m"))
    as_count(B.shape[1], "The number of inputs, B's columns,", least=1)
    return A, B


def _problem(*given: Any) -> Riccati:
    A, B, Q, R, S = cast(given, float_dtype(given))
    return Riccati(A, B, symmetric(Q), symmetric(R), jnp.zeros_like(B) if S is None else S)


@jax.jit
@precise
def _solve(*given: Array | None) -> tuple[Square, Error]:
    return stabilising_solution(_problem(*given), True)


@compiled
def is_stabilisable(A: Square, B: Array) -> Bool[Array, ""]:
    """Whether some gain stabilises the pair, as far as this dtype can tell."""
    reach = jnp.max(jnp.abs(B), axis=0, keepdims=True)
    A, B, Q, R, S = _problem(A, ratio(B, reach), 0 * A, jnp.eye(B.shape[1], dtype=B.dtype), None)
    units = balanced_units(A, jnp.sum(B**2, axis=1), Q[0])
    return stabilising_solution(Riccati(A, B, jnp.diag(units**-2), R, S))[1] < 1


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def stabilising_solution(problem: Riccati, or_limit: bool = False) -> tuple[Square, Error]:
    """P and an estimate of its relative error. Both are NaN where there is no solution.

    `or_limit` allows the pole on the unit circle that `solve_dare` describes.
    """
    units = problem.units()
    P, error = _search(problem.in_units(units), or_limit)
    return nan_unless(~jnp.isnan(error), P / jnp.outer(units, units)), error


@stabilising_solution.defjvp
@precise
def _(
    or_limit: bool, primals: tuple[Riccati], tangents: tuple[Riccati]
) -> tuple[tuple[Square, Error], Any]:
    (problem,) = primals
    P, error = stabilising_solution(problem, or_limit)
    K = problem.gain(P)
    # The gain is optimal, so its own change has no first-order effect.
    _, forcing = jax.jvp(lambda problem: problem.step(P, K), primals, tangents)
    return (P, error), (lyapunov(problem.closed(K), forcing), jnp.zeros_like(error))


class _Search(NamedTuple):
    rounds: Array
    start: Square
    restarts: Array
    done: Array
    best: Square
    error: Error
    stabilisable: Array
    marginal: Square  # a root with a pole on the unit circle, or NaN


@compiled
def _search(problem: Riccati, or_limit: bool) -> tuple[Square, Error]:
    """Run the recursion from Q to its limit, then again from there until rounding is all that is
    left. Most problems take one round.

    A round may break down, or reach a root that does not stabilise. The next then starts afresh
    from a positive definite matrix, which leads to the stabilising root whatever Q's rank.
    """
    A, B, Q, R, _ = problem
    eps, identity = jnp.finfo(A.dtype).eps, jnp.eye(len(A), dtype=A.dtype)
    scale = jnp.max(jnp.abs(Q))
    scale = jnp.where(scale > 0, scale, ratio(jnp.max(jnp.abs(R)), jnp.sum(B**2)))

    singular = or_limit and ~jnp.all(8 * eps * jnp.abs(diagonal(inverse(R)) * diagonal(R)) < 1)

    def improve(search: _Search) -> _Search:
        P = recursion_limit(problem, search.start)
        K = problem.gain(P)
        F = problem.closed(K)
        forcing, misfit = rounding_forcing(P, Q, (A**2 + F**2) / 2, problem.step(P, K) - P)
        bound = accumulated(F, forcing)
        # A root on the unit circle looks stable by as much as it is wrong.
        robust = is_stable(problem.closed(problem.gain(P - 3 * bound)))
        error = nan_unless(robust, share_of(bound, P, Q))

        failed = ~jnp.isfinite(error)
        better = ~search.done & ~failed & ~(error >= search.error)
        # Another round cannot help once the residual is rounding, unless it hides a slow mode.
        is_root = misfit <= 4 * len(A) ** 0.5 * eps
        done = (error <= eps**0.6) | is_root & (error <= TOLERANCE)
        marginal = search.marginal
        if or_limit:
            wanted = singular & is_root & ~done & jnp.isnan(marginal[0, 0])
            wanted &= is_stable(jnp.where(wanted, (1 - 2 * eps**0.5) * F, 0))
            marginal = jnp.where(wanted, P, marginal)
        nudge = scale * eps ** ((1 - search.restarts.astype(A.dtype)) / 4)
        return _Search(
            search.rounds + 1,
            jnp.where(failed, Q + nudge * identity, P),
            search.restarts + failed,
            search.done | done,
            jnp.where(better, P, search.best),
            jnp.where(better, error, search.error),
            search.stabilisable | jnp.isfinite(bound[0, 0]),
            marginal,
        )

    # A problem that is already NaN must not hold up the rest of its batch.
    spoilt = jnp.isnan(sum(jnp.sum(matrix) for matrix in problem))
    zero, none = jnp.int32(0), jnp.full_like(Q, jnp.nan)
    found = jax.lax.while_loop(
        lambda search: (search.rounds < _MOST_ROUNDS) & in_any_run(~search.done),
        improve,
        _Search(zero, Q, zero, spoilt, none, none[0, 0], jnp.bool_(False), none),
    )
    is_limit = ~(found.error <= TOLERANCE) & found.stabilisable & jnp.isfinite(found.marginal[0, 0])
    return jnp.where(is_limit, found.marginal, found.best), jnp.where(
        is_limit, eps**0.5, found.error
    )


def recursion_limit(problem: Riccati, start: Square, rising: bool = False) -> Square:
    """Where the recursion leads from `start`, by the structure-preserving doubling algorithm.

    The distance X from `start` solves `X = F' X (I + G X)^-1 F + H`. If the recursion should be
    `rising`, the result is NaN unless it converges, and is so as soon as it is seen to fall.
    """
    dtype, softness = start.dtype, inverse(problem.curvature(start))
    K, G = product(softness, problem.coupling(start)), product(problem.B, softness, problem.B.T)
    identity, negligible = jnp.eye(len(start), dtype=dtype), jnp.finfo(dtype).eps

    def unfinished(carry: tuple[Array, ...]) -> Bool[Array, ""]:
        count, F, _, _ = carry
        return (count < most_doublings(dtype)) & in_any_run(jnp.sum(F**2) > negligible)

    def double(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, F, G, H = carry
        W = inverse(identity + product(G, H))
        solved = product(W, F)
        later = H + product(F.T, H, solved)
        if rising:
            # The whole value is compared, since H alone may be nothing but the start's rounding.
            solved = nan_unless(jnp.trace(start + later) >= 0.99 * jnp.trace(start + H), solved)
        return count + 1, product(F, solved), G + product(F, W, G, F.T), later

    first = jnp.int32(0), problem.closed(K), G, problem.step(start, K) - start
    _, F, _, H = jax.lax.while_loop(unfinished, double, first)
    return nan_unless(not rising or jnp.sum(F**2) <= negligible, start + symmetric(H))
