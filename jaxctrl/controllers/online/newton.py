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

from jaxctrl.base.batching import revised
from jaxctrl.base.kernels import put
from jaxctrl.base.numerics import ratio, times
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.controllers.online.curvature import Curvature, loop_curvature
from jaxctrl.controllers.online.design import Design
from jaxctrl.controllers.online.features import History, Policy
from jaxctrl.controllers.online.leaders import MEMORIES, Block, Leaders
from jaxctrl.controllers.online.learner import IdealCost, Learner, Outcome
from jaxctrl.controllers.online.secants import Secants, survey
from jaxctrl.core.cost import Scalar
from jaxctrl.core.system import State

# The leaders take in d / 8 steps at a time, so a fit costs at most a multiple of d^2 a step.
_FEATURES_PER_STEP = 8
# The share of new data that calls for a fit: less if the cost's quadratic model is only local.
_STALE, _STALE_IF_LOCAL = 0.1, 0.02
# The secants of step s count (s / t)^this at step t, and also fade over so many steps.
_SECANT_FADE, _SECANT_MEMORY = 1, 1000
# The steps after which an offset that the cost does not ask for is half trusted.
_OFFSET_PATIENCE = 700
# A stiffness that rises by more than this factor at one fit had been misjudged.
_MISJUDGED = 4


class NewtonState(NamedTuple):
    steps: Int[Array, ""]
    policy: Policy
    block: Block
    leaders: Leaders
    stiffness: Scalar  # what the leaders assumed; zero until there is one
    secants: Secants
    strayed: tuple[State, ...]  # how far each leader's actions so far would have moved the state
    pulled: Bool[Array, ""]  # whether the cost has ever sloped at the origin


class NewtonLearner(Learner):
    """Needs no step size, and is unchanged by the units of the disturbance and the cost."""

    curvature: Curvature
    ranks: tuple[int, ...] = eqx.field(static=True)

    @property
    def is_scale_free(self) -> bool:
        return True

    @property
    def in_turn(self) -> bool:
        return True

    @property
    def _interval(self) -> int:
        return -(-len(self.ranks) // _FEATURES_PER_STEP)

    def init(self, policy: Policy) -> NewtonState:
        features = jnp.zeros((self._interval, policy.shape[1]), policy.dtype)
        filtered = None if self.curvature.gain_error is None else features
        return NewtonState(
            steps=jnp.int32(0),
            policy=policy,
            block=Block(features, filtered, (policy,) * 3),
            leaders=Leaders.at_rest(policy),
            stiffness=policy[0, 0],
            secants=Secants.zeros(policy.dtype),
            strayed=(jnp.zeros(self.curvature.E.shape[-1], policy.dtype),) * 2,
            pulled=jnp.bool_(False),
        )

    def policy(self, state: NewtonState) -> Policy:
        return state.policy

    def update(self, state: NewtonState, loss: IdealCost, outcome: Outcome) -> NewtonState:
        curvature, age = self.curvature.at(loss.t), (state.steps + 1).astype(state.policy.dtype)
        trials, held = zip(*(self._trial(state, loss, k) for k in range(2)), strict=True)
        gradients, measured, pulls = survey(
            loss, outcome.recovered.w, state.policy, trials, state.secants, curvature
        )
        fade = 1 - _SECANT_FADE / (age + 20) - 1 / _SECANT_MEMORY
        secants = jax.tree.map(lambda old, new: fade * old + new, state.secants, measured)
        pulled, row = state.pulled | pulls, state.steps % self._interval

        def refit(old: tuple[Block, Leaders, Scalar]) -> tuple[Block, Leaders, Scalar]:
            block, leaders, _ = old
            priors = self._priors(age, secants.unexplained, pulled)
            stale = _STALE_IF_LOCAL if loss.cost.quadratic_weights() is None else _STALE
            leaders = leaders.extended(block).refitted(curvature.inverse, secants, priors, stale)
            emptied = block._replace(sums=tuple(map(jnp.zeros_like, block.sums)))
            return emptied, leaders, secants.safe_stiffness * leaders.policies[0].any()

        old = _written(state, row, loss, gradients, curvature), state.leaders, state.stiffness
        block, leaders, stiffness = revised(row == self._interval - 1, refit, old)
        # A leader that went far too far leaves secants that would drown those of the next.
        overshoot = jnp.maximum(ratio(stiffness, _MISJUDGED * state.stiffness), 1)
        secants = jax.tree.map(lambda total: total / overshoot**2, secants)
        strayed = tuple(
            (curvature.dynamics @ trial - steady) / overshoot
            for trial, steady in zip(trials, held, strict=True)
        )
        leaders = leaders.braced(outcome.upcoming)
        lasting, recent = leaders.policies
        policy = secants.trust * (lasting + secants.blend * (recent - lasting))
        return NewtonState(
            state.steps + 1, policy, block, leaders, stiffness, secants, strayed, pulled
        )

    def _trial(self, state: NewtonState, loss: IdealCost, k: int) -> tuple[Array, State]:
        """How far leader k's own actions would have moved the point, and its offset the state."""
        policy, form = state.leaders.policies[k], loss.counterfactual
        # As in the ideal cost, an offset that the cost asks for is judged by its steady state.
        held = state.pulled * times(form.steady, policy[:, -1] * (0 in self.ranks))
        strayed = state.strayed[k] + held
        return jnp.concatenate(
            [strayed, policy @ loss.past.features - times(form.K, strayed)]
        ), held

    def _priors(self, age: Scalar, unexplained: Scalar, pulled: Array) -> Float[Array, "2 d"]:
        """The ridges, in steps of data. They grow with the noise and, at first, the lag."""
        ranks = jnp.asarray([self.ranks], age.dtype)
        steps = jnp.minimum(age, jnp.asarray(MEMORIES, age.dtype))[:, None]
        # If the cost is least at the origin, an offset can only fit the disturbance's mean, which
        # takes long to show.
        on_offset = jnp.where(pulled, 1, _OFFSET_PATIENCE**2 / steps)
        return jnp.where(ranks > 0, unexplained * jnp.minimum(ranks, 10) ** 3 / 8, on_offset)


def _written(
    state: NewtonState, row: Array, loss: IdealCost, gradients: tuple, curvature: Curvature
) -> Block:
    """The block with this step in it."""
    features = passed = loss.past.features
    if curvature.gain_error is not None:
        passed = features + loss.counterfactual.echo(loss.past, curvature.gain_error)
    block, terms = state.block, (jnp.outer(state.policy @ passed, passed), *gradients)
    filtered = None if block.filtered is None else put(block.filtered, passed, row)
    sums = tuple(map(jnp.add, block.sums, terms))
    return Block(put(block.features, features, row), filtered, sums)


@settled
@compiled
def newton_learner(design: Design, history: History) -> Learner:
    """The default learner for a closed loop."""
    return NewtonLearner(loop_curvature(design), tuple(history.ranks.tolist()))
