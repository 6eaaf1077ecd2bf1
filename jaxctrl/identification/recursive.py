"""Least squares for A and B, one transition at a time."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.base.checks import as_array, as_count, as_positive
from jaxctrl.base.errors import InputError, checked
from jaxctrl.base.numerics import ratio
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.identification.dynamics import NOT_EXCITED, least_independence
from jaxctrl.linalg.dense import diagonal, solve
from jaxctrl.models.linear_system import LinearSystem


class RecursiveDynamics(eqx.Module):
    """The fit of `identify_dynamics`, in constant memory. It can be the carry of a scan.

    It keeps the triangular factor of the data, so it needs no prior and holds up in float32.

    Args:
        state_dim: the number of states.
        action_dim: the number of inputs.
        forgetting: a transition's weight falls by this factor a step, to follow a drifting plant.
    """

    factor: Float[Array, "n+m+n n+m+n"]
    forgetting: Float[Array, ""]
    state_dim: int = eqx.field(static=True)

    def __init__(self, state_dim: int, action_dim: int, forgetting: Any = 1.0):
        self.state_dim = as_count(state_dim, "state_dim", least=1)
        size = 2 * self.state_dim + as_count(action_dim, "action_dim")
        self.factor = jnp.zeros((size, size))
        forgetting = as_positive(forgetting, "forgetting")
        error = InputError("forgetting must be at most 1.")
        self.forgetting = checked(forgetting, forgetting <= 1, error)

    @settled
    def update(self, x: Any, u: Any, next_x: Any) -> "RecursiveDynamics":
        """The fit with one more transition."""
        n = self.state_dim
        x, next_x = as_array(x, "x", (n,)), as_array(next_x, "next_x", (n,))
        return _updated(self, x, as_array(u, "u", (len(self.factor) - 2 * n,)), next_x)

    @property
    def system(self) -> LinearSystem:
        """The estimate so far. It fails as `identify_dynamics` does until the data determine it."""
        A, B, excited = solved(self)
        needed = len(self.factor) - self.state_dim
        error = InputError(f"{NOT_EXCITED} It takes at least {needed} steps.")
        return LinearSystem(*checked((A, B), excited, error))


@compiled
def _updated(fit: RecursiveDynamics, *transition: Array) -> RecursiveDynamics:
    """Rotate a row of data into the factor, by Givens's method."""

    def rotate(row: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
        k, own = given
        size = jnp.hypot(own[k], row[k])
        cos, sin = ratio(own[k], size, otherwise=1), ratio(row[k], size)
        return (cos * row - sin * own).at[k].set(0), cos * own + sin * row

    faded = fit.factor * jnp.sqrt(fit.forgetting)
    row = jnp.concatenate(transition).astype(faded.dtype)
    _, factor = jax.lax.scan(rotate, row, (jnp.arange(len(faded)), faded))
    return eqx.tree_at(lambda fit: fit.factor, fit, factor)


@compiled
def solved(fit: RecursiveDynamics) -> tuple[Array, Array, Bool[Array, ""]]:
    """A, B, and whether the data determine them."""
    n, dtype = fit.state_dim, fit.factor.dtype
    triangle, targets = fit.factor[:-n, :-n], fit.factor[:-n, -n:]
    sizes = jnp.abs(triangle).max(axis=0)
    excited = jnp.all(diagonal(triangle) > least_independence(dtype) * sizes)
    triangle = jnp.where(excited, triangle, jnp.eye(len(triangle), dtype=dtype))
    coefficients = solve(triangle, targets).T
    return coefficients[:, :n], coefficients[:, n:], excited
