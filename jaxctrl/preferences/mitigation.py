"""The policy that trades clicks against harm best, once the profile has responded to it."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxctrl.analysis.minimise import as_implicit, minimise
from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import nan_unless
from jaxctrl.base.tracing import compiled
from jaxctrl.core.cost import Scalar
from jaxctrl.preferences.baselines import always, outcome_of_slate, uniform_policy
from jaxctrl.preferences.harm import HarmModel, Policy, Profile, as_profile, in_one_dtype
from jaxctrl.preferences.resting import came_to_rest, is_on_a_brink, outcome

_MOST_ROUNDS = 30
_SPREAD = 0.02  # the probability lent to a round's slates, since a weight of zero cannot move
_SCREENED_ENTRIES = 2**20  # slates times items that are screened at once


def optimised_policy(model: HarmModel, inherent: Any, *, starts: int = 8) -> Policy:
    """The distribution over slates with the highest objective at its stationary profile.

    The problem is not convex. Every single slate is tried, and gradient ascent starts from the
    best of them and from the uniform policy. So the result is a local optimum that no baseline
    beats. It has implicit derivatives in the model and the profile.

    Args:
        model: the catalogue and the slates.
        inherent: the user's inherent profile.
        starts: how many single slates to start from.
    """
    model, inherent = in_one_dtype(model, as_profile(model, inherent, "inherent"))
    starts = min(as_count(starts, "starts", least=1), len(model.slates))
    return came_to_rest(*_optimise(model, inherent, starts))


@compiled
def _optimise(model: HarmModel, inherent: Profile, starts: int) -> tuple[Policy, Bool[Array, ""]]:
    known = jax.lax.stop_gradient((model, inherent))
    singles = jax.lax.map(
        lambda slate: outcome_of_slate(*known, slate).objective,
        model.slates,
        batch_size=max(_SCREENED_ENTRIES // len(model.catalogue), 1),
    )
    leaders = jnp.argsort(-singles)[:starts]
    policies = jnp.vstack([jax.vmap(always, (None, 0))(model, leaders), uniform_policy(model)])
    policies, losses = jax.lax.map(lambda policy: _climb(*known, policy), policies)
    best = jnp.argmin(_clearly_below(losses.min(), losses))  # the first of those that tie
    return _differentiable(model, inherent, policies[best]), jnp.isfinite(losses[best])


def _loss(model: HarmModel, inherent: Profile, policy: Policy) -> Scalar:
    """The objective's shortfall from one. Being positive, it gives errors a scale."""
    return 1 - outcome(model, inherent, policy).objective


def _clearly_below(loss: Scalar, other: Array) -> Array:
    """A gain within rounding does not count, so that a slate that is optimal comes back exactly."""
    return loss + 16 * jnp.finfo(loss.dtype).eps * (1 + loss) < other


def _working_size(model: HarmModel) -> int:
    """How many slates to adjust at a time.

    Once the profile is fixed the problem is a linear program with d + 1 equations, so an optimum
    needs no more slates than that.
    """
    return min(len(model.slates), max(32, 4 * (model.catalogue.shape[1] + 1)))


def _weights(roots: Float[Array, "1 size"]) -> Policy:
    """Squares reach the faces of the simplex smoothly, where a softmax only approaches them."""
    return roots[0] ** 2 / (roots**2).sum()


def _loss_of_roots(model: HarmModel, inherent: Profile, chosen: Int[Array, " size"]) -> Any:
    fewer = model.offering(model.slates[chosen])
    # The second factor fixes the length of the roots, which the first ignores.
    return lambda roots: _loss(fewer, inherent, _weights(roots)) * (1 + ((roots**2).sum() - 1) ** 2)


def _climb(model: HarmModel, inherent: Profile, start: Policy) -> tuple[Policy, Scalar]:
    """Optimise over the slates in use and those with the best slopes, until that gains nothing."""
    size, eps = _working_size(model), jnp.finfo(start.dtype).eps

    def propose(policy: Policy, slopes: Policy) -> Policy:
        heaviest, held = jax.lax.top_k(policy, max(size // 2, 1))
        promise = (-slopes).at[held].add(jnp.where(heaviest > 0, jnp.inf, 0))
        chosen = jax.lax.top_k(promise, size)[1]
        roots = jnp.sqrt((1 - _SPREAD) * policy[chosen] / policy[chosen].sum() + _SPREAD / size)
        weights = _weights(minimise(_loss_of_roots(model, inherent, chosen), roots[None]).point)
        weights = jnp.where(weights > eps ** (2 / 3), weights, 0)
        return jnp.zeros_like(policy).at[chosen].set(weights / weights.sum())

    def run_round(carry: tuple) -> tuple:
        rounds, _, best, least, policy = carry
        loss, slopes = jax.value_and_grad(_loss, 2)(model, inherent, policy)
        better = _clearly_below(loss, least) & (rounds < _MOST_ROUNDS)
        # A climb can end where the least error in the model would tip the user into harm.
        better &= (rounds == 0) | ~is_on_a_brink(model, inherent, policy)
        best, least = jnp.where(better, policy, best), jnp.where(better, loss, least)
        policy = jax.lax.cond(better, propose, lambda policy, _: policy, policy, slopes)
        return rounds + 1, better, best, least, policy

    begin = jnp.int32(0), jnp.bool_(True), start, jnp.array(jnp.inf, start.dtype), start
    return jax.lax.while_loop(lambda carry: carry[1], run_round, begin)[2:4]


@jax.custom_jvp
def _differentiable(model: HarmModel, inherent: Profile, optimum: Policy) -> Policy:
    """Give an optimum its derivatives. A call that needs none does not pay to trace them."""
    return optimum


@_differentiable.defjvp
@compiled
def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Policy, Policy]:
    model, inherent, optimum = primals
    weights, chosen = jax.lax.top_k(jax.lax.stop_gradient(optimum), _working_size(model))
    roots = jnp.sqrt(weights)[None]

    def implicit(model: HarmModel, inherent: Profile) -> Policy:
        moved = as_implicit(_loss_of_roots(model, inherent, chosen), roots)
        return jnp.zeros_like(optimum).at[chosen].set(_weights(moved))

    # At a brink, beyond which the profile falls to another resting point, the slope is not zero.
    loss, slope = jax.value_and_grad(_loss_of_roots(model, inherent, chosen))(roots)
    level = jnp.abs(slope).max() <= jnp.finfo(loss.dtype).eps ** 0.25 * (1 + loss)
    change = jax.jvp(implicit, (model, inherent), tangents[:2])[1]
    return _differentiable(*primals), nan_unless(level, change)
