"""Figures on matplotlib. Each draws on `ax`, or on a new figure, and returns the axes."""

from jaxctrl.experiments.plots.runs import beliefs, preferences, singular_values, trajectories
from jaxctrl.experiments.plots.studies import heatmap, rate, regret

__all__ = ["beliefs", "heatmap", "preferences", "rate", "regret", "singular_values", "trajectories"]
