"""LQR that learns its plant as it runs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxctrl.base.batching import when
from jaxctrl.base.checks import as_array, as_key, as_positive
from jaxctrl.base.errors import InputError
from jaxctrl.base.numerics import inverse_root, times
from jaxctrl.base.tracing import choose
from jaxctrl.controllers.linear import StateFeedback
from jaxctrl.controllers.lqr import as_quadratic
from jaxctrl.controllers.quadratic import check_design, optimal_model, steady_tracking
from jaxctrl.core.controller import Feedback
from jaxctrl.core.cost import Cost
from jaxctrl.core.system import Action, State, Time
from jaxctrl.identification.recursive import RecursiveDynamics, solved
from jaxctrl.linalg.dense import diagonal
from jaxctrl.linalg.riccati import Gain
from jaxctrl.models.linear_system import LinearSystem

# In units of n + m steps: when the data can first be judged, and when they are first trusted.
_FIRST_LOOK, _FIRST_REFIT = 2, 10
# A refit is due when the record has grown by one part in so many, or when the data's energy in
# some direction has grown by this factor.
_GROWTH_SHARE, _SURPRISE = 4, 2.0
_SHARE = 0.3  # measured on random plants


class Policy(NamedTuple):
    """`u = -K x + offset`, plus noise of deviation `exploration`."""

    K: Gain
    offset: Action
    exploration: Action


class AdaptiveState(NamedTuple):
    """What `AdaptiveLQR` has learned. `fit.system` is its model."""

    fit: RecursiveDynamics
    policy: Policy
    age: Int[Array, ""]
    due: Int[Array, ""]
    extent: Float[Array, " n+m"]  # of the data in each direction, at the last refit


class AdaptiveLQR(StateFeedback):
    """Certainty equivalence with fading exploration, for an unknown plant whose state is seen.

    It plays `u = -K x` plus noise, fits A and B by least squares, and redesigns K each time the
    record grows by a quarter, or sooner if the state runs away. A design that fails is skipped.
    Each design sizes the noise to cost a share of order `1 / sqrt(t)` of what LQR does, which gives
    regret of order `sqrt(T)`.

    Args:
        K: the (m, n) gain to begin with. Zero will do, but a stabilising one makes the start cheap.
        cost: a quadratic cost that does not vary in time.
        key: seeds the exploration.
        exploration: the noise's deviation before the first design, in the action's units.
    """

    cost: Cost
    key: PRNGKeyArray
    exploration: Float[Array, "*m"]

    def __init__(self, K: Any, cost: Any, key: PRNGKeyArray, *, exploration: Any = 1.0):
        self.K, self.cost, self.key = as_array(K, "K", ("m", "n")), as_quadratic(cost), as_key(key)
        m, n = self.K.shape
        if self.cost.steps is not None:
            raise InputError("AdaptiveLQR needs a cost that does not vary in time.")
        check_design(LinearSystem(np.zeros((n, n)), np.zeros((n, m))), self.cost)
        self.exploration = as_positive(exploration, "exploration", (), (m,))

    def init(self) -> AdaptiveState:
        (m, n), dtype = self.K.shape, self.K.dtype
        policy = Policy(self.K, jnp.zeros(m, dtype), jnp.broadcast_to(self.exploration, m))
        counts = jnp.int32(0), jnp.int32(_FIRST_REFIT * (n + m))
        return AdaptiveState(
            RecursiveDynamics(n, m), policy, *counts, jnp.full(n + m, jnp.inf, dtype)
        )

    def act(self, state: AdaptiveState, observation: State, t: Time) -> tuple[Action, Any]:
        K, offset, exploration = state.policy
        draw = jax.random.normal(jax.random.fold_in(self.key, state.age), offset.shape, K.dtype)
        return offset - times(K, observation) + exploration * draw, state

    def update(self, state: AdaptiveState, feedback: Feedback) -> AdaptiveState:
        fit = state.fit.update(feedback.observation, feedback.action, feedback.next_observation)
        count, size = state.age + 1, len(state.extent)
        extent = fit.triangle.extents()
        known = jnp.where(count == _FIRST_LOOK * size, extent, state.extent)
        # Until the first refit, the data may grow well beyond their first look without alarm.
        usual = jnp.where(count < _FIRST_REFIT * size, count / size, 1).astype(extent.dtype)
        scheduled = count >= state.due
        wanted = scheduled | jnp.any(extent > jnp.sqrt(_SURPRISE * usual) * known)
        due = jnp.where(scheduled, count + count // _GROWTH_SHARE, state.due)

        def redesign() -> Policy:
            new, usable = self._design(fit, count.astype(extent.dtype))
            return choose(usable, new, state.policy)

        policy = when(wanted, redesign, state.policy)
        return AdaptiveState(fit, policy, count, due, jnp.where(wanted, extent, known))

    def _design(self, fit: RecursiveDynamics, count: Array) -> tuple[Policy, Array]:
        A, B, squares, excited = solved(fit)
        (n, m), system, weights = B.shape, LinearSystem(A, B), self.cost.quadratic_weights()
        assert weights is not None
        model, error = optimal_model(system, weights)
        offset = jnp.zeros_like(B[0])
        if self.cost.has_target:
            offset = steady_tracking(system, self.cost, model, jnp.int32(0))[0]
        # A share s of LQR's cost spent on exploring leaves a gain that wastes about 1 / (s t).
        usual_cost = jnp.sum(squares * model.P) / (count - n - m)
        variances = _SHARE * jnp.sqrt(n * m / count) * usual_cost / (m * diagonal(model.curvature))
        return Policy(model.K, offset, variances * inverse_root(variances)), excited & (error < 1)
