"""Actuator limits, for any plant."""

from typing import Any

import jax.numpy as jnp

from jaxctrl.base.checks import as_box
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
        box, like = as_box((low, high), "The actuator"), jnp.zeros(as_system(system).action_dim)
        assert box is not None
        low, high = (per_channel(bound, "A limit", like) for bound in box)
        self.system, inner = unsaturated(system)
        self.limits = (low, high) if inner is None else (clip(low, inner), clip(high, inner))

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


def unsaturated(system: Any) -> tuple[Any, Limits | None]:
    """The plant behind any actuator limits, and those limits."""
    return (system.system, system.limits) if isinstance(system, Saturated) else (system, None)


def clip(u: Action, limits: Limits | None) -> Action:
    return u if limits is None else jnp.clip(u, *limits)
