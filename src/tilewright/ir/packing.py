"""The format of a packed factor. It is the same on every processor, so a stored program may hold it.

A [k, n] matrix is cut into *panels* of 64 columns, each a run of 32-bit little-endian words. A *line* has a
word for each column, and a word holds that column's next few terms, the first in the lowest bits. That is
what the dot-product instructions take, and any other processor needs only shifts. Padding is zero.

Quantised terms are signed codes. They come in *groups* of whole lines, each after 64 bfloat16 scales.
Those of int4 have five significant bits, so that bfloat16 holds a code times its scale exactly.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.ir.dtypes import BFLOAT16, FLOATS, DType, unsigned, working_dtype
from tilewright.ir.integers import ceil_div

_Array: TypeAlias = np.ndarray[Any, Any]

WORD: DType = np.dtype("<u4")
PANEL_COLUMNS = 64
LINE_BYTES = PANEL_COLUMNS * WORD.itemsize
SCALE_DTYPE = BFLOAT16
SCALE_PRECISIONS = {8: 8, 4: 5}  # significant bits, by the bits of a code
SCALES_BYTES = PANEL_COLUMNS * SCALE_DTYPE.itemsize
STRIP_COLUMNS = 16
GROUP_UNIT, MAX_GROUP = 16, 512


class Packing(NamedTuple):
    """The matrix is of `dtype`. Without a `group`, a word holds the elements themselves.

    With one, an element is its code times its scale, rounded to `dtype`. A group has a scale for each column
    or, if the scales run `across`, 16 terms with a scale for each strip of 16 columns.
    """

    dtype: DType
    bits: int
    group: int = 0  # in terms
    across: bool = False

    @property
    def is_valid(self) -> bool:
        if not self.group:
            is_element = self.dtype in FLOATS or (self.dtype.kind in "iu" and self.bits == 8)
            return is_element and self.bits == 8 * self.dtype.itemsize <= 32 and not self.across
        groups = [GROUP_UNIT] if self.across else range(GROUP_UNIT, MAX_GROUP + 1, GROUP_UNIT)
        return self.dtype in FLOATS and self.bits in (4, 8) and self.group in groups

    @property
    def word_terms(self) -> int:
        return 32 // self.bits

    @property
    def step_terms(self) -> int:
        """A panel can be entered at multiples of this, which are `step_bytes` apart."""
        return self.group or self.word_terms

    @property
    def step_bytes(self) -> int:
        return self.step_terms // self.word_terms * LINE_BYTES + SCALES_BYTES * bool(self.group)

    def scales_sums(self, other: DType) -> bool:
        """Whether a product with a factor of `other` may multiply the codes, and then scale a group's sums.

        That omits an element's rounding, well within the tolerance beside a factor of the same 16 bits.
        """
        is_exact = self.dtype == working_dtype(self.dtype) or (self.bits == 4 and self.dtype == BFLOAT16)
        return bool(self.group) and not self.across and (is_exact or self.dtype == other)

    def shape(self, k: int, n: int) -> tuple[int, int]:
        """The panels, and the words of each."""
        return ceil_div(n, PANEL_COLUMNS), ceil_div(k, self.step_terms) * (self.step_bytes // WORD.itemsize)

    def pack(self, columns: _Array, scales: _Array | None, words: _Array) -> None:
        """Fill one panel from up to 64 columns, each of which is a row of `columns`.

        `scales` has a row for each column and an entry for each group. If they run across, it has a row for
        each strip and an entry for each term.
        """
        steps = words.view(np.uint8).reshape(-1, self.step_bytes)
        terms = _padded(columns, PANEL_COLUMNS, len(steps) * self.step_terms)
        fields = terms.view(unsigned(terms.itemsize))
        if self.bits == 4:
            fields = fields[:, ::2] & 15 | fields[:, 1::2] << 4
        lines = fields.view(WORD).reshape(PANEL_COLUMNS, len(steps), -1).transpose(1, 2, 0)
        steps[:, SCALES_BYTES * bool(self.group) :].view(WORD).reshape(lines.shape)[...] = lines
        if scales is not None:
            shape = (PANEL_COLUMNS // STRIP_COLUMNS, terms.shape[1]) if self.across else lines.shape[::-2]
            steps[:, :SCALES_BYTES].view(SCALE_DTYPE)[...] = _padded(scales, *shape).T.reshape(len(steps), -1)

    def codes_and_scales(self, words: _Array) -> tuple[_Array, _Array]:
        """What `pack` was given for these panels, with its padding, if each column has its own scales."""
        steps = words.view(np.uint8).reshape(len(words), -1, self.step_bytes)
        lines = steps[..., SCALES_BYTES:].view(WORD).reshape(*steps.shape[:2], -1, PANEL_COLUMNS)
        codes = np.ascontiguousarray(lines.transpose(0, 3, 1, 2)).view(np.int8)
        if self.bits == 4:
            codes = np.stack([codes << 4 >> 4, codes >> 4], -1)
        scales = steps[..., :SCALES_BYTES].view(SCALE_DTYPE).transpose(0, 2, 1)
        return codes.reshape(len(words) * PANEL_COLUMNS, -1), scales.reshape(len(words) * PANEL_COLUMNS, -1)

    def __str__(self) -> str:
        return f"int{self.bits} for {self.dtype}" if self.group else f"packed {self.dtype}"


def _padded(matrix: _Array, rows: int, columns: int) -> _Array:
    result = np.zeros((rows, columns), matrix.dtype)
    result[: matrix.shape[0], : matrix.shape[1]] = matrix
    return result
