"""A function over a grid: read the axes, trace it in blocks, run those in chunks."""
