"""Five controllers on four kinds of disturbance, and GRC against its best policy in hindsight.

Each plant has two sensors, and the cost is the square of their outputs plus that of the action.
LQR, H-infinity and GPC see the state. LQG and GRC see the outputs, in noise.
"""

import jax
import numpy as np

import jaxctrl as jc
from benchmarks import shared
from benchmarks.shared import hindsight, show, total
from jaxctrl.disturbances import Recorded

SENSED = {"l1011_aircraft": [0, 1], "vtol_helicopter": [1, 3], "satellite_discrete": [0, 2]}
KINDS = "white", "sinusoid", "weather", "earthquake"
SENSOR_NOISE = 0.05  # as a share of the disturbance's root mean square
SEARCH = {"steps": 200, "bound": 1, "starts": 4, "iterations": 150}


def sensed(seen, rows):
    """The plant with sensors on some states, and the unit cost on their outputs."""
    plant = jc.LinearSystem(seen.A, seen.B, np.eye(seen.state_dim)[rows])
    return plant, jc.OutputCost(jc.QuadraticCost(np.eye(len(rows)), np.eye(seen.action_dim)))


def sensor_errors(w, plant):
    rng = np.random.default_rng(0)
    return SENSOR_NOISE * np.std(w) * rng.standard_normal((len(w), plant.observation_dim))


def h_infinity(seen, cost):
    """Designed in float64, as the least level is badly conditioned."""
    with jax.enable_x64():
        K = jc.hinf(jc.LinearSystem(np.float64(seen.A), np.float64(seen.B)), cost).K
    return jc.LinearController(np.float32(K))


def scores(name):
    seen = shared.plant(name, shared.SUITE[name])
    plant, cost = sensed(seen, SENSED[name])
    on_state = jc.QuadraticCost(plant.C.T @ plant.C, np.eye(2))
    noise = jc.GaussianNoise(np.eye(4), SENSOR_NOISE**2 * np.eye(2))
    entrants = {
        "LQR": (seen, jc.lqr(seen, on_state), on_state),
        "H-infinity": (seen, h_infinity(seen, on_state), on_state),
        "GPC": (seen, jc.GPC(seen, on_state), on_state),
        "LQG": (plant, jc.lqg(plant, cost, noise), cost),
        "GRC": (plant, jc.GRC(plant, cost, noise), cost),
    }
    tasks = shared.suite_disturbances(4, seed=1)
    worst = [jc.worst_disturbance(*loop, **SEARCH).disturbances for loop in entrants.values()]
    rows = {}
    for entrant, loop in entrants.items():
        met = [tasks[kind] for kind in KINDS]
        met = [Recorded(w, sensor_errors(w, plant)) if loop[0] is plant else w for w in met]
        # The search is local, so each controller also meets those found for the others.
        rows[entrant] = [*(total(*loop, w) for w in met), max(total(*loop, w) for w in worst)]
    return {entrant: np.array(row) / rows["LQR"] for entrant, row in rows.items()}


def periodic():
    rows, plants = {}, shared.suite_plants()
    for name, states in (SENSED | {"double_integrator": [0], "power_system": [0, 3]}).items():
        plant, cost = sensed(plants[name], states)
        w = shared.suite_disturbances(plant.state_dim, seed=1)["sinusoid"]
        errors = sensor_errors(w, plant)
        grc = jc.GRC(plant, cost)
        lqg = jc.DisturbanceActionController(plant, grc.K, np.zeros((1, *grc.dims[::-1])), L=grc.L)
        paid = [total(plant, own, cost, Recorded(w, errors)) for own in (grc, lqg)]
        rows[name] = np.array(paid) / hindsight(plant, cost, w, errors)
    show("A sinusoid: cost over that of GRC's best policy in hindsight", rows, ["GRC", "its LQG"])


def main():
    print(shared.machine())
    tables = [scores(name) for name in SENSED]
    means = {name: shared.geometric_mean([t[name] for t in tables], axis=0) for name in tables[0]}
    show("Cost over LQR's, as a geometric mean over the plants", means, [*KINDS, "worst case"])
    periodic()


if __name__ == "__main__":
    main()
