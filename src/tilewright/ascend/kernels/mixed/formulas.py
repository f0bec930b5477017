"""A product's maps as formulas on a band of rows in UB. The fused kernels' lowering computes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tilewright.ascend.chips import BLOCK_BYTES, Chip
from tilewright.ascend.ir.expr import Const, Expr, Scalar, Var, align_up, as_int, labelled
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.fused.flow import Node, Prim
from tilewright.ascend.kernels.fused.geometry import Geometry, Variation
from tilewright.ascend.kernels.fused.lowering import Lowering, require_supported, scalar_name
from tilewright.ascend.kernels.fused.temporaries import Temporaries
from tilewright.ascend.kernels.fused.tiles import UNROLL, Style, Tile
from tilewright.ascend.kernels.fused.values import Values
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ir.backend import Precision
from tilewright.ir.bodies import BodyWriter
from tilewright.ir.choice import Ineligible
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT64, DType
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.integers import ceil_div
from tilewright.ir.mapreduce import Instruction, Level, MapReduce, ancestry
from tilewright.ir.ops import ACCESSES, Op
from tilewright.ir.products import Map
from tilewright.ir.sizes import pinned
from tilewright.ir.view import View

MOST_BAND_WIDTH = 1024
"""A plain call steps 255 blocks at most."""
OVERRUN = UNROLL * LANES
"""How far past a band's last element a VF may read."""
_SOME_BAND = (LANES, 8 * LANES)
"""The shape that a formula's views have. Only which strides are 0 matters."""

Place: TypeAlias = Tensor | Expr


class BandFormula(NamedTuple):
    """A map-reduce along the rows of a band, with a name for each of its views."""

    work: MapReduce
    names: tuple[str, ...]

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.names[self.work.write_count :]

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.names[: self.work.write_count]

    def cycles_per_register(self, chip: Chip) -> float:
        """A guess, by which to rank tilings."""
        operations = sum(x.level is Level.ELEMENT and x.op is not Op.BROADCAST for x in self.work.body)
        return max(2, operations * (0.45 if chip.has_vector_registers else 1.0))


class FormulaWriter(BodyWriter):
    """Its operands have names, and a `Variation` in place of strides."""

    def __init__(self, scalar_count: int = 0) -> None:
        super().__init__((), range(scalar_count), swept_rank=1)
        self._names: list[str] = []

    def load(self, name: str, form: Variation, dtype: DType = FLOAT32) -> int:
        self._names.append(name)
        return self.access(Op.LOAD, _view(form, dtype))

    def number(self, value: float) -> int:
        return self.constant(value, FLOAT32)

    def adopt(
        self,
        formula: Map,
        roots: Sequence[int],
        given: Mapping[int, int],
        operands: Mapping[int, tuple[str, Variation]],
        rewrite: Callable[[Instruction, list[int]], int | None] = lambda *_: None,
    ) -> list[int]:
        """Repeat a map's values here, up to those that are `given`. `operands` are its views, by slot."""
        renamed = dict(given)
        for value in ancestry(formula.body, roots, given.__contains__):
            if value in given:
                continue
            op, dtype, _, sources, slot = instruction = formula.body[value]
            args = [renamed[source] for source in sources]
            if (own := rewrite(instruction, args)) is not None:
                renamed[value] = own
            elif op in ACCESSES:
                renamed[value] = self.load(*operands[slot], dtype)
            elif op is Op.CAST:
                renamed[value] = self.cast(self._before_widening(args[0]), dtype)
            elif op is Op.CONSTANT:
                renamed[value] = self.constant(pinned(formula.constants[slot]), dtype)
            else:
                renamed[value] = args[0] if op is Op.BROADCAST else self.add(op, dtype, *args, slot=slot)
        return [renamed[root] for root in roots]

    def _before_widening(self, value: int) -> int:
        """A byte is the same number in any wider float, so it need not be rounded to that."""
        op, dtype, _, args, _ = self.body[value]
        is_exact = op is Op.CAST and dtype in (FLOAT16, BFLOAT16) and self.body[args[0]].dtype.itemsize == 1
        return args[0] if is_exact else value

    def finish(self, **stores: int) -> BandFormula:
        values = [self.body[value] for value in stores.values()]
        forms = (Variation.FULL if x.level is Level.ELEMENT else Variation.LINES for x in values)
        views = [_view(form, x.dtype) for form, x in zip(forms, values, strict=True)] + self.views
        views = [view._replace(buffer=slot) for slot, view in enumerate(views)]
        body = tuple(x._replace(slot=x.slot + len(stores)) if x.op in ACCESSES else x for x in self.body)
        work = MapReduce(tuple(views), 1, body, tuple(stores.values()), tuple(self.constants))
        return BandFormula(work, (*stores, *self._names))


