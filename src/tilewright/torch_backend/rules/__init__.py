"""What each ATen operator means, written in the NumPy that Tilewright traces."""

# Importing a module of rules registers them.
from tilewright.torch_backend.rules import indexing, layouts, losses, pointwise, products, reductions  # noqa: F401
from tilewright.torch_backend.rules.context import RULES, Context
from tilewright.torch_backend.rules.sizes import SIZE_RULES

__all__ = ["RULES", "SIZE_RULES", "Context"]
