"""The language of a VF's body."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewright.ascend.ir.errors import KernelError, ParameterError, UnsupportedInstructionError
from tilewright.ascend.ir.expr import Const, Expr, Op, Scalar, Var, apply, as_int, to_float
from tilewright.ascend.ir.tensors import C_TYPES, DType, Tensor, as_dtype
from tilewright.ascend.language.isa import floats
from tilewright.ascend.language.isa.compare import COMPARISONS
from tilewright.ascend.language.isa.reduce import Kind, reducer
from tilewright.ascend.language.isa.vector import PRECISE_DIV_INSTRUCTIONS, PRECISE_DIV_LATENCY_CYCLES
from tilewright.ascend.language.isa.vf import statements as vf
from tilewright.ascend.language.isa.vf.call import Function, VectorFunctionCall
from tilewright.ascend.language.isa.vf.statements import (
    ADD,
    MULTIPLY,
    Demand,
    Mask,
    Operation,
    Register,
    Unit,
)
from tilewright.ascend.language.tracing import caller, current, emit
from tilewright.ir.dtypes import FLOAT16, NARROW_FLOATS, UINT8

MAX_REGISTERS = 32
MAX_MASKS = 8
MAX_LOOP_DEPTH = 4
"""Past these, the compiler spills to UB or gives up hardware loops. The model has neither, and refuses."""

FLOAT32: DType = np.dtype(np.float32)
_BYTES = (np.dtype(np.int8), UINT8)
"""No Cast joins these and float32: they go through float16."""
_MOVED = (FLOAT32, *NARROW_FLOATS, *_BYTES, np.dtype(np.int16))
_EXP = Demand(Unit.TRANSCENDENTAL, 16)
_DIV = Demand(Unit.TRANSCENDENTAL, 17)
_PRECISE_DIV = Demand(Unit.ARITHMETIC, PRECISE_DIV_LATENCY_CYCLES, PRECISE_DIV_INSTRUCTIONS)
_BITS = "reinterpret_cast<Reg::RegTensor<uint32_t>&>"
_INTEGERS = "reinterpret_cast<Reg::RegTensor<int32_t>&>"
_INT_CAST = Demand(Unit.ARITHMETIC, 7, 2)  # API: 32 elements a cycle, half the rate of the other casts


class RegisterError(ParameterError):
    """A VF needs more registers than there are."""


def _plain(
    name: str, function: floats.Function, demand: Demand = ADD, definition: str | None = None
) -> Operation:
    return Operation(f"Reg::{name}({{each}}, {{all}});", function, demand, definition)


def _bitwise(name: str, function: np.ufunc) -> Operation:
    def on_bits(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
        bits: NDArray[Any] = function(a.view(np.uint32), b.view(np.uint32))
        return bits.view(np.float32)

    return Operation(f"Reg::{name}({_BITS}({{0}}), {_BITS}({{1}}), {_BITS}({{2}}), {{all}});", on_bits)


def _from_int32(bits: NDArray[Any]) -> NDArray[Any]:
    return bits.view(np.int32).astype(np.float32)


def _to_int32(a: NDArray[Any]) -> NDArray[Any]:
    whole: NDArray[Any] = np.rint(a)
    return whole.astype(np.int32).view(np.float32)


def _fused_multiply_add(a: NDArray[Any], b: NDArray[Any], c: NDArray[Any]) -> NDArray[Any]:
    result: NDArray[Any] = a.astype(np.float64) * b + c
    return result.astype(np.float32)


@contextmanager
def vector_function(name: str) -> Iterator[VectorFunction]:
    """Define a VF with the statements of the block, and call it here."""
    trace = current()
    if not trace.chip.has_vector_registers:
        raise _located(UnsupportedInstructionError(f"{trace.chip} has no VFs: use the plain vector calls"))
    outside = len(trace.scopes[-1].statements)
    function = VectorFunction()
    yield function
    if len(trace.scopes[-1].statements) != outside:
        raise _located(ParameterError(f"the VF {name} can hold only its own statements, not the kernel's"))
    emit(function.call(trace.claim(name)))


class VectorFunction:
    """Records a VF on float32 registers of 64 lanes. Each operation returns a new register.

    Tensors and scalars of the kernel become the VF's arguments. An offset is linear in its loops' indices.
    """

    def __init__(self) -> None:
        self._blocks: list[list[vf.Statement]] = [[]]
        self._visible: list[set[Register]] = [set()]
        self._indices: list[str] = []
        self._names = {vf.ALL}
        self._pointers: dict[Hashable, tuple[str, Tensor]] = {}
        self._parameters: dict[Hashable, tuple[Var, Expr]] = {}
        self._kinds: dict[Register, Kind] = {}
        self._registers = 0

    @contextmanager
    def loop(self, name: str, trips: Scalar) -> Iterator[Expr]:
        """Repeat the block, up to 65535 times. Only accumulators carry values from trip to trip."""
        if len(self._indices) == MAX_LOOP_DEPTH:
            raise _located(ParameterError(f"a VF's loops nest {MAX_LOOP_DEPTH} deep at most"))
        source, count = caller(), self._argument(as_int(trips))
        index = Var(self._claim(current().claim(name)))
        self._blocks.append([])
        self._visible.append(set())
        self._indices.append(index.name)
        yield index
        self._visible.pop()
        self._indices.pop()
        body = tuple(self._blocks.pop())
        uses = Counter(register for statement, _ in vf.walk(body) for register in statement.reads)
        if any(isinstance(s, vf.Accumulate) and s.is_carried and uses[s.total] > 1 for s in body):
            raise _located(ParameterError("a loop may update an accumulator once, and not use it otherwise"))
        self._blocks[-1].append(vf.Loop(source, index, count, body))

    def barrier(self) -> None:
        """`LocalMemBar`: later loads and stores wait for the earlier ones."""
        self._add(vf.Barrier(caller()))

    def mask(self, count: Scalar) -> Mask:
        """`UpdateMask`: the first `count` lanes, or all 64. The count is not negative."""
        mask = Mask(self._claim(f"mask{self._registers}"), None, self._argument(as_int(count)))
        self._add(vf.UpdateMask(caller(), mask))
        self._registers += 1
        return mask

    def load(self, tensor: Tensor) -> Register:
        """64 floats, or integers of 8 or 16 bits, as float32. All are read: the buffer must reach so far."""
        loaded = self._new(self._dtype_of(tensor, is_single=False))
        self._add(vf.Load(caller(), loaded, *self._address(tensor), is_single=False))
        return loaded if tensor.dtype == FLOAT32 else self._widen(loaded)

    def load_broadcast(self, tensor: Tensor) -> Register:
        """One float32 element, in every lane."""
        loaded = self._new(self._dtype_of(tensor, is_single=True))
        self._add(vf.Load(caller(), loaded, *self._address(tensor), is_single=True))
        return loaded

    def store(self, tensor: Tensor, value: Register, mask: Mask | None = None) -> None:
        """Store the enabled lanes, rounded to the tensor's dtype. Integers saturate."""
        dtype = self._dtype_of(tensor, is_single=False)
        stored = value if dtype == FLOAT32 else self._narrow(value, dtype)
        self._add(vf.Store(caller(), stored, *self._address(tensor), is_single=False, mask=mask))

    def store_first(self, tensor: Tensor, value: Register) -> None:
        """Store lane 0 as one float32 element."""
        self._dtype_of(tensor, is_single=True)
        self._add(vf.Store(caller(), value, *self._address(tensor), is_single=True, mask=None))

    def duplicate(self, value: Register | Scalar) -> Register:
        """A scalar in every lane, or lane 0 of a register."""
        if not isinstance(value, Register):
            return self._compute(Operation("Reg::Duplicate({0}, {1});", np.asarray), value)
        result = self._new(FLOAT32)
        self._add(vf.Spread(caller(), result, value))
        return result

    def duplicate_bits(self, bits: int) -> Register:
        """The float32 with these bits in every lane."""
        spelling = f"Reg::Duplicate({_BITS}({{0}}), {bits:#010x}u);"
        return self._compute(Operation(spelling, lambda: np.array([bits], np.uint32).view(np.float32)))

    def accumulator(self, kind: Kind) -> Register:
        """A register that starts as the identity of "sum", "max" or "min"."""
        total = self.duplicate(reducer(kind).identity)
        self._kinds[total] = kind
        return total

    def accumulate(self, total: Register, value: Register, mask: Mask | None = None) -> None:
        """Combine the enabled lanes into an accumulator of this block or of the one around it."""
        self._accumulate(total, (value,), mask)

    def accumulate_product(self, total: Register, a: Register, b: Register) -> None:
        """`MulAddDst`: add `a * b` to a sum, with one rounding."""
        if self._kinds.get(total) != "sum":
            raise _located(ParameterError("only the accumulator of a sum takes a product"))
        self._accumulate(total, (a, b), None)

    def reduce(self, kind: Kind, value: Register, mask: Mask | None = None) -> Register:
        """The "sum", "max" or "min" of the enabled lanes, in lane 0."""
        reducer(kind)
        result = self._new(FLOAT32)
        self._add(vf.Reduce(caller(), kind, result, value, mask))
        return result

    def add(self, a: Register, b: Register | Scalar) -> Register:
        return self._with_either("Add", np.add, ADD, a, b)

    def mul(self, a: Register, b: Register | Scalar) -> Register:
        return self._with_either("Mul", np.multiply, MULTIPLY, a, b)

    def max(self, a: Register, b: Register | Scalar) -> Register:
        return self._with_either("Max", floats.maximum, ADD, a, b)

    def min(self, a: Register, b: Register | Scalar) -> Register:
        return self._with_either("Min", floats.minimum, ADD, a, b)

    def sub(self, a: Register, b: Register) -> Register:
        return self._on_registers(_plain("Sub", np.subtract), a, b)

    def mul_add(self, a: Register, b: Register, c: Register) -> Register:
        """`a * b + c` with one rounding. Its copy of `a` is taken to be free, as at a last use."""
        spelling = "Reg::Move({0}, {1});\nReg::MulDstAdd({0}, {2}, {3}, {all});"
        return self._on_registers(Operation(spelling, _fused_multiply_add, MULTIPLY), a, b, c)

    def div(self, a: Register, b: Register, *, precise: bool = False) -> Register:
        """On a device within 1 ulp; correctly rounded if `precise`, which takes some 30 instructions."""
        divide = floats.flushing(np.divide)
        exact = _plain("Div<float, &PRECISE>", divide, _PRECISE_DIV, vf.PRECISE)
        return self._on_registers(exact if precise else _plain("Div", divide, _DIV), a, b)

    def abs(self, a: Register) -> Register:
        return self._on_registers(_plain("Abs", np.abs), a)

    def exp(self, a: Register) -> Register:
        return self._on_registers(_plain("Exp", floats.flushing(np.exp), _EXP), a)

    def exp_sub(self, a: Register, b: Register) -> Register:
        """`exp(a - b)` in one instruction."""
        return self._on_registers(_plain("ExpSub", lambda a, b: floats.flushing(np.exp)(a - b), _EXP), a, b)

    def ln(self, a: Register) -> Register:
        return self._on_registers(_plain("Ln", floats.flushing(np.log), _EXP), a)

    def sqrt(self, a: Register) -> Register:
        return self._on_registers(_plain("Sqrt", floats.flushing(np.sqrt), _DIV), a)

    def rsqrt(self, a: Register) -> Register:
        """1 / sqrt, for lack of an instruction: zero gives infinity, infinity zero, and negatives NaN."""
        return self.div(self.duplicate(1.0), self.sqrt(a))

    def floor(self, a: Register) -> Register:
        return self._on_registers(_plain("Truncate<float, RoundMode::CAST_FLOOR>", floats.floor), a)

    def rint(self, a: Register) -> Register:
        return self._on_registers(_plain("Truncate<float, RoundMode::CAST_RINT>", floats.rint), a)

    def round_to(self, a: Register, dtype: DTypeLike) -> Register:
        """The nearest float of 8 or 16 bits, as float32."""
        if as_dtype(dtype) not in NARROW_FLOATS:
            raise _located(ParameterError(f"a register rounds to float16, bfloat16 or float8, not {dtype}"))
        return self._widen(self._narrow(a, as_dtype(dtype)))

    def from_int32(self, bits: Register) -> Register:
        """The nearest float32 to the int32 whose bits a register holds."""
        spelling = f"Reg::Cast<float, int32_t, FROM_INT>({{0}}, {_INTEGERS}({{1}}), {{all}});"
        return self._on_registers(Operation(spelling, _from_int32, _INT_CAST, vf.FROM_INT), bits)

    def to_int32(self, a: Register) -> Register:
        """The bits of the nearest int32. Out of its range the result is not defined."""
        spelling = f"Reg::Cast<int32_t, float, TO_INT>({_INTEGERS}({{0}}), {{1}}, {{all}});"
        return self._on_registers(Operation(spelling, _to_int32, _INT_CAST, vf.TO_INT), a)

    def and_(self, a: Register, b: Register) -> Register:
        return self._on_registers(_bitwise("And", np.bitwise_and), a, b)

    def or_(self, a: Register, b: Register) -> Register:
        return self._on_registers(_bitwise("Or", np.bitwise_or), a, b)

    def compare(self, a: Register, symbol: str, b: Register) -> Register:
        """The mask of the lanes in which `<`, `<=`, `>`, `>=`, `==` or `!=` holds."""
        if symbol not in COMPARISONS:
            raise _located(ParameterError(f"a comparison is one of {', '.join(COMPARISONS)}; not {symbol!r}"))
        mode, function = COMPARISONS[symbol]
        self._require_values(a, b)
        return self._compute(_plain(f"Compare<float, CMPMODE::{mode}>", function), a, b, dtype=None)

    def select(self, condition: Register, if_true: Register, if_false: Register) -> Register:
        if type(condition) is not Register or condition.dtype is not None:
            raise _located(ParameterError("the condition of select() must come from compare()"))
        self._require_values(if_true, if_false)
        return self._compute(
            Operation("Reg::Select({0}, {2}, {3}, {1});", np.where), condition, if_true, if_false
        )

    def call(self, name: str) -> VectorFunctionCall:
        """The call of what has been recorded."""
        body = tuple(self._blocks[0])
        registers, masks = _peak_demand(body)
        if registers > MAX_REGISTERS or masks > MAX_MASKS:
            raise _located(
                RegisterError(
                    f"the VF {name} keeps {registers} registers and {masks} masks alive at once, "
                    f"and there are {MAX_REGISTERS} and {MAX_MASKS}: split it"
                )
            )
        stored = {statement.pointer for statement, _ in vf.walk(body) if isinstance(statement, vf.Store)}
        inputs = {name: tensor for name, tensor in self._pointers.values() if name not in stored}
        outputs = {name: tensor for name, tensor in self._pointers.values() if name in stored}
        parameters = dict(self._parameters.values())
        function = Function(name, (*inputs, *outputs), tuple(parameters), body)
        return VectorFunctionCall(
            function, (*inputs.values(),), (*outputs.values(),), (*parameters.values(),)
        )

    def _claim(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def _new(self, dtype: DType | None) -> Register:
        self._registers += 1
        return Register(self._claim(f"r{self._registers - 1}"), dtype)

    def _add(self, statement: vf.Statement) -> None:
        for register in statement.reads:
            if not any(register in visible for visible in self._visible):
                raise _located(ParameterError("a register is used outside the loop or the VF that made it"))
        if statement.written is not None and not isinstance(statement, vf.Accumulate):
            self._visible[-1].add(statement.written)
        self._blocks[-1].append(statement)

    def _compute(
        self, operation: Operation, *operands: Register | Scalar, dtype: DType | None = FLOAT32
    ) -> Register:
        result = self._new(dtype)
        lifted = (x if isinstance(x, Register) else self._argument(to_float(x)) for x in operands)
        self._add(vf.Compute(caller(), operation, result, tuple(lifted)))
        return result

    def _require_values(self, *operands: object) -> None:
        if not all(isinstance(operand, Register) and operand.dtype is not None for operand in operands):
            raise _located(ParameterError("this operation takes data registers: duplicate() a scalar first"))

    def _on_registers(self, operation: Operation, *operands: Register) -> Register:
        self._require_values(*operands)
        return self._compute(operation, *operands)

    def _with_either(
        self, name: str, function: floats.Function, demand: Demand, a: Register, b: Register | Scalar
    ) -> Register:
        if isinstance(b, Register):
            return self._on_registers(_plain(name, function, demand), a, b)
        self._require_values(a)
        return self._compute(_plain(f"{name}s", function, demand), a, b)

    def _widen(self, value: Register) -> Register:
        assert value.dtype is not None
        dtype = FLOAT16 if value.dtype in _BYTES else FLOAT32
        name = f"Cast<{C_TYPES[dtype]}, {C_TYPES[value.dtype]}, WIDEN>"
        wider = self._compute(_plain(name, lambda a: a.astype(dtype), ADD, vf.WIDEN), value, dtype=dtype)
        return wider if dtype == FLOAT32 else self._widen(wider)

    def _narrow(self, value: Register, dtype: DType) -> Register:
        self._require_values(value)
        value = self._narrow(value, FLOAT16) if dtype in _BYTES else value
        assert value.dtype is not None
        trait, definition = ("SATURATE", vf.SATURATE) if dtype.kind in "iu" else ("NARROW", vf.NARROW)
        name = f"Cast<{C_TYPES[dtype]}, {C_TYPES[value.dtype]}, {trait}>"
        operation = _plain(name, lambda a: floats.converted(a, dtype), ADD, definition)
        return self._compute(operation, value, dtype=dtype)

    def _accumulate(self, total: Register, factors: tuple[Register, ...], mask: Mask | None) -> None:
        if total not in self._kinds or not any(total in visible for visible in self._visible[-2:]):
            raise _located(ParameterError("expected an accumulator() of this block or of the one around it"))
        self._require_values(*factors)
        self._add(
            vf.Accumulate(caller(), self._kinds[total], total, factors, mask, total not in self._visible[-1])
        )

    def _dtype_of(self, tensor: Tensor, *, is_single: bool) -> DType:
        dtypes = (FLOAT32,) if is_single else _MOVED
        if tensor.dtype not in dtypes:
            raise _located(
                ParameterError(f"this move takes {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
            )
        return tensor.dtype

    def _address(self, tensor: Tensor) -> tuple[str, Expr]:
        """The pointer to the tensor's slot, and the offset from it."""
        key = (tensor.storage, tensor.dtype, tensor.slot_index.key)
        if key not in self._pointers:
            start = dataclasses.replace(tensor, offset=Const(0))
            self._pointers[key] = self._claim(tensor.storage.name), start
        return self._pointers[key][0], self._linear(tensor.offset)

    def _moves(self, expr: Expr) -> bool:
        return not expr.variables().isdisjoint(self._indices)

    def _linear(self, expr: Expr) -> Expr:
        """An offset in terms of loop indices and arguments."""
        match expr:
            case Op("+", (a, Const() as b)):
                return self._linear(a) + b  # so that the moves of an unrolled loop share their arguments
            case _ if not self._moves(expr):
                return self._argument(expr)
            case Var():
                return expr
            case Op("+" | "*" as symbol, (a, b)) if symbol == "+" or not (self._moves(a) and self._moves(b)):
                return apply(symbol, self._linear(a), self._linear(b))
        raise _located(ParameterError("an offset in a VF must be a sum of multiples of its loops' indices"))

    def _argument(self, expr: Expr) -> Expr:
        """A scalar of the kernel, as the VF's own parameter."""
        if self._moves(expr):
            raise _located(ParameterError("only an offset may depend on the index of a VF's loop"))
        if isinstance(expr, Const):
            return expr
        if expr.key not in self._parameters:
            name = expr.name if isinstance(expr, Var) else expr.label or f"arg{len(self._parameters)}"
            self._parameters[expr.key] = Var(self._claim(name), expr.is_float), expr
        return self._parameters[expr.key][0]


def _located(error: KernelError) -> KernelError:
    error.locate(caller())
    return error


def _peak_demand(body: vf.Body) -> tuple[int, int]:
    """The most data registers, and the most masks, that are alive at once."""
    lines = list(vf.walk(body))
    ends = {loop: position for position, (_, loops) in enumerate(lines) for loop in loops}
    born: dict[Register, int] = {}
    dies: dict[Register, int] = {}
    for position, (statement, loops) in enumerate(lines):
        for register in statement.reads:
            # What a loop reads from outside itself stays alive until the loop ends.
            entered = loops[len(lines[born[register]][1]) :]
            dies[register] = ends[entered[0]] + 1 if entered else position
        if statement.written is not None:
            born.setdefault(statement.written, position)
    alive = np.zeros((2, len(lines) + 1), int)
    for register, start in born.items():
        alive[int(register.dtype is None), start : dies.get(register, start + 1)] += 1
    return int(alive[0].max()), int(alive[1].max()) + 1  # one more mask enables all lanes
