"""The cheaper ways to compute a float, each taken where the value's slack allows it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.fused import formulas
from tilewright.ascend.kernels.fused.flow import Flow, Node, Prim
from tilewright.ascend.kernels.fused.geometry import Variation
from tilewright.ascend.kernels.fused.slack import bounds_of, slack_of
from tilewright.ir.backend import Precision
from tilewright.ir.mapreduce import Level, ancestry
from tilewright.ir.ops import Op

_COARSE_FORMULAS: dict[Op, Callable[..., Node]] = {
    Op.TANH: formulas.coarse_tanh,
    Op.ERF: formulas.coarse_erf,
    Op.POWER: partial(formulas.power, is_coarse=True),
    Op.EXP2: lambda x: formulas.times(x, math.log(2))(Prim.EXP),
    Op.LOG2: lambda x: x(Prim.LN) * (1 / math.log(2)),
    Op.LOG10: lambda x: x(Prim.LN) * (1 / math.log(10)),
}
_TRANSCENDENTAL = (Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.TANH, Op.ERF, Op.SIN, Op.COS)


class Shortcuts:
    """`values` has the nodes of the floats lowered so far, and `uses` how often each value is needed."""

    def __init__(
        self,
        flow: Flow,
        values: Mapping[int, Node],
        uses: Counter[int],
        chip: Chip,
        precision: Precision | None,
    ) -> None:
        work = flow.geometry.work
        self._flow, self._body, self._values, self._uses = flow, work.body, values, uses
        self._precision, self._bounds = precision, bounds_of(work)
        self._slack = slack_of(work, self._bounds, precision)
        self.divide = Prim.PRECISE_DIV if chip.has_vector_registers else Prim.DIV
        """The most precise division that the chip has."""
        self.taken: dict[str, None] = {}
        """What the results' tolerance was spent on."""

    def of(self, value: int) -> Node | None:
        """The value, if there is a better way to it than its operation's own."""
        flow, (op, _, _, positions, _) = self._flow, self._body[value]
        args = [self._values[position] for position in positions]
        match op:
            case Op.DIVIDE:
                return self._quotient(value, *args)
            case Op.MULTIPLY if self._may_differ(value):
                return self._product(*positions)
            case Op.ADD:
                return self._logistic(value) or self._multiply_add(*positions)
            case Op.TANH if (logarithm := self._body[positions[0]]).op is Op.LOG1P:
                if self._bounds[logarithm.args[0]].sign > 0:
                    return formulas.tanh_of_log1p(self._values[logarithm.args[0]])
            case Op.EXP if flow.in_registers and args[0].op is Prim.SUB and self._uses[positions[0]] == 1:
                return flow.apply(Prim.EXP_SUB, *args[0].args)
        if op in _COARSE_FORMULAS and self._slack[value] >= formulas.COARSE_ERROR:
            return self._noted(f"{op} is coarse", _COARSE_FORMULAS[op](*args))
        return None

    def _noted(self, shortcut: str, node: Node) -> Node:
        self.taken[shortcut] = None
        return node

    def _may_differ(self, value: int) -> bool:
        """What is computed once a row costs next to nothing, and stays correctly rounded."""
        return self._slack[value] > 0 and self._body[value].level is Level.ELEMENT

    def _quotient(self, value: int, dividend: Node, divisor: Node) -> Node:
        x, one, number = self._body[value], self._flow.node(1), divisor.constant
        is_safe, may_differ = self._bounds[x.args[1]].has_reciprocal, self._may_differ(value)
        if number and is_safe and may_differ:
            return self._noted("a constant divisor is a factor", self._scaled(x.args[0], 1 / number))
        if number and is_safe and abs(math.frexp(number)[0]) == 0.5:
            return dividend * (1 / number)
        if x.level is not Level.ELEMENT or self._precision == "exact":
            return dividend(self.divide, divisor)
        of_row = divisor.args[0] if divisor.op in (Prim.SPREAD, Prim.READ) else divisor
        is_shared = number is None and not of_row.is_streamed
        if is_shared and may_differ and (is_safe or self._precision == "fast"):
            return self._noted("a row is divided once", dividend * (one / of_row))
        if is_shared and is_safe and self._flow.in_registers:
            return formulas.corrected_quotient(dividend, of_row, one(self.divide, of_row))
        # Nobody can count on the last place of what a transcendental has gone into.
        sources = ancestry(self._body, x.args[1:], lambda _: False)
        may_differ |= not is_shared and any(self._body[each].op in _TRANSCENDENTAL for each in sources)
        if may_differ and self.divide is not Prim.DIV:
            return self._noted("division is within an ulp", dividend / divisor)
        return dividend(self.divide, divisor)

    def _numerator(self, position: int) -> float:
        """The c of a tile c / d that has one use, or 0."""
        node = self._values[position]
        is_own = node.op is Prim.DIV and node.form is Variation.FULL and self._uses[position] == 1
        return (node.args[0].constant or 0) if is_own else 0

    def _scaled(self, position: int, number: float) -> Node:
        if self._numerator(position) * number == 1:
            return self._flow.node(1) / self._values[position].args[1]
        return formulas.times(self._values[position], number)

    def _product(self, *factors: int) -> Node | None:
        """Constants are gathered, and a value that meets a reciprocal is divided in its place."""
        for position, other in (factors, factors[::-1]):
            rest, factor = formulas.constant_factor(self._values[other])
            if rest.constant is not None:
                return self._scaled(position, rest.constant)
            if rest.form is Variation.FULL and self._numerator(position) * factor == 1:
                return rest / self._values[position].args[1]
        return None

    def _logistic(self, value: int) -> Node | None:
        """1 + tanh and 1 + erf, as in the two GELUs, are each twice a logistic function."""
        terms = self._body[value].args
        for position, one in (terms, terms[::-1]):
            x = self._body[position]
            if x.op in (Op.TANH, Op.ERF) and self._values[one].constant == 1 and self._uses[position] == 1:
                argument = self._values[x.args[0]]
                if x.op is Op.TANH:
                    return formulas.one_plus_tanh(argument)
                if self._slack[value] >= formulas.COARSE_ERF_LOGIT_ERROR:
                    return self._noted("erf is coarse", formulas.one_plus_erf(argument, is_coarse=True))
                return formulas.one_plus_erf(argument, is_coarse=False)
        return None

    def _multiply_add(self, *terms: int) -> Node | None:
        """Only a product with no other use is left unrounded, so that all uses see one number."""
        for product, addend in (terms, terms[::-1]) if self._flow.in_registers else ():
            node = self._values[product]
            is_product = self._body[product].op in (Op.MULTIPLY, Op.DIVIDE) and node.op is Prim.MUL
            if is_product and self._uses[product] == 1:
                return self._flow.apply(Prim.MUL_ADD, *node.args, self._values[addend])
        return None
