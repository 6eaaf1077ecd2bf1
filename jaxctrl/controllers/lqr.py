"""The linear-quadratic regulator."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxctrl.base.checks import as_count, check_covers
from jaxctrl.base.errors import InputError, checked
from jaxctrl.base.tracing import cast, compiled, float_dtype, settled
from jaxctrl.controllers.linear import LinearController
from jaxctrl.controllers.quadratic import (
    NO_BEST_ACTION,
    QuadraticModel,
    Schedule,
    backward_pass,
    check_design,
    is_quadratic,
    quadratic_model,
    steady_tracking,
)
from jaxctrl.core.cost import Cost, as_cost
from jaxctrl.linalg.accuracy import TOLERANCE
from jaxctrl.models.linear_system import LinearSystem, as_linear_system
from jaxctrl.models.readout import on_state


@settled
def lqr(system: LinearSystem, cost: Any, *, steps: int | None = None) -> LinearController:
    """The controller `u = -K x + offset` of least quadratic cost. A reference gives the offset.

    Without `steps` the horizon is infinite, and the terminal weight plays no part. With it, K and
    the offset have a time axis, and the plant, the weights and the reference may vary in time.

    Raises:
        InputError: the cost is not quadratic, or has no minimum.
        StabilityError: the plant cannot be stabilised. Under a transformation K is NaN instead.
        PrecisionError: rounding in this dtype could spoil the third digit of the cost to go.
    """
    cost = as_quadratic(on_state(as_linear_system(system), cost))
    if steps is not None:
        steps = as_count(steps, "steps", least=1)
        return _planned(_finite_regulator, system, cost, steps)
    check_covers(None, {"system": system.steps, "cost": cost.steps})
    model = quadratic_model(system, cost, tolerance=TOLERANCE)
    return LinearController(model.K, _offset(system, cost, model) if cost.has_target else None)


def as_quadratic(cost: Any) -> Cost:
    """Refuse any other kind of cost."""
    if not is_quadratic(cost := as_cost(cost)):
        raise InputError("This design needs a QuadraticCost. GPC takes any convex cost.")
    return cost


def finite_horizon(system: LinearSystem, cost: Cost, steps: int) -> Schedule:
    """LQR's schedule for a quadratic cost."""
    return _planned(_schedule, system, cost, steps)


def _planned(plan: Callable[..., Any], system: LinearSystem, cost: Cost, steps: int) -> Any:
    check_covers(steps, {"system": system.steps, "cost": cost.steps})
    check_design(system, cost)
    error = InputError(f"{NO_BEST_ACTION} Or the cost overflowed on a mode that no input reaches.")
    planned, has_minimum = plan(system, cost, steps)
    return checked(planned, has_minimum, error)


@compiled
def _finite_regulator(system: LinearSystem, cost: Cost, steps: int) -> tuple[Any, Array]:
    """Compiled apart from the schedule, so that the costs to go are never stored."""
    schedule, ok = _schedule(system, cost, steps)
    return LinearController(schedule.K, schedule.offsets if cost.has_target else None), ok


@compiled
def _offset(system: LinearSystem, cost: Cost, model: QuadraticModel) -> Array:
    return steady_tracking(system, cast(cost, model.K.dtype), model, jnp.int32(0))[0]


@compiled
def _schedule(system: LinearSystem, cost: Cost, steps: int) -> tuple[Schedule, Array]:
    system, cost = cast((system, cost), dtype := float_dtype(system))
    slope, origin = jax.grad(cost.at_end), (jnp.zeros(system.state_dim, dtype), jnp.int32(steps))
    return backward_pass(system, cost, steps, jax.jacfwd(slope)(*origin) / 2, slope(*origin))
