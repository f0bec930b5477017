"""Element types: their spellings, and the precision in which each is computed."""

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
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)

_SHORT_NAMES = {"fp16": FLOAT16, "bf16": BFLOAT16, "fp32": FLOAT32, "fp64": FLOAT64}


def as_dtype(spelling: Any) -> DType:
    """The dtype that a NumPy type, a torch dtype or a name such as "bf16" stands for."""
    if type(spelling).__module__ == "torch":
        spelling = str(spelling).removeprefix("torch.")
    if isinstance(spelling, str) and spelling.lower() in _SHORT_NAMES:
        return _SHORT_NAMES[spelling.lower()]
    try:
        dtype: DType = np.dtype(spelling)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{spelling!r} is not a dtype that NumPy or ml_dtypes knows") from None
    return dtype


def unsigned(itemsize: int) -> DType:
    """The unsigned integer type that holds the bits of an element this many bytes wide."""
    return np.dtype(f"u{itemsize}")


def working_dtype(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is carried out."""
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype


def promote(*dtypes: DType) -> DType:
    """NumPy's promotion, with bfloat16 treated as float16 is. The two together give float32."""
    if BFLOAT16 not in dtypes:
        return np.result_type(*dtypes)
    result = np.result_type(*(FLOAT16 if dtype == BFLOAT16 else dtype for dtype in dtypes))
    if result != FLOAT16:
        return result
    return FLOAT32 if FLOAT16 in dtypes else BFLOAT16


def require_float(name: str, dtype: DType) -> None:
    """Refuse an argument that is not of a float type in the machine's byte order."""
    if dtype not in FLOATS:
        raise ArgumentTypeError(
            f"{name} has dtype {dtype}, and must be float16, bfloat16, float32 or float64 in native byte "
            "order. Convert it first, for example with .astype(np.float32)."
        )
