"""Differentiable control on JAX."""

from jaxctrl import disturbances, excitation, plants, plot, preferences
from jaxctrl.analysis.distance import system_distance
from jaxctrl.analysis.expectation import expected_cost
from jaxctrl.analysis.frequency import frequency_response, h2_norm, hinf_norm
from jaxctrl.analysis.hindsight import best_disturbance_action, best_linear
from jaxctrl.analysis.regret import regret
from jaxctrl.analysis.structure import (
    controllability_gramian,
    controllability_matrix,
    is_controllable,
    is_observable,
    markov_parameters,
    observability_gramian,
    observability_matrix,
    poles,
)
from jaxctrl.analysis.training import Training, train
from jaxctrl.analysis.two_step import TwoStepCost, TwoStepSolution, two_step_cost, two_step_solution
from jaxctrl.analysis.worst_case import WorstCase, worst_disturbance
from jaxctrl.base.errors import (
    DivergenceError,
    InfeasibleError,
    InputError,
    JaxctrlError,
    PrecisionError,
    StabilityError,
)
from jaxctrl.controllers.adaptive import AdaptiveLQR
from jaxctrl.controllers.disturbance_action import DisturbanceActionController
from jaxctrl.controllers.hinf import HInfinityController, hinf, least_hinf_level
from jaxctrl.controllers.linear import LinearController
from jaxctrl.controllers.lqg import LQGController, lqg
from jaxctrl.controllers.lqr import lqr
from jaxctrl.controllers.module import ModuleController
from jaxctrl.controllers.online.adaptive import AdaptiveGPC
from jaxctrl.controllers.online.descent import ogd_with_memory
from jaxctrl.controllers.online.feature_maps import Forecast, Spectral
from jaxctrl.controllers.online.features import FeatureMap
from jaxctrl.controllers.online.gpc import GPC
from jaxctrl.controllers.online.grc import GRC
from jaxctrl.controllers.online.learner import Learner
from jaxctrl.controllers.online.paper import paper_gpc
from jaxctrl.controllers.open_loop import OpenLoop
from jaxctrl.controllers.operating_point import Shifted, around
from jaxctrl.controllers.pid import PID
from jaxctrl.controllers.planner import BeliefPlanner
from jaxctrl.controllers.robust import robust_lqr
from jaxctrl.controllers.separation import SeparationController
from jaxctrl.controllers.trajectory.ilqr import Plan, ilqr
from jaxctrl.controllers.trajectory.mpc import MPC
from jaxctrl.core.controller import Controller, Feedback
from jaxctrl.core.cost import AdversarialCost, Cost, OutputCost
from jaxctrl.core.disturbance import Disturbance
from jaxctrl.core.driver import Driver
from jaxctrl.core.loop import LoopState, Step
from jaxctrl.core.rollout import Run, rollout
from jaxctrl.core.system import System
from jaxctrl.estimation.belief import Belief
from jaxctrl.estimation.kalman import Estimates, kalman_filter, kalman_predictor, kalman_smoother
from jaxctrl.estimation.steady import SteadyKalman, steady_state_kalman
from jaxctrl.experiments.comparison import Comparison, compare
from jaxctrl.experiments.storage.loading import load
from jaxctrl.experiments.storage.saving import save
from jaxctrl.experiments.sweeps.sweep import sweep
from jaxctrl.identification.bilinear import BilinearEstimate, identify_bilinear
from jaxctrl.identification.dynamics import (
    DynamicsEstimate,
    ErrorRadii,
    error_radii,
    identify_dynamics,
)
from jaxctrl.identification.linear import identify
from jaxctrl.identification.markov import MarkovEstimate, identify_markov
from jaxctrl.identification.model import IdentifiedModel
from jaxctrl.identification.realisation import ho_kalman
from jaxctrl.identification.recursive import RecursiveDynamics
from jaxctrl.linalg.certificate import StrongStability, strong_stability
from jaxctrl.linalg.lyapunov import solve_lyapunov
from jaxctrl.linalg.riccati import solve_dare
from jaxctrl.models.bilinear_system import BilinearSystem
from jaxctrl.models.costs import HuberCost, L1Cost, QuadraticCost, SoftBounds
from jaxctrl.models.interchange import from_statespace, to_control, to_scipy
from jaxctrl.models.linear_system import LinearSystem
from jaxctrl.models.linearization import linearize
from jaxctrl.models.noise import GaussianNoise
from jaxctrl.models.nonlinear_system import NonlinearSystem
from jaxctrl.models.saturation import Saturated

__all__ = [
    "GPC",
    "GRC",
    "MPC",
    "PID",
    "AdaptiveGPC",
    "AdaptiveLQR",
    "AdversarialCost",
    "Belief",
    "BeliefPlanner",
    "BilinearEstimate",
    "BilinearSystem",
    "Comparison",
    "Controller",
    "Cost",
    "Disturbance",
    "DisturbanceActionController",
    "DivergenceError",
    "Driver",
    "DynamicsEstimate",
    "ErrorRadii",
    "Estimates",
    "FeatureMap",
    "Feedback",
    "Forecast",
    "GaussianNoise",
    "HInfinityController",
    "HuberCost",
    "IdentifiedModel",
    "InfeasibleError",
    "InputError",
    "JaxctrlError",
    "L1Cost",
    "LQGController",
    "Learner",
    "LinearController",
    "LinearSystem",
    "LoopState",
    "MarkovEstimate",
    "ModuleController",
    "NonlinearSystem",
    "OpenLoop",
    "OutputCost",
    "Plan",
    "PrecisionError",
    "QuadraticCost",
    "RecursiveDynamics",
    "Run",
    "Saturated",
    "SeparationController",
    "Shifted",
    "SoftBounds",
    "Spectral",
    "StabilityError",
    "SteadyKalman",
    "Step",
    "StrongStability",
    "System",
    "Training",
    "TwoStepCost",
    "TwoStepSolution",
    "WorstCase",
    "around",
    "best_disturbance_action",
    "best_linear",
    "compare",
    "controllability_gramian",
    "controllability_matrix",
    "disturbances",
    "error_radii",
    "excitation",
    "expected_cost",
    "frequency_response",
    "from_statespace",
    "h2_norm",
    "hinf",
    "hinf_norm",
    "ho_kalman",
    "identify",
    "identify_bilinear",
    "identify_dynamics",
    "identify_markov",
    "ilqr",
    "is_controllable",
    "is_observable",
    "kalman_filter",
    "kalman_predictor",
    "kalman_smoother",
    "least_hinf_level",
    "linearize",
    "load",
    "lqg",
    "lqr",
    "markov_parameters",
    "observability_gramian",
    "observability_matrix",
    "ogd_with_memory",
    "paper_gpc",
    "plants",
    "plot",
    "poles",
    "preferences",
    "regret",
    "robust_lqr",
    "rollout",
    "save",
    "solve_dare",
    "solve_lyapunov",
    "steady_state_kalman",
    "strong_stability",
    "sweep",
    "system_distance",
    "to_control",
    "to_scipy",
    "train",
    "two_step_cost",
    "two_step_solution",
    "worst_disturbance",
]
