"""How a controller tells the disturbance apart from what its own actions did."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_array
from jaxctrl.base.errors import InputError, StabilityError, checked
from jaxctrl.base.numerics import times
from jaxctrl.base.schedules import at_step
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.controllers.quadratic import QuadraticModel
from jaxctrl.core.controller import Feedback
from jaxctrl.core.system import Action, Observation, Observes, State, Time
from jaxctrl.estimation.steady import steady_state_kalman
from jaxctrl.linalg.dense import diagonal, inverse
from jaxctrl.linalg.lyapunov import is_stable, lyapunov
from jaxctrl.linalg.riccati import Riccati, stabilising_solution
from jaxctrl.models.linear_system import LinearSystem, as_time_invariant
from jaxctrl.models.noise import GaussianNoise

# The default observer takes each sensor's noise to have this share of its signal's variance.
_SENSOR_NOISE = 0.01


class Recovered(NamedTuple):
    """One step, as the model explains it."""

    x: State  # the state that was acted on, or its estimate
    w: State  # what moved that state, besides the action
    signal: Observation  # what a policy reads: w itself, or the filter's innovation
    residual: Observation | None  # the part of the output that x and the action leave unexplained


class Observer(eqx.Module):
    """A model, with a filter gain L unless the state is seen.

    If the model is right, what it recovers does not depend on the actions. Its state is the
    prediction of the plant's next one.
    """

    system: LinearSystem
    L: Float[Array, "n p"] | None = None
    initial_mean: State | None = None

    @property
    def is_late(self) -> bool:
        return self.system.observes == "late output"

    @property
    def accepts(self) -> tuple[Observes, ...]:
        if self.L is None:
            return ("state",)
        return ("state", "output", "late output") if self.is_late else ("state", "output")

    def init(self) -> State | None:
        if self.L is None or self.initial_mean is not None:
            return self.initial_mean
        return jnp.zeros_like(self.L[:, 0])

    def estimate(self, predicted: Any, observation: Any) -> State:
        if self.L is None:
            return observation
        if self.is_late:
            return predicted
        return predicted + times(self.L, observation - times(self.system.C, predicted))

    def recover(
        self, predicted: Any, feedback: Feedback, denoise: bool = False
    ) -> tuple[Recovered, State | Any]:
        """The step, and the next state. With `denoise`, what is within rounding of zero is zero."""
        model, u, y = self.system.at(feedback.t), feedback.action, feedback.observation
        x = self.estimate(predicted, y)
        following = model.predict(x, u)
        magnitude = times(jnp.abs(model.A), jnp.abs(x)) + times(jnp.abs(model.B), jnp.abs(u))

        def missed(seen: Any, expected: Array, magnitude: Array) -> Array:
            error, rounding = seen - expected, 4 * jnp.finfo(x.dtype).eps * magnitude
            return jnp.where(jnp.abs(error) < rounding, 0, error) if denoise else error

        if self.L is None:
            w = missed(feedback.next_observation, following, magnitude)
            return Recovered(x, w, w, None), None
        size = jnp.abs(model.C) @ jnp.abs(x) + jnp.abs(model.D) @ jnp.abs(u)
        residual = missed(y, self._output(x, u, feedback.t), size)
        if self.is_late:
            w = times(model.A, times(self.L, residual))
            return Recovered(x, w, residual, residual), following + w
        expected = times(model.C, following)
        innovation = missed(feedback.next_observation, expected, jnp.abs(model.C) @ magnitude)
        return Recovered(x, times(self.L, innovation), innovation, residual), following

    def signals(
        self, w: Float[Array, "T n"], errors: Float[Array, "T p"] | None, x0: State | None
    ) -> Float[Array, "T p"]:
        """What `recover` would report at each step on the model itself, under any actions."""
        if errors is None and self.L is None:
            return w
        errors = jnp.zeros((1, self.system.observation_dim), w.dtype) if errors is None else errors

        # With no actions and no state, the prediction is minus its own error in a real run.
        def step(predicted: Any, t: Time) -> tuple[Any, Observation]:
            now, then = at_step(errors, 1, t), at_step(errors, 1, t + 1)
            if self.L is None:
                return None, w[t] + then - times(self.system.at(t).A, now)
            idle = jnp.zeros(self.system.action_dim, w.dtype)
            feedback = Feedback(t, now, idle, then + times(self.system.C, w[t]), None, False)
            recovered, following = self.recover(predicted, feedback)
            return following - w[t], recovered.signal

        start = self.init()
        start = start if start is None or x0 is None else start - x0
        return jax.lax.scan(step, start, jnp.arange(len(w), dtype=jnp.int32))[1]

    def _output(self, x: State, u: Action, t: Time) -> Observation:
        return self.system.observe(x, u if self.is_late else None, t)


@settled
def output_observer(
    system: LinearSystem, model: QuadraticModel, noise: GaussianNoise | None, L: Any
) -> Observer:
    """The observer with the given gain, or Kalman's for the given noise, or the default."""
    if noise is not None and L is not None:
        raise InputError("Pass noise or L, not both: the noise serves only to design L.")
    shape = as_time_invariant(system).C.shape[::-1]
    if noise is not None:
        mean = noise.initial_mean
        mean = None if mean is None else as_array(mean, "initial_mean", shape[:1])
        return Observer(system, steady_state_kalman(system, noise).filter_gain, mean)
    gain = _default_gain(system, model) if L is None else as_array(L, "L", shape)
    error = StabilityError(
        "The observer is not stable. Check that the outputs show every mode that is on or outside "
        "the unit circle, and that A - A L C is stable if you passed L."
    )
    return Observer(system, checked(gain, _is_stable(system, gain), error))


@compiled
def _default_gain(system: LinearSystem, model: QuadraticModel) -> Float[Array, "n p"]:
    """Kalman's gain if noise entered with the actions. It depends on no unit and on no basis."""
    A, B, C = system.A, system.B, system.C
    process = B @ inverse(model.curvature) @ B.T
    signal = diagonal(C @ lyapunov((A - B @ model.K).T, process) @ C.T)
    measurement = jnp.diag(jnp.where(signal > 0, _SENSOR_NOISE * signal, 1))
    dual = Riccati(A.T, C.T, process, measurement, jnp.zeros_like(C.T))
    P = stabilising_solution(dual)[0]
    return P @ C.T @ inverse(dual.curvature(P))


@compiled
def _is_stable(system: LinearSystem, L: Float[Array, "n p"]) -> Array:
    return is_stable(system.A - system.A @ L @ system.C)
