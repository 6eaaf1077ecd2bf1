"""The comparators in hindsight and regret, beside NumPy's least squares and plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.signal

import jaxctrl as jc
from benchmarks import shared
from benchmarks.peers.harness import Row, called

PENALTIES = {
    "quadratic": jnp.square,
    "Huber": lambda z: jnp.where(abs(z) < 1, z**2 / 2, abs(z) - 0.5),
    "L1": jnp.abs,
}


def record(rng, *shape):
    """Coloured noise, so that there is something to learn."""
    return np.float32(scipy.signal.lfilter([0.5], [1, -0.8], rng.standard_normal(shape), axis=-2))


def gain(A, B, price=1):
    Q, R = np.eye(len(A)), price * np.eye(B.shape[1])
    P = scipy.linalg.solve_discrete_are(A, B, Q, R)
    return np.float32(np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A))


def lags(xp, series, memory):
    padded = xp.concatenate([xp.zeros((memory, *series.shape[1:]), series.dtype), series])
    return xp.stack([padded[memory - 1 - i : -1 - i] for i in range(memory)], axis=1)


def points(A, B, K, w, extra):
    """Each step's (x, u) under `u = -K x + extra`."""
    F, pushes = A - B @ K, w + extra @ B.T
    states = jax.lax.scan(lambda x, push: (F @ x + push, x), jnp.zeros_like(w[0]), pushes)[1]
    return jnp.hstack([states, extra - states @ K.T])


def policy_cost(M, A, B, K, w, penalty):
    return penalty(points(A, B, K, w, jnp.einsum("imn,tin->tm", M, lags(jnp, w, len(M))))).sum()


def gain_cost(K, A, B, w, penalty):
    return penalty(points(A, B, K, w, jnp.zeros((len(w), len(K))))).sum()


def normal_equations(A, B, w, memory):
    """One pass gives the response to each entry of M[0]. The other lags' are that, delayed."""
    (n, m), K = B.shape, gain(A, B)
    direct = np.einsum("ab,tj->tabj", np.eye(m, dtype=w.dtype), w).reshape(-1, m, m * n)
    pushes, F = np.concatenate([B @ direct, w[..., None]], axis=2), A - B @ K
    states = np.zeros_like(pushes)
    for t in range(len(w) - 1):
        states[t + 1] = F @ states[t] + pushes[t]
    run = np.concatenate([states, np.pad(direct, ((0, 0), (0, 0), (0, 1))) - K @ states], axis=1)
    design = lags(np, run[..., :-1], memory).swapaxes(1, 2).reshape(-1, memory * m * n)
    M = scipy.linalg.solve(design.T @ design, -run[..., -1].ravel() @ design, assume_a="pos")
    return M.reshape(memory, m, n)


def conjugate_gradients(A, B, K, w, memory, tolerance=1e-3):
    start = jnp.zeros((memory, *K.shape))
    slope, hessian = jax.linearize(
        jax.grad(lambda M: policy_cost(M, A, B, K, w, jnp.square)), start
    )
    return jax.scipy.sparse.linalg.cg(hessian, -slope, tol=tolerance)[0]


def descent(function, penalty, *data):
    """SciPy's L-BFGS on a compiled value and gradient."""
    evaluate = jax.jit(jax.value_and_grad(functools.partial(function, penalty=penalty)))

    def search(start):
        def both(flat):
            value, slope = evaluate(np.float32(flat).reshape(start.shape), *data)
            value, slope = float(value), np.float64(slope).ravel()
            return (value, slope) if value < 1e30 else (1e30, np.zeros_like(flat))

        options = {"jac": True, "method": "L-BFGS-B", "options": {"ftol": 1e-6}}
        found = scipy.optimize.minimize(both, start.ravel(), **options)
        return found.fun, found.x.reshape(start.shape)

    return search


def same_cost(function, *data):
    return lambda *found: np.allclose(*(function(np.float32(x), *data) for x in found), rtol=3e-3)


def problem(rng, n, m, steps, name):
    system = shared.random_plant(n, m, rng)
    cost = {"Huber": jc.HuberCost(), "L1": jc.L1Cost()}.get(name, shared.unit_cost(system))
    return system, cost, np.asarray(system.A), np.asarray(system.B), record(rng, steps, n)


