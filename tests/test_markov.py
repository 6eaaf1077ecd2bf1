"""Markov regression, Ho-Kalman, the bilinear estimator, excitation and the distance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from numpy.testing import assert_allclose

import jaxctrl as jc
from tests.reference import (
    assert_lowers_in_full_precision,
    assert_slope,
    impulse_response,
    noise,
    spectral_radius,
    stable_plant,
    states_under,
    with_gradients,
)

T, L = 500, 6
A, B, C = stable_plant(3, 2, 2, radius=0.6)
U = noise(T, 2, seed=1)


def bilinear(u, A=A, process=0.1, sensor=0.1, seed=0):
    rng = np.random.default_rng(seed)
    x = states_under(A, B, u, process * rng.standard_normal((*u.shape[:-1], 3)))[..., :-1, :]
    return np.sum(u * (x @ C.T), axis=-1) + sensor * rng.standard_normal(u.shape[:-1])


def by_lstsq(u, y):
    design = np.array([np.kron(u[t - L : t][::-1].ravel(), u[t]) for t in range(L, len(u))])
    kept = np.isfinite(y[L:])
    solution, _, _, values = np.linalg.lstsq(design[kept], y[L:][kept])
    return solution.reshape(L, 2, 2).mT, values[-1]


@pytest.mark.parametrize(
    "u",
    [U, U * [1e-4, 1e5], scipy.signal.lfilter([1], [1, -1.8, 0.85], U, axis=0)],
    ids=["white", "units", "ill-conditioned"],
)
def test_the_regression_is_least_squares(u):
    y = bilinear(u / u.std(axis=0))
    y[::9] = np.nan
    found, (markov, _) = jc.identify_bilinear(u, y, 2, L), by_lstsq(u / u.std(axis=0), y)
    assert_allclose(found.markov * np.outer(u.std(0), u.std(0))[None], markov, atol=1e-3)


def test_a_long_record_in_blocks_gives_the_plant_and_the_singular_value():
    u = noise(20_000, 2)
    y = bilinear(u, 0.5 * A)
    found, (markov, least) = jc.identify_bilinear(u, y, 3, L), by_lstsq(u, y)
    assert_allclose(found.markov, markov, atol=1e-5)
    assert_allclose(found.smallest_singular_value, least, rtol=1e-4)
    plant = jc.BilinearSystem(0.5 * A, B, None, C[:, None])
    assert jc.system_distance(found.system, plant) < 0.03
    run = jc.rollout(
        found.system, jc.OpenLoop(U), lambda *_: 0, np.zeros((T, 3)), record="observations"
    )
    assert_allclose(run.observations[:, 0], bilinear(U, 0.5 * A, 0, 0), atol=0.2)


def test_error_bars_cover_the_truth_and_a_bad_record_fails_alone():
    u = np.random.default_rng(0).choice([-1.0, 1.0], (300, T, 2))
    y = bilinear(u, slow := A * 0.95 / 0.6, process=0.3)
    u[0], y[1] = 1, bilinear(u[1], 1.05 / 0.6 * A)
    found = jax.jit(jax.vmap(lambda u, y: jc.identify_bilinear(u, y, 3, L)))(u, y)
    assert np.isnan(found.markov[:2]).all() and np.isnan(found.system.A[:2]).all()
    covered = np.abs(found.markov - impulse_response(slow, B, C, L)[None]) < 1.96 * found.errors
    assert 0.93 < covered[2:].mean() < 0.965
    assert max(map(spectral_radius, np.array(found.system.A[2:]))) < 1
    assert_allclose(found.markov[5], by_lstsq(u[5], y[5])[0], atol=1e-5)


def test_experiments_of_one_output_may_be_rows_or_lists():
    u = U.reshape(25, 20, 2)
    y = bilinear(u)
    forms = [(u, y[..., None]), (u, y), (list(u), list(y))]
    first, *others = (jc.identify_bilinear(*form, 2, L).markov for form in forms)
    assert_allclose(others, [first, first])


def test_the_general_model_from_several_experiments():
    nilpotent, sensors = np.eye(3, k=1), noise(6, 3).reshape(3, 2, 3)
    pieces = np.split(U, [150])
    ys = [
        np.einsum(
            "ti,ipn,tn->tp",
            np.c_[np.ones(len(u)), u],
            sensors,
            states_under(nilpotent, B, u, x0=7)[:-1],
        )
        for u in pieces
    ]
    found = jc.identify_bilinear(pieces, ys, 3, L, general=True)
    expected = impulse_response(nilpotent, B, sensors, L)
    assert found.markov is None
    assert_allclose(found.general_markov, expected, atol=1e-4)
    assert (
        jc.system_distance(found.system, jc.BilinearSystem(nilpotent, B, sensors[0], sensors[1:]))
        < 1e-3
    )


def test_an_underdetermined_regression_has_least_norm():
    u, y = U[:20], bilinear(U[:20])
    found, (markov, least) = jc.identify_bilinear(u, y, 2, L, underdetermined=True), by_lstsq(u, y)
    assert_allclose(found.markov, markov, atol=1e-4)
    assert_allclose(found.smallest_singular_value, least, rtol=1e-4)
    assert np.isinf(found.errors).all()


def test_the_regression_differentiates_in_the_data_and_lowers_for_accelerators(x64):
    def summary(u, y):
        found = jc.identify_bilinear(u, y, 2, 3)
        return jnp.sum(found.markov**2) + found.errors.sum() + jnp.trace(found.system.A)

    point, direction = (U[:80], bilinear(U[:80])), (noise(80, 2, 5), noise(80, 1, 6)[:, 0])
    assert_slope(with_gradients(summary), point, direction, rtol=1e-5)
    batch = (np.float32([x, x]) for x in point)
    assert_lowers_in_full_precision(jax.vmap(summary), *batch)


SINE = np.sin(np.float32(0.3) * np.arange(T, dtype=np.float32))


@pytest.mark.parametrize(
    ("u", "y", "order", "cause"),
    [
        (U[:20], bilinear(U[:20]), 2, "Too few samples"),
        (U, bilinear(U)[1:], 2, "lengths do not match"),
        (np.where(U > 2, np.nan, U), bilinear(U), 2, "inputs holds nan"),
        (np.ones_like(U), bilinear(U), 2, "do not excite"),
        (U * [1, 0], bilinear(U), 2, "do not excite"),
        (np.c_[U[:, 0], SINE], bilinear(U), 2, "do not excite"),
        (U, U, 2, "general=True"),
        (U, bilinear(U), 7, "history of at least 8"),
        (U, bilinear(U, 0 * A, 0, 0), 3, "cannot support order 3"),
        (U, bilinear(U, 1.02 / 0.6 * A), 2, "grow without bound"),
        (U, np.where(np.arange(T) < 370, bilinear(U, 1.03 / 0.6 * A), np.nan), 2, "grow"),
        (U, bilinear(U, 1.5 / 0.6 * A), 2, "grow without bound"),
        (U, np.where(np.arange(T) > 400, np.inf, bilinear(U)), 2, "grow without bound"),
    ],
)
def test_a_record_that_cannot_give_the_model_is_refused(u, y, order, cause):
    with pytest.raises(jc.JaxctrlError, match=cause):
        jc.identify_bilinear(u, y, order, L)


def test_linear_outputs_through_ho_kalman():
    D = noise(2, 2)
    y = states_under(A, B, U)[:-1] @ C.T + U @ D.T
    found = jc.identify_markov(U, y, 24)
    assert_allclose(found.markov, [D, *impulse_response(A, B, C, 24)], atol=1e-4)
    burst = U * (np.arange(T) < 120)[:, None]
    assert np.isfinite(
        jc.identify_markov(burst, states_under(A, B, burst)[:-1] @ C.T, 24).markov
    ).all()
    system = jc.ho_kalman(found.markov, 3)
    assert_allclose(np.sort(np.linalg.eigvals(system.A)), np.linalg.eigvalsh(A), atol=1e-4)
    assert jc.system_distance(system, jc.LinearSystem(A, B, C, D)) < 1e-3


def test_ho_kalman_needs_no_decay():
    system = jc.ho_kalman([0, *(1.2**k + (-0.9) ** k for k in range(4))], 2)
    assert_allclose(np.sort(np.linalg.eigvals(system.A)), [-0.9, 1.2], atol=1e-5)


def test_the_distance_ignores_the_basis_and_has_a_closed_form():
    basis = noise(3, 3) + 2 * np.eye(3)
    other = jc.LinearSystem(basis @ A @ np.linalg.inv(basis), basis @ B, C @ np.linalg.inv(basis))
    assert jc.system_distance(other, jc.LinearSystem(A, B, C)) < 1e-5
    a, b, slow, fast = 0.9995, 0.5, jc.LinearSystem(0.9995, 1, 1), jc.LinearSystem(0.5, 1, 1)
    energy = 1 / (1 - a * a) + 1 / (1 - b * b) - 2 / (1 - a * b)
    assert_allclose(jc.system_distance(slow, fast), energy**0.5, rtol=1e-3)
    assert_allclose(jc.system_distance(jc.LinearSystem(2, 1, 1), fast, steps=3), 1.5)
    with pytest.raises(jc.StabilityError):
        jc.system_distance(jc.LinearSystem(1.001, 1, 1), fast)


@pytest.mark.parametrize("name", jc.excitation.__all__)
def test_excitations_have_unit_power_in_orthogonal_channels(name):
    u = np.array(getattr(jc.excitation, name)(jax.random.key(0), 4000, 3))
    assert_allclose(u.T @ u / 4000, np.eye(3), atol=1e-4 if name == "multisine" else 0.07)
    if name in ("rademacher", "spherical"):
        assert_allclose(np.sum(u**2, axis=1), 3, rtol=1e-5)


def test_a_multisine_is_periodic_and_keeps_to_its_band():
    u = np.array(jc.excitation.multisine(jax.random.key(0), 128, band=(0.5, 1), period=64))[:, 0]
    assert_allclose(u[:64], u[64:])
    assert np.flatnonzero(np.abs(np.fft.rfft(u[:64])) > 1e-3).tolist() == [6, 7, 8, 9, 10]
    with pytest.raises(jc.InputError, match="too few"):
        jc.excitation.multisine(jax.random.key(0), 16, 3, band=(0.5, 1))
