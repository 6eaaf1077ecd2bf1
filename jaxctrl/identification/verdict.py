"""What a fitted predictor shows: whether its errors are white, and whether a loop was closed."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxctrl.base.tracing import precise
from jaxctrl.core.cost import Scalar
from jaxctrl.identification.layout import Blocks, Layout
from jaxctrl.identification.predictor import Fit, restarted, trace
from jaxctrl.identification.subspace import MOST_WINDOWS, hankel_triangle, triangle
from jaxctrl.linalg.dense import Square, diagonal
from jaxctrl.linalg.lyapunov import is_stable, stabilised

_LAGS, _FEEDBACK_LAGS = 10, 4
_SLIGHT = 0.01  # a feedthrough, in standard units
# A mode that would grow by the first factor over the record may be unstable; by the second, it is.
_GROWTHS = 2, 10

Flag = Bool[Array, ""]


class Verdict(NamedTuple):
    kept: Fit  # the predictor, with a mode that is unstable by chance moved inside
    rejected: Flag
    under_feedback: Flag  # whether the plant seems unstable, and yet the record bounded
    misled: Flag  # whether the record shows feedback, and taking it for an open loop does harm
    marginal: Flag  # whether a simulation may come very near to instability
    unstable_error: Scalar  # of the predictor's simulation, if it may be unstable


def judge(fit: Fit, blocks: Blocks, layout: Layout, growing: Flag) -> Verdict:
    windows = layout.windows(min(_LAGS + 1, layout.lengths.max()), MOST_WINDOWS)
    decays = np.power((1, *_GROWTHS), -1 / layout.lengths.max()).astype(blocks.inputs.dtype)
    return _judge(fit, blocks, windows, decays, growing)


@jax.jit
@precise
def _judge(fit: Fit, blocks: Blocks, windows: Array, decays: Array, growing: Flag) -> Verdict:
    model, A = fit.model, fit.model.A
    outside, perhaps, unstable = ~jax.vmap(lambda decay: is_stable(decay * A))(decays)
    moved = jnp.where(unstable, A, stabilised(A, jnp.ones_like(A[0])))
    kept = fit._replace(model=model._replace(A=moved))

    def simulated(A: Square) -> tuple[Scalar, Scalar]:
        """The error from the predictor's initial states, and from the best ones."""
        plain = fit._replace(model=model._replace(A=A, K=None))
        both = (
            trace(plain, blocks).errors,
            restarted(plain, blocks, jnp.ones_like(model.D[:, 0]))[1],
        )
        return jnp.mean(both[0] ** 2, where=blocks.seen), jnp.mean(both[1] ** 2, where=blocks.seen)

    (free_running, _), (before, after) = jax.lax.map(simulated, jnp.stack([A, moved]))
    white, answered = _test_errors(trace(kept, blocks).errors, blocks, windows)
    white &= is_stable(kept.model.loop)
    # The gain can hide from the predictor what moving the poles does to the simulation.
    rejected = jnp.where(unstable, ~growing, ~white | (after > 2 * before))
    under_feedback = unstable & white & ~growing & ~(free_running < 1)
    rival = jnp.where(perhaps & ~under_feedback, before, jnp.inf)
    harmed = rejected | (jnp.abs(model.D).max() > _SLIGHT)
    misled = harmed & (_shows_gain(blocks, windows) | (white & answered))
    return Verdict(kept, rejected, under_feedback, misled, outside & ~under_feedback, rival)


def _test_errors(errors: Array, blocks: Blocks, windows: Array) -> tuple[Flag, Flag]:
    """Whether past errors and inputs have nothing to add, and whether inputs answer past errors.

    White errors are the plant's noise, which only a controller can pass on to later inputs.
    """
    m, p = blocks.inputs.shape[2], errors.shape[2]
    errors /= jnp.sqrt(jnp.mean(errors**2, (0, 1), keepdims=True))
    R = _lagged(blocks.inputs, errors, windows, _LAGS)
    columns = np.arange(1, len(R)).reshape(_LAGS + 1, m + p)
    order = np.r_[0, columns[:-1, :m].ravel(), columns[:-1, m:].ravel(), columns[-1, :m]]
    answer = _explained(triangle(R[:, order]), m, 1 + _LAGS * m)
    white = _explained(R, p, 0) < p * (len(R) - p) * _chance(windows)
    return white, answer * (len(windows) - len(R)) > most_by_chance(_LAGS * m * p)


def _shows_gain(blocks: Blocks, windows: Array) -> Flag:
    """Whether the past predicts the input, but only by way of the present output."""
    m, p = blocks.inputs.shape[2], blocks.outputs.shape[2]
    R = _lagged(blocks.outputs, blocks.inputs, windows, _FEEDBACK_LAGS)
    one, past, y, u = np.split(np.arange(len(R)), [1, len(R) - m - p, len(R) - m])
    alone = _explained(triangle(R[:, np.r_[one, past, u]]), m, 1)
    given_output = _explained(triangle(R[:, np.r_[one, y, past, u]]), m, 1 + p)
    chance = m * _chance(windows)
    return (given_output < len(past) * chance) & (alone - given_output > 2 * p * chance)


def _lagged(first: Array, second: Array, windows: Array, lags: int) -> Square:
    series = jnp.concatenate([first, second], axis=2)
    series, weights = series.reshape(-1, series.shape[2]), jnp.ones(len(windows), series.dtype)
    return hankel_triangle(series, windows, weights, lags + 1)


def _explained(R: Square, targets: int, known: int) -> Scalar:
    """The fall in the last columns' log variance that is due to all but the first, known ones."""
    return 2 * jnp.log(diagonal(triangle(R[known:, -targets:])) / diagonal(R)[-targets:]).sum()


def most_by_chance(coefficients: int) -> float:
    """A chi-squared value that under one record in a thousand exceeds (Laurent and Massart)."""
    return coefficients + 2 * math.sqrt(coefficients * math.log(1000)) + 2 * math.log(1000)


def _chance(windows: Array) -> float:
    """What a coefficient must explain to count, by Hannan and Quinn's criterion."""
    return 2 * np.log(np.log(max(len(windows), 16))).item() / len(windows)
