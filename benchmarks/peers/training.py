"""`train` and `worst_disturbance`, beside the loops that one would write in plain JAX."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxctrl as jc
from benchmarks import shared
from benchmarks.peers.harness import Row, called

ITERATIONS = 100


def plain_total(step, policy, x0, w):
    def body(x, push):
        u = policy(x)
        return step(x, u) + push, x @ x + u @ u

    return jax.lax.scan(body, x0, w)[1].sum()


def plain_training(step, act, optimizer, start, x0, w):
    """The mean cost before each update, and after the last."""

    def mean(parameters):
        total = functools.partial(plain_total, step, functools.partial(act, parameters))
        return jax.vmap(total)(x0, w).mean()

    def iterate(carry, _):
        value, gradient = jax.value_and_grad(mean)(carry[0])
        change, state = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], change), state), value

    (last, _), costs = jax.lax.scan(iterate, (start, optimizer.init(start)), length=ITERATIONS)
    return jnp.append(costs, mean(last))


def training_row(rng, name, system, step, controller, act, start, optimizer, scenarios, steps):
    """Without an optimiser ours is the default, and the peer's a well-tuned Adam."""
    n, cost = system.state_dim, shared.unit_cost(system)
    x0 = np.float32(0.3 * rng.standard_normal((scenarios, n)))
    w = np.float32(0.03 * rng.standard_normal((scenarios, steps, n)))
    options = {"x0": x0, "iterations": ITERATIONS, "optimizer": optimizer}
    plain = functools.partial(plain_training, step, act, optimizer or optax.adam(0.02))
    return Row(
        "train",
        "eager",
        f"{name} {scenarios}x{steps}",
        lambda: jc.train(system, controller, cost, w, **options).costs,
        {"plain JAX": called(plain, start, x0, w)},
        lambda ours, peers: np.isclose(ours[-1], peers[-1], rtol=0.1),
    )


def gain_row(rng, n, m, *options):
    system, K = shared.random_plant(n, m, rng), jnp.zeros((m, n))
    policy = jc.LinearController(K), lambda K, x: -K @ x, K
    return training_row(
        rng, f"gain n={n}", system, lambda x, u: system.A @ x + system.B @ u, *policy, *options
    )


def network_row(rng):
    def step(x, u, t=0):
        spin = x[1] + 0.05 * (u[0] - 9.81 * jnp.sin(x[0]))
        return jnp.stack([x[0] + 0.05 * spin, spin])

    net = eqx.nn.MLP(2, 1, 32, 2, jnp.tanh, key=jax.random.key(rng.integers(100)))
    arrays, rest = eqx.partition(net, eqx.is_array)
    policy = jc.ModuleController(net), lambda arrays, x: eqx.combine(arrays, rest)(x), arrays
    plant = jc.NonlinearSystem(step, 2, 1)
    return training_row(rng, "MLP on a pendulum", plant, step, *policy, optax.adam(3e-3), 32, 50)


def worst_row(rng, n, m, steps):
    """The peer steps to where the gradient points, from as many starts and as often as ours."""
    system = shared.random_plant(n, m, rng)
    cost = shared.unit_cost(system)
    lqr = jc.lqr(system, cost)

    def plain(A, B, K, starts):
        total = functools.partial(
            plain_total, lambda x, u: A @ x + B @ u, lambda x: -K @ x, 0 * A[0]
        )

        def onto_sphere(w):
            return w / (jnp.linalg.norm(w, axis=1, keepdims=True) + 1e-30)

        def ascend(w):
            return total(jax.lax.fori_loop(0, 300, lambda _, w: onto_sphere(jax.grad(total)(w)), w))

        return jax.vmap(ascend)(starts).max()

    starts = np.float32(rng.standard_normal((8, steps, n)))
    return Row(
        "worst_disturbance",
        "eager",
        f"n={n} T={steps}",
        lambda: jc.worst_disturbance(system, lqr, cost, steps=steps, bound=1).total_cost,
        {"plain JAX": called(plain, system.A, system.B, lqr.K, starts)},
        lambda ours, peers: 0.99 < ours / peers < 1.2,  # both searches are local
    )


def rows(rng):
    yield gain_row(rng, 4, 2, None, 32, 50)
    yield gain_row(rng, 16, 4, optax.adam(3e-3), 128, 200)
    yield network_row(rng)
    yield worst_row(rng, 3, 1, 100)
    yield worst_row(rng, 10, 3, 500)
