"""Tracing: NumPy code runs once on stand-ins for its arguments, and leaves a graph."""

from tilewright.graph.tracing import elementwise, reductions, shapes  # noqa: F401 (they register rules)
from tilewright.graph.tracing.scalars import PinnedScalarChanged, Symbol, pinned
from tilewright.graph.tracing.tracer import Trace, Tracer

__all__ = ["PinnedScalarChanged", "Symbol", "Trace", "Tracer", "pinned"]
