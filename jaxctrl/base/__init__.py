"""Errors, argument checks and compilation."""
