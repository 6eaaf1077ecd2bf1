"""Poles, Gramians, responses and norms, and conversion to the libraries that check them."""

import control
import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.signal
from numpy.testing import assert_allclose

import jaxctrl as jc
from tests.reference import (
    assert_curvature,
    assert_slope,
    direction_at,
    noise,
    random_plant,
    swept_peak,
    with_gradients,
)


def matrices(seed=0, radius=0.9):
    return *random_plant(4, 2, seed, radius), noise(3, 4, seed + 1), noise(3, 2, seed + 2)


@pytest.mark.parametrize("seed", range(4))
def test_analysis_agrees_with_python_control_in_any_units(x64, seed):
    A, B, C, D = matrices(seed)
    peer, d = control.ss(A, B, C, D, 0.1), 10 ** np.random.default_rng(seed).uniform(-4, 4, (4, 1))
    system = jc.LinearSystem(d * A / d.T, d * B, C / d.T, D, dt=0.1)
    assert_allclose(np.poly(jc.poles(system)), np.poly(peer.poles()), atol=1e-10)
    assert_allclose(jc.controllability_matrix(system) / d, control.ctrb(A, B))
    assert_allclose(jc.observability_matrix(system) * d.T, control.obsv(A, C))
    reach, sight = jc.controllability_gramian(system), jc.observability_gramian(system)
    assert_allclose(reach / d / d.T, scipy.linalg.solve_discrete_lyapunov(A, B @ B.T))
    assert_allclose(sight * d * d.T, scipy.linalg.solve_discrete_lyapunov(A.T, C.T @ C))
    impulse = control.impulse_response(peer, 0.1 * np.arange(400)).outputs * 0.1
    assert_allclose(jc.markov_parameters(system, 6), np.moveaxis(impulse, -1, 0)[:6])
    assert_allclose(jc.h2_norm(system), np.linalg.norm(impulse))
    frequencies = np.linspace(0, 30, 7)
    expected = np.moveaxis(peer(np.exp(0.1j * frequencies)), -1, 0)
    assert_allclose(jc.frequency_response(system, frequencies), expected)
    assert_allclose(jc.hinf_norm(system), swept_peak(A, B, C, D), rtol=1e-8)
    assert jc.is_controllable(system) and jc.is_observable(system)


def test_the_highest_peak_is_found_though_it_is_narrow_and_others_ring_longer(x64):
    angles, radii = np.linspace(0.2, 3, 12), np.r_[np.full(11, 1 - 1e-5), 1 - 1e-4]
    turns = [r * scipy.linalg.expm([[0, -a], [a, 0]]) for a, r in zip(angles, radii, strict=True)]
    B = np.kron(np.r_[np.ones(11), 20], [1, 0])[:, None]
    system = jc.LinearSystem(scipy.linalg.block_diag(*turns), B, B.T)
    assert_allclose(jc.hinf_norm(system), 20**2 / 2e-4, rtol=1e-3)


@pytest.mark.parametrize("delayed", [False, True])
def test_a_high_gain_at_the_ends_of_the_band_hides_no_higher_peak(x64, delayed):
    for seed in range(300):
        (A, B), C = random_plant(3 if delayed else 6, 1, seed, 0.9), noise(1, 6, seed + 1)
        if delayed:  # a function of z^2, whose ends are equally high
            A, B = np.eye(6, k=3) + np.kron(np.eye(2, k=-1), A), np.vstack([0 * B, B])
            C[:, 3:] = 0
        turns = np.exp(1j * np.linspace(0, np.pi, 200))[:, None, None]
        sampled = np.abs(C @ np.linalg.solve(turns * np.eye(6) - A, B[None] + 0j)).max()
        assert jc.hinf_norm(jc.LinearSystem(A, B, C)) >= (1 - 1e-7) * sampled


@pytest.mark.parametrize(("norm", "order"), [(jc.h2_norm, 1), (jc.hinf_norm, 2)])
def test_norms_differentiate(x64, norm, order):
    def function(*given):
        return norm(jc.LinearSystem(*given))

    point, options = matrices(1), {"step": 1e-5, "atol": 1e-3, "rtol": 1e-3}
    if order == 2:
        assert_curvature(function, [point], direction_at(point), **options)
    else:
        assert_slope(with_gradients(function), point, direction_at(point), **options)


@pytest.mark.parametrize("measure", [jc.h2_norm, jc.hinf_norm, jc.controllability_gramian])
def test_an_unstable_plant_has_no_norm_or_gramian(measure):
    with pytest.raises(jc.StabilityError, match="unit circle"):
        measure(jc.LinearSystem(1.5, 1))


def test_a_finite_gramian_needs_no_stability():
    assert_allclose(jc.controllability_gramian(jc.LinearSystem(2, 1), steps=3), 1 + 4 + 16)


