"""The table of operations, for graphs and fused kernels. Unless noted, each means what NumPy's ufunc does."""

import math
from enum import Enum, StrEnum, auto

import numpy as np

from tilewright.ir.dtypes import BOOL, FLOATS, DType


class Kind(Enum):
    LEAF = auto()
    ACCESS = auto()  # in a kernel, of one of its views
    ELEMENTWISE = auto()
    COMPARISON = auto()  # elementwise too, with a boolean result
    REDUCTION = auto()
    VIEW = auto()
    STORED = auto()  # its value is always in memory, so it is in graphs and never in a fused kernel


class Op(StrEnum):
    """A row is a name, a kind and an arity, which is None if it varies.

    A reduction adds the operation that combines two partial results, and that operation's identity. The
    back ends know nothing else of it.
    """

    kind: Kind
    arity: int | None
    _combiner: str
    _identity: float

    def __new__(
        cls, name: str, kind: Kind = Kind.LEAF, arity: int | None = 0, combiner: str = "", identity: float = 0
    ) -> "Op":
        op = str.__new__(cls, name)
        op._value_, op.kind, op.arity, op._combiner, op._identity = name, kind, arity, combiner, identity
        return op

    # Leaves. A graph has INPUT and ARRAY where a kernel has LOAD.
    INPUT = "input", Kind.LEAF, 0
    ARRAY = "array", Kind.LEAF, 0  # captured by the traced function
    CONSTANT = "constant", Kind.LEAF, 0
    SCALAR = "scalar", Kind.LEAF, 0  # a number that comes with each call

    # Accesses. In a graph, a GATHER's table comes before its indices, which are int64.
    LOAD = "load", Kind.ACCESS, 0
    GATHER = "gather", Kind.ACCESS, None
    IOTA = "iota", Kind.ACCESS, 0  # 0, 1, 2, ...

    # Elementwise. Operands share one dtype, and only the casts and WHERE take the 16-bit floats.
    # Powers, roots and logarithms are exact wherever they can be.
    CAST = "cast", Kind.ELEMENTWISE, 1
    BITCAST = "bitcast", Kind.ELEMENTWISE, 1  # to a type of the same width
    WHERE = "where", Kind.ELEMENTWISE, 3  # (mask, if true, if false)
    ADD = "add", Kind.ELEMENTWISE, 2
    SUBTRACT = "subtract", Kind.ELEMENTWISE, 2
    MULTIPLY = "multiply", Kind.ELEMENTWISE, 2
    DIVIDE = "divide", Kind.ELEMENTWISE, 2  # integers round toward zero, and give 0 for a divisor of 0
    FLOOR_DIVIDE = "floor_divide", Kind.ELEMENTWISE, 2  # integers only
    FMOD = "fmod", Kind.ELEMENTWISE, 2
    POWER = "power", Kind.ELEMENTWISE, 2  # floats only
    HYPOT = "hypot", Kind.ELEMENTWISE, 2
    ARCTAN2 = "arctan2", Kind.ELEMENTWISE, 2
    MINIMUM = "minimum", Kind.ELEMENTWISE, 2
    MAXIMUM = "maximum", Kind.ELEMENTWISE, 2
    COPYSIGN = "copysign", Kind.ELEMENTWISE, 2
    NEGATIVE = "negative", Kind.ELEMENTWISE, 1
    ABS = "abs", Kind.ELEMENTWISE, 1
    SQRT = "sqrt", Kind.ELEMENTWISE, 1
    RSQRT = "rsqrt", Kind.ELEMENTWISE, 1
    CBRT = "cbrt", Kind.ELEMENTWISE, 1
    EXP = "exp", Kind.ELEMENTWISE, 1
    EXP2 = "exp2", Kind.ELEMENTWISE, 1
    EXPM1 = "expm1", Kind.ELEMENTWISE, 1
    LOG = "log", Kind.ELEMENTWISE, 1
    LOG2 = "log2", Kind.ELEMENTWISE, 1
    LOG10 = "log10", Kind.ELEMENTWISE, 1
    LOG1P = "log1p", Kind.ELEMENTWISE, 1
    TANH = "tanh", Kind.ELEMENTWISE, 1
    ERF = "erf", Kind.ELEMENTWISE, 1
    SIN = "sin", Kind.ELEMENTWISE, 1
    COS = "cos", Kind.ELEMENTWISE, 1
    FLOOR = "floor", Kind.ELEMENTWISE, 1
    RINT = "rint", Kind.ELEMENTWISE, 1
    AND = "and", Kind.ELEMENTWISE, 2  # bitwise, on integers and booleans
    OR = "or", Kind.ELEMENTWISE, 2
    XOR = "xor", Kind.ELEMENTWISE, 2
    LEFT_SHIFT = "left_shift", Kind.ELEMENTWISE, 2
    RIGHT_SHIFT = "right_shift", Kind.ELEMENTWISE, 2
    NOT = "not", Kind.ELEMENTWISE, 1
    LESS = "less", Kind.COMPARISON, 2
    LESS_EQUAL = "less_equal", Kind.COMPARISON, 2
    EQUAL = "equal", Kind.COMPARISON, 2
    NOT_EQUAL = "not_equal", Kind.COMPARISON, 2

    # Reductions. MAX and MIN propagate NaN, and on booleans are any and all.
    SUM = "sum", Kind.REDUCTION, 1, "add", 0
    MEAN = (
        "mean",
        Kind.REDUCTION,
        1,
        "add",
        0,
    )  # the sum divided by the count, not multiplied by its reciprocal
    PROD = "prod", Kind.REDUCTION, 1, "multiply", 1
    MAX = "max", Kind.REDUCTION, 1, "maximum", -math.inf
    MIN = "min", Kind.REDUCTION, 1, "minimum", math.inf
    BITWISE_AND = "bitwise_and", Kind.REDUCTION, 1, "and", -1
    BITWISE_OR = "bitwise_or", Kind.REDUCTION, 1, "or", 0
    BITWISE_XOR = "bitwise_xor", Kind.REDUCTION, 1, "xor", 0

    # Views. In a kernel, BROADCAST repeats a row's value along the row, and the others are strides.
    BROADCAST = "broadcast", Kind.VIEW, 1
    RESHAPE = "reshape", Kind.VIEW, 1
    TRANSPOSE = "transpose", Kind.VIEW, 1
    SLICE = "slice", Kind.VIEW, 1
    WINDOWS = "windows", Kind.VIEW, 1  # they overlap, so what they view is always stored first

    # Graphs only.
    CONCATENATE = "concatenate", Kind.STORED, None
    MATMUL = "matmul", Kind.STORED, None  # (a, b) or (a, b, bias)
    UPDATE = "update", Kind.STORED, 2  # (base, what replaces a slice of it)
    SCATTER = "scatter", Kind.STORED, None  # (base, values, *indices)
    SCAN = "scan", Kind.STORED, 1

    @property
    def combiner(self) -> "Op":
        return Op(self._combiner)

    def identity(self, dtype: DType) -> int | float:
        """In an integer type, the infinities stand for its ends, and -1 for all ones."""
        if dtype in FLOATS:
            return float(self._identity)
        low, high = (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
        return high if self._identity == -1 and not low else int(min(max(self._identity, low), high))


def _of_kind(*kinds: Kind) -> frozenset[Op]:
    return frozenset(op for op in Op if op.kind in kinds)


ELEMENTWISE = _of_kind(Kind.ELEMENTWISE, Kind.COMPARISON)
ACCESSES = _of_kind(Kind.ACCESS)
STORED = _of_kind(Kind.STORED)
COMPARISONS = _of_kind(Kind.COMPARISON)
REDUCTIONS = _of_kind(Kind.REDUCTION)
VIEWS = _of_kind(Kind.VIEW)
