"""A chain's middle, on a block of scores in scratch memory: its sweeps, or the online softmax.

Blocks are [rows, keys] here, however they are stored. If vectors run *across* rows, a ROW value is a vector
and a reduction needs no shuffle. Otherwise they run along the keys, and a ROW value is a scalar.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.cpu.builder import Pointer, Value, Var, concatenate, convert, fold, reduce_lanes
from tilewright.cpu.kernels.chain.errands import Errands
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.fused import arithmetic
from tilewright.cpu.kernels.fused.leaves import LaneSite
from tilewright.cpu.kernels.fused.recipe import Access
from tilewright.cpu.kernels.fused.transcendentals import exp, softmax_weight
from tilewright.cpu.kernels.matmul.formulas import Evaluator
from tilewright.cpu.kernels.matmul.moves import as_words
from tilewright.cpu.kernels.matmul.views import Matrices
from tilewright.ir.chain import Mask, Softmax
from tilewright.ir.dtypes import BFLOAT16, UINT16, UINT32, DType, working_dtype
from tilewright.ir.mapreduce import Body, Level, ancestry, sweeps_before
from tilewright.ir.ops import REDUCTIONS, Op

UNROLL = 4  # registers of scores that go through the formula together, so that their work overlaps
MAX_BLOCK_ROWS = 64
ROW_ARRAY_BYTES = MAX_BLOCK_ROWS * 8
# The weight of a score so far below its row's peak is 0 even in float64.
_NEGLIGIBLE = 750.0


@dataclass(frozen=True)
class Form:
    """All that the middle's code depends on."""

    sums: DType
    body: Body
    results: tuple[int, ...]
    accesses: tuple[tuple[int, Access], ...]  # by slot, from lane to lane
    across: bool
    softmax: Softmax | None
    skips: Mask | None
    in_pairs: bool  # the weights are stored as bfloat16, with two keys to a word

    @cached_property
    def depths(self) -> list[int]:
        return sweeps_before(self.body)

    @cached_property
    def reductions(self) -> list[int]:
        return [value for value, x in enumerate(self.body) if x.op in REDUCTIONS]

    @property
    def factors(self) -> range:
        """The slots of the queries, the keys and the values."""
        return range(len(self.results), len(self.results) + 3)

    @property
    def sweeps(self) -> int:
        return 1 if self.softmax else max(self.depths) + 1

    @cached_property
    def staged(self) -> list[int]:
        """The views that reach the formula through scratch memory, in whole vectors."""
        loads = (x.slot for x in self.body if x.op is Op.LOAD and x.level is Level.ELEMENT)
        return [slot for slot in loads if dict(self.accesses)[slot] is not Access.SAME]

    @property
    def row_arrays(self) -> int:
        """The online softmax keeps a peak and a total for each row, and a sweep each reduction so far."""
        return 2 if self.softmax else len(self.reductions)


@dataclass(frozen=True)
class BlockRows:
    """A work item's block of rows, and what is kept for them from one block of keys to the next."""

    count: Value
    views: Mapping[int, Matrices]  # the middle's, from these rows on
    arrays: Pointer
    sums: Matrices


@dataclass(frozen=True)
class BlockKeys:
    count: Value
    scores: Matrices
    views: Mapping[int, Matrices]  # those of the ELEMENT accesses, from these keys on


