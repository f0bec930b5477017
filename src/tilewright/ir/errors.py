"""The errors that Tilewright raises. Each is also the built-in that NumPy would raise in its place."""

import numpy as np


class Error(Exception):
    """The base of every Tilewright error."""


class ArgumentError(Error, ValueError):
    """An argument has the right type and a wrong value: a shape, a stride, a name."""


class AxisError(ArgumentError, np.exceptions.AxisError):
    """An axis is outside an array's rank, or an index outside an axis."""

    __str__ = Exception.__str__


class BadIndexError(ArgumentError, IndexError):
    """An index that is an array's element, or changes from call to call, is out of bounds."""


class ArgumentTypeError(Error, TypeError):
    """An argument has the wrong type or dtype."""


class UnsupportedError(Error, ValueError, NotImplementedError):
    """The request is valid, but the target cannot run it or it is past a stated limit."""


class TraceError(Error, TypeError):
    """A fused function did something that cannot be traced."""


class AllocationError(Error, MemoryError):
    """A result or a workspace does not fit in memory."""


class InternalError(Error, RuntimeError):
    """The compiler broke one of its own invariants. This is a bug in Tilewright."""
