"""Actuator limits, for any plant."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxctrl.base.checks import as_box
from jaxctrl.base.errors import InputError, checked
from jaxctrl.core.disturbance import per_channel
from jaxctrl.core.system import Action, Observation, Observes, State, System, Time, as_system

Limits = tuple[Action, Action]


class Saturated(System):
    """A plant whose actuators clip each command to `[low, high]`.

    A limit is one number, or one for each action, and may be infinite or None. The cost, the
    record and the controller's feedback all get the action that was applied.
    """

    system: System
    limits: Limits

    def __init__(self, system: System, low: Any, high: Any):
        self.system, self.limits = within(system, (low, high), "The actuator")

    @property
    def state_dim(self) -> int:
        return self.system.state_dim

    @property
    def action_dim(self) -> int:
        return self.system.action_dim

    @property
    def observation_dim(self) -> int:
        return self.system.observation_dim

    @property
    def observes(self) -> Observes:
        return self.system.observes

    @property
    def steps(self) -> int | None:
        return self.system.steps

    def step(self, x: State, u: Action, w: State, t: Time) -> State:
        return self.system.step(x, u, w, t)

    def observe(self, x: State, u: Action | None, t: Time) -> Observation:
        return self.system.observe(x, u, t)

    def admit(self, x: State) -> State:
        return self.system.admit(x)

    def actuate(self, u: Action) -> Action:
        return self.system.actuate(clip(u, self.limits))


def within(system: Any, box: Any, name: str) -> tuple[System, Any]:
    """The plant behind any actuator limits, and what they leave of a pair (low, high) or None."""
    system, inner = unsaturated(as_system(system))
    if (box := as_box(box, name)) is None:
        return system, inner
    like, ends = jnp.empty(system.action_dim), zip(box, ("low", "high"), strict=True)
    low, high = (clip(per_channel(end, f"{name}'s {side}", like), inner) for end, side in ends)
    error = InputError(f"{name} must leave some finite action, but low is inf or high is -inf.")
    return system, checked((low, high), _leaves_room(low, high), error)


@jax.jit
def _leaves_room(low: Action, high: Action) -> Array:
    return (low < jnp.inf) & (high > -jnp.inf)


def unsaturated(system: Any) -> tuple[Any, Limits | None]:
    """The plant behind any actuator limits, and those limits."""
    return (system.system, system.limits) if isinstance(system, Saturated) else (system, None)


def clip(u: Action, limits: Limits | None) -> Action:
    return u if limits is None else jnp.clip(u, *limits)
