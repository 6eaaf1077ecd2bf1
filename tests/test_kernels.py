"""Loops that a CPU runs as one kernel, and the factorisations that fit in one."""

import itertools
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl.base.batching import in_turn_if_alone, revised
from jaxctrl.base.kernels import hot_loop, on_this_thread
from jaxctrl.base.lanes import lanewise
from jaxctrl.linalg.looped import gram, reflect_into, solve_definite
from tests.reference import integrator, noise


def power(matrix, x, count, in_turn=False):
    return hot_loop(
        lambda: jax.lax.scan(lambda x, _: (count * matrix @ x, None), x, length=3)[0],
        in_turn_if_alone if in_turn else None,
    )


@pytest.mark.parametrize("in_turn", [False, True])
def test_a_hot_loop_transforms_as_the_loop_itself_does(in_turn):
    def results(function):
        def total(matrix, counts):
            return jax.vmap(lambda count: function(matrix, x, count))(counts).sum()

        return jax.jit(jax.vmap(jax.value_and_grad(total), (0, None)))(matrices, jnp.arange(3))

    matrices, x = jnp.asarray(noise(8, 4).reshape(2, 4, 4)), jnp.ones(4)
    found = results(lambda *args: power(*args, in_turn))
    expected = results(lambda matrix, x, count: jnp.linalg.matrix_power(count * matrix, 3) @ x)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-2, atol=1e-2), found, expected)


@pytest.mark.parametrize(
    ("x", "platform", "is_kernel"),
    [(np.ones(4), "cpu", True), (np.ones((4, 4)), "cpu", False), (np.ones(4), "cuda", False)],
)
def test_only_a_cpu_loop_without_library_calls_is_joined(x, platform, is_kernel):
    traced = jax.jit(power).trace(np.eye(4), x, 2)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("xla_cpu_small_call" in text) == is_kernel


def test_each_pass_of_a_long_gradient_is_a_kernel():
    system = jc.plants.mass_spring_chain(4, actuated=[0, 3])
    cost = jc.QuadraticCost(np.eye(8), np.eye(2))
    gpc = jc.GPC(system, cost, memory=12)
    slope = jax.jit(jax.grad(lambda w: jc.rollout(system, gpc, cost, w).total_cost))
    text = slope.trace(np.ones((900, 8))).lower(lowering_platforms=("cpu",)).as_text()
    assert text.count("xla_cpu_small_call") >= 3  # forward, again, and in reverse


def test_arguments_that_the_compiler_simplifies_away_do_no_harm():
    def grown(x, unused):
        def step(_, y):
            return y * jnp.concatenate([x, unused])[:3]

        known = jnp.ones((), int) * 4
        return hot_loop(lambda: jax.lax.fori_loop(0, known, step, x))

    assert_allclose(jax.jit(grown)(jnp.arange(3.0), jnp.ones(3)), [0, 1, 32])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU runs a call on its caller")
def test_a_call_on_this_thread_is_done_when_it_returns():
    call, x = jax.jit(lambda x: on_this_thread(x @ x)), jnp.ones((500, 500))
    assert all(call(x).is_ready() for _ in range(3))
    assert_allclose(call(x), 500)


def test_a_long_inner_product_is_left_to_the_library():
    assert jax.jit(lambda x: hot_loop(lambda: x @ (2 * x)))(jnp.ones(5000)) == 10_000


def test_a_batch_in_turn_has_a_gradient_though_some_results_do_not_vary_in_it():
    def run(rate, rows):
        def step(carry, row):
            return (carry[0] + 1, rate * carry[1] + row), carry[1]

        return hot_loop(lambda: jax.lax.scan(step, (0, jnp.zeros(2)), rows), in_turn_if_alone)

    def total(rate):
        return jax.vmap(jax.jit(run), (None, 0))(rate, jnp.ones((5, 3, 2)))[1].sum()

    assert jax.grad(total)(0.5) == 10


@pytest.mark.parametrize("kind", ["LQG", "GPC", "network"])
def test_a_wide_batch_of_small_loops_equals_its_members(kind):
    system, cost = integrator()
    w = jc.GaussianNoise(0.01 * np.eye(2))
    if kind == "LQG":
        system, w = jc.LinearSystem(system.A, system.B, [[1, 0]]), jc.GaussianNoise(np.eye(2), 1)
        controller = jc.lqg(system, cost, w)
    elif kind == "GPC":
        controller = jc.GPC(system, cost, memory=3, optimizer=optax.sgd(1e-3))
    else:
        net = eqx.nn.MLP(2, 1, 5, 1, jnp.tanh, key=jax.random.key(0))
        controller, system = jc.ModuleController(net), jc.plants.pendulum()

    def run(seed, x0):
        key = jax.random.key(seed)
        found = jc.rollout(system, controller, cost, w, steps=9, key=key, x0=x0)
        return found.states, found.total_cost

    seeds, starts = np.arange(70), noise(2, 2)  # two blocks, with places to spare
    found = jax.jit(jax.vmap(jax.vmap(run, (None, 0)), (0, None)))(seeds, starts)
    for seed, start in (0, 0), (39, 1), (40, 0), (69, 1):
        for batch, alone in zip(found, run(seed, starts[start]), strict=True):
            assert_allclose(batch[seed, start], alone, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (jax.lax.pmean, 10),
        (partial(jax.lax.pshuffle, perm=[20, *range(20)]), np.r_[19, 20, :19]),
    ],
)
def test_the_runs_of_a_named_batch_can_read_each_other(read, expected):
    class Flock(jc.Controller):
        def act(self, state, observation, t):
            return read(observation, "flock") - observation, None

    def end(x0):
        parts = jc.LinearSystem(1, 1), Flock(), jc.QuadraticCost(1, 1)
        return jc.rollout(*parts, np.zeros(2), x0=x0).final.x

    assert_allclose(jax.vmap(end, axis_name="flock")(jnp.arange(21.0))[:, 0], expected, rtol=1e-6)


