"""The vector cores' share of a product: its prologues, which make the factors, and its epilogue."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.ascend.chips import Chip
from tilewright.ascend.ir.expr import Expr, align_up
from tilewright.ascend.kernels.fused.geometry import Variation
from tilewright.ascend.kernels.matmul.feeds import FactorForm, padding_unit
from tilewright.ascend.kernels.mixed.channels import GM_SLOTS, FactorChannel, Inbox, Link, SumsChannel, bands
from tilewright.ascend.kernels.mixed.formulas import BandFormula, Bench, FormulaWriter
from tilewright.ascend.kernels.mixed.ports import BandPort, PortForm, load_all, place, port_form, whole
from tilewright.ascend.kernels.rings import Span
from tilewright.ascend.language.builder import Builder
from tilewright.ir.backend import Precision
from tilewright.ir.matmul import A, B, Matmul
from tilewright.ir.products import OUT
from tilewright.ir.view import View

_NAMES = {OUT: "out", A: "a", B: "b"}


class Maps(NamedTuple):
    """A product's maps, on its matrices as they lie in GM."""

    formulas: tuple[BandFormula | None, BandFormula | None, BandFormula | None]
    """On the result, on a and on b."""
    ports: tuple[PortForm, ...]
    scalar_count: int
    precision: Precision | None = None
    direct_slots: int = 0
    """How many tiles of sums UB holds. With none, they go by way of GM."""

    @property
    def present(self) -> list[BandFormula]:
        return [formula for formula in self.formulas if formula]


def maps_of(
    work: Matmul, turned: Mapping[int, bool], chip: Chip
) -> tuple[Maps, tuple[tuple[str, View], ...]]:
    """And the view of each port. `turned` says of each operand whether its columns are contiguous."""
    formulas: list[BandFormula | None] = [None] * 3
    ports: dict[PortForm, View] = {}
    for operand, formula in work.maps:
        own, operands = f"{_NAMES[operand]}_mapped", {}
        for slot in (operand, *formula.slots):
            view = work.views[slot].turned if turned[operand] else work.views[slot]
            port = port_form(own if slot == operand else f"in{slot}", view, chip, is_stored=slot == OUT)
            port = whole(port, view) if slot == operand else port
            ports[port], operands[slot] = view, (port.name, port.form)
        w = FormulaWriter()
        given = {
            formula.input: w.load("sums" if operand == OUT else own, Variation.FULL, formula.input_dtype)
        }
        (result,) = w.adopt(formula, formula.results, given, operands)
        formulas[operand] = w.finish(**{own if operand == OUT else "factor": result})
    maps = Maps((formulas[OUT], formulas[A], formulas[B]), tuple(ports), len(work.scalars))
    return maps, tuple((port.name, view) for port, view in ports.items())


def place_ports(views: Sequence[tuple[str, View]], axes: Sequence[int | None]) -> dict[str, Any]:
    return {
        field: value
        for name, view in views
        for field, value in place(
            name, view, [x if view.batch_strides else None for x in axes]
        ).parameters.items()
    }


class VectorSide:
    def __init__(
        self,
        k: Builder,
        maps: Maps,
        widths: tuple[int, int, int],
        l1: Mapping[str, Expr],
        axes: int,
        forms: tuple[FactorForm, FactorForm],
    ) -> None:
        self._k, self._maps, self._widths, self._forms = k, maps, widths, forms
        self._band_rows = k.param("band_rows")
        widest = max(width for width, formula in zip(widths, maps.formulas, strict=True) if formula)
        self._bench = bench = Bench(k, self._band_rows, widest, maps.precision)
        bench.declare_scalars(maps.present, maps.scalar_count)
        width_of = {
            name: width for width, x in zip(widths, maps.formulas, strict=True) if x for name in x.names
        }
        self._ports = {port.name: BandPort(k, bench, port, width_of[port.name], axes) for port in maps.ports}
        self.results: SumsChannel | None = None
        self.factors: dict[str, FactorChannel] = {}
        if epilogue := maps.formulas[OUT]:
            dtype = epilogue.work.views[epilogue.names.index("sums")].dtype
            inbox = None if maps.direct_slots else Inbox(k, bench, widths[OUT] * dtype.itemsize)
            link = Link("results", OUT, maps.direct_slots or GM_SLOTS)
            self.results = SumsChannel(k, link, dtype, l1["m"], widths[OUT], inbox)
        for operand, axis in ((A, "m"), (B, "n")):
            if prologue := maps.formulas[operand]:
                dtype, slots = prologue.work.views[0].dtype, forms[operand - A].l1_slots
                link = Link(_NAMES[operand], operand, slots if k.chip.has_direct_paths else GM_SLOTS)
                self.factors[link.name] = FactorChannel(k, bench, link, dtype, l1[axis] * l1["k"], slots)

    def make_factors(self, coordinates: Sequence[Expr], rows: Span, columns: Span, chunk: Span) -> None:
        for operand, along in ((A, rows), (B, columns)):
            if formula := self._maps.formulas[operand]:
                is_turned = self._forms[operand - A].transposed
                self._make(operand, formula, coordinates, *((chunk, along) if is_turned else (along, chunk)))

    def _make(
        self, operand: int, formula: BandFormula, coordinates: Sequence[Expr], rows: Span, columns: Span
    ) -> None:
        channel, width = self.factors[_NAMES[operand]], self._widths[operand]
        unit = padding_unit(formula.work.views[0].dtype, transposed=self._forms[operand - A].transposed)
        with channel.filling(), bands(self._k, rows.size, self._band_rows) as (band, _):
            own = Span(rows.start + band.start, band.size)
            places = load_all(self._ports, formula.inputs, coordinates, own, columns, width)
            with channel.sending(band, columns.size, width, align_up(rows.size, unit)) as factor:
                self._bench.compute(formula, places | {"factor": factor}, band.size, width)

    def finish(self, coordinates: Sequence[Expr], rows: Span, columns: Span) -> None:
        formula, results, width = self._maps.formulas[OUT], self.results, self._widths[OUT]
        if formula is None or results is None:
            return
        out = self._ports[formula.outputs[0]]
        with results.draining(), bands(self._k, rows.size, self._band_rows) as (band, first):
            where = coordinates, Span(rows.start + band.start, band.size), columns, width
            places = {
                "sums": results.band(band, first, width),
                **load_all(self._ports, formula.inputs, *where),
            }
            self._bench.compute(formula, {**places, formula.outputs[0]: out.advance()}, band.size, width)
            out.store(*where)

    def close(self) -> None:
        for channel in filter(None, (self.results, *self.factors.values())):
            channel.close()
