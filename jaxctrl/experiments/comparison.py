"""Controllers against disturbances, over seeds, on the same noise."""

import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxctrl.analysis.hindsight import best_disturbance_action
from jaxctrl.analysis.regret import regret, sensor_errors
from jaxctrl.base.checks import as_array, as_count, check_covers
from jaxctrl.base.errors import InputError, nan_unless
from jaxctrl.base.schedules import shortest
from jaxctrl.base.tracing import compiled, when
from jaxctrl.core.controller import Controller
from jaxctrl.core.disturbance import Disturbance, Signal, as_disturbance
from jaxctrl.core.loop import check_fit
from jaxctrl.core.rollout import Run, rollout
from jaxctrl.core.system import Action, Observation, State, System, Time
from jaxctrl.experiments.intervals import mean_and_margin
from jaxctrl.experiments.sweeps.sweep import sweep
from jaxctrl.models.linear_system import LinearSystem

if TYPE_CHECKING:
    import pandas
    import xarray

Comparator = str | Controller | Callable[..., Controller]

_ROUNDINGS = 16  # sensor errors that differ by no more are the same
_RECORD = "states", "actions", "costs", "disturbances", "cost_parameters"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` found. Printing it shows the table.

    Attributes:
        runs: `total_cost`, `ok`, and the `regret` after each step, by disturbance, controller
            and seed.
        against: what the regret is measured against.
    """

    runs: "xarray.Dataset"
    against: str

    def table(self, confidence: float = 0.95) -> "pandas.DataFrame":
        """The mean total cost and last regret, the half-widths of their intervals, and failures.

        A mean over runs of which one failed is NaN, since leaving that out would flatter it.
        """
        table = (~self.runs.ok).sum("seed").to_dataframe("failed")
        last = self.runs.regret.isel(step=-1)
        for name, values in ("regret", last), ("cost", self.runs.total_cost):
            mean, margin = mean_and_margin(values.values, -1, confidence)
            table.insert(0, f"{name}_margin", margin.ravel())
            table.insert(0, name, mean.ravel())
        return table

    def __repr__(self) -> str:
        table, sizes = self.table(), self.runs.sizes
        for name in "cost", "regret":
            table[name] = list(map(_with_margin, table[name], table.pop(f"{name}_margin")))
        shown = table if table.failed.any() else table.drop(columns="failed")
        return (
            f"Means and 95% intervals over {sizes['seed']} seeds of {sizes['step']} steps. "
            f"Regret is against {self.against}.\n{shown.to_string()}"
        )


def _with_margin(mean: float, margin: float) -> str:
    return f"{mean:.5g} +- {float(f'{margin:.2g}'):g}" if np.isfinite(margin) else f"{mean:.5g}"


def compare(
    system: System,
    controllers: Mapping[str, Controller],
    cost: Any,
    disturbances: Mapping[str, Any],
    *,
    steps: int | None = None,
    seeds: Any = 8,
    against: Comparator | None = None,
    x0: Any = None,
    folder: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Comparison:
    """Roll out each named controller under each named disturbance, with `key(seed)` for each seed.

    Args:
        system, cost, steps, x0: as in `rollout`.
        controllers: by name.
        disturbances: by name; each a `Disturbance` or a (T, n) array.
        seeds: how many, or which.
        against: what regret is measured against: a function such as `best_linear`, which finds
            a controller in hindsight; or a controller, or the name of one, that meets the same
            noise. By default it is `best_disturbance_action` for a constant linear plant whose
            state is seen or whose cost is on its outputs, and the first controller for any other.
        folder, progress: as in `sweep`.
    """
    names = list(_named(controllers, "controllers"))
    sources = {}
    for name, w in _named(disturbances, "disturbances").items():
        with _blaming(f"disturbance {name!r}"):
            sources[name] = as_disturbance(w)
    steps = _read_steps(steps, sources)
    against, label = _read_comparator(against, system, cost, names)
    seeds = _read_seeds(seeds)
    for name, controller in controllers.items():
        with _blaming(f"controller {name!r}"):
            check_fit(system, controller)
    for name, source in sources.items():
        with _blaming(f"disturbance {name!r}"):
            _try_out(system, source)
    x0 = None if x0 is None else system.admit(as_array(x0, "x0", (system.state_dim,)))
    players = (*controllers.values(), *[against] * isinstance(against, Controller))

    def contest(disturbance: Int[Array, ""], seed: Int[Array, ""]) -> dict[str, Array]:
        w, key = _OneOf(tuple(sources.values()), jnp.asarray(disturbance)), jax.random.key(seed)
        runs, paid = _play(system, players, cost, w, steps, key, x0)
        if isinstance(against, str | Controller):
            regrets = _excess(
                paid, runs.ok, names.index(against) if isinstance(against, str) else -1
            )
        else:
            regrets = jnp.cumsum(paid, axis=1) - _hindsight(system, runs, cost, against)
        return {"total_cost": runs.total_cost[: len(names)], "regret": regrets[: len(names)]}

    grid = {"disturbance": {name: index for index, name in enumerate(sources)}, "seed": seeds}
    return Comparison(
        _labelled(sweep(contest, grid, folder=folder, progress=progress), names), label
    )


@compiled
def _play(
    system: System,
    controllers: tuple[Controller, ...],
    cost: Any,
    w: "_OneOf",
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

    runs = jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(play, controllers))
    return runs, runs.costs.at[:, -1].add(runs.terminal_cost)


@compiled
def _excess(paid: Float[Array, "runs T"], ok: Array, baseline: int) -> Float[Array, "runs T"]:
    return nan_unless(ok[baseline], jnp.cumsum(paid - paid[baseline][None], axis=1))


def _hindsight(system: Any, runs: Run, cost: Any, find: Any) -> Float[Array, "runs T"]:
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


def _labelled(swept: "xarray.Dataset", controllers: list[str]) -> "xarray.Dataset":
    import xarray

    dims = "disturbance", "controller", "seed"
    totals, regrets = (swept[name].values.swapaxes(1, 2) for name in ("total_cost", "regret"))
    ok = np.isfinite(totals) & np.isfinite(regrets[..., -1])
    return xarray.Dataset(
        {"total_cost": (dims, totals), "regret": ((*dims, "step"), regrets), "ok": (dims, ok)},
        {**swept.coords, "controller": controllers, "step": 1 + np.arange(regrets.shape[-1])},
    )


def _named(given: Any, name: str) -> Mapping[str, Any]:
    if not isinstance(given, Mapping) or not given or not all(isinstance(k, str) for k in given):
        raise InputError(f'{name} must be a dict of one or more, by name: {{"first": ...}}.')
    return given


def _read_steps(steps: int | None, sources: dict[str, Disturbance]) -> int:
    limits = {f"disturbance {name!r}": source.steps for name, source in sources.items()}
    if steps is None:
        steps = shortest(limits.values())
        if steps is None or not set(limits.values()) <= {steps, None}:
            raise InputError("The disturbances have no one length of their own: pass steps.")
    check_covers(steps := as_count(steps, "steps", least=1), limits)
    return steps


def _read_seeds(seeds: Any) -> Any:
    if np.ndim(seeds) == 0:
        return range(as_count(seeds, "seeds", least=1))
    dtype = seeds.dtype if isinstance(seeds, jax.Array) else np.asarray(seeds).dtype
    is_integer = np.ndim(seeds) == 1 and jnp.issubdtype(dtype, jnp.integer)
    # A repeated seed would pass for an independent run, and narrow the intervals.
    if not is_integer or len(np.unique(seeds)) < len(seeds):
        raise InputError("seeds must be a count, or a list of integers that are all different.")
    return seeds


@contextlib.contextmanager
def _blaming(part: str) -> Iterator[None]:
    """All parts share one program, so `sweep` cannot tell which is at fault."""
    try:
        yield
    except InputError as error:
        raise InputError(f"With {part}: {error}") from None


@compiled
def _try_out(system: System, source: Disturbance) -> None:
    """Refuse a disturbance that does not fit the plant."""
    w, t = source.prepared(), jnp.int32(0)
    x, u, y = map(jnp.zeros, (system.state_dim, system.action_dim, system.observation_dim))
    state = w.init(jax.random.key(0), x)
    w.step(state, x, w.initial_state(state, x), u, t)
    w.corrupt(state, y, t)


def _read_comparator(against: Any, system: System, cost: Any, names: list[str]) -> tuple[Any, str]:
    if against is None:
        is_plain = isinstance(system, LinearSystem) and system.steps is None
        is_plain = is_plain and (system.observes == "state" or getattr(cost, "on_outputs", False))
        against = best_disturbance_action if is_plain else names[0]
    if isinstance(against, Controller):
        return against, f"a given {type(against).__name__}"
    if callable(against):
        name = getattr(getattr(against, "func", against), "__name__", "a controller")
        try:
            inspect.signature(against).bind("system", "cost", "w", x0=None)
        except TypeError:
            raise InputError(
                f"against is {name}, which cannot be called with (system, cost, w, x0=) as "
                "best_linear can. To compare with a design such as lqr, pass its controller."
            ) from None
        return against, f"{name} in hindsight"
    if not isinstance(against, str) or against not in names:
        raise InputError(
            f"against must be one of {names}, a controller, or a function such as best_linear, "
            f"but is {against!r}."
        )
    return against, against


class _OneOf(Disturbance):
    """The option at a traced index, so that one compiled program serves every disturbance."""

    options: tuple[Disturbance, ...]
    index: Int[Array, ""]

    def _chosen(self, call: Callable[[Disturbance, Any], Array], states: list[PyTree]) -> Array:
        return jnp.stack(list(map(call, self.options, states)))[self.index]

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
