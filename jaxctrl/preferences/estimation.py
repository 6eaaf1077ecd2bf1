"""A user's first preference, from the ratings that they gave while it moved."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.analysis.minimise import as_implicit
from jaxctrl.base.checks import as_series, check_covers, with_shape
from jaxctrl.base.errors import InputError, checked
from jaxctrl.base.kernels import hot_loop
from jaxctrl.base.lanes import lanewise
from jaxctrl.base.tracing import cast, choose, compiled, float_dtype
from jaxctrl.core.cost import Scalar
from jaxctrl.core.system import Time
from jaxctrl.linalg.dense import cholesky, inverse
from jaxctrl.preferences.sphere import Direction, as_directions, inner, unit
from jaxctrl.preferences.users import User, as_user

_SEARCHES = 4  # how many of the guesses are refined
_MOST_STEPS = 100


class PreferenceEstimate(NamedTuple):
    """The preference before the first rating and after the last.

    `standard_error` is the first one's, in radians, to first order in the noise. The noise's
    variance is taken from the residuals.
    """

    initial: Direction
    current: Direction
    standard_error: Scalar


def estimate_preference(user: User, items: Any, ratings: Any) -> PreferenceEstimate:
    """The first preference that best explains the ratings, by least squares through the dynamics.

    Args:
        user: the dynamics, which are known.
        items: what was shown from step 0, one a row; a run's `actions`.
        ratings: one for each item; a run's `observations`.

    Raises:
        InputError: the items do not determine the preference.
    """
    items = as_directions(items, "items", ("T", as_user(user).state_dim))
    ratings = with_shape(as_series(ratings, "ratings", 1), "ratings", (len(items), 1))
    check_covers(len(items), {"user": user.steps})
    error = InputError(
        f"items do not determine the first preference. They must span all {user.state_dim} "
        "dimensions, and do so before the user has forgotten it: show varied items early."
    )
    return checked(*_estimate(user, items, ratings), error)


@compiled
def _estimate(
    user: User, items: Float[Array, "T d"], ratings: Float[Array, "T 1"]
) -> tuple[PreferenceEstimate, Bool[Array, ""]]:
    user, items, ratings = cast((user, items, ratings), float_dtype((user, items, ratings)))
    problem = user, items, ratings[:, 0]
    known = jax.lax.stop_gradient(problem)

    guesses = _guesses(*known[1:])
    misfits = lanewise(lambda guess: _misfit(*known, guess), guesses)
    points, misfits = jax.lax.map(
        lambda guess: _descend(*known, guess), guesses[jnp.argsort(misfits)[:_SEARCHES]]
    )
    best = points[jnp.nanargmin(misfits)][None]
    initial = unit(as_implicit(lambda point: _misfit(*problem, point[0]), best)[0])
    slopes, (residuals, current) = _linearised(*problem, initial)
    # Ratings say nothing about the length, so that direction is filled in and taken out again.
    filler = jnp.sum(slopes**2)
    information = slopes.T @ slopes + filler * jnp.outer(initial, initial)
    variance = residuals @ residuals / max(len(items) - len(initial) + 1, 1)
    error = jnp.sqrt(variance * (jnp.trace(inverse(information)) - 1 / filler))
    # Items in a plane leave the slopes intact, but cannot tell a preference from its mirror image.
    determined = _is_definite(information) & _is_definite(items.T @ items)
    return PreferenceEstimate(initial, current, error), determined & jnp.isfinite(variance)


@jax.jit
def _replay(user: User, items: Array, ratings: Array, x0: Direction) -> tuple[Array, Direction]:
    """What the ratings miss by, and the last preference."""

    def step(x: Direction, row: tuple[Direction, Time]) -> tuple[Direction, Scalar]:
        return user.step(x, row[0], jnp.zeros_like(x), row[1]), inner(x, row[0])

    rows = items, jnp.arange(len(items), dtype=jnp.int32)
    last, expected = hot_loop(lambda: jax.lax.scan(step, unit(x0), rows))
    return expected - ratings, last


@jax.jit
def _linearised(*problem: Any) -> tuple[Float[Array, "T d"], tuple[Array, Direction]]:
    """The slopes of the misses in the first preference, and `_replay`."""

    def misses(x0: Direction) -> tuple[Array, tuple[Array, Direction]]:
        return (found := _replay(*problem[:-1], x0))[0], found

    return jax.jacfwd(misses, has_aux=True)(problem[-1])


def _misfit(user: User, items: Array, ratings: Array, point: Direction) -> Scalar:
    residuals, _ = _replay(user, items, ratings, point)
    # The second term fixes the length, which the first ignores.
    return residuals @ residuals + (point @ point - 1) ** 2


def _descend(user: User, items: Array, ratings: Array, start: Direction) -> tuple[Array, Scalar]:
    """Levenberg and Marquardt's method on the sphere. It gives the best point and its misfit."""
    eps, identity = jnp.finfo(start.dtype).eps, jnp.eye(len(start), dtype=start.dtype)

    def iterate(carry: tuple) -> tuple:
        count, trial, damping, kept = carry
        slopes, (residuals, _) = _linearised(user, items, ratings, trial)
        better = (misfit := residuals @ residuals) < kept[1]
        kept = choose(better, (trial, misfit, slopes.T @ slopes, residuals @ slopes), kept)
        point, misfit, curvature, slope = kept
        damping = jnp.where(
            better, jnp.maximum(damping / 10, 8 * eps), 10 * jnp.maximum(damping, 1e-4)
        )
        filler = jnp.trace(curvature) * (damping * identity + jnp.outer(point, point))
        step = inverse(curvature + filler) @ slope
        worthwhile = (step @ slope > 8 * eps * misfit) & (step @ step > (8 * eps) ** 2)
        return jnp.where(worthwhile, count + 1, _MOST_STEPS), unit(point - step), damping, kept

    unrated = start, jnp.array(jnp.inf, start.dtype), identity, jnp.zeros_like(start)
    first = jnp.int32(0), start, jnp.array(1e-3, start.dtype), unrated
    return jax.lax.while_loop(lambda carry: carry[0] < _MOST_STEPS, iterate, first)[3][:2]


def _guesses(items: Float[Array, "T d"], ratings: Float[Array, " T"]) -> Float[Array, "guesses d"]:
    """Fits that take the preference as still for the first 1, 2, 4, ... steps, and the axes."""
    steps, d = items.shape
    axes = jnp.eye(d, dtype=items.dtype)

    def fit(squares: Array, moment: Direction) -> Direction:
        return unit(inverse(squares + axes / d) @ moment)

    ends = [2**k for k in range(steps.bit_length() + 1)]
    sums = [(items[:end].T @ items[:end], ratings[:end] @ items[:end]) for end in ends]
    fits = jax.vmap(fit)(*map(jnp.stack, zip(*sums, strict=True)))
    return jnp.concatenate([fits, -fits, axes, -axes])


def _is_definite(gram: Float[Array, "d d"]) -> Bool[Array, ""]:
    """Whether the least eigenvalue stands clear of rounding."""
    gram = jax.lax.stop_gradient(gram)
    rounding = 4 * jnp.finfo(gram.dtype).eps * jnp.trace(gram)
    return jnp.isfinite(cholesky(gram - rounding * jnp.eye(len(gram), dtype=gram.dtype))[0]).all()
