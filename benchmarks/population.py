"""Time a population of 100,000 users for 1,000 steps against vectorised NumPy.

Both sides work in float32 and form every user's unit preference at every step. NumPy works in
place on coordinate-major blocks, with the best of four block sizes and of two formulas. It is
timed as it stands, and with its blocks spread over a thread for each core.

Name "shared", "greedy" or "own" to run only those cases. The last two take a tenth of the steps.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import functools
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from benchmarks import shared
from jaxctrl import preferences as prefs

USERS, STEPS, ITEMS, ETA = 100_000, 1_000, 50, 0.1
DYNAMICS = {"plain": prefs.Assimilation, "biased": prefs.BiasedAssimilation}
OPTIONS = list(itertools.product((2_500, 12_500, 50_000, USERS), (False, True)))


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def numpy_block(users, items_for, biased, totals, from_rating):
    """Step a block through items that are shared, (d,), or each user's own, (d, users)."""
    x = users.T.copy()
    rating, scale, total = np.zeros((3, len(users)), np.float32)
    work = np.empty_like(x)
    for q in items_for(x):
        if q.ndim == 2:
            np.einsum("ij,ij->j", q, x, out=rating)
            q *= ETA * rating if biased else ETA
            x += q
        else:
            if biased or totals or from_rating:
                np.dot(q, x, out=rating)
            x += np.multiply(ETA * q[:, None], rating, out=work) if biased else ETA * q[:, None]
        if totals:
            total += rating
        if from_rating:  # the new length follows from it
            np.multiply(rating, (2 + ETA) * ETA if biased else 2 * ETA, out=scale)
            if biased:
                scale *= rating
            scale += 1 if biased else 1 + ETA**2
        else:
            np.einsum("ij,ij->j", x, x, out=scale)
        np.sqrt(scale, out=scale)
        x *= np.divide(1, scale, out=scale)
    return x.T, total


def no_cost(x, q, t):
    return 0.0


def case(dynamics, kind, d, totals, steps):
    """Our run, and NumPy's as a function of the threads, the block size and the formula."""
    rng = np.random.default_rng(0)
    catalogue, x0 = unit(rng.standard_normal((ITEMS, d))), unit(rng.standard_normal((USERS, d)))
    user = DYNAMICS[dynamics](catalogue, ETA, revealed=kind == "greedy")
    columns, key = catalogue.T.copy(), jax.random.key(0)
    if kind == "shared":
        recommender = prefs.Randomised(catalogue, key)
        shown = np.asarray(prefs.simulate(user, recommender, x0[:1], steps=steps).actions[0])

        def items_for(x):
            return shown

    elif kind == "greedy":
        recommender = prefs.Greedy(user)

        def items_for(x):
            return (columns.take((x.T @ columns).argmax(axis=1), axis=1) for _ in range(steps))

    else:

        def recommender(preference, key):
            return prefs.Randomised(catalogue, key)

        def items_for(x):
            own = rng.spawn(1)[0]
            draws = (own.integers(ITEMS, size=x.shape[1]) for _ in range(steps))
            return (columns.take(drawn, axis=1, mode="clip") for drawn in draws)

    def ours():
        cost = prefs.dissatisfaction if totals else no_cost
        run = prefs.simulate(user, recommender, x0, steps=steps, key=key, cost=cost, record=())
        return run.final.x, run.total_cost

    def theirs(threads, block, from_rating):
        def run(start):
            users = x0[start : start + block]
            return numpy_block(users, items_for, dynamics == "biased", totals, from_rating)

        with ThreadPoolExecutor(threads) as pool:
            results = list(pool.map(run, range(0, USERS, block)))
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    return ours, theirs


def measure(dynamics, kind, d, totals):
    steps = STEPS if kind == "shared" else STEPS // 10
    _, trial = case(dynamics, kind, d, totals, steps // 20)
    ours, theirs = case(dynamics, kind, d, totals, steps)
    calls = {"ours": ours}
    for name, threads in {"numpy": 1, "threaded": os.cpu_count()}.items():
        seconds = shared.race({x: functools.partial(trial, threads, *x) for x in OPTIONS}, 2)
        calls[name] = functools.partial(theirs, threads, *min(seconds, key=seconds.get))
    mine, plain, threaded = shared.race(calls, 5 if kind == "shared" and d < 10 else 1).values()
    # A quantile, since rounding decides the camp of a user who is on the border between two.
    gap = np.quantile(np.abs(ours()[0] - calls["threaded"]()[0]), 0.999)
    gap = "" if kind == "own" else f"{gap:.0e}"
    print(
        f"{dynamics:10}{kind:7}{d:3}{totals!s:>8}{steps:7}{mine:11.3f}{plain:9.3f}"
        f"{plain / mine:7.1f}{threaded:12.3f}{threaded / mine:7.1f}{gap:>12}",
        flush=True,
    )


def main():
    cases = [(name, "shared", 3, totals) for totals in (False, True) for name in DYNAMICS]
    cases += [(name, "shared", d, False) for d in (8, 32) for name in DYNAMICS]
    cases += [("biased", kind, 3, True) for kind in ("greedy", "own")]
    print(shared.machine())
    print(
        "dynamics  items    d  totals  steps  jaxctrl s  NumPy s  ratio  threaded s  ratio"
        "  difference"
    )
    for dynamics, kind, d, totals in cases:
        if kind in (sys.argv[1:] or [kind]):
            measure(dynamics, kind, d, totals)


if __name__ == "__main__":
    main()
