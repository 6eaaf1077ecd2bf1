"""Actions fixed in advance."""

from typing import Any

from jaxtyping import Array, Float

from jaxctrl.base.checks import as_series
from jaxctrl.core.controller import Controller
from jaxctrl.core.system import Action, Observes, Time


class OpenLoop(Controller):
    """Plays row t of a (T, m) array at step t, whatever it sees."""

    actions: Float[Array, "T m"]

    def __init__(self, actions: Any):
        self.actions = as_series(actions, "actions", "m")

    @property
    def accepts(self) -> tuple[Observes, ...]:
        return ("state", "output", "late output")

    @property
    def steps(self) -> int:
        return self.actions.shape[-2]

    @property
    def is_linear(self) -> bool:
        return True

    def act(self, state: None, observation: Any, t: Time) -> tuple[Action, None]:
        return self.actions[t], None
