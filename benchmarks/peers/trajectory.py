"""Bounded iLQR and MPC, beside the textbook form in plain JAX, CasADi's Fatrop and Crocoddyl.

All run in float64 from zero actions. A peer that is not installed is left out.
"""

import functools
import importlib.util
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxctrl as jc
from benchmarks.peers.harness import Row, called

STEPS = 100


class Task(NamedTuple):
    step: Any  # (x, u, library) -> the next state's entries
    Q: list
    R: list
    terminal: list
    limit: float
    x0: list


def sampled(ode, h=0.05):
    def step(x, u, lib):
        def slope(k, share):
            return ode([x[i] + share * h * k[i] for i in range(len(k))], u, lib)

        first = ode(x, u, lib)
        second = slope(first, 0.5)
        third = slope(second, 0.5)
        stages = zip(first, second, third, slope(third, 1), strict=True)
        return [x[i] + h / 6 * (a + 2 * (b + c) + d) for i, (a, b, c, d) in enumerate(stages)]

    return step


def pendulum(x, u, lib):
    return [x[1], 9.81 * lib.sin(x[0]) + u[0]]


def cart_pole(x, u, lib):
    sin, cos = lib.sin(x[1]), lib.cos(x[1])
    push = (u[0] + 0.1 * sin * (0.5 * x[3] ** 2 - 9.81 * cos)) / (1 + 0.1 * sin**2)
    return [x[2], x[3], push, 2 * (9.81 * sin - push * cos)]


def unicycle(x, u, lib):
    """Crocoddyl's own example, which it has in C++."""
    return [x[0] + 0.1 * lib.cos(x[2]) * u[0], x[1] + 0.1 * lib.sin(x[2]) * u[0], x[2] + 0.1 * u[1]]


