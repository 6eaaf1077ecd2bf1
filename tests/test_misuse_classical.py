"""Classical design, analysis and filtering, fed what users really pass."""

import control
import numpy as np
import pytest
import scipy.linalg
import scipy.signal
from numpy.testing import assert_allclose

import jaxctrl as jc
from tests.forms import assert_same, assert_takes_every_form
from tests.reference import lqr_gain, noise, swept_peak

# One size throughout, so that each function compiles once.
A, B, C, D = np.array([[0.5, 1], [-0.25, 0.5]]), np.c_[[1.0, 2]], np.array([[1.0, -1]]), np.eye(1)
Q, R, Y, U = np.array([[2.0, 1], [1, 3]]), np.eye(1), noise(5, 1).round(), noise(5, 1, 1)
K, ANGLES = lqr_gain(A, B), np.linspace(0, 3, 30)
PLANT, COST = jc.LinearSystem(A, B, C), jc.QuadraticCost(Q, R)
NOISE = jc.GaussianNoise(Q, R, [1, 2], Q)
FILTERS = jc.kalman_filter, jc.kalman_predictor, jc.kalman_smoother


def analysed(A, B, C, D):
    system = jc.LinearSystem(A, B, C, D)
    return system.A, system.B, system.C, system.D, jc.h2_norm(system), jc.to_scipy(system).A


def sampled(A, B, dt):
    system = jc.LinearSystem.from_continuous(A, B, dt=dt)
    return system.A, system.B


def estimated(outputs, inputs):
    return [method(PLANT, NOISE, outputs, inputs) for method in FILTERS]


def guarded(level, disturbance_matrix):
    return jc.hinf(PLANT, COST, level=level, disturbance_matrix=disturbance_matrix)


def pid(kp, ki, kd, reference, dt, filter_time):
    return jc.PID(kp, ki, kd, reference=reference, dt=dt, filter_time=filter_time)


CALLS = [
    (jc.solve_dare, {"A": A, "B": B, "Q": Q, "R": R, "S": B / 4}),
    (jc.solve_lyapunov, {"A": A, "Q": Q}),
    (jc.strong_stability, {"A": A, "B": B, "K": K}),
    (analysed, {"A": A, "B": B, "C": C, "D": D}),
    (sampled, {"A": A, "B": B, "dt": 2}),
    (jc.GaussianNoise, {"process": Q, "measurement": R, "initial_mean": [1, 2]}),
    (jc.GaussianNoise, {"initial_covariance": Q}),
    (jc.LinearController, {"K": K, "offset": [1]}),
    (pid, {"kp": C, "ki": C, "kd": C, "reference": [1, 2], "dt": 1, "filter_time": 2}),
    (guarded, {"level": 50, "disturbance_matrix": np.eye(2)}),
    (lambda frequencies: jc.frequency_response(PLANT, frequencies), {"frequencies": ANGLES}),
    (estimated, {"outputs": Y, "inputs": U}),
]


@pytest.mark.parametrize(("function", "arrays"), CALLS, ids=[" ".join(x) for _, x in CALLS])
def test_every_form_of_array_is_read_or_refused(function, arrays):
    # A column of references, or of offsets, is a series in time.
    skip = [("outputs", "NaN"), ("offset", "a column"), ("offset", "a row"), ("reference", "a row")]
    # The first matrix sets the sizes, so the refusal of its transpose names the next one.
    skip += [(name, "transposed") for name in list(arrays)[:1] if name in ("K", "kp")]
    assert_takes_every_form(function, skip=skip, **arrays)


