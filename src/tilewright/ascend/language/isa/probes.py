"""Looking at a kernel's scalars and tensors while the simulator runs it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ascend.chips import Memory, Pipe
from tilewright.ascend.ir.errors import ParameterError
from tilewright.ascend.ir.expr import Expr, Scalar, as_expr, as_int
from tilewright.ascend.ir.instruction import Access, Instruction, Machine, Operands, State, reading
from tilewright.ascend.ir.program import Call, Probe, instructions
from tilewright.ascend.ir.spelling import Speller
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.language.isa.cross_core import CrossCoreWaitFlag
from tilewright.ascend.language.tracing import caller, current
from tilewright.ir.errors import ArgumentTypeError


@dataclass(frozen=True, eq=False)
class Print(Instruction):
    items: tuple[str | Expr, ...]

    @property
    def pipe(self) -> Pipe:
        return Pipe.S

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        print(f"[{machine.label}]", *a.items)

    def spell(self, c: Speller) -> str:
        return f"print({', '.join(ascii(x) if isinstance(x, str) else c(x) for x in self.items)})"


@dataclass(frozen=True, eq=False)
class Dump(Instruction):
    tensor: Tensor
    count: Expr
    rows: Expr
    pitch: Expr
    queue: Pipe

    @property
    def pipe(self) -> Pipe:
        return self.queue

    def accesses(self, a: Operands) -> Sequence[Access]:
        self.require_range("count", a.count, 0, 2**31 - 1)
        self.require_range("rows", a.rows, 0, 2**31 - 1)
        return (reading(a.tensor, a.count, (a.rows, a.pitch * self.tensor.dtype.itemsize), needs=None),)

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        (access,), (storage, dtype, address, start, _) = accesses, a.tensor
        texts = [[str(value) for value in row] for row in machine.values(access)]
        if storage.memory is not Memory.GM:
            for row, column in zip(*(machine.states(access).min(-1) < State.DEFINED).nonzero(), strict=True):
                texts[row][column] = "?"
        head = f"[{machine.label}] {storage.name}[{(address - start) // dtype.itemsize}:]"
        print(head, *map(" ".join, texts), sep="\n  " if a.rows > 1 else " ")

    def spell(self, c: Speller) -> str:
        return f"dump({c(self.tensor)}, {c(self.count)})"


def _add(instruction: Instruction) -> None:
    trace, source = current(), caller()
    trace.require_in_scope(*instruction.expressions())
    trace.add(Probe(source, Call(source, instruction)))


def print_(*items: str | Scalar) -> None:
    """Print texts and scalars as the simulator passes here. An export and a profile leave it out."""
    _add(Print(tuple(item if isinstance(item, str) else as_expr(item) for item in items)))


def dump(tensor: Tensor, count: Scalar, *, rows: Scalar = 1, pitch: Scalar | None = None) -> None:
    """Print `rows` runs of `count` elements, `pitch` apart, with ? for each that holds no defined value.

    It shows what the last instruction on the tensor has left. An export and a profile leave it out.
    """
    trace = current()
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(f"dump takes a tensor, not {type(tensor).__name__}: use print_ for a scalar")
    trace.require_side("dump", is_shared=tensor.memory is Memory.GM)
    if tensor.storage not in trace.storages or tensor.memory not in (Memory.GM, *trace.core.memories):
        raise ParameterError(f"dump: a {trace.core} core of this kernel cannot reach {tensor.storage.name}")
    # It queues behind whatever brings the data, which may be a wait for another core.
    earlier = (x for scope in trace.scopes for x in instructions(tuple(scope.statements)))
    pipes = [x.pipe for x in earlier if tensor.storage in x.storages or isinstance(x, CrossCoreWaitFlag)]
    queue = next((pipe for pipe in reversed(pipes) if pipe in trace.core.pipes), Pipe.S)
    _add(Dump(tensor, as_int(count), as_int(rows), as_int(count if pitch is None else pitch), queue))
