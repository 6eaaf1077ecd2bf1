"""Linear designs about an equilibrium of any plant."""

import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import PyTree

from jaxctrl.base.checks import as_array, with_shape
from jaxctrl.base.errors import InputError
from jaxctrl.controllers.quadratic import is_quadratic
from jaxctrl.core.controller import Controller, Feedback, check_controller
from jaxctrl.core.cost import AdversarialCost, Cost, CostView, Scalar, as_any_cost
from jaxctrl.core.system import Action, Observation, Observes, State, System, Time
from jaxctrl.identification.model import IdentifiedModel
from jaxctrl.models.equilibrium import equilibrium
from jaxctrl.models.linearization import linearize


class Shifted(Controller):
    """Runs a controller in deviations from an observation and an action. `around` builds it."""

    controller: Controller
    observation: Observation
    action: Action

    def __init__(self, controller: Controller, observation: Any, action: Any):
        check_controller(controller, "state", "output", "late output")
        p, m = controller.dims or ("p", "m")
        self.controller = controller
        self.observation = as_array(observation, "observation", (p,))
        self.action = as_array(action, "action", (m,))

    @property
    def accepts(self) -> tuple[Observes, ...]:
        return self.controller.accepts

    @property
    def dims(self) -> tuple[int, int]:
        return self.observation.shape[-1], self.action.shape[-1]

    @property
    def steps(self) -> int | None:
        return self.controller.steps

    @property
    def is_linear(self) -> bool:
        return self.controller.is_linear

    @property
    def branches(self) -> bool:
        return self.controller.branches

    @property
    def trainable(self) -> PyTree:
        return self.controller.trainable

    def init(self) -> PyTree:
        return self.controller.init()

    def act(self, state: Any, observation: Any, t: Time) -> tuple[Action, PyTree]:
        u, state = self.controller.act(state, self._deviation(observation), t)
        return self.action + with_shape(u, "The controller's action", self.action.shape), state

    def update(self, state: Any, feedback: Feedback) -> PyTree:
        cost = feedback.cost
        shifted = Feedback(
            feedback.t,
            self._deviation(feedback.observation),
            feedback.action - self.action,
            self._deviation(feedback.next_observation),
            None if cost is None else _ShiftedCost(cost, self.observation, self.action),
            feedback.revealed,
        )
        return self.controller.update(state, shifted)

    def _deviation(self, observation: Any) -> Any:
        return None if observation is None else observation - self.observation


class _ShiftedCost(CostView):
    """A cost, as a function of deviations from a point."""

    x: State
    u: Action

    def __call__(self, x: State, u: Action, t: Time) -> Scalar:
        return self.cost(self.x + x, self.u + u, t)

    def at_end(self, x: State, t: Time) -> Scalar:
        return self.cost.at_end(self.x + x, t)

    @property
    def has_target(self) -> bool:
        return True

    def stand_in(self, n: int, m: int) -> Cost | None:
        stand_in = self.cost.stand_in(n, m)
        return None if stand_in is None else _ShiftedCost(stand_in, self.x, self.u)


def around(
    system: System | IdentifiedModel,
    design: Callable[..., Controller],
    cost: Any,
    x: Any = None,
    u: Any = None,
    **options: Any,
) -> Shifted:
    """A linear design that holds an equilibrium, as a controller of the plant itself.

    >>> leaky, cost = jc.LinearSystem(0.5, 1), jc.QuadraticCost(1, 1)
    >>> jc.around(leaky, jc.lqr, cost, x=4).action.tolist()
    [2.0]

    Args:
        system: any plant. One that varies in time is taken at its first step. For the result of
            `identify`, the point is its offsets, and a design that takes `noise` gets the model's.
        design: `lqr`, `lqg`, `hinf`, `GPC` or the like. It is called as
            `design(model, cost, **options)`, with the plant's linearisation and the cost, both in
            deviations from the point.
        cost: in the plant's own coordinates. If it is quadratic, the design leaves the holding
            action free of charge, and takes the point for the reference if there is none.
        x: the state, by default zero.
        u: the action that holds it. By default it is solved for.

    Raises:
        InputError: the plant does not rest there. Under a transformation the actions are NaN.
    """
    if not callable(design):
        raise InputError(f"design must be a function such as jaxctrl.lqr, but is {design!r}.")
    if isinstance(system, IdentifiedModel):
        _check_on_outputs(cost, x, u)
        model, u = system.system, as_array(system.input_offset, "input_offset")
        x = y = as_array(system.output_offset, "output_offset")
        if "noise" in inspect.signature(design).parameters and options.get("L") is None:
            options.setdefault("noise", system.noise)
    else:
        x, u, y = equilibrium(system, x, u)
        model = linearize(system, x, u)
    return Shifted(design(model, _in_deviations(cost, x, u, y), **options), y, u)


def _check_on_outputs(cost: Any, x: Any, u: Any) -> None:
    """An identified model's state has a basis of its own, in which no user can speak."""
    if x is not None or u is not None:
        raise InputError(
            "An identified model is taken at its offsets, so leave out x and u. For a set point, "
            "give the cost a reference."
        )
    if cost is not None and not getattr(cost, "on_outputs", False):
        raise InputError(
            "An identified model's state is not the plant's, so cost must be an OutputCost."
        )


def _in_deviations(cost: Any, x: State, u: Action, y: Observation) -> Cost | None:
    if cost is None or isinstance(cost, AdversarialCost):
        return None  # each step will reveal its own
    cost = as_any_cost(cost)
    seen = y if cost.on_outputs else x
    if not is_quadratic(cost):
        return _ShiftedCost(cost, seen, u)
    # A price on holding would move the loop's rest away, to where the linear model is wrong.
    return _ShiftedCost(cost, seen, jnp.zeros_like(u)) if cost.has_target else cost
