"""The linear-quadratic regulator, and the quadratic model of a closed loop that others build on."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_array
from jaxctrl.base.errors import InputError, StabilityError, checked
from jaxctrl.base.numerics import symmetric
from jaxctrl.base.tracing import cast, compiled, float_dtype, settled
from jaxctrl.controllers.linear import Gain, LinearController
from jaxctrl.core.cost import Cost, as_cost
from jaxctrl.linalg.certificate import UNSTABLE_GAIN
from jaxctrl.linalg.lyapunov import Square, lyapunov
from jaxctrl.linalg.riccati import NO_STABILISING_GAIN, riccati_step, stabilising_solution
from jaxctrl.models.linear_system import LinearSystem, as_linear_system

Weights = Float[Array, "n+m n+m"]


class QuadraticModel(eqx.Module):
    """A stabilising gain, and what it costs under the weights `[[Q, S], [S', R]]`.

    Attributes:
        P: the cost to go under K.
        curvature: `R + B'PB`, the price of departing from `u = -K x` for one step.
    """

    K: Gain
    weights: Weights
    P: Square
    curvature: Float[Array, "m m"]


@settled
def lqr(system: LinearSystem, cost: Any) -> LinearController:
    """The controller `u = -K x` of least quadratic cost over an infinite horizon.

    A constant reference gives it the `offset` that settles at the cheapest steady state. The
    terminal weight plays no part.

    Raises:
        InputError: the cost is not quadratic, or varies in time.
        StabilityError: the plant cannot be stabilised. Under a transformation K is NaN instead.
    """
    cost = as_cost(cost)
    if not _is_quadratic(cost) or cost.steps is not None:
        raise InputError("lqr needs a QuadraticCost that is constant in time. GPC takes any cost.")
    model = quadratic_model(system, cost)
    return LinearController(model.K, _offset(system, cost, model) if cost.has_target else None)


@settled
def quadratic_model(system: LinearSystem, cost: Cost | None, K: Any = None) -> QuadraticModel:
    """Model a closed loop with the cost's weights if it is quadratic, and unit weights if not.

    K is LQR's for those weights unless it is given.
    """
    n, m = as_linear_system(system).B.shape
    if cost is not None:
        # Tracing the cost checks its shapes against the plant's.
        x, u = (jax.ShapeDtypeStruct((size,), system.A.dtype) for size in (n, m))
        eqx.filter_eval_shape(_evaluate, cost, x, u)
    given = None if K is None else as_array(K, "K", (m, n))
    model, stable, has_minimum = _design(system, cost if _is_quadratic(cost) else None, given)
    model = checked(
        model, stable, StabilityError(NO_STABILISING_GAIN if K is None else UNSTABLE_GAIN)
    )
    flat = InputError("R + B'PB is not positive definite, so no action is best. Increase R.")
    return checked(model, has_minimum, flat)


def _evaluate(cost: Cost, x: Array, u: Array) -> Array:
    return cost(x, u, jnp.int32(0))


def _is_quadratic(cost: Cost | None) -> bool:
    return (
        cost is not None and eqx.filter_eval_shape(type(cost).quadratic_weights, cost) is not None
    )


def lqr_gain(system: LinearSystem, weights: Weights) -> Gain:
    """LQR's gain for checked arrays of one dtype. NaN where there is none."""
    n = system.state_dim
    problem = system.A, system.B, weights[:n, :n], weights[n:, n:], weights[:n, n:]
    return riccati_step(stabilising_solution(*problem), *problem)[1]


def weigh_gain(system: LinearSystem, weights: Weights, K: Gain) -> QuadraticModel:
    """The model for checked arrays of one dtype. NaN where K does not stabilise."""
    n = system.state_dim
    closed = jnp.vstack([jnp.eye(n, dtype=K.dtype), -K])
    P = symmetric(lyapunov(system.A - system.B @ K, closed.T @ weights @ closed))
    return QuadraticModel(K, weights, P, symmetric(weights[n:, n:] + system.B.T @ P @ system.B))


@compiled
def _design(
    system: LinearSystem, cost: Cost | None, K: Gain | None
) -> tuple[QuadraticModel, Array, Array]:
    dtype = float_dtype(system)
    system, cost, K = cast((system, cost, K), dtype)
    n, m = system.B.shape
    weights = None if cost is None else cost.quadratic_weights()
    weights = jnp.eye(n + m, dtype=dtype) if weights is None else weights
    model = weigh_gain(system, weights, lqr_gain(system, weights) if K is None else K)
    has_minimum = jnp.isfinite(jnp.linalg.cholesky(model.curvature)).all()
    return model, jnp.isfinite(model.P).all(), has_minimum


@compiled
def _offset(system: LinearSystem, cost: Cost, model: QuadraticModel) -> Array:
    A, B, K = system.A, system.B, model.K
    origin = jnp.zeros_like(K[0]), jnp.zeros_like(B[0])
    q, r = jax.grad(lambda z: _evaluate(cast(cost, K.dtype), *z))(origin)
    slope_to_go = jnp.linalg.solve(jnp.eye(len(A), dtype=A.dtype) - (A - B @ K).T, q - K.T @ r)
    return -jnp.linalg.solve(model.curvature, r + B.T @ slope_to_go) / 2
