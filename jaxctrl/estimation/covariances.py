"""The covariances and gains along a record, which do not depend on the values in it."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxctrl.base.batching import in_any_run, in_turn_if_alone, only_if
from jaxctrl.base.kernels import hot_loop
from jaxctrl.base.schedules import scan_schedule
from jaxctrl.base.tracing import precise
from jaxctrl.estimation.step import (
    Correction,
    Spread,
    condition,
    linearised,
    propagate,
)
from jaxctrl.linalg.dense import Square, diagonal

Report = Literal["filtered", "predicted", "smoothed"]
Seen = Bool[Array, "T p"] | None

# A covariance that stays within this many roundings for this many steps has stopped changing:
# its drift in a step is then too small for the recursion itself to register.
_ROUNDINGS, _QUIET_STEPS = 8, 16


class Model(NamedTuple):
    """The matrices that shape the covariances. All but the prior may have a time axis."""

    A: Array
    C: Array
    process: Array
    measurement: Array
    prior: Square


class Covariances(NamedTuple):
    gains: Float[Array, "T n p"]
    whiteners: Float[Array, "T p p"]
    reported: Float[Array, "T n n"]
    smoother_gains: Float[Array, "T n n"] | None


class _Stage(NamedTuple):
    correction: Correction
    onward: Spread  # what the next step starts from


_Correct = Callable[[Spread, Array, Spread], Correction]
_Step = Callable[[_Correct, Spread, tuple, Any], _Stage]


def _forward(correct: _Correct, prior: Spread, matrices: tuple, seen: Array | None) -> _Stage:
    A, process, C, measurement = matrices
    if seen is not None:
        C, measurement = jnp.where(seen[:, None], C, 0), measurement.only(seen)
    correction = correct(prior, C, measurement)
    return _Stage(correction, propagate(correction.spread, A, process))


def _backward(correct: _Correct, later: Spread, matrices: tuple, _: None) -> _Stage:
    """Rauch, Tung and Striebel's step: each state is observed through the one after it."""
    A, process, filtered = matrices
    # Without process noise the gain would be A's inverse, and magnify rounding without end. Noise
    # at the level of that rounding stops it at the modes that have died out or underflowed.
    info, variances = jnp.finfo(A.dtype), jax.lax.stop_gradient(diagonal(later.covariance))
    blur = max(info.eps, 1e-13) * variances + info.tiny / info.eps
    correction = correct(filtered, A, process.widened(blur))
    return _Stage(correction, propagate(later.widened(blur), correction.gain, correction.spread))


def _spreads(model: Model, rooted: bool) -> tuple[Spread, tuple]:
    process, measurement, prior = (Spread.of(matrix, rooted) for matrix in model[2:])
    return prior, (model.A, process, model.C, measurement)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def covariances(model: Model, seen: Seen, steps: int, report: Report) -> Covariances:
    """Filter the `seen` outputs, or all of them, and smooth if that is what to report."""
    return _each(steps, report, functools.partial(_reported, report))(model, seen)


def _reported(report: Report, stages: tuple[_Stage, ...]) -> Covariances:
    first = stages[0].correction
    spread = first.spread if report == "filtered" else stages[-1].onward
    smoother_gains = stages[1].correction.gain if report == "smoothed" else None
    return Covariances(first.gain, first.whitener, spread.covariance, smoother_gains)


def _without_roots(stages: tuple[_Stage, ...]) -> tuple[_Stage, ...]:
    return tuple(
        _Stage(correction._replace(spread=Spread(correction.spread[0])), Spread(onward[0]))
        for correction, onward in stages
    )


def _each(steps: int, report: Report, keep: Callable) -> Callable[[Model, Seen], Any]:
    """`_sweeps`. A CPU takes a batch's members in turn, so that each rests as soon as it can."""
    return in_turn_if_alone(functools.partial(_sweeps, steps=steps, report=report, keep=keep))


def _sweeps(model: Model, seen: Seen, steps: int, report: Report, keep: Callable) -> Any:
    """Work on covariances, which is quick, and again on roots if that lost too many digits."""
    may_rest = steps > 4 * _QUIET_STEPS and all(matrix.ndim == 2 for matrix in model)

    def attempt(rooted: bool) -> tuple[Any, Array]:
        prior, matrices = _spreads(model, rooted)
        news = jnp.zeros(steps, bool) if seen is None else (seen != jnp.roll(seen, 1, 0)).any(1)
        forward, quiet, end = _sweep(_forward, prior, matrices, seen, news, may_rest)
        if report != "smoothed":
            return keep((forward,)), end.accurate
        matrices = *matrices[:2], forward.correction.spread
        news = jnp.minimum(quiet, jnp.roll(quiet, -1)) < _QUIET_STEPS
        backward, _, start = _sweep(_backward, end.stage.onward, matrices, None, news, may_rest)
        return keep((forward, backward)), end.accurate & start.accurate

    quick, accurate = attempt(rooted=False)
    return jax.lax.cond(in_any_run(~accurate), lambda: attempt(rooted=True)[0], lambda: quick)


