"""Tilewright: a tensor-kernel compiler and operator library."""
