"""Kernels for a `Chain`, made of the products' helpers. docs/attention.md describes them."""