def test_a_frequency_on_a_pole_is_refused():
    with pytest.raises(jc.InputError, match="a pole lies there"):
        jc.frequency_response(jc.LinearSystem(1, 1), [0, 1])


@pytest.mark.parametrize("gap", [0, 1e-5, 0.1])
def test_two_modes_are_reached_apart_however_small_a_real_gap_is(gap):
    assert jc.is_controllable(jc.LinearSystem(np.diag([0.5, 0.5 + gap]), [[1], [1]])) == (gap > 0)


@pytest.mark.parametrize("hidden", [0, 8])
def test_controllability_is_told_apart_from_rounding_in_float32(hidden):
    for seed in range(10):
        (A, B), U = random_plant(24, 1, seed), np.linalg.qr(noise(24, 24, seed + 1))[0]
        A[:hidden, hidden:] = B[:hidden] = 0
        assert jc.is_controllable(jc.LinearSystem(U @ A @ U.T, U @ B)) == (hidden == 0)


@pytest.mark.parametrize("export", [jc.to_control, jc.to_scipy])
@pytest.mark.parametrize("dt", [None, 0.1, 1])
def test_conversion_keeps_the_plant_and_its_sample_time(x64, export, dt):
    for given in matrices(), matrices()[:3], matrices()[:2]:
        system = jc.LinearSystem(*given, dt=dt)
        assert export(system).dt == (dt or True)
        back = jc.from_statespace(export(system))
        assert (back.dt, back.observes) == (dt, system.observes)
        assert all(np.array_equal(getattr(back, x), getattr(system, x)) for x in "ABCD")


@pytest.mark.parametrize(
    "model",
    [control.ss(-1, 1, 2, 0), scipy.signal.lti([2], [1, 1]), control.tf(2, [1, 1])],
    ids=["python-control", "scipy", "transfer function"],
)
def test_a_continuous_model_must_be_discretised(model):
    for misuse in jc.from_statespace, jc.poles, lambda model: jc.lqr(model, jc.QuadraticCost(1, 1)):
        with pytest.raises(jc.InputError, match=r"from_statespace.*dt="):
            misuse(model)
    system = jc.from_statespace(model, dt=0.5)
    assert_allclose(jc.markov_parameters(system, 2)[1], 2 * (1 - np.exp(-0.5)), rtol=1e-6)


def test_a_filter_with_crowded_poles_has_its_norms_or_the_basis_is_blamed(x64):
    design = scipy.signal.dlti(*scipy.signal.butter(6, 0.05))
    system, companion = jc.from_statespace(design), jc.from_statespace(design.to_ss())
    energy = np.linalg.norm(scipy.signal.lfilter(design.num, design.den, np.eye(1, 2000)[0]))
    assert_allclose(jc.h2_norm(system), energy, rtol=1e-6)
    assert_allclose([jc.hinf_norm(system), jc.hinf_norm(companion)], 1, rtol=1e-6)
    with pytest.raises(jc.JaxctrlError, match="companion form"):
        jc.h2_norm(companion)


def test_a_peak_that_rounding_would_spoil_is_refused_but_a_vanishing_one_is_not():
    with pytest.raises(jc.JaxctrlError, match="companion form"):
        jc.hinf_norm(jc.LinearSystem(*scipy.signal.tf2ss(*scipy.signal.butter(6, 0.05))))
    (A, B), C = random_plant(3, 1, radius=0.9), noise(1, 3)
    difference = scipy.linalg.block_diag(A, A), np.vstack([B, B]), np.hstack([C, -C])
    assert jc.hinf_norm(jc.LinearSystem(*difference)) < 1e-5 * swept_peak(A, B, C, 0)


@pytest.mark.parametrize("spread", [0, 1e-4, 0.1])
def test_lags_in_series_need_no_basis_of_modes(x64, spread):
    rates, angles = 0.5 + spread * np.arange(4), np.linspace(0, 3, 30)

    def response(rates):
        A = np.eye(4) * rates[None] + np.eye(4, k=-1)
        return jc.frequency_response(jc.LinearSystem(A, np.eye(4, 1), np.eye(1, 4, 3)), angles)

    lags = 1 / (np.exp(1j * angles)[:, None] - rates)
    found, slope = jax.jvp(response, (rates,), (np.ones(4),))
    assert_allclose(found[:, 0, 0], lags.prod(axis=1), rtol=1e-7)
    assert_allclose(slope[:, 0, 0], lags.prod(axis=1) * lags.sum(axis=1), rtol=1e-7)


def test_a_state_in_other_units_is_still_controllable():
    assert jc.is_controllable(jc.LinearSystem(np.diag([0.5, 0.6]), [[1e4], [1e-4]]))


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_an_input_in_extreme_units_still_controls(unit):
    assert jc.is_controllable(jc.LinearSystem(np.diag([0.5, 0.6]), [[unit], [unit]]))
