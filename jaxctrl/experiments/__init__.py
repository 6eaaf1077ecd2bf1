"""Sweeps, comparisons, storage, plots and the demo."""