def _view(form: Variation, dtype: DType) -> View:
    along = dtype.itemsize * (Variation.LANES in form)
    return View(
        0, _SOME_BAND, ((along * _SOME_BAND[1] or dtype.itemsize) * (Variation.LINES in form), along), dtype
    )


def check_computable(formula: Map, chip: Chip) -> None:
    body = tuple(x._replace(op=Op.LOAD) if x.op in (Op.INPUT, Op.IOTA) else x for x in formula.body)
    try:
        require_supported(MapReduce((), 0, body, formula.results, formula.constants), chip)
    except UnsupportedError as error:
        raise Ineligible(str(error)) from None


def width_unit(formulas: Iterable[BandFormula]) -> int:
    """The multiple to which rows are padded, so that those of every dtype start on a block."""
    narrowest = min(x.dtype.itemsize for formula in formulas for x in formula.work.body)
    return BLOCK_BYTES // min(narrowest, 2)


class Bench:
    """A vector core's place of work. Its formulas share their temporaries."""

    def __init__(self, k: Builder, band_rows: Expr, width: int, precision: Precision | None) -> None:
        self._k, self._precision = k, precision
        self._largest = Tile(band_rows, Const(width), Const(width))
        self._temporaries = Temporaries(k)
        self._scalars: dict[str, Var] = {}

    def room(self, form: Variation, width: int | None = None) -> Expr:
        """How many elements a buffer for a band needs, if its rows are so wide or else the widest."""
        tile = self._largest if width is None else self._largest._replace(width=Const(width))
        overrun = OVERRUN if self._k.chip.has_vector_registers and Variation.LANES in form else 0
        return labelled(f"{str(form.name).lower()}_room", align_up(tile.elems(form), LANES) + overrun)

    def buffer(self, name: str, dtype: DType, count: Expr, *, slots: int = 1, is_odd: bool = False) -> Tensor:
        return self._temporaries.declare(name, dtype, count, slots=slots, is_odd=is_odd)

    def declare_scalars(self, formulas: Iterable[BandFormula], count: int) -> None:
        """The work's scalars, as parameters. Those that no formula has as an integer are floats."""
        nodes = (node for x in formulas if count for node in self._lowering(x).flow.nodes)
        integers = {node.detail for node in nodes if node.op is Prim.PARAMETER and node.dtype == INT64}
        for name in map(scalar_name, range(count)):
            self._scalars[name] = self._k.param(name, int if name in integers else float)

    def _lowering(self, formula: BandFormula) -> Lowering:
        chip, geometry = self._k.chip, Geometry(formula.work, along_rows=True)
        return Lowering(
            geometry, chip, (), self._precision, in_registers=chip.has_vector_registers, is_split=False
        )

    def compute(
        self,
        formula: BandFormula,
        places: Mapping[str, Place],
        rows: Expr,
        width: int,
        ragged: tuple[Scalar, Scalar] | None = None,
    ) -> None:
        """On rows of `width` elements or, if `ragged`, of so many elements at such a pitch, up to that.

        The full tiles among the inputs may be overwritten.
        """
        lowering = self._lowering(formula)
        flow, registers = lowering.flow, ceil_div(width, LANES)

        def place(node: Node, slot: int) -> Place:
            found = places[formula.names[slot]]
            return found.view(node.dtype) if isinstance(found, Tensor) else found

        style = Style(
            is_chunked=ragged is not None,
            is_long=registers > UNROLL,
            last_registers=min(registers, UNROLL) if ragged else (registers - 1) % UNROLL + 1,
            by_line=False,
            is_wide=False,
            is_padded=ragged is not None,
            broadcasts_once=False,
        )
        values = Values(
            self._k,
            flow,
            style,
            self._largest,
            lambda nodes: {x: place(x, x.detail) for x in nodes},
            self._temporaries,
        )
        values.tile = Tile(rows, *map(as_int, ragged or (width, width)))
        values.places.update((x, self._scalars[x.detail]) for x in flow.nodes if x.op is Prim.PARAMETER)
        with values.scope():
            for slot, node in enumerate(lowering.stores):
                home = place(node, slot)
                assert isinstance(home, Tensor)
                values.homes[node] = home
            stages = [
                nodes for stage in flow.stages(lowering.stores, stores_last=False) for nodes in stage if nodes
            ]
            for number, nodes in enumerate(stages):
                values.compute(nodes, later=[node for later in stages[number + 1 :] for node in later])
