"""Gathers and scatters: copies in which one side's addresses are data."""
