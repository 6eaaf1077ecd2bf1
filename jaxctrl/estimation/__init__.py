"""States from outputs."""
