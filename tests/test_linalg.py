import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import jaxctrl as jc
from benchmarks import shared
from jaxctrl.linalg.lyapunov import is_stable, lyapunov
from jaxctrl.linalg.projection import clip_singular_values
from tests.reference import lqr_gain, needs_data, norm, random_plant, spectral_radius


@pytest.mark.parametrize("seed", range(6))
def test_dare_matches_scipy(x64, seed):
    A, B = random_plant(5, 2, seed, radius=1.3)
    root = np.random.default_rng(seed).standard_normal((7, 7))
    weights = root @ root.T
    Q, R, S = weights[:5, :5], weights[5:, 5:], weights[:5, 5:]
    expected = scipy.linalg.solve_discrete_are(A, B, Q, R, s=S)
    assert_allclose(jc.solve_dare(A, B, Q, R, S), expected, rtol=1e-8)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_dare_in_float32_scales_with_the_cost(unit):
    A, B = random_plant(4, 2)
    P = jc.solve_dare(A, B, unit * np.eye(4), unit * np.eye(2))
    expected = scipy.linalg.solve_discrete_are(A, B, np.eye(4), np.eye(2))
    assert P.dtype == np.float32
    assert norm(P / unit - expected) < 1e-5 * norm(expected)


def test_dare_returns_the_stabilising_root():
    assert_allclose(jc.solve_dare(2, 1, 0, 1), [[3]], rtol=1e-5)
    assert_allclose(jc.solve_dare(0.5, 1, 0, 1), [[0]], atol=1e-10)


@needs_data
def test_dare_is_right_or_fails_on_the_benchmark_collection(x64):
    cases = json.loads((shared.DATA / "riccati" / "darex.json").read_text())
    solved = 0
    for case in cases["cases"] if isinstance(cases, dict) else cases:
        try:
            P = jc.solve_dare(*(case[name] for name in "ABQRS"))
        except jc.StabilityError:
            continue
        expected = np.array(case["X_exact"] or case["X_scipy"])
        assert norm(P - expected) <= 1e-6 * norm(expected), case["name"]
        solved += 1
    assert solved >= 22


def test_dare_derivatives_match_finite_differences(x64):
    def solve(A, B, q, r, S):
        return jc.solve_dare(A, B, jnp.diag(q), jnp.diag(r), S)

    problem = *random_plant(3, 2), np.ones(3), np.ones(2), np.full((3, 2), 0.1)
    check_grads(jax.jit(solve), problem, order=2, eps=1e-6, atol=1e-4, rtol=1e-4)


def test_dare_names_a_plant_that_cannot_be_stabilised():
    with pytest.raises(jc.StabilityError, match="not stabilisable"):
        jc.solve_dare(np.eye(2), [[0], [1]], np.eye(2), 1)


def test_dare_fails_alone_in_a_batch_and_not_with_a_zero_gradient():
    values, slopes = jax.vmap(jax.value_and_grad(lambda b: jc.solve_dare(2, b, 1, 1)[0, 0]))(
        jnp.array([1.0, 0.0])
    )
    assert_allclose(values, [2 + np.sqrt(5), np.nan], rtol=1e-5)
    assert slopes[0] < 0 and np.isnan(slopes[1])


def test_dare_refuses_weights_that_are_not_symmetric():
    with pytest.raises(jc.InputError, match="Q must be symmetric"):
        jc.solve_dare(np.eye(2) / 2, np.eye(2), [[1, 1], [0, 1]], np.eye(2))


def test_lyapunov_matches_scipy_and_refuses_instability(x64):
    F, Q = random_plant(4, 4, radius=0.99)
    expected = scipy.linalg.solve_discrete_lyapunov(F.T, Q)
    assert_allclose(lyapunov(jnp.array(F), jnp.array(Q)), expected, rtol=1e-9)
    assert np.isnan(lyapunov(jnp.array([[2.0]]), jnp.eye(1))).all()


@pytest.mark.parametrize("angle", [0, 0.1, 1, 2.5])
def test_a_rotation_is_not_stable(angle):
    rotation = jnp.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    assert not is_stable(rotation)
    assert is_stable(0.9999 * rotation)


@pytest.mark.parametrize("seed", range(4))
def test_certificate_meets_the_definition(x64, seed):
    A, B = random_plant(4, 2, seed)
    K = lqr_gain(A, B)
    proof = jc.strong_stability(A, B, K)
    inverse = np.linalg.inv(proof.Q)
    assert_allclose(proof.Q @ proof.L @ inverse, A - B @ K, atol=1e-10)
    assert norm(proof.L) <= 1 - proof.gamma
    assert max(norm(K), norm(proof.Q), norm(inverse)) <= proof.kappa * (1 + 1e-10)
    assert proof.gamma > (1 - spectral_radius(A - B @ K)) / 4


def test_certificate_refuses_an_unstable_gain():
    with pytest.raises(jc.StabilityError, match="does not stabilise"):
        jc.strong_stability(1.5, 1, 0.2)


@pytest.mark.parametrize(
    "matrix",
    [np.zeros((2, 3)), 2 * np.eye(2, 3), np.diag([3.0, 0.5]), random_plant(3, 2)[1]],
    ids=["zero", "repeated", "straddling", "tall"],
)
def test_projection_clips_singular_values_and_differentiates(x64, matrix):
    clipped = np.minimum(scipy.linalg.svdvals(matrix), 1)
    assert_allclose(scipy.linalg.svdvals(clip_singular_values(jnp.array(matrix))), clipped)
    check_grads(jax.jit(clip_singular_values), (jnp.array(matrix),), order=1, eps=1e-6)
