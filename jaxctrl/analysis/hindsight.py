"""The fixed controllers that would have cost least on a known disturbance."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxctrl.analysis.minimise import Minimum, as_implicit, minimise
from jaxctrl.analysis.superposition import Path, Record
from jaxctrl.base.batching import when
from jaxctrl.base.checks import as_array, as_count, as_series, check_covers
from jaxctrl.base.errors import DivergenceError, InputError, checked, nan_unless
from jaxctrl.base.numerics import inverse_root
from jaxctrl.base.tracing import cast, compiled, constant, float_dtype, settled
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
from jaxctrl.core.cost import Scalar, as_any_cost
from jaxctrl.core.disturbance import Disturbance
from jaxctrl.core.system import Time
from jaxctrl.linalg.dense import cholesky, diagonal, svd
from jaxctrl.linalg.lyapunov import is_stable
from jaxctrl.linalg.riccati import Gain
from jaxctrl.models.linear_system import LinearSystem, as_linear_system, as_time_invariant
from jaxctrl.models.noise import GaussianNoise
from jaxctrl.models.readout import on_state

# A Gram matrix is factored while rounding can change its inverse by at most about this share.
_LOOSEST = 0.03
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
    record = _read_record(as_linear_system(system), cost, w, x0, sensor_errors)
    from_outputs = system.observes != "state" or noise is not None or L is not None
    design = design_loop(system, record.cost, K, from_outputs=from_outputs, noise=noise, L=L)
    may_pull = record.cost.has_target or not is_quadratic(record.cost)
    with_offset = may_pull if offset is None else bool(offset)
    history = History(system.observation_dim, memory, with_offset, features)
    check_covers(len(record.w), {"forecast": history.steps})
    nominal = nominal_run(system, design.state_cost) if with_offset else None
    loop = _Loop(design.observer, design.model.K, history, nominal)
    found = _search_policies(record, loop, design.model, offset is None and with_offset)
    policy = checked(*found, DivergenceError(_UNSETTLED))
    return _from_parts(design.observer, design.model.K, history, policy, nominal)


_from_parts = settled(compiled(DisturbanceActionController.from_parts))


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
    record = _read_record(as_time_invariant(system), cost, w, x0, sensor_errors)
    if system.observes != "state":
        raise InputError(
            "A gain needs the state, but system has outputs. Use best_disturbance_action."
        )
    model = quadratic_model(system, on_state(system, record.cost))
    found = _search_gains(record, model, as_count(starts, "starts", least=1))
    return LinearController(checked(*found, DivergenceError(_UNSETTLED)))


def _read_record(system: LinearSystem, cost: Any, w: Any, x0: Any, errors: Any) -> Record:
    n = system.state_dim
    if isinstance(w, Disturbance):
        raise InputError("Hindsight needs the values that w took: pass a run's `disturbances`.")
    w = as_series(w, "w", n)
    as_count(len(w), "The number of rows in w", least=1)
    x0 = None if x0 is None else as_array(x0, "x0", (n,))
    errors = None if errors is None else as_series(errors, "sensor_errors", system.observation_dim)
    cost, sensed = as_any_cost(cost), None if errors is None else len(errors)
    check_covers(len(w), {"system": system.steps, "cost": cost.steps, "sensor_errors": sensed})
    return Record(system, cost, w, x0, errors)


class _Loop(NamedTuple):
    """All of a policy but its matrix."""

    observer: Observer
    K: Float[Array, "*T m n"]
    history: History
    nominal: Nominal | None

    def features(self, record: Record) -> Float[Array, "T d"]:
        signals = self.observer.signals(record.w, record.sensor_errors, record.x0)

        def step(recall: Recall, now: tuple[Array, Time]) -> tuple[Recall, Array]:
            return self.history.push(recall, now[0]), self.history.read(recall, now[1])

        time = jnp.arange(len(signals), dtype=jnp.int32)
        return jax.lax.scan(step, self.history.init(signals.dtype), (signals, time))[1]

    def idle(self) -> Controller:
        """The loop with a policy of zero."""
        offsets = None if self.nominal is None else self.nominal.offsets(self.K)
        regulator, observer = LinearController(self.K, offsets), self.observer
        if observer.L is None:
            return regulator
        mean: Any = observer.init()
        return LQGController(observer.system, regulator, observer.L, mean, not observer.is_late)


@compiled
def _search_policies(
    record: Record, loop: _Loop, model: QuadraticModel, only_if_pulled: bool
) -> tuple[Policy, Bool[Array, ""]]:
    """The best policy, and whether the search settled."""
    record, loop, model = cast((record, loop, model), float_dtype((record.system, record.w)))
    regressors, idle = loop.features(record), record.run(loop.idle())
    if only_if_pulled:
        regressors = regressors.at[:, -1].multiply(constant(record).pulls())
    left, right = _action_units(*constant((record, idle, model))), _whitening(constant(regressors))
    live = record, idle, loop.K, regressors @ right.T

    def total(given: tuple, point: Array) -> Scalar:
        record, idle, K, white = given
        return record.total(record.depart(idle, K, white @ (left @ point).T))

    start = jnp.zeros((len(left), len(right)), left.dtype)
    found = minimise(functools.partial(total, constant(live)), start)
    return left @ as_implicit(functools.partial(total, live), found.point) @ right, found.settled


@compiled
def _search_gains(
    record: Record, model: QuadraticModel, starts: int
) -> tuple[Gain, Bool[Array, ""]]:
    record, model = cast((record, constant(model)), float_dtype((record.system, record.w)))
    (n, m), dtype = record.system.B.shape, model.K.dtype
    live = record, record.run(LinearController(model.K))
    fixed = constant(live)

    def run(record: Record, usual: Path, K: Gain) -> Path:
        return record.depart(usual, K, record.observations(usual)[:-1] @ (model.K - K).T)

    def total(given: tuple[Record, Path], K: Gain) -> Scalar:
        A, B = given[0].system.A, given[0].system.B
        return nan_unless(is_stable(A - B @ K), given[0].total(run(*given, K)))

    def search(price: Scalar) -> tuple[Minimum, Gain, Array, Array]:
        scale = jnp.concatenate([jnp.ones(n, dtype), jnp.full(m, jnp.sqrt(price))])
        K = optimal_model(fixed[0].system, scale[:, None] * model.weights * scale[None])[0].K
        path = run(*fixed, K)
        left, right = _action_units(fixed[0], path, model), _whitening(path.states)
        start = jnp.zeros((m, n), dtype)
        return minimise(lambda point: total(fixed, K + left @ point @ right), start), K, left, right

    # Actions cost 1, 1/10, 10, 1/100, ... times their true price.
    index = jnp.arange(starts, dtype=dtype)
    searches = jax.lax.map(search, 10 ** (jnp.ceil(index / 2) * (1 - 2 * (index % 2))))
    best = jnp.nanargmin(searches[0].value)
    found, K, left, right = jax.tree.map(lambda leaf: leaf[best], searches)
    point = as_implicit(lambda point: total(live, K + left @ point @ right), found.point)
    return K + left @ point @ right, found.settled


def _action_units(record: Record, path: Path, model: QuadraticModel) -> Float[Array, "m m"]:
    """Columns of actions that each cost, by the model, about as much as a step of the run."""
    points = jnp.hstack([path.states[1:], path.actions])
    typical = jnp.sum(points @ model.weights * points) / len(points)
    typical = jnp.where(typical > 0, typical, jnp.abs(record.total(path)) / len(points))
    size = jnp.sqrt(jnp.where(typical > 0, typical, 1))
    curvature = model.curvature.mean(axis=0) if model.curvature.ndim == 3 else model.curvature
    return size * cholesky(curvature)[1].T


def _whitening(regressors: Float[Array, "T d"]) -> Float[Array, "d d"]:
    """Rows that turn the regressors into uncorrelated ones of unit size.

    Where their Gram matrix is too near singular to factor, the SVD finds the directions that hold
    little but rounding error, and those get rows of zeros.
    """
    (steps, d), eps = regressors.shape, jnp.finfo(regressors.dtype).eps
    gram = regressors.T @ regressors / steps
    unit = inverse_root(diagonal(gram))
    root = cholesky(unit[:, None] * gram * unit[None] + jnp.diag(unit == 0))[1]

    def by_svd() -> Array:
        _, values, Vt = svd(regressors * unit[None])
        rows = jnp.where(values > eps ** (2 / 3) * values[0], steps**0.5 / values, 0)[:, None] * Vt
        return jnp.pad(rows, ((0, d - len(rows)), (0, 0)))

    return when(~(eps * jnp.sum(root**2) < _LOOSEST), by_svd, root) * unit[None]
