"""Time `sweep` beside a hand-written `jit(vmap(...))`, scale it and kill it, on any device.

Each figure comes from a fresh process, which this one starts: it holds no device itself.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxctrl as jc
from benchmarks import shared
from jaxctrl.disturbances import Gaussian, Sinusoid

STEPS, FREQUENCIES = 100, 100


def study(runs, learner="sgd"):
    """GPC with memory 10 on a plant with 4 states and 2 inputs, over frequencies and seeds."""
    system = jc.plants.mass_spring_chain(2)
    cost = shared.unit_cost(system)
    gpc = jc.GPC(system, cost, optimizer=optax.sgd(1e-4) if learner == "sgd" else None)

    def run(frequency, seed):
        w, key = Sinusoid(frequency) + Gaussian(0.1), jax.random.key(seed)
        return {"cost": jc.rollout(system, gpc, cost, w, steps=STEPS, key=key).total_cost}

    return run, {"frequency": np.linspace(0.05, 1, FREQUENCIES), "seed": range(runs // FREQUENCIES)}


def contest(runs, learner):
    """Seconds for a warm call on one device, to results on the host."""
    run, grid = study(runs, learner)
    points = [jnp.asarray(axis.ravel()) for axis in np.meshgrid(*grid.values(), indexing="ij")]
    batched, one = jax.jit(jax.vmap(run)), jax.local_devices()[:1]
    calls = {
        "hand": lambda: np.asarray(batched(*points)["cost"]),
        "sweep": lambda: jc.sweep(run, grid, devices=one, progress=False).cost.values.ravel(),
    }
    np.testing.assert_allclose(calls["sweep"](), calls["hand"](), rtol=1e-2)
    return shared.race(calls, repeats=3)


def timed(runs):
    """Seconds for the first call and for the next, and the peak of memory."""
    run, grid = study(runs)
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        assert jc.sweep(run, grid, progress=False).ok.all()
        seconds.append(time.perf_counter() - start)
    device = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    return [*seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, device / 1e9]


def stored(runs, folder, chunk_size):
    results = jc.sweep(*study(runs), folder=folder, chunk_size=chunk_size, progress=False)
    np.save(Path(folder) / "costs.npy", results.cost.values)


def device():
    return shared.machine(), jax.default_backend()


def start(function, *arguments, cores=None):
    command = [sys.executable, "-m", "benchmarks.sweep", "--child"]
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    return subprocess.Popen(
        [*command, json.dumps([function.__name__, *arguments])],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    )


def in_child(function, *arguments, cores=None):
    child = start(function, *arguments, cores=cores)
    output = child.communicate()[0]
    if child.returncode:
        raise SystemExit(f"{function.__name__}{arguments} failed.")
    return json.loads(output.splitlines()[-1])


def overhead(on_cpu):
    print("\nlearner       runs  jit(vmap) s    sweep s  sweep / hand  sweep's steps a second")
    sgd, default = ([1_000, 10_000, 100_000], 2_000) if on_cpu else ([10**5, 10**6, 10**7], 10**5)
    for learner, runs in [*(("sgd", runs) for runs in sgd), ("default", default)]:
        hand, sweep = in_child(contest, runs, learner, cores=1 if on_cpu else None).values()
        rate = runs * STEPS / sweep
        print(f"{learner:8}{runs:10}{hand:13.3f}{sweep:11.3f}{sweep / hand:14.2f}{rate:24.3g}")


def cores(on_cpu):
    if on_cpu:
        one, two = (in_child(timed, 200_000, cores=count)[1] for count in (1, 2))
        print(f"\n200,000 runs: {one:.2f} s on one core, {two:.2f} s on two: {one / two:.2f}x")


def scale(on_cpu):
    print("\n      runs  first call s  next call s  us a run  peak host GB  peak device GB")
    for runs in [10**4, 10**5, 10**6] + [10**7] * (not on_cpu):
        first, warm, host, held = in_child(timed, runs)
        print(
            f"{runs:10}{first:14.2f}{warm:13.3f}{1e6 * warm / runs:10.3f}{host:14.2f}{held:16.2f}"
        )


def kill(on_cpu, kills=3):
    runs, rng = 50_000 if on_cpu else 5_000_000, np.random.default_rng()
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as broken:

        def chunks():
            return {path.name: path.stat().st_mtime_ns for path in Path(broken).glob("*.npz")}

        in_child(stored, runs, whole, runs // 100)
        kept = []
        for _ in range(kills):
            child, before = start(stored, runs, broken, runs // 100), len(chunks())
            target = before + rng.integers(1, 25)
            while len(chunks()) < target and child.poll() is None:
                time.sleep(rng.uniform(0, 0.005))
            child.kill()
            child.wait()
            kept.append(chunks())
        in_child(stored, runs, broken, runs // 100)
        expected, resumed = (np.load(Path(each) / "costs.npy") for each in (whole, broken))
        gap = np.abs(resumed / expected - 1).max()
        untouched = all(each.items() <= chunks().items() for each in kept)
        print(f"\nKilled with {[len(each) for each in kept]} of {len(chunks())} chunks stored.")
        print(
            f"Largest relative gap to an unbroken sweep: {gap:g}. None written twice: {untouched}."
        )


def main():
    parts = {part.__name__: part for part in (overhead, cores, scale, kill)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        name, *arguments = options.child
        children = {each.__name__: each for each in (contest, timed, stored, device)}
        return print(json.dumps(children[name](*arguments)))
    sys.stdout.reconfigure(line_buffering=True)
    machine, backend = in_child(device)
    print(machine)
    for name in options.only:
        parts[name](backend == "cpu")


if __name__ == "__main__":
    main()
