"""Which operands of a product go through scratch memory, in what form, and what moving them costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.cpu.isa import Isa
from tilewright.cpu.kernels.kernel import Helper
from tilewright.cpu.kernels.matmul import costs
from tilewright.cpu.kernels.matmul.digits import RECORD_TERMS, STAGED_TERM_BYTES, Digitise, Digits
from tilewright.cpu.kernels.matmul.formulas import Formula, cost_of
from tilewright.cpu.kernels.matmul.moves import Order, Pack, Unpack
from tilewright.cpu.kernels.matmul.panels import Decode, Format, span_params
from tilewright.cpu.kernels.matmul.terms import Terms
from tilewright.cpu.kernels.matmul.tiles import lanes_for
from tilewright.cpu.kernels.matmul.views import panel_columns
from tilewright.cpu.machine import CACHE_LINE_BYTES, Machine
from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64, UINT8, DType
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.matmul import BIAS, A, B, Matmul
from tilewright.ir.products import OUT, Products
from tilewright.ir.sizes import divides, minimum, same, typical
from tilewright.ir.view import View

NAMES = {OUT: "out", A: "a", B: "b", BIAS: "bias"}
# The most terms in a word of any packing. Blocks in scratch memory are padded to a multiple of it.
WORD_TERMS = 8

# Rows this far apart, or a multiple of it, would crowd into a few sets of the cache.
_CROWDED_STRIDE_BYTES = 1024


class Block(NamedTuple):
    """One matrix in scratch memory. Its strides are a `Matrices`'s."""

    row_stride: int = 0
    column_stride: int = 0
    size_bytes: int = 0

    @classmethod
    def by_rows(cls, rows: int, columns: int, itemsize: int) -> "Block":
        stride = round_up(columns * itemsize, CACHE_LINE_BYTES)
        stride += CACHE_LINE_BYTES if divides(_CROWDED_STRIDE_BYTES, stride) else 0
        return cls(stride, itemsize, rows * stride)

    @classmethod
    def for_a(cls, rows: int, depth: int, terms: Terms) -> "Block":
        if not terms.digits:
            return cls.by_rows(rows, depth, terms.a.itemsize)
        block = cls.by_rows(rows, round_up(depth, RECORD_TERMS), STAGED_TERM_BYTES)
        return block._replace(column_stride=terms.a.itemsize)

    @classmethod
    def in_panels(cls, depth: int, columns: int, terms: Terms, isa: Isa) -> "Block":
        """As `Tiles` takes b."""
        panel, size = panel_columns(isa, terms.sums), terms.sums.itemsize
        lines = round_up(depth, WORD_TERMS) // terms.per_word + terms.scaled
        stride = round_up(minimum(columns, panel) * size, isa.vector_bytes)
        return cls(
            stride, lines * size, round_up(ceil_div(columns, panel) * lines * stride, CACHE_LINE_BYTES)
        )

    @property
    def turned(self) -> "Block":
        return Block(self.column_stride, self.row_stride, self.size_bytes)


class Mover(NamedTuple):
    helper: Helper
    cost: float  # for one matrix


def packer(
    work: Products,
    operand: int,
    dtype: DType,
    machine: Machine,
    *,
    per_word: int = 1,
    words_in_rows: bool = False,
    transposes: bool = False,
    lanes: int | None = None,
) -> Mover:
    """`Pack`, whose fields these are, for one of the work's views."""
    x = work.views[operand].turned if transposes else work.views[operand]
    order, usual_lanes, cost = _reading(x, dtype.itemsize * per_word, machine)
    formula, params = Formula.planned(work, operand, turned=transposes != (order == "columns"))
    dtype, array = (UINT8, UINT8) if dtype == BOOL else (dtype, x.dtype)
    routine = Pack(
        dtype, array, order, lanes or usual_lanes, per_word, words_in_rows and per_word > 1, formula
    )
    return Mover(Helper(routine, params | {"transposes": int(transposes)}), cost / math.sqrt(per_word))


def unpacker(work: Products, sums: DType, machine: Machine, *, transposes: bool = False) -> Mover:
    x, epilogue = work.out.turned if transposes else work.out, work.map_on(OUT)
    order, lanes, cost = _reading(x, sums.itemsize, machine)
    formula, params = Formula.planned(work, OUT, turned=transposes != (order == "columns"))
    # As for a fused kernel's sweep: long chains of instructions overlap only if they are interleaved.
    per_vector = cost_of(epilogue) if epilogue else 0
    unroll = 1 if order == "strided" or not epilogue or per_vector > 120 else 4 if per_vector <= 48 else 2
    routine = Unpack(sums, x.dtype, order, lanes, formula, unroll)
    lines, length = map(typical, x.shape[-2:][:: -1 if order == "columns" else 1])
    is_far = order == "columns" and lines * length * x.dtype.itemsize > machine.caches.l2_bytes
    cost += lines * ceil_div(length, lanes) * (per_vector / 2 + costs.FAR_LINE * is_far)
    return Mover(Helper(routine, params | {"transposes": int(transposes)}), cost)


