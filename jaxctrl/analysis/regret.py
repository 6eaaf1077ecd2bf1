"""Regret curves."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.analysis.hindsight import best_disturbance_action
from jaxctrl.base.errors import InputError, checked
from jaxctrl.base.tracing import compiled
from jaxctrl.core.controller import Controller
from jaxctrl.core.cost import AdversarialCost
from jaxctrl.core.disturbance import Recorded
from jaxctrl.core.rollout import Run, rollout
from jaxctrl.core.system import System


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
    adversarial = isinstance(cost, AdversarialCost)
    needed = ["states", "costs", "disturbances", *["cost_parameters"] * adversarial]
    needed += ["actions", "observations"] * (system.observes != "state")
    if missing := [name for name in needed if getattr(run, name) is None]:
        raise InputError(f"regret needs a run that recorded {missing}.")
    continued = InputError("regret needs a run from step 0, but this one continued another.")
    paid = checked(run.costs, run.final.t == len(run.costs), continued)
    cost = cost.replay(run.cost_parameters) if adversarial else cost
    w, x0 = run.disturbances, run.states[0]
    known = {"x0": x0}
    if run.observations is not None and run.actions is not None:
        known["sensor_errors"] = sensor_errors(system, run)
    comparator = against if isinstance(against, Controller) else against(system, cost, w, **known)
    other = rollout(system, comparator, cost, Recorded(w, known.get("sensor_errors")), x0=x0)
    return jnp.cumsum((paid - other.costs).at[-1].add(run.terminal_cost - other.terminal_cost))


@compiled
def sensor_errors(system: System, run: Run) -> Float[Array, "T p"]:
    """The noise on a run's observations, to within their rounding."""
    actions = run.actions if system.observes == "late output" else None
    time = jnp.arange(len(run.actions), dtype=jnp.int32)
    return run.observations - jax.vmap(system.observe)(run.states[:-1], actions, time)
