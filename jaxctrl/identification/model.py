"""What `identify` returns."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxctrl.base.checks import Names, as_array
from jaxctrl.base.errors import DivergenceError, InputError, checked, is_traced
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.identification.layout import Blocks, Layout, Units
from jaxctrl.identification.predictor import Fit, Predictor, restarted, trace
from jaxctrl.identification.records import Signal, read_pair, read_signal
from jaxctrl.models.linear_system import LinearSystem
from jaxctrl.models.noise import GaussianNoise


class IdentifiedModel(eqx.Module):
    """A linear model of a logged record, in the record's units.

    `system` relates `u - input_offset` to `y - output_offset`. The offsets are a steady state near
    the record's means.

    Attributes:
        noise: the process and measurement noise that the record shows, for `lqg` and the Kalman
            filter. Its prior is the spread of the states over the record.
        initial_states: the first state of each experiment.
        singular_values: how much each further state would explain, over the most that noise
            alone tends to. The chosen order counts those above 1.5.
    """

    system: LinearSystem
    noise: GaussianNoise
    input_offset: Float[Any, " m"]
    output_offset: Float[Any, " p"]
    initial_states: Float[Array, "experiments n"]
    singular_values: Float[Array, " k"]
    input_names: Names = eqx.field(static=True)
    output_names: Names = eqx.field(static=True)

    @property
    def order(self) -> int:
        """The number of states, as given to `identify` or chosen by it."""
        return self.system.state_dim

    @settled
    def predict(self, inputs: Any, x0: Any = None) -> Float[Any, "T p"]:
        """Simulate one experiment's outputs, from `x0` or from the steady state."""
        u = read_signal(inputs, "inputs", names=self.input_names)
        if len(u.lengths) > 1:
            raise InputError("predict takes one experiment. Call it on each.")
        n, p = self.order, self.system.observation_dim
        x0 = np.zeros(n) if x0 is None else as_array(x0, "x0", (n,))
        blocks = self._blocks(u, u._replace(values=np.full((len(u.values), p), np.nan)))
        deviations = _simulate(self.system, x0, blocks, len(u.values))
        # On the host, a large offset keeps the digits that it came with.
        return (
            deviations if is_traced(deviations) else np.asarray(deviations)
        ) + self.output_offset[None]

    @settled
    def initial_state(self, inputs: Any, outputs: Any) -> Float[Array, " n"]:
        """The `x0` from which `predict` comes nearest to one experiment's outputs."""
        states, _ = self._compare(inputs, outputs)
        if len(states) > 1:
            raise InputError("initial_state takes one experiment. Call it on each.")
        return states[0]

    @settled
    def score(self, inputs: Any, outputs: Any) -> Float[Array, " p"]:
        """Each output's fit in percent, `100 (1 - |y - simulated| / |y - mean y|)`.

        Pass data that the model was not fitted to, in any form that `identify` takes. Each
        experiment is simulated from its best initial state, and gaps are left out.
        """
        _, fits = self._compare(inputs, outputs)
        error = DivergenceError("The simulation overflowed: the model is unstable.")
        return checked(fits, jnp.isfinite(fits), error)

    def _compare(self, inputs: Any, outputs: Any) -> tuple[Array, Array]:
        u, y = read_pair(inputs, outputs, (self.input_names, self.output_names))
        blocks = self._blocks(u, y)
        scale = Units.of(y, "outputs", "is constant or all missing, so it has no score.").scale
        return _compare(self.system, blocks, scale.astype(self.system.A.dtype), len(u.lengths))

    def _blocks(self, u: Signal, y: Signal) -> Blocks:
        needed = self.system.action_dim, self.system.observation_dim
        if (u.width, y.width) != needed:
            raise InputError(
                f"The model has {needed} (inputs, outputs), but the data have "
                f"{(u.width, y.width)}. Time is the first axis."
            )
        if not is_traced(dt := self.system.dt) and dt and u.dt and abs(u.dt / dt - 1) > 0.01:
            raise InputError(f"The model's sample time is {dt:g}, but the data's is {u.dt:g} s.")
        centred = u.values - self.input_offset[None], y.values - self.output_offset[None]
        return Layout(u.lengths).blocks(*centred, self.system.A.dtype)


def _simulation(system: LinearSystem, initial_states: Array) -> Fit:
    A, B, C, D = system.A, system.B, system.C, system.D
    offsets = jnp.zeros_like(D[0]), jnp.zeros_like(D[:, 0])
    return Fit(Predictor(A, B, C, D, None, *offsets), initial_states.astype(A.dtype))


@compiled
def _simulate(system: LinearSystem, x0: Array, blocks: Blocks, steps: int) -> Array:
    predictions = trace(_simulation(system, x0[None]), blocks).predictions
    return predictions.reshape(-1, system.observation_dim)[:steps]


@compiled
def _compare(
    system: LinearSystem, blocks: Blocks, deviations: Array, experiments: int
) -> tuple[Array, Array]:
    rest = _simulation(system, jnp.zeros((experiments, system.state_dim)))
    fit, errors = restarted(rest, blocks, 1 / deviations)
    return fit.initial_states, 100 * (1 - jnp.sqrt(jnp.mean(errors**2, (0, 1), where=blocks.seen)))
