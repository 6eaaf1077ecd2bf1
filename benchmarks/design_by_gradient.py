"""Policy gradient against LQR, and the cart-pole's swing-up by three methods, in float32."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxctrl as jc
from benchmarks import shared
from jaxctrl.disturbances import Gaussian

HANGING = np.array([0, np.pi, 0, 0], np.float32)


def policy_gradient():
    print("plant                  error of the gain trained from zero")
    plants = {
        "double integrator": jc.plants.double_integrator(),
        "three-state benchmark": jc.plants.three_state_benchmark(),
        "mass-spring chain": jc.plants.mass_spring_chain(2),
    }
    for name, system in plants.items():
        cost, (n, m) = shared.unit_cost(system), system.B.shape
        start, w = jc.LinearController(np.zeros((m, n))), np.zeros((200, n))
        K, best = (
            jc.train(system, start, cost, w, x0=np.eye(n)).controller.K,
            jc.lqr(system, cost).K,
        )
        print(f"{name:23}{np.linalg.norm(K - best) / np.linalg.norm(best):.0e}")


def swing_cost(x, u, t):
    return x[0] ** 2 + 10 * (1 - jnp.cos(x[1])) + 0.1 * x[2:] @ x[2:] + 0.01 * u @ u


def on_circle(x):
    return jnp.array([x[0], jnp.sin(x[1]), jnp.cos(x[1]), x[2] / 2, x[3] / 5])


def near_hanging(key):
    return HANGING + 0.1 * jax.random.normal(key, (4,))


def anywhere(key):
    """Short runs from every angle show the way up, which long runs from the bottom do not find."""
    return jax.random.uniform(key, (4,), minval=-1) * jnp.array([1, np.pi, 1, 3])


def swing_up(steps=100):
    plant, key = jc.Saturated(jc.plants.cart_pole(), -10, 10), jax.random.key(0)
    layers = eqx.nn.Lambda(on_circle), eqx.nn.MLP(5, 1, 32, 2, jnp.tanh, key=key)
    net = jc.ModuleController(
        eqx.nn.Sequential([*layers, eqx.nn.Lambda(lambda u: 10 * jnp.tanh(u))])
    )
    w = Gaussian(0.002)
    trained = jc.train(plant, net, swing_cost, w, steps=40, key=key, x0=anywhere, iterations=1000)
    controllers = {
        "iLQR's plan": (
            jc.ilqr(plant, swing_cost, HANGING, steps=steps).controller,
            lambda _: HANGING,
        ),
        "MPC": (jc.MPC(plant, swing_cost, lookahead=40), near_hanging),
        "trained MLP": (trained.controller, near_hanging),
    }
    print("controller    upright of 20  mean cost")
    for name, (controller, start) in controllers.items():
        keys = jax.random.split(jax.random.key(1), 20)
        runs = [
            jc.rollout(plant, controller, swing_cost, w, steps=steps, key=k, x0=start(k))
            for k in keys
        ]
        upright = sum(np.cos(run.states[-20:, 1]).min() > np.cos(0.2) for run in runs)
        print(f"{name:14}{upright:13}{np.mean([run.total_cost for run in runs]):11.0f}")


if __name__ == "__main__":
    print(shared.machine())
    policy_gradient()
    swing_up()
