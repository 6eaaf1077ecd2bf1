"""jit, vmap, grad and lowering for accelerators, of runs built from traced matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc
from tests.reference import (
    assert_lowers_in_full_precision,
    assert_slope,
    integrator,
    lqr_gain,
    noise,
    random_plant,
    wave,
    with_gradients,
)

A, B = random_plant(2, 1)
# All three find their default gain alike, so only the first does it here.
K = lqr_gain(A, B)
CONTROLLERS = {
    "default": lambda system, cost: jc.GPC(system, cost, memory=3),
    "sgd": lambda system, cost: jc.GPC(system, cost, memory=3, K=K, optimizer=optax.sgd(1e-3)),
    "paper": lambda system, cost: jc.paper_gpc(
        system, cost, steps=40, step_size=0.02, memory=6, K=K
    ),
}
W = wave(40, jitter=0.3)


def experiment(name):
    def total(A, B, w):
        system, cost = jc.LinearSystem(A, B), integrator()[1]
        return jc.rollout(system, CONTROLLERS[name](system, cost), cost, w).total_cost

    return total


@pytest.mark.parametrize("name", CONTROLLERS)
def test_jit_and_vmap_agree_with_eager_calls_and_a_bad_plant_fails_alone(name):
    total = experiment(name)
    batch = jax.jit(jax.vmap(total, (None, 0, None)))(A, np.stack([B, 0 * B, 1.2 * B]), W)
    assert_allclose(batch, [total(A, B, W), np.nan, total(A, 1.2 * B, W)], rtol=1e-3)


@pytest.mark.parametrize("name", CONTROLLERS)
def test_gradients_match_finite_differences(x64, name):
    direction = noise(2, 2), noise(2, 1, 1), noise(40, 2, 2)
    assert_slope(with_gradients(experiment(name)), (A, B, W), direction, rtol=1e-5)


def test_gradients_stay_finite_through_silence_and_at_extreme_scales():
    gradient = jax.jit(jax.grad(experiment("default"), (0, 1, 2)))
    quiet_start = W * (np.arange(40) > 10)[:, None]
    expected = gradient(A, B, quiet_start)[0]
    for scale in 1e-6, 1e6:
        assert_allclose(gradient(A, B, scale * quiet_start)[0] / scale**2, expected, rtol=1e-2)
    assert all(np.isfinite(g).all() for g in gradient(A, B, quiet_start * [1, 0]))
    assert all((g == 0).all() for g in gradient(A, B, 0 * W))
    assert np.isnan(gradient(A, 0 * B, W)[0]).all()


def test_a_step_size_can_be_traced():
    system, cost = integrator()

    def total(rate):
        gpc = jc.GPC(system, cost, optimizer=optax.sgd(rate))
        return jc.rollout(system, gpc, cost, W).total_cost

    assert_allclose(jax.vmap(total)(jnp.array([1e-4, 1e-3])), [total(1e-4), total(1e-3)], rtol=1e-5)


def test_an_unstable_gain_is_nan_when_traced_and_an_error_when_known():
    system, cost = integrator()

    def total(K):
        gpc = jc.GPC(system, cost, K=K, optimizer=optax.sgd(1e-3))
        return jc.rollout(system, gpc, cost, W).total_cost

    assert np.isnan(jax.jit(total)(jnp.zeros((1, 2))))
    with pytest.raises(jc.StabilityError):
        jax.jit(lambda: total(np.zeros((1, 2))))()


def classical_designs(A, B, w):
    system, cost = jc.LinearSystem(A, B), integrator()[1]
    model = jc.GaussianNoise(B * B.T, np.eye(2), None, np.eye(2))
    average = jc.expected_cost(system, jc.lqg(system, cost, model), cost, model)
    smoothed = jc.kalman_smoother(system, model, w).means.sum()
    return (
        average + smoothed + jc.hinf(system, cost).K.sum() + jc.lqr(system, cost, steps=3).K.sum()
    )


@pytest.mark.parametrize(
    "task", [*map(experiment, CONTROLLERS), classical_designs], ids=[*CONTROLLERS, "classical"]
)
def test_runs_and_gradients_lower_for_accelerators_in_full_precision(task):
    function = jax.value_and_grad(task, (0, 1))
    assert_lowers_in_full_precision(function, *map(jnp.array, (A, B, W)))
