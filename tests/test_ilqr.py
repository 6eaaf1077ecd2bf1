"""iLQR and MPC, against LQR, SciPy and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxctrl as jc
from tests.reference import (
    affine_in_policy,
    assert_lowers_in_full_precision,
    directional_difference,
    noise,
    random_plant,
    states_under,
)

STEPS = 30
COST = jc.QuadraticCost(np.eye(3), 0.1 * np.eye(2), terminal=np.eye(3), reference=[1, 0, 0])


def linear_plan(A, B, x0, limit, cost=COST):
    return jc.ilqr(jc.LinearSystem(A, B), cost, x0, steps=STEPS, limits=(-limit, limit))


@pytest.mark.parametrize("growth", [0, 3])
def test_on_a_linear_plant_it_is_lqr_however_unstable(x64, growth):
    A, B = random_plant(3, 2)
    A, x0 = A + growth * np.outer(B[:, 0], [1, 1, 1]), np.ones(3)
    plan, system = linear_plan(A, B, x0, np.inf), jc.LinearSystem(A, B)
    lqr = jc.lqr(system, COST, steps=STEPS)
    run = jc.rollout(system, lqr, COST, np.zeros((STEPS, 3)), x0=x0)
    assert_allclose(plan.total_cost, run.total_cost, rtol=1e-8)
    assert_allclose(plan.K, lqr.K, atol=1e-8)
    assert_allclose(plan.controller.offset, lqr.offset, atol=1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_with_limits_it_is_bounded_least_squares_in_any_units(x64, seed):
    (A, B), x0 = random_plant(3, 2, seed), 4 * noise(1, 3, seed)[0]

    def residuals(u):
        return np.append(states_under(A, B, u, x0=x0) - [1, 0, 0], 0.1**0.5 * u)

    offset, matrix = affine_in_policy(residuals, (STEPS, 2))
    best = scipy.optimize.lsq_linear(matrix, -offset, (-0.3, 0.3), "bvls", tol=1e-14)
    assert 0 < np.count_nonzero(best.active_mask) < best.x.size
    for unit in 1, 1e-9:
        cost = jc.QuadraticCost(COST.Q, COST.R / unit**2, terminal=COST.Q, reference=COST.reference)
        plan = linear_plan(A, B / unit, x0, 0.3 * unit, cost)
        assert_allclose(plan.actions.ravel() / unit, best.x, atol=1e-7)


def swing(x, u, t, gravity):
    """A pendulum on which the action's effect varies, so that every second derivative counts."""
    spin = x[1] + 0.2 * (gravity * jnp.sin(x[0]) + u[0] * (1 + 0.3 * jnp.cos(x[0] + u[0])))
    return jnp.stack([x[0] + 0.2 * spin, spin])


def height(price, x, u, t):
    return 1 - jnp.cos(x[0]) + 0.05 * x[1] ** 2 + price * u @ u


def swing_up(x0, price=0.05, **options):
    plant = jc.Saturated(jc.NonlinearSystem(swing, 2, 1, params=2), -1, 1)
    cost = jax.tree_util.Partial(height, jnp.float32(price))
    return plant, cost, jc.ilqr(plant, cost, x0, steps=60, **options)


def test_it_leaves_the_saddle_of_hanging_still_and_swings_up_in_float32():
    plant, cost, plan = swing_up([np.pi, 0])
    assert np.cos(plan.states[-1, 0]) > 0.99 and np.abs(plan.actions).max() == 1
    run = jc.rollout(plant, plan.controller, cost, np.zeros((60, 2)), x0=[np.pi, 0])
    assert_allclose(run.total_cost, plan.total_cost, rtol=1e-4)


def test_it_converges_where_the_cost_is_lost_to_rounding():
    small, tiny = (swing_up([angle, 0])[2].actions / angle for angle in (1e-2, 1e-5))
    assert_allclose(tiny, small, atol=1e-2)


def test_a_search_that_does_not_converge_is_an_error():
    with pytest.raises(jc.DivergenceError, match="2 of its 2 iterations"):
        swing_up([3, 0], iterations=2)
    with pytest.raises(jc.DivergenceError, match="finite cost to start from"):
        swing_up([3, 0], price=np.nan)


