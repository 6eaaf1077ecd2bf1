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
from jaxctrl.controllers.linear import LinearController
from jaxctrl.controllers.online.features import History
from jaxctrl.controllers.online.nominal import Nominal, nominal_run
from jaxctrl.controllers.quadratic import (
    QuadraticModel,
    is_quadratic,
    optimal_model,
    quadratic_model,
)
from jaxctrl.core.controller import Controller
from jaxctrl.core.cost import Cost, Scalar, as_cost, beside, least_slope
from jaxctrl.core.disturbance import Disturbance
from jaxctrl.core.rollout import Run, rollout
from jaxctrl.core.system import Action, State, Time
from jaxctrl.linalg.dense import cholesky
from jaxctrl.linalg.lyapunov import is_stable
from jaxctrl.linalg.riccati import Gain
from jaxctrl.models.linear_system import LinearSystem, as_time_invariant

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
        offset: whether it may follow the cost's reference as GPC does, and add a constant action.
            By default it may if the cost is not least at the origin.

    Raises:
        DivergenceError: the search did not settle. Under a transformation M is NaN instead.
    """
    problem = _read_problem(system, cost, w, x0)
    may_pull = problem.cost.has_target or not is_quadratic(problem.cost)
    constant = may_pull if offset is None else bool(offset)
    history = History(system.state_dim, as_count(memory, "memory", least=1), constant)
    model = quadratic_model(system, problem.cost, K)
    nominal = nominal_run(system, problem.cost) if constant else None
    found = _search_policies(problem, model, history, nominal, offset is None and constant)
    return DisturbanceActionController(
        system, model.K, *checked(*found, DivergenceError(_UNSETTLED))
    )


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
        cost = self.cost if is_quadratic(self.cost) else _OffKinks(self.cost)
        return rollout(self.system, controller, cost, self.w, x0=self.x0)

    def pulls(self) -> Bool[Array, ""]:
        """Whether the cost slopes at the origin at any step."""
        n, m = self.system.B.shape
        aside = beside(jnp.zeros(n + m, self.w.dtype))
        slope = jax.grad(lambda z, t: self.cost(z[:n], z[n:], t))

        def at(t: Time) -> Array:
            return least_slope(jnp.stack([slope(aside, t), slope(-aside, t)]))

        return jnp.any(jax.vmap(at)(jnp.arange(len(self.w), dtype=jnp.int32)) != 0)


class _OffKinks(Cost):
    """A cost that is charged just beside each point, so that a kink leaves its gradient finite."""

    cost: Cost

    def __call__(self, x: State, u: Action, t: Time) -> Scalar:
        return self.cost(beside(x), beside(u), t)

    def at_end(self, x: State, t: Time) -> Scalar:
        return self.cost.at_end(beside(x), t)

    @property
    def steps(self) -> int | None:
        return self.cost.steps


def _read_problem(system: LinearSystem, cost: Any, w: Any, x0: Any) -> _Problem:
    n = as_time_invariant(system).state_dim
    if isinstance(w, Disturbance):
        raise InputError("Hindsight needs the values that w took: pass a run's `disturbances`.")
    w = as_series(w, "w", n)
    as_count(len(w), "The number of rows in w", least=1)
    return _Problem(system, as_cost(cost), w, None if x0 is None else as_array(x0, "x0", (n,)))


@compiled
def _search_policies(
    problem: _Problem,
    model: QuadraticModel,
    history: History,
    nominal: Nominal | None,
    only_if_pulled: bool,
) -> tuple[tuple[Array, Array | None], Bool[Array, ""]]:
    """The best M and offset, and whether the search settled."""
    dtype = float_dtype((problem.system, problem.w))
    problem, model, nominal = cast((problem, model, nominal), dtype)
    base = None if nominal is None else nominal.offsets(model.K)
    fixed, fixed_model, fixed_base = _constant((problem, model, base))
    rest = history.init(dtype) * (fixed.pulls() if only_if_pulled else 1)

    def features(w: Array) -> Float[Array, "T d"]:
        return jax.lax.scan(lambda f, w: (history.push(f, w), f), rest, w)[1]

    regressors = features(fixed.w)
    left = _action_units(fixed.run(LinearController(fixed_model.K, fixed_base)), fixed_model)
    right = _whitening(regressors)

    def total(
        problem: _Problem, K: Gain, base: Array | None, whitened: Array, point: Array
    ) -> Scalar:
        actions = whitened @ (left @ point).T
        if base is not None:
            actions += jnp.atleast_2d(base)[: len(actions)]
        return problem.run(LinearController(K, actions)).total_cost

    white = regressors @ right.T
    start = jnp.zeros((len(left), len(right)), left.dtype)
    found = minimise(lambda point: total(fixed, fixed_model.K, fixed_base, white, point), start)
    live = features(problem.w) @ right.T
    point = as_implicit(lambda point: total(problem, model.K, base, live, point), found.point)
    M, offset = history.blocks(left @ point @ right)
    return (M, offset if nominal is None else nominal.offsets(model.K, offset)), found.settled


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


def _constant(tree: Any) -> Any:
    """Hide a tree from differentiation: the search itself is not differentiated."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, tree)


def _action_units(run: Run, model: QuadraticModel) -> Float[Array, "m m"]:
    """Columns of actions that each cost, by the model, about as much as a step of the run."""
    points = jnp.hstack([run.states[1:], run.actions])
    typical = jnp.mean(jnp.sum(points @ model.weights * points, axis=1))
    typical = jnp.where(typical > 0, typical, jnp.abs(run.total_cost) / len(points))
    size = jnp.sqrt(jnp.where(typical > 0, typical, 1))
    return size * cholesky(model.curvature)[1].T


def _whitening(regressors: Float[Array, "T d"]) -> Float[Array, "r d"]:
    """Rows that turn the regressors into uncorrelated ones of unit size.

    A direction that holds little but rounding error gets a row of zeros.
    """
    unit = inverse_root(jnp.mean(regressors**2, axis=0, keepdims=True))
    _, values, Vt = jnp.linalg.svd(regressors * unit, full_matrices=False)
    kept = values > jnp.finfo(values.dtype).eps ** (2 / 3) * values[0]
    return jnp.where(kept, len(regressors) ** 0.5 / values, 0)[:, None] * Vt * unit