class _Sweep(NamedTuple):
    stage: _Stage
    peak: Float[Array, " n"]  # the largest variances so far
    accurate: Bool[Array, ""]
    anchor: Square  # where the onward spread last moved to
    quiet: Int[Array, ""]  # the steps since


def _sweep(
    step: _Step, start: Spread, matrices: tuple, seen: Seen, news: Array, may_rest: bool
) -> tuple[_Stage, Int[Array, " T"], _Sweep]:
    """Take the steps, but for those that bring no `news` and would only repeat the last."""
    eps = jnp.finfo(start.covariance.dtype).eps

    def take(last: _Sweep, now: tuple, seen: Array | None) -> _Sweep:
        correction, onward = stage = step(condition, last.stage.onward, now, seen)
        # Accurate means that half the digits are left.
        shrunk = eps**0.5 * last.peak > diagonal(correction.spread.covariance)
        accurate = last.accurate & ~shrunk.any() & (eps**0.5 * correction.cancellation <= 1)
        variances = diagonal(onward.covariance)
        deviations = jnp.sqrt(variances)[:, None]
        rooted = onward.root is not None
        place = onward.covariance if onward.root is None else onward.root
        rounding = eps * (deviations if rooted else deviations * deviations.T)
        still = may_rest and jnp.all(jnp.abs(place - last.anchor) <= _ROUNDINGS * rounding)
        still &= jnp.isfinite(variances).all()
        anchor, quiet = jnp.where(still, last.anchor, place), jnp.where(still, last.quiet + 1, 0)
        return _Sweep(stage, jnp.maximum(last.peak, variances), accurate, anchor, quiet)

    def advance(last: _Sweep, now: tuple, row: tuple) -> tuple[_Sweep, tuple]:
        seen, is_news = row
        last = last._replace(quiet=jnp.where(is_news, 0, last.quiet))
        if may_rest:
            awake = in_any_run(last.quiet < _QUIET_STEPS)
            last = only_if(awake, lambda last: take(last, now, seen), last)
        else:
            last = take(last, now, seen)
        return last, (last.stage, last.quiet)

    def shape_of_one(now: tuple, seen: Array | None) -> Correction:
        return step(condition, start, now, seen).correction

    _, shapes = jax.eval_shape(
        lambda: scan_schedule(
            lambda _, *row: (None, shape_of_one(*row)), None, matrices, seen, len(news)
        )
    )
    unused = jax.tree.map(lambda series: jnp.zeros(series.shape[1:], series.dtype), shapes)
    P = start.covariance
    first = _Sweep(_Stage(unused, start), diagonal(P), jnp.bool_(True), P, jnp.int32(0))
    end, (stages, quiet) = hot_loop(
        lambda: scan_schedule(advance, first, matrices, (seen, news), len(news), step is _backward)
    )
    return stages, quiet, end


# Derivatives are linear recursions about the stages found above, however they were found. They
# never rest, since a covariance's derivative may go on changing after the covariance has stopped.


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _stages(model: Model, seen: Seen, steps: int, report: Report) -> tuple[_Stage, ...]:
    return _each(steps, report, _without_roots)(model, seen)


@covariances.defjvp
def _(steps: int, report: Report, primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    return jax.jvp(
        lambda *given: _reported(report, _stages(*given, steps, report)), primals, tangents
    )


@_stages.defjvp
@precise
def _(steps: int, report: Report, primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    model, seen = primals
    stages = _stages(model, seen, steps, report)
    (prior, matrices), (d_prior, d_matrices) = (_spreads(x, False) for x in (model, tangents[0]))
    d_forward = _slopes(_forward, stages[0], (prior, d_prior), (matrices, d_matrices), seen)
    if report != "smoothed":
        return stages, (d_forward,)
    pairs = (stages[0], matrices), (d_forward, d_matrices)
    ends = tuple(Spread(stage.onward.covariance[-1]) for stage, _ in pairs)
    through = tuple((*own[:2], stage.correction.spread) for stage, own in pairs)
    return stages, (d_forward, _slopes(_backward, stages[1], ends, through, None))


def _slopes(step: _Step, stages: _Stage, start: tuple, matrices: tuple, seen: Seen) -> _Stage:
    """The stages' tangents. `start` and `matrices` pair each value with its tangent."""

    def advance(spread: tuple, now: tuple, row: tuple) -> tuple[tuple, _Stage]:
        stage, seen = row

        def known_step(spread: Spread, now: tuple) -> _Stage:
            return step(functools.partial(linearised, stage.correction), spread, now, seen)

        _, slope = jax.jvp(known_step, (spread[0], now[0]), (spread[1], now[1]))
        return (stage.onward, slope.onward), slope

    steps = len(stages.onward.covariance)
    return hot_loop(
        lambda: scan_schedule(advance, start, matrices, (stages, seen), steps, step is _backward)[1]
    )
