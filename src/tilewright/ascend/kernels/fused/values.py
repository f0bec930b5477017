"""Computing nodes on the current tile: which call or VF makes each, and in which buffer it waits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager

from tilewright.ascend.ir.expr import Expr, Scalar, align_up, labelled, select, to_float
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.fused import registers
from tilewright.ascend.kernels.fused.calls import BLOCK_LANES, Calls, filled_arguments
from tilewright.ascend.kernels.fused.digits import BASE
from tilewright.ascend.kernels.fused.flow import Flow, Node, Prim
from tilewright.ascend.kernels.fused.geometry import Variation
from tilewright.ascend.kernels.fused.temporaries import Temporaries, TemporaryKind
from tilewright.ascend.kernels.fused.tiles import UNROLL, Places, Style, Tile
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ascend.language.isa.scalar import get_value
from tilewright.ir.dtypes import FLOAT32

_NAMES = {
    Variation.SCALAR: "scalar",
    Variation.LINES: "per_line",
    Variation.LANES: "per_lane",
    Variation.FULL: "tile",
}
_PARTIAL = TemporaryKind("partial", FLOAT32)
"""64 results for each line, on their way to one."""
_CHEAP = (Prim.CONVERT, Prim.COPY, Prim.ADD, Prim.SUB, Prim.MUL, Prim.MUL_ADD, Prim.MIN, Prim.MAX, Prim.ABS)
_MAX_RECOMPUTED = 3
"""A later VF repeats up to so many cheap operations sooner than have their result stored and loaded."""


class Values:
    """`largest` is the tile that buffers are sized for, and `load` brings operands' tiles from GM.

    Several flows, in any styles, may have `shared` temporaries if they have one `largest` tile.
    """

    def __init__(
        self,
        k: Builder,
        flow: Flow,
        style: Style,
        largest: Tile,
        load: Callable[[Collection[Node]], Places],
        shared: Temporaries | None = None,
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
        self._temporaries = shared or Temporaries(k)
        self._overrun_registers = UNROLL if style.is_chunked or shared else 1
        self._users: defaultdict[Node, list[Node]] = defaultdict(list)
        for user in flow.nodes:
            for arg in set(user.args):
                self._users[arg].append(user)

    def elems(self, node: Node) -> Expr:
        """The room that a node needs. A VF reads whole registers, and so past the end."""
        if node.op is Prim.SPREAD:
            return align_up(self._largest.lines, BLOCK_LANES) * BLOCK_LANES
        overrun = (
            self._overrun_registers * LANES if self._flow.in_registers and Variation.LANES in node.form else 0
        )
        elems = align_up(self._largest.elems(node.form), LANES) + overrun
        return labelled(f"{_NAMES[node.form]}_room", elems)

    def buffer(self, name: str, node: Node, *, slots: int = 1, parts: Scalar = 1) -> Tensor:
        count = self.elems(node) * parts
        return self._temporaries.declare(name, node.dtype, count, slots=slots, is_odd=not _is_tile(node))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Around a loop's or a guard's body: what is known stays, and what it computes is forgotten."""
        outer, self._pinned = self._pinned, set(self.places)
        with self._temporaries.scope():
            yield
            self._forget(set(self.places))
        self._pinned = outer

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
        nodes = [n for n in flow.ancestry(roots, self.places.__contains__) if n.args and n not in self.places]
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
            elif not group[0].form:
                self.places[group[0]] = self._scalar(group[0])
            else:
                self.places[group[0]] = self._call(group[0], dead)
            self._forget(dead)

    def _is_worth_keeping(self, node: Node) -> bool:
        if not self._flow.in_registers or node.form is not Variation.FULL:
            return True
        chain = self._flow.ancestry([node], lambda n: n in self.places or n.form is not Variation.FULL)
        repeated = [n for n in chain if n not in self.places and n.form is Variation.FULL]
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

    def _scalar(self, node: Node) -> Expr:
        source = self.places[node.args[0]]
        if isinstance(source, Tensor):
            return get_value(source, "of_row")
        # The scalar unit divides nothing negative, but the digits of -1 - x are the complements of x's.
        (place, count), is_negative = node.detail, source < 0
        digit = select(is_negative, -1 - source, source) // BASE**place
        if place < count - 1:
            digit = select(is_negative, BASE - 1 - digit % BASE, digit % BASE)
        else:
            digit = select(is_negative, -1 - digit, digit)
        return self._k.let("digit", to_float(digit))

    def _call(self, node: Node, dead: Collection[Node]) -> Tensor:
        calls, style = Calls(self._k, self.tile, self._style, dict(self.places)), self._style
        scratch: list[Tensor] = []
        if node.op is Prim.FOLD:
            scratch.append(self._borrow(0, node, is_odd=True))
            calls.fold(dst := self._allocate(node), node, scratch[0])
        elif node.op is not Prim.REDUCE:
            is_odd = self._suits_odd(node)
            for scalar in filled_arguments(node):
                scratch.append(self._borrow(len(scratch), node, is_odd=not _is_tile(node)))
                calls.fill(scratch[-1], scalar, node.form)
            # A result may overwrite an argument of its own kind that is not needed again.
            self._forget([arg for arg in node.args if arg in dead and _kind(arg) == _kind(node)])
            calls.elementwise(dst := self._allocate(node, is_odd=is_odd), node, scratch)
        elif not self._flow.geometry.along_rows:
            calls.reduce_lines(dst := self._allocate(node), node)
        else:
            if style.is_long or style.last_registers > 1:
                scratch.append(
                    self._temporaries.borrow(0, _PARTIAL, self._largest.lines * LANES, None, is_odd=True)
                )
            calls.reduce_lanes(dst := self._allocate(node), node, next(iter(scratch), None))
        for number in range(len(scratch)):
            self._temporaries.give_back(number)
        return dst

    def _suits_odd(self, node: Node) -> bool:
        """The parity opposite to the first tile that a tile, or what is made of it in place, will meet."""
        if not _is_tile(node):
            return True
        end = node
        while len(self._users[end]) == 1 and (end := self._users[end][0]).form is Variation.FULL:
            for partner in filter(_is_tile, end.args):
                if partner in self.places and end.op is not Prim.DIV:  # which is slower than any conflict
                    return not self._temporaries.is_odd(partner)
        return any(map(self._temporaries.is_odd, filter(_is_tile, node.args[:1])))

    def house(self, node: Node, home: Tensor) -> None:
        """Give a node a place of its own. Until it is computed, plain calls may use that as a temporary."""
        self.homes[node] = home
        if not self._flow.in_registers and node.form is Variation.FULL:
            before = set(self._flow.ancestry([node]))
            inside = {each for each in before - {node} if before.issuperset(self._users[each])}
            self._temporaries.lend(_kind(node), home, inside)

    def _allocate(self, node: Node, *, is_odd: bool = True) -> Tensor:
        return self.homes[node] if node in self.homes else self._borrow(node, node, is_odd=is_odd)

    def _borrow(self, holder: Hashable, like: Node, *, is_odd: bool) -> Tensor:
        return self._temporaries.borrow(holder, _kind(like), self.elems(like), like, is_odd=is_odd)

    def _forget(self, nodes: Collection[Node]) -> None:
        """Free their buffers, unless an outer scope holds them."""
        for node in sorted(self.places.keys() & set(nodes) - self._pinned, key=lambda node: node.number):
            place = self.places.pop(node)
            is_operand = not self._temporaries.give_back(node) and node.op is Prim.LOAD
            if is_operand and node.form is Variation.FULL and not self._flow.in_registers:
                assert isinstance(place, Tensor)
                self._temporaries.lend(_kind(node), place)


def _takes_broadcast(node: Node) -> bool:
    return any(arg.op is Prim.SPREAD for arg in node.args)


def _is_tile(node: Node) -> bool:
    return node.form is Variation.FULL and node.op is not Prim.SPREAD


def _kind(node: Node) -> TemporaryKind:
    return TemporaryKind("blocks" if node.op is Prim.SPREAD else _NAMES[node.form], node.dtype)
