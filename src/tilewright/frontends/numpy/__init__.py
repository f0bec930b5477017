"""Tracing: NumPy code runs once on stand-ins for its arguments, and leaves a graph.

Importing a module of rules registers them.
"""

from tilewright.frontends.numpy import composites, einsum, elementwise, reductions, shapes  # noqa: F401
from tilewright.frontends.numpy.scalars import PinnedScalarChanged, Symbol, pinned
from tilewright.frontends.numpy.tracer import Trace, Tracer

__all__ = ["PinnedScalarChanged", "Symbol", "Trace", "Tracer", "pinned"]
