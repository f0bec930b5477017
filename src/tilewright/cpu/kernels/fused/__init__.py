"""Fused elementwise operations and reductions."""
