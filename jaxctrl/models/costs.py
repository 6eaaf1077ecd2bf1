"""Ready-made convex costs."""

import abc
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_array, as_box, as_positive, with_shape
from jaxctrl.base.errors import InputError
from jaxctrl.base.numerics import inner, squared, symmetric, times
from jaxctrl.base.schedules import at_step, covered_steps
from jaxctrl.core.cost import Cost, Scalar
from jaxctrl.core.disturbance import per_channel
from jaxctrl.core.system import Action, State, Time


class QuadraticCost(Cost):
    """`e'Qe + u'Ru + 2 e'Su`, where `e = x - reference`.

    Q, R, S and the reference may each have a leading time axis. `terminal` charges `e' terminal e`
    on the last state, against the reference's row T if it has one and its last row if not.
    """

    Q: Float[Array, "*T n n"]
    R: Float[Array, "*T m m"]
    S: Float[Array, "*T n m"] | None
    terminal: Float[Array, "n n"] | None
    reference: Float[Array, "*T n"] | None

    def __init__(
        self, Q: Any, R: Any, S: Any = None, *, terminal: Any = None, reference: Any = None
    ):
        self.Q = as_array(Q, "Q", ("n", "n"), ("T", "n", "n"))
        self.R = as_array(R, "R", ("m", "m"), ("T", "m", "m"))
        n, m = self.Q.shape[-1], self.R.shape[-1]
        self.S = None if S is None else as_array(S, "S", (n, m), ("T", n, m))
        self.terminal = None if terminal is None else as_array(terminal, "terminal", (n, n))
        self.reference = _as_reference(reference, n)

    def __call__(self, x: State, u: Action, t: Time) -> Scalar:
        Q = with_shape(at_step(self.Q, 2, t), "Q", x.shape * 2)
        R = with_shape(at_step(self.R, 2, t), "R", u.shape * 2)
        e = _error(x, self.reference, t)
        stage = squared(e, Q) + squared(u, R)
        return stage if self.S is None else stage + 2 * inner(e, times(at_step(self.S, 2, t), u))

    def at_end(self, x: State, t: Time) -> Scalar:
        if self.terminal is None:
            return super().at_end(x, t)
        e = _error(x, self.reference, t)
        return e @ self.terminal @ e

    @property
    def steps(self) -> int | None:
        return covered_steps((self.Q, 2), (self.R, 2), (self.S, 2), (self.reference, 1))

    @property
    def has_target(self) -> bool:
        return self.reference is not None

    def quadratic_weights(self, t: Time | None = None) -> Float[Array, "n+m n+m"]:
        S = jnp.zeros((self.Q.shape[-1], self.R.shape[-1]), self.Q.dtype)
        weights = self.Q, self.R, S if self.S is None else self.S
        if t is not None:
            weights = (at_step(weight, 2, t) for weight in weights)
        Q, R, S = (weight.mean(axis=0) if weight.ndim == 3 else weight for weight in weights)
        return symmetric(jnp.block([[Q, S], [S.T, R]]))

    def stand_in(self, n: int, m: int) -> Cost:
        return self


class _SeparableCost(Cost):
    """A weighted sum of one penalty on each coordinate of `x - reference` and of `u`."""

    state_weight: Float[Array, "*n"]
    action_weight: Float[Array, "*m"]
    reference: Float[Array, "*T n"] | None

    @abc.abstractmethod
    def _penalty(self, error: Array) -> Array: ...

    def _as_quadratic(self, weight: Array) -> Array:
        return weight

    def __call__(self, x: State, u: Action, t: Time) -> Scalar:
        error = _error(x, self.reference, t)
        on_state = per_channel(self.state_weight, "state_weight", x) @ self._penalty(error)
        return on_state + per_channel(self.action_weight, "action_weight", u) @ self._penalty(u)

    @property
    def steps(self) -> int | None:
        return covered_steps((self.reference, 1))

    @property
    def has_target(self) -> bool:
        return self.reference is not None

    def stand_in(self, n: int, m: int) -> Cost:
        pairs = (self.state_weight, n), (self.action_weight, m)
        Q, R = (
            jnp.diag(jnp.broadcast_to(self._as_quadratic(weight), size)) for weight, size in pairs
        )
        return QuadraticCost(Q, R, reference=self.reference)


class L1Cost(_SeparableCost):
    """`state_weight . |x - reference| + action_weight . |u|`.

    A weight is one number, or one for each coordinate. The reference may have a time axis.
    """

    def __init__(self, state_weight: Any = 1.0, action_weight: Any = 1.0, *, reference: Any = None):
        self.state_weight = _as_weight(state_weight, "state_weight")
        self.action_weight = _as_weight(action_weight, "action_weight")
        self.reference = _as_reference(reference, "n")

    def _penalty(self, error: Array) -> Array:
        return error * jnp.sign(error)  # unlike `abs`, its slope at zero is zero

    def _as_quadratic(self, weight: Array) -> Array:
        return weight**2  # so that it follows a change of units


class HuberCost(_SeparableCost):
    """Like `L1Cost`, but the penalty is `e^2 / 2` up to `delta`, and goes on straight beyond it."""

    delta: Scalar

    def __init__(
        self,
        state_weight: Any = 1.0,
        action_weight: Any = 1.0,
        *,
        delta: Any = 1.0,
        reference: Any = None,
    ):
        self.state_weight = _as_weight(state_weight, "state_weight")
        self.action_weight = _as_weight(action_weight, "action_weight")
        self.reference = _as_reference(reference, "n")
        self.delta = as_positive(delta, "delta")

    def _penalty(self, error: Array) -> Array:
        clipped = jnp.clip(error, -self.delta, self.delta)
        return clipped * (error - clipped / 2)


class SoftBounds(Cost):
    """`weight` times the squared distance by which the state and the action leave their boxes.

    `state` and `action` are pairs (low, high). A bound is one number, or one for each coordinate,
    and may be infinite or None.
    """

    state: tuple[Array, Array] | None
    action: tuple[Array, Array] | None
    weight: Scalar

    def __init__(self, *, state: Any = None, action: Any = None, weight: Any = 1.0):
        if state is None and action is None:
            raise InputError("SoftBounds needs state=(low, high), action=(low, high) or both.")
        self.state, self.action = as_box(state, "state"), as_box(action, "action")
        self.weight = as_positive(weight, "weight", or_zero=True)

    def __call__(self, x: State, u: Action, t: Time) -> Scalar:
        total = jnp.zeros((), x.dtype)
        for name, value, box in ("state", x, self.state), ("action", u, self.action):
            if box is not None:
                low, high = (per_channel(bound, f"A bound on the {name}", value) for bound in box)
                excess = value - jnp.clip(value, low, high)
                total += inner(excess, excess)
        return self.weight * total

    @property
    def has_target(self) -> bool:
        return True


def _as_weight(weight: Any, name: str) -> Array:
    return as_positive(weight, name, (), ("size",), or_zero=True)


def _as_reference(reference: Any, n: int | str) -> Array | None:
    return None if reference is None else as_array(reference, "reference", (n,), ("T", n))


def _error(x: State, reference: Array | None, t: Time) -> State:
    return (
        x if reference is None else x - with_shape(at_step(reference, 1, t), "reference", x.shape)
    )
