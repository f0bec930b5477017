"""Formulas that every front end shares, in the NumPy that Tilewright traces."""
