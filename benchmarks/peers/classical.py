"""Matrix equations and linear-quadratic design, beside Slycot, SciPy and plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import slycot

import jaxctrl as jc
from benchmarks.peers._slycot import dare, gain, in_ways, lyapunov, plant
from benchmarks.peers.harness import Row, called


def equations(rng):
    def weighted(n, m):
        return *plant(rng, n, m, radius=1.05)[:2], np.eye(n), np.eye(m)

    def adjoint(A, B, Q, R):
        F = A - B @ gain(A, B, R, P := dare(A, B, Q, R))
        return 2 * P @ F @ lyapunov(F, np.eye(len(A)))

    def forced(n, m):
        A, B, _, _ = plant(rng, n, m)
        return A, B @ B.T

    cases = [("eager", 5, 2), ("vmap", 5, 2, 200), ("jit", 20, 3), ("eager", 120, 20)]
    yield from in_ways("solve_dare", jc.solve_dare, {"Slycot": dare}, weighted, cases)
    slope = jax.grad(lambda *given: jnp.trace(jc.solve_dare(*given)))
    yield from in_ways("solve_dare", slope, {"Slycot": adjoint}, weighted, [("grad", 20, 3)])
    yield from in_ways("solve_lyapunov", jc.solve_lyapunov, {"Slycot": lyapunov}, forced, cases)


def certificates(rng):
    def closed(n, m):
        A, B, _, _ = plant(rng, n, m, radius=1.05)
        return A, B, gain(A, B, np.eye(m), dare(A, B, np.eye(n), np.eye(m)))

    def ours(A, B, K):
        proof = jc.strong_stability(A, B, K)
        return proof.kappa**2 / proof.gamma

    def searched(A, B, K):
        F, least = A - B @ K, np.linalg.norm(K, 2) ** 2

        def bound(gamma):
            values = np.linalg.eigvalsh(lyapunov(F.T / (1 - gamma), np.eye(len(F))))
            return max((values[-1] / values[0]) ** 0.5, least) / gamma

        margin = 1 - np.abs(np.linalg.eigvals(F)).max()
        options = {"xatol": 0.01 * margin}
        return scipy.optimize.minimize_scalar(bound, bounds=(0, margin), options=options).fun

    cases = [("eager", 5, 2), ("eager", 40, 8)]
    yield from in_ways("strong_stability", ours, {"Slycot": searched}, closed, cases, agree=0.2)


@jax.jit
def plain_schedule(As, B, Q, R):
    def step(P, A):
        K = jnp.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
        P = Q + A.T @ P @ (A - B @ K)
        return (P + P.T) / 2, K

    return jax.lax.scan(step, 0 * Q, As, reverse=True)[1]


def regulators(rng):
    def weighted(n, m):
        return *plant(rng, n, m, radius=1.05)[:3], np.eye(n), np.eye(m)

    def varying(n, m):
        A, B, _, Q, R = weighted(n, m)
        return A * rng.uniform(0.9, 1, (300, 1, 1)), B, Q, R

    def lqr(A, B, _, Q, R):
        return jc.lqr(jc.LinearSystem(A, B), jc.QuadraticCost(Q, R)).K

    def finite(As, B, Q, R):
        return jc.lqr(jc.LinearSystem(As, B), jc.QuadraticCost(Q, R), steps=len(As)).K

    def lqg(A, B, C, Q, R):
        found = jc.lqg(jc.LinearSystem(A, B, C), jc.QuadraticCost(Q, R), jc.GaussianNoise(Q, R))
        return found.filter_gain @ found.K

    def kalman(A, _, C, Q, R):
        return jc.steady_state_kalman(jc.LinearSystem(A, C=C), jc.GaussianNoise(Q, R)).filter_gain

    def their_lqr(A, B, _, Q, R):
        return gain(A, B, R, dare(A, B, Q, R))

    def their_kalman(A, _, C, Q, R):
        return gain(np.eye(len(A)), C.T, R, dare(A.T, C.T, Q, R)).T

    cases = [("eager", 5, 2), ("vmap", 5, 2, 200), ("eager", 60, 10)]
    yield from in_ways("lqr", lqr, {"Slycot": their_lqr}, weighted, cases)
    horizons = [("jit", 5, 2), ("jit", 30, 6)]
    yield from in_ways("lqr: T=300", finite, {"plain JAX": plain_schedule}, varying, horizons)
    peers = {"Slycot": lambda *given: their_kalman(*given) @ their_lqr(*given)}
    yield from in_ways("lqg", lqg, peers, weighted, [("jit", 20, 3), ("eager", 60, 10)])
    yield from in_ways("lqg: filter", kalman, {"Slycot": their_kalman}, weighted, cases[1:])


def games(rng):
    def problem(A, B):
        return jc.LinearSystem(A, B), jc.QuadraticCost(np.eye(len(A)), np.eye(B.shape[1]))

    def ours(A, B):
        return jc.hinf(*problem(A, B)).level / 1.01

    def least(A, B):
        return jc.least_hinf_level(*problem(A, B))

    def bisected(A, B):
        identity = np.eye(len(A))

        def achieves(level):
            G = B @ B.T - identity / level**2
            try:
                P, _, poles, *_ = slycot.sb02md(len(A), A.copy(), G, identity.copy(), "D", "I")
            except slycot.exceptions.SlycotError:
                return False
            values = np.linalg.eigvalsh(P)
            return values[0] > 0 and values[-1] < level**2 and abs(poles[: len(A)]).max() < 1 - 1e-9

        low = high = np.linalg.norm(dare(A, B, identity, np.eye(B.shape[1])), 2) ** 0.5
        while not achieves(high := 2 * high):
            low = high
        while high > (1 + 1e-7) * low:
            middle = (low + high) / 2
            low, high = (low, middle) if achieves(middle) else (middle, high)
        return high

    def draw(n, m):
        return plant(rng, n, m, radius=1.05)[:2]

    yield from in_ways("hinf", ours, {"Slycot": bisected}, draw, [("eager", 5, 2)], agree=1e-4)
    peers, cases = {"Slycot": bisected}, [("eager", 40, 8)]
    yield from in_ways("hinf: least level", least, peers, draw, cases, agree=1e-4)


def expectations(rng):
    def closed(n, m):
        A, B, _, _ = plant(rng, n, m, radius=1.05)
        Q, R = np.eye(n), np.eye(m)
        return gain(A, B, 2 * R, dare(A, B, Q, 2 * R)), A, B, Q, R

    def ours(K, A, B, Q, R, steps=None):
        loop = jc.LinearSystem(A, B), jc.LinearController(K), jc.QuadraticCost(Q, R)
        return jc.expected_cost(*loop, jc.GaussianNoise(Q), steps=steps)

    def average(K, A, B, Q, R):
        return np.sum(lyapunov(A - B @ K, Q) * (Q + K.T @ R @ K))

    def adjoint(K, A, B, Q, R):
        F = A - B @ K
        return 2 * (R @ K - B.T @ lyapunov(F.T, Q + K.T @ R @ K) @ F) @ lyapunov(F, Q)

    @jax.jit
    def total(K, A, B, Q, R):
        F, weights = A - B @ K, Q + K.T @ R @ K
        _, costs = jax.lax.scan(
            lambda X, _: (F @ X @ F.T + Q, jnp.sum(X * weights)), 0 * Q, length=500
        )
        return costs.sum()

    name, cases = "expected_cost", [("vmap", 5, 2, 200), ("eager", 60, 10)]
    yield from in_ways(name, ours, {"Slycot": average}, closed, cases)
    yield from in_ways(name, jax.grad(ours), {"Slycot": adjoint}, closed, [("grad", 20, 3)])
    peers, cases = {"plain JAX": total}, [("jit", 20, 3)]
    yield from in_ways(f"{name}: T=500", lambda *x: ours(*x, 500), peers, closed, cases)


def loops(rng):
    A, B, C, _ = plant(rng, 3, 1, radius=0.5)
    w, gains = rng.standard_normal((2000, 3)), rng.uniform(0, 0.01, (200, 3))

    def ours(gains, w):
        system, cost = jc.LinearSystem(A, B, C), jc.QuadraticCost(np.eye(3), 1)
        pid = jc.PID(*gains, limits=(-1, 1), dt=1)
        return jc.rollout(system, pid, cost, w, record=()).total_cost

    def plain(gains, w):
        def step(carry, w):
            x, integral, previous, total = carry
            error = -(C @ x)
            wanted = gains[0] * error + integral + gains[1] * error + gains[2] * (error - previous)
            u = jnp.clip(wanted, -1, 1)
            integral += jnp.where(u == wanted, gains[1] * error, 0)
            return (A @ x + B @ u + w, integral, error, total + x @ x + u @ u), None

        return jax.lax.scan(step, (jnp.zeros(3), jnp.zeros(1), jnp.zeros(1), 0.0), w)[0][3]

    calls = [called(jax.vmap(f, (0, None)), gains, w) for f in (ours, plain)]
    yield Row("PID", "vmap", "n=3 T=2000 x200", calls[0], {"plain JAX": calls[1]})


def output_feedback(rng):
    A, B, C, _ = plant(rng, 4, 2)
    system, cost = jc.LinearSystem(A, B, C), jc.QuadraticCost(np.eye(4), np.eye(2))
    lqg = jc.lqg(system, cost, jc.GaussianNoise(np.eye(4), np.eye(2)))

    def ours(system, lqg, cost, w):
        return jc.rollout(system, lqg, cost, w, record=()).total_cost

    def plain(system, lqg, cost, w):
        def step(carry, w):
            (x, mean, total), (A, B, C) = carry, (system.A, system.B, system.C)
            mean += lqg.filter_gain @ (C @ x - C @ mean)
            u = -lqg.K @ mean
            total += x @ cost.Q @ x + u @ cost.R @ u
            return (A @ x + B @ u + w, A @ mean + B @ u, total), None

        return jax.lax.scan(step, (jnp.zeros(4), jnp.zeros(4), 0.0), w)[0][2]

    w = rng.standard_normal((5000, 4))
    calls = [called(f, system, lqg, cost, w) for f in (ours, plain)]
    yield Row("lqg", "jit", "rollout n=4 T=5000", calls[0], {"plain JAX": calls[1]})


def rows(rng):
    jax.config.update("jax_enable_x64", True)
    for group in equations, certificates, regulators, games, expectations, loops, output_feedback:
        yield from group(rng)
