"""Regret curves."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.analysis.hindsight import best_disturbance_action
from jaxctrl.base.errors import InputError, checked
from jaxctrl.base.tracing import compiled
from jaxctrl.core.controller import Controller
from jaxctrl.core.cost import AdversarialCost, Scalar
from jaxctrl.core.disturbance import Recorded
from jaxctrl.core.rollout import Run, rollout
from jaxctrl.core.system import State, System, Time, as_system


def regret(
    system: System,
    run: Run,
    cost: Any,
    against: Controller | Callable[..., Controller] = best_disturbance_action,
) -> Float[Array, " T"]:
    """How much more a run had cost than a comparator, after each step.

    The comparator meets the run's own first state, disturbances, sensor noise and costs, so an
    adversary does not get to react to it. The last entry includes the terminal costs. Regret can
    be negative.

    Args:
        system: the plant of the run.
        run: a rollout from step 0, with the default record. If it sensed the state with noise,
            it must record "observations" too, or the comparator senses it exactly.
        cost: the cost of the run.
        against: a controller, or `best_disturbance_action` or `best_linear` to find one.
    """
    if not isinstance(run, Run) or run.ok.ndim:
        raise InputError("run must be the result of one rollout. For a batch, use jax.vmap.")
    if not (isinstance(against, Controller) or callable(against)):
        raise InputError("against must be a controller, or a function such as best_linear.")
    adversarial = isinstance(cost, AdversarialCost)
    needed = ["states", "costs", "disturbances", *["cost_parameters"] * adversarial]
    needed += ["actions", "observations"] * (as_system(system).observes != "state")
    if missing := [name for name in needed if getattr(run, name) is None]:
        raise InputError(f"regret needs a run that recorded {missing}.")
    continued = InputError("regret needs a run from step 0, but this one continued another.")
    x0, is_whole = _start(run.states, run.final.t)
    paid = checked(run.costs, is_whole, continued)
    cost = cost.replay(run.cost_parameters) if adversarial else cost
    w = met = run.disturbances
    known = {"x0": x0}
    if run.observations is not None and run.actions is not None:
        known["sensor_errors"] = sensor_errors(system, run)
        met = Recorded(w, known["sensor_errors"])
    comparator = against if isinstance(against, Controller) else against(system, cost, w, **known)
    other = rollout(system, comparator, cost, met, x0=x0, record="costs")
    return _running_excess(paid, run.terminal_cost, other.costs, other.terminal_cost)


@jax.jit
def _start(states: Float[Array, "T+1 n"], end: Time) -> tuple[State, Bool[Array, ""]]:
    return states[0], end == len(states) - 1


@jax.jit
def _running_excess(paid: Array, end: Scalar, other: Array, other_end: Scalar) -> Array:
    return jnp.cumsum((paid - other).at[-1:].add(end - other_end))


@compiled
def sensor_errors(system: System, run: Run) -> Float[Array, "T p"]:
    """The noise on a run's observations, to within their rounding."""
    actions = run.actions if system.observes == "late output" else None
    time = jnp.arange(len(run.actions), dtype=jnp.int32)
    return run.observations - jax.vmap(system.observe)(run.states[:-1], actions, time)
