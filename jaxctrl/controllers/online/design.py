"""The stabilising loop that an online controller, or its comparator, is built around."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_array
from jaxctrl.base.errors import InputError
from jaxctrl.base.schedules import shortest
from jaxctrl.base.tracing import cast, compiled, settled
from jaxctrl.controllers.lqr import finite_horizon
from jaxctrl.controllers.online.observer import Observer, output_observer
from jaxctrl.controllers.quadratic import (
    QuadraticModel,
    check_design,
    is_quadratic,
    quadratic_model,
)
from jaxctrl.core.cost import AdversarialCost, Cost, OutputCost, as_any_cost
from jaxctrl.models.costs import QuadraticCost
from jaxctrl.models.linear_system import LinearSystem, as_linear_system
from jaxctrl.models.noise import GaussianNoise, as_noise
from jaxctrl.models.readout import on_state
from jaxctrl.models.saturation import unsaturated


class Design(eqx.Module):
    """An observer and a gain.

    Attributes:
        cost: None if it is only revealed as the run goes.
        quadratic: the cost of the state and the action that the default K is LQR's for.
        output_weights: that cost's weights on the outputs, if there is a filter.
    """

    observer: Observer
    model: QuadraticModel
    cost: Cost | None
    quadratic: Cost
    output_weights: Float[Array, "p p"] | None
    K_is_lqr: bool = eqx.field(static=True)

    @property
    def state_cost(self) -> Cost | None:
        return None if self.cost is None else on_state(self.observer.system, self.cost)


@settled
def design_loop(
    system: Any,
    cost: Any,
    K: Any = None,
    *,
    from_outputs: bool = False,
    noise: GaussianNoise | None = None,
    L: Any = None,
) -> Design:
    """LQR for the cost if it is quadratic and for unit weights if not, unless K is given."""
    system = as_linear_system(unsaturated(system)[0])
    if not from_outputs and system.observes != "state":
        raise InputError(
            "GPC needs the state, but system has outputs. Use GRC, or build it without C or D."
        )
    cost = None if cost is None or isinstance(cost, AdversarialCost) else as_any_cost(cost)
    check_design(system, None if cost is None else on_state(system, cost))
    p, weighed, output_weights = system.observation_dim, cost, None
    if weighed is None or not is_quadratic(weighed):
        unit = QuadraticCost(
            *(np.eye(size, dtype=system.A.dtype) for size in (p, system.action_dim))
        )
        weighed = OutputCost(unit) if from_outputs else unit
    quadratic = on_state(system, weighed)

    if from_outputs:
        model = quadratic_model(system, quadratic, K)
        observer = output_observer(system, model, None if noise is None else as_noise(noise), L)
        output_weights = _weights(weighed, system.A.dtype)[:p, :p] if weighed.on_outputs else None
    else:
        varies = system.steps is not None
        model = (_scheduled_model if varies else quadratic_model)(system, quadratic, K)
        observer = Observer(system)
    return Design(observer, model, cost, quadratic, output_weights, K is None)


def _scheduled_model(system: LinearSystem, cost: Cost, K: Any) -> QuadraticModel:
    """LQR over all the steps of a plant that varies, with any given K in place of its gains."""
    steps = shortest([system.steps, cost.steps])
    assert steps is not None
    schedule, shape = finite_horizon(system, cost, steps), (system.action_dim, system.state_dim)
    K = schedule.K if K is None else as_array(K, "K", shape, ("T", *shape))
    return QuadraticModel(K, _weights(cost, schedule.K.dtype), schedule.P, schedule.curvatures)


@compiled
def _weights(cost: Cost, dtype: jnp.dtype) -> Any:
    return cast(cost, dtype).quadratic_weights()
