"""The scalar unit: runs a program's control flow for one block, and issues its instructions to a consumer.

The simulator and the timing model are the two consumers. The scalar code becomes one Python function,
which runs several times faster than a walk over the statements would.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeAlias

import numpy as np

from tilewright.ascend.chips import Pipe
from tilewright.ascend.ir.binding import Binding
from tilewright.ascend.ir.errors import KernelError, OutOfBoundsError, ParameterError, Source
from tilewright.ascend.ir.expr import (
    OPERATORS,
    POSITIONS,
    Const,
    Expr,
    Op,
    Var,
    constant,
)
from tilewright.ascend.ir.instruction import Operands, Ref
from tilewright.ascend.ir.program import (
    Assign,
    Body,
    Call,
    Declare,
    If,
    Loop,
    Probe,
    Program,
    Statement,
    While,
)
from tilewright.ascend.ir.tensors import Storage, Tensor

_Binder: TypeAlias = Callable[[Binding, Iterator[Any], Iterator[int]], Any]


class Site:
    """A call in the program. One execution of it is given by its scalars and its tensors' addresses."""

    def __init__(self, call: Call, *, is_probe: bool = False) -> None:
        self.instruction = call.instruction
        self.pipe = call.instruction.pipe
        self.source = call.source
        self.result = call.result
        self.is_probe = is_probe
        self.tensors: list[Tensor] = []
        self.scalars: list[Expr] = []
        names = tuple(field.name for field in dataclasses.fields(self.instruction))
        self._operands_type = _operands_type(names)
        self._binders = [self._binder(getattr(self.instruction, name)) for name in names]

    def operands(self, binding: Binding, scalars: tuple[Any, ...], addresses: tuple[int, ...]) -> Operands:
        next_scalars, next_addresses = iter(scalars), iter(addresses)
        return self._operands_type(*[bind(binding, next_scalars, next_addresses) for bind in self._binders])

    def _binder(self, operand: Any) -> _Binder:
        if type(operand) is tuple:
            binders = [self._binder(item) for item in operand]
            return lambda *values: tuple(bind(*values) for bind in binders)
        if isinstance(operand, Expr):
            self.scalars.append(operand)
            return lambda binding, scalars, addresses: next(scalars)
        if not isinstance(operand, Tensor):
            value = int(operand) if isinstance(operand, np.integer) else operand
            return lambda binding, scalars, addresses: value
        self.tensors.append(operand)
        self.scalars.append(operand.slot_index)

        def bind_tensor(binding: Binding, scalars: Iterator[Any], addresses: Iterator[int]) -> Ref:
            address, pitch_bytes, size_bytes = binding.places[operand.storage]
            start = address + next(scalars) * pitch_bytes
            return Ref(operand.storage, operand.dtype, next(addresses), start, start + size_bytes)

        return bind_tensor


@functools.cache
def _operands_type(names: tuple[str, ...]) -> Callable[..., Operands]:
    return collections.namedtuple("Operands", names)


class Consumer(Protocol):
    def issue(self, site: Site, scalars: tuple[Any, ...], addresses: tuple[int, ...]) -> Any:
        """Take one instruction, and return its scalar result if it has one."""

    def compute(self, operations: int) -> None:
        """Note that a block of statements with so many scalar operations begins."""

    def iterate(self, indices: range) -> Iterable[int]:
        """The iterations of a loop to run."""


def run_block(binding: Binding, block: int, consumer: Consumer, sub_block: int = 0) -> None:
    """Run one core's program from end to end. That of a mixed block's core is a `Binding.part`."""
    with np.errstate(all="ignore"):
        collections.deque(start_block(binding, block, consumer, sub_block, is_simulated=False), maxlen=0)


def start_block(
    binding: Binding, block: int, consumer: Consumer, sub_block: int, *, is_simulated: bool = True
) -> Iterator[None]:
    """The simulator's run, which has the probes, and pauses wherever the scalar unit may have stalled."""
    script = _script(binding.program, is_simulated)
    position = (block, binding.blocks, sub_block)
    try:
        yield from script.function(binding, position, consumer.issue, consumer.compute, consumer.iterate)
    except KernelError as error:
        error.locate(script.source_of(error), block)
        raise


def _checked_index(index: int, length: int) -> int:
    if not 0 <= index < length:
        raise OutOfBoundsError(f"index {index} is outside a scalar array of {length}")
    return index


def _checked_range(start: int, stop: int, step: int) -> range:
    if step < 1:
        raise ParameterError(f"a loop's step must be positive, not {step}")
    return range(start, stop, step)


_INFIX = {"+", "-", "*", "/", "<", "<=", ">", ">=", "==", "!="}
_LOOP_OPERATIONS = 2  # step and branch


