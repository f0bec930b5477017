"""What each ATen operator means, written in the NumPy that Tilewright traces."""

# Importing a module of rules registers them.
from tilewright.torch_backend.rules import indexing, layouts, losses, pointwise, products, reductions  # noqa: F401
from tilewright.torch_backend.rules.context import RULES, Context

__all__ = ["RULES", "Context"]
