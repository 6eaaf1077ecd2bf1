"""Linear-quadratic design on checked arrays, which LQR and the online controllers build on."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_array
from jaxctrl.base.errors import InputError, StabilityError, checked, nan_unless
from jaxctrl.base.kernels import hot_loop
from jaxctrl.base.numerics import symmetric, times
from jaxctrl.base.schedules import scan_schedule
from jaxctrl.base.tracing import cast, compiled, float_dtype, settled
from jaxctrl.core.cost import Cost
from jaxctrl.core.system import Action, State, Time
from jaxctrl.linalg.accuracy import Error, accurate
from jaxctrl.linalg.certificate import UNSTABLE_GAIN
from jaxctrl.linalg.dense import Square, cholesky, product, solve
from jaxctrl.linalg.lyapunov import lyapunov
from jaxctrl.linalg.riccati import Gain, Riccati, stabilising_solution
from jaxctrl.models.linear_system import LinearSystem, as_time_invariant

Weights = Float[Array, "n+m n+m"]

_usable = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)

NO_BEST_ACTION = "R + B'PB is not positive definite, so no action is best. Increase R."


class QuadraticModel(eqx.Module):
    """A stabilising gain, and what it costs under the weights `[[Q, S], [S', R]]`.

    Attributes:
        P: the cost to go under K.
        curvature: `R + B'PB`, the price of departing from `u = -K x` for one step.
    """

    K: Gain
    weights: Weights
    P: Square
    curvature: Float[Array, "m m"]


def riccati(A: Square, B: Array, weights: Weights) -> Riccati:
    n = len(A)
    return Riccati(A, B, weights[:n, :n], weights[n:, n:], weights[:n, n:])


def is_quadratic(cost: Cost | None) -> bool:
    return cost is not None and _shape_of(type(cost).quadratic_weights, cost) is not None


def check_design(system: LinearSystem, cost: Cost | None) -> None:
    """Refuse a plant with no inputs, or a cost whose shapes do not fit it."""
    if system.action_dim == 0:
        raise InputError("system has no inputs to control it with. Give it a B.")
    if cost is not None:
        _shape_of(_evaluate, cost, system.B)


def _evaluate(cost: Cost, B: Array) -> Array:
    x, u = (jnp.zeros(size, B.dtype) for size in B.shape[-2:])
    return cost(x, u, jnp.int32(0))


def _shape_of(function: Callable[..., Any], *args: Any) -> Any:
    """`filter_eval_shape`, which would otherwise cost an eager design most of its time."""
    leaves, structure = jax.tree.flatten(args)
    kinds = tuple((x.shape, _usable(x.dtype)) if eqx.is_array(x) else x for x in leaves)
    return _traced_once(function, structure, kinds)


@functools.lru_cache(maxsize=256)
def _traced_once(function: Callable[..., Any], structure: Any, kinds: tuple) -> Any:
    leaves = [jax.ShapeDtypeStruct(*x) if isinstance(x, tuple) else x for x in kinds]
    return eqx.filter_eval_shape(function, *jax.tree.unflatten(structure, leaves))


@settled
def quadratic_model(
    system: LinearSystem, cost: Cost | None, K: Any = None, tolerance: float = float("inf")
) -> QuadraticModel:
    """Model a closed loop with the cost's weights if it is quadratic, and unit weights if not.

    K is LQR's for those weights unless it is given. By default it need only stabilise.
    """
    check_design(as_time_invariant(system), cost)
    cost = cost if is_quadratic(cost) else None
    given = None if K is None else as_array(K, "K", system.B.shape[::-1])
    model, error, has_minimum = _design(system, cost, given)
    if K is None:
        model = accurate(
            model, error, lambda: riccati(system.A, system.B, model.weights).explain(), tolerance
        )
    else:
        model = checked(model, error == 0, StabilityError(UNSTABLE_GAIN))
    return checked(model, has_minimum, InputError(NO_BEST_ACTION))


@compiled
def _design(
    system: LinearSystem, cost: Cost | None, K: Gain | None
) -> tuple[QuadraticModel, Error, Array]:
    dtype = float_dtype(system)
    system, cost, K = cast((system, cost, K), dtype)
    weights = None if cost is None else cost.quadratic_weights()
    weights = jnp.eye(sum(system.B.shape), dtype=dtype) if weights is None else weights
    if K is None:
        model, error = optimal_model(system, weights)
    else:
        problem = riccati(system.A, system.B, weights)
        P = symmetric(lyapunov(problem.closed(K), problem.stage(K)))
        model = QuadraticModel(K, weights, P, symmetric(problem.curvature(P)))
        error = nan_unless(jnp.isfinite(P).all(), jnp.zeros((), dtype))
    return model, error, is_definite(model.curvature)


def optimal_model(system: LinearSystem, weights: Weights) -> tuple[QuadraticModel, Error]:
    """LQR's closed loop, and the error of its P. NaN where there is none."""
    problem = riccati(system.A, system.B, weights)
    P, error = stabilising_solution(problem)
    return QuadraticModel(problem.gain(P), weights, P, symmetric(problem.curvature(P))), error


