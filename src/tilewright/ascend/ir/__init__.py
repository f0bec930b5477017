"""Tile programs as data: scalars, tensors, instructions and statements, and how they read in Ascend C."""
