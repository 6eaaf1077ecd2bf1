"""Time a thousand bilinear identifications beside a NumPy loop, or one very long record."""

import argparse
import resource
import time

import jax
import numpy as np
import scipy.signal
from numpy.lib.stride_tricks import sliding_window_view

import jaxctrl as jc
from benchmarks import shared

# (steps, inputs, history)
SIZES = [(200, 3, 10), (1000, 3, 10), (4000, 3, 10), (1000, 2, 6), (2000, 3, 30), (2000, 5, 8)]
ORDER = 5


def records(rng, lead, steps, inputs, history):
    """Inputs and outputs in float32, and the true Markov parameters."""
    poles = np.linspace(-0.6, 0.8, ORDER)
    B, C = rng.standard_normal((2, ORDER, inputs)).astype(np.float32)
    u = 2 * rng.integers(2, size=(*lead, steps, inputs), dtype=np.int8).astype(np.float32) - 1
    y = 0.1 * rng.standard_normal((*lead, steps), np.float32)
    for pole, b, c in zip(poles, B, C, strict=True):
        y += (u @ c) * scipy.signal.lfilter(np.float32([0, 1]), np.float32([1, -pole]), u @ b)
    return u, y, np.einsum("ni,kn,nj->kij", C, poles ** np.arange(history)[:, None], B)


def by_lstsq(u, y, history):
    """The regression alone: no error bars and no realisation."""
    past = sliding_window_view(u[:-1], history, axis=0)
    design = (u[history:, :, None, None] * past[:, None]).reshape(len(past), -1)
    solution = np.linalg.lstsq(design, y[history:])[0]
    return solution.reshape(u.shape[1], u.shape[1], history).transpose(2, 0, 1)[::-1]


def batch(rng):
    print("steps inputs history  first s  ours s  NumPy s  speed-up  error: ours    NumPy")
    for steps, inputs, history in SIZES:
        u, y, truth = records(rng, (1000,), steps, inputs, history)
        ours = jax.jit(jax.vmap(lambda u, y, L=history: jc.identify_bilinear(u, y, ORDER, L)))
        start = time.perf_counter()
        found = np.array(ours(u, y).markov)
        first = time.perf_counter() - start
        seconds = shared.race({"ours": lambda f=ours, u=u, y=y: f(u, y)}, 2)["ours"]
        start = time.perf_counter()
        theirs = np.array([by_lstsq(*record, history) for record in zip(u, y, strict=True)])
        peer = time.perf_counter() - start
        errors = (f"{np.sqrt(np.mean((x - truth) ** 2)):9.6f}" for x in (found, theirs))
        row = f"{steps:5}{inputs:7}{history:8}{first:9.1f}{seconds:8.2f}{peer:9.2f}"
        print(row, f"{peer / seconds:9.1f}   ", *errors, flush=True)


def long_record(rng, steps):
    u, y, truth = records(rng, (), steps, 3, 10)
    start = time.perf_counter()
    found = jc.identify_bilinear(u, y, ORDER, 10)
    worst = np.abs((np.array(found.markov) - truth) / np.array(found.errors)).max()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{steps} steps: {time.perf_counter() - start:.1f} s, {peak:.2f} GiB at the peak,", end=" "
    )
    print(f"worst error {worst:.1f} standard errors")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", type=int, metavar="STEPS")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    print(shared.machine())
    if options.long:
        long_record(rng, options.long)
    else:
        batch(rng)


if __name__ == "__main__":
    main()
