"""The part of a fused kernel that both templates share: the walk over blocks, and the row steps.

A row is reduced in *segments*, whose length depends on nothing but the kernel. Each leaves one partial
result, and the row step adds those up in order, with compensation. So accuracy does not decay with the
row's length, and a row's segments may be dealt to any number of threads without changing a bit.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from tilewright.cpu.builder import Int, Pointer, Value, Var, convert, fold
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.fused import arithmetic, division, leaves
from tilewright.cpu.kernels.fused.leaves import LaneSite
from tilewright.cpu.kernels.fused.recipe import Access, Recipe
from tilewright.cpu.kernels.indices import IndexedAxis
from tilewright.cpu.machine import CACHE_LINE_BYTES
from tilewright.ir.dtypes import BOOL, FLOAT64, FLOATS, INT64
from tilewright.ir.mapreduce import Level
from tilewright.ir.ops import ACCESSES, REDUCTIONS, Op


class BlockField(IntEnum):
    """What the nest of work items counts besides the operands' offsets, which follow."""

    FIRST_ROW = 0  # along the innermost kept axis
    FIRST_SEGMENT = 1
    SHARED_OFFSET = 2


class RunField(IntEnum):
    """The same for the nest of runs, the stretches of a row along its innermost axis."""

    START = 0
    POSITION = 1  # in a buffer that holds the whole row


class Run(NamedTuple):
    pointers: list[Pointer]  # to each operand's first element of it, in the block's first row
    length: Value
    position: Value


