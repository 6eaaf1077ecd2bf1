import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxctrl as jc
from benchmarks import shared
from tests.reference import integrator, lqr_gain, needs_data, norm, random_plant, total


def test_the_cost_of_lqr_is_the_riccati_solution(x64):
    (A, B), x0 = random_plant(3, 2), np.array([1.0, 2, 3])
    Q, R, S = np.diag([1.0, 2, 3]), np.eye(2), np.full((3, 2), 0.2)
    system, cost = jc.LinearSystem(A, B), jc.QuadraticCost(Q, R, S)
    paid = total(system, jc.lqr(system, cost), cost, np.zeros((300, 3)), x0=x0)
    assert_allclose(paid, x0 @ scipy.linalg.solve_discrete_are(A, B, Q, R, s=S) @ x0, rtol=1e-9)


def test_lqr_settles_at_the_cheapest_steady_state():
    system, cost = jc.LinearSystem(0.5, 1), jc.QuadraticCost(1, 2, reference=3)
    run = jc.rollout(system, jc.lqr(system, cost), cost, np.zeros(50))
    assert_allclose(run.states[-1], 2, rtol=1e-5)  # minimises (x - 3)^2 + 2 (x / 2)^2


@needs_data
@pytest.mark.parametrize(("name", "dt"), [*shared.SUITE.items(), ("building", 0.01)])
def test_lqr_on_real_plants_in_float32(name, dt):
    system = shared.plant(name, dt)
    expected = lqr_gain(np.float64(system.A), np.float64(system.B))
    assert norm(jc.lqr(system, shared.unit_cost(system)).K - expected) < 2e-3 * norm(expected)


@pytest.mark.parametrize("cost", [jc.L1Cost(), jc.QuadraticCost(np.ones((5, 2, 2)), 1)])
def test_lqr_refuses_other_costs(cost):
    with pytest.raises(jc.InputError, match="QuadraticCost that is constant in time"):
        jc.lqr(integrator()[0], cost)


def test_lqr_refuses_a_cost_with_no_minimum():
    with pytest.raises(jc.InputError, match="not positive definite"):
        jc.lqr(jc.LinearSystem(0.5, 1), jc.QuadraticCost(0.01, -1))
