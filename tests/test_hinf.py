import jax
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxctrl as jc
from tests.reference import (
    assert_slope,
    lqr_gain,
    noise,
    random_plant,
    swept_peak,
    with_gradients,
)

UNIT = jc.QuadraticCost(np.eye(3), np.eye(2))


def closed_loop_gain(A, B, E, K):
    return swept_peak(A - B @ K, E, np.vstack([np.eye(len(A)), -K]), 0)


@pytest.mark.parametrize("seed", range(4))
def test_the_gain_meets_its_level_and_a_search_finds_none_below_the_least(x64, seed):
    (A, B), E = random_plant(3, 2, seed), noise(3, 2, seed + 9)
    system = jc.LinearSystem(A, B)
    least = jc.least_hinf_level(system, UNIT, disturbance_matrix=E)
    controller = jc.hinf(system, UNIT, disturbance_matrix=E)
    K = np.array(controller.K)
    assert least <= closed_loop_gain(A, B, E, K) < controller.level == 1.01 * least
    search = scipy.optimize.minimize(
        lambda K: closed_loop_gain(A, B, E, K.reshape(2, 3)), K.ravel(), options={"maxiter": 5}
    )
    assert search.fun > 0.9999 * least


@pytest.mark.parametrize("double", [False, True])
def test_the_least_level_of_a_scalar_plant(double):
    # The peak is sqrt(1 + k^2) / (1 - |a - k|), least at k = 1 / (1 - a) or at k = a.
    with jax.enable_x64(double):
        for a in 0.0, 0.5, 2.0:
            level = jc.least_hinf_level(jc.LinearSystem(a, 1), jc.QuadraticCost(1, 1))
            assert_allclose(level, np.hypot(1, a), rtol=1e-6 if double else 3e-3)


def test_a_high_level_gives_lqr_and_a_low_one_names_the_least(x64):
    (A, B), given = random_plant(3, 2), {"disturbance_matrix": noise(3, 2, 9)}
    system = jc.LinearSystem(A, B)

    def gain(level):
        return jc.hinf(system, UNIT, level=level, **given).K

    assert_allclose(gain(1e6), lqr_gain(A, B), rtol=1e-8)
    least = jc.least_hinf_level(system, UNIT, **given)
    with pytest.raises(jc.StabilityError, match=f"least is {least:.6g}"):
        gain(0.99 * least)
    gains = jax.vmap(gain)(least * np.array([0.5, 2]))
    assert np.isnan(gains[0]).all() and np.isfinite(gains[1]).all()


def test_the_least_level_has_a_slope(x64):
    @with_gradients
    def least(A, B, E):
        return jc.least_hinf_level(jc.LinearSystem(A, B), UNIT, disturbance_matrix=E)

    for seed in range(4):
        point = *random_plant(3, 2, seed), noise(3, 2, seed + 9)
        way = noise(3, 3, 5), noise(3, 2, 6), noise(3, 2, 7)
        assert_slope(least, point, way, 1e-3, rtol=1e-2)


def test_float32_finds_the_least_level_or_asks_for_float64():
    def least(dt):
        return jc.least_hinf_level(jc.plants.double_integrator(dt), jc.QuadraticCost(np.eye(2), 1))

    plant = jc.plants.double_integrator(0.1)
    A, B = np.float64(plant.A), np.float64(plant.B)
    expected = scipy.optimize.minimize(
        lambda K: closed_loop_gain(A, B, np.eye(2), K[None]),
        lqr_gain(A, B)[0],
        method="Nelder-Mead",
    ).fun
    assert_allclose(least(0.1), expected, rtol=5e-3)
    with pytest.raises(jc.JaxctrlError, match="jax_enable_x64"):
        least(1e-3)