def _reading(x: View, word_bytes: int, machine: Machine) -> tuple[Order, int, float]:
    """How vectors move a matrix, how many lanes they have, and what that costs."""
    rows, columns = map(typical, x.shape[-2:])
    rows = rows if x.row_stride else 1
    word = FLOAT64 if word_bytes == 8 else FLOAT32
    lanes = machine.isa.lanes(word)
    order = _order_of(x, rows, lanes)
    if order == "columns":
        lanes = lanes_for(machine.isa, word, max(rows, columns))
        per_vector, rows = costs.TRANSPOSE, round_up(rows, lanes)
    else:
        per_vector = lanes if order == "strided" else costs.STORE
    if rows * columns * x.dtype.itemsize > machine.caches.l2_bytes:  # and no arithmetic hides the wait
        per_vector += costs.FAR_LOAD
    return order, lanes, rows * ceil_div(columns, lanes) * per_vector


def _order_of(x: View, rows: int, lanes: int) -> Order:
    if same(x.column_stride, x.dtype.itemsize):
        return "rows"
    if same(x.column_stride, 0):
        return "repeated"
    # A register transpose costs nearly the same however few of its rows are used.
    return "columns" if same(x.row_stride, x.dtype.itemsize) and rows * 4 > lanes else "strided"


@dataclass(frozen=True)
class Staging:
    """`movers` has the helper for each staged operand, under its name in `NAMES`."""

    movers: Mapping[str, Helper] = field(default_factory=dict)
    b_by_columns: bool = False
    cost: float = 0

    def __contains__(self, name: str) -> bool:
        return name in self.movers


def needs_staging(work: Products, operand: int, dtype: DType) -> bool:
    return work.views[operand].dtype != dtype or work.map_on(operand) is not None


def _a_mover(work: Matmul, terms: Terms, machine: Machine, *, is_asked: bool, stages_b: bool) -> Mover | None:
    packing, per_word = work.packing, terms.per_word // terms.pieces
    if terms.digits and packing:
        floats = packer(work, A, terms.a, machine, lanes=RECORD_TERMS)
        helper = Helper(
            Digitise(Digits(terms.digits, packing.bits)), {"pack": floats.helper, **span_params(packing)}
        )
        return Mover(helper, floats.cost + typical(work.m * work.k) * costs.DIGITISE)
    word_terms = packing.word_terms if packing and not stages_b else per_word
    has_no_gaps = same(work.a.column_stride, terms.a.itemsize)
    has_words = divides(word_terms, work.k) and (per_word == 1 or has_no_gaps)
    # The matrix unit's kernel pads the rows itself.
    if (
        not is_asked
        and not needs_staging(work, A, terms.a)
        and (has_no_gaps if terms.in_matrices else has_words)
    ):
        return None
    lanes = max(WORD_TERMS, machine.isa.lanes(terms.sums)) if word_terms > per_word else None
    return packer(work, A, terms.a, machine, per_word=per_word, words_in_rows=True, lanes=lanes)


def stage_operands(
    work: Matmul, terms: Terms, machine: Machine, *, a: bool, b: bool, b_by_columns: bool = False
) -> Staging:
    """Stage the factors that are asked for, and whatever else a micro-kernel cannot use as it lies."""
    sums, bias, per_word = terms.sums, work.bias, terms.per_word
    movers = {}
    if work.k and (mover := _a_mover(work, terms, machine, is_asked=a, stages_b=b)):
        movers[A] = mover
    if b and work.packing:
        vectors = typical(work.k * work.n) / machine.isa.lanes(sums)
        routine = Decode(terms, Format.of(work.packing, scales_sums=terms.scaled))
        cost = vectors * (costs.STORE / per_word + 2 * costs.DECODE)
        movers[B] = Mover(Helper(routine, span_params(work.packing)), cost)
    elif b:
        movers[B] = packer(work, B, terms.b, machine, per_word=per_word, transposes=b_by_columns)
    if bias is not None and (bias.dtype != sums or not same(bias.column_stride, sums.itemsize)):
        movers[BIAS] = packer(work, BIAS, sums, machine)
    if work.map_on(OUT) or not same(work.out.column_stride, work.out.dtype.itemsize):
        movers[OUT] = unpacker(work, sums, machine)

    def sharers(x: View) -> int:
        return typical(
            math.prod(n for n, stride in zip(work.batch, x.batch_strides, strict=True) if not stride)
        )

    cost = sum(mover.cost / sharers(work.views[operand]) for operand, mover in movers.items())
    return Staging({NAMES[operand]: mover.helper for operand, mover in movers.items()}, b_by_columns, cost)
