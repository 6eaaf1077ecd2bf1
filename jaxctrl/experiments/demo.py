"""Compare LQR, GPC and the best policy in hindsight over several disturbances and seeds."""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxctrl.analysis.hindsight import best_disturbance_action
from jaxctrl.controllers.lqr import lqr
from jaxctrl.controllers.online.gpc import GPC
from jaxctrl.core.disturbance import Disturbance
from jaxctrl.core.rollout import rollout
from jaxctrl.models.costs import QuadraticCost
from jaxctrl.models.disturbances import Autoregressive, Constant, Gaussian, Sinusoid, Switching
from jaxctrl.models.plants import double_integrator

CONTROLLERS = "LQR", "GPC", "hindsight"
Costs = Float[np.ndarray, "seeds controllers T"]


def compare(steps: int, seeds: int) -> dict[str, Costs]:
    """Each controller's cost at each step on the double integrator, by disturbance."""
    system, cost = double_integrator(), QuadraticCost(np.eye(2), 1)
    baseline, gpc = lqr(system, cost), GPC(system, cost)
    wave = Sinusoid(0.2, phase=[0, 1])
    disturbances = {
        "white noise": Gaussian(),
        "sinusoid": wave + Gaussian(0.1),
        "resonant noise": Autoregressive([1.6, -0.8], std=0.25),
        "switching": Switching([wave, Constant(0.5)], every=250) + Gaussian(0.1),
    }

    def draw(disturbance: Disturbance, key: PRNGKeyArray) -> Float[Array, "T n"]:
        return rollout(system, baseline, cost, disturbance, steps=steps, key=key).disturbances

    @jax.jit
    @jax.vmap
    def costs(w: Float[Array, "T n"]) -> Float[Array, "controllers T"]:
        controllers = baseline, gpc, best_disturbance_action(system, cost, w)
        return jnp.stack([rollout(system, each, cost, w).costs for each in controllers])

    keys = jax.random.split(jax.random.key(0), seeds)
    draw_all = jax.vmap(draw, in_axes=(None, 0))
    return {name: np.asarray(costs(draw_all(w, keys))) for name, w in disturbances.items()}


def table(results: dict[str, Costs]) -> str:
    """Mean costs a step, with their standard deviations over the seeds."""
    lines = [" " * 16 + "".join(f"{name:>17}" for name in CONTROLLERS) + f"{'GPC / LQR':>12}"]
    for name, costs in results.items():
        means = costs.mean(axis=2)
        cells = (f"{column.mean():9.2f} +-{column.std():5.2f}" for column in means.T)
        lines.append(f"{name:16}{''.join(cells)}{means[:, 1].mean() / means[:, 0].mean():12.2f}")
    return "\n".join(lines)


def save_plot(results: dict[str, Costs], path: Path) -> None:
    """Draw the regret against the best policy in hindsight, with its range over the seeds."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.2 * len(results), 3.2), layout="constrained")
    for index, (name, costs) in enumerate(results.items()):
        axes = figure.add_subplot(1, len(results), index + 1, title=name, xlabel="step")
        regrets = np.cumsum(costs[:, :2] - costs[:, 2:], axis=2)
        for label, regret in zip(CONTROLLERS[:2], regrets.swapaxes(0, 1), strict=True):
            axes.plot(regret.mean(axis=0), label=label)
            axes.fill_between(range(regret.shape[1]), regret.min(0), regret.max(0), alpha=0.25)
    figure.axes[0].set_ylabel("regret")
    figure.axes[0].legend()
    figure.savefig(path, dpi=120)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxctrl", description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="the length of each run")
    parser.add_argument("--seeds", type=int, default=8, help="runs for each disturbance")
    parser.add_argument("--plot", type=Path, help="where to save the plot (default: regret.png)")
    options = parser.parse_args(arguments)
    if min(options.steps, options.seeds) < 1:
        parser.error("--steps and --seeds must be positive")
    if options.plot is not None and not options.plot.parent.is_dir():
        parser.error(f"there is no folder {options.plot.parent} for --plot")

    print(f"Double integrator: mean cost a step, {options.seeds} runs of {options.steps} steps\n")
    results = compare(options.steps, options.seeds)
    print(table(results))
    if importlib.util.find_spec("matplotlib") is None:
        print("\nInstall the plot extra (matplotlib) to get a regret plot.")
        return
    path = options.plot or _unused("regret", ".png")
    save_plot(results, path)
    print(f"\nSaved {path}")


def _unused(stem: str, suffix: str) -> Path:
    """A file name that overwrites nothing."""
    path, count = Path(stem + suffix), 1
    while path.exists():
        count += 1
        path = Path(f"{stem}-{count}{suffix}")
    return path
