"""A planner for each kind of work, and the tile programs that it builds."""
