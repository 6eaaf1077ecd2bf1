"""The policies that minimise the summed models of past costs: over all steps, and recent ones."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.numerics import RunningSum, inverse_root, ratio
from jaxctrl.controllers.online.features import Features, Policy
from jaxctrl.controllers.online.secants import Secants
from jaxctrl.linalg.dense import diagonal, solve_definite

# A feature whose square exceeds its usual one by this factor has changed its scale.
_SURPRISE = 16


class Block(NamedTuple):
    """The steps since the last fit."""

    features: Float[Array, "k d"]
    filtered: Float[Array, "k d"] | None  # the features as the loop passes them, if K is not LQR's
    actions: Float[Array, "k m"]
    gradients: Float[Array, "2 m d"]  # of the costs, and of the changes in the cost to go


class Leader(NamedTuple):
    """Sums over earlier blocks, and the policy that they lead to."""

    covariance: RunningSum  # flat, or XLA may transpose it at every step to suit LAPACK
    anchor: RunningSum
    gradients: RunningSum
    energy: Features
    power: Features  # a feature's square, averaged with itself as weight: silence leaves it be
    policy: Policy
    reach: Features  # the largest square of each feature that the policy is fit to multiply

    @classmethod
    def at_rest(cls, policy: Policy) -> "Leader":
        shapes = (policy.shape[1] ** 2,), policy.shape, (2, *policy.shape)
        sums = (RunningSum.zeros(shape, policy.dtype) for shape in shapes)
        return cls(*sums, energy=policy[0], power=policy[0], policy=policy, reach=policy[0])

    def refit(
        self, block: Block, kept: float, inverse_curvature: Array, secants: Secants, prior: Array
    ) -> "Leader":
        """Add a block to the share of the sums that is `kept`. `prior` is a ridge in steps."""
        features = block.features if block.filtered is None else block.filtered
        covariance = self.covariance.scaled(kept).add((features.T @ features).ravel())
        anchor = self.anchor.scaled(kept).add(block.actions.T @ features)
        gradients = self.gradients.scaled(kept).add(block.gradients)

        squares = block.features**2
        energy = kept * self.energy + squares.sum(axis=0)
        power = self.power + jnp.sum(ratio(squares, energy[None]) * (squares - self.power[None]), 0)

        unit = inverse_root(power)[None]
        scaled = unit.T * covariance.total.reshape(unit.size, -1) * unit
        rounding = len(power) * jnp.finfo(power.dtype).eps * diagonal(scaled)
        gradient = gradients.total[0] + secants.stiffness * gradients.total[1]
        target = (anchor.total - inverse_curvature @ gradient / secants.safe_stiffness) * unit
        policy = solve_definite(scaled + jnp.diag(prior + rounding), target.T).T * unit
        return Leader(covariance, anchor, gradients, energy, power, policy, _SURPRISE * power)

    def braced(self, upcoming: Features) -> "Leader":
        """What was learned on a feature says little once it is far larger.

        This does at once what the ridge will do at the next fit.
        """
        reach = jnp.maximum(self.reach, upcoming**2)
        return self._replace(policy=self.policy * ratio(self.reach, reach)[None], reach=reach)
