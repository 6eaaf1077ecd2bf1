"""Rollouts, drivers and the online controllers, fed what users really pass."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc
from tests.forms import assert_same, assert_takes_every_form
from tests.reference import integrator, noise, wave

PLANT, COST = integrator()
SENSED, SEEN = jc.LinearSystem(PLANT.A, PLANT.B, [[1, 0]]), jc.OutputCost(jc.QuadraticCost(1, 1))
K, L, W, KEY = np.array([[0.5, 1]]), np.c_[[1, 0.5]], (3 * noise(5, 2)).round(), jax.random.key(0)
SGD = {"optimizer": optax.sgd(1e-3), "memory": 2}


def actions(controller, plant=PLANT, cost=COST, w=W, **options):
    return jc.rollout(plant, controller, cost, w, **options).actions


def driven(observation, applied):
    driver = jc.Driver(jc.GPC(PLANT, COST, **SGD), observation)
    driver.step(observation, applied=applied)
    return driver.step(observation)


def published(disturbance_bound, gradient_bound):
    bounds = {"disturbance_bound": disturbance_bound, "gradient_bound": gradient_bound}
    return jc.paper_gpc(PLANT, COST, steps=100, K=K, **bounds).learner.step_size


def adaptive(exploration):
    controller = jc.AdaptiveGPC(K, COST, KEY, exploration=exploration, **SGD)
    return controller.exploration * np.ones(1)


def squares(window, t):
    return (window**2).sum()


def descended(x0, step_size):
    return jc.ogd_with_memory(squares, x0, steps=3, memory=1, step_size=step_size).losses


def fixed(K, M, offset):
    return actions(jc.DisturbanceActionController(PLANT, K, M, offset))


CASES = {
    "rollout": (
        lambda w, x0: actions(jc.GPC(PLANT, COST, **SGD), w=w, x0=x0),
        {"w": W, "x0": W[0]},
    ),
    "Driver": (driven, {"observation": W[0], "applied": [2]}),
    "GPC": (lambda K: actions(jc.GPC(PLANT, COST, K=K, **SGD), x0=W[0]), {"K": K}),
    "GRC": (
        lambda K, L: actions(jc.GRC(SENSED, SEEN, K=K, L=L, **SGD), SENSED, SEEN),
        {"K": K, "L": L},
    ),
    "AdaptiveGPC": (adaptive, {"exploration": [2]}),
    "paper_gpc": (published, {"disturbance_bound": 2, "gradient_bound": 3}),
    "ogd_with_memory": (descended, {"x0": W[0], "step_size": 0.25}),
    "DisturbanceActionController": (fixed, {"K": K, "M": W[:3, None], "offset": [1]}),
    "Forecast": (lambda values: jc.Forecast(values, 2).read(None, 1), {"values": W[:, 0]}),
}


@pytest.mark.parametrize("name", CASES)
def test_every_form_of_an_array_gives_one_answer_or_is_named(name):
    function, arrays = CASES[name]
    # A row of either is a series of one step.
    series = ("values", "a row"), ("offset", "a row"), ("offset", "a column")
    assert_takes_every_form(function, skip=series, **arrays)


@pytest.mark.parametrize("steps", [0, 1])
def test_the_shortest_runs_of_a_scalar_plant(steps):
    plant, cost = jc.LinearSystem(2, 1), jc.QuadraticCost(1, 1, terminal=3)
    run, gain = jc.rollout(plant, jc.GPC(plant, cost), cost, [1] * steps, x0=1), (1 + 5**0.5) / 2
    assert run.states.shape == (steps + 1, 1) and run.actions.shape == (steps, 1)
    assert_allclose(run.total_cost, [3, 1 + gain**2 + 3 * (3 - gain) ** 2][steps], rtol=1e-5)


@pytest.mark.parametrize(("state", "action"), [(1e-8, 1e6), (1e8, 1e-6), (1e9, 1e9)])
def test_units_of_the_state_and_the_action_do_not_change_a_run(state, action):
    def run(state, action):
        plant = jc.LinearSystem(PLANT.A, PLANT.B * state / action)
        cost = jc.QuadraticCost(np.eye(2) / state**2, 1 / action**2)
        return actions(jc.GPC(plant, cost), plant, cost, state * wave(40, jitter=0.3)) / action

    assert_same(run(state, action), run(1, 1), tolerance=1e-2)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: jc.GPC(PLANT, COST, memory=2.5), "memory"),
        (lambda: jc.GPC(PLANT, COST, memory=0), "memory"),
        (lambda: jc.GPC(PLANT, COST, optimizer=optax.sgd), "optimizer"),
        (lambda: jc.GPC(PLANT, COST, features=W), "features"),
        (lambda: jc.GPC((PLANT.A, PLANT.B), COST), "system"),
        (lambda: jc.GPC(COST, PLANT), "system"),
        (lambda: jc.GPC(PLANT, np.eye(2)), "cost"),
        (lambda: jc.GRC(SENSED, SEEN, np.eye(2)), "noise"),
        (lambda: jc.AdaptiveGPC(K, COST, 0), "key"),
        (lambda: jc.Forecast(np.zeros((0, 2))), "values"),
        (lambda: jc.Spectral(1), "length"),
        (lambda: jc.rollout(PLANT, K, COST, W), "controller"),
        (lambda: jc.rollout(PLANT, jc.GPC, COST, W), "controller"),
        (lambda: jc.rollout(PLANT, jc.LinearController(K), W, COST), "cost"),
        (lambda: jc.rollout(PLANT, jc.LinearController(K), COST, None), "w"),
        (lambda: jc.rollout(PLANT, jc.LinearController(K), COST, W, steps=-1), "steps"),
        (lambda: jc.rollout(PLANT, jc.LinearController(K), COST, W, probe="states"), "probe"),
        (lambda: jc.rollout(PLANT, jc.LinearController(K), COST, W, record=False), "record"),
    ],
)
def test_a_wrong_kind_of_argument_is_named(call, named):
    with pytest.raises(jc.InputError, match=rf"\b{named}\b"):
        call()
