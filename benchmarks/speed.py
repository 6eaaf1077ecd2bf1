"""Time GPC through `rollout` beside the plain JAX form, on the same inputs in the same process."""

import argparse
import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxctrl as jc
from benchmarks import shared

SIZES = [(2, 1), (4, 2), (8, 2), (16, 4), (32, 8), (64, 16)]
MEMORIES = [8, 16, 32]
BATCHES = [1, 32, 1024]
STEP_SIZE = 1e-5


def race(contenders, w, repeats):
    """Seconds to trace and compile, and for the best warm call."""
    ready, compiling = {}, {}
    for name, function in contenders.items():
        start = time.perf_counter()
        program = jax.jit(jax.vmap(function) if w.ndim == 3 else function).lower(w).compile()
        compiling[name] = time.perf_counter() - start
        assert np.isfinite(program(w)).all()
        ready[name] = functools.partial(program, w)
    return compiling, shared.race(ready, repeats)


def measure(n, m, H, batch, rng, with_default):
    system = shared.random_plant(n, m, rng)
    cost = shared.unit_cost(system)
    sgd = jc.GPC(system, cost, memory=H, optimizer=optax.sgd(STEP_SIZE))
    plain_gpc = shared.plain_gpc()
    contenders = {
        "plain": lambda w: plain_gpc(system.A, system.B, sgd.K, cost, w, STEP_SIZE, H),
        "sgd": lambda w: jc.rollout(system, sgd, cost, w).costs,
    }
    if with_default and batch * (n * H) ** 2 <= 2**24:
        default = jc.GPC(system, cost, memory=H)
        contenders["default"] = lambda w: jc.rollout(system, default, cost, w).costs
    # Enough steps for a call to last a good part of a second, and for the default to refit.
    work = batch * (3000 + 2 * H * n * (H * m + n))
    steps = int(np.clip(1.5e8 / work, n * H // 4 if "default" in contenders else 16, 20_000))
    shape = (steps, n) if batch == 1 else (batch, steps, n)
    w = jnp.asarray(0.1 * rng.standard_normal(shape))
    compiling, best = race(contenders, w, repeats=3 if work * steps > 1e9 else 7)
    return compiling, {name: 1e9 * seconds / steps / batch for name, seconds in best.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--skip-default", action="store_true", help="time only optax.sgd")
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    print(shared.machine())
    print("ns a step, speed-up of sgd over plain, and seconds to compile")
    print("  n   m   H  batch      plain        sgd    default  speed-up   plain   sgd default")
    gains = []
    for (n, m), H, batch in itertools.product(SIZES, MEMORIES, BATCHES):
        compiling, step = measure(n, m, H, batch, rng, not options.skip_default)
        gains.append(step["plain"] / step["sgd"])
        names = "plain", "sgd", "default"
        print(
            f"{n:3} {m:3} {H:3} {batch:6}",
            *(f"{step[name]:10.0f}" if name in step else f"{'-':>10}" for name in names),
            f"{gains[-1]:9.2f} ",
            *(f"{compiling[name]:6.2f}" for name in compiling),
            flush=True,
        )
    print(f"geometric mean {shared.geometric_mean(gains):.2f}, least {min(gains):.2f}")


if __name__ == "__main__":
    main()
