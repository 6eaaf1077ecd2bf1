"""The one online controller, which GPC and GRC assemble from parts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import InputError
from jaxctrl.base.numerics import times
from jaxctrl.base.schedules import at_step, covered_steps, shortest
from jaxctrl.controllers.disturbance_action import DisturbanceActionController
from jaxctrl.controllers.online.counterfactual import (
    Counterfactual,
    Past,
    cheapest,
    exact,
    truncated,
)
from jaxctrl.controllers.online.descent import OptaxLearner
from jaxctrl.controllers.online.design import Design
from jaxctrl.controllers.online.features import Features, History, Recall
from jaxctrl.controllers.online.guard import guarded
from jaxctrl.controllers.online.learner import IdealCost, Learner, Outcome
from jaxctrl.controllers.online.newton import newton_learner
from jaxctrl.controllers.online.nominal import Nominal, nominal_run
from jaxctrl.controllers.online.observer import Observer
from jaxctrl.core.controller import Controller, Feedback
from jaxctrl.core.cost import Cost
from jaxctrl.core.system import Action, Observes, State, Time
from jaxctrl.models.linear_system import LinearSystem

Optimizer = optax.GradientTransformation | Learner | None

# A run that carries so many numbers fills a CPU's vectors alone, and alone it stays in the cache.
_LONG_TRACE = 2**7


class OnlineState(NamedTuple):
    predicted: State | None
    recall: Recall
    past: Past
    learned: PyTree


class OnlineController(Controller):
    """`u = -K x + policy @ features`, where a learner chooses the policy.

    The observer supplies x and the disturbances, the history turns those into features, and the
    counterfactual says where any other policy would have led.
    """

    cost: Cost | None
    observer: Observer
    counterfactual: Counterfactual
    learner: Learner
    nominal: Nominal | None

    def __init__(
        self,
        design: Design,
        memory: int,
        features: Any,
        optimizer: Optimizer,
        offset: bool | None,
        horizon: int | None = None,
    ):
        self.cost, self.observer = design.cost, design.observer
        system, model = self.system, design.model
        if offset is None:
            offset = optimizer is None or (self.cost is not None and self.cost.has_target)
        history = History(system.observation_dim, memory, offset, features)
        self.nominal = nominal_run(system, design.state_cost) if offset else None

        if horizon is not None:
            horizon = as_count(horizon, "horizon", least=1)
            self.counterfactual = truncated(system, model.K, history, horizon, expires=True)
        elif optimizer is None:
            self.counterfactual = exact(system, model.K, history)
        else:
            self.counterfactual = cheapest(system, model, history)

        if optimizer is None:
            self.learner = guarded(newton_learner(design, history), design, history)
        elif isinstance(optimizer, Learner):
            self.learner = optimizer
        elif isinstance(optimizer, optax.GradientTransformation):
            self.learner = OptaxLearner(optimizer)
        else:
            raise InputError(
                f"optimizer must be like optax.sgd(1e-3), but is a {type(optimizer).__name__}."
            )

    @property
    def system(self) -> LinearSystem:
        """Its model of the plant."""
        return self.observer.system

    @property
    def K(self) -> Float[Array, "*T m n"]:
        """The stabilising gain."""
        return self.counterfactual.K

    @property
    def history(self) -> History:
        """The layout of the features that the policy reads."""
        return self.counterfactual.history

    @property
    def accepts(self) -> tuple[Observes, ...]:
        return self.observer.accepts

    @property
    def dims(self) -> tuple[int, int]:
        return self.system.observation_dim, self.system.action_dim

    @property
    def steps(self) -> int | None:
        limits = self.system.steps, covered_steps((self.K, 2)), self.history.steps
        return shortest([*limits, None if self.cost is None else self.cost.steps])

    @property
    def in_turn(self) -> bool:
        if isinstance(self.learner, OptaxLearner):  # whose step calls no library, and so is quick
            return jax.eval_shape(self.counterfactual.init).trace.size >= _LONG_TRACE
        return self.learner.in_turn

    def init(self) -> OnlineState:
        policy = jnp.zeros((self.system.action_dim, self.history.size), self.K.dtype)
        recall, past = self.history.init(policy.dtype), self.counterfactual.init()
        return OnlineState(self.observer.init(), recall, past, self.learner.init(policy))

    def act(self, state: OnlineState, observation: Any, t: Time) -> tuple[Action, OnlineState]:
        x = self.observer.estimate(state.predicted, observation)
        return self._command(state, x, self.history.read(state.recall, t), t), state

    def _command(self, state: OnlineState, x: State, features: Features, t: Time) -> Action:
        learned, K = self.learner.policy(state.learned) @ features, at_step(self.K, 2, t)
        if self.nominal is None:
            return learned - times(K, x)
        wanted, u = self.nominal.at(t)
        return u + learned - times(K, x - wanted)

    def update(self, state: OnlineState, feedback: Feedback) -> OnlineState:
        t, features = feedback.t, self.history.read(state.recall, feedback.t)
        recovered, predicted = self.observer.recover(
            state.predicted, feedback, denoise=self.learner.is_scale_free
        )
        counterfactual = self.counterfactual.at(t)
        loss = IdealCost(
            counterfactual,
            counterfactual.opened(state.past, features),
            self._charged(feedback),
            t,
            None if self.nominal is None else self.nominal.at(t),
            None if self.observer.L is None else self.system,
            recovered.residual,
        )
        recall = self.history.push(state.recall, recovered.signal)
        commanded = self._command(state, recovered.x, features, t)
        outcome = Outcome(recovered, commanded, feedback.action, self.history.read(recall, t + 1))
        past = counterfactual.advance(loss.past, recovered.w)
        learned = self.learner.update(state.learned, loss, outcome)
        return OnlineState(predicted, recall, past, learned)

    def _charged(self, feedback: Feedback) -> Cost:
        cost = feedback.cost if feedback.revealed or self.cost is None else self.cost
        name = type(self).__name__
        if cost is None:
            raise InputError(f"This {name} was built without a cost, so each step must reveal one.")
        if self.observer.L is not None:
            check_on_outputs(cost)
        return cost

    def frozen(self, state: OnlineState) -> DisturbanceActionController:
        """The policy that it plays in `state`, as a controller that no longer learns."""
        policy = self.learner.policy(state.learned)
        return DisturbanceActionController.from_parts(
            self.observer, self.K, self.history, policy, self.nominal
        )


def check_on_outputs(cost: Any) -> None:
    if not getattr(cost, "on_outputs", False):
        raise InputError(
            "GRC never sees the state, so it cannot learn from a cost on it. Charge the outputs "
            "with OutputCost(cost), where cost is a function of (y, u, t)."
        )
