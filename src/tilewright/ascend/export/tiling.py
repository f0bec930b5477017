"""Host tiling: plain C++ from sizes to launches, printed from the arithmetic that the simulator is given."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from tilewright.ascend.chips import MIB
from tilewright.ascend.export.catalogue import Catalogue, PlanCases, TiledLaunch, TilingCase
from tilewright.ascend.export.kernels import KernelFiles
from tilewright.ascend.export.names import camel_case
from tilewright.ascend.export.size_spelling import SizeSpeller
from tilewright.ascend.export.text import block, comment, function
from tilewright.ir.exports import MAX_ARRAY_BYTES
from tilewright.ir.sizes import Region, Size, at_most, dims_of, substituted

REPORTED = ("shape_size", "tile_size", "block_factor", "metadata_ready")
"""The fields of CANN's own tilings, which a launch carries beside what its kernel reads."""
SYSTEM_WORKSPACE_BYTES = 16 * MIB
"""CANN keeps so much of an operator's workspace, and gives its kernel the rest (`RESERVED_WORKSPACE`)."""


class HostTiling:
    def __init__(self, catalogue: Catalogue, kernels: KernelFiles, *, is_operator: bool = False) -> None:
        """An operator has attributes, and keeps its tables in its kernel instead of its workspace."""
        self._catalogue, self._is_operator = catalogue, is_operator
        job, launches = catalogue.job, catalogue.launches
        self.printers = [kernels.printers[call.binding.program] for call in job.calls]
        """One for each of the catalogue's kernels."""
        self.launch_type, self.tiling_type = f"{camel_case(job.name)}Launch", f"{camel_case(job.name)}Tiling"
        self._reported = [name for name in REPORTED if any(name in x.call.report for x in launches)]
        self._offsets = max((len(x.offsets_bytes) for x in launches if _has_offsets(x)), default=0)

    def launch_struct(self) -> list[str]:
        members = [f"{x.tiling_type} {x.kernel};" for x in dict.fromkeys(self.printers) if x.program.params]
        offsets = f"int64_t offsets_bytes[{self._offsets}];  // of the kernel's tensors, in their arrays"
        fields = [
            "int64_t tiling_key;",
            "int64_t kernel;  // which program runs, and on which arrays and tables",
            "int64_t block_num;",
            *(f"int64_t {name};" for name in self._reported),
            *([offsets] if self._offsets else ()),
            *(block("union", members, "} data;") if members else ()),
        ]
        return [*block(f"typedef struct {self.launch_type}", fields, f"}} {self.launch_type};"), ""]

    def tiling_struct(self) -> list[str]:
        most = max([1, *(len(case.launches) for case in self._catalogue.cases)])
        fields = [
            "int64_t workspace_bytes;",
            "int64_t launch_count;",
            f"{self.launch_type} launches[{most}];",
        ]
        return [*block(f"typedef struct {self.tiling_type}", fields, f"}} {self.tiling_type};"), ""]

    def offsets(self, kernel: int) -> list[str | None]:
        """Where each of a kernel's tensors starts in `launch`, or None if that is always at 0."""
        launches = [x.offsets_bytes for x in self._catalogue.launches if x.kernel == kernel]
        return [
            f"launch.offsets_bytes[{number}]" if any(map(_is_not_zero, offsets)) else None
            for number, offsets in enumerate(zip(*launches, strict=True))
        ]

    def signature(self, name: str, plan: PlanCases) -> str:
        attributes = ["const float* attributes"] if self._is_operator else []
        parameters = [*SizeSpeller(plan.dims).parameters, *attributes, f"{self.tiling_type}* tiling"]
        return f"int {name}({', '.join(parameters)})"

    def definition(self, name: str, plan: PlanCases) -> list[str]:
        """A function that gives 1, or 0 for sizes that no kernel serves."""
        return function(self.signature(name, plan), self._body(plan))

    def _body(self, plan: PlanCases) -> Iterator[str]:
        spell = SizeSpeller(plan.dims)
        if refusals := [*_refusals(plan, spell)]:
            yield from block(f"if ({' || '.join(refusals)})", ["return 0;"])
        alike: dict[tuple[str, ...], list[Region]] = defaultdict(list)
        for case in plan.cases:
            alike[tuple(self._case(self._most_general(case, plan), plan))].append(case.serves)
        for body, regions in alike.items():
            if (test := spell.any_of(regions)) == "true":
                yield from body
                return
            yield from block(f"if ({test})", body)
        yield "return 0;"

    def _most_general(self, case: TilingCase, plan: PlanCases) -> TilingCase:
        """A size such as 1 has a plan of its own, whose numbers a range's formulas may give as well."""

        def numbers(of: TilingCase) -> Any:
            return of.scratch_bytes, [(self._head(x), x.call.tiling) for x in of.launches]

        points, kernels = case.serves.points, [x.kernel for x in case.launches]
        for other in plan.cases[::-1] if points else []:
            if [x.kernel for x in other.launches] == kernels and other.attributes == case.attributes:
                with suppress(ZeroDivisionError):
                    if substituted(numbers(other), points) == numbers(case):
                        return other
        return case

    def _case(self, case: TilingCase, plan: PlanCases) -> Iterator[str]:
        fixed_bytes = SYSTEM_WORKSPACE_BYTES if self._is_operator else self._catalogue.job.workspace_bytes
        workspace_bytes = fixed_bytes + case.scratch_bytes
        fields = [{**self._head(launch), **launch.call.tiling} for launch in case.launches]
        values = [x for each in fields for value in each.values() for x in _items(value)]
        named: dict[str, int] = {
            name: x for each in fields for name, x in each.items() if isinstance(x, Size)
        }
        named = {"blocks": named.pop("block_num", 0), **named}  # Ascend C keeps that name for itself
        spell = SizeSpeller(plan.dims, [*values, workspace_bytes], named)
        lines = [
            line
            for number, launch in enumerate(case.launches)
            for line in self._launch(launch, f"tiling->launches[{number}]", case, spell)
        ]
        lines.append(f"tiling->workspace_bytes = {spell(workspace_bytes)};")
        yield from (*spell.declarations, *lines, f"tiling->launch_count = {len(case.launches)};", "return 1;")

    def _head(self, launch: TiledLaunch) -> dict[str, Any]:
        head: dict[str, Any] = {
            "tiling_key": launch.key,
            "kernel": launch.kernel,
            "block_num": launch.call.blocks,
        }
        head |= {name: launch.call.report.get(name, 0) for name in self._reported}
        return head | ({"offsets_bytes": launch.offsets_bytes} if _has_offsets(launch) else {})

    def _launch(
        self, launch: TiledLaunch, target: str, case: TilingCase, spell: SizeSpeller
    ) -> Iterator[str]:
        call, printer = launch.call, self.printers[launch.kernel]

        def spelt(value: Any, is_float: bool = False) -> str:
            if isinstance(value, list | tuple):
                return f"{{{', '.join(spelt(item, is_float) for item in value)}}}"
            if not isinstance(value, Size):
                return printer(value)
            return f"float({spell(value)})" if is_float else spell(value)

        # Ranges that differ only in how their steps are described share one case.
        yield from comment(call.summary.partition(":")[0] if case.serves.dims else call.summary)
        yield f"{target} = {_braced({name: spelt(x) for name, x in self._head(launch).items()})};"
        data = {x.name: spelt(call.tiling[x.name], x.is_float) for x in printer.program.params}
        data |= {
            x: f"attributes[{case.attributes[n]}]" for x, n in call.scalars.items() if n in case.attributes
        }
        if data:
            yield f"{target}.data.{printer.kernel} = {_braced({printer.name(x): data[x] for x in data})};"


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _braced(values: Mapping[str, str]) -> str:
    return f"{{{', '.join(f'/*{name}=*/{value}' for name, value in values.items())}}}"


def _is_not_zero(size: int) -> bool:
    return isinstance(size, Size) or size != 0


def _has_offsets(launch: TiledLaunch) -> bool:
    return any(map(_is_not_zero, launch.offsets_bytes))


def _refusals(plan: PlanCases, spell: SizeSpeller) -> Iterator[str]:
    """After these, the arithmetic is far from overflow."""
    yield from (f"!In({name}, {dim.min}, {dim.max})" for dim, name in spell.names.items())
    sizes = [x.layout.nbytes for x in plan.arrays if dims_of(x.layout.shape)]
    too_large = dict.fromkeys(spell.as_double(x) for x in sizes if not at_most(x, MAX_ARRAY_BYTES))
    yield from (f"{size} > {MAX_ARRAY_BYTES}" for size in too_large)
