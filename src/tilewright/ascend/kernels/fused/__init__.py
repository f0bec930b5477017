"""Fused kernels: a `MapReduce` as a tile program."""
