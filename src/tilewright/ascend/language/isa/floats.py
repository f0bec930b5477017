"""Where the vector unit's arithmetic is not NumPy's: at signed zeros and subnormals.

The source is the appendix of the API reference: its tables of edge values, and of precision.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Function: TypeAlias = Callable[..., NDArray[Any]]


def maximum(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """That of the two zeros is +0."""
    result: NDArray[Any] = np.maximum(a, b)
    return result if result.all() else np.where((a == 0) & (b == 0), a + b, result)


def minimum(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """That of the two zeros is -0."""
    result: NDArray[Any] = np.minimum(a, b)
    return result if result.all() else np.where((a == 0) & (b == 0), -(-a - b), result)


def floor(x: NDArray[Any]) -> NDArray[Any]:
    """Adding 0 turns -0 into +0, as the instruction does."""
    result: NDArray[Any] = np.floor(x + 0)
    return result


def rint(x: NDArray[Any]) -> NDArray[Any]:
    result: NDArray[Any] = np.rint(x + 0)
    return result


def converted(x: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """To the nearest. Integers saturate, and NaN becomes 0: InitSocState leaves CTRL[60] set, and 59 not."""
    if dtype.kind in "iu":
        x = np.nan_to_num(np.rint(x.astype(np.float64))).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return x.astype(dtype)


def flushing(function: Function) -> Function:
    """`function` as Div, Sqrt, Exp and Ln are in a VF: a subnormal operand or result counts as zero."""
    return lambda *operands: _flushed(function(*map(_flushed, operands)))


def _flushed(x: NDArray[Any]) -> NDArray[Any]:
    return np.where(np.abs(x) < np.finfo(x.dtype).smallest_normal, x * 0, x)
