"""Scatter and Scan: work in which the order of the elements matters."""

from dataclasses import dataclass

from tilewright.ir.axes import merge_axes
from tilewright.ir.ops import Op
from tilewright.ir.sizes import typical
from tilewright.ir.view import View, along, axes_of
from tilewright.ir.work import Work


@dataclass(frozen=True)
class Scatter(Work):
    """Its views are (dst, values, *indices), of one non-empty shape. `dst` has an `Indirect` for each index.

    Each value replaces its element of `dst`, or is combined with it, as if serially in row-major order.
    Every index is checked before the first write. An axis along which `dst` has a stride never moves an
    index, so only the others can lead to one element twice.
    """

    combiner: Op | None = None

    @classmethod
    def between(cls, views: list[View], combiner: Op | None) -> "Scatter":
        return cls(along(merge_axes(axes_of(views)), views), combiner)

    def __str__(self) -> str:
        dst = self.views[0]
        verb = "scatter" if self.combiner is None else f"scatter-{self.combiner}"
        return f"{verb} of {dst.dtype}{list(dst.shape)} into {[index.extent for index in dst.indirect]}"


@dataclass(frozen=True)
class Scan(Work):
    """Its views are (dst, src). Each element of `dst` is the reduction of `src` up to it on the last axis."""

    reduction: Op

    @classmethod
    def between(cls, dst: View, src: View, axis: int, reduction: Op) -> "Scan":
        others = list(axes_of([dst, src]))
        scanned = others.pop(axis)
        others.sort(key=lambda other: -abs(typical(other.dst_stride)))
        return cls(along([*merge_axes(others), scanned], [dst, src]), reduction)

    def __str__(self) -> str:
        return f"running {self.reduction} of {self.views[0].dtype}{list(self.views[0].shape)}"
