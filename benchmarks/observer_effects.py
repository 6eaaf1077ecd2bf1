"""Control from bilinear observations: the published figures, and what the planner saves."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxctrl as jc
from benchmarks import shared

STEPS = 100
# (step, sensor gain, R). The first is the published one.
SIMILAR = [
    (0.3, 1, 1e3),
    (0.2, 1, 1e3),
    (0.5, 1, 1e3),
    (0.1, 1, 1e3),
    (0.3, 0.5, 1e3),
    (0.3, 2, 1e3),
    (0.3, 1, 3e3),
    (0.3, 1, 1e4),
]


def double_integrator(dt=0.3, gain=1, R=1e3):
    plant = jc.BilinearSystem([[1, dt], [0, 1]], [[0], [dt]], None, [[[gain, 0]]])
    return plant, jc.QuadraticCost(np.eye(2), R, terminal=np.eye(2))


def scalar_case(shift=0.0):
    """The sensor vanishes at the separation principle's action, less `shift`."""
    P = 1.81 - 0.81 / 2
    blind = -0.9 * P * 0.1 / (1 + P) - shift
    plant, cost = (
        jc.BilinearSystem(0.9, 1, -2.405 * blind, 2.405),
        jc.QuadraticCost(1, 1, terminal=1),
    )
    return plant, cost, jc.GaussianNoise(0.01, 0.09, 0.1, 2)


def talk_run(make, plant, cost, key):
    """The first state and its estimate are drawn independently."""
    keys = jax.random.split(key, 3)
    guess, x0 = (jax.random.normal(key, (2,)) for key in keys[:2])
    noise = jc.GaussianNoise(0.01 * np.eye(2), 0.01, guess, np.eye(2))
    options = {
        "steps": STEPS,
        "key": keys[2],
        "x0": x0,
        "record": ("states", "actions", "costs", "observations"),
    }
    if make == "LQR":
        plant, noise = jc.LinearSystem(plant.A, plant.B), jc.GaussianNoise(noise.process)
        controller = jc.lqr(plant, cost, steps=STEPS)
    elif make == "LQG":
        plant = jc.LinearSystem(plant.A, plant.B, plant.Cu[0])
        controller = jc.lqg(plant, cost, noise, steps=STEPS, current=False)
    else:
        controller = make(plant, cost, noise, steps=STEPS)
    return plant, noise, jc.rollout(plant, controller, cost, noise, **options)


@functools.partial(jax.jit, static_argnames=("make", "runs", "estimates"))
def talk_runs(make, plant, cost, runs, estimates=False):
    def one(key):
        seen, noise, run = talk_run(make, plant, cost, key)
        series = {
            "cost": jnp.append(run.costs, run.terminal_cost),
            "input": jnp.abs(run.actions[:, 0]),
        }
        if estimates and make != "LQR":
            belief = jc.kalman_predictor(seen, noise, run.observations, run.actions)
            series["estimation error"] = jnp.linalg.norm(belief.means - run.states, axis=1)
            series["covariance trace"] = jnp.trace(belief.covariances, axis1=1, axis2=2)
        return series

    return jax.lax.map(one, jax.random.split(jax.random.key(0), runs), batch_size=50)


def figure(path):
    import matplotlib.pyplot as plt

    canvas, axes = plt.subplots(2, 4, figsize=(15, 6.5), layout="constrained")
    panels = dict(
        zip(["cost", "input", "estimation error", "covariance trace"], axes[0], strict=True)
    )
    makers = {
        "LQR": "LQR",
        "LQG": "LQG",
        "separation": jc.SeparationController,
        "planner": jc.BeliefPlanner,
    }
    for colour, (name, make) in enumerate(makers.items()):
        series = talk_runs(make, *double_integrator(), runs=2000, estimates=True)
        totals = series["cost"].sum(axis=1)
        print(
            f"{name:11} median cost {np.median(totals):6.0f}, mean {totals.mean():6.0f}", flush=True
        )
        for title, values in (series | {"cost": series["cost"].cumsum(axis=1)}).items():
            low, median, high = np.quantile(values, [0.25, 0.5, 0.75], axis=0)
            panels[title].plot(median, color=f"C{colour}", label=name)
            panels[title].fill_between(range(len(low)), low, high, color=f"C{colour}", alpha=0.15)
            panels[title].set(
                title=title, xlabel="step", yscale="linear" if title == "cost" else "log"
            )
    panels["cost"].legend()
    panels["input"].set_ylim(bottom=1e-4)

    actions = np.linspace(-1.5, 0.6, 400)
    for axis, shift in zip(axes[1], [0, 0.5, 1], strict=False):
        case = scalar_case(shift)
        parts = jax.vmap(functools.partial(jc.two_step_cost, *case))(actions)
        found = jc.two_step_solution(*case)
        for name, values in parts._asdict().items():
            axis.plot(actions, values, label=name)
        axis.plot(found.critical_points, found.costs, "k.", label="critical points")
        axis.axvline(found.separation, color="grey", linestyle=":", label="separation")
        axis.set(title=f"sensor blind {shift} below separation's action", xlabel="first action")
        print(f"shift {shift}: critical points {found.critical_points}, costs {found.costs}")
    axes[1, 3].axis("off")
    axes[1, 3].legend(*axes[1, 0].get_legend_handles_labels(), loc="center left")
    canvas.savefig(path, dpi=80)


