"""The protocol of a disturbance, and the ways to combine disturbances."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxctrl.base.checks import as_array, as_series, check_covers, with_shape
from jaxctrl.base.errors import InputError
from jaxctrl.base.schedules import at_step, shortest
from jaxctrl.core.system import Action, Observation, State, Time

Signal = Float[Array, " size"]


class Disturbance(eqx.Module):
    """A source of `w`, one step at a time.

    Disturbances add to each other and to recorded arrays, scale by a number or a number per
    channel, and enter through a matrix with `E @ disturbance`.
    """

    @property
    def steps(self) -> int | None:
        """How many steps it can supply, if there is a limit."""
        return None

    @property
    def has_sensor_noise(self) -> bool:
        """Whether `corrupt` may change an observation."""
        parts = list(filter(self._is_part, jax.tree.leaves(self, is_leaf=self._is_part)))
        own = type(self).corrupt is not Disturbance.corrupt
        return any(part.has_sensor_noise for part in parts) if parts else own

    def prepared(self) -> "Disturbance":
        """The same disturbance, with any work that its steps share already done."""
        is_part = self._is_part
        return jax.tree.map(lambda x: x.prepared() if is_part(x) else x, self, is_leaf=is_part)

    def _is_part(self, node: Any) -> bool:
        return node is not self and isinstance(node, Disturbance)

    def init(self, key: PRNGKeyArray | None, zero: Signal) -> PyTree:
        """The state before the first step. `zero` has the shape and dtype that `w` must have."""
        return None

    @abc.abstractmethod
    def step(self, state: Any, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, PyTree]:
        """`w` at step t, and the next state. Only an adversary looks at `x` and `u`."""

    def initial_state(self, state: Any, zero: State) -> State:
        """The plant's first state, when the caller gives none."""
        return zero

    def corrupt(self, state: Any, observation: Observation, t: Time) -> Observation:
        """Add sensor noise to an observation. The same step must give the same noise."""
        return observation

    def through(self, matrix: Any) -> "Disturbance":
        """Enter the state through an (n, channels) matrix; the same as `matrix @ self`."""
        return Through(self, as_array(matrix, "The entry matrix", ("n", "channels")))

    def __rmatmul__(self, matrix: Any) -> "Disturbance":
        return self.through(matrix)

    def __add__(self, other: Any) -> "Disturbance":
        return Sum((self, as_disturbance(other)))

    def __radd__(self, other: Any) -> "Disturbance":
        return self if isinstance(other, int) and other == 0 else self + other  # for `sum`

    def __mul__(self, factor: Any) -> "Disturbance":
        return Scaled(self, as_array(factor, "A disturbance's factor", (), ("channels",)))

    def __neg__(self) -> "Disturbance":
        return self * -1.0

    def __sub__(self, other: Any) -> "Disturbance":
        return self + -as_disturbance(other)

    __rmul__ = __mul__
    __array_ufunc__ = None  # so that a NumPy array defers to the methods above


class Recorded(Disturbance):
    """Row t of an array at step t, for combining a record with other disturbances.

    Row t of `sensor_errors` is added to step t's observation. Its last row holds after the end.
    """

    values: Float[Array, "T size"]
    sensor_errors: Float[Array, "T p"] | None

    def __init__(self, values: Any, sensor_errors: Any = None):
        self.values = as_series(values, "values", "channels")
        errors = None if sensor_errors is None else as_series(sensor_errors, "sensor_errors", "p")
        if errors is not None:
            check_covers(len(self.values), {"record of sensor errors": len(errors)})
        self.sensor_errors = errors

    @property
    def steps(self) -> int:
        return self.values.shape[-2]

    @property
    def has_sensor_noise(self) -> bool:
        return self.sensor_errors is not None

    def step(self, state: None, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, None]:
        return with_shape(self.values, "The record", ("T", len(zero)))[t], None

    def corrupt(self, state: None, observation: Observation, t: Time) -> Observation:
        if self.sensor_errors is None:
            return observation
        errors = with_shape(self.sensor_errors, "sensor_errors", ("T", len(observation)))
        return observation + at_step(errors, 1, t)


class Sum(Disturbance):
    """What `+` makes of disturbances. Each term gets a key of its own."""

    terms: tuple[Disturbance, ...]

    @property
    def steps(self) -> int | None:
        return shortest(term.steps for term in self.terms)

    def init(self, key: PRNGKeyArray | None, zero: Signal) -> list[PyTree]:
        return [
            term.init(None if key is None else jax.random.fold_in(key, index), zero)
            for index, term in enumerate(self.terms)
        ]

    def each(self, states: list[PyTree], *step: Array) -> tuple[Array, list[PyTree]]:
        """Every term's `w`, stacked, and their next states."""
        steps = [term.step(state, *step) for term, state in zip(self.terms, states, strict=True)]
        return jnp.stack([w for w, _ in steps]), [state for _, state in steps]

    def step(self, state: Any, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, PyTree]:
        values, states = self.each(state, zero, x, u, t)
        return values.sum(axis=0), states

    def initial_state(self, state: Any, zero: State) -> State:
        pairs = zip(self.terms, state, strict=True)
        return sum((term.initial_state(own, zero) for term, own in pairs), zero)

    def corrupt(self, state: Any, observation: Observation, t: Time) -> Observation:
        for term, own in zip(self.terms, state, strict=True):
            observation = term.corrupt(own, observation, t)
        return observation


class _Mapped(Disturbance):
    """A linear map of another disturbance's `w`. Its sensor noise and prior pass unchanged."""

    source: Disturbance

    @property
    def steps(self) -> int | None:
        return self.source.steps

    def initial_state(self, state: Any, zero: State) -> State:
        return self.source.initial_state(state, zero)

    def corrupt(self, state: Any, observation: Observation, t: Time) -> Observation:
        return self.source.corrupt(state, observation, t)


class Scaled(_Mapped):
    """What `*` makes of a disturbance."""

    factor: Float[Array, "*size"]

    def init(self, key: PRNGKeyArray | None, zero: Signal) -> PyTree:
        return self.source.init(key, zero)

    def step(self, state: Any, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, PyTree]:
        w, state = self.source.step(state, zero, x, u, t)
        return per_channel(self.factor, "A disturbance's factor", zero) * w, state


class Through(_Mapped):
    """What `@` makes of a disturbance."""

    matrix: Float[Array, "n channels"]

    def init(self, key: PRNGKeyArray | None, zero: Signal) -> PyTree:
        return self.source.init(key, jnp.zeros_like(self.matrix[0]))

    def step(self, state: Any, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, PyTree]:
        matrix = with_shape(self.matrix, "The entry matrix", (len(zero), "channels"))
        w, state = self.source.step(state, jnp.zeros_like(matrix[0]), x, u, t)
        return matrix @ w, state


def as_disturbance(disturbance: Any) -> Disturbance:
    """Accept an array as a recorded disturbance."""
    if isinstance(disturbance, int | float):
        raise InputError(f"A number is not a disturbance. Write Constant({disturbance}).")
    return disturbance if isinstance(disturbance, Disturbance) else Recorded(disturbance)


def per_channel(parameter: Array, name: str, like: Array) -> Array:
    """A parameter that is one number for all channels, or one number for each."""
    return jnp.broadcast_to(with_shape(parameter, name, (), like.shape), like.shape)


def required_key(key: PRNGKeyArray | None, owner: str) -> PRNGKeyArray:
    """The key of a random disturbance."""
    if key is None:
        raise InputError(f"{owner} is random: pass key=jax.random.key(seed).")
    return key
