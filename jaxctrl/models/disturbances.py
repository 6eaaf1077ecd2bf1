"""Ready-made disturbances. A parameter is one number for all channels, or one for each."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxctrl.base.checks import as_array, as_count, as_positive, with_shape
from jaxctrl.base.errors import InputError, StabilityError, checked, explained
from jaxctrl.base.numerics import inner, normalised
from jaxctrl.base.tracing import as_pytree_function, compiled, settled
from jaxctrl.core.disturbance import (
    Disturbance,
    Signal,
    Sum,
    as_disturbance,
    per_channel,
    required_key,
)
from jaxctrl.core.system import Action, State, Time
from jaxctrl.linalg.lyapunov import is_stable
from jaxctrl.models import draws

Parameter = Float[Array, "*size"]
_SHAPES = (), ("channels",)


class _White(Disturbance):
    """Independent draws. Step t's depends on the key and t alone."""

    def init(self, key: PRNGKeyArray | None, zero: Signal) -> PRNGKeyArray:
        return required_key(key, type(self).__name__)


class Gaussian(_White):
    """White normal noise. For the covariance `L L'`, use `L @ Gaussian()`."""

    std: Parameter

    def __init__(self, std: Any = 1.0):
        self.std = as_positive(std, "std", *_SHAPES, or_zero=True)

    def step(self, state: Any, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, PyTree]:
        return per_channel(self.std, "std", zero) * draws.normal(state, t, zero), state


class Uniform(_White):
    """White noise, uniform between `-bound` and `bound`."""

    bound: Parameter

    def __init__(self, bound: Any = 1.0):
        self.bound = as_positive(bound, "bound", *_SHAPES, or_zero=True)

    def step(self, state: Any, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, PyTree]:
        return per_channel(self.bound, "bound", zero) * draws.uniform(state, t, zero), state


class Constant(Disturbance):
    """The same value at every step."""

    value: Parameter

    def __init__(self, value: Any = 1.0):
        self.value = as_array(value, "value", *_SHAPES)

    def step(self, state: None, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, None]:
        return per_channel(self.value, "value", zero), None


class Sinusoid(Disturbance):
    """`amplitude sin(frequency t + phase)`, with the frequency in radians a step."""

    frequency: Parameter
    amplitude: Parameter
    phase: Parameter

    def __init__(self, frequency: Any, amplitude: Any = 1.0, phase: Any = 0.0):
        self.frequency = as_array(frequency, "frequency", *_SHAPES)
        self.amplitude = as_array(amplitude, "amplitude", *_SHAPES)
        self.phase = as_array(phase, "phase", *_SHAPES)

    def step(self, state: None, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, None]:
        turned = per_channel(self.frequency, "frequency", zero) * t.astype(zero.dtype)
        wave = jnp.sin(turned + per_channel(self.phase, "phase", zero))
        return per_channel(self.amplitude, "amplitude", zero) * wave, None


class _Filtered(Disturbance):
    """`w_t = sum_k coefficients[k] w_{t-1-k} + noise`, starting from rest."""

    coefficients: Float[Array, " order"]
    noise: Gaussian

    def init(self, key: PRNGKeyArray | None, zero: Signal) -> PyTree:
        return required_key(key, type(self).__name__), jnp.tile(zero, (len(self.coefficients), 1))

    def step(self, state: Any, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, PyTree]:
        key, past = state
        w = self.coefficients @ past + self.noise.step(key, zero, x, u, t)[0]
        return w, (key, jnp.concatenate([w[None], past[:-1]]))


class RandomWalk(_Filtered):
    """The running sum of normal steps of deviation `std`."""

    def __init__(self, std: Any = 1.0):
        self.coefficients, self.noise = as_array([1.0], "coefficients"), Gaussian(std)


class Autoregressive(_Filtered):
    """`w_t = sum_k coefficients[k] w_{t-1-k} + std g_t` in each channel, with g standard normal."""

    def __init__(self, coefficients: Any, std: Any = 1.0):
        coefficients = as_array(coefficients, "coefficients", ("order",))
        as_count(len(coefficients), "The number of coefficients", least=1)
        error = StabilityError(
            "These coefficients make a process that does not settle. They are the right-hand side "
            "of w_t = c[0] w_{t-1} + c[1] w_{t-2} + ...; for a unit root use RandomWalk."
        )
        self.coefficients = checked(coefficients, _is_stationary(coefficients), error)
        self.noise = Gaussian(std)


@settled
@compiled
def _is_stationary(coefficients: Float[Array, " order"]) -> Array:
    shift = jnp.eye(len(coefficients), k=-1, dtype=coefficients.dtype)
    return is_stable(shift.at[0].set(coefficients))


class Switching(Disturbance):
    """Each of several disturbances in turn, for `every` steps, and then round again."""

    regimes: Sum
    every: Array

    def __init__(self, regimes: Sequence[Any], every: int):
        if not isinstance(regimes, list | tuple) or not regimes:
            raise InputError("regimes must be a list of one or more disturbances.")
        self.regimes = Sum(tuple(as_disturbance(regime) for regime in regimes))
        self.every = jnp.int32(as_count(every, "every", least=1))

    @property
    def steps(self) -> int | None:
        return self.regimes.steps

    def init(self, key: PRNGKeyArray | None, zero: Signal) -> PyTree:
        return self.regimes.init(key, zero)

    def step(self, state: Any, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, PyTree]:
        values, state = self.regimes.each(state, zero, x, u, t)
        return values[t // self.every % len(values)], state


class Adversary(Disturbance):
    """A disturbance that reacts to the run, and whose Euclidean norm is at most `bound`.

    By default it pushes with full force along the state, away from the origin. A
    `strategy(x, u, t)` returns the `w` that it wants, which is shortened to the bound if it is
    longer. For an adversary with a memory, subclass `Disturbance`.
    """

    bound: Float[Array, ""]
    strategy: Callable[[State, Action, Time], Signal] | None

    def __init__(self, bound: Any = 1.0, strategy: Callable[..., Any] | None = None):
        self.bound = as_positive(bound, "bound", or_zero=True)
        self.strategy = None if strategy is None else as_pytree_function(strategy, "strategy")

    def through(self, matrix: Any) -> Disturbance:
        if self.strategy is not None:
            return super().through(matrix)
        matrix = as_array(matrix, "The entry matrix", ("n", "channels"))
        push = jax.tree_util.Partial(_push_through, self.bound, matrix)
        return Adversary(self.bound, push).through(matrix)

    def step(self, state: None, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, None]:
        if self.strategy is None:
            if x.shape != zero.shape:
                raise InputError(
                    "Apply the entry matrix to the Adversary itself, then scale or add."
                )
            return self.bound * _direction(x), None
        with explained("strategy failed. It must take (x, u, t), which are traced: use jax.numpy."):
            wanted = jnp.asarray(self.strategy(x, u, t), zero.dtype)
        wanted = with_shape(wanted, "The strategy's value", zero.shape)
        direction = normalised(wanted)
        is_too_long = inner(wanted, direction) > self.bound
        return jnp.where(is_too_long, self.bound * direction, wanted), None


def _direction(vector: Signal) -> Signal:
    return normalised(jnp.where(vector.any(), vector, 1))


def _push_through(bound: Array, matrix: Array, x: State, u: Action, t: Time) -> Signal:
    return bound * _direction(x @ matrix)
