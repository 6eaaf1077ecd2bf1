"""Nonlinear plants, their linearisations, and linear designs about an operating point."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.signal import cont2discrete

import jaxctrl as jc
from tests.reference import integrator, noise, wave

M, m, LENGTH, FRICTION, G = 1.3, 0.4, 0.7, 0.2, 9.81


def pendulum_ode(time, x, u):
    return x[1], G / LENGTH * np.sin(x[0]) + (u - FRICTION * x[1]) / (m * LENGTH**2)


def cart_pole_ode(time, x, u):
    """From Lagrange's equations, by their mass matrix."""
    sin, cos = np.sin(x[1]), np.cos(x[1])
    inertia = [[M + m, m * LENGTH * cos], [m * LENGTH * cos, m * LENGTH**2]]
    forces = u - FRICTION * x[2] + m * LENGTH * sin * x[3] ** 2, m * G * LENGTH * sin
    return *x[2:], *np.linalg.solve(inertia, forces)


def pendulum(friction=FRICTION, **options):
    return jc.plants.pendulum(mass=m, length=LENGTH, damping=friction, **options)


def cart_pole(friction=FRICTION, **options):
    return jc.plants.cart_pole(
        cart_mass=M, pole_mass=m, length=LENGTH, friction=friction, **options
    )


def free(x, u, t):
    return 0.0


def states_of(plant, actions, x0):
    w = np.zeros((len(actions), len(x0)))
    return np.asarray(jc.rollout(plant, jc.OpenLoop(actions), free, w, x0=x0).states)


@pytest.mark.parametrize(
    "plant, ode, x0", [(pendulum, pendulum_ode, [2, 1]), (cart_pole, cart_pole_ode, [1, 2, 0, -1])]
)
def test_plants_follow_scipys_integration(x64, plant, ode, x0):
    actions, expected = noise(30, 1), [x0]
    for (u,) in actions:
        solved = solve_ivp(ode, (0, 0.05), expected[-1], args=(u,), rtol=1e-11, atol=1e-11)
        expected.append(solved.y[:, -1])
    assert_allclose(states_of(plant(substeps=8), actions, x0), expected, atol=1e-6)


def test_a_free_cart_pole_keeps_its_energy_and_momentum(x64):
    _, angle, v, spin = states_of(cart_pole(0, substeps=8), np.zeros(30), [0, 1, 0.5, 2]).T
    across, up = v + LENGTH * spin * np.cos(angle), LENGTH * spin * np.sin(angle)
    energy = (M * v**2 + m * (across**2 + up**2)) / 2 + m * G * LENGTH * np.cos(angle)
    assert_allclose(energy, energy[0], rtol=1e-6)
    assert_allclose(M * v + m * across, M * v[0] + m * across[0], rtol=1e-6)


def test_an_ode_is_given_the_time_and_integrated_to_fourth_order(x64):
    def error(substeps):
        plant = jc.NonlinearSystem.from_continuous(
            lambda x, u, time: jnp.cos(time) * x, 1, 1, dt=0.5, substeps=substeps
        )
        return states_of(plant, np.zeros(4), [1])[-1, 0] - np.exp(np.sin(2))

    assert 12 < error(2) / error(4) < 20


def test_the_cart_poles_linearisation_is_the_textbooks(x64):
    A = np.eye(4, k=2)
    A[2:, 1:3] = np.array([[-m * G, -FRICTION], [(M + m) * G / LENGTH, FRICTION / LENGTH]]) / M
    B = np.array([[0], [0], [1 / M], [-1 / (M * LENGTH)]])
    A, B, *_ = cont2discrete((A, B, np.eye(4), 0 * B), 0.05)
    model = jc.linearize(jc.Saturated(cart_pole(substeps=8), -1, 1))
    assert_allclose(np.hstack([model.A, model.B]), np.hstack([A, B]), atol=1e-8)
    assert (model.observes, model.dt) == ("state", 0.05)


def test_linearising_along_a_trajectory_gives_each_steps_jacobians():
    plant = jc.NonlinearSystem(
        lambda x, u, t, gain: gain * x * u + t * x,
        1,
        1,
        params=3,
        output=lambda x, u, t, gain: x**2 + gain * u,
        feedthrough=True,
    )
    x, u = noise(5, 1), noise(4, 1, seed=1)
    model = jc.linearize(plant, x, u, t=2)
    expected = 3 * u + np.arange(2, 6)[:, None], 3 * x[:4], 2 * x[:4], 3 + 0 * u
    assert_allclose(np.array([model.A, model.B, model.C, model.D])[..., 0], expected, rtol=1e-5)
    assert (model.steps, model.observes) == (4, "late output")


