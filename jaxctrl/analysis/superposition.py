"""The runs of a linear plant on one disturbance, as departures from any one of them.

A search then steps through nothing but `dx' = (A - BK) dx + B v`, and charges all steps at once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxctrl.base.kernels import hot_loop
from jaxctrl.base.numerics import times
from jaxctrl.base.schedules import at_step, scan_schedule
from jaxctrl.controllers.quadratic import is_quadratic
from jaxctrl.core.controller import Controller
from jaxctrl.core.cost import Cost, CostView, Scalar, beside, least_slope
from jaxctrl.core.disturbance import Recorded
from jaxctrl.core.rollout import rollout
from jaxctrl.core.system import Action, State, Time
from jaxctrl.models.linear_system import LinearSystem

Actions = Float[Array, "T m"]


class Path(NamedTuple):
    states: Float[Array, "T+1 n"]
    actions: Actions


class Record(NamedTuple):
    """A plant, a cost, and everything that befell a run."""

    system: LinearSystem
    cost: Cost
    w: Float[Array, "T n"]
    x0: State | None
    sensor_errors: Float[Array, "T p"] | None

    def run(self, controller: Controller) -> Path:
        w = self.w if self.sensor_errors is None else Recorded(self.w, self.sensor_errors)
        run = rollout(self.system, controller, _free, w, x0=self.x0, record=Path._fields)
        return Path(run.states, run.actions)

    def depart(self, path: Path, K: Float[Array, "*T m n"], pushes: Actions) -> Path:
        """The run whose actions differ from the path's by `pushes - K dx`."""
        A, B, K = (
            x if x.ndim == 2 else x[: len(pushes)] for x in (self.system.A, self.system.B, K)
        )
        closed = jnp.subtract(*jnp.broadcast_arrays(A, jnp.einsum("...ij,...jk->...ik", B, K)))
        moves = jnp.pad(_response(closed, _each(B, pushes)), ((1, 0), (0, 0)))
        return Path(path.states + moves, path.actions + pushes - _each(K, moves[:-1]))

    def observations(self, path: Path) -> Float[Array, "T+1 p"]:
        """What the sensors give. The last is under no action."""
        time = jnp.arange(len(path.states), dtype=jnp.int32)
        is_late = self.system.observes == "late output"
        actions = jnp.pad(path.actions, ((0, 1), (0, 0))) if is_late else None
        seen = jax.vmap(self.system.observe)(path.states, actions, time)
        return seen if self.sensor_errors is None else seen + at_step(self.sensor_errors, 1, time)

    def total(self, path: Path) -> Scalar:
        cost = self.cost if is_quadratic(self.cost) else _OffKinks(self.cost)
        charged = self.observations(path) if cost.on_outputs else path.states
        time = jnp.arange(len(charged), dtype=jnp.int32)
        stages = jax.vmap(cost)(charged[:-1], path.actions, time[:-1])
        return stages.sum() + cost.at_end(charged[-1], time[-1])

    def pulls(self) -> Bool[Array, ""]:
        """Whether the cost slopes at the origin at any step."""
        n = self.system.observation_dim if self.cost.on_outputs else self.system.state_dim
        aside = beside(jnp.zeros(n + self.system.action_dim, self.w.dtype))
        slope = jax.grad(lambda z, t: self.cost(z[:n], z[n:], t))

        def at(t: Time) -> Array:
            return least_slope(jnp.stack([slope(aside, t), slope(-aside, t)]))

        return jnp.any(jax.vmap(at)(jnp.arange(len(self.w), dtype=jnp.int32)) != 0)


class _OffKinks(CostView):
    """A cost that is charged just beside each point, so that a kink leaves its gradient finite."""

    def __call__(self, x: State, u: Action, t: Time) -> Scalar:
        return self.cost(beside(x), beside(u), t)

    def at_end(self, x: State, t: Time) -> Scalar:
        return self.cost.at_end(beside(x), t)


def _free(x: State, u: Action, t: Time) -> float:
    return 0.0


def _each(matrix: Float[Array, "*T r c"], rows: Float[Array, "T c"]) -> Float[Array, "T r"]:
    return rows @ matrix.T if matrix.ndim == 2 else jax.vmap(times)(matrix, rows)


def _response(F: Float[Array, "*T n n"], pushes: Float[Array, "T n"]) -> Float[Array, "T n"]:
    """The states after each step of `x' = F x + push`, from rest.

    As a linear solve, its derivative in F is one product, and no sum inside a loop.
    """

    def forward(x: State, F: Array, push: State) -> tuple[State, State]:
        return (x := times(F, x) + push), x

    def backward(x: State, F: Array, push: State) -> tuple[State, State]:
        return times(F, x := x + push), x

    def solve(pushes: Array, reverse: bool) -> Array:
        step, matrix = (backward, F.mT) if reverse else (forward, F)
        rest = np.zeros(pushes.shape[1], pushes.dtype)
        return hot_loop(lambda: scan_schedule(step, rest, matrix, pushes, len(pushes), reverse)[1])

    return jax.lax.custom_linear_solve(
        lambda states: states - _each(F, jnp.pad(states[:-1], ((1, 0), (0, 0)))),
        pushes,
        solve=lambda _, pushes: solve(pushes, False),
        transpose_solve=lambda _, pushes: solve(pushes, True),
    )
