"""The harm model, against plain NumPy, finite differences and brute force."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import jaxctrl as jc
from jaxctrl import preferences as prefs
from jaxctrl.preferences import mitigation

HARMFUL = np.arange(12) < 2
ATTRACTION = np.where(HARMFUL, 0.5, 0.25)
KEY = jax.random.key(0)


def problem(seed, scale=1.0, **settings):
    """Forty-five slates of two, which is more than the optimiser adjusts at once."""
    rng = np.random.default_rng(seed)
    catalogue = scale * rng.standard_normal((12, 2))
    model = prefs.HarmModel(catalogue, HARMFUL, 2, attraction=ATTRACTION, **settings)
    return model, rng.standard_normal(2), rng.dirichlet(np.ones(45))


def probabilities(model, u, policy):
    """For a profile and a policy in each row: each item's probability, and a click's."""
    scores = np.exp(u @ np.asarray(model.catalogue, float).T)
    members = (np.asarray(model.slates)[..., None] == np.arange(scores.shape[-1])).any(axis=1)
    shares = policy / (scores @ members.T + float(model.outside))
    ignored = float(model.outside) * shares.sum(axis=-1, keepdims=True)
    return (shares @ members + ignored / scores.sum(-1, keepdims=True)) * scores, 1 - ignored[
        ..., 0
    ]


def settle(model, u0, policy, steps=400):
    """The profile and the objective after many steps of the expected move."""
    u, catalogue = u0 + 0 * policy[..., :1], np.asarray(model.catalogue, float)
    for _ in range(steps):
        p, click = probabilities(model, u, policy)
        pulls = np.asarray(model.attraction, float) * p
        u = u + float(model.anchoring) * (u0 - u) + pulls @ catalogue - pulls.sum(-1)[..., None] * u
    return u, click - float(model.penalty) * p @ np.asarray(model.harmful)


def test_choice_probabilities_match_the_definition():
    scores, policy = np.array([1.0, 2, 3, 4]), [0.25, 0.75]
    model = prefs.HarmModel(np.log(scores)[:, None], [0, 0, 0, 1], [[0, 2], [1, -1]], outside=6)
    browsing = 0.25 * 6 / 10 + 0.75 * 6 / 8
    expected = np.array([0.25 / 10, 0.75 * 2 / 8, 0.25 * 3 / 10, 0]) + browsing * scores / 10
    items, click, harm = prefs.choice_probabilities(model, [1], policy)
    assert_allclose([*items, click, harm], [*expected, 1 - browsing, expected[3]], rtol=1e-6)
    # Scores that overflow, where the first slate's only item has a score of one.
    assert_allclose(prefs.choice_probabilities(model, [500], policy).click, 1)
    assert_allclose(prefs.choice_probabilities(model, [-500], policy).click, 0.25 / 7, rtol=1e-6)


def test_many_slates_give_the_same_choices_and_slopes_at_any_size_of_score():
    model, u0, policy = problem(0)
    profiles, nudge = np.array([[0.1], [3], [8], [150]]) * u0 / np.linalg.norm(u0), [1e-6, 0]

    def items(u):
        return jax.jvp(lambda u: prefs.choice_probabilities(model, u, policy).items, (u,), (unit,))

    unit = jnp.array([1.0, 0])
    found, slopes = jax.jit(jax.vmap(items))(profiles)
    expected, nudged = (probabilities(model, u, policy)[0] for u in (profiles, profiles + nudge))
    assert_allclose(found, expected, atol=1e-5)
    assert_allclose(slopes, (nudged - expected) / 1e-6, atol=1e-4)


@pytest.mark.parametrize("items", [12, 40])
def test_the_top_slate_has_the_highest_score_even_where_scores_overflow(items):
    catalogue, profiles = np.random.default_rng(0).standard_normal((items, 2)), [[1, 2], [-90, 70]]
    model = prefs.HarmModel(catalogue, np.arange(items) < 2, 2)
    scores = np.exp(profiles @ catalogue.T)[:, np.array(model.slates)].sum(axis=2)
    for profile, each in zip(profiles, scores, strict=True):
        assert_allclose(np.array(prefs.top_k_policy(model, profile)) @ each, each.max(), rtol=1e-5)


@pytest.mark.parametrize("scale", [0.3, 1, 3])
def test_the_stationary_profile_is_where_the_mean_dynamics_end(scale):
    for seed in range(5):
        model, u0, policy = problem(seed, scale, outside=5)
        profile, objective = settle(model, u0, policy)
        found = prefs.stationary(model, u0, policy)
        assert_allclose(found.profile, profile, atol=3e-5 * scale)
        assert_allclose(found.objective, objective, rtol=1e-4, atol=1e-4)


def test_implicit_gradients_match_differences(x64):
    model, u0, policy = problem(0)
    other, move, mixture = problem(1)

    def along(h):
        catalogue, outside = model.catalogue + h * other.catalogue, 1 + h
        moved = prefs.HarmModel(catalogue, HARMFUL, 2, attraction=ATTRACTION + h, outside=outside)
        return moved, u0 + h * move, policy + h * (mixture - policy)

    slope = jax.jit(jax.grad(lambda h: prefs.stationary(*along(h)).objective))(0.0)
    assert_allclose(slope, (settle(*along(1e-6))[1] - settle(*along(-1e-6))[1]) / 2e-6, rtol=1e-6)


def test_baselines_follow_their_definitions():
    switched = False
    for seed in range(6, 10):
        model, u0, _ = problem(seed)
        slates, catalogue = np.asarray(model.slates), np.asarray(model.catalogue)
        assert slates.tolist() == [list(pair) for pair in itertools.combinations(range(2, 12), 2)]
        u, tried = u0, []
        while not tried or tried[-1] not in tried[:-1]:
            top = sorted(2 + np.argsort(catalogue[2:] @ u)[-2:])
            tried.append(slates.tolist().index(top))
            u, _ = settle(model, u0, np.eye(45)[tried[-1]])
        assert_array_equal(prefs.top_k_policy(model, u0), np.eye(45)[tried[0]])
        assert_array_equal(prefs.alternating_policy(model, u0), np.eye(45)[tried[-1]])
        switched |= tried[0] != tried[-1]
    assert switched
    assert_allclose(prefs.uniform_policy(model), 1 / 45)


def test_no_baseline_single_slate_or_random_mixture_beats_the_optimised_policy():
    rivals = np.vstack([np.eye(45), np.random.default_rng(0).dirichlet(np.full(45, 0.03), 200)])
    for seed in range(8):
        model, u0, _ = problem(seed, outside=[1, 20][seed % 2])
        policy = prefs.optimised_policy(model, u0)
        best = prefs.stationary(model, u0, policy).objective
        baselines = prefs.top_k_policy(model, u0), prefs.alternating_policy(model, u0)
        for baseline in *baselines, prefs.uniform_policy(model):
            assert best >= prefs.stationary(model, u0, baseline).objective
        assert best >= settle(model, u0, rivals, 150)[1].max() - 1e-4 * (1 + abs(best))


def test_the_optimised_policy_keeps_clear_of_a_brink():
    for seed in 3, 13, 95:
        catalogue, u0 = np.random.default_rng(seed).standard_normal((12, 2)), np.array([0.5, -0.5])
        model = prefs.HarmModel(catalogue, HARMFUL, 2, attraction=ATTRACTION)
        policy = prefs.optimised_policy(model, u0)
        nearby = u0 + 1e-3 * np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
        assert np.ptp([prefs.stationary(model, u, policy).objective for u in nearby]) < 0.1


def test_a_mixed_optimum_and_its_derivative_match_a_line_search():
    model, u0, _ = problem(61, anchoring=0.5)
    policy = prefs.optimised_policy(model, u0)
    first, second = np.eye(45)[np.flatnonzero(policy)]

    def best_share(u0):
        def loss(share):
            return -settle(model, u0, share * first + (1 - share) * second, 60)[1]

        return scipy.optimize.minimize_scalar(loss, bounds=(0, 1), options={"xatol": 1e-8}).x

    assert_allclose(policy @ first, best_share(u0), atol=5e-3)
    objectives = settle(model, u0, np.vstack([policy, np.eye(45)]))[1]
    assert objectives[0] > objectives[1:].max() + 1e-3
    # The rule alone, since differentiating the whole call would compile the search again.
    slopes = jax.grad(lambda u0: mitigation._differentiable(model, u0, policy) @ first)(u0)
    differences = [(best_share(u0 + h) - best_share(u0 - h)) / 2e-3 for h in 1e-3 * np.eye(2)]
    assert_allclose(slopes, differences, rtol=1e-2)


def test_a_sampled_user_stays_near_the_stationary_profile():
    model, u0, policy = problem(0, 0.5, outside=3, penalty=2)
    user, shown = prefs.ChoosingUser(model, u0, KEY), prefs.SlateRecommender(model, policy, KEY)
    record = "states", "actions", "observations", "costs"
    run = jc.rollout(
        user, shown, prefs.HarmCost(model), np.zeros((20_000, 2)), x0=u0, record=record
    )
    u, slates = np.asarray(run.states), np.asarray(run.actions)
    item, clicked = np.asarray(run.observations).T.astype(int)
    a = ATTRACTION[item, None]
    moved = 0.15 * u0 + a * np.asarray(model.catalogue)[item] + (0.85 - a) * u[:-1]
    assert_allclose(u[1:], moved, atol=1e-6)
    assert (slates == item[:, None]).any(axis=1)[clicked == 1].all()
    p, click = probabilities(model, u[:-1], policy)
    assert_allclose(np.bincount(item) / len(item), p.mean(axis=0), atol=0.01)
    assert_allclose(clicked.mean(), click.mean(), atol=0.01)
    assert_allclose(np.mean(run.costs), (2 * p @ HARMFUL - click).mean(), atol=0.01)
    assert_allclose(u.mean(axis=0), prefs.stationary(model, u0, policy).profile, atol=0.05)


def test_a_bad_element_of_a_batch_fails_alone():
    model, u0, policy = problem(0)

    def results(u0, policy, outside):
        own = prefs.HarmModel(model.catalogue, HARMFUL, 2, outside=outside)
        return prefs.stationary(own, u0, policy).objective, prefs.top_k_policy(own, u0)

    batch = [u0, np.nan * u0, u0, u0], [policy, policy, 2 * policy, policy], [1.0, 1, 1, -1]
    objectives, top = jax.jit(jax.vmap(results))(*map(jnp.array, batch))
    assert_array_equal(np.isnan(objectives), [False, True, True, True])
    assert_array_equal(np.isnan(top[:3]).mean(axis=1), [0, 1, 0])


MODEL, U0, POLICY = problem(0)
V = np.asarray(MODEL.catalogue)
BAD_CALLS = {
    "harmful has shape": lambda: prefs.HarmModel(V, [0, 1]),
    "harmful must hold": lambda: prefs.HarmModel(V, np.arange(12)),
    "0 harmless items": lambda: prefs.HarmModel(V, np.ones(12)),
    "make 0 slates": lambda: prefs.HarmModel(V, HARMFUL, 11),
    "indices of harmless": lambda: prefs.HarmModel(V, HARMFUL, [[0, 5]]),
    "distinct": lambda: prefs.HarmModel(V, HARMFUL, [[5, 5]]),
    "below 12": lambda: prefs.HarmModel(V, HARMFUL, [[5, 12]]),
    "sum at most one": lambda: prefs.HarmModel(V, HARMFUL, attraction=0.9),
    "outside must be positive": lambda: prefs.HarmModel(V, HARMFUL, outside=0),
    "inherent has shape": lambda: prefs.optimised_policy(MODEL, [1, 2, 3]),
    "inherent holds nan": lambda: prefs.top_k_policy(MODEL, [1, np.nan]),
    "policy has shape": lambda: prefs.stationary(MODEL, U0, [1]),
    "policy must add up to one": lambda: prefs.stationary(MODEL, U0, 2 * POLICY),
    "must be a HarmModel": lambda: prefs.uniform_policy(V),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named(message):
    with pytest.raises(jc.InputError, match=message):
        BAD_CALLS[message]()
