"""The outside data and the speed yardstick, which lie in `shared/` beside the repository."""

import json
import os
import platform
import re
import runpy
import time
from pathlib import Path

import jax
import numpy as np
import scipy.signal

import jaxctrl as jc

SHARED = Path(os.environ.get("JAXCTRL_SHARED", Path(__file__).parents[2] / "shared"))
DATA = SHARED / "data"

# The regret suite's plants, with the step at which each continuous one is sampled.
SUITE = {
    "l1011_aircraft": 0.1,
    "vtol_helicopter": 0.1,
    "power_system": 0.1,
    "satellite_discrete": None,
    "chemical_plant_discrete": None,
    "triple_inverted_pendulum": 0.02,
    "bell201_helicopter": 0.05,
}


def require(path):
    if not path.exists():
        raise SystemExit(f"{path} is missing. docs/benchmarks.md says what belongs there.")
    return path


def plant_file(name):
    return json.loads(require(DATA / "plants" / f"{name}.json").read_text())


def plant(name, dt):
    """A plant whose state is seen. It is sampled in float64, whatever JAX's precision."""
    A, B = (np.array(plant_file(name)[matrix]) for matrix in "AB")
    if dt is not None:
        A, B, *_ = scipy.signal.cont2discrete((A, B, np.eye(len(A)), 0 * B), dt)
    return jc.LinearSystem(A, B, dt=dt)


def record(name):
    """A measured disturbance, without its time column."""
    path = require(DATA / "disturbances" / f"{name}.csv")
    return np.loadtxt(path, delimiter=",", skiprows=1)[:, 1:]


def riccati_cases():
    """Each DAREX case's name, its (A, B, Q, R, S), and its solution: exact, or else SciPy's."""
    cases = json.loads(require(DATA / "riccati" / "darex.json").read_text())["cases"]
    return [
        (case["name"], [case[x] for x in "ABQRS"], np.array(case["X_exact"] or case["X_scipy"]))
        for case in cases
    ]


def suite_plants():
    real = {name: plant(name, dt) for name, dt in SUITE.items()}
    return {"double_integrator": jc.plants.double_integrator(), **real}


def suite_disturbances(n, seed, steps=5000):
    rng = np.random.default_rng(seed)
    white, jitter, innovations = rng.standard_normal((3, steps, n))
    weather, direction = record("weather_greensboro"), rng.standard_normal(n)
    return {
        "white": white,
        "sinusoid": np.sin(np.arange(steps)[:, None] / 8 + np.arange(n)) + 0.05 * jitter,
        "resonant": scipy.signal.lfilter([0.25], [1, -1.6, 0.8], innovations, axis=0),
        "weather": (weather / weather.std(axis=0))[:steps] @ rng.standard_normal((3, n)),
        "earthquake": record("el_centro_1940")[:steps] * direction,
    }


def unit_cost(system):
    return jc.QuadraticCost(np.eye(system.state_dim), np.eye(system.action_dim))


def random_plant(n, m, rng):
    A = rng.standard_normal((n, n))
    return jc.LinearSystem(0.95 * A / max(abs(np.linalg.eigvals(A))), rng.standard_normal((n, m)))


def total(system, controller, cost, w):
    return jc.rollout(system, controller, cost, w, record=()).total_cost


def hindsight(system, cost, w, sensor_errors=None, **options):
    """The total cost of the best policy in hindsight, in float64."""
    with jax.enable_x64():
        system = jax.tree.map(lambda x: jax.numpy.asarray(x, float), system)
        best = jc.best_disturbance_action(system, cost, w, sensor_errors=sensor_errors, **options)
        met = w if sensor_errors is None else jc.disturbances.Recorded(w, sensor_errors)
        return float(total(system, best, cost, met))


def show(title, rows, columns):
    print(f"\n{title}\n{'':26}" + "".join(f"{column:>14}" for column in columns))
    values = np.array(list(rows.values()))
    for name, row in [*rows.items(), ("geometric mean", geometric_mean(values, axis=0))]:
        print(f"{name:26}" + "".join(f"{value:14.3f}" for value in row))
    print(f"score {geometric_mean(values):.3f}", flush=True)


def plain_gpc():
    """GPC as one scan with `jax.grad` through an inner scan: the speed yardstick."""
    return runpy.run_path(str(require(SHARED / "plain_gpc.py")))["plain_gpc"]


def race(calls, repeats):
    """Each call's best time in seconds. They take turns, after a round to warm up."""
    times = {name: [] for name in calls}
    for _ in range(repeats + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            jax.block_until_ready(call())
            times[name].append(time.perf_counter() - start)
    return {name: min(seconds[1:]) for name, seconds in times.items()}


def geometric_mean(values, axis=None):
    return np.exp(np.mean(np.log(values), axis=axis))


def machine():
    """The hardware and versions, to print beside every figure."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    count = f"{jax.device_count()} x " if jax.device_count() > 1 else ""
    return (
        f"{count}{jax.devices()[0].device_kind} on {model[1] if model else platform.processor()}, "
        f"{os.cpu_count()} cores, Python {platform.python_version()}, JAX {jax.__version__}"
    )
