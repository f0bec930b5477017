"""Where CPython and NumPy keep what native code reads of an object. It is in their public headers."""

import ctypes

import numpy as np

from tilewright.ir.errors import UnsupportedError

_HEAD_BYTES = object.__basicsize__

TYPE_OFFSET = _HEAD_BYTES - 8  # PyObject.ob_type
# PyArrayObject
DATA_OFFSET = _HEAD_BYTES
RANK_OFFSET = _HEAD_BYTES + 8  # an int32
SHAPE_OFFSET = _HEAD_BYTES + 16
STRIDES_OFFSET = _HEAD_BYTES + 24
DTYPE_OFFSET = _HEAD_BYTES + 40
FLAGS_OFFSET = _HEAD_BYTES + 48  # an int32
# PyArray_Descr
ITEMSIZE_OFFSET = _HEAD_BYTES + 24


def check_object_layout() -> None:
    probe = np.empty((3, 5), np.int16)

    def word(address: int) -> int:
        return ctypes.c_size_t.from_address(address).value

    found = [word(id(probe) + offset) for offset in (TYPE_OFFSET, DATA_OFFSET, DTYPE_OFFSET)]
    found += [ctypes.c_int32.from_address(id(probe) + offset).value for offset in (RANK_OFFSET, FLAGS_OFFSET)]
    if found == [id(np.ndarray), probe.ctypes.data, id(probe.dtype), probe.ndim, probe.flags.num]:
        found = [word(word(id(probe) + offset)) for offset in (SHAPE_OFFSET, STRIDES_OFFSET)]
        if [*found, word(id(probe.dtype) + ITEMSIZE_OFFSET)] == [3, 10, 2]:
            return
    raise UnsupportedError("this Python or NumPy lays out arrays in an unknown way; use 64-bit CPython")
