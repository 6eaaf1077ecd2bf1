"""Controllers that learn, doubt their model or act to see, beside cvxpy, NumPy and plain JAX."""

from functools import partial

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import jaxctrl as jc
from benchmarks import shared
from benchmarks.peers.harness import Row, called


def cvxpy_robust(A, B, radius):
    """The same program for unit weights, as one would write it, without a check of the result."""
    n, m = B.shape
    X, Z, share = cp.Variable((n, n), symmetric=True), cp.Variable((m, n)), cp.Variable()
    moments, response = cp.Variable((n + m, n + m), symmetric=True), cp.vstack([X, Z])
    moved, leak, zero = A @ X + B @ Z, radius * response, np.zeros((n, n + m))
    shares = 0.999**2 * cp.diag(cp.hstack([share * np.ones(n), (1 - share) * np.ones(m)]))
    proof = cp.bmat([[X - np.eye(n), moved, zero], [moved.T, X, leak.T], [zero.T, leak, shares]])
    constraints = [cp.bmat([[X, response.T], [response, moments]]) >> 0, proof >> 0]
    cp.Problem(cp.Minimize(cp.trace(moments)), constraints).solve(solver=cp.CLARABEL)
    return -Z.value @ np.linalg.inv(X.value)


def robust_rows(rng, n, m, radius=0.01):
    system = shared.random_plant(n, m, rng)
    cost, (A, B) = shared.unit_cost(system), map(np.float64, (system.A, system.B))
    ours, peer = (
        lambda: jc.robust_lqr(system, cost, (radius, radius)).K,
        partial(cvxpy_robust, A, B),
    )
    yield Row("robust_lqr", "eager", f"n={n} m={m}", ours, {"cvxpy": partial(peer, radius)}, 1e-2)


def numpy_adaptive(rng, A, B, w):
    """Certainty equivalence for all runs at once, redesigned as the record grows by a quarter."""
    (runs, steps, n), m = w.shape, B.shape[1]
    x, u = np.zeros((steps + 1, runs, n, 1)), rng.standard_normal((steps, runs, m, 1))
    K, t, due, Q, R = np.zeros((runs, m, n)), 0, 10 * (n + m), np.eye(n), np.eye(m)
    while True:
        u[t:due] *= max(t, 1) ** -0.25
        for k in range(t, min(due, steps)):
            u[k] -= K @ x[k]
            x[k + 1] = A @ x[k] + B @ u[k] + w[:, k, :, None]
        if (t := due) >= steps:
            return np.sum(x[:-1] ** 2, axis=(0, 2, 3)) + np.sum(u**2, axis=(0, 2, 3))
        z, due = np.concatenate([x[:t], u[:t]], 2)[..., 0].transpose(1, 2, 0), t + t // 4
        for run, fit in enumerate(
            np.linalg.solve(z @ z.mT, z @ x[1 : t + 1, ..., 0].swapaxes(0, 1))
        ):
            F, G = fit[:n].T, fit[n:].T
            P = scipy.linalg.solve_discrete_are(F, G, Q, R)
            K[run] = np.linalg.solve(R + G.T @ P @ G, G.T @ P @ F)


def adaptive_rows(rng, runs, steps, n, m):
    system = shared.random_plant(n, m, rng)
    cost, w = shared.unit_cost(system), rng.standard_normal((runs, steps, n), np.float32)
    adaptive = jc.AdaptiveLQR(np.zeros((m, n)), cost, jax.random.key(0))
    total, size = partial(shared.total, system, adaptive, cost), f"T={steps} n={n} m={m}"
    peers = {
        "NumPy": partial(numpy_adaptive, *rng.spawn(1), *map(np.float64, (system.A, system.B)), w)
    }

    def agree(ours, theirs):
        return np.median(ours) < 1.1 * np.median(theirs)

    if runs == 1:
        yield Row("AdaptiveLQR", "eager", size, partial(total, w[0]), peers, agree)
    else:
        ours = called(jax.vmap(total), w)
        yield Row("AdaptiveLQR", "vmap", f"{runs} x {size}", ours, peers, agree)


