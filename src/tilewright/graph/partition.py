"""From a graph to the steps of a program, in one pass from the outputs back to the inputs.

When a node's turn comes, all that want it have said so: as *uses*, by fused groups that need it at some
index, and as *places*, where it must end up in memory. It is computed inside the earliest group that uses
it if that group can, and stored from there for everybody else. Otherwise it starts a group, or joins the
latest one. Views only transform indices and places, so they cost nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from tilewright.graph.groups import Group, Use
from tilewright.graph.indexing import Index
from tilewright.graph.nodes import Graph, Indexing, Node, on_axis, spans
from tilewright.graph.rewrites import MAX_SUNK_PIECES
from tilewright.ir.copy import Copy
from tilewright.ir.dtypes import INT32
from tilewright.ir.errors import InternalError
from tilewright.ir.indexed import Scan, Scatter
from tilewright.ir.layout import Layout, Shape
from tilewright.ir.mapreduce import reachable
from tilewright.ir.matmul import Matmul
from tilewright.ir.ops import ELEMENTWISE, REDUCTIONS, STORED, VIEWS, Op
from tilewright.ir.overlap import may_overlap_itself
from tilewright.ir.program import Draft, Role, Step, Weight
from tilewright.ir.sizes import same, typical
from tilewright.ir.view import Indirect, View

_ALWAYS_IN_MEMORY = STORED | {Op.INPUT, Op.ARRAY}
_UPDATES = (Op.UPDATE, Op.SCATTER)
_NO_BUFFER = -1
_LARGE_ELEMS = 1 << 20


def partition(graph: Graph, draft: Draft, arrays: Sequence[Weight], written: Sequence[int] = ()) -> None:
    """Add the steps that compute `graph`'s outputs from the draft's inputs and `arrays`.

    They go to the draft's results, and the last ones to the `written` inputs, once all else is done.
    """
    homes = {node: draft.whole(node.attribute) for node in graph.nodes if node.op is Op.INPUT}
    homes |= {node: draft.add_weight(arrays[node.attribute]) for node in graph.nodes if node.op is Op.ARRAY}
    for buffer in written:
        draft.buffers[buffer] = draft.buffers[buffer]._replace(role=Role.STATE)
    partitioner = _Partitioner(graph, draft, homes)
    for position, (node, buffer) in enumerate(zip(graph.outputs, [*draft.results, *written], strict=True)):
        if node.size:
            deliver = partitioner.place if position < len(draft.results) else partitioner.write_back
            deliver(node, draft.whole(buffer))
    for node in reversed(_in_order(graph)):
        partitioner.visit(node)
    for kernel in reversed(partitioner.kernels):
        draft.steps += kernel.steps() if isinstance(kernel, Group) else [kernel]


def _in_order(graph: Graph) -> list[Node]:
    """A reduction of a product's factor goes before the product, so that one kernel can make both."""
    factors = {source for node in graph.nodes if node.op is Op.MATMUL for source in node.inputs}
    early = defaultdict[Node, list[Node]](list)
    for node in graph.nodes:
        if node.op in REDUCTIONS and node.inputs[0] in factors:
            early[node.inputs[0]].append(node)
    return list(dict.fromkeys(x for node in graph.nodes for x in (node, *early.get(node, ()))))


def _dequantises_much(node: Node) -> bool:
    """Whether it rounds a large integer product, once scaled, to 16 bits."""
    if node.op is not Op.CAST or node.dtype.itemsize != 2 or typical(node.size) < _LARGE_ELEMS:
        return False
    sources = reachable(
        node.inputs, lambda x: x.inputs if x.op in ELEMENTWISE and x.dtype.itemsize > 2 else ()
    )
    return any(x.op is Op.MATMUL and x.dtype == INT32 for x in sources)


