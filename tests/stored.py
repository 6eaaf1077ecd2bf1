"""What the committed files hold. `python -m tests.stored` writes the present version's.

Once a version is released its file must never be written again: it stands for users' files.
"""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxctrl as jc
from jaxctrl.disturbances import Autoregressive, Gaussian, Sinusoid
from jaxctrl.experiments.storage.nodes import VERSION
from tests.reference import integrator

FILES = Path(__file__).parent / "files"
STEPS = 20


def data():
    return {
        "arrays": [jnp.arange(3, dtype=jnp.int8), jnp.ones((2, 1), jnp.bfloat16), jnp.asarray(2.0)],
        "numpy": (np.float64(0.1), np.eye(2), np.array(["a", "é"]), np.zeros((0, 2), complex)),
        "keys": [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"))],
        "plain": {
            1: None,
            "1": True,
            "a/b": "$\n",
            "big": 2**70,
            "inf": -np.inf,
            "z": 1j,
            "x": 0.1,
        },
    }


def continued(experiment):
    """The costs of the next steps."""
    parts = (experiment[name] for name in ("system", "controller", "cost", "w"))
    return jc.rollout(*parts, steps=STEPS, start=experiment["final"]).costs


def experiment(system, controller, cost, w):
    final = jc.rollout(system, controller, cost, w, steps=STEPS, key=jax.random.key(0)).final
    parts = {"system": system, "controller": controller, "cost": cost, "w": w, "final": final}
    return parts | {"next costs": continued(parts)}


def with_adam(step_size=1e-2):
    return jc.GPC(*integrator(), memory=3, optimizer=optax.adam(step_size))


def network(seed=0, activation=jnp.tanh):
    return jc.ModuleController(eqx.nn.MLP(2, 1, 3, 1, activation, key=jax.random.key(seed)))


def template():
    """The code that the contents need. Its numbers differ, so they must come from the file."""
    learned = {"system": jc.plants.pendulum(), "controller": network(seed=1)}
    return {"experiments": {"adam": {"controller": with_adam()}, "network": learned}}


def contents():
    system, cost = integrator()
    w = Sinusoid(0.2) + 0.1 * Autoregressive([0.5]) + np.ones((2, 1)) @ Gaussian(0.1)
    sensed = jc.LinearSystem(system.A, system.B, C=[[1, 0]], dt=0.1)
    noise = jc.GaussianNoise(np.eye(2), 0.1, [1, 0], np.eye(2))
    return {
        "data": data(),
        "experiments": {
            "gpc": experiment(system, jc.GPC(system, cost, memory=3), cost, w),
            "adam": experiment(system, with_adam(), cost, w),
            "lqg": experiment(sensed, jc.lqg(sensed, cost, noise), cost, noise),
            "network": experiment(jc.plants.pendulum(mass=2), network(), cost, w),
        },
        "others": others(system, sensed, cost),
    }


def others(system, sensed, cost):
    """They are only opened, which shows whether a class has been renamed or has lost a field."""
    bilinear, noise = jc.BilinearSystem(0.9, 1, 0.1, 2), jc.GaussianNoise(0.01, 0.09, 0.1, 2)
    scalar, sources = jc.QuadraticCost(1, 1), jc.disturbances
    features = jc.Forecast(np.ones((3, 1)), lookahead=2), jc.Spectral(4, count=2)
    controllers = [
        jc.GRC(sensed, jc.OutputCost(scalar), memory=2, features=features),
        jc.AdaptiveGPC([[0.4, 1.2]], cost, jax.random.key(0), memory=2),
        jc.MPC(system, cost, lookahead=2, limits=(-1, 1)),
        jc.around(system, jc.GPC, cost, x=[1, 0], memory=2),
        jc.lqr(system, cost),
        jc.hinf(system, cost, level=100),
        jc.PID(1.0, 0.1, 0.1, dt=1),
        jc.OpenLoop(np.zeros((3, 1))),
        jc.DisturbanceActionController(system, np.ones((1, 2)), np.ones((2, 1, 2))),
        jc.AdaptiveLQR(np.zeros((1, 2)), cost, jax.random.key(0)),
        jc.SeparationController(bilinear, scalar, noise, steps=3),
        jc.BeliefPlanner(bilinear, scalar, noise, steps=3),
    ]
    return [
        *((controller, controller.init()) for controller in controllers),
        jc.Saturated(system, -1, 1),
        jc.L1Cost(np.ones(2), 1) + 2 * jc.HuberCost(np.ones(2), 1),
        sources.Switching([sources.Constant(1), sources.Uniform(), sources.RandomWalk()], every=2),
        sources.Recorded(np.ones((3, 2))),
    ]


if __name__ == "__main__":
    jc.save(FILES / f"version-{VERSION}.npz", contents())
