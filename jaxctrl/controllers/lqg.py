"""Linear-quadratic control from noisy outputs."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxctrl.base.checks import check_covers
from jaxctrl.base.errors import InputError
from jaxctrl.base.numerics import times
from jaxctrl.base.schedules import at_step
from jaxctrl.base.tracing import cast, compiled, float_dtype, settled
from jaxctrl.controllers.linear import LinearController
from jaxctrl.controllers.lqr import lqr
from jaxctrl.core.controller import Controller, Feedback
from jaxctrl.core.system import Action, Observation, Observes, State, Time
from jaxctrl.estimation.covariances import covariances
from jaxctrl.estimation.kalman import filter_model
from jaxctrl.estimation.steady import steady_state_kalman
from jaxctrl.models.linear_system import LinearSystem
from jaxctrl.models.noise import GaussianNoise, as_noise


class LQGController(Controller):
    """A regulator that acts on a Kalman filter's estimate. `lqg` builds it.

    Its state is the estimate. A step's `controller_state` is the one that it acted on.
    """

    system: LinearSystem
    regulator: LinearController
    filter_gain: Float[Array, "*T n p"]
    initial_mean: State
    current: bool = eqx.field(static=True)

    @property
    def K(self) -> Float[Array, "*T m n"]:
        return self.regulator.K

    @property
    def accepts(self) -> tuple[Observes, ...]:
        return ("state", "output") if self.current else ("state", "output", "late output")

    @property
    def dims(self) -> tuple[int, int]:
        return self.system.observation_dim, self.system.action_dim

    @property
    def steps(self) -> int | None:
        return self.regulator.steps

    @property
    def is_linear(self) -> bool:
        return True

    @property
    def trainable(self) -> PyTree:
        return self.regulator, self.filter_gain

    def init(self) -> State:
        return self.initial_mean

    def _correct(self, mean: State, y: Observation, u: Action | None, t: Time) -> State:
        return mean + times(at_step(self.filter_gain, 2, t), y - self.system.observe(mean, u, t))

    def act(self, state: State, observation: Any, t: Time) -> tuple[Action, State]:
        mean = self._correct(state, observation, None, t) if self.current else state
        return self.regulator.act(None, mean, t)[0], mean

    def update(self, state: State, feedback: Feedback) -> State:
        u, t = feedback.action, feedback.t
        mean = state if self.current else self._correct(state, feedback.observation, u, t)
        return self.system.at(t).predict(mean, u)


@settled
def lqg(
    system: LinearSystem,
    cost: Any,
    noise: GaussianNoise,
    *,
    steps: int | None = None,
    current: bool | None = None,
) -> LQGController:
    """The controller of least expected quadratic cost, from outputs in Gaussian noise.

    Args:
        system: the model. With `steps`, it may vary in time, as may the cost and the noise.
        cost: a quadratic cost, on the state or on outputs.
        noise: the noise and the prior that the filter assumes.
        steps: a finite horizon. By default it is infinite, and both gains are the steady ones.
        current: whether `u_t` uses `y_t`, or only the outputs before it. By default it does,
            unless `y_t` depends on `u_t` through D.

    Raises:
        The errors of `lqr` and `steady_state_kalman`.
    """
    regulator, noise = lqr(system, cost, steps=steps), as_noise(noise)
    late = system.observes == "late output"
    if current and late:
        raise InputError("y_t depends on u_t through D, so u_t cannot use it. Pass current=False.")
    if steps is not None:
        check_covers(steps, {"noise": noise.steps})
    # With the state in plain sight there is nothing to filter.
    is_exact = system.observes == "state" and noise.measurement is None
    gain, mean = _filter(system, noise, None if is_exact else regulator.steps)
    if not is_exact and steps is None:
        gain = steady_state_kalman(system, noise).filter_gain
    return LQGController(system, regulator, gain, mean, not late if current is None else current)


@compiled
def _filter(system: LinearSystem, noise: GaussianNoise, steps: int | None) -> tuple[Array, State]:
    """The gains over `steps`, or else the identity, and the prior's mean."""
    model, mean = filter_model(*cast((system, noise), dtype := float_dtype(system)))
    if steps is None:
        return jnp.eye(len(mean), dtype=dtype), mean
    return covariances(model, None, steps, "filtered").gains, mean
