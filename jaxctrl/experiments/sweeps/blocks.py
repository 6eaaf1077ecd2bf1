"""Split a grid into blocks, each of which is one traced program."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxctrl.base.errors import (
    DivergenceError,
    InfeasibleError,
    InputError,
    PrecisionError,
    StabilityError,
)
from jaxctrl.base.tracing import precise
from jaxctrl.experiments.storage.archive import is_key
from jaxctrl.experiments.sweeps.grid import Axis, Column, Group
from jaxctrl.experiments.sweeps.program import Program
from jaxctrl.experiments.sweeps.ranges import WrappedIntegerError, check_ranges, traced_dtype

Function = Callable[..., Mapping[str, Any]]
Groups = tuple[Group, ...]

# With traced values these would have been NaN, so they mark runs. Any other error is a mistake.
_RUN_FAILURES = DivergenceError, InfeasibleError, PrecisionError, StabilityError
_MANY_PROGRAMS = 32


class Block(NamedTuple):
    """The runs of one group from each axis, in row-major order."""

    groups: Groups
    program: Program

    @property
    def columns(self) -> list[Column]:
        return _columns(self.groups)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(group.positions) for group in self.groups)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Failure(NamedTuple):
    """Runs that failed while they were traced, as when a known plant cannot be stabilised."""

    groups: Groups
    cause: Exception


def blocks_of(fn: Function, axes: list[Axis]) -> Iterator[Block | Failure]:
    """Trace every axis that can be traced. The values of the rest reach `fn` one at a time."""
    for groups in itertools.product(*(axis.groups for axis in axes)):
        yield from _split(fn, axes, groups)


def _split(fn: Function, axes: list[Axis], groups: Groups) -> Iterator[Block | Failure]:
    block = _attempt(fn, axes, groups)
    if not isinstance(block, Exception):
        yield block
        return
    reasons = _untraceable(fn, axes, groups, block)
    choices = [
        [*map(axis.pinned, group.positions.tolist())] if index in reasons else [group]
        for index, (axis, group) in enumerate(zip(axes, groups, strict=True))
    ]
    if (count := math.prod(map(len, choices))) > _MANY_PROGRAMS:
        causes = (f"{axes[i].name!r} ({_summary(reason)})" for i, reason in reasons.items())
        warnings.warn(
            f"sweep must compile {count} programs, as it cannot trace {' or '.join(causes)}. "
            "If that sets no shape, use jax.numpy and jax.random on it.",
            stacklevel=5,
        )
    for narrower in itertools.product(*choices):
        yield from _split(fn, axes, narrower)


def _untraceable(
    fn: Function, axes: list[Axis], groups: Groups, error: Exception
) -> dict[int, Exception]:
    """The axes that `fn` needs to know, each with the error that tracing it gave.

    Raises:
        Exception: whatever `fn` raises when it knows them all, which is then its own mistake.
    """
    traced = [index for index, group in enumerate(groups) if group.columns]

    def attempt(pinned: set[int]) -> Block | Failure | Exception:
        if not pinned:
            return error
        first = (axes[i].pinned(g.positions[0]) if i in pinned else g for i, g in enumerate(groups))
        return _attempt(fn, axes, tuple(first))

    # Knowing them all is safest, but `fn` may treat some as arrays, which Python numbers are not.
    few = (set(chosen) for count in (1, 2) for chosen in itertools.combinations(traced, count))
    pinned, reasons = set(traced), {}
    if isinstance(mistake := attempt(pinned), Exception):
        pinned = next((x for x in few if not isinstance(attempt(x), Exception)), None)
        if pinned is None:
            mistake.add_note(f"sweep met this at {describe(axes, groups)}.")
            if _summary(error) != _summary(mistake):
                mistake.add_note(f"With all axes traced, it met {_summary(error)}")
            raise mistake
    for index in sorted(pinned, key=lambda index: -len(groups[index].positions)):
        if isinstance(outcome := attempt(pinned - {index}), Exception):
            reasons[index] = outcome
        else:
            pinned.remove(index)
    return reasons


def _attempt(fn: Function, axes: list[Axis], groups: Groups) -> Block | Failure | Exception:
    try:
        block = Block(groups, _trace(fn, axes, groups))
        _check_unused(fn, axes, block)
        return block
    except _RUN_FAILURES as failure:
        return Failure(groups, failure)
    except WrappedIntegerError:
        raise
    except Exception as error:
        return error


def _check_unused(fn: Function, axes: list[Axis], block: Block) -> None:
    """An axis that the trace ignores may matter all the same, through `str` or `isinstance`."""
    jaxpr, groups = block.program.jaxpr.jaxpr, block.groups
    used = {id(x) for each in (jaxpr.outvars, *(eqn.invars for eqn in jaxpr.eqns)) for x in each}
    arguments = iter(jaxpr.invars)
    for index, (axis, group) in enumerate(zip(axes, groups, strict=True)):
        if group.columns and used.isdisjoint([id(next(arguments)) for _ in group.columns]):
            ends = [axis.pinned(position) for position in group.positions[[0, -1]]]
            first, last = (
                _trace(fn, axes, (*groups[:index], x, *groups[index + 1 :])) for x in ends
            )
            if first.digest != last.digest:
                raise TypeError("the function reads its text or its type")


def _trace(fn: Function, axes: list[Axis], groups: Groups) -> Program:
    names: list[str] = []

    @precise
    def run(*rows: Any) -> list[jax.Array]:
        remaining = iter(rows)
        values = {a.name: group.value(remaining) for a, group in zip(axes, groups, strict=True)}
        results = _read_results(fn(**values))
        names.extend(results)
        return list(results.values())

    columns = _columns(groups)
    rows = (
        jax.ShapeDtypeStruct(column.rows.shape[1:], traced_dtype(column), weak_type=column.weak)
        for column in columns
    )
    jaxpr = jax.make_jaxpr(run)(*rows)
    check_ranges(jaxpr.jaxpr, columns)
    return Program(jaxpr, names)


def _columns(groups: Groups) -> list[Column]:
    return [column for group in groups for column in group.columns]


def _read_results(returned: Any) -> dict[str, jax.Array]:
    """The results as arrays, and `ok`: whether all are finite and `fn` raised no doubt itself."""
    if not isinstance(returned, Mapping) or not all(isinstance(name, str) for name in returned):
        raise InputError(
            'fn must return a dict of named arrays, such as {"cost": run.total_cost}, but '
            f"returned a {type(returned).__name__}."
        )
    results = {name: _read_result(name, value) for name, value in returned.items()}
    ok = results.pop("ok", jnp.bool_(True))
    if ok.shape or ok.dtype != bool:
        raise InputError('The result "ok" marks the runs that succeeded, so it must be one bool.')
    return results | {"ok": _all_finite(ok, list(results.values()))}


@jax.jit  # so that every sweep does not trace it again
def _all_finite(ok: jax.Array, values: list[jax.Array]) -> jax.Array:
    for value in values:
        ok &= jnp.isfinite(value).all()
    return ok


def _read_result(name: str, value: Any) -> jax.Array:
    try:
        if not is_key(array := jnp.asarray(value)):
            return array
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"The result {name!r} must be an array of numbers, but is a {type(value).__name__}. "
        "Return each of its arrays under a name of its own."
    )


def describe(axes: list[Axis], groups: Groups) -> str:
    """The labels of a block's first run."""
    pairs = zip(axes, groups, strict=True)
    return ", ".join(f"{a.name}={np.asarray(a.labels[g.positions[0]]).item()!r}" for a, g in pairs)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')[:120]}"
