"""Compare the gradient of a run in everything that shapes it with central differences.

Runs have a prime number of steps, and enough of them to be checkpointed, unless they plan.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import jaxctrl as jc
from benchmarks import shared
from jaxctrl.controllers.online.descent import ProjectedDescent
from jaxctrl.disturbances import Gaussian, Sinusoid

STEPS = 1031
A, B = np.array([[0.9, 0.3], [-0.2, 1.0]]), np.array([[0.1], [1.0]])
RUN = {"plant": (A, B), "Q": np.eye(2), "R": 0.5, "x0": np.array([1.0, -0.5])}


def online(build, **settings):
    def total(p):
        cost = jc.QuadraticCost(p["Q"], p["R"])
        controller = build(jc.LinearSystem(*p["model"]), cost, p)
        return jc.rollout(
            jc.LinearSystem(*p["plant"]), controller, cost, p["w"], x0=p["x0"]
        ).total_cost

    jitter = np.random.default_rng(0).standard_normal((STEPS, 2))
    w = np.sin(np.arange(STEPS)[:, None] / 8 + np.arange(2)) + 0.3 * jitter
    return total, RUN | {"model": (A + 0.02, B), "w": w} | settings


def on_pendulum(build, steps=STEPS, **settings):
    def total(p):
        plant = jc.Saturated(jc.plants.pendulum(**p["plant"]), -p["limit"], p["limit"])
        cost = jc.QuadraticCost(p["Q"], p["R"])
        w = Sinusoid(p["w"][0], amplitude=p["w"][1]) + Gaussian(p["w"][2])
        options = {"steps": steps, "key": jax.random.key(0), "x0": p["x0"]}
        return jc.rollout(plant, build(plant, cost, p), cost, w, **options).total_cost

    plant = {"mass": 0.5, "length": 0.8, "damping": 0.1, "dt": 0.05}
    own = {
        "plant": plant,
        "limit": 2.5,
        "x0": np.array([0.5, 0]),
        "w": np.array([0.2, 0.01, 0.005]),
    }
    return total, RUN | own | settings


def plan(p):
    plant, cost = jc.plants.cart_pole(**p["plant"]), jc.QuadraticCost(p["Q"], p["R"])
    found = jc.ilqr(plant, cost, p["x0"], steps=40, limits=(-p["limit"], p["limit"]))
    parts = found.states, found.actions, found.K / 10, found.total_cost
    return sum(jnp.sin(part).sum() for part in parts)


def plan_slope(p):
    """A derivative itself, so that the check is of second derivatives."""

    def first_actions(x0):
        plant, cost = jc.plants.pendulum(**p["plant"]), jc.QuadraticCost(p["Q"], p["R"])
        return jnp.sum(jc.ilqr(plant, cost, x0, steps=20).actions ** 2)

    return jax.grad(first_actions)(p["x0"]).sum()


def cases():
    key, K = jax.random.key(0), np.array([[0.1, 0.9]])
    net = jc.ModuleController.recurrent(eqx.nn.GRUCell(2, 4, key=key), eqx.nn.Linear(4, 1, key=key))
    cart = {"plant": {"pole_mass": 0.2, "length": 0.5}, "Q": np.eye(4), "R": 0.1, "limit": 6.0}
    return {
        "GPC": online(lambda model, cost, p: jc.GPC(model, cost, memory=3)),
        "GPC with a given K": online(
            lambda model, cost, p: jc.GPC(model, cost, K=p["K"], memory=3), K=K
        ),
        "GPC with optax.sgd": online(
            lambda model, cost, p: jc.GPC(
                model, cost, K=p["K"], optimizer=optax.sgd(p["rate"] / 1e3)
            ),
            K=K,
            rate=1.0,
        ),
        "GPC with ProjectedDescent": online(
            lambda model, cost, p: jc.GPC(model, cost, optimizer=ProjectedDescent(p["rate"] / 1e3)),
            rate=1.0,
        ),
        "a GRU": online(lambda model, cost, p: p["net"], net=net, plant=(0.8 * A, B), model=(A, B)),
        "LQR around a point": on_pendulum(
            lambda plant, cost, p: jc.around(plant, jc.lqr, cost, jnp.array([p["angle"], 0])),
            angle=0.1,
        ),
        "MPC": on_pendulum(lambda plant, cost, p: jc.MPC(plant, cost, lookahead=15), steps=31),
        "iLQR's plan": (plan, cart | {"x0": np.array([0, 0.35, 0, 0])}),
        "iLQR's second derivatives": (plan_slope, RUN | {"plant": {"length": 0.8}}),
    }


def errors(total, point):
    """For each group of inputs that matters, the relative error along a random direction."""
    value, rng = jax.jit(total), np.random.default_rng(0)
    point = jax.tree.map(jnp.float64, point)
    gradient = jax.jit(jax.grad(total))(point)
    for name in point:
        flat, unflatten = ravel_pytree(point[name])
        direction = rng.standard_normal(flat.size)
        slope, misses = ravel_pytree(gradient[name])[0] @ direction, []
        for step in 1e-5, 1e-7:  # the first can cross a kink, and the second drown in rounding
            ends = [value(point | {name: unflatten(flat + h * direction)}) for h in (step, -step)]
            difference = (ends[0] - ends[1]) / (2 * step)
            misses.append(abs(slope - difference) / abs(difference))
        if difference != 0 or slope != 0:
            yield name, min(misses)


def main():
    jax.config.update("jax_enable_x64", True)
    print(shared.machine())
    for name, case in cases().items():
        found = ", ".join(f"{group} {error:.0e}" for group, error in errors(*case))
        print(f"{name:27}{found}", flush=True)


if __name__ == "__main__":
    main()
