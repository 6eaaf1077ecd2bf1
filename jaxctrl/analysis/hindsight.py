"""The fixed controllers that would have cost least on a known disturbance."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.analysis.minimise import Minimum, as_implicit, minimise
from jaxctrl.base.checks import as_array, as_count, as_series
from jaxctrl.base.errors import DivergenceError, InputError, checked, nan_unless
from jaxctrl.base.numerics import inverse_root
from jaxctrl.base.tracing import cast, compiled, float_dtype
from jaxctrl.controllers.disturbance_action import DisturbanceActionController
from jaxctrl.controllers.linear import Gain, LinearController, StateFeedback
from jaxctrl.controllers.lqr import QuadraticModel, lqr_gain, quadratic_model
from jaxctrl.controllers.online.features import History, Policy
from jaxctrl.core.controller import Controller
from jaxctrl.core.cost import AdversarialCost, Cost, Scalar, as_cost
from jaxctrl.core.disturbance import Disturbance
from jaxctrl.core.rollout import Run, rollout
from jaxctrl.core.system import Action, State, Time
from jaxctrl.linalg.lyapunov import is_stable
from jaxctrl.models.linear_system import LinearSystem, as_linear_system

_UNSETTLED = (
    "The search for the best controller did not settle. Check that the cost is finite, convex and "
    "bounded below on this disturbance."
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
) -> DisturbanceActionController:
    """The policy `u_t = -K x_t + sum_i M[i] w_{t-1-i}` of least total cost: the best GPC can play.

    The problem is convex, so the minimum is global. For a smooth cost, the result has implicit
    derivatives.

    Args:
        system: the plant, whose state must be seen.
        cost: a convex `Cost` or function of (x, u, t).
        w: the (T, n) disturbances, such as a run's `disturbances`.
        memory: how many past disturbances the policy reads.
        K: the fixed gain; by default the same as GPC's.
        x0: the first state; by default zero.
        offset: whether it may add a constant action; by default, if the cost has a reference or
            bounds.

    Raises:
        DivergenceError: the search did not settle. Under a transformation M is NaN instead.
    """
    problem = _read_problem(system, cost, w, x0)
    offset = problem.cost.has_target if offset is None else bool(offset)
    history = History(system.state_dim, as_count(memory, "memory", least=1), offset)
    model = quadratic_model(system, problem.cost, K)
    policy = checked(*_search_policies(problem, model, history), DivergenceError(_UNSETTLED))
    return DisturbanceActionController(system, model.K, *history.blocks(policy))


def best_linear(
    system: LinearSystem, cost: Any, w: Any, *, x0: Any = None, starts: int = 6
) -> LinearController:
    """The stabilising gain `u = -K x` of least total cost: the paper's comparator.

    The problem is not convex. This is the best of local searches from `starts` LQR gains, which
    range from timid to aggressive and include GPC's default. The other arguments and the errors
    are those of `best_disturbance_action`.
    """
    problem = _read_problem(system, cost, w, x0)
    model = quadratic_model(system, problem.cost)
    found = _search_gains(problem, model, as_count(starts, "starts", least=1))
    return LinearController(checked(*found, DivergenceError(_UNSETTLED)))


class _Problem(NamedTuple):
    system: LinearSystem
    cost: Cost
    w: Float[Array, "T n"]
    x0: State | None

    def run(self, controller: Controller) -> Run:
        return rollout(self.system, controller, self.cost, self.w, x0=self.x0)


def _read_problem(system: LinearSystem, cost: Any, w: Any, x0: Any) -> _Problem:
    n = as_linear_system(system).state_dim
    if isinstance(w, Disturbance):
        raise InputError("Hindsight needs the values that w took: pass a run's `disturbances`.")
    if isinstance(cost, AdversarialCost):
        raise InputError("Hindsight needs the costs chosen: pass cost.replay(run.cost_parameters).")
    w = as_series(w, "w", n)
    as_count(len(w), "The number of rows in w", least=1)
    return _Problem(system, as_cost(cost), w, None if x0 is None else as_array(x0, "x0", (n,)))


class _Feedforward(StateFeedback):
    """`u_t = -K x_t + actions[t]`: a disturbance-action policy whose features are known."""

    actions: Float[Array, "T m"]

    def act(self, state: None, observation: State, t: Time) -> tuple[Action, None]:
        return self.actions[t] - self.K @ observation, None


@compiled
def _search_policies(
    problem: _Problem, model: QuadraticModel, history: History
) -> tuple[Policy, Bool[Array, ""]]:
    problem, model = cast((problem, model), float_dtype((problem.system, problem.w)))

    def features(w: Array) -> Float[Array, "T d"]:
        return jax.lax.scan(lambda f, w: (history.push(f, w), f), history.init(w.dtype), w)[1]

    fixed, fixed_model = _constant((problem, model))
    regressors = features(fixed.w)
    left = _action_units(fixed.run(LinearController(fixed_model.K)), fixed_model)
    right = _whitening(regressors)

    def total(problem: _Problem, K: Gain, whitened: Array, point: Array) -> Scalar:
        return problem.run(_Feedforward(K, whitened @ (left @ point).T)).total_cost

    white = regressors @ right.T
    start = jnp.zeros((len(left), len(right)), left.dtype)
    found = minimise(lambda point: total(fixed, fixed_model.K, white, point), start)
    live = features(problem.w) @ right.T
    point = as_implicit(lambda point: total(problem, model.K, live, point), found.point)
    return left @ point @ right, found.settled


@compiled
def _search_gains(
    problem: _Problem, model: QuadraticModel, starts: int
) -> tuple[Gain, Bool[Array, ""]]:
    problem, model = cast((problem, model), float_dtype((problem.system, problem.w)))
    fixed, model = _constant((problem, model))
    (n, m), dtype = fixed.system.B.shape, model.K.dtype

    def total(problem: _Problem, K: Gain) -> Scalar:
        stable = is_stable(problem.system.A - problem.system.B @ K)
        return nan_unless(stable, problem.run(LinearController(K)).total_cost)

    def search(price: Scalar) -> tuple[Minimum, Gain, Array, Array]:
        scale = jnp.concatenate([jnp.ones(n, dtype), jnp.full(m, jnp.sqrt(price))])
        K = lqr_gain(fixed.system, scale[:, None] * model.weights * scale[None])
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


def _constant(tree: Any) -> Any:
    """Hide a tree from differentiation: the search itself is not differentiated."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, tree)


def _action_units(run: Run, model: QuadraticModel) -> Float[Array, "m m"]:
    """Columns of actions that each cost, by the model, about as much as a step of the run."""
    points = jnp.hstack([run.states[1:], run.actions])
    typical = jnp.mean(jnp.sum(points @ model.weights * points, axis=1))
    typical = jnp.where(typical > 0, typical, jnp.abs(run.total_cost) / len(points))
    size = jnp.sqrt(jnp.where(typical > 0, typical, 1))
    return size * jnp.linalg.inv(jnp.linalg.cholesky(model.curvature)).T


def _whitening(regressors: Float[Array, "T d"]) -> Float[Array, "r d"]:
    """Rows that turn the regressors into uncorrelated ones of unit size.

    A direction that holds little but rounding error gets a row of zeros.
    """
    unit = inverse_root(jnp.mean(regressors**2, axis=0, keepdims=True))
    _, values, Vt = jnp.linalg.svd(regressors * unit, full_matrices=False)
    kept = values > jnp.finfo(values.dtype).eps ** (2 / 3) * values[0]
    return jnp.where(kept, len(regressors) ** 0.5 / values, 0)[:, None] * Vt * unit
