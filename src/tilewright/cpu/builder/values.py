"""Typed scalars and vectors, whose Python operators emit instructions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from llvmlite import ir

from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, DType
from tilewright.ir.errors import InternalError

if TYPE_CHECKING:
    from tilewright.cpu.builder.control import Builder

# The IRBuilder method for (floats, signed integers, unsigned integers and masks).
_INSTRUCTIONS = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", None, None),
    "//": (None, "sdiv", "udiv"),
    "%": (None, "srem", "urem"),
    "&": (None, "and_", "and_"),
    "|": (None, "or_", "or_"),
    "^": (None, "xor", "xor"),
    "<<": (None, "shl", "shl"),
    ">>": (None, "ashr", "lshr"),
}


def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    """Booleans are one-bit masks. The 16-bit floats are only stored, so they are their bits."""
    floats = {FLOAT32: ir.FloatType(), FLOAT64: ir.DoubleType()}
    element = floats.get(dtype) or ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar (one lane) or a vector. Python numbers and scalars are widened to meet a vector.

    Dtypes never change unasked: see `convert`. `//` and `%` round toward zero. LLVM may not contract or
    reorder these operators, so a value has the same bits wherever it is computed. `Builder.fma` is explicit.
    """

    builder: Builder
    ir: Any
    dtype: DType
    lanes: int = 1

    @property
    def is_float(self) -> bool:
        return self.dtype in (FLOAT32, FLOAT64)

    @property
    def mangled(self) -> str:
        """The type as LLVM spells it in the name of an intrinsic."""
        element = "i1" if self.dtype == BOOL else f"{'f' if self.is_float else 'i'}{8 * self.dtype.itemsize}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def like(self, instruction: Any) -> Value:
        return Value(self.builder, instruction, self.dtype, self.lanes)

    def _binary(self, symbol: str, left: Operand, right: Operand) -> Value:
        first, second = self.builder.unify(left, right)
        method = _INSTRUCTIONS[symbol][0 if first.is_float else 1 if first.dtype.kind == "i" else 2]
        if method is None:
            raise InternalError(f"{symbol} is not defined on {first.dtype}")
        return first.like(getattr(self.builder.ir, method)(first.ir, second.ir))

    def _compare(self, symbol: str, other: Operand) -> Value:
        first, second = self.builder.unify(self, other)
        emit = self.builder.ir
        if first.is_float:  # as in NumPy, only != holds for a NaN
            compare = emit.fcmp_unordered if symbol == "!=" else emit.fcmp_ordered
        else:
            compare = emit.icmp_signed if first.dtype.kind == "i" else emit.icmp_unsigned
        return Value(self.builder, compare(symbol, first.ir, second.ir), BOOL, first.lanes)

    def __add__(self, other: Operand) -> Value:
        return self._binary("+", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("-", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self._binary("-", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self._binary("*", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("/", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self._binary("/", other, self)

    def __floordiv__(self, other: Int) -> Value:
        return self._binary("//", self, other)

    def __mod__(self, other: Int) -> Value:
        return self._binary("%", self, other)

    def __and__(self, other: Int) -> Value:
        return self._binary("&", self, other)

    def __or__(self, other: Int) -> Value:
        return self._binary("|", self, other)

    def __xor__(self, other: Int) -> Value:
        return self._binary("^", self, other)

    def __lshift__(self, other: Int) -> Value:
        return self._binary("<<", self, other)

    def __rshift__(self, other: Int) -> Value:
        return self._binary(">>", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Value:
        return self.like(self.builder.ir.fneg(self.ir)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def eq(self, other: Operand) -> Value:
        return self._compare("==", other)

    def ne(self, other: Operand) -> Value:
        return self._compare("!=", other)

    def __bool__(self) -> bool:
        raise InternalError("a run-time value has no truth while the kernel is built: use Builder.when")

    def bitcast(self, dtype: DType) -> Value:
        """The same bits as another type, in as many lanes as they fill."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Value(self.builder, self.builder.ir.bitcast(self.ir, llvm_type(dtype, lanes)), dtype, lanes)

    def splat(self, lanes: int) -> Value:
        """This scalar in every lane. A vector of that many lanes is returned as it is."""
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise InternalError(f"{self.lanes} lanes meet {lanes}")
        return self.builder.undefined(self.dtype, lanes).with_lane(0, self).shuffle([0] * lanes)

    def lane(self, index: int) -> Value:
        if self.lanes == 1:
            return self
        position = self.builder.const(index, INT32).ir
        return Value(self.builder, self.builder.ir.extract_element(self.ir, position), self.dtype)

    def with_lane(self, index: int, scalar: Value) -> Value:
        if self.lanes == 1:
            return scalar
        position = self.builder.const(index, INT32).ir
        return self.like(self.builder.ir.insert_element(self.ir, scalar.ir, position))

    def parts(self, lanes: int) -> list[Value]:
        """This vector cut into narrower ones."""
        return [self.shuffle(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """The listed lanes, of this vector followed by `other`. The result has a lane for each index."""
        second = self if other is None else other
        if self.lanes == 1 or len(indices) == 1:  # LLVM shuffles only from vectors to vectors
            result = self.builder.undefined(self.dtype, len(indices))
            for position, index in enumerate(indices):
                result = result.with_lane(
                    position, (self, second)[index // self.lanes].lane(index % self.lanes)
                )
            return result
        shuffled = self.builder.ir.shuffle_vector(self.ir, second.ir, self.builder.vector(indices, INT32).ir)
        return Value(self.builder, shuffled, self.dtype, len(indices))


Operand: TypeAlias = Value | int | float
Int: TypeAlias = Value | int
