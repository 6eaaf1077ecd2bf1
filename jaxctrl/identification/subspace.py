"""First estimates, by Larimore's canonical variate analysis of the past against the future."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxctrl.base.tracing import precise
from jaxctrl.identification.layout import Blocks, Layout
from jaxctrl.identification.predictor import Predictor
from jaxctrl.linalg.covariance import narrowed
from jaxctrl.linalg.dense import Square, inverse, svd

MOST_WINDOWS = 2**14
_LONGEST_HORIZON, _WIDEST = 32, 400


def horizons(layout: Layout, orders: range, m: int, p: int) -> tuple[int, int]:
    """How far the past and the future reach: a short way and a long, as each suits some records."""
    least, channels = least_horizon(orders[0], p), m + p
    wanted = max(orders[0] + 2, min(_LONGEST_HORIZON, _WIDEST // (2 * channels)))
    ample = [f for f in range(least, wanted + 1) if layout.count(2 * f) >= 6 * f * channels]
    long = max(ample, default=least)
    return min(max(orders[0] + 2, 6), long), long


def least_horizon(order: int, p: int) -> int:
    return -(-order // p) + 1


def triangle(columns: Float[Array, "rows width"]) -> Square:
    """The upper triangular factor, which stands in for the rows in any regression."""
    return narrowed(columns.T).T


def hankel_triangle(
    series: Float[Array, "rows channels"],
    starts: Int[Array, " windows"],
    weights: Array,
    depth: int,
) -> Square:
    """The factor of a one and each window's rows. Nothing is exactly dependent in it."""
    windows = jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(series, start, depth))(starts)
    columns = jnp.pad(windows.reshape(len(starts), -1), ((0, 0), (1, 0)), constant_values=1)
    columns *= (weights / jnp.linalg.norm(weights))[:, None]
    blur = max(100 * jnp.finfo(series.dtype).eps, 1e-7)
    return triangle(jnp.vstack([columns, blur * jnp.eye(columns.shape[1], dtype=series.dtype)]))


class Moments(NamedTuple):
    factor: Square
    windows: Float[Array, ""]  # how many they rest on, in effect


def _moments(blocks: Blocks, guesses: Array, starts: Array, horizon: int) -> Moments:
    """Of the windows that begin at `starts`, with gaps filled by `guesses`."""
    inputs, outputs, seen = (x.reshape(-1, x.shape[-1]) for x in blocks[:3])
    series = jnp.hstack([inputs, jnp.where(seen, outputs, guesses.reshape(seen.shape))])
    tally = jnp.pad(jnp.cumsum(seen.sum(axis=1)), (1, 0))
    share = (tally[starts + 2 * horizon] - tally[starts]).astype(series.dtype)
    weights = (share / share.max()) ** 2  # so that a long gap's guesses count for little
    factor = hankel_triangle(series, starts, weights, 2 * horizon)
    return Moments(factor, jnp.sum(weights**2) ** 2 / jnp.sum(weights**4))


@jax.jit
def interpolated(blocks: Blocks) -> Float[Array, "blocks steps p"]:
    """The outputs, with straight lines across their gaps."""
    outputs, seen = (x.reshape(-1, x.shape[-1]) for x in (blocks.outputs, blocks.seen))
    rows = jnp.arange(len(seen))[:, None]
    before = jax.lax.cummax(jnp.where(seen, rows, 0))
    after = jax.lax.cummin(jnp.where(seen, rows, len(seen) - 1), reverse=True)
    left, right = (jnp.take_along_axis(outputs, x, axis=0) for x in (before, after))
    share = ((rows - before) / jnp.maximum(after - before, 1)).astype(left.dtype)
    return (left + (right - left) * share).reshape(blocks.seen.shape)


class Variates(NamedTuple):
    """The combinations of the past that tell most about the future, and how much each tells.

    A strength is a singular value of the whitened regression, over the largest that noise gives.
    """

    strengths: Float[Array, " horizon*p"]
    weights: Float[Array, "horizon*(m+p) horizon*p"]


def _columns(horizon: int, m: int, p: int) -> np.ndarray:
    return 1 + np.arange(2 * horizon * (m + p)).reshape(2 * horizon, m + p)


def _variates(found: Moments, horizon: int, m: int, p: int) -> Variates:
    past, future = np.split(_columns(horizon, m, p), 2)
    order = np.concatenate([[0], future[:, :m].ravel(), past.ravel(), future[:, m:].ravel()])
    R = triangle(found.factor[:, order])
    known = 1 + horizon * m
    told = known + past.size
    directions, values, _ = svd(R[known:told, told:] @ inverse(R[told:, told:]))
    chance = ((horizon * p) ** 0.5 + past.size**0.5) / jnp.sqrt(
        jnp.maximum(found.windows - told, 1)
    )
    return Variates(values / chance, inverse(R[known:told, known:told]) @ directions)


class Analysis(NamedTuple):
    moments: Moments
    variates: Variates


def analyse(blocks: Blocks, guesses: Array, layout: Layout, horizon: int) -> Analysis:
    return _analyse(blocks, guesses, layout.windows(2 * horizon, MOST_WINDOWS), horizon)


@functools.partial(jax.jit, static_argnames="horizon")
@precise
def _analyse(blocks: Blocks, guesses: Array, starts: Array, horizon: int) -> Analysis:
    found = _moments(blocks, guesses, starts, horizon)
    return Analysis(found, _variates(found, horizon, blocks.inputs.shape[2], blocks.seen.shape[2]))


class Start(NamedTuple):
    model: Predictor
    strengths: Float[Any, " n"]


@functools.partial(jax.jit, static_argnames=("order", "m", "p", "feedthrough"))
@precise
def first_estimate(analysis: Analysis, order: int, m: int, p: int, feedthrough: bool) -> Start:
    """Regress the output and the next state on the state that the leading variates make."""
    found, (strengths, weights) = analysis
    columns = _columns(horizon := len(weights) // (m + p), m, p)
    past, now = columns[:horizon].ravel(), columns[horizon]
    R = found.factor[1:]  # without its first row, it is that of the centred data
    weights = weights[:, :order] @ inverse(triangle(R[:, past] @ weights[:, :order]))
    x, next_x = R[:, past] @ weights, R[:, past + m + p] @ weights
    # One factor holds both regressions: y on x and perhaps u, and the next x on all three.
    R, known = triangle(jnp.hstack([x, R[:, now], next_x])), order + m * feedthrough
    root = inverse(R[:-order, :-order])
    sensor = (root[:known, :known] @ R[:known, order + m : -order]).T
    sensor = jnp.pad(sensor, ((0, 0), (0, order + m - known)))
    direct, K = jnp.split((root @ R[:-order, -order:]).T, [order + m], axis=1)
    (A, B), (C, D) = (jnp.split(x, [order], axis=1) for x in (direct + K @ sensor, sensor))
    model = Predictor(A, B, C, D, K, jnp.zeros(m, R.dtype), jnp.zeros(p, R.dtype))
    return Start(model, strengths[:order])
