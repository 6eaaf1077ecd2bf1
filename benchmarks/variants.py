"""GPC with saturation, an unknown plant, spectral features, a forecast and a plant that varies."""

import jax
import numpy as np
import scipy.signal

import jaxctrl as jc
from benchmarks import shared
from benchmarks.shared import hindsight, show

total = jax.jit(shared.total)


def saturation():
    """Unstable plants, with limits from 0.5 to 1.5 times the largest action of free LQR."""
    pairs = []
    for seed in range(100, 116):
        rng = np.random.default_rng(seed)
        A, B = rng.standard_normal((3, 3)), rng.standard_normal((3, 1))
        model = jc.LinearSystem(rng.uniform(1.02, 1.3) * A / max(abs(np.linalg.eigvals(A))), B)
        cost = shared.unit_cost(model)
        lqr, gpc = jc.lqr(model, cost), jc.GPC(model, cost)
        for w in shared.suite_disturbances(3, seed, steps=3000).values():
            free = jc.rollout(model, lqr, cost, w)
            for limit in np.abs(free.actions).max() * np.array([0.5, 0.6, 0.7, 0.8, 1, 1.5]):
                plant = jc.Saturated(model, -limit, limit)
                pairs.append([total(plant, own, cost, w) / free.total_cost for own in (lqr, gpc)])
    (lqr, gpc), held = np.transpose(pairs), np.transpose(pairs) < 1e3
    both = held.all(axis=0)
    print(
        f"Saturation: of {len(pairs)} runs, both hold {both.sum()}, where GPC costs "
        f"{shared.geometric_mean(gpc[both] / lqr[both]):.2f} of clipped LQR. Only LQR holds "
        f"{(held[0] & ~both).sum()}, and only GPC {(held[1] & ~both).sum()}."
    )


def unknown():
    """The second half of a run, after probing from the gain for ten times the price of actions."""
    rows, kinds = {}, ("white", "sinusoid", "weather")
    for name in "l1011_aircraft", "vtol_helicopter", "satellite_discrete":
        plant = shared.plant(name, shared.SUITE[name])
        cost, tasks = shared.unit_cost(plant), shared.suite_disturbances(4, seed=1)
        K = jc.lqr(plant, jc.QuadraticCost(cost.Q, 10 * cost.R)).K
        entrants = {
            "LQR": jc.lqr(plant, cost),
            "its K": jc.LinearController(K),
            "AdaptiveGPC": jc.AdaptiveGPC(K, cost, jax.random.key(1), exploration=5),
            "GPC": jc.GPC(plant, cost),
        }
        late = [
            [jc.rollout(plant, own, cost, tasks[kind]).costs[2500:].sum() for kind in kinds]
            for own in entrants.values()
        ]
        rows[name] = np.array(late) / late[0]
    means = shared.geometric_mean(list(rows.values()), axis=0)
    show("An unknown plant: cost over LQR's", dict(zip(entrants, means, strict=True)), kinds)


def features():
    rng, cost = np.random.default_rng(1), jc.QuadraticCost(1, 1)
    plant = jc.LinearSystem(0.95, 0.1)
    white, jitter = rng.standard_normal((2, 20_000, 1))
    buried = 0.02 * scipy.signal.lfilter([1], [1, -0.998], white, axis=0) + jitter
    cases = {
        "a slow drift in white noise, with Spectral(500)": (buried, jc.Spectral(500)),
        "white noise, with a forecast of it": (white, jc.Forecast(white)),
    }
    print("\nFurther features: cost over LQR's")
    for name, (w, further) in cases.items():
        controllers = jc.GPC(plant, cost), jc.GPC(plant, cost, features=further)
        baseline = total(plant, jc.lqr(plant, cost), cost, w)
        plain, extended = (total(plant, own, cost, w) / baseline for own in controllers)
        print(f"{name}: {extended:.3f}, and {plain:.3f} without")


def varying():
    """A pendulum whose length is pumped."""
    time = np.arange(5000)
    A = np.array([[[0, 1], [-1 - 0.5 * np.sin(t / 20), -0.05]] for t in time])
    plant = jc.LinearSystem.from_continuous(A, [[0], [1]], dt=0.2)
    cost, w = shared.unit_cost(plant), shared.suite_disturbances(2, seed=1)["sinusoid"]
    paid = total(plant, jc.GPC(plant, cost), cost, w)
    lqr, best = total(plant, jc.lqr(plant, cost, steps=5000), cost, w), hindsight(plant, cost, w)
    print(
        f"\nA plant that varies: GPC costs {paid / lqr:.3f} of LQR, {paid / best:.3f} of the best"
    )


def main():
    print(shared.machine())
    saturation()
    unknown()
    features()
    varying()


if __name__ == "__main__":
    main()
