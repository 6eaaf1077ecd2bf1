"""Benchmarks. Run all with `python -m benchmarks`, or one as in `python -m benchmarks.regret`."""
