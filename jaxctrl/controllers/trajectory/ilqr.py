"""The iterative linear-quadratic regulator."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxctrl.base.checks import as_array, as_count, as_series, check_covers, with_shape
from jaxctrl.base.errors import DivergenceError, InputError, is_traced, nan_unless
from jaxctrl.base.numerics import times
from jaxctrl.base.tracing import cast, compiled, constant, float_dtype
from jaxctrl.controllers.linear import LinearController
from jaxctrl.controllers.trajectory.implicit import as_optimum, optimal_gains
from jaxctrl.controllers.trajectory.problem import Actions, States, first_guess, pose
from jaxctrl.controllers.trajectory.search import search
from jaxctrl.core.cost import Cost, Scalar, as_any_cost
from jaxctrl.core.system import System, as_system
from jaxctrl.models.saturation import Limits, within

MOST_ITERATIONS = 1000


class Plan(eqx.Module):
    """A locally optimal run. Under a transformation its numbers are NaN unless `ok`.

    Attributes:
        K: how the best action changes with the state, `du = -K dx`. It is zero on a limit.
        ok: whether the search converged. An eager call raises instead of returning False.
    """

    states: States
    actions: Actions
    total_cost: Scalar
    K: Float[Array, "T m n"]
    iterations: Int[Array, ""]
    ok: Bool[Array, ""]

    @property
    def controller(self) -> LinearController:
        """Follows the plan with feedback, `u_t = actions[t] - K[t] (x_t - states[t])`.

        It does not clip, so only a `Saturated` plant keeps its corrections within limits.
        """
        return LinearController(self.K, _offsets(self))


def ilqr(
    system: System,
    cost: Any,
    x0: Any,
    *,
    steps: int | None = None,
    limits: Any = None,
    guess: Any = None,
    iterations: int = MOST_ITERATIONS,
) -> Plan:
    """The actions that are locally best for an undisturbed run from `x0`.

    The plan's derivatives, in whatever the plant, the cost, the limits and `x0` are made of, are
    those of the exact optimum. They cost about one iteration, however many the search took.

    Args:
        system: any plant.
        cost: a `Cost` or a function of (x, u, t), with a continuous gradient. An `OutputCost`
            is charged on the outputs without noise.
        x0: the first state.
        steps: the horizon; by default the length of `guess`.
        limits: a pair (low, high) that bounds the actions, as do those of a `Saturated` plant.
        guess: the (T, m) actions to start from, which decide among local minima. By default it
            starts from no action or from LQR at `x0`, whichever costs less.
        iterations: the most that the search may take.

    Raises:
        DivergenceError: the search did not reach a strict local minimum. Under a transformation
            that plan alone is NaN.
    """
    system, cost, limits = read_problem(system, cost, limits)
    x0, m = system.admit(as_array(x0, "x0", (system.state_dim,))), system.action_dim
    if steps is None and guess is None:
        raise InputError("ilqr needs a horizon: pass steps, or a guess with a row for each step.")
    guess = None if guess is None else as_series(guess, "guess", m)
    rows = None if guess is None else as_count(len(guess), "The number of rows in guess", least=1)
    steps = as_count(rows if steps is None else steps, "steps", least=1)
    guess = None if guess is None else with_shape(guess, "guess", (steps, m))
    check_covers(steps, {"system": system.steps, "cost": cost.steps})
    iterations = as_count(iterations, "iterations", least=1)
    plan, finite = _plan((system, cost, limits, x0, guess), steps, np.int32(iterations))
    if not is_traced(plan) and not plan.ok:
        if not finite:
            raise DivergenceError(
                "iLQR found no run with a finite cost to start from. Pass a guess under which the "
                "plant and the cost stay finite."
            )
        raise DivergenceError(
            f"iLQR found no strict minimum in {plan.iterations} of its {iterations} iterations. "
            "The plant and the cost must be finite and smooth, so use HuberCost for L1Cost, and "
            "every action must have a price or a limit. If so, give a guess or more iterations."
        )
    return plan


def read_problem(system: Any, cost: Any, limits: Any) -> tuple[System, Cost, Limits | None]:
    """The plant behind any saturation, the cost, and the limits that apply to the actions."""
    if as_system(system).action_dim == 0:
        raise InputError("system has no inputs to control it with.")
    system, limits = within(system, limits, "limits")
    return system, as_any_cost(cost), limits


@compiled
def _plan(given: tuple, steps: int, iterations: Any) -> tuple[Plan, Array]:
    """The plan, and whether the search met any finite run."""
    dtype = float_dtype((given[0], given[3]))
    system, cost, limits, x0, actions = cast(given, dtype)
    blind, problem = actions is None, pose(system, cost, limits, x0, jnp.int32(0), steps)
    guess = first_guess(x0, jnp.zeros((steps, system.action_dim), dtype) if blind else actions)
    # The second confirmation finds the gains at the final trajectory.
    found, ok = search(*constant((problem, guess)), iterations, confirmations=2, blind=blind)
    problem = nan_unless(ok, problem)  # so that every derivative of a failure is NaN
    best = as_optimum(problem, found.trajectory)
    total = problem.costs(best.states, best.actions).sum()
    plan = Plan(
        best.states, best.actions, total, optimal_gains(problem, best), found.iterations, ok
    )
    return nan_unless(ok, plan), jnp.isfinite(found.costs).all()


@compiled
def _offsets(plan: Plan) -> Actions:
    return plan.actions + jax.vmap(times)(plan.K, plan.states[:-1])
