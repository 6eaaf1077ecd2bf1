"""Measure a convex cost along the lines between candidate policies, from its slopes alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.base.kernels import rowwise
from jaxctrl.base.numerics import inner, inverse_root, ratio, squared, times
from jaxctrl.controllers.online.curvature import Curvature
from jaxctrl.controllers.online.features import Policy
from jaxctrl.controllers.online.learner import IdealCost, Point
from jaxctrl.core.cost import Scalar, beside, least_slope
from jaxctrl.core.system import State
from jaxctrl.linalg.dense import diagonal

# How far beyond the candidate a secant is believed. A cost may be straight up to a kink.
_MOST_EXTRAPOLATION = 4
# The share of the line, to either side of the candidate, that counts as close to it.
_NEAR = 0.1
_BENEFIT_OF_DOUBT = 1.2
_AGREED = 0.003  # leaders whose actions differ by this share are hardly worth telling apart


class Line(NamedTuple):
    """A parabola along a line, for the cost and for half the change in LQR's cost to go."""

    bend: Scalar
    descent: Scalar  # minus the slope at the line's start, as the bend implies it
    bend_to_go: Scalar
    descent_to_go: Scalar

    def best_share(self, stiffness: Scalar) -> Scalar:
        """The point of the line, from zero to one, that would have cost least."""
        descent = jnp.maximum(self.descent + stiffness * self.descent_to_go, 0)
        return ratio(descent, jnp.maximum(self.bend + stiffness * self.bend_to_go, descent))


class Secants(NamedTuple):
    """Measurements that can be summed over steps. The candidate is a blend of the two leaders."""

    outward: Line  # from no policy to the candidate
    across: Line  # from the lasting leader to the recent one
    unsure_descent: Scalar  # the outward descent, unless the cost is known to be quadratic
    near_bend: Scalar  # the outward bend, close to the candidate
    modelled_bend: Scalar  # the outward bend of the quadratic weights
    steepness: Scalar  # with `height`, a first guess at the stiffness, after Polyak
    height: Scalar
    played_size: Scalar  # of the point, by the quadratic weights
    natural_size: Scalar  # the same under K alone

    @classmethod
    def zeros(cls, dtype: jnp.dtype) -> "Secants":
        zero = jnp.zeros((), dtype)
        return cls(Line(*[zero] * 4), Line(*[zero] * 4), *[zero] * 7)

    @property
    def unexplained(self) -> Scalar:
        """The share of K's cost that learning has left: a measure of the noise that is fitted."""
        return ratio(self.played_size, jnp.maximum(self.natural_size, self.played_size), 1)

    @property
    def trust(self) -> Scalar:
        # The sums remember cruder candidates than the present one, so they are rounded up.
        return jnp.minimum(_BENEFIT_OF_DOUBT * self.outward.best_share(self.stiffness), 1)

    @property
    def blend(self) -> Scalar:
        return self.across.best_share(self.stiffness)

    @property
    def stiffness(self) -> Scalar:
        """The cost's curvature as a multiple of the quadratic weights; zero until it shows."""
        return ratio(jnp.maximum(self.outward.bend, 0), self.modelled_bend)

    @property
    def safe_stiffness(self) -> Scalar:
        """A stiffness to divide a gradient by."""
        line, guess = self.outward, ratio(self.steepness, self.height)
        bend = jnp.maximum(line.bend, jnp.abs(self.unsure_descent) / _MOST_EXTRAPOLATION)
        # Kinks crowd round a good candidate. Meet their curvature halfway, as few steps show it.
        bend *= jnp.sqrt(jnp.maximum(ratio(self.near_bend, bend), 1))
        measured = ratio(jnp.where(line.bend > 0, bend, 0), self.modelled_bend)
        # A cost that is zero yet slopes gives no scale. Any candidate then serves to measure one.
        return jnp.where(measured > 0, measured, jnp.where(guess > 0, guess, 1))


