"""Drive a controller one step at a time, against a plant outside JAX."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxctrl.base.checks import as_array, as_count
from jaxctrl.base.errors import DivergenceError, InputError
from jaxctrl.base.tracing import cast, compiled, float_dtype
from jaxctrl.core.controller import Controller, Feedback, check_controller
from jaxctrl.core.cost import Cost, as_any_cost
from jaxctrl.core.system import Action, Observation, Time


class Driver:
    """A controller and its state, for a rig or a simulator: apply `action`, then call `step`.

    A call that raises leaves the driver as it was.

    Args:
        controller: any controller.
        observation: the first state or output; None if the plant's outputs are late.
        controller_state: what the controller learned earlier, in a rollout or another driver.
        t: the index of the first step.

    Attributes:
        action: the action to apply now, as a NumPy array.
        controller_state: the controller's state after the last completed step.
        t: the index of the step that `action` is for.
    """

    action: Float[np.ndarray, " m"]
    controller_state: PyTree
    t: int

    def __init__(
        self,
        controller: Controller,
        observation: Any = None,
        *,
        controller_state: PyTree = None,
        t: int = 0,
    ):
        self._late = observation is None
        check_controller(controller, *(("late output",) if self._late else ("state", "output")))
        self._controller = controller
        self._observation_dim = controller.dims[0] if controller.dims else "p"
        seen = None if self._late else self._read(observation)
        self._dtype = float_dtype((controller, seen))
        state = controller.init() if controller_state is None else controller_state
        t = as_count(t, "t")
        self._commit(t, seen, *_act(controller, state, seen, np.int32(t), self._dtype))

    def step(self, observation: Any, *, applied: Any = None, cost: Any = None) -> np.ndarray:
        """Report what followed `action`, and return the next action.

        Args:
            observation: the new state or output; or the late output of the step just taken.
            applied: the action that the plant really took, if it was not `action`.
            cost: the cost of the step just taken, if it has only now been revealed. A `Cost`
                with new arrays is not compiled again; a new Python function is.
        """
        limit = self._controller.steps
        if limit is not None and self.t >= limit:
            raise InputError(f"The controller covers only {limit} steps, and has taken them.")
        observation = self._read(observation)
        action = self.action if applied is None else as_array(applied, "applied", self.action.shape)
        seen, next_seen = (observation, None) if self._seen is None else (self._seen, observation)
        step = seen, action, next_seen, None if cost is None else as_any_cost(cost)
        result = _update_and_act(self._controller, self._acted, step, np.int32(self.t), self._dtype)
        self._commit(self.t + 1, next_seen, *result)
        return self.action

    def _read(self, observation: Any) -> Observation:
        return as_array(observation, "observation", (self._observation_dim,))

    def _commit(self, t: int, seen: Array | None, state: PyTree, u: Action, acted: PyTree) -> None:
        action = np.array(u)
        if not np.isfinite(action).all():
            raise DivergenceError(
                f"The controller's action at step {t} is not finite. If you chose a step size, "
                "lower it or use GPC's default optimiser."
            )
        self.t, self.action, self.controller_state = t, action, state
        self._seen, self._acted = seen, acted


@compiled
def _act(
    controller: Controller, state: PyTree, seen: Observation | None, t: Any, dtype: jnp.dtype
) -> tuple[PyTree, Action, PyTree]:
    controller, state, seen = cast((controller, state, seen), dtype)
    return state, *controller.act(state, seen, t)


@compiled
def _update_and_act(
    controller: Controller,
    acted: PyTree,
    step: tuple[Observation, Any, Observation | None, Cost | None],
    t: Time | Any,
    dtype: jnp.dtype,
) -> tuple[PyTree, Action, PyTree]:
    controller, (seen, action, next_seen, cost) = cast((controller, step), dtype)
    feedback = Feedback(t, seen, action, next_seen, cost, revealed=cost is not None)
    return _act(controller, controller.update(acted, feedback), next_seen, t + 1, dtype)
