"""The iteration of iLQR: expand, sweep back, and search forward along the result.

One integer, the caution, says which model is swept. At zero it is Newton's, which converges fast
and alone can show that a point is a minimum, but misleads far from one. At `_CONVEX` it is iLQR's,
without the curvature of the dynamics or any concavity of the cost. Between them it is a blend, and
beyond `_CONVEX` the actions are damped too.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxctrl.base.batching import in_turn_on_cpu, when
from jaxctrl.base.numerics import inverse_root, times
from jaxctrl.base.tracing import Packed, choose
from jaxctrl.controllers.quadratic import is_definite
from jaxctrl.controllers.trajectory.problem import (
    Expansion,
    Problem,
    StageWeights,
    Trajectory,
    first_guess,
)
from jaxctrl.controllers.trajectory.sweep import Sweep, sweep
from jaxctrl.core.cost import Scalar
from jaxctrl.linalg.dense import Square, diagonal

Flag = Bool[Array, ""]
Count = Int[Array, ""]
Costs = Float[Array, " T+1"]

_CONVEX, _HOPELESS = 8, 24
_BOLDER = 3  # how far a good step lowers a caution that is at most `_CONVEX`
_LEAST_DAMPING, _DAMPING_FACTOR = 1e-3, 8
_SHORTEST_STEP = 2**-10
# A step is taken if it saves this share of what the model predicts for it.
_ENOUGH = 0.1
# The convex model is left, by degrees or at once, when its step would save less than these shares
# of the cost.
_NEAR, _VERY_NEAR = 1e-2, 1e-6
# Leaving a saddle raises the cost by about this share.
_NUDGE = 0.01
# In roundings of the cost: the saving that is not worth a step, and the one that a step may miss.
_SETTLED, _STALLED = 4, 256


class Search(NamedTuple):
    trajectory: Trajectory
    costs: Costs
    caution: Count
    iterations: Count
    confirmations: Count  # how many iterations in a row found a minimum


def search(
    problem: Problem,
    guess: Trajectory,
    iterations: ArrayLike,
    *,
    confirmations: int = 1,
    blind: ArrayLike = False,
    near: ArrayLike = False,
    usual: ArrayLike = 0,
) -> tuple[Search, Flag]:
    """Improve a guess, and say whether it converged. The result has no derivatives.

    `blind` says that the guess is only a default, and `near` that it is close to an optimum and has
    its costates. A search that rounding stops is judged against the `usual` cost of such problems,
    if its own is smaller.
    """
    return _search(Packed(problem), guess, (iterations, confirmations, blind, near, usual))


@in_turn_on_cpu  # together, all would pay for the longest loop of any at every level
@jax.jit
def _search(packed: Packed, guess: Trajectory, settings: tuple) -> tuple[Search, Flag]:
    problem, (iterations, confirmations, blind, near, usual) = packed.unpacked(), settings
    played, costs, finite = problem.follow(guess, guess.actions)
    caution, zero = jnp.where(near & finite, 0, _CONVEX).astype(jnp.int32), jnp.int32(0)
    # An unstable plant runs far away under a blind guess. The first model is then of a state that
    # stays put, which is no run and so has no finite cost, and the cheaper outcome is kept.
    resting = first_guess(problem.x0, guess.actions), jnp.full_like(costs, jnp.inf)
    first = Search(*choose(~finite | blind, resting, (played, costs)), caution, zero, zero)

    def iterate(now: Search) -> Search:
        after = _iterate(problem, now, usual)
        worse = jnp.isinf(now.costs[0]) & finite & (costs.sum() < after.costs.sum())
        return choose(worse, after._replace(trajectory=played, costs=costs), after)

    def unfinished(now: Search) -> Flag:
        going = (now.confirmations < confirmations) & (now.caution < _HOPELESS)
        return going & (now.iterations < iterations)

    found = jax.lax.while_loop(unfinished, iterate, first)
    return found, found.confirmations > 0


def _iterate(problem: Problem, now: Search, usual: ArrayLike) -> Search:
    about, size = now.trajectory, jnp.abs(now.costs).sum()
    model = problem.expand(about)
    model = model._replace(drift=jnp.where(jnp.isinf(size), model.drift, 0))  # else it is rounding
    best, caution = _definite_sweep(problem, model, now, jnp.nan_to_num(size, posinf=0))

    # Rounding a state or an action moves the cost too, and near a target far more than its size.
    moved = jnp.abs(best.slopes * about.states).sum() + jnp.abs(model.r * about.actions).sum()
    eps = jnp.finfo(size.dtype).eps
    rounding = jnp.where(jnp.isfinite(size), eps * (size + moved), jnp.nan)
    level = best.saving <= _SETTLED * rounding

    saddle = level & (now.caution == 0) & (caution > 0)
    noise = np.random.default_rng(0).standard_normal(about.actions.shape).astype(size.dtype)
    nudge = noise * jnp.sqrt(_NUDGE * size / noise.size) * inverse_root(best.stiffness)
    best = best._replace(goals=best.goals + jnp.where(saddle, nudge, 0))
    allowance = jnp.where(saddle, jnp.inf, jnp.where(level, _SETTLED * rounding, 0))
    trajectory, costs, length, taken = _line_search(problem, model, now, best, allowance)
    level |= ~taken & (best.saving <= _STALLED * jnp.maximum(rounding, eps * usual))

    trusted = taken & ((length >= 1 / 2) | (caution == _CONVEX))
    near = (caution < _CONVEX) | (best.saving <= _NEAR * size) & jnp.isfinite(size)
    bolder = jnp.maximum(caution - jnp.where(caution > _CONVEX, 1, _BOLDER * near), 0)
    bolder *= (caution > _CONVEX) | (best.saving > _VERY_NEAR * jnp.nan_to_num(size, posinf=0))
    return Search(
        trajectory,
        costs,
        jnp.where(level, 0, jnp.where(trusted, bolder, caution + 1)),
        now.iterations + 1,
        jnp.where(level & (caution == 0), now.confirmations + 1, 0),
    )


def _definite_sweep(
    problem: Problem, model: Expansion, now: Search, size: Scalar
) -> tuple[Sweep, Count]:
    """The sweep with the least caution, from the present one up, that has a minimum."""
    about = now.trajectory
    bends = when(now.caution < _CONVEX, lambda: problem.bends(about), 0 * model.weights)
    exact, limits = model.weights + bends, problem.limits
    if limits is not None:  # a first guess needs feedback, which an action on its limit lacks
        slack = jnp.where(jnp.isinf(now.costs[0]), jnp.inf, 0)
        limits = limits[0] - slack, limits[1] + slack

    def attempt(caution: Count) -> tuple[Sweep, Count]:
        rung = caution.astype(size.dtype)
        convex = when(caution > 0, lambda: _convex(model.weights), exact)
        blend = exact + (rung / _CONVEX) ** 2 * (convex - exact)
        chosen = model._replace(weights=jnp.where(caution < _CONVEX, blend, convex))
        damping = (caution > _CONVEX) * _LEAST_DAMPING * _DAMPING_FACTOR ** (rung - _CONVEX - 1)
        best = sweep(chosen, about.actions, limits=limits, damping=damping, size=size)
        return best, caution

    def failed(last: tuple[Sweep, Count]) -> Flag:
        return ~jnp.isfinite(last[0].saving) & (last[1] < _HOPELESS)

    # Starting from a failure keeps the sweep from being compiled twice.
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, now.caution)[0])
    first = blank._replace(saving=jnp.nan * size), now.caution - 1
    return jax.lax.while_loop(failed, lambda last: attempt(last[1] + 1), first)


def _convex(weights: StageWeights) -> StageWeights:
    """Each step's weights if they are semidefinite, and else with a dominant diagonal."""

    def shortfall(weights: Square) -> Array:
        size = jnp.abs(own := diagonal(weights))
        rows = jnp.sqrt(size) * times(jnp.abs(weights), inverse_root(size))
        return jnp.maximum(size, rows - size) - own

    def mended(weights: Square, lacking: Array) -> Square:
        own = diagonal(weights)
        is_convex = is_definite(weights + jnp.diag(jnp.where(own == 0, 1, _LEAST_DAMPING * own)))
        return weights + jnp.diag(jnp.where(is_convex, 0, lacking))

    lacking = jax.vmap(shortfall)(weights)
    return when(lacking.any(), lambda: jax.vmap(mended)(weights, lacking), weights)


