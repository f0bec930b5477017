"""PyTorch's symbolic sizes as ours."""

import math
from collections.abc import Mapping
from functools import reduce

import sympy
import torch
from torch.utils._sympy import functions

from tilewright.ir.dtypes import as_dtype
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.layout import Layout
from tilewright.ir.sizes import dim, maximum, minimum


class Symbols(dict[sympy.Symbol, int]):
    """The dimension for each symbol. One that is not given is named by its turn, and may have any value."""

    def __init__(self, given: Mapping[sympy.Symbol, int] | None = None) -> None:
        super().__init__(given or {})

    def __missing__(self, symbol: sympy.Symbol) -> int:
        self[symbol] = dim(f"size{len(self)}", min=0)
        return self[symbol]

    def layout(self, tensor: torch.Tensor) -> Layout:
        dtype = as_dtype(tensor.dtype)
        strides = tuple(self.size(stride) * dtype.itemsize for stride in tensor.stride())
        return Layout(tuple(map(self.size, tensor.shape)), strides, dtype)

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
                return operands[0] // operands[1]
            case functions.Mod() | functions.PythonMod():
                return operands[0] % operands[1]
            case functions.Max() | sympy.Max():
                return reduce(maximum, operands)
            case functions.Min() | sympy.Min():
                return reduce(minimum, operands)
        raise UnsupportedError(f"the size {expression} is not integer arithmetic")


def symbols_of(value: object) -> set[sympy.Symbol]:
    """Those in a traced tensor's sizes and strides, or in a number."""
    numbers = (*value.shape, *value.stride()) if isinstance(value, torch.Tensor) else [value]
    return {symbol for x in numbers if isinstance(x, torch.SymInt) for symbol in x.node.expr.free_symbols}
