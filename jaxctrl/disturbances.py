"""Disturbances to pass to `rollout`. They add, scale, and enter through a matrix with `E @ w`."""

from jaxctrl.core.disturbance import Recorded
from jaxctrl.models.disturbances import (
    Adversary,
    Autoregressive,
    Constant,
    Gaussian,
    RandomWalk,
    Sinusoid,
    Switching,
    Uniform,
)

__all__ = [
    "Adversary",
    "Autoregressive",
    "Constant",
    "Gaussian",
    "RandomWalk",
    "Recorded",
    "Sinusoid",
    "Switching",
    "Uniform",
]
