"""A and B from states, and the controllers designed from the estimate."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxctrl as jc
from tests.reference import (
    assert_lowers_in_full_precision,
    assert_slope,
    lqr_gain,
    noise,
    norm,
    spectral_radius,
    states_under,
    with_gradients,
)

PLANT, COST = jc.plants.three_state_benchmark(), jc.QuadraticCost(1e-3 * np.eye(3), np.eye(3))
A, B = np.float64(PLANT.A), np.eye(3)
KEY = jax.random.key(0)


def trials(*shape, seed=0):
    u, w = np.random.default_rng(seed).standard_normal((2, *shape, 6, 3))
    return u, states_under(A, B, u, w)


def by_lstsq(us, xs, weights=1):
    rows = np.vstack([np.c_[x[:-1], u, x[1:]] for u, x in zip(us, xs, strict=True)]) * weights
    return np.linalg.lstsq(rows[:, :6], rows[:, 6:])[0].T


def test_trajectories_in_any_form_give_least_squares():
    u, x = trials(60)
    found = jc.identify_dynamics(u, x)
    assert_allclose(np.c_[found.system.A, found.system.B], by_lstsq(u, x), atol=1e-5)
    residuals = (x[:, 1:] - np.concatenate([x[:, :-1], u], 2) @ by_lstsq(u, x).T).reshape(-1, 3)
    assert_allclose(found.noise.process, residuals.T @ residuals / (360 - 6), atol=1e-4)
    us, xs = [u[0, :2], u[0, 2:], *u[1:]], [x[0, :3], x[0, 2:], *x[1:]]
    assert_allclose(jc.identify_dynamics(us, xs).system.A, found.system.A, atol=1e-6)
    units = np.array([1e-9, 1, 1e9])
    scaled = jc.identify_dynamics(u * 1e12, x * units).system
    assert_allclose(np.array(scaled.A) * units / units[:, None], found.system.A, atol=1e-5)


@pytest.mark.parametrize("forgetting", [1, 0.95])
def test_the_recursion_equals_weighted_least_squares(forgetting):
    u = noise(200, 3)
    x = states_under(0.9 * A, B, u, noise(200, 3, seed=1))
    start = jc.RecursiveDynamics(3, 3, forgetting=forgetting)
    fit, _ = jax.lax.scan(lambda fit, row: (fit.update(*row), None), start, (x[:-1], u, x[1:]))
    expected = by_lstsq([u], [x], forgetting ** (np.arange(200)[::-1, None] / 2))
    assert_allclose(np.c_[fit.system.A, fit.system.B], expected, atol=1e-5)
    with pytest.raises(jc.InputError, match="at least 6 steps"):
        _ = start.update(x[0], u[0], x[1]).system


def recursion(u, x, forgetting):
    start, rows = jc.RecursiveDynamics(3, 3, forgetting=forgetting), (x[:-1], u, x[1:])
    system = jax.lax.scan(lambda fit, row: (fit.update(*row), None), start, rows)[0].system
    return jnp.hstack([system.A, system.B])


def test_the_recursion_differentiates_twice_through_leading_zeros(x64):
    u, x = noise(16, 3), noise(17, 3, seed=1)
    u[:2], x[:4] = 0, 0
    point, direction = (u, x, 0.9), (noise(16, 3, seed=2), noise(17, 3, seed=3), 0.3)

    def expected(h):
        u, x, forgetting = (p + h * d for p, d in zip(point, direction, strict=True))
        return by_lstsq([u], [x], forgetting ** (np.arange(16)[::-1, None] / 2))

    def slope(*point):
        return jax.jvp(recursion, point, direction)[1]

    (first, second), h = jax.jit(partial(jax.jvp, slope))(point, direction), 1e-4
    assert_allclose(first, (expected(h) - expected(-h)) / (2 * h), atol=1e-6)
    assert_allclose(second, (expected(h) - 2 * expected(0) + expected(-h)) / h**2, atol=1e-5)


def test_the_recursion_keeps_small_rows_after_large_ones():
    # They are as small a share of the data as rows are after a hundred million steps.
    u, x = noise(20_000, 3), noise(20_001, 3, seed=1)
    u[:30], x[:31] = 2e3 * u[:30], 2e3 * x[:31]
    x[30:] += 3
    assert_allclose(jax.jit(recursion)(u, x, 1.0), by_lstsq([u], [x]), atol=2e-6)


def test_poor_data_are_refused():
    u, x = trials(60)
    for inputs, states, cause in [
        (x[:, :-1] @ noise(3, 3), x, "do not excite"),
        (0 * u, x, "do not excite"),
        (u[0, :5], x[0, :6], "Too few samples"),
        (u, x[:, 1:], "one more row"),
        (u, np.where(x > 3, np.nan, x), "states holds nan"),
    ]:
        with pytest.raises(jc.InputError, match=cause):
            jc.identify_dynamics(inputs, states)


def test_the_fit_differentiates_in_the_data(x64):
    def summary(u, x):
        found = jc.identify_dynamics(u, x)
        return jnp.sum(found.system.A**2) + jnp.sum(found.system.B + found.noise.process)

    point, direction = trials(4), trials(4, seed=1)
    assert_slope(with_gradients(summary), point, direction, rtol=1e-5)


def test_radii_hold_the_plant_as_often_as_they_claim_with_and_without_feedback():
    u, w = np.random.default_rng(0).standard_normal((2, 2, 150, 120, 3))
    x = np.stack([states_under(0.5 * A, B, u[0], w[0]), states_under(0.7 * A, B, u[1], w[1])])
    u[1] -= x[1, :, :-1] @ (0.5 * A).T

    @jax.jit
    @jax.vmap
    def fit(u, x, key):
        return jc.identify_dynamics(u, x).system, jc.error_radii(
            u, x, key, confidence=0.8, samples=60
        )

    for k, truth in enumerate([0.5 * A, 1.2 * A]):
        system, radii = fit(u[k], x[k], jax.random.split(KEY, 150))
        misses = np.linalg.norm([system.A - truth[None], system.B - B[None]], 2, axis=(2, 3))
        assert 0.72 < np.mean((misses <= np.array(radii)).all(axis=0)) < 0.9


def test_certainty_equivalence_stabilises_most_of_sixty_rollouts():
    gains = jax.jit(jax.vmap(lambda u, x: jc.lqr(jc.identify_dynamics(u, x).system, COST).K))
    stable = [spectral_radius(A - K) < 1 for K in np.array(gains(*trials(600, 60)))]
    assert 0.7 < np.mean(stable) < 0.85


def test_a_robust_gain_stabilises_the_whole_ball_and_is_lqr_without_it():
    assert_allclose(jc.robust_lqr(PLANT, COST, (0, 0)).K, lqr_gain(A, B, 1e-3 * B), atol=1e-4)
    K, nominal = jc.robust_lqr(PLANT, COST, (0.1, 0.2)).K, lqr_gain(A, B, 1e-3 * B)
    turns = [scipy.linalg.expm(x - x.T) for x in noise(300, 3).reshape(-1, 3, 3)]
    for dA, dB in [(B, -B), *zip(turns, turns[::-1], strict=True)]:
        assert spectral_radius(A + 0.1 * dA - (B + 0.2 * dB) @ np.array(K)) < 1
    assert spectral_radius(A + 0.1 * B - nominal) > 1
    in_other_units = jc.LinearSystem(A, 1e-4 * B), jc.QuadraticCost(1e3 * B, 1e-2 * B)
    assert_allclose(jc.robust_lqr(*in_other_units, (0.1, 0.2e-4)).K * 1e-4, K, atol=1e-3)


def test_a_robust_gain_is_accurate_with_states_in_mixed_units():
    units = np.array([1, 1e3, 1])
    scaled = A * units[:, None] / units, np.diag(units), np.diag(units**-2)
    K = jc.robust_lqr(jc.LinearSystem(*scaled[:2]), jc.QuadraticCost(scaled[2], B), (0, 0)).K
    assert_allclose(np.array(K) * units, lqr_gain(A, B), atol=0.01)


def test_a_robust_gain_holds_a_reference_and_infeasibility_is_plain():
    plant, cost = jc.LinearSystem(np.eye(3), B), jc.QuadraticCost(B, B, reference=[1, 2, 3])
    gain = jc.robust_lqr(plant, cost, (0.3, 0.3))
    assert_allclose(np.linalg.solve(gain.K, gain.offset), [1, 2, 3], rtol=1e-4)
    with pytest.raises(jc.InfeasibleError, match="more data"):
        jc.robust_lqr(PLANT, COST, (0.1, 1.0))


def test_adaptive_lqr_learns_an_unstable_plant_from_no_gain():
    cost, w = jc.QuadraticCost(B, B), jc.disturbances.Gaussian()

    def run(A, key, w=w):
        plant, (own, key) = jc.LinearSystem(A, B), jax.random.split(key)
        adaptive = jc.AdaptiveLQR(np.zeros((3, 3)), cost, own)
        run = jc.rollout(plant, adaptive, cost, w, steps=2000, key=key)
        return run.final.controller_state.policy.K, run.costs

    plants = np.repeat([A, 1.3 * A], 10, axis=0)
    gains, costs = jax.jit(jax.vmap(run))(plants, jax.random.split(KEY, 20))
    for plant, K, paid in zip(plants, gains, costs, strict=True):
        assert norm(K - lqr_gain(plant, B)) < 0.3 and paid.max() < 1e6
        assert paid[1000:].mean() < 1.2 * np.trace(scipy.linalg.solve_discrete_are(plant, B, B, B))
    assert_lowers_in_full_precision(run, np.float32(A), KEY, B @ w)
