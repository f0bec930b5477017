"""Vector kernels before and after a product, for what the cube cannot take as it is."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.matmul.mapping import (
    FIXPIPE_DTYPES,
    PART_DEPTH,
    TEMPLATE,
    check_own_map,
    converting,
    cube_dtype,
    mapped_product,
    simplified,
    with_bias_in_epilogue,
    with_map,
)
from tilewright.ascend.kernels.matmul.product import as_product, fits_bias_table, is_one_row, is_readable
from tilewright.ascend.kernels.matmul.scaling import as_scaled
from tilewright.ascend.kernels.mixed.hoisting import as_step
from tilewright.ascend.kernels.mixed.maps import with_tabulated_iotas, without_idle_views
from tilewright.ascend.language.isa.dma import max_gm_gap_bytes
from tilewright.ir.axes import Axis, merge_axes, shared_axes
from tilewright.ir.backend import Options
from tilewright.ir.bodies import BodyWriter
from tilewright.ir.choice import Ineligible
from tilewright.ir.copy import Copy
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, DType
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.layout import Layout, Shape
from tilewright.ir.mapreduce import Instruction, Level, MapReduce
from tilewright.ir.matmul import BIAS, A, B, Matmul
from tilewright.ir.ops import Op
from tilewright.ir.products import OUT, Map
from tilewright.ir.program import Draft
from tilewright.ir.sizes import same
from tilewright.ir.view import View, along


def stage_product(work: Matmul, draft: Draft, chip: Chip, options: Options) -> None:
    """Add the product to the draft, as steps that the cube can take and others around them."""
    if work.packing:
        raise UnsupportedError(f'{chip} cannot read weights that were packed for the CPU: use target="cpu"')
    if FLOAT64 in (*(view.dtype for view in work.views), work.sums_dtype):
        raise UnsupportedError(
            f"{chip} multiplies float16, bfloat16 and float32, and this is a {work} into "
            f'{work.out.dtype}. Convert the float64 arrays to float32, or use target="cpu".'
        )
    _Stager(draft, chip, options).add_product(with_tabulated_iotas(simplified(work, options), draft, chip))


class _Stager:
    def __init__(self, draft: Draft, chip: Chip, options: Options) -> None:
        self.draft, self._chip, self._options = draft, chip, options

    def add_product(self, work: Matmul) -> None:
        options = self._options
        scaled = options.template != TEMPLATE and as_scaled(
            work, self.draft.weights, self._chip, options.precision
        )
        if scaled and as_product(scaled) and (not work.bias or fits_bias_table(work, work.bias, self._chip)):
            self.draft.steps.append(scaled)
            return
        work = self._with_more_maps(work)
        for operand in (A, B):
            if reason := self._objection(work, operand):
                work = self._without_prologue(work, operand, reason)
        if work.maps and not (reason := self._objection(work, OUT)) and not (reason := self._add_mixed(work)):
            return
        for operand in (A, B):
            work = self._without_prologue(work, operand, reason) if work.map_on(operand) else work
        if (epilogue := work.map_on(OUT)) is None:
            self._add_plain(work)
            return
        sums = self._temporary(work.out.shape, epilogue.input_dtype)
        self._add_plain(Matmul((sums, *work.views[A : BIAS + (work.bias is not None)]), notes=work.notes))
        self._add_map(epilogue, work, work.out, sums, reason)

    def _objection(self, work: Matmul, operand: int) -> str:
        try:
            if work.map_on(operand):
                check_own_map(work, operand, self._chip, self._options)
        except Ineligible as reason:
            return str(reason)
        return ""

    def _with_more_maps(self, work: Matmul) -> Matmul:
        """Maps for what the cube cannot do itself, where a mixed kernel would take them."""
        disabled, dtype = self._options.disable, cube_dtype(work, self._chip)
        for operand in () if "prologue" in disabled else (A, B):
            if (
                dtype is not None
                and work.inner_dtype(operand) != dtype
                and work.inner_dtype(operand).itemsize == 1
            ):
                widened = with_map(
                    work, operand, converting(work.map_on(operand) or work.views[operand].dtype, dtype)
                )
                work = work if self._objection(widened, operand) else widened
        if (bias := work.bias) is None or "epilogue" in disabled:
            return work
        if fits_bias_table(work, bias, self._chip) if work.maps else is_one_row(work, bias):
            return work
        return work if self._objection(added := with_bias_in_epilogue(work), OUT) else added

    def _add_mixed(self, work: Matmul) -> str:
        """Or else say why not."""
        dtype, count = cube_dtype(work, self._chip), len(self.draft.steps)
        if dtype is None:
            return "the cube multiplies no integers but int8"
        if work.inner_dtype(OUT) not in FIXPIPE_DTYPES or (
            work.bias and not fits_bias_table(work, work.bias, self._chip)
        ):
            return "the cube cannot take its bias or its result as it is"
        views = list(work.views)
        for operand, name in ((A, "a"), (B, "b")):
            views[operand] = (
                views[operand] if work.map_on(operand) else self._factor(name, views[operand], dtype)
            )
        try:
            mapped_product(work := replace(work, views=tuple(views)), self._chip)
        except Ineligible as reason:
            del self.draft.steps[count:]
            return str(reason)
        self.draft.steps.append(work)
        return ""

    def _without_prologue(self, work: Matmul, operand: int, reason: str) -> Matmul:
        formula, source = work.map_on(operand), work.views[operand]
        assert formula is not None
        inputs = [work.views[slot] for slot in (operand, *formula.slots)]
        batch = (
            1 if all(same(x.strides[axis], 0) for x in inputs) else n for axis, n in enumerate(work.batch)
        )
        shape, dtype = (*batch, *source.shape[-2:]), formula.result_dtype
        by_columns = 0 < abs(source.row_stride) < abs(source.column_stride)
        made = (
            self._temporary((*shape[:-2], shape[-1], shape[-2]), dtype).turned
            if by_columns
            else self._temporary(shape, dtype)
        )
        if made.layout.size:
            self._add_map(formula, work, made, source, reason)
        views = (*work.views[:operand], made.broadcast_to(source.shape), *work.views[operand + 1 :])
        return without_idle_views(
            with_map(replace(work, views=views), operand, None), BIAS + (work.bias is not None)
        )

    def _add_map(self, formula: Map, work: Matmul, out: View, source: View, reason: str) -> None:
        step = as_step(work, formula, formula.results[0], out, source)
        self.draft.steps.append(replace(step, reason=reason))

    def _add_plain(self, work: Matmul) -> None:
        k, chip, (out, a, b, *biases), sums_dtype = work.k, self._chip, work.views, work.sums_dtype
        if not k:
            self._add_sum(out, biases or [self._zeros_like(out)], "k is 0, so there is nothing to multiply")
            return
        if (dtype := cube_dtype(work, chip)) is None:
            self._add_integer_sums(work)
            return
        factors = [self._factor("a", a, dtype), self._factor("b", b, dtype)]
        if sums_dtype == FLOAT32 and k >= 2 * PART_DEPTH:
            reason = f"k is summed in parts of {PART_DEPTH}, for accuracy and so that more cores take part"
            self._add_sum(out, [self._partial_sums(out, factors[0], factors[1], chip), *biases], reason)
            return
        if work.bias is not None and not is_one_row(work, work.bias):
            sums = self._temporary(out.shape, sums_dtype)
            self._add_cube(sums, factors)
            self._add_sum(out, [sums, *biases], "the bias is not one row, which is all that the cube can add")
            return
        if work.bias is not None and not fits_bias_table(work, work.bias, chip):
            bias, dtypes = biases[0], chip.bias_dtypes if sums_dtype == FLOAT32 else ("int32",)
            reason = f"the bias table takes a dense row of {' or '.join(dtypes)}"
            biases = [self._packed(bias, bias.dtype if bias.dtype.name in dtypes else sums_dtype, 1, reason)]
        if out.dtype not in FIXPIPE_DTYPES:
            self._add_cube(sums := self._temporary(out.shape, sums_dtype), factors + biases)
            self._add_sum(out, [sums], f"the cube does not round to {out.dtype}")
        elif as_product(Matmul.between(out, *factors, *biases)):
            self._add_cube(out, factors + biases, work.notes)
        else:
            dense = self._temporary(out.shape, out.dtype)
            self._add_cube(dense, factors + biases)
            self._add_sum(out, [dense], "the cube writes only contiguous rows, in ascending order")

    def _add_integer_sums(self, work: Matmul) -> None:
        kept, summed = (
            merge_axes([*work.batch_axes, work.axis("m"), work.axis("n")]),
            merge_axes([work.axis("k")]),
        )
        out, *inputs = along([*kept, *summed], work.views)
        writer = BodyWriter([out], (), len(summed))
        a, b, *bias = (writer.cast(writer.access(Op.LOAD, view), INT32) for view in inputs)
        total = writer.apply(Op.MULTIPLY, a, b)
        total = writer.add(Op.SUM, INT32, total) if summed else total
        total = writer.apply(Op.ADD, total, *bias) if bias else total
        step = MapReduce(tuple(writer.views), len(summed), tuple(writer.body), (total,))
        self.draft.steps.append(replace(step, reason="the cube multiplies no integers but int8"))

    def _factor(self, name: str, view: View, dtype: DType) -> View:
        if view.dtype != dtype:
            reason = f"the cube needs one dtype, so {name} is widened to {dtype}"
        elif not is_readable(view):
            reason = f"{name} has no contiguous rows or columns in ascending order"
        else:
            return view
        # The cube transposes for nothing, so the copy keeps the faster axis of the two.
        row_stride, column_stride = map(abs, view.strides[-2:])
        if 0 < row_stride < column_stride:
            return self._packed(view.turned, dtype, 2, reason).turned
        return self._packed(view, dtype, 2, reason)

    def _partial_sums(self, out: View, a: View, b: View, chip: Chip) -> View:
        """The products of the parts of k, along a new first axis."""
        whole, rest = divmod(a.shape[-1], PART_DEPTH)
        sums = self._parts(whole + (rest > 0), out.shape, chip)
        for first, depth, parts in ((whole, rest, 1), (0, PART_DEPTH, whole)):
            if depth:
                start, part_sums = first * PART_DEPTH, sums._replace(shape=(parts, *out.shape))
                factors = [_cut(a, -1, start, depth, parts), _cut(b, -2, start, depth, parts)]
                self._add_cube(part_sums.moved(first * sums.strides[0]), factors)
        return sums

    def _parts(self, count: int, shape: Shape, chip: Chip) -> View:
        """Room for sums along a new first axis. Their rows alternate if one copy cannot step over a part."""
        if math.prod(shape) * FLOAT32.itemsize <= max_gm_gap_bytes(chip):
            return self._temporary((count, *shape), FLOAT32)
        sums = self._temporary((*shape[:-1], count, shape[-1]), FLOAT32)
        *rows, part, column = sums.strides
        return sums._replace(shape=(count, *shape), strides=(part, *rows, column))

    def _packed(self, view: View, dtype: DType, dense_axes: int, reason: str) -> View:
        """A dense copy. What is repeated along an axis before the last `dense_axes` is copied once."""
        shape, strides = view.shape, view.strides
        outer = len(shape) - dense_axes
        distinct = tuple(1 if axis < outer and not strides[axis] else n for axis, n in enumerate(shape))
        copy = self._temporary(distinct, dtype)
        self._add_sum(copy, [view._replace(shape=distinct)], reason)
        return copy.broadcast_to(shape)

    def _temporary(self, shape: Shape, dtype: DType) -> View:
        return self.draft.add_buffer(Layout.dense(shape, dtype))

    def _zeros_like(self, view: View) -> View:
        return self.draft.add_weight(np.zeros((), view.dtype)).broadcast_to(view.shape)

    def _add_cube(self, out: View, inputs: list[View], notes: tuple[str, ...] = ()) -> None:
        self.draft.steps.append(replace(Matmul.between(out, *inputs), notes=notes))

    def _add_sum(self, out: View, terms: list[View], reason: str) -> None:
        """A step that adds the terms in float32, or int32, and rounds once, or that copies the only one."""
        work: Copy | MapReduce
        if [(term.dtype, term.layout.ndim) for term in terms] == [(out.dtype, out.layout.ndim)]:
            work = Copy.between(out, terms[0])
        else:
            work = _sum(out, terms)
        self.draft.steps.append(replace(work, reason=reason))


def _cut(view: View, axis: int, start: int, extent: int, parts: int) -> View:
    """`parts` consecutive ranges of one axis, along a new first axis."""
    shape, stride = list(view.shape), view.strides[axis]
    shape[axis] = extent
    return view._replace(shape=(parts, *shape), strides=(extent * stride, *view.strides)).moved(
        start * stride
    )


def _sum(out: View, terms: list[View]) -> MapReduce:
    """The sum of one or two terms. The first may have one more axis than `out`, and is summed along it."""
    views, rank = [out, *terms], out.layout.ndim
    axes = shared_axes(out.shape, *(view.strides[-rank:] for view in views))
    axes = merge_axes(sorted(axes, key=lambda axis: -abs(axis.strides[0])))
    parts = terms[0].layout
    if reduces := parts.ndim > rank:
        strides = tuple(parts.strides[0] if view is terms[0] else 0 for view in views)
        axes += (Axis(parts.shape[0], strides),)
    swept, wide = axes[-1:], INT32 if out.dtype == INT32 else FLOAT32
    body: list[Instruction] = []

    def add(op: Op, dtype: DType, level: Level, *args: int, slot: int = 0) -> int:
        body.append(Instruction(op, dtype, level, args, slot))
        return len(body) - 1

    def convert(value: int, dtype: DType) -> int:
        return value if body[value].dtype == dtype else add(Op.CAST, dtype, body[value].level, value)

    levels = [Level.ELEMENT if swept and swept[0].strides[slot] else Level.ROW for slot in range(len(views))]
    values = []
    for slot, term in enumerate(terms, 1):
        value = convert(add(Op.LOAD, term.dtype, levels[slot], slot=slot), wide)
        if levels[slot] is not levels[0]:
            value = add(Op.SUM if reduces else Op.BROADCAST, wide, levels[0], value)
        values.append(value)
    total = add(Op.ADD, wide, levels[0], *values) if len(values) > 1 else values[0]
    stored = convert(total, out.dtype)
    return MapReduce(along(axes, views), len(swept), tuple(body), (stored,))
