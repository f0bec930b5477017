"""Groups of nodes as VFs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from tilewright.ascend.ir.expr import Scalar, ceil_div, constant, labelled, maximum
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.fused.flow import PRIMITIVES, Node, Prim
from tilewright.ascend.kernels.fused.geometry import Variation
from tilewright.ascend.kernels.fused.tiles import (
    UNROLL,
    Places,
    Style,
    Tile,
    immediate,
    is_bit_pattern,
    tensor,
)
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ascend.language.isa.vector import PRECISE_DIV_CHAIN, PRECISE_DIV_INSTRUCTIONS
from tilewright.ascend.language.isa.vf.builder import VectorFunction, vector_function
from tilewright.ascend.language.isa.vf.statements import Mask, Register
from tilewright.ir.dtypes import FLOAT32

MAX_OPERATIONS = 30
MAX_TENSORS = 8
"""The limits of CANN's own partitioner."""
_MAX_CONSTANTS = 12
_MAX_SHARED_REGISTERS = 8
_MAX_WAITING = 256
"""Operations times their longest chain, in a loop over a whole tile. Past it, the instructions that wait for
their operands hold up the next trips, and two loops are faster than one."""

_METHODS: dict[Prim, Callable[..., Register]] = {
    Prim.SUB: VectorFunction.sub,
    Prim.DIV: VectorFunction.div,
    Prim.PRECISE_DIV: lambda v, a, b: v.div(a, b, precise=True),
    Prim.MUL_ADD: VectorFunction.mul_add,
    Prim.ABS: VectorFunction.abs,
    Prim.SQRT: VectorFunction.sqrt,
    Prim.RSQRT: VectorFunction.rsqrt,
    Prim.EXP: VectorFunction.exp,
    Prim.EXP_SUB: VectorFunction.exp_sub,
    Prim.LN: VectorFunction.ln,
    Prim.FLOOR: VectorFunction.floor,
    Prim.RINT: VectorFunction.rint,
    Prim.FROM_INT: VectorFunction.from_int32,
    Prim.TO_INT: VectorFunction.to_int32,
    Prim.AND: VectorFunction.and_,
    Prim.OR: VectorFunction.or_,
    Prim.COPY: lambda v, a: a,
    Prim.ADD: VectorFunction.add,
    Prim.MUL: VectorFunction.mul,
    Prim.MIN: VectorFunction.min,
    Prim.MAX: VectorFunction.max,
}
_TAKE_A_SCALAR = (Prim.ADD, Prim.MUL, Prim.MIN, Prim.MAX, Prim.SUB)


def span(node: Node) -> Variation:
    """The form of the loop that computes a node."""
    return node.args[0].form if node.op in (Prim.REDUCE, Prim.READ) else node.form


def fits_registers(node: Node) -> bool:
    """Lines are folded by plain calls."""
    return node.flow.geometry.along_rows if node.op is Prim.REDUCE else bool(node.form)


def is_within_limits(group: Sequence[Node], outputs: Collection[Node]) -> bool:
    inputs = {source for node in group for source in node.flow.sources(node) if source.form}.difference(group)
    chains: dict[Node, int] = {}
    for node in group:
        chains[node] = max(chains.get(arg, 0) for arg in node.args) + (
            PRECISE_DIV_CHAIN if node.op is Prim.PRECISE_DIV else 1
        )
    instructions = sum(PRECISE_DIV_INSTRUCTIONS if node.op is Prim.PRECISE_DIV else 1 for node in group)
    return (
        len(group) <= MAX_OPERATIONS
        and (span(group[0]) is not Variation.FULL or instructions * max(chains.values()) <= _MAX_WAITING)
        and len(inputs) + len(outputs) <= MAX_TENSORS
        and len(_repeated_scalars(group)) <= _MAX_CONSTANTS
    )


def _repeated_scalars(group: Sequence[Node]) -> list[Node]:
    """The scalars that need a register."""
    args = (arg for node in group for arg in node.args[: 1 if node.op in _TAKE_A_SCALAR else None])
    return list(dict.fromkeys(arg for arg in args if not arg.form))


def emit_function(
    group: Sequence[Node], outputs: Mapping[Node, Tensor], places: Places, tile: Tile, style: Style
) -> None:
    form, reductions = span(group[0]), [node for node in group if node.op is Prim.REDUCE]
    name = "reduce" if reductions else "chain" if not group[0].is_streamed else "map"
    with vector_function(f"{name}_vf") as v:
        body = _Body(v, group, outputs, places, tile)
        args = [arg for node in group for arg in node.args if arg.form]
        if reductions or any(arg.form is not form or arg.op is Prim.SPREAD for arg in args):
            body.by_lines(tile, style, reductions)
        else:
            # Buffers have room for a whole last register, so lines and their ends can be ignored.
            with v.loop("i", labelled("registers", ceil_div(tile.elems(form), LANES))) as i:
                body.evaluate(0, i * LANES, None)


