"""A fixed disturbance-action policy."""

from typing import Any

from jaxtyping import Array, Float

from jaxctrl.base.checks import as_array, as_count
from jaxctrl.base.schedules import at_step, covered_steps
from jaxctrl.controllers.linear import StateFeedback
from jaxctrl.controllers.online.features import Features, History, recover_disturbance
from jaxctrl.core.controller import Feedback
from jaxctrl.core.system import Action, State, Time
from jaxctrl.models.linear_system import LinearSystem, as_time_invariant


class DisturbanceActionController(StateFeedback):
    """`u_t = -K x_t + sum_i M[i] w_{t-1-i} + offset`, with w recovered through its own model.

    The offset may have a leading time axis.
    """

    system: LinearSystem
    M: Float[Array, "H m n"]
    offset: Float[Array, "*T m"] | None

    def __init__(self, system: LinearSystem, K: Any, M: Any, offset: Any = None):
        self.system = as_time_invariant(system)
        n, m = system.B.shape
        self.K, self.M = as_array(K, "K", (m, n)), as_array(M, "M", ("memory", m, n))
        as_count(len(self.M), "M's memory", least=1)
        self.offset = None if offset is None else as_array(offset, "offset", (m,), ("T", m))

    @property
    def steps(self) -> int | None:
        return covered_steps((self.offset, 1))

    @property
    def is_linear(self) -> bool:
        return True

    @property
    def _history(self) -> History:
        return History(self.system.state_dim, len(self.M), offset=False)

    def init(self) -> Features:
        return self._history.init(self.M.dtype)

    def act(self, state: Features, observation: State, t: Time) -> tuple[Action, Features]:
        u = self._history.join(self.M, None) @ state - self.K @ observation
        return u if self.offset is None else u + at_step(self.offset, 1, t), state

    def update(self, state: Features, feedback: Feedback) -> Features:
        return self._history.push(state, recover_disturbance(self.system, feedback))
