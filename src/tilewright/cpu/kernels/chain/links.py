"""The loops of a chain. A work item is a block of rows, which meets a slab of keys block by block."""

from dataclasses import dataclass, replace

from tilewright.cpu.builder import Int, Pointer, Value
from tilewright.cpu.kernels.chain.errands import Errands
from tilewright.cpu.kernels.chain.middle import ROW_ARRAY_BYTES, BlockKeys, BlockRows, Form, Middle
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.matmul.views import Matrices, MatrixMove, Origin, Product
from tilewright.cpu.machine import CACHE_LINE_BYTES

# What the nest of work items yields before the offset of each view. `kept` leads to an item's place in shared
# memory, where it leaves its sums if there are several slabs.
NEST_COLUMNS = ("number", "row", "key", "kept")
TAG_BYTES = CACHE_LINE_BYTES


@dataclass(frozen=True)
class Links:
    """With several slabs it runs twice: the second time, with the parameter `merges`, it adds them up."""

    form: Form
    view_count: int

    def emit(self, frame: Frame) -> None:
        b, middle = frame.builder, Middle(frame, self.form)
        merges, slab_bytes = frame.param("merges").ne(0), frame.param("slab_bytes")
        with b.when(~frame.resumes):
            for slot in (*self.form.factors[1:], *self.form.staged):
                with b.loop(0, frame.param(f"pack{slot}_count")) as index:
                    _held_block(frame, slot, index)[0].store(b.const(-1))
        items, following = frame.nest("items", len(NEST_COLUMNS) + self.view_count), b.var(frame.begin)
        with items.walk(frame.begin, frame.end) as fields:
            item = _Item(frame, middle, fields)
            following.value += 1
            for is_merging in b.either(merges):
                if not is_merging:
                    item.run(_Item(frame, middle, items.locate(following.value)))
                    continue
                with b.loop(slab_bytes, frame.param("slabs") * slab_bytes, slab_bytes) as distance_bytes:
                    middle.merge(item.rows, distance_bytes)
            with b.when(merges | slab_bytes.eq(0)):
                item.finish()


def _held_block(frame: Frame, slot: int, index: Int) -> tuple[Pointer, Matrices]:
    """One of a view's blocks in scratch memory, and the two words before it that say what it holds."""
    name = f"pack{slot}"
    start = frame.scratch + frame.param(f"{name}_offset") + frame.param(f"{name}_pitch") * index
    return start, Matrices.with_strides(start + TAG_BYTES, frame.table(f"{name}_strides"))


