"""The matrices in GM that a mixed kernel's vector cores load and store, a band of rows at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.ascend.chips import BLOCK_BYTES, Chip
from tilewright.ascend.ir.expr import Const, Expr, Scalar, as_int, ceil_div, maximum, minimum, to_float
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.fused.geometry import Variation
from tilewright.ascend.kernels.kernel import Window
from tilewright.ascend.kernels.mixed.formulas import Bench, Place
from tilewright.ascend.kernels.rings import Span, declare
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.dma import data_copy_pad, max_gm_gap_bytes
from tilewright.ascend.language.isa.rearrange import duplicate
from tilewright.ascend.language.isa.scalar import get_value
from tilewright.ir.choice import Ineligible
from tilewright.ir.dtypes import BOOL, UINT8, UINT16, DType
from tilewright.ir.sizes import at_most, divides, same
from tilewright.ir.view import View


class PortForm(NamedTuple):
    """What the code for one operand depends on."""

    name: str
    dtype: DType
    form: Variation
    is_stored: bool
    by_row: bool
    """Whether one copy cannot step from a row to the next."""


def port_form(
    name: str, view: View, chip: Chip, *, is_stored: bool = False, has_heads: bool = False
) -> PortForm:
    """With `has_heads`, the view's last batch axis counts among its rows, and runs fastest."""
    size, (rows, columns) = view.dtype.itemsize, view.shape[-2:]
    row_stride = 0 if same(rows, 1) else view.row_stride
    pitch = view.batch_strides[-1] if has_heads else row_stride
    has_lanes = not same(view.column_stride, 0) and not same(columns, 1)
    form = Variation.LANES * has_lanes | Variation.LINES * (not same((row_stride, pitch), (0, 0)))
    is_whole = all(divides(size, step) for step in (view.offset_bytes, *view.strides))
    if not is_whole or (has_lanes and not same(view.column_stride, size)):
        raise Ineligible("an array that the vector cores would move has no contiguous rows")
    if form == Variation.LINES and (has_heads or not same(row_stride, size)):
        raise Ineligible("an array with an element for each row is not contiguous")
    is_steppable = at_most(columns * size, pitch) and at_most(pitch, max_gm_gap_bytes(chip))
    return PortForm(name, view.dtype, Variation(form), is_stored, form == Variation.FULL and not is_steppable)


def whole(port: PortForm, view: View) -> PortForm:
    """For an operand that has an element in every place, though an extent of 1 may hide that."""
    if port.form is Variation.FULL:
        return port
    return port._replace(
        form=Variation.FULL, by_row=not same(view.shape[-2], 1) or bool(port.form & Variation.LINES)
    )


class Placed(NamedTuple):
    """Where a view lies in a GM tensor."""

    window: Window
    parameters: dict[str, Any]


