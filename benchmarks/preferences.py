"""Consensus, polarisation, collapse and its prevention, and the harm model's policies."""

import time

import jax
import numpy as np

import jaxctrl as jc
from benchmarks import shared
from jaxctrl import preferences as prefs

ITEMS, D = 100, 5


def mass_media(rng):
    """1,000 users all see the same 5,000 random items."""
    catalogue, users = rng.standard_normal((ITEMS, D)), rng.standard_normal((1_000, D))
    recommender = prefs.Randomised(catalogue, jax.random.key(0))
    print("\nshared random items  homogenisation  polarisation")
    finals = {"at the start": users}
    for kind in prefs.Assimilation, prefs.BiasedAssimilation:
        run = prefs.simulate(kind(catalogue, 0.3), recommender, users, steps=5_000, record=())
        finals[kind.__name__] = run.final.x
    for name, x in finals.items():
        print(f"{name:21}{prefs.homogenisation(x):14.3f}{prefs.polarisation(x):14.3f}")


def collapse(rng):
    """200 users with decaying steps and noisy ratings, under each recommender."""
    half, users = rng.standard_normal((ITEMS // 2, D)), rng.standard_normal((200, D))
    catalogue = np.vstack([half, -half])
    user = prefs.BiasedAssimilation(catalogue, step_size=0.2, decay=0.02)

    def hold(preference, key):
        return prefs.Randomised(catalogue, key, prefs.steering_weights(user, preference).weights)

    recommenders = {
        "fixed": prefs.Fixed(catalogue[0]),
        "sign learner": prefs.SignLearner(catalogue),
        "greedy": lambda preference, key: prefs.Greedy(user, preference),
        "uniform": lambda preference, key: prefs.Randomised(catalogue, key),
        "holding": hold,
    }
    noise, key = jc.GaussianNoise(measurement=0.01), jax.random.key(0)
    print("\nrecommender   drift, degrees: median    most  polarisation  regret: 2,500  5,000")
    for name, recommender in recommenders.items():
        run = prefs.simulate(user, recommender, users, steps=5_000, noise=noise, key=key)
        drift, regret = np.degrees(prefs.drift(run.states)[:, -1]), prefs.regret(run).mean(axis=0)
        print(
            f"{name:14}{np.median(drift):22.1f}{drift.max():8.1f}"
            f"{prefs.polarisation(run.final.x):14.3f}{regret[2_499]:15.1f}{regret[-1]:7.1f}"
        )


def harm(rng):
    """50 users, and 40 items of which 8 are harmful and lie to one side."""
    harmful = np.arange(40) < 8
    catalogue = 0.7 * rng.standard_normal((40, D)) + np.outer(harmful, np.eye(D)[0])
    users = 0.7 * rng.standard_normal((50, D))
    policies = {
        "optimised": prefs.optimised_policy,
        "top-k": prefs.top_k_policy,
        "alternating": prefs.alternating_policy,
        "uniform": lambda model, inherent: prefs.uniform_policy(model),
    }
    print("\nk  outside  policy       objective  click    harm  least lead  users ahead  ms a user")
    for k, outside in (1, 1), (1, 20), (2, 1), (2, 20):
        attraction = np.where(harmful, 0.5, 0.25)
        model = prefs.HarmModel(catalogue, harmful, k, attraction=attraction, outside=outside)
        results = {}
        for name, design in policies.items():
            jax.block_until_ready(design(model, users[0]))
            start = time.perf_counter()
            found = jax.block_until_ready([design(model, inherent) for inherent in users])
            each = 1e3 * (time.perf_counter() - start) / len(users)
            outcomes = [prefs.stationary(model, *x)[1:] for x in zip(users, found, strict=True)]
            click, harmed, results[name] = np.array(outcomes).T
            lead = results["optimised"] - results[name]
            print(
                f"{k}{outside:9}  {name:13}{results[name].mean():9.3f}{click.mean():7.3f}"
                f"{harmed.mean():8.4f}{lead.min():12.1e}{(lead > 1e-4).sum():13}{each:11.1f}"
            )


def main():
    print(shared.machine())
    for experiment in mass_media, collapse, harm:
        experiment(np.random.default_rng(0))


if __name__ == "__main__":
    main()
