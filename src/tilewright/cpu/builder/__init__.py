"""A thin layer over LLVM IR in which kernels are written once for every instruction set.

    with b.loop(0, count, lanes) as i:
        x = (src + i * 4).load(FLOAT32, lanes, count - i)
        (dst + i * 4).store(x * x + 1.0, count - i)

Python runs while the kernel is built, so a Python `for` unrolls and a Python `if` specialises.
"""

from tilewright.cpu.builder.control import Builder, Module, Var
from tilewright.cpu.builder.convert import convert
from tilewright.cpu.builder.memory import Pointer
from tilewright.cpu.builder.shuffles import concatenate, fold, interleave, look_up, reduce_lanes, transpose
from tilewright.cpu.builder.values import Int, Operand, Value

__all__ = [
    "Builder",
    "Int",
    "Module",
    "Operand",
    "Pointer",
    "Value",
    "Var",
    "concatenate",
    "convert",
    "fold",
    "interleave",
    "look_up",
    "reduce_lanes",
    "transpose",
]
