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

STEP_SIZES = np.logspace(-11, 1, 37)
# Plants outside the suite, on which none of the default's constants were chosen.
UNSEEN = {
    "integrator_0.1": lambda: jc.plants.double_integrator(0.1),
    "mass_spring_3": lambda: jc.plants.mass_spring_chain(3, dt=0.5),
    "thermal_4": lambda: jc.plants.thermal_building(4),
    "three_state": jc.plants.three_state_benchmark,
    "ammonia_reactor": lambda: shared.plant("ammonia_reactor", 0.1),
}


def total(system, controller, cost, w):
    return jc.rollout(system, controller, cost, w, record=()).total_cost


def hindsight(system, cost, w):
    with jax.enable_x64():
        system = jc.LinearSystem(np.float64(system.A), np.float64(system.B))
        return float(total(system, jc.best_disturbance_action(system, cost, w), cost, w))


@jax.jit
def tuned_descent(system, cost, w):
    """The least cost over the step sizes, with the exact ideal cost or the paper's."""

    def run(step_size, horizon):
        gpc = jc.GPC(system, cost, optimizer=optax.sgd(step_size), horizon=horizon)
        return total(system, gpc, cost, w)

    totals = [jax.vmap(run, (0, None))(jnp.asarray(STEP_SIZES), horizon) for horizon in (None, 11)]
    return jnp.nanmin(jnp.stack(totals))


def show(title, rows, columns):
    print(f"\n{title}\n{'':26}" + "".join(f"{column:>14}" for column in columns))
    values = np.array(list(rows.values()))
    for name, row in [*rows.items(), ("geometric mean", shared.geometric_mean(values, axis=0))]:
        print(f"{name:26}" + "".join(f"{value:14.3f}" for value in row))
    print(f"score {shared.geometric_mean(values):.3f}", flush=True)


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


def building():
    """The 48-state hospital, with El Centro entering through its input."""
    system, C = shared.plant("building", 0.01), np.array(shared.plant_file("building")["C"])
    cost = jc.QuadraticCost(C.T @ C, 2.3e-7)
    w = shared.record("el_centro_1940") @ np.asarray(system.B).T
    baseline = total(system, jc.lqr(system, cost), cost, w)
    gpc, best = total(system, jc.GPC(system, cost), cost, w), hindsight(system, cost, w)
    print(f"\nEl Centro building over LQR: GPC {gpc / baseline:.3f}, best {best / baseline:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    seed = parser.parse_args().seed
    print(shared.machine())
    quadratic("Suite", shared.suite_plants(), seed)
    quadratic("Unseen", {name: build() for name, build in UNSEEN.items()}, seed)
    convex(shared.suite_plants(), seed)
    building()


if __name__ == "__main__":
    main()
