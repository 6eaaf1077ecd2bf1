"""Control that plans what its actions will reveal.

With LQR's gains `K_t` and curvatures `W_t`, every policy costs a constant plus

    E sum_t  d_t' W_t d_t + tr(K_t' W_t K_t S_t),

where `d_t` is the action's departure from the separation principle's and `S_t` is the belief's
covariance. The planner chooses departures to lower this over its lookahead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxctrl.base.checks import as_count
from jaxctrl.base.errors import InputError, checked
from jaxctrl.base.numerics import inverse_root, ratio, times
from jaxctrl.base.tracing import compiled, settled
from jaxctrl.controllers.quadratic import is_definite
from jaxctrl.controllers.separation import BeliefController, BeliefProblem, belief_problem
from jaxctrl.core.controller import Feedback
from jaxctrl.core.cost import Scalar
from jaxctrl.core.system import Action, State, Time
from jaxctrl.estimation.belief import Belief
from jaxctrl.estimation.step import Spread, condition, propagate
from jaxctrl.linalg.dense import Square, cholesky, diagonal, product
from jaxctrl.models.bilinear_system import BilinearSystem
from jaxctrl.models.noise import GaussianNoise

# Departures, in units in which each costs its squared length.
Plan = Float[Array, "lookahead m"]

# A trial departure costs the square of this share of what ignorance does at its step.
_PROBE = 0.3
_FULL_PLAN = 15  # steps; a shorter plan gets more effort


class PlannerState(NamedTuple):
    """A belief, and what is left of the last plan."""

    belief: Belief
    plan: Plan

    @property
    def mean(self) -> State:
        return self.belief.mean

    @property
    def covariance(self) -> Square:
        return self.belief.covariance


class _Stage(NamedTuple):
    t: Int[Array, "*T"]
    unit: Float[Array, "*T m m"]  # the departure that a plan's entries stand for
    penalty: Float[Array, "*T n n"]  # on the covariance after this step


class BeliefPlanner(BeliefController):
    """Receding-horizon control that pays for information when it is worth the price.

    Each step improves four plans through the filter's covariance: no departure, the rest of the
    last plan, and a probe in each of two opposite directions. It plays the best one's first action.
    Its state has the belief's `mean` and `covariance`.

    Args:
        system: the model.
        cost: a quadratic cost.
        noise: the noise and the prior that the filter assumes. Every output must have noise.
        steps: the horizon. A longer run is refused.
        lookahead: how many steps a plan covers.
        iterations: how many gradient steps each plan gets. Time grows with both of these.

    Raises:
        InputError: the parts do not fit together, or an output has no noise.
    """

    stages: _Stage
    lookahead: int = eqx.field(static=True)
    iterations: int = eqx.field(static=True)

    def __init__(
        self,
        system: BilinearSystem,
        cost: Any,
        noise: GaussianNoise,
        *,
        steps: int,
        lookahead: int = 15,
        iterations: int = 10,
    ):
        self.problem = belief_problem(system, cost, noise, steps)
        self.lookahead = min(as_count(lookahead, "lookahead", least=1), self.steps)
        self.iterations = as_count(iterations, "iterations", least=1)
        error = InputError(
            "The planner needs a positive definite measurement covariance. Without noise any "
            "action but zero reveals as much as any other, so none is best."
        )
        stages, noisy = _stages(self.problem, self.lookahead)
        self.stages = checked(stages, noisy, error)

    def init(self) -> PlannerState:
        return PlannerState(self.prior(), jnp.zeros_like(self.stages.unit[: self.lookahead, 0]))

    def act(self, state: PlannerState, observation: Any, t: Time) -> tuple[Action, PlannerState]:
        problem, (belief, last) = self.problem, state
        ahead = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, t, len(last)), self.stages)
        ignorance, glimpses = _foresee(problem, belief, last, ahead)

        def objective(plan: Plan) -> Scalar:
            def step(carry: tuple[State, Square], row: tuple) -> tuple[tuple, Scalar]:
                mean, S, _ = _step(problem, *carry, *row)
                return (mean, S), jnp.sum(row[1].penalty * S)

            _, costs = jax.lax.scan(step, belief[:2], (plan, ahead, glimpses))
            return jnp.sum(plan**2) + costs.sum()

        # Where the sensor vanishes, no departure is a stationary point, which the probes leave.
        # A short plan is cheap, so it gets more of them, and more steps.
        effort, key = max(_FULL_PLAN // len(last), 1), jax.random.fold_in(jax.random.key(0), t)
        draws = jax.random.normal(key, (effort, 1, last.shape[1]), last.dtype)
        sizes = _PROBE * ignorance * inverse_root(ignorance)
        probes = sizes[None, :, None] * draws * inverse_root(jnp.mean(jnp.sum(draws**2, axis=2)))
        starts = jnp.concatenate([jnp.stack([jnp.zeros_like(last), last]), probes, -probes])
        steps = self.iterations * min(effort, 4)
        plans, values = jax.vmap(lambda start: _descend(objective, start, steps))(starts)
        plan = plans[jnp.argmin(values)]
        u = problem.separation_action(belief.mean, t) + times(ahead.unit[0], plan[0])
        return u, PlannerState(belief, plan)

    def update(self, state: PlannerState, feedback: Feedback) -> PlannerState:
        rest = jnp.pad(state.plan[1:], ((0, 1), (0, 0)))
        return PlannerState(self.filtered(state.belief, feedback), rest)


@settled
@compiled
def _stages(problem: BeliefProblem, lookahead: int) -> tuple[_Stage, Array]:
    """Every step's, padded so that a plan may run past the end, and whether outputs are noisy."""
    W = problem.schedule.curvatures
    units, penalties = jax.vmap(lambda W: cholesky(W)[1].T)(W), problem.schedule.penalties[1:]
    units, penalties = (
        jnp.pad(x, ((0, len(W) + lookahead - len(x)), (0, 0), (0, 0))) for x in (units, penalties)
    )
    noisy = jnp.vectorize(is_definite, signature="(p,p)->()")(problem.measurement).all()
    return _Stage(jnp.arange(len(units), dtype=jnp.int32), units, penalties), noisy


