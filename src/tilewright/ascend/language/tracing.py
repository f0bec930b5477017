"""The statements of the kernel that is being built, and the way that instructions add themselves to it."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

from tilewright.ascend.chips import Chip, Core, Memory
from tilewright.ascend.ir.errors import KernelError, ParameterError, Source, UnsupportedInstructionError
from tilewright.ascend.ir.expr import POSITIONS, Expr, Var
from tilewright.ascend.ir.instruction import Instruction
from tilewright.ascend.ir.program import Call, Statement
from tilewright.ascend.ir.tensors import Global, Storage
from tilewright.ir.errors import ArgumentError, UnsupportedError

P = ParamSpec("P")
T = TypeVar("T")

# The simulator runs a program as Python, which nests at most 20 loops and 200 parentheses.
MAX_LOOP_DEPTH = 20
MAX_EXPRESSION_DEPTH = 150
MAX_EXPRESSION_TERMS = 10_000

_PACKAGE = os.path.dirname(__file__)
_LANGUAGE_FILES = (
    __file__,
    os.path.join(_PACKAGE, "builder.py"),
    os.path.join(_PACKAGE, "isa", ""),
    contextlib.__file__,
)


def caller() -> Source:
    """The nearest line on the stack that uses the language and is not part of it."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LANGUAGE_FILES):
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno)


def _require_small(expr: Expr, source: Source) -> None:
    """An expression is a tree, so one that a Python loop builds on itself can double with every turn."""
    level, terms = [expr], 0
    for _ in range(MAX_EXPRESSION_DEPTH):
        terms += len(level)
        if terms > MAX_EXPRESSION_TERMS:
            break
        if not (level := [child for node in level for child in node.children]):
            return
    raise UnsupportedError(
        f"{source}: an expression may have {MAX_EXPRESSION_TERMS:,} terms and be "
        f"{MAX_EXPRESSION_DEPTH} deep: name its parts with let"
    )


@dataclass
class Scope:
    statements: list[Statement] = field(default_factory=list)
    variables: dict[str, Var] = field(default_factory=dict)
    is_loop: bool = False


class OpenKernel:
    """The open blocks of a kernel, innermost last, and the names in use."""

    def __init__(self, chip: Chip, core: Core) -> None:
        self.chip = chip
        self.kind = core
        self.core = core
        """What runs the open block: in a mixed kernel, `Builder.on` narrows it."""
        self.scopes = [Scope(variables={var.name: var for var in POSITIONS})]
        self.storages: list[Storage] = []
        self.unentered: list[Block[Any]] = []
        self._names = {"tiling", *(var.name for var in POSITIONS)}

    def claim(self, name: str, *, exactly: bool = False) -> str:
        """Reserve a name, numbering it if it is taken."""
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise ArgumentError(f"a name in a kernel must be an ASCII identifier, not {name!r}")
        if exactly and name in self._names:
            raise ArgumentError(f"the name {name!r} is already in use in this kernel")
        unique, number = name, 1
        while unique in self._names:
            number += 1
            unique = f"{name}_{number}"
        self._names.add(unique)
        return unique

    def require_in_scope(self, *expressions: Expr) -> None:
        for node in (node for expr in expressions for node in expr.walk() if isinstance(node, Var)):
            if not any(scope.variables.get(node.name) is node for scope in self.scopes):
                raise ArgumentError(f"{caller()}: {node.name} is used outside the block that declares it")

    def add(self, statement: Statement) -> None:
        for expr in statement.expressions():
            _require_small(expr, statement.source)
        self.require_in_scope(*statement.expressions())
        self.scopes[-1].statements.append(statement)

    def declare(self, var: Var) -> Var:
        self.scopes[-1].variables[var.name] = var
        return var

    def call(self, instruction: Instruction, result: Var | None = None) -> None:
        source = caller()
        try:
            instruction.validate(self.chip)
            self._validate_placement(instruction)
        except KernelError as error:
            error.locate(source)
            raise
        self.add(Call(source, instruction, result))
        if result is not None:
            self.declare(result)

    def require_side(self, name: str, *, is_shared: bool = False) -> None:
        if self.core is Core.MIXED and not is_shared:
            raise UnsupportedInstructionError(
                f'in a mixed kernel, {name} goes inside `with k.on("cube"):` or `with k.on("vector"):`'
            )

    def _validate_placement(self, instruction: Instruction) -> None:
        self.require_side(instruction.name, is_shared=instruction.is_for_any_core)
        if instruction.pipe not in self.core.pipes:
            raise UnsupportedInstructionError(
                f"{instruction.name} runs on pipe {instruction.pipe.name}, which a {self.core} core lacks"
            )
        for tensor in instruction.tensors():
            if tensor.storage not in self.storages:
                raise ParameterError(f"{instruction.name}: {tensor.storage.name} belongs to another kernel")
            if tensor.memory not in (Memory.GM, instruction.remote_memory, *self.core.memories):
                raise UnsupportedInstructionError(
                    f"{instruction.name} on a {self.core} core cannot reach {tensor.storage.name}, "
                    f"which is in {tensor.memory}"
                )
        for tensor in instruction.tensors(instruction.writes):
            if isinstance(tensor.storage, Global) and tensor.storage.role == "input":
                raise ParameterError(f"{instruction.name} writes {tensor.storage.name}, which is an input")


CURRENT: ContextVar[OpenKernel | None] = ContextVar("tilewright_ascend_trace", default=None)


def current() -> OpenKernel:
    trace = CURRENT.get()
    if trace is None:
        raise ArgumentError("instructions, loops and branches can only be used inside `with Builder(...):`")
    return trace


class Block(Generic[T]):
    """A loop or a branch. Without its `with`, what follows would run once and always, so that is an error."""

    def __init__(self, name: str, manager: contextlib.AbstractContextManager[T]) -> None:
        self._name = name
        self._manager = manager
        self._source = caller()
        self._unentered = current().unentered
        self._unentered.append(self)

    def __enter__(self) -> T:
        self._unentered.remove(self)
        return self._manager.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._manager.__exit__(*exception)

    def __iter__(self) -> NoReturn:
        raise self.refusal()

    def __bool__(self) -> NoReturn:
        raise self.refusal()

    def refusal(self) -> ArgumentError:
        return ArgumentError(
            f"{self._source}: {self._name}() opens a block: write `with k.{self._name}(...):`"
        )


def block(generator: Callable[P, Iterator[T]]) -> Callable[P, Block[T]]:
    """Like `contextlib.contextmanager`, for the builder's loops and branches."""
    make_manager = contextlib.contextmanager(generator)

    @functools.wraps(generator)
    def open_block(*args: P.args, **kwargs: P.kwargs) -> Block[T]:
        return Block(generator.__name__, make_manager(*args, **kwargs))

    return open_block


def emit(instruction: Instruction) -> None:
    """Add an instruction to the kernel that is being built."""
    current().call(instruction)


def emitter(make: Callable[P, Instruction]) -> Callable[P, None]:
    """The function of the language for an instruction: it takes the instruction's fields, and emits it."""

    def function(*args: P.args, **kwargs: P.kwargs) -> None:
        emit(make(*args, **kwargs))

    function.__doc__ = make.__doc__
    function.__wrapped__ = make  # type: ignore[attr-defined]  # for help() and inspect.signature
    return function
