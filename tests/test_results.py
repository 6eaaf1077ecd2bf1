"""Results of the two source works that no feature's own tests state. docs/results.md lists all."""

import jax
import numpy as np
import pytest
import scipy.linalg
from numpy.linalg import matrix_power
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl import preferences as prefs
from tests import reference
from tests.reference import impulse_response, norm, stable_plant, states_under, wave
from tests.test_paper import A, B, F, K, constants, problem, run_with_policies, state_bound

T, H, STEP_SIZE = 100, 8, 1e-3
DISTURBANCES = wave(T, 3)
W = np.linalg.norm(DISTURBANCES, axis=1).max()
G_C = 2  # for the cost |x|^2 + |u|^2


@pytest.fixture(scope="module")
def algorithm_1():
    """A run's (x, u) and policies, and the constants kappa, gamma and D of its bounds."""
    with jax.enable_x64():
        gpc = jc.paper_gpc(*problem(), steps=T, step_size=STEP_SIZE, memory=H)
        run, (kappa, gamma) = run_with_policies(gpc, DISTURBANCES), constants(K)
    points = np.c_[np.asarray(run.states)[:-1], run.actions]
    return points, np.asarray(run.probed), kappa, gamma, state_bound(kappa, gamma, H, W)


def ideal_point(M, t):
    return reference.simulate(A, B, K, M.__getitem__, DISTURBANCES, max(t - H - 1, 0), t)[-1]


def test_lemma_5_4_the_transfer_matrices_decay(algorithm_1):
    _, M, kappa, gamma, _ = algorithm_1
    tau = (np.linalg.norm(M, 2, axis=(2, 3)) / (1 - gamma) ** np.arange(H)).max()
    assert 0 < tau <= 2 * kappa**3
    for i in range(2 * H + 1):
        lags = (j for j in range(H + 1) if 0 < i - j <= H)
        learned = sum(matrix_power(F, j) @ B @ M[-1 - j, i - j - 1] for j in lags)
        bound = kappa**2 * (1 - gamma) ** i * ((i <= H) + H * norm(B) * tau / (1 - gamma))
        assert norm(matrix_power(F, i) * (i <= H) + learned) <= bound


def test_lemma_5_5_real_and_ideal_points_are_bounded_and_close(algorithm_1):
    real, M, kappa, gamma, D = algorithm_1
    ideal = np.array([ideal_point(M, t) for t in range(T)])
    for part, gain in (np.s_[:, :3], kappa**2), (np.s_[:, 3:], kappa**3):
        assert np.linalg.norm([real[part], ideal[part]], axis=2).max() <= D
        # The largest state that was met serves for D, and is far smaller.
        gap = gain * (1 - gamma) ** (H + 1) * np.linalg.norm(real[:, :3], axis=1).max()
        assert 0 < np.linalg.norm((real - ideal)[part], axis=1).max() <= gap


def test_lemma_5_6_an_older_policy_matters_less_to_the_ideal_cost(algorithm_1):
    _, M, kappa, gamma, D = algorithm_1
    for k in range(H + 1):
        other = M.copy()
        other[-1 - k] = 0
        change = norm(ideal_point(M, T - 1)) ** 2 - norm(ideal_point(other, T - 1)) ** 2
        lipschitz = 2 * G_C * D * W * norm(B) * kappa**3 * (1 - gamma) ** k
        assert 0 < abs(change) <= lipschitz * sum(map(norm, M[-1 - k]))


def test_lemma_5_7_the_gradients_are_bounded(algorithm_1):
    _, M, kappa, gamma, D = algorithm_1
    radii = 2 * kappa**3 * (1 - gamma) ** np.arange(H)
    assert (np.linalg.norm(M, 2, axis=(2, 3)) < 0.99 * radii).all()  # so no step was projected
    gradients = np.linalg.norm(np.diff(M, axis=0).reshape(T - 1, -1), axis=1) / STEP_SIZE
    assert 0 < gradients.max() <= G_C * D * W * H * 3 * (2 * norm(B) * kappa**3 / gamma + H)


