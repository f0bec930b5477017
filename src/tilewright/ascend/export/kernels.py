"""Tile programs as Ascend C. Nothing here depends on sizes: those arrive in each kernel's TilingData."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tilewright.ascend.chips import Chip, Core, Memory
from tilewright.ascend.export.job import Array, Job
from tilewright.ascend.export.names import Namespace, camel_case, identifier, project_name
from tilewright.ascend.export.text import block, c_header, comment, function, render
from tilewright.ascend.ir.expr import BLOCK_COUNT, BLOCK_INDEX, SUB_BLOCK_INDEX, Expr, Var
from tilewright.ascend.ir.program import Body, Declare, Loop, Program, Statement, assigned_names, walk
from tilewright.ascend.ir.spelling import Speller
from tilewright.ascend.ir.tensors import Storage

_POSITIONS = {
    Memory.UB: "VECCALC",
    Memory.L1: "A1",
    Memory.L0A: "A2",
    Memory.L0B: "B2",
    Memory.L0C: "CO1",
    Memory.BT: "C2",
}
_BLOCK_CALLS = {BLOCK_INDEX.name: "GetBlockIdx()", BLOCK_COUNT.name: "GetBlockNum()"}
_BLOCK_CALLS[SUB_BLOCK_INDEX.name] = "GetSubBlockIdx()"
_CORE_RATIOS = {Core.VECTOR: "0, 1", Core.CUBE: "1, 0", Core.MIXED: "1, 2"}
_HELPERS = {"Least": "b < a ? b : a", "Greatest": "b > a ? b : a"}


class KernelPrinter(Speller):
    """One program, as a TilingData struct, a kernel and a C function that launches it."""

    def __init__(self, program: Program, stem: str, labels: Mapping[str, str] = {}) -> None:
        """`labels` rename GM tensors, and the buffers and variables that are named after them."""
        self.program = program
        self._stem = stem
        self.kernel = f"{stem}_kernel"
        self.launcher = f"{stem}_kernel_launch"
        self.tiling_type = f"{camel_case(stem)}TilingData"
        declared = [statement.assigned for statement in walk(program.body) if statement.assigned is not None]
        named: list[Var | Storage] = [*program.params, *program.tensors, *program.buffers, *declared]
        self._own_names = [*_BLOCK_CALLS, *(each.name for each in named)]
        self._names = Namespace(self._own_names, taken=["tiling"])
        self._labels = labels
        self._renamed = {param.name: self._names[param.name] for param in program.params}
        self._used = {name for expr in _expressions(program.body) for name in expr.variables()}
        self._pointers = {
            tensor: self._names.fresh(f"{labels.get(tensor.name, tensor.name)}_gm")
            for tensor in program.tensors
        }
        self._constants: dict[Hashable, Var] = {}
        """Those in scope, by the label and the key of their value."""

    def name(self, name: str) -> str:
        head, _, _ = name.partition("_")
        if head in self._labels and name not in self._renamed:
            self._renamed[name] = self._names.fresh(self._labels[head] + name.removeprefix(head))
        return self._renamed.get(name) or self._names[name]

    def function_name(self, name: str) -> str:
        return self._names[f"{self._stem}.{name}" + ("" if "_vf" in name else ".vf")]

    def _expr(self, expr: Expr) -> tuple[str, int]:
        return super()._expr(self._constants.get((expr.label, expr.key), expr) if expr.label else expr)

    def body(self, body: Body) -> Iterator[str]:
        with self._scope():
            yield from super().body(body)

    def statement(self, statement: Statement) -> Iterator[str]:
        if not isinstance(statement, Declare) or statement.var.name in self._used:
            # What is the same on every trip of a loop is declared before it.
            exprs = _expressions((statement,)) if isinstance(statement, Loop) else statement.expressions()
            yield from self._declare_labelled(exprs, assigned_names((statement,)))
            yield from super().statement(statement)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        outer = self._constants.copy()
        yield
        self._constants = outer

    def _declare_labelled(self, exprs: Iterable[Expr], unknown: Collection[str] = ()) -> Iterator[str]:
        """A constant for each labelled part that has none yet, unless it reads an `unknown` variable."""
        for expr in exprs:
            if expr.label and (expr.label, expr.key) in self._constants:
                continue
            yield from self._declare_labelled(expr.children, unknown)
            if expr.label and expr.variables().isdisjoint(unknown):
                taken = [
                    *self._own_names,
                    *self._renamed.values(),
                    *(var.name for var in self._constants.values()),
                ]
                var = Var(Namespace(taken=taken).fresh(expr.label), expr.is_float)
                yield f"const {self.scalar_type(var)} {self(var)} = {self(expr)};"
                self._constants[expr.label, expr.key] = var

    def tiling_struct(self) -> list[str]:
        if not self.program.params:
            return []
        fields = [
            f"{self.scalar_type(param)} {self.name(param.name)}{f'[{param.length}]' if param.length else ''};"
            for param in self.program.params
        ]
        return [*block(f"typedef struct {self.tiling_type}", fields, f"}} {self.tiling_type};"), ""]

    def launcher_signature(self) -> str:
        parameters = [
            f"{'const ' if tensor.role == 'input' else ''}void* {pointer}"
            for tensor, pointer in self._pointers.items()
        ]
        parameters += [f"const {self.tiling_type}* tiling"] if self.program.params else []
        return f"void {self.launcher}({', '.join(['uint32_t blocks', 'void* stream', *parameters])})"

    def launcher_declaration(self) -> list[str]:
        sizes = [
            f"// {pointer}: {self.type(tensor.dtype)}[{self(tensor.count)}]"
            for tensor, pointer in self._pointers.items()
        ]
        return [*sizes, f"{self.launcher_signature()};", ""]

    def launcher_definition(self) -> list[str]:
        arguments = [f"(uint8_t*){pointer}" for pointer in self._pointers.values()]
        arguments += ["*tiling"] if self.program.params else []
        launch = f"{self.kernel}<<<blocks, 0, stream>>>({', '.join(arguments)});"
        return function(f'extern "C" {self.launcher_signature()}', [launch])

    def kernel_definition(self) -> list[str]:
        return self._definition(self._qualifiers(), self.tiling_type)

    def branch_definition(self) -> list[str]:
        """The kernel as a function, for an operator's one kernel to call."""
        return self._definition("__aicore__ inline", f"const {self.tiling_type}&")

    def _definition(self, qualifiers: str, tiling_type: str) -> list[str]:
        program = self.program
        parameters = [f"__gm__ uint8_t* {pointer}" for pointer in self._pointers.values()]
        parameters += [f"{tiling_type} tiling"] if program.params else []
        with self._scope():
            body = [
                "InitSocState();",
                *self._block_position(),
                *self._global_tensors(),
                *self._local_tensors(),
                "",
                *(line for statement in program.body for line in self.statement(statement)),
                "PipeBarrier<PIPE_ALL>();",
            ]
        return function(f"{qualifiers} void {self.kernel}({', '.join(parameters)})", body)

    def _qualifiers(self) -> str:
        """Only a __mix__ kernel has cross-core flags, and only in batch mode do all its blocks start."""
        program = self.program
        if program.core is not Core.MIXED and not program.joins_blocks:
            return f"__global__ __{program.core}__"
        return f"{'__schedmode__(1) ' * program.joins_blocks}__global__ __mix__({_CORE_RATIOS[program.core]})"

    def _block_position(self) -> list[str]:
        calls = dict(_BLOCK_CALLS)
        if self.program.core is Core.MIXED:  # its vector cores are numbered apart
            calls[BLOCK_INDEX.name] = "GetBlockIdx() / GetSubBlockNum()"
        return [f"const int64_t {name} = {call};" for name, call in calls.items() if name in self._used]

    def _global_tensors(self) -> Iterator[str]:
        yield ""
        for tensor, pointer in self._pointers.items():
            name, element = self.name(tensor.name), self.type(tensor.dtype)
            yield f"GlobalTensor<{element}> {name};"
            yield f"{name}.SetGlobalBuffer((__gm__ {element}*){pointer}, {self(tensor.count)});"
            if tensor.bypass_l2:
                yield f"{name}.SetL2CacheHint(CacheMode::CACHE_MODE_DISABLE);"

    def _local_tensors(self) -> Iterator[str]:
        if self.program.buffers:
            yield ""
        for buffer in self.program.buffers:
            start, count = self.program.addresses[buffer], buffer.slots * buffer.pitch
            yield from self._declare_labelled([start, count])
            place = f"TPosition::{_POSITIONS[buffer.memory]}, {self(start)}, {self(count)}"
            yield f"LocalTensor<{self.type(buffer.dtype)}> {self.name(buffer.name)}({place});"


