"""Tensor graphs: tracing NumPy code, passes, and partition into kernels. No hardware."""
