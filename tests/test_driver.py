import copy
import itertools
import pickle

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxctrl as jc
from tests.reference import integrator, wave

A, B = np.array([[1.0, 1], [0, 1]]), np.array([[0.0], [1]])
SGD = optax.sgd(1e-2)


def drive(driver, w, x, cost_at=lambda t: None):
    actions = []
    for t, row in enumerate(w):
        actions.append(driver.action)
        x = A @ x + B @ driver.action + row
        driver.step(x, cost=cost_at(t))
    return np.array(actions)


def test_a_numpy_plant_continues_a_rollout(x64):
    (system, cost), w = integrator(), wave(80)
    gpc = jc.GPC(system, cost)
    first, whole = (
        jc.rollout(system, gpc, cost, w[:40]),
        drive(jc.Driver(gpc, [0, 0]), w, np.zeros(2)),
    )
    assert_allclose(whole[:40], first.actions, atol=1e-8)
    x = np.asarray(first.final.x)
    driver = jc.Driver(gpc, x, controller_state=first.final.controller_state, t=40)
    assert_allclose(drive(driver, w[40:], x), whole[40:], atol=1e-8)
    assert driver.t == 80


def test_a_rig_reveals_costs_without_compiling_again(x64, compilations):
    system, _ = integrator()
    w, targets = wave(40), wave(40)[::-1]
    expected = jc.rollout(
        system, jc.GPC(system, optimizer=SGD), jc.L1Cost(reference=targets), w
    ).actions
    for _ in range(2):
        compilations.clear()
        driver = jc.Driver(jc.GPC(system, optimizer=SGD), [0, 0])
        actions = drive(driver, w, np.zeros(2), lambda t: jc.L1Cost(reference=targets[t]))
    assert_allclose(actions, expected, atol=1e-8)
    assert not compilations


def test_the_applied_action_is_what_the_controller_learns_from(compilations):
    driver = jc.Driver(jc.GPC(*integrator()), [5, 0])
    driver.step([5.25, -0.5], applied=-0.5)
    assert_array_equal(driver.controller_state.recall.recent[:2], [0.25, 0])
    compilations.clear()
    driver.step([4, -1])
    assert not compilations, "only the first step compiles"


def test_a_refused_step_loses_nothing():
    system, cost = integrator()
    driver, twin = (jc.Driver(jc.GPC(system, optimizer=SGD), [1, 0]) for _ in range(2))
    refusals = {"holds nan": [np.nan, 0], "holds inf": [1e39, 0]}
    refusals |= {"shape": [1.0], "reveal one": [1.0, 0]}
    for (message, observation), form in itertools.product(refusals.items(), (list, np.array)):
        with pytest.raises(jc.InputError, match=message):
            driver.step(form(observation))
    assert_array_equal(driver.step([2, 1], cost=cost), twin.step([2, 1], cost=cost))
    assert driver.t == 1


def test_a_copy_goes_on_as_the_original_does():
    driver = jc.Driver(jc.lqr(*integrator()), [1, 0])
    twins = copy.deepcopy(driver), pickle.loads(pickle.dumps(driver))
    assert_array_equal([twin.step([2, 1]) for twin in twins], [driver.step([2, 1])] * 2)


def test_a_driver_stops_where_its_cost_does():
    system, _ = integrator()
    cost = jc.L1Cost(reference=np.ones((1, 2)))
    driver = jc.Driver(jc.GPC(system, cost, optimizer=SGD, offset=False), [0, 0])
    driver.step([0, 0])
    with pytest.raises(jc.InputError, match="covers only 1"):
        driver.step([0, 0])


def test_an_action_that_is_not_finite_never_reaches_the_plant():
    with pytest.raises(jc.DivergenceError, match="not finite"):
        jc.Driver(jc.LinearController(1e30), 1e30)


def test_a_python_number_in_the_state_does_not_compile_each_step(compilations):
    class Counter(jc.Controller):
        def init(self):
            return 0

        def act(self, state, observation, t):
            return state * observation, state + 1

    driver = jc.Driver(Counter(), 2.0)
    driver.step(2.0)
    compilations.clear()
    assert [driver.step(2.0)[0] for _ in range(3)] == [4, 6, 8]
    assert not compilations


def test_a_long_schedule_is_read_at_the_right_step():
    actions = np.arange(20_000.0)[:, None]
    driver = jc.Driver(jc.OpenLoop(actions), 0.0, t=12_345)
    assert driver.step(0.0) == 12_346
