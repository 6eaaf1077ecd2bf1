"""Explore, identify, then control online, in one run."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxctrl.base.batching import when
from jaxctrl.base.checks import as_array, as_count, as_key, as_positive
from jaxctrl.base.kernels import hot_loop, put
from jaxctrl.base.numerics import times
from jaxctrl.base.tracing import choose, precise
from jaxctrl.controllers.linear import StateFeedback
from jaxctrl.controllers.online.controller import OnlineState, Optimizer
from jaxctrl.controllers.online.counterfactual import exact
from jaxctrl.controllers.online.gpc import GPC
from jaxctrl.core.controller import Feedback
from jaxctrl.core.system import Action, State, Time
from jaxctrl.identification.instruments import WHITENING, InstrumentedFit
from jaxctrl.models import draws
from jaxctrl.models.linear_system import LinearSystem


class AdaptiveGPCState(NamedTuple):
    """`gpc.system` is the identified model, once it is no longer `exploring`."""

    exploring: Bool[Array, ""]
    age: Int[Array, ""]
    record: Float[Array, "explore n+m+n+m"]  # rows of x, the added action, x's change, the signs
    fit: InstrumentedFit
    gpc: GPC
    learned: OnlineState


class AdaptiveGPC(StateFeedback):
    """GPC for an unknown plant whose state is seen, after Hazan, Kakade and Singh.

    For `explore` steps it plays `u = -K x` plus random signs. It then identifies A and B from how
    the state followed those signs, which a periodic disturbance cannot bias, and runs `GPC` on
    that model. If the signs have not yet stood out of the noise, it explores as long again.
    It keeps K throughout, so that the guard has a gain to fall back on that is known to be safe.

    Args:
        K: an (m, n) gain that stabilises the plant. Zero will do if the plant is stable.
        cost: as for `GPC`.
        key: seeds the exploration.
        explore: the length of a round of exploration.
        exploration: the size of the signs, in the action's units. They should move the state
            about as much as the disturbance does.

    The other arguments are those of `GPC`.
    """

    placeholder: GPC
    key: PRNGKeyArray
    explore: int = eqx.field(static=True)
    exploration: Float[Array, "*m"]
    has_own_optimizer: bool = eqx.field(static=True)

    @precise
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
        self.explore = as_count(explore, "explore", least=WHITENING + 4 * (n + m))
        self.exploration = as_positive(exploration, "exploration", (), (m,))
        # Any model that K stabilises gives the shapes, and checks the arguments.
        B = jnp.eye(n, m, dtype=self.K.dtype)
        options = {"memory": memory, "optimizer": optimizer, "features": features}
        gpc = GPC(LinearSystem(B @ self.K, B), cost, K=self.K, **options)
        # The identified model will be traced, and so will get the exact ideal cost.
        form = exact(gpc.system, self.K, gpc.history)
        self.placeholder = eqx.tree_at(lambda gpc: gpc.counterfactual, gpc, form)
        self.has_own_optimizer = optimizer is not None

    @property
    def steps(self) -> int | None:
        return self.placeholder.steps

    @property
    def in_turn(self) -> bool:
        return self.placeholder.learner.in_turn

    def init(self) -> AdaptiveGPCState:
        (m, n), dtype, gpc = self.K.shape, self.K.dtype, self.placeholder
        record, fit = (
            jnp.zeros((self.explore, 2 * (n + m)), dtype),
            InstrumentedFit.empty(n, m, dtype),
        )
        return AdaptiveGPCState(jnp.bool_(True), jnp.int32(0), record, fit, gpc, gpc.init())

    def _signs(self, age: Array) -> Action:
        draw = draws.uniform(self.key, age, self.K[:, 0])
        return jnp.where(draw < 0, 1, -1).astype(draw.dtype)

    def act(self, state: AdaptiveGPCState, observation: State, t: Time) -> tuple[Action, Any]:
        probing = self.exploration * self._signs(state.age) - times(self.K, observation)
        learned = state.gpc.act(state.learned, observation, t)[0]
        return jnp.where(state.exploring, probing, learned), state

    def update(self, state: AdaptiveGPCState, feedback: Feedback) -> AdaptiveGPCState:
        x, row, m = feedback.observation, state.age % self.explore, len(self.K)
        assert feedback.next_observation is not None  # the state is never late
        added, moved = feedback.action + times(self.K, x), feedback.next_observation - x
        entry = jnp.concatenate([x, added, moved, self._signs(state.age)])
        record = put(state.record, entry, row)

        def identify() -> tuple[Array, InstrumentedFit, GPC]:
            fit = state.fit.extended(record[:, :-m], record[:, -m:])
            F, B, accurate = fit.solved()
            return ~accurate, fit, choose(accurate, self._controller(F, B), state.gpc)

        def learn() -> OnlineState:
            return hot_loop(lambda: state.gpc.update(state.learned, feedback))

        learned = when(~state.exploring, learn, state.learned)
        due = state.exploring & (row == self.explore - 1)
        exploring, fit, gpc = when(due, identify, (state.exploring, state.fit, state.gpc))
        learned = when(due, gpc.init, learned)
        return AdaptiveGPCState(exploring, state.age + 1, record, fit, gpc, learned)

    def _controller(self, F: Array, B: Array) -> GPC:
        """GPC with the placeholder's settings, for the model whose loop under K is F."""
        like = self.placeholder
        return GPC(
            LinearSystem(F + B @ self.K, B),
            like.cost,
            K=self.K,
            memory=like.history.memory,
            optimizer=like.learner if self.has_own_optimizer else None,
            features=like.history.further,
            offset=like.history.offset,
        )
