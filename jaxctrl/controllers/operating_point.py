"""Linear designs about an equilibrium of any plant."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxctrl.base.checks import as_array, with_shape
from jaxctrl.base.errors import InputError, is_violated, nan_unless
from jaxctrl.base.numerics import inverse_root
from jaxctrl.base.tracing import cast, compiled, float_dtype, settled
from jaxctrl.core.controller import Controller, Feedback, check_controller
from jaxctrl.core.cost import AdversarialCost, Cost, CostView, Scalar, as_any_cost
from jaxctrl.core.system import Action, Observation, Observes, State, System, Time
from jaxctrl.linalg.dense import pseudo_inverse
from jaxctrl.models.linearization import as_system, linearize

# The drift of an equilibrium is at most this share of the terms that cancel in it.
_BALANCE = 1e-4
_NEWTON_STEPS = 12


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
    system: System,
    design: Callable[..., Controller],
    cost: Any,
    x: Any = None,
    u: Any = None,
    **options: Any,
) -> Shifted:
    """A linear design for an equilibrium, as a controller of the plant itself.

        controller = around(plant, GPC, cost, x=[0.5, 0])

    Args:
        system: any plant. One that varies in time is taken at its first step.
        design: `lqr`, `lqg`, `GPC` or the like. It is called as `design(model, cost, **options)`,
            with the plant's linearisation and the cost, both in deviations from the point.
        cost: in the plant's own coordinates, as in the rollout.
        x: the state, by default zero.
        u: the action that holds it. By default it is solved for.

    Raises:
        InputError: the plant does not rest there. Under a transformation the actions are NaN.
    """
    n, m = as_system(system).state_dim, system.action_dim
    x = as_array(jnp.zeros(n, float_dtype(system)) if x is None else x, "x", (n,))
    x, u, y, drift, rests = _rest(system, x, None if u is None else as_array(u, "u", (m,)))
    if is_violated(rests):
        raise InputError(
            f"x is not an equilibrium: under u = {u} it moves by {drift} in a step. Choose one "
            "that the actuators can hold, or follow a trajectory with ilqr or MPC."
        )
    x, u, y = nan_unless(rests, (x, u, y))
    if cost is None or isinstance(cost, AdversarialCost):
        cost = None  # each step will reveal its own
    else:
        cost = as_any_cost(cost)
        cost = _ShiftedCost(cost, y if cost.on_outputs else x, u)
    return Shifted(design(linearize(system, x, u), cost, **options), y, u)


@settled
@compiled
def _rest(system: System, x: State, u: Action | None) -> tuple[Array, ...]:
    """The point, its applied action and observation, its drift, and whether that is negligible."""
    system, x, u = cast((system, x, u), float_dtype((system, x, u)))
    t = jnp.int32(0)

    def drift(x: State, u: Action) -> State:
        return system.step(x, u, jnp.zeros_like(x), t) - x

    def improve(_: int, u: Action) -> Action:
        B = jax.jacfwd(drift, 1)(x, u)
        unit = inverse_root(jnp.sum(B**2, axis=0))
        return u - unit * (pseudo_inverse(B * unit[None]) @ drift(x, u))

    if u is None:
        u = jax.lax.fori_loop(0, _NEWTON_STEPS, improve, jnp.zeros(system.action_dim, x.dtype))
    u = system.actuate(jnp.asarray(u))
    by_state, by_action = jax.jacfwd(drift, (0, 1))(x, u)
    terms = jnp.abs(by_state) @ jnp.abs(x) + jnp.abs(by_action) @ jnp.abs(u)
    rests = jnp.abs(drift(x, u)) <= _BALANCE * terms + 4 * jnp.finfo(x.dtype).eps * jnp.abs(x)
    y = system.observe(x, u if system.observes == "late output" else None, t)
    return x, u, y, drift(x, u), rests.all()
