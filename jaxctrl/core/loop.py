"""One step of the closed loop."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxctrl.base.checks import layout, with_shape
from jaxctrl.base.errors import InputError
from jaxctrl.core.controller import Controller, Feedback, check_controller, command
from jaxctrl.core.cost import AdversarialCost, Cost, Scalar
from jaxctrl.core.disturbance import Disturbance
from jaxctrl.core.system import Action, Observation, State, System, Time, as_system


class LoopState(eqx.Module):
    """Everything that changes in a closed loop. A run that starts from it continues exactly."""

    t: Time
    x: State
    controller_state: PyTree
    disturbance_state: PyTree
    cost_parameters: PyTree


class Step(eqx.Module):
    """What happened at one step. `controller_state` is the state in which the controller acted."""

    t: Time
    state: State
    observation: Observation
    action: Action
    disturbance: State
    cost: Scalar
    cost_parameters: PyTree
    controller_state: PyTree


def check_fit(system: System, controller: Controller) -> None:
    """Refuse a controller that cannot run this plant."""
    check_controller(controller, as_system(system).observes)
    dims = system.observation_dim, system.action_dim
    if controller.dims not in (None, dims):
        raise InputError(
            f"controller was built for (observations, actions) of sizes {controller.dims}, "
            f"but system needs {dims}."
        )


def advance(
    system: System,
    controller: Controller,
    cost: Cost | AdversarialCost,
    disturbance: Disturbance,
    loop: LoopState,
) -> tuple[LoopState, Step]:
    """Observe, act, disturb, charge and update, in that order."""
    t, x = loop.t, loop.x
    late = system.observes == "late output"

    def sense(x: State, u: Action | None, t: Time) -> Observation:
        return disturbance.corrupt(loop.disturbance_state, system.observe(x, u, t), t)

    seen = None if late else sense(x, None, t)
    asked, acted = command(controller, loop.controller_state, seen, t, x.dtype, system.action_dim)
    u = system.actuate(asked)

    w, disturbance_state = disturbance.step(loop.disturbance_state, jnp.zeros_like(x), x, u, t)
    w = with_shape(jnp.asarray(w, x.dtype), "The disturbance", x.shape)
    next_x = system.step(x, u, w, t)

    theta, charged = loop.cost_parameters, cost
    if isinstance(charged, AdversarialCost):
        theta = jax.tree.map(_like, charged.choose(theta, x, u, t), theta)
        charged = charged.chosen(theta)

    observation = sense(x, u, t) if seen is None else seen
    next_observation = None if late else sense(next_x, None, t + 1)
    feedback = Feedback(t, observation, u, next_observation, charged, revealed=charged is not cost)
    updated = controller.update(acted, feedback)
    if layout(updated) != layout(loop.controller_state):
        raise InputError(
            "A controller's state or memory must keep its shapes, but goes from "
            f"{layout(loop.controller_state)} to {layout(updated)}. Start it in the second form."
        )
    paid = charged(observation if charged.on_outputs else x, u, t)
    return (
        LoopState(t + 1, next_x, updated, disturbance_state, theta),
        Step(t, x, observation, u, w, paid, theta, acted),
    )


def terminal_cost(
    system: System, cost: Cost | AdversarialCost, disturbance: Disturbance, loop: LoopState
) -> Scalar:
    """The charge for ending a run here."""
    t, x = loop.t, loop.x
    if isinstance(cost, AdversarialCost):
        return jnp.zeros((), x.dtype)
    if cost.on_outputs:
        u = jnp.zeros(system.action_dim, x.dtype) if system.observes == "late output" else None
        x = disturbance.corrupt(loop.disturbance_state, system.observe(x, u, t), t)
    return cost.at_end(x, t)


def _like(chosen: Any, previous: Any) -> Any:
    return with_shape(jnp.asarray(chosen), "The adversary's choice", jnp.shape(previous))
