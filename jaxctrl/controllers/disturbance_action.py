"""A fixed disturbance-action policy."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_array, as_count
from jaxctrl.base.errors import InputError
from jaxctrl.base.schedules import at_step, covered_steps, shortest
from jaxctrl.controllers.online.features import History, Policy, Recall
from jaxctrl.controllers.online.nominal import Nominal
from jaxctrl.controllers.online.observer import Observer
from jaxctrl.core.controller import Controller, Feedback
from jaxctrl.core.system import Action, Observes, State, Time
from jaxctrl.models.linear_system import LinearSystem, as_linear_system

_State = tuple[State | None, Recall]


class DisturbanceActionController(Controller):
    """`u_t = -K x_t + sum_i M[i] w_{t-1-i} + G features + offset`: GPC or GRC, no longer learning.

    It recovers w through its own model. With a filter gain L, x is the filter's estimate and w its
    innovation, as in `GRC`. K and the offset may have a leading time axis.
    """

    observer: Observer
    history: History
    K: Float[Array, "*T m n"]
    M: Float[Array, "H m p"]
    G: Float[Array, "m k"] | None
    offset: Float[Array, "*T m"] | None

    def __init__(
        self,
        system: LinearSystem,
        K: Any,
        M: Any,
        offset: Any = None,
        *,
        L: Any = None,
        features: Any = (),
        G: Any = None,
    ):
        n, m, p = as_linear_system(system).state_dim, system.action_dim, system.observation_dim
        if L is None and system.observes != "state":
            raise InputError("system has outputs, so the policy needs a filter gain L.")
        self.observer = Observer(system, None if L is None else as_array(L, "L", (n, p)))
        self.K = as_array(K, "K", (m, n), ("T", m, n))
        self.M = as_array(M, "M", ("memory", m, p))
        self.history = History(p, as_count(len(self.M), "M's memory", least=1), False, features)
        further = self.history.size - self.history.lagged
        if (G is None) != (further == 0):
            raise InputError("Pass features and G, the matrix that multiplies them, together.")
        self.G = None if G is None else as_array(G, "G", (m, further))
        self.offset = None if offset is None else as_array(offset, "offset", (m,), ("T", m))

    @classmethod
    def from_parts(
        cls, observer: Observer, K: Array, history: History, policy: Policy, nominal: Nominal | None
    ) -> "DisturbanceActionController":
        """What an online controller with these parts plays while its policy stays as it is."""
        M, G, offset = history.blocks(policy)
        offset = offset if nominal is None else nominal.offsets(K, offset)
        fixed = cls(observer.system, K, M, offset, L=observer.L, features=history.further, G=G)
        return eqx.tree_at(lambda fixed: fixed.observer, fixed, observer)

    @property
    def accepts(self) -> tuple[Observes, ...]:
        return self.observer.accepts

    @property
    def dims(self) -> tuple[int, int]:
        return self.M.shape[-1], self.M.shape[-2]

    @property
    def steps(self) -> int | None:
        own = covered_steps((self.K, 2), (self.offset, 1))
        return shortest([own, self.observer.system.steps, self.history.steps])

    @property
    def is_linear(self) -> bool:
        return True

    @property
    def trainable(self) -> tuple[Array | None, ...]:
        return self.M, self.G, self.offset

    def init(self) -> _State:
        return self.observer.init(), self.history.init(self.M.dtype)

    def act(self, state: _State, observation: Any, t: Time) -> tuple[Action, _State]:
        x, features = self.observer.estimate(state[0], observation), self.history.read(state[1], t)
        u = self.history.join(self.M, self.G, None) @ features - at_step(self.K, 2, t) @ x
        return u if self.offset is None else u + at_step(self.offset, 1, t), state

    def update(self, state: _State, feedback: Feedback) -> _State:
        recovered, predicted = self.observer.recover(state[0], feedback)
        return predicted, self.history.push(state[1], recovered.signal)