def bilinear_problem(rng, n, m, p):
    """A plant with unit weights, unit noises and a unit prior."""
    linear, sensors = shared.random_plant(n, m, rng), rng.standard_normal((1 + m, p, n))
    system = jc.BilinearSystem(linear.A, linear.B, 0.3 * sensors[0], sensors[1:])
    noise = jc.GaussianNoise(np.eye(n), np.eye(p), np.ones(n), np.eye(n))
    return system, jc.QuadraticCost(np.eye(n), np.eye(m), terminal=np.eye(n)), noise


def plain_gains(system, steps):
    """LQR's gains and curvatures for unit weights."""
    A, B = system.A, system.B

    def back(P, _):
        W = jnp.eye(B.shape[1]) + B.T @ P @ B
        K = jnp.linalg.solve(W, B.T @ P @ A)
        return jnp.eye(len(A)) + A.T @ P @ (A - B @ K), (K, W)

    return jax.lax.scan(back, jnp.eye(len(A)), length=steps, reverse=True)[1]


def plain_filter(system, S, u):
    """The sensor, the Kalman gain and the next covariance."""
    C = system.C0 + jnp.tensordot(u, system.Cu, 1)
    L = jnp.linalg.solve(C @ S @ C.T + jnp.eye(len(C)), C @ S).T
    return C, L, system.A @ (S - L @ C @ S) @ system.A.T + jnp.eye(len(S))


def plain_departure(system, gains, mean, S, t, lookahead=15):
    """The best of four starts after ten gradient steps: the planner's budget."""
    index = t + jnp.arange(lookahead)
    K, W = (x.at[index].get(mode="fill", fill_value=0) for x in gains)

    def step(carry, row):
        (mean, S), (d, K, W) = carry, row
        u, paid = d - K @ mean, d @ W @ d + jnp.sum(K.T @ W @ K * S)
        return (system.A @ mean + system.B @ u, plain_filter(system, S, u)[2]), paid

    def objective(plan):
        return jax.lax.scan(step, (mean, S), (plan, K, W))[1].sum()

    def descend(plan):
        rate = 0.2 / jnp.trace(W[0])
        plan = jax.lax.fori_loop(0, 10, lambda _, x: x - rate * jax.grad(objective)(x), plan)
        return plan[0], objective(plan)

    starts = jnp.array([0, 0.1, 0.5, -0.5])[:, None, None] * jnp.ones(K.shape[:2])
    firsts, values = jax.vmap(descend)(starts)
    return firsts[jnp.nanargmin(values)]


def plain_run(system, gains, w, v, plans):
    def step(carry, row):
        (x, mean, S), (t, w, v) = carry, row
        u = -gains[0][t] @ mean + (plain_departure(system, gains, mean, S, t) if plans else 0)
        C, L, next_S = plain_filter(system, S, u)
        mean = system.A @ (mean + L @ (C @ (x - mean) + v)) + system.B @ u
        return (system.A @ x + system.B @ u + w, mean, next_S), x @ x + u @ u

    start = jnp.zeros_like(w[0]), jnp.ones_like(w[0]), jnp.eye(w.shape[1])
    (x, _, _), costs = jax.lax.scan(step, start, (jnp.arange(len(w)), w, v))
    return costs.sum() + x @ x


def belief_rows(rng, kind, way, steps, n, m, p, runs=1):
    system, cost, noise = bilinear_problem(rng, n, m, p)
    w, v = (rng.standard_normal((runs, steps, k), np.float32) for k in (n, p))
    plans = kind is jc.BeliefPlanner

    def ours(system, w, v):
        controller = kind(system, cost, noise, steps=steps)
        return shared.total(system, controller, cost, jc.disturbances.Recorded(w, v))

    def plain(system, w, v):
        return plain_run(system, plain_gains(system, steps), w, v, plans)

    ways = {
        "eager": lambda f: partial(jax.jit(f) if f is plain else f, system, w[0], v[0]),
        "jit": lambda f: called(f, system, w[0], v[0]),
        "grad": lambda f: called(jax.grad(f), system, w[0], v[0]),
        "vmap": lambda f: called(jax.vmap(f, (None, 0, 0)), system, w, v),
    }
    size = f"{f'{runs} x ' if runs > 1 else ''}T={steps} n={n} m={m} p={p}"
    peers = {"plain JAX": ways[way](plain)}
    # A long run of this loop is chaotic: rounding alone can move its cost by a tenth.
    agree = 0.3 if plans or steps > 100 else 2e-2
    yield Row(kind.__name__, way, size, ways[way](ours), peers, agree)


