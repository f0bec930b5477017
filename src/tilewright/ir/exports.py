"""What a back end is given to export: one plan or several, each with a schedule for every range of sizes."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tilewright.ir.backend import Schedule
from tilewright.ir.program import Program, Scalar
from tilewright.ir.sizes import Dim

MAX_ARRAY_BYTES = 1 << 38
"""An export refuses larger arrays. No device holds one, and sums of their sizes are far from overflow."""


class PlannedRange(NamedTuple):
    schedule: Schedule
    scalars: Sequence[Scalar]
    attributes: Mapping[int, int]
    """The positions of the scalars that an operator's caller supplies, with those of their attributes."""


class Overload(NamedTuple):
    """One plan."""

    program: Program
    """As it was lowered, so that the caller's buffers are described by the dimensions."""
    dims: tuple[Dim, ...]
    ranges: Iterable[PlannedRange]
    labels: Sequence[str]
    """The user's names for the first buffers. One may be empty."""


class Interface(NamedTuple):
    """What an operator takes besides its plans' arrays, and which other shapes it reduces to theirs."""

    attributes: Mapping[str, float]
    """With their defaults."""
    takes_shape: bool
    """Whether the caller says what shape the result has."""
    takes_math_type: bool
    """Whether the caller says if a product may be in HF32."""
    inner_axes: tuple[int, ...] | None
    """So many of each input's last axes are matched as they are. The rest are batch axes, and are merged."""
    is_flat: bool
    """Whether only the number of an input's elements matters."""


class SampleCall(NamedTuple):
    """The call of the first plan that the host program makes. It may have no data."""

    sizes: Mapping[Dim, int] = {}
    given: Sequence[NDArray[Any]] | None = None
    expected: Sequence[NDArray[Any]] | None = None


class Export(NamedTuple):
    folder: Path
    name: str
    overloads: Sequence[Overload]
    interface: Interface | None
    """None for a plain project."""
    sample: SampleCall
    overwrite: bool
