"""Time `solve_dare` in float64 beside Slycot and SciPy, which get one BLAS thread, their best."""

import argparse
import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import control
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import slycot

import jaxctrl as jc
from benchmarks import shared

SIZES = [(4, 1), (4, 2), (8, 2), (16, 4), (32, 8), (64, 16), (128, 32), (256, 64)]


def measure(n, m, rng):
    batch = int(np.clip(2**16 // n**2, 4, 1024))
    A, B = rng.standard_normal((batch, n, n)) / n**0.5, rng.standard_normal((batch, n, m))
    Q, R = np.tile(np.eye(n), (batch, 1, 1)), np.tile(np.eye(m), (batch, 1, 1))
    problems = list(zip(A, B, Q, R, strict=True))[: max(1, batch // 16)]
    batched, stacked = jax.jit(jax.vmap(jc.solve_dare)), [jnp.asarray(x) for x in (A, B, Q, R)]
    expected = scipy.linalg.solve_discrete_are(*problems[0])
    np.testing.assert_allclose(batched(*stacked)[0], expected, atol=1e-8 * expected.max())
    assert np.isfinite(batched(*stacked)).all()

    def each(solver):
        return lambda: [solver(*problem) for problem in problems]

    seconds = shared.race(
        {
            "batched": lambda: batched(*stacked),
            "single": each(jc.solve_dare),
            "sb02od": each(lambda *problem: slycot.sb02od(n, m, *problem, "D")),
            "control": each(lambda *problem: control.dare(*problem, method="slycot")),
            "scipy": each(scipy.linalg.solve_discrete_are),
        },
        repeats=7 if n < 100 else 2,
    )
    counts = dict.fromkeys(seconds, len(problems)) | {"batched": batch}
    return batch, {name: 1e6 * seconds[name] / counts[name] for name in seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(options.seed)
    print(shared.machine())
    print("Microseconds a problem; each peer's time over the batched one; SciPy's over one call's")
    print("  n   m batch   batched    single   sb02od  control    scipy  scipy/single")
    for n, m in SIZES:
        batch, time = measure(n, m, rng)
        peers = (f"{time[name] / time['batched']:8.1f}" for name in ("sb02od", "control", "scipy"))
        print(
            f"{n:3} {m:3} {batch:5} {time['batched']:9.1f} {time['single']:9.0f}",
            *peers,
            f"{time['scipy'] / time['single']:13.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
