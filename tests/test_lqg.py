"""LQG, and the expected cost of linear loops."""

import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxctrl as jc
from tests.reference import (
    assert_slope,
    covariance,
    direction_at,
    lqr_gain,
    noise,
    random_plant,
    with_gradients,
)

RNG = np.random.default_rng(0)
(A, B), C = random_plant(3, 2), noise(2, 3, 1)
Sw, Sv, S0 = covariance(RNG, 3), covariance(RNG, 2), covariance(RNG, 3)


def setting(outputs=C, D=None, **cost):
    model = jc.GaussianNoise(Sw, None if outputs is None else Sv, np.ones(3), S0)
    return jc.LinearSystem(A, B, outputs, D), jc.QuadraticCost(np.eye(3), np.eye(2), **cost), model


@pytest.mark.parametrize(("current", "D"), [(True, None), (False, None), (None, np.ones((2, 2)))])
def test_steady_lqg_costs_what_the_separation_theorem_says(x64, current, D):
    system, cost, model = setting(D=D)
    P, K = scipy.linalg.solve_discrete_are(A, B, np.eye(3), np.eye(2)), lqr_gain(A, B)
    error = scipy.linalg.solve_discrete_are(A.T, C.T, Sw, Sv)
    if current:
        error -= error @ C.T @ np.linalg.solve(C @ error @ C.T + Sv, C @ error)
    expected = np.trace(P @ Sw) + np.trace(K.T @ (np.eye(2) + B.T @ P @ B) @ K @ error)
    controller = jc.lqg(system, cost, model, current=current)
    assert_allclose(jc.expected_cost(system, controller, cost, model), expected, rtol=1e-9)


@pytest.mark.parametrize("current", [True, False])
def test_finite_lqg_acts_on_the_kalman_estimate_and_no_gain_can_improve(x64, current):
    system, cost, model = setting(terminal=np.eye(3), reference=noise(8, 3))
    controller = jc.lqg(system, cost, model, steps=7, current=current)
    options = {"record": ["observations", "actions"], "probe": lambda step: step.controller_state}
    run = jc.rollout(system, controller, cost, model, steps=7, key=jax.random.key(0), **options)
    method = jc.kalman_filter if current else jc.kalman_predictor
    assert_allclose(run.probed, method(system, model, run.observations, run.actions).means[:7])

    slopes = eqx.filter_grad(lambda c: jc.expected_cost(system, c, cost, model, steps=7))(
        controller
    )
    for slope in slopes.K, slopes.regulator.offset, slopes.filter_gain:
        assert_allclose(slope, 0, atol=1e-8)


def test_lqg_cannot_use_an_output_that_follows_its_action():
    with pytest.raises(jc.InputError, match="current=False"):
        jc.lqg(*setting(D=np.ones((2, 2))), current=True)


LINEAR = {
    "lqg": lambda system, cost, model: jc.lqg(system, cost, model, steps=6),
    "pid": lambda *_: jc.PID(*(k * np.eye(2, 3) for k in (0.05, 0.02, 0.03)), dt=1),
    "policy": lambda system, *_: jc.DisturbanceActionController(
        system, lqr_gain(A, B), 0.2 * noise(4, 3).reshape(2, 2, 3), [1, 0]
    ),
}


@pytest.mark.parametrize("name", LINEAR)
def test_expected_cost_is_the_mean_of_rollouts(name):
    system, cost, _ = setting(None, terminal=np.eye(3), reference=[1, 2, 3])
    model = jc.GaussianNoise(Sw, S0, np.ones(3), S0)
    controller = LINEAR[name](system, cost, model)
    totals = jax.vmap(
        lambda key: jc.rollout(system, controller, cost, model, steps=6, key=key).total_cost
    )(jax.random.split(jax.random.key(0), 40_000))
    expected = jc.expected_cost(system, controller, cost, model, steps=6)
    assert abs(totals.mean() - expected) < 4 * totals.std() / 200


@pytest.mark.parametrize("ki", [None, 0, 0.1])
def test_the_long_run_cost_is_the_limit_of_a_steps(x64, ki):
    system, model = jc.LinearSystem(0.8, 1, 2), jc.GaussianNoise(1, 0.5)
    controller, cost = jc.PID(0.1, ki, 0.05, reference=4, dt=1), jc.QuadraticCost(1, 1, reference=2)
    totals = [jc.expected_cost(system, controller, cost, model, steps=T) for T in (300, 301)]
    assert_allclose(jc.expected_cost(system, controller, cost, model), np.diff(totals)[0])


def test_the_cost_of_a_gain_and_its_derivatives(x64):
    _, cost, model = setting(None)

    @with_gradients
    def average(A, B, K):
        return jc.expected_cost(jc.LinearSystem(A, B), jc.LinearController(K), cost, model)

    K = 0.9 * lqr_gain(A, B)
    P = scipy.linalg.solve_discrete_lyapunov((A - B @ K).T, np.eye(3) + K.T @ K)
    assert_allclose(average(A, B, K)[0], np.trace(P @ Sw))
    assert_slope(average, (A, B, K), direction_at((A, B, K)), atol=1e-5, rtol=1e-5)
    assert np.isnan(average(A, B, 0 * K)[1][2]).all()


def test_expected_cost_refuses_what_has_no_formula():
    system, cost, model = setting(None)
    with pytest.raises(jc.StabilityError, match="does not stabilise"):
        jc.expected_cost(system, jc.LinearController(np.zeros((2, 3))), cost, model)
    with pytest.raises(jc.InputError, match="PID is not linear"):
        jc.expected_cost(system, jc.PID(np.eye(2, 3), limits=(-1, 1)), cost, model)
    with pytest.raises(jc.InputError, match="needs a QuadraticCost"):
        jc.expected_cost(system, jc.LinearController(np.zeros((2, 3))), jc.L1Cost(), model)


def test_an_integral_gain_of_zero_has_no_slope_but_the_other_gains_do():
    def average(kp, ki):
        system, cost = jc.LinearSystem(0.5, 1), jc.QuadraticCost(1, 1)
        return jc.expected_cost(system, jc.PID(kp, ki, dt=1), cost, jc.GaussianNoise(1))

    slopes = jax.grad(average, (0, 1))(0.0, 0.0)
    assert_allclose(slopes, [-1 / 0.75**2, np.nan], rtol=1e-5)  # of (1 + k^2) / (1 - (0.5 - k)^2)


def test_lqg_on_a_state_seen_without_noise_is_lqr():
    system, cost, _ = setting(None)
    model = jc.GaussianNoise(B @ B.T)
    pair = jc.lqg(system, cost, model), jc.lqr(system, cost)
    assert_allclose(*(jc.expected_cost(system, c, cost, model) for c in pair), rtol=1e-5)