def invariants(state, action, output):
    """Every result for the plant in these units, converted back to the plain ones."""
    d, both = np.c_[state], np.outer(state, state)
    plant = d * A / d.T, d * B / action, output * C / d.T
    system, cost = jc.LinearSystem(*plant), jc.QuadraticCost(Q / both, R / action**2)
    model = jc.GaussianNoise(Q * both, R * output**2, d[:, 0] * [1, 2], Q * both)
    gain, to_gain = output / action, d.T / action
    continuous, lqg = jc.LinearSystem.from_continuous(*plant, dt=2), jc.lqg(system, cost, model)
    robust, half = jc.hinf(system, cost, disturbance_matrix=np.diag(state)), plant[1] / 2
    results = {
        "dare": (jc.solve_dare(*plant[:2], cost.Q, cost.R, 0 * B), both),
        "lyapunov": (jc.solve_lyapunov(plant[0], model.process), 1 / both),
        "lqr": (lqg.K, to_gain),
        "finite lqr": (jc.lqr(system, cost, steps=1 + len(Y)).K[0], to_gain),
        "filter gain": (lqg.filter_gain, output / d),
        "expected cost": (jc.expected_cost(system, lqg, cost, model), 1),
        "level": (robust.level, 1),
        "response": (jc.frequency_response(system, ANGLES), 1 / gain),
        "h2": (jc.h2_norm(system), 1 / gain),
        "peak": (jc.hinf_norm(system), 1 / gain),
        "distance": (
            jc.system_distance(system, jc.LinearSystem(plant[0], half, plant[2])),
            1 / gain,
        ),
        "markov": (jc.markov_parameters(system, 3), 1 / gain),
        "poles": (np.abs(jc.poles(system)), 1),
        "reach": (jc.controllability_gramian(system), action**2 / both),
        "sight": (jc.observability_gramian(system), both / output**2),
        "krylov": (jc.controllability_matrix(system), action / d),
        "ranks": ([jc.is_controllable(system), jc.is_observable(system)], 1),
        "sampled A": (continuous.A, d.T / d),
        "sampled B": (continuous.B, action / d),
    }
    for method in FILTERS:
        results[method.__name__] = method(system, model, output * Y, action * U).means, 1 / d.T
    return {
        name: np.asarray(found) * np.asarray(unit, float) for name, (found, unit) in results.items()
    }


def test_the_plain_units_give_what_scipy_does():
    found, peer = invariants(np.ones(2), 1, 1), control.ss(A, B, C, 0, 1)
    flow = scipy.linalg.expm(2 * np.block([[A, B], [np.zeros(3)]]))
    expected = {
        "dare": scipy.linalg.solve_discrete_are(A, B, Q, R),
        "lyapunov": scipy.linalg.solve_discrete_lyapunov(A, Q),
        "lqr": lqr_gain(A, B, Q, R),
        "response": peer(np.exp(1j * ANGLES)).reshape(-1, 1, 1),
        "peak": swept_peak(A, B, C, 0),
        "distance": np.linalg.norm(scipy.signal.dimpulse((A, B, C, 0, 1), n=200)[1]) / 2,
        "ranks": np.ones(2),
        "sampled A": flow[:2, :2],
        "sampled B": flow[:2, 2:],
    }
    assert_same({name: found[name] for name in expected}, expected)


@pytest.mark.parametrize(
    ("state", "action", "output"),
    [
        ([1e12, 1e12], 1e12, 1e12),
        ([1e-12, 1e-12], 1e-12, 1e-12),
        ([1e12, 1e12], 1, 1),
        ([1e-12, 1e-12], 1, 1),
        ([1e6, 1e-6], 1, 1),
        ([1, 1e12], 1, 1),
        ([1e-12, 1], 1, 1),
        ([1, 1], 1e12, 1),
        ([1, 1], 1e-12, 1),
        ([1, 1], 1, 1e12),
        ([1, 1], 1, 1e-12),
    ],
    ids=str,
)
def test_extreme_units_give_the_rescaled_answer_in_float32(state, action, output):
    found, expected = invariants(np.array(state), action, output), invariants(np.ones(2), 1, 1)
    for name in expected:
        assert_same(found[name], expected[name], 3e-3 if name == "level" else 1e-4, name)


def test_a_scalar_plant_has_its_closed_forms():
    system = jc.LinearSystem(0.6, 2, 3, 4)
    assert_allclose(jc.frequency_response(system, 0), [[19]], rtol=1e-6)
    assert_allclose(jc.h2_norm(system), 8.5, rtol=1e-6)
    assert_allclose(jc.observability_matrix(system), [[3]])
    assert_allclose(sampled(-1, 1, np.log(2)), np.full((2, 1, 1), 0.5), rtol=1e-6)


