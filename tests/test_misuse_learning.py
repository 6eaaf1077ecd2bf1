"""What users really pass to identification, the learning controllers and preferences.

The other tests check each answer independently. These check that no form or unit changes it.
"""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxctrl as jc
from jaxctrl import preferences as prefs
from tests import test_bilinear, test_harm, test_identify, test_markov, test_preferences
from tests.forms import assert_same, assert_takes_every_form
from tests.reference import impulse_response, noise, states_under

# The shapes are those of the other tests, so that little is compiled for these alone.
KEY, EYE = jax.random.key(0), np.eye(3)
A, B, C = test_markov.A, test_markov.B, test_markov.C
U, LONG_U, L = test_markov.U, test_identify.U, test_markov.L
X = states_under(A, B, U, 0.1 * noise(len(U), 3))
Y, LONG_Y, PRODUCTS = X[:-1] @ C.T, test_identify.outputs(), test_markov.bilinear(U)
MARKOV = np.array([noise(2, 2), *impulse_response(A, B, C, 24)])
BELIEF = test_bilinear.PLANT, test_bilinear.COST, test_bilinear.NOISE
CATALOGUE, USERS, ITEMS = test_preferences.CATALOGUE, test_preferences.USERS, test_preferences.ITEMS
USER, SHOWN, X0 = test_preferences.BIASED, test_preferences.SHOWN, test_preferences.X0
RATINGS = test_preferences.ratings_of(X0, ITEMS, 0.1)
MODEL, U0, POLICY = test_harm.problem(0)
GAPS = {("outputs", "NaN")}


def identified(inputs=LONG_U, outputs=LONG_Y):
    return jc.identify(inputs, outputs, 3)


def recursion(x, u, next_x, forgetting):
    return jc.RecursiveDynamics(3, 1, forgetting=forgetting).update(x, u, next_x).gram


def robust(radii, scale=1):
    system, cost = jc.LinearSystem(0.9, scale), jc.QuadraticCost(1, scale**2)
    return jc.robust_lqr(system, cost, radii).K


def case(name, function, skip=(), **arrays):
    return pytest.param(function, skip, arrays, id=name)


@pytest.mark.parametrize(
    ("function", "skip", "arrays"),
    [
        case("identify", lambda **x: identified(**x).system, GAPS, inputs=LONG_U, outputs=LONG_Y),
        case("predict", lambda **x: identified().predict(**x), inputs=LONG_U, x0=[1, 2, 3]),
        case("score", lambda **x: identified().score(**x), GAPS, inputs=LONG_U, outputs=LONG_Y),
        case("identify_dynamics", jc.identify_dynamics, inputs=U, states=X, dt=2),
        case(
            "error_radii",
            partial(jc.error_radii, key=KEY, samples=20),
            inputs=U,
            states=X,
            confidence=0.8,
        ),
        case("recursion", recursion, x=[1, 2, 3], u=[4], next_x=[5, 6, 7], forgetting=1),
        case("markov", partial(jc.identify_markov, history=24), GAPS, inputs=U, outputs=Y + U),
        case("ho_kalman", partial(jc.ho_kalman, order=2), markov=[0, 2, 3, 5, 9], dt=2),
        case(
            "identify_bilinear",
            lambda **x: jc.identify_bilinear(**x, order=2, history=L).markov,
            GAPS,
            inputs=U,
            outputs=PRODUCTS,
        ),
        case("multisine", partial(jc.excitation.multisine, KEY, 16), band=[1, 2]),
        case("robust_lqr", robust, radii=[0.1, 0.2]),
        case(
            "AdaptiveLQR",
            lambda **x: jc.AdaptiveLQR(cost=jc.QuadraticCost(EYE, 1), key=KEY, **x).init().policy,
            {("K", "transposed")},  # the cost is then the first thing not to fit
            K=[[1, 2, 3]],
            exploration=2,
        ),
        case("BilinearSystem", jc.BilinearSystem, A=A, B=B, C0=C, Cu=[C, -C]),
        case("two_step_cost", partial(jc.two_step_cost, *BELIEF), action=[1, 2]),
        case(
            "User",
            prefs.Assimilation,
            {("catalogue", "transposed")},  # three items of thirty dimensions
            catalogue=CATALOGUE,
            step_size=1,
            decay=2,
        ),
        case("Fixed", prefs.Fixed, {("item", "a row")}, item=[1, 2, 3]),  # a row is one step
        case("Greedy", partial(prefs.Greedy, USER), preference=[1, 2, 3]),
        case("SignLearner", prefs.SignLearner, catalogue=[[1, 2], [-2, -1]]),
        case("Randomised", partial(prefs.Randomised, key=KEY), catalogue=EYE, weights=[0, 1, 0]),
        case(
            "simulate",
            lambda **x: prefs.simulate(USER, SHOWN, **x, steps=2).states,
            preferences=USERS,
        ),
        case("estimate", partial(prefs.estimate_preference, USER), items=ITEMS, ratings=RATINGS),
        case("drift", prefs.drift, states=EYE + 1, reference=[1, 2, 3]),
        case("homogenisation", prefs.homogenisation, preferences=EYE + 1),
        case("polarisation", prefs.polarisation, preferences=EYE + 1),
        case("steering", partial(prefs.steering_weights, USER), target=X0, start=X0, tolerance=0),
        case(
            "HarmModel",
            prefs.HarmModel,
            catalogue=EYE,
            harmful=[1, 0, 0],
            slates=[[1, 2], [2, -1]],
            attraction=[0.5, 0.25, 0.25],
            anchoring=0.25,
            outside=2,
            penalty=3,
        ),
        case("choices", partial(prefs.choice_probabilities, MODEL), profile=U0, policy=POLICY),
        case("stationary", partial(prefs.stationary, MODEL), inherent=U0, policy=POLICY),
        case("top_k_policy", partial(prefs.top_k_policy, MODEL), inherent=U0),
        case("alternating_policy", partial(prefs.alternating_policy, MODEL), inherent=U0),
        case("optimised_policy", partial(prefs.optimised_policy, MODEL), inherent=U0),
        case("ChoosingUser", partial(prefs.ChoosingUser, MODEL, key=KEY), inherent=U0),
        case("SlateRecommender", partial(prefs.SlateRecommender, MODEL, key=KEY), policy=POLICY),
    ],
)
def test_every_form_gives_the_same_answer_or_a_refusal_by_name(function, skip, arrays):
    assert_takes_every_form(function, skip=skip, **arrays)


