"""Online control of a hospital in an earthquake, and of a heated building through a year."""

import jax.numpy as jnp
import numpy as np

import jaxctrl as jc
from benchmarks import shared
from benchmarks.shared import hindsight, total
from jaxctrl.disturbances import Recorded


def hospital():
    """48 states and one sensor. El Centro enters through the input."""
    seen, C = shared.plant("building", 0.01), np.array(shared.plant_file("building")["C"])
    B, shaking = np.asarray(seen.B), shared.record("el_centro_1940")
    w, on_state = shaking @ B.T, jc.QuadraticCost(C.T @ C, 2.3e-7)
    lqr = jc.rollout(seen, jc.lqr(seen, on_state), on_state, w)
    paid = total(seen, jc.GPC(seen, on_state), on_state, w), hindsight(seen, on_state, w)
    gpc, best = np.array(paid) / lqr.total_cost
    print(f"From the state, over LQR: GPC {gpc:.3f}, best {best:.3f}")

    plant, cost = jc.LinearSystem(seen.A, B, C), jc.OutputCost(jc.QuadraticCost(1, 2.3e-7))
    deviation = 0.01 * np.std(lqr.states @ C.T)
    errors = deviation * np.random.default_rng(0).standard_normal((len(w), 1))
    noise, met = jc.GaussianNoise(np.var(shaking) * B @ B.T, deviation**2), Recorded(w, errors)
    lqg = total(plant, jc.lqg(plant, cost, noise), cost, met)
    paid = {
        "GRC": total(plant, jc.GRC(plant, cost, noise), cost, met),
        "GRC told nothing of the noise": total(plant, jc.GRC(plant, cost), cost, met),
        "best": hindsight(plant, cost, w, errors, noise=noise),
    }
    print("From the sensor, over LQG:", ", ".join(f"{k} {v / lqg:.3f}" for k, v in paid.items()))


def heating():
    """Four rooms, in kelvin above 22 C, with heaters of 3 kW and a comfort band of 20 to 24 C."""
    model = jc.plants.thermal_building(4)
    plant, outdoors = jc.Saturated(model, 0, 3), shared.record("weather_greensboro")[:, :1] - 22
    w = outdoors * (1 - np.asarray(model.A).sum(axis=1))
    band = jc.SoftBounds(state=(-2, 2))
    print("A year's cost: the square of each kelvin outside the band, plus a price on the heating")
    for price in 0.01, 0.1, 1.0:
        cost = band + jc.QuadraticCost(np.zeros((4, 4)), price * np.eye(4))
        # LQR is given every chance: the best of a grid of weights and set points.
        designs = [
            jc.lqr(model, jc.QuadraticCost(np.eye(4), r * np.eye(4), reference=np.full(4, level)))
            for r in np.geomspace(1e-3, 10, 9)
            for level in np.linspace(-2, 2, 9)
        ]
        controllers = {
            "GPC": jc.GPC(plant, cost),
            "GPC with a forecast": jc.GPC(plant, cost, features=jc.Forecast(outdoors, 6)),
        }
        paid = {name: total(plant, own, cost, w) for name, own in controllers.items()}
        paid["tuned LQR"] = jnp.min(jnp.stack([total(plant, own, cost, w) for own in designs]))
        unit = total(plant, jc.lqr(model, shared.unit_cost(model)), cost, w)
        listed = ", ".join(f"{name} {value / unit:.3f}" for name, value in paid.items())
        print(f"price {price}, over LQR for unit weights ({unit:.0f}): {listed}")


def main():
    print(shared.machine())
    hospital()
    heating()


if __name__ == "__main__":
    main()
