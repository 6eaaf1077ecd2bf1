"""How warm time and XLA's working memory grow when a run, a batch or a record grows tenfold."""

import functools

import jax
import numpy as np

import jaxctrl as jc
from benchmarks import shared


def main():
    rng = np.random.default_rng(0)
    system = shared.random_plant(4, 2, rng)
    cost, sensed = shared.unit_cost(system), jc.LinearSystem(system.A, system.B, system.B.T)
    total = functools.partial(shared.total, system, jc.GPC(system, cost), cost)
    noise = jc.GaussianNoise(np.eye(4), np.eye(2))
    jobs = {
        "GPC, steps": (total, (10_000, 4)),
        "GPC, batch": (jax.vmap(total), (30, 500, 4)),
        "GPC's gradient, steps": (jax.grad(total), (3000, 4)),
        "kalman_filter, record": (functools.partial(jc.kalman_filter, sensed, noise), (50_000, 2)),
        "kalman_smoother, record": (lambda y: jc.kalman_smoother(sensed, noise, y), (50_000, 2)),
        "identify_markov, record": (
            lambda rows: jc.identify_markov(rows[:, :2], rows[:, 2:], history=10).markov,
            (100_000, 4),
        ),
    }
    print(f"{shared.machine()}\nseconds and working MB at the first size, and their growth")
    for name, (job, (length, *rest)) in jobs.items():
        calls, memory = {}, {}
        for factor in 1, 10:
            data = jax.device_put(np.float32(rng.standard_normal((factor * length, *rest))))
            program = jax.jit(job).lower(data).compile()
            calls[factor] = functools.partial(program, data)
            memory[factor] = program.memory_analysis().temp_size_in_bytes / 1e6
        seconds = shared.race(calls, repeats=2)
        print(
            f"{name:25}{length:8}",
            *(f"{x[1]:9.3f} {x[10] / x[1]:5.1f}x" for x in (seconds, memory)),
            flush=True,
        )


if __name__ == "__main__":
    main()
