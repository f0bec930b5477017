"""Where data lives: GM tensors and on-chip buffers, and the positions in them that instructions take."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from tilewright.ascend.chips import Memory
from tilewright.ascend.ir.expr import Const, Expr, Scalar, align_up, as_int, constant, labelled
from tilewright.ir import dtypes
from tilewright.ir.errors import ArgumentError, ArgumentTypeError

DType: TypeAlias = np.dtype[Any]
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)

C_TYPES: dict[DType, str] = {
    **{np.dtype(f"{sign}int{bits}"): f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    dtypes.FLOAT8_E4M3: "fp8_e4m3fn_t",
    dtypes.FLOAT8_E5M2: "fp8_e5m2_t",
    np.dtype("float16"): "half",
    BFLOAT16: "bfloat16_t",
    np.dtype("float32"): "float",
}
"""The element types of the language. Anything else is moved as an integer of its width."""


def as_dtype(dtype: DTypeLike) -> DType:
    result = dtypes.as_dtype(dtype)
    if result not in C_TYPES:
        raise ArgumentTypeError(f"a kernel's dtypes are {', '.join(map(str, C_TYPES))}; not {result}")
    return result


@dataclass(frozen=True, eq=False)
class Storage:
    """A named run of `count` elements. The count may depend on tiling parameters."""

    name: str
    memory: Memory
    dtype: DType
    count: Expr


@dataclass(frozen=True, eq=False)
class Global(Storage):
    """A kernel argument in GM. In the simulator it starts on a 512 B boundary, as device allocations do."""

    role: Literal["input", "output"]
    """An output may be read too."""
    bypass_l2: bool = False


@dataclass(frozen=True, eq=False)
class Buffer(Storage):
    """On-chip space: `slots` copies of `count` elements, one after another, each aligned."""

    slots: int = 1

    @functools.cached_property
    def pitch(self) -> Expr:
        """Elements from one slot to the next."""
        unit = self.memory.alignment_bytes // self.dtype.itemsize
        return labelled(f"{self.name}_elems", align_up(self.count, unit))

    @property
    def size_bytes(self) -> Expr:
        return self.pitch * (self.slots * self.dtype.itemsize)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A position in a GM tensor or a buffer. As in Ascend C, `tensor[n]` is the position n elements on."""

    storage: Storage
    dtype: DType
    offset: Expr = dataclasses.field(default=Const(0))
    """In elements of `dtype`, from the start of the slot."""
    slot_index: Expr = dataclasses.field(default=Const(0))

    __iter__ = None  # indexing never ends, so Python must not iterate by it

    @property
    def memory(self) -> Memory:
        return self.storage.memory

    def __getitem__(self, offset: Scalar) -> Tensor:
        if isinstance(offset, slice | tuple):
            raise ArgumentTypeError(
                f"{self.storage.name} has no shape: index it with one offset, and give the call a count"
            )
        return dataclasses.replace(self, offset=self.offset + as_int(offset))

    def __setitem__(self, offset: Scalar, value: Scalar) -> NoReturn:
        raise ArgumentTypeError(f"write {self.storage.name} with set_value, duplicate or data_copy")

    def slot(self, turn: Scalar) -> Tensor:
        """The same position in slot `turn % slots`: pass a loop's index to double-buffer it."""
        if not isinstance(self.storage, Buffer):
            raise ArgumentTypeError(f"{self.storage.name} is in GM, which has no slots")
        return dataclasses.replace(self, slot_index=as_int(turn) % self.storage.slots)

    def view(self, dtype: DTypeLike) -> Tensor:
        """The same on-chip bytes as another dtype: `ReinterpretCast`."""
        if not isinstance(self.storage, Buffer):
            raise ArgumentTypeError(f"{self.storage.name} is in GM: declare it with the dtype that you need")
        new = as_dtype(dtype)
        old_bytes, new_bytes = self.dtype.itemsize, new.itemsize
        if new_bytes <= old_bytes:
            return dataclasses.replace(self, dtype=new, offset=self.offset * (old_bytes // new_bytes))
        offset = constant(self.offset)
        if offset is None or offset * old_bytes % new_bytes:
            raise ArgumentError(f"view {self.storage.name} as {new} first, and add the offset afterwards")
        return dataclasses.replace(self, dtype=new, offset=self.offset // (new_bytes // old_bytes))
