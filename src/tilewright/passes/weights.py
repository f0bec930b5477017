"""From constants to the arrays that kernels read: packed for a product, and otherwise as they are.

A quantised constant has no elements in memory. What is no product computes those that it reads. So does a
look-up in a matrix that a product has packed, such as a tied embedding, so that it is not kept twice.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilewright._progress import counted
from tilewright.ir.backend import Backend, Options
from tilewright.ir.bodies import BodyWriter, as_map_reduce, rewritten
from tilewright.ir.choice import Ineligible
from tilewright.ir.constants import Constant, Store
from tilewright.ir.dtypes import FLOAT32, FLOATS, INT32, INT64, DType
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.layout import Layout
from tilewright.ir.mapreduce import MapReduce
from tilewright.ir.matmul import A, B, Matmul
from tilewright.ir.ops import Op
from tilewright.ir.packing import PANEL_COLUMNS, SCALE_DTYPE, SCALES_BYTES, WORD, Packing
from tilewright.ir.program import Draft, Program, Role, Step
from tilewright.ir.quantised import BITS, Codes, Packed, pack
from tilewright.ir.sizes import dims_of
from tilewright.ir.view import Indirect, View
from tilewright.passes.codes import with_codes
from tilewright.passes.optimisations import Outcome

# Narrower, a panel would be mostly padding.
_MIN_PACKED_COLUMNS, _MIN_PACKED_TERMS = 48, 16
# A tied embedding's errors reach the output undiluted. In int4, it makes a third of SmolLM2's divergence.
_TABLE_BITS = 8


class _Table(NamedTuple):
    """A dense [channels, depth] matrix, packed with its channels as the columns."""

    matrix: Constant
    packed: Packed

    def holds(self, constant: Constant) -> bool:
        start, stop = (
            constant.offset_bytes - self.matrix.offset_bytes + x for x in constant.layout.byte_range
        )
        is_alike = constant.store is self.matrix.store and constant.dtype == self.matrix.dtype
        return is_alike and start >= 0 and stop <= self.matrix.layout.nbytes


_Narrow = dict[int, tuple[Constant, _Table]]  # the buffers that are read through a table


def prepare_weights(program: Program, backend: Backend, options: Options) -> Program:
    if options.weights == "int4" and not backend.is_host:
        raise UnsupportedError(f'weights={options.weights!r} needs target="cpu"')
    constants = {buffer: x for buffer, x in program.weights.items() if type(x) is Constant}
    if not constants:
        return program
    draft = Draft.without_steps(program)
    steps, narrow = list(program.steps), {}
    if backend.is_host:
        tables: list[_Table] = []
        looked_up = {
            constants[x.buffer].store
            for step in steps
            for x in step.views
            if x.indirect and x.buffer in constants
        }
        for number, step in enumerate(counted(program.steps, "Packing weights")):
            if isinstance(step, Matmul):
                own = options if number == len(steps) - 1 else options.unforced
                steps[number] = _prepacked(step, constants, draft, backend, own, tables, looked_up)
        narrow = _read_through_tables(steps, constants, tables)
    else:
        steps = [with_codes(x, constants, draft, options) if isinstance(x, Matmul) else x for x in steps]
    for step in steps:
        draft.steps.append(_widening(step, narrow, draft) if narrow.keys() & step.buffers else step)
    program = draft.finish().without_idle_buffers()
    return replace(program, weights=program.arrays)


def _prepacked(
    work: Matmul,
    constants: dict[int, Constant],
    draft: Draft,
    backend: Backend,
    options: Options,
    tables: list[_Table],
    looked_up: Collection[Store],
) -> Matmul:
    """What it packs joins `tables`, if it can serve as one."""

    def weight(operand: int) -> tuple[bool, int]:
        view = work.views[operand]
        if view.buffer not in constants or work.map_on(operand) or dims_of(view.distinct):
            return False, 0
        return isinstance(constants[view.buffer].store, Codes), view.distinct.layout.size

    if not weight(operand := max(B, A, key=weight))[1]:
        return work
    turned = work if operand == B else work.transposed()
    matrices = turned.b._replace(shape=(*turned.b.distinct.shape[:-2], turned.k, turned.n))
    factor = constants[matrices.buffer].viewed(matrices)
    bits = BITS[options.weights] if options.weights and factor.dtype in FLOATS else None
    if bits and factor.store in looked_up:
        bits = _TABLE_BITS
    try:
        if not isinstance(factor.store, Codes):
            _check_worth_packing(turned, bits, options)
        if (packed := pack(factor, bits)) is None:
            raise Ineligible("its groups lie along neither axis of the matrix")
        words = draft.add_weight(packed.words)
        words = words.broadcast_to(turned.batch + words.shape[-2:])
        fused = replace(
            turned, views=(*turned.views[:B], words, *turned.views[B + 1 :]), packing=packed.packing
        )
        backend.check_fused(fused, options)
    except Ineligible as reason:
        return work.noted(Outcome("prepack", False, str(reason)))
    if factor.size == turned.k * turned.n and factor.mT.layout.is_dense:
        tables.append(_Table(factor.mT.reshape(turned.n, turned.k), packed))
    return fused.noted(
        Outcome("prepack", True, f"{'b' if operand == B else 'a'} is {packed.packing}, in panels")
    )


def _check_worth_packing(work: Matmul, bits: int | None, options: Options) -> None:
    if "prepack" in options.disable and not bits:
        raise Ineligible("disabled")
    if dims_of((work.n, work.k)) or work.n < _MIN_PACKED_COLUMNS or work.k < _MIN_PACKED_TERMS:
        raise Ineligible("the constant is too small")
    dtype = work.b.dtype
    if not (bits or Packing(dtype, 8 * dtype.itemsize).is_valid):
        raise Ineligible(f"{dtype} has no packing")


def _read_through_tables(steps: list[Step], constants: dict[int, Constant], tables: list[_Table]) -> _Narrow:
    read_whole = {
        view.buffer
        for step in steps
        for view in step.views
        if not (view.indirect and isinstance(step, MapReduce))
    }
    narrow = {}
    for buffer, constant in constants.items():
        if isinstance(store := constant.store, Codes):
            matrix = Constant(store, Layout.dense((store.channels, store.depth), store.packing.dtype))
            narrow[buffer] = constant, _Table(matrix, Packed(store.words, store.packing))
        elif buffer not in read_whole and (table := next((x for x in tables if x.holds(constant)), None)):
            narrow[buffer] = constant, table
    return narrow


def _widening(step: Step, narrow: _Narrow, draft: Draft) -> Step:
    """A map-reduce computes the elements itself. For any other step, one that is added does."""
    access = partial(_access, narrow, draft)
    if isinstance(step, MapReduce):
        return rewritten(step, range(step.write_count), access)
    views = list(step.views)
    for operand, view in enumerate(views):
        if view.buffer in narrow:
            source = view.distinct._replace(dtype=narrow[view.buffer][0].dtype)
            widened = draft.add_buffer(Layout.dense(source.shape, source.dtype))
            if source.layout.size:
                draft.steps.append(rewritten(as_map_reduce(widened, source), [0], access))
            views[operand] = widened.broadcast_to(view.shape)._replace(dtype=view.dtype)
    return replace(step, views=tuple(views))


def _access(narrow: _Narrow, draft: Draft, writer: BodyWriter, op: Op, view: View, *indices: int) -> int:
    if view.buffer not in narrow:
        return writer.access(op, view, *indices)
    constant, (matrix, (array, packing)) = narrow[view.buffer]
    words, depth = draft.add_weight(array), matrix.shape[1]

    def number(value: int, dtype: DType = INT64) -> int:
        return writer.constant(value, dtype)

    def divided(value: int, divisor: int) -> tuple[int, int]:
        quotient = writer.apply(Op.FLOOR_DIVIDE, value, number(divisor))
        return quotient, total([(value, 1), (quotient, -divisor)])

    def total(terms: Sequence[tuple[int, int]], start: int = 0) -> int:
        result = number(start)
        for value, factor in terms:
            result = writer.apply(Op.ADD, result, writer.apply(Op.MULTIPLY, value, number(factor)))
        return result

    def gathered(dtype: DType, position: int) -> int:
        """The view's own indices move nothing here, but are checked first."""
        own = Indirect(dtype.itemsize, array.nbytes // dtype.itemsize, wraps=False)
        indirect = (*(index._replace(stride_bytes=0) for index in view.indirect), own)
        table = View(words.buffer, view.shape, (0,) * len(view.shape), dtype, 0, indirect)
        return writer.access(Op.GATHER, table, *indices, position)

    size = view.dtype.itemsize
    counter = draft.add_buffer(Layout.dense((matrix.size,), INT64), Role.IOTA)
    strides = tuple(stride // size * INT64.itemsize for stride in view.strides)
    offset_bytes = (constant.offset_bytes - matrix.offset_bytes + view.offset_bytes) // size * INT64.itemsize
    terms = [(writer.access(Op.IOTA, View(counter.buffer, view.shape, strides, INT64, offset_bytes)), 1)]
    for index, (stride_bytes, extent, _) in zip(indices, view.indirect, strict=True):
        wrapped = writer.apply(
            Op.WHERE, writer.apply(Op.LESS, index, number(0)), total([(index, 1)], extent), index
        )
        terms.append((wrapped, stride_bytes // size))
    channel, term = divided(total(terms), depth)
    (panel, column), (group, term) = divided(channel, PANEL_COLUMNS), divided(term, packing.step_terms)
    line, field = divided(term, packing.word_terms)
    start = total([(panel, array.shape[-1]), (group, packing.step_bytes // WORD.itemsize)])
    if not packing.group:
        position = total([(start, packing.word_terms), (column, packing.word_terms), (field, 1)])
        return gathered(view.dtype, position)
    word = gathered(
        INT32, total([(start, 1), (line, PANEL_COLUMNS), (column, 1)], SCALES_BYTES // WORD.itemsize)
    )
    scale = gathered(SCALE_DTYPE, total([(start, WORD.itemsize // SCALE_DTYPE.itemsize), (column, 1)]))
    at_top = writer.apply(
        Op.LEFT_SHIFT, word, writer.cast(total([(field, -packing.bits)], 32 - packing.bits), INT32)
    )
    code = writer.apply(Op.RIGHT_SHIFT, at_top, number(32 - packing.bits, INT32))
    return writer.cast(
        writer.apply(Op.MULTIPLY, writer.cast(code, FLOAT32), writer.cast(scale, FLOAT32)), view.dtype
    )
