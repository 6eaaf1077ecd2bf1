"""The harm model: how a user chooses from a slate, or from everything, harmful items included."""

import itertools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxctrl.base.batching import when
from jaxctrl.base.checks import as_array, as_count, as_positive, read_array
from jaxctrl.base.errors import InputError, checked, is_traced
from jaxctrl.base.tracing import cast, compiled, float_dtype, settled
from jaxctrl.core.cost import Scalar
from jaxctrl.preferences.sampling import as_distribution

Profile = Float[Array, " d"]
Policy = Float[Array, " slates"]

_MOST_SLATES = 10**6
_SMALL_TABLE = 2**16  # of slates by items; up to here a product beats looking items up
_LARGEST_MARGIN = 15  # a score's logarithm, whose second derivative float32 must still hold


class HarmModel(eqx.Module):
    """A catalogue with harmful items, the slates that may be shown, and how users respond.

    A user with profile u scores item v as `s_v = exp(v'u)`. They click on a slate E with
    probability `s_E / (s_E + outside)`, where `s_E` adds up its scores. Otherwise they choose among
    all items. Either way they choose in proportion to the scores, and choosing v moves the profile
    to `anchoring u0 + attraction_v v + (1 - attraction_v - anchoring) u`, where u0 is the user's
    inherent profile. A policy is a distribution over the rows of `slates`.

    Args:
        catalogue: the items' embeddings, one a row. Neither they nor profiles are normalised.
        harmful: a truth value for each item. A harmful item is never recommended.
        slates: a number k for every set of k harmless items; or candidates, as rows of indices
            into the catalogue, in which -1 is an empty place.
        attraction: a number, or one for each item.
        anchoring: the pull of the inherent profile.
        outside: the score of ignoring the slate.
        penalty: the objective is `click - penalty * harm`, in probabilities per step.
    """

    catalogue: Float[Array, "items d"]
    harmful: Bool[Array, " items"]
    slates: Int[Array, "slates k"]
    attraction: Float[Array, "*items"]
    anchoring: Scalar
    outside: Scalar
    penalty: Scalar

    def __init__(
        self,
        catalogue: Any,
        harmful: Any,
        slates: Any = 1,
        *,
        attraction: Any = 0.25,
        anchoring: Any = 0.15,
        outside: Any = 1.0,
        penalty: Any = 100.0,
    ):
        catalogue = as_array(catalogue, "catalogue", ("items", "d"))
        self.catalogue, self.harmful, self.slates = _read_items(catalogue, harmful, slates)
        self.attraction, self.anchoring = _read_pulls(attraction, anchoring, len(catalogue))
        self.outside = as_positive(outside, "outside")
        self.penalty = as_positive(penalty, "penalty", or_zero=True)

    def offering(self, slates: Int[Array, "fewer k"]) -> "HarmModel":
        """The same model with other slates, which are not checked."""
        return eqx.tree_at(lambda model: model.slates, self, slates)

    def allows(self, slate: Float[Array, " k"]) -> Bool[Array, ""]:
        """Whether this is a slate of distinct, harmless items."""
        return _are_slates(slate, self.harmful)


@settled
def _read_pulls(attraction: Any, anchoring: Any, items: int) -> tuple[Array, Array]:
    attraction = as_positive(attraction, "attraction", (), (items,), or_zero=True)
    anchoring = as_positive(anchoring, "anchoring")
    error = InputError("attraction and anchoring are shares of a step: keep their sum at most one.")
    return checked((attraction, anchoring), attraction + anchoring <= 1 + 1e-6, error)


@settled
def _read_items(catalogue: Array, harmful: Any, slates: Any) -> tuple[Array, Array, Array]:
    flags = read_array(harmful, "harmful", (len(catalogue),))
    error = InputError("harmful must hold True or False for each item, not indices or degrees.")
    catalogue = checked(catalogue, (flags == 0) | (flags == 1), error)
    harmful = flags == 1
    if np.isscalar(slates) or getattr(slates, "ndim", None) == 0:
        slates = _all_slates(harmful, as_count(slates, "slates", least=1))
    slates = read_array(slates, "slates", ("slates", "k"))
    if slates.size == 0:
        raise InputError(f"slates has shape {slates.shape}, but needs a slate with a place in it.")
    error = InputError(
        f"Each row of slates must hold distinct indices of harmless items, below {len(catalogue)}. "
        "Fill an empty place with -1."
    )
    catalogue = checked(catalogue, _are_slates(slates, harmful), error)
    return catalogue, jnp.asarray(harmful), jnp.asarray(slates.astype(np.int32))


