"""ViewCopy into a destination that may overlap itself, where the last write in the axes' order must win.

Each block owns a range of whole cache lines, so that no two blocks' scalar stores meet. For each address in
it, the block solves for the coordinate that writes there last.
"""

from __future__ import annotations

import functools
import itertools
import math
from contextlib import ExitStack
from typing import NamedTuple

from tilewright.ascend.chips import CACHE_LINE_BYTES, Chip
from tilewright.ascend.ir.expr import Expr, Var, align_up, as_int, ceil_div, maximum, minimum, select
from tilewright.ascend.ir.program import Program
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.copy.words import WIDEST_WORD_BYTES, WordCopy, deal, declare_views
from tilewright.ascend.kernels.kernel import AscendKernel
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.scalar import flush_scalar_cache, get_value, line_offset, set_value
from tilewright.ascend.launch import Launch
from tilewright.ir import sizes
from tilewright.ir.copy import Copy
from tilewright.ir.errors import UnsupportedError

_MAX_AXES = 16
"""The search nests a loop for each axis, and a kernel's loops nest 20 deep."""
_MAX_PARTS = 4096


class CoreAxes(NamedTuple):
    """A copy's axes as arrays on the core, slowest first, in words. A destination stride is never 0."""

    extent: Var
    dst_stride: Var
    src_stride: Var

    @property
    def rank(self) -> int:
        return self.extent.length or 1


def split_overlapping(copy: Copy) -> list[Copy]:
    """A copy for each trip of the slowest axes, in order, if the kernel cannot take them all."""
    outer = copy.dst.shape[:-_MAX_AXES] if copy.overlapping else ()
    if math.prod(outer) > _MAX_PARTS:
        raise UnsupportedError(
            f"{copy} overlaps itself on {len(copy.axes)} axes, and would take over {_MAX_PARTS} launches"
        )
    trips = itertools.product(*map(range, outer))
    return (
        [copy.sliced({n: range(i, i + 1) for n, i in enumerate(trip)}) for trip in trips] if outer else [copy]
    )


