import control
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.stats
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxctrl as jc
from tests.reference import (
    assert_curvature,
    assert_slope,
    covariance,
    directional_difference,
    noise,
    random_plant,
    with_gradients,
)


def joint_gaussian(A, B, C, D, Sw, Sv, m0, S0, y, u):
    """Condition all the states on chosen outputs at once, with no recursion."""
    (T, p), n = y.shape, len(m0)
    A, B, C, D, Sw, Sv = (np.broadcast_to(M, (T, *M.shape[-2:])) for M in (A, B, C, D, Sw, Sv))
    means, maps = [m0], [np.eye(n, n * (T + 1))]
    for t in range(T):
        means.append(A[t] @ means[-1] + B[t] @ u[t])
        maps.append(A[t] @ maps[-1] + np.eye(n, n * (T + 1), n * (t + 1)))
    states = np.vstack(maps) @ scipy.linalg.block_diag(S0, *Sw) @ np.vstack(maps).T
    H = np.pad(scipy.linalg.block_diag(*C), ((0, 0), (0, n)))
    outputs = H @ states @ H.T + scipy.linalg.block_diag(*Sv)
    surprise = (y - np.einsum("tpm,tm->tp", D, u)).ravel() - H @ np.ravel(means)

    def given(count, t):
        seen = np.flatnonzero(~np.isnan(surprise[: count * p]))
        rows, seen_outputs = slice(t * n, (t + 1) * n), outputs[np.ix_(seen, seen)]
        gain = np.linalg.solve(seen_outputs, H[seen] @ states[:, rows]).T
        return means[t] + gain @ surprise[seen], states[rows, rows] - gain @ H[seen] @ states[
            :, rows
        ]

    seen = ~np.isnan(surprise)
    density = scipy.stats.multivariate_normal(cov=outputs[np.ix_(seen, seen)])
    return given, density.logpdf(surprise[seen])


def textbook_filter(A, C, Sw, Sv, S0, y):
    mean, P, means, covariances, total = np.zeros(len(A)), S0, [], [], 0
    for row in y:
        seen = ~np.isnan(row)
        H, R, e = C[seen], Sv[np.ix_(seen, seen)], (row - C @ mean)[seen]
        S = H @ P @ H.T + R
        K = np.linalg.solve(S, H @ P).T
        total -= (e @ np.linalg.solve(S, e) + np.linalg.slogdet(2 * np.pi * S)[1]) / 2
        M = np.eye(len(A)) - K @ H
        means.append(mean + K @ e)
        covariances.append(M @ P @ M.T + K @ R @ K.T)
        mean, P = A @ means[-1], A @ covariances[-1] @ A.T + Sw
    return np.array(means), np.array(covariances), total


def problem(n, p, T, seed=0, varying=False, gaps=False, singular=False):
    rng = np.random.default_rng(seed)
    lead = (T,) if varying else ()
    A, B, C, D = (rng.standard_normal((*lead, *s)) for s in [(n, n), (n, 2), (p, n), (p, 2)])
    Sw, Sv = covariance(rng, n, 1 if singular else None, lead), covariance(rng, p, None, lead)
    S0 = np.zeros((n, n)) if singular else covariance(rng, n)
    y = rng.standard_normal((T, p))
    if gaps:
        y[rng.random((T, p)) < 0.3] = y[2] = np.nan
    m0, u = rng.standard_normal(n), rng.standard_normal((T, 2))
    return 0.8 * A / n**0.5, B, C, D, Sw, Sv, m0, S0, y, u


def estimate(method, A, B, C, D, Sw, Sv, m0, S0, y, u):
    return method(jc.LinearSystem(A, B, C, D), jc.GaussianNoise(Sw, Sv, m0, S0), y, u)


