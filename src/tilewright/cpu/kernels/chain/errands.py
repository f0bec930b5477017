"""Prefetching during a chain's softmax, which leaves memory idle."""

from collections.abc import Sequence

from tilewright.cpu.builder import Value, Var
from tilewright.cpu.kernels.matmul.views import Matrices
from tilewright.cpu.machine import CACHE_LINE_BYTES


class Errands:
    """Blocks that will soon be used. A `step`, in a loop that needs no memory, fetches a line of each."""

    def __init__(self, blocks: Sequence[Matrices], rows: Value, row_bytes: Value) -> None:
        self._strides = [block.row_stride for block in blocks]
        self._rows = [Var(block.base) for block in blocks]
        self._rows_left, self._row_bytes, self._offset = Var(rows), row_bytes, rows.builder.var(0)

    def step(self) -> None:
        b, offset = self._row_bytes.builder, self._offset
        with b.when(self._rows_left.value > 0):
            for row in self._rows:
                (row.value + offset.value).prefetch(level=2)
            offset.value += CACHE_LINE_BYTES
            with b.when(offset.value >= self._row_bytes):
                offset.value = b.const(0)
                self._rows_left.value -= 1
                for row, stride in zip(self._rows, self._strides, strict=True):
                    row.value += stride
