"""The run that follows a cost's known reference when nothing disturbs the plant."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.numerics import times
from jaxctrl.base.schedules import at_step, shortest
from jaxctrl.base.tracing import cast, compiled, settled
from jaxctrl.controllers.lqr import finite_horizon
from jaxctrl.controllers.quadratic import Schedule, backward_pass, optimal_model, steady_tracking
from jaxctrl.core.cost import Cost
from jaxctrl.core.system import Action, State, Time
from jaxctrl.models.linear_system import LinearSystem


class Nominal(eqx.Module):
    """States and actions that obey the model. A policy steers the deviation from them."""

    states: Float[Array, "*T n"]
    actions: Float[Array, "*T m"]

    def at(self, t: Time) -> tuple[State, Action]:
        return at_step(self.states, 1, t), at_step(self.actions, 1, t)

    def offsets(
        self, K: Float[Array, "*T m n"], extra: Action | None = None
    ) -> Float[Array, "*T m"]:
        """What to add to `-K x` to follow it, plus a constant."""
        if K.ndim == 2:
            offsets = self.actions + self.states @ K.T
        else:
            steps = min(len(K), len(self.states))
            offsets = self.actions[:steps] + jax.vmap(times)(K[:steps], self.states[:steps])
        return offsets if extra is None else offsets + jnp.broadcast_to(extra, offsets.shape)


@settled
@compiled
def nominal_run(system: LinearSystem, cost: Cost | None) -> Nominal | None:
    """LQR's run for the cost's quadratic stand-in, from the first reference's steady state."""
    stand_in = stand_in_for(system, cost)
    weights = None if stand_in is None else stand_in.quadratic_weights()
    if stand_in is None or weights is None or not stand_in.has_target:
        return None
    steps = shortest([system.steps, stand_in.steps])
    if system.steps is not None:
        schedule = finite_horizon(system, stand_in, steps or 0)
        nominal = _follow(system, schedule, jnp.zeros(system.state_dim, weights.dtype))
    else:
        model, _ = optimal_model(system, weights)
        offset, start, _ = steady_tracking(system, stand_in, model, jnp.int32(0))
        nominal = Nominal(start, offset - model.K @ start)
        if steps is not None:
            *_, slope = steady_tracking(system, stand_in, model, jnp.int32(steps))
            schedule, _ = backward_pass(system, stand_in, steps, model.P, slope)
            nominal = _follow(system, schedule, start)
    # The stand-in may be only a part of the cost, with no optimum of its own. Rest then has to do.
    found = jnp.isfinite(nominal.actions).all()
    return jax.tree.map(lambda series: jnp.where(found, series, 0), nominal)


def stand_in_for(system: LinearSystem, cost: Cost | None) -> Cost | None:
    """The cost's quadratic stand-in, if it has one."""
    sizes = system.state_dim, system.action_dim
    return None if cost is None else cast(cost, system.A.dtype).stand_in(*sizes)


def _follow(system: LinearSystem, schedule: Schedule, start: State) -> Nominal:
    def step(x: State, t: Time) -> tuple[State, Nominal]:
        u = schedule.offsets[t] - times(schedule.K[t], x)
        return system.at(t).predict(x, u), Nominal(x, u)

    return jax.lax.scan(step, start, jnp.arange(len(schedule.K)))[1]
