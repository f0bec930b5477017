"""Benchmarks of the Ascend targets. Every time that they report for a chip is modelled."""