class _Partitioner:
    def __init__(self, graph: Graph, draft: Draft, homes: Mapping[Node, View]) -> None:
        self.kernels: list[Group | Step] = []  # the last to run first
        self._draft = draft
        self._uses: defaultdict[Node, list[Use]] = defaultdict(list)
        self._places: defaultdict[Node, list[View]] = defaultdict(list)
        self._homes = dict(homes)
        self._iotas: dict[Node, View] = {}
        self._earliest_reader: dict[int, int] = {}  # of each buffer, as a position in `kernels`
        # Each node as a strided view of a base node, supposing that the base is at home.
        self._views: dict[Node, tuple[Node, View]] = {}
        for node in graph.nodes:
            base, view = self._views[node.inputs[0]] if node.op in VIEWS else (node, None)
            if view is None or (view := _through(node, view)) is None:
                base, view = node, homes.get(node) or View(_NO_BUFFER, *self._layout_for(node))
            self._views[node] = base, view

    def _layout_for(self, node: Node) -> Layout:
        """An update is laid out as what it updates, so that the two may become one."""
        if node.op in _UPDATES:
            base, view = self._views[node.inputs[0]]
            if (base.op in _UPDATES or self._is_state(base)) and not may_overlap_itself(view.layout):
                return view.layout
        return Layout.dense(node.shape, node.dtype)

    def _is_state(self, node: Node) -> bool:
        return node.op is Op.INPUT and self._draft.buffers[node.attribute].role is Role.STATE

    def write_back(self, node: Node, state: View) -> None:
        base, view = self._views[node]
        if same(view, state):
            return
        # A temporary in a transposed state's own order can later move into it.
        layout = state.layout
        is_transposed = not layout.is_dense and same(layout.byte_range, (0, layout.nbytes))
        if is_transposed or self._is_state(base):  # which another of these copies may overwrite first
            own = layout if is_transposed else Layout.dense(node.shape, node.dtype)
            self.place(node, source := self._draft.add_buffer(own))
            self._earliest_reader[source.buffer] = len(self.kernels)
        else:
            source = self._read(node)
        self.kernels.append(Copy.between(state, source))

    def place(self, node: Node, place: View) -> None:
        """Ask for `node` to be stored there. The first place with its own layout is its home, for readers."""
        while True:
            if place.layout.same_places(self._views[node][1].layout):
                self._homes.setdefault(node, place)
            if (behind := _behind(node, place)) is None:
                break
            node, place = node.inputs[0], behind
        self._places[node].append(place)

    def _home_of(self, base: Node) -> View:
        if base not in self._homes:
            self.place(base, self._draft.add_buffer(self._views[base][1].layout))
        return self._homes[base]

    def _read(self, node: Node, reader: int | None = None) -> View:
        """Where the kernel at position `reader`, or else the next to be added, will find `node`."""
        base, view = self._views[node]
        home, reader = self._home_of(base), len(self.kernels) if reader is None else reader
        self._earliest_reader[home.buffer] = max(reader, self._earliest_reader.get(home.buffer, reader))
        return view._replace(buffer=home.buffer).moved(home.offset_bytes)

    def visit(self, node: Node) -> None:
        uses = _without_repeats(self._uses.pop(node, []))
        if node.op in VIEWS:
            self._visit_view(node, uses)
        elif node.op in _ALWAYS_IN_MEMORY:
            self._visit_stored(node, uses)
        else:
            self._visit_computed(node, uses)

    def _visit_view(self, node: Node, uses: list[Use]) -> None:
        is_in_memory = self._views[node][0].op in _ALWAYS_IN_MEMORY or node.op is Op.WINDOWS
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
        if node.op is Op.CONCATENATE:
            for piece, span in zip(node.inputs, spans(node), strict=True):
                for place in self._places[node]:
                    self.place(piece, place.sliced(on_axis(node.shape, node.attribute, span)))
        elif node.op in STORED:
            self._add_own_steps(node)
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
        if _dequantises_much(node) and any(use.node.op in REDUCTIONS for use in host.members):
            return False  # as the product's epilogue, it halves what that stores and the group sweeps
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
        dense = self._draft.add_buffer(Layout.dense(use.node.shape, use.node.dtype))
        if _behind(use.node, dense) is None:
            raise InternalError(f"no kernel computes the {use.node.op} of shape {list(use.node.shape)}")
        self._earliest_reader[dense.buffer] = use.group.number
        self.place(use.node, dense)
        use.group.load(use, dense)

    def _add_own_steps(self, node: Node) -> None:
        """For the work that is no part of a fused kernel."""
        places = self._places[node]
        out = self._home_of(node) if node.op in _UPDATES else self._homes.get(node, places[0])
        self.kernels += (Copy.between(place, out) for place in places if place is not out)
        operands = [self._read(source) for source in node.inputs[node.op in _UPDATES :]]
        self.kernels.append(_step(node, out, operands))
        if node.op in _UPDATES:
            self.kernels.append(Copy.between(out, self._read(node.inputs[0])))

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
        if index is None:
            return False
        sources = node.inputs
        if node.op is Op.GATHER:
            sources, index = sources[1:], index[: len(sources[1].shape)]
            use.accesses = _indexed(
                self._read(node.inputs[0], group.number), node.attribute, sources[0].shape
            )
        elif node.op is Op.IOTA:
            if node not in self._iotas:
                self._iotas[node] = self._draft.add_buffer(Layout.dense(node.shape, node.dtype), Role.IOTA)
            use.accesses = self._iotas[node]
        use.operands = [self._ask(group, source, index) for source in sources]
        group.members.append(use)
        return True

    def _ask(self, group: Group, node: Node, index: Index) -> Use:
        self._uses[node].append(use := group.new_use(node, index))
        return use


