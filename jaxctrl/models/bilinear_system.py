"""The linear plant whose sensor depends on the action."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_array, as_series
from jaxctrl.base.errors import InputError
from jaxctrl.base.numerics import times
from jaxctrl.base.tracing import cast, float_dtype, settled
from jaxctrl.core.system import Action, Observation, Observes, State, Time
from jaxctrl.models.linear_system import LinearDynamics, LinearSystem


class BilinearSystem(LinearDynamics):
    """`x' = A x + B u + w` and `y = (C0 + sum_i u[i] Cu[i]) x`, which is seen after acting.

    Args:
        A: an (n, n) matrix.
        B: an (n, m) matrix.
        C0: a (p, n) matrix, or None for zero.
        Cu: an (m, p, n) array. For `y = u'C x`, pass `C0=None` and `Cu=C[:, None]`.

    >>> print(jc.BilinearSystem(0.9, 1, 0.5, 2).sensor(jnp.array([3.0])))
    [[6.5]]
    """

    C0: Float[Array, "p n"]
    Cu: Float[Array, "m p n"]

    def __init__(self, A: Any, B: Any, C0: Any, Cu: Any):
        self.A, self.B, self.C0, self.Cu = _matrices(A, B, C0, Cu)

    @property
    def observation_dim(self) -> int:
        return self.C0.shape[-2]

    @property
    def observes(self) -> Observes:
        return "late output"

    @property
    def stacked(self) -> LinearSystem:
        """The linear plant whose outputs are `C0 x, Cu[0] x, Cu[1] x, ...`, for analysis."""
        return LinearSystem(self.A, self.B, jnp.vstack([self.C0, *self.Cu]))

    def sensor(self, u: Action) -> Float[Array, "p n"]:
        """The output matrix under this action."""
        return self.C0 + jnp.sum(u[:, None, None] * self.Cu, axis=0)

    def along(self, inputs: Any) -> LinearSystem:
        """The time-varying linear plant that it is under these inputs."""
        if inputs is None:
            raise InputError(
                "What a BilinearSystem's outputs show depends on its inputs: pass them."
            )
        sensors = jax.vmap(self.sensor)(as_series(inputs, "inputs", self.action_dim))
        return LinearSystem(self.A, self.B, sensors)

    def step(self, x: State, u: Action, w: State, t: Time) -> State:
        return self.predict(x, u) + w

    def observe(self, x: State, u: Action | None, t: Time) -> Observation:
        assert u is not None
        return times(self.sensor(u), x)


def as_bilinear_system(system: Any) -> BilinearSystem:
    """Refuse any other kind of model."""
    if not isinstance(system, BilinearSystem):
        raise InputError(
            f"system must be a BilinearSystem, but is a {type(system).__name__}. For a linear "
            "plant, use lqg."
        )
    return system


@settled
def _matrices(A: Any, B: Any, C0: Any, Cu: Any) -> tuple[Array, Array, Array, Array]:
    A = as_array(A, "A", ("n", "n"))
    B = as_array(B, "B", (len(A), "m"))
    n, m = B.shape
    Cu = as_array(Cu, "Cu", (m, "p", n))
    C0 = jnp.zeros(Cu.shape[1:], Cu.dtype) if C0 is None else as_array(C0, "C0", Cu.shape[1:])
    return cast((A, B, C0, Cu), float_dtype((A, B, C0, Cu)))
