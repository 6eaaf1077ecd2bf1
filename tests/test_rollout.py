"""The loop's contract, with small controllers and plants written against the public protocols."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxctrl as jc
from jaxctrl import disturbances as d
from tests.reference import OPTIMISED, integrator, noise, total, wave
from tests.reuse import STEPS, play

KEY, SGD = jax.random.key(0), optax.sgd(1e-3)


class Echo(jc.Controller):
    """Plays one more than the last late output."""

    accepts = ("late output",)

    def init(self):
        return jnp.zeros(1)

    def act(self, state, observation, t):
        assert observation is None
        return state + 1, state

    def update(self, state, feedback):
        assert feedback.next_observation is None
        return feedback.observation


class Proportional(jc.Controller):
    def act(self, state, observation, t):
        return -0.1 * observation, state


class NoisySensor(jc.Disturbance):
    def step(self, state, zero, x, u, t):
        return zero, state

    def initial_state(self, state, zero):
        return zero + 7

    def corrupt(self, state, observation, t):
        return observation + t


def test_a_run_matches_a_numpy_loop():
    (system, cost), w, K = integrator(), noise(30), np.array([[0.4, 1.2]])
    run = jc.rollout(system, jc.LinearController(K), cost, w, x0=[1, -1])
    states = [np.array([1, -1])]
    for row in w:
        states.append((system.A - system.B @ K) @ states[-1] + row)
    x = np.array(states[:-1])
    assert_allclose(run.states, states, atol=1e-5)
    assert_allclose(run.actions, -x @ K.T, atol=1e-5)
    assert_allclose(run.costs, (x**2).sum(1) + ((x @ K.T) ** 2).sum(1), rtol=1e-4)
    assert_allclose(run.total_cost, run.costs.sum(), rtol=1e-6)


def test_a_controller_sees_noisy_outputs_and_not_the_state():
    plant = jc.LinearSystem(np.eye(2) / 2, [[0], [1]], C=[[1, 1]])
    record = "states", "actions", "observations"
    run = jc.rollout(plant, Proportional(), jc.L1Cost(), 2 * NoisySensor(), steps=5, record=record)
    assert_array_equal(run.states[0], [7, 7])
    assert_allclose(run.observations[:, 0], run.states[:-1].sum(1) + np.arange(5))
    assert_allclose(run.actions, -0.1 * run.observations)


def test_a_late_output_arrives_after_the_action():
    plant, w = jc.LinearSystem(0, 1, C=10, D=2), np.zeros(3)
    assert_array_equal(jc.rollout(plant, Echo(), jc.L1Cost(), w).actions[:, 0], [1, 3, 17])
    driver = jc.Driver(Echo())
    assert [driver.action[0], driver.step(2)[0], driver.step(16)[0]] == [1, 3, 17]


def test_a_controller_that_needs_other_observations_is_refused():
    cost, w, gain = jc.L1Cost(), np.zeros(3), jc.LinearController(0.5)
    for plant, controller in [
        (jc.LinearSystem(1, 1, C=1), gain),
        (jc.LinearSystem(1, 1, C=1, D=1), Proportional()),
        (jc.LinearSystem(1, 1), Echo()),
    ]:
        with pytest.raises(jc.InputError, match="needs the plant's"):
            jc.rollout(plant, controller, cost, w)


def test_gpc_recovers_the_disturbance_from_the_applied_action():
    model, w = jc.LinearSystem(0.8 * np.eye(2), [[0], [1]]), 3 * wave(100)
    gpc = jc.GPC(model, jc.L1Cost(), optimizer=optax.sgd(1e-2))
    run = jc.rollout(
        jc.Saturated(model, -0.5, 0.5),
        gpc,
        jc.L1Cost(),
        w,
        probe=lambda s: s.controller_state.recall.recent[:2],
    )
    assert np.mean(np.abs(run.actions) == 0.5) > 0.5
    assert_allclose(run.probed[1:], w[:-1], atol=1e-4)


def test_a_controller_keeps_its_own_model():
    plant, cost = integrator()
    model = jc.LinearSystem(0.95 * plant.A, plant.B)
    policy = jc.DisturbanceActionController(model, [[0.4, 1.2]], np.zeros((1, 1, 2)))
    run = jc.rollout(plant, policy, cost, np.zeros((1, 2)), x0=[1, 2])
    assert_allclose(
        run.final.controller_state[1].recent, 0.05 * plant.A @ np.array([1, 2]), atol=1e-6
    )


def test_a_run_continues_exactly():
    system, _ = integrator()
    cost = jc.QuadraticCost(np.eye(2), 1, reference=wave(60))
    gpc, w = jc.GPC(system, cost, optimizer=SGD), d.RandomWalk(0.1) + d.Sinusoid(0.3)
    whole = jc.rollout(system, gpc, cost, w, steps=50, key=KEY)
    first = jc.rollout(system, gpc, cost, w, steps=25, key=KEY)
    second = jc.rollout(system, gpc, cost, w, steps=25, start=first.final)
    assert_array_equal(np.r_[first.actions, second.actions], whole.actions)
    with pytest.raises(jc.InputError, match="needs 75 steps, but the cost covers only 60"):
        jc.rollout(system, gpc, cost, w, steps=25, start=second.final)
    other = jc.GPC(system, cost, memory=3, optimizer=SGD)
    with pytest.raises(jc.InputError, match="another controller"):
        jc.rollout(system, other, cost, w, steps=5, start=first.final)


def test_a_batch_continues_from_runs_of_different_ages():
    (system, cost), w = integrator(), wave(40)
    gpc = jc.GPC(system, cost)

    def resume(start):
        return jc.rollout(system, gpc, cost, w, start=start)

    young = jc.rollout(system, gpc, cost, w).final
    old = resume(young).final
    actions = [resume(final).actions for final in (young, old)]
    whole = play(system, gpc, cost, np.resize(w, (STEPS, 2)))
    assert_array_equal(np.vstack(actions), whole.actions[40:120])
    batched = jax.vmap(resume)(jax.tree.map(lambda *leaves: jnp.stack(leaves), young, old))
    assert_allclose(batched.actions, actions, atol=2e-3)


def test_what_was_learned_carries_into_a_new_episode():
    (system, cost), w = integrator(), wave(201)
    gpc = jc.GPC(system, cost, optimizer=optax.sgd(3e-4))
    first = jc.rollout(system, gpc, cost, w)
    again = total(system, gpc, cost, w, controller_state=first.final.controller_state)
    assert again < 0.7 * first.total_cost


def test_two_controllers_meet_the_same_noise():
    (system, cost), w = integrator(), d.Gaussian() + d.RandomWalk()
    one, other, reseeded = (
        jc.rollout(system, jc.LinearController(K), cost, w, steps=20, key=key).disturbances
        for K, key in [([[0.4, 1.2]], KEY), ([[1, 2]], KEY), ([[1, 2]], jax.random.PRNGKey(1))]
    )
    assert_array_equal(one, other)
    assert not np.allclose(one, reseeded)


def test_a_million_steps_stay_accurate_in_constant_memory():
    system, cost = integrator()
    gpc = jc.GPC(system, cost, memory=2)

    def program(steps):
        def run(w):
            return jc.rollout(system, gpc, cost, w, steps=steps, record=())

        return jax.jit(run).lower(d.Constant(0.3)).compile(OPTIMISED)

    short, long = program(1000), program(1_000_000)
    assert long.memory_analysis().temp_size_in_bytes == short.memory_analysis().temp_size_in_bytes
    run = long(d.Constant(0.3))
    # At rest the velocity and the action are both -0.3, and the position is free to be zero.
    assert_allclose(run.total_cost / 1e6, 2 * 0.3**2, rtol=1e-3)
    assert run.states is None and run.costs is None


@pytest.mark.parametrize("steps", [0, 1])
def test_the_shortest_runs(steps):
    system, _ = integrator()
    cost = jc.QuadraticCost(np.eye(2), 1, terminal=np.eye(2))
    run = jc.rollout(system, jc.LinearController([[0, 0]]), cost, np.zeros((steps, 2)), x0=[2, 0])
    assert run.states.shape == (steps + 1, 2)
    assert run.total_cost == 4 * (steps + 1)


def test_ordinary_forms_of_a_record_agree():
    (system, cost), w = integrator(), np.arange(12).reshape(6, 2)
    forms = w, w.tolist(), pd.DataFrame(w), jnp.float32(w), d.Recorded(w)
    totals = [total(system, jc.lqr(system, cost), cost, form) for form in forms]
    assert_allclose(totals, totals[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("plant", "record", "expected"), [("f4", "f4", "f4"), ("f4", "f8", "f8"), ("f8", "f4", "f8")]
)
def test_results_follow_the_input_dtype(x64, plant, record, expected):
    system = jc.LinearSystem(np.array([[0.9]], plant), np.array([[1]], plant), dt=0.1)
    cost = jc.QuadraticCost(1, 1) + jc.L1Cost()
    gpc, w = jc.GPC(system, cost), wave(20, 1).astype(record)
    run = jax.eval_shape(lambda: jc.rollout(system, gpc, cost, w, x0=1.0))
    chex.assert_type([run.states, run.actions, run.costs, run.total_cost], np.dtype(expected))


@pytest.mark.parametrize("optimizer", [lambda: None, lambda: optax.adam(1e-3)])
def test_new_values_and_rebuilt_controllers_do_not_compile_again(compilations, optimizer):
    def experiment(scale):
        system = jc.LinearSystem([[scale, 1], [0, 1]], [[0], [1]], dt=scale)
        cost = jc.QuadraticCost(scale * np.eye(2), 1)
        return total(system, jc.GPC(system, cost, optimizer=optimizer()), cost, scale * wave(17))

    first = experiment(1.0)
    assert compilations
    compilations.clear()
    assert experiment(0.9) != first
    assert not compilations


def test_optimisers_with_other_settings_do_not_share_code():
    (system, cost), w = integrator(), wave(50)
    schedules = [lambda count, rate=rate: rate for rate in (3e-3, 4e-3)]
    optimizers = [optax.sgd(rate) for rate in (1e-3, 2e-3, *schedules)]
    assert len({total(system, jc.GPC(system, cost, optimizer=o), cost, w) for o in optimizers}) == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": np.zeros((2, 9))}, r"w has shape \(2, 9\), but needs shape \(T, 2\)"),
        ({"w": np.zeros(9)}, r"w has shape \(9,\)"),
        ({"w": [[0, 0], [0, np.nan]]}, r"w holds nan at index \(1, 1\)"),
        ({"x0": [[1], [2]]}, r"x0 has shape \(2, 1\), but needs shape \(2,\)"),
        ({"x0": 1.0}, r"x0 has shape \(\)"),
        ({"steps": 10}, "w has only 9 rows"),
        ({"w": d.Gaussian(), "key": KEY}, "pass steps"),
        ({"w": d.Gaussian(), "steps": 3}, "pass key"),
        ({"w": d.Gaussian(), "steps": 3, "key": 0}, "key must be one JAX key"),
        ({"w": d.Constant(), "steps": 2.5}, "must be an integer"),
        ({"record": ["state"]}, r"Cannot record \['state'\]"),
        ({"controller": jc.LinearController(np.ones((1, 3)))}, r"sizes \(3, 1\)"),
        ({"controller": np.ones((1, 2))}, "Wrap a gain"),
        ({"controller": Proportional()}, r"action has shape \(2,\)"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    system, cost = integrator()
    arguments = {"controller": jc.lqr(system, cost), "cost": cost, "w": np.zeros((9, 2))}
    with pytest.raises(jc.InputError, match=message):
        jc.rollout(system, **(arguments | changes))


def test_divergence_raises_eagerly_and_fails_alone_in_a_batch():
    def run(K, w):
        return jc.rollout(jc.LinearSystem(2, 1), jc.LinearController(K), jc.QuadraticCost(1, 1), w)

    w = np.ones(200)
    with pytest.raises(jc.DivergenceError, match=r"finite at step 6\d"):
        run(0.0, w)
    batch = jax.vmap(run)(jnp.array([0.0, 2, 2]), np.stack([w, w, np.r_[w[1:], np.nan]]))
    assert_array_equal(batch.ok, [False, True, False])
    assert_allclose(batch.total_cost, [np.nan, 5 * 199, np.nan])
    assert not np.isfinite(jax.grad(lambda K: run(K, w).total_cost)(0.0))


def test_import_starts_no_backend_and_changes_no_setting():
    program = (
        "import jax, equinox, optax; before = dict(jax.config.values); import jaxctrl;"
        "assert before == jax.config.values;"
        "jax.config.update('jax_num_cpu_devices', 3); assert len(jax.devices('cpu')) == 3"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