def _line_search(
    problem: Problem, model: Expansion, now: Search, best: Sweep, allowance: Scalar
) -> tuple[Trajectory, Costs, Scalar, Flag]:
    """Halve the step until it saves enough, or costs at most an `allowance` that is not zero."""
    about = now.trajectory._replace(gains=best.gains, held=best.held, costates=best.slopes)
    slopes = jnp.vstack([model.q, model.end[1]]), model.r

    def halve(last: tuple) -> tuple:
        length = last[2] / 2
        actions = best.goals - (1 - length) * (best.goals - about.actions)
        trial, costs, finite = problem.follow(about, actions)
        saved, predicted = jnp.sum(now.costs - costs), length * (2 - length) * best.saving
        taken = saved >= jnp.where(allowance > 0, -allowance, _ENOUGH * predicted)
        # A cost such as 1 - cos(x) loses a small saving to rounding, but its slopes do not.
        ends = zip(slopes, problem.slopes(*trial[:2]), about[:2], trial[:2], strict=True)
        by_slopes = sum(jnp.sum((g + h) * (x - y)) for g, h, x, y in ends) / 2
        taken |= (length == 1) & (jnp.abs(by_slopes - predicted) < _ENOUGH * predicted)
        return trial, costs, length, taken & finite

    first = about, now.costs, jnp.full_like(best.saving, 2), jnp.bool_(False)
    trial, costs, length, taken = jax.lax.while_loop(
        lambda last: ~last[3] & (last[2] > _SHORTEST_STEP), halve, first
    )
    trial = trial._replace(costates=best.costates(trial.states - about.states))
    return *choose(taken, (trial, costs), (about, now.costs)), length, taken
