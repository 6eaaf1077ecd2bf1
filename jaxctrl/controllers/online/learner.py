"""The protocol of an online learner, and what it is handed at each step."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxctrl.controllers.online.counterfactual import Counterfactual, Past
from jaxctrl.controllers.online.features import Features, Policy
from jaxctrl.controllers.online.observer import Recovered
from jaxctrl.core.cost import Cost, Scalar, beside
from jaxctrl.core.system import Action, Observation, State, Time
from jaxctrl.models.linear_system import LinearSystem

Point = tuple[State, Action]


class IdealCost(eqx.Module):
    """`f_t(M)`: step t's cost at the point that the policy M would have led to.

    A point is a state and an action, measured from the nominal run. With a `sensor`, the cost is
    charged on the output of that state, plus the `residual` that no policy changes.
    """

    counterfactual: Counterfactual
    past: Past
    cost: Cost
    t: Time
    nominal: Point | None = None
    sensor: LinearSystem | None = None
    residual: Observation | None = None

    def __call__(self, policy: Policy) -> Scalar:
        return self.at(self.charged(self.point(policy)))

    def point(self, policy: Policy) -> Point:
        return self.counterfactual.point(self.past, policy)

    def charged(self, point: Point) -> Point:
        """A point in the cost's own terms."""
        y, u = self._sensed(point)
        return y if self.residual is None else y + self.residual, u

    def _sensed(self, point: Point) -> Point:
        return point if self.sensor is None else (self.sensor.observe(*point, self.t), point[1])

    def at(self, charged: Point, move: Callable[[Array], Array] = lambda z: z) -> Scalar:
        if self.nominal is not None:
            charged = jax.tree.map(jnp.add, charged, self._sensed(self.nominal))
        return self.cost(move(charged[0]), move(charged[1]), self.t)

    def slope(self, charged: Point) -> Point:
        """The cost's gradient. At a kink that makes it NaN, the one just beside."""
        gradient = jax.grad(self.at)(charged)
        if self.cost.quadratic_weights() is not None:
            return gradient
        nearby = jax.grad(lambda z: self.at(z, beside))(charged)
        return jax.tree.map(lambda g, near: jnp.where(jnp.isnan(g), near, g), gradient, nearby)

    def gradient(self, policy: Policy) -> Policy:
        """`jax.grad(self)(policy)`, taken in two stages so that it passes through `slope`."""
        charged, pull_back = jax.vjp(lambda policy: self.charged(self.point(policy)), policy)
        return pull_back(self.slope(charged))[0]


class Outcome(NamedTuple):
    """What really happened at a step."""

    recovered: Recovered
    commanded: Action
    applied: Action
    upcoming: Features  # what the next policy will multiply


class Learner(eqx.Module):
    """Chooses each step's policy from the ideal costs of the steps before."""

    @property
    def is_scale_free(self) -> bool:
        """Whether it learns alike from a signal of any size, and so would from rounding error."""
        return False

    @property
    def in_turn(self) -> bool:
        """As for a `Controller`."""
        return False

    @abc.abstractmethod
    def init(self, policy: Policy) -> PyTree:
        """The state in which `policy`, which is zero, is played."""

    @abc.abstractmethod
    def policy(self, state: Any) -> Policy:
        """The policy to play."""

    @abc.abstractmethod
    def update(self, state: Any, loss: IdealCost, outcome: Outcome) -> PyTree:
        """Learn from this step."""
