"""Indices that are data: checking them, and turning them into distances in bytes."""

from collections.abc import Sequence

from tilewright.cpu.builder import Value, convert, reduce_lanes
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.kernel import Param
from tilewright.ir.dtypes import INT64, UINT64
from tilewright.ir.view import View


def index_params(views: Sequence[View]) -> dict[str, Param]:
    """What `IndexedAxis` reads, for each operand's indirect axes."""
    return {
        f"{name}{operand}_{position}": number
        for operand, view in enumerate(views)
        for position, (stride_bytes, extent, wraps) in enumerate(view.indirect)
        for name, number in (("stride", stride_bytes), ("extent", extent), ("wrap", extent * wraps))
    }


class IndexedAxis:
    """One of an operand's indirect axes. Make it outside hot loops."""

    def __init__(self, frame: Frame, operand: int, position: int) -> None:
        self._frame = frame
        self._stride_bytes, self._extent, self._wrap = (
            frame.param(f"{name}{operand}_{position}") for name in ("stride", "extent", "wrap")
        )

    def offset_bytes(self, index: Value) -> Value:
        """A bad index gives 0, so the access is inside the array whatever the index is."""
        wrapped, is_bad = self._wrapped(index)
        return index.builder.select(is_bad, 0, wrapped) * self._stride_bytes

    def check(self, index: Value, count: Value | None = None) -> None:
        """Report a bad index among the first `count` lanes."""
        b, (_, is_bad) = index.builder, self._wrapped(index)
        if count is not None and index.lanes > 1:
            is_bad &= b.first_lanes(count, index.lanes)
        with b.when(b.any(is_bad), likely=False):
            culprit = reduce_lanes(b.select(is_bad, convert(index, INT64), -(2**63)), b.maximum)
            self._frame.report_bad_index(culprit, self._extent)

    def _wrapped(self, index: Value) -> tuple[Value, Value]:
        wide = convert(index, INT64)
        if index.dtype.kind == "i":
            wide = index.builder.select(wide < 0, wide + self._wrap, wide)
        return wide, wide.bitcast(UINT64) >= self._extent.bitcast(UINT64)
