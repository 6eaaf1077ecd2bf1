"""Comparators in hindsight, regret, expected costs, norms and responses."""
