"""From first estimates to one model.

A one-step predictor is fitted first. If its errors are white, it is the maximum-likelihood model,
and stands. If not, the order is too low or the plant is not linear, and a predictor then gives up
the slow response to gain at high frequencies. So the simulation's error is lowered instead.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxctrl.base.errors import is_violated
from jaxctrl.base.tracing import choose, precise
from jaxctrl.identification.layout import Blocks, Layout
from jaxctrl.identification.predictor import Fit, Predictor
from jaxctrl.identification.refinement import Aim, Refined, freedom, refine
from jaxctrl.identification.subspace import Start
from jaxctrl.identification.verdict import Flag, Verdict, judge, most_by_chance
from jaxctrl.linalg.lyapunov import stabilised

_LINEAR = {"B", "D", "output_offset", "initial_states"}
_AWAY_FROM_REST = {"input_offset", "output_offset", "initial_states"}
_ENTRANTS = 3
_HEAT, _FINAL = 10, 50  # iterations for every start, and then for the best
_ONLY_START = np.pad([0, _HEAT], (0, 2 * _ENTRANTS - 1))
_GOOD_ENOUGH = 1e-3  # a stable model that leaves this share of the variance needs no rival
# The longest memory that a fit may have, in lengths of the record: usually, and near instability.
_MEMORY, _MARGINAL_MEMORY = 2.0, 100.0


def best_predictor(
    starts: Sequence[Start], blocks: Blocks, count: int, feedthrough: bool
) -> Refined:
    """The one-step predictor of greatest likelihood, for a record of `count` experiments."""
    zero = np.zeros((count, len(starts[0].strengths)), blocks.inputs.dtype)
    # A gain that suits a whole record can be unstable across gaps. No gain is always safe.
    (model, strengths), *others = starts
    assert model.K is not None
    safe = Start(model._replace(K=model.K * blocks.complete), strengths)
    aim = _predicting(model, _everything(feedthrough))
    return _tournament([safe, *others], zero, aim, blocks, _rounds(len(starts)))


def without_feedthrough(full: Refined, blocks: Blocks) -> Fit | None:
    """The predictor refitted with D at zero, unless that lowers its likelihood beyond chance."""
    model, states = full.fit
    aim = _predicting(model, _everything(feedthrough=False))
    bare = _tournament([_as_start(_zeroed(model, "D"))], states, aim, blocks, _ONLY_START)
    allowed = float(full.error) * np.exp(
        most_by_chance(model.D.size) / np.count_nonzero(blocks.seen)
    )
    return bare.fit if float(bare.error) <= allowed else None


def best_model(
    starts: Sequence[Start],
    predictor: Fit,
    blocks: Blocks,
    layout: Layout,
    feedthrough: bool,
    growing: Flag,
) -> tuple[Fit, Verdict]:
    """The predictor or the best simulation, and what the predictor showed."""
    verdict = judge(predictor, blocks, layout, growing)
    if is_violated(rejected := verdict.rejected):
        return verdict.kept, verdict

    held = ("K",) if feedthrough else ("K", "D")
    plain = [Start(_zeroed(x, *held), y) for x, y in (*starts, _as_start(predictor.model))]
    names, zero = _everything(feedthrough) - {"K"}, _zeros_like(predictor.initial_states)
    # Where no stable model can explain the record, offsets and a start would only soak up misfit.
    frees = (freedom(predictor.model, free) for free in (names - _AWAY_FROM_REST, names))
    memories = (np.array(x, zero.dtype) for x in (_MARGINAL_MEMORY, _MEMORY))
    free, memory = _choose(verdict.under_feedback, *frees), _choose(verdict.marginal, *memories)
    aim, rounds = Aim(free, np.True_, memory), rejected * _rounds(len(plain))
    (model, states), error = _tournament(plain, zero, aim, blocks, rounds)

    aim = _predicting(model, {"K"})
    fit = _tournament([_as_start(model)], states, aim, blocks, rejected * _ONLY_START).fit
    fit = _choose(error > jnp.maximum(10 * verdict.unstable_error, _GOOD_ENOUGH), predictor, fit)
    return _choose(rejected, fit, verdict.kept), verdict


def _rounds(starts: int) -> np.ndarray:
    return np.array([2, _HEAT] * starts + [0, 0] * (_ENTRANTS - starts) + [_FINAL])


def _everything(feedthrough: bool) -> set[str]:
    return {*Predictor._fields, "initial_states"} - (set() if feedthrough else {"D"})


def _predicting(model: Predictor, names: set[str]) -> Aim:
    return Aim(freedom(model, names), np.False_, np.array(_MEMORY, model.A.dtype))


def _as_start(model: Predictor) -> Start:
    """If it is unstable, all its poles shrink alike."""
    return Start(model, np.ones(len(model.A), model.A.dtype))


def _zeroed(model: Predictor, *names: str) -> Predictor:
    return model._replace(**{name: _zeros_like(getattr(model, name)) for name in names})


def _zeros_like(array: Array) -> Any:
    return np.zeros(array.shape, array.dtype)


_choose = jax.jit(choose)


def _tournament(
    starts: Sequence[Start], initial_states: Any, aim: Aim, blocks: Blocks, rounds: Any
) -> Refined:
    """Refine each start in its linear part and then in all, and go on with the best.

    `rounds` has the most iterations for each of those turns. Copies of the first start fill the
    field, so that it has one size and compiles once.
    """
    entrants = [*starts, *[starts[0]] * (_ENTRANTS - len(starts))]
    return _play(entrants, initial_states, aim, blocks, rounds)


@jax.jit
@precise
def _play(
    starts: Sequence[Start], initial_states: Array, aim: Aim, blocks: Blocks, rounds: Array
) -> Refined:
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
        now = aim._replace(free=aim.free & (linear_part | ~linear))
        fit, error = refine(pick(fits, index), blocks, now, rounds[turn], linear)
        fits = jax.tree.map(lambda leaves, leaf: leaves.at[index].set(leaf), fits, fit)
        return fits, errors.at[index].set(error)

    fits = jax.lax.map(stable, jax.tree.map(lambda *leaves: jnp.stack(leaves), *starts))
    unrated = jnp.full(count, jnp.inf, initial_states.dtype)
    fits, errors = jax.lax.fori_loop(0, 2 * count + 1, play, (fits, unrated))
    return Refined(pick(fits, errors.argmin()), errors.min())
