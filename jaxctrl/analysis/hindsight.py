"""The fixed controllers that would have cost least on a known disturbance."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.analysis.minimise import Minimum, as_implicit, minimise
from jaxctrl.base.checks import as_array, as_count, as_series, check_covers
from jaxctrl.base.errors import DivergenceError, InputError, checked, nan_unless
from jaxctrl.base.numerics import inverse_root
from jaxctrl.base.tracing import cast, compiled, constant, float_dtype
from jaxctrl.controllers.disturbance_action import DisturbanceActionController
from jaxctrl.controllers.linear import LinearController
from jaxctrl.controllers.lqg import LQGController
from jaxctrl.controllers.online.design import design_loop
from jaxctrl.controllers.online.features import History, Policy, Recall
from jaxctrl.controllers.online.nominal import Nominal, nominal_run
from jaxctrl.controllers.online.observer import Observer
from jaxctrl.controllers.quadratic import (
    QuadraticModel,
    is_quadratic,
    optimal_model,
    quadratic_model,
)
from jaxctrl.core.controller import Controller
from jaxctrl.core.cost import Cost, CostView, Scalar, as_any_cost, beside, least_slope
from jaxctrl.core.disturbance import Disturbance, Recorded
from jaxctrl.core.rollout import Run, rollout
from jaxctrl.core.system import Action, State, Time
from jaxctrl.linalg.dense import cholesky, svd
from jaxctrl.linalg.lyapunov import is_stable
from jaxctrl.linalg.riccati import Gain
from jaxctrl.models.linear_system import LinearSystem, as_linear_system, as_time_invariant
from jaxctrl.models.noise import GaussianNoise
from jaxctrl.models.readout import on_state

_UNSETTLED = (
    "The search for the best controller did not settle. Check that the cost is convex and bounded "
    "below on this disturbance, and that it and its gradient are finite."
)


def best_disturbance_action(
    system: LinearSystem,
    cost: Any,
    w: Any,
    memory: int = 10,
    *,
    K: Any = None,
    x0: Any = None,
    offset: bool | None = None,
    features: Any = (),
    sensor_errors: Any = None,
    noise: GaussianNoise | None = None,
    L: Any = None,
) -> DisturbanceActionController:
    """The policy `u_t = -K x_t + sum_i M[i] w_{t-1-i}` of least total cost: the best GPC can play.

    For a plant with outputs, or with `noise` or L given, it is the best that GRC can play.
    The problem is convex, so the minimum is global. For a smooth cost, the result has implicit
    derivatives.

    Args:
        system: a linear plant.
        cost: a convex `Cost` or function of (x, u, t).
        w: the (T, n) disturbances, such as a run's `disturbances`.
        memory: how many past disturbances the policy reads.
        K: the fixed gain; by default the same as GPC's.
        x0: the first state; by default zero.
        offset: whether it may follow the cost's reference as GPC does, and add a constant action.
            By default it may if the cost is not least at the origin.
        features: what else the policy reads, as for GPC.
        sensor_errors: the (T, p) noise on the observations, if there was any.
        noise: what GRC's filter assumes.
        L: the filter's gain, in place of `noise`.

    Raises:
        DivergenceError: the search did not settle. Under a transformation M is NaN instead.
    """
    problem = _read_problem(as_linear_system(system), cost, w, x0, sensor_errors)
    from_outputs = system.observes != "state" or noise is not None or L is not None
    design = design_loop(system, problem.cost, K, from_outputs=from_outputs, noise=noise, L=L)
    may_pull = problem.cost.has_target or not is_quadratic(problem.cost)
    with_offset = may_pull if offset is None else bool(offset)
    history = History(system.observation_dim, memory, with_offset, features)
    check_covers(len(problem.w), {"system": system.steps, "forecast": history.steps})
    nominal = nominal_run(system, design.state_cost) if with_offset else None
    loop = _Loop(design.observer, design.model.K, history, nominal)
    found = _search_policies(problem, loop, design.model, offset is None and with_offset)
    policy = checked(*found, DivergenceError(_UNSETTLED))
    return DisturbanceActionController.from_parts(
        design.observer, design.model.K, history, policy, nominal
    )


def best_linear(
    system: LinearSystem,
    cost: Any,
    w: Any,
    *,
    x0: Any = None,
    starts: int = 6,
    sensor_errors: Any = None,
) -> LinearController:
    """The stabilising gain `u = -K x` of least total cost: the paper's comparator.

    The problem is not convex. This is the best of local searches from `starts` LQR gains, which
    range from timid to aggressive and include GPC's default. The other arguments and the errors
    are those of `best_disturbance_action`.
    """
    problem = _read_problem(as_time_invariant(system), cost, w, x0, sensor_errors)
    model = quadratic_model(system, on_state(system, problem.cost))
    found = _search_gains(problem, model, as_count(starts, "starts", least=1))
    return LinearController(checked(*found, DivergenceError(_UNSETTLED)))


class _Problem(NamedTuple):
    system: LinearSystem
    cost: Cost
    w: Float[Array, "T n"]
    x0: State | None
    sensor_errors: Float[Array, "T p"] | None

    def run(self, controller: Controller) -> Run:
        cost = self.cost if is_quadratic(self.cost) else _OffKinks(self.cost)
        w = self.w if self.sensor_errors is None else Recorded(self.w, self.sensor_errors)
        return rollout(self.system, controller, cost, w, x0=self.x0)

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


def _read_problem(system: LinearSystem, cost: Any, w: Any, x0: Any, errors: Any) -> _Problem:
    n = system.state_dim
    if isinstance(w, Disturbance):
        raise InputError("Hindsight needs the values that w took: pass a run's `disturbances`.")
    w = as_series(w, "w", n)
    as_count(len(w), "The number of rows in w", least=1)
    x0 = None if x0 is None else as_array(x0, "x0", (n,))
    errors = None if errors is None else as_series(errors, "sensor_errors", system.observation_dim)
    return _Problem(system, as_any_cost(cost), w, x0, Recorded(w, errors).sensor_errors)


class _Loop(NamedTuple):
    """All of a policy but its matrix."""

    observer: Observer
    K: Float[Array, "*T m n"]
    history: History
    nominal: Nominal | None

    def features(self, problem: _Problem) -> Float[Array, "T d"]:
        signals = self.observer.signals(problem.w, problem.sensor_errors, problem.x0)

        def step(recall: Recall, now: tuple[Array, Time]) -> tuple[Recall, Array]:
            return self.history.push(recall, now[0]), self.history.read(recall, now[1])

        time = jnp.arange(len(signals), dtype=jnp.int32)
        return jax.lax.scan(step, self.history.init(signals.dtype), (signals, time))[1]

    def playing(self, actions: Float[Array, "T m"]) -> Controller:
        """The loop, with these actions on top of its own."""
        if self.nominal is not None:
            actions += jnp.atleast_2d(self.nominal.offsets(self.K))[: len(actions)]
        regulator, observer = LinearController(self.K, actions), self.observer
        if observer.L is None:
            return regulator
        mean: Any = observer.init()
        return LQGController(observer.system, regulator, observer.L, mean, not observer.is_late)


@compiled
def _search_policies(
    problem: _Problem, loop: _Loop, model: QuadraticModel, only_if_pulled: bool
) -> tuple[Policy, Bool[Array, ""]]:
    """The best policy, and whether the search settled."""
    problem, loop, model = cast((problem, loop, model), float_dtype((problem.system, problem.w)))
    fixed, fixed_loop, model = constant((problem, loop, model))
    regressors = fixed_loop.features(fixed)
    if only_if_pulled:
        regressors = regressors.at[:, -1].multiply(fixed.pulls())
    idle = jnp.zeros((len(regressors), fixed.system.action_dim), regressors.dtype)
    left, right = _action_units(fixed.run(fixed_loop.playing(idle)), model), _whitening(regressors)

    def total(problem: _Problem, loop: _Loop, whitened: Array, point: Array) -> Scalar:
        return problem.run(loop.playing(whitened @ (left @ point).T)).total_cost

    white, start = regressors @ right.T, jnp.zeros((len(left), len(right)), left.dtype)
    found = minimise(lambda point: total(fixed, fixed_loop, white, point), start)
    live = loop.features(problem) @ right.T
    point = as_implicit(lambda point: total(problem, loop, live, point), found.point)
    return left @ point @ right, found.settled


@compiled
def _search_gains(
    problem: _Problem, model: QuadraticModel, starts: int
) -> tuple[Gain, Bool[Array, ""]]:
    problem, model = cast((problem, model), float_dtype((problem.system, problem.w)))
    fixed, model = constant((problem, model))
    (n, m), dtype = fixed.system.B.shape, model.K.dtype

    def total(problem: _Problem, K: Gain) -> Scalar:
        stable = is_stable(problem.system.A - problem.system.B @ K)
        return nan_unless(stable, problem.run(LinearController(K)).total_cost)

    def search(price: Scalar) -> tuple[Minimum, Gain, Array, Array]:
        scale = jnp.concatenate([jnp.ones(n, dtype), jnp.full(m, jnp.sqrt(price))])
        K = optimal_model(fixed.system, scale[:, None] * model.weights * scale[None])[0].K
        run = fixed.run(LinearController(K))
        left, right = _action_units(run, model), _whitening(run.states)
        start = jnp.zeros((m, len(right)), dtype)
        return minimise(lambda point: total(fixed, K + left @ point @ right), start), K, left, right

    # Actions cost 1, 1/10, 10, 1/100, ... times their true price.
    index = jnp.arange(starts, dtype=dtype)
    searches = jax.vmap(search)(10 ** (jnp.ceil(index / 2) * (1 - 2 * (index % 2))))
    best = jnp.nanargmin(searches[0].value)
    found, K, left, right = jax.tree.map(lambda leaf: leaf[best], searches)
    point = as_implicit(lambda point: total(problem, K + left @ point @ right), found.point)
    return K + left @ point @ right, found.settled


def _action_units(run: Run, model: QuadraticModel) -> Float[Array, "m m"]:
    """Columns of actions that each cost, by the model, about as much as a step of the run."""
    points = jnp.hstack([run.states[1:], run.actions])
    typical = jnp.mean(jnp.sum(points @ model.weights * points, axis=1))
    typical = jnp.where(typical > 0, typical, jnp.abs(run.total_cost) / len(points))
    size = jnp.sqrt(jnp.where(typical > 0, typical, 1))
    curvature = model.curvature.mean(axis=0) if model.curvature.ndim == 3 else model.curvature
    return size * cholesky(curvature)[1].T


def _whitening(regressors: Float[Array, "T d"]) -> Float[Array, "r d"]:
    """Rows that turn the regressors into uncorrelated ones of unit size.

    A direction that holds little but rounding error gets a row of zeros.
    """
    unit = inverse_root(jnp.mean(regressors**2, axis=0, keepdims=True))
    _, values, Vt = svd(regressors * unit)
    kept = values > jnp.finfo(values.dtype).eps ** (2 / 3) * values[0]
    return jnp.where(kept, len(regressors) ** 0.5 / values, 0)[:, None] * Vt * unit
