"""Tracing: NumPy code runs once on stand-ins for its arguments, and leaves a graph.

Importing a module of rules registers them.
"""

from tilewright.graph.tracing import composites, einsum, elementwise, reductions, shapes  # noqa: F401
from tilewright.graph.tracing.scalars import PinnedScalarChanged, Symbol, pinned
from tilewright.graph.tracing.tracer import Trace, Tracer

__all__ = ["PinnedScalarChanged", "Symbol", "Trace", "Tracer", "pinned"]
