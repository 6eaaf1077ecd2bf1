"""Derivatives of a batch of rollouts, whichever quick form runs it, against a plain scan."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl.analysis.minimise import as_implicit
from jaxctrl.base import checkpoints
from jaxctrl.base.batching import revised
from tests.reference import noise


def branching(x, u, t):
    return jax.lax.cond(x[0] > 0, lambda: 0.5 * x + u, lambda: 0.9 * x + u)


def squares(x, u, t):
    return x @ x


@pytest.mark.parametrize("n", [1, 9], ids=["in lanes", "too large for lanes"])
@pytest.mark.parametrize("steps", [6, 17], ids=["whole", "in segments"])
def test_a_batch_with_a_branch_has_the_gradient_of_a_plain_scan(monkeypatch, n, steps):
    monkeypatch.setattr(checkpoints, "_SHORT", 16)
    plant = jc.NonlinearSystem(lambda x, u, t: branching(x, u, t), n, n)  # new, so traced afresh
    # With as many runs as steps, a mix-up of the two axes would raise nothing.
    w, weights = jnp.asarray(noise(17 * steps, n)).reshape(17, steps, n), jnp.arange(17.0)

    def ours(K, w):
        return jc.rollout(plant, jc.LinearController(K), squares, w).total_cost

    def plain(K, w):
        return jax.lax.scan(lambda x, w: (branching(x, -K @ x, 0) + w, x @ x), 0 * w[0], w)[1].sum()

    def results(run):
        total = jax.value_and_grad(lambda K: weights @ jax.vmap(run, (None, 0))(K, w))
        return np.append(*jax.jit(total)(0.3 * jnp.eye(n)))

    assert_allclose(results(ours), results(plain), rtol=1e-4, atol=0.02)


def test_a_revision_with_a_branch_has_a_gradient_around_a_batch():
    def maybe_revised(x):
        return revised(x[0] > -1, lambda y: branching(y, x, 0), x)

    slopes = jax.grad(lambda x: jax.vmap(maybe_revised)(x).sum())(jnp.array([[-2], [-0.5], [3]]))
    assert_allclose(slopes[:, 0], [1, 1.9, 1.5], rtol=1e-6)


class BranchingEnd(jc.Cost):
    weight: jax.Array

    def __call__(self, x, u, t):
        return x @ x + u @ u

    def at_end(self, x, t):
        return jax.lax.cond(x[0] > 0, lambda: self.weight * x @ x, lambda: x @ x)


def planned(s):
    return jc.ilqr(jc.LinearSystem(0.5, 1), BranchingEnd(s**2), s[None], steps=1).actions[0, 0]


def held(s):
    plant = jc.NonlinearSystem(branching, 1, 1)
    return jc.around(plant, lambda *_: jc.LinearController(0), squares, x=s[None]).action[0]


def least(s):
    point = as_implicit(lambda x: BranchingEnd(s**2).at_end(x - s, 0) + x @ x, jnp.ones(1) / 2)
    return point[0]


@pytest.mark.parametrize("solution", [planned, held, least])
def test_a_solution_with_a_branch_has_one_gradient_in_or_around_a_batch(solution):
    sizes = jnp.array([-2.0, 0.2, 3])
    around = jax.jit(jax.grad(lambda sizes: jax.vmap(solution)(sizes).sum()))
    assert_allclose(around(sizes), jax.jit(jax.vmap(jax.grad(solution)))(sizes), rtol=1e-4)


def test_a_rollout_passes_through_checkify_and_leaks_no_tracer():
    def total(w):
        return jc.rollout(jc.LinearSystem(1, 1), jc.LinearController(1), squares, w).total_cost

    with jax.checking_leaks():
        assert checkify.checkify(total)(jnp.ones(3))[1] == 2


def test_a_linear_run_can_be_transposed():
    def states(w):
        return jc.rollout(jc.LinearSystem(1, 1), jc.LinearController(0.5), squares, w).states

    (adjoint,) = jax.linear_transpose(states, jnp.zeros((3, 1)))(jnp.eye(4)[:, 3:])
    assert_allclose(adjoint[:, 0], [0.25, 0.5, 1])


def test_a_plant_with_weights_in_half_precision_runs_in_float32():
    class Decay(eqx.Module):
        rates: jax.Array

        def __call__(self, x, u, t):
            return self.rates * x + u

    def states(dtype):
        loop = jc.NonlinearSystem(Decay(jnp.full(1, 0.5, dtype)), 1, 1), jc.LinearController(0.25)
        w = jc.disturbances.Uniform(1)
        return jc.rollout(*loop, squares, w, steps=5, key=jax.random.key(0)).states

    assert_allclose(states(jnp.bfloat16), states(jnp.float32), rtol=1e-6)