def _step(
    problem: BeliefProblem, mean: State, S: Square, departure: Action, stage: _Stage, glimpse: Array
) -> tuple[State, Square, Array]:
    """The next mean and covariance, and a root of what the outputs explain of this state."""
    system, (process, measurement) = problem.system, problem.noises(stage.t)
    u = problem.separation_action(mean, stage.t) + times(stage.unit, departure)
    C = jnp.vstack([system.sensor(u), glimpse])
    noise = jnp.kron(jnp.eye(1 + len(u), dtype=S.dtype), measurement)
    correction = condition(Spread(S), C, Spread(noise))
    after = propagate(correction.spread, system.A, Spread(process)).covariance
    return system.predict(mean, u), after, product(correction.whitener, C, S)


def _foresee(
    problem: BeliefProblem, belief: Belief, plan: Plan, ahead: _Stage
) -> tuple[Float[Array, " lookahead"], Float[Array, "lookahead m*p n"]]:
    """Under this plan, what ignorance costs at each step, and the glimpses that come free.

    Later actions will react to outputs not yet seen, and so scatter about the plan's. A glimpse is
    a sensor with the mean information of that scatter. Without them a plan explores too much.
    """
    A, B, Cu = problem.system.A, problem.system.B, problem.system.Cu

    def step(carry: tuple[State, Square, Square], row: tuple) -> tuple[tuple, tuple]:
        (mean, S, scatter), (departure, stage) = carry, row
        K = problem.gain(stage.t)
        variances = diagonal(reaction := product(K, scatter, K.T))
        blurred = reaction + jnp.diag(jnp.where(variances > 0, 1e-2 * variances, 1))
        root = jnp.where(variances[:, None] > 0, cholesky(blurred)[0], 0)
        glimpse = jnp.sum(root[:, :, None, None] * Cu[:, None], axis=0).reshape(-1, len(A))
        glimpse = jnp.nan_to_num(glimpse)
        mean, S, explained = _step(problem, mean, S, departure, stage, glimpse)
        F, news = A - product(B, K), product(explained, A.T)
        scatter = product(F, scatter, F.T) + product(news.T, news)
        return (mean, S, scatter), (jnp.sum(stage.penalty * S), glimpse)

    return jax.lax.scan(step, (*belief[:2], jnp.zeros_like(A)), (plan, ahead))[1]


def _descend(objective: Callable[[Plan], Scalar], start: Plan, steps: int) -> tuple[Plan, Scalar]:
    """Gradient steps of Barzilai and Borwein's length. One that does not help is taken back."""
    eps = jnp.finfo(start.dtype).eps

    def iterate(carry: tuple, count: Array) -> tuple[tuple, None]:
        plan, value, slope, rate = carry
        # Steps on a slope that is all rounding would spoil the derivatives.
        level = ~(jnp.sum(slope**2) > eps**1.5 * value)
        steepness, scale = jnp.where(level, 1, jnp.sum(slope**2)), jnp.where(level, 1, value)
        # No step need be so long that it alone costs what the whole plan does.
        rate = jnp.minimum(rate, jnp.sqrt(scale / steepness) / 2)
        trial = plan - rate * slope
        new_value, new_slope = jax.value_and_grad(objective)(trial)
        bend = steepness - jnp.sum(slope * new_slope)
        secant = ratio(rate * steepness, bend, otherwise=3 * rate)
        better = (new_value <= (1 + 8 * eps) * value) & jnp.isfinite(new_slope).all()
        better &= ~level | (count < 2)
        moved, kept = (trial, new_value, new_slope, secant), (plan, value, slope, rate / 4)
        return jax.tree.map(lambda a, b: jnp.where(better, a, b), moved, kept), None

    # The first pass only rates the start. A rate of a half is Newton's for the departures' cost.
    first = start, jnp.full_like(start[0, 0], jnp.inf), 0 * start, jnp.full_like(start[0, 0], 0.5)
    plan, value, _, _ = jax.lax.scan(iterate, first, jnp.arange(steps + 1))[0]
    return plan, value
