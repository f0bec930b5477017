"""The micro-kernel for matrices so small that several rows of the result, or several results, fill a vector.

Each term of the sums is a product of two vectors, shuffled so that every lane meets its own factors.
The shuffles are parameters, so one routine serves every such shape.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.cpu.builder import Pointer, Value, Var, convert, look_up
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.kernel import Helper, Param
from tilewright.cpu.kernels.matmul.axes import last_batch, view_strides
from tilewright.cpu.kernels.matmul.views import Product
from tilewright.ir.choice import Ineligible
from tilewright.ir.dtypes import INT32, INT64, DType
from tilewright.ir.integers import ceil_div
from tilewright.ir.matmul import Matmul
from tilewright.ir.sizes import Size, typical
from tilewright.ir.view import View

MAX_VECTORS = 4

# With one vector and so few terms, a loop over them would take a quarter of the time.
_UNROLLED_DEPTHS = (2, 3, 4)


@dataclass(frozen=True)
class Tiny:
    """Does a `Product` of whole matrices, in steps that yield `vectors` vectors of results.

    All operands are read in their own dtypes. Each load is of a *window*: the run of elements that holds all
    that one vector needs of an operand.
    """

    sums: DType
    a: DType
    b: DType
    addend: DType
    result: DType
    vectors: int
    unrolled_depth: int | None

    def emit(self, frame: Frame) -> None:
        b, whole = frame.builder, Product.received(frame)
        step = frame.param("step_matrices")
        full = whole.matrices - whole.matrices % step
        # The last step may hold fewer matrices, and so has shorter windows.
        with b.loop(0, 2) as is_last:
            start, stop = b.select(is_last.eq(0), 0, full), b.select(is_last.eq(0), full, whole.matrices)
            self._run(frame, whole, start, stop, step)

    def _run(self, frame: Frame, whole: Product, start: Value, stop: Value, step: Value) -> None:
        b, vectors = frame.builder, range(self.vectors)
        lanes = b.isa.lanes(self.sums)
        indices = {
            name: frame.table(f"{name}_indices").load(INT32, b.isa.lanes(INT32))
            for name in ("a", "b", "addend")
        }
        a_index_step = convert(frame.param("a_index_step"), INT32)
        step_rows, further_matrices = frame.param("step_rows"), b.minimum(step, stop - start) - 1

        def window(name: str, vector: int = 0) -> Value:
            further_rows = b.minimum(step_rows, whole.rows - step_rows * vector) - 1
            matrix, row, last = (frame.table(f"{name}_window").word(index).load() for index in range(3))
            return further_matrices * matrix + further_rows * row + last

        def load(place: Pointer, dtype: DType, count: Value) -> Value:
            return convert(place.load(dtype, lanes, count), self.sums)

        windows = {name: [window(name, vector) for vector in vectors] for name in ("c", "a", "addend")}
        b_window = window("b")
        with b.loop(start, stop, step) as matrix:
            a_vectors = [
                load(whole.a.at(matrix=matrix, row=step_rows * vector).base, self.a, windows["a"][vector])
                for vector in vectors
            ]
            sums = [Var(b.const(0, self.sums, lanes)) for _ in vectors]
            a_indices, b_row = Var(indices["a"]), Var(whole.b.at(matrix=matrix).base)
            for _ in self._terms(whole.depth):
                b_vector = look_up(load(b_row.value, self.b, b_window), indices["b"])
                for total, a_vector in zip(sums, a_vectors, strict=True):
                    total.value = b.fma(look_up(a_vector, a_indices.value), b_vector, total.value)
                a_indices.value += a_index_step
                b_row.value += whole.b.row_stride
            with b.when(whole.has_addend):
                for vector, total in enumerate(sums):
                    place = whole.addend.at(matrix=matrix, row=step_rows * vector).base
                    addend = load(place, self.addend, windows["addend"][vector])
                    total.value += look_up(addend, indices["addend"])
            for vector, total in enumerate(sums):
                place = whole.c.at(matrix=matrix, row=step_rows * vector).base
                place.store(convert(total.value, self.result), windows["c"][vector])

    def _terms(self, depth: Value) -> Iterator[object]:
        """Build a loop's body once inside a loop, or once for each term."""
        if self.unrolled_depth is None:
            with depth.builder.loop(0, depth) as term:
                yield term
        else:
            yield from range(self.unrolled_depth)


