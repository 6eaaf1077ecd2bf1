"""How much more than the planner is to be had: train a policy on the belief, through rollouts."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxctrl as jc
from benchmarks import shared
from benchmarks.observer_effects import SIMILAR, STEPS, double_integrator, saving, talk_run

UPDATES, BATCH = 1500, 256


class Trained(jc.SeparationController):
    """A network scales and shifts the separation principle's action. It is odd in the mean."""

    network: eqx.nn.MLP

    def __init__(self, network, *problem, steps):
        super().__init__(*problem, steps=steps)
        self.network = network

    def act(self, state, observation, t):
        u, _ = super().act(state, observation, t)
        sign, unit = jnp.where(u < 0, -1, 1), self.problem.schedule.curvatures[t, 0] ** -0.5
        deviations = jnp.sqrt(jnp.diag(state.covariance))
        rest = state.covariance[0, 1] / deviations.prod(), 2 * t / STEPS - 1, jnp.exp(-t / 5)
        sizes = jnp.arcsinh(sign * jnp.append(state.mean / deviations, u / unit))
        scale, shift = self.network(jnp.concatenate([sizes, jnp.log(deviations), jnp.array(rest)]))
        return u * (1 + scale) + 3 * sign * unit * shift, state


@functools.partial(jax.jit, static_argnums=2)
def costs(plant, cost, make):
    keys = jax.random.split(jax.random.key(1), 2000)
    return jax.lax.map(
        lambda key: talk_run(make, plant, cost, key)[2].total_cost, keys, batch_size=50
    )


@jax.jit
def trained_costs(plant, cost):
    network = eqx.nn.MLP(8, 2, 32, 2, jnp.tanh, key=jax.random.key(0))
    network = eqx.tree_at(
        lambda x: x.layers[-1], network, replace_fn=lambda x: jax.tree.map(jnp.zeros_like, x)
    )
    weights, shape = eqx.partition(network, eqx.is_array)
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, UPDATES))

    def total(weights, key):
        make = functools.partial(Trained, eqx.combine(weights, shape))
        return talk_run(make, plant, cost, key)[2].total_cost

    def update(carry, key):
        weights, state = carry
        # A run that passes near zero input has a huge gradient, so take a median over groups.
        slope = jax.grad(lambda weights, keys: jax.vmap(total, (None, 0))(weights, keys).mean())
        slopes = jax.vmap(slope, (None, 0))(weights, jax.random.split(key, (8, BATCH // 8)))
        step, state = optimizer.update(jax.tree.map(lambda x: jnp.median(x, axis=0), slopes), state)
        return (optax.apply_updates(weights, step), state), None

    keys = jax.random.split(jax.random.key(2), UPDATES)
    (weights, _), _ = jax.lax.scan(update, (weights, optimizer.init(weights)), keys)
    return jax.vmap(total, (None, 0))(weights, jax.random.split(jax.random.key(1), 2000))


if __name__ == "__main__":
    print(shared.machine())
    print("step gain      R   planner saves  the trained policy saves")
    for case in SIMILAR[0], SIMILAR[3], SIMILAR[5]:
        problem = double_integrator(*case)
        usual, planned = (
            np.array(costs(*problem, x)) for x in (jc.SeparationController, jc.BeliefPlanner)
        )
        savings = *saving(usual, planned), *saving(usual, np.array(trained_costs(*problem)))
        print(
            "{:4}{:5}{:7.0f}{:9.1%} +- {:.1%}{:9.1%} +- {:.1%}".format(*case, *savings), flush=True
        )
