"""The loops of a chain. A work item is a block of rows, which meets a slab of keys block by block."""

from dataclasses import dataclass, replace

from tilewright.cpu.builder import Int, Value
from tilewright.cpu.kernels.chain.middle import ROW_ARRAY_BYTES, BlockKeys, BlockRows, Form, Middle
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.matmul.views import Matrices, Origin, Product, Region

# What the nest of work items yields before the offset of each view. `kept` leads to an item's place in shared
# memory, where it leaves its sums if there are several slabs.
NEST_COLUMNS = ("number", "row", "key", "kept")


@dataclass(frozen=True)
class Links:
    """With several slabs it runs twice: the second time, with the parameter `merges`, it adds them up."""

    form: Form
    view_count: int

    def emit(self, frame: Frame) -> None:
        b, middle = frame.builder, Middle(frame, self.form)
        merges, slab_bytes = frame.param("merges").ne(0), frame.param("slab_bytes")
        with frame.nest("items", len(NEST_COLUMNS) + self.view_count).walk(frame.begin, frame.end) as fields:
            item = _Item(frame, middle, fields)
            for is_merging in b.either(merges):
                if not is_merging:
                    item.run()
                    continue
                with b.loop(slab_bytes, frame.param("slabs") * slab_bytes, slab_bytes) as distance_bytes:
                    middle.merge(item.rows, distance_bytes)
            with b.when(merges | slab_bytes.eq(0)):
                item.finish()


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

    def run(self) -> None:
        frame, b, form, middle, rows = self._frame, self._frame.builder, self._form, self._middle, self.rows
        block_keys = frame.param("block_keys")
        stop = b.minimum(self._first_key + frame.param("slab_keys"), frame.param("n"))
        factors = range(len(form.results), len(form.results) + 3)
        queries = self._fetch(factors[0], rows.count, frame.param("k"), self._origin)
        middle.begin(rows)
        for sweep in range(form.sweeps):
            with b.loop(self._first_key, stop, block_keys) as key:
                keys = self._keys(key, b.minimum(block_keys, stop - key))
                keys = replace(keys, count=middle.live_keys(rows, keys)) if form.skips else keys
                with b.when(keys.count > 0):
                    # A single block of scores is still there from the sweep before.
                    with b.when(stop > (block_keys if sweep else 0)):
                        block = self._fetch(
                            factors[1], frame.param("k"), keys.count, self._at(column=key), column=key
                        )
                        self._multiply("first", keys.scores, queries, block, keys.count, frame.param("k"))
                    if form.softmax:
                        middle.weigh(rows, keys)
                    else:
                        middle.sweep(sweep, rows, keys)
                    if sweep == form.sweeps - 1:
                        self._add_values(factors[2], key, keys)

    def finish(self) -> None:
        self._middle.finish(self.rows)
        one, columns = self._frame.builder.const(1), self._frame.param("d")
        Region(self._views[0], self.rows.sums, one, self.rows.count, columns, self._origin).pass_to(
            self._frame, "unpack"
        )

    def _keys(self, key: Value, count: Value) -> BlockKeys:
        views = {slot: view.at(column=key) for slot, view in enumerate(self._views)}
        for slot in self._form.staged:
            views[slot] = self._fetch(slot, self.rows.count, count, self._origin, column=key)
        return BlockKeys(count, self._in_scratch("scores"), views)

    def _add_values(self, slot: int, key: Value, keys: BlockKeys) -> None:
        d = self._frame.param("d")
        values = self._fetch(slot, keys.count, d, self._at(row=key), row=key)
        # As a factor a, it has a stride for each term, though it may be staged with a row for each word.
        values = values._replace(row_stride=values.row_stride // self._frame.param("keys_in_values_row"))
        self._multiply("second", self.rows.sums, keys.scores, values, d, keys.count, adds=True)

    def _at(self, *, row: Int = 0, column: Int = 0) -> Origin:
        b = self._frame.builder
        return self._origin._replace(row=b.as_value(row), column=b.as_value(column))

    def _in_scratch(self, name: str) -> Matrices:
        frame = self._frame
        return Matrices.with_strides(
            frame.scratch + frame.param(f"{name}_offset"), frame.table(f"{name}_strides")
        )

    def _fetch(self, slot: int, rows: Value, columns: Value, origin: Origin, **start: Value) -> Matrices:
        """A block of a view where it lies or, if it has a helper, in scratch memory."""
        frame, name, src = self._frame, f"pack{slot}", self._views[slot].at(**start)
        is_packed, packed = frame.param(name).ne(0), self._in_scratch(name)
        with frame.builder.when(is_packed):
            Region(packed, src, frame.builder.const(1), rows, columns, origin).pass_to(frame, name)
        return packed.where(is_packed, src)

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
        Product(c, a, b, addend, builder.const(1), rows, columns, depth, builder.const(0)).multiply(
            self._frame, name
        )
