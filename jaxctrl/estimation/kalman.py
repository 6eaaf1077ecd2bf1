"""Kalman filtering, prediction and smoothing of a record."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxctrl.base.batching import in_any_run
from jaxctrl.base.checks import as_series, check_covers
from jaxctrl.base.errors import DivergenceError, InputError, all_finite, is_traced, is_violated
from jaxctrl.base.kernels import hot_loop
from jaxctrl.base.numerics import times
from jaxctrl.base.schedules import scan_schedule
from jaxctrl.base.tracing import cast, compiled, float_dtype, settled
from jaxctrl.core.system import State
from jaxctrl.estimation.covariances import Covariances, Model, Report, covariances
from jaxctrl.estimation.step import log_density
from jaxctrl.models.bilinear_system import BilinearSystem
from jaxctrl.models.linear_system import LinearSystem, as_linear_system
from jaxctrl.models.noise import GaussianNoise, as_noise

Plant = LinearSystem | BilinearSystem


class Estimates(eqx.Module):
    """A Gaussian belief about each state, and the log-density of the outputs that were seen."""

    means: Float[Array, "T n"]
    covariances: Float[Array, "T n n"]
    log_likelihood: Float[Array, ""]


def kalman_filter(
    system: Plant, noise: GaussianNoise, outputs: Any, inputs: Any = None
) -> Estimates:
    """Estimate each `x_t` from `y_0 .. y_t`.

        x_{t+1} = A x_t + B u_t + w_t,    y_t = C x_t + D u_t + v_t

    Covariances stay positive in float32, and derivatives are exact, at singular noise too.

    Args:
        system: its matrices may vary in time. A `BilinearSystem` needs the inputs.
        noise: the covariances of w and v, and the prior on `x_0`.
        outputs: a (T, p) array. NaN marks a missing value, channel by channel.
        inputs: a (T, m) array; by default zero.

    Raises:
        DivergenceError: the estimates overflowed. Under a transformation they are NaN instead.
    """
    return _estimates(system, noise, outputs, inputs, "filtered")


def kalman_predictor(
    system: Plant, noise: GaussianNoise, outputs: Any, inputs: Any = None
) -> Estimates:
    """Estimate each `x_t` from `y_0 .. y_{t-1}`. The arguments are those of `kalman_filter`.

    There are T + 1 rows. The first is the prior, and the last is the prior for a further record.
    """
    return _estimates(system, noise, outputs, inputs, "predicted")


def kalman_smoother(
    system: Plant, noise: GaussianNoise, outputs: Any, inputs: Any = None
) -> Estimates:
    """Estimate each `x_t` from the whole record. The arguments are those of `kalman_filter`."""
    return _estimates(system, noise, outputs, inputs, "smoothed")


@settled
def _estimates(
    system: Plant, noise: GaussianNoise, outputs: Any, inputs: Any, report: Report
) -> Estimates:
    if isinstance(system, BilinearSystem):
        system = system.along(inputs)
    system, noise = as_linear_system(system), as_noise(noise)
    outputs = as_series(outputs, "outputs", system.observation_dim, allow="nan")
    if inputs is not None:
        inputs = as_series(inputs, "inputs", system.action_dim)
        if len(inputs) != len(outputs):
            raise InputError(
                f"inputs has {len(inputs)} rows and outputs has {len(outputs)}, but they need one "
                "each for every step."
            )
    check_covers(len(outputs), {"system": system.steps, "noise": noise.steps})
    gaps = None if is_traced(outputs) else bool(np.isnan(np.asarray(outputs)).any())
    report = "filtered" if report == "smoothed" and len(outputs) < 2 else report
    estimates, finite = _estimate(system, noise, outputs, inputs, report, gaps)
    if is_violated(finite):
        raise DivergenceError(
            "The estimates stopped being finite. An unstable mode that the outputs do not show, "
            "or a long gap in them, lets the covariance grow without bound."
        )
    return estimates


@compiled
def _estimate(
    system: LinearSystem,
    noise: GaussianNoise,
    outputs: Array,
    inputs: Array | None,
    report: Report,
    gaps: bool | None,
) -> tuple[Estimates, Bool[Array, ""]]:
    dtype = float_dtype((system, outputs))
    system, noise, outputs, inputs = cast((system, noise, outputs, inputs), dtype)
    model, prior_mean = filter_model(system, noise)
    steps, present = len(outputs), ~jnp.isnan(outputs)

    def estimate(masked: bool) -> Estimates:
        seen = present if masked else None
        found = covariances(model, seen, steps, report)
        record = jnp.where(present, outputs, 0), inputs, seen
        filtered, predicted, moves, densities = _filter_means(system, prior_mean, found, *record)
        means, spreads = filtered, found.reported
        if report == "predicted":
            means = jnp.concatenate([prior_mean[None], predicted])
            spreads = jnp.concatenate([model.prior[None], spreads])
        if found.smoother_gains is not None:
            means = filtered + _revisions(found.smoother_gains, moves)
        # Flat, or XLA lays a batch out by time in both branches below, and transposes it after.
        return Estimates(means, spreads.ravel(), densities.sum())

    if gaps is None:
        # Without gaps the covariances do not depend on the data, so a batch of records shares
        # them. The checkpoints keep the branch not taken out of a reverse pass's memory.
        branches = (jax.checkpoint(functools.partial(estimate, x)) for x in (True, False))
        result = jax.lax.cond(in_any_run(~present.all()), *branches)
    else:
        result = estimate(gaps)
    covariance_shape = (*result.means.shape, system.state_dim)
    result = Estimates(
        result.means, result.covariances.reshape(covariance_shape), result.log_likelihood
    )
    ends = result.log_likelihood, result.means[-1:], result.covariances[-1:]
    return result, all_finite(ends)


def filter_model(system: LinearSystem, noise: GaussianNoise) -> tuple[Model, State]:
    """The matrices that shape the covariances, and the prior's mean, for arrays of one dtype."""
    sizes = system.state_dim, system.observation_dim
    process, measurement, mean, prior = noise.moments(*sizes, system.A.dtype)
    return Model(system.A, system.C, process, measurement, prior), mean


def _filter_means(
    system: LinearSystem, start: State, found: Covariances, *record: Array | None
) -> tuple[Array, ...]:
    def step(mean: State, matrices: tuple, row: tuple) -> tuple[State, tuple]:
        (A, B, C, D), (gain, whitener, y, u, seen) = matrices, row
        innovation = y - times(C, mean) - (0 if u is None else times(D, u))
        innovation = innovation if seen is None else jnp.where(seen, innovation, 0)
        filtered = mean + (move := times(gain, innovation))
        predicted = times(A, filtered) + (0 if u is None else times(B, u))
        return predicted, (filtered, predicted, move, log_density(whitener, innovation, seen))

    matrices, rows = (system.A, system.B, system.C, system.D), (*found[:2], *record)
    return hot_loop(lambda: scan_schedule(step, start, matrices, rows, len(found.gains)))[1]


def _revisions(gains: Float[Array, "T n n"], moves: Float[Array, "T n"]) -> Float[Array, "T n"]:
    """What later outputs add to each filtered mean, from how far each one moved its own."""

    def step(later: State, row: tuple) -> tuple[State, State]:
        revision = times(row[0], later)
        return revision + row[1], revision

    last = jnp.zeros_like(moves[0])
    return hot_loop(lambda: jax.lax.scan(step, last, (gains, moves), reverse=True)[1])
