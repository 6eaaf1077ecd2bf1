"""The derivatives of an optimal trajectory, which follow from its staying optimal.

The Lagrangian's gradient in the states, the free actions and the costates is zero. Its Hessian is
that of a linear-quadratic problem, so one sweep inverts it, however unstable the plant.
"""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxctrl.base.kernels import hot_loop
from jaxctrl.base.numerics import times
from jaxctrl.base.shortcuts import change_in
from jaxctrl.base.tracing import constant, precise
from jaxctrl.controllers.trajectory.problem import Actions, Expansion, Problem, States, Trajectory
from jaxctrl.controllers.trajectory.sweep import sweep
from jaxctrl.core.cost import Scalar
from jaxctrl.core.system import State

Point = tuple[States, Actions, States]


def as_optimum(problem: Problem, found: Trajectory) -> Trajectory:
    """Give a solution's states, actions and costates their derivatives, to any order."""
    states, actions, costates = _stationary(problem, found)
    return Trajectory(states, _on_limits(problem, found, actions), costates, *found[3:])


@eqx.filter_custom_jvp
def optimal_gains(problem: Problem, optimum: Trajectory) -> Array:
    """The gains that the search found, with their derivatives."""
    return optimum.gains


@optimal_gains.def_jvp
@precise
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    def gains(problem: Problem, optimum: Trajectory) -> Array:
        return sweep(_exact(problem, optimum), optimum.actions, held=optimum.held).gains

    return optimal_gains(*primals), change_in(gains, primals, tangents)


@eqx.filter_custom_jvp
def _stationary(problem: Problem, found: Trajectory) -> Point:
    return found[:3]


@_stationary.def_jvp
@precise
def _(primals: tuple, tangents: tuple) -> tuple[Point, Point]:
    (problem, found), point = primals, _stationary(*primals)
    # As one vector, since JAX cannot transpose a solve if a part of its right side is constant.
    flat, unflatten = ravel_pytree(point)

    def gradient(problem: Problem, found: Trajectory, flat: Array) -> Array:
        return jax.grad(lambda flat: _lagrangian(unflatten(flat), problem, found))(flat)

    def solve(_: Any, push: Array) -> Array:
        return ravel_pytree(_newton_step(model, found.held, unflatten(push)))[0]

    push = change_in(gradient, (problem, found, flat), tangents[:1])
    model, hessian = _exact(*constant(primals)), jax.linearize(partial(gradient, *primals), flat)[1]
    return point, unflatten(jax.lax.custom_linear_solve(hessian, -push, solve, symmetric=True))


def _lagrangian(point: Point, problem: Problem, found: Trajectory) -> Scalar:
    states, actions, costates = point
    actions = _on_limits(problem, found, actions)
    reached, costs = jax.vmap(problem.transition)(states[:-1], actions, problem.time)
    gaps = jnp.vstack([problem.x0, reached]) - states
    return costs.sum() + problem.terminal(states[-1]) + jnp.sum(costates * gaps)


def _on_limits(problem: Problem, found: Trajectory, actions: Actions) -> Actions:
    """The actions, of which the held ones move only with their limits."""
    fixed = found.actions
    for limit in problem.limits or ():
        fixed = jnp.where(found.actions == limit[None], limit[None], fixed)
    return jnp.where(found.held, fixed, actions)


def _exact(problem: Problem, about: Trajectory) -> Expansion:
    model = problem.expand(about)
    return model._replace(weights=model.weights + problem.bends(about))


@precise
def _newton_step(model: Expansion, held: Array, push: Point) -> Point:
    """The move that changes the Lagrangian's gradient by `push`."""
    q, r, gaps = jax.tree.map(jnp.negative, push)
    model = model._replace(q=q[:-1], r=r, end=(model.end[0], q[-1]), drift=gaps[1:])
    best = sweep(model, jnp.zeros_like(r), held=held)

    def step(dx: State, row: tuple) -> tuple[State, tuple]:
        A, B, drift, goal, K = row
        du = goal - times(K, dx)
        return times(A, dx) + times(B, du) + drift, (dx, du)

    rows = model.A, model.B, model.drift, best.goals, best.gains
    last, (moves, changes) = hot_loop(lambda: jax.lax.scan(step, gaps[0], rows))
    moves = jnp.vstack([moves, last])
    return moves, changes, best.costates(moves)
