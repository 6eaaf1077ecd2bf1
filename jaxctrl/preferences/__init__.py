"""Recommendation under preference dynamics: what is shown changes what is liked."""

from jaxctrl.preferences.baselines import alternating_policy, top_k_policy, uniform_policy
from jaxctrl.preferences.choosing import ChoosingUser, HarmCost, SlateRecommender
from jaxctrl.preferences.estimation import PreferenceEstimate, estimate_preference
from jaxctrl.preferences.harm import Choices, HarmModel, choice_probabilities
from jaxctrl.preferences.measures import drift, homogenisation, polarisation, regret
from jaxctrl.preferences.mitigation import optimised_policy
from jaxctrl.preferences.population import simulate
from jaxctrl.preferences.recommenders import Fixed, Greedy, Randomised, SignLearner
from jaxctrl.preferences.resting import Outcome, stationary
from jaxctrl.preferences.steering import Steering, steering_weights
from jaxctrl.preferences.users import Assimilation, BiasedAssimilation, User, dissatisfaction

__all__ = [
    "Assimilation",
    "BiasedAssimilation",
    "Choices",
    "ChoosingUser",
    "Fixed",
    "Greedy",
    "HarmCost",
    "HarmModel",
    "Outcome",
    "PreferenceEstimate",
    "Randomised",
    "SignLearner",
    "SlateRecommender",
    "Steering",
    "User",
    "alternating_policy",
    "choice_probabilities",
    "dissatisfaction",
    "drift",
    "estimate_preference",
    "homogenisation",
    "optimised_policy",
    "polarisation",
    "regret",
    "simulate",
    "stationary",
    "steering_weights",
    "top_k_policy",
    "uniform_policy",
]