def numpy_two_step(system, actions):
    """The expected cost of each first action, for `bilinear_problem`'s weights and noises."""
    A, B, C0, Cu = system
    (n, m), identity = B.shape, np.eye(len(A), dtype=A.dtype)
    penalty = A.T @ B @ np.linalg.solve(np.eye(m) + B.T @ B, B.T @ A).astype(A.dtype)
    P, x = identity + A.T @ A - penalty, A.sum(axis=1) + actions @ B.T
    constant = 3 * n + np.sum(P * (A @ A.T + identity)) + np.trace(penalty)
    C = C0 + np.tensordot(actions, Cu, 1)
    S = identity - C.mT @ np.linalg.solve(C @ C.mT + np.eye(len(C0), dtype=A.dtype), C)
    unseen = np.sum(A.T @ penalty @ A * S, axis=(1, 2))
    return constant + np.sum(actions**2, axis=1) + np.sum(x @ P * x, axis=1) + unseen


def numpy_optimum(a, c):
    """The best root of the quintic, for scalar plants `(a, 1, 0.1, c)` with unit weights."""
    penalty = a**2 / 2
    W = 2 + penalty
    usual = -a * (1 + penalty) / W
    centre, strength = 0.1 + c * usual, a**2 * penalty * c**2 / W
    companion = np.tile(np.eye(5, k=-1), (len(a), 1, 1))
    companion[:, 0] = np.stack([centre, -2 + 0 * a, 2 * centre, strength - 1, centre], axis=1)
    z = np.linalg.eigvals(companion).real
    costs = (z - centre[:, None]) ** 2 + strength[:, None] / (1 + z**2)
    return (z[np.arange(len(z)), costs.argmin(axis=1)] - 0.1) / c


def two_step_rows(rng, count=10_000):
    problem, actions = bilinear_problem(rng, 4, 2, 2), rng.standard_normal((count, 2), np.float32)
    matrices = [np.asarray(getattr(problem[0], name)) for name in ("A", "B", "C0", "Cu")]
    ours = called(jax.vmap(lambda u: jc.two_step_cost(*problem, u).total), actions)
    peers = {"NumPy": partial(numpy_two_step, matrices, actions)}
    yield Row("two steps", "vmap", f"cost {count} x n=4", ours, peers)
    ours, peers = (
        lambda: jc.two_step_cost(*problem, actions[0]).total,
        {"NumPy": partial(numpy_two_step, matrices, actions[:1])},
    )
    yield Row("two steps", "eager", "cost n=4", ours, peers)

    cost, noise = jc.QuadraticCost(1, 1, terminal=1), jc.GaussianNoise(1, 1, 1, 1)

    def optimum(a, c):
        return jc.two_step_solution(jc.BilinearSystem(a, 1, 0.1, c), cost, noise).optimal

    a, c = rng.uniform(1, 2, (2, count)).astype(np.float32)
    ours, peers = called(jax.vmap(optimum), a, c), {"NumPy": partial(numpy_optimum, a, c)}
    yield Row("two steps", "vmap", f"solution {count}", ours, peers)


def rows(rng):
    for size in (3, 2), (8, 3):
        yield from robust_rows(rng, *size)
    for size in (1, 5000, 4, 2), (1, 2000, 16, 4), (100, 1000, 4, 2):
        yield from adaptive_rows(rng, *size)
    yield from belief_rows(rng, jc.SeparationController, "eager", 1000, 2, 1, 1)
    yield from belief_rows(rng, jc.SeparationController, "jit", 300, 16, 4, 4)
    yield from belief_rows(rng, jc.SeparationController, "grad", 40, 4, 2, 2)
    yield from belief_rows(rng, jc.SeparationController, "vmap", 50, 4, 2, 2, runs=500)
    yield from belief_rows(rng, jc.BeliefPlanner, "jit", 30, 6, 2, 2)
    yield from belief_rows(rng, jc.BeliefPlanner, "vmap", 20, 2, 1, 1, runs=50)
    yield from two_step_rows(rng)
