"""BroadcastTo and ViewCopy. `planner` chooses a template; the other modules tile and build the kernels."""
