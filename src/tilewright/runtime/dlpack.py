"""DLPack exporters as NumPy arrays, without a copy, the ml_dtypes types included."""

import ctypes
from typing import Any

import numpy as np

from tilewright.ir.dtypes import DType, as_dtype
from tilewright.ir.errors import ArgumentTypeError

_UNSIGNED_CODE = 1
# DLDataTypeCode values that NumPy refuses and ml_dtypes has.
_EXTRA_CODES = {
    4: "bfloat16",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
# Where each kind of capsule keeps DLTensor.dtype.code.
_CODE_OFFSET_BYTES = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """An exporter that presents the types that NumPy lacks as unsigned integers of the same width."""

    def __init__(self, exporter: Any) -> None:
        self._exporter = exporter
        self.dtype: DType | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._exporter.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSET_BYTES[name])
        if code.value in _EXTRA_CODES:
            self.dtype = as_dtype(_EXTRA_CODES[code.value])
            code.value = _UNSIGNED_CODE
        return capsule


def from_dlpack(exporter: Any) -> np.ndarray[Any, Any]:
    relabelled = _Relabelled(exporter)
    try:
        array = np.from_dlpack(relabelled)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentTypeError(
            f"a {type(exporter).__name__} cannot be read through DLPack ({error}). Is it in CPU memory?"
        ) from error
    return array if relabelled.dtype is None else array.view(relabelled.dtype)
