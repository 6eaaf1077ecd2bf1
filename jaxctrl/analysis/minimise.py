"""The search behind the comparators in hindsight.

It is L-BFGS with the weak Wolfe conditions, which unlike the strong ones of optax's can be met at a
kink (Lewis and Overton, "Nonsmooth optimization via quasi-Newton methods").
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxctrl.base.numerics import ratio
from jaxctrl.base.shortcuts import change_in
from jaxctrl.base.tracing import choose, precise
from jaxctrl.core.cost import Scalar

Objective = Callable[[Float[Array, "m d"]], Scalar]
Vector = Float[Array, " size"]
Flag = Bool[Array, ""]

_PAIRS = 30  # the steps that the curvature is learned from
_ROUND = 10  # the iterations over which progress is judged
_MOST_ITERATIONS, _MOST_TRIALS = 1000, 30
# A step must save the first share of what its slope promises, and leave at most the second of it.
_SAVING, _FLATTENING = 1e-4, 0.9
# Kinks make the last digits slow. A search that runs out of iterations counts as settled if its
# last round gained less than this share of what it gained in all.
_SETTLED = 1e-4


class Minimum(NamedTuple):
    point: Float[Array, "m d"]
    value: Scalar
    settled: Flag


class _Probe(NamedTuple):
    point: Vector
    value: Scalar
    gradient: Vector


class _Curvature(NamedTuple):
    """Recent steps S and the changes Y that they made to the gradient, in a ring.

    `inverse` is that of the triangle of `S Y'`, which turns the two loops of L-BFGS into products.
    """

    S: Float[Array, "pairs size"]
    Y: Float[Array, "pairs size"]
    inverse: Float[Array, "pairs pairs"]
    scale: Scalar

    def direction(self, gradient: Vector) -> Vector:
        S, Y, inverse, scale = self
        shares = inverse @ (S @ gradient)
        rest = scale * (gradient - shares @ Y)
        return -rest - (jnp.sum(S * Y, axis=1) * shares - Y @ rest) @ inverse @ S

    def learn(self, count: Int[Array, ""], s: Vector, y: Vector) -> "_Curvature":
        is_new = jnp.arange(_PAIRS, dtype=count.dtype) == count % _PAIRS
        kept = jnp.where(is_new[:, None] | is_new[None], 0, self.inverse)
        column = ratio(jnp.where(is_new, 1, -kept @ (self.S @ y)), s @ y)
        return _Curvature(
            jnp.where(is_new[:, None], s[None], self.S),
            jnp.where(is_new[:, None], y[None], self.Y),
            jnp.where(is_new[None], column[:, None], kept),
            jnp.where(s @ y > 0, ratio(s @ y, y @ y, self.scale), self.scale),
        )


class _Search(NamedTuple):
    iterations: Int[Array, ""]
    at: _Probe
    curvature: _Curvature
    values: Float[Array, " round"]  # before each of the last iterations
    stuck: Flag  # whether the last line search failed
    done: Flag


def minimise(objective: Objective, start: Float[Array, "m d"]) -> Minimum:
    """For well-scaled variables. The objective may be NaN where it is not allowed."""
    eps = jnp.finfo(start.dtype).eps
    evaluate = jax.jit(jax.value_and_grad(lambda flat: objective(flat.reshape(start.shape))))
    value, gradient = evaluate(start.ravel())
    unit = ratio(1, jnp.abs(value), otherwise=1)
    first = _Probe(start.ravel(), unit * value, unit * gradient)

    def probe(point: Vector) -> _Probe:
        return _Probe(point, *(unit * part for part in evaluate(point)))

    def iterate(now: _Search) -> _Search:
        at, ok = _line_search(probe, now.at, now.curvature.direction(now.at.gradient))
        moves = at.point - now.at.point, at.gradient - now.at.gradient
        curvature = choose(ok, now.curvature.learn(now.iterations, *moves), blank)
        promised = -at.gradient @ curvature.direction(at.gradient)
        # A promise is too small by as much as the curvature is wrong, so it must be far below eps.
        done = ok & (promised <= eps**1.2 * jnp.abs(at.value)) | ~ok & now.stuck
        values = jnp.append(now.values[1:], now.at.value)
        done |= values[0] - at.value <= 4 * eps * jnp.abs(at.value)
        return _Search(now.iterations + 1, at, curvature, values, ~ok, done)

    def unfinished(now: _Search) -> Flag:
        return ~now.done & (now.iterations < _MOST_ITERATIONS)

    ring, square = (jnp.zeros((_PAIRS, width), start.dtype) for width in (start.size, _PAIRS))
    blank = _Curvature(ring, ring, square, jnp.asarray(0.5, start.dtype))
    unknown = jnp.full(_ROUND, jnp.inf, start.dtype)
    begin = _Search(jnp.int32(0), first, blank, unknown, jnp.bool_(True), jnp.bool_(False))
    end = jax.lax.while_loop(unfinished, iterate, begin)
    best, least = end.at.point.reshape(start.shape), end.at.value
    gained = first.value - least
    settled = end.done | (end.values[0] - least <= _SETTLED * gained)
    settled &= jnp.isfinite(least) & jnp.isfinite(end.at.gradient).all()
    # A search down an endless slope stalls too, when its steps are lost in rounding.
    settled &= ~(least - unit * objective(2 * best - start) > jnp.abs(gained) / 2 + _SETTLED)
    return Minimum(best, least / unit, settled)


def _line_search(
    probe: Callable[[Vector], _Probe], start: _Probe, direction: Vector
) -> tuple[_Probe, Flag]:
    """Bracket a step that meets both conditions. Failing that, the longest that met the first."""
    slope = start.gradient @ direction
    rounding = 4 * jnp.finfo(slope.dtype).eps * jnp.abs(start.value)

    def narrow(last: tuple) -> tuple:
        count, length, short, long, best, _ = last
        trial = probe(start.point + length * direction)
        left, saved = trial.gradient @ direction, start.value - trial.value
        # A saving that is lost in rounding still shows in the slopes.
        saves = jnp.where(
            jnp.abs(saved) <= rounding,
            left < -_FLATTENING * slope,
            saved > -_SAVING * length * slope,
        )
        saves &= jnp.isfinite(left + saved)
        short, long = jnp.where(saves, length, short), jnp.where(saves, long, length)
        length = jnp.where(jnp.isinf(long), 4 * short, short + (long - short) / 3)
        met = saves & (left >= _FLATTENING * slope)
        return count + 1, length, short, long, choose(saves, trial, best), met

    def unfinished(last: tuple) -> Flag:
        return ~last[-1] & (last[0] < _MOST_TRIALS) & (slope < 0)

    one = jnp.ones_like(slope)
    first = jnp.int32(0), one, 0 * one, jnp.inf * one, start, jnp.bool_(False)
    return jax.lax.while_loop(unfinished, narrow, first)[-2:]


def as_implicit(objective: Objective, point: Float[Array, "m d"]) -> Float[Array, "m d"]:
    """Give a minimiser the derivatives that follow from its gradient being zero.

    `lax.custom_root` would trace them even where none is taken, for a third of a first call's time.
    """
    return _stationary(eqx.filter_closure_convert(objective, point), point)


@eqx.filter_custom_jvp
def _stationary(objective: Objective, point: Array) -> Array:
    return point


@_stationary.def_jvp
@precise
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    objective, point = primals[0], _stationary(*primals)

    @precise
    def solve(hessian: Callable[[Array], Array], push: Array) -> Array:
        tolerance = float(jnp.finfo(push.dtype).eps) ** 0.6
        return jax.scipy.sparse.linalg.cg(hessian, push, tol=tolerance)[0]

    push = change_in(lambda f, x: jax.grad(f)(x), (objective, point), tangents[:1])
    hessian = jax.linearize(jax.grad(objective), point)[1]
    return point, jax.lax.custom_linear_solve(hessian, -push, solve, symmetric=True)
