"""The linear time-invariant plant."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_array, as_positive
from jaxctrl.base.errors import InputError, is_traced
from jaxctrl.base.numerics import times
from jaxctrl.base.tracing import cast, compiled, float_dtype, settled
from jaxctrl.core.system import Action, Observation, Observes, State, System, Time


class LinearSystem(System):
    """`x' = A x + B u + w` and `y = C x + D u`, in discrete time.

    Without C the state is seen, and `.C` is the identity. With C alone the output is seen before
    acting, and `.D` is zero. With a D that is not zero, or is traced, the output is seen after
    acting. `dt` records the sample time; to discretise a model, use `from_continuous`.
    """

    A: Float[Array, "n n"]
    B: Float[Array, "n m"]
    C: Float[Array, "p n"]
    D: Float[Array, "p m"]
    dt: float | Float[Array, ""] | None
    _observes: Observes = eqx.field(static=True)

    def __init__(self, A: Any, B: Any, C: Any = None, D: Any = None, dt: Any = None):
        self.A, self.B, self.C, self.D = _matrices(A, B, C, D)
        if D is not None and (is_traced(D) or np.any(D)):
            self._observes = "late output"
        else:
            self._observes = "state" if C is None else "output"
        checked_dt = None if dt is None else as_positive(dt, "dt")
        # A NumPy scalar keeps every digit, and is data to `jit`, so a new value reuses the code.
        self.dt = checked_dt if dt is None or is_traced(dt) else np.float64(dt)

    @classmethod
    def from_continuous(
        cls, A: Any, B: Any, C: Any = None, D: Any = None, *, dt: Any
    ) -> "LinearSystem":
        """Discretise `dx/dt = A x + B u` exactly, for an action held over each step of `dt`."""
        A, B, _, _ = _matrices(A, B, C, D)
        return cls(*_zero_order_hold(A, B, as_positive(dt, "dt")), C, D, dt)

    @property
    def state_dim(self) -> int:
        return self.B.shape[-2]

    @property
    def action_dim(self) -> int:
        return self.B.shape[-1]

    @property
    def observation_dim(self) -> int:
        return self.C.shape[-2]

    @property
    def observes(self) -> Observes:
        return self._observes

    def predict(self, x: State, u: Action) -> State:
        """The next state without disturbance."""
        return times(self.A, x) + times(self.B, u)

    def step(self, x: State, u: Action, w: State, t: Time) -> State:
        return self.predict(x, u) + w

    def observe(self, x: State, u: Action | None, t: Time) -> Observation:
        if self.observes == "state":
            return x
        return self.C @ x if u is None else self.C @ x + self.D @ u


def as_linear_system(system: Any) -> LinearSystem:
    """Refuse any other kind of model."""
    if not isinstance(system, LinearSystem):
        raise InputError(f"system must be a LinearSystem, but is a {type(system).__name__}.")
    return system


@settled
def _matrices(A: Any, B: Any, C: Any, D: Any) -> tuple[Array, Array, Array, Array]:
    A = as_array(A, "A", ("n", "n"))
    B = as_array(B, "B", (len(A), "m"))
    n, m = B.shape
    if n == 0 or m == 0:
        raise InputError(f"B has shape {B.shape}, but a plant needs a state and an action.")
    C = as_array(np.eye(n, dtype=np.float32) if C is None else C, "C", ("p", n))
    D = as_array(np.zeros((len(C), m), np.float32) if D is None else D, "D", (len(C), m))
    return cast((A, B, C, D), float_dtype((A, B, C, D)))


@settled
@compiled
def _zero_order_hold(A: Array, B: Array, dt: Array) -> tuple[Array, Array]:
    n, m = B.shape
    # The result is linear in B, whose units would otherwise cost the exponential its accuracy.
    unit = jax.lax.stop_gradient(jnp.max(jnp.abs(B), axis=0, keepdims=True))
    unit = jnp.where(unit > 0, unit, 1)
    dt = dt.astype(A.dtype)
    generator = jnp.pad(jnp.hstack([A * dt, B / unit]), ((0, m), (0, 0)))
    flow = jax.scipy.linalg.expm(generator, max_squarings=40)
    return flow[:n, :n], flow[:n, n:] * unit * dt
