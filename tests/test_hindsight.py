import jax
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxctrl as jc
from tests.reference import (
    directional_difference,
    integrator,
    lqr_gain,
    noise,
    policy_response,
    random_plant,
    simulate,
    spectral_radius,
    total,
    wave,
)
from tests.reuse import STEPS, function_cost, play

A, B = random_plant(3, 2)
RECORDS = {
    "noisy": wave(150, 3, jitter=0.3),
    "rank-deficient": wave(150, 1, jitter=0) * [1, -2, 0],
    "mixed units": wave(150, 3) * [1e-3, 1, 1e3],
    "tiny": 1e-6 * wave(150, 3),
}


def problem():
    return jc.LinearSystem(A, B), jc.QuadraticCost(np.eye(3), np.eye(2))


@pytest.mark.parametrize("record", RECORDS)
@pytest.mark.parametrize("price", [1, 300], ids=["lqr", "slow gain"])
@pytest.mark.parametrize(("double", "tolerance"), [(False, 2e-4), (True, 1e-9)])
def test_the_best_policy_is_the_least_squares_one(record, price, double, tolerance):
    w, K = RECORDS[record], lqr_gain(A, B, R=price * np.eye(2))
    offset, jacobian = policy_response(A, B, K, w, memory=4)
    residual = offset + jacobian @ np.linalg.lstsq(jacobian, -offset)[0]
    with jax.enable_x64(double):
        system, cost = problem()
        best = jc.best_disturbance_action(system, cost, w, memory=4, K=K)
        assert_allclose(total(system, best, cost, w), residual @ residual, rtol=tolerance)


@pytest.mark.parametrize("record", ["noisy", "rank-deficient"])
def test_the_best_l1_policy_solves_the_linear_program(record):
    w = RECORDS[record]
    offset, jacobian = policy_response(A, B, lqr_gain(A, B), w, memory=4)
    dual = scipy.optimize.linprog(offset, A_eq=jacobian.T, b_eq=np.zeros(24), bounds=(-1, 1))
    system, cost = problem()[0], jc.L1Cost()
    best = jc.best_disturbance_action(system, cost, w, memory=4)
    assert_allclose(total(system, best, cost, w), -dual.fun, rtol=3e-3)


def test_the_first_state_the_terminal_weight_and_a_reference_count(x64):
    system, w = jc.LinearSystem(0.5, 1), noise(6, 1)
    cost = jc.QuadraticCost(1, 1, terminal=20, reference=3)

    def paid(parameters):
        policy = jc.DisturbanceActionController(system, 0, parameters[0], parameters[1])
        return total(system, policy, cost, w, x0=-4)

    best = jc.best_disturbance_action(system, cost, w, memory=1, K=0, x0=-4)
    expected = scipy.optimize.minimize(paid, [0, 0]).x
    assert_allclose([best.M.item(), best.offset.item()], expected, atol=1e-5)


def test_no_disturbance_needs_no_policy():
    system, cost = problem()
    assert not jc.best_disturbance_action(system, cost, np.zeros((150, 3)), memory=4).M.any()


@pytest.mark.parametrize(
    ("cost", "penalty"), [(jc.QuadraticCost(1, 1), np.square), (jc.L1Cost(), np.abs)]
)
def test_the_best_gain_matches_a_grid_search(cost, penalty):
    system, w = jc.LinearSystem(1.1, 1), wave(100, 1, jitter=0.5)
    grid = [
        penalty(simulate(np.array([[1.1]]), np.eye(1), np.array([[k]]), lambda t: [], w)).sum()
        for k in np.linspace(0.1, 2.1, 400)
    ]
    assert_allclose(total(system, jc.best_linear(system, cost, w), cost, w), min(grid), rtol=1e-3)


def test_the_best_gain_on_white_noise_is_near_lqrs():
    system, cost = integrator()
    assert_allclose(
        jc.best_linear(system, cost, noise(10_000)).K, jc.lqr(system, cost).K, atol=0.03
    )


