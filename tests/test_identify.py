"""`identify`, mostly on records of one shape, so that it compiles once."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.signal
from numpy.testing import assert_allclose

import jaxctrl as jc
from benchmarks import measured
from tests.reference import (
    assert_lowers_in_full_precision,
    impulse_response,
    needs_data,
    noise,
    spectral_radius,
    stable_plant,
    states_under,
)

T = 600
A, B, C = stable_plant(3, 2, 2)
U = noise(T, 2, seed=1)


def outputs(u=U, A=A, process=0.0, sensor=0.05, x0=0, seed=0):
    states = states_under(A, B, u, process * noise(len(u), 3, seed + 10), x0)
    return states[:-1] @ C.T + sensor * noise(len(u), 2, seed + 20)


def miss(system, A=A, count=30):
    """The relative error in the impulse response."""
    truth = impulse_response(A, B, C, count)
    found = impulse_response(system.A, system.B, system.C, count)
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


def with_pole(pole):
    values, basis = np.linalg.eigh(A)
    return basis * [*values[:2], pole] @ basis.T


def test_a_clean_record_gives_the_plant_its_offsets_and_its_start():
    y = outputs(sensor=0, x0=np.array([9, -7, 5])) + np.array([100, -3])
    model = jc.identify(U + 2, y, 3)
    assert miss(model.system) < 1e-4
    assert_allclose(model.system.D, 0, atol=1e-4)
    assert_allclose(model.predict(U + 2, model.initial_states[0]), y, atol=2e-3)
    assert_allclose(model.predict(U + 2, model.initial_state(U + 2, y)), y, atol=2e-3)


def test_units_do_not_matter_even_beyond_float32():
    y, u_unit, y_unit = outputs(), np.array([1e-6, 1e5]), np.array([1e7, 1e-3])
    plain, scaled = jc.identify(U, y, 3), jc.identify(U * u_unit, y * y_unit + [0, 1e5], 3)
    expected = jc.markov_parameters(plain.system, 9)
    found = jc.markov_parameters(scaled.system, 9) * u_unit[None, None] / y_unit[None, :, None]
    assert_allclose(found, expected, atol=1e-3)
    assert_allclose(scaled.score(U * u_unit, y * y_unit + [0, 1e5]), plain.score(U, y), atol=0.01)


def test_the_order_is_chosen_and_the_score_is_the_fit_on_other_data():
    model = jc.identify(U, outputs())
    assert model.order == 3 and model.singular_values[2] > 1.5 > model.singular_values[3]
    u = noise(T, 2, seed=2)
    y, truth = (outputs(u, sensor=sensor, x0=4, seed=1) for sensor in (0.05, 0))
    best = 100 * (1 - np.linalg.norm(y - truth, axis=0) / np.linalg.norm(y - y.mean(0), axis=0))
    assert_allclose(model.score(u, y), best, atol=0.2)


@pytest.mark.parametrize(
    "missing",
    [noise(T, 2, seed=3) > 0, np.arange(T) % 2 == 0, np.abs(np.arange(T) - 300) < 120],
    ids=["scattered", "alternate", "long"],
)
def test_gaps_are_left_out(missing):
    y = outputs()
    y[missing] = np.nan
    assert miss(jc.identify(U, y, 3).system) < 0.01


@pytest.mark.parametrize("pole", [0.999, 1.0])
def test_a_slow_plant_gets_a_stable_model(pole):
    for seed in range(6):
        y = outputs(U + 0.1, with_pole(pole), process=0.1, seed=seed)
        system = jc.identify(U + 0.1, y, 3).system
        assert spectral_radius(np.float64(system.A)) < 1 and miss(system, with_pole(pole)) < 0.06


def test_a_record_that_grows_gets_an_unstable_model():
    system = jc.identify(U, outputs(A=with_pole(1.01), process=0.05), 3).system
    assert_allclose(spectral_radius(system.A), 1.01, atol=1e-3)


def test_a_mode_on_or_just_beyond_the_unit_circle_is_still_simulated():
    double = np.array([[1, 0.01, 0], [0, 1, 0], [0, 0, 0.5]])
    for plant in double, with_pole(1.002), with_pole(1.005):
        for seed in range(4):
            y = outputs(u := noise(T, 2, seed), plant, seed=seed)
            # A stable model is kept while it leaves under a thousandth of the variance.
            assert jc.identify(u, y, 3).score(u, y).mean() > 100 * (1 - 1e-3**0.5)


def test_late_steps_excite_the_plant():
    u = 1.0 * (np.arange(T)[:, None] >= [40, T - 40])
    assert miss(jc.identify(u, outputs(u, sensor=1e-3), 3).system) < 0.01


def test_a_plant_outside_the_model_class_gets_the_least_simulation_error():
    wide = stable_plant(8, 2, 2, radius=0.97)
    y = states_under(*wide[:2], U)[:-1] @ wide[2].T + 0.01 * noise(T)
    model = jc.identify(U, y, 3)

    def misfit(A, B):
        simulated = states_under(A, B, U - model.input_offset, x0=np.array(model.initial_states[0]))
        direct = (U - model.input_offset) @ np.array(model.system.D).T + model.output_offset
        return np.mean(((simulated[:-1] @ np.array(model.system.C).T + direct - y) / y.std(0)) ** 2)

    found = np.float64(model.system.A), np.float64(model.system.B)
    nearby = [misfit(found[0] + 0.01 * noise(3, 3, k), found[1]) for k in range(20)]
    assert misfit(*found) < min(nearby) and spectral_radius(found[0]) < 1


def test_the_noise_model_makes_lqg_nearly_optimal():
    truth = jc.GaussianNoise(0.25 * np.eye(3), 0.09 * np.eye(2))
    model = jc.identify(U, outputs(process=0.5, sensor=0.3), 3)
    plant = jc.LinearSystem(A, B, C)

    def on_outputs(system):
        return jc.QuadraticCost(system.C.T @ system.C, 0.1 * np.eye(2))

    learned, best = (
        jc.expected_cost(
            plant, jc.lqg(x, on_outputs(x), y, current=False), on_outputs(plant), truth
        )
        for x, y in [(model.system, model.noise), (plant, truth)]
    )
    assert best <= learned < 1.02 * best


def test_an_unstable_plant_under_feedback():
    unstable, x = with_pole(1.1), np.zeros(3)
    gain = np.linalg.pinv(B) @ (unstable - A) @ np.linalg.pinv(C)
    gain = next(k * gain for k in (1, 2, 3) if spectral_radius(unstable - k * B @ gain @ C) < 0.97)
    u, y = U.copy(), 0.05 * noise(T, 2, seed=4)
    for t, w in enumerate(0.05 * noise(T, 3, seed=5)):
        y[t] += C @ x
        u[t] -= gain @ y[t]
        x = unstable @ x + B @ u[t] + w
    model = jc.identify(u, y, 3, closed_loop=True)
    assert miss(model.system, unstable, count=10) < 0.02 and model.system.observes == "output"
    with pytest.raises(jc.InputError, match="Pass closed_loop=True"):
        jc.identify(u, y, 3)
    with pytest.warns(UserWarning, match="closed_loop=True"):
        assert spectral_radius(jc.identify(u, y, 3, closed_loop=False).system.A) < 1


def test_feedback_is_not_taken_for_feedthrough_nor_coloured_inputs_for_feedback():
    gain = np.linalg.pinv(B) @ A @ np.linalg.pinv(C)
    x, u, y = np.zeros(3), U.copy(), 0.5 * noise(T, 2, seed=4)
    for t, w in enumerate(0.5 * noise(T, 3, seed=5)):
        y[t] += C @ x
        u[t] -= gain @ y[t]
        x = A @ x + B @ u[t] + w
    with pytest.raises(jc.InputError, match="Pass closed_loop=True"):
        jc.identify(u, y, 3)
    assert miss(jc.identify(u, y, 3, closed_loop=True).system) < 0.1
    D = noise(2, 2)
    for u in U, scipy.signal.lfilter([1], [1, -0.9], U, axis=0), np.sign(U[::20]).repeat(20, 0):
        assert_allclose(jc.identify(u, outputs(u) + u @ D.T, 3).system.D, D, atol=0.02)


def test_feedback_through_an_integrator_is_refused_too():
    gain = np.linalg.pinv(B) @ A @ np.linalg.pinv(C) / 2
    slow = 0.05 * np.linalg.inv(C @ np.linalg.solve(np.eye(3) - A, B))
    x, u, y = np.zeros(3), U.copy(), 0.5 * noise(T, 2, seed=4)
    for t, w in enumerate(0.5 * noise(T, 3, seed=5)):
        y[t] += C @ x
        u[t] -= gain @ y[t] + slow @ y[: t + 1].sum(axis=0)
        x = A @ x + B @ u[t] + w
    with pytest.raises(jc.InputError, match="Pass closed_loop=True"):
        jc.identify(u, y, 3)
    with pytest.raises(jc.InputError, match="feedthrough cannot be told"):
        jc.identify(u, y, 3, feedthrough=True, closed_loop=True)


@pytest.mark.parametrize(("process", "sensor"), [(0, 0), (0, 0.05), (0.3, 0.1)])
def test_feedthrough_is_kept_only_if_the_record_shows_it(process, sensor):
    smooth = np.array(jc.excitation.multisine(jax.random.key(1), T, 2, band=(0, 1), period=100))
    for u in U, smooth:
        y = outputs(u, process=process, sensor=sensor)
        assert jc.identify(u, y, 3).system.observes == "output"
        assert jc.identify(u, y, 3, feedthrough=True).system.observes == "late output"
    y = outputs(process=process, sensor=sensor) + 0.1 * U
    assert_allclose(jc.identify(U, y, 3).system.D, 0.1 * np.eye(2), atol=0.05)


def test_experiments_of_different_lengths_have_their_own_starts():
    pieces = np.split(U, [40, 300, 310])
    ys = [outputs(u, sensor=0, x0=5 * noise(1, 3, k)[0]) for k, u in enumerate(pieces)]
    model = jc.identify(pieces, ys, 3, feedthrough=False)
    assert miss(model.system) < 1e-4
    assert_allclose(model.predict(pieces[2], model.initial_states[2]), ys[2], atol=1e-3)
    assert_allclose(model.score(pieces, ys), 100, atol=0.01)


def test_pandas_gives_names_and_the_sample_time():
    index = pd.date_range("2020", periods=T, freq="250ms")
    u = pd.DataFrame(U, index, ["heat", "flow"])
    y = pd.DataFrame(outputs(), index, ["top", "base"]).astype("Float64")
    y.iloc[7, 0] = pd.NA
    model = jc.identify(u, y, 3)
    assert model.system.dt == 0.25 and miss(model.system) < 0.01
    assert_allclose(model.predict(u[["flow", "heat"]]), model.predict(U.tolist()))
    with pytest.raises(jc.InputError, match="columns"):
        model.predict(y)
    with pytest.raises(jc.InputError, match="even steps"):
        jc.identify(u.drop(index[9]), y.drop(index[9]), 3)
    with pytest.raises(jc.InputError, match="sample time"):
        model.predict(u[::2])
    with pytest.raises(jc.InputError, match="different indexes"):
        jc.identify(u[1:], y[:-1], 3)


SINE = np.sin(np.float32(0.3) * np.arange(T, dtype=np.float32))


@pytest.mark.parametrize(
    ("u", "y", "order", "cause"),
    [
        (U[:20], outputs()[:20], 3, "Too few samples"),
        (U, outputs(), 150, "Too few samples"),
        (U.T, outputs().T, 3, "first axis"),
        (U, outputs()[1:], 3, "lengths do not match"),
        ([U, U], [outputs()], 3, "lengths do not match"),
        (np.where(U > 2, np.nan, U), outputs(), 3, "inputs holds nan"),
        (U * [1, 0] + 0.1, outputs(), 3, "Channel 1 of inputs is constant"),
        (U, outputs() * [np.nan, 1], 3, "Channel 0 of outputs"),
        (np.c_[U[:, 0], SINE], outputs(), 3, "Input 1 does not excite"),
        (np.c_[U[:, 0], SINE], outputs(), None, "Input 1 does not excite"),
        (U[:, [0, 0]] * [1, 2], outputs(), 3, "combination"),
        (np.c_[U[:, 0], np.roll(U[:, 0], 1)], outputs(), 3, "perhaps delayed"),
        (U[:60, None] + 0 * U[:10], outputs().reshape(60, 10, 2), 3, "does not excite"),
        (U, np.where(np.arange(T)[:, None] < 5, outputs(), np.nan), 3, "not missing"),
        (list(U.reshape(-1, 10)), list(U.reshape(-1, 10)), 3, "could be 120 experiments"),
        (U, outputs(sensor=0), 4, "cannot support order 4: 3 states"),
    ],
)
def test_a_record_that_cannot_give_the_model_is_refused(u, y, order, cause):
    with pytest.raises(jc.InputError, match=cause):
        jc.identify(u, y, order)


def test_a_batch_equals_eager_calls_and_a_bad_record_fails_alone():
    gappy = np.where(noise(T, 2, seed=3) > 1, np.nan, outputs())
    us, ys = np.stack([U, U, 0 * U]), np.stack([gappy, np.tanh(outputs() / 4), outputs()])
    batch = jax.jit(jax.vmap(lambda u, y: jc.identify(u, y, 3).predict(U)))(us, ys)
    for k in range(2):
        assert_allclose(batch[k], jc.identify(U, ys[k], 3, feedthrough=True).predict(U), atol=0.02)
    assert np.isnan(batch[2]).all()


def test_it_lowers_for_accelerators_and_refuses_what_cannot_be_traced():
    y = np.float32(outputs())
    assert_lowers_in_full_precision(lambda y: jc.identify(U, y, 3).system.A, y)
    with pytest.raises(jc.InputError, match="no derivative"):
        jax.grad(lambda y: jc.identify(U, y, 3).system.A.sum())(y)
    with pytest.raises(jc.InputError, match="must be given"):
        jax.jit(lambda y: jc.identify(U, y))(y)


@needs_data
@pytest.mark.filterwarnings("ignore:This record looks like")
@pytest.mark.parametrize("name", ["ball_beam", "robot_arm"])
def test_measured_records_fit_as_well_as_with_the_best_peer(name):
    (order, peers), (u, y, score) = measured.RECORDS[name], measured.split(name)
    system = jc.identify(u[:, 0], y[:, 0], order).system
    assert score(system.A, system.B, system.C, system.D) > np.nanmax(peers) - 1
    assert spectral_radius(np.float64(system.A)) < 1


def test_padding_that_overflows_an_unstable_model_does_not_stop_its_refinement():
    def logged(steps, seed):
        x, rows = 0, []
        for sensor, probe, push in np.random.default_rng(seed).standard_normal((steps, 3)):
            y = x + 0.3 * sensor
            rows.append((u := probe - 1.7 * y, y))
            x = 2 * x + u + 0.1 * push
        return np.split(np.array(rows), 2, axis=1)

    u, y = map(list, zip(logged(250, 0), logged(260, 1), strict=True))
    assert_allclose(jc.identify(u, y, 1, closed_loop=True).system.A, 2, atol=0.05)