@pytest.mark.parametrize(
    ("n", "p", "kind"),
    [
        (3, 2, {}),
        (3, 2, {"varying": True, "gaps": True}),
        (3, 2, {"varying": True, "gaps": True, "singular": True}),
        (13, 8, {"varying": True, "gaps": True}),
        (13, 8, {"varying": True, "gaps": True, "singular": True}),
    ],
)
def test_filter_predictor_and_smoother_match_the_joint_gaussian(x64, n, p, kind):
    data = problem(n, p, T := 7, **kind)
    given, log_likelihood = joint_gaussian(*data)
    for method, beliefs in [
        (jc.kalman_filter, [given(t + 1, t) for t in range(T)]),
        (jc.kalman_predictor, [given(t, t) for t in range(T + 1)]),
        (jc.kalman_smoother, [given(T, t) for t in range(T)]),
    ]:
        result = estimate(method, *data)
        assert_allclose(result.means, [mean for mean, _ in beliefs], atol=1e-6)
        assert_allclose(result.covariances, [spread for _, spread in beliefs], atol=1e-6)
        assert_allclose(result.log_likelihood, log_likelihood, rtol=1e-8)


@pytest.mark.parametrize("prior", [1, 1e9])
def test_a_settled_covariance_moves_again_at_a_gap(x64, prior):
    A, _, C, _, Sw, Sv, _, S0, y, _ = problem(3, 2, 200)
    y[100, 0] = y[150:153] = np.nan
    model = jc.LinearSystem(A, C=C), jc.GaussianNoise(Sw, Sv, initial_covariance=prior * S0)
    means, covariances, log_likelihood = textbook_filter(A, C, Sw, Sv, prior * S0, y)
    result = jc.kalman_filter(*model, y)
    assert_allclose(result.means[3:], means[3:], atol=1e-5)
    assert_allclose(result.covariances[3:], covariances[3:], atol=1e-5)
    assert_allclose(result.log_likelihood, log_likelihood, rtol=1e-7)
    # A plant that is written as varying never rests.
    restless = jc.kalman_smoother(jc.LinearSystem(np.tile(A, (200, 1, 1)), C=C), model[1], y)
    assert_allclose(jc.kalman_smoother(*model, y).covariances, restless.covariances, atol=1e-9)


def test_slow_growth_is_not_taken_for_rest():
    system = jc.LinearSystem(np.eye(2), C=np.eye(1, 2))
    drift = jc.GaussianNoise(np.diag([1.0, 2.0**-21]), 1, None, np.eye(2))
    variance = jc.kalman_filter(system, drift, np.zeros(20_001)).covariances[-1, 1, 1]
    assert_allclose(variance, 1 + 20_000 * 2.0**-21, rtol=1e-4)


def test_a_missing_value_is_skipped_however_it_is_written():
    system, model = jc.LinearSystem(1, 0, 1), jc.GaussianNoise(1, 1, 0, 1)
    masked = np.ma.masked_equal([1, -9999, 2], -9999)
    for y in [1, np.nan, 2], [1, None, 2], masked, pd.Series([1, None, 2], dtype="Int64"):
        assert_allclose(jc.kalman_filter(system, model, y).means.T, [[0.5, 0.5, 11 / 7]], rtol=1e-6)


def test_tiny_variances_get_no_jitter():
    tiny = jc.GaussianNoise(1e-12, 1e-12, 0, 1e-12)
    assert_allclose(jc.kalman_filter(jc.LinearSystem(1, C=1), tiny, [1e-6]).means, 5e-7, rtol=1e-6)


@pytest.mark.parametrize("method", [jc.kalman_filter, jc.kalman_smoother])
@pytest.mark.parametrize("angle", [0, 0.7])
def test_a_vague_prior_and_a_sharp_sensor_in_float32(method, angle):
    U = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    A, C = U @ [[1, 1], [0, 1]] @ U.T, [[1, 0]] @ U.T

    Sw, Sv, S0, y = 1e-6 * np.eye(2), 1e-4 * np.eye(1), 1e6 * np.eye(2), np.arange(20)
    result = method(jc.LinearSystem(A, C=C), jc.GaussianNoise(Sw, Sv, [0, 0], S0), y)
    assert result.means.dtype == np.float32
    assert_allclose(result.log_likelihood, 44.87, atol=0.02)
    assert (np.linalg.eigvalsh(result.covariances[1:]) > 0).all()
    expected = textbook_filter(A, C, Sw, Sv, S0, y[:, None])[1]
    if method is jc.kalman_smoother:
        for t in range(18, 0, -1):
            predicted = A @ expected[t] @ A.T + Sw
            gain = np.linalg.solve(predicted, A @ expected[t]).T
            expected[t] += gain @ (expected[t + 1] - predicted) @ gain.T
    assert_allclose(result.covariances[1:], expected[1:], rtol=0.05, atol=1e-6)