def place(name: str, view: View, axes: Sequence[int | None], *, has_heads: bool = False) -> Placed:
    """`axes` has the batch axis of each of the kernel's coordinates, if it is one."""
    size, (low, high) = view.dtype.itemsize, view.byte_range
    start_bytes = min(0, low)  # its buffer's first element if it can, so that offsets keep their alignment
    steps = [0 if axis is None else view.batch_strides[axis] // size for axis in axes]
    parameters = {
        "elements": (high - start_bytes) // size,
        "offset": (view.offset_bytes - start_bytes) // size,
        "step": steps,
        "pitch": view.row_stride // size,
        "head_pitch": view.batch_strides[-1] // size if has_heads else 0,
    }
    return Placed(Window(view.buffer, start_bytes), {f"{name}_{field}": x for field, x in parameters.items()})


class Rows:
    """The rows of one matrix in GM. With several `heads`, row i is token i // heads of head i % heads."""

    def __init__(
        self, k: Builder, name: str, dtype: DType, axes: int, heads: int, *, is_output: bool = False
    ) -> None:
        self._k, self._heads = k, heads
        self._first = declare(k, name, UINT8 if dtype == BOOL else dtype, is_output=is_output)
        self._steps = k.param(f"{name}_step", length=axes)
        self._token_pitch = k.param(f"{name}_pitch")
        self.pitch = k.param(f"{name}_head_pitch") if heads > 1 else self._token_pitch
        """From a row to the next, within a run."""

    def matrix(self, coordinates: Sequence[Expr]) -> Tensor:
        return self._first[
            sum((i * step for i, step in zip(coordinates, self._steps, strict=True)), Const(0))
        ]

    @contextlib.contextmanager
    def runs(self, coordinates: Sequence[Expr], rows: Span) -> Iterator[tuple[Tensor, Span]]:
        """Repeat the block for each evenly spaced run: where it starts, and which of `rows` it has."""
        k, heads, matrix = self._k, self._heads, self.matrix(coordinates)
        if heads == 1:
            yield matrix[rows.start * self.pitch], Span(Const(0), rows.size)
            return
        stop = rows.start + rows.size
        with k.loop("token", rows.start // heads, ceil_div(stop, heads)) as token:
            first = k.let("run_start", maximum(rows.start, token * heads))
            run = Span(first - rows.start, k.let("run_size", minimum(stop, (token + 1) * heads) - first))
            yield matrix[token * self._token_pitch + (first - token * heads) * self.pitch], run


def copy_rows(
    gm: Tensor,
    gm_pitch: Scalar,
    ub: Tensor,
    ub_pitch: Scalar,
    rows: Scalar,
    columns: Scalar,
    *,
    is_store: bool,
) -> None:
    size = gm.dtype.itemsize
    block = BLOCK_BYTES // size
    gaps = (as_int(gm_pitch) - columns) * size, as_int(ub_pitch) // block - ceil_div(columns, block)
    dst_gap, src_gap = gaps if is_store else reversed(gaps)
    ends = (gm, ub.view(gm.dtype)) if is_store else (ub.view(gm.dtype), gm)
    data_copy_pad(*ends, as_int(columns) * size, block_count=rows, src_stride=src_gap, dst_stride=dst_gap)


class BandPort:
    """An operand of a formula, with one or two slots in UB."""

    def __init__(
        self, k: Builder, bench: Bench, form: PortForm, width: int, axes: int, heads: int = 1, slots: int = 2
    ) -> None:
        self._k, self._form = k, form
        self._gm = Rows(k, form.name, form.dtype, axes, heads, is_output=form.is_stored)
        if not form.form:
            return
        dtype, room = UINT8 if form.dtype == BOOL else form.dtype, bench.room(form.form, width)
        self._buffer = bench.buffer(
            f"{form.name}_band", dtype, room, slots=slots, is_odd=form.form is not Variation.FULL
        )
        self._turn = k.var(f"{form.name}_turn")
        if not (form.is_stored or k.chip.has_vector_registers):  # plain calls read a row's padding too
            with k.on("vector"):
                for slot in range(slots):
                    duplicate(self._buffer.slot(slot).view(UINT16), 0, room * dtype.itemsize // 2)

    def load(self, coordinates: Sequence[Expr], rows: Span, columns: Span, width: Scalar) -> Place:
        if not self._form.form:
            value = get_value(self._gm.matrix(coordinates), f"{self._form.name}_value")
            return value if self._form.dtype.kind in "iu" else to_float(value)
        self._move(buffer := self.advance(), coordinates, rows, columns, width)
        return buffer

    def advance(self) -> Tensor:
        self._k.assign(self._turn, 1 - self._turn)
        return self._buffer.slot(self._turn)

    def store(self, coordinates: Sequence[Expr], rows: Span, columns: Span, width: Scalar) -> None:
        """What was computed into the slot that `advance` gave."""
        self._move(self._buffer.slot(self._turn), coordinates, rows, columns, width)

    def _move(
        self, ub: Tensor, coordinates: Sequence[Expr], rows: Span, columns: Span, width: Scalar
    ) -> None:
        form, source = self._form, self._gm

        def copy_run(gm: Tensor, ub: Tensor, count: Expr) -> None:
            data_copy_pad(*((gm, ub) if form.is_stored else (ub, gm)), count * gm.dtype.itemsize)

        if form.form is not Variation.FULL:
            span = rows if form.form is Variation.LINES else columns
            copy_run(source.matrix(coordinates)[span.start], ub, span.size)
            return
        with source.runs(coordinates, rows) as (first, run):
            gm, ub = first[columns.start], ub[run.start * width]
            if form.by_row:
                with self._k.loop("row", run.size) as row:
                    copy_run(gm[row * source.pitch], ub[row * width], columns.size)
            else:
                pitch = maximum(source.pitch, columns.size)  # that of a lone row means nothing
                copy_rows(gm, pitch, ub, width, run.size, columns.size, is_store=form.is_stored)


def load_all(
    ports: Mapping[str, BandPort],
    names: Sequence[str],
    coordinates: Sequence[Expr],
    rows: Span,
    columns: Span,
    width: Scalar,
) -> dict[str, Place]:
    """Those of a formula's inputs that are in GM."""
    return {
        name: ports[name].load(coordinates, rows, columns, width)
        for name in dict.fromkeys(names)
        if name in ports
    }
