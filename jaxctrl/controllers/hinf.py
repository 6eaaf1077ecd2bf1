"""H-infinity state feedback."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxctrl.base.checks import as_positive, read_array
from jaxctrl.base.errors import InputError, checked, nan_unless
from jaxctrl.base.kernels import hot_loop
from jaxctrl.base.tracing import cast, compiled, float_dtype, settled
from jaxctrl.controllers.linear import LinearController
from jaxctrl.controllers.quadratic import (
    QuadraticModel,
    is_definite,
    is_quadratic,
    linear_terms,
    quadratic_model,
    riccati,
)
from jaxctrl.core.cost import Cost, Scalar
from jaxctrl.linalg.accuracy import NO_DIGITS, TOLERANCE, Error, accurate
from jaxctrl.linalg.dense import Square, cholesky, diagonal, product
from jaxctrl.linalg.implicit import as_root
from jaxctrl.linalg.lyapunov import is_stable
from jaxctrl.linalg.riccati import Gain, Riccati, recursion_limit, stabilising_solution
from jaxctrl.models.linear_system import LinearSystem, as_linear_system
from jaxctrl.models.readout import on_state

# The gain is ill-conditioned at the least level, so the default design backs off by this factor.
_BACK_OFF = 1.01
# For the same reason, the estimated error of its Riccati solution is held to a looser bound.
_TOLERANCE = 0.02
# The search covers levels up to this multiple of its lower bound.
_WIDEST = 2.0**24


class HInfinityController(LinearController):
    """`u = -K x`, under which a run from rest costs less than `level^2 sum |w_t|^2`."""

    level: Scalar

    def __init__(self, K: Gain, level: Scalar):
        self.K, self.offset, self.level = K, None, level


@settled
def hinf(
    system: LinearSystem, cost: Any, *, level: Any = None, disturbance_matrix: Any = None
) -> HInfinityController:
    """The gain that guards against the worst disturbance, for `x' = A x + B u + E w`.

    It plays the saddle point of `sum cost_t - level^2 |w_t|^2`, seeing `x_t` but not `w_t`. As
    the level grows it becomes LQR.

    Args:
        system: the plant.
        cost: a constant, semidefinite quadratic cost that is least at the origin.
        level: the bound on the gain from w to the root of the cost. By default it is 1% above
            `least_hinf_level`.
        disturbance_matrix: E; by default the identity.

    Raises:
        StabilityError: no gain achieves the level. Under a transformation K is NaN instead.
        PrecisionError: the design is too badly conditioned for this dtype.
    """
    game = _read_game(system, cost, disturbance_matrix)
    if level is None:
        return HInfinityController(*_least_level(game)[1:])
    level = as_positive(level, "level")

    def explain() -> str:
        return f"No gain achieves this H-infinity level. The least is {_least_level(game)[0]:.6g}."

    K, error = _design(game, level)
    return HInfinityController(*accurate((K, level), error, explain, _TOLERANCE))


@settled
def least_hinf_level(system: LinearSystem, cost: Any, *, disturbance_matrix: Any = None) -> Scalar:
    """The least level that `hinf` can achieve, from above, by bisection.

    Its derivative is that of a level just above the least, so it is good to about three digits in
    float64 and two in float32.
    """
    return _least_level(_read_game(system, cost, disturbance_matrix))[0]


class _Game(NamedTuple):
    system: LinearSystem
    model: QuadraticModel  # LQR's
    E: Float[Array, "n k"]

    def joint(self, level: Scalar) -> Riccati:
        """The equation in which the disturbance is a second input, whose price is negative."""
        A, B, Q, R, S = riccati(self.system.A, self.system.B, self.model.weights)
        prices = jax.scipy.linalg.block_diag(R, -jnp.eye(self.E.shape[1], dtype=A.dtype))
        E = self.E / level
        return Riccati(A, jnp.hstack([B, E]), Q, prices, jnp.hstack([S, jnp.zeros_like(E)]))

    def slack(self, level: Scalar, P: Square) -> Float[Array, "k k"]:
        """`I - E'PE / level^2`, which is definite while a push costs more than it gains."""
        E = self.E / level
        return jnp.eye(E.shape[1], dtype=E.dtype) - product(E.T, P, E)

    def saddle(self, level: Scalar, P: Square) -> tuple[Gain, Bool[Array, ""]]:
        """The controller's gain at a root P, and whether that root is a saddle point."""
        alone = riccati(self.system.A, self.system.B, self.model.weights)
        K = self.joint(level).gain(P)[: len(alone.R)]
        curved = is_definite(self.slack(level, P)) & is_definite(alone.curvature(P))
        return K, curved & is_stable(nan_unless(curved, alone.closed(K)))


