"""The four designs as operators: for each, the plans that together serve its calls."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from tilewright.api.dispatch import capture
from tilewright.ir.backend import Options
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64, DType, unsigned
from tilewright.ir.layout import Layout

_MAX_RANK = 8
_MAX_BATCH_RANK = 4
_FLOATS = (FLOAT16, BFLOAT16, FLOAT32)


class Wishes(NamedTuple):
    target: Any
    dtypes: Sequence[DType]
    """If there is none, all of the design's."""
    ranges: int | None
    matrices: Sequence[Layout]

    def plan(
        self,
        op: Callable[..., Any],
        *args: Any,
        ranges: int,
        options: Options = Options(),  # noqa: B008 (it is frozen)
        **kwargs: Any,
    ) -> tw.Plan:
        """As `tw.plan`, but no range is planned before the export asks for it."""
        call = capture(op, args, kwargs, self.target)
        plan = tw.Plan(op, args, kwargs, call, self.target, options)
        return plan.with_ranges(self.ranges if self.ranges and ranges > 1 else ranges)

    @property
    def words(self) -> list[DType]:
        """A copy of an unsigned dtype serves all of its width."""
        return [unsigned(size) for size in sorted({x.itemsize for x in self.dtypes} or {1, 2, 4, 8})]


class Design(NamedTuple):
    plans: list[tw.Plan]
    sample: tuple[Any, ...]
    """Arguments for the first plan. A spec stands for any data."""
    inner_axes: int | tuple[int, ...] | None = None


def _merged_shapes(kinds: Sequence[tuple[bool, ...]], rank: int) -> Iterator[list[tuple[int, ...]]]:
    """The shapes of arrays that broadcast, with merged axes. A kind says which arrays span an axis."""
    dims = [tw.dim(f"n{axis}", min=2) for axis in range(rank)]
    for axes in itertools.product(kinds, repeat=rank):
        if all(one != other for one, other in itertools.pairwise(axes)):
            yield [
                tuple(dim if kind[array] else 1 for dim, kind in zip(dims, axes, strict=True))
                for array in range(len(kinds[0]))
            ]


def _broadcast_to(wishes: Wishes) -> Design:
    """Past two axes there are too many ranges to choose boxes for, and the cores choose them."""
    n = tw.dim("n")
    shapes: list[list[tuple[int, ...]]] = [[(1,), (n,)], [(n,), (n,)]]
    shapes += (
        x for rank in range(2, _MAX_RANK + 1) for x in _merged_shapes([(True, True), (False, True)], rank)
    )
    plans = [
        wishes.plan(tw.broadcast_to, tw.spec(x, word), shape, ranges=16 if len(shape) == 2 else 1)
        for word in wishes.words
        for x, shape in shapes
    ]
    return Design(plans, (tw.spec(1, wishes.words[0]), (100_000,)))


def _view_copy(wishes: Wishes) -> Design:
    rank = tw.dim("rank", max=_MAX_RANK)

    def plan(word: DType, index: DType) -> tw.Plan:
        view = tw.spec(rank, index), tw.spec(rank, index), tw.spec(1, index)
        dst, src = (tw.spec(tw.dim(name, min=0), word) for name in ("dst_elems", "src_elems"))
        return wishes.plan(tw.view_copy, dst, *view, src, *view, device_metadata=True, ranges=1)

    storage = tw.spec(6000, wishes.words[0])
    views = ([np.array(x, INT64) for x in ([60, 100], strides, [0])] for strides in ([100, 1], [1, 60]))
    sample = tuple(argument for view in views for argument in (storage, *view))
    return Design([plan(word, index) for word in wishes.words for index in (INT64, INT32)], sample)


def _batch_matmul(wishes: Wishes) -> Design:
    """The tilings of `shared_batch` take in those of the other templates, and suit any batch count."""
    if [len(x.shape) for x in wishes.matrices] not in ([2, 2], [2, 2, 1]):
        raise tw.ArgumentError(
            "batch_matmul takes the shapes of one batch, and perhaps a bias: 32x64 64x48 48"
        )
    a, b, *bias = (x.shape for x in wishes.matrices)
    kinds = [(True, True), (False, True), (True, False)]
    batches = [x for rank in range(_MAX_BATCH_RANK + 1) for x in _merged_shapes(kinds, rank)]
    plans = [
        wishes.plan(
            tw.matmul,
            *(tw.spec(shape, dtype) for shape in (batch_a + a, batch_b + b, *bias)),
            ranges=4 if len(batch_a) <= 2 else 1,
            options=Options("shared_batch", precision=precision),
        )
        for dtype in wishes.dtypes or _FLOATS
        for precision in ((None, "hf32") if dtype == FLOAT32 else (None,))
        for batch_a, batch_b in batches
    ]
    dtype = (wishes.dtypes or _FLOATS)[0]
    return Design(plans, tuple(tw.spec(x, dtype) for x in (a, b, *bias)), (2, 2, *[1] * len(bias)))


def _layer_norm(wishes: Wishes) -> Design:
    def specs(rows: int, n: int, dtype: DType) -> tuple[Layout, ...]:
        return tw.spec((rows, n), dtype), tw.spec(n, dtype), tw.spec(n, dtype)

    rows, n, dtypes = tw.dim("rows"), tw.dim("n"), wishes.dtypes or _FLOATS
    plans = [wishes.plan(tw.layer_norm, *specs(rows, n, x), return_stats=True, ranges=36) for x in dtypes]
    return Design(plans, specs(64, 768, dtypes[0]), 1)


DESIGNS = {
    "broadcast_to": _broadcast_to,
    "view_copy": _view_copy,
    "batch_matmul": _batch_matmul,
    "layer_norm": _layer_norm,
}


def named(operator: str, has_arguments: bool) -> str | None:
    """Three of them share an operator's name, and are meant if that has no arguments."""
    letters = re.sub("[-_]", "", operator.lower())
    name = next((name for name in DESIGNS if name.replace("_", "") == letters), None)
    return name if name == "batch_matmul" or not has_arguments else None
