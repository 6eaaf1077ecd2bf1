"""The least point of a quadratic in a box."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.base.numerics import ratio, times
from jaxctrl.linalg.dense import Square, cholesky, diagonal, product

Vector = Float[Array, " n"]


class BoxMinimum(NamedTuple):
    point: Vector
    held: Bool[Array, " n"]
    inverse: Square  # of the free entries' curvature, and zero elsewhere


def pushed_out(point: Vector, slope: Vector, low: Vector, high: Vector) -> Bool[Array, " n"]:
    """The entries on a wall that descending the slope would not move inward."""
    return ((point <= low) & (slope >= 0)) | ((point >= high) & (slope <= 0))


def minimum_holding(
    curvature: Square, slope: Vector, start: Vector, held: Bool[Array, " n"]
) -> BoxMinimum:
    """Minimise `d' curvature d + slope' d`, for `d = point - start`, with d zero where `held`.

    The result is NaN unless the curvature of the other entries is positive definite.
    """
    fixed = held[:, None] | held[None]
    root = cholesky(jnp.where(fixed, jnp.eye(len(held), dtype=slope.dtype), curvature))[1]
    inverse = jnp.where(fixed, 0, product(root.T, root))
    return BoxMinimum(start - times(inverse, slope) / 2, held, inverse)


def box_minimum(
    curvature: Square, slope: Vector, start: Vector, low: Vector, high: Vector
) -> BoxMinimum:
    """The same for `low <= point <= high`, by an active set. `start` must lie in the box."""
    index, stuck = jnp.arange(len(start)), pushed_out(start, slope, low, high)

    def slope_at(point: Vector) -> Vector:
        return slope + 2 * times(curvature, point - start)

    if len(start) == 1:
        point, _, inverse = minimum_holding(curvature, slope, start, stuck)
        held = (point <= low) | (point >= high)
        return BoxMinimum(jnp.clip(point, low, high), held, inverse * ~held[None])

    def change_one(carry: tuple) -> tuple:
        """Go toward the free entries' minimum. Hold one that meets a wall, or else release one."""
        count, _, (point, held, _) = carry
        goal, _, inverse = minimum_holding(curvature, slope_at(point), point, held)
        wall = jnp.clip(goal, low, high)
        reach = ratio(jnp.abs(wall - point), jnp.abs(goal - point), otherwise=1)
        blocked = (wall != goal) & (reach <= reach.min())
        partway = jnp.clip(point + reach.min() * (goal - point), low, high)
        point = jnp.where(blocked, wall, partway)
        regrets = held & ~pushed_out(point, slope_at(point), low, high) & ~blocked.any()
        gains = ratio(slope_at(point) ** 2, jnp.abs(diagonal(curvature)), otherwise=jnp.inf)
        released = regrets & (index == jnp.argmax(jnp.where(regrets, gains, -1)))
        moving = (blocked | released).any()
        return count + 1, moving, BoxMinimum(point, (held | blocked) & ~released, inverse)

    def unfinished(carry: tuple) -> Bool[Array, ""]:
        return carry[1] & (carry[0] < 4 * len(start))  # rounding could make it cycle

    first = BoxMinimum(start, stuck, curvature)
    return jax.lax.while_loop(unfinished, change_one, (0, True, first))[2]