def test_parameters_and_a_learned_models_weights_are_leaves():
    class Learned(eqx.Module):
        net: eqx.nn.MLP

        def __call__(self, x, u, t, params):
            return params["leak"] * x + self.net(u)

    net = eqx.nn.MLP(1, 2, 3, 1, jnp.tanh, key=jax.random.key(0))
    plant = jc.NonlinearSystem(Learned(net), 2, 1, params={"leak": 1})
    slope = jax.jit(jax.grad(lambda p: p.step(jnp.ones(2), jnp.ones(1), 0, 0).sum()))(plant)
    assert slope.params["leak"] == 2
    assert_allclose(slope.function.net.layers[-1].bias, 1)


def test_new_parameters_reuse_the_code_and_the_dtype_is_kept(x64, compilations):
    actions, w = jc.OpenLoop(np.ones(3)), np.zeros((3, 2), np.float32)
    assert jc.rollout(pendulum(), actions, free, w).states.dtype == np.float32
    compilations.clear()
    jc.rollout(pendulum(0.5, dt=0.02), actions, free, w)
    assert not compilations


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: states_of(jc.NonlinearSystem(lambda x, u: x, 1, 1), [0], [0]), r"\(x, u, t\)"),
        (lambda: states_of(jc.NonlinearSystem(lambda x, u, t: u, 2, 1), [0], [0, 0]), "shape"),
        (lambda: jc.NonlinearSystem(free, 1, 1, output=lambda x, u, t: x + u), "feedthrough"),
        (lambda: jc.NonlinearSystem.from_continuous(free, 1, 1, dt=None), "dt"),
        (lambda: states_of(jc.NonlinearSystem(lambda x, u, t: None, 1, 1), [0], [0]), "return"),
        (lambda: jc.plants.pendulum(dt=1), "substeps"),
        (lambda: jc.linearize(pendulum(), np.zeros((5, 2)), np.zeros(3)), "rows"),
        (lambda: jc.linearize(jc.NonlinearSystem(lambda x, u, t: x**0.5, 1, 1)), "not finite"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jc.InputError, match=message):
        call()


def affine(x, u, t, p):
    return p["x"] + p["A"] @ (x - p["x"]) + p["B"] @ (u - p["u"])


def test_a_shifted_learner_acts_as_it_would_at_the_origin(x64):
    """It has no cost of its own, so it must be told each step's in its own coordinates."""
    system, cost = integrator()
    x, u = np.array([3.0, -2]), np.array([5.0])
    plant = jc.NonlinearSystem(affine, 2, 1, params={"A": system.A, "B": system.B, "x": x, "u": u})
    options = {"memory": 2, "optimizer": optax.sgd(1e-3)}
    gpc = jc.around(plant, jc.GPC, None, x, u, **options)
    run = jc.rollout(plant, gpc, lambda y, v, t: cost(y - x, v - u, t), wave(20), x0=x)
    expected = jc.rollout(system, jc.GPC(system, None, **options), cost, wave(20))
    assert_allclose(run.actions - u[None], expected.actions, atol=1e-10)


def test_lqg_holds_a_pendulum_aslant_from_its_height_alone():
    plant = pendulum(output=lambda x, u, time, p: p.length * jnp.cos(x[0]))
    cost = jc.QuadraticCost(np.eye(2), 1e-5, reference=[1, 0])
    controller = jc.around(plant, jc.lqg, cost, [1, 0], noise=jc.GaussianNoise(np.eye(2), 0.1))
    assert_allclose(controller.action, -m * G * LENGTH * np.sin(1), rtol=1e-5)
    run = jc.rollout(plant, controller, cost, np.zeros((200, 2)), x0=[1.1, 0])
    assert_allclose(run.states[-1], [1, 0], atol=1e-3)