def summary(gravity, price, limit, x0):
    """A number that feels every part of a plan. The functions capture what is differentiated."""
    plant = jc.NonlinearSystem(lambda x, u, t: swing(x, u, t, gravity), 2, 1)
    plan = jc.ilqr(plant, lambda *z: height(price, *z), x0, steps=12, limits=(-limit, limit))
    parts = plan.states, plan.actions, plan.K, plan.total_cost
    return sum(jnp.sum(jnp.sin(part)) for part in parts), plan.actions


def test_gradients_match_finite_differences_and_a_bad_plan_fails_alone(x64):
    evaluate = jax.jit(jax.vmap(jax.value_and_grad(summary, (0, 1, 2, 3), has_aux=True)))
    point = [np.array(x) for x in ([2.0, 2], [0.05, np.nan], [1.0, 1], [[0.6, -0.3]] * 2)]
    (values, actions), gradients = evaluate(*point)
    assert 0 < np.sum(np.abs(actions[0]) == 1) < 12
    assert np.isnan(values[1]) and all(np.isnan(g[1]).all() for g in gradients)
    for index, gradient in enumerate(gradients):
        direction = [np.full_like(x, k == index) for k, x in enumerate(point)]
        slope = directional_difference(lambda *z: evaluate(*z)[0][0][0], point, direction)
        assert_allclose(gradient[0].sum(), slope, rtol=1e-6)


def test_mpc_plays_the_first_action_of_each_plan_and_needs_fewer_iterations(x64):
    A, B = random_plant(3, 2)
    plant = jc.Saturated(jc.LinearSystem(A, B), -0.3, 0.3)
    run = jc.rollout(plant, jc.MPC(plant, COST, lookahead=STEPS), COST, 0.1 * noise(8, 3))
    plans = [linear_plan(A, B, x, 0.3) for x in run.states[:-1]]
    assert_allclose(run.actions, [plan.actions[0] for plan in plans], atol=1e-7)
    assert run.final.controller_state.iterations < sum(plan.iterations - 1 for plan in plans)


def test_mpc_that_cannot_converge_fails_unless_it_has_a_budget():
    plant = jc.LinearSystem(1, 1)
    cost, w = lambda x, u, t: u, np.zeros((2, 1))
    with pytest.raises(jc.DivergenceError, match="MPC"):
        jc.rollout(plant, jc.MPC(plant, cost, lookahead=2), cost, w)

    def total(x0):
        run = jc.rollout(plant, jc.MPC(plant, cost, lookahead=2, iterations=1), cost, w, x0=x0)
        return run.total_cost, run.final.controller_state.unconverged

    (value, unconverged), slope = jax.value_and_grad(total, has_aux=True)(jnp.ones(1))
    assert value < 0 and unconverged == 2 and np.isnan(slope)


def test_a_gradient_through_mpc_lowers_for_accelerators_in_full_precision():
    def total(A):
        plant = jc.LinearSystem(A, np.ones((8, 1)))
        mpc = jc.MPC(plant, cost, lookahead=3, limits=(-1, 1))
        return jc.rollout(plant, mpc, cost, np.ones((2, 8))).total_cost

    cost = jc.QuadraticCost(np.eye(8), 1)
    assert_lowers_in_full_precision(jax.grad(total), jnp.eye(8))


def test_a_cost_on_outputs_is_planned_for_as_it_is_charged():
    system = jc.LinearSystem(*random_plant(3, 2), C=[[1, 2, 0]], D=[[0.5, 0]])
    cost = jc.OutputCost(jc.QuadraticCost(1, np.eye(2), terminal=3, reference=[1]))
    plan, lqr = jc.ilqr(system, cost, np.ones(3), steps=4), jc.lqr(system, cost, steps=4)
    assert_allclose(plan.controller.offset, lqr.offset, atol=1e-5)
    assert_allclose(plan.K, lqr.K, atol=1e-5)
