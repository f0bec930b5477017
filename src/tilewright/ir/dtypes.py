"""Element types: their spellings, and the precision in which each is computed."""

import functools
import re
from contextlib import suppress
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from tilewright.ir.errors import ArgumentTypeError

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT8_E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT8_E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

BYTE_FLOATS = (FLOAT8_E4M3, FLOAT8_E5M2)
NARROW_FLOATS = (FLOAT16, BFLOAT16, *BYTE_FLOATS)  # these are only stored
FLOATS = (FLOAT32, FLOAT64, *NARROW_FLOATS)

# What PyTorch, CANN and C put around a name. They mean 32 bits by "float" and "int", where NumPy means 64.
_DECORATION = re.compile(r"^(torch\.|(acldatatype::)?acl_|(ge::)?dt_)|_t$")
_FOREIGN_NAMES = {"bf16": "bfloat16", "float": "float32", "int": "int32", "cfloat": "complex64"}


def as_dtype(spelling: Any) -> DType:
    """The dtype that a NumPy type, a torch dtype or a name such as "bf16" or "ACL_FLOAT16" stands for."""
    is_name = isinstance(spelling, str) or type(spelling).__module__ == "torch"
    try:
        return _named(str(spelling)) if is_name else np.dtype(spelling)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{spelling!r} is not a dtype that NumPy or ml_dtypes knows") from None


@functools.lru_cache
def _named(spelling: str) -> DType:
    """NumPy's reading if it has one. Its short codes count bytes, so "DT_F8" is not taken for "f8"."""
    with suppress(TypeError, ValueError):
        return np.dtype(spelling)
    name = re.sub("^fp", "float", _DECORATION.sub("", spelling.lower()))
    name = _FOREIGN_NAMES.get(name, name)
    return np.dtype(name if len(name) > 3 else spelling)


def unsigned(itemsize: int) -> DType:
    """The unsigned integer type that holds the bits of an element this many bytes wide."""
    return np.dtype(f"u{itemsize}")


def working_dtype(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is carried out."""
    return FLOAT32 if dtype in NARROW_FLOATS else dtype


def promote(*dtypes: DType) -> DType:
    """NumPy's promotion, with bfloat16 treated as float16 is. The two together give float32.

    An 8-bit float lasts only beside itself and the integers of one byte.
    """
    if any(dtype in BYTE_FLOATS for dtype in dtypes):
        decisive = {dtype for dtype in dtypes if dtype in FLOATS or dtype.itemsize > 1}
        return decisive.pop() if len(decisive) == 1 else np.result_type(*map(working_dtype, dtypes))
    if BFLOAT16 not in dtypes:
        return np.result_type(*dtypes)
    result = np.result_type(*(FLOAT16 if dtype == BFLOAT16 else dtype for dtype in dtypes))
    if result != FLOAT16:
        return result
    return FLOAT32 if FLOAT16 in dtypes else BFLOAT16


def require_float(name: str, dtype: DType) -> None:
    """Refuse an argument that is not of a float type in the machine's byte order."""
    if dtype not in FLOATS or dtype in BYTE_FLOATS:
        raise ArgumentTypeError(
            f"{name} has dtype {dtype}, and must be float16, bfloat16, float32 or float64 in native byte "
            "order. Convert it first, for example with .astype(np.float32)."
        )
