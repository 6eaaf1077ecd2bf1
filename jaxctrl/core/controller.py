"""The protocol of a controller."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxctrl.base.checks import Names, layout, with_shape
from jaxctrl.base.errors import InputError, explained
from jaxctrl.core.cost import Cost
from jaxctrl.core.system import Action, Observation, Observes, Time


class Feedback(eqx.Module):
    """What a controller is told once its action has been applied.

    Attributes:
        t: the index of the step.
        observation: this step's state or output, whether it came before the action or after.
        action: the action that was really applied.
        next_observation: what the next `act` will see; None if outputs are late.
        cost: this step's cost function, if the loop knows it.
        revealed: whether that cost is news, chosen at this step by an adversary or a rig.
    """

    t: Time
    observation: Observation
    action: Action
    next_observation: Observation | None
    cost: Cost | None
    revealed: bool = eqx.field(static=True)


class Controller(eqx.Module):
    """A policy. Its parameters are its fields; what changes in time is a separate state.

    The loop calls `init` once, then `act` and `update` in turn. Only `act` must be written.
    """

    @property
    def accepts(self) -> tuple[Observes, ...]:
        """The kinds of observation that it can work from."""
        return ("state", "output")

    @property
    def dims(self) -> tuple[int, int] | None:
        """The sizes of the observation and the action that it was built for, if they are fixed."""
        return None

    @property
    def names(self) -> tuple[Names, Names]:
        """The names of the observation's and the action's entries, by which a `Driver` reads."""
        return None, None

    @property
    def steps(self) -> int | None:
        """How many steps it can run for, if there is a limit."""
        return None

    @property
    def is_linear(self) -> bool:
        """Whether `act` and `update` are affine in the observations, the action and its state."""
        return False

    @property
    def in_turn(self) -> bool:
        """Whether a CPU should run a batch one member at a time, as when most steps skip work."""
        return False

    @property
    def trainable(self) -> PyTree:
        """The fields that `train` adjusts by default. It refuses any that hold a model or cost."""
        return self

    def init(self) -> PyTree:
        """The state before the first step."""
        return None

    @abc.abstractmethod
    def act(self, state: Any, observation: Any, t: Time) -> tuple[Action, PyTree]:
        """The action to command, and the state to update. A late output is None here."""

    def update(self, state: Any, feedback: Feedback) -> PyTree:
        """The state for the next step."""
        return state


def starting_state(controller: Controller, learned: PyTree) -> PyTree:
    """What a controller learned earlier, if that is given and is its own."""
    fresh = controller.init()
    if learned is not None and layout(learned) != layout(fresh):
        raise InputError(
            "The controller_state to continue from belongs to another controller. Pass one from a "
            "run of the same controller."
        )
    return fresh if learned is None else learned


def command(
    controller: Controller, state: PyTree, seen: Any, t: Time, dtype: jnp.dtype, size: int | str
) -> tuple[Action, PyTree]:
    """`controller.act`, held to giving an action of this size."""
    u, acted = controller.act(state, seen, t)
    with explained("The controller's action must be one array. A module's memory needs memory=."):
        u = jnp.asarray(u, dtype)
    return with_shape(u, "The controller's action", (size,)), acted


def check_controller(controller: Any, *offered: Observes) -> None:
    """Refuse anything but a controller that can work from one of the `offered` observations."""
    if not isinstance(controller, Controller):
        raise InputError(
            f"controller must be a jaxctrl.Controller, but is a {type(controller).__name__}. "
            "Wrap a gain in LinearController(K)."
        )
    if not set(offered) & set(controller.accepts):
        raise InputError(
            f"{type(controller).__name__} needs the plant's {' or '.join(controller.accepts)}, "
            f"but is given its {' or '.join(offered)}. The state is seen when a plant has no C; "
            "an output is late, seen only after acting, when it depends on the action."
        )
