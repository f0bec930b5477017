"""The public operators, and the path from a call to a planned launch."""
