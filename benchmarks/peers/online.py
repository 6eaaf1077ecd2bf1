"""Rollouts and online control, beside the plain JAX form of GPC, SciPy and NumPy.

Every online controller meets the same peer, plain gradient steps on the same plant and memory,
whatever more it does itself.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.signal

import jaxctrl as jc
from benchmarks import shared
from benchmarks.peers.harness import Row, called

SIZES = [(2, 1), (4, 2), (8, 2), (16, 4), (32, 8), (64, 16)]
STEP_SIZE = 1e-5
SGD = {"optimizer": optax.sgd(STEP_SIZE)}
TRANSFORMS = {"jit": lambda total: total, "vmap": jax.vmap, "grad": jax.grad}


def beside_plain(feature, build, way, n, m, H, batch, rng, agree=None):
    """`build(system, cost, memory=H)` returns a controller, or a plant, a controller and a cost."""
    system, plain_gpc = shared.random_plant(n, m, rng), shared.plain_gpc()
    cost = shared.unit_cost(system)
    # Enough steps to outweigh a call's overhead, and for the default optimiser to settle.
    work = batch * (3000 + 2 * H * n * (H * m + n)) * (8 if way == "grad" else 1)
    steps = int(np.clip(1e8 / work, 1000 if agree is None else 16, 10_000))
    w = np.float32(0.1 * rng.standard_normal((batch, steps, n) if way == "vmap" else (steps, n)))

    def prepare():
        built, K = build(system, cost, memory=H), jc.lqr(system, cost).K
        parts = built if isinstance(built, tuple) else (system, built, cost)

        def plain(w):
            return plain_gpc(system.A, system.B, K, cost, w, STEP_SIZE, H).sum()

        if way == "eager":
            return lambda: shared.total(*parts, w), functools.partial(jax.jit(plain), w)
        totals = functools.partial(shared.total, *parts), plain
        return tuple(called(TRANSFORMS[way](total), w) for total in totals)

    calls = functools.cache(prepare)  # a row that is passed over designs nothing
    size = f"n={n} m={m} H={H} {batch}x{steps}"
    return Row(feature, way, size, lambda: calls()[0](), {"plain JAX": lambda: calls()[1]()}, agree)


def gpc_rows(rng):
    sgd = functools.partial(jc.GPC, **SGD)
    for (n, m), H, batch in itertools.product(SIZES, (8, 16, 32), (1, 32, 1024)):
        way = "jit" if batch == 1 else "vmap"
        yield beside_plain("GPC, sgd", sgd, way, n, m, H, batch, rng, agree=0.05)
    for way, size in itertools.product(("eager", "grad"), [(3, 1, 12), (6, 3, 10), (24, 6, 16)]):
        yield beside_plain("GPC, sgd", sgd, way, *size, 1, rng, agree=0.2)
    small = [(2, 1, 8), (4, 2, 10), (3, 1, 30), (8, 2, 12)]
    for size, (way, batch) in itertools.product(small, [("jit", 1), ("vmap", 32)]):
        yield beside_plain("GPC, nH <= 100", jc.GPC, way, *size, batch, rng)
    for way in "eager", "grad":
        yield beside_plain("GPC, nH <= 100", jc.GPC, way, 5, 2, 10, 1, rng)
    for size in (16, 4, 16), (48, 4, 10):
        yield beside_plain("GPC, nH > 100", jc.GPC, "jit", *size, 1, rng)


def from_outputs(system, cost, memory):
    m = system.action_dim
    plant = jc.LinearSystem(system.A, system.B, system.B.T)
    seen = jc.OutputCost(jc.QuadraticCost(np.eye(m), np.eye(m)))
    return plant, jc.GRC(plant, seen, memory=memory, **SGD), seen


def unknown(system, cost, memory):
    K = jc.lqr(system, cost).K
    return jc.AdaptiveGPC(K, cost, jax.random.key(0), explore=200, memory=memory, **SGD)


def with_features(system, cost, memory):
    features = jc.Forecast(np.sin(np.arange(10_000)), 4), jc.Spectral(50, 4)
    return jc.GPC(system, cost, memory=memory, features=features, **SGD)


def variant_rows(rng):
    variants = {
        "GRC, sgd": from_outputs,
        "AdaptiveGPC, sgd": unknown,
        "further features, sgd": with_features,
        "paper_gpc": functools.partial(jc.paper_gpc, steps=10_000, step_size=STEP_SIZE),
    }
    cases = [("jit", 4, 2, 12, 1), ("vmap", 4, 2, 12, 32), ("jit", 20, 4, 16, 1)]
    for (feature, build), case in itertools.product(variants.items(), cases):
        yield beside_plain(feature, build, *case, rng)


def linear_rows(rng):
    for n, m, batch, steps in (
        (3, 1, 1, 20_000),
        (40, 8, 1, 2000),
        (3, 1, 2000, 200),
        (40, 8, 200, 200),
    ):
        system = shared.random_plant(n, m, rng)
        cost, w = shared.unit_cost(system), np.float32(rng.standard_normal((batch, steps, n)))
        lqr = jc.lqr(system, cost)
        K, F = np.asarray(lqr.K), np.asarray(system.A - system.B @ lqr.K)
        total, size = functools.partial(shared.total, system, lqr, cost), f"n={n} {batch}x{steps}"

        def with_numpy(w=w, K=K, F=F):
            x = np.zeros((w.shape[1], *w[:, 0].shape), w.dtype)
            for t in range(1, len(x)):
                x[t] = x[t - 1] @ F.T + w[:, t - 1]
            return np.einsum("tbi,tbi->b", x, x @ (np.eye(len(F), dtype=F.dtype) + K.T @ K))

        def with_scipy(w=w[0], K=K, F=F):
            identity = np.eye(len(F))
            C = np.vstack([identity, K])
            return (scipy.signal.dlsim((F, identity, C, 0 * C, 1), w)[1] ** 2).sum()

        if batch > 1:
            yield Row("rollout", "vmap", size, called(jax.vmap(total), w), {"NumPy": with_numpy})
        else:
            peers = {"NumPy": with_numpy, "SciPy": with_scipy}
            yield Row("rollout", "eager", size, functools.partial(total, w[0]), peers)


def descent_rows(rng):
    for size, steps in (3, 5000), (3000, 500):
        targets = np.float32(rng.standard_normal((steps, size)))
        loss = jax.tree_util.Partial(distance, jnp.asarray(targets))

        def ours(loss=loss, start=0 * targets[0], steps=steps):
            return jc.ogd_with_memory(loss, start, steps=steps, memory=3, step_size=0.01).points

        def with_numpy(targets=targets):
            x = np.zeros_like(targets)
            for t in range(1, len(x)):
                x[t] = x[t - 1] - 0.02 * (x[t - 1] - targets[t - 1])
                np.sum((x[max(t - 3, 0) : t + 1].mean(axis=0) - targets[t]) ** 2)  # the loss
            return x

        yield Row("ogd_with_memory", "eager", f"{size}x{steps}", ours, {"NumPy": with_numpy})


def distance(targets, window, t):
    return jnp.sum((window.mean(axis=0) - targets[t]) ** 2)


def numpy_gpc(A, B, K, H):
    """The plain form's step for unit weights, with its gradient worked out by hand."""
    (n, m), F = B.shape, A - B @ K
    powers = np.hstack([np.linalg.matrix_power(F, j) for j in range(H, -1, -1)])
    M, past = np.zeros((H * n, m)), np.zeros((2 * H + 1, n))
    windows = np.lib.stride_tricks.sliding_window_view(past.ravel(), H * n)[::n]
    x, u = np.zeros(n), np.zeros(m)

    def step(observation):
        learned = (stacked := windows.copy()) @ M
        y = powers @ (learned[:-1] @ B.T + past[H:]).ravel()
        by_action = 2 * (learned[-1] - K @ y)
        by_state = ((2 * y - by_action @ K) @ powers).reshape(-1, n) @ B
        M[:] -= STEP_SIZE * stacked.T @ np.vstack([by_state, by_action])
        past[:-1], past[-1] = past[1:], observation - A @ x - B @ u
        x[:], u[:] = observation, windows[-1] @ M - K @ observation
        return u.copy()

    return step


def driver_rows(rng):
    for n, m, H in (4, 2, 10), (48, 8, 24):
        system, x = shared.random_plant(n, m, rng), 0.1 * rng.standard_normal(n)
        gpc = jc.GPC(system, shared.unit_cost(system), memory=H, **SGD)
        ours = jc.Driver(gpc, 0 * x).step
        peer = numpy_gpc(*(np.float64(matrix) for matrix in (system.A, system.B, gpc.K)), H)
        ours, peer = functools.partial(ours, x), functools.partial(peer, x)
        yield Row("Driver", "step", f"n={n} m={m} H={H}", ours, {"NumPy": peer})


def rows(rng):
    for some in gpc_rows, variant_rows, linear_rows, descent_rows, driver_rows:
        yield from some(rng)
