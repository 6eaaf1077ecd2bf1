"""The bounded disturbance that costs a controller most."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxctrl.base.checks import as_array, as_count, as_key, as_positive
from jaxctrl.base.errors import DivergenceError, InputError, checked
from jaxctrl.base.numerics import inverse_root, ratio
from jaxctrl.base.tracing import cast, choose, compiled, constant, float_dtype
from jaxctrl.core.controller import Controller
from jaxctrl.core.cost import Scalar
from jaxctrl.core.loop import check_fit
from jaxctrl.core.rollout import Run, rollout
from jaxctrl.core.system import System

Signal = Float[Array, "T k"]

# The axes over which each kind of bound takes the Euclidean norm.
_AXES = {"step": (1,), "channel": (), "run": (0, 1)}
_ROUND = 20  # iterations between tests of progress
# The search stops when a round adds less than this share to what every start has gained.
_SETTLED = 1e-5
# Steps are in units of the bound. A far longer one ends where the gradient points, whatever its
# start, which for a convex cost is always a gain.
_LONGEST_STEP = 1e3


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
        "The run or its gradient is not finite even with no disturbance, or at every start. Check "
        "that the controller stabilises this plant, and that the cost is finite."
    )
    return checked(worst, ok, error)


@compiled
def _search(
    parts: tuple, given: tuple, key: PRNGKeyArray, shape: tuple[int, ...], per: str, count: int
) -> tuple[WorstCase, Bool[Array, ""]]:
    E, bound, x0 = cast(given, dtype := float_dtype((parts[0], given[0])))

    def disturb(unit: Signal) -> tuple[WorstCase, Run]:
        signal = bound.reshape(1, -1) * unit
        w = signal if E is None else signal @ E.T
        run = rollout(*parts, w, x0=x0, record=())
        return WorstCase(w, signal, run.total_cost), run

    def rate(unit: Signal) -> tuple[Scalar, Signal]:
        value, slope = jax.value_and_grad(lambda unit: disturb(unit)[0].total_cost)(unit)
        return constant((jnp.where(jnp.isnan(value), jnp.inf, value), slope))

    def norms(unit: Signal) -> Array:
        return jnp.sum(unit**2, axis=_AXES[per], keepdims=True)

    starts = jax.vmap(lambda start: start * inverse_root(norms(start)))(_starts(key, shape, dtype))
    best = _ascend(rate, norms, starts, count)
    unit = best.point[jnp.argmax(best.value)]
    worst, runs = jax.vmap(disturb)(jnp.stack([unit, jnp.zeros_like(unit)]))
    worst = jax.tree.map(lambda pair: pair[0], worst)
    worst = worst._replace(total_cost=jnp.where(runs.ok[0], worst.total_cost, jnp.inf))
    return worst, runs.ok[1] & (~runs.ok[0] | jnp.isfinite(best.slope).all(axis=(1, 2)).any())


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
    streak: Scalar  # how many steps in a row have gained


def _ascend(rate: Callable, norms: Callable, starts: Array, count: int) -> _Climber:
    """Projected gradient ascent with Nesterov's momentum. A step that loses is taken back."""

    def project(point: Signal) -> Signal:
        return point / jnp.sqrt(jnp.maximum(norms(point), 1))

    def climb(now: _Climber) -> _Climber:
        slope = jnp.nan_to_num(ratio(now.slope, jnp.abs(now.slope).max()))
        goal = project(now.point + now.length * slope * inverse_root(norms(slope).mean()))
        trial = project(goal + now.streak / (now.streak + 3) * (goal - now.goal))
        value, slope = rate(trial)
        longer = jnp.minimum(2 * now.length, _LONGEST_STEP)
        shorter = jnp.where(now.streak > 1, now.length, jnp.minimum(now.length, 4) / 4)
        gained = _Climber(trial, value, slope, goal, longer, now.streak + 1)
        return choose(value > now.value, gained, now._replace(length=shorter, streak=0 * shorter))

    def run_round(carry: tuple) -> tuple:
        done, _, before = carry
        end = jnp.minimum(done + _ROUND, count + 1)
        after = jax.lax.fori_loop(done, end, lambda _, now: jax.vmap(climb)(now), before)
        gaining = after.value - before.value > _SETTLED * jnp.abs(after.value)
        return end, gaining.any() & jnp.isfinite(after.value).all(), after

    # The first step has no slope to follow, and only rates the starts.
    zero = jnp.zeros_like(starts[:, 0, 0])
    first = _Climber(starts, zero - jnp.inf, 0 * starts, starts, zero + 1, zero)
    return jax.lax.while_loop(lambda c: c[1] & (c[0] <= count), run_round, (0, True, first))[2]