class Middle:
    def __init__(self, frame: Frame, form: Form) -> None:
        self.frame, self.b, self.form = frame, frame.builder, form
        self.lanes = self.b.isa.lanes(form.sums)
        self.row_lanes = self.lanes if form.across else 1
        self.step_keys = UNROLL * self.lanes // self.row_lanes
        self._accesses = dict(form.accesses)
        self._input = next(value for value, x in enumerate(form.body) if x.op is Op.INPUT)
        # The weight of the peak scales a whole row, so it is not rounded as the others are.
        unrounded = (
            x._replace(dtype=working_dtype(x.dtype))
            if form.softmax and depth and x.level is Level.ELEMENT
            else x
            for x, depth in zip(form.body, form.depths, strict=True)
        )
        self._evaluator = Evaluator(frame, tuple(unrounded), frame.operands)

    # A block of rows

    def begin(self, rows: BlockRows) -> None:
        form = self.form
        if form.softmax:
            starts = [(-math.inf, form.sums), (0.0, form.sums)]
        else:
            starts = [(x.op.identity(x.dtype), x.dtype) for x in map(form.body.__getitem__, form.reductions)]
        for row in self._each_row(rows):
            for index, (number, dtype) in enumerate(starts):
                self._kept(rows, index, row, dtype).store(self.b.const(number, dtype, self.row_lanes))
            for place in self._each_sum(rows.sums, row):
                place.store(self.b.const(0, form.sums, self.lanes))

    def merge(self, rows: BlockRows, distance_bytes: Value) -> None:
        """Take in the online softmax of other keys, whose arrays and sums lie this far from these."""
        other = replace(rows, arrays=rows.arrays + distance_bytes)
        for row in self._each_row(rows):
            peak, total = self._peak_and_total(other, row)
            weight = exp(peak - self._raise_peak(rows, row, peak))
            self._add_to_total(rows, row, total * weight)
            for place in self._each_sum(rows.sums, row):
                mine, theirs = (x.load(self.form.sums, self.lanes) for x in (place, place + distance_bytes))
                place.store(self.b.fma(theirs, weight, mine))

    def finish(self, rows: BlockRows) -> None:
        """Complete the sums, and store the ROW results."""
        b, form = self.b, self.form
        for row in self._each_row(rows):
            given = self._reduced(rows, row) if form.softmax is None else {}
            if form.softmax:
                peak, total = self._peak_and_total(rows, row)
                # A NaN has passed `maximum`.
                peak = b.select(total.ne(total) & (peak < math.inf), total, peak)
                given = dict.fromkeys(form.softmax, peak)
                for reduction in form.reductions[1:]:
                    (weight,) = self._row_values(rows, row, form.body[reduction].args, given)
                    given[reduction] = convert(total, weight.dtype) * weight
                (weight,) = self._row_values(rows, row, form.results[:1], given)
                self._scale_sums(rows, row, convert(weight, form.sums))
            for slot, value in enumerate(self._row_values(rows, row, form.results[1:], given), 1):
                view = rows.views[slot]
                view.at(row=row).base.scatter(value, view.row_stride, rows.count - row)

    # A block of keys

    def live_keys(self, rows: BlockRows, keys: BlockKeys) -> Value:
        """How many are left without those at the end whose weights are 0, whatever their products are.

        With 0 for a product, a masked score is -inf. With NaN, one that is a number does not depend on it.
        The search goes back a step at a time or, once the last step of a threshold is masked, by halves.
        """
        b, softmax, step = self.b, self.form.softmax, self.step_keys
        assert softmax is not None
        live = b.var(0)
        for row in self._each_row(rows):
            evaluate = self._along_row(rows, row, keys, [softmax.score])
            floor = self._widened(self._peak_and_total(rows, row)[0] - _NEGLIGIBLE)
            is_row = self._widened(b.first_lanes(rows.count - row, self.row_lanes))
            stop = b.var(end := (keys.count + (step - 1)) & -step)
            with b.loop_while(lambda: stop.value > live.value):  # noqa: B023 (it is called at once)
                key = stop.value - step
                if self.form.skips is Mask.THRESHOLD:
                    key = b.select(stop.value.eq(end), key, (live.value + key) >> 1 & -step)
                at_zero, at_nan = (
                    evaluate(key, True, b.const(x, self.form.sums))[0] for x in (0.0, math.nan)
                )
                counts = is_row & self._is_key(keys, key) & at_zero.ne(-math.inf) & ~(at_nan < floor)
                for has_weight in b.either(b.any(counts)):
                    (live if has_weight else stop).value = key + step if has_weight else key
        return b.minimum(live.value, keys.count)

    def weigh(self, rows: BlockRows, keys: BlockKeys, errands: Sequence[Errands]) -> None:
        """The online softmax: scores become exp(score - peak so far), and earlier sums follow the peak."""
        b, form = self.b, self.form
        assert form.softmax is not None
        is_rough = form.in_pairs and len(form.results) == 1  # no total is stored
        for row in self._each_row(rows):
            evaluate = self._along_row(rows, row, keys, [form.softmax.score])
            peak, total = (Var(b.const(x, form.sums, UNROLL * self.lanes)) for x in (-math.inf, 0))
            for key, is_key in self._each_step(keys):
                (score,) = evaluate(key, is_key is not None, None)
                score = score if is_key is None else b.select(is_key, score, -math.inf)
                self._store(keys.scores, row, key, score)
                peak.value = b.maximum(score, peak.value)
            shift = self._widened(self._raise_peak(rows, row, self._narrowed(peak.value, b.maximum)))
            with b.loop(0, keys.count, self.step_keys) as key:
                weights = softmax_weight(self._load(keys.scores, row, key) - shift, is_rough=is_rough)
                total.value += weights
                for errand in errands:
                    errand.step()
                self._store_weights(
                    keys.scores, row, key, _roughly_bfloat16(weights) if form.in_pairs else weights
                )
            self._add_to_total(rows, row, self._narrowed(total.value, operator.add))

    def sweep(self, sweep: int, rows: BlockRows, keys: BlockKeys) -> None:
        """Go on with the sweep's reductions or, if it is the last, replace the scores with the result."""
        b, form = self.b, self.form
        reductions = [value for value in form.reductions if form.depths[value] == sweep + 1]
        roots = [form.body[value].args[0] for value in reductions] or [form.results[0]]
        kinds = [form.body[value] for value in reductions]
        for row in self._each_row(rows):
            evaluate = self._along_row(rows, row, keys, roots)
            totals = [Var(b.const(x.op.identity(x.dtype), x.dtype, UNROLL * self.lanes)) for x in kinds]
            for key, is_key in self._each_step(keys):
                values = evaluate(key, is_key is not None, None)
                for x, total, value in zip(kinds, totals, values, strict=False):
                    grown = arithmetic.combiner(x.op)(value, total.value)
                    total.value = grown if is_key is None else b.select(is_key, grown, total.value)
                if not reductions:
                    weights = convert(values[0], BFLOAT16 if form.in_pairs else form.sums)
                    weights = weights if is_key is None else b.select(is_key, weights, 0)
                    self._store_weights(keys.scores, row, key, weights)
            for reduction, x, total in zip(reductions, kinds, totals, strict=True):
                place = self._kept(rows, form.reductions.index(reduction), row, x.dtype)
                combine = arithmetic.combiner(x.op)
                place.store(
                    combine(self._narrowed(total.value, combine), place.load(x.dtype, self.row_lanes))
                )

    # What is kept for each row

    def _kept(self, rows: BlockRows, index: int, row: Value, dtype: DType) -> Pointer:
        return rows.arrays + index * ROW_ARRAY_BYTES + row * dtype.itemsize

    def _peak_and_total(self, rows: BlockRows, row: Value) -> list[Value]:
        return [self._kept(rows, i, row, self.form.sums).load(self.form.sums, self.row_lanes) for i in (0, 1)]

    def _raise_peak(self, rows: BlockRows, row: Value, candidate: Value) -> Value:
        """Returns what scores are now counted from: the peak, or 0 while all are -inf."""
        b, (before, total) = self.b, self._peak_and_total(rows, row)
        peak = b.maximum(candidate, before)
        shift = b.select(peak.eq(-math.inf), 0.0, peak)
        factor = exp(before - shift)
        for index, value in enumerate((peak, total * factor)):
            self._kept(rows, index, row, value.dtype).store(value)
        with b.when(b.any((peak > before) & (before > -math.inf))):
            self._scale_sums(rows, row, factor)
        return shift

    def _add_to_total(self, rows: BlockRows, row: Value, addend: Value) -> None:
        self._kept(rows, 1, row, addend.dtype).store(self._peak_and_total(rows, row)[1] + addend)

    def _scale_sums(self, rows: BlockRows, row: Value, factor: Value) -> None:
        for place in self._each_sum(rows.sums, row):
            place.store(place.load(self.form.sums, self.lanes) * factor)

    def _reduced(self, rows: BlockRows, row: Value) -> dict[int, Value]:
        known = {}
        for index, value in enumerate(self.form.reductions):
            op, dtype, *_ = self.form.body[value]
            total = self._kept(rows, index, row, dtype).load(dtype, self.row_lanes)
            known[value] = total / convert(self.frame.param("n"), dtype) if op is Op.MEAN else total
        return known

    # Evaluating the body

    def _row_values(
        self, rows: BlockRows, row: Value, roots: Iterable[int], given: dict[int, Value]
    ) -> list[Value]:
        def read(value: int) -> Value:
            view = rows.views[slot := self.form.body[value].slot]
            site = LaneSite(view.at(row=row).base, view.row_stride, rows.count - row)
            return self._evaluator.read(value, site, self._accesses[slot], self.row_lanes)

        return self._evaluator.evaluate(roots, self.row_lanes, given, read)

    def _along_row(
        self, rows: BlockRows, row: Value, keys: BlockKeys, roots: list[int]
    ) -> Callable[[Value, bool, Value | None], list[Value]]:
        """From a step's first key, whether the keys may end in it, and any stand-in for its products."""
        body, lanes = self.form.body, UNROLL * self.lanes
        needed = ancestry(body, roots, lambda value: body[value].op is Op.BROADCAST)
        broadcasts = [value for value in needed if body[value].op is Op.BROADCAST]
        reduced = {} if self.form.softmax else self._reduced(rows, row)
        values = self._row_values(rows, row, broadcasts, reduced)
        given = dict(zip(broadcasts, map(self._widened, values), strict=True))

        def evaluate(key: Value, may_end: bool, products: Value | None) -> list[Value]:
            def read(value: int) -> Value:
                view, parts = keys.views[slot := body[value].slot], []
                if body[value].op is Op.IOTA and self.form.across and self._accesses[slot] is Access.SAME:
                    site = LaneSite(view.at(row=row, column=key).base, view.column_stride, None)
                    positions = self._evaluator.read(value, site, Access.STRIDED, UNROLL)
                    return positions.shuffle([lane // self.lanes for lane in range(lanes)])
                is_in_place = may_end and body[value].op is Op.LOAD and slot not in self.form.staged
                for first in self._parts_of(key):
                    column = self.b.minimum(first, keys.count - 1) if is_in_place else first
                    stride = view.row_stride if self.form.across else view.column_stride
                    site = LaneSite(view.at(row=row, column=column).base, stride, None)
                    parts.append(self._evaluator.read(value, site, self._accesses[slot], self.lanes))
                return concatenate([part.splat(self.lanes) for part in parts])

            scores = self._load(keys.scores, row, key) if products is None else products
            known = given | {self._input: convert(scores, body[self._input].dtype)}
            return self._evaluator.evaluate(roots, lanes, known, read)

        return evaluate

    # How vectors lie over a block

    def _each_row(self, rows: BlockRows) -> Iterator[Value]:
        with self.b.loop(0, rows.count, self.row_lanes) as row:
            yield row

    def _each_sum(self, sums: Matrices, row: Value) -> Iterator[Pointer]:
        with self.b.loop(0, self.frame.param("d"), self.lanes // self.row_lanes) as column:
            yield sums.at(row=row, column=column).base

    def _each_step(self, keys: BlockKeys) -> Iterator[tuple[Value, Value | None]]:
        """Build a body for whole steps, and for the last with a mask of its keys."""
        full = keys.count & -self.step_keys
        with self.b.loop(0, full, self.step_keys) as key:
            yield key, None
        with self.b.when(full < keys.count):
            yield full, self._is_key(keys, full)

    def _is_key(self, keys: BlockKeys, key: Value) -> Value:
        lanes = range(UNROLL * self.lanes)
        left = convert(self.b.minimum(keys.count - key, len(lanes)), UINT32)
        return self.b.vector([lane // self.row_lanes for lane in lanes], UINT32) < left

    def _parts_of(self, key: Value) -> list[Value]:
        return [key + first for first in range(0, self.step_keys, self.step_keys // UNROLL)]

    def _load(self, scores: Matrices, row: Value, key: Value) -> Value:
        places = (scores.at(row=row, column=first).base for first in self._parts_of(key))
        return concatenate([place.load(self.form.sums, self.lanes) for place in places])

    def _store(self, scores: Matrices, row: Value, key: Value, wide: Value) -> None:
        for first, part in zip(self._parts_of(key), wide.parts(self.lanes), strict=True):
            scores.at(row=row, column=first).base.store(part)

    def _store_weights(self, scores: Matrices, row: Value, key: Value, wide: Value) -> None:
        """Pairs take half the room, so they land on scores that have been used."""
        if not self.form.in_pairs:
            self._store(scores, row, key, wide)
            return
        parts = wide.parts(self.lanes)
        for pair in range(UNROLL // 2):
            scores.at(row=row, column=(key >> 1) + pair).base.store(as_words(parts[2 * pair : 2 * pair + 2]))

    def _widened(self, row_value: Value) -> Value:
        return concatenate([row_value.splat(self.lanes)] * UNROLL)

    def _narrowed(self, wide: Value, combine: Callable[[Value, Value], Value]) -> Value:
        vector = fold(wide.parts(self.lanes), combine)
        return vector if self.form.across else reduce_lanes(vector, combine)


def _roughly_bfloat16(weights: Value) -> Value:
    """Ties round up. A NaN may be lost, but it is in the row's total too."""
    return convert((weights.bitcast(UINT32) + 0x8000) >> 16, UINT16).bitcast(BFLOAT16)
