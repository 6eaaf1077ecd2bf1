"""One seed of a comparison: each controller's run on the same noise, and its comparator."""

import dataclasses
import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxctrl.analysis.regret import regret, sensor_errors
from jaxctrl.base.batching import when
from jaxctrl.base.errors import nan_unless
from jaxctrl.base.tracing import Packed, compiled
from jaxctrl.core.controller import Controller
from jaxctrl.core.disturbance import Disturbance, Signal
from jaxctrl.core.rollout import Run, rollout
from jaxctrl.core.system import Action, Observation, State, System, Time

_ROUNDINGS = 16  # sensor errors that differ by no more are the same
_RECORD = "states", "actions", "costs", "disturbances", "cost_parameters"


class OneOf(Disturbance):
    """The option at a traced index, so that one compiled program serves every disturbance."""

    options: tuple[Disturbance, ...]
    index: Int[Array, ""]

    def _chosen(self, call: Callable[[Disturbance, Any], Array], states: list[PyTree]) -> Array:
        values = jnp.stack(list(map(call, self.options, states)))  # of one dtype
        return jax.lax.select_n(self.index, *values)

    def init(self, key: PRNGKeyArray | None, zero: Signal) -> list[PyTree]:
        return [option.init(key, zero) for option in self.options]

    def step(self, state: Any, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, PyTree]:
        pairs = zip(self.options, state, strict=True)
        steps = [option.step(own, zero, x, u, t) for option, own in pairs]
        return self._chosen(lambda _, step: step[0], steps), [own for _, own in steps]

    def initial_state(self, state: Any, zero: State) -> State:
        return self._chosen(lambda option, own: option.initial_state(own, zero), state)

    def corrupt(self, state: Any, observation: Observation, t: Time) -> Observation:
        return self._chosen(lambda option, own: option.corrupt(own, observation, t), state)


@compiled
def play_all(
    system: System,
    controllers: tuple[Controller, ...],
    cost: Any,
    w: OneOf,
    steps: int,
    key: PRNGKeyArray,
    x0: State | None,
) -> tuple[Run, Float[Array, "runs T"]]:
    """Each controller's run, stacked, and what it paid at each step."""
    # A comparator must meet the same sensor noise, even where it is the state that is sensed.
    record = _RECORD + ("observations",) * (w.has_sensor_noise or system.observes != "state")

    def play(controller: Controller) -> Run:
        run = rollout(system, controller, cost, w, steps=steps, key=key, x0=x0, record=record)
        # Without that state, the runs of all controllers have one structure.
        return dataclasses.replace(run, final=dataclasses.replace(run.final, controller_state=None))

    runs = _each_of(play, controllers)
    return runs, runs.costs.at[:, -1].add(runs.terminal_cost)


def _each_of(play: Callable[[Controller], Run], controllers: tuple[Controller, ...]) -> Run:
    """Those that differ only in their arrays are one batch, which draws its noise once."""
    kinds: dict[Any, dict[int, Packed]] = {}
    for place, controller in enumerate(map(Packed, controllers)):
        leaves, structure = jax.tree.flatten(controller)
        kinds.setdefault((structure, *map(jax.typeof, leaves)), {})[place] = controller
    runs = {}
    for kin in kinds.values():
        if len(kin) == 1:
            runs |= {place: play(controllers[place]) for place in kin}
            continue
        batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), *kin.values())
        played = jax.vmap(lambda each: play(each.unpacked()), axis_size=len(kin))(batch)
        runs |= {place: jax.tree.map(itemgetter(row), played) for row, place in enumerate(kin)}
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(runs.get, sorted(runs)))


@compiled
def excess(paid: Float[Array, "runs T"], ok: Array, baseline: int) -> Float[Array, "runs T"]:
    return nan_unless(ok[baseline], jnp.cumsum(paid - paid[baseline][None], axis=1))


def paid_in_hindsight(system: Any, runs: Run, cost: Any, find: Any) -> Float[Array, "runs T"]:
    """What the best controller in hindsight on each run had paid, after each step.

    The search is slow, so it is repeated only where an adversary treated two runs differently.
    The calmest run goes first, as one that grew has lost its sensor errors to rounding.
    """
    order = jnp.argsort(jnp.abs(runs.states).max(axis=(1, 2)))
    runs = jax.tree.map(lambda leaf: leaf[order], runs)

    def step(last: Array, now: tuple[Run, Array]) -> tuple[Array, Array]:
        run, is_new = now
        free = dataclasses.replace(run, costs=jnp.zeros_like(last), terminal_cost=0.0)
        paid = when(is_new, lambda: -regret(system, free, cost, find), last)
        return paid, paid

    met = jax.tree.leaves((runs.disturbances, runs.cost_parameters))
    differs = [(x[1:] != x[:-1]).any(axis=tuple(range(1, x.ndim))) for x in met]
    if (seen := runs.observations) is not None:
        errors = jax.vmap(functools.partial(sensor_errors, system))(runs)
        rounding = _ROUNDINGS * jnp.finfo(seen.dtype).eps * jnp.abs(seen).max(axis=1, keepdims=True)
        differs.append((abs(errors[1:] - errors[:-1]) > rounding[1:] + rounding[:-1]).any((1, 2)))
    is_new = jnp.insert(jnp.stack(differs).any(axis=0), 0, True)
    return jax.lax.scan(step, jnp.zeros_like(runs.costs[0]), (runs, is_new))[1][jnp.argsort(order)]
