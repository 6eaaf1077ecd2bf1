"""Runs and costs that differ in their data alone, so that tests share compiled programs."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxctrl as jc

STEPS = 3000


def play(system, controller, cost, w, x0=None):
    """A rollout that is always given its first state, since one without is another program."""
    x0 = np.zeros(system.state_dim) if x0 is None else x0
    return jc.rollout(system, controller, cost, w, x0=x0)


def total(system, controller, cost, w, x0=None):
    return float(play(system, controller, cost, w, x0).total_cost)


_FUNCTIONS = {
    "absolute": lambda x, u, a, b: jnp.abs(x).sum() + jnp.abs(u).sum(),
    "euclidean": lambda x, u, a, b: jnp.sqrt(x @ x + a) + jnp.sqrt(u @ u + a),
    "rescaled": lambda x, u, a, b: a * (x @ x + u @ u) + b,
    "set point": lambda x, u, a, b: (x[0] - a) ** 2 + b * x[1] ** 2 + u @ u,
    "set point, zero at the origin": lambda x, u, a, b: x[0] ** 2 - 2 * a * x[0] + u @ u,
    "set point, absolute": lambda x, u, a, b: jnp.abs(x[0] - a) + 0.1 * jnp.abs(u[0]),
    "unbounded": lambda x, u, a, b: x[0],
    "NaN gradient": lambda x, u, a, b: jnp.sum(jnp.where(x > 0, x**1.5, 0)) + u @ u,
}


def _chosen(index, a, b, x, u, t):
    return jax.lax.switch(index, list(_FUNCTIONS.values()), x, u, a, b)


def function_cost(name, a=0, b=0):
    """A plain function of (x, u, t), in float32. The library sees nothing of its form."""
    index = np.int32(list(_FUNCTIONS).index(name))
    return jax.tree_util.Partial(_chosen, index, np.float32(a), np.float32(b))
