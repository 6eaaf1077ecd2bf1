"""Files that hold arrays and a JSON header, and no code."""
