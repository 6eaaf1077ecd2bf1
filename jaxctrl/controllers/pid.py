"""Proportional, integral and derivative control."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxctrl.base.checks import as_array, as_box, as_positive
from jaxctrl.base.errors import InputError
from jaxctrl.base.numerics import times
from jaxctrl.base.schedules import at_step, covered_steps
from jaxctrl.core.controller import Controller, Feedback
from jaxctrl.core.disturbance import per_channel
from jaxctrl.core.system import Action, Observation, Time


class PIDState(NamedTuple):
    integral: Action  # in the action's units, so a change of ki does not jolt the plant
    rate: Observation
    previous: Observation
    started: Bool[Array, ""]


class PID(Controller):
    """`u_t = kp e_t + ki dt (e_0 + ... + e_t) - kd rate_t`, where `e = reference - y`.

    The rate is the measurement's, `(y_t - y_{t-1}) / dt`, so a step in the reference gives no kick.
    The integral does not wind up: it stops growing in any direction in which the action that was
    applied fell short, whether for `limits` or for a saturation in the plant.

    Args:
        kp: an (m, p) matrix, or a number for one action and one output.
        ki: like kp; by default zero.
        kd: like kp; by default zero.
        reference: the wanted output, which may have a leading time axis; by default zero.
        limits: a pair (low, high) that bounds the action.
        dt: the sample time, in the unit that ki and kd use. Either needs it: 1 for gains per step.
        filter_time: the time constant of a first-order filter on the rate.

    Raises:
        InputError: ki or kd is given without dt.
    """

    kp: Float[Array, "m p"]
    ki: Float[Array, "m p"] | None
    kd: Float[Array, "m p"]
    reference: Float[Array, "*T p"]
    limits: tuple[Array, Array] | None
    dt: Float[Array, ""]
    filter_time: Float[Array, ""]

    def __init__(
        self,
        kp: Any,
        ki: Any = None,
        kd: Any = None,
        *,
        reference: Any = None,
        limits: Any = None,
        dt: Any = None,
        filter_time: Any = 0.0,
    ):
        self.kp = as_array(kp, "kp", ("m", "p"))
        zero, p = jnp.zeros_like(self.kp), self.kp.shape[1]
        self.ki = None if ki is None else as_array(ki, "ki", zero.shape)
        self.kd = zero if kd is None else as_array(kd, "kd", zero.shape)
        reference = zero[0] if reference is None else as_array(reference, "reference")
        is_series = p == 1 and reference.size > 1 and reference.ndim == 1
        self.reference = as_array(
            reference[:, None] if is_series else reference, "reference", (p,), ("T", p)
        )
        self.limits = as_box(limits, "limits")
        if dt is None and not (ki is None and kd is None):
            raise InputError(
                "ki and kd are per unit of time, so they need dt. Pass the plant's sample time, or "
                "dt=1 if they are per step."
            )
        self.dt = as_positive(1 if dt is None else dt, "dt")
        self.filter_time = as_positive(filter_time, "filter_time", or_zero=True)

    @property
    def dims(self) -> tuple[int, int]:
        return self.kp.shape[-1], self.kp.shape[-2]

    @property
    def steps(self) -> int | None:
        return covered_steps((self.reference, 1))

    @property
    def is_linear(self) -> bool:
        return self.limits is None

    @property
    def trainable(self) -> PyTree:
        return self.kp, self.ki, self.kd

    def init(self) -> PIDState:
        output = jnp.zeros_like(self.kp[0])
        return PIDState(jnp.zeros_like(self.kp[:, 0]), output, output, jnp.bool_(False))

    def _wanted(self, state: PIDState, t: Time) -> tuple[Action, Action]:
        """The action before any limit, and this step's addition to the integral."""
        error = at_step(self.reference, 1, t) - state.previous
        addition = 0 * state.integral if self.ki is None else self.dt * times(self.ki, error)
        action = times(self.kp, error) + state.integral + addition - times(self.kd, state.rate)
        return action, addition

    def act(self, state: PIDState, observation: Observation, t: Time) -> tuple[Action, PIDState]:
        change = jnp.where(state.started, observation - state.previous, 0)
        rate = (self.filter_time * state.rate + change) / (self.filter_time + self.dt)
        state = PIDState(state.integral, rate, observation, jnp.bool_(True))
        u, _ = self._wanted(state, t)
        if self.limits is not None:
            u = jnp.clip(u, *(per_channel(bound, "A limit", u) for bound in self.limits))
        return u, state

    def update(self, state: PIDState, feedback: Feedback) -> PIDState:
        if self.ki is None:
            return state._replace(integral=jnp.zeros_like(state.integral))
        wanted, addition = self._wanted(state, feedback.t)
        excess = wanted - feedback.action
        refused = jnp.where(jnp.abs(excess) < jnp.abs(addition), excess, addition)
        winding = jnp.sign(excess) * jnp.sign(addition) > 0
        return state._replace(integral=state.integral + addition - jnp.where(winding, refused, 0))
