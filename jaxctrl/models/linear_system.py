"""The linear plant."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_count, on_device, read_array, read_positive
from jaxctrl.base.errors import InputError, checked_finite, is_traced
from jaxctrl.base.numerics import times
from jaxctrl.base.schedules import at_step, covered_steps
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.core.system import Action, Observation, Observes, State, System, Time, wrong_system
from jaxctrl.linalg.balance import balanced_units
from jaxctrl.linalg.exponential import expm


class LinearDynamics(System):
    """The base of plants whose state follows `x' = A x + B u + w`, whatever their sensor."""

    A: Float[Array, "*T n n"]
    B: Float[Array, "*T n m"]

    @property
    def state_dim(self) -> int:
        return self.B.shape[-2]

    @property
    def action_dim(self) -> int:
        return self.B.shape[-1]

    def predict(self, x: State, u: Action) -> State:
        """The next state without disturbance."""
        return times(self.A, x) + times(self.B, u)


class LinearSystem(LinearDynamics):
    """`x' = A x + B u + w` and `y = C x + D u`, in discrete time.

    Without C the state is seen, and `.C` is the identity. With C alone the output is seen before
    acting, and `.D` is zero. With a D that is not zero, or is traced, the output is seen after
    acting. `dt` records the sample time; to discretise a model, use `from_continuous`.

    Each matrix may have a leading time axis. Without B the plant has no inputs.
    """

    C: Float[Array, "*T p n"]
    D: Float[Array, "*T p m"]
    dt: float | Float[Array, ""] | None
    _observes: Observes = eqx.field(static=True)

    def __init__(self, A: Any, B: Any = None, C: Any = None, D: Any = None, dt: Any = None):
        self.A, self.B, self.C, self.D = _as_matrices(A, B, C, D)
        if D is not None and (is_traced(D) or np.any(D)):
            self._observes = "late output"
        else:
            self._observes = "state" if C is None else "output"
        if dt is True:
            raise InputError("dt is True, which is no sample time. Pass a number, or leave it out.")
        if isinstance(dt, int | float) and dt == 0:
            raise InputError(
                "dt is 0, which marks a continuous model. Discretise it with "
                "LinearSystem.from_continuous(A, B, dt=sample_time)."
            )
        checked_dt = None if dt is None else settled(read_positive)(dt, "dt")
        # A NumPy scalar keeps every digit, and is data to `jit`, so a new value reuses the code.
        self.dt = checked_dt if dt is None or is_traced(dt) else np.float64(dt)

    @classmethod
    def from_continuous(
        cls, A: Any, B: Any = None, C: Any = None, D: Any = None, *, dt: Any
    ) -> "LinearSystem":
        """Discretise `dx/dt = A x + B u` exactly, for an action held over each step of `dt`."""
        A, B, _, _ = settled(_read_matrices)(A, B, C, D)
        sampled = _discretise(A, B, settled(read_positive)(dt, "dt"))
        error = InputError("The plant overflows within one step of dt. Take a shorter one.")
        return cls(*checked_finite(sampled, error), C, D, dt)

    @property
    def observation_dim(self) -> int:
        return self.C.shape[-2]

    @property
    def observes(self) -> Observes:
        return self._observes

    @property
    def steps(self) -> int | None:
        return covered_steps((self.A, 2), (self.B, 2), (self.C, 2), (self.D, 2))

    def at(self, t: Time) -> "LinearSystem":
        """The plant with step t's matrices."""
        return jax.tree.map(lambda leaf: at_step(leaf, 2, t) if leaf.ndim else leaf, self)

    def step(self, x: State, u: Action, w: State, t: Time) -> State:
        return self.at(t).predict(x, u) + w

    def observe(self, x: State, u: Action | None, t: Time) -> Observation:
        if self.observes == "state":
            return x
        now = self.at(t)
        return times(now.C, x) if u is None else times(now.C, x) + times(now.D, u)


def as_linear_system(system: Any) -> LinearSystem:
    """Refuse any other kind of model."""
    if not isinstance(system, LinearSystem):
        raise wrong_system(system, "LinearSystem")
    return system


def as_time_invariant(system: Any) -> LinearSystem:
    """Refuse a model whose matrices vary in time too."""
    if as_linear_system(system).steps is not None:
        raise InputError(
            "system varies in time, but this needs constant matrices. Pass system.at(t). For a "
            "batch of plants, use jax.vmap."
        )
    return system


@settled
def _as_matrices(*given: Any) -> list[Array]:
    return [on_device(matrix) for matrix in _read_matrices(*given)]


def _read_matrices(A: Any, B: Any, C: Any, D: Any) -> list[Any]:
    def matrix(value: Any, name: str, *shape: int | str) -> Any:
        return read_array(value, name, shape, ("T", *shape))

    if hasattr(A, "dt"):
        raise wrong_system(A, "LinearSystem built from matrices")
    A = matrix(A, "A", "n", "n")
    n = as_count(A.shape[-1], "The number of states", least=1)
    B = np.zeros((n, 0), A.dtype) if B is None else matrix(B, "B", n, "m")
    C = np.eye(n, dtype=A.dtype) if C is None else matrix(C, "C", "p", n)
    shape = C.shape[-2], B.shape[-1]
    D = np.zeros(shape, A.dtype) if D is None else matrix(D, "D", *shape)
    dtype = np.result_type(A.dtype, B.dtype, C.dtype, D.dtype)
    return [M if M.dtype == dtype else M.astype(dtype) for M in (A, B, C, D)]


@settled
@compiled
def _discretise(A: Array, B: Array, dt: Array) -> tuple[Array, Array]:
    steps = covered_steps((A, 2), (B, 2))
    if steps is None:
        return _zero_order_hold(A, B, dt)
    return jax.lax.map(
        lambda t: _zero_order_hold(at_step(A, 2, t), at_step(B, 2, t), dt), jnp.arange(steps)
    )


def _zero_order_hold(A: Array, B: Array, dt: Array) -> tuple[Array, Array]:
    n, m = B.shape
    A, B = (M * dt.astype(A.dtype) for M in (A, B))
    # The result does not depend on the units of x and u, but its accuracy would.
    d = balanced_units(A, jnp.zeros_like(A[0]), jnp.zeros_like(A[0]))[:, None]
    unit = jax.lax.stop_gradient(jnp.max(jnp.abs(B / d), axis=0, keepdims=True))
    unit = n * jnp.where(unit > 0, unit, 1)
    flow = expm(jnp.pad(jnp.hstack([A * d.T / d, B / d / unit]), ((0, m), (0, 0))))[:n] * d
    return flow[:, :n] / d.T, flow[:, n:] * unit
