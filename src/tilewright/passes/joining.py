"""Restating another step's views in the loops of a product, through a buffer that both go over whole."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeVar

from tilewright.ir.axes import Axis, merge_axes
from tilewright.ir.choice import Ineligible
from tilewright.ir.products import Products
from tilewright.ir.sizes import divides, same, typical
from tilewright.ir.view import View, along, axes_of

P = TypeVar("P", bound=Products)

_MISMATCH = "the two steps cut the matrix between them into different axes"


class _Piece(NamedTuple):
    """One of the product's loops, or a part of it. It has strides for the views of both steps."""

    loop: int
    axis: Axis


def joined(
    work: P, operand: int, others: Sequence[View], link: int, may_split: Collection[str] = ()
) -> tuple[P, list[View]]:
    """The product, and `others` as matrices like its `operand`, which is `others[link]` in another order.

    The product's batch axes are split as the others need. So are the matrix axes in `may_split`, whose slower
    parts join the batch.
    """
    names, count = work.matrix_axes[operand], len(work.views)
    if not same(work.views[operand].offset_bytes, others[link].offset_bytes):
        raise Ineligible(_MISMATCH)
    loops = [*work.batch_axes, *map(work.axis, names)]
    theirs = merge_axes(sorted(axes_of(others), key=lambda axis: -typical(axis.strides[link])))
    pieces = _common_pieces(loops, operand, list(theirs), link, len(others))
    *batches, rows, columns = (
        merge_axes(piece.axis for piece in reversed(pieces) if piece.loop == loop)
        for loop in range(len(loops))
    )
    batch, named = [axis for axes in batches for axis in axes], {}
    for name, axes in zip(names, (rows, columns), strict=True):
        if len(axes) > 1 and name not in may_split:
            raise Ineligible(_MISMATCH)
        *outer, named[name] = axes or [Axis(1, (0,) * (count + len(others)))]
        batch += outer
    restated = [Axis(extent, strides[count:]) for extent, strides in (*batch, *named.values())]
    return work.with_loops(batch, named), list(along(restated, others))


def _common_pieces(
    loops: list[Axis], operand: int, theirs: list[Axis], link: int, count: int
) -> list[_Piece]:
    """Fastest first. Loops along which the operand stays are left whole."""
    pieces = []
    for loop, mine in sorted(enumerate(loops), key=lambda pair: typical(pair[1].strides[operand])):
        if mine.strides[operand] == 0:
            pieces.append(_Piece(loop, Axis(mine.extent, mine.strides + (0,) * count)))
            continue
        while mine.extent != 1:
            if not theirs or not same(theirs[-1].strides[link], mine.strides[operand]):
                raise Ineligible(_MISMATCH)
            other = theirs.pop()
            extent = mine.extent if divides(mine.extent, other.extent) else other.extent
            if not divides(extent, mine.extent):
                raise Ineligible(_MISMATCH)
            pieces.append(_Piece(loop, Axis(extent, mine.strides + other.strides)))
            mine, other = _beyond(mine, extent), _beyond(other, extent)
            theirs += [other] * (other.extent != 1)
    if theirs:
        raise Ineligible(_MISMATCH)
    return pieces


def _beyond(axis: Axis, extent: int) -> Axis:
    """What is left of a loop once its fastest `extent` trips are a loop of their own."""
    return Axis(axis.extent // extent, tuple(stride * extent for stride in axis.strides))
