"""Fall back toward K when a wrong model makes the learned actions feed on themselves.

A runaway and a real burst both make the recovered disturbance grow, and only a change of action
can tell them apart. So the guard keeps a ceiling: the highest level that the run is known to reach
without the learner's help. Far above it, the guard pauses the learner. If the level then falls,
the learner was at fault and resumes with a smaller share. If not, the ceiling rises.

A burst would be a bad time to pause. So the ceiling also rises at once while the learned actions
are small beside the level, provided that the true disturbance has just been seen to grow.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxctrl.base.numerics import inverse_root
from jaxctrl.base.tracing import choose, compiled, settled
from jaxctrl.controllers.online.design import Design
from jaxctrl.controllers.online.exogenous import Exogenous
from jaxctrl.controllers.online.features import History, Policy
from jaxctrl.controllers.online.learner import IdealCost, Learner, Outcome
from jaxctrl.controllers.quadratic import Weights
from jaxctrl.core.cost import Scalar
from jaxctrl.linalg.dense import diagonal, solve
from jaxctrl.linalg.lyapunov import is_stable

# In steps: the levels' averaging, the fading of past actions, and the trust put in a surprise.
_AVERAGING, _LINGERING, _GRACE = 10, 40, 80
# Multiples of the ceiling: where a pause starts and ends, and how much w must have grown too.
_ALARM, _CALM, _LOUDER = 4, 2, 1.5
# A pause gives up when the level has not halved in this many steps: twice as many next time.
_PATIENCE = 80
_SURPRISE = 3  # the growth of the true disturbance that counts as a burst
# Without a surprise, actions must be this much smaller to count as small; more after each lapse.
_DOUBT, _WARIER = 6, 4
_WARY = 3  # the least leverage outside a burst
_CUT = 0.35  # what a fault leaves of the share
_RECOVERY, _SLOWER = 0.002, 3  # the share's growth a step, and how much each fault slows it
_SPIKE = 10  # no action costs more than this multiple of what is usual

# A command is clipped if it loses this share of its own price plus the learned actions'.
_CLIPPED, _BACK_OFF, _ADVANCE = 1e-4, 0.5, 0.02


class Levels(NamedTuple):
    """Recent averages, or their ceilings. The first two are in units of the quadratic cost."""

    run: Scalar
    disturbance: Scalar
    paid: Scalar


class Watch(NamedTuple):
    """The evidence so far."""

    steps: Int[Array, ""]
    levels: Levels
    own: Scalar  # the average price of the learned actions
    lingering: Scalar  # its fading peak
    exogenous: Exogenous
    expected: Scalar  # the exogenous energy at the last surprise or alarm
    grace: Scalar  # the steps for which that surprise still counts


class Verdict(NamedTuple):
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


class GuardState(NamedTuple):
    """`scale` is the multiple of the learner's policy that is played: one, unless it fell back."""

    inner: PyTree
    scale: Scalar
    headroom: Scalar  # the share that has lately left the actuators free to stabilise the plant
    watch: Watch
    verdict: Verdict


class Guarded(Learner):
    """A learner whose policy is scaled down when it would do harm. The scale has no derivative."""

    inner: Learner
    weights: Weights
    price: Float[Array, "m m"]  # of an action
    metric: Float[Array, "p p"]  # the price of a disturbance
    output_weights: Float[Array, "p p"] | None
    leverage: Scalar  # actions are small if the level is this multiple of their price
    is_unstable: Bool[Array, ""]
    lagged: int = eqx.field(static=True)

    @property
    def is_scale_free(self) -> bool:
        return self.inner.is_scale_free

    def init(self, policy: Policy) -> GuardState:
        zero = jnp.zeros((), policy.dtype)
        levels = Levels(zero, zero, zero)
        exogenous = Exogenous.at_rest(len(self.weights), len(self.metric), policy.dtype)
        watch = Watch(jnp.int32(0), levels, zero, zero, exogenous, zero, zero + _GRACE)
        ceiling = levels._replace(paid=zero - jnp.finfo(zero.dtype).max)
        record = zero + 1, zero, zero, zero + _DOUBT, zero + _PATIENCE
        verdict = Verdict(ceiling, *record, wait=zero, alarm=levels, peak=zero, falling=zero > 0)
        return GuardState(self.inner.init(policy), zero + 1, zero + 1, watch, verdict)

    def policy(self, state: GuardState) -> Policy:
        return state.scale * self.inner.policy(state.inner)

    def update(self, state: GuardState, loss: IdealCost, outcome: Outcome) -> GuardState:
        inner = self.inner.update(state.inner, loss, outcome)
        action = self.policy(state) @ loss.past.features
        # Only what reads the disturbance can leap; an offset is where the cost wants it.
        upcoming = self.inner.policy(inner)[:, : self.lagged] @ outcome.upcoming[: self.lagged]
        given = (
            self._measure(loss, outcome, action),
            (self.price, self.metric, self.leverage),
            upcoming,
        )
        (levels, own, row), (price, metric, leverage), upcoming = jax.lax.stop_gradient(given)

        watch = _observe(state.watch, levels, own, row, metric)
        verdict, alarmed = _judge(state.verdict, watch, leverage)
        # Only a fresh surprise can end the pause early.
        stale = alarmed & (watch.grace <= _GRACE - _AVERAGING)
        expected = jnp.maximum(watch.expected, stale * watch.exogenous.energy)
        watch = watch._replace(expected=expected, grace=watch.grace * ~stale)

        usual = jnp.stack([verdict.ceiling.run, verdict.ceiling.disturbance, watch.lingering]).max()
        wanted, most = upcoming @ price @ upcoming, _SPIKE * usual
        limit = jnp.where(wanted > most, jnp.sqrt(most) * inverse_root(wanted), 1)
        # An actuator that is held at its limit leaves an unstable plant with no feedback.
        refused = outcome.commanded - outcome.applied
        noticeable = _CLIPPED * (watch.own + outcome.commanded @ price @ outcome.commanded)
        clipped = self.is_unstable & (refused @ price @ refused > noticeable)
        headroom = jnp.minimum(
            jnp.where(clipped, state.headroom * _BACK_OFF, state.headroom + _ADVANCE), 1
        )
        scale = (verdict.wait == 0) * jnp.stack([verdict.share, limit, headroom]).min()
        return GuardState(inner, scale, headroom, watch, verdict)

    def _measure(self, loss: IdealCost, outcome: Outcome, action: Array) -> tuple[Any, ...]:
        x, _, signal, residual = outcome.recovered
        point = x, outcome.applied
        if loss.nominal is not None:
            point = x - loss.nominal[0], outcome.applied - loss.nominal[1]
        z = jnp.concatenate(point)
        run = z @ self.weights @ z
        if residual is not None and self.output_weights is not None:
            run += residual @ self.output_weights @ residual
        levels = Levels(run, signal @ self.metric @ signal, loss.at(loss.charged(point)))
        return levels, action @ self.price @ action, jnp.concatenate([x, outcome.applied, signal])


