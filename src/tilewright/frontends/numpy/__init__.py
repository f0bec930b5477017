"""Tracing: NumPy code runs once on stand-ins for its arguments, and leaves a graph.

Importing a module of rules registers them.
"""

from tilewright.frontends.numpy import (  # noqa: F401
    composites,
    creation,
    einsum,
    elementwise,
    indexing,
    products,
    reductions,
    shapes,
)
from tilewright.frontends.numpy.scalars import Symbol, pinned
from tilewright.frontends.numpy.trace import Trace
from tilewright.frontends.numpy.tracer import Operand, Tracer

__all__ = ["Operand", "Symbol", "Trace", "Tracer", "pinned"]
