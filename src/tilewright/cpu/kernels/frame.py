"""A kernel's view of its launch: operands, parameters, its share of the work, and scratch memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright.cpu.builder import Int, Module, Pointer, Value, Var
from tilewright.cpu.runtime.records import Fault
from tilewright.ir.axes import Axis
from tilewright.ir.dtypes import INT64, DType
from tilewright.ir.integers import ceil_div
from tilewright.ir.layout import MAX_RANK
from tilewright.ir.sizes import same

ENTRY_POINT = "kernel"

_MAX_NEST_RANK = 2 * MAX_RANK  # blocking may split every axis in two


class Frame:
    """The function that every routine fills in. It must do work items `begin` to `end`, and only those.

    `scratch` belongs to the running thread, and `shared` to all the stages and threads of one launch.
    Both are page-aligned, and hold rubbish when the launch begins. `resumes` is true if this thread has
    already done other items of the stage, and so finds its scratch as it left it.
    """

    def __init__(self, module: Module) -> None:
        self.builder = module.function(ENTRY_POINT, "ppiippi")
        arguments = self.builder.arguments
        for argument, name in zip(
            arguments, ("params", "operands", "begin", "end", "scratch", "shared", "chunks_done"), strict=True
        ):
            argument.ir.name = name
        self._params: Pointer = arguments[0]
        self.operands: Pointer = arguments[1]
        self.begin: Value = arguments[2]
        self.end: Value = arguments[3]
        self.scratch: Pointer = arguments[4]
        self.shared: Pointer = arguments[5]
        self.resumes: Value = arguments[6] > 0
        self.param_names: list[str] = []

    def operand(self, index: Int) -> Pointer:
        """One of the step's buffers, with the kernel's offset for it already added."""
        return self.operands.word(index).load_pointer()

    def scalar(self, index: int, dtype: DType) -> Value:
        """One of the step's scalars, float64 or int64. They are numbered on from its buffers."""
        return self.operands.word(index).load(dtype)

    def param(self, name: str, dtype: DType = INT64) -> Value:
        """The number that the stage's parameters give this name. Ask outside hot loops."""
        value = self._slot(name).load(dtype)
        value.ir.name = name
        return value

    def table(self, name: str) -> Pointer:
        """The int64 array that the stage's parameters give this name."""
        return self._slot(name).load_pointer()

    def call(self, name: str, words: Sequence[Value | Pointer]) -> None:
        """Run the `Helper` that the stage's parameters give this name. It finds `words` as its operands."""
        b = self.builder
        helper, operands = self.table(name), b.stack(8 * len(words))
        for index, word in enumerate(words):
            operands.word(index).store(word.address if isinstance(word, Pointer) else word)
        b.call(helper.load_pointer(), helper.word(1), operands, 0, 0, self.scratch, self.shared, 0)

    def report_bad_index(self, index: Value, extent: Value) -> None:
        """Have the launch raise once this stage has ended. Until then the kernel must stay in its arrays."""
        with self.builder.when(self.shared.word(Fault.HAS_BAD_INDEX).compare_and_swap(0, 1)):
            self.shared.word(Fault.BAD_INDEX).store(index)
            self.shared.word(Fault.EXTENT).store(extent)

    def _slot(self, name: str) -> Pointer:
        if name not in self.param_names:
            self.param_names.append(name)
        return self._params.word(self.param_names.index(name))

    def nest(self, name: str, operand_count: int) -> "Nest":
        """The loop nest whose parameter `nest_table` made."""
        return Nest(self.table(name), operand_count)


def nest_table(axes: Sequence[Axis], operand_count: int) -> list[int]:
    """Axes, slowest first, as the parameter of a `Nest`: their number, then a row each, fastest first."""
    rows = [axis for axis in reversed(axes) if not same(axis.extent, 1)] or [Axis(1, (0,) * operand_count)]
    return [len(rows), *(word for axis in rows for word in (axis.extent, *axis.strides))]


def pieces_of(outer: Sequence[Axis], inner: Axis, piece: int) -> list[Axis]:
    """Axes whose trips are pieces of `inner`. Before the offsets, they count where a piece starts."""
    cut = Axis(ceil_div(inner.extent, piece), (piece, *(piece * stride for stride in inner.strides)))
    return [*(Axis(axis.extent, (0, *axis.strides)) for axis in outer), cut]


class Nest:
    """Loops whose number, extents and strides come at run time, so that one kernel serves every rank.

    Each trip yields an offset per operand. To learn a coordinate, add an operand whose stride is 1 on
    that axis and 0 on the others.
    """

    def __init__(self, table: Pointer, operand_count: int) -> None:
        self._builder = table.builder
        self._table = table
        self._operand_count = operand_count

    def _axis(self, level: Int) -> tuple[Value, list[Value]]:
        row = self._table.word(level * (1 + self._operand_count) + 1)
        return row.load(), [row.word(1 + operand).load() for operand in range(self._operand_count)]

    def locate(self, trip: Int, coordinates: Pointer | None = None) -> list[Value]:
        """The offsets of one trip, at the price of a division per axis."""
        b = self._builder
        offsets = [b.var(0) for _ in range(self._operand_count)]
        rest = b.var(trip)
        with b.loop(0, self._table.load()) as level:
            extent, strides = self._axis(level)
            coordinate = rest.value % extent
            rest.value //= extent
            _advance(offsets, [coordinate * stride for stride in strides])
            if coordinates is not None:
                coordinates.word(level).store(coordinate)
        return [offset.value for offset in offsets]

    @contextmanager
    def walk(self, begin: Int, end: Int) -> Iterator[list[Value]]:
        """Loop over trips `begin` to `end`, stepping like an odometer."""
        b = self._builder
        coordinates = b.stack(8 * _MAX_NEST_RANK)
        offsets = [b.var(offset) for offset in self.locate(begin, coordinates)]
        extent, strides = self._axis(0)
        until_carry = b.var(extent - coordinates.load())
        with b.loop(begin, end):
            yield [offset.value for offset in offsets]
            _advance(offsets, strides)
            until_carry.value -= 1
            with b.when(until_carry.value.eq(0), likely=False):
                until_carry.value = extent
                _advance(offsets, [-extent * stride for stride in strides])
                self._carry(offsets, coordinates)

    def _carry(self, offsets: list[Var[Value]], coordinates: Pointer) -> None:
        b = self._builder
        rank, level = self._table.load(), b.var(1)
        with b.loop_while(lambda: level.value < rank):
            extent, strides = self._axis(level.value)
            place = coordinates.word(level.value)
            stepped = place.load() + 1
            wraps = stepped.eq(extent)
            place.store(b.select(wraps, 0, stepped))
            _advance(offsets, [b.select(wraps, 1 - extent, 1) * stride for stride in strides])
            level.value = b.select(wraps, level.value + 1, rank)


def _advance(offsets: list[Var[Value]], steps: list[Value]) -> None:
    for offset, step in zip(offsets, steps, strict=True):
        offset.value += step
