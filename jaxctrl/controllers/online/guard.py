"""Scale a learner's policy down when a wrong model or a saturated actuator makes it harmful."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxctrl.base.numerics import inverse_root, squared
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.controllers.online.design import Design
from jaxctrl.controllers.online.features import History, Policy
from jaxctrl.controllers.online.learner import IdealCost, Learner, Outcome
from jaxctrl.controllers.online.verdict import Verdict, judge
from jaxctrl.controllers.online.watch import Levels, Watch
from jaxctrl.controllers.quadratic import Weights
from jaxctrl.core.cost import Scalar
from jaxctrl.linalg.dense import diagonal, solve
from jaxctrl.linalg.lyapunov import is_stable

_SPIKE = 10  # no action costs more than this multiple of what is usual

# A command is clipped if it loses this share of its own price plus the learned actions'.
_CLIPPED, _BACK_OFF, _ADVANCE = 1e-4, 0.5, 0.02


class GuardState(NamedTuple):
    """`scale` is the multiple of the learner's policy that is played: one, unless it fell back."""

    inner: PyTree
    scale: Scalar
    headroom: Scalar  # the share that has lately left the actuators free to stabilise the plant
    watch: Watch
    verdict: Verdict


class Guarded(Learner):
    """A learner whose policy is scaled down when it would do harm. The scale has no derivative."""

    inner: Learner
    weights: Weights
    price: Float[Array, "m m"]  # of an action
    metric: Float[Array, "p p"]  # the price of a disturbance
    output_weights: Float[Array, "p p"] | None
    leverage: Scalar  # actions are small if the level is this multiple of their price
    is_unstable: Bool[Array, ""]
    lagged: int = eqx.field(static=True)

    @property
    def is_scale_free(self) -> bool:
        return self.inner.is_scale_free

    @property
    def in_turn(self) -> bool:
        return self.inner.in_turn

    def init(self, policy: Policy) -> GuardState:
        one, sizes = jnp.ones((), policy.dtype), (len(self.weights), len(self.metric))
        watch, verdict = Watch.at_rest(*sizes, one.dtype), Verdict.at_rest(one.dtype)
        return GuardState(self.inner.init(policy), one, one, watch, verdict)

    def policy(self, state: GuardState) -> Policy:
        return state.scale * self.inner.policy(state.inner)

    def update(self, state: GuardState, loss: IdealCost, outcome: Outcome) -> GuardState:
        # A reverse pass is quicker to repeat a step than to store its hundreds of small values.
        return jax.checkpoint(lambda: self._updated(state, loss, outcome), prevent_cse=False)()

    def _updated(self, state: GuardState, loss: IdealCost, outcome: Outcome) -> GuardState:
        inner = self.inner.update(state.inner, loss, outcome)
        action = self.policy(state) @ loss.past.features
        # Only what reads the disturbance can leap; an offset is where the cost wants it.
        upcoming = self.inner.policy(inner)[:, : self.lagged] @ outcome.upcoming[: self.lagged]
        levels, own, row = jax.lax.stop_gradient(self._measure(loss, outcome, action))
        given = self.price, self.metric, self.leverage, upcoming
        price, metric, leverage, upcoming = jax.lax.stop_gradient(given)

        watch = state.watch.update(levels, own, row, metric)
        verdict, alarmed = judge(state.verdict, watch, leverage)
        usual = jnp.maximum(jnp.maximum(*verdict.ceiling[:2]), watch.lingering)
        wanted, most = squared(upcoming, price), _SPIKE * usual
        limit = jnp.where(wanted > most, jnp.sqrt(most) * inverse_root(wanted), 1)
        # An actuator that is held at its limit leaves an unstable plant with no feedback.
        refused = outcome.commanded - outcome.applied
        noticeable = _CLIPPED * (watch.own + squared(outcome.commanded, price))
        clipped = self.is_unstable & (squared(refused, price) > noticeable)
        freed = jnp.minimum(state.headroom + _ADVANCE, 1)
        headroom = jnp.where(clipped, state.headroom * _BACK_OFF, freed)
        scale = (verdict.wait == 0) * jnp.minimum(jnp.minimum(verdict.share, limit), headroom)
        return GuardState(inner, scale, headroom, watch.after_alarm(alarmed), verdict)

    def _measure(self, loss: IdealCost, outcome: Outcome, action: Array) -> tuple[Any, ...]:
        x, _, signal, residual = outcome.recovered
        point = x, outcome.applied
        if loss.nominal is not None:
            point = x - loss.nominal[0], outcome.applied - loss.nominal[1]
        run = squared(jnp.concatenate(point), self.weights)
        if residual is not None and self.output_weights is not None:
            run += squared(residual, self.output_weights)
        levels = Levels(run, squared(signal, self.metric), loss.at(loss.charged(point)))
        return levels, squared(action, self.price), jnp.concatenate([x, outcome.applied, signal])


@settled
@compiled
def guarded(inner: Learner, design: Design, history: History) -> Guarded:
    system, model, L, outputs = (
        design.observer.system,
        design.model,
        design.observer.L,
        design.output_weights,
    )
    matrices = system.A, system.B, model.K, model.P, model.curvature
    A, B, K, P, price = (x.mean(axis=0) if x.ndim == 3 else x for x in matrices)
    # The further a held action moves the state, the more of it a wrong model can feed back.
    moved = solve(jnp.eye(len(A), dtype=A.dtype) - A + B @ K, B)
    reach = jnp.mean(diagonal(P) @ moved**2 / diagonal(price))
    leverage = jnp.fmax(jnp.fmin(reach / 4 * jnp.minimum(reach / 8, 1), 8), 0.1)
    metric = P if L is None or outputs is None else L.T @ P @ L + outputs
    grows = ~is_stable(0.999 * A)
    return Guarded(inner, model.weights, price, metric, outputs, leverage, grows, history.lagged)
