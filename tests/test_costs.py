import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import jaxctrl as jc
from tests.reference import integrator, noise

X, U, T = jnp.array([3.0, -0.5]), jnp.array([2.0]), jnp.int32(1)


def run_with(cost, steps=6):
    system, unit = integrator()
    return jc.rollout(system, jc.lqr(system, unit), cost, noise(steps), x0=[1, 2])


def test_quadratic_cost_with_every_option():
    rng = np.random.default_rng(0)
    Q, R = rng.uniform(1, 2, (6, 1, 1)) * np.eye(2), rng.uniform(1, 2, (6, 1, 1))
    S, terminal, reference = np.array([[0.1], [0.2]]), np.diag([5, 7]), rng.standard_normal((7, 2))
    run = run_with(jc.QuadraticCost(Q, R, S, terminal=terminal, reference=reference))
    e, u = np.asarray(run.states) - reference, np.asarray(run.actions)
    stages = [e[t] @ Q[t] @ e[t] + u[t] @ R[t] @ u[t] + 2 * e[t] @ S @ u[t] for t in range(6)]
    assert_allclose(run.costs, stages, rtol=1e-5)
    assert_allclose(run.total_cost, sum(stages) + e[6] @ terminal @ e[6], rtol=1e-5)


def test_l1_huber_and_soft_bounds():
    assert jc.L1Cost([1, 2], 3, reference=[1, 0])(X, U, T) == 2 + 1 + 6
    assert_allclose(jc.HuberCost(delta=1.5)(X, U, T), scipy.special.huber(1.5, [3, -0.5, 2]).sum())
    bounds = jc.SoftBounds(state=([-1, 0], 1), action=(-np.inf, 1.5), weight=2)
    assert bounds(X, U, T) == 2 * (2**2 + 0.5**2 + 0.5**2)


def test_costs_add_and_scale_with_their_terminal_weights():
    quadratic = jc.QuadraticCost(np.eye(2), 1, terminal=np.eye(2))
    combined = sum([np.float64(2) * quadratic, jc.L1Cost() * 3, lambda x, u, t: t])
    expected = 2 * run_with(quadratic).total_cost + 3 * run_with(jc.L1Cost()).total_cost + 15
    assert_allclose(run_with(combined).total_cost, expected, rtol=1e-5)


def test_a_sum_of_quadratics_is_quadratic_to_lqr():
    system, unit = integrator()
    summed = jc.lqr(system, unit + 2 * jc.QuadraticCost(np.diag([1, 0]), 3))
    assert_allclose(summed.K, jc.lqr(system, jc.QuadraticCost(np.diag([3, 1]), 7)).K, rtol=1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jc.QuadraticCost(1, 1), r"Q has shape \(1, 1\), but needs shape \(2, 2\)"),
        (lambda: jc.QuadraticCost([1, 1], 1), r"Q has shape \(2,\)"),
        (lambda: jc.QuadraticCost(np.eye(2), 1, reference=np.ones((4, 2))), "covers only 4"),
        (lambda: jc.L1Cost([1, 1, 1]), r"state_weight has shape \(3,\)"),
        (lambda: jc.L1Cost(reference=1), r"reference has shape \(1,\), but needs shape \(2,\)"),
        (lambda: jc.HuberCost(-1), "state_weight must be zero or positive"),
        (lambda: jc.SoftBounds(state=(1, 0)), "low above its high"),
        (lambda: -1 * jc.L1Cost(), "factor must be zero or positive"),
        (lambda: lambda x, u, t: x**2, r"value has shape \(2,\)"),
        (lambda: np.eye(2), "cost must be a function"),
    ],
)
def test_bad_costs_are_named(build, message):
    with pytest.raises(jc.InputError, match=message):
        run_with(build())


def test_other_ways_to_write_a_cost_work_or_say_why_not():
    x, u = jnp.array([-3.0]), jnp.array([2.0])
    assert jc.SoftBounds(state=(None, 0), action=(None, 1))(x, u, 0) == 1
    system, w = jc.LinearSystem(0.5, 1), np.zeros(3)
    chasing = jc.AdversarialCost(lambda x, u, z: (x - z) ** 2, lambda z, x, u, t: z + 1, [0.0])
    assert jc.rollout(system, jc.OpenLoop(w), chasing, w).total_cost == 1 + 4 + 9
    with pytest.raises(jc.InputError, match="inside its loss"):
        jc.L1Cost() + chasing
    for function in (lambda x, u: x @ x), (lambda x, u, t: w[t]):
        with pytest.raises(jc.InputError, match=r"must take \(x, u, t\)"):
            jc.rollout(system, jc.OpenLoop(w), function, w)
