"""The policies that minimise the summed models of past costs: over all steps, and recent ones."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.batching import when
from jaxctrl.base.kernels import rowwise
from jaxctrl.base.numerics import RunningSum, inverse_root, ratio
from jaxctrl.controllers.online.features import Features, Policy
from jaxctrl.controllers.online.secants import Secants
from jaxctrl.linalg.dense import diagonal
from jaxctrl.linalg.looped import gram, solve_definite

# The steps that each leader remembers.
MEMORIES = float("inf"), 150
# A feature whose square exceeds its usual one by this factor has changed its scale.
_SURPRISE = 16

Pair = Float[Array, "2 d"]


class Block(NamedTuple):
    """The steps that the leaders have not yet taken in.

    `sums` are of the actions times the features, of the costs' gradients, and of the gradients of
    the changes in the cost to go.
    """

    features: Float[Array, "k d"]
    filtered: Float[Array, "k d"] | None  # the features as the loop passes them, if K is not LQR's
    sums: tuple[Policy, ...]


class Leaders(NamedTuple):
    """Sums over earlier blocks, and the policies that they lead to. Each leader has a row."""

    covariance: RunningSum  # flat, or XLA may transpose it at every step to suit LAPACK
    sums: RunningSum
    energy: Pair
    power: Pair  # a feature's square, averaged with itself as weight: silence leaves it be
    news: Pair  # the part of the energy that the policy has not been fitted to
    policies: Float[Array, "2 m d"]
    reach: Pair  # the largest square of each feature that the policy is fit to multiply

    @classmethod
    def at_rest(cls, policy: Policy) -> "Leaders":
        (m, d), policies = policy.shape, jnp.stack([policy, policy])
        sums = (RunningSum.zeros((2, size), policy.dtype) for size in (d * d, 3 * m * d))
        zero = policies[:, 0]
        return cls(*sums, energy=zero, power=zero, news=zero, policies=policies, reach=zero)

    def extended(self, block: Block) -> "Leaders":
        """Add a block to the sums."""
        features = block.features if block.filtered is None else block.filtered
        shares = [[(1 - 1 / memory) ** len(features)] for memory in MEMORIES]
        kept, squares = jnp.asarray(shares, features.dtype), block.features**2
        added = squares.sum(axis=0)[None]
        energy = kept * self.energy + added
        # The squares' own weighted mean comes first, since a fourth power could overflow.
        typical = jnp.sum(ratio(squares, added) * squares, axis=0)[None]
        # Stacked, as a broadcast becomes a reduction in reverse, too long for a kernel.
        products, sums = (
            jnp.stack([x.ravel()] * 2) for x in (gram(features), jnp.stack(block.sums))
        )
        return self._replace(
            covariance=self.covariance.scaled(kept).add(products),
            sums=self.sums.scaled(kept).add(sums),
            energy=energy,
            power=self.power + ratio(added, energy) * (typical - self.power),
            news=kept * self.news + added,
        )

    def refitted(
        self, inverse_curvature: Array, secants: Secants, priors: Pair, stale: float
    ) -> "Leaders":
        """Solve for each policy to which the share `stale` of some feature's energy is new.

        A prior is a ridge, in steps of data.
        """
        (_, m, d), stiffness, safe = self.policies.shape, secants.stiffness, secants.safe_stiffness

        def solve(k: Array) -> Policy:
            # The units matter only through the ridge, so only that carries their derivative.
            power = jax.lax.stop_gradient(self.power[k])
            unit, ridge = inverse_root(power)[None], priors[k] * ratio(self.power[k], power, 1)
            scaled = unit.T * self.covariance.total[k].reshape(d, d) * unit
            rounding = d * jnp.finfo(unit.dtype).eps * diagonal(scaled)
            anchor, of_cost, to_go = self.sums.total[k].reshape(3, m, d)
            step = rowwise(lambda row: row @ (of_cost + stiffness * to_go), inverse_curvature)
            return solve_definite(scaled, ridge + rounding, (anchor - step / safe) * unit) * unit

        def refit(leader: tuple[Any, ...]) -> Policy:
            k, is_due, policy = leader
            return when(is_due, lambda: solve(k), policy)

        due = jnp.any(self.news > stale * self.energy, axis=1)
        return self._replace(
            news=jnp.where(due[:, None], 0, self.news),
            policies=jax.lax.map(refit, (jnp.arange(2), due, self.policies)),
            reach=jnp.where(due[:, None], _SURPRISE * self.power, self.reach),
        )

    def braced(self, upcoming: Features) -> "Leaders":
        """What was learned on a feature says little once it is far larger.

        This does at once what the ridge will do at the next fit.
        """
        reach = jnp.maximum(self.reach, upcoming[None] ** 2)
        return self._replace(
            policies=self.policies * ratio(self.reach, reach)[:, None], reach=reach
        )
