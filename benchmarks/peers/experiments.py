"""Sweeps and comparisons beside a plain `jit(vmap(...))`; files and plots beside bare ones."""

import functools
import os
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import jaxctrl as jc
from benchmarks import shared
from benchmarks.peers.harness import Row
from benchmarks.sweep import study
from jaxctrl.disturbances import Gaussian, Sinusoid


def sweep_row(runs):
    run, grid = study(runs)
    points = [jnp.asarray(axis.ravel()) for axis in np.meshgrid(*grid.values(), indexing="ij")]
    batched = jax.jit(jax.vmap(run))
    return Row(
        "sweep",
        "eager",
        f"{runs} runs of GPC",
        lambda: jc.sweep(run, grid, progress=False).cost.values.ravel(),
        {"jit(vmap)": lambda: np.asarray(batched(*points)["cost"])},
        1e-2,
    )


def compare_row(rng, seeds, steps):
    system = shared.random_plant(4, 2, rng)
    cost = shared.unit_cost(system)
    prices = {"timid": 100, "fair": 1, "bold": 0.01}
    gains = {k: jc.lqr(system, jc.QuadraticCost(cost.Q, p * cost.R)) for k, p in prices.items()}
    disturbances = {"white": Gaussian(), "wave": Sinusoid(0.2) + Gaussian(0.1)}

    def regrets(w, seed):
        options = {"steps": steps, "key": jax.random.key(seed), "record": "costs"}
        paid = [jc.rollout(system, each, cost, w, **options).costs for each in gains.values()]
        return jnp.cumsum(jnp.stack(paid) - paid[0], axis=1)

    batched = jax.jit(jax.vmap(regrets, (None, 0), 1))
    options = {"steps": steps, "seeds": seeds, "against": "timid", "progress": False}
    return Row(
        "compare",
        "eager",
        f"3 x 2 x {seeds} seeds T={steps}",
        lambda: jc.compare(system, gains, cost, disturbances, **options).runs.regret.values,
        {
            "jit(vmap)": lambda: np.stack(
                [batched(w, np.arange(seeds)) for w in disturbances.values()]
            )
        },
    )


def file_rows(rng, folder, steps):
    """The peer keeps only the leaves, and takes their structure from the value in memory."""
    system = shared.random_plant(4, 2, rng)
    w = jnp.float32(rng.standard_normal((steps, 4)))
    value = system, shared.unit_cost(system), jc.disturbances.Recorded(w)
    ours, peers = folder / f"ours-{steps}.npz", folder / f"numpy-{steps}.npz"

    def savez():
        with peers.open("wb") as file:
            np.savez(file, *jax.tree.leaves(value))
            file.flush()
            os.fsync(file.fileno())

    def load():
        with np.load(peers) as file:
            return jax.tree.unflatten(jax.tree.structure(value), map(jnp.asarray, file.values()))

    jc.save(ours, value)
    savez()
    size = f"{w.nbytes // 1000} kB"
    yield Row("files", "eager", f"save {size}", lambda: jc.save(ours, value), {"NumPy": savez})
    yield Row("files", "eager", f"load {size}", lambda: jc.load(ours), {"NumPy": load})


def plot_row(rng, steps):
    """Both draw the same lines, labels and legend, down to the pixels."""
    system = shared.random_plant(4, 2, rng)
    cost = shared.unit_cost(system)
    run = jc.rollout(system, jc.lqr(system, cost), cost, rng.standard_normal((steps, 4)))

    def drawn(plot):
        canvas = FigureCanvasAgg(Figure())
        plot(canvas.figure.subplots())
        canvas.draw()
        return np.float32(canvas.buffer_rgba())

    def bare(ax):
        ax.plot(run.states, label=[f"x[{k}]" for k in range(4)], lw=1.2)
        ax.set(xlabel="step", ylabel="states")
        ax.legend(fontsize="small")

    ours = functools.partial(drawn, lambda ax: jc.plot.trajectories(run, ax=ax))
    return Row("plots", "eager", f"T={steps}", ours, {"Matplotlib": lambda: drawn(bare)})


def rows(rng):
    yield sweep_row(1000)
    yield sweep_row(20_000)
    yield compare_row(rng, 16, 500)
    yield compare_row(rng, 256, 2000)
    with tempfile.TemporaryDirectory() as folder:
        for steps in 1000, 1_000_000:
            yield from file_rows(rng, Path(folder), steps)
    yield plot_row(rng, 200)
    yield plot_row(rng, 20_000)
