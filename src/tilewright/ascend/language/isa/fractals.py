"""The cube's tiled layouts. A fractal is 16 rows of one 32 B block each; in L0C, 16 rows of 16 floats.

NZ stores the fractals of a matrix column by column, and ZZ row by row. L0B's ZN is the NZ of the transposed
matrix, so both factors of a product are handled as matrices with the summed axis along their rows.
"""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from tilewright.ascend.chips import BLOCK_BYTES, Chip, Memory
from tilewright.ascend.ir.errors import ParameterError
from tilewright.ascend.ir.instruction import Access, Machine, Ref, State
from tilewright.ascend.ir.tensors import DType
from tilewright.ir.dtypes import BYTE_FLOATS, FLOAT32, INT32, UINT8, unsigned
from tilewright.ir.integers import ceil_div
from tilewright.ir.layout import Layout
from tilewright.ir.overlap import may_overlap_itself

FRACTAL_ROWS = 16
FRACTAL_BYTES = FRACTAL_ROWS * BLOCK_BYTES
SUMS_DTYPES = dict.fromkeys(("float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2"), FLOAT32)
SUMS_DTYPES["int8"] = INT32
"""For each dtype of the factors, that of their sums."""


def is_factor_dtype(dtype: DType, chip: Chip) -> bool:
    return dtype.name in SUMS_DTYPES and (chip.has_float8 or dtype not in BYTE_FLOATS)


def fractal_width(dtype: DType, memory: Memory = Memory.L1) -> int:
    """Elements in a row of a fractal: C0."""
    return FRACTAL_ROWS if memory is Memory.L0C else BLOCK_BYTES // dtype.itemsize


def square_side(dtype: DType) -> int:
    """Of the least square of whole fractals, which is what a load can transpose."""
    return max(FRACTAL_ROWS, fractal_width(dtype))


def fractals(
    ref: Ref, is_write: bool, rows: int, columns: int, *, down: int, across: int, state: State | None
) -> Access:
    """The whole fractals that hold a matrix. `down` and `across` count fractals to the next one."""
    width = fractal_width(ref.dtype, ref.storage.memory)
    size_bytes = FRACTAL_ROWS * width * ref.dtype.itemsize
    dims = (
        (ceil_div(rows, FRACTAL_ROWS), down * size_bytes),
        (ceil_div(columns, width), across * size_bytes),
    )
    return Access(ref, is_write, size_bytes, dims, state)


def nz(ref: Ref, is_write: bool, rows: int, columns: int, state: State | None) -> Access:
    """A matrix in NZ, without gaps."""
    return fractals(ref, is_write, rows, columns, down=1, across=ceil_div(rows, FRACTAL_ROWS), state=state)


def zz(ref: Ref, is_write: bool, rows: int, columns: int, state: State | None) -> Access:
    """A matrix in ZZ, without gaps."""
    down = ceil_div(columns, fractal_width(ref.dtype))
    return fractals(ref, is_write, rows, columns, down=down, across=1, state=state)


def as_matrix(tiles: NDArray[Any]) -> NDArray[Any]:
    """The padded matrix in a view of a `fractals` access."""
    return _by_row(tiles).reshape(len(tiles) * FRACTAL_ROWS, -1)


def set_matrix(tiles: NDArray[Any], matrix: NDArray[Any]) -> None:
    view = _by_row(tiles)
    view[...] = matrix.reshape(view.shape)


def _by_row(tiles: NDArray[Any]) -> NDArray[Any]:
    return tiles.reshape(*tiles.shape[:2], FRACTAL_ROWS, -1).swapaxes(1, 2)


def element_states(machine: Machine, access: Access) -> NDArray[Any]:
    """A view of the states with one integer for each element, so that they can be moved as the values are."""
    return machine.states(access).view(unsigned(access.ref.dtype.itemsize))[..., 0]


def whole_element(state: State, dtype: DType) -> int:
    """What `element_states` shows for an element with all its bytes in one state."""
    return int.from_bytes(bytes([state]) * dtype.itemsize)


def require_disjoint(name: str, access: Access) -> None:
    counts, pitches = zip(*access.dims, (access.run_bytes, 1), strict=True)
    if may_overlap_itself(Layout(counts, pitches, UINT8)):
        raise ParameterError(
            f"{name}: the destination overlaps itself: runs of {access.run_bytes} B, repeated along the "
            f"(count, pitch in bytes) pairs {list(access.dims)}"
        )
