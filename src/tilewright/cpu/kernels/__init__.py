"""A planner for each kind of work, and the routines that it chooses from."""
