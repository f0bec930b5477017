"""The operations of tensor graphs and fused kernels. Unless noted, each means what NumPy's ufunc does."""

from enum import StrEnum, auto


class Op(StrEnum):
    # Leaves. A graph has INPUT and ARRAY where a kernel has LOAD.
    INPUT = auto()
    ARRAY = auto()  # captured by the traced function
    LOAD = auto()
    CONSTANT = auto()
    SCALAR = auto()  # a number that comes with each call

    # Elementwise. Operands share one dtype, and only CAST and WHERE take the 16-bit floats.
    CAST = auto()
    WHERE = auto()  # (mask, if true, if false)
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()  # integers round toward zero, and give 0 for a divisor of 0
    FLOOR_DIVIDE = auto()  # integers only
    FMOD = auto()
    POWER = auto()  # floats only; like the other powers, roots and logarithms, exact wherever it can be
    HYPOT = auto()
    ARCTAN2 = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    COPYSIGN = auto()
    NEGATIVE = auto()
    ABS = auto()
    SQRT = auto()
    RSQRT = auto()
    CBRT = auto()
    EXP = auto()
    EXP2 = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG2 = auto()
    LOG10 = auto()
    LOG1P = auto()
    TANH = auto()
    ERF = auto()
    SIN = auto()
    COS = auto()
    FLOOR = auto()
    RINT = auto()
    AND = auto()  # bitwise, on integers and booleans
    OR = auto()
    XOR = auto()
    NOT = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()

    # Reductions. MAX and MIN propagate NaN, and on booleans are any and all.
    SUM = auto()
    MEAN = auto()  # the sum divided by the count, not multiplied by its reciprocal
    PROD = auto()
    MAX = auto()
    MIN = auto()

    # Views. In a kernel, BROADCAST repeats a row's value along the row, and the others are strides.
    BROADCAST = auto()
    RESHAPE = auto()
    TRANSPOSE = auto()
    SLICE = auto()

    # Graphs only.
    CONCATENATE = auto()
    MATMUL = auto()  # (a, b) or (a, b, bias)


COMPARISONS = frozenset({Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.NOT_EQUAL})
REDUCTIONS = frozenset({Op.SUM, Op.MEAN, Op.PROD, Op.MAX, Op.MIN})
VIEWS = frozenset({Op.BROADCAST, Op.RESHAPE, Op.TRANSPOSE, Op.SLICE})
LEAVES = frozenset({Op.INPUT, Op.ARRAY, Op.LOAD, Op.CONSTANT, Op.SCALAR})
ELEMENTWISE = frozenset(Op) - LEAVES - REDUCTIONS - VIEWS - {Op.CONCATENATE, Op.MATMUL}
