"""Batched matrix products on the cube cores: one kernel, four templates that tile it, and its staging."""
