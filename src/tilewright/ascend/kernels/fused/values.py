"""Computing nodes on the current tile: which call or VF makes each, and in which buffer it waits."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.ascend.ir.expr import Expr, Scalar, align_up, labelled
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.fused import registers
from tilewright.ascend.kernels.fused.calls import BLOCK_LANES, Calls, filled_arguments
from tilewright.ascend.kernels.fused.flow import Flow, Node, Prim
from tilewright.ascend.kernels.fused.geometry import Form
from tilewright.ascend.kernels.fused.tiles import UNROLL, Places, Style, Tile
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ir.dtypes import FLOAT32, DType

_NAMES = {Form.LINES: "per_line", Form.LANES: "per_lane", Form.FULL: "tile"}
_CHEAP = (Prim.CONVERT, Prim.COPY, Prim.ADD, Prim.SUB, Prim.MUL, Prim.MUL_ADD, Prim.MIN, Prim.MAX, Prim.ABS)
_MAX_RECOMPUTED = 3
"""A later VF repeats up to so many cheap operations sooner than have their result stored and loaded."""


@dataclass(frozen=True, eq=False)
class _Spare:
    """A buffer for temporaries."""

    kind: Hashable
    tensor: Tensor
    only_for: Collection[Node] | None = None
    is_lent: bool = False
    """Whether it is an operand's, and only to be had within the current scope."""


