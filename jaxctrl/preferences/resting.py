"""Where a profile comes to rest under a policy in the harm model, and what happens there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxctrl.base.errors import DivergenceError, checked
from jaxctrl.base.numerics import ratio
from jaxctrl.base.tracing import compiled, precise
from jaxctrl.core.cost import Scalar
from jaxctrl.linalg.implicit import as_root
from jaxctrl.preferences.harm import (
    HarmModel,
    Policy,
    Profile,
    as_policy,
    as_profile,
    choices,
    in_one_dtype,
    objective,
)

_MOST_STEPS = 10_000
_FREE_STEPS = 50  # after these, a profile that swings about its resting point is damped
_NUDGE, _JUMP = 3e-3, 0.1  # as shares of the size of the items and the profile


class Outcome(NamedTuple):
    """The stationary profile, the probabilities per step there, and `click - penalty * harm`."""

    profile: Profile
    click: Scalar
    harm: Scalar
    objective: Scalar


def stationary(model: HarmModel, inherent: Any, policy: Any) -> Outcome:
    """The profile at which the expected move is zero, with implicit derivatives.

    It solves `u = (anchoring u0 + sum_v a_v p_v v) / (anchoring + sum_v a_v p_v)`, where `a_v` is
    the attraction and `p_v` the probability of choosing v at u. Of several solutions it is the one
    that the mean dynamics reach from u0. A sampled profile's mean is near it, but not equal.

    Args:
        model: the catalogue and the slates.
        inherent: the user's inherent profile, u0.
        policy: a probability for each of the model's slates.

    Raises:
        DivergenceError: the mean dynamics do not come to rest.
    """
    inherent = as_profile(model, inherent, "inherent")
    return came_to_rest(*_stationary(model, inherent, as_policy(model, policy)))


@compiled
def _stationary(model: HarmModel, inherent: Profile, policy: Policy) -> tuple[Outcome, Array]:
    result = outcome(*in_one_dtype(model, inherent, policy))
    return result, jnp.isfinite(result.objective)


def came_to_rest(result: Any, ok: Bool[Array, ""]) -> Any:
    """The result, unless a profile that it needed did not settle."""
    error = DivergenceError(
        "The profile does not come to rest. Scale the catalogue down, or raise anchoring."
    )
    return checked(result, ok, error)


@compiled
def outcome(model: HarmModel, inherent: Profile, policy: Policy) -> Outcome:
    """`stationary` for arguments that have been checked. NaN if the profile does not settle."""

    @precise
    def pull(profile: Profile) -> tuple[Profile, Scalar]:
        """The way to the profile's target, and the share of it that a step covers on average."""
        pulls = model.attraction * choices(model, profile, policy).items
        share = model.anchoring + pulls.sum()
        return (model.anchoring * inherent + pulls @ model.catalogue) / share - profile, share

    rest = _follow(
        lambda x: jax.lax.stop_gradient(pull(x)),
        *jax.lax.stop_gradient((inherent, _size(model, inherent))),
    )
    profile = as_root(lambda x: pull(x)[0], rest)
    chosen = choices(model, profile, policy)
    return Outcome(profile, chosen.click, chosen.harm, objective(model, chosen))


def _size(model: HarmModel, inherent: Profile) -> Scalar:
    return jnp.abs(model.catalogue).max() + jnp.abs(inherent).max()


def is_on_a_brink(model: HarmModel, inherent: Profile, policy: Policy) -> Bool[Array, ""]:
    """Whether a slightly different user would come to rest somewhere else altogether."""
    size, axes = _size(model, inherent), jnp.eye(len(inherent), dtype=inherent.dtype)
    nearby = inherent[None] + _NUDGE * size * jnp.vstack([0 * axes[:1], axes, -axes])
    rests = jax.vmap(lambda start: outcome(model, start, policy).profile)(nearby)
    return ~(jnp.abs(rests - rests[:1]).max() <= _JUMP * size)


def _follow(pull: Callable[[Profile], tuple], start: Profile, size: Scalar) -> Profile:
    """Follow the mean dynamics to rest. Newton's method could land on a point that repels them."""
    resolution = jnp.finfo(start.dtype).eps * size
    rounding = 8 * resolution * (1 + size**2)  # the exponentials magnify it

    def advance(carry: tuple) -> tuple:
        count, _, profile, last, stride, rate = carry
        now, share = pull(profile)
        distance, before = jnp.abs(now).max(), jnp.abs(last).max()
        stalled = (count > 0) & (distance >= before) & (distance <= rounding)
        overshot = (count > _FREE_STEPS) & (now @ last < 0) & (distance > before / 2)
        stride = jnp.where(overshot, stride / 2, jnp.minimum(1.1 * stride, 1))
        # Once the basin is settled, a slow user need not be waited for.
        secant = jnp.clip(ratio(rate * (last @ last), last @ (last - now), otherwise=1), share, 2)
        rate = stride * jnp.where(distance < _NUDGE * size, secant, share)
        moving = (distance > resolution) & ~stalled
        return count + 1, moving, profile + rate * now, now, stride, rate

    one = jnp.ones_like(size)
    _, moving, profile, *_ = jax.lax.while_loop(
        lambda carry: (carry[0] < _MOST_STEPS) & carry[1],
        advance,
        (jnp.int32(0), jnp.bool_(True), start, jnp.zeros_like(start), one, one),
    )
    return jnp.where(moving, jnp.nan, profile)