def plan_overlap(copy: Copy, chip: Chip) -> AscendKernel:
    words = WordCopy.of(copy, math.gcd(copy.itemsize, WIDEST_WORD_BYTES))
    span = 1 + sum((axis.extent - 1) * abs(axis.dst_stride) for axis in words.axes)
    blocks = sizes.minimum(chip.vector_cores, -(-span * words.word_bytes // CACHE_LINE_BYTES))
    program = _build(chip, words.word_bytes, len(words.axes))
    return AscendKernel(
        template="overlap",
        tiling={
            "tiling_key": copy.itemsize,
            "metadata_ready": 1,
            "shape_size": copy.size,
            "dst_span": span * words.word_bytes // copy.itemsize,
            "block_num": blocks,
        },
        launch=Launch(program, blocks, **words.placement(), **words.geometry()),
        arguments=words.windows,
        notes=["each block owns whole cache lines of the destination, and finds each address's last writer"],
    )


@functools.lru_cache(maxsize=64)
def _build(chip: Chip, word_bytes: int, rank: int) -> Program:
    with Builder("overlap", chip) as k:
        dst, src = declare_views(k, word_bytes)
        copy_overlapping(k, dst, src, CoreAxes(*(k.param(name, length=rank) for name in CoreAxes._fields)))
    return k.build()


def copy_overlapping(k: Builder, dst: Tensor, src: Tensor, view: CoreAxes) -> None:
    solver = _Solver(k, view)
    reaches = [minimum(view.dst_stride[n], 0) * (view.extent[n] - 1) for n in range(view.rank)]
    lowest = k.let("lowest", sum(reaches, dst.offset))
    line_words = CACHE_LINE_BYTES // dst.dtype.itemsize
    base = Tensor(dst.storage, dst.dtype)[lowest]
    lead = k.let("lead", line_offset(base) // dst.dtype.itemsize)
    first, stop = deal(k, k.let("lines", (lead + solver.reach[0]) // line_words + 1))
    k.comment("This block's addresses, counted from the lowest that the view writes.")
    begin = k.let("begin", maximum(first * line_words - lead, 0))
    end = k.let("end", minimum(stop * line_words - lead, solver.reach[0] + 1))
    pitch = k.let("pitch", maximum(solver.gcd[0], 1))

    k.comment("Are there fewer coordinates in all than addresses in a block? Dividing cannot overflow.")
    share = k.var("share", solver.reach[0] // pitch // k.block_count)
    with k.loop("axis", view.rank) as axis:
        k.assign(share, share // view.extent[axis])
    with k.when(share > 0):
        k.comment("Then replay every write in order, and keep those that are this block's.")
        _replay(k, base, src, view, dst.offset - lowest, begin, end)
    with k.otherwise(), k.loop("address", align_up(begin, pitch), end, pitch) as address:
        source = solver.last_writer(address)
        with k.when(source.found):
            set_value(base[address], get_value(src[source.offset]))
    flush_scalar_cache(base)


def _replay(
    k: Builder, dst: Tensor, src: Tensor, view: CoreAxes, address: Expr, begin: Expr, end: Expr
) -> None:
    with ExitStack() as loops:
        for n in range(view.rank):
            index = loops.enter_context(k.loop(f"index{n}", view.extent[n]))
            address, src = address + index * view.dst_stride[n], src[index * view.src_stride[n]]
        address = k.let("address", address)
        with k.when((address >= begin) & (address < end)):
            set_value(dst[address], get_value(src))


class _Source(NamedTuple):
    found: Var
    offset: Var


class _Solver:
    """A depth-first search over the axes, slowest first, that tries the later steps of each first.

    A step counts from the end of its axis with the lowest address. What is left of the address after it must
    be within the reach of the faster axes, and a multiple of their strides' gcd. The steps that leave such a
    multiple come at a fixed period, and a modular inverse gives the first, so no other is ever tried.
    """

    def __init__(self, k: Builder, view: CoreAxes) -> None:
        self.k, self.view = k, view
        k.comment(
            "For each axis: the reach and the gcd of the strides from it on, and the period of its steps."
        )
        self.reach, self.gcd = (k.var(name, length=view.rank + 1) for name in ("reach", "gcd"))
        self.period, self.inverse = (k.var(name, length=view.rank) for name in ("period", "inverse"))
        with k.loop("done", view.rank) as done:
            axis = k.let("axis", view.rank - 1 - done)
            stride = k.let("stride", select(view.extent[axis] > 1, abs(view.dst_stride[axis]), 0))
            k.assign(self.reach[axis], self.reach[axis + 1] + (view.extent[axis] - 1) * stride)
            gcd, factor = self._euclid(stride, self.gcd[axis + 1])
            k.assign(self.gcd[axis], gcd)
            k.assign(self.period[axis], maximum(self.gcd[axis + 1] // maximum(gcd, 1), 1))
            k.assign(self.inverse[axis], (factor + self.period[axis]) % self.period[axis])

    def _euclid(self, a: Expr, b: Expr) -> tuple[Expr, Expr]:
        """gcd(a, b), and a factor x with a * x = gcd modulo b."""
        k = self.k
        value, other = k.var("value", a), k.var("other", b)
        factor, other_factor = k.var("factor", 1), k.var("other_factor", 0)
        with k.while_(other != 0):
            quotient = k.let("quotient", value // other)
            for current, following in ((value, other), (factor, other_factor)):
                rest = k.let("rest", current - quotient * following)
                k.assign(current, following)
                k.assign(following, rest)
        return value, factor

    def last_writer(self, address: Expr) -> _Source:
        source = _Source(self.k.var("found"), self.k.var("source"))
        self._search(0, address, as_int(0), source)
        return source

    def _search(self, n: int, left: Expr, offset: Expr, source: _Source) -> None:
        k, view = self.k, self.view
        if n == view.rank:
            k.assign(source.found, 1)
            k.assign(source.offset, offset)
            return
        stride, period, ascends = abs(view.dst_stride[n]), self.period[n], view.dst_stride[n] > 0
        left = left if n == 0 else k.let(f"left{n}", left)
        low = k.let(f"low{n}", ceil_div(maximum(left - self.reach[n + 1], 0), stride))
        high = k.let(f"high{n}", minimum(left // stride, view.extent[n] - 1))
        phase = k.let(f"phase{n}", left // maximum(self.gcd[n], 1) % period * self.inverse[n] % period)
        highest, lowest = (
            high - (high + period - phase) % period,
            low + (phase + period - low % period) % period,
        )
        step = k.var(f"step{n}", select(ascends, highest, lowest))
        with k.while_(~source.found & (step >= low) & (step <= high)):
            index = k.let(f"index{n}", select(ascends, step, view.extent[n] - 1 - step))
            self._search(n + 1, left - step * stride, offset + index * view.src_stride[n], source)
            k.assign(step, select(ascends, step - period, step + period))