def test_an_exact_sensor_and_its_duplicate(x64):
    (A, _), y = random_plant(2, 1), noise(10, 1)
    one, two = (
        jc.kalman_filter(
            jc.LinearSystem(A, C=copies * [[1, 2]]),
            jc.GaussianNoise(np.eye(2), initial_covariance=np.eye(2)),
            np.tile(y, copies),
        )
        for copies in (1, 2)
    )
    assert_allclose(one.means @ np.array([[1], [2]]), y, atol=1e-12)
    assert_allclose(two.means, one.means, atol=1e-10)


@pytest.mark.parametrize("seed", range(3))
def test_units_do_not_matter_in_float32(seed):
    A, B, C, D, Sw, Sv, m0, S0, y, u = data = problem(3, 2, 30, seed, gaps=True)
    d, e = (10 ** np.random.default_rng(seed).uniform(-4, 4, (size, 1)) for size in (3, 2))
    plant = d * A / d.T, d * B, e * C / d.T, e * D
    spreads = d * Sw * d.T, e * Sv * e.T, d[:, 0] * m0, d * S0 * d.T
    scaled = estimate(jc.kalman_smoother, *plant, *spreads, y * e.T, u)
    assert_allclose(scaled.means / d.T, estimate(jc.kalman_smoother, *data).means, atol=1e-4)


@pytest.mark.parametrize(("method", "order"), [(jc.kalman_filter, 2), (jc.kalman_smoother, 1)])
def test_derivatives_match_finite_differences(x64, method, order):
    A, B, C, D, Sw, Sv, m0, S0, y, u = problem(2, 2, 5, gaps=True)

    def summary(vector, prior):
        A, B, C, D, Sw, Sv, m0, S0, u = unravel(vector)
        Sw, Sv, S0 = (X @ X.T for X in (Sw, Sv, S0))
        found = estimate(method, A, B, C, D, Sw, Sv, m0, prior * S0, y, u)
        return found.log_likelihood + jnp.sin(found.means[-2]).sum() + found.covariances[-2].sum()

    point, unravel = ravel_pytree((A, B, C, D, Sw, Sv, m0, S0, u))
    way = noise(len(point), 1)[:, 0]
    points = (point, 1.0), (point, 1e9)  # the second is filtered on roots
    if order == 2:
        assert_curvature(summary, points, (way, 0.0), 1e-5, rtol=1e-3, atol=1e-15)
    else:
        evaluate = with_gradients(summary)
        for each in points:
            assert_slope(evaluate, each, (way, 0.0), 1e-5, rtol=1e-3)


def test_a_large_models_slope_matches_the_textbook_filters_differences(x64):
    A, _, C, _, Sw, Sv, _, S0, y, _ = problem(13, 8, 7)

    def likelihood(A, C):
        model = jc.GaussianNoise(Sw, Sv, initial_covariance=S0)
        return jc.kalman_filter(jc.LinearSystem(A, C=C), model, y).log_likelihood

    way = noise(13, 13), noise(8, 13)
    expected = directional_difference(lambda *x: textbook_filter(*x, Sw, Sv, S0, y)[2], (A, C), way)
    assert_allclose(jax.jvp(likelihood, (A, C), way)[1], expected, rtol=1e-5)


