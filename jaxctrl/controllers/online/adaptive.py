"""Explore, identify, then control online, in one run."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxctrl.base.checks import as_array, as_count, as_key, as_positive
from jaxctrl.base.numerics import times
from jaxctrl.base.tracing import in_any_run
from jaxctrl.controllers.linear import StateFeedback
from jaxctrl.controllers.online.controller import OnlineState, Optimizer
from jaxctrl.controllers.online.gpc import GPC
from jaxctrl.core.controller import Feedback
from jaxctrl.core.system import Action, State, Time
from jaxctrl.identification.instruments import InstrumentedDynamics
from jaxctrl.models.linear_system import LinearSystem


class AdaptiveGPCState(NamedTuple):
    """`gpc.system` is the identified model, once `age` has passed the exploration."""

    age: Int[Array, ""]
    fit: InstrumentedDynamics
    gpc: GPC
    learned: OnlineState


class AdaptiveGPC(StateFeedback):
    """GPC for an unknown plant whose state is seen, after Hazan, Kakade and Singh.

    For `explore` steps it plays `u = -K x` plus random signs. It then identifies A and B from how
    the state followed those signs, which no disturbance can bias, and runs `GPC` on that model.
    It keeps K throughout, so that the guard has a gain to fall back on that is known to be safe.

    Args:
        K: an (m, n) gain that stabilises the plant. Zero will do if the plant is stable.
        cost: as for `GPC`.
        key: seeds the exploration.
        explore: the length of the exploration.
        exploration: the size of the signs, in the action's units. They should move the state
            about as much as the disturbance does.

    The other arguments are those of `GPC`.
    """

    placeholder: GPC
    key: PRNGKeyArray
    explore: Int[Array, ""]
    exploration: Float[Array, "*m"]
    has_own_optimizer: bool = eqx.field(static=True)

    def __init__(
        self,
        K: Any,
        cost: Any,
        key: PRNGKeyArray,
        *,
        explore: int = 500,
        exploration: Any = 1.0,
        memory: int = 10,
        optimizer: Optimizer = None,
        features: Any = (),
    ):
        self.K, self.key = as_array(K, "K", ("m", "n")), as_key(key)
        m, n = self.K.shape
        self.explore = jnp.int32(as_count(explore, "explore", least=2 * (n + m)))
        self.exploration = as_positive(exploration, "exploration", (), (m,))
        # Any model that K stabilises gives the shapes, and checks the arguments.
        B = jnp.eye(n, m, dtype=self.K.dtype)
        options = {"memory": memory, "optimizer": optimizer, "features": features}
        self.placeholder = GPC(LinearSystem(B @ self.K, B), cost, K=self.K, **options)
        self.has_own_optimizer = optimizer is not None

    @property
    def steps(self) -> int | None:
        return self.placeholder.steps

    def init(self) -> AdaptiveGPCState:
        fit = InstrumentedDynamics.at_rest(*self.K.shape[::-1], self.K.dtype)
        shapes = eqx.filter_eval_shape(self._controller, fit)
        gpc = jax.tree.map(lambda leaf: jnp.zeros(jnp.shape(leaf), jnp.result_type(leaf)), shapes)
        return AdaptiveGPCState(jnp.int32(0), fit, gpc, gpc.init())

    def _signs(self, age: Array) -> Action:
        key = jax.random.fold_in(self.key, age)
        return jax.random.rademacher(key, (len(self.K),), self.K.dtype)

    def act(self, state: AdaptiveGPCState, observation: State, t: Time) -> tuple[Action, Any]:
        probing = self.exploration * self._signs(state.age) - times(self.K, observation)
        learned = state.gpc.act(state.learned, observation, t)[0]
        return jnp.where(state.age < self.explore, probing, learned), state

    def update(self, state: AdaptiveGPCState, feedback: Feedback) -> AdaptiveGPCState:
        def probe(state: AdaptiveGPCState) -> AdaptiveGPCState:
            x, signs = feedback.observation, self._signs(state.age)
            added = feedback.action + times(self.K, x)
            return state._replace(fit=state.fit.update(x, added, feedback.next_observation, signs))

        def commit(state: AdaptiveGPCState) -> AdaptiveGPCState:
            gpc = self._controller(state.fit)
            return state._replace(gpc=gpc, learned=gpc.init())

        def control(state: AdaptiveGPCState) -> AdaptiveGPCState:
            return state._replace(learned=state.gpc.update(state.learned, feedback))

        state = _when(state.age >= self.explore, control, state)
        state = _when(state.age < self.explore, probe, state)
        return _when(state.age == self.explore - 1, commit, state)._replace(age=state.age + 1)

    def _controller(self, fit: InstrumentedDynamics) -> GPC:
        (F, B), like = fit.solved(), self.placeholder
        return GPC(
            LinearSystem(F + B @ self.K, B),
            like.cost,
            K=self.K,
            memory=like.history.memory,
            optimizer=like.learner if self.has_own_optimizer else None,
            features=like.history.further,
            offset=like.history.offset,
        )


def _when(condition: Bool[Array, ""], change: Any, state: AdaptiveGPCState) -> AdaptiveGPCState:
    def changed() -> AdaptiveGPCState:
        return jax.tree.map(lambda new, old: jnp.where(condition, new, old), change(state), state)

    return jax.lax.cond(in_any_run(condition), changed, lambda: state)
