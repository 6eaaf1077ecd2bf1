"""Comparators in hindsight, and regret."""
