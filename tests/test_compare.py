import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxctrl as jc
from jaxctrl.disturbances import Adversary, Gaussian
from jaxctrl.experiments.sweeps import kernel
from tests.reference import integrator, wave

STEPS = 30


def test_outputs_meet_the_same_noise_and_a_failure_stays_in_its_cell():
    plant, cost = jc.LinearSystem(0.9, 1, C=2), jc.QuadraticCost(1, 1, terminal=5)
    gains = {"idle": 0, "firm": 0.2, "wild": 1e4}
    controllers = {name: jc.PID(gain) for name, gain in gains.items()}
    noise = jc.GaussianNoise(1, 0.5, 3, 1)
    disturbances = {"record": wave(STEPS, 1), "noise": noise}
    found = jc.compare(plant, controllers, cost, disturbances, seeds=[5, 2, 9], progress=False)

    def total(name, seed):
        key = jax.random.key(seed)
        return jc.rollout(plant, controllers[name], cost, noise, steps=STEPS, key=key).total_cost

    idle, firm = (np.array([total(name, seed) for seed in (5, 2, 9)]) for name in ("idle", "firm"))
    row = found.table(confidence=0.9).loc["noise", "firm"]
    for name, samples in ("cost", firm), ("regret", firm - idle):
        interval = row[name] + row[f"{name}_margin"] * np.array([-1, 1])
        expected = scipy.stats.ttest_1samp(samples, 0).confidence_interval(0.9)
        np.testing.assert_allclose(interval, expected, rtol=1e-4)
    assert found.table().failed.tolist() == [0, 0, 3] * 2
    assert found.table().cost.isna().tolist() == [False, False, True] * 2
    assert "against idle" in str(found) and "failed" in str(found)


def test_each_controller_is_held_to_the_disturbances_that_it_met():
    system, cost = integrator()
    controllers = {"a": jc.LinearController([[0.4, 1.2]]), "b": jc.LinearController([[0.2, 1.0]])}
    disturbances = {"adversary": Adversary(1, lambda x, u, t: jnp.cos(x)), "white": Gaussian()}

    def find(system, cost, w, x0):
        return jc.LinearController(jnp.array([[0.3, 1.0]]) + 0.1 * jnp.tanh(w.mean()))

    options = {"steps": STEPS, "x0": [1, 0]}
    found = jc.compare(
        system, controllers, cost, disturbances, seeds=2, against=find, progress=False, **options
    )
    for name, w in disturbances.items():
        run = jc.rollout(system, controllers["b"], cost, w, key=jax.random.key(1), **options)
        actual = found.runs.regret.sel(disturbance=name, controller="b", seed=1)
        np.testing.assert_allclose(actual, jc.regret(system, run, cost, find), atol=1e-3)


def test_an_output_cost_is_held_to_hindsight_on_every_core(monkeypatch):
    monkeypatch.setattr(kernel, "_LAPACK_TURN", None)  # so that taking turns would fail
    plant, cost = jc.LinearSystem(0.9, 1, C=2), jc.OutputCost(jc.QuadraticCost(1, 1))
    controllers = {"wild": jc.PID(1e4), "firm": jc.PID(0.2)}
    disturbances = {"noise": jc.GaussianNoise(1, 0.5)}
    found = jc.compare(plant, controllers, cost, disturbances, steps=STEPS, seeds=2, progress=False)
    assert found.against == "best_disturbance_action in hindsight"
    assert found.table().failed.tolist() == [2, 0]
    assert 0 < found.table().regret.iloc[1] < found.table().cost.iloc[1]


def test_a_comparator_meets_the_noise_on_a_sensed_state_whatever_ran_beside_it():
    plant, cost, noise = jc.LinearSystem(0.9, 1), jc.QuadraticCost(1, 1), jc.GaussianNoise(1, 4)
    controllers = {"growing": jc.LinearController(4), "firm": jc.LinearController(0.5)}
    options = {"steps": STEPS, "seeds": 1, "against": lambda *_, **__: controllers["firm"]}
    found = jc.compare(plant, controllers, cost, {"noise": noise}, progress=False, **options)
    np.testing.assert_allclose(found.runs.regret.sel(controller="firm"), 0, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"controllers": []}, "dict of one or more"),
        ({"disturbances": {"white": Gaussian()}}, "pass steps"),
        ({"disturbances": {"a": wave(3), "b": wave(4)}}, "pass steps"),
        ({"steps": 9}, "'wave' covers only 3"),
        ({"against": "b"}, "against must be one of"),
        ({"against": jc.lqr}, "pass its controller"),
        ({"seeds": 0}, "at least 1"),
        ({"seeds": [1, 1]}, "all different"),
        ({"seeds": [0.5]}, "list of integers"),
        ({"controllers": {"b": jc.LinearController(1)}}, "With controller 'b'"),
        ({"disturbances": {"a": wave(3), "b": wave(3, 3)}}, "With disturbance 'b'"),
    ],
)
def test_bad_input(change, message):
    system, cost = integrator()
    parts = {"controllers": {"a": jc.LinearController([[1, 1]])}, "disturbances": {"wave": wave(3)}}
    with pytest.raises(jc.InputError, match=message):
        jc.compare(system, cost=cost, **parts | change)
