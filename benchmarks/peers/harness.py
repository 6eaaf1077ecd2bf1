"""Time a row: one feature, called one way on one input, beside peers that give the same answer."""

import dataclasses
import importlib
import re
import time
from collections.abc import Callable

import jax
import numpy as np

from benchmarks import shared

# A single call that its peer answers this quickly times JAX's dispatch, and counts in no mean.
DISPATCH = 1e-4
# About how long the warm rounds of a row go on.
PATIENCE = 0.3


@dataclasses.dataclass
class Row:
    """`ours` and each of `peers` take no argument, and return the same arrays.

    `way` is "eager", "jit", "vmap", "grad" or "step". `agree` is the relative error allowed, a
    function of our result and a peer's, or None where the peer's method gives another answer.
    """

    feature: str
    way: str
    size: str
    ours: Callable
    peers: dict[str, Callable]
    agree: float | Callable | None = 1e-3


def called(function, *arguments):
    """A call of the compiled function, on arguments that are already on the device."""
    function, arguments = jax.jit(function), jax.device_put(arguments)
    return lambda: function(*arguments)


def close(found, expected, tolerance):
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    return all(
        np.abs(np.asarray(a) - b).max(initial=0) <= tolerance * np.abs(b).max(initial=0)
        for a, b in pairs
    )


def measure(row):
    """Seconds for the first call and the best warm one, ours and the fastest peer's."""
    calls, first, results = {"jaxctrl": row.ours, **row.peers}, {}, {}
    for name, call in calls.items():
        start = time.perf_counter()
        results[name] = jax.block_until_ready(call())
        first[name] = time.perf_counter() - start
    for name in row.peers if row.agree is not None else ():
        pair = results["jaxctrl"], results[name]
        if not (row.agree(*pair) if callable(row.agree) else close(*pair, row.agree)):
            raise AssertionError(f"{row.feature}, {row.way}, {row.size}: {name} disagrees.")

    warm = shared.race(calls, repeats=1)
    if repeats := min(int(PATIENCE / sum(warm.values())), 200):
        again = shared.race(calls, repeats)
        warm = {name: min(warm[name], again[name]) for name in calls}
    peer = min(row.peers, key=warm.get)
    return {
        "feature": row.feature,
        "way": row.way,
        "size": row.size,
        "first": first["jaxctrl"],
        "warm": warm["jaxctrl"],
        "peer": peer,
        "peer's first": first[peer],
        "peer's warm": warm[peer],
        "speed-up": warm[peer] / warm["jaxctrl"],
        "counts": row.way == "vmap" or warm[peer] >= DISPATCH,
    }


def run_area(area, only, seed):
    """Print and return the records of those rows of an area that match a pattern."""
    module, records = importlib.import_module(f"benchmarks.peers.{area}"), []
    for row in module.rows(np.random.default_rng(seed)):
        if re.search(only, f"{row.feature} {row.way} {row.size}"):
            records.append(record := measure(row))
            print(
                f"{row.feature:26}{row.way:6}{row.size:30}",
                *(f"{1e3 * record[key]:10.3f}" for key in ("warm", "peer's warm")),
                f"{record['speed-up']:8.2f}{' ' if record['counts'] else '*'}",
                *(f"{record[key]:7.2f}" for key in ("first", "peer's first")),
                record["peer"],
                flush=True,
            )
    return records
