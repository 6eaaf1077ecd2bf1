"""The run that follows a cost's known reference when nothing disturbs the plant."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.numerics import times
from jaxctrl.base.schedules import at_step
from jaxctrl.base.tracing import cast, compiled, settled
from jaxctrl.controllers.quadratic import backward_pass, optimal_model, steady_tracking
from jaxctrl.core.cost import Cost
from jaxctrl.core.system import Action, State, Time
from jaxctrl.linalg.riccati import Gain
from jaxctrl.models.linear_system import LinearSystem


class Nominal(eqx.Module):
    """States and actions that obey the model. A policy steers the deviation from them."""

    states: Float[Array, "*T n"]
    actions: Float[Array, "*T m"]

    def at(self, t: Time) -> tuple[State, Action]:
        return at_step(self.states, 1, t), at_step(self.actions, 1, t)

    def offsets(self, K: Gain, extra: Action | None = None) -> Float[Array, "*T m"]:
        """What to add to `-K x` to follow it, plus a constant."""
        offsets = self.actions + self.states @ K.T
        return offsets if extra is None else offsets + jnp.broadcast_to(extra, offsets.shape)


@settled
@compiled
def nominal_run(system: LinearSystem, cost: Cost) -> Nominal | None:
    """LQR's run for the cost's quadratic stand-in, from the first reference's steady state."""
    stand_in = cast(cost, system.A.dtype).stand_in(*system.B.shape)
    weights = None if stand_in is None else stand_in.quadratic_weights()
    if stand_in is None or weights is None or not stand_in.has_target:
        return None
    model, _ = optimal_model(system, weights)
    offset, start, _ = steady_tracking(system, stand_in, model, jnp.int32(0))
    nominal = Nominal(start, offset - model.K @ start)
    if (steps := stand_in.steps) is not None:
        *_, slope = steady_tracking(system, stand_in, model, jnp.int32(steps))
        (gains, offsets, _, _), _ = backward_pass(system, stand_in, steps, model.P, slope)

        def follow(x: State, law: tuple[Gain, Action]) -> tuple[State, Nominal]:
            u = law[1] - times(law[0], x)
            return system.predict(x, u), Nominal(x, u)

        nominal = jax.lax.scan(follow, start, (gains, offsets))[1]
    # The stand-in may be only a part of the cost, with no optimum of its own. Rest then has to do.
    found = jnp.isfinite(nominal.actions).all()
    return jax.tree.map(lambda series: jnp.where(found, series, 0), nominal)
