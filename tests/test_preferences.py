"""Users on the sphere and their recommenders, against closed forms and plain NumPy."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import jaxctrl as jc
from jaxctrl import preferences as prefs
from jaxctrl.preferences import population

T, KEY = 200, jax.random.key(0)
STILL = np.zeros((T, 3))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def directions(count, seed, d=3):
    return unit(np.random.default_rng(seed).standard_normal((count, d)))


CATALOGUE, USERS, ITEMS = directions(30, 0), directions(200, 1), directions(T, 2)
X0 = USERS[0]
PLAIN, BIASED = prefs.Assimilation(CATALOGUE), prefs.BiasedAssimilation(CATALOGUE)


def path(x, items, etas, biased=True):
    states = [unit(x)]
    for q, eta in zip(items, np.broadcast_to(etas, len(items)), strict=True):
        x = states[-1]
        states.append(unit(x + eta * (x @ q if biased else 1) * q))
    return np.array(states)


def ratings_of(x, items, etas, biased=True):
    return (path(x, items, etas, biased)[:-1] * items).sum(axis=1)


def run_one(user, recommender, x0=X0):
    return jc.rollout(user, recommender, prefs.dissatisfaction, STILL, x0=x0)


@pytest.mark.parametrize("kind", [prefs.Assimilation, prefs.BiasedAssimilation])
def test_dynamics_match_numpy_whatever_the_lengths_of_the_vectors(kind):
    run = run_one(kind(CATALOGUE, 0.3, 0.05), prefs.Fixed(1e25 * ITEMS), 1e-25 * X0)
    problem = X0, ITEMS, 0.3 / (1 + 0.05 * np.arange(T)), kind is prefs.BiasedAssimilation
    assert_allclose(run.states, path(*problem), atol=1e-5)
    assert_allclose(run.costs, 1 - ratings_of(*problem), atol=1e-5)


def test_a_fixed_item_collapses_the_preference_as_in_the_closed_form():
    etas, item = np.linspace(0.08, 0.02, T), CATALOGUE[0] * np.sign(CATALOGUE[0] @ X0)
    run = run_one(prefs.BiasedAssimilation(CATALOGUE, etas), prefs.Fixed(item))
    angles = np.arctan(np.tan(np.arccos(item @ X0)) / np.cumprod([1, *(1 + etas)]))
    assert_allclose(prefs.drift(run.states, item), angles, atol=2e-6)
    assert_allclose(prefs.drift(run.states), angles[0] - angles, atol=2e-6)
    assert_allclose(prefs.regret(run), np.cumsum(1 - np.cos(angles[:-1])), rtol=1e-5)


def test_shared_items_give_consensus_or_two_camps():
    recommender = prefs.Randomised(np.vstack([CATALOGUE[:15], -CATALOGUE[:15]]), KEY)
    for kind, camps in (prefs.Assimilation, 1), (prefs.BiasedAssimilation, 2):
        run = prefs.simulate(kind(CATALOGUE, 0.9), recommender, USERS, steps=T)
        expected = path(USERS[7], np.asarray(run.actions[0]), 0.9, camps == 2)
        assert_allclose(run.states[7], expected, atol=1e-3)
        cosines = np.asarray(run.final.x) @ np.asarray(run.final.x).T
        assert len(np.unique(cosines.round(2))) == camps and np.abs(cosines).min() > 0.99
        cosines = np.einsum("itd,jtd->tij", *[np.asarray(run.states[:, ::20], float)] * 2)
        assert_allclose(prefs.homogenisation(run.states)[::20], cosines.mean((1, 2)), atol=1e-5)
        assert_allclose(prefs.polarisation(run.states)[::20], cosines.var((1, 2)), atol=1e-5)


def test_a_million_users_in_two_camps_are_measured_accurately_in_float32():
    assert_allclose(prefs.polarisation(np.tile([X0, -X0], (500_000, 1))), 1, atol=1e-4)


def test_measures_take_any_lengths_counts_and_angles(x64):
    x = directions(1031, 3)  # a prime, so that the last block overlaps another
    for given in x, x * np.arange(1, 1032)[:, None]:
        assert_allclose(prefs.polarisation(jnp.array(given)), (x @ x.T).var(), rtol=1e-12)
    turns = np.r_[0, 1e-9, np.linspace(0.1, 3, 30), np.pi - 1e-9]
    assert_allclose(prefs.drift(np.c_[np.cos(turns), np.sin(turns)]), turns, rtol=1e-14)


def test_greedy_shows_the_best_item_whether_it_sees_the_preference_or_follows_it():
    # Every item is disliked, so the preference keeps moving and the best item changes.
    catalogue, x0 = unit(np.abs(CATALOGUE)), -unit(np.ones(3))
    for revealed in True, False:
        user = prefs.BiasedAssimilation(catalogue, revealed=revealed)
        run = run_one(user, prefs.Greedy(user, None if revealed else x0), x0)
        best = np.asarray(run.states[:-1]) @ catalogue.T
        assert len(set(best.argmax(axis=1))) > 1
        assert_allclose(1 - np.asarray(run.costs), best.max(axis=1), atol=1e-5)
    assert_allclose(prefs.regret(run, catalogue), 0, atol=1e-4)
    lost = (np.asarray(run.states[:-1]) @ CATALOGUE.T).max(axis=1) - best.max(axis=1)
    assert_allclose(prefs.regret(run, CATALOGUE), np.cumsum(lost), atol=1e-3)


def test_the_sign_of_noisy_ratings_is_enough_for_bounded_regret():
    learner = prefs.SignLearner(np.vstack([CATALOGUE, -CATALOGUE]), index=3)
    noise, record = jc.GaussianNoise(measurement=0.25), ("states", "actions", "observations")
    run = prefs.simulate(BIASED, learner, USERS, steps=T, noise=noise, key=KEY, record=record)
    states, actions = np.asarray(run.states), np.asarray(run.actions)
    errors = np.asarray(run.observations)[..., 0] - (states[:, :-1] * actions).sum(axis=-1)
    assert_allclose([errors.std(), errors.mean(axis=0).std()], [0.5, 0.5 / 200**0.5], rtol=0.15)
    liked = np.sign(USERS @ CATALOGUE[3])[:, None] * CATALOGUE[3]
    assert_allclose(actions[:, -1], liked, atol=1e-6)
    regret = np.asarray(prefs.regret(run))
    assert (regret[:, -1] - regret[:, 3 * T // 4]).max() < 1e-3


def own_lottery(preference, key):
    return prefs.Randomised(np.eye(3), key, [0.25, 0.75, 0])


def test_users_divided_among_threads_keep_their_order_and_draw_independently(monkeypatch):
    monkeypatch.setattr(population, "_BLOCK_BYTES", 4 * 3 * 16)
    monkeypatch.setattr(population, "_WORK_PER_CHUNK", T * 3 * 60)
    run = prefs.simulate(BIASED, own_lottery, USERS, steps=T, key=KEY)
    shown, states = np.asarray(run.actions), np.asarray(run.states)
    assert_allclose(shown.mean(axis=(0, 1)), [0.25, 0.75, 0], rtol=0.03)
    assert len(np.unique(shown, axis=0)) == len(USERS)
    for a, b in (shown[1:], shown[:-1]), (shown[:, 1:], shown[:, :-1]):
        assert abs(np.corrcoef(a[..., 0].ravel(), b[..., 0].ravel())[0, 1]) < 0.02
    assert_allclose(states[:, 0], USERS, atol=1e-6)
    assert_allclose(states[-1], path(USERS[-1], shown[-1], 0.1), atol=1e-5)


def test_a_simulation_continues_exactly():
    noise, users = jc.GaussianNoise(0.01 * np.eye(3)), USERS[:5]
    simulate = partial(prefs.simulate, BIASED, own_lottery, noise=noise, key=KEY, record="states")
    whole, first = simulate(users, steps=6), simulate(users, steps=3)
    rest = simulate(users, steps=3, start=first.final)
    assert_allclose(rest.states, whole.states[:, 3:], atol=1e-6)
    with pytest.raises(jc.InputError, match="start must be"):
        simulate(USERS, steps=3, start=first.final)


def test_equal_chances_are_equal_and_independent():
    shown = jax.vmap(lambda t: prefs.Randomised(np.eye(5), KEY).act(None, None, t)[0])
    drawn = np.asarray(jax.jit(shown)(np.arange(50_000))).argmax(axis=1)
    assert scipy.stats.chisquare(np.bincount(5 * drawn[::2] + drawn[1::2])).pvalue > 0.01


@pytest.mark.parametrize("count", [5, 40])
def test_few_or_many_items_are_drawn_as_often_as_their_weights_say(count):
    weights = np.arange(count) / np.arange(count).sum()
    shown = jax.vmap(lambda t: prefs.Randomised(np.eye(count), KEY, weights).act(None, None, t)[0])
    counts = np.asarray(jax.jit(shown)(np.arange(20_000))).sum(axis=0, dtype=float).round()
    assert counts[0] == 0 and scipy.stats.chisquare(counts[1:], 20_000 * weights[1:]).pvalue > 0.01


def test_steering_weights_are_optimal_and_make_the_target_the_resting_point():
    angles = np.array([0.3, -0.5, 1.1, -0.9])
    items = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    # In the plane, both are linear programs: the biased one in doubled angles.
    for kind, turns in (prefs.Assimilation, angles), (prefs.BiasedAssimilation, 2 * angles):
        best = scipy.optimize.linprog(-np.cos(turns), A_eq=[np.sin(turns), [1] * 4], b_eq=[0, 1])
        weights, gap = prefs.steering_weights(kind(items), [1, 0])
        assert_allclose([*weights, gap], [*best.x, -best.fun], atol=1e-5)
    for target in *USERS[:4], CATALOGUE[0]:
        weights, gap = map(np.asarray, prefs.steering_weights(BIASED, target))
        values, vectors = np.linalg.eigh((CATALOGUE.T * weights) @ CATALOGUE)
        assert_allclose([abs(vectors[:, -1] @ target), gap], [1, values[2] - values[1]], atol=1e-5)


@pytest.mark.parametrize("kind", [prefs.Assimilation, prefs.BiasedAssimilation])
def test_random_items_steer_a_population_to_the_target(kind):
    user = kind(CATALOGUE, 1.0, 0.3)
    recommender = prefs.Randomised(CATALOGUE, KEY, prefs.steering_weights(user, X0).weights)
    final = np.asarray(prefs.simulate(user, recommender, USERS, steps=T).final.x)
    assert np.quantile(np.abs(final @ X0), 0.05) > 0.99
    assert (final[USERS @ X0 > 0.7] @ X0).min() > 0.99


def test_steering_prefers_the_liked_one_of_two_opposite_items():
    user = prefs.BiasedAssimilation([[1, 1], [2, -1], [-1, -1], [-2, 1]])
    assert prefs.steering_weights(user, [1, 0]).weights[2:].sum() < 0.01


def test_steering_says_when_it_cannot():
    user = prefs.BiasedAssimilation(np.eye(3))
    with pytest.raises(jc.StabilityError, match="No distribution"):
        prefs.steering_weights(user, [1, 1, 1])  # an eigenvector of I / 3, but not the only one
    with pytest.raises(jc.StabilityError, match="opposite"):
        prefs.steering_weights(user, [1, 0, 0], start=[-1, 1, 0])
    assert prefs.steering_weights(user, [1, 0.1, 0], tolerance=0.2).weights[0] > 0.999
    targets = jnp.array([[1.0, 0, 0], [1, 0.1, 0], [0, 0, 0]])
    gaps = jax.jit(jax.vmap(lambda target: prefs.steering_weights(user, target).gap))(targets)
    assert_allclose(gaps, [1, np.nan, np.nan], atol=1e-5)
    with pytest.raises(jc.InputError, match="no derivative"):
        jax.grad(lambda target: prefs.steering_weights(user, target).gap)(targets[0])


def test_estimates_are_exact_without_noise_and_least_squares_with_it():
    errors = 0.1 * np.random.default_rng(3).standard_normal(T)
    for x0, eta in zip(USERS[:3], [0.02, 0.2, 1.0], strict=True):
        user, clean = prefs.BiasedAssimilation(CATALOGUE, eta), ratings_of(x0, ITEMS, eta)
        exact = prefs.estimate_preference(user, ITEMS, clean)
        assert_allclose([exact.initial, exact.current], path(x0, ITEMS, eta)[[0, -1]], atol=1e-4)

        def residuals(x, eta=eta, seen=clean + errors):
            return np.append(ratings_of(x, ITEMS, eta) - seen, x @ x - 1)

        fit = scipy.optimize.least_squares(residuals, x0)
        estimate = prefs.estimate_preference(user, ITEMS, pd.Series(clean + errors))
        assert_allclose(estimate.initial, fit.x, atol=2e-3)
        spread = np.trace(np.linalg.pinv(fit.jac[:-1].T @ fit.jac[:-1], rtol=1e-8))
        assert_allclose(estimate.standard_error**2, spread * 2 * fit.cost / (T - 2), rtol=0.05)


def test_the_standard_error_of_a_long_record_holds_in_float32():
    rng = np.random.default_rng(0)
    items, truth = unit(rng.standard_normal((20_000, 3))), unit(np.array([1, 0.5, -0.3]))
    ratings = items @ truth + 0.1 * rng.standard_normal(len(items))
    estimate = prefs.estimate_preference(prefs.BiasedAssimilation(items[:9], 0), items, ratings)
    assert_allclose(estimate.standard_error, 0.1 * (2 * 3 / len(items)) ** 0.5, rtol=0.03)


@pytest.mark.parametrize("items", [ITEMS * [1, 1, 0], np.vstack([ITEMS[[0] * (T - 5)], ITEMS[:5]])])
def test_items_in_a_plane_or_varied_too_late_give_no_estimate(items):
    with pytest.raises(jc.InputError, match="do not determine"):
        prefs.estimate_preference(BIASED, items, ratings_of(X0, unit(items), 0.1))


def total(x0, catalogue, eta, weights):
    user, recommender = prefs.BiasedAssimilation(catalogue, eta), prefs.Randomised
    run = run_one(user, recommender(catalogue, KEY, weights), x0)
    return run.total_cost + prefs.drift(run.states).sum(), run.actions


def test_gradients_match_differences_and_are_nan_in_the_weights(x64):
    catalogue, x0, weights = directions(4, 4), USERS[1], np.full(4, 0.25)
    function = jax.jit(jax.grad(total, (0, 1, 2, 3), has_aux=True))
    (*gradients, in_weights), shown = function(x0, catalogue, 0.1, weights)
    drawn, moves = (shown @ catalogue.T).argmax(axis=1), (USERS[2], directions(4, 5), 0.3)

    def reference(h):
        x, items, eta = (p + h * move for p, move in zip((x0, catalogue, 0.1), moves, strict=True))
        states = path(x, unit(items)[drawn], eta)
        ratings = (states[:-1] * unit(items)[drawn]).sum(axis=1)
        return (1 - ratings).sum() + np.arccos(states[1:] @ states[0]).sum()

    slope = sum(np.vdot(gradient, move) for gradient, move in zip(gradients, moves, strict=True))
    assert_allclose(slope, (reference(1e-6) - reference(-1e-6)) / 2e-6, rtol=1e-6)
    assert np.isnan(in_weights).all()


def test_a_long_simulation_has_second_derivatives(x64):
    steps, user = 1100, partial(prefs.BiasedAssimilation, CATALOGUE)  # enough to be segmented

    def paid(eta):
        run = prefs.simulate(user(eta), prefs.Fixed(ITEMS[0]), USERS[:3], steps=steps, record=())
        return run.total_cost.sum()

    def reference(eta):
        return sum((1 - ratings_of(x, ITEMS[[0] * steps], eta)).sum() for x in USERS[:3])

    low, middle, high = (reference(1e-3 + h) for h in (-1e-6, 0, 1e-6))
    assert_allclose(jax.jit(jax.hessian(paid))(1e-3), (low - 2 * middle + high) / 1e-12, rtol=1e-4)


def test_a_bad_element_of_a_batch_fails_alone():
    x0, catalogue = np.tile(X0, (5, 1)), np.tile(CATALOGUE, (5, 1, 1))
    eta, weights = np.full(5, 0.1), np.full((5, 30), 1 / 30)
    x0[1], catalogue[2, 29], eta[3], weights[4] = 0, 0, -0.1, 1
    totals, _ = jax.jit(jax.vmap(total))(x0, catalogue, eta, weights)
    assert_array_equal(np.isnan(totals), [False, True, True, True, True])


def test_long_embeddings_lower_for_accelerators_in_full_precision():
    def regret(catalogue, x0):
        user = prefs.BiasedAssimilation(catalogue)
        run = prefs.simulate(user, prefs.Greedy(user, x0[0]), x0, steps=5)
        return prefs.regret(run, catalogue).sum() + prefs.polarisation(run.final.x)

    arguments = jnp.array(directions(4, 0, d=12)), jnp.array(directions(2, 1, d=12))
    exported = jax.export.export(jax.jit(jax.grad(regret)), platforms=["cuda", "tpu"])(*arguments)
    products = re.findall(r"stablehlo\.dot_general.*", exported.mlir_module())
    assert products and all("[HIGHEST, HIGHEST]" in line for line in products)


def test_new_values_do_not_compile_again_and_float32_stays_so(x64, compilations):
    def experiment(seed):
        catalogue, users = (directions(count, seed).astype(np.float32) for count in (30, 200))
        recommender = prefs.Randomised(catalogue, jax.random.key(seed))
        run = prefs.simulate(prefs.Assimilation(catalogue, seed / 10), recommender, users, steps=3)
        return prefs.homogenisation(run.final.x)

    assert experiment(1).dtype == np.float32
    compilations.clear()
    experiment(2)
    assert not compilations


SHOWN = prefs.Fixed(ITEMS)
BAD_CALLS = {
    r"catalogue has a zero vector at index \[1\]": lambda: prefs.Assimilation([[1, 0], [0, 0]]),
    "catalogue holds nan": lambda: prefs.Randomised([[1, np.nan]], KEY),
    "catalogue has shape": lambda: prefs.Assimilation([1, 0, 0]),
    "step_size must be": lambda: prefs.Assimilation(CATALOGUE, -1),
    "item has a zero vector": lambda: prefs.Fixed([0, 0, 0]),
    "x0 .* has a zero vector": lambda: run_one(BIASED, SHOWN, [0, 0, 0]),
    "zero if not given": lambda: run_one(BIASED, SHOWN, None),
    "x0 has shape": lambda: run_one(BIASED, SHOWN, [1, 0]),
    r"action has shape \(2,\)": lambda: run_one(BIASED, prefs.Fixed([1, 0])),
    "covers only 5": lambda: run_one(BIASED, prefs.Fixed(ITEMS[:5])),
    "system covers only 2": lambda: run_one(prefs.Assimilation(CATALOGUE, [1, 1]), SHOWN),
    "preferences has a zero": lambda: prefs.simulate(PLAIN, SHOWN, 0 * USERS, steps=T),
    "preferences has shape": lambda: prefs.polarisation(X0),
    "weights must add up to one": lambda: prefs.Randomised(np.eye(3), KEY, [1, 1, 1]),
    "weights must be zero or positive": lambda: prefs.Randomised(np.eye(3), KEY, [2, -1, 0]),
    "weights has shape": lambda: prefs.Randomised(np.eye(3), KEY, [1, 0]),
    "key must be": lambda: prefs.Randomised(np.eye(3), 0),
    "Greedy must know": lambda: prefs.Greedy(PLAIN),
    "no item opposed": lambda: prefs.SignLearner(np.eye(3)),
    "target has shape": lambda: prefs.steering_weights(PLAIN, [1, 0]),
    "ratings has shape": lambda: prefs.estimate_preference(PLAIN, ITEMS, [1, 0]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named(message):
    with pytest.raises(jc.InputError, match=message):
        BAD_CALLS[message]()