def saving(usual, other):
    """The share of the mean cost saved, and its standard error, from runs on the same noise."""
    return np.mean(usual - other) / usual.mean(), np.std(usual - other) / len(
        usual
    ) ** 0.5 / usual.mean()


def similar():
    print("step gain      R  separation  planner saves")
    for case in SIMILAR:
        usual, planned = (
            np.array(talk_runs(make, *double_integrator(*case), runs=1000)["cost"].sum(axis=1))
            for make in (jc.SeparationController, jc.BeliefPlanner)
        )
        print(
            "{:4}{:5}{:7.0f}{:12.0f}{:9.1%} +- {:.1%}".format(
                *case, usual.mean(), *saving(usual, planned)
            ),
            flush=True,
        )


@functools.partial(jax.jit, static_argnums=0)
def totals(make, plant, cost, noise):
    controller = make(plant, cost, noise, steps=40)

    def total(key):
        return jc.rollout(plant, controller, cost, noise, steps=40, key=key, record=()).total_cost

    return jax.vmap(total)(jax.random.split(jax.random.key(0), 64))


def random_plants():
    print("states inputs outputs  of 12 plants, saving: median   most  least, in standard errors")
    for n, m, p in (1, 1, 1), (2, 2, 1), (3, 1, 2), (4, 2, 1), (6, 2, 2):
        rng, found = np.random.default_rng(100 + n), []
        for _ in range(12):
            A, B, C0, Cu = (rng.standard_normal(x) for x in [(n, n), (n, m), (p, n), (m, p, n)])
            A *= rng.uniform(0.7, 1.15) / max(abs(np.linalg.eigvals(A)))
            plant = jc.BilinearSystem(A, B, rng.choice([0, 0.1, 1]) * C0, Cu)
            R, Sw, Sv = 10 ** rng.uniform([-1, -2, -2], [2, -0.5, 0])
            cost = jc.QuadraticCost(np.eye(n), R * np.eye(m), terminal=np.eye(n))
            noise = jc.GaussianNoise(
                Sw * np.eye(n), Sv * np.eye(p), rng.standard_normal(n), np.eye(n)
            )
            makers = jc.SeparationController, jc.BeliefPlanner
            found.append(saving(*(np.float64(totals(x, plant, cost, noise)) for x in makers)))
        saved, errors = np.transpose(found)
        row = f"{n:6}{m:7}{p:8}{np.median(saved):30.1%}{saved.max():7.1%}{saved.min():8.2%}"
        print(row, f"{np.min(saved / np.maximum(errors, 1e-6)):8.1f}", flush=True)


def speed():
    plant, cost = double_integrator()
    noise = jc.GaussianNoise(0.01 * np.eye(2), 0.01, None, np.eye(2))
    planner = jc.BeliefPlanner(plant, cost, noise, steps=STEPS)
    act, state = jax.jit(lambda state, t: planner.act(state, None, t)), planner.init()
    calls = {
        "rollout": lambda: jc.rollout(
            plant, planner, cost, noise, steps=STEPS, key=jax.random.key(0)
        ),
        "one call": lambda: act(state, 0),
    }
    seconds = shared.race(calls, 20)
    print(f"a planning step: {1e3 * seconds['rollout'] / STEPS:.2f} ms in a rollout,", end=" ")
    print(f"{1e3 * seconds['one call']:.2f} ms as one call")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "figure", "similar", "random"])
    parser.add_argument("--output", default="observer_effects.png")
    options = parser.parse_args()
    parts = {"speed": speed, "similar": similar, "random": random_plants}
    print(shared.machine())
    for part in options.parts:
        parts.get(part, functools.partial(figure, options.output))()


if __name__ == "__main__":
    main()
