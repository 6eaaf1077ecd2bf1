"""GPC's default learner: follow the leader of quadratic models of the ideal costs.

Step s is modelled by its gradient `g_s` at the policy `M_s` that was played, and by the curvature
`stiffness W (x) f_s f_s'`, where W is `R + B'PB` and f the features. For a quadratic cost and LQR's
gain, that sums to the true Hessian over a long run. The models' sum is least at

    leader = (sum M_s f_s f_s' - W^-1 sum g_s / stiffness) (sum f_s f_s' + ridge)^-1

and `trust * leader` is played. Stiffness and trust come from secants of the cost along the
leader, so neither needs a second derivative or a unit. docs/gpc.md gives the reasons.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxctrl.base.numerics import RunningSum, inverse_root, ratio
from jaxctrl.base.tracing import compiled, in_any_run, settled
from jaxctrl.controllers.lqr import QuadraticModel, Weights
from jaxctrl.controllers.online.features import Features, History, Policy
from jaxctrl.controllers.online.learner import IdealCost, Learner, Point
from jaxctrl.core.cost import Scalar
from jaxctrl.models.linear_system import LinearSystem

# A factorisation every d / 8 steps costs a multiple of d^2 a step.
_FEATURES_PER_STEP = 8
# Step t counts t / (t + this), because the start of a run is mostly its transient.
_WARM_UP = 200
# Gradients report an action's effect late, so a full Newton step is too short.
_STRIDE = 1.3
# The secants of step s count (s / t)^this at step t.
_SECANT_FADE = 1.0
# The offset's ridge, in steps of data, while the cost is least at the origin.
_IDLE_OFFSET_RIDGE = 100
# A feature whose square exceeds its usual one by this factor has changed its scale.
_SURPRISE = 16


class _Block(NamedTuple):
    """The steps since the last factorisation."""

    features: Float[Array, "k d"]
    actions: Float[Array, "k m"]
    gradient: Policy


class _Fit(NamedTuple):
    """The sums over all earlier blocks, and the policy that they lead to."""

    covariance: RunningSum
    anchor: RunningSum
    gradient: RunningSum
    energy: Features
    power: Features  # a feature's square, averaged with itself as weight: silence leaves it be
    leader: Policy
    reach: Features  # the largest square of each feature that the leader is fit to multiply


class _Secants(NamedTuple):
    """Sums that describe the cost along the line from no policy to the leader."""

    bend: Scalar  # the measured curvature
    modelled_bend: Scalar
    descent: Scalar  # minus the slope at no policy, as the measured curvature implies it
    steepness: Scalar  # with `height`, a first guess at the stiffness, after Polyak
    height: Scalar


class NewtonState(NamedTuple):
    count: Int[Array, ""]
    block: _Block
    fit: _Fit
    secants: _Secants
    pulled: Bool[Array, ""]  # whether the cost has ever sloped at the origin


class NewtonLearner(Learner):
    """Needs no step size, and is unchanged by the units of the disturbance and the cost."""

    history: History
    inverse_curvature: Float[Array, "m m"]
    weights: Weights
    metric: Weights  # the model's curvature along a change of (state, action)
    interval: int = eqx.field(static=True)

    def init(self, policy: Policy) -> NewtonState:
        (m, d), k, dtype = policy.shape, self.interval, policy.dtype
        block = _Block(jnp.zeros((k, d), dtype), jnp.zeros((k, m), dtype), policy)
        sums = (RunningSum.zeros((rows, d), dtype) for rows in (d, m, m))
        fit = _Fit(*sums, energy=policy[0], power=policy[0], leader=policy, reach=policy[0])
        secants = _Secants(*jnp.zeros(len(_Secants._fields), dtype))
        return NewtonState(jnp.int32(0), block, fit, secants, jnp.bool_(False))

    def policy(self, state: NewtonState) -> Policy:
        return _trust(state.secants) * state.fit.leader

    def update(self, state: NewtonState, loss: IdealCost, upcoming: Features) -> NewtonState:
        features, fit = loss.past.features, state.fit
        age = (state.count + 1).astype(features.dtype)
        trust = _trust(state.secants)

        natural = jnp.concatenate([loss.past.natural, -loss.counterfactual.K @ loss.past.natural])
        no_past = loss.past._replace(natural=jnp.zeros_like(loss.past.natural))
        change, pull_back = jax.vjp(lambda M: loss.counterfactual.point(no_past, M), fit.leader)
        played = natural + trust * change
        slopes, pull = _slopes(loss, jnp.stack([natural, played, natural + change]))
        at_natural, slope, at_leader = slopes

        bend = (at_leader - at_natural) @ change
        direction = slope * inverse_root(slope @ slope)
        measured = _Secants(
            bend=bend,
            modelled_bend=change @ self.metric @ change,
            descent=trust * bend - slope @ change,
            steepness=slope @ slope,
            height=2 * jnp.abs(loss.at(played)) * (direction @ self.weights @ direction),
        )
        fade = 1 - _SECANT_FADE / (age + 20)
        secants = jax.tree.map(lambda old, new: fade * old + new, state.secants, measured)

        row = state.count % self.interval
        block = _Block(
            jax.lax.dynamic_update_index_in_dim(state.block.features, features, row, 0),
            jax.lax.dynamic_update_index_in_dim(
                state.block.actions, trust * fit.leader @ features, row, 0
            ),
            jnp.where(row == 0, 0, state.block.gradient) + pull_back(slope)[0],
        )
        pulled = state.pulled | jnp.any(pull != 0)
        due = row == self.interval - 1

        def refit() -> _Fit:
            new = self._refit(fit, block, _stiffness(secants), age, pulled)
            return jax.tree.map(lambda new, old: jnp.where(due, new, old), new, fit)

        fit = jax.lax.cond(in_any_run(due), refit, lambda: fit)
        # What was learned on a feature says little once it is far larger. Do at once what the
        # ridge will do at the next factorisation.
        reach = jnp.maximum(fit.reach, upcoming**2)
        fit = fit._replace(leader=fit.leader * ratio(fit.reach, reach)[None], reach=reach)
        return NewtonState(state.count + 1, block, fit, secants, pulled)

    def _refit(
        self, fit: _Fit, block: _Block, stiffness: Scalar, age: Scalar, pulled: Array
    ) -> _Fit:
        weight = age / (age + _WARM_UP)
        covariance = fit.covariance.add(weight * block.features.T @ block.features)
        anchor = fit.anchor.add(weight * block.actions.T @ block.features)
        gradient = fit.gradient.add(weight * block.gradient)

        squares = block.features**2
        energy = fit.energy + squares.sum(axis=0)
        power = fit.power + jnp.sum(ratio(squares, energy[None]) * (squares - fit.power[None]), 0)
        unit = inverse_root(power)[None]
        scaled = unit.T * covariance.total * unit

        lags = jnp.asarray(self.history.lags, power.dtype)
        prior = jnp.where(lags > 0, lags**2, jnp.where(pulled, 1, _IDLE_OFFSET_RIDGE))
        rounding = len(power) * jnp.finfo(power.dtype).eps * jnp.diag(scaled)
        factor = jnp.linalg.cholesky(
            scaled + jnp.diag(weight * prior + rounding), symmetrize_input=False
        )
        target = anchor.total - _STRIDE * self.inverse_curvature @ gradient.total / stiffness
        leader = jax.scipy.linalg.cho_solve((factor, True), (target * unit).T).T * unit
        return _Fit(covariance, anchor, gradient, energy, power, leader, _SURPRISE * power)


def _trust(secants: _Secants) -> Scalar:
    """The multiple of the leader, at most one, that would have cost least."""
    descent = jnp.maximum(secants.descent, 0)
    return ratio(descent, jnp.maximum(secants.bend, descent))


def _stiffness(secants: _Secants) -> Scalar:
    """The cost's curvature as a multiple of the model's."""
    guess = ratio(secants.steepness, secants.height)
    measured = ratio(secants.bend, secants.modelled_bend)
    # A cost that is zero yet slopes gives no scale. Any leader then serves to measure one.
    return jnp.where(measured > 0, measured, jnp.where(guess > 0, guess, 1))


def _slopes(loss: IdealCost, points: Float[Array, "k n+m"]) -> tuple[Array, Point]:
    """The cost's slopes at some points, and at the origin.

    A run rests exactly at the origin until it is disturbed, and `abs` claims a slope of one there.
    So the origin's slope is the least between those just to either side.
    """
    size, dtype = points.shape[1], points.dtype
    aside = 4 * jnp.finfo(dtype).tiny ** 0.5 * jnp.sqrt(jnp.arange(2, size + 2, dtype=dtype))[None]
    slopes = jax.vmap(loss.slope)(jnp.concatenate([points, aside, -aside]))
    pull = jnp.clip(0, slopes[-2:].min(axis=0), slopes[-2:].max(axis=0))
    at_origin = jnp.all(points == 0, axis=1, keepdims=True) & (slopes[:-2] != 0)
    return jnp.where(at_origin, pull[None], slopes[:-2]), pull


@settled
@compiled
def newton_learner(system: LinearSystem, model: QuadraticModel, history: History) -> NewtonLearner:
    """The default learner for a closed loop."""
    (n, m), K = system.B.shape, model.K
    # With v = u + K x and V(x) = x'Px, the weights charge v'Wv + 2 v'(slack)x + V(x) - V(x').
    # The model keeps all but the middle term, which is zero under LQR's gain.
    slack = system.B.T @ model.P @ system.A + model.weights[n:, :n] - model.curvature @ K
    departure = jnp.hstack([K, jnp.eye(m, dtype=K.dtype)])
    metric = model.weights - 2 * departure.T @ jnp.pad(slack, ((0, 0), (0, m)))
    interval = -(-history.size // _FEATURES_PER_STEP)
    return NewtonLearner(history, jnp.linalg.inv(model.curvature), model.weights, metric, interval)
