"""Static state feedback."""

from typing import Any

from jaxtyping import Array, Float

from jaxctrl.base.checks import as_array
from jaxctrl.core.controller import Controller
from jaxctrl.core.system import Action, Observes, State, Time

Gain = Float[Array, "m n"]


class StateFeedback(Controller):
    """The base of controllers that see the state and are built around a gain K."""

    K: Gain

    @property
    def accepts(self) -> tuple[Observes, ...]:
        return ("state",)

    @property
    def dims(self) -> tuple[int, int]:
        return self.K.shape[-1], self.K.shape[-2]


class LinearController(StateFeedback):
    """`u = -K x + offset`."""

    offset: Action | None

    def __init__(self, K: Any, offset: Any = None):
        self.K = as_array(K, "K", ("m", "n"))
        self.offset = None if offset is None else as_array(offset, "offset", (len(self.K),))

    def act(self, state: None, observation: State, t: Time) -> tuple[Action, None]:
        u = -(self.K @ observation)
        return u if self.offset is None else u + self.offset, None
