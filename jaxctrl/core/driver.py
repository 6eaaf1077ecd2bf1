"""Drive a controller one step at a time, against a plant outside JAX."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxctrl.base.checks import Names, Shape, as_array, as_count, by_name, check_covers, read_array
from jaxctrl.base.errors import DivergenceError, InputError
from jaxctrl.base.flat import Flat, Joined, join, unjoin
from jaxctrl.base.kernels import hot_loop, on_this_thread
from jaxctrl.base.tracing import cast, compiled, float_dtype, precise
from jaxctrl.core.controller import Controller, Feedback, check_controller, command, starting_state
from jaxctrl.core.cost import as_any_cost
from jaxctrl.core.system import Action, Observation, Time

_FITS_FLOAT32 = 1e38
_JOINED = "_controller", "_turn"


class Driver:
    """A controller and its state, for a rig or a simulator: apply `action`, then call `step`.

    A call that raises leaves the driver as it was. If the controller comes from a record with named
    columns, a reading that is a dict or a pandas row is matched to them by name.

    Args:
        controller: any controller.
        observation: the first state or output; None if the plant's outputs are late.
        controller_state: what the controller learned earlier, in a rollout or another driver.
        t: the index of the first step.

    Attributes:
        action: the action to apply now, as a NumPy array.
        t: the index of the step that `action` is for.
    """

    action: Float[np.ndarray, " m"]
    t: int

    def __init__(
        self,
        controller: Controller,
        observation: Any = None,
        *,
        controller_state: PyTree = None,
        t: int = 0,
    ):
        offered = ("late output",) if observation is None else ("state", "output")
        check_controller(controller, *offered)
        self._names = controller.names
        observation = by_name(observation, "observation", self._names[0])
        size = controller.dims[0] if controller.dims else "p"
        seen = None if observation is None else as_array(observation, "observation", (size,))
        self._shape = (size,) if seen is None else seen.shape
        self._limit, t = controller.steps, as_count(t, "t")
        check_covers(t, {"controller": self._limit})
        self._dtype = float_dtype((controller, seen))
        first = _first(controller, controller_state, seen, np.int32(t), self._dtype)
        self._controller, u, turn = first
        self._commit(t, u, turn)

    @property
    def controller_state(self) -> PyTree:
        """The controller's state after the last completed step."""
        return _learned(self._turn)

    def step(self, observation: Any, *, applied: Any = None, cost: Any = None) -> np.ndarray:
        """Report what followed `action`, and return the next action.

        Args:
            observation: the new state or output; or the late output of the step just taken.
            applied: the action that the plant really took, if it was not `action`.
            cost: the cost of the step just taken, if it has only now been revealed. A `Cost`
                with new arrays is not compiled again; a new Python function is.

        Raises:
            InputError: a reading has the wrong shape or is not finite, or the controller's data
                have run out.
            DivergenceError: the next action is not finite.
        """
        if self._limit is not None and self.t >= self._limit:
            raise InputError(f"The controller covers only {self._limit} steps, and has taken them.")
        observation = _read(observation, "observation", self._names[0], self._shape)
        taken = self.action
        if applied is not None:
            taken = _read(applied, "applied", self._names[1], taken.shape)
        report = np.concatenate([observation, taken], dtype=self._dtype)
        revealed = None if cost is None else Flat.of(as_any_cost(cost))
        self._commit(self.t + 1, *_next(self._controller, self._turn, report, revealed))
        return self.action

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a layout would hold copies of Equinox's sentinels, and be broken.
        return vars(self) | {name: unjoin(getattr(self, name)) for name in _JOINED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | {name: join(state[name]) for name in _JOINED})

    def _commit(self, t: int, u: Any, turn: Joined) -> None:
        action = np.array(u)
        if not all(map(math.isfinite, action.tolist())):
            raise DivergenceError(
                f"The controller's action at step {t} is not finite. If you chose a step size, "
                "lower it or use GPC's default optimiser."
            )
        self.t, self.action, self._turn = t, action, turn


def _read(value: Any, name: str, names: Names, shape: Shape) -> Any:
    # The usual reading is let through first, as reading it in general takes a quarter of a step.
    is_plain = type(value) is np.ndarray and value.dtype.kind == "f" and value.shape == shape
    if is_plain and math.hypot(*value.tolist()) < _FITS_FLOAT32:
        return value
    return read_array(by_name(value, name, names), name, shape)


class _Turn(NamedTuple):
    """A step at which the controller has acted, and waits to hear what followed."""

    t: Time
    seen: Observation | None
    action: Action
    states: tuple[PyTree, ...]  # before acting and, if that changed it, after


def _begin(
    controller: Controller, state: PyTree, seen: Observation | None, t: Time, dtype: jnp.dtype
) -> tuple[Action, Joined]:
    u, acted = command(controller, state, seen, t, dtype, (controller.dims or (0, "m"))[1])
    turn = _Turn(t, seen, u, (state,) if acted is state else (state, acted))
    return u, join(jax.tree.map(jnp.asarray, turn))


@compiled
def _first(
    controller: Controller, state: PyTree, seen: Observation | None, t: Any, dtype: jnp.dtype
) -> tuple[Joined, Action, Joined]:
    controller, state, seen = cast((controller, state, seen), dtype)
    state = cast(starting_state(controller, state), dtype)
    return join(controller), *_begin(controller, state, seen, t, dtype)


@jax.jit
@precise
def _next(own: Joined, joined: Joined, report: Array, cost: Flat | None) -> tuple[Action, Joined]:
    def turn() -> tuple[Action, Joined]:
        controller, last = unjoin(own), unjoin(joined)
        observation, applied = jnp.split(report, [len(report) - len(last.action)])
        seen, next_seen = (observation, None) if last.seen is None else (last.seen, observation)
        charged = None if cost is None else cast(cost.tree(), report.dtype)
        feedback = Feedback(last.t, seen, applied, next_seen, charged, revealed=cost is not None)
        state = controller.update(last.states[-1], feedback)
        return _begin(controller, state, next_seen, last.t + 1, report.dtype)

    u, joined = hot_loop(turn)
    return on_this_thread(u), joined


@jax.jit
def _learned(joined: Joined) -> PyTree:
    return unjoin(joined).states[0]
