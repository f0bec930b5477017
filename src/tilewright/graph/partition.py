"""From a graph to the steps of a program, in one pass from the outputs back to the inputs.

When a node's turn comes, all that want it have said so: as *uses*, by fused groups that need it at some
index, and as *places*, where it must end up in memory. It is computed inside the earliest group that uses
it if that group can, and stored from there for everybody else. Otherwise it starts a group, or joins the
latest one. Views only transform indices and places, so they cost nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

from tilewright.graph.groups import Group, Use
from tilewright.graph.indexing import Index
from tilewright.graph.nodes import Graph, Node, spans
from tilewright.graph.places import Place
from tilewright.graph.rewrites import MAX_SUNK_PIECES
from tilewright.ir.copy import Copy
from tilewright.ir.layout import Layout
from tilewright.ir.matmul import Matmul
from tilewright.ir.ops import REDUCTIONS, VIEWS, Op
from tilewright.ir.program import Program, Step

_ALWAYS_IN_MEMORY = (Op.INPUT, Op.ARRAY, Op.MATMUL, Op.CONCATENATE)
_NO_BUFFER = -1


def partition(graph: Graph, program: Program, buffers: Mapping[Node, int]) -> None:
    """Add the steps that compute `graph`'s outputs into `program`'s results, from the leaves' `buffers`."""
    partitioner = _Partitioner(graph, program, buffers)
    for node, buffer in zip(graph.outputs, program.results, strict=True):
        if node.size:
            partitioner.place(node, Place(buffer, program.buffers[buffer]))
    for node in reversed(graph.nodes):
        partitioner.visit(node)
    for kernel in reversed(partitioner.kernels):
        program.steps += kernel.steps() if isinstance(kernel, Group) else [kernel]


