"""What a user waits for on a small plant: the import, the first rollout, and a step from Python."""

import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import optax

import jaxctrl as jc
from benchmarks import shared

IMPORT = "import jax, time; t = time.perf_counter(); import jaxctrl; print(time.perf_counter() - t)"
DESIGNS = {
    "LQR": jc.lqr,
    "GPC, optax.sgd": lambda system, cost: jc.GPC(system, cost, optimizer=optax.sgd(1e-4)),
    "GPC": jc.GPC,
}


def seconds(call):
    start = time.perf_counter()
    return jax.block_until_ready(call()), time.perf_counter() - start


def waits(name):
    rng = np.random.default_rng(0)
    system, w = shared.random_plant(4, 2, rng), 0.1 * rng.standard_normal((5000, 4))
    cost = shared.unit_cost(system)
    controller, building = seconds(lambda: DESIGNS[name](system, cost))
    first, warm = (seconds(lambda: jc.rollout(system, controller, cost, w))[1] for _ in range(2))

    A, B, x = np.asarray(system.A), np.asarray(system.B), np.zeros(4)
    driver, steps = jc.Driver(controller, x), []
    for row in w:
        x = A @ x + B @ driver.action + row
        start = time.perf_counter()
        driver.step(x)
        steps.append(1e6 * (time.perf_counter() - start))
    return building, first - warm, np.mean(steps[1:]), *np.percentile(steps, [50, 99])


def main():
    print(shared.machine())
    imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5)]
    print(f"importing adds {np.median(imports):.2f} s to JAX")
    print("seconds to compile the design and the rollout; a step's mean, median and 99% in us")
    for name in DESIGNS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print(f"{name:16}", *(f"{x:8.2f}" for x in fresh.submit(waits, name).result()))


if __name__ == "__main__":
    main()