def is_definite(matrix: Square) -> Array:
    return jnp.isfinite(cholesky(jax.lax.stop_gradient(matrix))[1]).all()


def linear_terms(cost: Cost, B: Array, t: Time) -> tuple[State, Action]:
    """The linear terms of a quadratic cost."""
    return jax.grad(lambda z: cost(z[0], z[1], t))((jnp.zeros_like(B[:, 0]), jnp.zeros_like(B[0])))


def steady_tracking(
    system: LinearSystem, cost: Cost, model: QuadraticModel, t: Time
) -> tuple[Action, State, State]:
    """If step t's reference held for ever: LQR's offset, the steady state, and the slope to go."""
    B, K = system.B, model.K
    q, r = linear_terms(cost, B, t)
    leak = jnp.eye(len(B), dtype=B.dtype) - system.A + B @ K
    slope = solve(leak.T, (q - K.T @ r)[:, None])
    offset = -solve(model.curvature, r[:, None] + B.T @ slope) / 2
    return offset[:, 0], solve(leak, B @ offset)[:, 0], slope[:, 0]


class Schedule(NamedTuple):
    """The best `u = -K x + offset` at each step, the cost to go after it, and `R + B'PB`."""

    K: Float[Array, "T m n"]
    offsets: Float[Array, "T m"]
    P: Float[Array, "T n n"]
    curvatures: Float[Array, "T m m"]

    @property
    def penalties(self) -> Float[Array, "T n n"]:
        """The weight at each step on the covariance of an error in the state acted on."""
        return self.K.mT @ self.curvatures @ self.K


def backward_pass(
    system: LinearSystem, cost: Cost, steps: int, P: Square, slope: State
) -> tuple[Schedule, Array]:
    """The schedule if the last state costs `x'Px + slope'x`, and whether there is a best one."""

    def step(to_go: tuple[Square, State], matrices: tuple, t: Time) -> tuple[tuple, tuple]:
        (P, slope), (A, B), weights = to_go, matrices, cost.quadratic_weights(t)
        assert weights is not None
        problem, (q, r) = riccati(A, B, weights), linear_terms(cost, B, t)
        curvature = symmetric(problem.curvature(P))
        W = cholesky(curvature)[1]
        K = product(W.T, product(W, problem.coupling(P)))
        offset = -times(W.T, times(W, r + times(B.T, slope))) / 2
        slope = q - times(K.T, r) + times(problem.closed(K).T, slope)
        return (problem.step(P, K), slope), Schedule(K, offset, P, curvature)

    matrices, time = (system.A, system.B), jnp.arange(steps, dtype=jnp.int32)
    _, schedule = hot_loop(
        lambda: scan_schedule(step, (P, slope), matrices, time, steps, reverse=True)
    )
    # A curvature that is not definite makes its gain NaN, and all the earlier ones.
    return schedule, jnp.isfinite(schedule.K[:1]).all()
