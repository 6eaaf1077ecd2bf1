"""Decide whether the learned actions are feeding on themselves.

A runaway and a real burst both make the recovered disturbance grow, and only a change of action
can tell them apart. So the guard keeps a ceiling: the highest level that the run is known to reach
without the learner's help. Far above it, the guard pauses the learner. If the level then falls,
the learner was at fault and resumes with a smaller share. If not, the ceiling rises.

A burst would be a bad time to pause. So the ceiling also rises at once while the learned actions
are small beside the level, provided that the true disturbance has just been seen to grow.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxctrl.base.tracing import choose
from jaxctrl.controllers.online.watch import Levels, Watch
from jaxctrl.core.cost import Scalar

# Multiples of the ceiling: where a pause starts and ends, and how much w must have grown too.
_ALARM, _CALM, _LOUDER = 4, 2, 1.5
# A pause gives up when the level has not halved in this many steps: twice as many next time.
_PATIENCE = 80
# Without a surprise, actions must be this much smaller to count as small; more after each lapse.
_DOUBT, _WARIER = 6, 4
_WARY = 3  # the least leverage that is otherwise believed
_OUTGROWN = 30  # past actions cannot raise the level by this much once they have stopped
_CUT = 0.35  # what a fault leaves of the share
_RECOVERY, _SLOWER = 0.002, 3  # the share's growth a step, and how much each fault slows it


class Verdict(NamedTuple):
    """The share of its policy that the learner may play when it is not paused, and the grounds."""

    ceiling: Levels
    share: Scalar
    faults: Scalar
    blamed: Scalar  # the level of the last fault
    doubt: Scalar  # how small the actions must be, to be pardoned without a pause
    patience: Scalar
    wait: Scalar  # the steps that a pause has left; zero outside one
    alarm: Levels  # at the start of the pause
    peak: Scalar  # of the level in the pause, or where it last halved
    falling: Bool[Array, ""]

    @classmethod
    def at_rest(cls, dtype: jnp.dtype) -> "Verdict":
        zero = jnp.zeros((), dtype)
        ceiling, alarm = Levels(zero, zero, zero - jnp.finfo(dtype).max), Levels(zero, zero, zero)
        record = zero + 1, zero, zero, zero + _DOUBT, zero + _PATIENCE
        return cls(ceiling, *record, wait=zero, alarm=alarm, peak=zero, falling=zero > 0)


def judge(old: Verdict, watch: Watch, leverage: Scalar) -> tuple[Verdict, Bool[Array, ""]]:
    """The next verdict, and whether a pause starts with it."""
    now, paused = watch.levels, old.wait > 0
    # The model may understate the leverage, so a low one is believed only in a real burst, and
    # for one pardon.
    influence, wary = (jnp.maximum(leverage, least) * watch.lingering for least in (0, _WARY))
    influence = jnp.where(watch.is_young, wary, influence)
    # The level may go on rising after the alarm. Once it has halved, only new lows count.
    peak = jnp.where(old.falling, old.peak, jnp.maximum(old.peak, now.run))
    halved = now.run < peak / 2
    outlasted = paused & (old.wait <= 1) & ~halved
    # Until the first fault, growth is put down to the disturbance unless w has grown with it.
    louder = (now.disturbance > _LOUDER * old.ceiling.disturbance) | (old.faults > 0)
    alarm = _ALARM * jnp.where((leverage < 1) & (old.faults == 0), 2, 1).astype(leverage.dtype)
    suspect = ~paused & louder & (now.run > alarm * old.ceiling.run)

    bursting = (watch.grace > 0) & (_WARIER**old.faults * influence < now.run)
    outgrown = paused & (now.run > _OUTGROWN * jnp.maximum(old.alarm.run, wary))
    believed = watch.is_starting | bursting | outgrown
    doubt = old.doubt * jnp.where(old.doubt > _DOUBT, wary, influence)
    pardoned = suspect & ~believed & (doubt < now.run)
    # A state far from the origin may be what the cost asks for. It is then no dearer than K's.
    wanted = old.ceiling._replace(run=now.run * (now.paid <= old.ceiling.paid))
    reached = choose(believed | pardoned | outlasted, now, wanted)
    ceiling = jax.tree.map(jnp.maximum, old.ceiling, reached)

    # A surprise explains the alarm, and a pause on a right model often brings one out.
    excused = (watch.grace > 0) & (old.faults == 0)
    resumed = paused & ((now.run < _CALM * ceiling.run) | excused)
    fell = (ceiling.run < old.alarm.run / 2) & (now.paid < old.alarm.paid)
    at_fault = resumed & fell & ~excused
    ceiling = ceiling._replace(run=jnp.maximum(ceiling.run, old.alarm.run * (resumed & ~at_fault)))
    # If K alone reaches the level that was blamed on the learner, the blame was wrong.
    blamed = jnp.where(at_fault, old.alarm.run, old.blamed)
    cleared = ceiling.run >= blamed

    alarmed = suspect & (now.run > alarm * ceiling.run)
    growth = jnp.where(at_fault, _CUT, 1 + _RECOVERY * _SLOWER**-old.faults * ~paused)
    wait = jnp.where(alarmed | halved, old.patience, jnp.maximum(old.wait - 1, 1))
    verdict = Verdict(
        ceiling=ceiling,
        share=jnp.where(cleared, 1, jnp.minimum(old.share * growth, 1)),
        faults=(old.faults + at_fault) * ~cleared,
        blamed=blamed,
        doubt=jnp.where(pardoned, _WARIER * old.doubt, old.doubt),
        patience=jnp.where(outlasted, 2 * old.patience, old.patience),
        wait=wait * (alarmed | paused & ~resumed),
        alarm=choose(alarmed, now, old.alarm),
        peak=jnp.where(alarmed | halved, now.run, peak),
        falling=paused & (old.falling | halved),
    )
    return verdict, alarmed