def policy_rows(rng, n, m, memory, steps, name, ways):
    system, cost, A, B, w = problem(rng, n, m, steps, name)
    K, size = gain(A, B), f"{name} n={n} H={memory} T={steps}"
    agree = same_cost(policy_cost, A, B, K, w, PENALTIES[name])
    plain = functools.partial(conjugate_gradients, memory=memory)

    def ours(system, w, K=None):
        return jc.best_disturbance_action(system, cost, w, memory, K=K, offset=False).M

    if name != "quadratic":
        search = descent(policy_cost, PENALTIES[name], *jax.device_put((A, B, K, w)))
        peers = {"SciPy on plain JAX": lambda: search(np.zeros((memory, m, n)))[1]}
    else:
        solve = jax.jit(plain)
        peers = {"plain JAX": lambda: solve(A, B, gain(A, B), w)}
        if steps * (n + m) * memory * m * n < 10**7:  # a larger design is far slower, and huge
            peers["NumPy"] = lambda: normal_equations(A, B, w, memory)
    row = functools.partial(Row, "best_disturbance_action")
    yield row("eager", size, lambda: ours(system, w), peers, agree)
    if not ways:
        return
    records = record(rng, 16, steps, n)
    batch = called(jax.vmap(ours, (None, 0, None)), system, records, K)
    peer = called(jax.vmap(plain, (None, None, None, 0)), A, B, K, records)
    agree = same_cost(
        jax.vmap(policy_cost, (0, None, None, None, 0, None)), A, B, K, records, jnp.square
    )
    yield row("vmap", f"{size} x16", batch, {"plain JAX": peer}, agree)
    slope = called(jax.grad(lambda w: jnp.sum(ours(system, w, K) ** 2)), w)
    peer = called(jax.grad(lambda w: jnp.sum(plain(A, B, K, w, tolerance=1e-4) ** 2)), w)
    yield row("grad", size, slope, {"plain JAX": peer}, 5e-2)


def gain_row(rng, n, m, steps, name):
    system, cost, A, B, w = problem(rng, n, m, steps, name)
    search = descent(gain_cost, PENALTIES[name], *jax.device_put((A, B, w)))

    def peer():
        found = (search(gain(A, B, price)) for price in (1, 0.1, 10, 0.01, 100, 0.001))
        return min(found, key=lambda pair: pair[0])[1]

    return Row(
        "best_linear",
        "eager",
        f"{name} n={n} T={steps}",
        lambda: jc.best_linear(system, cost, w).K,
        {"SciPy on plain JAX": peer},
        same_cost(gain_cost, A, B, w, PENALTIES[name]),
    )


def regret_rows(rng, steps=5000):
    system, cost, A, B, w = problem(rng, 4, 2, steps, "quadratic")
    K, timid = gain(A, B), jc.LinearController(gain(A, B, 100))
    run, lqr = jc.rollout(system, timid, cost, w), jc.LinearController(K)

    def plain(paid, A, B, K, w, memory):
        extra = jnp.zeros((steps, len(K)))
        if memory:
            M = conjugate_gradients(A, B, K, w, memory)
            extra = jnp.einsum("imn,tin->tm", M, lags(jnp, w, memory))
        return jnp.cumsum(paid - jnp.sum(points(A, B, K, w, extra) ** 2, axis=1))

    for name, against, memory in ("LQR", lqr, 0), ("hindsight", jc.best_disturbance_action, 10):
        peer = called(functools.partial(plain, memory=memory), run.costs, A, B, K, w)
        ours = functools.partial(jc.regret, system, run, cost, against=against)
        yield Row("regret", "eager", f"against {name} T={steps}", ours, {"plain JAX": peer}, 1e-2)


def rows(rng):
    yield from policy_rows(rng, 2, 1, 5, 300, "quadratic", ways=False)
    yield from policy_rows(rng, 4, 2, 10, 3000, "quadratic", ways=True)
    yield from policy_rows(rng, 16, 4, 20, 10_000, "quadratic", ways=False)
    yield from policy_rows(rng, 4, 2, 10, 5000, "L1", ways=False)
    yield gain_row(rng, 2, 1, 1000, "quadratic")
    yield gain_row(rng, 8, 3, 5000, "Huber")
    yield from regret_rows(rng)
