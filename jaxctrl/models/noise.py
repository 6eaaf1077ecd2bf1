"""Gaussian process noise, sensor noise and a prior: a model to filter by, and a disturbance."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxctrl.base.checks import as_array, on_device, read_symmetric, with_shape
from jaxctrl.base.errors import InputError, checked
from jaxctrl.base.numerics import symmetric, times
from jaxctrl.base.schedules import at_step, covered_steps
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.core.disturbance import Disturbance, Signal, required_key
from jaxctrl.core.system import Action, Observation, State, Time
from jaxctrl.linalg.covariance import covariance_root, is_semidefinite
from jaxctrl.models import draws


class GaussianNoise(Disturbance):
    """The covariances of the process noise w and the measurement noise v, and the prior on `x_0`.

    All are independent, and whatever is left out is zero. The covariances may be singular, and the
    first two may have a leading time axis. In a rollout, v is added to the observation, and `x_0`
    is drawn unless it is given.
    """

    process: Float[Array, "*T n n"] | None
    measurement: Float[Array, "*T p p"] | None
    initial_mean: State | None
    initial_covariance: Float[Array, "n n"] | None

    def __init__(
        self,
        process: Any = None,
        measurement: Any = None,
        initial_mean: Any = None,
        initial_covariance: Any = None,
    ):
        self.process = _as_covariance(process, "process", ("n", "n"), ("T", "n", "n"))
        self.measurement = _as_covariance(measurement, "measurement", ("p", "p"), ("T", "p", "p"))
        self.initial_covariance = _as_covariance(
            initial_covariance, "initial_covariance", ("n", "n")
        )
        self.initial_mean = (
            None if initial_mean is None else as_array(initial_mean, "initial_mean", ("n",))
        )

    @property
    def steps(self) -> int | None:
        return covered_steps((self.process, 2), (self.measurement, 2))

    @property
    def has_sensor_noise(self) -> bool:
        return self.measurement is not None

    def moments(self, n: int, p: int, dtype: jnp.dtype) -> tuple[Array, Array, Array, Array]:
        """The four fields for a plant with n states and p outputs, with zeros filled in."""
        shapes = {
            "process": [(n, n), ("T", n, n)],
            "measurement": [(p, p), ("T", p, p)],
            "initial_mean": [(n,)],
            "initial_covariance": [(n, n)],
        }
        process, measurement, mean, covariance = (
            jnp.zeros(shape[0], dtype)
            if getattr(self, name) is None
            else with_shape(getattr(self, name), name, *shape)
            for name, shape in shapes.items()
        )
        return symmetric(process), symmetric(measurement), mean, symmetric(covariance)

    def prepared(self) -> Disturbance:
        covariances = self.process, self.measurement, self.initial_covariance
        process, measurement, prior = jax.tree.map(covariance_root, covariances)
        return _Sampler(process, measurement, prior, self.initial_mean)

    def step(self, state: Any, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, PyTree]:
        return self.prepared().step(state, zero, x, u, t)


class _Sampler(Disturbance):
    """`GaussianNoise` with its covariances factored. A draw depends on the key and t alone."""

    process: Array | None
    measurement: Array | None
    initial_covariance: Array | None
    initial_mean: State | None

    @property
    def steps(self) -> int | None:
        return covered_steps((self.process, 2), (self.measurement, 2))

    def init(self, key: PRNGKeyArray | None, zero: Signal) -> PyTree:
        return tuple(jax.random.split(required_key(key, "GaussianNoise"), 3))

    def _add(self, name: str, key: PRNGKeyArray, mean: Array, t: Any) -> Array:
        if getattr(self, name) is None:
            return mean
        root = with_shape(at_step(getattr(self, name), 2, t), name, mean.shape * 2)
        return mean + times(root, draws.normal(key, t, mean))

    def step(self, state: Any, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, PyTree]:
        return self._add("process", state[0], zero, t), state

    def corrupt(self, state: Any, observation: Observation, t: Time) -> Observation:
        return self._add("measurement", state[1], observation, t)

    def initial_state(self, state: Any, zero: State) -> State:
        mean = zero if self.initial_mean is None else self.initial_mean
        return self._add(
            "initial_covariance", state[2], with_shape(mean, "initial_mean", zero.shape), 0
        )


def as_noise(noise: Any) -> GaussianNoise:
    """Refuse any other kind of disturbance."""
    if not isinstance(noise, GaussianNoise):
        raise InputError(f"noise must be a GaussianNoise, but is a {type(noise).__name__}.")
    return noise


@settled
def _as_covariance(value: Any, name: str, *shapes: Any) -> Array | None:
    if value is None:
        return None
    covariance = on_device(read_symmetric(value, name, *shapes))
    error = InputError(f"{name} is a covariance, so it must be positive semidefinite.")
    return checked(covariance, _is_semidefinite(covariance), error)


_is_semidefinite = compiled(is_semidefinite)
