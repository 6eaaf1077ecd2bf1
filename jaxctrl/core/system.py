"""The protocol of a plant."""

import abc
from typing import Any, Literal

import equinox as eqx
from jaxtyping import Array, Float, Int

from jaxctrl.base.errors import InputError

State = Float[Array, " n"]
Action = Float[Array, " m"]
Observation = Float[Array, " p"]
Time = Int[Array, ""]

# A state or an output is seen before acting. A late output depends on the action and follows it.
Observes = Literal["state", "output", "late output"]


class System(eqx.Module):
    """A discrete-time plant. The defaults describe one whose state is seen."""

    @property
    @abc.abstractmethod
    def state_dim(self) -> int:
        """n, the size of a state."""

    @property
    @abc.abstractmethod
    def action_dim(self) -> int:
        """m, the size of an action."""

    @property
    def observation_dim(self) -> int:
        """p, the size of an observation."""
        return self.state_dim

    @property
    def observes(self) -> Observes:
        """What the controller sees, and so when it sees it."""
        return "state"

    @property
    def steps(self) -> int | None:
        """How many steps its data cover, if it varies in time."""
        return None

    @abc.abstractmethod
    def step(self, x: State, u: Action, w: State, t: Time) -> State:
        """The next state, under the applied action `u` and the disturbance `w`."""

    def observe(self, x: State, u: Action | None, t: Time) -> Observation:
        """The observation before noise. `u` is None unless the plant gives a late output."""
        return x

    def admit(self, x: State) -> State:
        """The state that a run starts in when it is given `x`. It may refuse one, by `checked`."""
        return x

    def actuate(self, u: Action) -> Action:
        """The action that is applied when `u` is commanded."""
        return u


def as_system(system: Any) -> System:
    """Refuse anything but a plant."""
    if not isinstance(system, System):
        raise wrong_system(system, "jaxctrl.System")
    return system


def wrong_system(given: Any, needed: str) -> InputError:
    """The error for something else passed as a plant."""
    if isinstance(given, System):
        return InputError(
            f"system must be a {needed}, but is a {type(given).__name__}. A Saturated plant keeps "
            "its model in .system, and linearize gives a linear model of any other."
        )
    if isinstance(getattr(given, "system", None), System):
        return InputError(
            f"system must be a {needed}, but is a {type(given).__name__}. Pass its .system. If it "
            "has offsets, around(model, design, cost) gives a controller that allows for them."
        )
    return InputError(
        f"system must be a {needed}, but is a {type(given).__name__}. Convert a model of "
        "python-control or SciPy with from_statespace(model), adding dt= to discretise one that "
        "is in continuous time."
    )