def test_the_slope_is_right_at_zero_noise_and_from_a_steady_start(x64):
    system, y = jc.LinearSystem(0.9, C=1), noise(70, 1)
    steady = scipy.linalg.solve_discrete_are(0.9, 1, 1, 1)

    @jax.jit
    @jax.value_and_grad
    def likelihood(q, prior):
        # The outputs move too, which hides from the filter whether they have gaps.
        return jc.kalman_filter(system, jc.GaussianNoise(q, 1, 0, prior), y + q).log_likelihood

    for q, prior in (0.0, 0 * steady), (1.0, steady):
        value, slope = likelihood(q, prior)
        assert_allclose(slope, (likelihood(q + 1e-8, prior)[0] - value) / 1e-8, rtol=1e-4)


def test_a_batch_mixes_gaps_vague_priors_and_failures():
    system, y = jc.LinearSystem(0.9, C=1), np.stack([noise(30, 1, seed) for seed in range(3)])
    y[1, 5] = np.nan

    def likelihood(prior, y):
        return jc.kalman_filter(system, jc.GaussianNoise(1, 1, 0, prior), y).log_likelihood

    def textbook(prior, y):
        return textbook_filter(*np.reshape([0.9, 1, 1, 1, prior], (5, 1, 1)), y)[2]

    batch = jax.vmap(likelihood)(np.array([1e9, 1, -1]), y)
    assert_allclose(batch, [textbook(1e9, y[0]), textbook(1, y[1]), np.nan], rtol=1e-5)


def test_the_predictors_last_row_continues_a_record(x64):
    A, B, C, D, Sw, Sv, m0, S0, y, u = data = problem(3, 2, 14)
    first = estimate(jc.kalman_predictor, A, B, C, D, Sw, Sv, m0, S0, y[:7], u[:7])
    prior = first.means[-1], first.covariances[-1]
    second = estimate(jc.kalman_filter, A, B, C, D, Sw, Sv, *prior, y[7:], u[7:])
    given, log_likelihood = joint_gaussian(*data)
    assert_allclose(second.means, [given(t + 1, t)[0] for t in range(7, 14)])
    assert_allclose(first.log_likelihood + second.log_likelihood, log_likelihood)


@pytest.mark.parametrize("steps", [0, 1])
def test_the_shortest_records(steps):
    model = jc.LinearSystem(1, C=1), jc.GaussianNoise(1, 1, 0, 1)
    means = jc.kalman_smoother(*model, np.ones(steps)).means
    assert_allclose(means, np.full((steps, 1), 0.5), rtol=1e-6)


def test_steady_state_names_both_gains():
    steady = jc.steady_state_kalman(jc.LinearSystem(0.5, C=1), jc.GaussianNoise(1, 1))
    found = steady.predicted_covariance, steady.predictor_gain, steady.filter_gain
    assert_allclose(np.ravel(found), [1.132782, 0.265564, 0.531129], atol=1e-6)


def test_steady_state_is_python_controls_and_the_filters_limit(x64):
    A, _, C, _, Sw, Sv, *_ = problem(3, 2, 3)
    system, model = jc.LinearSystem(A, C=C), jc.GaussianNoise(Sw, Sv)
    steady, (L, P, _) = jc.steady_state_kalman(system, model), control.dlqe(A, np.eye(3), C, Sw, Sv)
    assert_allclose(steady.predictor_gain, L)
    assert_allclose(steady.predicted_covariance, P)
    limit = textbook_filter(A, C, Sw, Sv, Sw, np.zeros((200, 2)))[1][-1]
    assert_allclose(steady.filtered_covariance, limit)


def test_rollouts_draw_the_noise_that_the_filter_assumes():
    rng = np.random.default_rng(0)
    system, Sw, Sv, S0 = jc.plants.double_integrator(), *(covariance(rng, 2, k) for k in (1, 2, 2))
    model = jc.GaussianNoise(Sw, Sv, [1, 2], S0)

    def draw(key):
        names = "states", "disturbances", "observations"
        still = jc.OpenLoop(np.zeros(2))
        run = jc.rollout(system, still, jc.L1Cost(), model, steps=2, key=key, record=names)
        return jnp.hstack([run.states[0], *run.disturbances, *run.observations - run.states[:2]])

    draws = jax.vmap(draw)(jax.random.split(jax.random.key(0), 40_000))
    assert_allclose(draws.mean(axis=0), [1, 2] + 8 * [0], atol=0.03)
    assert_allclose(np.cov(draws.T), scipy.linalg.block_diag(S0, Sw, Sw, Sv, Sv), atol=0.05)


