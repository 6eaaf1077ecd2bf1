"""Measure a convex cost along the line from no policy to a candidate, from its slopes alone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.base.numerics import inverse_root, ratio
from jaxctrl.controllers.online.features import Policy
from jaxctrl.controllers.online.learner import IdealCost, Point
from jaxctrl.controllers.quadratic import Weights
from jaxctrl.core.cost import Scalar, beside, least_slope

# How far beyond the candidate a secant is believed. A cost may be straight up to a kink.
_MOST_EXTRAPOLATION = 4
# The share of the line, to either side of the candidate, that counts as close to it.
_NEAR = 0.1


class Secants(NamedTuple):
    """Measurements that can be summed over steps."""

    bend: Scalar  # the cost's curvature along the line
    near_bend: Scalar  # the same, close to the candidate
    modelled_bend: Scalar  # the curvature for the quadratic weights
    descent: Scalar  # minus the slope at no policy, as the bend implies it
    steepness: Scalar  # with `height`, a first guess at the stiffness, after Polyak
    height: Scalar

    @property
    def trust(self) -> Scalar:
        """The multiple of the candidate, between zero and one, that would have cost least."""
        descent = jnp.maximum(self.descent, 0)
        return ratio(descent, jnp.maximum(self.bend, descent))

    @property
    def stiffness(self) -> Scalar:
        """The cost's curvature as a multiple of the quadratic weights."""
        guess = ratio(self.steepness, self.height)
        bend = jnp.maximum(self.bend, jnp.abs(self.descent) / _MOST_EXTRAPOLATION)
        # Kinks crowd round a good candidate. Meet their curvature halfway, as few steps show it.
        bend *= jnp.sqrt(jnp.maximum(ratio(self.near_bend, bend), 1))
        measured = ratio(jnp.where(self.bend > 0, bend, 0), self.modelled_bend)
        # A cost that is zero yet slopes gives no scale. Any candidate then serves to measure one.
        return jnp.where(measured > 0, measured, jnp.where(guess > 0, guess, 1))


def survey(
    loss: IdealCost, candidate: Policy, trust: Scalar, weights: Weights
) -> tuple[Policy, Secants, Bool[Array, ""]]:
    """The gradient at `trust * candidate`, the secants, and whether the origin is on a slope."""
    y = loss.past.natural
    natural = jnp.concatenate([y, -loss.counterfactual.K @ y])
    # The point is affine in the policy, so one pass gives it all along the line.
    undisturbed = loss.past._replace(natural=jnp.zeros_like(y))
    change, pull_back = jax.vjp(
        lambda policy: jnp.concatenate(loss.counterfactual.point(undisturbed, policy)), candidate
    )
    played = natural + trust * change
    line = [natural + multiple * change for multiple in (1 - _NEAR, 1, 1 + _NEAR)]
    slopes, at_origin = _slopes(loss, jnp.stack([natural, played, *line]))
    at_natural, slope, before, at_candidate, beyond = slopes

    bend = (at_candidate - at_natural) @ change
    direction = slope * inverse_root(slope @ slope)
    value = loss.at(_split(loss, played))
    secants = Secants(
        bend=bend,
        near_bend=(beyond - before) @ change / (2 * _NEAR),
        modelled_bend=change @ weights @ change,
        descent=trust * bend - slope @ change,
        steepness=slope @ slope,
        height=2 * jnp.abs(value) * (direction @ weights @ direction),
    )
    return pull_back(slope)[0], secants, jnp.any(at_origin != 0)


def _slopes(loss: IdealCost, points: Float[Array, "k n+m"]) -> tuple[Array, Array]:
    """The cost's slopes at some points, and at the origin.

    A run rests exactly at the origin until it is disturbed, and `abs` claims a slope of one there.
    So the origin's slope is the least between those just to either side.
    """
    aside = beside(jnp.zeros_like(points[0]))[None]
    slopes = jnp.hstack(jax.vmap(loss.slope)(_split(loss, jnp.vstack([points, aside, -aside]))))
    least = least_slope(slopes[-2:])
    # A slope that is already zero is kept, and its derivative with it.
    resting = jnp.all(points == 0, axis=1, keepdims=True) & (slopes[:-2] != 0)
    return jnp.where(resting, least[None], slopes[:-2]), least


def _split(loss: IdealCost, joined: Float[Array, "*k n+m"]) -> Point:
    n = len(loss.past.natural)
    return joined[..., :n], joined[..., n:]
