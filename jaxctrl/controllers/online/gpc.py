"""The gradient perturbation controller."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import InputError
from jaxctrl.base.numerics import times
from jaxctrl.controllers.disturbance_action import DisturbanceActionController
from jaxctrl.controllers.linear import StateFeedback
from jaxctrl.controllers.online.counterfactual import (
    Counterfactual,
    Past,
    cheapest,
    exact,
    truncated,
)
from jaxctrl.controllers.online.descent import OptaxLearner
from jaxctrl.controllers.online.features import History, recover_disturbance
from jaxctrl.controllers.online.learner import IdealCost, Learner
from jaxctrl.controllers.online.newton import NewtonLearner, newton_learner
from jaxctrl.controllers.online.nominal import Nominal, nominal_run
from jaxctrl.controllers.quadratic import quadratic_model
from jaxctrl.core.controller import Feedback
from jaxctrl.core.cost import AdversarialCost, Cost, as_cost
from jaxctrl.core.system import Action, State, Time
from jaxctrl.models.linear_system import LinearSystem


class GPCState(NamedTuple):
    past: Past
    learned: PyTree


class GPC(StateFeedback):
    """Online control under arbitrary disturbances and convex costs.

        u_t = -K x_t + sum_{i < memory} M[i] w_{t-1-i} + offset

    M starts at zero and learns from the gradient of the ideal cost: what step t would have cost
    had the present M been played throughout. From Agarwal, Bullins, Hazan, Kakade and Singh,
    "Online Control with Adversarial Disturbances"; `paper_gpc` is their algorithm to the letter.

    Args:
        system: the controller's model of the plant, whose state must be seen.
        cost: a convex `Cost` or function of (x, u, t). A cost that an adversary or a rig reveals
            takes its place for that step. With None, it learns from the costs that it is charged.
        memory: how many past disturbances the policy reads.
        K: a stabilising gain. By default LQR's, for the cost's weights if it is quadratic and for
            unit weights if not.
        optimizer: an optax transformation, which receives the raw gradient, or a `Learner`. The
            default is a Newton method that needs no tuning.
        offset: whether to feed the cost's reference forward and learn a constant action on top,
            which tracking needs. By default it does with the default optimiser, or if the cost
            has a reference or bounds.
        horizon: start the ideal cost's state from zero this many steps ago; the paper takes
            `memory + 1`. By default it covers the closed loop's decay, however slow.

    Raises:
        StabilityError: the plant cannot be stabilised, or K does not stabilise it. Under a
            transformation its actions are NaN instead.
    """

    system: LinearSystem
    cost: Cost | None
    counterfactual: Counterfactual
    learner: Learner
    nominal: Nominal | None

    def __init__(
        self,
        system: LinearSystem,
        cost: Any = None,
        *,
        memory: int = 10,
        K: Any = None,
        optimizer: optax.GradientTransformation | Learner | None = None,
        offset: bool | None = None,
        horizon: int | None = None,
    ):
        self.system, self.cost = system, known_cost(cost)
        model = quadratic_model(system, self.cost, K)
        self.K = model.K
        if system.observes != "state":
            raise InputError(
                "GPC needs the state, but system has outputs. Build it without C or D."
            )
        if offset is None:
            offset = optimizer is None or (self.cost is not None and self.cost.has_target)
        history = History(system.state_dim, as_count(memory, "memory", least=1), bool(offset))
        self.nominal = nominal_run(system, self.cost) if offset and self.cost is not None else None

        if horizon is not None:
            horizon = as_count(horizon, "horizon", least=1)
            self.counterfactual = truncated(system, self.K, history, horizon, expires=True)
        elif optimizer is None:
            self.counterfactual = exact(system, self.K, history)
        else:
            self.counterfactual = cheapest(system, model, history)

        if optimizer is None:
            self.learner = newton_learner(system, self.cost, model, history, K_is_lqr=K is None)
        elif isinstance(optimizer, Learner):
            self.learner = optimizer
        elif isinstance(optimizer, optax.GradientTransformation):
            self.learner = OptaxLearner(optimizer)
        else:
            raise InputError(
                f"optimizer must be like optax.sgd(1e-3), but is a {type(optimizer).__name__}."
            )

    @property
    def steps(self) -> int | None:
        return None if self.cost is None else self.cost.steps

    def init(self) -> GPCState:
        shape = self.system.action_dim, self.counterfactual.history.size
        return GPCState(
            self.counterfactual.init(), self.learner.init(jnp.zeros(shape, self.K.dtype))
        )

    def act(self, state: GPCState, observation: State, t: Time) -> tuple[Action, GPCState]:
        learned = self.learner.policy(state.learned) @ state.past.features
        if self.nominal is None:
            return learned - times(self.K, observation), state
        x, u = self.nominal.at(t)
        return u + learned - times(self.K, observation - x), state

    def update(self, state: GPCState, feedback: Feedback) -> GPCState:
        cost = feedback.cost if feedback.revealed or self.cost is None else self.cost
        if cost is None:
            raise InputError("This GPC was built without a cost, so each step must reveal one.")
        # A learner that is blind to scale would take rounding error for a signal.
        w = recover_disturbance(self.system, feedback, isinstance(self.learner, NewtonLearner))
        nominal = None if self.nominal is None else self.nominal.at(feedback.t)
        opened = self.counterfactual.opened(state.past)
        loss = IdealCost(self.counterfactual, opened, cost, feedback.t, nominal)
        past = self.counterfactual.advance(loss.past, w)
        return GPCState(past, self.learner.update(state.learned, loss, past.features))

    def frozen(self, state: GPCState) -> DisturbanceActionController:
        """The policy that it plays in `state`, as a controller that no longer learns."""
        M, offset = self.counterfactual.history.blocks(self.learner.policy(state.learned))
        offset = offset if self.nominal is None else self.nominal.offsets(self.K, offset)
        return DisturbanceActionController(self.system, self.K, M, offset)


def known_cost(cost: Any) -> Cost | None:
    """The cost, unless it is only revealed as the run goes."""
    return None if cost is None or isinstance(cost, AdversarialCost) else as_cost(cost)
