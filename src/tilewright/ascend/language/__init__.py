"""Writing a tile program: the builder, the instructions, and the passes that finish it."""
