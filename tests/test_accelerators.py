"""Public functions lower for CUDA and TPU with full-precision products. Nothing is compiled.

Tiny products are spelled out as sums, which would hide a missing precision, so n is large.
"""

import re
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxctrl as jc
from jaxctrl import disturbances, excitation, plants, preferences
from tests.reference import assert_lowers_in_full_precision

N, T = 13, 200
KEY, W, X0 = jax.random.key(0), np.ones((T, N), np.float32), np.ones(N, np.float32)

# Their own tests lower these.
ELSEWHERE = """
    GPC paper_gpc lqr lqg hinf expected_cost kalman_smoother MPC train worst_disturbance
    SeparationController BeliefPlanner AdaptiveLQR identify identify_bilinear
    BiasedAssimilation Greedy simulate polarisation
"""
# Protocols, results and errors compute nothing, and `around`, `lqg` and `hinf` build the rest.
PASSIVE = """
    Controller Cost Disturbance FeatureMap Learner System User Belief BilinearEstimate Choices
    Comparison DynamicsEstimate ErrorRadii Estimates Feedback LoopState MarkovEstimate Outcome Plan
    PreferenceEstimate Run SteadyKalman Steering Step StrongStability Training TwoStepCost
    TwoStepSolution WorstCase Shifted LQGController HInfinityController JaxctrlError InputError
    DivergenceError InfeasibleError PrecisionError StabilityError
"""


def problem(A):
    """Every part depends on A, as a function of known values would be run and not lowered."""
    return jc.LinearSystem(A, A), jc.QuadraticCost(A, A), jc.LinearSystem(A, A, C=A)


def structure(A):
    _, _, sensed = problem(A)
    return [
        jc.controllability_matrix(sensed),
        jc.observability_matrix(sensed),
        jc.controllability_gramian(sensed),
        jc.observability_gramian(sensed, steps=3),
        jc.is_controllable(sensed),
        jc.is_observable(sensed),
        jc.frequency_response(sensed, A[0]),
        jc.h2_norm(sensed),
        jc.system_distance(sensed, sensed),
        jc.ho_kalman(jc.markov_parameters(sensed, 5), N),
        jc.solve_lyapunov(A, A),
        jc.strong_stability(A, A, A),
    ]


def designs(A):
    (system, cost, sensed), noise = problem(A), jc.GaussianNoise(A, A, A[0], A)
    a = A[0, 0]
    scalar = jc.BilinearSystem(a, a, a, a), jc.QuadraticCost(a, a), jc.GaussianNoise(a, a, a, a)
    return [
        jc.solve_dare(A, A, A, A),
        jc.least_hinf_level(system, cost),
        jc.steady_state_kalman(sensed, noise),
        jc.kalman_filter(sensed, noise, W, W),
        jc.kalman_predictor(sensed, noise, W, W),
        jc.two_step_cost(jc.BilinearSystem(A, A, A, jnp.stack([A] * N)), cost, noise, A[0]),
        jc.two_step_solution(*scalar),
    ]


def identification(A):
    y, key = jnp.tile(A, (20, 1)), jax.random.fold_in(KEY, A[0, 0].astype(int))
    signals = excitation.gaussian, excitation.multisine, excitation.rademacher, excitation.spherical
    sensed, names = problem(A)[2], (None, None)
    model = jc.IdentifiedModel(sensed, jc.GaussianNoise(A, A), A[0], A[0], A, A[0], *names)
    return [
        [signal(key, T, N) for signal in signals],
        jc.identify_dynamics(y[1:], y),
        jc.identify_markov(y, y, 2),
        jc.error_radii(y[1:], y, key),
        jc.RecursiveDynamics(N, N).update(A[0], A[1], A[2]),
        model.predict(y),
        model.score(y, y),
    ]


def hindsight(A):
    system, cost, _ = problem(A)
    run = jc.rollout(system, jc.best_linear(system, cost, W), cost, W)
    return jc.regret(system, run, cost, jc.best_disturbance_action)