def _observe(watch: Watch, now: Levels, own: Scalar, row: Array, metric: Array) -> Watch:
    weight = 1 / jnp.minimum(watch.steps + 1, _AVERAGING).astype(own.dtype)
    levels, own = jax.tree.map(
        lambda old, new: old + weight * (new - old), (watch.levels, watch.own), (now, own)
    )
    lingering = jnp.maximum(own, watch.lingering * (1 - 1 / _LINGERING))
    exogenous = watch.exogenous.update(row, metric, watch.steps)
    surprised = exogenous.energy > _SURPRISE * watch.expected
    expected = jnp.where(surprised, exogenous.energy, watch.expected)
    grace = jnp.where(surprised, _GRACE, jnp.maximum(watch.grace - 1, 0))
    return Watch(watch.steps + 1, levels, own, lingering, exogenous, expected, grace)


def _judge(old: Verdict, watch: Watch, leverage: Scalar) -> tuple[Verdict, Bool[Array, ""]]:
    """The next verdict, and whether a pause starts with it."""
    now, paused = watch.levels, old.wait > 0
    # The model may understate the leverage, so a low one is believed only in a real burst.
    influence, wary = (jnp.maximum(leverage, least) * watch.lingering for least in (0, _WARY))
    influence = jnp.where(watch.steps < _GRACE + 2 * _AVERAGING, wary, influence)
    # The level may go on rising after the alarm. Once it has halved, only new lows count.
    peak = jnp.where(old.falling, old.peak, jnp.maximum(old.peak, now.run))
    halved = now.run < peak / 2
    outlasted = paused & (old.wait <= 1) & ~halved
    # Until the first fault, growth is put down to the disturbance unless w has grown with it.
    louder = (now.disturbance > _LOUDER * old.ceiling.disturbance) | (old.faults > 0)
    alarm = _ALARM * jnp.where((leverage < 1) & (old.faults == 0), 2, 1).astype(leverage.dtype)
    suspect = ~paused & louder & (now.run > alarm * old.ceiling.run)

    bursting = (watch.grace > 0) & (_WARIER**old.faults * influence < now.run)
    believed = (watch.steps <= _AVERAGING) | bursting
    pardoned = suspect & ~believed & (old.doubt * wary < now.run)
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


@settled
@compiled
def guarded(inner: Learner, design: Design, history: History) -> Guarded:
    model, L, outputs = design.model, design.observer.L, design.output_weights
    A, B, K, P, price = (
        matrix.mean(axis=0) if matrix.ndim == 3 else matrix
        for matrix in (
            design.observer.system.A,
            design.observer.system.B,
            model.K,
            model.P,
            model.curvature,
        )
    )
    # The further a held action moves the state, the more of it a wrong model can feed back.
    moved = solve(jnp.eye(len(A), dtype=A.dtype) - A + B @ K, B)
    reach = jnp.mean(diagonal(P) @ moved**2 / diagonal(price))
    leverage = jnp.fmax(jnp.fmin(reach / 4 * jnp.minimum(reach / 8, 1), 8), 0.1)
    metric = P if L is None or outputs is None else L.T @ P @ L + outputs
    return Guarded(
        inner,
        model.weights,
        price,
        metric,
        outputs,
        leverage,
        ~is_stable(0.999 * A),
        history.lagged,
    )
