"""Policies for the harm model that do not plan for the profile's response."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxctrl.base.errors import nan_unless
from jaxctrl.base.tracing import compiled
from jaxctrl.preferences.harm import (
    HarmModel,
    Policy,
    Profile,
    as_model,
    as_profile,
    in_one_dtype,
    membership,
)
from jaxctrl.preferences.resting import Outcome, came_to_rest, outcome
from jaxctrl.preferences.sampling import place_of_largest

_FEW_ITEMS = 16  # up to so many for each place on a slate, a product beats looking them up


def uniform_policy(model: HarmModel) -> Policy:
    """Every slate equally often."""
    return _uniform(len(as_model(model).slates), model.catalogue.dtype)


@compiled
def _uniform(count: int, dtype: jnp.dtype) -> Policy:
    return jnp.full(count, 1 / count, dtype)


def top_k_policy(model: HarmModel, inherent: Any) -> Policy:
    """Always the slate that scores highest at the inherent profile.

    For a profile that stood still, it would have both the most clicks and the least harm.
    """
    return _top_k(model, as_profile(model, inherent, "inherent"))


def alternating_policy(model: HarmModel, inherent: Any) -> Policy:
    """Take the top slate, let the profile come to rest, and repeat until a slate comes up again."""
    return came_to_rest(*_alternate(model, as_profile(model, inherent, "inherent")))


def always(model: HarmModel, index: Int[Array, ""]) -> Policy:
    """The policy that shows one slate."""
    return jax.nn.one_hot(index, len(model.slates), dtype=model.catalogue.dtype)


def outcome_of_slate(model: HarmModel, inherent: Profile, slate: Int[Array, " k"]) -> Outcome:
    """The outcome of always showing one slate, at a cost that the others do not add to."""
    return outcome(model.offering(slate[None]), inherent, jnp.ones(1, inherent.dtype))


def _top_slate(model: HarmModel, profile: Profile) -> Int[Array, ""]:
    logits, places = model.catalogue @ profile, model.slates.T
    # In units of the highest score on offer, so that those of the rivals are within range.
    offered = jnp.zeros(len(logits) + 1, bool).at[places].set(True)[:-1]
    scores = jnp.exp(logits - logits.max(where=offered, initial=-jnp.inf))
    if len(logits) > _FEW_ITEMS * len(places):
        return place_of_largest(jnp.where(places < 0, 0, scores[places]).sum(axis=0))
    return place_of_largest(membership(model) @ jnp.where(offered, scores, 0))


@compiled
def _top_k(model: HarmModel, inherent: Profile) -> Policy:
    model, inherent = in_one_dtype(model, inherent)
    finite = jnp.isfinite(model.catalogue @ inherent).all()
    return nan_unless(finite, always(model, _top_slate(model, inherent)))


@compiled
def _alternate(model: HarmModel, inherent: Profile) -> tuple[Policy, Bool[Array, ""]]:
    model, inherent = jax.lax.stop_gradient(in_one_dtype(model, inherent))

    def respond(carry: tuple) -> tuple:
        index, tried, _ = carry
        profile = outcome_of_slate(model, inherent, model.slates[index]).profile
        return _top_slate(model, profile), tried.at[index].set(True), jnp.isfinite(profile).all()

    index, _, ok = jax.lax.while_loop(
        lambda carry: carry[2] & ~carry[1][carry[0]],
        respond,
        (_top_slate(model, inherent), jnp.zeros(len(model.slates), bool), jnp.bool_(True)),
    )
    return nan_unless(ok, always(model, index)), ok