class KernelFiles:
    """The kernels of a job. A program that is launched twice is printed once."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.header_name = f"{job.name}_kernels.h"
        self.source_name = f"{job.name}_kernels.asc"
        self.printers: dict[Program, KernelPrinter] = {}
        stems = Namespace()
        for program in dict.fromkeys(call.binding.program for call in job.calls):
            own = project_name(program.name)
            stem = stems.fresh(own if own == job.name else f"{job.name}_{own}")
            self.printers[program] = KernelPrinter(program, stem, _labels(job, program))

    def header(self) -> str:
        body = [
            line
            for printer in self.printers.values()
            for line in (*printer.tiling_struct(), *printer.launcher_declaration())
        ]
        preface = comment("Each kernel's tiling data, and a function that launches it on an aclrtStream.")
        return render(c_header(f"{self._job.name.upper()}_KERNELS_H", preface, body))

    def source(self, *, standalone: bool = False) -> str:
        """A standalone source declares the tiling data itself; the other takes it from the header."""
        header = None if standalone else self.header_name
        return _source(self._job.name, self._job.chip, self.printers.values(), header)


def lone_kernel(program: Program, prefix: str) -> tuple[str, str]:
    """The standalone source of one program, and the name of the function that launches it."""
    printer = KernelPrinter(program, f"{prefix}_{project_name(program.name)}")
    return _source(prefix, program.chip, [printer], None), printer.launcher


def _labels(job: Job, program: Program) -> dict[str, str]:
    """For each GM tensor that has only a number, the user's name for the array that it always is."""
    calls = [call for call in job.calls if call.binding.program is program]
    labels = {}
    for tensor, *pointers in zip(program.tensors, *(call.pointers for call in calls), strict=True):
        found = {base.label if isinstance(base, Array) else "" for base, _ in pointers}
        if re.fullmatch(r"(in|out)\d+", tensor.name) and len(found) == 1 and (label := identifier(*found)):
            labels[tensor.name] = label
    return labels


