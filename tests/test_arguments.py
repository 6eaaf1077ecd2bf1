"""What a caller's arrays, names and options may do without changing the answer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxctrl as jc
from jaxctrl.base.checks import read_array

COST = jc.OutputCost(jc.QuadraticCost(np.eye(2), np.eye(2)))


def aligned(values):
    """A float32 copy that JAX can use in place."""
    values = np.float32(values)
    room = np.zeros(values.size + 16, np.float32)
    buffer = room[-room.ctypes.data % 64 // 4 :][: values.size].reshape(values.shape)
    buffer[...] = values
    return buffer


def identified(offset=(330, 2e5)):
    system = jc.LinearSystem(np.diag([0.5, 0.8]), np.eye(2), np.diag([1, 100]), dt=0.1)
    noise = jc.GaussianNoise(np.eye(2), np.eye(2), None, np.eye(2))
    names = ("heat", "flow"), ("K", "Pa")
    return jc.IdentifiedModel(system, noise, np.ones(2), np.array(offset), None, None, *names)


def test_a_buffer_may_be_written_again_as_soon_as_a_call_returns():
    rows = np.random.default_rng(0).standard_normal((200, 3)).astype(np.float32)
    x, fit = aligned([0]), jc.RecursiveDynamics(1, 1)
    assert not np.shares_memory(read_array(x, "x"), x)
    for x[0], u, next_x in rows:
        fit = fit.update(x, u, next_x)
    expected = np.linalg.lstsq(rows[:, :2], rows[:, 2])[0]
    assert_allclose(np.append(fit.system.A, fit.system.B), expected, rtol=1e-3)

    system = jc.LinearSystem(A := aligned(np.eye(2)))
    A[:] = 0
    assert_array_equal(system.A, np.eye(2))


def test_around_leaves_a_design_the_noise_or_the_gain_that_it_was_given():
    def design(model, cost, noise=None, L=None):
        given.append(noise)
        return jc.LinearController(np.eye(2))

    model, mine, given = identified(), jc.GaussianNoise(np.eye(2)), []
    for options in {}, {"noise": mine}, {"L": np.eye(2)}:
        jc.around(model, design, COST, **options)
        jc.around(model, functools.partial(design, **options), COST)
    assert list(map(id, given)) == list(map(id, [model.noise] * 2 + [mine] * 2 + [None] * 2))


def test_a_driver_matches_readings_to_the_records_columns():
    controller = jc.around(identified(), jc.lqg, COST)

    def action(reading, applied):
        return jc.Driver(controller, reading).step(reading, applied=applied)

    expected, named = action([331, 2e5], [1, 2]), {"Pa": 2e5, "time": 7, "K": 331}
    assert_array_equal(action(pd.Series(named), {"flow": 2, "heat": 1}), expected)
    assert_array_equal(action(pd.Series([331, 2e5]), [1, 2]), expected)
    with pytest.raises(jc.InputError, match=r"observation has the entries \['T', 'Pa'\]"):
        action(pd.Series({"T": 331, "Pa": 2e5}), None)


def test_around_refuses_an_offset_that_would_drown_the_readings():
    with pytest.raises(jc.PrecisionError, match="Subtract a round number"):
        jc.around(identified((1e7, 0)), jc.lqg, COST)


def test_a_batch_that_is_run_in_turn_equals_its_members():
    system, rng = jc.plants.mass_spring_chain(2), np.random.default_rng(0)
    cost = jc.QuadraticCost(np.eye(4), np.eye(system.action_dim))
    gpc = jc.GPC(system, cost, memory=64, optimizer=optax.sgd(1e-4))
    w = rng.standard_normal((2, 100, 4))

    def total(w):
        return jc.rollout(system, gpc, cost, w, record=()).total_cost

    assert gpc.in_turn
    assert_allclose(jax.vmap(total)(w), [total(each) for each in w], rtol=1e-5)


def test_norms_do_not_depend_on_the_units_of_the_states():
    poles = np.array([0.5, 0.6, 0.7, 0.8])
    expected = np.sqrt(np.sum(1 / (1 - np.outer(poles, poles))))
    for spread, size in (1, 1), (1e10, 1), (1e10, 1e-8), (1e6, 1e8):
        units = np.array([[spread, 1 / spread, 1, 1]])
        system = jc.LinearSystem(np.diag(poles), size * units.T, size / units)
        assert_allclose(jc.h2_norm(system), size**2 * expected, rtol=1e-4)


def test_a_model_that_is_not_finite_is_nan_under_a_transformation():
    root = jc.NonlinearSystem(lambda x, u, t: jnp.sqrt(x) + u, 1, 1)
    assert np.isnan(jax.jit(lambda x: jc.linearize(root, x).A)(0.0))
    assert np.isnan(jax.jit(lambda a: jc.LinearSystem.from_continuous(a, 1, dt=1).A)(100.0))


def test_hinf_blames_rounding_where_float64_finds_a_design():
    rng = np.random.default_rng(24)
    A, B = np.eye(4) + 0.025 * rng.normal(size=(4, 4)), 0.05 * rng.normal(size=(4, 1))
    try:
        level = jc.hinf(jc.LinearSystem(A, B), jc.QuadraticCost(np.eye(4), 1)).level
    except jc.PrecisionError as error:
        assert "jax_enable_x64" in str(error)
    else:
        assert_allclose(level, 1.01 * 138.28, rtol=3e-3)
