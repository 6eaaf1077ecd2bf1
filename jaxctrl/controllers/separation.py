"""Control from bilinear observations by the separation principle."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float

from jaxctrl.base.checks import as_count, check_covers
from jaxctrl.base.numerics import times
from jaxctrl.base.schedules import at_step
from jaxctrl.base.tracing import cast, compiled, settled
from jaxctrl.controllers.lqr import as_quadratic, finite_horizon
from jaxctrl.controllers.quadratic import Schedule
from jaxctrl.core.controller import Controller, Feedback
from jaxctrl.core.system import Action, Observes, State, Time
from jaxctrl.estimation.belief import Belief, advanced
from jaxctrl.linalg.dense import Square
from jaxctrl.models.bilinear_system import BilinearSystem, as_bilinear_system
from jaxctrl.models.linear_system import LinearSystem
from jaxctrl.models.noise import GaussianNoise, as_noise


class BeliefProblem(NamedTuple):
    """A bilinear plant, the LQR schedule of its cost, and its noise, checked and in one dtype."""

    system: BilinearSystem
    schedule: Schedule
    process: Float[Array, "*T n n"]
    measurement: Float[Array, "*T p p"]
    initial_mean: State
    initial_covariance: Square

    def noises(self, t: Any) -> tuple[Square, Square]:
        return at_step(self.process, 2, t), at_step(self.measurement, 2, t)

    def gain(self, t: Any) -> Float[Array, "m n"]:
        return at_step(self.schedule.K, 2, t)

    def separation_action(self, mean: State, t: Any) -> Action:
        return at_step(self.schedule.offsets, 1, t) - times(self.gain(t), mean)


@settled
def belief_problem(system: Any, cost: Any, noise: GaussianNoise, steps: int) -> BeliefProblem:
    system, steps = as_bilinear_system(system), as_count(steps, "steps", least=1)
    check_covers(steps, {"noise": as_noise(noise).steps})
    moments = _moments(noise, system.state_dim, system.observation_dim, system.A.dtype)
    schedule = finite_horizon(LinearSystem(system.A, system.B), as_quadratic(cost), steps)
    return BeliefProblem(system, schedule, *moments)


@compiled
def _moments(noise: GaussianNoise, n: int, p: int, dtype: Any) -> tuple[Array, ...]:
    return cast(noise.moments(n, p, dtype), dtype)


class BeliefController(Controller):
    """The base of controllers that act on the Kalman filter's belief about a bilinear plant."""

    problem: BeliefProblem

    @property
    def accepts(self) -> tuple[Observes, ...]:
        return ("output", "late output")

    @property
    def dims(self) -> tuple[int, int]:
        return self.problem.system.observation_dim, self.problem.system.action_dim

    @property
    def steps(self) -> int:
        return self.problem.schedule.K.shape[-3]

    def prior(self) -> Belief:
        return Belief.of(self.problem.initial_mean, self.problem.initial_covariance)

    def filtered(self, belief: Belief, feedback: Feedback) -> Belief:
        u, y, noises = feedback.action, feedback.observation, self.problem.noises(feedback.t)
        return advanced(belief, self.problem.system, u, y, *noises)


class SeparationController(BeliefController):
    """LQR's gains on the Kalman estimate, blind to what an action reveals.

    `u_t` uses the outputs before step t. Its state is a `Belief`, with `mean` and `covariance`.

    Args:
        system: the model.
        cost: a quadratic cost.
        noise: the noise and the prior that the filter assumes.
        steps: the horizon. A longer run is refused.

    Raises:
        InputError: the parts do not fit together, or the cost has no best action.
    """

    def __init__(self, system: BilinearSystem, cost: Any, noise: GaussianNoise, *, steps: int):
        self.problem = belief_problem(system, cost, noise, steps)

    def init(self) -> Belief:
        return self.prior()

    def act(self, state: Belief, observation: Any, t: Time) -> tuple[Action, Belief]:
        return self.problem.separation_action(state.mean, t), state

    def update(self, state: Belief, feedback: Feedback) -> Belief:
        return self.filtered(state, feedback)
