"""How scalars, tensors and statements read in Ascend C. Each instruction spells its own call with these."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tilewright.ascend.chips import Core
from tilewright.ascend.ir.expr import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    GIVE_TRUTH,
    Const,
    Expr,
    Op,
    Scalar,
    Var,
    as_expr,
    constant,
)
from tilewright.ascend.ir.program import (
    Assign,
    Body,
    Call,
    Comment,
    Declare,
    If,
    Loop,
    On,
    Probe,
    Program,
    Statement,
    While,
    instructions,
)
from tilewright.ascend.ir.tensors import BFLOAT16, C_TYPES, Buffer, DType, Tensor

INDENT = "    "
_ATOM, _UNARY, _CONDITIONAL = 9, 8, 1
# symbol: (C operator, precedence). && and || share a level, so that a mix of them gets parentheses.
_INFIX = {
    **{symbol: (symbol, 7) for symbol in ("*", "/", "%")},
    "//": ("/", 7),
    **{symbol: (symbol, 6) for symbol in ("+", "-")},
    **{symbol: (symbol, 4) for symbol in ("<", "<=", ">", ">=", "==", "!=")},
    "and": ("&&", 2),
    "or": ("||", 2),
}


class Speller:
    """Prints the parts of a program. The text expects `tiling`, `Least` and `Greatest` to be declared."""

    def __call__(self, value: Tensor | Scalar) -> str:
        return self.tensor(value) if isinstance(value, Tensor) else self._expr(as_expr(value))[0]

    def name(self, name: str) -> str:
        """The C identifier of a variable, a buffer or a GM tensor."""
        return name

    def function_name(self, name: str) -> str:
        """That of a VF, which in an export shares file scope with the C library and with other kernels."""
        return name

    def type(self, dtype: DType) -> str:
        return C_TYPES[dtype]

    def cast(self, c_type: str, value: Scalar) -> str:
        """An integer for a narrower field. Braces forbid narrowing anything but a constant."""
        return self(value) if constant(value) is not None else f"static_cast<{c_type}>({self(value)})"

    def element(self, dtype: DType, value: Scalar) -> str:
        """A scalar as an element of a tensor."""
        if dtype.kind in "iu":
            return f"static_cast<{self.type(dtype)}>({self(value)})"
        text = self(value) if as_expr(value).is_float else f"static_cast<float>({self(value)})"
        if dtype == BFLOAT16:
            return f"ToBfloat16({text})"
        return text if dtype == np.float32 else f"static_cast<half>({text})"

    def tensor(self, tensor: Tensor) -> str:
        storage = tensor.storage
        text = self.name(storage.name)
        start = tensor.slot_index * storage.pitch if isinstance(storage, Buffer) else Const(0)
        if tensor.dtype == storage.dtype:
            return self._offset(text, start + tensor.offset)
        viewed = f"{self._offset(text, start)}.ReinterpretCast<{self.type(tensor.dtype)}>()"
        return self._offset(viewed, tensor.offset)

    def _offset(self, text: str, offset: Expr) -> str:
        return text if constant(offset) == 0 else f"{text}[{self(offset)}]"

    def _operand(self, expr: Expr, least_precedence: int) -> str:
        text, precedence = self._expr(expr)
        return text if precedence >= least_precedence else f"({text})"

    def _expr(self, expr: Expr) -> tuple[str, int]:
        """The text, and the precedence of its outermost operator."""
        match expr:
            case Const(value, is_float):
                # C reads a minus sign as an operator, and 2^63 does not fit.
                text = _float_literal(value) if is_float else "INT64_MIN" if value == -(2**63) else str(value)
                return text, _UNARY if text.startswith("-") else _ATOM
            case Var():
                return f"tiling.{self.name(expr.name)}" if expr.is_param else self.name(expr.name), _ATOM
            case Op("[]", (array, index)):
                return f"{self._expr(array)[0]}[{self(index)}]", _ATOM
            case Op("min" | "max" as symbol, (a, b)):
                function = "Least" if symbol == "min" else "Greatest"
                return f"{function}<{self.scalar_type(expr)}>({self(a)}, {self(b)})", _ATOM
            case Op("float", (a,)):
                return f"static_cast<float>({self(a)})", _ATOM
            case Op("neg" | "not" as symbol, (a,)):
                return ("-" if symbol == "neg" else "!") + self._operand(a, _ATOM), _UNARY
            case Op("select", operands):
                condition, yes, no = (self._operand(operand, _CONDITIONAL + 1) for operand in operands)
                return f"{condition} ? {yes} : {no}", _CONDITIONAL
            case Op(symbol, (a, b)):
                operator, precedence = _INFIX[symbol]
                chains = precedence >= _INFIX["+"][1] or (
                    symbol in ("and", "or") and isinstance(a, Op) and a.symbol == symbol
                )
                left = self._operand(a, precedence if chains else precedence + 1)
                if symbol in ("+", "-", "*") and _is_narrow(a) and _is_narrow(b):
                    left = f"static_cast<int64_t>({self(a)})"
                return f"{left} {operator} {self._operand(b, precedence + 1)}", precedence
        raise TypeError(f"not an expression: {expr!r}")

    def scalar_type(self, expr: Expr) -> str:
        return "float" if expr.is_float else "int64_t"

    def definitions(self, body: Body) -> list[str]:
        """The constants and VFs that a kernel's instructions need at file scope, each once."""
        return list(dict.fromkeys(text for each in instructions(body) for text in each.definitions(self)))

    def body(self, body: Body) -> Iterator[str]:
        """The lines of a block, indented once."""
        return (INDENT + line for statement in body for line in self.statement(statement))

    def statement(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Comment(text=text):
                # A backslash at the end would continue the comment over the next line.
                yield from ("// " + line.rstrip("\\ \t") for line in text.splitlines())
            case Probe():
                yield f"// in the simulator: {statement.call.instruction.spell(self)}"
            case On(core=core):
                test = "ASCEND_IS_AIC" if core is Core.CUBE else "ASCEND_IS_AIV"
                yield from (f"if {test} {{", *self.body(statement.body), "}")
            case Call(instruction=instruction, result=result):
                target = "" if result is None else f"const {self.scalar_type(result)} {self(result)} = "
                call = instruction.spell(self)
                yield from (call if call.startswith("{") else f"{target}{call};").splitlines()
            case Declare(var=var, value=value, mutable=mutable):
                head = f"{'' if mutable else 'const '}{self.scalar_type(var)} {self.name(var.name)}"
                if var.length is None:
                    yield f"{head} = {self(value)};"
                else:
                    items = "" if constant(value) == 0 else ", ".join([self(value)] * var.length)
                    yield f"{head}[{var.length}] = {{{items}}};"
            case Assign(target=target, value=value):
                yield f"{self(target)} = {self(value)};"
            case Loop(index=index, start=start, stop=stop, step=step):
                advance = f"++{self(index)}" if constant(step) == 1 else f"{self(index)} += {self(step)}"
                yield f"for (int64_t {self(index)} = {self(start)}; {self(index < stop)}; {advance}) {{"
                yield from (*self.body(statement.body), "}")
            case While(condition=condition):
                yield from (f"while ({self(condition)}) {{", *self.body(statement.body), "}")
            case If(condition=condition, then=then, otherwise=otherwise):
                yield from (f"if ({self(condition)}) {{", *self.body(then))
                if otherwise:
                    yield from ("} else {", *self.body(otherwise))
                yield "}"


def in_block(before: Sequence[str], call: str, after: Sequence[str]) -> str:
    """A call, which may be a block itself, between other statements."""
    lines = [*before, *(call if call.startswith("{") else f"{call};").splitlines(), *after]
    return "\n".join(["{", *(INDENT + line for line in lines), "}"])


def _is_narrow(expr: Expr) -> bool:
    """Whether C gives it the type int or bool, in which arithmetic overflows long before int64 would."""
    match expr:
        case Const(value, False):
            return abs(value) < 2**31
        case Op("select", (_, *operands)) | Op("neg" | "//" | "%", (*operands,)):
            return all(map(_is_narrow, operands))
    return isinstance(expr, Op) and expr.symbol in GIVE_TRUTH


def _float_literal(value: float) -> str:
    if math.isnan(value):
        return '__builtin_nanf("")'
    if math.isinf(value):
        return "__builtin_inff()" if value > 0 else "-__builtin_inff()"
    return f"{np.float32(value)!s}f"


def listing(program: Program) -> str:
    """The program for a reader: a summary of its declarations, then its body as Ascend C."""
    c = Speller()
    lines = [f"// {program.name}: {program.core} kernel for {program.chip}"]
    lines += [f"// {t.role} {c.type(t.dtype)} {t.name}[{c(t.count)}]" for t in program.tensors]
    for buffer in program.buffers:
        slots = f"[{buffer.slots}]" if buffer.slots > 1 else ""
        place = f" at {c(program.addresses[buffer])}" if buffer in program.addresses else ""
        lines.append(
            f"// {buffer.memory} {c.type(buffer.dtype)} {buffer.name}{slots}[{c(buffer.count)}]{place}"
        )
    lines.append(f"// {c(BLOCK_INDEX)} runs from 0 to {c(BLOCK_COUNT)} - 1")
    return "\n".join([*lines, *c.definitions(program.body), "{", *c.body(program.body), "}"])