def device_code(printers: Iterable[KernelPrinter], define: Callable[[KernelPrinter], list[str]]) -> list[str]:
    """The kernels, each after what it needs at file scope."""
    kernels: list[str] = []
    defined: set[str] = set()
    for printer in printers:
        for text in printer.definitions(printer.program.body):
            kernels += [] if text in defined else [*text.splitlines(), ""]
            defined.add(text)
        kernels += define(printer)
    return [*_helpers(kernels), *kernels]


def architecture_guard(chip: Chip) -> list[str]:
    return [
        f"#if defined(__NPU_ARCH__) && __NPU_ARCH__ != {chip.architecture}",
        f'#error "these kernels are for --npu-arch=dav-{chip.architecture}"',
        "#endif",
        "",
    ]


def _source(name: str, chip: Chip, printers: Collection[KernelPrinter], header: str | None) -> str:
    structs = [line for printer in printers for line in printer.tiling_struct()] if header is None else []
    return render(
        [
            *comment(f"The kernels of {name} for {chip}, generated by Tilewright."),
            '#include "acl/acl.h"',
            '#include "kernel_operator.h"',
            *([] if header is None else [f'#include "{header}"']),
            "",
            *("#ifdef ASCENDC_CPU_DEBUG", '#include "cpu_debug_launch.h"', "#endif"),
            "",
            *architecture_guard(chip),
            "using namespace AscendC;",
            "",
            *structs,
            *device_code(printers, KernelPrinter.kernel_definition),
            *(line for printer in printers for line in printer.launcher_definition()),
        ][:-1]
    )


def _expressions(body: Body) -> Iterator[Expr]:
    return (expr for statement in walk(body) for expr in statement.expressions())


def _helpers(kernels: Sequence[str]) -> Iterator[str]:
    for name, value in _HELPERS.items():
        if any(f"{name}<" in line for line in kernels):
            yield from (
                "template <typename T>",
                f"__aicore__ inline T {name}(T a, T b) {{ return {value}; }}",
                "",
            )
