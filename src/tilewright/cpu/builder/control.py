"""Modules and functions: constants, variables, loops, branches, calls and lane-wise intrinsics."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, TypeVar

from llvmlite import ir

from tilewright.cpu.builder.convert import convert
from tilewright.cpu.builder.memory import POINTER_TYPE, Pointer
from tilewright.cpu.builder.values import Int, Operand, Value, llvm_type
from tilewright.cpu.isa import Isa
from tilewright.ir.dtypes import BOOL, INT32, INT64, DType
from tilewright.ir.errors import InternalError

T = TypeVar("T", Value, Pointer)

_WORD_TYPE = llvm_type(INT64)


class Module:
    """A unit of compilation."""

    def __init__(self, name: str, isa: Isa) -> None:
        self.isa = isa
        self.ir = ir.Module(name)
        self.ir.triple = isa.triple

    def function(self, name: str, signature: str, *, returns: bool = False) -> "Builder":
        """Start a function. `signature` has a "p" for each pointer argument and an "i" for each int64."""
        arguments = [POINTER_TYPE if letter == "p" else _WORD_TYPE for letter in signature]
        function = ir.Function(
            self.ir, ir.FunctionType(_WORD_TYPE if returns else ir.VoidType(), arguments), name
        )
        # Without "no-builtins", LLVM turns our loops back into calls of memcpy and memset.
        # llvmlite's own `add` knows no string attributes.
        set.update(function.attributes, ["nounwind", '"no-builtins"'])
        return Builder(self, function)

    def zeroed_global(self, name: str, size_bytes: int) -> None:
        variable = ir.GlobalVariable(self.ir, ir.ArrayType(ir.IntType(8), size_bytes), name)
        variable.initializer = ir.Constant(variable.value_type, None)
        variable.align = 128


class Var(Generic[T]):
    """A variable that loops and branches may assign. LLVM keeps it in a register."""

    def __init__(self, initial: T) -> None:
        self._initial: T = initial
        self._slot = initial.builder.entry.alloca(initial.ir.type)
        self._slot.type = POINTER_TYPE
        self.value = initial

    @property
    def value(self) -> T:
        initial = self._initial
        loaded = initial.builder.ir.load(self._slot, typ=initial.ir.type)
        return Pointer(initial.builder, loaded) if isinstance(initial, Pointer) else initial.like(loaded)

    @value.setter
    def value(self, new: T) -> None:
        if new.ir.type != self._initial.ir.type:
            raise InternalError(f"a variable of type {self._initial.ir.type} is assigned {new.ir.type}")
        new.builder.ir.store(new.ir, self._slot)


class Builder:
    """Emits one function, in order. Python integers stand for int64 unless they meet another type."""

    def __init__(self, module: Module, function: Any) -> None:
        self.module = module
        self.isa = module.isa
        self.entry = ir.IRBuilder(function.append_basic_block("entry"))
        self.ir = ir.IRBuilder(function.append_basic_block("start"))
        self.entry.position_before(self.entry.branch(self.ir.block))
        self.arguments: list[Any] = [
            Value(self, argument, INT64) if argument.type == _WORD_TYPE else Pointer(self, argument)
            for argument in function.args
        ]

    # Constants

    def const(self, number: int | float, dtype: DType = INT64, lanes: int = 1) -> Value:
        return self.vector([number] * lanes, dtype)

    def vector(self, numbers: Sequence[int | float], dtype: DType) -> Value:
        element = llvm_type(dtype)
        plain = int if isinstance(element, ir.IntType) else float
        items = [element(plain(number)) for number in numbers]
        constant = items[0] if len(items) == 1 else ir.Constant(llvm_type(dtype, len(items)), items)
        return Value(self, constant, dtype, len(items))

    def undefined(self, dtype: DType, lanes: int) -> Value:
        return Value(self, ir.Constant(llvm_type(dtype, lanes), ir.Undefined), dtype, lanes)

    def as_value(self, operand: Operand, dtype: DType = INT64) -> Value:
        return operand if isinstance(operand, Value) else self.const(operand, dtype)

    def unify(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        """The operands with one dtype and one number of lanes."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        dtype = values[0].dtype if values else INT64
        if any(value.dtype != dtype for value in values):
            raise InternalError(f"operands differ in dtype: {[str(value.dtype) for value in values]}")
        lanes = max([lanes, *(value.lanes for value in values)])
        return [x.splat(lanes) if isinstance(x, Value) else self.const(x, dtype, lanes) for x in operands]

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask that is true in the first `count` lanes."""
        return self.vector(range(lanes), INT32) < convert(self.clamp(count, 0, lanes), INT32)

    # Lane-wise operations that have no Python operator

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        first, second = self.unify(if_true, if_false, lanes=condition.lanes)
        return first.like(self.ir.select(condition.ir, first.ir, second.ir))

    def any(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        return Value(
            self, self.call_raw(f"llvm.vector.reduce.or.{mask.mangled}", llvm_type(BOOL), [mask.ir]), BOOL
        )

    def minimum(self, first: Operand, second: Operand) -> Value:
        """One instruction, which gives `second` if either is NaN."""
        left, right = self.unify(first, second)
        return self.select(left < right, left, right)

    def maximum(self, first: Operand, second: Operand) -> Value:
        """One instruction, which gives `second` if either is NaN."""
        left, right = self.unify(first, second)
        return self.select(left > right, left, right)

    def clamp(self, value: Value, low: Operand, high: Operand) -> Value:
        """A NaN stays NaN."""
        return self.minimum(high, self.maximum(low, value))

    def fma(self, first: Operand, second: Operand, addend: Operand) -> Value:
        """first * second + addend, rounded once where the instruction set can."""
        return self.intrinsic("fmuladd", first, second, addend)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """An LLVM intrinsic whose operands and result have one type: sqrt, fabs, copysign, ..."""
        values = self.unify(*operands)
        first = values[0]
        return first.like(
            self.call_raw(f"llvm.{name}.{first.mangled}", first.ir.type, [v.ir for v in values])
        )

    # Storage

    def var(self, initial: Int) -> Var[Value]:
        return Var(self.as_value(initial))

    def stack(self, size_bytes: int) -> Pointer:
        """Space that lasts until the function returns, aligned to a cache line."""
        space = self.entry.alloca(ir.ArrayType(ir.IntType(8), size_bytes))
        space.type, space.align = POINTER_TYPE, 64
        return Pointer(self, space)

    def constants(self, name: str, numbers: Sequence[int]) -> Pointer:
        """The module's read-only array of int64 of this name, which the first call defines."""
        if name not in self.module.ir.globals:
            array = ir.GlobalVariable(self.module.ir, ir.ArrayType(_WORD_TYPE, len(numbers)), name)
            array.initializer = ir.Constant(array.value_type, list(numbers))
            array.global_constant, array.linkage = True, "private"
        return self.symbol(name)

    def symbol(self, name: str) -> Pointer:
        """The address of one of the module's functions or globals."""
        return self.pointer_at(
            Value(self, self.ir.ptrtoint(self.module.ir.get_global(name), _WORD_TYPE), INT64)
        )

    def pointer_at(self, address: Int) -> Pointer:
        return Pointer(self, self.ir.inttoptr(self.as_value(address).ir, POINTER_TYPE))

    # Control flow

    @contextmanager
    def loop(self, start: Int, stop: Int, step: Int = 1) -> Iterator[Value]:
        """for index in range(start, stop, step), with a positive step."""
        counter = self.var(start)
        with self.loop_while(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    @contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, done = map(self.ir.append_basic_block, ("while", "do", "done"))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch(condition().ir, body, done)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(test)
        self.ir.position_at_end(done)

    def forever(self) -> AbstractContextManager[None]:
        """A loop that only `ret` leaves."""
        return self.loop_while(lambda: self.const(True, BOOL))

    @contextmanager
    def when(self, condition: Value, *, likely: bool | None = None) -> Iterator[None]:
        then, after = map(self.ir.append_basic_block, ("then", "endif"))
        branch = self.ir.cbranch(condition.ir, then, after)
        if likely is not None:
            branch.set_weights([99, 1] if likely else [1, 99])
        self.ir.position_at_end(then)
        yield
        self.ir.branch(after)
        self.ir.position_at_end(after)

    def either(self, condition: Value) -> Iterator[bool]:
        """Both sides of a branch from one body: `for holds in b.either(c)` builds it for True, then False."""
        then, otherwise, after = map(self.ir.append_basic_block, ("then", "else", "endif"))
        self.ir.cbranch(condition.ir, then, otherwise)
        for holds, block in ((True, then), (False, otherwise)):
            self.ir.position_at_end(block)
            yield holds
            self.ir.branch(after)
        self.ir.position_at_end(after)

    def ret(self, word: Int | None = None) -> None:
        """Return early."""
        if word is None:
            self.ir.ret_void()
        else:
            self.ir.ret(self.as_value(word).ir)
        self.ir.position_at_end(self.ir.append_basic_block("returned"))

    def finish(self, word: Int | None = None) -> None:
        """Return, and end the function."""
        self.ret(word)
        self.ir.unreachable()

    # Calls

    def call(self, callee: str | Pointer, *arguments: Int | Pointer, returns: DType = INT64) -> Value:
        """Call a function of this module, of the process, or at an address. `returns` is its result type."""
        operands = [(x if isinstance(x, Pointer) else self.as_value(x)).ir for x in arguments]
        if isinstance(callee, str):
            return Value(self, self.call_raw(callee, llvm_type(returns), operands), returns)
        signature = ir.FunctionType(llvm_type(returns), [operand.type for operand in operands])
        function = self.ir.inttoptr(callee.address.ir, signature.as_pointer())
        return Value(self, self.ir.call(function, operands), returns)

    def call_raw(self, name: str, result_type: Any, operands: Sequence[Any]) -> Any:
        function = self.module.ir.globals.get(name)
        if function is None:
            signature = ir.FunctionType(result_type, [operand.type for operand in operands])
            function = ir.Function(self.module.ir, signature, name)
        return self.ir.call(function, operands)

    def fence(self) -> None:
        """Order streaming stores before whatever tells another thread that they are done."""
        if self.isa.is_x86:
            self.call_raw("llvm.x86.sse.sfence", ir.VoidType(), [])
        else:
            self.ir.fence("seq_cst")

    def float_mode(self) -> Value:
        """This thread's rounding mode and treatment of subnormals, as the processor's control word."""
        if not self.isa.is_x86:
            return Value(self, self.call_raw("llvm.aarch64.get.fpcr", _WORD_TYPE, []), INT64)
        place = self.stack(4)
        self.call_raw("llvm.x86.sse.stmxcsr", ir.VoidType(), [place.ir])
        return convert(place.load(INT32), INT64)

    def set_float_mode(self, mode: Value) -> None:
        if not self.isa.is_x86:
            self.call_raw("llvm.aarch64.set.fpcr", ir.VoidType(), [mode.ir])
            return
        place = self.stack(4)
        place.store(convert(mode, INT32))
        self.call_raw("llvm.x86.sse.ldmxcsr", ir.VoidType(), [place.ir])

    def pause(self) -> None:
        """Tell the core that this is a spin-wait."""
        if self.isa.is_x86:
            self.call_raw("llvm.x86.sse2.pause", ir.VoidType(), [])
        elif self.isa.triple.startswith(("aarch64", "arm64")):
            self.call_raw("llvm.aarch64.hint", ir.VoidType(), [self.const(1, INT32).ir])
