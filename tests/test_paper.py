"""The statements of "Online Control with Adversarial Disturbances", on the library's own runs."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
import scipy.signal
from numpy.linalg import matrix_power
from numpy.testing import assert_allclose

import jaxctrl as jc
from benchmarks import shared
from jaxctrl.controllers.online.learner import IdealCost
from tests import reference
from tests.reference import integrator, lqr_gain, noise, norm, random_plant, total, wave

pytestmark = pytest.mark.usefixtures("x64")

A, B = random_plant(3, 2, seed=1)
K = lqr_gain(A, B)
F = A - B @ K


def problem():
    return jc.LinearSystem(A, B), jc.QuadraticCost(np.eye(3), np.eye(2))


def run_with_policies(gpc, w):
    system, cost = problem()
    return jc.rollout(system, gpc, cost, w, probe=lambda step: gpc.frozen(step.controller_state).M)


def test_algorithm_1_matches_a_numpy_transcription():
    w, proof = 3 * wave(30, 3), jc.strong_stability(A, B, K)
    H = math.ceil(math.log(proof.kappa**2 * 30) / proof.gamma)
    radii = np.asarray(2 * proof.kappa**3 * (1 - proof.gamma) ** np.arange(H))
    run = run_with_policies(jc.paper_gpc(*problem(), steps=30, step_size=0.01), w)
    actions, policies = reference.gpc_actions(A, B, K, w, H, 0.01, H + 1, radii)
    assert np.isclose(np.linalg.norm(policies, 2, axis=(2, 3)), radii).any()  # it did project
    assert_allclose(run.probed, policies, atol=1e-8)
    assert_allclose(run.actions, actions, atol=1e-8)


@pytest.mark.parametrize(("n", "m", "horizon"), [(2, 1, None), (3, 2, 2), (40, 12, 7)])
def test_an_optimiser_receives_the_gradient_of_the_ideal_cost(n, m, horizon):
    (A, B), w = random_plant(n, m, radius=0.9), wave(10, n)
    system, cost = jc.LinearSystem(A, B), jc.QuadraticCost(np.eye(n), np.eye(m))
    gpc = jc.GPC(system, cost, memory=5, optimizer=optax.sgd(1e-4), horizon=horizon)
    expected, _ = reference.gpc_actions(A, B, lqr_gain(A, B), w, 5, 1e-4, horizon or 10)
    assert_allclose(jc.rollout(system, gpc, cost, w).actions, expected, atol=1e-9)


@pytest.mark.skipif(not (shared.SHARED / "plain_gpc.py").exists(), reason="shared/ is absent")
def test_sgd_reproduces_the_plain_form():
    (system, cost), w = problem(), jnp.array(wave(300, 3))
    expected = shared.plain_gpc()(A, B, K, cost, w, 1e-3, 10)
    for horizon, tolerance in (11, 1e-9), (None, 1e-2):
        gpc = jc.GPC(system, cost, optimizer=optax.sgd(1e-3), horizon=horizon)
        assert_allclose(jc.rollout(system, gpc, cost, w).costs, expected, rtol=tolerance)


@pytest.mark.parametrize("h", [0, 2, 7])
def test_lemma_4_3_state_evolution(h):
    H, t, w = 4, 30, noise(40, 3)
    run = run_with_policies(jc.GPC(*problem(), memory=H, optimizer=optax.sgd(0.01)), w)
    M = np.asarray(run.probed)

    def transfer(i):
        terms = (
            matrix_power(F, j) @ B @ M[t - j, i - j - 1] for j in range(h + 1) if 0 < i - j <= H
        )
        return matrix_power(F, i) * (i <= h) + sum(terms)

    driven = sum(transfer(i) @ w[t - i] for i in range(H + h + 1))
    assert norm(M[t, 0] - M[t - 1, 0]) > 1e-3
    assert_allclose(run.states[t + 1], matrix_power(F, h + 1) @ run.states[t - h] + driven)


def constants(*gains):
    proofs = [jc.strong_stability(A, B, gain) for gain in gains]
    return max(float(p.kappa) for p in proofs), min(float(p.gamma) for p in proofs)


def state_bound(kappa, gamma, H, W):
    tau = 2 * kappa**3
    contraction = 1 - kappa**2 * (1 - gamma) ** (H + 1)
    assert contraction > 0
    return W * kappa**3 * (1 + H * norm(B) * tau) / (gamma * contraction) + tau * W / gamma


def test_lemma_5_2_a_disturbance_action_policy_imitates_any_stable_gain():
    (system, cost), w, other = problem(), wave(200, 3), lqr_gain(A, B, R=30 * np.eye(2))
    (kappa, gamma), W = constants(K, other), np.linalg.norm(w, axis=1).max()
    target = jc.rollout(system, jc.LinearController(other), cost, w)
    for H in 20, 150:
        M = np.array([(K - other) @ matrix_power(A - B @ other, i) for i in range(H)])
        run = jc.rollout(system, jc.DisturbanceActionController(system, K, M), cost, w)
        gap = 2 * W * H * norm(B) ** 2 * kappa**5 * (1 - gamma) ** H / gamma
        assert_allclose(run.states[: H + 2], target.states[: H + 2], atol=1e-10)
        assert np.linalg.norm(run.states - target.states, axis=1).max() <= gap + 1e-12
        bound = 200 * 2 * state_bound(kappa, gamma, H, W) * gap
        assert abs(run.total_cost - target.total_cost) <= bound + 1e-9
        assert all(norm(M[i]) <= 2 * kappa**3 * (1 - gamma) ** i for i in range(H))
    assert_allclose(run.total_cost, target.total_cost, rtol=1e-8)


@pytest.mark.parametrize("H", [8, 40])
def test_theorem_5_3_the_ideal_cost_is_close_to_the_real_one(H):
    T, (kappa, gamma) = 100, constants(K)
    w = wave(T, 3)
    run = run_with_policies(jc.paper_gpc(*problem(), steps=T, step_size=1e-3, memory=H), w)
    policies = np.asarray(run.probed).__getitem__
    ideal = [reference.simulate(A, B, K, policies, w, max(t - H - 1, 0), t)[-1] for t in range(T)]
    D = state_bound(kappa, gamma, H, np.linalg.norm(w, axis=1).max())
    gap = np.abs(np.sum(np.square(ideal), axis=1) - run.costs).sum()
    assert gap <= 2 * T * 2 * D**2 * kappa**3 * (1 - gamma) ** (H + 1)
    assert gap <= 10 * kappa**2 * (1 - gamma) ** (H + 1) * run.total_cost  # the same decay, tighter


def test_the_staged_gradient_is_jax_grad_of_the_ideal_cost():
    system, cost = problem()
    gpc = jc.GPC(system, cost, memory=3, optimizer=optax.sgd(1e-3), offset=True)
    state = jc.rollout(system, gpc, cost, noise(9, 3)).final.controller_state
    past = gpc.counterfactual.opened(state.past, state.recall.recent)
    loss, policy = IdealCost(gpc.counterfactual, past, cost, jnp.int32(9)), jnp.array(noise(2, 10))
    assert_allclose(loss.gradient(policy), jax.grad(loss)(policy))


def test_theorem_5_1_regret_grows_as_the_root_of_time_against_an_adversary():
    system = jc.LinearSystem(0.9, 1)
    # Both push against the state: the disturbance outward, and the cost by tilting.
    w = jc.disturbances.Adversary(1.0, lambda x, u, t: jnp.sign(x) / 2 + jnp.sin(t / 3))
    cost = jc.AdversarialCost(
        lambda x, u, weight: weight * x @ x + u @ u, lambda _, x, u, t: 1.0 + (x[0] > 0), 1.0
    )

    def regret(run):
        """Against the best policy of ten lags, by weighted least squares."""
        pushes, K = np.float64(run.disturbances[:, 0]), float(gpc.K[0, 0])
        lags = scipy.linalg.toeplitz(np.append(0, pushes[:-1]), np.zeros(10))
        x = scipy.signal.lfilter([0, 1], [1, K - 0.9], np.c_[pushes, lags], axis=0)
        rows = np.vstack(
            [np.sqrt(run.cost_parameters)[:, None] * x, np.c_[0 * pushes, lags] - K * x]
        )
        return float(run.total_cost) - np.linalg.lstsq(rows[:, 1:], rows[:, 0])[1][0]

    lengths, regrets = np.array([500, 4000, 32_000]), []
    for T in lengths:
        gpc = jc.paper_gpc(system, cost, steps=T, step_size=0.02 / np.sqrt(T))
        run = jc.rollout(system, gpc, cost, w, steps=T)
        regrets.append(regret(run))
        if lengths[0] == T:  # each length would compile the search again
            assert_allclose(jc.regret(system, run, cost)[-1], regrets[0], rtol=1e-3)
    slope = np.polyfit(np.log(lengths), np.log(regrets), 1)[0]
    assert 0.3 < slope < 0.65
    assert jc.regret(system, run, cost, against=jc.best_linear)[-1] <= regrets[-1]
    fixed = jc.rollout(system, jc.LinearController(gpc.K), cost, w, steps=T)
    assert regret(fixed) > 5 * regrets[-1]


def test_the_proofs_step_size_makes_the_run_scale_with_the_disturbance():
    system, cost = integrator()

    def policy(scale):
        gpc = jc.paper_gpc(system, cost, steps=50, disturbance_bound=2 * scale, gradient_bound=2)
        run = jc.rollout(system, gpc, cost, scale * wave(50))
        assert run.total_cost < total(system, jc.lqr(system, cost), cost, scale * wave(50))
        return gpc.frozen(run.final.controller_state).M

    assert_allclose(policy(1e6), policy(1), rtol=1e-8)


def test_algorithm_2_follows_its_recursion_and_meets_theorem_4_6():
    T, H = 2000, 3
    targets = 0.5 + np.sign(noise(T, 1)[:, 0])
    # On [-1, 1] the diameter is 2, and the slope is at most 1 in all plays together.
    step_size = 2 / np.sqrt((1 + H**2) * T)
    plays = jc.ogd_with_memory(
        lambda window, t: optax.huber_loss(window.mean(), jnp.array(targets)[t]),
        -1.0,
        steps=T,
        memory=H,
        step_size=step_size,
        project=lambda x: jnp.clip(x, -1, 1),
    )
    x = np.asarray(plays.points)
    assert_allclose(x[1:], np.clip(x - step_size * np.clip(x - targets, -1, 1), -1, 1)[:-1])
    means = np.convolve(np.r_[[-1] * H, x], np.ones(H + 1) / (H + 1), "valid")
    assert_allclose(plays.losses, optax.huber_loss(means, targets))
    best = min(optax.huber_loss(targets - point).sum() for point in np.linspace(-1, 1, 41))
    assert plays.losses.sum() - best <= 3 * 2 * np.sqrt((1 + H**2) * T)


def test_the_paper_form_says_what_it_lacks():
    system, cost = integrator()
    with pytest.raises(jc.InputError, match="Pass disturbance_bound"):
        jc.paper_gpc(system, cost, steps=10)
    with pytest.raises(jc.InputError, match="pass memory"):
        jax.jit(lambda system: jc.paper_gpc(system, cost, steps=10, step_size=1))(system)
    with pytest.raises(jc.InputError, match="too long to run"):
        jc.paper_gpc(jc.LinearSystem(0.99999, 1), jc.L1Cost(), steps=10, step_size=1, K=0)