def online(A):
    (system, cost, sensed), features = problem(A), (jc.Forecast(W, 2), jc.Spectral(20, 2))
    seen, noise = jc.OutputCost(cost), jc.GaussianNoise(A, A)
    grc = jc.GRC(sensed, seen, memory=2, features=features)
    return [
        jc.rollout(jc.Saturated(sensed, -1, 1), grc, seen, noise, steps=3, key=KEY),
        jc.rollout(system, jc.AdaptiveGPC(A, cost, KEY, memory=2), cost, W),
        jc.ogd_with_memory(lambda x, t: jnp.sum(x * x), A[0], steps=3, memory=2, step_size=0.1),
    ]


def models(A):
    (system, cost, _), a = problem(A), A[0, 0]
    regimes = [disturbances.Constant(a), disturbances.Uniform(a), disturbances.RandomWalk(a)]
    w = disturbances.Switching(regimes, 2) + disturbances.Sinusoid(a) + disturbances.Recorded(W)
    w += A @ disturbances.Gaussian(a) + disturbances.Autoregressive(A[0]) + disturbances.Adversary()
    costs = jc.L1Cost(a) + jc.HuberCost(a) + jc.SoftBounds(state=(-1, 1), weight=a)
    chosen = jc.AdversarialCost(lambda z, x, u: x @ A @ z, lambda z, x, u, t: x, A[0])
    plant = jc.NonlinearSystem(lambda x, u, t, A: A @ jnp.sin(x) + u, N, N, params=A)
    controllers = [
        jc.PID(A, A, A, dt=1),
        jc.OpenLoop(W),
        jc.DisturbanceActionController(system, A, A[None]),
        jc.ModuleController(eqx.nn.Linear(N, N, key=KEY)),
        jc.around(plant, jc.lqr, cost),
    ]
    return [
        jc.rollout(system, jc.LinearController(A), costs, w, key=KEY),
        [jc.rollout(plant, controller, chosen, W).total_cost for controller in controllers],
        jc.linearize(plants.cart_pole(length=a)),
        jc.linearize(plants.pendulum(length=a)),
        jc.ilqr(plant, cost, X0, steps=3),
        plants.mass_spring_chain(4, mass=a),
        plants.thermal_building(8, envelope=a),
        plants.double_integrator(a),
        plants.three_state_benchmark(),
    ]


def recommendation(A):
    user, p = preferences.Assimilation(A), preferences
    recommenders = p.Fixed(A[0]), p.Randomised(A, KEY), p.SignLearner(A)
    runs = [jc.rollout(user, each, p.dissatisfaction, W, x0=A[0]) for each in recommenders]
    model = p.HarmModel(A, np.arange(N) < 2)
    policy = p.uniform_policy(model)
    slates = p.SlateRecommender(model, policy, KEY)
    return [
        runs,
        preferences.regret(runs[0], A),
        p.drift(A),
        p.homogenisation(A),
        p.estimate_preference(user, A, A[0]),
        p.choice_probabilities(model, A[0], policy),
        p.stationary(model, A[0], policy),
        [find(model, A[0]) for find in (p.top_k_policy, p.alternating_policy, p.optimised_policy)],
        jc.rollout(p.ChoosingUser(model, A[0], KEY), slates, p.HarmCost(model), W, x0=A[0]),
    ]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "task", [structure, designs, identification, hindsight, online, models, recommendation]
)
def test_lowers_in_full_precision(task):
    assert_lowers_in_full_precision(lambda A: jax.tree.leaves(task(A)), jnp.eye(N))


def test_eigenvalues_lower_for_cuda():
    def task(A):
        return jc.poles(sensed := problem(A)[2]), jc.hinf_norm(sensed)

    assert_lowers_in_full_precision(task, jnp.eye(N), platforms=["cuda"])


def test_each_public_name_is_lowered_or_listed_in_the_manual():
    spaces = jc, disturbances, excitation, plants, preferences
    public = {name for space in spaces for name in space.__all__}
    here = Path(__file__)
    manual = (here.parents[1] / "docs" / "accelerators.md").read_text()
    listed = re.findall(r"`(?:\w+\.)?(\w+)`", "".join(re.findall(r"^\|.*?\|", manual, re.M)))
    used = re.findall(r"\w*(?=\.)|(?<=\.)\w+", here.read_text())
    assert public - {*ELSEWHERE.split(), *PASSIVE.split(), *listed, *used} == set()
