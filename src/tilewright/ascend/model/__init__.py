"""A chip in software: the checking simulator, the timing model, and the scalar unit that they share."""
