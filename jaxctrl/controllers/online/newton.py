"""The default learner: follow the leader of quadratic models of the ideal costs.

Step s is modelled by its gradient `g_s` at the policy `M_s` that was played, and by the curvature
`stiffness W (x) f_s f_s'`, where W is LQR's `R + B'PB` and f the features. The gradient includes
the step's change in LQR's cost to go, which sums to almost nothing over a run and makes the model
exact for a quadratic cost and LQR's gain. Under another gain, f is first passed through the loop's
response. The models' sum is least at

    leader = (sum M_s f_s f_s' - W^-1 sum g_s / stiffness) (sum f_s f_s' + ridge)^-1

One leader sums all steps and one the recent ones. A blend of them, times a trust, is played.
Stiffness, blend and trust come from secants of the cost, so none needs a second derivative or a
unit. docs/gpc.md gives the reasons.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxctrl.base.numerics import ratio
from jaxctrl.base.tracing import compiled, settled, when
from jaxctrl.controllers.online.curvature import Curvature, loop_curvature
from jaxctrl.controllers.online.design import Design
from jaxctrl.controllers.online.features import History, Policy
from jaxctrl.controllers.online.leaders import Block, Leader
from jaxctrl.controllers.online.learner import IdealCost, Learner, Outcome
from jaxctrl.controllers.online.secants import Secants, survey
from jaxctrl.core.cost import Scalar

# A fit every d / 8 steps costs a multiple of d^2 a step.
_FEATURES_PER_STEP = 8
# The steps that the second leader remembers.
_RECENT = 150
# The secants of step s count (s / t)^this at step t, and also fade over so many steps.
_SECANT_FADE, _SECANT_MEMORY = 1, 1000
# The steps after which an offset that the cost does not ask for is half trusted.
_OFFSET_PATIENCE = 700
# A stiffness that rises by more than this factor at one fit had been misjudged.
_MISJUDGED = 4


class NewtonState(NamedTuple):
    steps: Int[Array, ""]
    block: Block
    leaders: tuple[Leader, Leader]
    stiffness: Scalar  # what the leaders assumed; zero until there is one
    secants: Secants
    strayed: Float[Array, "2 n"]  # how far each leader's actions so far would have moved the state
    pulled: Bool[Array, ""]  # whether the cost has ever sloped at the origin


class NewtonLearner(Learner):
    """Needs no step size, and is unchanged by the units of the disturbance and the cost."""

    curvature: Curvature
    ranks: tuple[int, ...] = eqx.field(static=True)

    @property
    def is_scale_free(self) -> bool:
        return True

    @property
    def _interval(self) -> int:
        return -(-len(self.ranks) // _FEATURES_PER_STEP)

    def init(self, policy: Policy) -> NewtonState:
        (m, d), k, dtype = policy.shape, self._interval, policy.dtype
        features = jnp.zeros((k, d), dtype)
        filtered = None if self.curvature.gain_error is None else features
        block = Block(features, filtered, jnp.zeros((k, m), dtype), jnp.stack([policy, policy]))
        leader, secants = Leader.at_rest(policy), Secants.zeros(dtype)
        strayed = jnp.zeros((2, self.curvature.E.shape[-1]), dtype)
        return NewtonState(
            jnp.int32(0), block, (leader, leader), policy[0, 0], secants, strayed, jnp.bool_(False)
        )

    def policy(self, state: NewtonState) -> Policy:
        lasting, recent = (leader.policy for leader in state.leaders)
        return state.secants.trust * (lasting + state.secants.blend * (recent - lasting))

    def update(self, state: NewtonState, loss: IdealCost, outcome: Outcome) -> NewtonState:
        features, curvature = loss.past.features, self.curvature.at(loss.t)
        age = (state.steps + 1).astype(features.dtype)

        proposed = jnp.stack([leader.policy @ features for leader in state.leaders])
        # As in the ideal cost, an offset that the cost asks for is judged by its steady state.
        offsets = jnp.stack([leader.policy[:, -1] for leader in state.leaders]) * (0 in self.ranks)
        held = state.pulled * offsets @ loss.counterfactual.steady.T
        strayed = state.strayed + held
        trials = jnp.hstack([strayed, proposed - strayed @ loss.counterfactual.K.T])
        gradients, measured, pulls = survey(
            loss, outcome.recovered.w, self.policy(state), trials, state.secants, curvature
        )
        fade = 1 - _SECANT_FADE / (age + 20) - 1 / _SECANT_MEMORY
        secants = jax.tree.map(lambda old, new: fade * old + new, state.secants, measured)

        filtered = None
        if curvature.gain_error is not None:
            filtered = features + loss.counterfactual.echo(loss.past, curvature.gain_error)
        actions = self.policy(state) @ (features if filtered is None else filtered)
        row = state.steps % self._interval
        rows = jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, row, 0),
            state.block[:3],
            (features, filtered, actions),
        )
        block = Block(*rows, gradients=jnp.where(row == 0, 0, state.block.gradients) + gradients)
        pulled, due = state.pulled | pulls, row == self._interval - 1

        def refit() -> tuple[tuple[Leader, ...], Scalar]:
            leaders = self._refit(state.leaders, block, secants, age, pulled)
            return leaders, secants.safe_stiffness * leaders[0].policy.any()

        leaders, stiffness = when(due, refit, (state.leaders, state.stiffness))
        # A leader that went far too far leaves secants that would drown those of the next.
        overshoot = jnp.maximum(ratio(stiffness, _MISJUDGED * state.stiffness), 1)
        secants = jax.tree.map(lambda total: total / overshoot**2, secants)
        strayed = (trials @ curvature.dynamics.T - held) / overshoot
        lasting, recent = (leader.braced(outcome.upcoming) for leader in leaders)
        return NewtonState(
            state.steps + 1, block, (lasting, recent), stiffness, secants, strayed, pulled
        )

    def _refit(
        self,
        leaders: tuple[Leader, ...],
        block: Block,
        secants: Secants,
        age: Scalar,
        pulled: Array,
    ) -> tuple[Leader, ...]:
        def refit(leader: Leader, memory: float) -> Leader:
            kept = (1 - 1 / memory) ** self._interval
            prior = self._prior(jnp.minimum(age, memory), secants.unexplained, pulled)
            return leader.refit(block, kept, self.curvature.inverse, secants, prior)

        return tuple(map(refit, leaders, (float("inf"), _RECENT)))

    def _prior(self, steps: Scalar, unexplained: Scalar, pulled: Array) -> Float[Array, " d"]:
        """The ridge, in steps of data. It grows with the noise, and with the lag up to a point."""
        ranks = jnp.asarray(self.ranks, steps.dtype)
        # If the cost is least at the origin, an offset can only fit the disturbance's mean, which
        # takes long to show.
        on_offset = jnp.where(pulled, 1, _OFFSET_PATIENCE**2 / steps)
        return jnp.where(ranks > 0, unexplained * jnp.minimum(ranks, 10) ** 3 / 8, on_offset)


@settled
@compiled
def newton_learner(design: Design, history: History) -> Learner:
    """The default learner for a closed loop."""
    return NewtonLearner(loop_curvature(design), tuple(history.ranks.tolist()))
