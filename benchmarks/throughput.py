"""GPC steps a second over wide batches, which is what a GPU is for, beside the plain JAX form."""

import functools

import jax
import numpy as np
import optax

import jaxctrl as jc
from benchmarks import shared

STEPS, MEMORY, STEP_SIZE = 200, 10, 1e-5


def main():
    system = shared.random_plant(4, 2, np.random.default_rng(0))
    cost, plain_gpc = shared.unit_cost(system), shared.plain_gpc()
    build = functools.partial(jc.GPC, system, cost, memory=MEMORY, optimizer=optax.sgd(STEP_SIZE))
    exact, truncated = build(), build(horizon=MEMORY + 1)
    contenders = {
        "plain": lambda w: plain_gpc(system.A, system.B, exact.K, cost, w, STEP_SIZE, MEMORY).sum(),
        "sgd": functools.partial(shared.total, system, exact, cost),
        "sgd, the paper's horizon": functools.partial(shared.total, system, truncated, cost),
    }
    print(shared.machine())
    for batch in (2**8, 2**12) if jax.default_backend() == "cpu" else (2**14, 2**17):
        w = 0.1 * jax.random.normal(jax.random.key(0), (batch, STEPS, 4))
        calls = {k: functools.partial(jax.jit(jax.vmap(run)), w) for k, run in contenders.items()}
        seconds = shared.race(calls, repeats=3)
        for name, taken in seconds.items():
            rate, gain = batch * STEPS / taken, seconds["plain"] / taken
            print(f"{batch:7} runs, {name:25} {rate:9.3g} steps a second, {gain:5.1f}x", flush=True)


if __name__ == "__main__":
    main()
