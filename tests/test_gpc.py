"""What the default GPC promises, in float32 unless a test says otherwise."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxctrl as jc
from benchmarks import shared
from tests.reference import (
    integrator,
    lqr_gain,
    needs_data,
    noise,
    policy_response,
    random_plant,
    wave,
)
from tests.reuse import STEPS, function_cost, play, total

ABSOLUTE, EUCLIDEAN = function_cost("absolute"), function_cost("euclidean")
CALM = np.zeros((STEPS, 2))


def straight(target, bend):
    return jc.L1Cost(reference=[target, 0]) + jc.QuadraticCost(bend * np.eye(2), bend)


def over_hindsight(system, cost, w, **options):
    best = jc.best_disturbance_action(system, cost, w, **options)
    return total(system, jc.GPC(system, cost, **options), cost, w) / total(system, best, cost, w)


def burst_over_lqr(before, burst, x0=(0, 0)):
    """GPC's cost and peak state over LQR's, during a burst that follows something else."""
    system, cost = integrator()
    gpc, lqr = (
        play(system, controller, cost, np.r_[before, burst], x0=x0)
        for controller in (jc.GPC(system, cost), jc.lqr(system, cost))
    )
    late = slice(len(before), None)
    peaks = [np.abs(run.states[late]).max() for run in (gpc, lqr)]
    return gpc.costs[late].sum() / lqr.costs[late].sum(), peaks[0] / peaks[1]


def test_it_comes_close_to_the_least_squares_policy():
    (A, B), w = random_plant(3, 2), wave(2000, 3, jitter=0.2)
    offset, jacobian = policy_response(A, B, lqr_gain(A, B), w, memory=3)
    best = np.linalg.lstsq(jacobian, -offset)[1][0]
    system, cost = jc.LinearSystem(A, B), jc.QuadraticCost(np.eye(3), np.eye(2))
    assert offset @ offset > 1.2 * best
    assert total(system, jc.GPC(system, cost, memory=3), cost, w) < 1.03 * best


def test_white_noise_costs_little_more_than_lqr():
    (system, cost), w = integrator(), noise(STEPS)
    baseline = total(system, jc.lqr(system, cost), cost, w)
    assert total(system, jc.GPC(system, cost), cost, w) < 1.02 * baseline


@needs_data
@pytest.mark.parametrize("name", ["vtol_helicopter", "satellite_discrete"])
def test_real_plants_under_measured_weather(name):
    system = shared.plant(name, shared.SUITE[name])
    w = shared.suite_disturbances(system.state_dim, seed=0)["weather"]
    assert over_hindsight(system, shared.unit_cost(system), w) < 1.05


@pytest.mark.parametrize("cost", [ABSOLUTE, EUCLIDEAN, jc.HuberCost(delta=0.3)])
def test_costs_with_kinks_and_straight_parts(cost):
    assert over_hindsight(integrator()[0], cost, wave(STEPS)) < 1.08


def test_a_gain_far_from_lqrs():
    system, w = jc.LinearSystem(0.98, 0.5), 1 + wave(STEPS, 1)
    cost = jc.QuadraticCost(1, 1)
    idle = total(system, jc.LinearController(0), cost, w)
    assert total(system, jc.GPC(system, cost, K=0), cost, w) < idle / 50


@pytest.mark.parametrize("cost", [integrator()[1], ABSOLUTE])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_scaling_the_disturbance_scales_the_run(cost, scale):
    system, w = integrator()[0], np.r_[np.zeros((10, 2)), wave(2990)]
    gpc = jc.GPC(system, cost)
    unit, scaled = (play(system, gpc, cost, factor * w) for factor in (1, scale))
    degree = 1 if cost is ABSOLUTE else 2
    assert_allclose(scaled.total_cost / scale**degree, unit.total_cost, rtol=5e-3)
    assert_allclose(scaled.actions[:50] / scale, unit.actions[:50], atol=1e-3)


@pytest.mark.parametrize(("factor", "shift"), [(1e-8, 0), (1e8, 0), (1, 1e4), (1, 1e8), (1, -10)])
def test_the_costs_unit_and_level_hardly_matter(factor, shift):
    (system, cost), w = integrator(), wave(STEPS)
    rescaled = function_cost("rescaled", factor, shift)
    expected = total(system, jc.GPC(system, cost), cost, w)
    run = play(system, jc.GPC(system, rescaled), rescaled, w)
    assert np.sum(run.states[:-1] ** 2) + np.sum(run.actions**2) < 1.1 * expected


@pytest.mark.parametrize("level", [0, 1e-9, 1e-3])
def test_a_burst_after_a_quiet_start(level):
    cost, peak = burst_over_lqr(level * noise(2700), wave(300))
    assert cost < 0.3 and peak < 1.6


def test_a_burst_after_a_long_silence_that_follows_learning():
    cost, peak = burst_over_lqr(np.r_[wave(500, jitter=0), np.zeros((30_000, 2))], wave(300))
    assert cost < 0.3 and peak < 1.6


def test_rounding_error_from_an_initial_state_is_not_learned():
    cost, peak = burst_over_lqr(np.zeros((2700, 2)), wave(300), x0=(317.3, -41.7))
    assert cost < 0.3 and peak < 1.6


def test_a_channel_that_wakes_up_does_not_upset_the_others():
    cost, peak = burst_over_lqr(wave(2700) * [1, 1e-5], wave(300))
    assert cost < 0.6 and peak < 1.5


def test_states_in_units_far_apart_lose_nothing():
    (system, cost), w, units = integrator(), wave(STEPS), np.array([1e-2, 1e2])
    other = jc.LinearSystem(units[:, None] * np.array(system.A) / units, np.diag(units) @ system.B)
    other_cost = jc.QuadraticCost(np.diag(units**-2), 1)
    expected = total(system, jc.GPC(system, cost), cost, w)
    assert_allclose(total(other, jc.GPC(other, other_cost), other_cost, w * units), expected, 0.01)


@pytest.mark.parametrize("cost", [integrator()[1], ABSOLUTE, EUCLIDEAN])
@pytest.mark.parametrize("x0", [(0, 0), (3.3, -1.7)])
def test_without_disturbance_it_is_lqr(cost, x0):
    (system, unit), w = integrator(), CALM
    expected = play(system, jc.lqr(system, unit), unit, w, x0=x0).actions
    actions = play(system, jc.GPC(system, cost), cost, w, x0=x0).actions
    assert_allclose(actions, expected, atol=1e-6)


@pytest.mark.parametrize("target", [1e-5, 5, 1e5])
@pytest.mark.parametrize(
    "loss", ["set point", "set point, zero at the origin", "set point, absolute"]
)
def test_it_tracks_a_set_point_without_disturbance(loss, target):
    system, cost = integrator()[0], function_cost(loss, target)
    run = play(system, jc.GPC(system, cost), cost, CALM)
    assert_allclose(run.states[401:501, 0], target, rtol=0.02)
    assert run.states[:, 0].max() < 3 * target


@pytest.mark.parametrize("target", np.geomspace(1, 30, 4))
def test_a_cost_that_is_nearly_straight_does_not_cause_a_leap(target):
    system, cost = integrator()[0], straight(target, bend=1e-7)
    run = play(system, jc.GPC(system, cost), cost, np.zeros((500, 2)))
    assert run.states[:, 0].max() < 5 * target


def test_an_optimiser_learns_an_offset_when_the_cost_has_a_reference():
    system, cost = integrator()[0], jc.QuadraticCost(np.eye(2), 1, reference=[2, 0])
    gpc = jc.GPC(system, cost, optimizer=optax.sgd(0.01))
    assert_allclose(play(system, gpc, cost, np.zeros((500, 2))).final.x, [2, 0], atol=1e-3)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(3e-3),
        optax.chain(optax.clip(1.0), optax.sgd(optax.linear_schedule(5e-3, 1e-4, 1000))),
        optax.polyak_sgd(1e-3),
    ],
)
def test_other_optimisers_learn(optimizer):
    (system, cost), w = integrator(), wave(1000)
    baseline = total(system, jc.lqr(system, cost), cost, w)
    assert total(system, jc.GPC(system, cost, optimizer=optimizer), cost, w) < baseline / 3


@pytest.mark.parametrize("pole", [0.5, 0.8, 0.98])
def test_an_optimiser_is_not_misled_by_a_slow_loop(pole):
    n, m = 16, 4
    system, K = jc.LinearSystem(pole * np.eye(n), np.eye(n, m)), np.zeros((m, n))
    cost, w = jc.QuadraticCost(np.diag(np.arange(n) < m), np.eye(m)), np.ones((3000, n))
    gpc = jc.GPC(system, cost, memory=2, K=K, optimizer=optax.sgd(1e-3 * (1 - pole) ** 2))
    gain = 1 / (1 - pole)  # the steady state is gain * (1 + u), and u^2 is charged beside it
    best = m * gain**2 / (1 + gain**2)
    assert_allclose(play(system, gpc, cost, w).costs[-1], best, rtol=0.03)


@pytest.mark.parametrize("optimizer", [None, optax.sgd(1e-3)])
def test_actions_depend_only_on_earlier_disturbances_and_costs(optimizer):
    system, t = integrator()[0], 32  # the default refits at the end of this step

    def actions(w_change, weight):
        cost = jc.AdversarialCost(
            lambda x, u, theta: theta[0] * x @ x + u @ u,
            lambda theta, x, u, now: (jnp.where(now >= t, theta[1], 1.0), theta[1]),
            (1.0, weight),
        )
        w = wave(40) + w_change * (np.arange(40) >= t)[:, None]
        gpc = jc.GPC(system, integrator()[1], optimizer=optimizer)
        return play(system, gpc, cost, w).actions

    for changed in actions(1.0, 1.0), actions(0.0, 9.0):
        assert_array_equal(changed[: t + 1], actions(0.0, 1.0)[: t + 1])
        assert changed[t + 1] != actions(0.0, 1.0)[t + 1]


def test_the_frozen_policy_is_the_one_that_it_plays():
    (A, B), w = random_plant(3, 2), wave(100, 3)
    system, cost = jc.LinearSystem(A, B), jc.L1Cost(reference=[1, 0, 0])
    gpc = jc.GPC(system, cost, memory=4, optimizer=optax.sgd(1e-2))
    final = play(system, gpc, cost, w).final
    fixed = gpc.frozen(final.controller_state)
    assert np.abs(fixed.M).mean() > 1e-3
    expected = np.einsum("imn,in->m", fixed.M, w[:-5:-1]) + fixed.offset - fixed.K @ final.x
    assert_allclose(gpc.act(final.controller_state, final.x, final.t)[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"system": jc.LinearSystem(np.eye(2), [[0], [1]])}, jc.StabilityError, "not stabilisable"),
        ({"K": [[-0.4, -1.2]]}, jc.StabilityError, "K does not stabilise"),
        ({"K": [[0, 0]]}, jc.StabilityError, "K does not stabilise"),
        ({"K": [[0.4], [1.2]]}, jc.InputError, r"K has shape \(2, 1\), but needs shape \(1, 2\)"),
        ({"cost": jc.QuadraticCost(np.eye(3), 1)}, jc.InputError, r"Q has shape \(3, 3\)"),
        ({"memory": 0}, jc.InputError, "memory must be at least 1"),
        ({"optimizer": optax.adam}, jc.InputError, "optimizer must be like"),
        (
            {"system": jc.LinearSystem(np.eye(2) / 2, [[0], [1]], np.eye(2))},
            jc.InputError,
            "outputs",
        ),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    system, cost = integrator()
    with pytest.raises(error, match=message):
        jc.GPC(**({"system": system, "cost": cost} | changes))


def test_a_step_size_that_is_too_large_is_an_error():
    system, cost = integrator()
    with pytest.raises(jc.DivergenceError, match="step size"):
        play(system, jc.GPC(system, cost, optimizer=optax.sgd(1.0)), cost, wave(1000))


def test_a_run_that_starts_at_its_set_point_stays_there():
    system, w = integrator()[0], 0.1 * noise(500)
    for cost in jc.QuadraticCost(np.eye(2), 1, reference=[100, 0]), straight(100, bend=0):
        run = play(system, jc.GPC(system, cost), cost, w, x0=[100, 0])
        assert np.abs(run.states[:, 0] - 100).max() < 2


def test_a_moving_reference_is_followed_as_well_as_lqr_with_preview_does():
    system, w, x0 = integrator()[0], np.zeros((200, 2)), [1, 0]
    reference = np.where(np.arange(200) % 100 < 50, 1, -1)[:, None] * np.array([[1, 0]])
    cost = jc.QuadraticCost(np.eye(2), 1, reference=reference)
    least = total(system, jc.lqr(system, cost, steps=200), cost, w, x0=x0)
    gpc = jc.GPC(system, cost)
    run = play(system, gpc, cost, w, x0=x0)
    assert least <= run.total_cost * 1.0001 < 1.05 * least
    assert total(system, gpc.frozen(run.final.controller_state), cost, w, x0=x0) < 1.05 * least


@pytest.mark.parametrize(("position", "force"), [(100, 1), (1, 1e-3)])
def test_an_l1_cost_is_learned_in_other_units(position, force):
    (system, _), w, D = integrator(), wave(STEPS), np.diag([position, 1])
    unit = jc.L1Cost([1, 1], 1)
    plain = total(system, jc.GPC(system, unit), unit, w)
    other = jc.LinearSystem(D @ system.A @ np.linalg.inv(D), D @ system.B / force)
    cost = jc.L1Cost([1 / position, 1], 1 / force)
    assert total(other, jc.GPC(other, cost), cost, w @ D) < 1.05 * plain


def test_a_gradient_that_is_nan_off_the_kinks_is_an_error():
    system, cost, w = integrator()[0], function_cost("NaN gradient"), wave(STEPS)
    with pytest.raises(jc.DivergenceError, match="gradient"):
        play(system, jc.GPC(system, cost), cost, w)
    with pytest.raises(jc.DivergenceError, match="gradient"):
        jc.best_disturbance_action(system, cost, w)
