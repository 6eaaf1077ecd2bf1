"""Where a profile comes to rest under a policy in the harm model, and what happens there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxctrl.base.errors import DivergenceError, checked
from jaxctrl.base.tracing import compiled, precise
from jaxctrl.core.cost import Scalar
from jaxctrl.linalg.dense import inverse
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
_STRIDE = 0.5  # the largest share of the way to its target that the profile moves in a step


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
    return came_to_rest(*_stationary(*in_one_dtype(model, inherent, as_policy(model, policy))))


@compiled
def _stationary(model: HarmModel, inherent: Profile, policy: Policy) -> tuple[Outcome, Array]:
    result = outcome(model, inherent, policy)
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
    def offset(profile: Profile) -> Profile:
        pulls = model.attraction * choices(model, profile, policy).items
        target = model.anchoring * inherent + pulls @ model.catalogue
        return target / (model.anchoring + pulls.sum()) - profile

    @precise
    def tangent_solve(linear: Callable[[Profile], Profile], rhs: Profile) -> Profile:
        return inverse(jax.jacfwd(linear)(jnp.zeros_like(rhs))) @ rhs

    size = jax.lax.stop_gradient(jnp.abs(model.catalogue).max() + jnp.abs(inherent).max())
    profile = jax.lax.custom_root(
        offset, inherent, lambda offset, start: _follow(offset, start, size), tangent_solve
    )
    chosen = choices(model, profile, policy)
    return Outcome(profile, chosen.click, chosen.harm, objective(model, chosen))


def _follow(offset: Callable[[Profile], Profile], start: Profile, size: Scalar) -> Profile:
    """Follow the mean dynamics to rest. Newton's method could land on a point that repels them."""
    resolution = jnp.finfo(start.dtype).eps * size
    rounding = 8 * resolution * (1 + size**2)  # the exponentials magnify it

    def advance(carry: tuple) -> tuple:
        count, _, profile, last, stride = carry
        now = offset(profile)
        distance, before = jnp.abs(now).max(), jnp.abs(last).max()
        stalled = (count > 0) & (distance >= before) & (distance <= rounding)
        overshot = (now @ last < 0) & (distance > before / 2)
        stride = jnp.where(overshot, stride / 2, jnp.minimum(1.1 * stride, _STRIDE))
        return count + 1, (distance > resolution) & ~stalled, profile + stride * now, now, stride

    _, moving, profile, _, _ = jax.lax.while_loop(
        lambda carry: (carry[0] < _MOST_STEPS) & carry[1],
        advance,
        (jnp.int32(0), jnp.bool_(True), start, jnp.zeros_like(start), jnp.full_like(size, _STRIDE)),
    )
    return jnp.where(moving, jnp.nan, profile)