def test_a_design_on_an_identified_model_reaches_a_set_point_in_the_records_units():
    """The plant is `y' - 50 = 0.8 (y - 50) + 0.4 (u - 20)`, and the model's state is twice that."""
    system, assumed = jc.LinearSystem(0.8, 0.8, C=0.5), jc.GaussianNoise(1, 0.1)
    offsets, unread = (np.array([20.0]), np.array([50.0])), (None,) * 4
    model = jc.IdentifiedModel(system, assumed, *offsets, *unread)
    plant, w = jc.LinearSystem(0.8, 0.4, C=1), np.full(60, 2)
    for reference, y, u in (None, 50, 20), (56, 56, 23):
        cost = jc.OutputCost(jc.QuadraticCost(1, 1e-5, reference=reference))
        run = jc.rollout(plant, jc.around(model, jc.lqg, cost), free, w, x0=45)
        assert_allclose([run.observations[-1], run.actions[-1]], [[y], [u]], rtol=1e-4)
    for wrong, x, message in (cost.cost, None, "OutputCost"), (cost, 56, "reference"):
        with pytest.raises(jc.InputError, match=message):
            jc.around(model, jc.lqg, wrong, x)


def test_a_point_where_the_plant_cannot_rest_is_refused():
    plant, hold = (
        jc.Saturated(pendulum(), -2, 2),
        lambda model, cost: jc.LinearController(model.B.T),
    )
    for x in [0.1, 1], [1, 0]:  # moving, and too heavy for the actuator
        with pytest.raises(jc.InputError, match="not an equilibrium"):
            jc.around(plant, hold, None, x)
    held = jax.vmap(lambda x: jc.around(plant, hold, None, x).action[0])
    expected = [np.nan, 0, -m * G * LENGTH * np.sin(0.1)]
    assert_allclose(held(jnp.array([[1, 0], [np.pi, 0], [0.1, 0]])), expected, atol=1e-5)


@pytest.mark.parametrize("design", [jc.lqr, jc.hinf])
def test_a_design_holds_its_point_however_dear_the_holding_action(design):
    plant, w = pendulum(), np.zeros((200, 2))
    for reference in [0.5, 0], None:
        cost = jc.QuadraticCost(np.eye(2), 1, reference=reference)
        run = jc.rollout(plant, jc.around(plant, design, cost, [0.5, 0]), free, w, x0=[0.45, 0])
        assert_allclose(run.states[-1], [0.5, 0], atol=1e-4)


def test_hinf_refuses_a_reference_away_from_the_point():
    with pytest.raises(jc.InputError, match="reference"):
        jc.around(pendulum(), jc.hinf, jc.QuadraticCost(np.eye(2), 1, reference=[1, 0]), [0.5, 0])


def test_the_holding_action_is_found_where_the_force_has_no_slope_or_a_limit_binds():
    def action(plant, x):
        return jc.around(plant, lambda model, _: jc.LinearController(model.B.T), None, x).action

    def step(x, u, t):
        return x / 2 + jnp.array([1e-8 * u[0] ** 2, jnp.sqrt(u[1])])  # a rotor and a valve

    plant, x = jc.NonlinearSystem(step, 2, 2), jnp.array([2, 0.1])
    held = jax.jit(lambda x: jax.jvp(lambda x: action(plant, x), (x,), (x,)))(x)
    assert_allclose(held, [[1e4, 0.0025], [5e3, 0.005]], rtol=1e-5)
    heat_and_cool = jc.Saturated(jc.LinearSystem(0.9, [[1, -1]]), 0, 5)
    assert_allclose(action(heat_and_cool, 10), [1, 0], rtol=1e-5)


def test_a_list_of_numbers_in_params_is_an_array_even_if_it_is_traced():
    def moved(k):
        params = {"A": [[1, 2], [k, 0]]}
        plant = jc.NonlinearSystem(lambda x, u, t, p: p["A"] @ x, 2, 1, params=params)
        return plant.step(jnp.ones(2), jnp.ones(1), 0, 0).sum()

    assert moved(4) == 7 and jax.grad(moved)(4.0) == 1


def test_gpc_beats_lqr_on_a_saturated_pendulum_aslant_under_a_periodic_torque():
    x, hold = [0.6, 0], -9.81 * np.sin(0.6)
    plant = jc.Saturated(jc.plants.pendulum(), hold - 2.2, hold + 2.2)
    cost = jc.QuadraticCost(np.eye(2), 0.01, reference=x)
    w = 2 * np.sin(0.15 * np.arange(600))[:, None] * np.array(jc.linearize(plant, x).B.T)
    controllers = (jc.around(plant, design, cost, x) for design in (jc.lqr, jc.GPC))
    lqr, gpc = (jc.rollout(plant, controller, cost, w, x0=x) for controller in controllers)
    assert np.isclose(lqr.actions, hold + 2.2).any()
    assert gpc.total_cost < lqr.total_cost
    assert np.abs(gpc.states[300:, 0] - 0.6).max() < np.abs(lqr.states[300:, 0] - 0.6).max() / 2