def recursive_fit(u, x):
    fit = jc.RecursiveDynamics(3, 2)
    for row in zip(x[:8], u, x[1:], strict=False):
        fit = fit.update(*row)
    return fit.system


def two_step(s):
    cost = jc.QuadraticCost(1, 1, terminal=1)
    model = jc.GaussianNoise(0.01 * s**2, 0.09, 0.1 * s, 2 * s**2)
    return jc.two_step_solution(jc.BilinearSystem(0.9, 1, 0.1 / s, 2.4 / s**2), cost, model).optimal


# Each gives what does not depend on the unit s.
IN_UNITS = {
    "identify": lambda s: identified(LONG_U / s, LONG_Y * s).score(LONG_U / s, LONG_Y * s),
    "identify_dynamics": lambda s: jc.identify_dynamics(U / s, X * s).system.B / s / s,
    "error_radii": lambda s: (
        jc.error_radii(U / s, X * s, KEY, confidence=0.8, samples=20).B / s / s
    ),
    "RecursiveDynamics": lambda s: recursive_fit(U / s, X * s).B / s / s,
    "identify_markov": lambda s: jc.identify_markov(U / s, Y * s, 24).markov / s / s,
    "ho_kalman": lambda s: np.trace(jc.ho_kalman(MARKOV * s, 3).A),
    "identify_bilinear": lambda s: jc.identify_bilinear(U * s, PRODUCTS * s, 2, L).markov * s,
    "robust_lqr": lambda s: robust([0.1, 0.2 * s], s) * s,
    "two_step_solution": lambda s: two_step(s) / s,
    "estimate_preference": lambda s: prefs.estimate_preference(USER, ITEMS * s, RATINGS).initial,
    "OpenLoop items": lambda s: test_preferences.run_one(USER, jc.OpenLoop(ITEMS * s * s)).states,
    "polarisation": lambda s: prefs.polarisation((EYE + 1) * s * s),
    "steering_weights": lambda s: prefs.steering_weights(USER, X0 * s).gap,
}


@pytest.mark.parametrize("name", IN_UNITS)
def test_extreme_units_rescale_the_answer(name):
    for unit in 1e-12, 1e12:
        assert_same(IN_UNITS[name](unit), IN_UNITS[name](1.0), 1e-3, f"in units of {unit}")


@pytest.mark.parametrize("steps", [0, 1])
def test_a_record_of_no_step_or_one_is_refused(steps):
    u, y = U[:steps], Y[:steps]
    for attempt in [
        lambda: jc.identify(u, y),
        lambda: jc.identify_dynamics(u, X[: steps + 1]),
        lambda: jc.error_radii(u, X[: steps + 1], KEY),
        lambda: jc.identify_markov(u, y, 2),
        lambda: jc.identify_bilinear(u, y[:, 0], 1, 2),
        lambda: jc.ho_kalman(MARKOV[:steps], 1),
        lambda: jc.excitation.multisine(KEY, steps),
        lambda: prefs.estimate_preference(USER, ITEMS[:steps], RATINGS[:steps]),
    ]:
        with pytest.raises(jc.InputError, match=r"Too few|empty|at least|too few|items"):
            attempt()


def test_runs_of_no_step_or_one():
    assert_allclose(prefs.simulate(USER, SHOWN, USERS, steps=0).states[:, 0], USERS, atol=1e-6)
    for name in "gaussian", "rademacher", "spherical":
        assert np.all(getattr(jc.excitation, name)(KEY, 1))
        with pytest.raises(jc.InputError, match="steps must be at least 1"):
            getattr(jc.excitation, name)(KEY, 0)
    for make in jc.SeparationController, jc.BeliefPlanner:
        with pytest.raises(jc.InputError, match="steps must be at least 1"):
            make(*BELIEF, steps=0)


def test_a_scalar_plant_takes_flat_records_and_numbers():
    u = U[:12, 0]
    x = states_under(np.array([[0.5]]), np.array([[2.0]]), u[:, None])[:, 0]
    system = jc.identify_dynamics(u, x.tolist()).system
    assert_allclose([system.A, system.B], [[[0.5]], [[2]]], rtol=1e-5)
    assert jc.BilinearSystem(0.9, 1, None, 2).Cu.shape == (1, 1, 1)
