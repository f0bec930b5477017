"""Where a node's elements lie in memory, and how views fold into that."""

from typing import NamedTuple

from tilewright.graph.nodes import Node
from tilewright.ir.axes import merge_axes, shared_axes
from tilewright.ir.layout import Layout, Shape
from tilewright.ir.ops import Op


class Place(NamedTuple):
    """A strided view of one of a program's buffers."""

    buffer: int
    layout: Layout
    offset_bytes: int = 0

    def sliced(self, ranges: tuple[range, ...]) -> "Place":
        axes = list(zip(ranges, self.layout.strides, strict=True))
        strides = tuple(stride * chosen.step if len(chosen) > 1 else 0 for chosen, stride in axes)
        offset_bytes = self.offset_bytes + sum(chosen.start * stride for chosen, stride in axes)
        return Place(self.buffer, Layout(tuple(map(len, ranges)), strides, self.layout.dtype), offset_bytes)

    def transposed(self, order: tuple[int, ...]) -> "Place":
        shape, strides, dtype = self.layout
        return self._replace(
            layout=Layout(tuple(shape[i] for i in order), tuple(strides[i] for i in order), dtype)
        )

    def reshaped(self, shape: Shape) -> "Place | None":
        """None if no strides describe the same elements in that shape."""
        if self.layout.size == 0:
            return self._replace(layout=Layout.dense(shape, self.layout.dtype))
        runs = list(merge_axes(shared_axes(self.layout.shape, self.layout.strides)))
        strides, left, stride = [], 1, 0
        for extent in reversed(shape):
            if extent > 1 and left == 1:
                left, (stride,) = runs.pop()
            if left % extent:
                return None
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return self._replace(layout=Layout(shape, tuple(reversed(strides)), self.layout.dtype))

    def through(self, view: Node) -> "Place | None":
        """The place of `view`, given that this is its input's."""
        match view.op:
            case Op.BROADCAST:
                return self._replace(layout=self.layout.broadcast_to(view.shape))
            case Op.SLICE:
                return self.sliced(view.attribute)
            case Op.TRANSPOSE:
                return self.transposed(view.attribute)
        return self.reshaped(view.shape)

    def behind(self, node: Node) -> "Place | None":
        """Where to store the input of `node` so that `node` lands here, if it only rearranges that input."""
        if node.op is Op.TRANSPOSE:
            return self.transposed(tuple(map(node.attribute.index, range(len(node.shape)))))
        return self.reshaped(node.inputs[0].shape) if node.op is Op.RESHAPE else None