class _Item:
    def __init__(self, frame: Frame, middle: Middle, fields: list[Value]) -> None:
        b, form = frame.builder, middle.form
        self._frame, self._middle, self._form = frame, middle, form
        number, row, self._first_key, kept, *offsets = fields
        self._origin = Origin(frame.operands, number, row, b.const(0))
        self._views = [
            Matrices.with_strides(frame.operand(slot) + offset, frame.table(f"strides{slot}"))
            for slot, offset in enumerate(offsets)
        ]
        is_shared = frame.param("slab_bytes").ne(0)
        arrays = b.pointer_at(b.select(is_shared, (frame.shared + kept).address, frame.scratch.address))
        sums = Matrices.with_strides(arrays + form.row_arrays * ROW_ARRAY_BYTES, frame.table("sums_strides"))
        count = b.minimum(frame.param("block_rows"), frame.param("m") - row)
        self.rows = BlockRows(count, dict(enumerate(self._views)), arrays, sums)

    def run(self, following: "_Item") -> None:
        frame, b, form, middle, rows = self._frame, self._frame.builder, self._form, self._middle, self.rows
        block_keys = frame.param("block_keys")
        stop = b.minimum(self._first_key + frame.param("slab_keys"), frame.param("n"))
        queries = self._fetch_queries()
        middle.begin(rows)
        out, next_queries = self._views[0], following._views[form.factors[0]]
        for_rows = Errands([out, next_queries], rows.count, frame.param("d") * out.column_stride)
        for sweep in range(form.sweeps):
            with b.loop(self._first_key, stop, block_keys) as key:
                keys = self._keys(key, count := b.minimum(block_keys, stop - key))
                keys = replace(keys, count=middle.live_keys(rows, keys)) if form.skips else keys
                with b.when(keys.count > 0):
                    # A single block of scores is still there from the sweep before.
                    with b.when(stop > (block_keys if sweep else 0)):
                        block = self._fetch_factor(form.factors[1], frame.param("k"), count, column=key)
                        self._multiply("first", keys.scores, queries, block, keys.count, frame.param("k"))
                    if form.softmax:
                        middle.weigh(rows, keys, [for_rows, self._errands_for_values(key, keys.count)])
                    else:
                        middle.sweep(sweep, rows, keys)
                    if sweep == form.sweeps - 1:
                        self._add_values(
                            self._fetch_factor(form.factors[2], count, frame.param("d"), row=key), keys
                        )

    def finish(self) -> None:
        self._middle.finish(self.rows)
        one, columns = self._frame.builder.const(1), self._frame.param("d")
        MatrixMove(self._views[0], self.rows.sums, one, self.rows.count, columns, self._origin).pass_to(
            self._frame, "unpack"
        )

    def _errands_for_values(self, key: Value, count: Value) -> Errands:
        """In four parts, since a block of values has about four lines for each step of the softmax."""
        values, part_keys = self._views[self._form.factors[2]], (count + 3) // 4
        parts = [values.at(row=key + part_keys * part) for part in range(4)]
        return Errands(parts, part_keys, self._frame.param("d") * values.column_stride)

    def _keys(self, key: Value, count: Value) -> BlockKeys:
        views = {slot: view.at(column=key) for slot, view in enumerate(self._views)}
        for slot in self._form.staged:
            views[slot] = self._fetch_mask(slot, key, count)
        frame = self._frame
        scores = Matrices.with_strides(
            frame.scratch + frame.param("scores_offset"), frame.table("scores_strides")
        )
        return BlockKeys(count, scores, views)

    def _add_values(self, values: Matrices, keys: BlockKeys) -> None:
        # As a factor a, it has a stride for each term, though it may be staged with a row for each word.
        values = values._replace(row_stride=values.row_stride // self._frame.param("keys_in_values_row"))
        self._multiply(
            "second", self.rows.sums, keys.scores, values, self._frame.param("d"), keys.count, adds=True
        )

    def _fetch_queries(self) -> Matrices:
        """Like the two below, it gives a block where it lies or, if it has a helper, in scratch memory."""
        frame, slot = self._frame, self._form.factors[0]
        name, src, one = f"pack{slot}", self._views[slot], frame.builder.const(1)
        is_packed, (_, packed) = frame.param(name).ne(0), _held_block(frame, slot, 0)
        with frame.builder.when(is_packed):
            MatrixMove(packed, src, one, self.rows.count, frame.param("k"), self._origin).pass_to(frame, name)
        return packed.where(is_packed, src)

    def _fetch_factor(self, slot: int, rows: Value, columns: Value, **start: Value) -> Matrices:
        """Keys or values, which the thread may have staged for an earlier block of rows."""
        b, (key,), src = self._frame.builder, start.values(), self._views[slot].at(**start)
        row, column = (b.as_value(start.get(axis, 0)) for axis in ("row", "column"))
        region = MatrixMove(
            src, src, b.const(1), rows, columns, self._origin._replace(row=row, column=column)
        )
        return self._held(slot, region, self._origin.number, key // self._frame.param("block_keys"))

    def _fetch_mask(self, slot: int, key: Value, count: Value) -> Matrices:
        """Any view that the middle loads, which the thread may have staged for an earlier head."""
        frame, src = self._frame, self._views[slot].at(column=key)
        region = MatrixMove(src, src, frame.builder.const(1), self.rows.count, count, self._origin)
        before = self._origin.row // frame.param("block_rows") * frame.param("key_blocks")
        return self._held(slot, region, src.base.address, before + key // frame.param("block_keys"))

    def _held(self, slot: int, region: MatrixMove, matrix: Value, block: Value) -> Matrices:
        """`matrix` and `block`, its number within that, tell this region of the view from any other."""
        frame, name = self._frame, f"pack{slot}"
        tag, packed = _held_block(frame, slot, block % frame.param(f"{name}_count"))
        is_packed = frame.param(name).ne(0)
        with frame.builder.when(is_packed & (tag.load().ne(block) | tag.word(1).load().ne(matrix))):
            region._replace(dst=packed).pass_to(frame, name)
            tag.store(block)
            tag.word(1).store(matrix)
        return packed.where(is_packed, region.src)

    def _multiply(
        self,
        name: str,
        c: Matrices,
        a: Matrices,
        b: Matrices,
        columns: Value,
        depth: Value,
        *,
        adds: bool = False,
    ) -> None:
        """Where vectors run across rows, it is the transposed product that a micro-kernel is given."""
        builder, rows = self._frame.builder, self.rows.count
        if self._form.across:
            whole_vectors = (rows + (self._middle.lanes - 1)) & -self._middle.lanes
            c, a, b, rows, columns = c.transposed, b.transposed, a.transposed, columns, whole_vectors
        addend = c if adds else c._replace(base=builder.pointer_at(0))
        Product(c, a, b, addend, c, builder.const(1), rows, columns, depth, builder.const(0)).multiply(
            self._frame, name
        )
