"""Running a planned program on the user's arrays."""
