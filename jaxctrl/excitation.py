"""Inputs for identification experiments."""

from jaxctrl.identification.excitation import gaussian, multisine, rademacher, spherical

__all__ = ["gaussian", "multisine", "rademacher", "spherical"]
