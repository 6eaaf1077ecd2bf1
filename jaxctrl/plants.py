"""Ready-made plants."""

from jaxctrl.models.plants import (
    double_integrator,
    mass_spring_chain,
    thermal_building,
    three_state_benchmark,
)

__all__ = ["double_integrator", "mass_spring_chain", "thermal_building", "three_state_benchmark"]