def _step(node: Node, out: View, operands: list[View]) -> Step:
    """The operands of an update are those after its base, which `out` holds already."""
    match node.op:
        case Op.MATMUL:
            return Matmul.between(out, *operands)
        case Op.SCAN:
            reduction, axis = node.attribute
            return Scan.between(out, operands[0], axis, reduction)
        case Op.UPDATE:
            return Copy.between(out.sliced(node.attribute), operands[0])
        case Op.SCATTER:
            values, *indices = operands
            still = (0,) * (len(values.shape) - len(indices[0].shape))
            dst = _indexed(out, node.attribute, indices[0].shape)
            spread = (x._replace(shape=values.shape, strides=x.strides + still) for x in indices)
            return Scatter.between([dst, values, *spread], node.attribute.combiner)
    raise InternalError(f"the partition has no step for {node.op}")


def _indexed(table: View, indexing: Indexing, index_shape: Shape) -> View:
    """What indices of that shape pick from the table."""
    others = table.transposed([axis for axis in range(len(table.shape)) if axis not in indexing.axes])
    return table._replace(
        shape=index_shape + others.shape,
        strides=(0,) * len(index_shape) + others.strides,
        indirect=tuple(Indirect(table.strides[x], table.shape[x], indexing.wraps) for x in indexing.axes),
    )


def _through(node: Node, place: View) -> View | None:
    """Where a view node lies, given its input's place. None if strides cannot say."""
    match node.op:
        case Op.BROADCAST:
            return place.broadcast_to(node.shape)
        case Op.SLICE:
            return place.sliced(node.attribute)
        case Op.WINDOWS:
            return place.windows(node.attribute, node.shape[-1])
        case Op.TRANSPOSE:
            return place.transposed(node.attribute)
    return place.reshaped(node.shape)


def _behind(node: Node, place: View) -> View | None:
    """Where to store a node's input so that the node lands in `place`, if it only rearranges that input."""
    if node.op is Op.TRANSPOSE:
        return place.transposed([*map(node.attribute.index, range(len(node.shape)))])
    return place.reshaped(node.inputs[0].shape) if node.op is Op.RESHAPE else None


def _without_repeats(uses: list[Use]) -> list[Use]:
    distinct: dict[tuple[Group, Index], Use] = {}
    for use in uses:
        first = distinct.setdefault((use.group, use.group.space.resolve(use.index)), use)
        if first is not use:
            use.same_as = first
    return list(distinct.values())
