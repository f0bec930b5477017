"""`np.einsum`, as transposes around matrix products, in the order that NumPy finds cheapest."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.frontends.numpy.elementwise import common_dtype
from tilewright.frontends.numpy.trace import Trace, traces
from tilewright.frontends.numpy.tracer import Operand, Tracer
from tilewright.ir.dtypes import FLOATS
from tilewright.ir.errors import ArgumentError, TraceError
from tilewright.ir.sizes import sample

Label = str | int  # a letter, or an axis of the ellipsis counted from its end
Order = bool | str | Sequence[str | tuple[int, ...]]  # a search, or the path that one found


class _Labelled(NamedTuple):
    array: Tracer
    labels: Sequence[Label]

    def extent(self, label: Label) -> int:
        return self.array.shape[self.labels.index(label)] if label in self.labels else 1

    def arranged(self, *axes: Sequence[Label]) -> Tracer:
        """With an axis for each group of labels. What is in none is summed away."""
        order = [label for group in axes for label in group if label in self.labels]
        spare = [label for label in self.labels if label not in order]
        x = self.array.transpose([self.labels.index(label) for label in order + spare])
        if spare:
            x = x.sum(tuple(range(len(order), x.ndim)), x.dtype)
        return x.reshape([math.prod(map(self.extent, group)) for group in axes])


def _labels(term: str, rank: int) -> list[Label]:
    before, ellipsis, after = term.partition("...")
    spare = rank - len(before + after)
    if spare < 0 or (spare and not ellipsis) or not all(map(str.isalpha, before + after)):
        raise ArgumentError(f"the subscripts {term!r} do not fit an array of rank {rank}")
    return [*before, *range(-spare, 0), *after]


def _without_repeats(x: Tracer, labels: list[Label]) -> _Labelled:
    """A subscript that an operand has twice takes a diagonal."""
    for label in {label: None for label in labels if labels.count(label) > 1}:
        while len(axes := [axis for axis, own in enumerate(labels) if own == label][:2]) > 1:
            if x.shape[axes[0]] != x.shape[axes[1]]:
                raise ArgumentError(f"the subscript {label!r} has two extents in shape {list(x.shape)}")
            x = x.trace.apply("diagonal", x, 0, *axes)
            labels = [*(own for axis, own in enumerate(labels) if axis not in axes), label]
    return _Labelled(x, labels)


def _contract(a: _Labelled, b: _Labelled, wanted: set[Label]) -> _Labelled:
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = ([label for label in shared if (label in wanted) == kept] for kept in (True, False))
    rows, columns = ([x for x in side.labels if x in wanted and x not in shared] for side in (a, b))
    is_product = rows and columns and summed and all(a.extent(label) == b.extent(label) for label in summed)
    if not (is_product and a.array.dtype in FLOATS):  # then it can fuse with its neighbours
        labels = batch + rows + columns + summed
        axes = [[label] for label in labels]
        return _Labelled(a.arranged(*axes) * b.arranged(*axes), labels)
    outer = [[label] for label in batch]
    product = a.arranged(*outer, rows, summed) @ b.arranged(*outer, summed, columns)
    shape = [*product.shape[:-2], *map(a.extent, rows), *map(b.extent, columns)]
    return _Labelled(product.reshape(shape), batch + rows + columns)


@traces("einsum")
def _einsum(trace: Trace, subscripts: str, *operands: Operand, optimize: Order = False) -> Tracer:
    if not isinstance(subscripts, str):
        raise TraceError("einsum can be traced only with its subscripts as a string")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if inputs.count(",") + 1 != len(operands):
        raise ArgumentError(f"the subscripts {subscripts!r} are not for {len(operands)} operands")
    arrays = [trace.lift(x) for x in operands]
    dtype = common_dtype(trace, *arrays)
    labels = [_labels(term, x.ndim) for x, term in zip(arrays, inputs.split(","), strict=True)]
    terms = [*map(_without_repeats, (x if x.dtype == dtype else x.astype(dtype) for x in arrays), labels)]
    counts = Counter(label for own in labels for label in own)
    if not arrow:
        output = "..." + "".join(
            sorted(x for x, count in counts.items() if isinstance(x, str) and count == 1)
        )
    result = _labels(output, len(output.replace("...", "")) + sum(isinstance(x, int) for x in counts))
    if not counts.keys() >= set(result) or len(set(result)) < len(result):
        raise ArgumentError(f"the result of {subscripts!r} has a subscript twice, or one that no operand has")
    for positions in _path(subscripts, arrays, optimize):
        total, *rest = (terms[i] for i in sorted(positions))
        terms = [term for i, term in enumerate(terms) if i not in positions]
        while rest:
            other = rest.pop(0)
            total = _contract(total, other, {*result, *(x for term in terms + rest for x in term.labels)})
        terms.append(total)
    return terms[0].arranged(*([label] for label in result))


def _path(subscripts: str, arrays: Sequence[Tracer], optimize: Order) -> list[tuple[int, ...]]:
    """The operands to contract in each step. The result of a step goes to the end of the list.

    There is a search even where NumPy would make none, and no limit on the size of what a step makes.
    """
    if len(arrays) < 3:
        return [tuple(range(len(arrays)))]
    search = ("optimal" if optimize == "optimal" else "greedy", 2**62)
    given = list(optimize) if isinstance(optimize, list | tuple) and optimize[0] == "einsum_path" else None
    shaped = [np.broadcast_to(False, sample(x.shape)) for x in arrays]
    try:
        (_, *path), _ = np.einsum_path(subscripts, *shaped, optimize=given or search)
    except (ValueError, IndexError, RuntimeError) as error:
        raise ArgumentError(f"einsum {subscripts!r}: {error}") from None
    return path
