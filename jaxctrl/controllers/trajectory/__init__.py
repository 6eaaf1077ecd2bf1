"""Trajectory optimisation for nonlinear plants: iLQR, and predictive control built on it."""
