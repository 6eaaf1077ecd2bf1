"""The harm model as a closed loop, in which slates and choices are sampled."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxctrl.base.errors import nan_unless
from jaxctrl.core.cost import Cost, Scalar
from jaxctrl.core.system import Action, Observation, Observes, State, System, Time
from jaxctrl.preferences.harm import (
    HarmModel,
    Profile,
    as_model,
    as_policy,
    as_profile,
    choices,
    objective,
    responses,
)
from jaxctrl.preferences.sampling import Lottery, Seed, draw, seed_of, thresholds_of


class ChoosingUser(System):
    """A plant whose state is a profile and whose action is a slate, as a row of item indices.

    Its late output is the index of the chosen item, and 1 for a click on the slate or else 0.
    Choices are sampled, so a run has no derivative in what their probabilities depend on: it is
    NaN. Differentiate `stationary` instead.

    Args:
        model: the catalogue, and how the user responds.
        inherent: the profile that the user is anchored to; usually also `x0`.
        key: seeds the choices.
    """

    model: HarmModel
    inherent: Profile
    seed: Seed

    def __init__(self, model: HarmModel, inherent: Any, key: Any):
        self.model = model
        self.inherent = as_profile(model, inherent, "inherent")
        self.seed = seed_of(key, 1)  # apart from a recommender's draws, even with the same key

    @property
    def state_dim(self) -> int:
        return self.inherent.shape[-1]

    @property
    def action_dim(self) -> int:
        return self.model.slates.shape[-1]

    @property
    def observation_dim(self) -> int:
        return 2

    @property
    def observes(self) -> Observes:
        return "late output"

    def actuate(self, u: Action) -> Action:
        return nan_unless(self.model.allows(u), u)

    def _choose(self, x: State, u: Any, t: Time) -> tuple[Int[Array, ""], Bool[Array, ""], Scalar]:
        model = _showing(self.model, u)
        clicks, ignored, browsing = responses(model, x)
        chances = jnp.hstack([clicks[:, 0], ignored * browsing])
        index, one = draw(self.seed, thresholds_of(chances), t)
        clicked = index < len(u)
        item = jnp.where(clicked, model.slates[0, index], index - len(u))
        return item, clicked, nan_unless(jnp.isfinite(u).all(), one)

    def observe(self, x: State, u: Action | None, t: Time) -> Observation:
        item, clicked, one = self._choose(x, u, t)
        return one * jnp.stack([item, clicked])

    def step(self, x: State, u: Action, w: State, t: Time) -> State:
        model, (item, _, one) = self.model, self._choose(x, u, t)
        attraction = jnp.broadcast_to(model.attraction, model.harmful.shape)[item]
        pulled = one * attraction * (model.catalogue[item] - x)
        return x + model.anchoring * (self.inherent - x) + pulled + w


class SlateRecommender(Lottery):
    """Shows a `ChoosingUser` slates that are drawn from a policy, independently at each step."""

    def __init__(self, model: HarmModel, policy: Any, key: Any):
        slates = as_model(model).slates.astype(model.catalogue.dtype)
        super().__init__(slates, as_policy(model, policy), key)


class HarmCost(Cost):
    """`penalty * harm - click`, in the probabilities at each step's profile and slate."""

    model: HarmModel

    def __check_init__(self) -> None:
        as_model(self.model)

    def __call__(self, x: State, u: Action, t: Time) -> Scalar:
        return -objective(self.model, choices(_showing(self.model, u), x, jnp.ones(1, x.dtype)))


def _showing(model: HarmModel, slate: Action) -> HarmModel:
    return model.offering(slate.astype(jnp.int32)[None])
