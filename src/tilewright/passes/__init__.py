"""Rewrites of programs and of the work in their steps. No hardware."""
