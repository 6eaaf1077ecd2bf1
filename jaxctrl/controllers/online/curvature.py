"""LQR's account of a loop, from which the default learner takes the shape of every cost."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.schedules import at_step, shortest
from jaxctrl.controllers.lqr import finite_horizon
from jaxctrl.controllers.online.design import Design
from jaxctrl.controllers.online.nominal import stand_in_for
from jaxctrl.controllers.quadratic import (
    QuadraticModel,
    Weights,
    is_definite,
    is_quadratic,
    optimal_model,
)
from jaxctrl.core.cost import Cost
from jaxctrl.core.system import Time
from jaxctrl.linalg.dense import inverse
from jaxctrl.models.linear_system import LinearSystem


class Curvature(eqx.Module):
    """With `V(x) = x'Px` for LQR's P, and z for (x, u), a step changes V by `z'Gz + 2 z'Ew + ...`.

    Added to the quadratic cost, that leaves `z'(weights + G)z = |u + K x|^2` in the norm of
    `R + B'PB`, so an action is charged at once for all that it will do.

    Attributes:
        inverse: of `R + B'PB`.
        gain_error: LQR's gain less the loop's own, if they differ.
    """

    weights: Weights
    dynamics: Float[Array, "*T n n+m"]
    G: Float[Array, "*T n+m n+m"]
    E: Float[Array, "*T n+m n"]
    inverse: Float[Array, "m m"]
    gain_error: Float[Array, "*T m n"] | None

    def at(self, t: Time) -> "Curvature":
        return jax.tree.map(lambda matrix: at_step(matrix, 2, t), self)


def loop_curvature(design: Design) -> Curvature:
    system, cost, model = design.observer.system, design.state_cost, design.model
    # The gain's unit weights may be far from the cost's own, which the curvature has to follow.
    own = None if is_quadratic(cost) else stand_in_for(system, cost)
    best, is_lqr = model, design.K_is_lqr and own is None
    if not is_lqr:
        best = _optimal(system, design.quadratic if own is None else own, model)

    def at(t: Time) -> tuple[Array, Array, Array, Array | None]:
        now = system.at(t)
        K, P, W, own_K = (at_step(x, 2, t) for x in (best.K, best.P, best.curvature, model.K))
        departure = jnp.hstack([K, jnp.eye(len(K), dtype=K.dtype)])
        dynamics, G = jnp.hstack([now.A, now.B]), departure.T @ W @ departure - best.weights
        return dynamics, G, dynamics.T @ P, None if is_lqr else K - own_K

    if system.steps is None:
        matrices, price = at(jnp.int32(0)), best.curvature
    else:
        time = jnp.arange(len(best.P), dtype=jnp.int32)
        matrices, price = jax.vmap(at)(time), best.curvature.mean(axis=0)
    dynamics, G, E, gain_error = matrices
    return Curvature(best.weights, dynamics, G, E, inverse(price), gain_error)


def _optimal(system: LinearSystem, cost: Cost, model: QuadraticModel) -> QuadraticModel:
    weights = cost.quadratic_weights()
    assert weights is not None
    if system.steps is None:
        best = optimal_model(system, weights.astype(model.P.dtype))[0]
    else:
        schedule = finite_horizon(system, cost, shortest([system.steps, cost.steps]) or 0)
        return QuadraticModel(schedule.K, weights, schedule.P, schedule.curvatures)
    # LQR has no gain if the weights ignore a mode on the unit circle. K then has to do.
    found = is_definite(best.curvature)
    return jax.tree.map(lambda best, given: jnp.where(found, best, given), best, model)
