"""Compare LQR, GPC and the best policy in hindsight over several disturbances and seeds."""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxctrl.controllers.lqr import lqr
from jaxctrl.controllers.online.gpc import GPC
from jaxctrl.experiments.comparison import Comparison, compare
from jaxctrl.experiments.plots.studies import regret
from jaxctrl.models.costs import QuadraticCost
from jaxctrl.models.disturbances import Autoregressive, Constant, Gaussian, Sinusoid, Switching
from jaxctrl.models.plants import double_integrator


def study(steps: int, seeds: int) -> Comparison:
    system, cost = double_integrator(), QuadraticCost(np.eye(2), 1)
    controllers = {"LQR": lqr(system, cost), "GPC": GPC(system, cost)}
    wave = Sinusoid(0.2, phase=[0, 1])
    disturbances = {
        "white noise": Gaussian(),
        "sinusoid": wave + Gaussian(0.1),
        "resonant noise": Autoregressive([1.6, -0.8], std=0.25),
        "switching": Switching([wave, Constant(0.5)], every=250) + Gaussian(0.1),
    }
    return compare(
        system, controllers, cost, disturbances, steps=steps, seeds=seeds, progress=False
    )


def save_plot(comparison: Comparison, path: Path) -> None:
    from matplotlib.figure import Figure

    names = comparison.runs.disturbance.values
    figure = Figure(figsize=(3.2 * len(names), 3.2), layout="constrained")
    for name, ax in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        regret(comparison, name, ax=ax)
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

    print("LQR and GPC on the double integrator\n", flush=True)
    comparison = study(options.steps, options.seeds)
    print(comparison)
    if importlib.util.find_spec("matplotlib") is None:
        print("\nInstall the plot extra (matplotlib) to get a regret plot.")
        return
    path = options.plot or _unused("regret", ".png")
    save_plot(comparison, path)
    print(f"\nSaved {path}")


def _unused(stem: str, suffix: str) -> Path:
    """A file name that overwrites nothing."""
    path, count = Path(stem + suffix), 1
    while path.exists():
        count += 1
        path = Path(f"{stem}-{count}{suffix}")
    return path
