"""A gather or a scatter as its kernels see it, and the GM tensors that all of them declare."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.export.job import BAD_INDEX
from tilewright.ascend.ir.expr import Expr, Scalar, as_int
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.kernel import AscendKernel, Status, Window
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.launch import Launch
from tilewright.ir.axes import Axis, merge_axes
from tilewright.ir.dtypes import INT32, INT64, DType, unsigned
from tilewright.ir.indexed import Scatter
from tilewright.ir.mapreduce import Instruction, Level, MapReduce
from tilewright.ir.ops import Op
from tilewright.ir.sizes import divides, minimum, same
from tilewright.ir.view import Indirect, View, along, axes_of

DST, SRC, FIRST_INDEX = 0, 1, 2
"""The operands."""
_SCATTERING_PRIME = 2654435761


def gather_step(dst: View, table: View, *indices: View) -> MapReduce:
    """The one form of a `MapReduce` with a gather that staging leaves: it does nothing else."""
    views = [dst, table, *indices]
    body = [Instruction(Op.LOAD, x.dtype, Level.ROW, slot=n) for n, x in enumerate(indices, FIRST_INDEX)]
    body += [Instruction(Op.CAST, INT64, Level.ROW, (value,)) for value in range(len(indices))]
    body.append(Instruction(Op.GATHER, table.dtype, Level.ROW, tuple(range(len(indices), len(body))), SRC))
    return MapReduce(along(merge_axes(axes_of(views)), views), 0, tuple(body), (len(body) - 1,))


@dataclass(frozen=True)
class Scattered:
    """Indices that lie all over an axis, for a profile without data. Zeros would all find one line of L2."""

    count: int
    extent: int

    def __array__(self, dtype: DType = INT64, copy: bool | None = None) -> NDArray[Any]:
        reach = min(self.extent, np.iinfo(dtype).max + 1)
        return (np.arange(self.count) * _SCATTERING_PRIME % reach).astype(dtype)


class Signature(NamedTuple):
    """What a kernel's code depends on, of its operands. All else is tiling data."""

    dtypes: tuple[DType, ...]
    """Of the GM tensors."""
    moves: tuple[tuple[bool, ...], ...]
    """For each operand, along which of the kernel's loops."""
    wraps: tuple[bool, ...]
    """For each index, whether a negative one counts from the end."""


@dataclass(frozen=True)
class Picks:
    """The views are (dst, src, *indices), of one shape. The table is the one with indirect axes."""

    views: tuple[View, ...]
    combiner: Op | None = None

    @classmethod
    def of(cls, step: MapReduce | Scatter) -> Picks:
        return cls(step.views, step.combiner if isinstance(step, Scatter) else None)

    @property
    def is_scatter(self) -> bool:
        return bool(self.views[DST].indirect)

    @property
    def indirect(self) -> tuple[Indirect, ...]:
        return self.views[DST].indirect or self.views[SRC].indirect

    @property
    def indices(self) -> tuple[View, ...]:
        return self.views[FIRST_INDEX:]

    @property
    def item_bytes(self) -> int:
        return self.views[DST].dtype.itemsize

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.views)

    @property
    def unit_axis(self) -> Axis:
        return Axis(1, (0,) * len(self.views))

    @cached_property
    def word_bytes(self) -> int:
        """The widest word that an element is made of, and that every address is a multiple of."""
        sides = self.views[:FIRST_INDEX]
        steps = [x for view in sides for x in (view.offset_bytes, *view.reach.strides, self.item_bytes)]
        return next(word for word in (8, 4, 2, 1) if all(divides(word, step) for step in steps))

    def is_run(self, axis: Axis) -> bool:
        """Whether one copy moves all of this axis."""
        return same(axis.strides, (self.item_bytes, self.item_bytes, *[0] * len(self.indices)))

    @cached_property
    def rows(self) -> tuple[list[Axis], int]:
        """The loops around a row, and its length: that of the axis which one copy moves, or else 1."""
        run = next((axis for axis in self.axes if self.is_run(axis)), self.unit_axis)
        return [axis for axis in self.axes if axis is not run], run.extent

    @property
    def places(self) -> int:
        """How many things the indices choose among."""
        return math.prod(index.extent for index in self.indirect)


