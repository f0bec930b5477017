"""The host side of a project: plain C++ that tiles a call, and launches its kernels."""

from __future__ import annotations

import json
from collections.abc import Iterator

from tilewright.ascend.export.catalogue import Catalogue
from tilewright.ascend.export.job import GM_ALIGNMENT_BYTES, Array, Job, WorkspacePart
from tilewright.ascend.export.kernels import KernelFiles
from tilewright.ascend.export.names import Namespace, identifier
from tilewright.ascend.export.size_spelling import HELPERS, SizeSpeller
from tilewright.ascend.export.text import block, c_header, comment, function, render, table
from tilewright.ascend.export.tiling import HostTiling
from tilewright.ascend.ir.spelling import INDENT

_AT = "inline uint8_t* At(const void* base, int64_t offset_bytes) { return (uint8_t*)base + offset_bytes; }"


class LauncherFiles:
    def __init__(self, catalogue: Catalogue, kernels: KernelFiles) -> None:
        self._job = job = catalogue.job
        (self._plan,) = catalogue.plans
        self._kernels = kernels
        self._tiling = HostTiling(catalogue, kernels)
        self.header_name = f"{job.name}_launch.h"
        self.source_name = f"{job.name}_launch.cpp"
        self.workspace_macro = f"{job.name.upper()}_WORKSPACE_BYTES"
        self.statuses = [region for region in job.regions if region.faults]
        self._sizes = sizes = SizeSpeller(self._plan.dims)
        self._parameters = _parameter_names(job, kernels, sizes)
        arrays = [f"{'' if x.is_result else 'const '}void* {self._parameters[x.name]}" for x in job.arrays]
        parameters = [*arrays, *sizes.parameters, "void* workspace", "void* stream"]
        self._tile = f"{job.name}_tiling({', '.join([*sizes.names.values(), '&tiling'])})"
        self._workspace_bytes = f"int64_t {job.name}_workspace_bytes({', '.join(sizes.parameters)})"
        self._prepare = f"int {job.name}_prepare(void* workspace)"
        self._launch = f"int {job.name}_launch({', '.join(parameters)})"
        self._fault = f"const char* {job.name}_fault(void* workspace)"

    def header(self) -> str:
        job, dims = self._job, self._plan.dims
        if dims:
            workspace = [*comment("-1 for sizes that are not served."), f"{self._workspace_bytes};"]
        else:
            size_bytes = job.workspace_bytes + self._plan.cases[0].scratch_bytes
            workspace = [f"#define {self.workspace_macro} {size_bytes}"]
        body = [
            *self._tiling.launch_struct(),
            *self._tiling.tiling_struct(),
            *comment("Choose the kernels, and their tilings. Gives 1, or 0 for sizes that are not served."),
            f"{self._tiling.signature(f'{job.name}_tiling', self._plan)};",
            "",
            *workspace,
            "",
            *comment("Copy the constant tables into a workspace. Call it once, before the first launch."),
            f"{self._prepare};",
            "",
            *comment(
                "Queue the kernels on an aclrtStream. Each array is given as the device address of its first "
                f"element, and is fastest with its lowest byte on a {GM_ALIGNMENT_BYTES} B boundary. An "
                "array that is written must share no memory with another. Strides are in bytes."
            ),
            *(line for array in job.arrays for line in _describe(array, self._parameters[array.name])),
            f"{self._launch};",
            "",
        ]
        if self.statuses:
            body += comment("Once the stream is synchronised: why a kernel refused its operands, or NULL.")
            body += [f"{self._fault};", ""]
        served = ", ".join(f"{dim.min} <= {dim} <= {dim.max}" for dim in dims) or "one set of sizes"
        preface = comment(
            f"{job.name} on {job.chip}, for {served}. To prepare and to launch give an aclError."
        )
        return render(c_header(f"{job.name.upper()}_LAUNCH_H", preface, body, [self._kernels.header_name]))

    def source(self) -> str:
        job = self._job
        tables = [region for region in job.regions if region.contents is not None and region.size_bytes]
        lines = [
            *comment(f"The host tiling of {job.name}, and the launches that it asks for."),
            f'#include "{self.header_name}"',
            "",
            '#include "acl/acl.h"',
            "",
        ]
        if job.regions:
            lines += comment("The parts of the workspace.")
            lines += [f"constexpr int64_t {r.name}_offset = {r.offset_bytes};" for r in job.regions]
            lines.append("")
        lines += ["namespace {", _AT, *(HELPERS if self._plan.dims else ()), "}  // namespace", ""]
        lines += self._tiling.definition(f"{job.name}_tiling", self._plan)
        if self._plan.dims:
            body = [
                f"{self._tiling.tiling_type} tiling;",
                f"return {self._tile} ? tiling.workspace_bytes : -1;",
            ]
            lines += function(self._workspace_bytes, body)
        lines += function(self._launch, self._launch_body())
        if self.statuses:
            lines += function(self._fault, self._fault_body())
        lines += (line for x in tables for line in table("static const", f"{x.name}_data", x.contents))
        uploads = (
            line
            for x in tables
            for line in _checked(
                f"aclrtMemcpy({_address(x)}, {x.size_bytes}, {x.name}_data, {x.size_bytes}, "
                "ACL_MEMCPY_HOST_TO_DEVICE)"
            )
        )
        lines += function(self._prepare, [*uploads, "return ACL_SUCCESS;"])
        return render(lines[:-1])

    def _launch_body(self) -> Iterator[str]:
        yield f"{self._tiling.tiling_type} tiling;"
        yield from block(f"if (!{self._tile})", ["return ACL_ERROR_INVALID_PARAM;"])
        for status in self.statuses:
            size = status.size_bytes
            yield from _checked(f"aclrtMemsetAsync({_address(status)}, {size}, 0, {size}, stream)")
        cases = (line for kernel in range(len(self._job.calls)) for line in self._case(kernel))
        body = [
            f"const {self._tiling.launch_type}& launch = tiling.launches[index];",
            *block("switch (launch.kernel)", cases),
        ]
        yield from block("for (int64_t index = 0; index < tiling.launch_count; ++index)", body)
        yield "return ACL_SUCCESS;"

    def _case(self, kernel: int) -> Iterator[str]:
        printer, arguments = self._tiling.printers[kernel], ["launch.block_num", "stream"]
        for (base, _), offset in zip(
            self._job.calls[kernel].pointers, self._tiling.offsets(kernel), strict=True
        ):
            start = _address(base) if isinstance(base, WorkspacePart) else self._parameters[base.name]
            arguments.append(f"At({start}, {offset})" if offset else start)
        arguments += [f"&launch.data.{printer.kernel}"] if printer.program.params else []
        yield f"case {kernel}:"
        yield f"{INDENT}{printer.launcher}({', '.join(arguments)});"
        yield f"{INDENT}break;"

    def _fault_body(self) -> Iterator[str]:
        for status in self.statuses:
            value, size = f"{status.name}_value", status.size_bytes
            yield f"int{8 * size}_t {value} = 0;"
            read = f"aclrtMemcpy(&{value}, {size}, {_address(status)}, {size}, ACL_MEMCPY_DEVICE_TO_HOST)"
            yield from block(f"if ({read} != ACL_SUCCESS)", ['return "the status cannot be read";'])
            for code, text in status.faults.items():
                yield from block(f"if ({value} == {code})", [f"return {json.dumps(text)};"])
            yield from block(f"if ({value} != 0)", ['return "the status was overwritten";'])
        yield "return nullptr;"


def _parameter_names(job: Job, kernels: KernelFiles, sizes: SizeSpeller) -> dict[str, str]:
    """By each array's own name: the user's, unless the launch function needs that for something else."""
    taken = ["workspace", "stream", "error", "tiling", "launch", "index", f"{job.name}_tiling"]
    taken += [f"{region.name}_offset" for region in job.regions]
    taken += [printer.launcher for printer in kernels.printers.values()]
    names = Namespace(taken=[*taken, *sizes.names.values(), "aclrtMemsetAsync", "aclError"])
    return {array.name: names.fresh(identifier(array.label) or array.name) for array in job.arrays}


def _describe(array: Array, parameter: str) -> list[str]:
    others = [name for name in (array.label, array.name) if name not in ("", parameter)]
    aside = f" ({', '.join(others)})" if others else ""
    return comment(f"- {parameter}{aside}: {array.layout}{', written' if array.is_result else ''}")


def _address(region: WorkspacePart) -> str:
    return f"At(workspace, {region.name}_offset)"


def _checked(call: str) -> list[str]:
    return block(f"if (const aclError error = {call})", ["return error;"])
