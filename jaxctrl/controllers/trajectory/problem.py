"""A finite-horizon control problem, and its derivatives along a trajectory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxctrl.base.kernels import hot_loop
from jaxctrl.base.numerics import times
from jaxctrl.core.controller import Controller
from jaxctrl.core.cost import Cost, Scalar
from jaxctrl.core.loop import LoopState, advance, terminal_cost
from jaxctrl.core.system import Action, State, System, Time
from jaxctrl.linalg.dense import Square
from jaxctrl.models.disturbances import Constant
from jaxctrl.models.saturation import Limits, clip

States = Float[Array, "T+1 n"]
Actions = Float[Array, "T m"]
Points = Float[Array, "T n+m"]
StageWeights = Float[Array, "T n+m n+m"]


class Trajectory(NamedTuple):
    """A run, and what is known of the optimum about it."""

    states: States
    actions: Actions
    costates: States  # the slope of the cost to go
    gains: Float[Array, "T m n"]
    held: Bool[Array, "T m"]  # the actions that stay on a limit


class Expansion(NamedTuple):
    """`dx' = A dx + B du + drift`, at a cost of `z' weights z + q' dx + r' du` for z = (dx, du)."""

    A: Float[Array, "T n n"]
    B: Float[Array, "T n m"]
    weights: StageWeights
    q: Float[Array, "T n"]
    r: Actions
    end: tuple[Square, State]  # the last state's weight and slope
    drift: Float[Array, "T n"]


class Problem(eqx.Module):
    """What to optimise. Whatever the user's functions captured is among its leaves."""

    transition: Callable[[State, Action, Time], tuple[State, Scalar]]
    terminal: Callable[[State], Scalar]
    x0: State
    time: Int[Array, " T"]
    limits: Limits | None

    def follow(self, about: Trajectory, actions: Actions) -> tuple[Trajectory, Array, Array]:
        """Play the actions with feedback about a trajectory: the run, its costs, and if finite."""

        def step(x: State, row: tuple) -> tuple[State, tuple]:
            planned, action, K, t = row
            u = clip(action - times(K, x - planned), self.limits)
            return self.transition(x, u, t)[0], (x, u)

        rows = about.states[:-1], actions, about.gains, self.time
        last, (states, played) = hot_loop(lambda: jax.lax.scan(step, self.x0, rows))
        states = jnp.concatenate([states, last[None]])
        costs = self.costs(states, played)
        finite = jnp.isfinite(costs.sum()) & jnp.isfinite(states).all()
        return about._replace(states=states, actions=played), costs, finite

    def costs(self, states: States, actions: Actions) -> Float[Array, " T+1"]:
        stages = jax.vmap(self.transition)(states[:-1], actions, self.time)[1]
        return jnp.append(stages, self.terminal(states[-1]))

    def slopes(self, states: States, actions: Actions) -> tuple[States, Actions]:
        return jax.grad(lambda z: self.costs(*z).sum())((states, actions))

    def expand(self, about: Trajectory) -> Expansion:
        """The linear-quadratic model that leaves out the curvature of the dynamics."""
        (states, actions), n = about[:2], len(self.x0)
        points = jnp.hstack([states[:-1], actions])
        reached, moves = _row_jacobians(lambda points: self._steps(points)[0], points)
        slopes, bends = _row_jacobians(jax.grad(lambda z: self._steps(z)[1].sum()), points)
        end = jax.hessian(self.terminal)(states[-1]) / 2, jax.grad(self.terminal)(states[-1])
        A, B, q, r = moves[..., :n], moves[..., n:], slopes[:, :n], slopes[:, n:]
        return Expansion(A, B, bends / 2, q, r, end, reached - states[1:])

    def bends(self, about: Trajectory) -> StageWeights:
        """What the curvature of the dynamics adds to the weights."""
        slopes = jax.grad(lambda points: jnp.sum(about.costates[1:] * self._steps(points)[0]) / 2)
        return _row_jacobians(slopes, jnp.hstack([about.states[:-1], about.actions]))[1]

    def _steps(self, points: Points) -> tuple[Float[Array, "T n"], Float[Array, " T"]]:
        n = len(self.x0)
        return jax.vmap(self.transition)(points[:, :n], points[:, n:], self.time)


class _Play(Controller):
    """Plays the action that is its state."""

    def act(self, state: Action, observation: Any, t: Time) -> tuple[Action, Action]:
        return state, state


def pose(
    system: System, cost: Cost, limits: Limits | None, x0: State, start: Time, steps: int
) -> Problem:
    """The problem of steering the undisturbed loop, for parts that have one dtype."""

    @jax.jit
    def transition(x: State, u: Action, t: Time) -> tuple[State, Scalar]:
        after, step = advance(system, _Play(), cost, Constant(0), LoopState(t, x, u, None, None))
        return after.x, step.cost

    def terminal(x: State) -> Scalar:
        return terminal_cost(
            system, cost, Constant(0), LoopState(start + steps, x, None, None, None)
        )

    start, u = jnp.int32(start), jnp.zeros(system.action_dim, x0.dtype)
    return Problem(
        eqx.filter_closure_convert(transition, x0, u, start),
        eqx.filter_closure_convert(terminal, x0),
        x0,
        start + jnp.arange(steps, dtype=jnp.int32),
        limits,
    )


def first_guess(x0: State, actions: Actions) -> Trajectory:
    """Actions without feedback, and a state that stays where it is."""
    states = jnp.broadcast_to(x0, (len(actions) + 1, len(x0)))
    gains = jnp.zeros((*actions.shape, len(x0)), x0.dtype)
    return Trajectory(
        states, actions, jnp.zeros_like(states), gains, jnp.zeros(actions.shape, bool)
    )


def _row_jacobians(rowwise: Callable[[Array], Any], points: Points) -> tuple[Any, Any]:
    """Each row's value and Jacobian. Time is the inner batch, as the long axis vectorises."""

    def along(direction: Array) -> tuple[Any, Any]:
        return jax.jvp(rowwise, (points,), (jnp.broadcast_to(direction, points.shape),))

    return jax.vmap(along, out_axes=(None, -1))(jnp.eye(points.shape[1], dtype=points.dtype))