class Trip(NamedTuple):
    """What one trip of `Tiny` does: `matrices` along the last batch axis, `rows` of each to a vector."""

    matrices: int
    rows: int
    vectors: int


def tiny_step(work: Matmul, lanes: int) -> Trip:
    """The largest step whose windows all fit in a vector."""
    if not work.k or max(work.n, work.k) > lanes:
        raise Ineligible("the matrices do not fit in a few vectors")
    for x in work.views:
        if any(isinstance(s, Size) or s < 0 or s % x.dtype.itemsize for s in view_strides(x)):
            raise Ineligible("a stride is negative, or not a fixed and whole number of elements")
    windows = _windows(work)

    def fits(matrices: int, rows: int) -> bool:
        # Whatever lies in out's window is overwritten, so it must hold results alone, in order.
        matrix, row, column, _ = windows["c"]
        in_order = column == 1 and (rows == 1 or row == work.n) and (matrices == 1 or matrix == rows * work.n)
        return in_order and all(window.length(matrices, rows) <= lanes for window in windows.values())

    rows = next((rows for rows in range(min(work.m, lanes), 0, -1) if fits(1, rows)), 0)
    if rows * MAX_VECTORS < work.m:
        raise Ineligible("the matrices do not fit in a few vectors")
    most = min(typical(last_batch(work)), lanes) if rows == work.m else 1
    matrices = next(matrices for matrices in range(most, 0, -1) if fits(matrices, rows))
    return Trip(matrices, rows, ceil_div(work.m, rows))


def tiny_helper(work: Matmul, step: Trip, sums: DType, lanes: int) -> Helper:
    windows, pieces = _windows(work), sums.itemsize // INT32.itemsize
    places = list(np.ndindex(step.matrices, step.rows, work.n))
    places += [(0, 0, 0)] * (lanes - len(places))
    params: dict[str, Param] = {
        "step_matrices": step.matrices,
        "step_rows": step.rows,
        "a_index_step": work.a.column_stride // work.a.dtype.itemsize * pieces,
    }
    for name, window in windows.items():
        elements = np.array(places) @ window[:3]
        indices = (elements[:, None] * pieces + np.arange(pieces)).astype(INT32)
        params[f"{name}_indices"] = indices.ravel().view(INT64).tolist()
        params[f"{name}_window"] = (window.matrix, window.row, window.row_length)
    addend = (work.bias or work.out).dtype
    depth = work.k if step.vectors == 1 and work.k in _UNROLLED_DEPTHS else None
    return Helper(Tiny(sums, work.a.dtype, work.b.dtype, addend, work.out.dtype, step.vectors, depth), params)


class _Window(NamedTuple):
    """How many elements an operand moves on for each step along the result's axes."""

    matrix: int
    row: int
    column: int
    row_length: int

    def length(self, matrices: int, rows: int) -> int:
        return (matrices - 1) * self.matrix + (rows - 1) * self.row + self.row_length


def _windows(work: Matmul) -> dict[str, _Window]:
    def window(x: View, columns: int) -> _Window:
        matrix, row, column = (stride // x.dtype.itemsize for stride in view_strides(x))
        return _Window(matrix, row, column, (columns - 1) * column + 1)

    return {
        "c": window(work.out, work.n),
        "a": window(work.a, work.k)._replace(column=0),
        "b": window(work.b, work.n)._replace(row=0),
        "addend": window(work.bias or work.out, work.n),
    }