def chain(x, u, lib, masses=6):
    """Pendulums joined by springs. Every other one has a motor."""
    angles = [0, *(x[i] for i in range(masses)), 0]
    pulls = [angles[i] - 2 * x[i] + angles[i + 2] - lib.sin(x[i]) for i in range(masses)]
    spins = [x[masses + i] + 0.1 * (pulls[i] + (i % 2) * u[i // 2]) for i in range(masses)]
    return [x[i] + 0.1 * spin for i, spin in enumerate(spins)] + spins


def tasks(rng):
    """Hanging still is a saddle, so the swing-ups start a little to one side."""
    hanging, swung = np.pi - rng.uniform(0.02, 0.1), rng.uniform(-1, 1, 12)
    cart = [1, 1, 0.1, 0.1], [0.01], [100] * 4, 10, [0, hanging, 0, 0]
    return {
        "unicycle": Task(unicycle, [50] * 3, [0.5] * 2, [50] * 3, 1, [-1, -1, 1]),
        "pendulum": Task(sampled(pendulum), [1, 0.1], [0.01], [100] * 2, 5, [hanging, 0]),
        "cart-pole": Task(sampled(cart_pole), *cart),
        "chain n=12": Task(chain, [1] * 12, [0.1] * 3, [10] * 12, 1, swung.tolist()),
    }


def jax_parts(task):
    Q, R, terminal = (np.diag(weights) for weights in task[1:4])

    def step(x, u, t=0):
        return jnp.stack(task.step(x, u, jnp))

    plant = jc.Saturated(jc.NonlinearSystem(step, len(Q), len(R)), -task.limit, task.limit)
    return step, plant, jc.QuadraticCost(Q, R, terminal=terminal)


def plain_ilqr(task, x0, U):
    """Gauss-Newton steps with a backtracking search. Actions pushed against a limit are held."""
    (step, _, cost), n, m = jax_parts(task), len(x0), U.shape[1]

    def forward(x0, X, U, K):
        def body(x, row):
            u = jnp.clip(row[1] - row[2] @ (x - row[0]), -task.limit, task.limit)
            return step(x, u), (x, u)

        last, (X, U) = jax.lax.scan(body, x0, (X[:-1], U, K))
        total = jax.vmap(cost, (0, 0, None))(X, U, 0).sum() + cost.at_end(last, 0)
        return total, jnp.vstack([X, last]), U

    def expand(x, u):
        z, stage = jnp.append(x, u), lambda z: cost(z[:n], z[n:], 0)
        return (
            jax.jacfwd(lambda z: step(z[:n], z[n:]))(z),
            jax.hessian(stage)(z),
            jax.grad(stage)(z),
        )

    def back(to_go, row):
        (P, p), (F, H, g), u = to_go, *row
        H, g = H + F.T @ P @ F, g + F.T @ p
        free = ~((jnp.abs(u) >= task.limit) & (g[n:] * u < 0))
        curvature = jnp.where(jnp.outer(free, free), H[n:, n:], jnp.eye(m))
        law = jnp.linalg.solve(curvature, free[:, None] * jnp.column_stack([H[n:, :n], g[n:]]))
        K, k = law[:, :n], law[:, n]
        P = H[:n, :n] - H[:n, n:] @ K
        return ((P + P.T) / 2, g[:n] - H[:n, n:] @ k), (K, k)

    def iterate(carry):
        count, _, total, X, U = carry
        end = jax.hessian(cost.at_end)(X[-1], 0), jax.grad(cost.at_end)(X[-1], 0)
        K, k = jax.lax.scan(back, end, (jax.vmap(expand)(X[:-1], U), U), reverse=True)[1]
        _, *new = jax.lax.while_loop(
            lambda trial: ~(trial[1] < total) & (trial[0] > 1e-5),
            lambda trial: (trial[0] / 2, *forward(X[0], X, U - trial[0] * k, K)),
            (1.0, total, X, U),
        )
        return count + 1, total - new[0], *new

    first = forward(x0, jnp.zeros((len(U) + 1, n)), U, jnp.zeros((len(U), m, n)))
    start = 0, jnp.inf, *first
    return jax.lax.while_loop(lambda c: (c[0] < 1000) & (c[1] > 1e-9 * c[2]), iterate, start)[2:]


def fatrop(task):
    import casadi

    opti, total = casadi.Opti(), 0
    x = opti.variable(len(task.Q))
    opti.set_initial(x, task.x0)
    for t in range(STEPS):
        u, after = opti.variable(len(task.R)), opti.variable(len(task.Q))
        opti.subject_to(after == casadi.vertcat(*task.step(x, u, casadi)))
        if t == 0:
            opti.subject_to(x == task.x0)
        opti.subject_to(opti.bounded(-task.limit, u, task.limit))
        opti.set_initial(after, task.x0)
        total, x = total + casadi.dot(task.Q, x**2) + casadi.dot(task.R, u**2), after
    opti.minimize(total + casadi.dot(task.terminal, x**2))
    quiet = {"print_time": False, "fatrop.print_level": 0}
    opti.solver("fatrop", {"expand": True, "structure_detection": "auto", **quiet})
    solve = opti.to_function("solve", [], [opti.f])
    return lambda: float(solve.call([])[0])


def box_fddp(task):
    import crocoddyl

    model = crocoddyl.ActionModelUnicycle()
    model.u_lb, model.u_ub = np.full(2, -float(task.limit)), np.full(2, float(task.limit))
    problem = crocoddyl.ShootingProblem(np.float64(task.x0), [model] * STEPS, model)
    solver = crocoddyl.SolverBoxFDDP(problem)

    def solve():
        solver.solve([], [], 1000)
        return solver.cost

    return solve


def on_first_call(build, task):
    solver = functools.cache(lambda: build(task))
    return lambda: solver()()


def plan_rows(rng, name, task):
    (step, plant, cost), x0 = jax_parts(task), np.float64(task.x0)
    idle = np.zeros((STEPS, len(task.R)))

    def ours(x0):
        return jc.ilqr(plant, cost, x0, steps=STEPS).total_cost

    def plain(x0):
        return plain_ilqr(task, x0, idle)[0]

    def envelope(x0):
        """The slope of the cost of the best actions, held fixed."""
        U = plain_ilqr(task, x0, idle)[2]

        def total(x0):
            last, costs = jax.lax.scan(lambda x, u: (step(x, u), cost(x, u, 0)), x0, U)
            return costs.sum() + cost.at_end(last, 0)

        return jax.grad(total)(x0)

    peers = {"plain JAX": called(plain, x0)}
    if importlib.util.find_spec("casadi"):
        peers["Fatrop"] = on_first_call(fatrop, task)
    if importlib.util.find_spec("crocoddyl") and task.step is unicycle:
        peers["Crocoddyl"] = on_first_call(box_fddp, task)
    yield Row("ilqr", "eager", name, lambda: ours(x0), peers)
    if task.step is unicycle:
        starts = x0 + 0.05 * rng.standard_normal((16, len(x0)))
        peers = {"plain JAX": called(jax.vmap(plain), starts)}
        yield Row("ilqr", "vmap", f"{name} x16", called(jax.vmap(ours), starts), peers, 1e-2)
    if task.step is chain:
        peers = {"plain JAX": called(envelope, x0)}
        yield Row("ilqr", "grad", name, called(jax.grad(ours), x0), peers, 1e-2)


def mpc_rows(rng, task, lookahead=20):
    """Balancing against gusts that reach the limits. Both start each plan from their last."""
    (step, plant, cost), x0 = jax_parts(task), np.array([0.4, 0])
    w, idle = [0, 0.1] * rng.standard_normal((STEPS, 2)), np.zeros((lookahead, 1))
    mpc, size = jc.MPC(plant, cost, lookahead=lookahead), f"pendulum H={lookahead} T={STEPS}"

    @jax.jit
    def replan(x, U):
        U = plain_ilqr(task, x, U)[2]
        return U[0], jnp.vstack([U[1:], U[-1:]])

    def plain(x0, w):
        def body(carry, push):
            u, U = replan(*carry)
            return (step(carry[0], u) + push, U), u

        return jax.lax.scan(body, (x0, idle), w)[1]

    def drive(act):
        x = x0
        for push in w:
            x = np.array(task.step(x, act(x), np)) + push
        return x

    def driven():
        driver = jc.Driver(mpc, x0)
        return drive(lambda x: driver.action if x is x0 else driver.step(x))

    def by_hand():
        U = idle

        def act(x):
            nonlocal U
            u, U = replan(x, U)
            return np.asarray(u)

        return drive(act)

    def run():
        return jc.rollout(plant, mpc, cost, w, x0=x0).actions

    yield Row("MPC", "eager", size, run, {"plain JAX": called(plain, x0, w)}, 1e-2)
    yield Row("MPC", "step", size, driven, {"plain JAX": by_hand}, 1e-2)


def rows(rng):
    jax.config.update("jax_enable_x64", True)
    for name, task in (named := tasks(rng)).items():
        yield from plan_rows(rng, name, task)
    yield from mpc_rows(rng, named["pendulum"])
