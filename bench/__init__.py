"""Benchmarks and the chaos run. `docs/benchmarks.md` gives their method and results."""
