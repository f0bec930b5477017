"""A product's maps on vectors. Their arithmetic is the fused kernels'."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.cpu.builder import Int, Pointer, Value, convert
from tilewright.cpu.kernels.frame import Frame, nest_table
from tilewright.cpu.kernels.fused import arithmetic, leaves
from tilewright.cpu.kernels.fused.leaves import LaneSite
from tilewright.cpu.kernels.fused.recipe import Access
from tilewright.cpu.kernels.kernel import Param
from tilewright.cpu.kernels.matmul.views import Matrices, MatrixMove
from tilewright.ir.axes import Axis
from tilewright.ir.mapreduce import Body, Level, ancestry
from tilewright.ir.ops import ACCESSES, Op
from tilewright.ir.products import Map, Products
from tilewright.ir.sizes import same
from tilewright.ir.view import View


def cost_of(formula: Map) -> int:
    """In simple vector instructions."""
    varying = (x for x in formula.body if x.level is Level.ELEMENT and x.op is not Op.INPUT)
    return sum(1 if x.op in ACCESSES else arithmetic.cost(x.op, x.dtype) for x in varying)


def access_of(view: View) -> Access:
    """For vectors that run along its rows."""
    if same(view.column_stride, view.dtype.itemsize):
        return Access.DENSE
    return Access.SAME if same(view.column_stride, 0) else Access.STRIDED


def uniform_params(work: Products, formula: Map) -> dict[str, Param]:
    return {"first_scalar": len(work.views), **leaves.constant_params(formula.body, formula.constants)}


class Evaluator:
    """`operands` are the launch's, which hold the scalars."""

    def __init__(self, frame: Frame, body: Body, operands: Pointer) -> None:
        self._body = body
        self._uniforms: dict[int, Value] = {}
        for value, instruction in enumerate(body):
            op, dtype, level, _, slot = instruction
            if op is Op.CONSTANT:
                self._uniforms[value] = leaves.constant(frame, instruction)
            elif op is Op.SCALAR:
                place = operands.word(frame.param("first_scalar") + slot)
                self._uniforms[value] = convert(place.load(leaves.word_dtype(dtype)), dtype)
            elif level is Level.UNIFORM:
                (self._uniforms[value],) = self.evaluate([value], 1, {})

    def evaluate(
        self,
        roots: Iterable[int],
        lanes: int,
        given: Mapping[int, Value],
        read: Callable[[int], Value] | None = None,
    ) -> list[Value]:
        """`read` supplies the value of each access that is not given."""
        known, roots = {**self._uniforms, **given}, list(roots)
        for value in ancestry(self._body, roots, known.__contains__):
            op, dtype, _, args, _ = self._body[value]
            if value in known:
                continue
            if op in ACCESSES and read is not None:
                known[value] = read(value)
            else:
                operands = [known[arg].splat(lanes) for arg in args]
                known[value] = operands[0] if op is Op.BROADCAST else arithmetic.apply(op, dtype, *operands)
        return [known[root].splat(lanes) for root in roots]

    def read(self, value: int, site: LaneSite, access: Access, lanes: int) -> Value:
        op, dtype, *_ = self._body[value]
        if op is Op.IOTA:
            return leaves.iota(site, dtype, 1 if access is Access.SAME else lanes)
        return leaves.load(site, access, dtype, lanes)


@dataclass(frozen=True)
class Formula:
    """A prologue or an epilogue without its numbers, for a helper that moves a `MatrixMove`."""

    body: Body
    result: int
    accesses: tuple[tuple[int, Access], ...]  # by slot

    @classmethod
    def planned(
        cls, work: Products, operand: int, *, turned: bool
    ) -> tuple["Formula | None", dict[str, Param]]:
        """With its parameters. If `turned`, vectors run along the operand's columns."""
        if (formula := work.map_on(operand)) is None:
            return None, {}
        views = {slot: work.views[slot].turned if turned else work.views[slot] for slot in formula.slots}
        batch = [Axis(extent, tuple(strides[slot] for slot in views)) for extent, strides in work.batch_axes]
        params = uniform_params(work, formula) | {"batch": nest_table(batch, len(views))}
        for slot, view in views.items():
            params[f"strides{slot}"] = (*work.views[slot].strides[-2:], *view.strides[-2:])
        accesses = tuple((slot, access_of(view)) for slot, view in views.items())
        return cls(formula.body, formula.results[0], accesses), params


# From a vector, its line and its first lane in the region, and how many lanes are live, to another vector.
Mapper = Callable[[Value, Int, Int, Value | None], Value]


@contextmanager
def each_matrix(frame: Frame, region: MatrixMove, formula: Formula | None) -> Iterator[tuple[Value, Mapper]]:
    """Loop over a region's matrices, each with the formula for its vectors."""
    b = frame.builder
    if formula is None:
        with b.loop(0, region.matrices) as matrix:
            yield matrix, lambda vector, *_: vector
        return
    operands, number, row, column = region.origin
    evaluator, accesses = Evaluator(frame, formula.body, operands), dict(formula.accesses)
    given = next(value for value, x in enumerate(formula.body) if x.op is Op.INPUT)
    with b.loop(0, region.matrices) as matrix:
        views, offsets = {}, frame.nest("batch", len(accesses)).locate(number + matrix)
        for slot, offset in zip(accesses, offsets, strict=True):
            down, across, *own = (frame.table(f"strides{slot}").word(i).load() for i in range(4))
            base = operands.word(slot).load_pointer() + (offset + row * down + column * across)
            views[slot] = Matrices(base, b.const(0), *own)

        def mapped(vector: Value, line: Int, start: Int, count: Value | None) -> Value:
            def read(value: int) -> Value:
                op, dtype, _, _, slot = formula.body[value]
                view, is_dense = views[slot], accesses[slot] is Access.DENSE
                place = view.at(row=line).base + start * (dtype.itemsize if is_dense else view.column_stride)
                if is_dense and op is Op.LOAD and count is None:
                    view._replace(base=place).prefetch_below(vector.lanes * dtype.itemsize)
                return evaluator.read(
                    value, LaneSite(place, view.column_stride, count), accesses[slot], vector.lanes
                )

            known = {given: convert(vector, formula.body[given].dtype)}
            return evaluator.evaluate([formula.result], vector.lanes, known, read)[0]

        yield matrix, mapped
