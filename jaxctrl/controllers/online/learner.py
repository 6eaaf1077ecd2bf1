"""The protocol of an online learner, and the loss that it is handed at each step."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxctrl.controllers.online.counterfactual import Counterfactual, Past
from jaxctrl.controllers.online.features import Features, Policy
from jaxctrl.core.cost import Cost, Scalar, beside
from jaxctrl.core.system import Action, State, Time

Point = tuple[State, Action]


class IdealCost(eqx.Module):
    """`f_t(M)`: step t's cost at the state and action that the policy M would have led to."""

    counterfactual: Counterfactual
    past: Past
    cost: Cost
    t: Time
    nominal: Point | None = None  # what points are measured from

    def __call__(self, policy: Policy) -> Scalar:
        return self.at(self.point(policy))

    def point(self, policy: Policy) -> Point:
        return self.counterfactual.point(self.past, policy)

    def at(self, point: Point, move: Callable[[Array], Array] = lambda z: z) -> Scalar:
        shifted = point if self.nominal is None else jax.tree.map(jnp.add, point, self.nominal)
        return self.cost(move(shifted[0]), move(shifted[1]), self.t)

    def slope(self, point: Point) -> Point:
        """The cost's gradient. At a kink that makes it NaN, the one just beside."""
        gradient = jax.grad(self.at)(point)
        if self.cost.quadratic_weights() is not None:
            return gradient
        nearby = jax.grad(lambda z: self.at(z, beside))(point)
        return jax.tree.map(lambda g, near: jnp.where(jnp.isnan(g), near, g), gradient, nearby)

    def gradient(self, policy: Policy) -> Policy:
        """`jax.grad(self)(policy)`, taken in two stages so that it passes through `slope`."""
        point, pull_back = jax.vjp(self.point, policy)
        return pull_back(self.slope(point))[0]


class Learner(eqx.Module):
    """Chooses each step's policy from the ideal costs of the steps before."""

    @abc.abstractmethod
    def init(self, policy: Policy) -> PyTree:
        """The state in which `policy`, which is zero, is played."""

    @abc.abstractmethod
    def policy(self, state: Any) -> Policy:
        """The policy to play."""

    @abc.abstractmethod
    def update(self, state: Any, loss: IdealCost, upcoming: Features) -> PyTree:
        """Learn from this step's loss. The next policy will multiply the `upcoming` features."""
