"""A built-in function that sums up NumPy arrays in one bytes object, several times quicker than Python can.

Calls with equal fingerprints have equal shapes, strides, flags and dtype objects, and the same ones of their
arrays have an address range that meets another's. Whatever was checked for one so holds for the other, as
long as those dtype objects live. For anything but a few plain arrays the function returns None.
"""

from tilewright.cpu.builder import Module, Pointer, Value, Var, convert
from tilewright.cpu.runtime import objects
from tilewright.cpu.runtime.pool import field
from tilewright.cpu.runtime.records import Pool
from tilewright.ir.dtypes import INT32, INT64
from tilewright.ir.layout import MAX_RANK

FINGERPRINT_SYMBOL = "fingerprint"

_MAX_ARRAYS = 16


def emit_fingerprint(module: Module) -> None:
    b = module.function(FINGERPRINT_SYMBOL, "ppi", returns=True)
    _, arguments, count = b.arguments
    words, ranges = b.stack(8 * _MAX_ARRAYS * (2 * MAX_RANK + 4)), b.stack(16 * _MAX_ARRAYS)
    cursor = Var(words)

    with b.loop(0, count) as index:
        array = arguments.word(index).load_pointer()
        is_plain = (array + objects.TYPE_OFFSET).load().eq(field(b, Pool.ARRAY_TYPE).load())
        with b.when(~is_plain | (count > _MAX_ARRAYS)):
            b.call("Py_IncRef", none := field(b, Pool.NONE).load())
            b.ret(none)
        for position, address in enumerate(_describe(array, cursor)):
            ranges.word(2 * index + position).store(address)

    with b.loop(0, count) as index:
        meets = b.var(0)
        with b.loop(0, count) as other:
            start = b.maximum(ranges.word(2 * index).load(), ranges.word(2 * other).load())
            stop = b.minimum(ranges.word(2 * index + 1).load(), ranges.word(2 * other + 1).load())
            meets.value |= convert((start < stop) & index.ne(other), INT64)
        _append(cursor, meets.value)
    b.finish(b.call("PyBytes_FromStringAndSize", words, cursor.value.address - words.address))


def _append(cursor: Var[Pointer], *words: Value) -> None:
    for word in words:
        cursor.value.store(word)
        cursor.value += 8


def _describe(array: Pointer, cursor: Var[Pointer]) -> tuple[Value, Value]:
    """Append an array's words, and return its half-open range of addresses."""
    b = array.builder
    rank, flags = (
        convert((array + x).load(INT32), INT64) for x in (objects.RANK_OFFSET, objects.FLAGS_OFFSET)
    )
    dtype, shape, strides = (
        (array + x).load_pointer()
        for x in (objects.DTYPE_OFFSET, objects.SHAPE_OFFSET, objects.STRIDES_OFFSET)
    )
    _append(cursor, rank, flags, dtype.address)
    start = b.var((array + objects.DATA_OFFSET).load())
    stop, least_extent = b.var(start.value + (dtype + objects.ITEMSIZE_OFFSET).load()), b.var(1)
    with b.loop(0, rank) as axis:
        extent, stride = shape.word(axis).load(), strides.word(axis).load()
        _append(cursor, extent, stride)
        start.value += b.minimum((extent - 1) * stride, 0)
        stop.value += b.maximum((extent - 1) * stride, 0)
        least_extent.value = b.minimum(least_extent.value, extent)
    return start.value, b.select(least_extent.value > 0, stop.value, start.value)
