"""What each ATen operator means, written in the NumPy that Tilewright traces."""

# Importing a module of rules registers them.
from tilewright.torch_backend.rules import (  # noqa: F401
    composites,
    convolution,
    indexing,
    layers,
    layouts,
    losses,
    pointwise,
    products,
    reductions,
)
from tilewright.torch_backend.rules.context import EXPORT_RULES, RULES, Context
from tilewright.torch_backend.rules.sizes import SIZE_RULES

__all__ = ["EXPORT_RULES", "RULES", "SIZE_RULES", "Context"]