def test_bytes_are_split_and_joined_in_lanes():
    rows = jnp.asarray(noise(5, 2))
    assert_allclose(lanewise(lambda x: x.view(jnp.uint8).view(x.dtype), rows), rows)


def test_a_batch_of_any_size_can_be_exported():
    system, cost = integrator()
    lqr, w = jc.lqr(system, cost), jnp.asarray(noise(9, 2)).reshape(3, 3, 2)
    totals = jax.jit(jax.vmap(lambda w: jc.rollout(system, lqr, cost, w).total_cost))
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("runs, 3, 2"), w.dtype)
    assert_allclose(jax.export.export(totals)(like).call(w), totals(w), rtol=1e-5)


def test_a_batch_in_lanes_equals_a_plain_one_under_further_transformations():
    def member(x, gain):
        def step(carry, row):
            count, x, last = carry  # the batch reaches the last entry only by way of x
            pushed = jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, gain @ x)
            return (count + 1, pushed + row * (x @ last) / count, x), x[jnp.argmax(last)]

        return jax.lax.scan(step, (1, x, jnp.ones(3)), noise(4, 3), reverse=True)

    def results(each):
        starts = jnp.asarray(noise(5, 3, 1))
        run = jax.vmap(jax.jit(lambda gain: each(partial(member, gain=gain), starts)))
        gains = jnp.asarray(noise(6, 3, 2)).reshape(2, 3, 3)
        return jax.tree.leaves((run(gains), jax.grad(lambda x: run(x)[1].sum())(gains)))

    plain = results(lambda function, rows: jax.vmap(function)(rows))
    for found, expected in zip(results(lanewise), plain, strict=True):
        assert_allclose(found, expected, atol=1e-5)


def test_a_cost_may_check_its_state_or_write_to_a_reference_in_a_wide_batch():
    def checking(x, u, t):
        return eqx.error_if(x @ x, jnp.isnan(x).any(), "The state is NaN.")

    def writing(x, u, t):
        total = jax.new_ref(0.0)
        total[...] += x @ x
        return total[...]

    def total(cost, x0):
        loop = jc.LinearSystem(1, 1), jc.LinearController(1)
        return jc.rollout(*loop, cost, np.zeros(2), x0=x0).total_cost

    starts = jnp.arange(20.0)
    for cost, batch in itertools.product(
        (checking, writing), (jax.vmap, partial(partial, lanewise))
    ):
        assert_allclose(batch(partial(total, cost))(starts), starts**2)


def test_a_revision_reaches_only_the_runs_that_ask_for_it():
    def maybe_squared(x):
        return revised(x > 0, lambda y: x * y, x)

    values, slopes = jax.vmap(jax.value_and_grad(maybe_squared))(jnp.array([-2.0, 3]))
    assert_allclose([values, slopes], [[-2, 9], [1, 6]])
    assert_allclose(jax.vmap(maybe_squared)(jnp.array([-2.0, 3])), values)


@pytest.mark.parametrize("size", [1, 11, 130])
def test_a_definite_system_is_solved_as_numpy_solves_it(x64, size):
    rows, sides = noise(2 * size, size), noise(2, size, 1)
    found = jax.jit(lambda rows, b: solve_definite(gram(rows), rows[0] ** 2, b))(rows, sides)
    matrix = rows.T @ rows + np.diag(rows[0] ** 2)
    assert_allclose(found, np.linalg.solve(matrix, sides.T).T, rtol=1e-8)


def test_reflections_leave_the_residuals_of_a_regression(x64):
    rows = noise(12, 5)
    upper, first = reflect_into(jnp.zeros((3, 5)), jnp.asarray(rows[:6]))
    upper, second = reflect_into(upper, jnp.asarray(rows[6:]))
    fit, squares, *_ = np.linalg.lstsq(rows[:, :3], rows[:, 3:])
    assert_allclose(np.linalg.solve(upper[:, :3], upper[:, 3:]), fit)
    assert_allclose((first**2 + second**2).sum(axis=0), squares)
