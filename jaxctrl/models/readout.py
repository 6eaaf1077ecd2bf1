"""A cost on a linear plant's outputs, read as a cost on its state."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.numerics import symmetric, times
from jaxctrl.base.schedules import shortest
from jaxctrl.core.cost import Cost, CostView, Scalar, as_any_cost
from jaxctrl.core.system import Action, State, Time
from jaxctrl.models.linear_system import LinearSystem


def on_state(system: LinearSystem, cost: Any) -> Cost:
    """The cost as a function of (x, u, t). It leaves out the sensor's noise."""
    return _ThroughSensor(cost, system) if (cost := as_any_cost(cost)).on_outputs else cost


def readout(system: LinearSystem) -> Float[Array, "p+m n+m"]:
    """The matrix that takes (x, u) to (y, u)."""
    (n, m), dtype = system.B.shape, system.B.dtype
    return jnp.vstack([jnp.hstack([system.C, system.D]), jnp.eye(m, n + m, n, dtype)])


class _ThroughSensor(CostView):
    system: LinearSystem

    def __call__(self, x: State, u: Action, t: Time) -> Scalar:
        return self.cost(self.system.observe(x, u, t), u, t)

    def at_end(self, x: State, t: Time) -> Scalar:
        return self.cost.at_end(times(self.system.at(t).C, x), t)

    @property
    def steps(self) -> int | None:
        return shortest([self.cost.steps, self.system.steps])

    @property
    def on_outputs(self) -> bool:
        return False

    def quadratic_weights(self, t: Time | None = None) -> Float[Array, "n+m n+m"] | None:
        if (weights := self.cost.quadratic_weights(t)) is None:
            return None
        if t is None and self.system.steps is not None:
            time = jnp.arange(self.system.steps, dtype=jnp.int32)
            return jnp.mean(jnp.asarray(jax.vmap(self.quadratic_weights)(time)), axis=0)
        matrix = readout(self.system if t is None else self.system.at(t))
        return symmetric(matrix.T @ weights @ matrix)

    def stand_in(self, n: int, m: int) -> Cost | None:
        inner = self.cost.stand_in(self.system.observation_dim, m)
        return None if inner is None else _ThroughSensor(inner, self.system)
