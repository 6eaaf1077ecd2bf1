"""The weights with which random recommendations hold a preference, or steer it to a target."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxctrl.base.checks import as_positive
from jaxctrl.base.errors import InputError, StabilityError, checked, is_traced
from jaxctrl.base.tracing import settled
from jaxctrl.core.cost import Scalar
from jaxctrl.linalg.conic import minimise_conic
from jaxctrl.preferences.sphere import as_directions, inner
from jaxctrl.preferences.users import Assimilation, BiasedAssimilation, User

_ROUNDING = 1e-6  # the angle by which float32 may have moved a target or an item
_LEAST_GAP = 1e-5  # a smaller one is not told from zero, given the solver's accuracy


class Steering(NamedTuple):
    """Weights for `Randomised`, and the rate at which they draw a preference to the target.

    Near the target, the mean dynamics shrink the angle to it by `gap * eta_t` of itself each step.
    """

    weights: Float[Array, " items"]
    gap: Scalar


@settled
def steering_weights(
    user: User, target: Any, *, start: Any = None, tolerance: Any = 0.0
) -> Steering:
    """The distribution over the user's catalogue that draws a preference to `target` fastest.

    To hold a preference, make it the target. Under biased assimilation, `target` becomes the top
    eigenvector of `sum_i a_i q_i q_i'`, with the widest gap to the next eigenvalue. Under plain
    assimilation it becomes the direction of `sum_i a_i q_i`, whose length is the gap. The
    preference converges if the steps decay, and otherwise hovers there.

    Clarabel solves the program on the host. It works under `jit` and `vmap`, but not `grad`.

    Args:
        user: the dynamics and the catalogue.
        target: the preference to reach.
        start: the present preference, to check that it leads to `target` and not its opposite.
        tolerance: the angle in radians by which the resting point may miss the target.

    Raises:
        StabilityError: no distribution over this catalogue does it.
        InputError: it is differentiated.
    """
    if not isinstance(user, Assimilation | BiasedAssimilation):
        raise InputError(
            f"user must be an Assimilation or a BiasedAssimilation, but is a {type(user).__name__}."
        )
    biased, catalogue = isinstance(user, BiasedAssimilation), user.catalogue
    target = as_directions(target, "target", (user.state_dim,))
    tolerance = as_positive(tolerance, "tolerance", or_zero=True)
    if start is not None:
        facing = inner(as_directions(start, "start", target.shape), target)
        error = StabilityError(
            "start is at a right angle or more from target, so biased assimilation would not lead "
            "there but to the opposite. Steer to a preference between the two first."
        )
        target = checked(target, facing > (0 if biased else -np.inf), error)

    if is_traced(problem := (catalogue, target, tolerance)):
        return _called_back(biased, *problem)
    steering = _solve(biased, *problem)
    error = StabilityError(
        "No distribution over this catalogue makes target attract a preference. Add items that "
        "surround it closely, or allow a miss with tolerance."
    )
    return checked(jax.device_put(steering), np.isfinite(steering.gap), error)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _called_back(biased: bool, catalogue: Array, target: Array, tolerance: Array) -> Steering:
    shapes: Any = [jax.ShapeDtypeStruct(s, catalogue.dtype) for s in (catalogue.shape[:1], ())]
    solve, problem = functools.partial(_solve, biased), (catalogue, target, tolerance)
    return jax.pure_callback(solve, Steering(*shapes), *problem, vmap_method="sequential")


@_called_back.defjvp
def _(biased: bool, primals: Any, tangents: Any) -> Any:
    raise InputError(
        "steering_weights calls a solver outside JAX, and has no derivative. To hold the weights "
        "fixed, pass its arguments through jax.lax.stop_gradient."
    )


def _solve(biased: bool, catalogue: Any, target: Any, tolerance: Any) -> Steering:
    """The weights and the gap on the host, or NaN."""
    items, v = np.asarray(catalogue, float), np.asarray(target, float)
    weights, gap = np.full(len(items), np.nan), np.nan
    if np.isfinite(items.sum() + v.sum() + float(tolerance)):
        across = np.linalg.qr(v[:, None], mode="complete")[0][:, 1:]  # the axes normal to v
        slope = np.tan(np.clip(float(tolerance), _ROUNDING, 1.5))
        weights, gap = _widest_gap(biased, items @ v, items @ across, slope) or (weights, gap)
    return Steering(*(np.asarray(x, catalogue.dtype) for x in (weights, gap)))  # pyright: ignore[reportArgumentType]


def _widest_gap(
    biased: bool, along: np.ndarray, across: np.ndarray, slope: float
) -> tuple[np.ndarray, float] | None:
    pull, (count, size) = along if biased else np.ones_like(along), across.shape
    inward, sideways = pull * along, pull[:, None] * across

    def affine(constant: Any, of_weights: np.ndarray, of_gap: Any) -> np.ndarray:
        ends = [np.broadcast_to(x, (1, *of_weights.shape[1:])) for x in (constant, of_gap)]
        return np.concatenate([ends[0], of_weights, ends[1]])

    rivals = across[:, :, None] * across[:, None] if biased else np.zeros((count, 1, 1))
    identity, first = np.eye(rivals.shape[1]), np.eye(1 + size)[0]
    solution = minimise_conic(
        # An item and its opposite pull a biased user alike, so ties go to the better rating.
        -affine(0, _LEAST_GAP * along, 1),
        nonnegative=count,
        zero=[affine(-1, np.ones((count, 1)), 0)],
        # The resting point misses the target by an angle whose tangent is at most sideways / gap.
        second_order=[affine(0, np.insert(sideways, 0, 0, axis=1), slope * first)],
        semidefinite=[affine(0, inward[:, None, None] * identity - rivals, -identity)],
    )
    found = solution.unknowns[:-1].clip(0)
    if not 0.5 < found.sum() < 2:
        return None
    found /= found.sum()
    rival = np.linalg.eigvalsh((across.T * found) @ across)[-1] if biased else 0
    width = found @ inward - rival
    rests = np.linalg.norm(found @ sideways) <= slope * width + _LEAST_GAP / 100
    return (found, width) if rests and width > _LEAST_GAP else None
