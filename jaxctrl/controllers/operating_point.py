"""Linear designs about an equilibrium of any plant."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxctrl.base.checks import Names, as_array, with_shape
from jaxctrl.base.errors import InputError, PrecisionError, checked
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.controllers.quadratic import is_quadratic
from jaxctrl.core.controller import Controller, Feedback, check_controller
from jaxctrl.core.cost import AdversarialCost, Cost, CostView, Scalar, as_any_cost
from jaxctrl.core.system import Action, Observation, Observes, State, System, Time
from jaxctrl.identification.model import IdentifiedModel
from jaxctrl.linalg.accuracy import ENABLE_FLOAT64
from jaxctrl.models.equilibrium import equilibrium
from jaxctrl.models.linear_system import LinearSystem
from jaxctrl.models.linearization import linearize
from jaxctrl.models.noise import GaussianNoise

_COARSEST = 0.05  # the most that a reading may be rounded by, as a share of its spread


class Shifted(Controller):
    """Runs a controller in deviations from an observation and an action. `around` builds it."""

    controller: Controller
    observation: Observation
    action: Action
    _names: tuple[Names, Names] = eqx.field(static=True)

    def __init__(
        self,
        controller: Controller,
        observation: Any,
        action: Any,
        *,
        names: tuple[Names, Names] = (None, None),
    ):
        check_controller(controller, "state", "output", "late output")
        p, m = controller.dims or ("p", "m")
        self.controller, self._names = controller, names
        self.observation = as_array(observation, "observation", (p,))
        self.action = as_array(action, "action", (m,))

    @property
    def accepts(self) -> tuple[Observes, ...]:
        return self.controller.accepts

    @property
    def dims(self) -> tuple[int, int]:
        return self.observation.shape[-1], self.action.shape[-1]

    @property
    def names(self) -> tuple[Names, Names]:
        return self._names

    @property
    def steps(self) -> int | None:
        return self.controller.steps

    @property
    def is_linear(self) -> bool:
        return self.controller.is_linear

    @property
    def in_turn(self) -> bool:
        return self.controller.in_turn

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
            deviations from the point. For one that needs no model, such as a `PID`, use `Shifted`.
        cost: in the plant's own coordinates. If it is quadratic, the design leaves the holding
            action free of charge, and takes the point for the reference if there is none.
        x: the state, by default zero.
        u: the action that holds it. By default it is solved for.

    Raises:
        InputError: the plant does not rest there. Under a transformation the actions are NaN.
        PrecisionError: an identified output's offset would drown its readings in this dtype.
    """
    if not callable(design):
        raise InputError(f"design must be a function such as jaxctrl.lqr, but is {design!r}.")
    names = None, None
    if isinstance(system, IdentifiedModel):
        _check_on_outputs(cost, x, u)
        model, u = system.system, as_array(system.input_offset, "input_offset")
        x = y = _output_offset(system)
        names = system.output_names, system.input_names
        if _lacks_noise(design, options):
            options["noise"] = system.noise
    else:
        x, u, y = equilibrium(system, x, u)
        model = linearize(system, x, u)
    return Shifted(design(model, _in_deviations(cost, x, u, y), **options), y, u, names=names)


def _lacks_noise(design: Callable[..., Controller], options: dict[str, Any]) -> bool:
    """Whether it takes noise, and has been given neither that nor a filter's gain."""
    given = {name: each.default for name, each in inspect.signature(design).parameters.items()}
    own = [(given | options).get(name) for name in ("noise", "L")]
    return "noise" in given and all(x is None or x is inspect.Parameter.empty for x in own)


@settled
def _output_offset(model: IdentifiedModel) -> Observation:
    offset = as_array(model.output_offset, "output_offset")
    error = PrecisionError(
        f"An output varies too little beside its offset for {model.system.A.dtype} to resolve its "
        "readings. Subtract a round number from the record, the readings and the reference. "
        f"{ENABLE_FLOAT64}"
    )
    return checked(offset, _is_resolved(model.system, model.noise, offset), error)


@compiled
def _is_resolved(system: LinearSystem, noise: GaussianNoise, offset: Observation) -> Array:
    """Whether a reading's rounding is small beside the spread that the record's states gave it."""
    C, dtype = system.C, system.C.dtype
    _, sensor, _, states = noise.moments(system.state_dim, system.observation_dim, dtype)
    spread = jnp.sqrt(jnp.diag(C @ states @ C.T + sensor))
    return (jnp.finfo(dtype).eps * jnp.abs(offset) <= _COARSEST * spread) | system.D.any(axis=1)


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
