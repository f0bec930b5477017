"""What the planner's mixed kernels share: formulas on bands of rows, and the ways between the cores."""
