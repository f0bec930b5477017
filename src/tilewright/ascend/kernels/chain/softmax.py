"""The online softmax, as formulas on a band of rows.

A row keeps the `peak` of its scores so far, and the `total` of exp(score - peak). Its `sums` are the values,
weighted alike. When the peak rises, what is kept fades by exp(old peak - new peak).
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.fused.geometry import Variation
from tilewright.ascend.kernels.mixed.formulas import BandFormula, FormulaWriter
from tilewright.ir.chain import Chain, Softmax
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.mapreduce import Instruction, Level
from tilewright.ir.ops import Op
from tilewright.ir.products import OUT

LOWEST = float(np.finfo(np.float32).min)
"""The peak of no scores. Unlike -inf, it can be subtracted from a masked score."""


class OnlineSoftmax(NamedTuple):
    weigh: BandFormula
    """From a tile of `scores` to its `weights`, the next peak and total, and the `fade`."""
    weigh_edge: BandFormula
    """The same for a tile that the diagonal may cross."""
    start: BandFormula
    add: BandFormula
    """From a tile's `products` to the first sums, and to any later ones."""
    merge: BandFormula
    """From two parts of a row to one."""
    conclude: BandFormula
    """From a row's last peak and total to the `factor` of its sums, and to any results of the row."""
    finish: BandFormula
    """From the sums to the chain's result."""

    @classmethod
    def of(
        cls,
        work: Chain,
        softmax: Softmax,
        operands: Mapping[int, tuple[str, Variation]],
        heads: int | None,
        chip: Chip,
    ) -> OnlineSoftmax:
        """`heads` is None if the chain is not causal, and otherwise how many rows each token has."""
        weigh, edge = (_weigh(work, softmax, operands, each, chip) for each in (None, heads))
        w = FormulaWriter()
        start = w.finish(next_sums=w.load("products", Variation.FULL))
        w = FormulaWriter()
        faded = w.apply(Op.MULTIPLY, w.load("sums", Variation.FULL), w.load("fade", Variation.LINES))
        add = w.finish(next_sums=w.apply(Op.ADD, faded, w.load("products", Variation.FULL)))
        return cls(
            weigh, edge, start, add, _merge(), _conclude(work, softmax, operands), _finish(work, operands)
        )


def _exp_of_difference(w: FormulaWriter, value: int, peak: int) -> int:
    return w.apply(Op.EXP, w.apply(Op.SUBTRACT, value, peak))


def _weigh(
    work: Chain,
    softmax: Softmax,
    operands: Mapping[int, tuple[str, Variation]],
    heads: int | None,
    chip: Chip,
) -> BandFormula:
    w, middle = FormulaWriter(), work.middle
    given = {middle.input: w.load("scores", Variation.FULL, middle.input_dtype)}
    (score,) = w.adopt(middle, [softmax.score], given, operands)
    if heads is not None:
        token = w.load("row", Variation.LINES)
        if heads > 1:
            centre = w.apply(Op.ADD, token, w.load("first_head", Variation.SCALAR))
            token = w.apply(Op.FLOOR, w.apply(Op.MULTIPLY, centre, w.number(1 / heads)))
        edge = w.apply(Op.ADD, token, w.load("edge", Variation.SCALAR))
        column = w.load("column", Variation.LANES)
        if chip.has_vector_registers:
            score = w.apply(Op.WHERE, w.apply(Op.LESS, column, edge), score, w.number(-math.inf))
        else:  # a choice would take some 20 plain calls; but, as with a mask that is added, NaN stays NaN
            score = w.apply(
                Op.MINIMUM,
                score,
                w.apply(Op.MULTIPLY, w.apply(Op.SUBTRACT, edge, column), w.number(math.inf)),
            )
    old_peak = w.load("peak", Variation.LINES)
    peak = w.apply(Op.MAXIMUM, old_peak, w.add(Op.MAX, FLOAT32, score))
    weights, fade = _exp_of_difference(w, score, peak), _exp_of_difference(w, old_peak, peak)
    faded = w.apply(Op.MULTIPLY, w.load("total", Variation.LINES), fade)
    total = w.apply(Op.ADD, faded, w.add(Op.SUM, FLOAT32, weights))
    return w.finish(weights=w.cast(weights, work.values.dtype), next_peak=peak, next_total=total, fade=fade)


def _merge() -> BandFormula:
    w = FormulaWriter()
    peaks = w.load("peak", Variation.LINES), w.load("part_peak", Variation.LINES)
    peak = w.apply(Op.MAXIMUM, *peaks)
    fades = [_exp_of_difference(w, each, peak) for each in peaks]

    def merged(name: str, form: Variation) -> int:
        terms = w.load(name, form), w.load(f"part_{name}", form)
        return w.apply(Op.ADD, *(w.apply(Op.MULTIPLY, *pair) for pair in zip(terms, fades, strict=True)))

    return w.finish(
        next_sums=merged("sums", Variation.FULL), next_peak=peak, next_total=merged("total", Variation.LINES)
    )


def _conclude(work: Chain, softmax: Softmax, operands: Mapping[int, tuple[str, Variation]]) -> BandFormula:
    """What the middle gives for a score that is the peak is the factor that it applies to every weight."""
    w, middle = FormulaWriter(), work.middle
    total = w.load("total", Variation.LINES)
    # The total is 1 or more, unless every score is -inf. It is then 0, and this makes the peak -inf too.
    shortfall = w.apply(Op.DIVIDE, one := w.number(1), w.apply(Op.MINIMUM, total, one))
    peak = w.apply(Op.ADD, w.load("peak", Variation.LINES), w.apply(Op.SUBTRACT, one, shortfall))

    def for_the_row(instruction: Instruction, args: list[int]) -> int | None:
        if instruction.op is Op.SUM:
            return w.apply(Op.MULTIPLY, total, args[0])
        return args[0] if instruction.op is Op.CAST and instruction.level is Level.ELEMENT else None

    given = {softmax.score: peak, softmax.peak: peak}
    factor, *row_results = w.adopt(middle, middle.results, given, operands, for_the_row)
    return w.finish(factor=factor, **{operands[slot][0]: value for slot, value in enumerate(row_results, 1)})


def _finish(work: Chain, operands: Mapping[int, tuple[str, Variation]]) -> BandFormula:
    w = FormulaWriter()
    result = w.cast(
        w.apply(Op.MULTIPLY, w.load("sums", Variation.FULL), w.load("factor", Variation.LINES)),
        work.inner_dtype(OUT),
    )
    if epilogue := work.map_on(OUT):
        (result,) = w.adopt(epilogue, epilogue.results, {epilogue.input: result}, operands)
    return w.finish(**{operands[OUT][0]: result})
