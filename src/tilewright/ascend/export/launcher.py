"""The part of a project that knows the sizes: plain C++ that launches the kernels with their tilings."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tilewright.ascend.export.job import GM_ALIGNMENT_BYTES, Array, Call, Job, Pointer, Region
from tilewright.ascend.export.kernels import KernelFiles, KernelPrinter
from tilewright.ascend.export.names import Namespace, identifier
from tilewright.ascend.export.text import block, c_header, comment, function, render
from tilewright.ir.dtypes import unsigned


class LauncherFiles:
    def __init__(self, job: Job, kernels: KernelFiles) -> None:
        self._job = job
        self._kernels = kernels
        self.header_name = f"{job.name}_launch.h"
        self.source_name = f"{job.name}_launch.cpp"
        self.workspace_macro = f"{job.name.upper()}_WORKSPACE_BYTES"
        self.statuses = [region for region in job.regions if region.faults]
        self._parameters = _parameter_names(job, kernels)
        arrays = [f"{'' if x.is_result else 'const '}void* {self._parameters[x.name]}" for x in job.arrays]
        self._prepare = f"int {job.name}_prepare(void* workspace)"
        self._launch = f"int {job.name}_launch({', '.join([*arrays, 'void* workspace', 'void* stream'])})"
        self._fault = f"const char* {job.name}_fault(void* workspace)"

    def header(self) -> str:
        job = self._job
        body = [
            f"#define {self.workspace_macro} {job.workspace_bytes}",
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
        preface = comment(f"{job.name} on {job.chip}, for one set of sizes. An int result is an aclError.")
        return render(c_header(f"{job.name.upper()}_LAUNCH_H", preface, body))

    def source(self) -> str:
        job = self._job
        tables = [region for region in job.regions if region.contents is not None and region.size_bytes]
        lines = [
            *comment(f"The planned tilings of {job.name}, and the order of its kernels."),
            f'#include "{self.header_name}"',
            "",
            '#include "acl/acl.h"',
            f'#include "{self._kernels.header_name}"',
            "",
        ]
        if job.regions:
            lines += comment("The parts of the workspace.")
            lines += [f"constexpr int64_t {r.name}_offset = {r.offset_bytes};" for r in job.regions]
            lines.append("")
        lines += function(
            "inline uint8_t* At(const void* base, int64_t offset_bytes)",
            ["return (uint8_t*)base + offset_bytes;"],
        )
        lines += function(self._launch, self._launch_body())
        if self.statuses:
            lines += function(self._fault, self._fault_body())
        lines += (line for table in tables for line in _table(table))
        uploads = (
            line
            for table in tables
            for line in _checked(
                f"aclrtMemcpy({_address(table)}, {table.size_bytes}, {table.name}_data, {table.size_bytes}, "
                "ACL_MEMCPY_HOST_TO_DEVICE)"
            )
        )
        lines += function(self._prepare, [*uploads, "return ACL_SUCCESS;"])
        return render(lines[:-1])

    def _launch_body(self) -> Iterator[str]:
        for status in self.statuses:
            size = status.size_bytes
            yield from _checked(f"aclrtMemsetAsync({_address(status)}, {size}, 0, {size}, stream)")
        for number, call in enumerate(self._job.calls):
            printer = self._kernels.printers[call.binding.program]
            yield from _launch(call, printer, f"tiling{number}", self._parameters)
        yield "return ACL_SUCCESS;"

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


def _parameter_names(job: Job, kernels: KernelFiles) -> dict[str, str]:
    """By each array's own name: the user's, unless the launch function needs that for something else."""
    taken = ["workspace", "stream", "error", *(f"tiling{number}" for number in range(len(job.calls)))]
    taken += [f"{region.name}_offset" for region in job.regions]
    taken += [printer.launcher for printer in kernels.printers.values()]
    names = Namespace(taken=[*taken, "aclrtMemsetAsync", "aclError"])
    return {array.name: names.fresh(identifier(array.label) or array.name) for array in job.arrays}


def _describe(array: Array, parameter: str) -> list[str]:
    others = [name for name in (array.label, array.name) if name not in ("", parameter)]
    aside = f" ({', '.join(others)})" if others else ""
    return comment(f"- {parameter}{aside}: {array.layout}{', written' if array.is_result else ''}")


def _launch(call: Call, printer: KernelPrinter, tiling: str, parameters: Mapping[str, str]) -> Iterator[str]:
    binding = call.binding
    arguments = [str(binding.blocks), "stream", *(_pointer(pointer, parameters) for pointer in call.pointers)]
    yield from comment(call.summary)
    if binding.tiling:
        fields = (f"{_value(printer, v)},  // {printer.name(name)}" for name, v in binding.tiling.items())
        yield from block(f"const {printer.tiling_type} {tiling} =", fields, "};")
        arguments.append(f"&{tiling}")
    yield f"{printer.launcher}({', '.join(arguments)});"


def _value(printer: KernelPrinter, value: Any) -> str:
    return f"{{{', '.join(map(printer, value))}}}" if isinstance(value, tuple) else printer(value)


def _pointer(pointer: Pointer, parameters: Mapping[str, str]) -> str:
    base, offset_bytes = pointer
    start = _address(base) if isinstance(base, Region) else parameters[base.name]
    return f"At({start}, {offset_bytes})" if offset_bytes else start


def _address(region: Region) -> str:
    return f"At(workspace, {region.name}_offset)"


def _checked(call: str) -> list[str]:
    return block(f"if (const aclError error = {call})", ["return error;"])


def _table(region: Region) -> list[str]:
    assert region.contents is not None
    words = region.contents.view(unsigned(region.contents.itemsize))
    suffix = "u" if words.itemsize == 8 else ""
    values = ", ".join(f"{word}{suffix}" for word in words.tolist())
    return [f"static const {words.dtype}_t {region.name}_data[] = {{{values}}};", ""]
