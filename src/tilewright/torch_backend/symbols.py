"""PyTorch's symbolic sizes as ours."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

from tilewright.ir.errors import UnsupportedError
from tilewright.ir.sizes import dim, lowest, maximum, minimum


class Symbols(dict[sympy.Symbol, int]):
    """The dimension for each symbol. One that is not given has the symbol's name, and may have any value."""

    def __init__(self, given: Mapping[sympy.Symbol, int] | None = None) -> None:
        super().__init__(given or {})

    def __missing__(self, symbol: sympy.Symbol) -> int:
        self[symbol] = dim(symbol.name, min=0)
        return self[symbol]

    def size(self, number: object) -> int:
        if isinstance(number, torch.SymInt):
            return self._converted(number.node.expr)
        if type(number) is not int:
            raise UnsupportedError(f"{number} is no size")
        return number

    def _converted(self, expression: sympy.Expr) -> int:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol and expression.is_integer:
            return self[expression]
        operands = list(map(self._converted, expression.args))
        match expression:
            case sympy.Add():
                return sum(operands)
            case sympy.Mul():
                return math.prod(operands)
            case sympy.Pow() if type(operands[1]) is int and operands[1] > 0:
                return math.prod(operands[:1] * operands[1])
            case functions.FloorDiv():
                return operands[0] // _as_divisor(operands[1])
            case functions.Mod() | functions.PythonMod():
                return operands[0] % _as_divisor(operands[1])
            case functions.Max() | sympy.Max():
                return reduce(maximum, operands)
            case functions.Min() | sympy.Min():
                return reduce(minimum, operands)
        raise UnsupportedError(f"the size {expression} is not integer arithmetic")


def _as_divisor(size: int) -> int:
    """PyTorch has seen to it that this is not 0, but our dimensions do not know."""
    if lowest(size) >= 0:
        return maximum(size, 1)
    if type(size) is not int:
        raise UnsupportedError(f"the divisor {size} may have either sign")
    return size


def hint(size: Any) -> Any:
    """The value that a size had while tracing, if any. Asking this way adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size
