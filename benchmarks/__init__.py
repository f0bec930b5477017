"""Benchmarks. `python -m benchmarks --help` runs the CPU classes."""