def test_the_best_gain_stabilises_even_where_doing_nothing_is_cheaper():
    best = jc.best_linear(jc.LinearSystem(1.01, 1), jc.QuadraticCost(1e-6, 1), noise(100, 1))
    assert 0.95 < spectral_radius(1.01 - np.float64(best.K)) < 1


@pytest.mark.parametrize(
    "parameters",
    [
        lambda system, cost, w: jc.best_disturbance_action(system, cost, w, memory=2).M,
        lambda system, cost, w: jc.best_linear(system, cost, w, starts=1).K,
    ],
)
def test_comparators_have_implicit_gradients(x64, parameters):
    def summary(A, w):
        return parameters(jc.LinearSystem(A, [[1.0]]), jc.QuadraticCost(1, 1), w).sum()

    point, direction = (np.array([[0.9]]), wave(30, 1, jitter=0.5)), (np.eye(1), noise(30, 1, 1))
    evaluate = jax.jit(jax.value_and_grad(summary, (0, 1)))
    gradients = evaluate(*point)[1]
    slope = sum(np.vdot(g, d) for g, d in zip(gradients, direction, strict=True))
    difference = directional_difference(lambda *z: evaluate(*z)[0], point, direction, 1e-3)
    assert_allclose(slope, difference, rtol=2e-3)


def test_regret_is_the_running_difference_from_the_comparator():
    (system, _), w = problem(), RECORDS["noisy"]
    cost = jc.QuadraticCost(np.eye(3), np.eye(2), terminal=np.eye(3))
    lqr, other = jc.lqr(system, cost), jc.LinearController(lqr_gain(A, B, R=9 * np.eye(2)))
    run, against = (jc.rollout(system, each, cost, w, x0=[1, 2, 3]) for each in (other, lqr))
    curve = jc.regret(system, run, cost, against=lqr)
    assert_allclose(curve[:-1], np.cumsum(run.costs - against.costs)[:-1], atol=1e-3)
    assert_allclose(curve[-1], run.total_cost - against.total_cost, atol=1e-3)
    assert jc.regret(system, run, cost)[-1] > curve[-1]


def test_bad_arguments_are_named():
    system, cost = integrator()
    lqr = jc.lqr(system, cost)
    with pytest.raises(jc.InputError, match="pass a run's `disturbances`"):
        jc.best_linear(system, cost, jc.disturbances.Gaussian())
    with pytest.raises(jc.DivergenceError, match="bounded below"):
        jc.best_disturbance_action(system, function_cost("unbounded"), wave(STEPS))
    totals_only = jc.rollout(system, lqr, cost, wave(5), record=())
    with pytest.raises(jc.InputError, match="recorded"):
        jc.regret(system, totals_only, cost)
    with pytest.raises(jc.InputError, match="from step 0"):
        jc.regret(system, jc.rollout(system, lqr, cost, wave(5), start=totals_only.final), cost)


@pytest.mark.parametrize("search", [jc.best_disturbance_action, jc.best_linear])
def test_a_norms_kink_at_rest_does_not_stop_the_search(search):
    kinked, smooth = (function_cost("euclidean", rounding) for rounding in (0, 1e-10))
    system, w = integrator()[0], wave(STEPS)
    found, expected = (
        play(system, search(system, c, w), kinked, w).total_cost for c in (kinked, smooth)
    )
    assert_allclose(found, expected, rtol=2e-3)


def test_a_function_cost_gets_an_offset_only_if_it_pulls_away_from_the_origin():
    system, w = integrator()[0], 0.1 * noise(STEPS) + 0.05
    for reference in [0, 0], [5, 0]:
        cost = jc.QuadraticCost(np.eye(2), 1, reference=reference)
        function = function_cost("set point", reference[0], 1)
        found = jc.best_disturbance_action(system, function, w)
        expected = jc.best_disturbance_action(system, cost, w, offset=any(reference))
        assert_allclose(*(total(system, c, cost, w) for c in (found, expected)), rtol=1e-3)