def _all_slates(harmful: Any, size: int) -> np.ndarray:
    if is_traced(harmful):
        raise InputError("harmful is traced, so the slates cannot be listed. Pass them as slates.")
    harmless = np.flatnonzero(~np.asarray(harmful))
    count = math.comb(len(harmless), size)
    if not 0 < count <= _MOST_SLATES:
        raise InputError(
            f"slates is {size}, and {len(harmless)} harmless items make {count} slates of that "
            f"size, not between 1 and {_MOST_SLATES}. Lower it, or pass rows of candidates."
        )
    return np.array(list(itertools.combinations(harmless.tolist(), size)))


@compiled
def _are_slates(slates: Float[Array, "*slates k"], harmful: Any) -> Bool[Array, ""]:
    index = slates.astype(int)
    # A sort would be most of a step in a batch of runs.
    distinct = jnp.sum(index[..., None] == index[..., None, :], axis=-1) == 1
    shown = (index >= 0) & (index < len(harmful)) & ~harmful[index] & distinct
    return ((slates == index) & (shown | (index == -1))).all()


class Choices(NamedTuple):
    """The probabilities of choosing each item, of a click on the slate, and of a harmful choice."""

    items: Float[Array, " items"]
    click: Scalar
    harm: Scalar


def choice_probabilities(model: HarmModel, profile: Any, policy: Any) -> Choices:
    """What a user with this profile chooses, when slates are drawn from the policy."""
    profile = as_profile(model, profile, "profile")
    return choices(*in_one_dtype(model, profile, as_policy(model, policy)))


def responses(
    model: HarmModel, profile: Profile
) -> tuple[Float[Array, "k slates"], Float[Array, " slates"], Float[Array, " items"]]:
    """The chances of a click on each place of each slate, of none, and of each item given none."""
    logits, places = model.catalogue @ profile, model.slates.T
    shown, outside = jnp.where(places < 0, -jnp.inf, logits[places]), jnp.log(model.outside)
    highest = jax.lax.stop_gradient(jnp.maximum(shown.max(axis=0), outside))
    scores, ignoring = jnp.exp(shown - highest[None]), jnp.exp(outside - highest)
    total = scores.sum(axis=0) + ignoring
    return scores / total[None], ignoring / total, jax.nn.softmax(logits)


@compiled
def choices(model: HarmModel, profile: Profile, policy: Policy) -> Choices:
    """`choice_probabilities` for arguments that have been checked."""
    logits, places = model.catalogue @ profile, model.slates.T

    def by_place() -> tuple[Array, Scalar]:
        clicks, ignores, _ = responses(model, profile)
        return jnp.zeros_like(logits).at[places].add(policy[None] * clicks), policy @ ignores

    if len(logits) < places.size and len(logits) * len(policy) <= _SMALL_TABLE:
        # Slates share their items' scores, unless those are so high that each needs its own scale.
        margins, members = logits - jnp.log(model.outside), membership(model)
        scores = jnp.exp(jnp.minimum(margins, _LARGEST_MARGIN))
        ignores = policy / (1 + members @ scores)
        by_item = scores * (members.T @ ignores), ignores.sum()
        clicked, ignored = when(margins.max() >= _LARGEST_MARGIN, by_place, by_item)
    else:
        clicked, ignored = by_place()
    browsed = ignored * jax.nn.softmax(logits)
    return Choices(clicked + browsed, clicked.sum(), browsed @ model.harmful)


def membership(model: HarmModel) -> Float[Array, "slates items"]:
    """One where a slate holds an item."""
    return jax.nn.one_hot(model.slates, len(model.harmful), dtype=model.catalogue.dtype).sum(axis=1)


def objective(model: HarmModel, chosen: Choices) -> Scalar:
    """What a policy is to maximise."""
    return chosen.click - model.penalty * chosen.harm


def as_model(model: Any) -> HarmModel:
    """Refuse anything else."""
    if not isinstance(model, HarmModel):
        raise InputError(f"model must be a HarmModel, but is a {type(model).__name__}.")
    return model


def as_profile(model: Any, value: Any, name: str) -> Profile:
    """Convert to a profile for this model's catalogue."""
    return as_array(value, name, as_model(model).catalogue.shape[-1:])


def as_policy(model: HarmModel, value: Any) -> Policy:
    """Convert to a distribution over this model's slates."""
    return as_distribution(value, "policy", len(model.slates))


def in_one_dtype(*parts: Any) -> tuple[Any, ...]:
    """The parts, in the dtype that their arrays promote to."""
    return cast(parts, float_dtype(parts))