def survey(
    loss: IdealCost,
    w: State,
    policy: Policy,
    trials: tuple[Float[Array, " n+m"], ...],
    known: Secants,
    curvature: Curvature,
) -> tuple[tuple[Policy, ...], Secants, Bool[Array, ""]]:
    """Measure one step. `trials` is how far each leader's own actions would have moved the point.

    Returns the gradients at `policy` of the cost and of half the change in the cost to go, the
    secants, and whether the origin is on a slope.
    """
    y, trust, blend, weights = loss.past.natural, known.trust, known.blend, curvature.weights
    natural = jnp.concatenate([y, -times(loss.counterfactual.K, y)])
    ideal, pull_back = jax.vjp(lambda policy: jnp.concatenate(loss.point(policy)), policy)
    apart = trials[1] - trials[0]
    change = trials[0] + blend * apart
    line = [natural + multiple * change for multiple in (0, trust, 1 - _NEAR, 1, 1 + _NEAR)]
    slopes, at_origin = _slopes(
        loss, jnp.stack([ideal, *line, *(natural + trial for trial in trials)])
    )
    at_ideal, at_natural, played, before, at_candidate, beyond, at_lasting, at_recent = slopes
    kick = curvature.E @ w

    def along(start: Array, step: Array, bend: Scalar, share: Scalar, slope: Array) -> Line:
        turn = curvature.G @ step
        to_go = inner(turn, step), -inner(turn, start) - inner(kick, step)
        return Line(bend, share * bend - inner(slope, step), *to_go)

    # The blend would leap about where the cost is flat between the leaders, or they nearly agree.
    modelled = squared(change, weights)
    least_gap = known.safe_stiffness * (squared(apart, weights) + _AGREED**2 * modelled)
    gap = jnp.maximum(inner(at_recent - at_lasting, apart), least_gap)
    downhill = ratio(played, diagonal(weights))
    steepness = inner(played, downhill)
    direction = downhill * inverse_root(steepness)
    value = loss.at(loss.charged(_split(loss, line[1])))
    outward = along(natural, change, inner(at_candidate - at_natural, change), trust, played)
    secants = Secants(
        outward=outward,
        across=along(natural + trials[0], apart, gap, blend, at_candidate),
        unsure_descent=outward.descent * (loss.cost.quadratic_weights() is None),
        near_bend=inner(beyond - before, change) / (2 * _NEAR),
        modelled_bend=modelled,
        steepness=steepness,
        height=2 * jnp.abs(value) * squared(direction, weights),
        played_size=squared(line[1], weights),
        natural_size=squared(natural, weights),
    )
    gradients = *pull_back(at_ideal), *pull_back(curvature.G @ ideal + kick)
    return gradients, secants, jnp.any(at_origin != 0)


def _slopes(loss: IdealCost, points: Float[Array, "k n+m"]) -> tuple[Array, Array]:
    """The cost's slopes at some points, and at the origin.

    A run rests exactly at the origin until it is disturbed, and `abs` claims a slope of one there.
    So the origin's slope is the least between those just to either side.
    """

    def each(function: Callable[[Point], Point], rows: Array) -> Array:
        return rowwise(lambda row: jnp.hstack(function(_split(loss, row))), rows)

    charged, pull_back = jax.vjp(
        lambda x: x if loss.sensor is None else each(loss.charged, x), points
    )
    aside = beside(jnp.zeros_like(charged[0]))[None]
    slopes = each(loss.slope, jnp.vstack([charged, aside, -aside]))
    least = least_slope(slopes[-2:])
    # A slope that is already zero is kept, and its derivative with it.
    resting = jnp.all(charged == 0, axis=1, keepdims=True) & (slopes[:-2] != 0)
    return pull_back(jnp.where(resting, least[None], slopes[:-2]))[0], least


def _split(loss: IdealCost, joined: Float[Array, "*k size"]) -> Point:
    m = len(loss.counterfactual.K)
    return joined[..., :-m], joined[..., -m:]
