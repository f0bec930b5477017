"""Tile programs that between them make every call of the language which no template is sure to make.

Each takes an input and an output of `COUNT` float32 elements, and is judged against the simulator.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from tilewright import ascend as asc
from tilewright.ascend.language.isa.atomics import Atomic
from tilewright.ascend.language.isa.compare import COMPARISONS
from tilewright.ascend.language.isa.vf.statements import Register

COUNT = 4096
_ROW = 64


class _Probe:
    """The input in UB, and rows of the output to give out."""

    def __init__(self, k: asc.Builder) -> None:
        self.k = k
        self.gm = k.input("x", np.float32, COUNT)
        self.a, self.results = k.buffer("a", np.float32, COUNT), k.buffer("results", np.float32, COUNT)
        self.b = self.a[COUNT // 2]
        self._rows = iter(range(0, COUNT, _ROW))
        asc.data_copy(self.a, self.gm, COUNT)
        asc.duplicate(self.results, 0.0, COUNT)

    def row(self) -> asc.Tensor:
        return self.results[next(self._rows)]

    def scratch(self, dtype: DTypeLike, rows: int = 1) -> asc.Tensor:
        return self.k.buffer("scratch", dtype, rows * _ROW)


def _arithmetic(p: _Probe) -> None:
    precise = [asc.precise_div] if p.k.chip.has_vector_registers else []
    for binary in (asc.add, asc.sub, asc.mul, asc.div, asc.max_, asc.min_, *precise):
        binary(p.row(), p.a, p.b, 61)
        binary(p.row(), p.a, p.b, asc.Repeats(13, 3, (2, 5, 1), (1, 1, 0)))
    for with_scalar in (asc.adds, asc.muls, asc.maxs, asc.mins):
        with_scalar(p.row(), p.a, 0.5, 61)
    for unary in (asc.abs_, asc.exp, asc.ln, asc.sqrt, asc.floor, asc.rint):
        unary(p.row(), p.a, 61)
    for bitwise in (asc.and_, asc.or_):
        row = p.row().view(np.uint16)
        bitwise(row, p.a.view(np.uint16), p.a.view(np.uint16), 122)
    total = p.row()
    asc.add(total, p.a, total, asc.Repeats(_ROW, 5, (0, 8, 0)))
    for kind in ("sum", "max", "min"):
        asc.reduce_repeat(p.row(), p.a, kind, 37, 9, 5)


def _conversions(p: _Probe) -> None:
    for path in (
        ["float16"],
        ["bfloat16"],
        ["int32"],
        ["float16", "int8", "float16"],
        ["float16", "uint8", "float16"],
    ):
        value = p.a
        for step in (*map(p.scratch, path), p.row()):
            asc.cast(step, value, 61)
            value = step


def _overflow(p: _Probe) -> None:
    """A chip that is set to saturate gives the largest float16 here, and not infinity."""
    large, narrow = p.scratch(np.float32), p.scratch(np.float16)
    asc.muls(large, p.a, 1e30, _ROW)
    asc.cast(narrow, large, _ROW)
    asc.cast(p.row(), narrow, _ROW)


def _moves(p: _Probe) -> None:
    asc.brcb(p.row(), p.a, 1)
    asc.set_value(p.row()[3], asc.get_value(p.a[5]) + asc.get_value(p.gm[7]))
    offsets = p.scratch(np.uint32)
    asc.duplicate(offsets, 12, _ROW)
    asc.gather(p.row(), p.a, offsets, 61, 64)
    asc.data_copy_pad(p.row(), p.gm[1], 12, block_count=2, src_stride=8, left_padding=2, padding_value=-7.0)
    if p.k.chip.has_flexible_dma:
        asc.data_copy_pad(p.row(), p.gm[1], 20, block_count=8, src_stride=-20, compact=True)
        asc.duplicate(p.row(), p.a, 61)


def _comparisons(p: _Probe) -> None:
    """Each byte of a mask is given out as a number."""
    mask, halves = p.scratch(np.uint8), p.scratch(np.float16)
    for symbol in COMPARISONS:
        for other in (p.b, 0.5):
            asc.compare(mask, p.a, symbol, other, 8 * _ROW)
            asc.cast(halves, mask, _ROW)
            asc.cast(p.row(), halves, _ROW)
        if p.k.chip.has_vector_registers:
            asc.where(p.row(), mask, p.a, p.b, 61)


def _transposition(p: _Probe) -> None:
    tile = p.scratch(np.float16, rows=4)
    asc.cast(tile, p.a, 4 * _ROW)
    asc.transpose(tile, tile)
    asc.cast(p.results, tile, 4 * _ROW)


def _register_formulas(f: asc.VectorFunction, a: Register, b: Register) -> Iterator[Register]:
    for binary in (f.add, f.sub, f.mul, f.div, f.max, f.min, f.exp_sub):
        yield binary(a, b)
    for with_scalar in (f.add, f.mul, f.max, f.min):
        yield with_scalar(a, 0.5)
    for unary in (f.abs, f.exp, f.ln, f.sqrt, f.floor, f.rint, f.duplicate):
        yield unary(a)
    for symbol in ("<", "<=", "==", "!="):
        yield f.select(f.compare(f.max(a, b), symbol, a), a, b)
    for dtype in ("float16", "bfloat16"):
        yield f.round_to(a, dtype)
    yield f.div(a, b, precise=True)
    yield f.mul_add(a, b, a)
    yield f.or_(f.and_(a, f.duplicate_bits(0x7FFF0000)), f.duplicate_bits(2**31))


def _registers(p: _Probe) -> None:
    with asc.vector_function("formulas") as f:
        for result in _register_formulas(f, f.load(p.a), f.load(p.b)):
            f.store(p.row(), result, f.mask(61))
    for kind in ("sum", "max", "min"):
        with asc.vector_function(kind) as f:
            total, first = f.accumulator(kind), p.row()
            with f.loop("i", 3) as i:
                f.accumulate(total, f.load(p.a[_ROW * i]))
            f.accumulate(total, f.load(p.b), f.mask(9))
            if kind == "sum":
                f.accumulate_product(total, f.load(p.a), f.load(p.b))
            f.store_first(first, f.reduce(kind, total, f.mask(50)))
            f.barrier()
            f.store(p.row(), f.load_broadcast(first))


def _atomics(chip: asc.Chip) -> asc.Launch:
    """Blocks combine their rows in GM, meet, and each copy what all have made."""
    kinds: tuple[Atomic, ...] = ("add", "max", "min")
    count = len(kinds) * _ROW
    with asc.Builder("atomics", chip) as k:
        x, y = k.input("x", np.float32, COUNT), k.output("y", np.float32, COUNT)
        rows = k.buffer("rows", np.float32, count)
        asc.data_copy(rows, x[k.block_index * count], count)
        for number, kind in enumerate(kinds):
            asc.data_copy_pad(y[number * _ROW], rows[number * _ROW], 4 * _ROW, atomic=kind)
        asc.sync_all()
        asc.data_copy(rows, y, count)
        asc.data_copy(y[(1 + k.block_index) * count], rows, count)
    return asc.Launch(k.build(), min(chip.vector_cores, 8))


def probes(chip: asc.Chip) -> Iterator[asc.Launch]:
    bodies: list[Callable[[_Probe], None]] = [_arithmetic, _conversions, _overflow, _moves]
    bodies += [_comparisons, _transposition]
    for body in bodies + [_registers] * chip.has_vector_registers:
        with asc.Builder(body.__name__.strip("_"), chip) as k:
            body(probe := _Probe(k))
            asc.data_copy(k.output("y", np.float32, COUNT), probe.results, COUNT)
        yield asc.Launch(k.build(), 1)
    yield _atomics(chip)
