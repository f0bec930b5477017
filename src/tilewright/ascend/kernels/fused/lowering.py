"""From the body of a `MapReduce` to a flow. A boolean becomes the float 0 or 1, and an integer digits."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.fused import digits, extremes, formulas, integers
from tilewright.ascend.kernels.fused.digits import Digit, Whole
from tilewright.ascend.kernels.fused.flow import PRIMITIVES, Flow, Node, Prim, Value
from tilewright.ascend.kernels.fused.geometry import Geometry, Operand, Variation
from tilewright.ascend.kernels.fused.integers import is_integer, not_built
from tilewright.ascend.kernels.fused.shortcuts import Shortcuts
from tilewright.ir.backend import Precision
from tilewright.ir.dtypes import (
    BOOL,
    BYTE_FLOATS,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    NARROW_FLOATS,
    UINT8,
    UINT16,
    UINT32,
    DType,
)
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.mapreduce import MapReduce
from tilewright.ir.ops import Op
from tilewright.ir.sizes import Size, highest, lowest

ROW_LENGTH, _ROW_SHARE = "row_length", "row_share"
INT8, INT16 = np.dtype(np.int8), np.dtype(np.int16)
_UNASKED_FLOAT64 = (
    "NumPy widens to float64 for its own scalars, such as np.sqrt(2) where math.sqrt(2) would do, for "
    "np.where between two Python numbers, and for a quotient or a mean of integers."
)
_COMPARISONS = {Op.LESS: "<", Op.LESS_EQUAL: "<=", Op.EQUAL: "==", Op.NOT_EQUAL: "!="}
_REDUCTIONS = (Op.SUM, Op.MEAN, Op.PROD, Op.MAX, Op.MIN)
_FORMULAS: dict[Op, Callable[..., Node]] = {
    Op.NEGATIVE: lambda x: -x,
    Op.XOR: lambda a, b: abs(a - b),
    Op.NOT: lambda a: -a + 1,
    Op.COPYSIGN: formulas.copysign,
    Op.FMOD: formulas.fmod,
    Op.POWER: formulas.power,
    Op.EXP2: formulas.exp2,
    Op.LOG2: partial(formulas.logarithm, base=2),
    Op.LOG10: partial(formulas.logarithm, base=10),
    Op.EXPM1: formulas.expm1,
    Op.LOG1P: formulas.log1p,
    Op.TANH: formulas.tanh,
    Op.ERF: formulas.erf,
    Op.SIN: formulas.sine,
    Op.COS: partial(formulas.sine, quarter_turns=1),
}
_ON_ANY_DTYPE = {Op.CONSTANT, Op.SCALAR, Op.LOAD, Op.CAST, Op.BITCAST, Op.BROADCAST, Op.WHERE, *_COMPARISONS}
_OPERATIONS = {*_ON_ANY_DTYPE, Op.DIVIDE, Op.RSQRT, *PRIMITIVES, *_FORMULAS, *_REDUCTIONS}
"""All that has a lowering for floats and booleans. Anything else is refused by name."""
_HELD_AS = {BOOL: UINT8, UINT16: INT16, INT32: FLOAT32, UINT32: FLOAT32}
"""What an operand's buffer holds, where that is not its dtype."""


def scalar_name(slot: int) -> str:
    return f"scalar{slot}"


def require_supported(work: MapReduce, chip: Chip) -> None:
    """A number that comes with the call may be a float64, as long as it is only converted."""
    computed = {*work.stores, *(arg for x in work.body if x.op is not Op.CAST for arg in x.args)}
    for value, (op, dtype, *_) in enumerate(work.body):
        if dtype == FLOAT64 and (op is not Op.SCALAR or value in computed):
            raise UnsupportedError(
                f"{chip} has no float64 arithmetic, and this kernel has float64 values. Convert with "
                f".astype(np.float32), or use target='cpu'. {_UNASKED_FLOAT64}"
            )
        if dtype in BYTE_FLOATS and not chip.has_float8:
            raise UnsupportedError(
                f"{chip} has no {dtype}: use int8 or a 16-bit float, or target='ascend950'"
            )
        known = _ON_ANY_DTYPE | integers.OPERATIONS if is_integer(dtype) else _OPERATIONS
        if op not in known or (op is Op.BITCAST and dtype.itemsize != FLOAT32.itemsize):
            raise not_built(f"{op} of {dtype}")


