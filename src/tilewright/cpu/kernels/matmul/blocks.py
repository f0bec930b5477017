"""The loop over blocks, which is the same for every template. Helpers do the packing and the arithmetic.

A work item is a block of the result, for a group of neighbouring matrices, summed over one slab of k.
"""

import math
from dataclasses import dataclass

from tilewright.cpu.builder import Int, Pointer, Value
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.matmul.views import Matrices, MatrixMove, Origin, Product
from tilewright.ir.dtypes import FLOATS, DType

INPUTS = ("a", "b", "bias")

# What the nest of work items yields: offsets of the operands, a number for each input that changes
# whenever its block does, the block's coordinates, and its first matrix's number in the whole batch.
NEST_COLUMNS = (
    "out",
    *INPUTS,
    *(f"{name}_block" for name in INPUTS),
    "matrix",
    "row",
    "column",
    "k",
    "number",
)

# Scratch memory starts with the number of the block that each input's buffer holds.
HEADER_BYTES = 8 * len(INPUTS)

# How many blocks of k are added up plainly before their sum is carried into the compensated total.
CARRY_PERIOD = 32


@dataclass(frozen=True)
class Blocks:
    sums: DType

    def emit(self, frame: Frame) -> None:
        b = frame.builder
        with b.when(~frame.resumes):
            for index in range(len(INPUTS)):
                frame.scratch.word(index).store(b.const(-1))
        with frame.nest("items", len(NEST_COLUMNS)).walk(frame.begin, frame.end) as offsets:
            self._item(frame, dict(zip(NEST_COLUMNS, offsets, strict=True)))

    def _item(self, frame: Frame, item: dict[str, Value]) -> None:
        b = frame.builder
        matrices, rows, columns, slab = (
            b.minimum(frame.param(f"{axis}_step"), frame.param(f"{axis}_stop") - item[axis])
            for axis in ("matrix", "row", "column", "k")
        )
        left, right, bias = (_Input(frame, name, item, matrices) for name in INPUTS)
        out_base = b.select(
            frame.param("out_is_shared").ne(0), frame.shared.address, frame.operand(0).address
        )
        out = Matrices.with_strides(b.pointer_at(out_base) + item["out"], frame.table("out_strides"))
        sums = Matrices.with_strides(frame.scratch + frame.param("sums_offset"), frame.table("sums_strides"))
        unpacks, block_depth = frame.param("unpack").ne(0), frame.param("block_depth")
        origin = Origin(frame.operands, item["number"], item["row"], item["column"])
        first_addend = bias.fetch(bias.array, 0, rows, columns, origin)

        block = b.var(0)
        with b.loop(0, b.maximum(slab, 1), block_depth) as k:  # with no terms, the result is still written
            depth = b.minimum(block_depth, slab - k)
            is_last = k + block_depth >= slab
            if self.sums in FLOATS:
                with b.when(slab > block_depth * CARRY_PERIOD):
                    self._carry(frame, sums.base, block.value, is_last)
            a_block, b_block = left.array.at(column=k), right.array.at(row=k // frame.param("b_step_terms"))
            writes_out = is_last & ~unpacks
            product = Product(
                out.where(writes_out, sums),
                left.fetch(a_block, block.value, rows, depth, origin._replace(column=item["k"] + k)),
                right.fetch(b_block, block.value, depth, columns, origin._replace(row=item["k"] + k)),
                first_addend.where(k.eq(0), sums),
                out.where(is_last & (out.column_stride <= self.sums.itemsize), sums),
                *(matrices, rows, columns, depth, b.select(writes_out, 1, 0)),
            )
            product.multiply(frame, "kernel")
            block.value += 1
        with b.when(unpacks):
            MatrixMove(out, sums, matrices, rows, columns, origin).pass_to(frame, "unpack")

    def _carry(self, frame: Frame, sums: Pointer, block: Value, is_last: Value) -> None:
        """Kahan's summation, once a period: the sums join the totals, and go on from what that lost."""
        b = frame.builder
        lanes, size_bytes = b.isa.lanes(self.sums), frame.param("sums_bytes")
        totals = frame.scratch + frame.param("totals_offset")
        with (
            b.when((block > 0) & (is_last | (block % CARRY_PERIOD).eq(0))),
            b.loop(0, size_bytes, b.isa.vector_bytes) as offset,
        ):
            part = (sums + offset).load(self.sums, lanes)
            before = b.select(block.eq(CARRY_PERIOD), 0.0, (totals + offset).load(self.sums, lanes))
            total = before + part
            lost = (before - total) + part
            (totals + offset).store(total)
            # Once a total is infinite, what it lost is NaN, which must not replace it.
            lost = b.select(b.intrinsic("fabs", lost) < math.inf, lost, 0.0)
            (sums + offset).store(b.select(is_last, total, lost))


class _Input:
    """One input of a work item. It is used where it lies, or packed unless the thread already holds it."""

    def __init__(self, frame: Frame, name: str, item: dict[str, Value], matrices: Value) -> None:
        b = frame.builder
        self._frame, self._name, self._matrices = frame, name, matrices
        operand = frame.param(f"{name}_operand")
        # Operand 0 is the result, so here it stands for none, and makes a null view.
        base = b.select(operand > 0, (frame.operand(operand) + item[name]).address, 0)
        self.array = Matrices.with_strides(b.pointer_at(base), frame.table(f"{name}_strides"))
        held = frame.scratch.word(INPUTS.index(name))
        self._is_stale = held.load().ne(item[f"{name}_block"])
        held.store(item[f"{name}_block"])

    def fetch(self, src: Matrices, block: Int, rows: Value, columns: Value, origin: Origin) -> Matrices:
        """What the kernel is to read in place of `src`, which is this block of k."""
        frame, name, b = self._frame, self._name, self._frame.builder
        is_packed = frame.param(f"pack_{name}").ne(0)
        offset_bytes = frame.param(f"{name}_offset") + frame.param(f"{name}_block_stride") * block
        packed = Matrices.with_strides(frame.scratch + offset_bytes, frame.table(f"{name}_packed_strides"))
        with b.when(is_packed & self._is_stale):
            matrices = b.select(packed.matrix_stride.eq(0), 1, self._matrices)
            rows = b.select(packed.row_stride.eq(0), 1, rows)
            MatrixMove(packed, src, matrices, rows, columns, origin).pass_to(frame, f"pack_{name}")
        return packed.where(is_packed, src)