@pytest.mark.parametrize("steps", [0, 1])
def test_the_shortest_horizons(steps):
    assert jc.markov_parameters(PLANT, steps).shape == (steps, 1, 1)
    assert jc.frequency_response(PLANT, ANGLES[:steps]).shape == (steps, 1, 1)
    assert_allclose(jc.controllability_gramian(PLANT, steps=steps), steps * B @ B.T)
    loop = (
        jc.LinearSystem(A, B),
        jc.LinearController(0 * K),
        COST,
        jc.GaussianNoise(Q, None, [1, 2]),
    )
    assert_allclose(jc.expected_cost(*loop, steps=steps), steps * 18)


TAKE_STEPS = [
    lambda steps: jc.lqr(PLANT, COST, steps=steps),
    lambda steps: jc.lqg(PLANT, COST, NOISE, steps=steps),
    lambda steps: jc.system_distance(PLANT, PLANT, steps=steps),
    lambda steps: jc.markov_parameters(PLANT, steps),
    lambda steps: jc.observability_gramian(PLANT, steps=steps),
]


@pytest.mark.parametrize("steps", [-1, 2.5, np.inf, "3"])
def test_steps_must_be_a_count(steps):
    for call in TAKE_STEPS:
        with pytest.raises(jc.InputError, match="steps"):
            call(steps)


TAKE_A_SYSTEM = [
    *(jc.poles, jc.h2_norm, jc.hinf_norm, jc.to_control, jc.to_scipy),
    *(jc.is_controllable, jc.controllability_matrix, jc.controllability_gramian),
    *(jc.is_observable, jc.observability_matrix, jc.observability_gramian),
    lambda system: jc.markov_parameters(system, 3),
    lambda system: jc.frequency_response(system, ANGLES),
    lambda system: jc.system_distance(PLANT, system),
    lambda system: jc.steady_state_kalman(system, NOISE),
    lambda system: jc.kalman_filter(system, NOISE, Y),
    lambda system: jc.lqg(system, COST, NOISE),
    lambda system: jc.expected_cost(system, jc.PID(1), COST, NOISE),
    *(lambda x, f=f: f(x, COST) for f in (jc.lqr, jc.hinf, jc.least_hinf_level)),
]


@pytest.mark.parametrize("system", [A, (A, B), None, COST, jc.LinearSystem([A, A], B, C)])
def test_a_system_of_the_wrong_kind_is_named(system):
    for call in TAKE_A_SYSTEM:
        with pytest.raises(jc.InputError, match="system"):
            call(system)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jc.PID(1, 0.1), "need dt"),
        (lambda: jc.lqr(PLANT, Q), "cost must be"),
        (lambda: jc.lqr(PLANT, jc.QuadraticCost(1, 1)), "Q has shape"),
        (lambda: jc.lqg(PLANT, COST, Q), "noise must be"),
        (lambda: jc.hinf(PLANT, COST, level=0), "level must be positive"),
        (lambda: jc.expected_cost(PLANT, K, COST, NOISE), "controller"),
        (lambda: jc.from_statespace((A, B, C, D)), "model must"),
        (lambda: jc.from_statespace(control.tf([1, 0, 0], [1, 1]), dt=1), "model"),
        (lambda: jc.from_statespace(control.tf(2, 1), dt=1), "states"),
        (lambda: jc.LinearSystem(A, B, dt=True), "dt is True"),
        (lambda: jc.LinearSystem.from_continuous(A, B, dt=1e3), "dt"),
        (lambda: jc.solve_lyapunov(np.eye(0), np.eye(0)), "states"),
        (lambda: jc.solve_dare(A, np.eye(2, 0), Q, np.eye(0)), "inputs"),
        (lambda: jc.strong_stability(A, np.eye(2, 0), np.eye(0, 2)), "inputs"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(jc.InputError, match=message):
        call()