class Values:
    """`largest` is the tile that buffers are sized for, and `load` brings operands' tiles from GM."""

    def __init__(
        self, k: Builder, flow: Flow, style: Style, largest: Tile, load: Callable[[Collection[Node]], Places]
    ) -> None:
        self._k, self._flow, self._style, self._largest, self._load = k, flow, style, largest, load
        self.tile = largest
        self.places: dict[Node, Tensor | Expr] = {}
        self.homes: dict[Node, Tensor] = {}
        """Where the nodes go that do not take a temporary."""
        self.functions: list[Sequence[Node]] = []
        """The nodes of each VF so far."""
        self.repeats_broadcast = False
        """Whether a later VF makes something like x - mean anew."""
        self._pinned: set[Node] = set()
        self._borrowed: dict[Hashable, _Spare] = {}
        self._free: list[_Spare] = []

    def elems(self, node: Node) -> Expr:
        """The room that a node needs. A VF reads whole registers, and so past the end."""
        if node.op is Prim.SPREAD:
            return align_up(self._largest.lines, BLOCK_LANES) * BLOCK_LANES
        registers = UNROLL if self._style.is_chunked else 1
        overrun = registers * LANES if self._flow.in_registers and Form.LANES in node.form else 0
        elems = align_up(self._largest.elems(node.form), LANES) + overrun
        return labelled(f"{_NAMES[node.form]}_room", elems)

    def buffer(self, name: str, node: Node, *, slots: int = 1, parts: Scalar = 1) -> Tensor:
        is_tile = node.form is Form.FULL and node.op is not Prim.SPREAD
        return self._declare(name, node.dtype, self.elems(node) * parts, slots, is_tile=is_tile)

    def _declare(self, name: str, dtype: DType, count: Expr, slots: int, *, is_tile: bool) -> Tensor:
        """Where two operands can collide in UB's banks, tiles start half a period from what meets them."""
        period = self._k.chip.timing.bank_period_bytes // dtype.itemsize
        if not period:
            return self._k.buffer(name, dtype, count, slots=slots)
        shift = 0 if is_tile else period // 2
        return self._k.buffer(name, dtype, align_up(count + shift, period), slots=slots)[shift]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Around a loop's or a guard's body: what is known stays, and what it computes is forgotten."""
        outer, self._pinned, lent = self._pinned, set(self.places), list(self._free)
        yield
        self._forget(set(self.places))
        self._pinned = outer
        self._free = [spare for spare in self._free if not spare.is_lent or spare in lent]

    def load_all(self, roots: Collection[Node], besides: Collection[Node] = ()) -> None:
        """Start the loads that the roots need, apart from those behind `besides`."""
        given = {*self.places, *besides}
        reached = self._flow.ancestry(roots, given.__contains__)
        self.places.update(
            self._load([node for node in reached if node.op is Prim.LOAD and node not in given])
        )

    def compute(self, roots: Collection[Node], later: Collection[Node] = ()) -> None:
        """Place the roots, and keep what the nodes that are computed `later` should not make again."""
        flow = self._flow
        self.load_all(roots)
        nodes = [n for n in flow.ancestry(roots, self.places.__contains__) if n.form and n not in self.places]
        nodes.sort(key=registers.span)
        keepable = {*self.places, *roots, *filter(self._is_worth_keeping, nodes if later else ())}
        again = set(flow.ancestry(later, keepable.__contains__))
        kept = {*roots, *keepable & again}
        self.repeats_broadcast |= any(map(_takes_broadcast, again.intersection(nodes) - kept))
        while nodes:
            group, outputs = self._next_group(nodes, kept)
            nodes = nodes[len(group) :]
            dead = set(self.places) - kept - {source for node in nodes for source in flow.sources(node)}
            if flow.in_registers and registers.fits_registers(group[0]):
                tensors = {node: self._allocate(node) for node in outputs}
                registers.emit_function(group, tensors, self.places, self.tile, self._style)
                self.functions.append(group)
                self.places.update(tensors)
            else:
                self.places[group[0]] = self._call(group[0], dead)
            self._forget(dead)

    def _is_worth_keeping(self, node: Node) -> bool:
        if not self._flow.in_registers or node.form is not Form.FULL:
            return True
        chain = self._flow.ancestry([node], lambda n: n in self.places or n.form is not Form.FULL)
        repeated = [n for n in chain if n not in self.places and n.form is Form.FULL]
        is_cheap = len(repeated) <= _MAX_RECOMPUTED and all(n.op in _CHEAP for n in repeated)
        return not is_cheap or (self._style.broadcasts_once and any(map(_takes_broadcast, repeated)))

    def _next_group(self, nodes: list[Node], kept: Collection[Node]) -> tuple[list[Node], list[Node]]:
        """The most nodes that one call or VF can take, and those of them that must reach UB."""
        length = 1
        if self._flow.in_registers and registers.fits_registers(nodes[0]):
            for node in nodes[1 : registers.MAX_OPERATIONS]:
                if not registers.fits_registers(node) or registers.span(node) is not registers.span(nodes[0]):
                    break
                length += 1
        while True:
            group, needed = nodes[:length], {s for node in nodes[length:] for s in self._flow.sources(node)}
            outputs = [node for node in group if node in kept or node in needed]
            if length == 1 or registers.is_within_limits(group, outputs):
                return group, outputs
            length -= 1

    def _call(self, node: Node, dead: Collection[Node]) -> Tensor:
        calls, style = Calls(self._k, self.tile, self._style, dict(self.places)), self._style
        scratch: list[Tensor] = []
        if node.op is Prim.FOLD:
            scratch.append(self._borrow(0, node))
            calls.fold(dst := self._allocate(node), node, scratch[0])
        elif node.op is not Prim.REDUCE:
            for scalar in filled_arguments(node):
                scratch.append(self._borrow(len(scratch), node))
                calls.fill(scratch[-1], scalar, node.form)
            # A result may overwrite an argument of its own kind that is not needed again.
            self._forget([arg for arg in node.args if arg in dead and _kind(arg) == _kind(node)])
            calls.elementwise(dst := self._allocate(node), node, scratch)
        elif not self._flow.geometry.along_rows:
            calls.reduce_lines(dst := self._allocate(node), node)
        else:
            if style.is_long or style.last_registers > 1:
                scratch.append(self._borrow(0, None))
            calls.reduce_lanes(dst := self._allocate(node), node, next(iter(scratch), None))
        for number in range(len(scratch)):
            self._give_back(number)
        return dst

    def house(self, node: Node, home: Tensor) -> None:
        """Give a node a place of its own. Until it is computed, plain calls may use that as a temporary."""
        self.homes[node] = home
        if not self._flow.in_registers and node.form is Form.FULL:
            before = set(self._flow.ancestry([node]))
            outlive = {arg for user in self._flow.nodes if user not in before for arg in user.args}
            self._free.append(_Spare(_kind(node), home, before - outlive - {node}, is_lent=True))

    def _allocate(self, node: Node) -> Tensor:
        return self.homes[node] if node in self.homes else self._borrow(node, node)

    def _borrow(self, holder: Hashable, like: Node | None) -> Tensor:
        """A temporary that could hold the node `like` or, without one, 64 partial results for each line."""
        kind = like and _kind(like)
        fits = [s for s in self._free if s.kind == kind and (s.only_for is None or like in s.only_for)]
        if fits:
            self._free.remove(spare := fits[-1])
        elif like is None:
            spare = _Spare(
                kind, self._declare("partial", FLOAT32, self._largest.lines * LANES, 1, is_tile=False)
            )
        else:
            spare = _Spare(kind, self.buffer("blocks" if like.op is Prim.SPREAD else _NAMES[like.form], like))
        self._borrowed[holder] = spare
        return spare.tensor

    def _give_back(self, holder: Hashable) -> None:
        self._free.append(self._borrowed.pop(holder))

    def _forget(self, nodes: Collection[Node]) -> None:
        """Free their buffers, unless an outer scope holds them."""
        for node in sorted(self.places.keys() & set(nodes) - self._pinned, key=lambda node: node.number):
            place = self.places.pop(node)
            if node in self._borrowed:
                self._give_back(node)
            elif node.op is Prim.LOAD and node.form is Form.FULL and not self._flow.in_registers:
                # Last in line, since the next load into it has to wait.
                assert isinstance(place, Tensor)
                self._free.insert(0, _Spare(_kind(node), place, is_lent=True))


def _takes_broadcast(node: Node) -> bool:
    return any(arg.op is Prim.SPREAD for arg in node.args)


def _kind(node: Node) -> Hashable:
    return node.form, node.dtype, node.op is Prim.SPREAD
