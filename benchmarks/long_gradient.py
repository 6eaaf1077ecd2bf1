"""Differentiate 100,000 float32 steps of the default GPC, and watch the process's memory."""

import resource
import time

import jax
import numpy as np

import jaxctrl as jc
from benchmarks import shared


def total(A, B, w):
    system = jc.LinearSystem(A, B)
    cost = shared.unit_cost(system)
    return jc.rollout(system, jc.GPC(system, cost), cost, w).total_cost


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(steps=100_000):
    system, rng = jc.plants.mass_spring_chain(2), np.random.default_rng(0)
    w = np.sin(np.arange(steps)[:, None] / 8 + np.arange(4)) + 0.1 * rng.standard_normal((steps, 4))
    arguments = system.A, system.B, np.float32(w)
    program = jax.jit(jax.grad(total, (0, 1, 2))).lower(*arguments).compile()
    compiler = peak()
    start = time.perf_counter()
    finite = all(np.isfinite(gradient).all() for gradient in program(*arguments))
    print(shared.machine())
    print(f"{steps} steps in {time.perf_counter() - start:.1f} s; finite: {finite}")
    print(f"working memory {program.memory_analysis().temp_size_in_bytes / 1e6:.0f} MB")
    print(f"process peak {compiler:.0f} MB after compiling, and {peak():.0f} MB after running")


if __name__ == "__main__":
    main()
