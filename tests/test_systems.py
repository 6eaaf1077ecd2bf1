import jax
import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.linalg
import scipy.signal
from numpy.testing import assert_allclose, assert_array_equal

import jaxctrl as jc
from tests.reference import random_plant


@pytest.mark.parametrize("input_unit", [1, 1e9])
def test_zero_order_hold_matches_scipy(x64, input_unit):
    A, B = random_plant(4, 2)
    expected = scipy.signal.cont2discrete((A, B, np.eye(4), np.zeros((4, 2))), 0.3)
    system = jc.LinearSystem.from_continuous(A, input_unit * B, dt=0.3)
    assert_allclose(system.A, expected[0], rtol=1e-12)
    assert_allclose(system.B, input_unit * expected[1], rtol=1e-12)
    assert system.dt == 0.3


def test_sampling_keeps_the_digits_of_a_fast_mode_beside_a_slow_one():
    A = np.array([[-40, 1], [0, -1e-3]])
    found, expected = jc.LinearSystem.from_continuous(A, [[0], [1]], dt=1).A, scipy.linalg.expm(A)
    assert_allclose(found, expected, rtol=1e-4)
    assert_allclose(found[1, 1], expected[1, 1], rtol=2e-7)


def test_zero_order_hold_differentiates_in_the_step():
    slope = jax.grad(lambda dt: jc.plants.double_integrator(dt).B[0, 0])(0.4)
    assert_allclose(slope, 0.4, rtol=1e-5)  # B[0] = dt^2 / 2


@pytest.mark.parametrize("form", [list, np.array, pd.DataFrame])
def test_ordinary_forms_of_a_matrix_agree(form):
    system = jc.LinearSystem(form([[1, 1], [0, 1]]), form([[0], [1]]))
    assert system.A.dtype == np.float32
    assert_array_equal(system.A, [[1, 1], [0, 1]])


def test_the_matrices_given_decide_what_is_observed():
    assert jc.LinearSystem(1, 1).observes == "state"
    assert jc.LinearSystem(1, 1, C=2).observes == "output"
    assert jc.LinearSystem(1, 1, C=2, D=0).observes == "output"
    assert jc.LinearSystem(1, 1, C=2, D=1).observes == "late output"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((2, 3)), np.ones((2, 1))), r"A has shape \(2, 3\), but needs shape \(n, n\)"),
        ((np.eye(2), np.ones((1, 2))), r"B has shape \(1, 2\), but needs shape \(2, m\)"),
        ((np.eye(2), 1.0), r"B has shape \(\)"),
        ((np.eye(2), np.eye(2), np.ones((1, 3))), r"C has shape \(1, 3\)"),
        (([[1, np.nan], [0, 1]], np.eye(2)), r"A holds nan at index \(0, 1\)"),
        (([[1, 2], [3]], np.eye(2)), "A must be an array"),
        ((1j, 1), "A must be real"),
        ((1, 1, None, None, -0.1), "dt must be positive"),
    ],
)
def test_bad_matrices_are_named(arguments, message):
    with pytest.raises(jc.InputError, match=message):
        jc.LinearSystem(*arguments)


def assert_steps_like(system, derivative, x, u):
    flow = scipy.integrate.solve_ivp(derivative, (0, system.dt), x, rtol=1e-10, atol=1e-12)
    assert_allclose(system.A @ x + system.B @ u, flow.y[:, -1], rtol=1e-7)


def test_mass_spring_chain_obeys_newton(x64):
    mass, stiffness = np.array([1, 2, 3]), np.array([4, 5, 6])

    def derivative(t, x):
        tension = stiffness * np.diff(x[:3], prepend=0) + 0.2 * np.diff(x[3:], prepend=0)
        return np.r_[x[3:], (np.diff(tension, append=0) + np.array([0, 0, 0.7])) / mass]

    chain = jc.plants.mass_spring_chain(
        3, mass=mass, stiffness=stiffness, damping=0.2, actuated=[2]
    )
    assert_steps_like(chain, derivative, np.arange(6.0), np.array([0.7]))


@pytest.mark.parametrize("zones", [1, 3])
def test_thermal_building_balances_heat(x64, zones):
    power = np.arange(1.0, zones + 1)

    def derivative(t, x):
        through_walls = np.diff(150 * np.diff(x), prepend=0, append=0)
        return (through_walls - 100 * x + 1000 * power) / 5e6

    assert_steps_like(jc.plants.thermal_building(zones), derivative, power**2, power)


def test_three_state_benchmark_has_the_published_optimal_cost(x64):
    system = jc.plants.three_state_benchmark()
    P = jc.solve_dare(system.A, system.B, 0.001 * np.eye(3), np.eye(3))
    assert_allclose(np.trace(P), 0.137287166, rtol=1e-8)


def test_plants_refuse_impossible_parameters():
    with pytest.raises(jc.InputError, match="mass must be positive"):
        jc.plants.mass_spring_chain(2, mass=0)
    with pytest.raises(jc.InputError, match="heated must list indices below 2"):
        jc.plants.thermal_building(2, heated=[2])


def test_a_plant_that_varies_in_time_is_sampled_and_stepped_by_each_steps_matrices():
    rates = np.array([1.0, 2, 3])
    system = jc.LinearSystem.from_continuous(-rates[:, None, None], dt=0.1)
    idle = jc.OpenLoop(np.zeros((4, 0)))
    run = jc.rollout(system, idle, jc.L1Cost(), np.zeros(3), x0=1)
    assert_allclose(run.states[1:, 0], np.exp(-0.1 * np.cumsum(rates)), rtol=1e-6)
    with pytest.raises(jc.InputError, match="system covers only 3"):
        jc.rollout(system, idle, jc.L1Cost(), np.zeros(4))
    with pytest.raises(jc.InputError, match="varies in time"):
        jc.poles(system)
