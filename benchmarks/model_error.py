"""Run the default GPC and LQR on plants that differ from their model by dense random errors."""

import argparse

import jax
import numpy as np

import jaxctrl as jc
from benchmarks import shared

LEVELS = 0.05, 0.1, 0.2
KINDS = "white", "sinusoid", "weather", "earthquake"

total = jax.jit(shared.total)


def wrong_plants(model, K, level, count, rng):
    """Plants at this relative distance that K keeps within a spectral radius of 0.99."""

    def perturbed(matrix):
        error = rng.standard_normal(matrix.shape)
        return matrix + level * np.linalg.norm(matrix, 2) * error / np.linalg.norm(error, 2)

    pairs = [(perturbed(np.asarray(model.A)), perturbed(np.asarray(model.B))) for _ in range(500)]
    stable = [(A, B) for A, B in pairs if max(abs(np.linalg.eigvals(A - B @ K))) < 0.99]
    return [jc.LinearSystem(A, B) for A, B in stable[:count]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--plants", type=int, default=10, help="for each model and level")
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    print(shared.machine())
    results = {(level, kind): [] for level in LEVELS for kind in KINDS}
    for name, model in shared.suite_plants().items():
        cost, tasks = shared.unit_cost(model), shared.suite_disturbances(len(model.A), options.seed)
        gpc, lqr = jc.GPC(model, cost), jc.lqr(model, cost)
        for level in LEVELS:
            for plant in wrong_plants(model, np.asarray(lqr.K), level, options.plants, rng):
                for kind in KINDS:
                    paid, baseline = (total(plant, own, cost, tasks[kind]) for own in (gpc, lqr))
                    results[level, kind].append((np.nan_to_num(paid / baseline, nan=np.inf), name))
    print("GPC's cost over LQR's\nerror  disturbance  runs  median  over 2  over 10  worst")
    for (level, kind), runs in results.items():
        ratios, (worst, name) = np.array([ratio for ratio, _ in runs]), max(runs)
        print(
            f"{level:5.0%}  {kind:11} {len(runs):5} {np.median(ratios):7.2f} {sum(ratios > 2):7}"
            f" {sum(ratios > 10):8} {worst:6.1f} ({name})"
        )


if __name__ == "__main__":
    main()
