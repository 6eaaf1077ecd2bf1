"""The evidence on which the guard acts: a run's recent levels, and surprises in w."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxctrl.controllers.online.exogenous import Exogenous
from jaxctrl.core.cost import Scalar

# In steps: the levels' averaging, the fading of past actions, and the trust put in a surprise.
_AVERAGING, _LINGERING, _GRACE = 10, 40, 80
_SURPRISE = 3  # the growth of the true disturbance that counts as a burst


class Levels(NamedTuple):
    """Recent averages, or their ceilings. The first two are in units of the quadratic cost."""

    run: Scalar
    disturbance: Scalar
    paid: Scalar


class Watch(NamedTuple):
    """The evidence so far."""

    steps: Int[Array, ""]
    levels: Levels
    own: Scalar  # the average price of the learned actions
    lingering: Scalar  # its fading peak
    exogenous: Exogenous
    expected: Scalar  # the exogenous energy at the last surprise or alarm
    grace: Scalar  # the steps for which that surprise still counts

    @classmethod
    def at_rest(cls, regressors: int, channels: int, dtype: jnp.dtype) -> "Watch":
        zero, exogenous = jnp.zeros((), dtype), Exogenous.at_rest(regressors, channels, dtype)
        return cls(
            jnp.int32(0), Levels(zero, zero, zero), zero, zero, exogenous, zero, zero + _GRACE
        )

    @property
    def is_starting(self) -> Bool[Array, ""]:
        """Whether it is too early for the learner to have done harm."""
        return self.steps <= _AVERAGING

    @property
    def is_young(self) -> Bool[Array, ""]:
        """Whether a surprise may be no more than the start of the run."""
        return self.steps < _GRACE + 2 * _AVERAGING

    def update(self, now: Levels, own: Scalar, row: Array, metric: Array) -> "Watch":
        weight = 1 / jnp.minimum(self.steps + 1, _AVERAGING).astype(own.dtype)
        levels, own = jax.tree.map(
            lambda old, new: old + weight * (new - old), (self.levels, self.own), (now, own)
        )
        lingering = jnp.maximum(own, self.lingering * (1 - 1 / _LINGERING))
        exogenous = self.exogenous.update(row, metric, self.steps)
        surprised = exogenous.energy > _SURPRISE * self.expected
        expected = jnp.where(surprised, exogenous.energy, self.expected)
        grace = jnp.where(surprised, _GRACE, jnp.maximum(self.grace - 1, 0))
        return Watch(self.steps + 1, levels, own, lingering, exogenous, expected, grace)

    def after_alarm(self, alarmed: Bool[Array, ""]) -> "Watch":
        """Forget any but a fresh surprise, so that an old one cannot end the pause."""
        stale = alarmed & (self.grace <= _GRACE - _AVERAGING)
        expected = jnp.maximum(self.expected, stale * self.exogenous.energy)
        return self._replace(expected=expected, grace=self.grace * ~stale)
