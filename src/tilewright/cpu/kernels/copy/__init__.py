"""Strided copies and broadcasts."""
