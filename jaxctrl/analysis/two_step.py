"""The exact problem two steps from the end, under bilinear observations.

The last action is the separation principle's, so the cost is a function of the first alone.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_array
from jaxctrl.base.errors import InputError, checked
from jaxctrl.base.numerics import inverse_root
from jaxctrl.base.tracing import cast, compiled, settled
from jaxctrl.controllers.separation import BeliefProblem, belief_problem
from jaxctrl.core.cost import Cost, Scalar, as_cost
from jaxctrl.core.system import Action
from jaxctrl.estimation.belief import Belief, observed
from jaxctrl.linalg.implicit import as_root
from jaxctrl.models.bilinear_system import BilinearSystem
from jaxctrl.models.noise import GaussianNoise

_BISECTIONS = 100


class TwoStepCost(NamedTuple):
    """An expected cost, and its two parts.

    Attributes:
        control: the cost if the first output revealed the state. It is quadratic in the action.
        observation: what is lost because it does not.
    """

    total: Scalar
    control: Scalar
    observation: Scalar


class TwoStepSolution(NamedTuple):
    """The first action of a scalar plant.

    Attributes:
        optimal: an action of least cost. Where two tie, either.
        separation: the separation principle's action.
        critical_points: in rising order: a minimum, a maximum and a minimum, or one minimum and
            then NaN.
        costs: the expected cost at each of those.
    """

    optimal: Scalar
    separation: Scalar
    critical_points: Float[Array, "3"]
    costs: Float[Array, "3"]


@settled
def two_step_cost(
    system: BilinearSystem, cost: Any, noise: GaussianNoise, action: Any
) -> TwoStepCost:
    """The expected cost of two steps from the noise's prior: this action, and then the best one.

    Args:
        system: the plant.
        cost: a quadratic cost.
        noise: the noise, and the prior on the first state.
        action: the first action. Use `vmap` for a landscape.
    """
    problem = belief_problem(system, cost, noise, 2)
    return _cost(problem, as_cost(cost), as_array(action, "action", (system.action_dim,)))


@settled
def two_step_solution(system: BilinearSystem, cost: Any, noise: GaussianNoise) -> TwoStepSolution:
    """Every critical point of `two_step_cost`, for one state, one input and one noisy output.

    Raises:
        InputError: the plant is not scalar, or its output has no noise.
    """
    problem = belief_problem(system, cost, noise, 2)
    if system.Cu.shape != (1, 1, 1):
        raise InputError(
            f"The solution is for a scalar plant, but Cu has shape {system.Cu.shape}. Use "
            "BeliefPlanner with steps=2, or minimise two_step_cost."
        )
    error = InputError("Without measurement noise no action is best. Give a positive variance.")
    return checked(*_solution(problem, as_cost(cost)), error)


@compiled
def _cost(problem: BeliefProblem, cost: Cost, u: Action) -> TwoStepCost:
    system, mean, S = problem.system, problem.initial_mean, problem.initial_covariance
    A, P, (cost, u) = system.A, problem.schedule.P, cast((cost, u), system.A.dtype)
    first, second, end = jnp.arange(3, dtype=jnp.int32)
    process, weights = problem.noises(first)[0], cost.quadratic_weights(first)
    assert weights is not None

    x = system.predict(mean, u)
    last = problem.separation_action(x, second)
    on_average = cost(mean, u, first) + cost(x, last, second)
    on_average += cost.at_end(system.predict(x, last), end)
    spread = weights[: len(A), : len(A)] * S + P[0] * (A @ S @ A.T + process)
    spread += P[1] * problem.noises(second)[0] + problem.schedule.penalties[1] * process
    control = on_average + spread.sum()

    correction, _ = observed(Belief.of(mean, S), system.sensor(u), A, *problem.noises(first))
    observation = jnp.sum(problem.schedule.penalties[1] * (A @ correction.spread.covariance @ A.T))
    return TwoStepCost(control + observation, control, observation)


@compiled
def _solution(problem: BeliefProblem, cost: Cost) -> tuple[TwoStepSolution, Array]:
    """With z the sensor's signal-to-noise ratio, the cost is `W (u - u_SP)^2 + G / (1 + z^2)`.

    Its critical points solve `z - strength z / (1 + z^2)^2 = z_SP`. The left side has at most two
    turns, so the quintic has at most three real roots, and bisection finds each.
    """
    system, S, Sv = problem.system, problem.initial_covariance[0, 0], problem.noises(0)[1][0, 0]
    usual, sharpness = (
        problem.separation_action(problem.initial_mean, 0),
        S * inverse_root(S) * inverse_root(Sv),
    )
    centre, slope = sharpness * system.sensor(usual)[0, 0], sharpness * system.Cu[0, 0, 0]
    pull = (
        slope
        * S
        * (system.A**2 * problem.schedule.penalties[1] / problem.schedule.curvatures[0])[0, 0]
    )
    strength = pull * slope

    def bump(z: Array) -> Array:
        return z / (1 + z**2) ** 2

    def excess(z: Array) -> Array:
        return z - strength * bump(z) - centre

    zero = jnp.zeros_like(centre)
    turn = _bisect(lambda z: (1 + z**2) ** 3 - strength * (1 - 3 * z**2), zero, zero + 1)
    far = jnp.abs(centre) + strength ** (1 / 4) + 1
    ends = jax.lax.stop_gradient(jnp.stack([-far, -turn, turn, far]))
    three = (strength > 1) & (excess(ends[1]) > 0) & (excess(ends[2]) < 0)
    low, high = jnp.where(three, ends[:-1], ends[0]), jnp.where(three, ends[1:], ends[-1])
    rising = jnp.where(three, jnp.array([1, -1, 1], zero.dtype), 1)
    roots = as_root(excess, _bisect(lambda z: rising * excess(z), low, high))
    actions = jnp.sort(usual[0] + pull * bump(roots))
    costs = jax.vmap(lambda u: _cost(problem, cost, u[None]).total)(actions)
    # The minimum on the separation principle's side of the peak is the nearer, and so the lower.
    optimal = usual[0] + pull * bump(jnp.where(centre < 0, roots[0], roots[2]))
    real = three | (jnp.arange(3) == 0)
    points = (jnp.where(real, values, jnp.nan) for values in (actions, costs))
    return TwoStepSolution(optimal, usual[0], *points), Sv > 0


def _bisect(function: Any, low: Array, high: Array) -> Array:
    """Where a rising function crosses zero, or the nearer end."""

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        below = function(middle := (ends[0] + ends[1]) / 2) < 0
        return jnp.where(below, middle, ends[0]), jnp.where(below, ends[1], middle)

    return jax.lax.fori_loop(0, _BISECTIONS, halve, (low, high))[1]
