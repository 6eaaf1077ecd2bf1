"""Control from bilinear observations, and the theorems of Sattar, Choi, Jedra, Fazel and Dean."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc
from benchmarks.observer_effects import double_integrator, scalar_case, talk_runs
from tests.reference import (
    OPTIMISED,
    assert_lowers_in_full_precision,
    assert_slope,
    covariance,
    noise,
    random_plant,
    with_gradients,
)

KEY = jax.random.key(0)
A, B = random_plant(3, 2, radius=0.95)
C0, CU = 0.3 * noise(2, 3, seed=1), noise(4, 3, seed=2).reshape(2, 2, 3)
PLANT = jc.BilinearSystem(A, B, C0, CU)
COST = jc.QuadraticCost(np.eye(3), 2 * np.eye(2), terminal=3 * np.eye(3), reference=[1, 0, -1])
SW, SV, S0 = (0.3 * covariance(np.random.default_rng(k), n) for k, n in enumerate([3, 2, 3]))
NOISE = jc.GaussianNoise(SW, SV, [1, 2, 0], S0)


def run(plant, controller, model=NOISE, **options):
    record = ("states", "actions", "observations")
    return jc.rollout(plant, controller, COST, model, steps=12, key=KEY, record=record, **options)


def beliefs(step):
    return step.controller_state.mean, step.controller_state.covariance


@pytest.mark.parametrize("vagueness", [1, 1e7])
def test_beliefs_are_those_of_the_kalman_predictor(vagueness):
    model = jc.GaussianNoise(SW, SV, [1, 2, 0], vagueness * S0)
    controller = jc.SeparationController(PLANT, COST, model, steps=12)
    found = run(PLANT, controller, model, probe=beliefs, x0=[0, 1, 1])
    actions, outputs = np.float64(found.actions), np.float64(found.observations)
    mean, S, regulator = (
        np.array([1, 2, 0]),
        vagueness * S0,
        jc.lqr(jc.LinearSystem(A, B), COST, steps=12),
    )
    for t, (u, y) in enumerate(zip(actions, outputs, strict=True)):
        assert_allclose(found.probed[0][t], mean, atol=5e-3)
        assert_allclose(found.probed[1][t], S, atol=2e-3 * S.max())
        assert_allclose(u, regulator.offset[t] - regulator.K[t] @ mean, atol=5e-3)
        c = C0 + np.tensordot(u, CU, 1)
        L = A @ S @ c.T @ np.linalg.inv(c @ S @ c.T + SV)
        mean, S = A @ mean + B @ u + L @ (y - c @ mean), (A - L @ c) @ S @ A.T + SW
        S = (S + S.T) / 2
    assert_allclose(jc.kalman_predictor(PLANT, model, outputs, actions).means[-1], mean, atol=5e-3)


def test_the_gramian_follows_the_inputs():
    u = noise(5, 2)
    rows = np.vstack(
        [(C0 + np.tensordot(u[k], CU, 1)) @ np.linalg.matrix_power(A, k) for k in range(5)]
    )
    assert_allclose(jc.observability_gramian(PLANT, inputs=u), rows.T @ rows, rtol=1e-4)
    # C0 is orthogonal to Cu, and yet a constant input hides a direction.
    hidden = jc.BilinearSystem(np.eye(2), [[1], [0]], [[1, 0]], [[[0, 1]]])
    assert np.linalg.matrix_rank(jc.observability_gramian(hidden, inputs=np.ones(5))) == 1


def test_the_two_step_cost_is_the_mean_of_rollouts():
    model = jc.GaussianNoise(SW, 30 * SV, [1, 2, 0], 10 * S0)

    def total(key):
        controller = jc.SeparationController(PLANT, COST, model, steps=2)
        return jc.rollout(PLANT, controller, COST, model, steps=2, key=key, record="actions")

    runs = jax.jit(jax.vmap(total))(jax.random.split(KEY, 250_000))
    exact = jc.two_step_cost(PLANT, COST, model, runs.actions[0, 0])
    assert abs(exact.total - runs.total_cost.mean()) < 3 * runs.total_cost.std() / 500
    assert exact.observation > 6 * runs.total_cost.std() / 500


def test_separation_can_sit_on_a_maximum_between_two_optima():
    case = scalar_case()
    found = jc.two_step_solution(*case)
    assert_allclose(found.critical_points, [-0.24825626, -0.05257796, 0.14310034], atol=2e-6)
    assert_allclose(found.costs, [4.52181792, 4.97503202, 4.52181792], rtol=1e-6)
    assert_allclose(found.separation, found.critical_points[1], atol=1e-6)
    # The observation part is gamma / kappa there.
    assert_allclose(
        jc.two_step_cost(*case, found.separation).observation, 0.81 * 0.405 * 2, rtol=1e-5
    )


def scalar(mean, C0, C1, R, Sv):
    cost = jc.QuadraticCost(1, R, terminal=1)
    return jc.BilinearSystem(0.9, 1, C0, C1), cost, jc.GaussianNoise(0.01, Sv, mean, 2)


@jax.jit
@jax.vmap
def scalar_actions(parameters):
    case = scalar(*parameters)
    planner = jc.BeliefPlanner(*case, steps=2)
    return jc.two_step_solution(*case), planner.act(planner.init(), None, 0)[0][0]


def test_the_solution_has_every_root_of_the_quintic_and_the_planner_finds_the_best():
    rng = np.random.default_rng(0)
    cases = np.c_[0.5 * noise(300, 2), 2 * noise(300, 1, 1), 10 ** rng.uniform(-2, 1, (300, 2))]
    cases[:50, :2] = 0  # no action is then a stationary point
    found, planned = jax.tree.map(np.array, scalar_actions(cases))
    for k, (mean, c0, c1, R, Sv) in enumerate(cases):
        u, G = np.polynomial.Polynomial([0, 1]), 0.81 / (R + 1)
        P, c = 1.81 - G, c0 + c1 * u
        quintic = ((R + P) * u + 0.9 * P * mean) * (c**2 + Sv / 2) ** 2 - 0.81 * G * Sv * c1 * c
        roots = np.sort([root.real for root in quintic.roots() if abs(root.imag) < 1e-9])
        assert_allclose(found.critical_points[k, : len(roots)], roots, atol=1e-4)
        assert np.isnan(found.critical_points[k, len(roots) :]).all()
        costs = (
            (R + P) * roots**2 + 1.8 * P * mean * roots + 0.81 * G * Sv / (c(roots) ** 2 + Sv / 2)
        )
        for action in found.optimal[k], planned[k]:
            assert np.abs(roots[costs < costs.min() + 1e-9] - action).min() < 2e-3


def test_the_optimal_action_is_not_affine_in_the_estimate():
    cases = np.tile([0, 0.1, 2.4, 1, 0.09], (300, 1))
    cases[:, 0] = np.linspace(0.2, 3, 300)
    found, _ = scalar_actions(cases)
    bends = [np.diff(np.array(actions)[::100], 2) for actions in (found.separation, found.optimal)]
    assert abs(bends[0]) < 1e-5 < 0.05 < abs(bends[1])


def test_the_planner_is_optimal_two_steps_from_the_end_in_any_dimension():
    planner = jc.BeliefPlanner(PLANT, COST, NOISE, steps=2)
    planned = jax.jit(lambda: planner.act(planner.init(), None, 0)[0])()
    tried = planned[None] + np.r_[np.zeros((1, 2)), noise(2000), 0.02 * noise(200)]
    totals = jax.jit(jax.vmap(lambda u: jc.two_step_cost(PLANT, COST, NOISE, u).total))(tried)
    assert totals[0] <= totals.min() * (1 + 1e-6)


def test_the_planner_is_lqg_when_the_sensor_ignores_the_input():
    plant, linear = jc.BilinearSystem(A, B, C0, 0 * CU), jc.LinearSystem(A, B, C0)
    planned = run(plant, jc.BeliefPlanner(plant, COST, NOISE, steps=12))
    expected = run(linear, jc.lqg(linear, COST, NOISE, steps=12, current=False))
    assert_allclose(planned.actions, expected.actions, atol=1e-4)


def test_the_planner_beats_separation_on_the_double_integrator():
    def totals(make):
        runs = jax.jit(lambda *given: talk_runs(make, *given, runs=100), compiler_options=OPTIMISED)
        return np.sum(runs(*double_integrator())["cost"], axis=1)

    usual, planned = totals(jc.SeparationController), totals(jc.BeliefPlanner)
    assert abs(np.median(usual) / 2713 - 1) < 0.15 and planned.mean() < 0.9 * usual.mean()


@pytest.mark.parametrize("make", [jc.SeparationController, jc.BeliefPlanner])
def test_runs_differentiate_and_lower_for_accelerators(x64, make):
    def total(parameters):
        plant, cost, model = scalar(*parameters)
        controller = make(plant, cost, model, steps=3)
        return jc.rollout(plant, controller, cost, model, steps=3, key=KEY).total_cost

    point, direction = np.array([0.5, 0.1, 2, 1, 0.1]), noise(5, 1)[:, 0]
    assert_slope(with_gradients(total), [point], [direction], rtol=1e-3)
    assert_lowers_in_full_precision(total, np.float32(point))


def test_bad_problems_are_refused():
    for attempt, cause in [
        (lambda: jc.BilinearSystem(A, B, C0, CU[:1]), "Cu has shape"),
        (lambda: jc.BilinearSystem(A, B, C0.T, CU), "C0 has shape"),
        (lambda: jc.GaussianNoise(SW, -SV), "semidefinite"),
        (lambda: jc.SeparationController(PLANT, COST, jc.GaussianNoise(SV), steps=12), "process"),
        (lambda: jc.SeparationController(jc.LinearSystem(A, B), COST, NOISE, steps=12), "lqg"),
        (lambda: run(PLANT, jc.SeparationController(PLANT, COST, NOISE, steps=2)), "covers only 2"),
        (
            lambda: jc.BeliefPlanner(PLANT, COST, jc.GaussianNoise(SW), steps=12),
            "positive definite",
        ),
        (lambda: jc.two_step_solution(PLANT, COST, NOISE), "scalar plant"),
        (lambda: jc.kalman_filter(PLANT, NOISE, noise(5)), "depends on its inputs"),
    ]:
        with pytest.raises(jc.InputError, match=cause):
            attempt()
