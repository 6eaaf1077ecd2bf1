import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl.linalg.dense import cholesky, inverse
from jaxctrl.linalg.lyapunov import is_stable
from jaxctrl.linalg.projection import clip_singular_values
from tests.reference import (
    assert_slope,
    direction_at,
    lqr_gain,
    norm,
    random_plant,
    spectral_radius,
    weighted_sum,
    with_gradients,
)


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


CLIPPED = with_gradients(lambda matrix: weighted_sum(clip_singular_values(matrix)))


@pytest.mark.parametrize(
    "matrix",
    [np.zeros((2, 3)), 2 * np.eye(2, 3), np.diag([3.0, 0.5]), random_plant(3, 2)[1]],
    ids=["zero", "repeated", "straddling", "tall"],
)
def test_projection_clips_singular_values_and_differentiates(x64, matrix):
    clipped = np.minimum(scipy.linalg.svdvals(matrix), 1)
    assert_allclose(scipy.linalg.svdvals(clip_singular_values(jnp.array(matrix))), clipped)
    assert_slope(CLIPPED, [matrix], direction_at([matrix]), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("n", [1, 3, 9, 14])
def test_inverse_and_cholesky_match_numpy_and_differentiate(x64, n):
    M = random_plant(n, n)[1] * (1 - np.eye(n) * (n > 1))  # a zero diagonal needs pivots
    assert_allclose(inverse(jnp.array(M)), np.linalg.inv(M), atol=1e-10)
    L, W = cholesky(jnp.array(M @ M.T))
    assert_allclose(L, np.linalg.cholesky(M @ M.T), atol=1e-9)
    assert_allclose(W @ L, np.eye(n), atol=1e-9)
    both = with_gradients(lambda X: weighted_sum((inverse(X), cholesky(X @ X.T))))
    assert_slope(both, [M + 5 * np.eye(n)], direction_at([M]), atol=1e-5, rtol=1e-5)


def test_batched_factorisations_side_by_side_do_not_hang():
    program = """
import jax, jax.numpy as jnp
from jaxctrl.linalg.dense import cholesky, inverse
each = jax.jit(jax.vmap(lambda *matrices: [(inverse(X), cholesky(X)) for X in matrices]))
matrices = [k * jnp.tile(jnp.eye(64), (16, 1, 1)) for k in (1, 2, 3)]
for _ in range(100):
    jax.block_until_ready(each(*matrices))
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0
