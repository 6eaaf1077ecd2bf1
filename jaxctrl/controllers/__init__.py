"""Controllers, one to a file."""