class Emitter(ABC):
    """A template says how a sweep goes. `is_nested` is for rows of several axes."""

    # Of the block at hand.
    pointers: list[Pointer]
    row_count: Value
    arrays: Pointer  # one per slot, then the partials of each segment

    def __init__(self, frame: Frame, recipe: Recipe, is_nested: bool) -> None:
        self.frame, self.recipe, self.is_nested = frame, recipe, is_nested
        self.b = frame.builder
        self.lanes = recipe.lanes(self.b.isa)
        operands = range(len(recipe.accesses))
        self.row_strides = [frame.table("row_strides").word(i).load() for i in operands]
        self.run_strides = [frame.table("run_strides").word(i).load() for i in operands]
        self.array_bytes: Int = frame.param("array_bytes")
        self.segments, self.segment_length = frame.param("segments"), frame.param("segment_length")
        self.run_elems = frame.param("run_elems")
        self.buffer_bytes = frame.param("buffer_bytes")
        self.buffers = frame.scratch + frame.param("buffers_offset")
        self.streams = frame.param("streams").ne(0)
        self.indexed_axes = {
            x.slot: [IndexedAxis(frame, x.slot, position) for position in range(len(x.args))]
            for x in recipe.body
            if x.op is Op.GATHER
        }
        self.uniforms: dict[int, Value] = {}
        self._divisors: dict[int, division.Divisor] = {}
        uniforms = [v for v, instruction in enumerate(recipe.body) if instruction.level is Level.UNIFORM]
        self.uniforms = self.evaluate(uniforms, 1, self._uniform_leaf)
        divisors = {x.args[1] for x in recipe.body if arithmetic.is_integer_division(x.op, x.dtype)}
        self._divisors = {v: division.Divisor(self.uniforms[v]) for v in uniforms if v in divisors}

    @abstractmethod
    def sweep(self, sweep: int, segment: Value) -> None:
        """Take the block's rows through one segment. Leave each reduction's result in `partial`."""

    def begin_block(self) -> None:  # noqa: B027 (optional)
        pass

    def emit(self) -> None:
        b, frame, recipe = self.b, self.frame, self.recipe
        block_rows, axis_rows, is_split = map(frame.param, ("block_rows", "axis_rows", "is_split"))
        first_step, last_step, item_segments = map(
            frame.param, ("first_step", "last_step", "segments_per_item")
        )
        bases = [frame.operand(operand) for operand in range(len(recipe.accesses))]
        with frame.nest("items", len(BlockField) + len(bases)).walk(frame.begin, frame.end) as fields:
            self.pointers = [
                base + offset for base, offset in zip(bases, fields[len(BlockField) :], strict=True)
            ]
            self.row_count = b.minimum(block_rows, axis_rows - fields[BlockField.FIRST_ROW])
            shared = frame.shared + fields[BlockField.SHARED_OFFSET]
            self.arrays = b.pointer_at(b.select(is_split.ne(0), shared.address, frame.scratch.address))
            first = fields[BlockField.FIRST_SEGMENT]
            end = b.minimum(first + item_segments, self.segments)
            self.begin_block()
            for step in recipe.steps:
                with b.when((first_step <= step) & (last_step >= step)):
                    if step % 2 == 0:
                        self._row_step(step // 2)
                        continue
                    with b.loop(first, end) as segment:
                        self.sweep(step // 2, segment)
        with b.when(self.streams):
            b.fence()

    def evaluate(
        self, values: Sequence[int], lanes: int, leaf: Callable[[int], Value | LaneSite | None]
    ) -> dict[int, Value]:
        """Compute `values` in order. `leaf` gives those at hand or in memory, and None for the rest."""
        known = dict(self.uniforms)
        for value in values:
            op, dtype, _, args, _ = self.recipe.body[value]
            found = known[value] if value in known else leaf(value)
            if isinstance(found, LaneSite):
                found = self._read(value, found, lanes, known)
            elif found is None and value in self.recipe.same:
                found = arithmetic.apply(op, dtype, *(known[arg].lane(0) for arg in args))
            elif found is None:
                operands = (known[arg].splat(lanes) for arg in args)
                found = arithmetic.apply(op, dtype, *operands, divisor=self._divisors.get(args[-1]))
            known[value] = found.splat(lanes)
        return known

    def _uniform_leaf(self, value: int) -> Value | None:
        op, dtype, _, args, slot = self.recipe.body[value]
        if args:
            return None
        if op is Op.CONSTANT:
            return leaves.constant(self.frame, self.recipe.body[value])
        return convert(self.frame.scalar(len(self.recipe.accesses) + slot, leaves.word_dtype(dtype)), dtype)

    # Memory

    def _read(self, value: int, site: LaneSite, lanes: int, known: dict[int, Value]) -> Value:
        b, (op, dtype, _, args, operand) = self.b, self.recipe.body[value]
        (pointer, stride_bytes, count), access = site, self.recipe.accesses[operand]
        if op is Op.IOTA:
            return leaves.iota(site, dtype, 1 if access is Access.SAME else lanes)
        apart = []
        for axis, arg in zip(self.indexed_axes.get(operand, ()), args, strict=True):
            index = known[arg].lane(0) if arg in self.recipe.same else known[arg]
            axis.check(index, count)
            if index.lanes == 1:
                pointer += axis.offset_bytes(index)
            else:
                apart.append(axis.offset_bytes(index))
        if apart:
            if access is not Access.SAME:
                lane = b.vector(range(lanes), INT64)
                apart.append((lane if count is None else b.minimum(lane, count - 1)) * stride_bytes)
            return pointer.gather_at(dtype, fold(apart, operator.add))
        return leaves.load(LaneSite(pointer, stride_bytes, count), access, dtype, lanes)

    def _store(
        self, operand: int, vector: Value, pointer: Pointer, stride_bytes: Value, count: Value | None
    ) -> None:
        if self.recipe.accesses[operand] is Access.DENSE:
            pointer.store(vector, count)
        else:
            pointer.scatter(vector, stride_bytes, count)

    def lines(self, operand: int, first: Pointer, lanes: int) -> list[Pointer]:
        """What to prefetch for a vector: an address in each of its cache lines, if it has no gaps."""
        is_dense = self.recipe.accesses[operand] is Access.DENSE
        size_bytes = lanes * self.recipe.operands[operand].dtype.itemsize * is_dense
        return [first + offset for offset in range(0, size_bytes, CACHE_LINE_BYTES)]

    def may_stream(self, aligned: list[Value], lanes: int, min_bytes: int) -> Value | None:
        """Whether elements go around the caches, given what must be multiples of a line. None for never."""
        for operand in self.recipe.stores_at(Level.ELEMENT):
            dtype = self.recipe.operands[operand].dtype
            if (
                self.recipe.accesses[operand] is not Access.DENSE
                or dtype == BOOL
                or dtype.itemsize * lanes < min_bytes
            ):
                return None
        return self.streams & (fold(aligned, operator.or_) & CACHE_LINE_BYTES - 1).eq(0) if aligned else None

    def store_elements(
        self,
        known: dict[int, Value],
        places: dict[int, Pointer],
        strides_bytes: list[Value],
        count: Value | None,
        streams: Value | None = None,
    ) -> None:
        """Store a vector to each operand of `places`."""
        for is_streamed in [False] if streams is None else self.b.either(streams):
            for operand, pointer in places.items():
                vector = known[self.recipe.stores[operand]]
                if not is_streamed:
                    self._store(operand, vector, pointer, strides_bytes[operand], count)
                    continue
                for index, part in enumerate(vector.parts(min(vector.lanes, self.b.isa.lanes(vector.dtype)))):
                    (pointer + index * self.b.isa.vector_bytes).stream(part)

    def slot(self, value: int, row: Int) -> Pointer:
        return (
            self.arrays
            + self.array_bytes * self.recipe.slots[value]
            + row * self.recipe.body[value].dtype.itemsize
        )

    def partial(self, reduction: int, position: int, segment: Int, row: Int) -> Pointer:
        """`position` is the reduction's place among those of its sweep."""
        array = segment * self.recipe.partials_per_segment + (len(self.recipe.slots) + position)
        return self.arrays + self.array_bytes * array + row * self.recipe.body[reduction].dtype.itemsize

    def buffer(self, value: int, position: Int) -> Pointer:
        """Where a cached or stashed value has this element."""
        number = (self.recipe.cached + self.recipe.stashed).index(value)
        return self.buffers + self.buffer_bytes * number + position * self.recipe.body[value].dtype.itemsize

    def identity(self, reduction: int, lanes: int) -> Value:
        op, dtype, *_ = self.recipe.body[reduction]
        return self.b.const(op.identity(dtype), dtype, lanes)

    def combiner(self, reduction: int) -> Callable[[Value, Value], Value]:
        return arithmetic.combiner(self.recipe.body[reduction].op)

    def accumulated(self, reduction: int, known: dict[int, Value], total: Value) -> Value:
        if (root := self.recipe.squared(reduction)) is not None:
            return self.b.fma(known[root], known[root], total)
        return self.combiner(reduction)(known[self.recipe.body[reduction].args[0]], total)

    @contextmanager
    def runs(self, segment: Value) -> Iterator[Run]:
        """Loop over a segment's runs. `segment_length` counts elements or, in a nested row, runs."""
        b, start = self.b, segment * self.segment_length
        if not self.is_nested:
            pointers = [
                pointer + start * step for pointer, step in zip(self.pointers, self.run_strides, strict=True)
            ]
            yield Run(pointers, b.minimum(self.segment_length, self.run_elems - start), start)
            return
        max_length, runs = self.frame.param("max_run_elems"), self.frame.param("run_count")
        nest = self.frame.nest("runs", len(RunField) + len(self.pointers))
        with nest.walk(start, b.minimum(start + self.segment_length, runs)) as fields:
            pointers = [p + offset for p, offset in zip(self.pointers, fields[len(RunField) :], strict=True)]
            yield Run(
                pointers,
                b.minimum(max_length, self.run_elems - fields[RunField.START]),
                fields[RunField.POSITION],
            )

    # Row steps

    def _row_step(self, step: int) -> None:
        for values in filter(None, self.recipe.row_loops(step)):
            with self.b.loop(0, self.row_count, self.lanes) as row:
                self._row_vector(step, values, row)

    def _row_vector(self, step: int, values: list[int], row: Value) -> None:
        body, count = self.recipe.body, self.row_count - row
        earlier = {arg for value in values if body[value].op not in REDUCTIONS for arg in body[value].args}

        def leaf(value: int) -> Value | LaneSite | None:
            op, dtype, _, _, operand = body[value]
            if value not in values:
                return self.slot(value, row).load(dtype, self.lanes)
            if op in ACCESSES:
                stride = self.row_strides[operand]
                return LaneSite(self.pointers[operand] + row * stride, stride, count)
            return (
                self._total(value, self.recipe.reductions(step - 1).index(value), row)
                if op in REDUCTIONS
                else None
            )

        known = self.evaluate([*sorted(earlier.difference(values)), *values], self.lanes, leaf)
        for value in values:
            if value in self.recipe.slots:
                self.slot(value, row).store(known[value])
        for operand, value in self.recipe.stores_at(Level.ROW).items():
            if value in values:
                stride = self.row_strides[operand]
                self._store(operand, known[value], self.pointers[operand] + row * stride, stride, count)

    def _total(self, reduction: int, position: int, row: Value) -> Value:
        b, (op, dtype, *_) = self.b, self.recipe.body[reduction]

        def partial(segment: Int) -> Value:
            return self.partial(reduction, position, segment, row).load(dtype, self.lanes)

        def finished(total: Value) -> Value:
            return total / convert(self.frame.param("row_elems"), total.dtype) if op is Op.MEAN else total

        result = Var(partial(0))
        if dtype not in FLOATS or op not in (Op.SUM, Op.MEAN):
            with b.loop(1, self.segments) as segment:
                result.value = self.combiner(reduction)(partial(segment), result.value)
            return result.value
        for is_short in b.either(self.segments.eq(1)):
            if is_short:
                result.value = finished(result.value)
                continue
            total, lost = Var(convert(result.value, FLOAT64)), Var(b.const(0, FLOAT64, self.lanes))
            with b.loop(1, self.segments) as segment:
                before, term = total.value, convert(partial(segment), FLOAT64)
                total.value = before + term
                if dtype == FLOAT64:  # Knuth's two-sum; float32 has all the room it needs in float64
                    added = total.value - before
                    lost.value += (before - (total.value - added)) + (term - added)
            is_finite = b.intrinsic("fabs", lost.value) < math.inf
            result.value = convert(finished(total.value + b.select(is_finite, lost.value, 0.0)), dtype)
        return result.value
