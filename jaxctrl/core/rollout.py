"""Run a controller against a plant."""

from collections.abc import Callable, Collection
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxctrl.base.batching import in_turn_if_alone
from jaxctrl.base.checkpoints import checkpointed_scan
from jaxctrl.base.checks import as_array, as_count, as_key, as_series, check_covers, layout
from jaxctrl.base.errors import DivergenceError, InputError, is_traced, nan_unless
from jaxctrl.base.kernels import hot_loop
from jaxctrl.base.lanes import SMALL_ARRAY, in_lanes
from jaxctrl.base.numerics import RunningSum
from jaxctrl.base.tracing import cast, compiled, float_dtype
from jaxctrl.core.controller import Controller
from jaxctrl.core.cost import AdversarialCost, Cost, Scalar, as_any_cost
from jaxctrl.core.disturbance import Disturbance, Signal
from jaxctrl.core.loop import LoopState, Step, advance, check_fit, terminal_cost
from jaxctrl.core.system import Action, State, System, Time

# What can be recorded: the field of a Run, and the field of a Step that fills it.
_SERIES = {
    "states": "state",
    "actions": "action",
    "costs": "cost",
    "disturbances": "disturbance",
    "cost_parameters": "cost_parameters",
    "observations": "observation",
}


class Run(eqx.Module):
    """The result of a rollout. A series that was not recorded is None.

    Attributes:
        total_cost: the sum of the costs and the terminal cost; NaN unless `ok`.
        terminal_cost: the charge on the last state; zero if the cost has none.
        ok: whether the run stayed finite. An eager run raises instead of returning False.
        final: pass it as `start` to continue.
        actions: the actions that were applied.
        cost_parameters: an `AdversarialCost`'s choices.
        probed: what `probe` returned, stacked over time.
    """

    total_cost: Scalar
    terminal_cost: Scalar
    ok: Bool[Array, ""]
    final: LoopState
    states: Float[Array, "T+1 n"] | Any
    actions: Float[Array, "T m"] | Any
    costs: Float[Array, " T"] | Any
    disturbances: Float[Array, "T n"] | Any
    cost_parameters: PyTree
    observations: Float[Array, "T p"] | Any
    probed: PyTree


def rollout(
    system: System,
    controller: Controller,
    cost: Any,
    w: Any,
    *,
    steps: int | None = None,
    key: PRNGKeyArray | None = None,
    x0: Any = None,
    controller_state: PyTree = None,
    start: LoopState | None = None,
    record: Collection[str] | None = None,
    probe: Callable[[Step], PyTree] | None = None,
) -> Run:
    """Run the closed loop, in the dtype of the plant and w. It works under `jit`, `vmap`, `grad`.

    Args:
        system: the plant, which need not equal the controller's own model.
        controller: sees observations only.
        cost: a `Cost`, an `AdversarialCost`, or any function `(x, u, t) -> scalar`.
        w: a (T, n) array with a row for each step of this run, or a `Disturbance`.
        steps: the length of the run; by default, that of the recorded disturbance.
        key: seeds a random disturbance. Runs with one key meet the same noise.
        x0: the first state; by default zero, or a draw from the noise's prior.
        controller_state: begin with what the controller learned in an earlier run.
        start: an earlier run's `final`, to continue it exactly. A new `key` restarts the
            disturbance, and `x0` and `controller_state` replace their parts.
        record: which of "states", "actions", "costs", "disturbances", "cost_parameters" and
            "observations" to keep. By default all, but not observations that equal the states.
            With `()`, memory does not grow with the length of the run.
        probe: a function of each `Step`, to record anything else.

    Raises:
        InputError: the parts do not fit together, or the data are not finite.
        DivergenceError: the state or the cost overflowed. Under a transformation that run
            alone has `ok` False and a `total_cost` of NaN.
    """
    check_fit(system, controller)
    cost = cost if isinstance(cost, AdversarialCost) else as_any_cost(cost)
    disturbance, rows, steps = _read_disturbance(w, steps, system.state_dim)
    x0 = None if x0 is None else system.admit(as_array(x0, "x0", (system.state_dim,)))
    key = None if key is None else as_key(key)
    if start is not None and not isinstance(start, LoopState):
        raise InputError(f"start must be a run's `final`, but is a {type(start).__name__}.")
    if record is None:
        is_noisy = rows is None and disturbance.has_sensor_noise
        is_exact = system.observes == "state" and not is_noisy
        record = set(_SERIES) - {"observations"} if is_exact else set(_SERIES)
    record = {record} if isinstance(record, str) or not np.iterable(record) else set(record)
    if unknown := record - set(_SERIES):
        raise InputError(f"Cannot record {list(unknown)}. Choose from {list(_SERIES)}.")
    if probe is not None and not callable(probe):
        raise InputError(f"probe must be a function of a Step, but is {probe!r}.")

    parts = system, controller, cost, disturbance
    first = 0 if start is None else start.t
    if not is_traced(first):
        check_covers(int(first) + steps, _limits(parts))
    origin = start, key, x0, controller_state
    run = _run(parts, rows, origin, steps, tuple(sorted(record)), probe)
    if not is_traced(run) and not run.ok:
        if start is None and x0 is None:  # a refusal of this first state was hidden by compiling
            source, zero = disturbance.prepared(), jnp.zeros_like(run.final.x)
            system.admit(source.initial_state(source.init(key, zero), zero))
        raise DivergenceError(_describe_divergence(run, int(first)))
    return run