class _Script:
    """A program as a Python function, with the origin of each of its lines."""

    def __init__(self, program: Program, is_simulated: bool) -> None:
        self._is_simulated = is_simulated
        self._lines: list[tuple[str, Source | None]] = []
        self._globals: dict[str, Any] = {}
        self._storages: dict[Storage, int] = {
            s: n for n, s in enumerate((*program.tensors, *program.buffers))
        }
        self._add(0, "def run(binding, position, issue, compute, iterate):")
        self._add(1, f"{', '.join(map(self._expr, POSITIONS))} = position")
        for param in program.params:
            self._add(1, f"{self._expr(param)} = binding.tiling[{param.name!r}]")
        for storage, number in self._storages.items():
            self._add(1, f"start{number}, pitch{number}, _ = binding.places[{self._global(storage)}]")
        self._body(1, program.body)
        self._add(1, "yield")
        exec(compile("\n".join(line for line, _ in self._lines), "<tile program>", "exec"), self._globals)
        self.function: Callable[..., Iterator[None]] = self._globals["run"]

    def source_of(self, error: BaseException) -> Source | None:
        traceback = error.__traceback__
        while traceback is not None and traceback.tb_frame.f_globals is not self._globals:
            traceback = traceback.tb_next
        return None if traceback is None else self._lines[traceback.tb_lineno - 1][1]

    def _add(self, depth: int, line: str, source: Source | None = None) -> None:
        self._lines.append((" " * depth + line, source))

    def _global(self, value: Any) -> str:
        name = f"g{len(self._globals)}"
        self._globals[name] = value
        return name

    def _body(self, depth: int, body: Body, extra_operations: int = 0) -> None:
        operations = extra_operations + _count_operations(body)
        self._add(depth, f"compute({operations})" if operations else "pass")
        for statement in body:
            self._statement(depth, statement)

    def _statement(self, depth: int, statement: Statement) -> None:
        add = functools.partial(self._add, depth, source=statement.source)
        match statement:
            case Call() | Probe() if self._is_simulated or isinstance(statement, Call):
                call = statement if isinstance(statement, Call) else statement.call
                site, result = Site(call, is_probe=call is not statement), call.result
                scalars = "".join(f"{self._expr(scalar)}, " for scalar in site.scalars)
                addresses = "".join(f"{self._address(tensor)}, " for tensor in site.tensors)
                target = "" if result is None else f"{self._expr(result)} = "
                add(f"{target}issue({self._global(site)}, ({scalars}), ({addresses}))")
                if self._is_simulated and site.pipe is Pipe.S and not site.tensors:
                    add("yield")
            case Declare(var=var, value=value):
                text = self._expr(value)
                add(f"{self._expr(var)} = {text if var.length is None else f'[{text}] * {var.length}'}")
            case Assign(target=variable, value=value):
                add(f"{self._expr(variable)} = {self._expr(value)}")
            case Loop():
                bounds = ", ".join(map(self._expr, statement.expressions()))
                add(
                    f"for {self._expr(statement.index)} in iterate({self._global(_checked_range)}({bounds})):"
                )
                self._body(depth + 1, statement.body, _LOOP_OPERATIONS)
            case While(condition=condition):
                add(f"while {self._expr(condition)}:")
                self._body(depth + 1, statement.body, _LOOP_OPERATIONS)
            case If(condition=condition):
                add(f"if {self._expr(condition)}:")
                self._body(depth + 1, statement.then)
                add("else:")
                self._body(depth + 1, statement.otherwise)

    def _address(self, tensor: Tensor) -> str:
        number = self._storages[tensor.storage]
        slot, offset = self._expr(tensor.slot_index), self._expr(tensor.offset)
        return f"start{number} + {slot} * pitch{number} + {offset} * {tensor.dtype.itemsize}"

    def _expr(self, expr: Expr) -> str:
        match expr:
            case Const(value, is_float):
                return self._global(np.float32(value)) if is_float else f"({value})"
            case Var(name):
                return f"v_{name}"
            case Op("[]", (Var(length=int(length)) as array, index)):
                if constant(index) in range(length):
                    return f"{self._expr(array)}[{self._expr(index)}]"
                return f"{self._expr(array)}[{self._global(_checked_index)}({self._expr(index)}, {length})]"
            case Op("select", (condition, a, b)):
                return f"({self._expr(a)} if {self._expr(condition)} else {self._expr(b)})"
            case Op("and" | "or" as symbol, (a, b)):
                return f"(1 if {self._expr(a)} {symbol} {self._expr(b)} else 0)"
            case Op(symbol, (a, b)) if symbol in _INFIX:
                text = f"({self._expr(a)} {symbol} {self._expr(b)})"
                # NumPy's booleans would add as `or` does.
                return f"int{text}" if a.is_float != expr.is_float or b.is_float != expr.is_float else text
            case Op(symbol, operands):
                return f"{self._global(OPERATORS[symbol])}({', '.join(map(self._expr, operands))})"
        raise TypeError(f"not an expression: {expr!r}")


def _count_operations(body: Body) -> int:
    """A block's own scalar work, as a compiler leaves it: nothing twice, and nothing invariant."""
    nodes = (node for statement in body for expr in statement.expressions() for node in expr.walk())
    varying = {
        node.key
        for node in nodes
        if isinstance(node, Op) and any(isinstance(n, Var) and not n.is_param for n in node.walk())
    }
    return len(varying) + sum(isinstance(statement, If) for statement in body)


_script = functools.lru_cache(maxsize=256)(_Script)
