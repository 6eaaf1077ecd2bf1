"""Model predictive control."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import InputError, nan_unless
from jaxctrl.base.schedules import shortest
from jaxctrl.base.tracing import constant, float_dtype
from jaxctrl.controllers.trajectory.ilqr import MOST_ITERATIONS, read_problem
from jaxctrl.controllers.trajectory.implicit import as_optimum
from jaxctrl.controllers.trajectory.problem import Trajectory, first_guess, pose
from jaxctrl.controllers.trajectory.search import search
from jaxctrl.core.controller import Controller, Feedback
from jaxctrl.core.cost import Cost, Scalar
from jaxctrl.core.system import Action, Observes, State, System, Time
from jaxctrl.models.saturation import Limits


class MPCState(NamedTuple):
    """The last plan, and counts over the run."""

    plan: Trajectory
    converged: Bool[Array, ""]
    largest_cost: Scalar
    iterations: Int[Array, ""]
    unconverged: Int[Array, ""]


class MPC(Controller):
    """Plans ahead with `ilqr` at every step, starting from its last plan, and plays one action.

    Args:
        system: the controller's model, whose state is seen.
        cost: a smooth cost. Its terminal part is charged at the end of each plan.
        lookahead: how many steps a plan covers. What varies in time holds its last value.
        limits: a pair (low, high) that bounds the actions, as do those of a `Saturated` model.
        iterations: a budget for each step, after which it plays the best plan so far. Its state
            counts those steps in `unconverged`, and their derivatives are NaN. Without a budget, a
            search that does not converge gives an action of NaN, and the run fails.
    """

    system: System
    cost: Cost
    limits: Limits | None
    lookahead: int = eqx.field(static=True)
    iterations: int | None = eqx.field(static=True)

    def __init__(
        self,
        system: System,
        cost: Any,
        *,
        lookahead: int,
        limits: Any = None,
        iterations: int | None = None,
    ):
        self.system, self.cost, self.limits = read_problem(system, cost, limits)
        # A driver cannot tell an output from a state, so this is the only place to notice.
        if self.system.observes != "state":
            raise InputError(
                "MPC needs the state, but system has outputs. If you measure or estimate the "
                "state, leave C or output= out of system. To act on outputs, use lqg or GRC."
            )
        self.lookahead = as_count(lookahead, "lookahead", least=1)
        self.iterations = None if iterations is None else as_count(iterations, "iterations", 1)

    @property
    def accepts(self) -> tuple[Observes, ...]:
        return ("state",)

    @property
    def dims(self) -> tuple[int, int]:
        return self.system.state_dim, self.system.action_dim

    @property
    def steps(self) -> int | None:
        return shortest([self.system.steps, self.cost.steps])

    def init(self) -> MPCState:
        (n, m), dtype, zero = self.dims, float_dtype(self.system), jnp.int32(0)
        plan = first_guess(jnp.zeros(n, dtype), jnp.zeros((self.lookahead, m), dtype))
        return MPCState(plan, jnp.bool_(False), jnp.zeros((), dtype), zero, zero)

    def act(self, state: MPCState, observation: State, t: Time) -> tuple[Action, MPCState]:
        problem = pose(self.system, self.cost, self.limits, observation, t, self.lookahead)
        found, ok = search(
            *constant((problem, state.plan)),
            self.iterations or MOST_ITERATIONS,
            blind=state.iterations == 0,
            near=state.converged,
            usual=state.largest_cost,
        )
        u = as_optimum(problem, found.trajectory).actions[0]
        size = jnp.abs(found.costs).sum()
        usable = ok if self.iterations is None else jnp.isfinite(size)
        return nan_unless(usable, _differentiable_if(ok, u)), MPCState(
            found.trajectory,
            ok,
            jnp.maximum(state.largest_cost, jnp.where(ok, size, 0)),
            state.iterations + found.iterations,
            state.unconverged + ~ok,
        )

    def update(self, state: MPCState, feedback: Feedback) -> MPCState:
        rest = jax.tree.map(lambda series: jnp.concatenate([series[1:], series[-1:]]), state.plan)
        return state._replace(plan=rest)


@jax.custom_jvp
def _differentiable_if(ok: Bool[Array, ""], u: Action) -> Action:
    """`u`, whose derivative is NaN unless `ok`."""
    return u


@_differentiable_if.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Action, Action]:
    return primals[1], nan_unless(primals[0], tangents[1])