class _Row(Disturbance):
    """The current row of a disturbance that was given as an array."""

    value: Signal | Any

    def step(self, state: None, zero: Signal, x: State, u: Action, t: Time) -> tuple[Signal, None]:
        return self.value, None


_ROWS = _Row(None)  # stands for the whole array
_Parts = tuple[System, Controller, Cost | AdversarialCost, Disturbance]


@compiled
def _run(
    parts: _Parts,
    rows: Float[Array, "T n"] | None,
    origin: tuple[Any, ...],
    steps: int,
    record: tuple[str, ...],
    probe: Callable[[Step], PyTree] | None,
) -> Run:
    dtype = float_dtype((parts[0], rows))
    (system, controller, cost, disturbance), rows, origin = cast((parts, rows, origin), dtype)
    disturbance = disturbance.prepared()
    parts = system, controller, cost, disturbance
    # An array of disturbances is its own record, and recorded costs are summed afterwards.
    kept = [name for name in record if rows is None or name != "disturbances"]
    running = None if "costs" in record else RunningSum.zeros((), dtype)

    def body(carry: tuple[LoopState, RunningSum | None], row: Signal | None) -> tuple[Any, Any]:
        loop, running = carry
        source = disturbance if row is None else _Row(row)
        loop, step = advance(system, controller, cost, source, loop)
        series = {name: getattr(step, _SERIES[name]) for name in kept}
        series["probed"] = None if probe is None else probe(step)
        return (loop, None if running is None else running.add(step.cost)), series

    first = cast(_first_state(parts, dtype, *origin), dtype)
    is_small = all(getattr(x, "size", 0) <= SMALL_ARRAY for x in jax.tree.leaves((parts, first)))
    (final, running), series = hot_loop(
        lambda: checkpointed_scan(body, (first, running), rows, steps),
        in_turn_if_alone if controller.in_turn else in_lanes if is_small else None,
    )
    if "states" in record:
        series["states"] = jnp.concatenate([series["states"], final.x[None]])
    if "disturbances" in record and rows is not None:
        series["disturbances"] = rows

    terminal = terminal_cost(system, cost, disturbance, final)
    total = terminal + (series["costs"].sum() if running is None else running.total)
    ok = jnp.isfinite(total) & jnp.isfinite(final.x).all()
    for limit in _limits(parts).values():
        ok &= final.t <= limit
    return Run(nan_unless(ok, total), terminal, ok, final, **(dict.fromkeys(_SERIES) | series))


def _first_state(
    parts: _Parts,
    dtype: jnp.dtype,
    start: LoopState | None,
    key: PRNGKeyArray | None,
    x0: State | None,
    controller_state: PyTree,
) -> LoopState:
    system, controller, cost, disturbance = parts
    zero = jnp.zeros(system.state_dim, dtype)
    theta = cost.initial if isinstance(cost, AdversarialCost) else None
    if start is None or key is not None:
        noise = disturbance.init(key, zero)
    else:
        expected = jax.eval_shape(lambda: disturbance.init(jax.random.key(0), zero))
        noise = start.disturbance_state if jax.tree.leaves(expected) else expected
        _check_state(noise, expected, "disturbance", "Pass a key to start this one afresh.")
    if start is None:
        x = system.admit(disturbance.initial_state(noise, zero))
        start = LoopState(jnp.int32(0), x, controller.init(), noise, theta)

    learned = start.controller_state if controller_state is None else controller_state
    _check_state(learned, controller.init(), "controller", "Pass a run of the same controller.")
    _check_state(start.cost_parameters, theta, "cost", "Continue with the same kind of cost.")
    x = as_array(start.x, "The state in start", zero.shape) if x0 is None else x0
    return LoopState(start.t, x, learned, noise, start.cost_parameters)


def _check_state(given: PyTree, expected: PyTree, owner: str, remedy: str) -> None:
    if layout(given) != layout(expected):
        raise InputError(f"The state to continue from belongs to another {owner}. {remedy}")


def _read_disturbance(w: Any, steps: int | None, n: int) -> tuple[Disturbance, Array | None, int]:
    if isinstance(w, Disturbance):
        steps = w.steps if steps is None else steps
        if steps is None:
            raise InputError(f"{type(w).__name__} has no length of its own: pass steps.")
        return w, None, as_count(steps, "steps")
    rows = as_series(w, "w", n)
    if steps is not None and as_count(steps, "steps") > len(rows):
        raise InputError(f"steps is {steps}, but w has only {len(rows)} rows.")
    rows = rows if steps is None else rows[:steps]
    return _ROWS, rows, len(rows)


def _limits(parts: _Parts) -> dict[str, Any]:
    system, controller, cost, disturbance = parts
    limits = {
        "system": system.steps,
        "cost": cost.steps if isinstance(cost, Cost) else None,
        "controller": controller.steps,
        "disturbance": disturbance.steps,
    }
    return {name: limit for name, limit in limits.items() if limit is not None}


def _describe_divergence(run: Run, first: int) -> str:
    bad = [] if run.costs is None else np.flatnonzero(~np.isfinite(run.costs))
    when = f" at step {first + bad[0]}" if len(bad) else ""
    return (
        f"The run diverged: the state or the cost stopped being finite{when}. Check that the "
        "controller stabilises this plant and that the cost is finite along the run. GPC needs "
        "its gradient finite, which jnp.where around a root or a power can spoil. If you chose a "
        "step size, lower it or use GPC's default optimiser. MPC also fails when a search does not "
        "converge, unless it is given a budget of iterations."
    )
