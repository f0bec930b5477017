"""From the body of a `MapReduce` to a flow. A boolean becomes the float 0 or 1."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.fused import formulas
from tilewright.ascend.kernels.fused.flow import PRIMITIVES, Flow, Node, Prim
from tilewright.ascend.kernels.fused.geometry import Form, Geometry
from tilewright.ascend.kernels.fused.slack import bounds_of, slack_of
from tilewright.ir.backend import Precision
from tilewright.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, UINT8, DType
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.mapreduce import Level, MapReduce
from tilewright.ir.ops import Op

ROW_LENGTH = "row_length"
_DTYPES = (FLOAT16, BFLOAT16, FLOAT32, BOOL)
_UNASKED_FOR = {
    FLOAT64: "NumPy also widens to float64 for its own scalars, such as np.sqrt(2) where math.sqrt(2) would "
    "do, and for np.where between two Python numbers.",
    INT64: "NumPy also gives int64 for a sum of bools: write mask.sum(dtype=np.float32).",
}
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
_COARSE_FORMULAS: dict[Op, Callable[..., Node]] = {
    Op.TANH: formulas.coarse_tanh,
    Op.ERF: formulas.coarse_erf,
    Op.POWER: partial(formulas.power, is_coarse=True),
    Op.EXP2: lambda x: formulas.times(x, math.log(2))(Prim.EXP),
    Op.LOG2: lambda x: x(Prim.LN) * (1 / math.log(2)),
    Op.LOG10: lambda x: x(Prim.LN) * (1 / math.log(10)),
}
_OPERATIONS = {
    *(Op.CONSTANT, Op.SCALAR, Op.LOAD, Op.CAST, Op.BROADCAST, Op.WHERE, Op.DIVIDE, Op.RSQRT),
    *_COMPARISONS,
    *PRIMITIVES,
    *_FORMULAS,
    *_REDUCTIONS,
}
"""All that has a lowering. Anything else is refused by name."""


def scalar_name(slot: int) -> str:
    return f"scalar{slot}"


def storage_dtype(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else dtype


def require_supported(work: MapReduce, chip: Chip) -> None:
    """A number that comes with the call may have any dtype, as long as it is only converted."""
    computed = {*work.stores, *(arg for x in work.body if x.op is not Op.CAST for arg in x.args)}
    for value, (op, dtype, *_) in enumerate(work.body):
        if op not in _OPERATIONS:
            raise UnsupportedError(f"fused kernels on {chip} cannot compute {op}. Use target='cpu'.")
        if dtype not in _DTYPES and (op is not Op.SCALAR or value in computed):
            raise UnsupportedError(
                f"{chip} computes fused kernels in float16, bfloat16, float32 and bool, and this one has "
                f"{dtype} values. Convert with .astype(np.float32), or use target='cpu'. "
                f"{_UNASKED_FOR.get(dtype, '')}".rstrip()
            )


class Lowering:
    """`values` has the node of each value of the body, and `stores` that of each output, ready for DMA."""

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
        self._divide = Prim.PRECISE_DIV if chip.has_vector_registers else Prim.DIV
        self._uses = Counter([*work.stores, *cached, *(arg for x in work.body for arg in x.args)])
        self._is_fast, self._bounds = precision == "fast", bounds_of(work)
        self._slack = slack_of(work, self._bounds, precision)
        self.shortcuts: dict[str, None] = {}
        """What the results' tolerance was spent on."""
        self.values: list[Node] = []
        for value in range(len(work.body)):
            self.values.append(self._lower(value))
        held = dict.fromkeys(self.flow.held(self.values[value]) for value in cached)
        # What is computed from scalars alone is cheap, and has the extent of a tile's rows.
        self.cached = [n for n in held if n.form and not (n.is_streamed and geometry.kept_form in n.form)]
        self.stores: list[Node] = []
        for slot, value in enumerate(work.stores):
            self.stores.append(self._stored(self.values[value], slot))
        self.flow.keep(self.stores)

    def _lower(self, value: int) -> Node:
        flow, (op, dtype, _, positions, slot) = self.flow, self._work.body[value]
        args = [self.values[position] for position in positions]
        match op:
            case Op.CONSTANT:
                return flow.node(float(dtype.type(self._work.constants[slot])))
            case Op.SCALAR:
                return self._rounded(flow.make(Prim.PARAMETER, (), Form.SCALAR, scalar_name(slot)), dtype)
            case Op.LOAD:
                return self._loaded(slot)
            case Op.CAST if dtype == BOOL:
                return formulas.choose(flow, args[0], "!=", 0, 1, 0)
            case Op.CAST:
                return self._rounded(args[0], dtype)
            case Op.BROADCAST:
                return flow.spread(args[0], is_shared=False)  # to merge these is the task of broadcast_cse
            case Op.WHERE:
                return self._where(positions[0], *args)
            case Op.DIVIDE:
                return self._quotient(value, *args)
            case Op.MULTIPLY if self._may_differ(value) and (product := self._cheaper_product(*positions)):
                return product
            case Op.ADD if logistic := self._logistic(value):
                return logistic
            case Op.TANH if (logarithm := self._work.body[positions[0]]).op is Op.LOG1P:
                if self._bounds[logarithm.args[0]].sign > 0:
                    return formulas.tanh_of_log1p(self.values[logarithm.args[0]])
            case Op.EXP if flow.in_registers and args[0].op is Prim.SUB and self._uses[positions[0]] == 1:
                return flow.apply(Prim.EXP_SUB, *args[0].args)
            case Op.RSQRT:
                return (
                    args[0](Prim.RSQRT) if flow.in_registers else flow.apply(Prim.DIV, 1, args[0](Prim.SQRT))
                )
            case Op.ADD if flow.in_registers and (fused := self._multiply_add(*positions)):
                return fused
        if op in _REDUCTIONS:
            return self._reduced(op, args[0])
        if op in _COMPARISONS:
            return formulas.choose(flow, args[0], _COMPARISONS[op], args[1], 1, 0)
        if op in _COARSE_FORMULAS and self._slack[value] >= formulas.COARSE_ERROR:
            self.shortcuts[f"{op} is coarse"] = None
            return _COARSE_FORMULAS[op](*args)
        return flow.apply(PRIMITIVES[op], *args) if op in PRIMITIVES else _FORMULAS[op](*args)

    def _rounded(self, node: Node, dtype: DType) -> Node:
        if dtype not in (FLOAT16, BFLOAT16):
            return node
        return self.flow.convert(self.flow.convert(node, dtype), FLOAT32)

    def _loaded(self, slot: int) -> Node:
        flow, operand = self.flow, self.flow.geometry.operands[slot]
        if not operand.form:  # the scalar unit reads it, and converts it too
            return flow.make(Prim.LOAD, (), Form.SCALAR, slot)
        node = flow.make(Prim.LOAD, (), operand.form, slot, storage_dtype(operand.dtype))
        return flow.convert(flow.convert(node, FLOAT16) if operand.dtype == BOOL else node, FLOAT32)

    def _stored(self, node: Node, slot: int) -> Node:
        """The node that writes an output's buffer. No other buffer may be its place."""
        flow, operand = self.flow, self.flow.geometry.operands[slot]

        def is_free(candidate: Node) -> bool:
            has_place = candidate.op in (Prim.LOAD, Prim.SPREAD, Prim.REDUCE) or candidate in self.cached
            return candidate.form is operand.form and not has_place and candidate not in self.stores

        def narrowed(wide: Node) -> Node:
            return flow.convert(
                flow.convert(wide, FLOAT16) if operand.dtype == BOOL else wide, storage_dtype(operand.dtype)
            )

        if node.op is Prim.CONVERT and node.args[0].dtype == operand.dtype and is_free(node.args[0]):
            return node.args[0]
        direct = narrowed(node)
        return direct if is_free(direct) else narrowed(flow.copy(node, operand.form))

    def _where(self, position: int, condition: Node, if_true: Node, if_false: Node) -> Node:
        op, _, _, compared, _ = self._work.body[position]
        if op in _COMPARISONS and position not in self._cached_values:
            a, b = (self.values[value] for value in compared)
            return formulas.choose(self.flow, a, _COMPARISONS[op], b, if_true, if_false)
        return formulas.choose(self.flow, 0, "<", condition, if_true, if_false)

    def _may_differ(self, value: int) -> bool:
        """What is computed once a row costs next to nothing, and stays correctly rounded."""
        return self._slack[value] > 0 and self._work.body[value].level is Level.ELEMENT

    def _quotient(self, value: int, dividend: Node, divisor: Node) -> Node:
        positions = self._work.body[value].args
        is_safe = self._bounds[positions[1]].has_reciprocal
        if not self._may_differ(value):
            if divisor.constant and is_safe and abs(math.frexp(divisor.constant)[0]) == 0.5:
                return dividend * (1 / divisor.constant)
            return self.flow.apply(self._divide, dividend, divisor)
        if divisor.constant and is_safe:
            self.shortcuts["a constant divisor is a factor"] = None
            return self._scaled(positions[0], 1 / divisor.constant)
        of_row = divisor.args[0] if divisor.op in (Prim.SPREAD, Prim.READ) else divisor
        if not of_row.is_streamed and divisor.constant is None and (is_safe or self._is_fast):
            self.shortcuts["a row is divided once"] = None
            return dividend * (self.flow.node(1) / of_row)
        if self._divide is not Prim.DIV:
            self.shortcuts["division is within an ulp"] = None
        return dividend / divisor

    def _numerator(self, position: int) -> float:
        """The c of a tile c / d that has one use, or 0."""
        node = self.values[position]
        is_own = node.op is Prim.DIV and node.form is Form.FULL and self._uses[position] == 1
        return (node.args[0].constant or 0) if is_own else 0

    def _scaled(self, position: int, number: float) -> Node:
        if self._numerator(position) * number == 1:
            return self.flow.node(1) / self.values[position].args[1]
        return formulas.times(self.values[position], number)

    def _cheaper_product(self, *factors: int) -> Node | None:
        """Constants are gathered, and a value that meets a reciprocal is divided in its place."""
        for position, other in (factors, factors[::-1]):
            rest, factor = formulas.constant_factor(self.values[other])
            if rest.constant is not None:
                return self._scaled(position, rest.constant)
            if rest.form is Form.FULL and self._numerator(position) * factor == 1:
                return rest / self.values[position].args[1]
        return None

    def _logistic(self, value: int) -> Node | None:
        """1 + tanh and 1 + erf, as in the two GELUs, are each twice a logistic function."""
        terms = self._work.body[value].args
        for position, one in (terms, terms[::-1]):
            x = self._work.body[position]
            if x.op in (Op.TANH, Op.ERF) and self.values[one].constant == 1 and self._uses[position] == 1:
                argument = self.values[x.args[0]]
                if x.op is Op.TANH:
                    return formulas.one_plus_tanh(argument)
                if is_coarse := self._slack[value] >= formulas.COARSE_ERF_LOGIT_ERROR:
                    self.shortcuts["erf is coarse"] = None
                return formulas.one_plus_erf(argument, is_coarse=is_coarse)
        return None

    def _multiply_add(self, *terms: int) -> Node | None:
        """Only a product with no other use is left unrounded, so that all uses see one number."""
        for product, addend in (terms, terms[::-1]):
            node = self.values[product]
            is_product = self._work.body[product].op in (Op.MULTIPLY, Op.DIVIDE) and node.op is Prim.MUL
            if is_product and self._uses[product] == 1:
                return self.flow.apply(Prim.MUL_ADD, *node.args, self.values[addend])
        return None

    def _reduced(self, op: Op, node: Node) -> Node:
        flow = self.flow
        # Lines are folded in place, so that takes a tile of its own.
        tile = flow.expand(node, Form.FULL) if flow.geometry.along_rows else flow.copy(node, Form.FULL)
        total = flow.make(Prim.REDUCE, (tile,), flow.geometry.kept_form, Op.SUM if op is Op.MEAN else op)
        if flow.geometry.within_row and flow.geometry.lines > 1:
            total = flow.make(Prim.FOLD, (total,), total.form, total.detail)
        if op is not Op.MEAN:
            return total
        return total(self._divide, flow.make(Prim.PARAMETER, (), Form.SCALAR, ROW_LENGTH))
