"""Linear state feedback."""

from typing import Any

from jaxtyping import Array, Float

from jaxctrl.base.checks import as_array
from jaxctrl.base.numerics import times
from jaxctrl.base.schedules import at_step, covered_steps
from jaxctrl.core.controller import Controller
from jaxctrl.core.system import Action, Observes, State, Time
from jaxctrl.linalg.riccati import Gain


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
    """`u = -K x + offset`. K and the offset may each have a leading time axis."""

    offset: Float[Array, "*T m"] | None

    def __init__(self, K: Any, offset: Any = None):
        self.K = as_array(K, "K", ("m", "n"), ("T", "m", "n"))
        m = self.K.shape[-2]
        self.offset = None if offset is None else as_array(offset, "offset", (m,), ("T", m))

    @property
    def steps(self) -> int | None:
        return covered_steps((self.K, 2), (self.offset, 1))

    @property
    def is_linear(self) -> bool:
        return True

    def act(self, state: None, observation: State, t: Time) -> tuple[Action, None]:
        u = -times(at_step(self.K, 2, t), observation)
        return u if self.offset is None else u + at_step(self.offset, 1, t), None
