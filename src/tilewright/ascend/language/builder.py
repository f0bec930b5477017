"""The tile language's declarations and control flow. Its instructions are in `isa`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, Self

from numpy.typing import DTypeLike

from tilewright.ascend import chips
from tilewright.ascend.chips import Chip, Core, Memory
from tilewright.ascend.ir.errors import UnsupportedInstructionError
from tilewright.ascend.ir.expr import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    SUB_BLOCK_INDEX,
    Const,
    Expr,
    MutableVar,
    Op,
    Scalar,
    Var,
    as_expr,
    as_int,
    to_float,
)
from tilewright.ascend.ir.program import (
    Assign,
    Comment,
    Declare,
    If,
    Loop,
    On,
    Program,
    While,
    assigned_names,
)
from tilewright.ascend.ir.tensors import Buffer, DType, Global, Tensor, as_dtype
from tilewright.ascend.language.passes import finish
from tilewright.ascend.language.tracing import CURRENT, MAX_LOOP_DEPTH, OpenKernel, Scope, block, caller
from tilewright.ir.dtypes import BYTE_FLOATS
from tilewright.ir.errors import ArgumentError, ArgumentTypeError, UnsupportedError


class Builder:
    """Records a kernel while its `with` block runs; `build` then returns the program.

    Python's own `for` and `if` run at build time. `loop`, `while_` and `when` run on the core.
    """

    block_index: Expr = BLOCK_INDEX
    """Which block of the launch this is: `GetBlockIdx()`."""
    block_count: Expr = BLOCK_COUNT
    """How many there are: `GetBlockNum()`."""
    sub_block_index: Expr = SUB_BLOCK_INDEX
    """Which of a mixed block's two vector cores this is: `GetSubBlockIdx()`. On any other core it is 0."""

    def __init__(self, name: str, target: str | Chip, *, core: Core | str = Core.VECTOR) -> None:
        if core not in tuple(Core):
            raise ArgumentError(f"core must be 'vector', 'cube' or 'mixed', not {core!r}")
        if not isinstance(name, str):
            raise ArgumentTypeError(f"a kernel's name is a string, not {name!r}")
        self.name = name
        self.chip = chips.chip(target)
        self._trace = OpenKernel(self.chip, Core(core))
        self._params: list[Var] = []
        self._addresses: dict[Buffer, Expr] = {}

    def __enter__(self) -> Self:
        self._token = CURRENT.set(self._trace)
        return self

    def __exit__(self, *exception: object) -> None:
        CURRENT.reset(self._token)

    def build(self, *, sync: bool = True) -> Program:
        """Run the passes. With `sync=False`, flags, mutexes and barriers are left to the author."""
        trace = self._trace
        if len(trace.scopes) > 1:
            raise ArgumentError("build() is called inside a loop or a branch of the kernel")
        if trace.unentered:
            raise trace.unentered[0].refusal()
        program = Program(
            name=self.name,
            chip=self.chip,
            core=trace.kind,
            tensors=tuple(storage for storage in trace.storages if isinstance(storage, Global)),
            params=tuple(self._params),
            buffers=tuple(storage for storage in trace.storages if isinstance(storage, Buffer)),
            addresses=dict(self._addresses),
            body=tuple(trace.scopes[0].statements),
        )
        return finish(program, sync=sync)

    def param(self, name: str, kind: type[int] | type[float] = int, *, length: int | None = None) -> Var:
        """A field of the tiling data, given at launch: an int64 or a float32, or an array of them."""
        if kind not in (int, float):
            raise ArgumentTypeError(f"a parameter's kind is int or float, not {kind!r}")
        var = Var(self._trace.claim(name, exactly=True), kind is float, _array_length(length), is_param=True)
        self._params.append(var)
        self._trace.scopes[0].variables[name] = var
        return var

    def input(self, name: str, dtype: DTypeLike, count: Scalar, *, bypass_l2: bool = False) -> Tensor:
        """A GM tensor of `count` elements that is only read. `bypass_l2` is `CACHE_MODE_DISABLE`."""
        return self._global(name, dtype, count, "input", bypass_l2)

    def output(self, name: str, dtype: DTypeLike, count: Scalar, *, bypass_l2: bool = False) -> Tensor:
        """A GM tensor of `count` elements that is written, and may be read."""
        return self._global(name, dtype, count, "output", bypass_l2)

    def _global(
        self, name: str, dtype: DTypeLike, count: Scalar, role: Literal["input", "output"], bypass_l2: bool
    ) -> Tensor:
        name = self._trace.claim(name, exactly=True)
        storage = Global(name, Memory.GM, self._element(dtype), self._launch_constant(count), role, bypass_l2)
        self._trace.storages.append(storage)
        return Tensor(storage, storage.dtype)

    def buffer(
        self,
        name: str,
        dtype: DTypeLike,
        count: Scalar,
        *,
        memory: Memory | str = Memory.UB,
        slots: int = 1,
        address: Scalar | None = None,
    ) -> Tensor:
        """On-chip space for `slots` times `count` elements. Give `address`, in bytes, to place it by hand."""
        core = self._trace.kind
        memory = str(memory).upper()
        if memory not in core.memories:
            raise UnsupportedInstructionError(
                f"a {core} core has buffers in {', '.join(core.memories)}; not in {memory}"
            )
        if not isinstance(slots, int) or slots < 1:
            raise ArgumentError(f"slots must be a positive integer, not {slots!r}")
        name = self._trace.claim(name)
        storage = Buffer(name, Memory(memory), self._element(dtype), self._launch_constant(count), slots)
        self._trace.storages.append(storage)
        if address is not None:
            self._addresses[storage] = self._launch_constant(address)
        return Tensor(storage, storage.dtype)

    def _element(self, dtype: DTypeLike) -> DType:
        if (element := as_dtype(dtype)) in BYTE_FLOATS and not self.chip.has_float8:
            raise UnsupportedInstructionError(f"{self.chip} has no {element}: move its bits as uint8")
        return element

    def _launch_constant(self, value: Scalar) -> Expr:
        expr = as_int(value)
        if others := expr.variables() - {param.name for param in self._params}:
            raise ArgumentError(f"a size or an address may depend on parameters only, not on {min(others)}")
        return expr

    def let(self, name: str, value: Scalar) -> Expr:
        """Compute a value here, once, and name it. A constant stays a constant."""
        expr = as_expr(value)
        return expr if isinstance(expr, Const) else self._declare(name, expr, None, mutable=False)

    def var(self, name: str, value: Scalar = 0, *, length: int | None = None) -> Var:
        """A variable that `assign` can change, or an array of them. It has the type of its first value."""
        return self._declare(name, as_expr(value), _array_length(length), mutable=True)

    def _declare(self, name: str, value: Expr, length: int | None, *, mutable: bool) -> Var:
        var = (MutableVar if mutable else Var)(self._trace.claim(name), value.is_float, length)
        self._trace.add(Declare(caller(), var, value, mutable))
        return self._trace.declare(var)

    def assign(self, target: Expr, value: Scalar) -> None:
        """Change a `var`, or one element of it."""
        var = target.operands[0] if isinstance(target, Op) and target.symbol == "[]" else as_expr(target)
        if not isinstance(var, MutableVar):
            raise ArgumentError("only a variable made by var(), or an element of one, can be assigned")
        self._trace.add(Assign(caller(), target, to_float(value) if var.is_float else as_int(value)))

    def comment(self, text: str) -> None:
        """A comment in the printed kernel."""
        self._trace.add(Comment(caller(), str(text)))

    @contextmanager
    def _scope(self, *, is_loop: bool = False) -> Iterator[Scope]:
        if is_loop and sum(scope.is_loop for scope in self._trace.scopes) == MAX_LOOP_DEPTH:
            raise UnsupportedError(f"{caller()}: loops nest at most {MAX_LOOP_DEPTH} deep; merge some")
        self._trace.scopes.append(Scope(is_loop=is_loop))
        try:
            yield self._trace.scopes[-1]
        finally:
            self._trace.scopes.pop()

    @block
    def loop(
        self,
        name: str,
        start: Scalar,
        stop: Scalar | None = None,
        step: Scalar = 1,
        *,
        independent: bool = False,
    ) -> Iterator[Expr]:
        """Repeat the block over `range(start, stop, step)`, or `range(start)`; the step is positive.

        `independent` promises that no iteration's vector instructions depend on another's, which saves the
        barrier between them. The simulator checks the promise.
        """
        source = caller()
        bounds = [as_int(bound) for bound in ((0, start, step) if stop is None else (start, stop, step))]
        with self._scope(is_loop=True) as scope:
            index = self._trace.declare(Var(self._trace.claim(name)))
            yield index
        body = tuple(scope.statements)
        if changed := (bounds[1].variables() | bounds[2].variables()) & assigned_names(body):
            raise ArgumentError(f"{source}: the loop changes its own bound {min(changed)}; use while_")
        self._trace.add(Loop(source, body, index, bounds[0], bounds[1], bounds[2], independent))

    @block
    def while_(self, condition: Scalar) -> Iterator[None]:
        """Repeat the block as long as the condition holds."""
        source = caller()
        with self._scope(is_loop=True) as scope:
            yield
        self._trace.add(While(source, tuple(scope.statements), as_int(condition)))

    @block
    def when(self, condition: Scalar) -> Iterator[None]:
        """Run the block if the condition holds."""
        source = caller()
        with self._scope() as scope:
            yield
        self._trace.add(If(source, as_int(condition), tuple(scope.statements)))

    @block
    def on(self, core: Core | str) -> Iterator[None]:
        """In a mixed kernel, run the block on the "cube" core alone, or on the two "vector" cores."""
        source, trace = caller(), self._trace
        if core not in (Core.CUBE, Core.VECTOR):
            raise ArgumentError(f"{source}: on() takes 'cube' or 'vector', not {core!r}")
        if trace.core is not Core.MIXED:
            raise ArgumentError(f"{source}: on() is for a kernel with core='mixed', outside any other on()")
        trace.core = Core(core)
        with self._scope() as scope:
            yield
        trace.core = Core.MIXED
        trace.add(On(source, tuple(scope.statements), Core(core)))

    @block
    def otherwise(self) -> Iterator[None]:
        """Run the block if the condition of the `when` just before it does not hold."""
        statements = self._trace.scopes[-1].statements
        branch = statements[-1] if statements else None
        if not isinstance(branch, If) or branch.otherwise:
            raise ArgumentError(f"{caller()}: otherwise() must directly follow a when()")
        with self._scope() as scope:
            yield
        statements[-1] = dataclasses.replace(branch, otherwise=tuple(scope.statements))


def _array_length(length: int | None) -> int | None:
    if length is not None and (not isinstance(length, int) or length < 1):
        raise ArgumentError(f"an array's length must be a positive integer, not {length!r}")
    return length