class _Body:
    def __init__(
        self,
        v: VectorFunction,
        group: Sequence[Node],
        outputs: Mapping[Node, Tensor],
        places: Places,
        tile: Tile,
    ) -> None:
        self._v, self._places = v, places
        self._group = [node for node in group if node.op is not Prim.REDUCE]
        self._args = [arg for node in group for arg in node.args]
        self._outputs = outputs
        self._lines = v.mask(tile.lines) if any(node.op is Prim.FOLD for node in group) else None
        self._shared: dict[float | None, dict[Node, Register]] = {}
        """By constant lane, the registers of what all lines share."""
        self._invariant = {
            node: v.duplicate_bits(node.detail)
            if is_bit_pattern(node)
            else v.duplicate(immediate(node, places))
            for node in _repeated_scalars(group)
        }

    def by_lines(self, tile: Tile, style: Style, reductions: Sequence[Node]) -> None:
        """Each line is whole groups of registers in a loop, and then a last group with masks."""
        v = self._v
        unroll = 1 if style.is_long and not reductions else UNROLL
        last_registers = min(unroll, style.last_registers)
        trips = labelled("trips", (tile.lanes - 1) // (unroll * LANES) if style.is_long else 0)
        last = labelled("tail_start", trips * (unroll * LANES))
        stores = any(node.op is not Prim.REDUCE for node in self._outputs)

        def masks(register: int) -> tuple[Mask | None, Mask | None]:
            """For a store, which writes the padding too, and for a reduction, which leaves it out."""
            start = last + register * LANES
            stored = labelled(f"stored_lanes{register}", maximum(tile.width - start, 0))
            reduced = labelled(f"reduced_lanes{register}", maximum(tile.lanes - start, 0))
            return v.mask(stored) if stores else None, v.mask(reduced) if reductions else None

        # Lines of one length are short only in their very last register.
        fixed = None if style.is_chunked and last_registers > 1 else masks(last_registers - 1)
        shared = dict.fromkeys(arg for arg in self._args if arg.form is Variation.LANES)
        if not style.is_long and len(shared) * last_registers <= _MAX_SHARED_REGISTERS:
            for lane in range(0, last_registers * LANES, LANES):
                self._shared[lane] = {node: v.load(tensor(node, self._places)[lane]) for node in shared}
        with v.loop("line", tile.lines) as line:
            for node in dict.fromkeys(arg for arg in self._args if arg.op is Prim.SPREAD):
                self._invariant[node] = v.load_broadcast(tensor(node.args[0], self._places)[line])
            start = line * tile.width
            if reductions and not style.is_long and last_registers == 1:
                assert fixed is not None
                values = self.evaluate(start, 0, fixed[0], reductions)
                results = [v.reduce(n.detail, x, fixed[1]) for n, x in zip(reductions, values, strict=True)]
            else:
                totals = [v.accumulator(node.detail) for node in reductions]
                if style.is_long:
                    with v.loop("i", trips) as i:
                        self._whole(start, i * (unroll * LANES), unroll, reductions, totals)
                whole = 0 if fixed is None else last_registers - 1
                self._whole(start, last, whole, reductions, totals)
                for register in range(whole, last_registers):
                    store_mask, lane_mask = fixed or masks(register)
                    values = self.evaluate(start, last + register * LANES, store_mask, reductions)
                    for total, value in zip(totals, values, strict=True):
                        v.accumulate(total, value, lane_mask)
                results = [v.reduce(n.detail, total) for n, total in zip(reductions, totals, strict=True)]
            for node, result in zip(reductions, results, strict=True):
                v.store_first(self._outputs[node][line], result)

    def _whole(
        self, start: Scalar, lane: Scalar, count: int, reductions: Sequence[Node], totals: Sequence[Register]
    ) -> None:
        """Whole registers. They are combined in pairs first, so that each total is updated once."""

        def combined(first: int, count: int) -> list[Register]:
            if count == 1:
                return self.evaluate(start, lane + first * LANES, None, reductions)
            halves = combined(first, count // 2), combined(first + count // 2, count - count // 2)
            return [
                _METHODS[PRIMITIVES[n.detail.combiner]](self._v, a, b)
                for n, a, b in zip(reductions, *halves, strict=True)
            ]

        if count:
            for total, value in zip(totals, combined(0, count), strict=True):
                self._v.accumulate(total, value)

    def evaluate(
        self, start: Scalar, lane: Scalar, mask: Mask | None, reductions: Sequence[Node] = ()
    ) -> list[Register]:
        """Compute and store one register of each node, and return what the reductions take."""
        v, known = self._v, self._invariant | self._shared.get(constant(lane), {})

        def at(place: Tensor, form: Variation) -> Tensor:
            return place[start + lane if form is Variation.FULL else lane]

        def register(node: Node) -> Register:
            if node not in known:
                known[node] = v.load(at(tensor(node, self._places), node.form))
            return known[node]

        for node in self._group:
            first, *others = node.args
            if node.op is Prim.CONVERT:
                # Loads widen and stores narrow, so only a value that does neither is left to round.
                rounds = node.dtype == FLOAT32 and first in self._group
                known[node] = v.round_to(register(first), first.dtype) if rounds else register(first)
            elif node.op is Prim.FOLD:
                known[node] = v.duplicate(v.reduce(node.detail, register(first), self._lines))
            elif node.op is Prim.CHOOSE:
                a, b, if_true, if_false = map(register, node.args)
                known[node] = v.select(v.compare(a, node.detail, b), if_true, if_false)
            elif node.op in _TAKE_A_SCALAR and not others[0].form:
                scalar = immediate(others[0], self._places)
                method = _METHODS[Prim.ADD if node.op is Prim.SUB else node.op]
                known[node] = method(v, register(first), -scalar if node.op is Prim.SUB else scalar)
            else:
                known[node] = _METHODS[node.op](v, *map(register, node.args))
            if node in self._outputs:
                v.store(at(self._outputs[node], node.form), known[node], mask)
        return [register(node.args[0]) for node in reductions]
