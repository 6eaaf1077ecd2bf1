"""GPC's relatives: from outputs, on wrong, unknown, saturated and varying plants, with features."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxctrl as jc
from benchmarks import shared
from jaxctrl.disturbances import Recorded
from tests.reference import (
    assert_lowers_in_full_precision,
    integrator,
    lqr_gain,
    needs_data,
    noise,
    stable_plant,
    states_under,
    wave,
)
from tests.reuse import STEPS, play, total

SEEN = jc.OutputCost(jc.QuadraticCost(1, 1))
NOISE = jc.GaussianNoise(np.eye(2), 0.01)


def sensed(D=None):
    system = integrator()[0]
    return jc.LinearSystem(system.A, system.B, [[1, 0]], D)


def lagged(signal, lags):
    return np.hstack([np.pad(signal, ((lag, 0), (0, 0)))[: len(signal)] for lag in lags])


@pytest.mark.parametrize("D", [None, 0.5])
def test_an_output_cost_is_charged_on_what_was_observed(D):
    plant, u, w, v = sensed(D), noise(5, 1), noise(5), noise(6, 1, seed=1)
    cost = jc.OutputCost(jc.QuadraticCost(2, 1, terminal=3)) + 2 * jc.OutputCost(jc.L1Cost(1, 0))
    run = play(plant, jc.OpenLoop(u), cost, Recorded(w, v))
    y = states_under(np.array(plant.A), np.array(plant.B), u, w)[:, :1] + v
    y[:-1] += (D or 0) * u
    assert_allclose(run.costs, (2 * y[:-1] ** 2 + u**2 + 2 * abs(y[:-1]))[:, 0], rtol=1e-5)
    assert_allclose(run.terminal_cost, 3 * y[-1, 0] ** 2, rtol=1e-5)


def test_designs_read_an_output_cost_through_the_sensor(x64):
    plant, C, D = sensed(0.5), np.array([[1.0, 0]]), np.array([[0.5]])
    on_state = jc.QuadraticCost(C.T @ C, 1 + D.T @ D, C.T @ D)
    lqg = jc.lqg(plant, SEEN, NOISE)
    assert_allclose(lqg.K, jc.lqr(plant, on_state).K)
    on_outputs, without_noise = (jc.expected_cost(plant, lqg, c, NOISE) for c in (SEEN, on_state))
    assert_allclose(on_outputs, without_noise + 0.01)


@pytest.mark.parametrize("D", [0, 0.5])
def test_grc_is_gradient_descent_on_natures_outputs(D, x64):
    (A, B, C), w, v, first = stable_plant(2, 1, 1), wave(25), 0.1 * noise(26, 1), int(D != 0)
    plant, met = jc.LinearSystem(A, B, C, D), Recorded(w, v)
    nature = (states_under(A, B, np.zeros((25, 1)), w) @ C.T + v)[:-1]
    heard = nature * (np.arange(25) >= 1 - first)[:, None]  # an early y_0 stands for x_0
    features = lagged(heard, range(first, first + 3))
    responses = np.hstack([states_under(A, B, u[:, None])[:-1] @ C.T for u in features.T])
    responses += D * features
    M, expected = np.zeros(3), []
    for y, response, f in zip(nature[:, 0], responses, features, strict=True):
        expected.append(M @ f)
        M = M - 0.0002 * ((y + response @ M) * response + (M @ f) * f)
    zero = np.zeros((1, 2))
    grc = jc.GRC(plant, SEEN, memory=3, K=zero, L=zero.T, optimizer=optax.sgd(1e-4))
    assert_allclose(play(plant, grc, SEEN, met).actions[:, 0], expected, atol=1e-10)

    best = jc.best_disturbance_action(plant, SEEN, w, 3, K=zero, L=zero.T, sensor_errors=v)
    least = np.linalg.lstsq(np.vstack([responses, features]), np.r_[-nature[:, 0], np.zeros(25)])
    assert_allclose(best.M.ravel(), least[0], rtol=1e-5)
    assert_allclose(total(plant, best, SEEN, met), least[1][0])


def test_grc_on_an_unstable_plant_starts_as_lqg_and_nears_its_best_policy():
    plant, v = sensed(), 0.1 * noise(STEPS, 1, seed=1)
    grc, lqg = jc.GRC(plant, SEEN, NOISE), jc.lqg(plant, SEEN, NOISE)
    white, periodic = Recorded(noise(STEPS), v), Recorded(wave(STEPS, jitter=0.3), v)
    assert total(plant, grc, SEEN, white) < 1.02 * total(plant, lqg, SEEN, white)
    run, baseline = (play(plant, own, SEEN, periodic) for own in (grc, lqg))
    assert_allclose(run.actions[:2], baseline.actions[:2], rtol=1e-5)
    assert run.total_cost < baseline.total_cost / 3
    best = functools.partial(jc.best_disturbance_action, noise=NOISE)
    assert 0 < jc.regret(plant, run, SEEN, best)[-1] < 0.05 * run.total_cost


def test_grcs_default_filter_depends_on_no_unit_or_basis():
    plant, T = sensed(), np.array([[100, 3], [0, 0.1]])
    back = np.linalg.inv(T)
    other = jc.LinearSystem(T @ plant.A @ back, T @ plant.B, 1e3 * plant.C @ back)
    L = jc.GRC(other, jc.OutputCost(jc.QuadraticCost(1e-6, 1))).L
    assert_allclose(1e3 * back @ L, jc.GRC(plant, SEEN).L, rtol=1e-3)


def test_it_follows_a_frequency_that_changes():
    system, cost = jc.plants.double_integrator(0.1), integrator()[1]
    phase = np.cumsum(np.repeat([0.05, 0.6, 0.2, 1.3, 0.1], STEPS // 5))
    w, system = np.sin(phase[:, None] + np.arange(2)) + 0.05 * noise(STEPS), without_dt(system)
    best = jc.best_disturbance_action(system, cost, w)
    assert total(system, jc.GPC(system, cost), cost, w) < total(system, best, cost, w)


def without_dt(system):
    return jc.LinearSystem(system.A, system.B)


def test_a_wrong_model_does_not_run_away():
    model, cost, rng = without_dt(jc.plants.double_integrator(0.1)), integrator()[1], noise(400)
    gpc, lqr, ratios = jc.GPC(model, cost), jc.lqr(model, cost), []
    for error in rng.reshape(-1, 4, 2):
        A, B = model.A + 0.1 * error[:2], model.B + 0.01 * error[2][:, None]
        if max(abs(np.linalg.eigvals(A - B @ lqr.K))) < 0.99:
            plant, w = jc.LinearSystem(A, B), wave(STEPS)
            run = play(plant, gpc, cost, w)
            faults = run.final.controller_state.learned.verdict.faults
            ratios.append((run.total_cost / total(plant, lqr, cost, w), faults))
    ratios, faults = np.transpose(ratios)
    assert faults.any() and ratios.max() < 10 and np.median(ratios) < 0.7


def test_a_needless_pause_ends_though_the_level_ripples():
    system, cost = without_dt(jc.plants.double_integrator(0.1)), integrator()[1]
    w = np.sin(np.cumsum(np.where(np.arange(STEPS) < 700, 1.5, 0.05)))[:, None] * np.array([1, 0])
    run, baseline = (play(system, own(system, cost), cost, w) for own in (jc.GPC, jc.lqr))
    assert run.final.controller_state.learned.scale == 1
    assert run.costs[-1000:].sum() < 0.95 * baseline.costs[-1000:].sum()


def test_regret_meets_the_noise_on_a_state_that_is_seen():
    (system, cost), w = integrator(), 2 * jc.GaussianNoise(measurement=np.eye(2)) + wave(20)
    lqr = jc.lqr(system, cost)
    run = jc.rollout(system, lqr, cost, w, key=jax.random.key(0))
    assert_allclose(jc.regret(system, run, cost, lqr), 0, atol=1e-5 * run.total_cost)


@needs_data
def test_an_earthquake_is_not_taken_for_a_runaway():
    system, cost = integrator()
    w = shared.record("el_centro_1940")[:STEPS] * np.array([1, -0.5])
    gpc = jc.GPC(system, cost)
    unguarded = eqx.tree_at(lambda gpc: gpc.learner, gpc, gpc.learner.inner)
    assert total(system, gpc, cost, w) < 1.02 * total(system, unguarded, cost, w)


def test_a_hidden_set_point_is_not_taken_for_a_runaway():
    model, w = integrator()[0], 0.01 * noise(STEPS)
    plant = jc.LinearSystem(model.A - 0.02 * np.eye(2), model.B)
    cost = jc.SoftBounds(state=([9, -1], [11, 1])) + jc.QuadraticCost(np.zeros((2, 2)), 0.01)
    run = play(plant, jc.GPC(model, cost), cost, w)
    assert_allclose(run.states[500:, 0], 10, atol=1.5)


def test_learning_does_not_hold_an_unstable_plants_actuator_at_its_limit():
    model, cost = jc.LinearSystem(np.diag([0.7, -1.3]), [[1], [1]]), integrator()[1]
    lqr, w = jc.lqr(model, cost), np.array([3, 0.1]) * (1 + wave(STEPS, jitter=0.2))
    limit = np.abs(play(model, lqr, cost, w).actions).max()
    plant = jc.Saturated(model, -limit, limit)
    run = play(plant, jc.GPC(plant, cost), cost, w)
    assert np.abs(run.actions).max() == limit
    assert run.total_cost < total(plant, lqr, cost, w)

    # A stable plant needs no such care, and its policy does not grow while the limit binds.
    calm = jc.Saturated(jc.LinearSystem(np.diag([0.7, 0.5]), [[1], [1]]), -0.1, 0.1)
    gpc = jc.GPC(calm, cost)
    free, held = (play(own, gpc, cost, w).final for own in (calm.system, calm))
    assert_allclose(*(gpc.frozen(end.controller_state).M for end in (free, held)), atol=0.02)


def test_an_unknown_plant_is_identified_despite_a_periodic_disturbance():
    (plant, cost), w = integrator(), 2 * wave(STEPS)
    adaptive = jc.AdaptiveGPC([[0.2, 0.9]], cost, jax.random.key(0), explore=500, memory=4)
    run = play(plant, adaptive, cost, w)
    model = run.final.controller_state.gpc.system
    assert_allclose(np.hstack([model.A, model.B]), np.hstack([plant.A, plant.B]), atol=0.03)
    known = play(plant, jc.GPC(plant, cost), cost, w)
    assert run.costs[1000:].sum() < 1.05 * known.costs[1000:].sum()
    drowned = play(plant, adaptive, cost, 100 * noise(STEPS))
    assert drowned.final.controller_state.exploring


def test_a_forecast_of_white_noise_is_worth_nearly_all_that_it_could_be():
    (system, cost), w = integrator(), noise(STEPS)
    A, B = np.array(system.A), np.array(system.B)
    P = scipy.linalg.solve_discrete_are(A, B, np.eye(2), np.eye(1))
    F, W = A - B @ lqr_gain(A, B), 1 + B.T @ P @ B
    saved = (
        sum(np.sum((B.T @ np.linalg.matrix_power(F.T, j) @ P) ** 2) for j in range(3)) / W.item()
    )
    gpc = jc.GPC(system, cost, memory=1, features=jc.Forecast(w + 283, lookahead=3))
    run = play(system, gpc, cost, w)
    assert_allclose(run.costs.mean(), np.trace(P) - saved, rtol=0.05)
    assert total(system, gpc.frozen(run.final.controller_state), cost, w) < run.total_cost


def test_spectral_filters_are_the_hankel_matrixs_eigenvectors():
    powers = np.arange(1, 61)[:, None] + np.arange(60)
    vectors = np.linalg.eigh((1 - 1 / 60) ** powers / powers)[1][:, :-7:-1]
    assert_allclose(abs(jc.Spectral(60, 6).filters @ vectors), np.eye(6), atol=1e-6)


def test_a_plant_that_varies_with_spectral_features_against_direct_simulation(x64):
    T, spectral, cost = 20, jc.Spectral(6, 2), integrator()[1]
    A, B, w = 0.5 * noise(2 * T).reshape(T, 2, 2), noise(T, seed=1)[..., None], wave(T)
    system = jc.LinearSystem(A, B)
    K = np.array(jc.lqr(system, cost, steps=T).K)
    window = lagged(w, range(1, 7)).reshape(T, 6, 2)
    features = np.hstack([lagged(w, [1, 2]), (spectral.filters @ window).reshape(T, -1)])

    def points(added):
        x, rows = np.zeros(2), []
        for t in range(T):
            rows.append(np.r_[x, u := added[t] - K[t] @ x])
            x = A[t] @ x + B[t] @ u + w[t]
        return np.array(rows)

    natural = points(np.zeros(T))
    jacobian = np.stack([points(column) - natural for column in features.T], axis=-1)
    M, added = np.zeros(8), []
    for z, J, f in zip(natural, jacobian, features, strict=True):
        added.append(M @ f)
        M = M - 0.02 * (z + J @ M) @ J
    gpc = jc.GPC(system, cost, memory=2, features=spectral, optimizer=optax.sgd(0.01))
    assert_allclose(play(system, gpc, cost, w).actions[:, 0], points(added)[:, 2], atol=1e-10)
    best = jc.best_disturbance_action(system, cost, w, 2, features=spectral)
    least = np.linalg.lstsq(jacobian.reshape(-1, 8), -natural.ravel())[1][0]
    assert_allclose(total(system, best, cost, w), least)


def test_the_default_learns_on_a_plant_that_varies():
    (constant, cost), w = integrator(), wave(600)
    system = jc.LinearSystem(
        constant.A,
        (1 + 0.3 * np.sin(np.arange(600) / 9))[:, None, None] * np.array(constant.B)[None],
    )
    lqr = jc.lqr(system, cost, steps=600)
    assert total(system, jc.GPC(system, cost), cost, w) < total(system, lqr, cost, w) / 3


def test_grc_with_features_and_adaptive_gpc_lower_for_accelerators():
    def totals(w):
        (seen, cost), plant = integrator(), jc.Saturated(sensed(), -1, 1)
        grc = jc.GRC(plant, SEEN, memory=2, features=[jc.Forecast(w, 2), jc.Spectral(4, 2)])
        adaptive = jc.AdaptiveGPC([[0.2, 0.9]], cost, jax.random.key(0), explore=20, memory=2)
        runs = jc.rollout(plant, grc, SEEN, w), jc.rollout(seen, adaptive, cost, w)
        return [run.total_cost for run in runs]

    assert_lowers_in_full_precision(totals, jnp.zeros((30, 2)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jc.GRC(sensed(), integrator()[1]), "OutputCost"),
        (lambda: jc.rollout(sensed(), jc.GRC(sensed()), integrator()[1], wave(3)), "OutputCost"),
        (lambda: jc.GRC(sensed(), SEEN, NOISE, L=[[1], [1]]), "not both"),
        (lambda: jc.GRC(sensed(), SEEN, L=[[0], [0]]), "observer is not stable"),
        (lambda: SEEN + jc.L1Cost(), "cannot be added"),
        (lambda: jc.AdaptiveLQR([[0, 0]], SEEN, jax.random.key(0)), "cost on the state"),
        (lambda: jc.lqr(jc.Saturated(sensed(), 0, 1), SEEN), r"\.system"),
        (lambda: jc.Saturated(sensed(), 1, 0), "low above its high"),
        (lambda: jc.GPC(*integrator(), features=wave(9)), "Forecast"),
        (lambda: Recorded(wave(9), wave(8)), "covers only 8"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(jc.JaxctrlError, match=message):
        call()
