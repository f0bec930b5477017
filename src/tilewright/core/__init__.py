"""Holds only the names under which the first release pickled its objects."""
