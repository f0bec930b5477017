"""The values of a body that come from outside it: loads, iotas and constants."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.cpu.builder import Pointer, Value, convert
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.fused.recipe import Access
from tilewright.cpu.kernels.kernel import Param, Real
from tilewright.ir.dtypes import FLOAT64, FLOATS, INT64, DType
from tilewright.ir.mapreduce import Body, Instruction
from tilewright.ir.ops import Op
from tilewright.ir.sizes import Size


class LaneSite(NamedTuple):
    """Where an operand's first lane lies, indices aside, how far apart lanes are, and how many are live."""

    pointer: Pointer
    stride_bytes: Value
    live_lanes: Value | None


def load(site: LaneSite, access: Access, dtype: DType, lanes: int) -> Value:
    """What is the same in every lane comes as a scalar."""
    match access:
        case Access.DENSE:
            return site.pointer.load(dtype, lanes, site.live_lanes)
        case Access.SAME:
            return site.pointer.load(dtype)
    return site.pointer.gather(dtype, lanes, site.stride_bytes, site.live_lanes)


def iota(site: LaneSite, dtype: DType, lanes: int) -> Value:
    """An iota's buffer starts at address 0, so an element's address says its value."""
    counted = dtype if dtype.kind in "iu" else INT64
    shift = dtype.itemsize.bit_length() - 1
    first, step = (convert(x >> shift, counted) for x in (site.pointer.address, site.stride_bytes))
    return convert(first + step * first.builder.vector(range(lanes), counted), dtype)


def word_dtype(dtype: DType) -> DType:
    """In which a constant or a scalar reaches a kernel."""
    return FLOAT64 if dtype in FLOATS else INT64


def constant(frame: Frame, instruction: Instruction) -> Value:
    """In a routine that was given `constant_params`."""
    word = frame.param(f"constant{instruction.slot}", word_dtype(instruction.dtype))
    return convert(word, instruction.dtype)


def constant_params(body: Body, constants: Sequence[int | float]) -> dict[str, Param]:
    return {f"constant{x.slot}": _as_word(constants[x.slot], x.dtype) for x in body if x.op is Op.CONSTANT}


def _as_word(number: int | float, dtype: DType) -> Param:
    if isinstance(number, Size):
        return Real(number) if dtype in FLOATS else number
    return number - 2**64 if isinstance(number, int) and number >= 2**63 else number
