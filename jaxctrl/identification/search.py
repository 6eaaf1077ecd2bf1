"""From first estimates to one model.

A one-step predictor is fitted first. If its errors are white, it is the maximum-likelihood model,
and stands. If not, the order is too low or the plant is not linear, and a predictor then gives up
the slow response to gain at high frequencies. So the simulation's error is lowered instead.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxctrl.base.errors import is_violated
from jaxctrl.base.tracing import precise
from jaxctrl.core.cost import Scalar
from jaxctrl.identification.layout import Blocks, Layout
from jaxctrl.identification.predictor import Fit, Predictor, restarted, trace
from jaxctrl.identification.refinement import Refined, freedom, refine
from jaxctrl.identification.subspace import MOST_WINDOWS, Start, hankel_triangle, triangle
from jaxctrl.linalg.dense import Square, diagonal
from jaxctrl.linalg.lyapunov import is_stable, stabilised

_LINEAR = {"B", "D", "output_offset", "initial_states"}
_AWAY_FROM_REST = {"input_offset", "output_offset", "initial_states"}
_HEAT, _FINAL = 10, 50  # iterations for every start, and then for the best
_LAGS, _FEEDBACK_LAGS = 10, 4
_SLIGHT = 0.01  # a feedthrough, in standard units
_GOOD_ENOUGH = 1e-3  # a stable model that leaves this share of the variance needs no rival
# A mode that would grow by the first factor over the record may be unstable; by the second, it is.
_GROWTHS = 2, 10
# The longest memory that a fit may have, in lengths of the record: usually, and near instability.
_MEMORY, _MARGINAL_MEMORY = 2.0, 100.0

Flag = Bool[Array, ""]


def best_predictor(starts: Sequence[Start], blocks: Blocks, count: int, feedthrough: bool) -> Fit:
    """The one-step predictor of greatest likelihood, for a record of `count` experiments."""
    free = freedom(starts[0].model, _everything(feedthrough))
    zero = np.zeros((count, len(starts[0].strengths)), blocks.inputs.dtype)
    # A gain that suits a whole record can be unstable across gaps. No gain is always safe.
    (model, strengths), *others = starts
    assert model.K is not None
    safe = Start(model._replace(K=model.K * blocks.complete), strengths)
    return _tournament([safe, *others], zero, free, blocks, _rounds(len(starts)), _MEMORY).fit


def best_model(
    starts: Sequence[Start],
    predictor: Fit,
    blocks: Blocks,
    layout: Layout,
    feedthrough: bool,
    growing: Flag,
) -> tuple[Fit, "Verdict"]:
    """The predictor or the best simulation, and what the predictor showed."""
    windows = layout.windows(min(_LAGS + 1, layout.lengths.max()), MOST_WINDOWS)
    decays = np.power((1, *_GROWTHS), -1 / layout.lengths.max()).astype(blocks.inputs.dtype)
    verdict = _judge(predictor, blocks, windows, decays, growing)
    if is_violated(rejected := verdict.rejected):
        return verdict.kept, verdict

    strengths = jnp.ones_like(starts[0].strengths)  # shrink all its poles alike
    plain = [Start(x._replace(K=None), y) for x, y in (*starts, (predictor.model, strengths))]
    names, zero = _everything(feedthrough), jnp.zeros_like(predictor.initial_states)
    # Where no stable model can explain the record, offsets and a start would only soak up misfit.
    frees = (freedom(plain[0].model, free) for free in (names - _AWAY_FROM_REST, names))
    free, rounds = _choose(verdict.under_feedback, *frees), rejected * _rounds(len(plain))
    (model, states), error = _tournament(plain, zero, free, blocks, rounds, verdict.memory)

    # Then its gain. One start would do, but as many as the predictor had reuse its compiled code.
    filters = [Start(model._replace(K=jnp.zeros_like(model.C.T)), strengths)] * len(starts)
    rounds = rejected * np.pad([0, _HEAT], (0, 2 * len(starts) - 1))
    fit = _tournament(filters, states, freedom(predictor.model, {"K"}), blocks, rounds, _MEMORY).fit
    fit = _choose(error > jnp.maximum(10 * verdict.unstable_error, _GOOD_ENOUGH), predictor, fit)
    return _choose(rejected, fit, verdict.kept), verdict


def _rounds(starts: int) -> np.ndarray:
    return np.array([2, _HEAT] * starts + [_FINAL])


def _everything(feedthrough: bool) -> set[str]:
    return {*Predictor._fields, "initial_states"} - (set() if feedthrough else {"D"})


@jax.jit
def _choose(condition: Flag, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


@jax.jit
@precise
def _tournament(
    starts: Sequence[Start],
    initial_states: Array,
    free: Array,
    blocks: Blocks,
    rounds: Array,
    memory: Any,
) -> Refined:
    """Refine each start in its linear part and then in all, and go on with the best.

    `rounds` has the most iterations for each of those turns.
    """
    count, linear_part = len(starts), freedom(starts[0].model, _LINEAR)

    def stable(start: Start) -> Fit:
        model, loop = start.model, start.model.loop
        A = model.A + (stabilised(loop, start.strengths) - loop)
        return Fit(model._replace(A=A), initial_states)

    def pick(fits: Fit, index: Array) -> Fit:
        return jax.tree.map(lambda leaves: leaves[index], fits)

    def play(turn: Array, carry: tuple[Fit, Array]) -> tuple[Fit, Array]:
        fits, errors = carry
        final = turn == 2 * count
        linear, index = (turn % 2 == 0) & ~final, jnp.where(final, errors.argmin(), turn // 2)
        moving = free & (linear_part | ~linear)
        fit, error = refine(pick(fits, index), blocks, moving, rounds[turn], linear, memory)
        fits = jax.tree.map(lambda leaves, leaf: leaves.at[index].set(leaf), fits, fit)
        return fits, errors.at[index].set(error)

    fits = jax.lax.map(stable, jax.tree.map(lambda *leaves: jnp.stack(leaves), *starts))
    unrated = jnp.full(count, jnp.inf, initial_states.dtype)
    fits, errors = jax.lax.fori_loop(0, 2 * count + 1, play, (fits, unrated))
    return Refined(pick(fits, errors.argmin()), errors.min())


class Verdict(NamedTuple):
    kept: Fit  # the predictor, with a mode that is unstable by chance moved inside
    rejected: Flag
    under_feedback: Flag  # whether the plant seems unstable, and yet the record bounded
    misled: Flag  # whether the record shows feedback, and taking it for an open loop does harm
    memory: Scalar
    unstable_error: Scalar  # of the predictor's simulation, if it may be unstable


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
    white = _is_white(trace(kept, blocks).errors, blocks, windows) & is_stable(kept.model.loop)
    # The gain can hide from the predictor what moving the poles does to the simulation.
    rejected = jnp.where(unstable, ~growing, ~white | (after > 2 * before))
    under_feedback = unstable & white & ~growing & ~(free_running < 1)
    memory = jnp.where(outside & ~under_feedback, _MARGINAL_MEMORY, _MEMORY).astype(A.dtype)
    rival = jnp.where(perhaps & ~under_feedback, before, jnp.inf)
    harmed = rejected | (jnp.abs(model.D).max() > _SLIGHT)
    misled = harmed & _shows_feedback(blocks, windows)
    return Verdict(kept, rejected, under_feedback, misled, memory, rival)


def _is_white(errors: Array, blocks: Blocks, windows: Array) -> Flag:
    """Whether past errors and inputs have nothing to add."""
    p, errors = errors.shape[-1], errors / jnp.sqrt(jnp.mean(errors**2, (0, 1), keepdims=True))
    R = _lagged(blocks.inputs, errors, windows, _LAGS)
    return _explained(R, p, 0) < p * (len(R) - p) * _chance(windows)


def _shows_feedback(blocks: Blocks, windows: Array) -> Flag:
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


def _chance(windows: Array) -> float:
    """What a coefficient must explain to count, by Hannan and Quinn's criterion."""
    return 2 * np.log(np.log(max(len(windows), 16))).item() / len(windows)
