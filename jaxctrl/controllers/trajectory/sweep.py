"""The backward pass: the best change to a trajectory's actions under a linear-quadratic model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxctrl.base.kernels import hot_loop
from jaxctrl.base.numerics import ratio, times
from jaxctrl.controllers.quadratic import riccati
from jaxctrl.controllers.trajectory.problem import Actions, Expansion, States
from jaxctrl.core.cost import Scalar
from jaxctrl.core.system import State
from jaxctrl.linalg.box import box_minimum, minimum_holding
from jaxctrl.linalg.dense import FEW_TERMS, Square, diagonal, product
from jaxctrl.linalg.riccati import Riccati
from jaxctrl.models.saturation import Limits

_SMALL_STATE = 16


class _Stage(Riccati):
    """Spells out longer products, so that a sweep is one kernel. A batch would be slower so."""

    @property
    def most_terms(self) -> int:
        is_small = len(self.A) <= _SMALL_STATE and len(self.R) <= FEW_TERMS
        return _SMALL_STATE if is_small else FEW_TERMS


class Sweep(NamedTuple):
    """Play `goals - gains dx`. The cost to go from each state is then `dx' P dx + slopes' dx`."""

    goals: Actions
    gains: Float[Array, "T m n"]
    held: Bool[Array, "T m"]
    P: Float[Array, "T+1 n n"]
    slopes: States
    stiffness: Actions  # a positive stand-in for each action's curvature, in the problem's units
    saving: Scalar  # what the model predicts; NaN if it has no minimum

    def costates(self, moves: States) -> States:
        return self.slopes + 2 * jax.vmap(times)(self.P, moves)


def sweep(
    model: Expansion,
    actions: Actions,
    *,
    limits: Limits | None = None,
    held: Bool[Array, "T m"] | None = None,
    damping: ArrayLike = 0,
    size: ArrayLike = 0,
) -> Sweep:
    """The Riccati recursion, with the actions kept within `limits` or kept still where `held`.

    `damping` adds that multiple of the stiffness to the curvature. Where the cost is straight, the
    stiffness is that of a step which saves about `size`.
    """

    def step(to_go: tuple[Square, State], row: tuple) -> tuple[tuple, tuple]:
        (P, slope), (A, B, weights, q, r, drift, u, held) = to_go, row
        problem = _Stage(*riccati(A, B, weights))
        ahead = slope + 2 * times(P, drift)
        pull, own = r + times(B.T, ahead), diagonal(problem.R)
        later = diagonal(problem.curvature(P)) - own
        straight = pull * ratio(pull, jnp.asarray(size, u.dtype), otherwise=pull)
        stiffness = jnp.abs(own) + jnp.abs(later) + straight
        problem = problem._replace(R=problem.R + jnp.diag(damping * stiffness))
        curvature, coupling = problem.curvature(P), problem.coupling(P)
        idle = (stiffness == 0) & (pull == 0)
        if limits is None:
            best = minimum_holding(curvature, pull, u, idle if held is None else held)
        else:
            best = box_minimum(curvature, pull, u, *(jnp.where(idle, u, end) for end in limits))
        K, change = product(best.inverse, coupling), best.point - u
        saving = -jnp.sum(change * (pull + times(curvature, change)))
        earlier = problem.step(P, K), q + times(A.T, ahead) + 2 * times(coupling.T, change)
        return earlier, (best.point, K, best.held, *to_go, stiffness, saving)

    rows = model.A, model.B, model.weights, model.q, model.r, model.drift, actions, held
    first, series = hot_loop(lambda: jax.lax.scan(step, model.end, rows, reverse=True))
    goals, gains, on_limits, *to_go, stiffness, savings = series
    P, slopes = (jnp.concatenate([x[None], rest]) for x, rest in zip(first, to_go, strict=True))
    return Sweep(goals, gains, on_limits, P, slopes, stiffness, savings.sum())
