"""Least squares for A and B, one transition at a time."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.base.checks import as_count, as_positive, read_array
from jaxctrl.base.errors import InputError, checked
from jaxctrl.base.kernels import hot_loop
from jaxctrl.base.numerics import RunningSum, ratio
from jaxctrl.base.tracing import compiled, precise, settled
from jaxctrl.identification.dynamics import NOT_EXCITED
from jaxctrl.linalg.dense import Square, diagonal, inverse, product
from jaxctrl.linalg.least_squares import is_determined
from jaxctrl.models.linear_system import LinearSystem


class Triangle(NamedTuple):
    """The triangular factor of a stream of rows, by Gentleman and Kung's systolic array.

    A row of k regressors and n targets meets one row of the factor at each step, so that a step's
    Givens rotations are independent. What is left of its targets at the end is its residual.
    """

    factor: RunningSum  # compensated, or a long record's rows would be lost in its rounding
    pending: Float[Array, "k k+n"]
    squares: Float[Array, "n n"]  # the residuals' Gram matrix

    def pushed(self, row: Float[Array, " k+n"], fade: Any) -> "Triangle":
        """The triangle with one more row, after the earlier ones are multiplied by `fade`."""
        factor, rows, k = self.factor.scaled(fade), fade * self.pending, len(self.pending)
        own, met = (diagonal(x[:, :k])[:, None] for x in (factor.total, rows))
        size = jnp.hypot(own, met)
        cos, sin = ratio(own, size, otherwise=1), ratio(met, size)
        passed = jnp.triu(cos * rows - sin * factor.total, 1)
        factor = factor.add(sin * rows - sin**2 / (1 + cos) * factor.total)
        squares = fade**2 * self.squares + jnp.outer(passed[-1, k:], passed[-1, k:])
        return Triangle(factor, jnp.vstack([row, passed[:-1]]), squares)

    def finished(self) -> "Triangle":
        """The triangle once every pending row has gone through."""
        zero = jnp.zeros_like(self.pending[0])
        return jax.lax.fori_loop(0, len(self.pending), lambda _, x: x.pushed(zero, 1), self)

    def extents(self) -> Float[Array, " k"]:
        """The size of what earlier regressors leave of each, up to a lag of a step for each."""
        k = len(self.pending)
        return jnp.hypot(diagonal(self.factor.total[:, :k]), diagonal(self.pending[:, :k]))


class RecursiveDynamics(eqx.Module):
    """The fit of `identify_dynamics`, in constant memory. It can be the carry of a scan.

    It keeps the triangular factor of the data, so it needs no prior and holds up in float32. The
    estimate has exact derivatives in the data and in `forgetting`.

    Args:
        state_dim: the number of states.
        action_dim: the number of inputs.
        forgetting: a transition's weight falls by this factor a step, to follow a drifting plant.

    >>> fit = jc.RecursiveDynamics(1, 1).update(0, 1, 2).update(2, 0, 1)
    >>> print(fit.system.A, fit.system.B)
    [[0.5]] [[2.]]
    """

    triangle: Triangle
    gram: Square  # carries the derivatives, which a singular factor does not have
    forgetting: Float[Array, ""]
    state_dim: int = eqx.field(static=True)

    def __init__(self, state_dim: int, action_dim: int, *, forgetting: Any = 1.0):
        self.state_dim = n = as_count(state_dim, "state_dim", least=1)
        k = n + as_count(action_dim, "action_dim")
        self.gram, zero = jnp.zeros((k + n, k + n)), jnp.zeros((k, k + n))
        self.triangle = Triangle(RunningSum(zero, zero), zero, jnp.zeros((n, n)))
        forgetting = as_positive(forgetting, "forgetting")
        error = InputError("forgetting must be at most 1.")
        self.forgetting = checked(forgetting, forgetting <= 1, error)

    @settled
    def update(self, x: Any, u: Any, next_x: Any) -> "RecursiveDynamics":
        """The fit with one more transition: the action u took the state from x to `next_x`."""
        n = self.state_dim
        x, next_x = read_array(x, "x", (n,)), read_array(next_x, "next_x", (n,))
        return _updated(self, x, read_array(u, "u", (len(self.gram) - 2 * n,)), next_x)

    @property
    def system(self) -> LinearSystem:
        """The estimate so far. It fails as `identify_dynamics` does until the data determine it."""
        A, B, _, excited = solved(self)
        error = InputError(f"{NOT_EXCITED} It takes at least {sum(B.shape)} steps.")
        return LinearSystem(*checked((A, B), excited, error))


@compiled
def _updated(fit: RecursiveDynamics, *transition: Array) -> RecursiveDynamics:
    row = jnp.concatenate(transition).astype(fit.gram.dtype)
    forgetting = fit.forgetting.astype(row.dtype)
    triangle, fixed_row, fixed_forgetting = jax.lax.stop_gradient((fit.triangle, row, forgetting))
    triangle = hot_loop(lambda: triangle.pushed(fixed_row, jnp.sqrt(fixed_forgetting)))
    gram = forgetting * fit.gram + jnp.outer(row, row)
    return eqx.tree_at(lambda fit: (fit.triangle, fit.gram), fit, (triangle, gram))


class _Solution(NamedTuple):
    coefficients: Float[Array, "n+m n"]
    inverse_gram: Float[Array, "n+m n+m"]
    squares: Float[Array, "n n"]


@compiled
def solved(fit: RecursiveDynamics) -> tuple[Square, Array, Square, Bool[Array, ""]]:
    """A, B, the residuals' Gram matrix, and whether the data determine them."""
    n, ((factor, _), _, squares) = fit.state_dim, jax.lax.stop_gradient(fit.triangle).finished()
    triangle, targets = factor[:, :-n], factor[:, -n:]
    excited = is_determined(ratio(diagonal(triangle), jnp.abs(triangle).max(axis=0)).min())
    root = inverse(jnp.where(excited, triangle, jnp.eye(len(triangle), dtype=factor.dtype)))
    known = _Solution(product(root, targets), product(root, root.T), squares)
    coefficients, _, squares = _linearised(known, fit.gram)
    return coefficients[:n].T, coefficients[n:].T, squares, excited


@jax.custom_jvp
def _linearised(known: _Solution, gram: Square) -> _Solution:
    """The `known` solution of the normal equations, with its derivatives in their matrix."""
    return known


@_linearised.defjvp
@precise
def _(primals: tuple, tangents: tuple) -> tuple[_Solution, _Solution]:
    coefficients, P, squares = known = _linearised(*primals)
    k, change = len(P), tangents[1]
    residual = jnp.vstack([-coefficients, jnp.eye(len(squares), dtype=P.dtype)])
    pull = change @ residual
    return known, _Solution(P @ pull[:k], -P @ change[:k, :k] @ P, residual.T @ pull)
