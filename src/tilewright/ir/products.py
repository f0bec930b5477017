"""What a product and a chain of products share: batches of matrices, and formulas fused around them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from tilewright.ir.axes import Axis, merge_axes, shared_axes
from tilewright.ir.dtypes import DType
from tilewright.ir.layout import Shape
from tilewright.ir.mapreduce import Body
from tilewright.ir.ops import ACCESSES, Kind, Op
from tilewright.ir.sizes import same
from tilewright.ir.view import View
from tilewright.ir.work import Work

OUT = 0


@dataclass(frozen=True)
class Map:
    """A formula of the elements of a matrix, for which `Op.INPUT` stands.

    Its accesses are of its work's views, at the same place in matrices of the same shape, and never gather.
    """

    body: Body
    results: tuple[int, ...]
    constants: tuple[int | float, ...] = ()
    _spelling: str = field(init=False, repr=False)  # as a map-reduce's

    def __post_init__(self) -> None:
        object.__setattr__(self, "_spelling", repr(self.constants))

    @cached_property
    def slots(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(x.slot for x in self.body if x.op in ACCESSES))

    @cached_property
    def input(self) -> int:
        return next(value for value, x in enumerate(self.body) if x.op is Op.INPUT)

    @property
    def input_dtype(self) -> DType:
        return self.body[self.input].dtype

    @property
    def result_dtype(self) -> DType:
        return self.body[self.results[0]].dtype

    def __str__(self) -> str:
        kinds = Kind.ELEMENTWISE, Kind.COMPARISON, Kind.REDUCTION
        return "-".join(x.op for x in self.body if x.op.kind in kinds) or "copy"


@dataclass(frozen=True)
class Products(Work):
    """Every view has the same batch axes, and then two axes that `matrix_axes` names by a letter each.

    A stride of 0 along a batch axis means that the matrix is shared. The stride of an extent of 1 means
    nothing. What is written overlaps nothing, but that the epilogue may load the element that it replaces.

    `maps` has an operand and an elementwise formula. On `OUT` it is the *epilogue*, which takes the finished
    sums to what is stored. On a factor it is a *prologue*, which takes what is loaded to what is multiplied.
    """

    maps: tuple[tuple[int, Map], ...] = field(default=(), kw_only=True)

    def own_axes(self) -> dict[int, str]:
        """Those of the views that are not in `maps`."""
        raise NotImplementedError

    @property
    def factors(self) -> range:
        raise NotImplementedError

    @cached_property
    def matrix_axes(self) -> tuple[str, ...]:
        names = self.own_axes()
        names |= {slot: names[operand] for operand, formula in self.maps for slot in formula.slots}
        return tuple(names[operand] for operand in range(len(self.views)))

    def map_on(self, operand: int) -> Map | None:
        return dict(self.maps).get(operand)

    def runs_in_place(self, written: int, read: int) -> bool:
        epilogue, mine, theirs = self.map_on(OUT), self.views[written], self.views[read]
        in_step = same((mine.strides, mine.offset_bytes), (theirs.strides, theirs.offset_bytes))
        is_loaded = written == OUT and epilogue is not None and read in epilogue.slots
        return is_loaded and in_step and mine.dtype.itemsize == theirs.dtype.itemsize

    def inner_dtype(self, operand: int) -> DType:
        """An operand's dtype on the product's side of its map."""
        if (formula := self.map_on(operand)) is None:
            return self.views[operand].dtype
        return formula.input_dtype if operand == OUT else formula.result_dtype

    @property
    def out(self) -> View:
        return self.views[OUT]

    @property
    def batch(self) -> Shape:
        return self.views[OUT].shape[:-2]

    @property
    def m(self) -> int:
        return self.views[OUT].shape[-2]

    @property
    def batch_count(self) -> int:
        return math.prod(self.batch)

    @property
    def batch_axes(self) -> tuple[Axis, ...]:
        return shared_axes(self.batch, *(view.batch_strides for view in self.views))

    def axis(self, name: str) -> Axis:
        """The loop along one of the matrices' axes. Views that lack it stay where they are."""
        extent, strides = 1, []
        for view, names in zip(self.views, self.matrix_axes, strict=True):
            position = names.find(name) - 2
            extent = view.shape[position] if name in names else extent
            strides.append(view.strides[position] if name in names else 0)
        return Axis(extent, tuple(strides))

    def with_loops(self, batch: Sequence[Axis], named: Mapping[str, Axis]) -> Self:
        """The same operands under other loops."""
        views = []
        for operand, (view, names) in enumerate(zip(self.views, self.matrix_axes, strict=True)):
            pairs = [(axis.extent, axis.strides[operand]) for axis in batch]
            for name, own in zip(names, zip(view.shape[-2:], view.strides[-2:], strict=True), strict=True):
                pairs.append((named[name].extent, named[name].strides[operand]) if name in named else own)
            shape, strides = zip(*pairs, strict=True)
            views.append(view._replace(shape=shape, strides=strides))
        return replace(self, views=tuple(views))

    def with_batch(self, batch: Sequence[Axis], rows: Axis | None = None) -> Self:
        return self.with_loops(batch, {} if rows is None else {"m": rows})

    @property
    def row_axis(self) -> Axis:
        return self.axis("m")

    def folded(self) -> Self:
        """A batch axis along which rows simply go on, and all that has none stays, is more rows."""
        kept, rows = [], self.row_axis
        rowless = [operand for operand, names in enumerate(self.matrix_axes) if "m" not in names]
        for axis in reversed(self.batch_axes):
            is_shared = all(axis.strides[operand] == 0 for operand in rowless)
            if is_shared and len(joined := merge_axes([axis, rows])) == 1:
                rows = joined[0]
            else:
                kept.append(axis)
        return self if len(kept) == len(self.batch) else self.with_batch(kept[::-1], rows)
