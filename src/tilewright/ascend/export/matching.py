"""An operator's host code, as far as it needs nothing of CANN's: from a call to a plan, and its tiling."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from tilewright.ascend.export.catalogue import Catalogue, PlanCases
from tilewright.ascend.export.prototype import Prototype, TypeRow
from tilewright.ascend.export.size_spelling import HELPERS, SizeSpeller
from tilewright.ascend.export.text import block, comment, function, render
from tilewright.ascend.export.tiling import HostTiling
from tilewright.ir.errors import ArgumentError, UnsupportedError
from tilewright.ir.layout import Shape, broadcast_shapes
from tilewright.ir.sizes import Dim, Size


class MatchingFiles:
    def __init__(self, catalogue: Catalogue, prototype: Prototype, tiling: HostTiling) -> None:
        self._plans, self._prototype, self._tiling = catalogue.plans, prototype, tiling
        self._chip, name = catalogue.job.chip, prototype.name
        self.header_name, self.source_name = f"{name}_tiling.h", f"{name}_tiling.cpp"
        self.data_header_name = f"{name}_tiling_data.h"
        lists = dict.fromkeys(map(tuple, prototype.rows.values()))
        self._lists = {plans: f"plans{number}" for number, plans in enumerate(lists)}
        self.operator = f"{name}_operator()"
        self._signature = f"const tilewright::Operator<{tiling.tiling_type}>& {self.operator}"
        self._infer = f'extern "C" const char* {name}_infer(const int64_t* words, int64_t* answer)'

    def header(self) -> str:
        lines = [
            *comment(f"The host tiling of {self._prototype.op_type} on {self._chip}. It has plans for:"),
            *(line for plan in self._plans for line in comment(f"- {self._describe(plan)}")),
            "#pragma once",
            "",
            f'#include "../op_kernel/{self.data_header_name}"',
            '#include "call.h"',
            "",
            *self._tiling.tiling_struct(),
            f"{self._signature};",
            f"{self._infer};",
        ]
        return render(lines)

    def source(self) -> str:
        lines = [
            *comment(
                "For each plan, Tile goes from its sizes to a launch, and Match from a call to its sizes."
            ),
            f'#include "{self.header_name}"',
            "",
            "using namespace tilewright;",
            "",
            "namespace {",
            "",
            *HELPERS,
            "",
        ]
        parameters = f"const Call& call, std::vector<Shape>& results, {self._tiling.tiling_type}* tiling"
        for number, plan in enumerate(self._plans):
            lines += [*comment(self._describe(plan)), *self._tiling.definition(f"Tile{number}", plan)]
            lines += function(f"bool Match{number}({parameters})", self._match(number, plan))
        lines += ["}  // namespace", ""]
        declaration = f"static const Operator<{self._tiling.tiling_type}> op ="
        kind = f"static const std::vector<Operator<{self._tiling.tiling_type}>::Match>"
        lists = [f"{kind} {name} = {_braced(f'Match{n}' for n in x)};" for x, name in self._lists.items()]
        lines += function(self._signature, [*lists, *block(declaration, self._fields(), "};"), "return op;"])
        lines += function(self._infer, [f"return {self.operator}.Infer(words, answer);"])
        return render(lines[:-1])

    def _describe(self, plan: PlanCases) -> str:
        given, results = ([x for x in plan.arrays if x.is_given is side] for side in (True, False))
        text = ", ".join(
            f"{self._prototype.parameters[x.name]} {x.layout.dtype}{list(x.layout.shape)}" for x in given
        )
        text += "".join(f" -> {list(x.layout.shape)}" for x in results[:1]) + " in HF32" * plan.has_hf32
        return "; ".join([text, *(f"{dim.min} <= {dim} <= {dim.max}" for dim in plan.dims)])

    def _match(self, number: int, plan: PlanCases) -> Iterator[str]:
        interface, spell = self._prototype.interface, SizeSpeller(plan.dims)
        given, results = (
            [x.layout.shape for x in plan.arrays if x.is_given is side] for side in (True, False)
        )
        if interface.is_flat:
            given = [shape if len(shape) == 1 else (math.prod(shape),) for shape in given]
        given += results[:1] * interface.takes_shape
        batch_axes = _batch_axes(
            given, self._inner_axes(), [x.layout.shape for x in plan.arrays if x.is_result]
        )

        def spelt(shape: Shape) -> str:
            return f"Shape{_braced(map(spell, shape))}"

        yield from (f"const int64_t {name} = {_reading(dim, given)};" for dim, name in spell.names.items())
        tests = ["!call.AllowsHf32()"] * (interface.takes_math_type and plan.has_hf32)
        tests.append(
            f"!Tile{number}({', '.join([*spell.names.values(), 'call.attributes.data()', 'tiling'])})"
        )
        yield from block(f"if ({' || '.join(tests)})", ["return false;"])
        yield f"results = {_braced(f'call.Result({spelt(shape)}, {batch_axes})' for shape in results)};"
        yield f"return call.Has({_braced(map(spelt, given))});"

    def _inner_axes(self) -> tuple[int, ...]:
        interface = self._prototype.interface
        return (interface.inner_axes or ()) + (0,) * interface.takes_shape

    def _fields(self) -> Iterator[str]:
        prototype, interface = self._prototype, self._prototype.interface
        rows = (_signature(row, self._lists[tuple(plans)]) for row, plans in prototype.rows.items())
        yield from block("/*signatures=*/", rows, "},")
        yield f"/*written=*/{_braced(str(prototype.inputs.index(x)) for x in prototype.written)},"
        yield f"/*inner_axes=*/{_braced(map(str, self._inner_axes()))},"
        joining = (str(n) for n, printer in enumerate(self._tiling.printers) if printer.program.joins_blocks)
        yield f"/*joining=*/{_braced(joining)},"
        yield f"/*attribute_count=*/{len(prototype.attributes)},"
        for name in ("takes_shape", "takes_math_type", "is_flat"):
            yield f"/*{name}=*/{str(getattr(interface, name)).lower()},"


def _braced(items: Iterable[str]) -> str:
    return f"{{{', '.join(items)}}}"


def _signature(row: TypeRow, plans: str) -> str:
    types = (_braced(f"Type::{'bool8' if name == 'bool' else name}" for name in side) for side in row)
    return _braced([*types, plans]) + ","


def _reading(dim: Dim, shapes: Sequence[Shape]) -> str:
    """The dimension's value, from the simplest extent that depends on it alone."""
    readings = []
    for position, shape in enumerate(shapes):
        for back, extent in enumerate(reversed(shape)):
            if isinstance(extent, Size) and extent.terms.keys() - {()} == {(dim,)}:
                text, offset, scale = (
                    f"Extent(call.shapes[{position}], {back})",
                    extent.terms.get((), 0),
                    extent.terms[dim,],
                )
                text = f"({text} - {offset})" if offset else text
                readings.append(text if scale == 1 else f"{text} / {scale}")
    if not readings:
        raise UnsupportedError(f"an operator's call would not tell {dim}: make it an extent of an input")
    return min(readings, key=len)


def _batch_axes(given: Sequence[Shape], inner_axes: Sequence[int], results: Sequence[Shape]) -> int:
    if not inner_axes:
        return 0
    batches = [shape[: len(shape) - count] for shape, count in zip(given, inner_axes, strict=True)]
    if any(count > len(shape) for shape, count in zip(given, inner_axes, strict=True)):
        raise ArgumentError(f"inner_axes={inner_axes} counts more axes than the shapes {given} have")
    batch = broadcast_shapes(*batches)
    if strangers := [list(shape) for shape in results if shape[: len(batch)] != batch]:
        raise ArgumentError(
            f"with inner_axes={inner_axes} the batch is {list(batch)}, and the result {strangers[0]} does "
            "not start with it"
        )
    return len(batch)
