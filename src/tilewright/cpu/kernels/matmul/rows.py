"""The micro-kernel for a few rows against a packed b, which it reads once and in the order of memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.cpu.builder import Pointer, Value, Var, convert
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.matmul.digits import Digits
from tilewright.cpu.kernels.matmul.panels import Format, Lookahead, Span, each_span
from tilewright.cpu.kernels.matmul.views import Matrices, Product
from tilewright.ir.dtypes import FLOAT32, DType
from tilewright.ir.packing import LINE_BYTES, PANEL_COLUMNS, WORD

MAX_ROWS = 8


@dataclass(frozen=True)
class PanelRows:
    """Does a `Product` in float32. Each row takes its turn at a span of b, while that is in L1.

    With `digits`, a's rows are as `Digitise` leaves them.
    """

    form: Format
    result: DType
    digits: Digits | None = None

    def emit(self, frame: Frame) -> None:
        b, whole, span_terms = frame.builder, Product.received(frame), frame.param("span_terms")
        sums, lanes, leads = b.stack(MAX_ROWS * LINE_BYTES), b.isa.lanes(FLOAT32), frame.table("leads")
        with (
            b.loop(0, whole.matrices) as matrix,
            b.loop(0, whole.columns, PANEL_COLUMNS) as column,
            b.loop(0, whole.rows, MAX_ROWS) as first_row,
        ):
            rows, a = b.minimum(whole.rows - first_row, MAX_ROWS), whole.a.at(matrix=matrix, row=first_row)
            with b.loop(0, rows * LINE_BYTES, b.isa.vector_bytes) as offset:
                (sums + offset).store(b.const(0, FLOAT32, lanes))
            panel = whole.b.at(matrix=matrix, column=column).base
            with each_span(self.form, panel, whole.depth, span_terms) as span:
                lookahead = Lookahead.of(span, rows, leads)
                with b.loop(0, rows) as row:
                    self._add_span(sums + row * LINE_BYTES, span, a.at(row=row), whole.depth, lookahead)
            corner = whole.at(matrix=matrix, row=first_row, column=column)
            columns = b.minimum(corner.columns, PANEL_COLUMNS)
            corner._replace(rows=rows, columns=columns).finish(sums, LINE_BYTES, FLOAT32, self.result, lanes)

    def _add_span(
        self, sums: Pointer, span: Span, a_row: Matrices, depth: Value, lookahead: Lookahead
    ) -> None:
        b = sums.builder
        lanes = b.isa.lanes(FLOAT32)
        # The sums take a quarter of the registers or, with a set for each digit, three eighths.
        width = min(PANEL_COLUMNS, b.isa.registers // (8 if self.digits else 4) * lanes)
        if self.digits is None:
            _add_floats(sums, span, a_row, width, lookahead)
            return
        group = self.digits.group_at(a_row.base, depth, span.first)
        is_usual = self.digits.is_usual(group)  # the hints keep the rare path's constants out of registers
        with b.when(is_usual, likely=True), b.loop(0, PANEL_COLUMNS, width) as column:
            totals, unit = self.digits.multiply(group, span, column, width, lookahead)
            _add_to(sums, span, column, totals, unit)
        with b.when(~is_usual, likely=False):
            _add_floats(sums, span, a_row, lanes, lookahead)


def _add_floats(sums: Pointer, span: Span, a_row: Matrices, width: int, lookahead: Lookahead) -> None:
    b = sums.builder
    lanes = b.isa.lanes(FLOAT32)
    with b.loop(0, PANEL_COLUMNS, width) as column:
        totals = {offset: Var(b.const(0, FLOAT32, lanes)) for offset in range(0, width, lanes)}
        element = Var(a_row.at(column=span.first).base)
        with span.lines(column) as (term, line):
            lookahead.advance(width * WORD.itemsize)
            factors = [
                span.factors((line + offset * WORD.itemsize).load(WORD, lanes), column + offset, term)
                for offset in totals
            ]
            for b_vectors in zip(*factors, strict=True):
                a_vector = element.value.load(FLOAT32).splat(lanes)
                element.value += a_row.column_stride
                for total, b_vector in zip(totals.values(), b_vectors, strict=True):
                    total.value = b.fma(a_vector, convert(b_vector, FLOAT32), total.value)
        _add_to(sums, span, column, [total.value for total in totals.values()])


def _add_to(
    sums: Pointer, span: Span, column: Value, totals: Sequence[Value], unit: Value | None = None
) -> None:
    b, lanes = sums.builder, totals[0].lanes
    for vector, total in enumerate(totals):
        first = column + vector * lanes
        place = sums + first * FLOAT32.itemsize
        before, total = place.load(FLOAT32, lanes), total if unit is None else total * unit
        place.store(
            b.fma(total, span.scales(first, lanes), before) if span.form.scales_sums else before + total
        )