SCALAR = jc.LinearSystem(0.5, 1, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jc.GaussianNoise([[1, 2], [2, 1]]), "process is a covariance"),
        (lambda: jc.GaussianNoise(1, np.diag([1e8, -1e-8])), "measurement is a covariance"),
        (lambda: jc.GaussianNoise([[0, 1e-3], [1e-3, 1]]), "semidefinite"),
        (lambda: jc.GaussianNoise([[1, 0.5], [0, 1]]), "process must be symmetric"),
        (lambda: jc.kalman_filter(SCALAR, jc.GaussianNoise(np.eye(2)), [1]), "process has shape"),
        (lambda: jc.kalman_filter(SCALAR, np.eye(1), [1]), "must be a GaussianNoise"),
        (lambda: jc.kalman_filter(SCALAR, jc.GaussianNoise(1), [np.inf]), "outputs holds inf"),
        (lambda: jc.kalman_filter(SCALAR, jc.GaussianNoise(1), [1], [np.nan]), "inputs holds nan"),
        (lambda: jc.kalman_filter(SCALAR, jc.GaussianNoise(1), [1], [1, 2]), "inputs has 2 rows"),
        (lambda: jc.kalman_filter(SCALAR, jc.GaussianNoise([[[1]]]), [1, 2]), "covers only 1"),
        (
            lambda: jc.kalman_filter(jc.LinearSystem(9, C=0), jc.GaussianNoise(1, 1), np.ones(99)),
            "stopped being finite",
        ),
        (
            lambda: jc.steady_state_kalman(jc.LinearSystem(2, C=0), jc.GaussianNoise(1, 1)),
            "not detectable",
        ),
        (
            lambda: jc.steady_state_kalman(jc.LinearSystem(1, C=1), jc.GaussianNoise(0, 1)),
            "misses a mode",
        ),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(jc.JaxctrlError, match=message):
        call()


@pytest.mark.parametrize(("double", "tolerance"), [(True, 1e-5), (False, 5e-3)])
def test_the_smoother_without_process_noise_is_least_squares_for_the_first_state(double, tolerance):
    y = noise(100 if double else 1500, 1)  # long enough for float32's variances to underflow

    def regression(A, C):
        H = np.vstack([C @ np.linalg.matrix_power(A, k) for k in range(len(y))])
        spread = np.linalg.inv(np.eye(3) + H.T @ H)
        return spread @ H.T @ y[:, 0], spread

    def first_state(A, C):
        found = jc.kalman_smoother(
            jc.LinearSystem(A, C=C), jc.GaussianNoise(None, 1, None, np.eye(3)), y
        )
        return found.means[0], found.covariances[0]

    @jax.jit
    def evaluate(A, C):
        if double:
            return jax.jvp(lambda A: first_state(A, C), (A,), (A,))
        return first_state(A, C), None

    with jax.enable_x64(double):
        for seed in range(20):
            A, B = random_plant(3, 1, seed, radius=0.95)
            belief, slopes = evaluate(A, B.T)
            for found, expected in zip(belief, regression(A, B.T), strict=True):
                assert_allclose(found, expected, atol=tolerance)
    if double:
        expected = directional_difference(lambda A: regression(A, B.T)[0], (A,), (A,))
        assert_allclose(slopes[0], expected, atol=1e-3)


def test_a_channel_that_repeats_another_noise_and_all_adds_nothing():
    def likelihood(copies):
        model = jc.GaussianNoise(1, np.ones((copies, copies)), None, 1)
        system = jc.LinearSystem(0.9, C=np.ones((copies, 1)))
        return jc.kalman_filter(system, model, np.tile(noise(12, 1), copies)).log_likelihood

    assert_allclose(likelihood(2), likelihood(1), rtol=1e-5)