class _Partitioner:
    def __init__(self, graph: Graph, program: Program, buffers: Mapping[Node, int]) -> None:
        self.kernels: list[Group | Step] = []  # the last to run first
        self._program = program
        self._uses: defaultdict[Node, list[Use]] = defaultdict(list)
        self._places: defaultdict[Node, list[Place]] = defaultdict(list)
        self._homes = {node: Place(buffer, program.buffers[buffer]) for node, buffer in buffers.items()}
        self._earliest_reader: dict[int, int] = {}  # of each buffer, as a position in `kernels`
        # Each node as a strided view of a base node, supposing that the base is at home.
        self._views: dict[Node, tuple[Node, Place]] = {}
        for node in graph.nodes:
            base, view = self._views[node.inputs[0]] if node.op in VIEWS else (node, None)
            if view is None or (view := view.through(node)) is None:
                layout = self._homes[node].layout if node in buffers else Layout.dense(node.shape, node.dtype)
                base, view = node, Place(_NO_BUFFER, layout)
            self._views[node] = base, view

    def place(self, node: Node, place: Place) -> None:
        """Ask for `node` to be stored there. A node's first dense place is its home, which readers use."""
        while True:
            if place.layout.is_dense:
                self._homes.setdefault(node, place)
            if (behind := place.behind(node)) is None:
                break
            node, place = node.inputs[0], behind
        self._places[node].append(place)

    def _read(self, node: Node, reader: int) -> Place:
        """Where the kernel at position `reader` will find `node`."""
        base, view = self._views[node]
        if base not in self._homes:
            layout = Layout.dense(base.shape, base.dtype)
            self.place(base, Place(self._program.add_buffer(layout), layout))
        home = self._homes[base]
        self._earliest_reader[home.buffer] = max(reader, self._earliest_reader.get(home.buffer, reader))
        return Place(home.buffer, view.layout, home.offset_bytes + view.offset_bytes)

    def visit(self, node: Node) -> None:
        uses = _without_repeats(self._uses.pop(node, []))
        if node.op in VIEWS:
            self._visit_view(node, uses)
        elif node.op in _ALWAYS_IN_MEMORY:
            self._visit_stored(node, uses)
        else:
            self._visit_computed(node, uses)

    def _visit_view(self, node: Node, uses: list[Use]) -> None:
        is_in_memory = self._views[node][0].op in _ALWAYS_IN_MEMORY
        for use in uses:
            if is_in_memory or not self._look_behind(use):
                self._load(use)
        if self._places[node]:
            self._store(node, self._load if is_in_memory else self._look_behind)

    def _visit_stored(self, node: Node, uses: list[Use]) -> None:
        for use in uses:
            self._load(use)
        if not self._places[node]:
            return
        if node.op is Op.MATMUL:
            self._multiply(node)
        elif node.op is Op.CONCATENATE:
            for piece, span in zip(node.inputs, spans(node), strict=True):
                ranges = tuple(
                    span if axis == node.attribute else range(n) for axis, n in enumerate(node.shape)
                )
                for place in self._places[node]:
                    self.place(piece, place.sliced(ranges))
        else:
            self._store(node, self._load)

    def _visit_computed(self, node: Node, uses: list[Use]) -> None:
        is_conversion = node.op is Op.CAST and self._views[node.inputs[0]][0].op in _ALWAYS_IN_MEMORY
        if is_conversion or not node.inputs:  # no dearer to repeat than to load
            for use in uses:
                self._compute(use)
        elif uses and self._compute_in_earliest_group(node, uses):
            return
        else:
            for use in uses:
                self._load(use)
        if self._places[node]:
            self._store(node, self._compute)

    def _compute_in_earliest_group(self, node: Node, uses: list[Use]) -> bool:
        host = max((use.group for use in uses), key=lambda group: group.number)
        own = [use for use in uses if use.group is host]
        if not host.has_room or len(own) > (1 if node.op in REDUCTIONS else MAX_SUNK_PIECES):
            return False
        covering = None
        if self._places[node] or len(own) < len(uses):
            covering = next((use for use in own if host.space.covers(node, use.index)), None)
            if covering is None or not self._runs_before_readers(host, node):
                return False
        if not all(map(self._compute, own)):
            return False
        for use in uses:
            if use.group is not host:
                self._load(use)
        if covering is not None:
            host.stores += [(covering, place) for place in self._places[node]]
        return True

    def _runs_before_readers(self, group: Group, node: Node) -> bool:
        return all(group.number > self._earliest_reader.get(place.buffer, -1) for place in self._places[node])

    def _store(self, node: Node, meet: Callable[[Use], bool]) -> None:
        """Have the latest group store `node` if it can, else a new one. `meet` tries to provide the value."""
        for place in self._places[node]:
            group = self.kernels[-1] if self.kernels else None
            if isinstance(group, Group) and group.has_room and self._runs_before_readers(group, node):
                use = next((use for use, _ in group.stores if use.node is node), None)
                if use is None and (index := group.index_for(node)) is not None:
                    use = candidate if meet(candidate := group.new_use(node, index)) else None
                if use is not None:
                    group.stores.append((use, place))
                    continue
            self.kernels.append(group := Group(len(self.kernels), node))
            use = group.new_use(node, group.space.new_index(node.shape))
            if not meet(use):
                self._copy_through_dense(use)
            group.stores.append((use, place))

    def _copy_through_dense(self, use: Use) -> None:
        """A reshape that neither side's strides can express reads a dense copy of its input."""
        layout = Layout.dense(use.node.shape, use.node.dtype)
        dense = Place(self._program.add_buffer(layout), layout)
        self._earliest_reader[dense.buffer] = use.group.number
        self.place(use.node, dense)
        use.group.load(use, dense)

    def _multiply(self, node: Node) -> None:
        places = self._places[node]
        out = self._homes.get(node, places[0])
        for place in places:
            if place is not out:
                work = Copy.between(place.layout, out.layout, place.offset_bytes, out.offset_bytes)
                self.kernels.append(Step(work, (place.buffer,), (out.buffer,)))
        a, b, *bias = operands = [self._read(source, len(self.kernels)) for source in node.inputs]
        offsets_bytes = tuple(place.offset_bytes for place in (out, *operands))
        product = Matmul.between(
            out.layout, a.layout, b.layout, bias[0].layout if bias else None, offsets_bytes
        )
        self.kernels.append(Step(product, (out.buffer,), tuple(place.buffer for place in operands)))

    # The three ways to meet a use. Each says whether it could.

    def _load(self, use: Use) -> bool:
        use.group.load(use, self._read(use.node, use.group.number))
        return True

    def _look_behind(self, use: Use) -> bool:
        index = use.group.space.behind_view(use.node, use.index)
        if index is not None:
            use.same_as = self._ask(use.group, use.node.inputs[0], index)
        return index is not None

    def _compute(self, use: Use) -> bool:
        node, group = use.node, use.group
        index = group.space.behind_reduction(node, use.index) if node.op in REDUCTIONS else use.index
        if index is not None:
            use.operands = [self._ask(group, source, index) for source in node.inputs]
            group.members.append(use)
        return index is not None

    def _ask(self, group: Group, node: Node, index: Index) -> Use:
        self._uses[node].append(use := group.new_use(node, index))
        return use


def _without_repeats(uses: list[Use]) -> list[Use]:
    distinct: dict[tuple[Group, Index], Use] = {}
    for use in uses:
        first = distinct.setdefault((use.group, use.group.space.resolve(use.index)), use)
        if first is not use:
            use.same_as = first
    return list(distinct.values())
