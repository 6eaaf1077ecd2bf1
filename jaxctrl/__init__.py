"""Differentiable control on JAX."""

from jaxctrl import disturbances, plants
from jaxctrl.analysis.hindsight import best_disturbance_action, best_linear
from jaxctrl.analysis.regret import regret
from jaxctrl.base.errors import DivergenceError, InputError, JaxctrlError, StabilityError
from jaxctrl.controllers.disturbance_action import DisturbanceActionController
from jaxctrl.controllers.linear import LinearController
from jaxctrl.controllers.lqr import lqr
from jaxctrl.controllers.online.descent import ogd_with_memory
from jaxctrl.controllers.online.gpc import GPC
from jaxctrl.controllers.online.learner import Learner
from jaxctrl.controllers.online.paper import paper_gpc
from jaxctrl.core.controller import Controller, Feedback
from jaxctrl.core.cost import AdversarialCost, Cost
from jaxctrl.core.disturbance import Disturbance
from jaxctrl.core.driver import Driver
from jaxctrl.core.loop import LoopState, Step
from jaxctrl.core.rollout import Run, rollout
from jaxctrl.core.system import System
from jaxctrl.linalg.certificate import StrongStability, strong_stability
from jaxctrl.linalg.riccati import solve_dare
from jaxctrl.models.costs import HuberCost, L1Cost, QuadraticCost, SoftBounds
from jaxctrl.models.linear_system import LinearSystem

__all__ = [
    "GPC",
    "AdversarialCost",
    "Controller",
    "Cost",
    "Disturbance",
    "DisturbanceActionController",
    "DivergenceError",
    "Driver",
    "Feedback",
    "HuberCost",
    "InputError",
    "JaxctrlError",
    "L1Cost",
    "Learner",
    "LinearController",
    "LinearSystem",
    "LoopState",
    "QuadraticCost",
    "Run",
    "SoftBounds",
    "StabilityError",
    "Step",
    "StrongStability",
    "System",
    "best_disturbance_action",
    "best_linear",
    "disturbances",
    "lqr",
    "ogd_with_memory",
    "paper_gpc",
    "plants",
    "regret",
    "rollout",
    "solve_dare",
    "strong_stability",
]
