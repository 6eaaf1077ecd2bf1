"""GPC's default learner: follow the leader of quadratic models of the ideal costs.

Step s is modelled by its gradient `g_s` at the policy `M_s` that was played, and by the curvature
`stiffness W (x) f_s f_s'`, where W is LQR's `R + B'PB` and f the features. For a quadratic cost
and LQR's gain, that sums to the true Hessian over a long run. Under another gain, f is first passed
through the loop's response. The models' sum is least at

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
from jaxctrl.base.tracing import cast, compiled, in_any_run, settled
from jaxctrl.controllers.online.features import Features, History, Policy
from jaxctrl.controllers.online.learner import IdealCost, Learner
from jaxctrl.controllers.online.secants import Secants, survey
from jaxctrl.controllers.quadratic import (
    QuadraticModel,
    Weights,
    is_definite,
    is_quadratic,
    optimal_model,
)
from jaxctrl.core.cost import Cost, Scalar
from jaxctrl.linalg.dense import inverse
from jaxctrl.linalg.riccati import Gain
from jaxctrl.models.linear_system import LinearSystem

# A factorisation every d / 8 steps costs a multiple of d^2 a step.
_FEATURES_PER_STEP = 8
# The secants of step s count (s / t)^this at step t.
_SECANT_FADE = 2
# The steps after which an offset that the cost does not ask for is half trusted.
_OFFSET_PATIENCE = 700
# A feature whose square exceeds its usual one by this factor has changed its scale.
_SURPRISE = 16
# A stiffness that rises by more than this factor at one factorisation had been misjudged.
_MISJUDGED = 4


class _Block(NamedTuple):
    """The steps since the last factorisation."""

    features: Float[Array, "k d"]
    actions: Float[Array, "k m"]
    gradient: Policy


class _Fit(NamedTuple):
    """The sums over all earlier blocks, and the policy that they lead to."""

    covariance: RunningSum  # flat, or XLA may transpose it at every step to suit LAPACK
    anchor: RunningSum
    gradient: RunningSum
    leader: Policy
    reach: Features  # the largest square of each feature that the leader is fit to multiply
    stiffness: Scalar  # what the leader assumed; zero until there is a leader


class NewtonState(NamedTuple):
    steps: Int[Array, ""]
    energy: Features
    power: Features  # a feature's square, averaged with itself as weight: silence leaves it be
    block: _Block
    fit: _Fit
    secants: Secants
    pulled: Bool[Array, ""]  # whether the cost has ever sloped at the origin


class NewtonLearner(Learner):
    """Needs no step size, and is unchanged by the units of the disturbance and the cost."""

    history: History
    inverse_curvature: Float[Array, "m m"]
    weights: Weights
    gain_error: Gain | None  # LQR's gain less K, if they differ
    interval: int = eqx.field(static=True)

    def init(self, policy: Policy) -> NewtonState:
        (m, d), k, dtype = policy.shape, self.interval, policy.dtype
        block = _Block(jnp.zeros((k, d), dtype), jnp.zeros((k, m), dtype), policy)
        sums = (RunningSum.zeros(shape, dtype) for shape in [(d * d,), (m, d), (m, d)])
        fit = _Fit(*sums, leader=policy, reach=policy[0], stiffness=policy[0, 0])
        secants = Secants(*jnp.zeros(len(Secants._fields), dtype))
        return NewtonState(
            jnp.int32(0), policy[0], policy[0], block, fit, secants, jnp.bool_(False)
        )

    def policy(self, state: NewtonState) -> Policy:
        return state.secants.trust * state.fit.leader

    def update(self, state: NewtonState, loss: IdealCost, upcoming: Features) -> NewtonState:
        features, fit = loss.past.features, state.fit
        age = (state.steps + 1).astype(features.dtype)
        trust = state.secants.trust

        gradient, measured, pulls = survey(loss, fit.leader, trust, self.weights)
        fade = 1 - _SECANT_FADE / (age + 20)
        secants = jax.tree.map(lambda old, new: fade * old + new, state.secants, measured)

        energy = state.energy + features**2
        power = state.power + ratio(features**2, energy) * (features**2 - state.power)
        if self.gain_error is not None:
            features += loss.counterfactual.echo(loss.past, self.gain_error)

        row = state.steps % self.interval
        block = _Block(
            jax.lax.dynamic_update_index_in_dim(state.block.features, features, row, 0),
            jax.lax.dynamic_update_index_in_dim(
                state.block.actions, trust * fit.leader @ features, row, 0
            ),
            jnp.where(row == 0, 0, state.block.gradient) + gradient,
        )
        pulled = state.pulled | pulls
        due = row == self.interval - 1

        def refit() -> _Fit:
            new = self._refit(fit, block, secants.stiffness, power, age, pulled)
            return jax.tree.map(lambda new, old: jnp.where(due, new, old), new, fit)

        fit = jax.lax.cond(in_any_run(due), refit, lambda: fit)
        # A leader that went far too far leaves secants that would drown those of the next.
        overshoot = ratio(fit.stiffness, _MISJUDGED * state.fit.stiffness)
        secants = jax.tree.map(lambda total: total / jnp.maximum(overshoot, 1) ** 2, secants)
        # What was learned on a feature says little once it is far larger. Do at once what the
        # ridge will do at the next factorisation.
        reach = jnp.maximum(fit.reach, upcoming**2)
        fit = fit._replace(leader=fit.leader * ratio(fit.reach, reach)[None], reach=reach)
        return NewtonState(state.steps + 1, energy, power, block, fit, secants, pulled)

    def _refit(
        self,
        fit: _Fit,
        block: _Block,
        stiffness: Scalar,
        power: Features,
        age: Scalar,
        pulled: Array,
    ) -> _Fit:
        covariance = fit.covariance.add((block.features.T @ block.features).ravel())
        anchor = fit.anchor.add(block.actions.T @ block.features)
        gradient = fit.gradient.add(block.gradient)

        unit = inverse_root(power)[None]
        scaled = unit.T * covariance.total.reshape(unit.size, -1) * unit

        # The ridge, in steps of data. Older lags matter less, up to a point. If the cost is least
        # at the origin, an offset can only fit the disturbance's mean, which takes long to show.
        lags = jnp.asarray(self.history.lags, power.dtype)
        on_offset = jnp.where(pulled, 1, _OFFSET_PATIENCE**2 / age)
        prior = jnp.where(lags > 0, jnp.minimum(lags, 10) ** 3 / 4, on_offset)
        rounding = len(power) * jnp.finfo(power.dtype).eps * jnp.diag(scaled)
        factor = jnp.linalg.cholesky(scaled + jnp.diag(prior + rounding), symmetrize_input=False)
        target = anchor.total - self.inverse_curvature @ gradient.total / stiffness
        leader = jax.scipy.linalg.cho_solve((factor, True), (target * unit).T).T * unit
        return _Fit(
            covariance, anchor, gradient, leader, _SURPRISE * power, stiffness * leader.any()
        )


@settled
@compiled
def newton_learner(
    system: LinearSystem, cost: Cost | None, model: QuadraticModel, history: History, K_is_lqr: bool
) -> NewtonLearner:
    """The default learner for a closed loop."""
    best, weights = model, model.weights
    # The gain's unit weights may be far from the cost's own, which the curvature has to follow.
    stand_in = None if cost is None else cast(cost, weights.dtype).stand_in(*system.B.shape)
    own = None if stand_in is None or is_quadratic(cost) else stand_in.quadratic_weights()
    if own is not None:
        weights, K_is_lqr = own, False
    if not K_is_lqr:
        best = optimal_model(system, weights)[0]
        # LQR has no gain if the weights ignore a mode on the unit circle. K then has to do.
        found = is_definite(best.curvature)
        best = jax.tree.map(lambda best, given: jnp.where(found, best, given), best, model)
    gain_error = None if K_is_lqr else best.K - model.K
    interval = -(-history.size // _FEATURES_PER_STEP)
    return NewtonLearner(history, inverse(best.curvature), best.weights, gain_error, interval)