def test_the_models_error_falls_as_the_root_of_the_data_and_the_cost_as_its_square():
    A, unit = np.float64(jc.plants.three_state_benchmark().A), np.eye(3)
    cost, rng = jc.QuadraticCost(1e-3 * unit, unit), np.random.default_rng(0)
    least = np.trace(scipy.linalg.solve_discrete_are(A, unit, 1e-3 * unit, unit))

    def error_and_gap(rollouts):
        u, w = rng.standard_normal((2, rollouts, 6, 3))
        model = jc.identify_dynamics(u, states_under(A, unit, u, w)).system
        K = np.float64(jc.lqr(model, cost).K)
        P = scipy.linalg.solve_discrete_lyapunov((A - K).T, 1e-3 * unit + K.T @ K)
        return norm(np.asarray(model.A) - A), np.trace(P) / least - 1

    few, many = (np.median([error_and_gap(N) for _ in range(40)], axis=0) for N in (400, 6400))
    assert_allclose(np.log(many / few) / np.log(16), [-0.5, -1], rtol=0.15)


def bilinear_errors(steps, radius, sensor, seed):
    """Of a fit of L = 6 parameters to p = 2 inputs: the error, Z, the noise N and the estimate."""
    (A, B, C), rng = stable_plant(3, 2, 2, radius=radius), np.random.default_rng(seed)
    u = rng.choice([-1.0, 1.0], (steps, 2))
    y = np.sum(u * (states_under(A, B, u)[:-1] @ C.T), axis=1) + sensor * rng.standard_normal(steps)
    Z = np.hstack([u[6 - k : -k, [j]] * u[6:] for k in range(1, 7) for j in range(2)])
    found, truth = jc.identify_bilinear(u, y, 2, 6), impulse_response(A, B, C, 6).mT.ravel()
    return np.asarray(found.markov).mT.ravel() - truth, Z, y[6:] - Z @ truth, found


def test_the_weighted_error_is_noise_of_fixed_size_and_a_tail_that_decays():
    squares = []
    for seed in range(20):
        error, Z, N, _ = bilinear_errors(500, 0.3, 0.1, seed)
        squares.append(norm(Z @ error) ** 2)
        assert_allclose(squares[-1], N @ Z @ np.linalg.solve(Z.T @ Z, Z.T @ N), rtol=1e-3)
    assert_allclose(np.mean(squares), 0.1**2 * 2**2 * 6, rtol=0.2)
    for radius in 0.5, 0.9:
        error, Z, *_ = bilinear_errors(500, radius, 0, 0)
        _, B, C = stable_plant(3, 2, 2)
        assert norm(Z @ error) <= radius**6 * np.sqrt(500) * 2 * norm(B) * norm(C) / (1 - radius)


def test_the_bilinear_error_falls_as_the_root_of_time_as_the_design_grows():
    sizes = []
    for steps in 500, 8000:
        fits = [bilinear_errors(steps, 0.6, 0.1, seed) for seed in range(10)]
        sizes.append(np.mean([norm(error) for error, *_ in fits]))
        assert 0.5 < fits[0][-1].smallest_singular_value ** 2 / steps < 1
    assert_allclose(np.log(sizes[1] / sizes[0]) / np.log(16), -0.5, rtol=0.15)


def test_the_last_action_is_lqrs_on_the_estimate():
    plant, cost = jc.BilinearSystem(0.9, 1, 0.1, 2), jc.QuadraticCost(1, 1, terminal=3)
    planner = jc.BeliefPlanner(plant, cost, jc.GaussianNoise(0.01, 0.09, 0.5, 2), steps=1)
    action = jax.jit(lambda: planner.act(planner.init(), None, 0)[0])()
    assert_allclose(action, -3 * 0.9 / (1 + 3) * 0.5, rtol=1e-5)


def test_a_harmless_item_can_move_a_user_toward_harm():
    # The first item is harmful. The second is its harmless neighbour, and the third is far off.
    # Only harmless items move the user, so the harm that is added comes from them alone.
    catalogue, attraction = [[2, 0], [1.5, 0.5], [-1, 1]], [0, 0.25, 0.25]
    model = prefs.HarmModel(catalogue, [1, 0, 0], 1, attraction=attraction, outside=5)
    inherent, neighbour, distant = [0, 0.5], [1, 0], [0, 1]
    at_first = prefs.choice_probabilities(model, inherent, neighbour).harm
    near, far = (prefs.stationary(model, inherent, each).harm for each in (neighbour, distant))
    assert near > at_first > far
