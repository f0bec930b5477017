"""Tensor graphs, their rewrites, and their partition into kernels. No hardware."""
