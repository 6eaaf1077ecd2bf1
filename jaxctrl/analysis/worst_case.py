"""The bounded disturbance that costs a controller most."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxctrl.base.batching import when
from jaxctrl.base.checks import as_array, as_count, as_key, as_positive
from jaxctrl.base.errors import DivergenceError, InputError, checked
from jaxctrl.base.kernels import rowwise
from jaxctrl.base.numerics import inverse_root, ratio
from jaxctrl.base.tracing import cast, choose, compiled, constant, float_dtype
from jaxctrl.core.controller import Controller
from jaxctrl.core.cost import Scalar
from jaxctrl.core.loop import check_fit
from jaxctrl.core.rollout import rollout
from jaxctrl.core.system import System

Signal = Float[Array, "T k"]

# The axes over which each kind of bound takes the Euclidean norm.
_AXES = {"step": (1,), "channel": (), "run": (0, 1)}
# The shares of the iterations at which the first two phases of a search end.
_RELAXED_SHARE, _ROAM_SHARE = 0.15, 0.6
# Roaming begins with steps of this multiple of the bound, at the momentum of a streak this long.
_ROAM_STEP, _ROAM_STREAK = 0.3, 12
# A step this long ends where the gradient points, which for a convex cost is always a gain.
_LONGEST_STEP = 1e3
# The last phase ends after this many steps in a row that each gain less than this share.
_PATIENCE, _NEGLIGIBLE = 12, 1e-5


class WorstCase(NamedTuple):
    """The result of `worst_disturbance`.

    Attributes:
        disturbances: the `w` to pass to `rollout`.
        signal: the same before the disturbance matrix, which is what the bound holds for.
        total_cost: the cost of that run. It is infinite if the disturbance makes the run overflow.
    """

    disturbances: Float[Array, "T n"]
    signal: Signal
    total_cost: Scalar


def worst_disturbance(
    system: System,
    controller: Controller,
    cost: Any,
    *,
    steps: int,
    bound: Any,
    per: Literal["step", "channel", "run"] = "step",
    disturbance_matrix: Any = None,
    x0: Any = None,
    starts: int = 8,
    iterations: int = 300,
    key: PRNGKeyArray | None = None,
) -> WorstCase:
    """Search for the `w_t = E d_t` that maximises the total cost, by gradient ascent on a run.

    The search is local, so the true worst case may cost more. Derivatives hold `d / bound` fixed,
    which at a maximum gives those of the worst cost itself.

    Args:
        steps: the length of the run.
        bound: on the Euclidean norm of each `d_t`, unless `per` says otherwise.
        per: "channel" bounds each entry of d, by one number or one for each channel. "run" bounds
            the root of the energy, `sqrt(sum_t |d_t|^2)`.
        disturbance_matrix: E; by default the identity.
        x0: the first state.
        starts: how many searches to run at once, from sinusoids and from white noise.
        iterations: the most gradient steps that each gets.
        key: seeds the starts.

    Raises:
        DivergenceError: the run is not finite even undisturbed. Under a transformation the result
            is NaN instead.
    """
    check_fit(system, controller)
    if per not in _AXES:
        raise InputError(f"per must be one of {list(_AXES)}, but is {per!r}.")
    n, E = system.state_dim, disturbance_matrix
    E = None if E is None else as_array(E, "disturbance_matrix", (n, "k"))
    k = n if E is None else E.shape[1]
    bound = as_positive(bound, "bound", (), *([(k,)] if per == "channel" else []), or_zero=True)
    x0 = None if x0 is None else system.admit(as_array(x0, "x0", (n,)))
    shape = as_count(starts, "starts", least=1), as_count(steps, "steps", least=1), k
    key = jax.random.key(0) if key is None else as_key(key)
    count = as_count(iterations, "iterations", least=1)
    worst, ok = _search((system, controller, cost), (E, bound, x0), key, shape, per, count)
    error = DivergenceError(
        "The undisturbed run is not finite, or no start has a finite gradient. Check that the "
        "controller stabilises this plant, and that the cost and its gradient are finite."
    )
    return checked(worst, ok, error)


@compiled
def _search(
    parts: tuple, given: tuple, key: PRNGKeyArray, shape: tuple[int, ...], per: str, count: int
) -> tuple[WorstCase, Bool[Array, ""]]:
    system, controller, cost = parts
    E, bound, x0 = cast(given, dtype := float_dtype((system, given[0])))

    def disturb(unit: Signal) -> tuple[WorstCase, Bool[Array, ""]]:
        signal = bound.reshape(1, -1) * unit
        w = signal if E is None else signal @ E.T
        run = rollout(system, controller, cost, w, x0=x0, record=())
        return WorstCase(w, signal, run.total_cost), run.ok

    def ascend(row: tuple[Signal, Array]) -> _Climber:
        return _ascend(lambda unit: disturb(unit)[0].total_cost, _AXES[per], *row, count)

    tops = rowwise(ascend, (_starts(key, shape, dtype), jnp.arange(shape[0]) % 4 < 2))
    unit = tops.point[jnp.argmax(tops.value)]
    # The undisturbed run tells a disturbance that breaks the loop from a loop that was broken.
    # It is run apart, since a kink at rest would spoil the derivative of a batch that held it.
    (worst, finite), (_, sound) = disturb(unit), disturb(jnp.zeros_like(unit))
    ok = sound & (~finite | jnp.isfinite(tops.slope).all(axis=(1, 2)).any())
    return worst._replace(total_cost=jnp.where(finite, worst.total_cost, jnp.inf)), ok


def _starts(key: PRNGKeyArray, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    """Every other one is white. The rest are sinusoids, from a constant to the fastest."""
    count, steps, _ = shape
    white = jax.random.normal(key, shape, dtype)
    share = jnp.linspace(0, 1, count - count // 2, dtype=dtype)
    frequencies = jnp.pi * (steps**share - 1) / max(steps - 1, 1)
    angles = frequencies[:, None, None] * jnp.arange(steps, dtype=dtype)[None, :, None]
    return white.at[::2].set(jnp.cos(angles + jnp.pi * white[::2, :1]))


class _Climber(NamedTuple):
    point: Signal
    value: Scalar
    slope: Signal
    goal: Signal  # where the last step would have ended without momentum
    length: Scalar
    streak: Scalar  # how many steps in a row were kept


def _ascend(
    total: Callable[[Signal], Scalar],
    axes: tuple[int, ...],
    start: Signal,
    relax: Array,
    count: int,
) -> _Climber:
    """Projected gradient ascent in the unit ball, with Nesterov's momentum, in three phases.

    With `relax`, the first bounds only the energy, which leads to a linear loop's worst frequency.
    In the second it roams, with steps of a set length that are kept even if they lose: a learning
    controller's cost is full of small ridges. The third keeps only gains on the best point met.
    """

    def step(roaming: _Climber, best: _Climber, idle: Scalar, progress: Scalar) -> tuple:
        relaxed = relax & (progress < _RELAXED_SHARE)

        def squares(signal: Signal) -> Array:
            each = jnp.sum(signal**2, axis=axes, keepdims=True)
            return jnp.where(relaxed, each.mean(), each)

        def project(signal: Signal) -> Signal:
            return signal / jnp.sqrt(jnp.maximum(squares(signal), 1))

        roam = _ROAM_STEP * jnp.maximum(1 - progress / _ROAM_SHARE, 0) ** 2
        roam, streak = jnp.where(relaxed, _LONGEST_STEP, roam), 0 * roam + _ROAM_STREAK
        now = choose(roam > 0, roaming._replace(length=roam, streak=streak), best)
        slope = ratio(now.slope, jnp.abs(now.slope).max())
        goal = project(
            now.point + now.length * jnp.nan_to_num(slope * inverse_root(squares(slope)))
        )
        trial = project(goal + now.streak / (now.streak + 3) * (goal - now.goal))
        value, slope = constant(jax.value_and_grad(total)(trial))
        value = jnp.where(jnp.isnan(value), jnp.inf, value)

        longer = jnp.minimum(2 * now.length, _LONGEST_STEP)
        reached = _Climber(trial, value, slope, goal, longer, now.streak + 1)
        shorter = jnp.where(now.streak > 1, now.length, jnp.minimum(now.length, 4) / 4)
        stayed = best._replace(length=shorter, streak=0 * shorter)
        goes_on = (roam > 0) | (value > best.value + _NEGLIGIBLE * jnp.abs(best.value))
        best = choose((value > best.value) & ~relaxed, reached, stayed)
        return reached, best, jnp.where(goes_on, 0, idle + 1)

    def unless_idle(carry: tuple, progress: Scalar) -> tuple[tuple, None]:
        return when(carry[2] < _PATIENCE, lambda: step(*carry, progress=progress), carry), None

    # The first step has no slope to follow, and only rates the start.
    start *= inverse_root(jnp.sum(start**2, axis=axes, keepdims=True))
    zero = jnp.zeros_like(start[0, 0])
    first = _Climber(start, zero - jnp.inf, 0 * start, start, zero, zero)
    progress = jnp.linspace(0, 1, count + 1, dtype=start.dtype)
    return jax.lax.scan(unless_idle, (first, first, zero), progress)[0][1]
