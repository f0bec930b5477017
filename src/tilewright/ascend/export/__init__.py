"""Ascend C export: the source of a job's kernels, and a project around it. docs/export.md is the manual."""
