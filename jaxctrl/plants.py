"""Ready-made plants."""

from jaxctrl.models.pendulums import cart_pole, pendulum
from jaxctrl.models.plants import (
    double_integrator,
    mass_spring_chain,
    thermal_building,
    three_state_benchmark,
)

__all__ = [
    "cart_pole",
    "double_integrator",
    "mass_spring_chain",
    "pendulum",
    "thermal_building",
    "three_state_benchmark",
]
