import control
import jax
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxctrl as jc
from benchmarks import shared
from tests.reference import (
    covariance,
    integrator,
    lqr_gain,
    needs_data,
    noise,
    norm,
    padded,
    random_plant,
    total,
)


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


@needs_data
@pytest.mark.parametrize("path", sorted(shared.DATA.glob("plants/*.json")), ids=lambda p: p.stem)
def test_lqr_agrees_with_python_control_on_every_plant(x64, path):
    system = shared.plant(path.stem, 0.1 if "discrete" not in path.stem else None)
    A, B = np.array(system.A), np.array(system.B)
    n, m = B.shape
    expected = control.dlqr(A, B, np.eye(n), np.eye(m), method="scipy")[0]
    # Each size compiles anew. States and inputs that are coupled to nothing get no gain.
    N, M = next((x for x in [(7, 3), (9, 4), (55, 3)] if n <= x[0] and m <= x[1]), (n, m))
    system = jc.LinearSystem(padded(A, N, N), padded(B, N, M))
    found = np.asarray(jc.lqr(system, shared.unit_cost(system)).K)
    assert norm(found - padded(expected, M, N)) < 1e-6 * norm(expected)


def test_finite_lqr_is_the_least_of_all_action_sequences(x64):
    rng, (T, n, m) = np.random.default_rng(0), (6, 3, 2)
    system = jc.LinearSystem(rng.standard_normal((T, n, n)), rng.standard_normal((T, n, m)))
    W, x0, w = covariance(rng, n + m, lead=(T,)), np.ones(n), np.zeros((T, n))
    weights = W[:, :n, :n], W[:, n:, n:], W[:, :n, n:]
    cost = jc.QuadraticCost(*weights, terminal=covariance(rng, n), reference=noise(T + 1, n))

    def paid(actions):
        return jc.rollout(system, jc.OpenLoop(actions.reshape(T, m)), cost, w, x0=x0).total_cost

    zero = np.zeros(T * m)
    hessian, gradient = jax.jit(jax.jacfwd(lambda u: (jax.grad(paid)(u),) * 2, has_aux=True))(zero)
    best = -np.linalg.solve(hessian, gradient)
    run = jc.rollout(system, jc.lqr(system, cost, steps=T), cost, w, x0=x0)
    assert_allclose(run.actions.ravel(), best, atol=1e-9)


def test_a_long_horizon_starts_with_the_steady_gain_and_ends_on_time():
    system, cost = integrator()
    finite = jc.lqr(system, cost, steps=50)
    assert_allclose(finite.K[0], jc.lqr(system, cost).K, rtol=1e-5)
    with pytest.raises(jc.InputError, match="controller covers only 50"):
        jc.rollout(system, finite, cost, np.zeros((51, 2)))


@pytest.mark.parametrize(
    ("system", "cost", "steps", "message"),
    [
        ((1, 1), jc.L1Cost(), None, "needs a QuadraticCost"),
        ((1, 1), jc.QuadraticCost(np.ones((5, 1, 1)), 1), None, "cost varies in time.*pass steps"),
        ((np.ones((5, 1, 1)), 1), jc.QuadraticCost(1, 1), 6, "system covers only 5"),
        ((1, 1), jc.QuadraticCost(1, 0), 3, "not positive definite"),
        ((0.5,), jc.QuadraticCost(1, 1), None, "no inputs"),
    ],
)
def test_lqr_says_what_it_cannot_take(system, cost, steps, message):
    with pytest.raises(jc.InputError, match=message):
        jc.lqr(jc.LinearSystem(*system), cost, steps=steps)


def test_lqr_refuses_a_cost_with_no_minimum():
    with pytest.raises(jc.InputError, match="not positive definite"):
        jc.lqr(jc.LinearSystem(0.5, 1), jc.QuadraticCost(0.01, -1))
