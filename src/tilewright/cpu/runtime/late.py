"""Records with sizes that bind late: writing them in Python, and filling them in, natively, for each call.

A call has an array of *words*: see `Base`. A `Source` is one of them plus a constant. Sizes become a list of
`SizeOperation`s, each of which adds a word. A table that holds a size, or the address of such a table, is
*late*: each call builds its own copy in its workspace, from a source for each entry. So nothing is kept for
any size, and threads may run one program at different sizes.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewright.cpu.builder import Pointer, Value, convert
from tilewright.cpu.runtime.records import Base, Launch
from tilewright.ir.dtypes import FLOAT64, INT64
from tilewright.ir.sizes import Dim, Size
from tilewright.ir.sizes.expressions import Atom
from tilewright.runtime.arrays import NDArray


class Source(NamedTuple):
    word: int
    addend: int = 0

    @classmethod
    def argument(cls, position: int) -> "Source":
        return cls(Base.FIRST_ARGUMENT + position)


Entry: TypeAlias = int | Source  # an integer may be a size


class SizeOperation(IntEnum):
    """Each has two sources. Divisors are positive, and quotients round down."""

    ADD = 0
    MULTIPLY = 1
    MINIMUM = 2
    MAXIMUM = 3
    AS_FLOAT = 4  # the bits of the first, converted to float64
    QUOTIENT = 5
    REMAINDER = 6


_FUNCTIONS = {
    "min": SizeOperation.MINIMUM,
    "max": SizeOperation.MAXIMUM,
    "//": SizeOperation.QUOTIENT,
    "%": SizeOperation.REMAINDER,
}
_OPERATION_WORDS = 5


class _Words(NDArray):
    pinned: list[object]


class Record:
    """Writes a `Launch`, and keeps alive the code and the tables whose addresses that holds.

    The launch's arguments are `buffer_count` buffers, a value for each of `dims`, and `scalar_count` scalars.
    """

    def __init__(self, buffer_count: int, dims: Sequence[Dim], scalar_count: int) -> None:
        self._buffer_count = buffer_count
        self._argument_count = buffer_count + len(dims) + scalar_count
        self._pinned: list[object] = []
        self._atoms: dict[Atom, Source] = {x: Source.argument(buffer_count + i) for i, x in enumerate(dims)}
        self._results: dict[tuple[int, ...], Source] = {}  # of each operation, in order
        self._sizes: dict[Size, Source] = {}
        self._late: list[Source] = []

    def pin(self, owner: object) -> None:
        self._pinned.append(owner)

    def table(self, entries: Sequence[Entry]) -> Entry:
        """Its address."""
        if any(isinstance(entry, Size | Source) for entry in entries):
            address = Source(Base.LATE_TABLES, 8 * len(self._late))
            self._late += map(self._source, entries)
            return address
        self.pin(array := np.array(entries, INT64))
        return array.ctypes.data

    def apply(self, operation: SizeOperation, left: Entry, right: Entry = 0) -> Source:
        spelling = operation, *self._source(left), *self._source(right)
        return self._results.setdefault(spelling, Source.argument(self._argument_count + len(self._results)))

    def greatest(self, sizes: Sequence[int]) -> Entry:
        result: Entry = max((size for size in sizes if not isinstance(size, Size)), default=0)
        for size in sizes:
            result = self.apply(SizeOperation.MAXIMUM, result, size) if isinstance(size, Size) else result
        return result

    def _source(self, entry: Entry) -> Source:
        if not isinstance(entry, Size):
            return entry if isinstance(entry, Source) else Source(Base.NULL, entry)
        if entry not in self._sizes:
            self._sizes[entry] = self._polynomial(entry)
        return self._sizes[entry]

    def _polynomial(self, size: Size) -> Source:
        total = None
        for atoms, coefficient in size.terms.items():
            if atoms:
                term, *factors = [*map(self._atom, atoms), *[self._source(coefficient)] * (coefficient != 1)]
                for factor in factors:
                    term = self.apply(SizeOperation.MULTIPLY, term, factor)
                total = term if total is None else self.apply(SizeOperation.ADD, total, term)
        assert total is not None
        return Source(total.word, size.terms.get((), 0))

    def _atom(self, atom: Atom) -> Source:
        if atom not in self._atoms:
            assert not isinstance(atom, Dim), f"{atom} is given no value"
            self._atoms[atom] = self.apply(_FUNCTIONS[atom.function], *atom.arguments)
        return self._atoms[atom]

    def finish(self, plan: Sequence[Entry]) -> NDArray:
        """`plan` is a `Needs` record, and then a `StepRecord` for each step."""
        address = self._source(self.table(plan))
        fields = {
            Launch.BUFFER_COUNT: self._buffer_count,
            Launch.ARGUMENT_COUNT: self._argument_count,
            Launch.OPERATION_COUNT: len(self._results),
            Launch.OPERATIONS: self.table([word for spelling in self._results for word in spelling]),
            Launch.LATE_COUNT: len(self._late),
            Launch.LATE_SOURCES: self.table([word for source in self._late for word in source]),
            Launch.PLAN: self.table(address),
        }
        array = np.array([fields[name] for name in Launch], INT64).view(_Words)
        array.pinned = self._pinned
        return array


def word_count(launch: Pointer) -> Value:
    """Of a call's words and late tables together."""
    counts = Launch.ARGUMENT_COUNT, Launch.OPERATION_COUNT, Launch.LATE_COUNT
    return sum((launch.word(count).load() for count in counts), launch.builder.const(Base.FIRST_ARGUMENT))


def read(source: Pointer, words: Pointer) -> Value:
    return words.word(source.load()).load() + source.word(1).load()


def fill_in(launch: Pointer, words: Pointer) -> Pointer:
    """Given the arguments' words, add the others and the late tables. Returns the plan."""
    b = launch.builder
    results = words.word(launch.word(Launch.ARGUMENT_COUNT).load() + Base.FIRST_ARGUMENT)
    operation_count = launch.word(Launch.OPERATION_COUNT).load()
    operations, sources = (launch.word(x).load_pointer() for x in (Launch.OPERATIONS, Launch.LATE_SOURCES))
    tables = results.word(operation_count)
    words.word(Base.NULL).store(b.const(0))
    words.word(Base.LATE_TABLES).store(tables.address)
    with b.loop(0, operation_count) as number:
        spelling = operations.word(number * _OPERATION_WORDS)
        left, right = (read(spelling.word(position), words) for position in (1, 3))
        results.word(number).store(_computed(spelling.load(), left, right))
    with b.loop(0, launch.word(Launch.LATE_COUNT).load()) as number:
        tables.word(number).store(read(sources.word(2 * number), words))
    return b.pointer_at(read(launch.word(Launch.PLAN).load_pointer(), words))


def _computed(operation: Value, left: Value, right: Value) -> Value:
    b = left.builder
    result = b.var(left + right)
    for candidate, value in (
        (SizeOperation.MULTIPLY, left * right),
        (SizeOperation.MINIMUM, b.minimum(left, right)),
        (SizeOperation.MAXIMUM, b.maximum(left, right)),
        (SizeOperation.AS_FLOAT, convert(left, FLOAT64).bitcast(INT64)),
    ):
        result.value = b.select(operation.eq(candidate), value, result.value)
    with b.when(operation >= SizeOperation.QUOTIENT):
        divisor = b.maximum(right, 1)
        quotient = left // divisor - convert(left % divisor < 0, INT64)
        result.value = b.select(operation.eq(SizeOperation.QUOTIENT), quotient, left - quotient * divisor)
    return result.value
