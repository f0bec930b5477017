"""What each ATen operator means, written in the NumPy that Tilewright traces."""

from tilewright.torch_backend.rules import layouts, pointwise, products, reductions  # noqa: F401 (they register)
from tilewright.torch_backend.rules.context import RULES, Context

__all__ = ["RULES", "Context"]
