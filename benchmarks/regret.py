"""Score the untuned GPC against the best policy in hindsight, on real plants and records.

The controllers run in float32. The comparator is found and run in float64.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxctrl as jc
from benchmarks import shared
from benchmarks.shared import hindsight, show, total

STEP_SIZES = np.logspace(-11, 1, 37)
# Easier plants, on which the default's constants were also chosen.
EASIER = {
    "integrator_0.1": lambda: jc.plants.double_integrator(0.1),
    "mass_spring_3": lambda: jc.plants.mass_spring_chain(3, dt=0.5),
    "thermal_4": lambda: jc.plants.thermal_building(4),
    "three_state": jc.plants.three_state_benchmark,
    "ammonia_reactor": lambda: shared.plant("ammonia_reactor", 0.1),
    "mass_spring_2": lambda: jc.plants.mass_spring_chain(2, stiffness=[2, 0.5], dt=0.8),
    "one_heater": lambda: jc.plants.thermal_building(2, heated=0, dt=7200.0),
    "random_4": lambda: shared.random_plant(4, 2, np.random.default_rng(11)),
    "random_6": lambda: shared.random_plant(6, 3, np.random.default_rng(12)),
}
# Plants on which none of them were.
UNSEEN = {
    "mass_spring_1": lambda: jc.plants.mass_spring_chain(1, stiffness=0.3, dt=1.0),
    "two_heaters": lambda: jc.plants.thermal_building(4, heated=[0, 3], capacity=2e6),
    "other_4": lambda: shared.random_plant(4, 2, np.random.default_rng(21)),
    "other_6": lambda: shared.random_plant(6, 3, np.random.default_rng(22)),
    "other_3": lambda: shared.random_plant(3, 3, np.random.default_rng(23)),
}


@jax.jit
def tuned_descent(system, cost, w):
    """The least cost over the step sizes, with the exact ideal cost or the paper's."""

    def run(step_size, horizon):
        gpc = jc.GPC(system, cost, optimizer=optax.sgd(step_size), horizon=horizon)
        return total(system, gpc, cost, w)

    totals = [jax.vmap(run, (0, None))(jnp.asarray(STEP_SIZES), horizon) for horizon in (None, 11)]
    return jnp.nanmin(jnp.stack(totals))


def quadratic(title, plants, seed):
    scores = {"GPC": {}, "tuned gradient descent": {}, "LQR": {}}
    for name, system in plants.items():
        cost, tasks = shared.unit_cost(system), shared.suite_disturbances(system.state_dim, seed)
        gpc, lqr = jc.GPC(system, cost), jc.lqr(system, cost)
        best = np.array([hindsight(system, cost, w) for w in tasks.values()])
        paid = [
            (
                total(system, gpc, cost, w),
                tuned_descent(system, cost, w),
                total(system, lqr, cost, w),
            )
            for w in tasks.values()
        ]
        for rows, costs in zip(scores.values(), np.transpose(paid), strict=True):
            rows[name] = costs / best
    for method, rows in scores.items():
        show(f"{title}: {method} over the best in hindsight", rows, tasks)
    worst = max(scores["GPC"][name][0] / scores["LQR"][name][0] for name in plants)
    print(f"{title}: on white noise GPC costs at most {worst:.3f} times LQR")


def convex(plants, seed):
    rows = {}
    for name, system in plants.items():
        n = system.state_dim
        sinusoid = shared.suite_disturbances(n, seed)["sinusoid"]
        noise = np.random.default_rng(seed).standard_normal(sinusoid.shape)
        square = np.sign(np.sin(np.arange(len(noise))[:, None] / 5 + np.arange(n))) + 0.05 * noise
        rows[name] = [
            total(system, jc.GPC(system, cost), cost, w) / hindsight(system, cost, w)
            for cost in (jc.L1Cost(), jc.HuberCost())
            for w in (sinusoid, square)
        ]
    columns = "L1 sine", "L1 square", "Huber sine", "Huber square"
    show("Periodic disturbances: GPC over the best in hindsight", rows, columns)


def stepping(seed):
    system = jc.plants.double_integrator(0.1)
    cost, rng = shared.unit_cost(system), np.random.default_rng(seed)
    phase = np.cumsum(np.repeat([0.05, 0.6, 0.2, 1.3, 0.1], 1000))
    print("\nA sinusoid that steps through five frequencies: GPC over the best in hindsight")
    for noise in 0, 0.05, 0.2:
        w = np.sin(phase[:, None] + np.arange(2)) + noise * rng.standard_normal((5000, 2))
        score = total(system, jc.GPC(system, cost), cost, w) / hindsight(system, cost, w)
        print(f"with noise of {noise}: {score:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    seed = parser.parse_args().seed
    print(shared.machine())
    quadratic("Suite", shared.suite_plants(), seed)
    for title, plants in ("Easier", EASIER), ("Unseen", UNSEEN):
        quadratic(title, {name: build() for name, build in plants.items()}, seed)
    convex(shared.suite_plants(), seed)
    stepping(seed)


if __name__ == "__main__":
    main()
