"""LQR that learns its plant as it runs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxctrl.base.checks import as_array, as_key, as_positive
from jaxctrl.base.errors import InputError
from jaxctrl.base.numerics import times
from jaxctrl.base.tracing import in_any_run
from jaxctrl.controllers.linear import StateFeedback
from jaxctrl.controllers.quadratic import check_design, is_quadratic, optimal_model, steady_tracking
from jaxctrl.core.controller import Feedback
from jaxctrl.core.cost import Cost, as_cost
from jaxctrl.core.system import Action, State, Time
from jaxctrl.identification.recursive import RecursiveDynamics, solved
from jaxctrl.linalg.dense import diagonal
from jaxctrl.linalg.riccati import Gain
from jaxctrl.models.linear_system import LinearSystem

# In units of n + m steps: when the data can first be judged, and when they are first trusted.
_FIRST_LOOK, _FIRST_REFIT = 2, 10
# A refit is due when the record has grown by this share, or its volume by this factor a dimension.
_GROWTH, _SURPRISE = 0.25, 2.0


class AdaptiveState(NamedTuple):
    """What `AdaptiveLQR` has learned. `fit.system` is its model."""

    fit: RecursiveDynamics
    K: Gain
    offset: Action
    count: Int[Array, ""]
    due: Int[Array, ""]
    volume: Float[Array, ""]  # of the data, at the last refit


class AdaptiveLQR(StateFeedback):
    """Certainty equivalence with fading exploration, for an unknown plant whose state is seen.

    It plays `u = -K x` plus noise, fits A and B by least squares, and redesigns K each time the
    record grows by a quarter, or sooner if the state runs away. A design that fails is skipped.
    The noise's variance falls as `1 / sqrt(t)`, which gives regret of order `sqrt(T)`.

    Args:
        K: the (m, n) gain to begin with. Zero will do, but a stabilising one makes the start cheap.
        cost: a quadratic cost that does not vary in time.
        key: seeds the exploration.
        exploration: the noise's first deviation, in the action's units; one, or one a channel.
    """

    cost: Cost
    key: PRNGKeyArray
    exploration: Float[Array, "*m"]

    def __init__(self, K: Any, cost: Any, key: PRNGKeyArray, *, exploration: Any = 1.0):
        self.K, self.cost, self.key = as_array(K, "K", ("m", "n")), as_cost(cost), as_key(key)
        m, n = self.K.shape
        if not is_quadratic(self.cost):
            raise InputError("AdaptiveLQR needs a QuadraticCost.")
        if self.cost.steps is not None:
            raise InputError("AdaptiveLQR needs a cost that does not vary in time.")
        check_design(LinearSystem(np.zeros((n, n)), np.zeros((n, m))), self.cost)
        self.exploration = as_positive(exploration, "exploration", (), (m,))

    def init(self) -> AdaptiveState:
        (m, n), dtype = self.K.shape, self.K.dtype
        counts = jnp.int32(0), jnp.int32(_FIRST_REFIT * (n + m))
        unknown = jnp.array(jnp.inf, dtype)
        return AdaptiveState(RecursiveDynamics(n, m), self.K, jnp.zeros(m, dtype), *counts, unknown)

    def act(self, state: AdaptiveState, observation: State, t: Time) -> tuple[Action, Any]:
        dtype = self.K.dtype
        age = jnp.maximum(state.count.astype(dtype) / (_FIRST_REFIT * sum(self.K.shape)), 1)
        draw = jax.random.normal(
            jax.random.fold_in(self.key, state.count), state.offset.shape, dtype
        )
        noise = self.exploration * jax.lax.rsqrt(jnp.sqrt(age)) * draw
        return state.offset - times(state.K, observation) + noise, state

    def update(self, state: AdaptiveState, feedback: Feedback) -> AdaptiveState:
        fit = state.fit.update(feedback.observation, feedback.action, feedback.next_observation)
        count, size = state.count + 1, len(fit.factor)
        volume = jax.lax.stop_gradient(2 * jnp.log(jnp.abs(diagonal(fit.factor[:, :size]))).mean())
        first_look = count == _FIRST_LOOK * size
        state = state._replace(
            fit=fit, count=count, volume=jnp.where(first_look, volume, state.volume)
        )
        # Before the first refit the volume may rise with the count, and a transient, without alarm.
        expected = jnp.where(count < _FIRST_REFIT * size, count / size, 1).astype(volume.dtype)
        wanted = (count >= state.due) | (volume > state.volume + jnp.log(_SURPRISE * expected))

        def refit() -> AdaptiveState:
            K, offset, usable = self._design(fit)
            K, offset = (
                jnp.where(wanted & usable, *x) for x in ((K, state.K), (offset, state.offset))
            )
            due = jnp.where(
                count >= state.due, count + (_GROWTH * count).astype(count.dtype), state.due
            )
            return state._replace(
                K=K, offset=offset, due=due, volume=jnp.where(wanted, volume, state.volume)
            )

        return jax.lax.cond(in_any_run(wanted), refit, lambda: state)

    def _design(self, fit: RecursiveDynamics) -> tuple[Gain, Action, Array]:
        A, B, excited = solved(fit.factor)
        system, weights = LinearSystem(A, B), self.cost.quadratic_weights()
        assert weights is not None
        model, error = optimal_model(system, weights)
        offset = jnp.zeros_like(B[0])
        if self.cost.has_target:
            offset = steady_tracking(system, self.cost, model, jnp.int32(0))[0]
        return model.K, offset, excited & (error < 1)
