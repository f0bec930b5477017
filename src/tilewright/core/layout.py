"""A plan that the first release pickled looks here for the class of its specs."""

from tilewright.ir.layout import Layout

__all__ = ["Layout"]