class Lowering:
    """`stores` has the node of each output, ready for DMA."""

    def __init__(
        self,
        geometry: Geometry,
        chip: Chip,
        cached: Collection[int],
        precision: Precision | None,
        *,
        in_registers: bool,
        is_split: bool,
    ) -> None:
        work = geometry.work
        reads_rows = is_split and not in_registers and geometry.along_rows and geometry.kept[-1].extent == 1
        self.flow = Flow(geometry, in_registers=in_registers, reads_rows=reads_rows)
        self._work, self._cached_values = work, cached
        self.sizes: dict[str, float] = {}
        """By their names in the tiling data."""
        self._floats: dict[int, Node] = {}
        """An integer that is only converted may be here too."""
        self._wholes: dict[int, Whole] = {}
        self._reducers = {op: functools.cache(partial(self._reduced, op)) for op in (Op.MAX, Op.MIN)}
        uses = Counter([*work.stores, *cached, *(arg for x in work.body for arg in x.args)])
        self.shortcuts = Shortcuts(self.flow, self._floats, uses, chip, precision)
        for value, instruction in enumerate(work.body):
            if is_integer(instruction.dtype) and not self._is_float_parameter(value):
                self._wholes[value] = self._lower_whole(value)
            else:
                self._floats[value] = self._lower(value)
        held = dict.fromkeys(self.flow.held(node) for value in cached for node in self._nodes(value))
        # What is computed from scalars alone is cheap, and has the extent of a tile's rows.
        self.cached = [n for n in held if n.form and not (n.is_streamed and geometry.kept_form in n.form)]
        self.stores: list[Node] = []
        for operand, value in zip(geometry.operands, work.stores, strict=False):
            self.stores.append(self._stored(value, operand))
        self.flow.keep(self.stores)

    def _is_float_parameter(self, value: int) -> bool:
        body = self._work.body
        is_converted = all(x.op is Op.CAST and x.dtype in FLOATS for x in body if value in x.args)
        return body[value].op is Op.SCALAR and is_converted and value not in self._work.stores

    def _nodes(self, value: int) -> list[Node]:
        if value in self._floats:
            return [self._floats[value]]
        return [digit.node for digit in self._wholes[value] if digit.node is not None]

    def _lower(self, value: int) -> Node:
        flow, (op, dtype, _, positions, slot) = self.flow, self._work.body[value]
        if positions and positions[0] in self._wholes:
            return self._of_wholes(op, dtype, *positions)
        args = [self._floats[position] for position in positions]
        match op:
            case Op.CONSTANT:
                number = self._work.constants[slot]
                return (
                    self._size(number) if isinstance(number, Size) else flow.node(float(dtype.type(number)))
                )
            case Op.SCALAR:
                return self._rounded(
                    flow.make(Prim.PARAMETER, (), Variation.SCALAR, scalar_name(slot)), dtype
                )
            case Op.LOAD:
                return self._loaded(slot)
            case Op.CAST if dtype == BOOL:
                return formulas.choose(flow, args[0], "!=", 0, 1, 0)
            case Op.CAST | Op.BITCAST:
                return self._rounded(args[0], dtype)
            case Op.BROADCAST:
                return flow.spread(args[0], is_shared=False)  # to merge these is the task of broadcast_cse
            case Op.WHERE:
                return self._where(positions[0], *args[1:])
            case Op.RSQRT:
                return args[0](Prim.RSQRT) if flow.in_registers else flow.node(1) / args[0](Prim.SQRT)
            case Op.MEAN:
                return self._mean(self._reduced(Op.SUM, args[0]))
        if op in _REDUCTIONS:
            return self._reduced(op, args[0])
        if op in _COMPARISONS:
            return formulas.choose(flow, args[0], _COMPARISONS[op], args[1], 1, 0)
        if shortcut := self.shortcuts.of(value):
            return shortcut
        return flow.apply(PRIMITIVES[op], *args) if op in PRIMITIVES else _FORMULAS[op](*args)

    def _mean(self, total: Node) -> Node:
        """Outside a VF, a divisor must first fill a buffer. A power of two has an exact reciprocal."""
        flow, length = self.flow, self._work.row_elems
        if not flow.in_registers and not isinstance(length, Size) and length.bit_count() == 1:
            self.sizes[_ROW_SHARE] = 1 / length
            return total * flow.make(Prim.PARAMETER, (), Variation.SCALAR, _ROW_SHARE)
        return total(self.shortcuts.divide, flow.make(Prim.PARAMETER, (), Variation.SCALAR, ROW_LENGTH))

    def _of_wholes(self, op: Op, dtype: DType, *positions: int) -> Node:
        """A float or a boolean that is made of integers."""
        flow, args, source = self.flow, [self._wholes[x] for x in positions], self._work.body[positions[0]]
        if op is Op.BITCAST:
            return self._word(args[0])
        if op in _COMPARISONS:
            return flow.node(integers.COMPARISONS[op](*args).value)
        if dtype == BOOL:
            return flow.node(digits.differs(args[0], digits.constant(0)).value)
        if source.op is Op.LOAD and source.dtype == INT32 and (bits := self._loaded(source.slot)).form:
            return self._rounded(bits(Prim.FROM_INT), dtype)
        return self._rounded(integers.to_float(flow, args[0]), dtype)

    def _lower_whole(self, value: int) -> Whole:
        flow, (op, dtype, _, positions, slot) = self.flow, self._work.body[value]
        args = [self._wholes[position] for position in positions if position in self._wholes]
        match op:
            case Op.CONSTANT:
                return digits.wrapped(self._whole_constant(self._work.constants[slot]), dtype)
            case Op.SCALAR:
                return integers.of_scalar(
                    flow.make(Prim.PARAMETER, (), Variation.SCALAR, scalar_name(slot), INT64), dtype
                )
            case Op.LOAD:
                return integers.of_loaded(self._loaded(slot), dtype)
            case Op.CAST | Op.BITCAST if args:
                return digits.wrapped(args[0], dtype)
            case Op.BITCAST:
                node = self._floats[positions[0]]
                return integers.of_loaded(
                    node if node.form else flow.copy(node, flow.geometry.kept_form), dtype
                )
            case Op.CAST if self._work.body[positions[0]].dtype == BOOL:
                return (Digit(self._floats[positions[0]], 0, 1),)
            case Op.CAST:
                return integers.from_float(self._floats[positions[0]], dtype)
            case Op.BROADCAST:
                return tuple(
                    replace(d, node=d.node and flow.spread(d.node, is_shared=False)) for d in args[0]
                )
            case Op.WHERE if flow.in_registers and len(args[0]) == len(args[1]) == 1:
                (a,), (b,) = args
                return (
                    Digit(
                        self._where(positions[0], a.value, b.value), min(a.low, b.low), max(a.high, b.high)
                    ),
                )
            case Op.WHERE:
                return digits.select(Digit(self._floats[positions[0]], 0, 1), *args)
            case Op.SUM:
                count = self._work.row_elems
                return integers.summed(args[0], dtype, count, lambda d: self._reduced(op, flow.node(d.value)))
            case Op.MIN if first := self._first_extreme(positions[0]):
                return first
            case Op.MAX | Op.MIN:
                return self._extremum(op, args[0])[0]
        return integers.elementwise(op, args, dtype)

    def _size(self, size: int, dtype: DType = FLOAT32) -> Node:
        """A constant that a named dimension decides comes with the tiling data."""
        self.sizes[name := f"size{len(self.sizes)}"] = size
        return self.flow.make(Prim.PARAMETER, (), Variation.SCALAR, name, dtype)

    def _whole_constant(self, number: float) -> Whole:
        if not isinstance(number, Size):
            return digits.constant(int(number))
        if max(-lowest(number), highest(number)) <= digits.EXACT:
            return (Digit(self._size(number), lowest(number), highest(number)),)
        return integers.of_scalar(self._size(number, INT64), INT64)

    def _extremum(self, op: Op, x: Whole) -> tuple[Whole, Node | None]:
        return digits.extremum(PRIMITIVES[op.combiner], x, self._reducers[op])

    def _first_extreme(self, candidates: int) -> Whole | None:
        if (hit := extremes.find_hit(self._work.body, candidates)) is None:
            return None
        (position, *more), otherwise = self._wholes[hit.position], self._wholes[hit.otherwise]
        if more or position.node is None or position.low < 0:
            return None
        if hit.x in self._floats:
            ranks = extremes.where_equal(position.node, self._floats[hit.x], self._floats[hit.extreme])
        elif lag := self._extremum(self._work.body[hit.extreme].op, self._wholes[hit.x])[1]:
            ranks = extremes.unless_behind(position.node, lag)
        else:
            return None
        first = replace(position, node=self._reduced(Op.MIN, ranks))
        is_less = position.high <= digits.bounds(otherwise)[0]
        return (first,) if is_less else digits.extreme(Prim.MIN, (first,), otherwise)

    def _rounded(self, node: Node, dtype: DType) -> Node:
        if dtype not in NARROW_FLOATS:
            return node
        return self.flow.convert(self.flow.convert(node, dtype), FLOAT32)

    def _loaded(self, slot: int) -> Node:
        """As a float32; but a 32-bit integer as its bits, and an integer scalar as it is."""
        flow, operand = self.flow, self.flow.geometry.operands[slot]
        if not operand.form:  # the scalar unit reads it, and converts it too
            return flow.make(Prim.LOAD, (), Variation.SCALAR, slot)
        *way, dtype = self._way_to(operand.dtype)
        return functools.reduce(
            flow.convert, (*way, FLOAT32), flow.make(Prim.LOAD, (), operand.form, slot, dtype)
        )

    def _word(self, x: Whole, form: Variation | None = None) -> Node:
        """The bits of a 32-bit integer; given a form, in a node of its own."""
        first, *rest = (self.flow.node(part.value) for part in digits.word_parts(digits.wrapped(x, INT32)))
        bits = (first if form is None else self.flow.copy(first, form))(Prim.TO_INT)
        return bits(Prim.OR, rest[0](Prim.TO_INT)) if rest else bits

    def _stored(self, value: int, operand: Operand) -> Node:
        """The node that writes an output's buffer. No other buffer may be its place."""
        flow, way = self.flow, self._way_to(operand.dtype)

        def is_free(candidate: Node) -> bool:
            has_place = candidate.op in (Prim.LOAD, Prim.SPREAD, Prim.REDUCE) or candidate in self.cached
            return candidate.form is operand.form and not has_place and candidate not in self.stores

        if value not in self._wholes:
            node = self._floats[value]
        elif operand.dtype.itemsize == INT32.itemsize:
            bits = self._word(self._wholes[value])
            return bits if is_free(bits) else self._word(self._wholes[value], operand.form)
        else:
            node = flow.node(digits.rounded(digits.wrapped(self._wholes[value], way[-1])).value)
        if node.op is Prim.CONVERT and node.args[0].dtype == operand.dtype and is_free(node.args[0]):
            return node.args[0]
        direct = functools.reduce(flow.convert, way, node)
        return (
            direct if is_free(direct) else functools.reduce(flow.convert, way, flow.copy(node, operand.form))
        )

    def _where(self, position: int, if_true: Value, if_false: Value) -> Node:
        op, _, _, compared, _ = self._work.body[position]
        if op in _COMPARISONS and position not in self._cached_values and compared[0] in self._floats:
            a, b = (self._floats[value] for value in compared)
            return formulas.choose(self.flow, a, _COMPARISONS[op], b, if_true, if_false)
        return formulas.choose(self.flow, 0, "<", self._floats[position], if_true, if_false)

    def _reduced(self, op: Op, node: Node) -> Node:
        flow = self.flow
        # Lines are folded in place, so that takes a tile of its own.
        tile = (
            flow.expand(node, Variation.FULL) if flow.geometry.along_rows else flow.copy(node, Variation.FULL)
        )
        total = flow.make(Prim.REDUCE, (tile,), flow.geometry.kept_form, op)
        is_folded = flow.geometry.within_row and flow.geometry.lines > 1
        return flow.make(Prim.FOLD, (total,), total.form, op) if is_folded else total

    def _way_to(self, dtype: DType) -> tuple[DType, ...]:
        """The dtypes through which a float32 becomes what an operand's buffer holds. A VF's store has all."""
        held = _HELD_AS.get(dtype, dtype)
        return (FLOAT16, held) if held in (INT8, UINT8) and not self.flow.in_registers else (held,)
