"""Controllers against disturbances, over seeds, on the same noise."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxctrl.analysis.hindsight import best_disturbance_action
from jaxctrl.base.checks import as_array, as_count, check_covers
from jaxctrl.base.errors import InputError
from jaxctrl.base.schedules import shortest
from jaxctrl.base.tracing import compiled
from jaxctrl.core.controller import Controller
from jaxctrl.core.disturbance import Disturbance, as_disturbance
from jaxctrl.core.loop import check_fit
from jaxctrl.core.system import System
from jaxctrl.experiments.contest import OneOf, excess, paid_in_hindsight, play_all
from jaxctrl.experiments.intervals import mean_and_margin
from jaxctrl.experiments.sweeps.sweep import sweep
from jaxctrl.models.linear_system import LinearSystem

if TYPE_CHECKING:
    import pandas
    import xarray

Comparator = str | Controller | Callable[..., Controller]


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
    players = (*controllers.values(), *([against] if isinstance(against, Controller) else []))

    def contest(disturbance: Int[Array, ""], seed: Int[Array, ""]) -> dict[str, Array]:
        w, key = OneOf(tuple(sources.values()), jnp.asarray(disturbance)), jax.random.key(seed)
        runs, paid = play_all(system, players, cost, w, steps, key, x0)
        if isinstance(against, str | Controller):
            regrets = excess(
                paid, runs.ok, names.index(against) if isinstance(against, str) else -1
            )
        else:
            regrets = jnp.cumsum(paid, axis=1) - paid_in_hindsight(system, runs, cost, against)
        return {"total_cost": runs.total_cost[: len(names)], "regret": regrets[: len(names)]}

    grid = {"disturbance": {name: index for index, name in enumerate(sources)}, "seed": seeds}
    return Comparison(
        _labelled(sweep(contest, grid, folder=folder, progress=progress), names), label
    )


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
