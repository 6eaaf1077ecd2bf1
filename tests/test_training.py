"""Modules as controllers, checkpointed gradients, `train` and `worst_disturbance`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl.base.checkpoints import checkpointed_scan
from tests.reference import (
    affine_in_policy,
    assert_lowers_in_full_precision,
    integrator,
    lqr_gain,
    noise,
    norm,
    states_under,
)

KEY = jax.random.key(0)
SYSTEM, COST = integrator()
A, B = np.float64(SYSTEM.A), np.float64(SYSTEM.B)
K = lqr_gain(A, B)


def test_a_recurrent_module_runs_as_it_does_by_hand_under_plain_transformations():
    cell, readout = eqx.nn.GRUCell(2, 3, key=KEY), eqx.nn.MLP(3, "scalar", 3, 1, jnp.tanh, key=KEY)
    controller, w = jc.ModuleController.recurrent(cell, readout), noise(4)
    x, h, expected = np.zeros(2), np.zeros(3), 0
    for push in w:
        h = jax.jit(type(cell).__call__)(cell, x, h)
        u = eqx.filter_jit(readout)(h)
        x, expected = A @ x + B[:, 0] * u + push, expected + x @ x + u**2

    total = jax.value_and_grad(lambda c: jc.rollout(SYSTEM, c, COST, w).total_cost)
    totals, slopes = jax.jit(jax.vmap(total))(jax.tree.map(lambda x: np.stack([x, x]), controller))
    assert_allclose(totals, expected, rtol=1e-5)
    assert slopes.module.cell.weight_ih.any()
    with pytest.raises(jc.InputError, match="recurrent"):
        jc.rollout(SYSTEM, jc.ModuleController(cell, jnp.zeros(3)), COST, w)


def test_a_memory_may_be_a_list_and_mistakes_in_a_module_are_named():
    def run(*module):
        return jc.rollout(SYSTEM, jc.ModuleController(*module), COST, np.ones((2, 2)))

    def summing(y, total):
        return 0, total + y

    assert_allclose(run(summing, [0, 1]).final.controller_state, [1, 2])
    with pytest.raises(jc.InputError, match="keep its shapes"):
        run(summing, 0.0)
    with pytest.raises(jc.InputError, match="memory="):
        run(lambda y: (y[:1], y))


def test_checkpoints_change_no_derivative_of_a_prime_number_of_steps(x64):
    def derivatives(scan):
        def total(rate):
            def body(carry, row):
                x, key = carry
                return (rate * jnp.sin(x) + row, key), x

            (last, _), series = scan(body, (0, KEY), rate * noise(1031, 1)[:, 0], 1031)
            return last + series @ jnp.arange(1031.0)

        return jax.jit(lambda r: (total(r), jax.grad(total)(r), jax.hessian(total)(r)))(0.5)

    assert_allclose(derivatives(checkpointed_scan), derivatives(jax.lax.scan), rtol=1e-10)


def test_a_long_runs_gradient_needs_memory_like_the_root_of_its_length():
    def total(gain, steps):
        cost, w = lambda x, u, t: jnp.sum((gain @ x) ** 2), jc.disturbances.Constant()
        return jc.rollout(
            SYSTEM, jc.LinearController(gain), cost, w, steps=steps, record=()
        ).total_cost

    program = jax.jit(jax.grad(total), static_argnums=1).lower(jnp.array(K), 1_000_003).compile()
    assert program.memory_analysis().temp_size_in_bytes < 200 * 1000


def test_so_does_a_short_run_with_a_large_state():
    def total(start):
        return checkpointed_scan(lambda x, _: (jnp.sin(x), None), start, None, 900)[0].sum()

    start = jnp.ones(100_000)
    program = jax.jit(jax.grad(total)).lower(start).compile()
    assert program.memory_analysis().temp_size_in_bytes < 100 * start.nbytes


def trained(start, cost=COST, x0=((1, 0), (0, 1)), **options):
    w = np.zeros((40, 2))
    return jc.train(SYSTEM, jc.LinearController(start), cost, w, x0=np.array(x0), **options)


@pytest.mark.parametrize("start, unit", [([[0, 0]], 1), ([[-0.1, 0]], 1), ([[2, 3]], 1e-15)])
def test_policy_gradient_recovers_the_lqr_gain_from_any_start_in_any_units(start, unit):
    result = trained(start, jc.QuadraticCost(unit * np.eye(2), unit))
    assert_allclose(result.controller.K, K, rtol=1e-3)
    assert result.costs.shape == (301,) and not result.diverged.any()


@pytest.mark.parametrize("position, action", [(1e3, 1), (1, 1e3), (1, 1e-3)])
def test_policy_gradient_finds_the_size_of_each_entry_of_the_gain(position, action):
    units, inverse = np.diag([position, 1]), np.diag([1 / position, 1])
    system = jc.LinearSystem(units @ A @ inverse, units @ B / action)
    cost, start = jc.QuadraticCost(inverse**2, action**-2), jc.LinearController([[0, 0]])
    result = jc.train(system, start, cost, np.zeros((40, 2)), x0=units)
    assert_allclose(result.controller.K @ units / action, K, rtol=1e-2)


def test_a_controller_that_still_diverges_is_an_error():
    with pytest.raises(jc.DivergenceError):
        trained([[50, 50]])


def test_a_scenario_that_diverges_is_left_out_and_counted(x64):
    """The second plant overflows until the gain that the first one asks for tames it too."""
    plants = [jc.LinearSystem(2, 1), jc.LinearSystem(2.9, 1)]
    cost, w = lambda x, u, t: jnp.where(jnp.abs(x) < 5, x**2, jnp.nan), np.zeros((3, 1))
    result = jc.train(
        plants, jc.LinearController(0.4), cost, w, x0=[1], optimizer=optax.sgd(0.02), iterations=50
    )
    assert result.diverged[0] == 1 and result.diverged[-1] == 0
    assert_allclose(result.costs[0], 1 + 1.6**2 + 1.6**4)
    assert_allclose(result.controller.K, 2.45, rtol=1e-2)


def test_only_gains_are_trained_and_scenarios_are_drawn_afresh():
    pid = jc.PID(0.1, 0.1, reference=[0.0], limits=(-1, 1), dt=0.5)
    cost, w = jc.QuadraticCost(1, 1), jc.disturbances.Constant()

    def plant(key):
        return jc.LinearSystem(jax.random.uniform(key), 1)

    result = jc.train(plant, pid, cost, w, steps=5, key=KEY, iterations=3, optimizer=optax.sgd(0))
    assert len(set(result.costs.tolist())) == 4
    assert len(jax.tree.leaves(result.parameters)) == 3 and result.parameters.dt is None


def test_training_refuses_to_guess():
    class Modelled(jc.Controller):
        model: jc.LinearSystem

        def act(self, state, observation, t):
            return -self.model.B.T @ observation, state

    with pytest.raises(jc.InputError, match="holds a model"):
        jc.train(SYSTEM, Modelled(SYSTEM), COST, noise(3))
    with pytest.raises(jc.InputError, match="nothing to train"):
        jc.train(SYSTEM, Modelled(SYSTEM), COST, noise(3), where=lambda c: c.model.dt)
    with pytest.raises(jc.InputError, match="where must"):
        jc.train(SYSTEM, Modelled(SYSTEM), COST, noise(3), where=lambda c: c.gain)
    with pytest.raises(jc.InputError, match="one number of scenarios"):
        jc.train(SYSTEM, jc.LinearController(K), COST, np.zeros((3, 5, 2)), x0=np.eye(2))


def test_training_that_nothing_excites_is_an_error():
    with pytest.raises(jc.InputError, match="zero throughout"):
        trained([[0, 0]], x0=np.zeros((2, 2)))
    with pytest.raises(jc.InputError, match="x0's length"):
        trained([[0, 0]], x0=np.zeros((0, 2)))


def test_training_on_listed_disturbances_can_be_differentiated():
    def offset(rate):
        w, start = [jc.disturbances.Constant(size) for size in (1, 3)], jc.OpenLoop([0, 0])
        options = {"steps": 2, "iterations": 1, "optimizer": optax.sgd(rate)}
        return jc.train(jc.LinearSystem(0, 1), start, jc.QuadraticCost(1, 1), w, **options).costs[1]

    # The first action becomes u = -4 rate, at a mean cost of u^2 + (u + 2)^2 + 1.
    assert_allclose(jax.value_and_grad(offset)(0.1), [3.72, -9.6], rtol=1e-5)
    with pytest.raises(jc.InputError, match="chaotic"):
        jax.grad(lambda r: trained([[0, 0]], jc.QuadraticCost(np.eye(2), r)).costs[-1])(1.0)


def response(steps, E):
    """The matrix from the signal to every (x, u) under LQR."""

    def run(signal):
        states = states_under(A - B @ K, E, signal)[:-1]
        return np.hstack([states, states @ K.T])

    return affine_in_policy(run, (steps, E.shape[1]))[1]


def test_the_worst_energy_is_the_top_singular_value_and_so_is_its_derivative():
    def worst(bound):
        controller = jc.LinearController(K)
        found = jc.worst_disturbance(SYSTEM, controller, COST, steps=50, bound=bound, per="run")
        return found.total_cost, found.signal

    (total, signal), slope = jax.value_and_grad(worst, has_aux=True)(3.0)
    gain = norm(response(50, np.eye(2))) ** 2
    assert_allclose([total, slope, np.linalg.norm(signal)], [9 * gain, 6 * gain, 3], rtol=1e-3)


def test_the_worst_bounded_steps_come_near_the_worst_corner():
    signs = 1 - 2 * (np.arange(2**11)[:, None] >> np.arange(12) & 1)
    corners = np.sum((0.5 * signs @ response(12, B).T) ** 2, axis=1)
    options = {"steps": 12, "bound": 0.5, "disturbance_matrix": B}
    found = jc.worst_disturbance(SYSTEM, jc.LinearController(K), COST, **options)
    assert 0.98 < found.total_cost / corners.max() < 1.00001  # the search is local
    assert_allclose(found.disturbances, found.signal @ B.T)
    assert np.abs(found.signal).max() <= 0.5
    assert jc.worst_disturbance(SYSTEM, jc.LinearController(1e4 * K), COST, **options)[2] == np.inf


def test_the_tools_lower_for_accelerators_in_full_precision():
    def tools(gain):
        controller = jc.train(SYSTEM, jc.LinearController(gain), COST, noise(1100)).controller
        return jc.worst_disturbance(
            SYSTEM, controller, COST, steps=3, bound=1, disturbance_matrix=B
        )

    assert_lowers_in_full_precision(tools, jnp.array(K))


def test_the_worst_cost_has_a_derivative_though_the_cost_has_a_kink_at_rest():
    def cost(x, u, t):
        return jnp.linalg.norm(x)

    def worst(gain):
        plant, options = jc.LinearSystem(1, 1), {"steps": 3, "bound": 1, "iterations": 20}
        return jc.worst_disturbance(plant, jc.LinearController(gain), cost, **options).total_cost

    assert_allclose(jax.value_and_grad(worst)(0.5), [2.5, -1], rtol=1e-5)  # 1 + (2 - gain)
