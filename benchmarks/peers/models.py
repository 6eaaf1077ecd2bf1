"""Plants, costs, disturbances and linearisation, beside plain JAX, NumPy and SciPy."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.optimize

import jaxctrl as jc
from benchmarks import shared
from benchmarks.peers.harness import Row, called
from jaxctrl.disturbances import Adversary, Autoregressive, Gaussian, Sinusoid, Switching, Uniform


def sampled(ode, h=0.05):
    def step(x, u):
        first = ode(x, u)
        second = ode(x + h / 2 * first, u)
        third = ode(x + h / 2 * second, u)
        return x + h / 6 * (first + 2 * (second + third) + ode(x + h * third, u))

    return step


@sampled
def pendulum(x, u):
    return jnp.stack([x[1], 9.81 * jnp.sin(x[0]) + u[0]])


@sampled
def cart_pole(x, u):
    sin, cos = jnp.sin(x[1]), jnp.cos(x[1])
    push = (u[0] + 0.1 * sin * (0.5 * x[3] ** 2 - 9.81 * cos)) / (1 + 0.1 * sin**2)
    return jnp.stack([x[2], x[3], push, 2 * (9.81 * sin - push * cos)])


def squares(x, u):
    return x @ x + u @ u


def plain_total(step, act, stage, w):
    def body(x, row):
        u = act(x, row[1])
        return step(x, u) + row[0], stage(x, u)

    return jax.lax.scan(body, jnp.zeros_like(w[0]), (w, jnp.arange(len(w))))[1].sum()


def loop_row(feature, way, size, ours, plain, w):
    """`ours` is a plant, a controller and a cost, and `plain` the same as functions."""
    transform = {"jit": lambda f: f, "vmap": jax.vmap, "grad": jax.grad}[way]
    totals = functools.partial(shared.total, *ours), functools.partial(plain_total, *plain)
    ours, plain = (called(transform(total), np.float32(w)) for total in totals)
    return Row(
        feature, way, f"{size} {'x'.join(map(str, w.shape[:-1]))}", ours, {"plain JAX": plain}
    )


def nonlinear_rows(rng):
    cart = jc.plants.cart_pole()
    cost = shared.unit_cost(cart)
    lqr = jc.lqr(jc.linearize(cart), cost)
    ours = jc.Saturated(cart, -2, 2), lqr, cost
    plain = cart_pole, lambda x, t: jnp.clip(-lqr.K @ x, -2, 2), squares
    for way, shape in ("jit", (5000,)), ("vmap", (256, 200)), ("grad", (500,)):
        w = 0.002 * rng.standard_normal((*shape, 4))
        yield loop_row("nonlinear plants", way, "saturated cart-pole", ours, plain, w)


def controller_rows(rng, steps=5000):
    system, w = shared.random_plant(4, 2, rng), rng.standard_normal((steps, 4))
    cost, actions = shared.unit_cost(system), jnp.float32(rng.standard_normal((steps, 2)))
    net = eqx.nn.MLP(4, 2, 32, 2, jnp.tanh, key=jax.random.key(0))
    lqr = jc.lqr(system, cost)

    def row(feature, name, controller, act, cost=cost, stage=squares):
        plain = lambda x, u: system.A @ x + system.B @ u, act, stage
        return loop_row(feature, "jit", name, (system, controller, cost), plain, w)

    def mixed(x, u):
        huber = jnp.where(abs(x) < 1, x**2 / 2, abs(x) - 0.5)
        return huber.sum() + abs(u).sum() + jnp.sum(jnp.maximum(abs(x) - 2, 0) ** 2)

    yield row("given controllers", "MLP", jc.ModuleController(net), lambda x, t: net(x))
    yield row("given controllers", "open loop", jc.OpenLoop(actions), lambda x, t: actions[t])
    costs = jc.HuberCost(1, 0) + jc.L1Cost(0, 1) + jc.SoftBounds(state=(-2, 2))
    yield row("costs", "Huber+L1+bounds", lqr, lambda x, t: -lqr.K @ x, costs, mixed)


def cost_row(rng, n, m, steps):
    x, u, Q, R = (np.float32(rng.random(s)) for s in ((steps, n), (steps, m), (n, n), (m, m)))
    ours = called(
        lambda cost, x, u: jax.vmap(cost, (0, 0, None))(x, u, 0), jc.QuadraticCost(Q, R), x, u
    )
    peers = {"NumPy": lambda: np.einsum("ti,ti->t", x @ Q, x) + np.einsum("ti,ti->t", u @ R, u)}
    return Row("costs", "vmap", f"quadratic n={n} x{steps}", ours, peers)


def disturbance_rows(rng):
    """The peer draws all its noise at once, so the costs agree only in their statistics."""
    system = shared.random_plant(4, 2, rng)
    cost, key = shared.unit_cost(system), jax.random.key(rng.integers(100))
    lqr = jc.lqr(system, cost)
    plain = lambda x, u: system.A @ x + system.B @ u, lambda x, t: -lqr.K @ x, squares

    def white(key, steps):
        return jax.random.normal(key, (steps, 4))

    def mixture(key, steps):
        (first, second), t = jax.random.split(key), jnp.arange(steps)[:, None]
        red = jax.lax.scan(lambda w, g: (0.8 * w + g,) * 2, jnp.zeros(4), white(first, steps))[1]
        flat = jax.random.uniform(second, (steps, 4), minval=-1)
        return jnp.sin(0.2 * t) + jnp.where(t // 50 % 2, flat, red)

    def total(w, steps, key):
        return jc.rollout(system, lqr, cost, w, steps=steps, key=key, record=()).total_cost

    def row(way, name, w, draw, steps, keys):
        transform = jax.vmap if way == "vmap" else lambda f: f
        ours = called(transform(functools.partial(total, w, steps)), keys)
        peer = called(transform(lambda key: plain_total(*plain, draw(key, steps))), keys)
        agree = lambda a, b: np.isclose(a.mean(), b.mean(), rtol=0.15)  # noqa: E731
        return Row("disturbances", way, f"{name} T={steps}", ours, {"plain JAX": peer}, agree)

    yield row("jit", "Gaussian", Gaussian(), white, 10_000, key)
    yield row("vmap", "Gaussian x256", Gaussian(), white, 200, jax.random.split(key, 256))
    w = Sinusoid(0.2) + Switching([Autoregressive([0.8]), Uniform()], 50)
    yield row("jit", "mixture", w, mixture, 10_000, key)

    def pushed(x, u):
        return plain[0](x, u) + jnp.where(x.any(), x / jnp.linalg.norm(x), 0.5)

    peer = called(functools.partial(plain_total, pushed, *plain[1:]), jnp.zeros((10_000, 4)))
    ours = called(functools.partial(total, Adversary(), 10_000), key)
    yield Row("disturbances", "jit", "adversary T=10000", ours, {"plain JAX": peer}, 1e-2)


def linearisation_rows(rng, steps=2000):
    cart, slopes = jc.plants.cart_pole(), jax.jacfwd(cart_pole, (0, 1))
    x, u = jnp.float32(rng.standard_normal((steps, 4))), jnp.float32(rng.random((steps, 1)))

    def ours(x, u):
        model = jc.linearize(cart, x, u)
        return model.A, model.B

    along = {"plain JAX": called(jax.vmap(slopes), x, u)}
    at_point = functools.partial(ours, x[0], u[0])
    yield Row("linearize", "eager", "a point", at_point, {"plain JAX": called(slopes, x[0], u[0])})
    yield Row("linearize", "eager", f"T={steps}", lambda: ours(x, u), along)
    yield Row("linearize", "vmap", f"x{steps}", called(jax.vmap(ours), x, u), along)


def around_rows(rng):
    plant, step, slopes = (
        jc.plants.pendulum(),
        jax.jit(pendulum),
        jax.jit(jax.jacfwd(pendulum, (0, 1))),
    )
    cost, points = shared.unit_cost(plant), np.float32([1, 0] * rng.uniform(-1, 1, (64, 2)))

    def ours(x):
        held = jc.around(plant, jc.lqr, cost, x)
        return held.controller.K, held.action

    def by_scipy(x):
        u = scipy.optimize.root_scalar(
            lambda u: float(step(x, np.float32([u]))[1]), x0=0, x1=1, xtol=1e-4
        )
        A, B = map(np.float64, slopes(x, np.float32([u.root])))
        P = scipy.linalg.solve_discrete_are(A, B, np.eye(2), 1)
        return B.T @ P @ A / (1 + B.T @ P @ B), np.array([u.root])

    def each():
        return tuple(map(np.array, zip(*map(by_scipy, points), strict=True)))

    x = points[0]
    yield Row("around", "eager", "pendulum", lambda: ours(x), {"SciPy": lambda: by_scipy(x)})
    yield Row("around", "vmap", "pendulum x64", called(jax.vmap(ours), points), {"SciPy": each})


def chain_by_scipy(masses, stiffness):
    stretch, (zero, one) = np.eye(masses) - np.eye(masses, k=-1), np.eye(masses) * [[[0]], [[1]]]
    links = stretch.T @ stretch
    generator = np.block([[zero, one, zero], [-stiffness * links, -0.1 * links, one], [zero] * 3])
    return scipy.linalg.expm(0.1 * generator)[: 2 * masses, : 2 * masses]


def plant_rows(rng):
    def ours(masses, stiffness):
        return jc.plants.mass_spring_chain(masses, stiffness=stiffness).A

    values = np.float32(rng.uniform(1, 2, 256))
    for masses in 3, 50:
        calls = (functools.partial(build, masses, values[0]) for build in (ours, chain_by_scipy))
        yield Row("plants", "eager", f"chain of {masses}", next(calls), {"SciPy": next(calls)})
    peers = {"SciPy": lambda: np.array([chain_by_scipy(3, value) for value in values])}
    batch = called(jax.vmap(functools.partial(ours, 3)), values)
    yield Row("plants", "vmap", "chain of 3 x256", batch, peers)


def rows(rng):
    yield from nonlinear_rows(rng)
    yield from controller_rows(rng)
    yield cost_row(rng, 4, 2, 100_000)
    yield cost_row(rng, 32, 8, 10_000)
    for group in disturbance_rows, linearisation_rows, around_rows, plant_rows:
        yield from group(rng)
