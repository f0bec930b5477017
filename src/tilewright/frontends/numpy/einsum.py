"""`np.einsum`, as transposes around matrix products. Operands are contracted from left to right."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.frontends.numpy.tracer import Trace, traces
from tilewright.ir.dtypes import FLOATS
from tilewright.ir.errors import ArgumentError, TraceError

Label = str | int  # a letter, or an axis of the ellipsis counted from its end


class _Labelled(NamedTuple):
    array: Any
    labels: Sequence[Label]

    def extent(self, label: Label) -> int:
        return int(self.array.shape[self.labels.index(label)]) if label in self.labels else 1

    def arranged(self, *axes: Sequence[Label]) -> Any:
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
    if len(set(before + after)) < len(before + after):
        raise TraceError(f"einsum with a repeated subscript, as in {term!r}, cannot be traced")
    return [*before, *range(-spare, 0), *after]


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
def _einsum(trace: Trace, subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise TraceError("einsum can be traced only with its subscripts as a string")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if inputs.count(",") + 1 != len(operands):
        raise ArgumentError(f"the subscripts {subscripts!r} are not for {len(operands)} operands")
    arrays = [trace.lift(x) for x in operands]
    dtype = trace.apply("result_type", *arrays)
    terms = [
        _Labelled(x if x.dtype == dtype else x.astype(dtype), _labels(term, x.ndim))
        for x, term in zip(arrays, inputs.split(","), strict=True)
    ]
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        output = "..." + "".join(
            sorted(x for x, count in counts.items() if isinstance(x, str) and count == 1)
        )
    result = _labels(output, len(output.replace("...", "")) + sum(isinstance(x, int) for x in counts))
    if not counts.keys() >= set(result):
        raise ArgumentError(f"the result of {subscripts!r} has a subscript that no operand has")
    total, *rest = terms
    while rest:
        total = _contract(total, rest.pop(0), {*result, *(label for term in rest for label in term.labels)})
    return total.arranged(*([label] for label in result))