class Layouts:
    """The host's side of `Operands`: the operands under a kernel's own loops, in words of `dtype`."""

    def __init__(self, picks: Picks, loops: Sequence[Axis], dtype: DType | None = None) -> None:
        dtype = dtype or unsigned(picks.word_bytes)
        self._picks = picks
        self.signature = Signature(
            (dtype, dtype, *(view.dtype for view in picks.indices)),
            tuple(tuple(not same(x.strides[n], 0) for x in loops) for n in range(len(picks.views))),
            tuple(
                axis.wraps and x.dtype.kind == "i"
                for axis, x in zip(picks.indirect, picks.indices, strict=True)
            ),
        )
        self._windows: list[Window] = []
        self.tiling: dict[str, Any] = {
            "extents": [axis.extent for axis in loops],
            "index_extents": [index.extent for index in picks.indirect],
            "index_strides": [index.stride_bytes // dtype.itemsize for index in picks.indirect],
        }
        for operand, (view, word) in enumerate(zip(picks.views, self.signature.dtypes, strict=True)):
            (low, high), word_bytes, name = view.byte_range, word.itemsize, _name(operand)
            start_bytes = minimum(low, 0)  # the buffer's first element if it can be, which is well aligned
            self._windows.append(Window(operand, start_bytes))
            self.tiling |= {
                f"{name}_words": (high - start_bytes) // word_bytes,
                f"{name}_offset": (view.offset_bytes - start_bytes) // word_bytes,
                f"{name}_strides": [axis.strides[operand] // word_bytes for axis in loops],
            }

    def kernel(self, template: str, launch: Launch, tiling: dict[str, Any], note: str) -> AscendKernel:
        """The program's GM tensors are those of `Operands`."""
        extents = [index.extent for index in self._picks.indirect]
        axes = f"an axis of extent {extents[0]}" if len(extents) == 1 else f"axes of extents {extents}"
        names = map(_name, range(FIRST_INDEX, len(self._windows)))
        return AscendKernel(
            template=template,
            tiling={**tiling, "block_num": launch.formulas[0]},
            launch=launch,
            arguments=(*self._windows, Status({BAD_INDEX: f"an index is out of bounds for {axes}"})),
            notes=[note],
            sample_data={
                name: Scattered(self.tiling[f"{name}_words"], extent)
                for name, extent in zip(names, extents, strict=True)
            },
        )


def _name(operand: int) -> str:
    return ("dst", "src")[operand] if operand < FIRST_INDEX else f"index{operand - FIRST_INDEX}"


class Operands:
    """A kernel's GM tensors, and the tiling data that says where their views lie."""

    def __init__(self, k: Builder, signature: Signature) -> None:
        self.signature, rank, count = signature, len(signature.moves[0]), len(signature.wraps)
        self.extents = list(k.param("extents", length=rank))
        self.index_extents = list(k.param("index_extents", length=count))
        self.index_strides = list(k.param("index_strides", length=count))
        self.strides: list[list[Expr]] = []
        self._firsts: list[Tensor] = []
        for operand, dtype in enumerate(signature.dtypes):
            name, declare = _name(operand), k.output if operand == DST else k.input
            self._firsts.append(declare(name, dtype, k.param(f"{name}_words"))[k.param(f"{name}_offset")])
            self.strides.append(list(k.param(f"{name}_strides", length=rank)))
        self.status = k.output("status", INT32, 1)

    def at(self, operand: int, coordinates: Sequence[Scalar]) -> Tensor:
        """Coordinates that are left out at the end are 0."""
        terms = zip(coordinates, self.strides[operand], self.signature.moves[operand], strict=False)
        return self._firsts[operand][sum((x * stride for x, stride, moves in terms if moves), as_int(0))]
