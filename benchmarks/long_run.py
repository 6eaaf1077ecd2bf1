"""Run the default GPC for a million float32 steps, keeping only totals, and watch the memory."""

import resource
import time

import jax

import jaxctrl as jc
from benchmarks import shared
from jaxctrl.disturbances import Constant, Gaussian, Sinusoid

DISTURBANCES = {
    "noisy sinusoid": Sinusoid(1 / 8, phase=[0, 1, 2, 3]) + Gaussian(0.05),
    "white noise": Gaussian(),
    "constant": Constant(0.3),
}


def main():
    system = jc.plants.mass_spring_chain(2)
    cost = shared.unit_cost(system)
    gpc, lqr = jc.GPC(system, cost), jc.lqr(system, cost)
    print(shared.machine())
    print("disturbance         steps  GPC / LQR  seconds  working bytes  process peak MB")
    for name, w in DISTURBANCES.items():
        for steps in 1_000, 1_000_000:

            def total(controller, key, w=w, steps=steps):
                run = jc.rollout(system, controller, cost, w, steps=steps, key=key, record=())
                return run.total_cost

            key = jax.random.key(0)
            program = jax.jit(total).lower(gpc, key).compile()
            start = time.perf_counter()
            paid = float(program(gpc, key))
            seconds = time.perf_counter() - start
            working = program.memory_analysis().temp_size_in_bytes
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            share = paid / total(lqr, key)
            print(f"{name:15}{steps:10}{share:11.4f}{seconds:9.2f}{working:15}{peak:17.0f}")


if __name__ == "__main__":
    main()