def _read_game(system: LinearSystem, cost: Any, E: Any) -> _Game:
    cost = on_state(as_linear_system(system), cost)
    error = InputError(
        "H-infinity design needs a constant QuadraticCost with no reference but the origin. To "
        "hold another state, use around(system, hinf, cost, x=reference)."
    )
    if not is_quadratic(cost) or cost.steps is not None:
        raise error
    model = quadratic_model(system, cost, tolerance=TOLERANCE)
    if cost.has_target:
        model = checked(model, _is_least_at_origin(system, cost), error)
    n = system.state_dim
    E = np.eye(n, dtype=np.float32) if E is None else E
    return _Game(system, model, read_array(E, "disturbance_matrix", (n, "k")))


@compiled
def _is_least_at_origin(system: LinearSystem, cost: Cost) -> Array:
    return ~jnp.concatenate(linear_terms(cast(cost, system.B.dtype), system.B, jnp.int32(0))).any()


@compiled
def _design(game: _Game, level: Scalar) -> tuple[Gain, Error]:
    game, level = cast((game, level), float_dtype(game.system))
    P, error = stabilising_solution(game.joint(level))
    K, is_saddle = game.saddle(level, P)
    # A level of zero is the least where the disturbance costs nothing, and then LQR achieves it.
    free = level == 0
    return jnp.where(free, game.model.K, K), jnp.where(free, 0, nan_unless(is_saddle, error))


def _least_level(game: _Game) -> tuple[Scalar, Gain, Scalar]:
    """The least level, and the default design's gain and level."""
    least, level = _bisect(game)
    # The bisection takes lost digits for a level too low. It is believed if they return nearby.
    K, error = _design(game, level)
    # A level that was found can fail only by rounding.
    error = nan_unless(jnp.isfinite(least), jnp.fmin(error, 0.9 * NO_DIGITS))
    return accurate((least, K, level), error, lambda: "No level could be achieved.", _TOLERANCE)


@compiled
def _bisect(game: _Game) -> tuple[Scalar, Scalar]:
    game = cast(game, dtype := float_dtype(game.system))
    fixed = jax.lax.stop_gradient(game)
    units = riccati(fixed.system.A, fixed.system.B, fixed.model.weights).units()
    both = jnp.outer(units, units)
    width = 1 + 4 * jnp.finfo(dtype).eps ** 0.5

    def narrow(bracket: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        low, high = bracket
        middle = jnp.sqrt(low) * jnp.sqrt(high)
        # From LQR's, the value only rises with the horizon, if the game has one.
        P = recursion_limit(fixed.joint(middle).in_units(units), fixed.model.P * both, rising=True)
        achieved = fixed.saddle(middle, P / both)[1]
        return jnp.where(achieved, low, middle), jnp.where(achieved, middle, high)

    # One push along a column of E already costs this much under the best response to it.
    low = jnp.sqrt(jnp.max(diagonal(product(fixed.E.T, fixed.model.P, fixed.E))))
    widest = low, _WIDEST * low
    _, least = hot_loop(lambda: jax.lax.while_loop(lambda x: x[1] > width * x[0], narrow, widest))

    # However the saddle point is lost, this barrier's slope grows without bound on the way there.
    # So its contours close in on the least level, and lend it their slope.
    def barrier(level: Scalar) -> Scalar:
        P, _ = stabilising_solution(game.joint(level))
        return jnp.sum(jnp.log(diagonal(cholesky(game.slack(level, P))[0])))

    least = nan_unless((least < _WIDEST * low) | (low == 0), as_root(barrier, least))
    return least, _BACK_OFF * least
