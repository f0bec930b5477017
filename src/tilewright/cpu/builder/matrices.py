"""The matrix registers of AMX: eight of them, each with 16 rows of 64 bytes."""

from llvmlite import ir

from tilewright.cpu.builder.control import Builder
from tilewright.cpu.builder.memory import Pointer
from tilewright.cpu.builder.values import Int, Value
from tilewright.ir.dtypes import BFLOAT16, UINT8, DType

MATRIX_ROWS, MATRIX_ROW_BYTES = 16, 64

_REGISTERS = 8
# The palette, then each register's bytes in a row as 16 bits, then its rows. There is room for 16 registers.
_CONFIGURATION = [
    *bytes([1]).ljust(16, b"\0"),
    *bytes([MATRIX_ROW_BYTES, 0] * _REGISTERS).ljust(32, b"\0"),
    *bytes([MATRIX_ROWS] * _REGISTERS).ljust(16, b"\0"),
]


class MatrixUnit:
    """Registers are named by number, and LLVM neither allocates nor saves them."""

    def __init__(self, builder: Builder) -> None:
        """Each thread has its own configuration, which another library may have changed since we last ran.

        Reading it takes a tenth of the time that loading it does.
        """
        self._builder = builder
        place, wanted = builder.stack(len(_CONFIGURATION)), builder.vector(_CONFIGURATION, UINT8)
        self._call("sttilecfg", [], place)
        with builder.when(builder.any(place.load(UINT8, wanted.lanes).ne(wanted)), likely=False):
            place.store(wanted)
            self._call("ldtilecfg", [], place)

    def zero(self, register: int) -> None:
        self._call("tilezero", [register])

    def load(self, register: int, first_row: Pointer, stride_bytes: Int, *, keeps: bool = True) -> None:
        """Unless it `keeps` them, the rows are the first to leave L1."""
        name = "tileloadd64" if keeps else "tileloaddt164"
        self._call(name, [register], first_row, self._builder.as_value(stride_bytes))

    def store(self, register: int, first_row: Pointer, stride_bytes: Int) -> None:
        self._call("tilestored64", [register], first_row, self._builder.as_value(stride_bytes))

    def multiply(self, sums: int, a: int, b: int, a_dtype: DType, b_dtype: DType) -> None:
        """sums += a @ b. A row of b has a 32-bit word for each column, with that column's next few terms."""
        signs = "".join("s" if dtype.kind == "i" else "u" for dtype in (a_dtype, b_dtype))
        self._call("tdpbf16ps" if b_dtype == BFLOAT16 else f"tdpb{signs}d", [sums, a, b])

    def _call(self, name: str, registers: list[int], *operands: Value | Pointer) -> None:
        numbers = [self._builder.const(register, UINT8) for register in registers]
        self._builder.call_raw(f"llvm.x86.{name}", ir.VoidType(), [x.ir for x in (*numbers, *operands)])
