"""An ATen graph as plain data, with our own types in place of fake tensors and symbols.

Fake tensors are slow to ask, add guards when compared, and cannot leave their process.
"""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx

from tilewright.ir.dtypes import as_dtype
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.layout import Layout, Shape
from tilewright.ir.sizes import dim
from tilewright.torch_backend.symbols import Symbols, hint


@dataclass(frozen=True)
class TensorType:
    dtype: torch.dtype
    device: torch.device
    is_strided: bool = False
    shape: Shape = ()
    strides: tuple[int, ...] = ()  # in elements
    # Its axes from the longest stride to the shortest. None if a size depends on data.
    order: tuple[int, ...] | None = None
    is_dense: bool = False

    @property
    def layout(self) -> Layout:
        dtype = as_dtype(self.dtype)
        return Layout(self.shape, tuple(stride * dtype.itemsize for stride in self.strides), dtype)


# What a node gives: a tensor, a size, a list of such, or else the name of its class. None if it is unknown.
NodeType: TypeAlias = "TensorType | int | list[NodeType] | str | None"


@dataclass(frozen=True)
class _Reference:
    line: int


class Line(NamedTuple):
    op: str
    target: Any
    arguments: Any  # positional and named
    type: NodeType

    def __reduce__(self) -> tuple[Any, ...]:
        """PyTorch's operators cannot be pickled."""
        if isinstance(self.target, torch._ops.OpOverload):
            return _line_by_name, (str(self.target), self.arguments, self.type)
        return Line, tuple(self)


Listing: TypeAlias = Sequence[Line]


def listing_of(graph: fx.Graph) -> Listing:
    """`graph` has what tracing found in each node's "val"."""
    references, types = _references(graph), _Types()
    return [Line(x.op, x.target, _arguments(x, references), types.of(x.meta.get("val"))) for x in graph.nodes]


def graph_of(listing: Listing) -> fx.Graph:
    """Each node has a `NodeType` as its "val". All that follows works on such a graph."""
    graph, nodes = fx.Graph(), list[fx.Node]()

    def resolved(argument: object) -> object:
        return nodes[argument.line] if type(argument) is _Reference else argument

    for op, target, arguments, value in listing:
        nodes.append(graph.create_node(op, target, *fx.node.map_aggregate(arguments, resolved)))
        nodes[-1].meta["val"] = value
    return graph


def digest_of(graph: fx.Graph) -> str:
    """Equal, in any process, for graphs that mean the same, such as a model's layers."""
    references = _references(graph)

    def describe(node: fx.Node) -> object:
        if node.op == "placeholder":
            return node.meta["val"]
        name = getattr(node.target, "__name__", node.target)
        return name, _arguments(node, references), *((x.dtype, x.order) for x in tensors_of(node))

    # The text tells 1 from 1.0 and True, and 0.0 from -0.0.
    return hashlib.sha256(repr([*map(describe, graph.nodes)]).encode()).hexdigest()


def tensors_of(node: fx.Node) -> list[TensorType]:
    value = node.meta.get("val")
    return [x for x in (value if type(value) is list else [value]) if type(x) is TensorType]


def _references(graph: fx.Graph) -> dict[fx.Node, _Reference]:
    return {node: _Reference(line) for line, node in enumerate(graph.nodes)}


def _arguments(node: fx.Node, references: Mapping[fx.Node, _Reference]) -> Any:
    return fx.map_arg((node.args, node.kwargs), references.__getitem__)


def _line_by_name(name: str, arguments: object, value: NodeType) -> Line:
    return Line("call_function", _operator(name), arguments, value)


@cache
def _operator(name: str) -> object:
    return attrgetter(name)(torch.ops)


class _Types:
    """A model has thousands of nodes and a few dozen types, so each is worked out once."""

    def __init__(self) -> None:
        self._symbols = Symbols()
        self._tensors: dict[Hashable, TensorType] = {}

    def of(self, value: object) -> NodeType:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, list | tuple):
            return list(map(self.of, value))
        if type(value) is int or isinstance(value, torch.SymInt):
            return self._size(value)
        return None if value is None else type(value).__name__

    def _tensor(self, tensor: torch.Tensor) -> TensorType:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return TensorType(tensor.dtype, tensor.device)
        shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
        spelt = (x if type(x) is int else x.node.expr for x in (*shape, *strides, offset))
        if (key := (tensor.dtype, tensor.device, *spelt)) not in self._tensors:
            extents, steps = (tuple(map(self._size, numbers)) for numbers in (shape, strides))
            order, is_dense = _arrangement([*map(hint, shape)], [*map(hint, strides)], hint(offset))
            self._tensors[key] = TensorType(
                tensor.dtype, tensor.device, True, extents, steps, order, is_dense
            )
        return self._tensors[key]

    def _size(self, number: Any) -> int:
        """What is not integer arithmetic, such as `int(1.5 * n)`, is a dimension of its own."""
        try:
            return self._symbols.size(number)
        except UnsupportedError:
            return dim("e" + hashlib.sha256(str(number).encode()).hexdigest()[:12], min=0)


def _arrangement(shape: list[Any], strides: list[Any], offset: Any) -> tuple[tuple[int, ...] | None, bool]:
    """The order of the axes in memory, and whether the elements fill it from its start."""
    if None in (*shape, *strides):
        return None, False
    order = tuple(sorted(range(len(shape)), key=lambda x: (strides[x], shape[x] > 1), reverse=True))
    expected = 1
    for axis in reversed(order):
        if shape[axis] > 1 and strides[axis] != expected:
            return order, 0 in shape
        expected *= max(shape[axis], 1)
    return order, offset == 0
