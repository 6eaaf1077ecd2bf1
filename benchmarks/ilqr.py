"""Time bounded iLQR against the textbook form in plain JAX, CasADi's solvers and Crocoddyl.

All run in float64 from zero actions. A peer that is not installed is left out.
"""

import importlib.util
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxctrl as jc
from benchmarks import shared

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


TASKS = {
    "unicycle": Task(unicycle, [50] * 3, [0.5] * 2, [50] * 3, 1, [-1, -1, 1]),
    "pendulum": Task(sampled(pendulum), [1, 0.1], [0.01], [100] * 2, 5, [np.pi, 0]),
    "cart-pole": Task(
        sampled(cart_pole), [1, 1, 0.1, 0.1], [0.01], [100] * 4, 10, [0, np.pi, 0, 0]
    ),
}


def jax_parts(task):
    Q, R, terminal = (np.diag(weights) for weights in task[1:4])
    cost = jc.QuadraticCost(Q, R, terminal=terminal)
    return lambda x, u, t=0: jnp.stack(task.step(x, u, jnp)), cost, len(Q), len(R)


def ours(task):
    step, cost, n, m = jax_parts(task)
    plant = jc.Saturated(jc.NonlinearSystem(step, n, m), -task.limit, task.limit)
    solve = jax.jit(lambda x0: jc.ilqr(plant, cost, x0, steps=STEPS).total_cost)
    return lambda: solve(np.float64(task.x0))


def plain_jax(task):
    """Gauss-Newton steps with a backtracking search. Actions pushed against a limit are held."""
    step, cost, n, m = jax_parts(task)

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

    @jax.jit
    def solve(x0):
        zeros = (jnp.zeros(shape) for shape in [(STEPS + 1, n), (STEPS, m), (STEPS, m, n)])
        start = 0, jnp.inf, *forward(x0, *zeros)
        return jax.lax.while_loop(lambda c: (c[0] < 1000) & (c[1] > 1e-9 * c[2]), iterate, start)[2]

    return lambda: solve(np.float64(task.x0))


def casadi_solver(task, name):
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
    own = {"structure_detection": "auto"} if name == "fatrop" else {"ipopt.sb": "yes"}
    opti.solver(name, {"expand": True, "print_time": False, f"{name}.print_level": 0, **own})
    solve = opti.to_function("solve", [], [opti.f])
    return lambda: float(solve.call([])[0])


def crocoddyl_solver(task):
    import crocoddyl

    model = crocoddyl.ActionModelUnicycle()
    model.u_lb, model.u_ub = np.full(2, -float(task.limit)), np.full(2, float(task.limit))
    problem = crocoddyl.ShootingProblem(np.float64(task.x0), [model] * STEPS, model)
    solver = crocoddyl.SolverBoxFDDP(problem)

    def solve():
        solver.solve([], [], 1000)
        return solver.cost

    return solve


def main():
    jax.config.update("jax_enable_x64", True)
    print(shared.machine())
    print("task       solver       first call s  then ms  over ours  cost")
    for name, task in TASKS.items():
        solvers, first, costs = {"jaxctrl": ours(task), "plain JAX": plain_jax(task)}, {}, {}
        if importlib.util.find_spec("casadi"):
            solvers |= {peer: casadi_solver(task, peer) for peer in ("fatrop", "ipopt")}
        if importlib.util.find_spec("crocoddyl") and task.step is unicycle:
            solvers["Crocoddyl"] = crocoddyl_solver(task)
        for solver, solve in solvers.items():
            start = time.perf_counter()
            costs[solver], first[solver] = float(solve()), time.perf_counter() - start
        times = shared.race(solvers, 10)
        for solver, seconds in times.items():
            timing = f"{first[solver]:12.1f}{1e3 * seconds:9.2f}{seconds / times['jaxctrl']:11.1f}"
            print(f"{name:11}{solver:13}{timing}  {costs[solver]:.6f}", flush=True)


if __name__ == "__main__":
    main()
