"""The Riccati and Lyapunov solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxctrl as jc
from benchmarks import shared
from tests.reference import (
    assert_curvature,
    covariance,
    direction_at,
    needs_data,
    norm,
    padded,
    random_plant,
    weighted_sum,
)

KINDS = ["cross term", "singular A", "singular R", "rank one Q", "indefinite Q", "unseen mode"]


def riccati_problem(kind, seed, n=5, m=2):
    rng = np.random.default_rng(seed)
    (A, B), weights = random_plant(n, m, seed, radius=1.3), covariance(rng, n + m)
    Q, R, S = weights[:n, :n], weights[n:, n:], weights[:n, n:] * (kind == "cross term")
    if kind == "singular A":
        A[:, 0] = 0
    if kind == "singular R":
        R = np.ones((m, m))
    if kind == "rank one Q":
        Q = covariance(rng, n, 1)
    if kind == "indefinite Q":
        Q = Q - 1.05 * np.linalg.eigvalsh(Q)[0] * np.eye(n)
    if kind == "unseen mode":
        A[:, 0], Q[0], Q[:, 0] = 1.2 * np.eye(n)[0], 0, 0
    return A, B, Q, R, S


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-8), (np.float32, 1e-3)])
def test_dare_matches_scipy_in_any_units(x64, kind, dtype, tolerance):
    for seed in range(10):
        A, B, Q, R, S = riccati_problem(kind, seed)
        expected = scipy.linalg.solve_discrete_are(A, B, Q, R, s=S)
        d = 10 ** np.random.default_rng(seed).uniform(-4, 4, (len(A), 1))
        P = jc.solve_dare(*map(dtype, (A * d.T / d, B / d, d * Q * d.T, R, d * S)))
        assert P.dtype == dtype
        assert norm(P / d / d.T - expected) < tolerance * norm(expected)


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        ((2, 1, 0, 1), [[3]]),
        ((0.5, 1, 0, 1), [[0]]),
        (([[0, -1], [0, 2]], [[1, 0], [1, 1]], np.diag([1, 0]), [[4, 2], [2, 1]]), np.diag([1, 0])),
        (([[0, 1e6], [0, 0]], [[0], [1]], np.eye(2), 1), np.diag([1, 1e12 + 1])),
        ((np.zeros((2, 2)), [[0], [1]], [[1, 0.5 + 4e-16], [0.5, 1]], 1), [[1, 0.5], [0.5, 1]]),
    ],
)
@pytest.mark.parametrize("double", [False, True])
def test_dare_on_cases_that_trip_other_solvers(problem, expected, double):
    with jax.enable_x64(double):
        assert_allclose(jc.solve_dare(*problem), expected, rtol=1e-5, atol=1e-5)


def test_a_singular_r_may_leave_a_pole_on_the_circle_which_lqr_refuses(x64):
    U = np.linalg.qr(random_plant(2, 2)[1])[0]
    A, B = U @ [[0, -1], [0, 2]] @ U.T, U @ [[1, 0], [1, 1]]
    Q, R = U @ np.diag([1, 0]) @ U.T, np.array([[4, 2], [2, 1]])
    limit = scipy.linalg.solve_discrete_are(A, B, Q, R + 1e-12 * np.eye(2))
    assert_allclose(jc.solve_dare(A, B, Q, R), limit, atol=1e-5)
    with pytest.raises(jc.StabilityError):
        jc.lqr(jc.LinearSystem([[0, -1], [0, 2]], U.T @ B), jc.QuadraticCost(np.diag([1, 0]), R))


def solve_in_a_shared_size(A, B, Q, R, S):
    """Each size compiles anew. States and inputs that are coupled to nothing leave P as it is."""
    n, m = np.shape(B)
    if n == 2 and not np.any(S):
        return jc.solve_dare(A, B, Q, R)
    N, M = next((x for x in [(5, 2), (6, 4), (11, 3), (26, 6)] if n <= x[0] and m <= x[1]), (n, m))
    R = scipy.linalg.block_diag(R, np.eye(M - m))
    P = jc.solve_dare(padded(A, N, N), padded(B, N, M), padded(Q, N, N), R, padded(S, N, M))
    return np.asarray(P)[:n, :n]


@needs_data
def test_dare_solves_the_whole_benchmark_collection(x64):
    assert len(shared.riccati_cases()) == 24
    for name, problem, expected in shared.riccati_cases():
        assert norm(solve_in_a_shared_size(*problem) - expected) <= 1e-6 * norm(expected), name


@needs_data
def test_float32_is_right_on_the_collection_or_asks_for_float64():
    refused = set()
    for name, problem, expected in shared.riccati_cases():
        try:
            assert norm(solve_in_a_shared_size(*problem) - expected) <= 1e-3 * norm(expected), name
        except jc.JaxctrlError as error:
            assert "jax_enable_x64" in str(error)
            refused.add(name)
    assert refused <= {"darex_1.7", "darex_2.1", "darex_2.5"}


def test_an_answer_that_rounding_would_spoil_is_refused():
    slow = 1 - 2e-5
    for solver, problem in (jc.solve_dare, (slow, 1e-6, 1, 1)), (jc.solve_lyapunov, (slow, 1)):
        with pytest.raises(jc.PrecisionError, match="jax_enable_x64"):
            solver(*problem)
        assert np.isnan(jax.jit(solver)(*problem))
        with jax.enable_x64():
            assert_allclose(solver(*problem), 1 / (1 - slow**2), rtol=1e-3)


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        ((np.eye(2), [[0], [1]], np.eye(2), 1), "not stabilisable"),
        (([[2, 1], [1, 2]], [[1], [-1]], np.eye(2), 1), "not stabilisable"),
        (([[1, 1], [0, 1]], [[0], [1]], np.diag([0, 1]), 1), "Q ignores a mode"),
        ((np.eye(2), [[0], [1]], np.diag([0, 1]), 0), "not stabilisable"),
        ((1, 1, 0, 1), "Q ignores a mode"),
        ((0.5, 1, -1, 1), "too indefinite"),
    ],
)
@pytest.mark.parametrize("double", [False, True])
def test_dare_names_why_there_is_no_solution(problem, message, double):
    with jax.enable_x64(double), pytest.raises(jc.StabilityError, match=message):
        jc.solve_dare(*problem)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_dare_in_float32_scales_with_the_cost(unit):
    A, B = random_plant(5, 2)
    P = jc.solve_dare(A, B, unit * np.eye(5), unit * np.eye(2), 0 * B)
    expected = scipy.linalg.solve_discrete_are(A, B, np.eye(5), np.eye(2))
    assert P.dtype == np.float32
    assert norm(P / unit - expected) < 1e-5 * norm(expected)


def test_dare_derivatives_match_finite_differences(x64):
    def solve(A, B, q, r, S):
        return weighted_sum(jc.solve_dare(A, B, jnp.diag(q), jnp.diag(r), S))

    problem = *random_plant(3, 2), np.ones(3), np.ones(2), np.full((3, 2), 0.1)
    assert_curvature(solve, [problem], direction_at(problem), atol=1e-4, rtol=1e-4)


def test_dare_fails_alone_in_a_batch_and_not_with_a_zero_gradient():
    values, slopes = jax.vmap(jax.value_and_grad(lambda b: jc.solve_dare(2, b, 1, 1)[0, 0]))(
        jnp.array([1.0, 0.0])
    )
    assert_allclose(values, [2 + np.sqrt(5), np.nan], rtol=1e-5)
    assert slopes[0] < 0 and np.isnan(slopes[1])


def test_dare_refuses_weights_that_are_not_symmetric():
    with pytest.raises(jc.InputError, match="Q must be symmetric"):
        jc.solve_dare(np.eye(2) / 2, np.eye(2), [[1, 1], [0, 1]], np.eye(2))


def test_lyapunov_matches_scipy_in_any_units(x64):
    for seed in range(10):
        A, Q = random_plant(5, 5, seed, radius=0.99)
        d = 10 ** np.random.default_rng(seed).uniform(-4, 4, (5, 1))
        expected = scipy.linalg.solve_discrete_lyapunov(A, Q)
        X = jc.solve_lyapunov(d * A / d.T, d * Q * d.T)
        assert norm(X / d / d.T - expected) < 1e-10 * norm(expected)


def test_lyapunov_derivatives_match_finite_differences(x64):
    def solve(A, Q):
        return weighted_sum(jc.solve_lyapunov(A, Q))

    problem = random_plant(3, 3, radius=0.8)
    assert_curvature(solve, [problem], direction_at(problem), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("A", [2, 1, -1])
def test_lyapunov_refuses_a_matrix_that_is_not_stable(A):
    with pytest.raises(jc.StabilityError, match="A is not stable"):
        jc.solve_lyapunov(A, 1)
