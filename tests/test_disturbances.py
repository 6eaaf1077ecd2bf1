import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from numpy.testing import assert_allclose, assert_array_equal

import jaxctrl as jc
from jaxctrl import disturbances as d
from tests.reference import integrator, noise


def run_with(disturbance, steps=20):
    system, cost = integrator()
    key = jax.random.key(0)
    return jc.rollout(system, jc.lqr(system, cost), cost, disturbance, steps=steps, key=key)


def draw(disturbance, steps=20):
    return np.asarray(run_with(disturbance, steps).disturbances)


def test_white_noise_has_the_stated_spread():
    gaussian, uniform = draw(d.Gaussian([1, 3]), 20_000), draw(d.Uniform(2), 20_000)
    assert_allclose(gaussian.std(axis=0), [1, 3], rtol=0.03)
    assert abs(np.corrcoef(gaussian[1:, 0], gaussian[:-1, 0])[0, 1]) < 0.03
    assert_allclose([uniform.min(), uniform.max(), uniform.std()], [-2, 2, 2 / 3**0.5], rtol=0.02)


@pytest.mark.parametrize("double", [False, True])
def test_a_steps_draws_are_those_of_jax(double):
    with jax.enable_x64(double):
        key, t, zero = jax.random.key(5), jnp.int32(77), jnp.zeros(1000)
        folded = jax.random.fold_in(key, t)
        for source, expected in [
            (d.Gaussian(), jax.random.normal(folded, zero.shape)),
            (d.Uniform(), jax.random.uniform(folded, zero.shape, minval=-1)),
        ]:
            found = source.step(key, zero, zero, zero, t)[0]
            assert_allclose(found, expected, rtol=20 * jnp.finfo(zero.dtype).eps)


def test_the_terms_of_a_sum_are_independent():
    assert_allclose(draw(d.Gaussian() + d.Gaussian(), 20_000).var(), 2, rtol=0.03)


def test_filtered_noise_filters_the_same_draws():
    white = draw(d.Gaussian(0.5))
    assert_allclose(draw(d.RandomWalk(0.5)), np.cumsum(white, axis=0), atol=1e-5)
    resonant = scipy.signal.lfilter([1], [1, -1.6, 0.8], white, axis=0)
    assert_allclose(draw(d.Autoregressive([1.6, -0.8], 0.5)), resonant, atol=1e-5)


def test_sums_scalings_records_and_entry_matrices():
    record, E, t = noise(20), np.array([[1.0], [2.0]]), np.arange(20)[:, None]
    w = record + E @ (3 * d.Sinusoid(0.3, phase=1)) - d.Constant([1, 2]) * [10, 100]
    assert_allclose(draw(w), record + 3 * np.sin(0.3 * t + 1) @ E.T - [10, 200], atol=1e-4)
    assert_allclose(draw(E @ d.Recorded(record[:, 0]), steps=None), record[:, :1] @ E.T, rtol=1e-6)


def test_switching_takes_turns():
    w = d.Switching([d.Constant(1), d.Constant(2), np.full((8, 2), 3)], every=2)
    assert_array_equal(draw(w, 8)[:, 0], [1, 1, 2, 2, 3, 3, 1, 1])


def test_the_adversary_pushes_along_the_state():
    run = run_with(d.Adversary(0.5))
    x = np.asarray(run.states[1:-1])
    assert_allclose(run.disturbances[1:], 0.5 * x / np.linalg.norm(x, axis=1)[:, None], rtol=1e-5)
    assert_allclose(np.linalg.norm(run.disturbances[0]), 0.5, rtol=1e-5)

    run = run_with(np.array([[2], [0]]) @ d.Adversary(0.5))
    assert_allclose(run.disturbances[1:, 0], np.sign(run.states[1:-1, 0]), rtol=1e-5)


@pytest.mark.parametrize(("wanted", "given"), [(1e30, 2), (1e-30, 1e-30), (0, 0)])
def test_a_strategy_of_any_size_is_followed_up_to_the_bound(wanted, given):
    def push(size):
        adversary = d.Adversary(2, lambda x, u, t: size * jnp.array([0.6, -0.8]))
        return adversary.step(None, jnp.zeros(2), jnp.zeros(2), jnp.zeros(1), 0)[0]

    assert_allclose(push(wanted), [0.6 * given, -0.8 * given], rtol=1e-6)
    slope = [0.6, -0.8] if given == wanted else 0
    assert_allclose(jax.jacrev(push)(float(wanted)), slope, atol=1e-6)


def test_a_strategy_sees_the_action_and_is_held_to_the_bound():
    run = run_with(d.Adversary(2, lambda x, u, t: jnp.array([0, t + u[0]])))
    assert_allclose(run.disturbances[:, 1], np.clip(np.arange(20) + run.actions[:, 0], -2, 2), 1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: d.Gaussian([1, 2, 3]), r"std has shape \(3,\), but needs shape \(\) or \(2,\)"),
        (lambda: d.Gaussian(np.eye(2)), r"std has shape \(2, 2\)"),
        (lambda: np.ones((3, 1)) @ d.Gaussian(), r"entry matrix has shape \(3, 1\)"),
        (lambda: d.Gaussian() + noise(5), "covers only 5"),
        (lambda: d.Recorded(noise(20, 1)), r"record has shape \(20, 1\)"),
        (lambda: d.Autoregressive([1.5]), "does not settle"),
    ],
)
def test_bad_disturbances_are_named(build, message):
    with pytest.raises(jc.JaxctrlError, match=message):
        draw(build())


def test_a_bare_number_is_not_taken_for_a_record():
    with pytest.raises(jc.InputError, match=r"Constant\(1.0\)"):
        jc.disturbances.Gaussian() + 1.0
