"""Noticing that a call site's sizes vary, and naming them."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from tilewright.ir.layout import Layout
from tilewright.ir.sizes import MAX_DIM, dim

# For 1, 2, ... varying sizes, how many new calls must have varied so. Unrelated calls differ in many.
_EVIDENCE = (2, 5, 8, 12)
_MAX_RECENT = 8
_MAX_KEPT = 256


class _Unlike(Exception):
    """Two calls differ in more than their sizes."""


class Generaliser:
    def __init__(self) -> None:
        self._recent: dict[Hashable, list[tuple[Sequence[Layout], Any]]] = {}
        self._votes: Counter[Hashable] = Counter()

    def propose(
        self, kind: Hashable, layouts: Sequence[Layout], numbers: Any = ()
    ) -> tuple[tuple[Layout, ...], Any] | None:
        """Hear of a call at new sizes. Once enough have varied alike, return them with dimensions in.

        Calls are compared if `kind`, ranks and dtypes agree. `numbers` are more sizes, in nested tuples.
        """
        if len(self._recent) + len(self._votes) > _MAX_KEPT:
            self._recent, self._votes = {}, Counter()
        kind = kind, *((layout.ndim, layout.dtype) for layout in layouts)
        recent = self._recent.setdefault(kind, [])
        found = [x for earlier in recent if (x := _Difference().between(earlier, (layouts, numbers)))]
        recent[:] = (layouts, numbers), *recent[: _MAX_RECENT - 1]
        for count, general in sorted(dict.fromkeys(found), key=lambda difference: difference[0]):
            self._votes[kind, general] += 1
            if count <= len(_EVIDENCE) and self._votes[kind, general] >= _EVIDENCE[count - 1]:
                return general
        return None


class _Difference:
    """Sizes that change from one value to another together are one dimension."""

    def __init__(self) -> None:
        self._dims: dict[tuple[int, int], int] = {}

    def between(
        self, before: tuple[Sequence[Layout], Any], after: tuple[Sequence[Layout], Any]
    ) -> tuple[int, tuple[tuple[Layout, ...], Any]] | None:
        """How many dimensions it takes, and the layouts and numbers that cover both."""
        try:
            general = tuple(map(self._layout, before[0], after[0])), self._sizes(before[1], after[1])
        except _Unlike:
            return None
        return (len(self._dims), general) if self._dims else None

    def _sizes(self, before: Any, after: Any) -> Any:
        if before == after:
            return after
        if type(before) is type(after) is tuple and len(before) == len(after):
            return tuple(map(self._sizes, before, after))
        if not all(type(size) is int and 0 < size <= MAX_DIM for size in (before, after)):
            raise _Unlike
        return self._dims.setdefault((before, after), dim(f"size{len(self._dims)}"))

    def _layout(self, before: Layout, after: Layout) -> Layout:
        """A stride may change only as the span of a faster axis does."""
        shape, strides = self._sizes(before.shape, after.shape), list(after.strides)
        spans: dict[tuple[int, int], int] = {}
        for axis in sorted(range(after.ndim), key=lambda x: (abs(before.strides[x] + after.strides[x]), -x)):
            change = before.strides[axis], after.strides[axis]
            if change[0] != change[1]:
                if change not in spans:
                    raise _Unlike
                strides[axis] = spans[change]
            spans[change[0] * before.shape[axis], change[1] * after.shape[axis]] = strides[axis] * shape[axis]
        return Layout(shape, tuple(strides), after.dtype)
